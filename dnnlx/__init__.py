"""Fast, exact deep-learning kernels for NumPy arrays."""

from . import post
from ._core import verbose as _verbose
from ._core.arrays import TensorDesc, Weights
from ._core.kernels import isa
from ._core.primitive import cache_clear, cache_info
from ._core.threads import flush_denormals, get_num_threads, set_num_threads
from ._core.values import Quant

__version__ = "0.1.0"

__all__ = [
    "Quant",
    "TensorDesc",
    "Weights",
    "cache_clear",
    "cache_info",
    "flush_denormals",
    "get_num_threads",
    "isa",
    "post",
    "set_num_threads",
]

_verbose.enable_from_environment()
