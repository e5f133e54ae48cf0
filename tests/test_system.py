"""What happens when the system refuses tiles or executable pages."""

import errno
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python

import dnnlx
from dnnlx._core import cpu, dnnlx_jit

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="these system calls are those of Linux on x86-64"
)

# A product that reaches tiles where there are any.
CHECK = """
import numpy as np, dnnlx
assert (dnnlx.matmul(np.full((64, 256), 255, np.uint8), np.full((256, 64), 127, np.int8)) == 256 * 255 * 127).all()
print(dnnlx.isa())
"""

SMALL_SIGNAL_STACK = """
import ctypes
stack = ctypes.create_string_buffer(8192)  # the tiles alone are as large
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
"""


def refusing(protection):
    """A script that makes anonymous mmap, and mprotect, fail for its own process when given all of these bits."""
    load, if_equal, if_set, mask, give, mmap, mprotect, anonymous = 0x20, 0x15, 0x45, 0x54, 0x06, 9, 10, 0x20
    program = [
        (load, 0, 0, 0),  # the call's number
        (if_equal, 3, 0, mprotect),
        (if_equal, 0, 6, mmap),
        (load, 0, 0, 40),  # its fourth argument
        (if_set, 0, 4, anonymous),
        (load, 0, 0, 32),  # its third
        (mask, 0, 0, protection),
        (if_equal, 0, 1, protection),
        (give, 0, 0, 0x00050000 | errno.EACCES),
        (give, 0, 0, 0x7FFF0000),
    ]
    return f"""
import ctypes, struct
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in {program}))
prctl, word, NO_NEW_PRIVILEGES, SECCOMP, FILTER = ctypes.CDLL(None).prctl, ctypes.c_ulong, 38, 22, 2
assert prctl(NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0)) == 0
assert prctl(SECCOMP, word(FILTER), (word * 2)({len(program)}, ctypes.addressof(code))) == 0
"""


@pytest.mark.parametrize("permitted, best", [(True, "amx"), (False, "avx512_fp16")])
def test_amx_needs_permission(monkeypatch, permitted, best):
    monkeypatch.setattr(dnnlx_jit, "usable", lambda isa: True)
    monkeypatch.setattr(dnnlx_jit, "tiles_permitted", lambda: permitted)
    assert cpu.usable_isas()[-1] == best


def test_a_lower_cap_asks_for_no_tiles(monkeypatch):
    monkeypatch.setattr(dnnlx_jit, "usable", lambda isa: True)
    monkeypatch.setattr(dnnlx_jit, "tiles_permitted", lambda: pytest.fail("asked"))
    assert cpu.usable_isas("avx512_fp16")[-1] == "avx512_fp16"


@on_x86_linux
def test_tiles_refused_give_the_next_set_down():
    printed = run_python(
        SMALL_SIGNAL_STACK + CHECK + "print(dnnlx._core.dnnlx_jit.tiles_permitted())", DNNLX_MAX_ISA=""
    )
    assert printed.split() == [cpu.usable_isas("avx512_fp16")[-1], "False"]


@on_x86_linux
def test_executable_pages_refused_give_portable_kernels():
    assert run_python(refusing(4) + CHECK) == "portable"


@on_x86_linux
def test_no_page_is_asked_to_be_writable_and_executable():
    assert run_python(refusing(2 | 4) + CHECK) == dnnlx.isa()


@on_x86_linux
def test_generated_code_is_read_only():
    def executable_mappings():
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1][2] == "x"}

    dnnlx.cache_clear()
    before = executable_mappings()
    dnnlx.pool(np.ones((1, 7, 11, 13), np.float32), 3)
    added = {line.split()[1] for line in executable_mappings() - before}
    assert added == (set() if dnnlx.isa() == "portable" else {"r-xp"})
