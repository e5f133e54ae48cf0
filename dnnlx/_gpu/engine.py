"""The interface behind which CUDA and OpenCL are alike."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .plan import Plan, Target

#: Where an array starts: an address under CUDA, a (buffer, offset) pair under OpenCL.
Pointer = Any
#: Enqueues a kernel on a stream, with pointers and ctypes scalars as its arguments. Under OpenCL it returns the event.
Launcher = Callable[[Any, Sequence[Any]], Any]


KINDS = ("cuda", "opencl")
T = TypeVar("T")


class Bounded(OrderedDict[Hashable, T]):
    """A cache that drops its oldest entries."""

    def __init__(self, most: int) -> None:
        self.most = most

    def add(self, key: Hashable, value: T) -> T:
        self[key] = value
        if len(self) > self.most:
            self.popitem(last=False)
        return value


class Memory:
    """Device memory that lasts as long as this object."""

    def __init__(self, pointer: Pointer) -> None:
        self.pointer = pointer


class Kernels(NamedTuple):
    pack: Launcher
    convolve: Launcher


class Engine(ABC):
    """One device. Its methods are called inside `with engine:`."""

    name: str
    target: Target
    default_stream: Any

    def __enter__(self) -> None:  # noqa: B027
        pass

    def __exit__(self, *error: object) -> None:  # noqa: B027
        pass

    @abstractmethod
    def stream(self, given: Any) -> Any:
        """A user's `stream` argument as the other methods take it."""

    @abstractmethod
    def build(self, plan: Plan) -> Kernels:
        """Compiles a plan, or finds it in the cache on disk."""

    @abstractmethod
    def allocate(self, size: int, stream: Any = None) -> Memory:
        """Memory for any stream, or more cheaply for work on `stream` alone."""

    @abstractmethod
    def moved(self, pointer: Pointer, distance: int) -> Pointer:
        """`pointer` plus so many bytes."""

    @abstractmethod
    def distance(self, start: Pointer, end: Pointer) -> float:
        """In bytes; infinite between different buffers."""

    @abstractmethod
    def copy(self, to: Pointer | np.ndarray, source: Pointer | np.ndarray, size: int, stream: Any) -> None:
        """Copies bytes in stream order. If either end is a contiguous host array, it waits for the copy."""

    @abstractmethod
    def synchronize(self, stream: Any) -> None:
        """Waits for the work on a stream."""

    def keep_for_graph(self, stream: Any, resources: Sequence[object]) -> None:  # noqa: B027
        """If a graph is being captured from `stream`, keeps resources for good: it may be replayed at any time."""

    def await_arrays(self, arrays: Sequence[Any], stream: Any) -> None:  # noqa: B027
        """Makes `stream` wait for the events that arrays carry, if this engine's do."""

    def mark_written(self, array: Any, event: Any) -> None:  # noqa: B027
        """Gives an array the event of the kernel that wrote it, if this engine's arrays carry events."""


@cache
def engine_module(kind: str) -> ModuleType:
    """The module of "cuda" or "opencl", which has `engine(index)` and `device_names()`."""
    try:
        return import_module(f".{kind}", __package__)
    except ImportError as error:
        raise ImportError(f"{kind} devices need an extra: pip install 'dnnlx[{kind}]' ({error})") from error
