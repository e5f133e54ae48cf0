from collections.abc import Sequence

from ..._core.dtypes import DType
from ..._core.packing import Packer
from ..problem import Problem
from .passes import Radices

class Spectra(Packer):
    def __init__(
        self, p: Problem, dtype: DType, shape: Radices, strides: Sequence[int], nanoseconds: float
    ) -> None: ...
