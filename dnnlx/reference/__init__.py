"""dnnlx's functions as plain loops that sum in float64 or int64: the oracle behind `dnnlx.verify()`.

They share argument checks with the fast path, through the descriptors, and no arithmetic. A family adds one module
with an oracle for each primitive, which gives the sums; `frame` and `epilogue` do the rest::

    @oracle(Pool)
    def pool_sums(call):
        x = planes(call.inputs[0], call.desc.layout)
        ...
        return Sums(y, layout=call.desc.layout)

    def pool(x, size, *, out=None, **options):
        return answer(pool_sums, PoolDesc(x, size, out=out, **options), x, out=out)
"""

from .convolution import conv, conv_backward_data, conv_backward_weights, conv_transpose
from .gemm import brdgmm, brgemm, matmul
from .normalization import lrn, lrn_backward
from .pooling import pool, pool_backward
from .reordering import reorder
from .resampling import resample, resample_backward
from .verification import MismatchError, verify

__all__ = [
    "MismatchError",
    "brdgmm",
    "brgemm",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "lrn",
    "lrn_backward",
    "matmul",
    "pool",
    "pool_backward",
    "reorder",
    "resample",
    "resample_backward",
    "verify",
]
