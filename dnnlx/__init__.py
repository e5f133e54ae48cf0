"""Fast, exact deep-learning kernels for NumPy arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import post
from ._config import show_config
from ._conv.descriptors import ConvBackwardDataDesc, ConvDesc, ConvTransposeDesc
from ._conv.gradient.descriptor import ConvBackwardWeightsDesc
from ._conv.gradient.primitives import ConvBackwardWeights, conv_backward_weights
from ._conv.primitives import Conv, ConvBackwardData, conv, conv_backward_data, conv_transpose
from ._core import verbose as _verbose
from ._core.arrays import TensorDesc, Weights
from ._core.cache import cache_clear, cache_info
from ._core.kernels import isa
from ._core.threads import flush_denormals, get_num_threads, set_num_threads
from ._core.values import Quant
from ._gemm.descriptors import BrdgmmDesc, BrgemmDesc, MatmulDesc
from ._gemm.microkernel import get_include
from ._gemm.primitives import Brdgmm, Brgemm, Matmul, brdgmm, brgemm, matmul
from ._gemm.problem import BrgemmHints
from ._lrn.descriptor import LrnDesc
from ._lrn.drivers import Lrn, LrnBackward, lrn, lrn_backward
from ._pool.descriptor import PoolDesc
from ._pool.drivers import Pool, PoolBackward, pool, pool_backward
from ._reorder.driver import Reorder, ReorderDesc, reorder
from ._resample.desc import ResampleDesc
from ._resample.primitives import Resample, ResampleBackward, resample, resample_backward

if TYPE_CHECKING:
    from . import reference
    from .reference import verify

__version__ = "0.1.0"

__all__ = [
    "Brdgmm",
    "BrdgmmDesc",
    "Brgemm",
    "BrgemmDesc",
    "BrgemmHints",
    "Conv",
    "ConvBackwardData",
    "ConvBackwardDataDesc",
    "ConvBackwardWeights",
    "ConvBackwardWeightsDesc",
    "ConvDesc",
    "ConvTransposeDesc",
    "Lrn",
    "LrnBackward",
    "LrnDesc",
    "Matmul",
    "MatmulDesc",
    "Pool",
    "PoolBackward",
    "PoolDesc",
    "Quant",
    "Reorder",
    "ReorderDesc",
    "Resample",
    "ResampleBackward",
    "ResampleDesc",
    "TensorDesc",
    "Weights",
    "brdgmm",
    "brgemm",
    "cache_clear",
    "cache_info",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "flush_denormals",
    "get_include",
    "get_num_threads",
    "isa",
    "lrn",
    "lrn_backward",
    "matmul",
    "pool",
    "pool_backward",
    "post",
    "reference",
    "reorder",
    "resample",
    "resample_backward",
    "set_num_threads",
    "show_config",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Loads the reference on first use."""
    if name not in ("reference", "verify"):
        raise AttributeError(f"module 'dnnlx' has no attribute {name!r}")
    module = import_module(".reference", __name__)
    return module if name == "reference" else module.verify


_verbose.enable_from_environment()
