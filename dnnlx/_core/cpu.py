"""The instruction set in use, and what plans need to know of the CPU."""

import math
import os
from typing import NamedTuple

from . import dnnlx_jit, threads
from .dnnlx_jit import PAGE
from .dtypes import F64, DType

# In the order of Isa in kernel.hpp.
ISAS = ("portable", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx")
_RANKS = {isa: rank for rank, isa in enumerate(ISAS)}
_VECTOR_BYTES = {isa: 64 if rank >= _RANKS["avx512"] else 32 for isa, rank in _RANKS.items()}
LAST_CACHE_BYTES = 32 << 20  # at most: a larger one is shared among many cores, and slow


def l1_sets(stride_bytes: int) -> int:
    """How many of L1's 64 sets hold rows that are so far apart. A set has room for 8 or 12 lines."""
    return min(PAGE // math.gcd(stride_bytes, PAGE), 64)


class Machine(NamedTuple):
    isa: str
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int = 8 << 20
    cores: int = 1  # that the machine offers, whatever the thread count or affinity, which must not change results
    keeps_denormals: bool = False  # rules out the bfloat16 products, which do not
    spare_adders: bool = False  # additions run beside multiply-adds
    half_width: bool = False  # a vector of AVX-512 takes two turns in a pipe

    def has(self, isa: str) -> bool:
        return _RANKS[self.isa] >= _RANKS[isa]

    @property
    def vnni(self) -> bool:
        return self.isa == "avx2_vnni" or self.has("avx512_vnni")

    @property
    def crosses(self) -> bool:
        """Whether crossed products (balance.hpp) of floats beat plain ones."""
        return self.spare_adders and self.has("avx512" if self.half_width else "avx2")

    @property
    def weaves(self) -> bool:
        """Whether they must be woven with plain ones for that (x86/crossing.hpp)."""
        return self.half_width and self.has("avx512")

    @property
    def adds_beside_dots(self) -> bool:
        """Whether integer dot products leave pipes to other work."""
        return self.spare_adders and self.has("avx512_vnni")

    @property
    def vector_bytes(self) -> int:
        return _VECTOR_BYTES[self.isa]

    @property
    def registers(self) -> int:
        return _VECTOR_BYTES[self.isa] // 2

    @property
    def needs_l1(self) -> bool:
        """Whether tiles are so small that a step is over before L2 could bring a line for each operand."""
        return self.registers == 16

    def lanes(self, sums: DType) -> int:
        return _VECTOR_BYTES[self.isa] // (8 if sums == F64 else 4)

    def prefetches(self, moved: int) -> bool:
        """Whether a job that reads and writes so many bytes will miss the last cache often enough to fetch ahead."""
        return moved > min(self.l3_bytes, LAST_CACHE_BYTES) // 2

    def streams(self, moved: float) -> bool:
        """Whether its result should bypass the cache, which other programs share."""
        return moved > 0.9 * min(self.l3_bytes, LAST_CACHE_BYTES)

    def lines_held(self, stride_bytes: int) -> int:
        """How many cache lines that lie so far apart L1 can hold at once."""
        return max(l1_sets(stride_bytes) * self.l1_bytes // PAGE, 1)

    def lines_held_in_l2(self, stride_bytes: int) -> int:
        """The same for L2, taken to have eight ways."""
        return self.l2_bytes // max(math.gcd(stride_bytes, self.l2_bytes // 8), 64)

    def spilled(self, nbytes: float) -> float:
        """About what share of a working set does not stay in L2."""
        return min(max(nbytes / self.l2_bytes - 0.7, 0), 1)

    def nanoseconds(self, cycles: float, written: int = 0) -> float:
        """A rough time, good enough to decide how many threads a job deserves.

        The first bytes `written` count against it: each core's prefetchers run on into the next one's share of them.
        """
        time = cycles / (0.5 if self.isa == "portable" else 3.5)
        return max(time - 0.018 * min(written, 200_000), time / 8)


def usable_isas(cap: str = ISAS[-1]) -> list[str]:
    """The instruction sets up to `cap` that this process can run, best last."""
    present = (isa for number, isa in enumerate(ISAS[: ISAS.index(cap) + 1]) if dnnlx_jit.usable(number))
    return [isa for isa in present if isa != "amx" or dnnlx_jit.tiles_permitted()]


def machine() -> Machine:
    return _machine


def use_isa(isa: str) -> None:
    """Plans and kernels made from now on target `isa`, whether or not the CPU has it. For tests."""
    global _machine
    l1, l2, l3 = map(dnnlx_jit.data_cache_bytes, (1, 2, 3))
    spare_adders, half_width = dnnlx_jit.spare_adders(), dnnlx_jit.half_width()
    _machine = Machine(isa, l1, l2, l3, threads.MACHINE_CPUS, spare_adders=spare_adders, half_width=half_width)


def _cap() -> str:
    cap = os.environ.get("DNNLX_MAX_ISA", "").strip().lower() or ISAS[-1]
    if cap not in ISAS:
        raise ValueError(f"DNNLX_MAX_ISA must be one of {', '.join(ISAS)}; got {cap!r}")
    return cap


_machine: Machine
use_isa(usable_isas(_cap())[-1])
