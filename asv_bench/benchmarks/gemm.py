"""Matrix products: by shape and type."""

from dataclasses import replace

from .measured import Measured
from .problems import Gemm

PRODUCTS = {
    "brgemm 1 of 16x6x48": Gemm(1, 16, 6, 48, step="brgemm"),
    "brgemm 16 of 32x32x32": Gemm(16, 32, 32, 32, step="brgemm"),
    "brgemm 64 of 23x37x19": Gemm(64, 23, 37, 19, step="brgemm"),
    "brgemm 8 of 128x128x128": Gemm(8, 128, 128, 128, step="brgemm"),
    "brdgmm 9 of 56x256": Gemm(9, 56, 256, 1, step="brdgmm"),
    "matmul 10000 of 4x4x4": Gemm(10000, 4, 4, 4),
    "matmul 96 of 128x128x64": Gemm(96, 128, 128, 64),
    "matmul 8x1000x2048": Gemm(1, 8, 1000, 2048),
    "matmul 600x43x1153, plain b": Gemm(1, 600, 43, 1153, plain=True),
    "matmul 768x768x768": Gemm(1, 768, 768, 768),
}


class Products(Measured):
    params = (list(PRODUCTS), ["f32", "bf16", "f16", "f64", "u8"])
    param_names = ("product", "dtype")

    def problem(self, product: str, dtype: str) -> Gemm:
        return replace(PRODUCTS[product], dtype=dtype)
