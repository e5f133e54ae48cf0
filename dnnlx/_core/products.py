"""What plans know of brgemm's products: which instruction sums them, and the tiles that it works on."""

from . import cpu
from .dtypes import BF16, F64, S8, S32, DType
from .kernels import Dot


def choose_dot(machine: cpu.Machine, a: DType, b: DType, sums: DType, k: int, fpmath: str, wide: bool = False) -> Dot:
    """The fastest exact way to sum k products. `wide` says that integers have zero points which U8S8 cannot serve."""
    if sums == S32:
        return Dot.U8S8 if machine.vnni and b == S8 and not wide else Dot.S16
    if sums == F64:
        return Dot.F64
    in_bfloat16 = a == b == BF16 or (fpmath == "bf16" and a.itemsize + b.itemsize > 4)
    has_pairs = machine.has("avx512_bf16") and not machine.keeps_denormals
    return Dot.BF16 if in_bfloat16 and has_pairs and k % 2 == 0 else Dot.F32


def tile_rows(machine: cpu.Machine, dot: Dot, vectors: int, crossed: bool = False) -> int:
    """The most rows that a brgemm tile of this width should have: its sums, a row of B and an A fill the registers."""
    temporaries = (2 if dot == Dot.S16 and not machine.vnni else 1) + crossed * (vectors + 3)
    if crossed and machine.weaves:  # a third row of B, and no register for a float of A
        temporaries += vectors - 2 * (dot == Dot.F32)
    return min((machine.registers - vectors - temporaries) // vectors, 14)


# AMX works on blocks of 2 x 2 tiles. A tile has 16 rows, a vector's columns, and 16 steps of k.
AMX_SIDE, AMX_BLOCK = 16, 32
AMX_CALL_CYCLES = 300  # the wait for the last block's sums, which no products hide


def uses_amx(machine: cpu.Machine, dot: Dot, rows: int) -> bool:
    """Whether products of this many rows go to tiles. The generator still gives very small ones to vectors."""
    return machine.has("amx") and dot in (Dot.BF16, Dot.U8S8) and rows >= 4


def amx_step_cycles(rows: int, vectors: int) -> float:
    """Of one step of k: a tile takes a cycle however few its rows, and one without a neighbour waits for loads."""
    return -(-rows // AMX_SIDE) * (vectors + vectors % 2 / 2)


def amx_paid_steps(steps: int) -> int:
    """What a term of this depth costs: whole tiles, or if it is very shallow the time that vectors take."""
    return steps + -steps % AMX_SIDE if steps >= 4 else 8 * steps
