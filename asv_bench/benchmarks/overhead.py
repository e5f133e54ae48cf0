"""What a call costs beyond its kernel: problems so small that nothing else shows."""

from dataclasses import replace

import dnnlx

from .problems import Conv, Gemm, Lrn, Pool, Reorder, Resample

TINY = {
    "conv": Conv(1, 16, (2, 2), 16, (1, 1)),
    "conv_backward_data": Conv(1, 16, (2, 2), 16, (1, 1), step="bwd_d"),
    "brgemm": Gemm(2, 4, 16, 4, step="brgemm"),
    "matmul": Gemm(1, 4, 16, 4),
    "lrn": Lrn(1, 16, (2, 2)),
    "resample": Resample(1, 16, (2, 2), (3, 3)),
    "pool": Pool(1, 16, (2, 2), 2, 2),
    "reorder": Reorder(1, 16, (2, 2)),
}


class WarmCall:
    params = (list(TINY), [False, True])
    param_names = ("function", "plain")

    def setup(self, function: str, plain: bool) -> None:
        self.call = replace(TINY[function], plain=plain).call()
        self.call()

    def time_call(self, *params: object) -> None:
        self.call()


class FirstCall:
    """Checking, planning and generating code, which must not grow with the data."""

    params = ([1000, 100_000],)
    param_names = ("length",)

    def time_conv(self, length: int) -> None:
        x, w = dnnlx.TensorDesc((1, 32, length), "f4"), dnnlx.TensorDesc((32, 32, 3), "f4")
        dnnlx.Conv(dnnlx.ConvDesc(x, w, dilation=5))


class Import:
    def timeraw_import(self) -> tuple[str, str]:
        return "import dnnlx", "import numpy"
