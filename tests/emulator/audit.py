"""Finds instructions that a kernel's set lacks. A CPU that has more would run them without complaint."""

import ctypes
import mmap

from iced_x86 import CpuidFeature, Decoder, Mnemonic

from .memory import Fault

_NAMES = {number: name for name, number in vars(CpuidFeature).items() if name.isupper()}
_AVX2 = {"INTEL8086", "INTEL186", "INTEL386", "X64", "CMOV", "MULTIBYTENOP", "PREFETCHW", "SSE", "SSE2"}
_AVX2 |= {"AVX", "AVX2", "FMA", "F16C", "BMI2"}
ALLOWED = {"portable": set(), "avx2": _AVX2, "avx2_vnni": _AVX2 | {"AVX_VNNI"}}
ALLOWED["avx512"] = _AVX2 | {"AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"}
ALLOWED["avx512_vnni"] = ALLOWED["avx512"] | {"AVX512_VNNI"}
ALLOWED["avx512_bf16"] = ALLOWED["avx512_vnni"] | {"AVX512_BF16"}
ALLOWED["avx512_fp16"] = ALLOWED["avx512_bf16"] | {"AVX512_FP16"}
ALLOWED["amx"] = ALLOWED["avx512_fp16"] | {"AMX_TILE", "AMX_INT8", "AMX_BF16"}


def features(code):
    """Those of the instructions from this address to the first `ret`, reading no page beyond that."""
    kinds, at, end = {}, code, code
    while True:
        end += mmap.PAGESIZE - end % mmap.PAGESIZE
        for instruction in Decoder(64, ctypes.string_at(at, end - at), ip=at):
            if instruction.is_invalid:  # cut by the end of the page
                break
            kinds[instruction.code], at = instruction, instruction.next_ip
            if instruction.mnemonic == Mnemonic.RET:
                return {_NAMES[number] for kind in kinds.values() for number in kind.cpuid_features()}
        if end - at >= 15:
            raise Fault(f"no valid instruction at +{at - code:#x}")


class Audit:
    def __init__(self, isa):
        self.isa, self.used, self.seen = isa, set(), {}

    def check(self, code):
        key = code, ctypes.string_at(code, mmap.PAGESIZE - code % mmap.PAGESIZE)  # addresses are reused
        if key not in self.seen:
            self.seen[key] = features(code)
        self.used |= self.seen[key]
        if beyond := self.used - ALLOWED[self.isa]:
            raise Fault(f"a kernel for {self.isa} needs {', '.join(sorted(beyond))}")
