"""The three measures that benchmark classes share."""

from abc import ABC, abstractmethod

from dnnlx import reference

from .problems import Problem, relative_error


class Measured(ABC):
    """Time, peak memory and error of the problem that a subclass makes from its parameters."""

    timeout = 180

    @abstractmethod
    def problem(self, *params: str) -> Problem: ...

    def setup(self, *params: str) -> None:
        self.call = self.problem(*params).call()
        self.call()

    def time_call(self, *params: str) -> None:
        self.call()

    def peakmem_call(self, *params: str) -> None:
        self.call()

    def track_error(self, *params: str) -> float:
        return relative_error(self.call(), self.problem(*params).call(reference)())

    track_error.unit = "of the largest value"
