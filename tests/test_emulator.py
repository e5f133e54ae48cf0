"""The emulator and the audit refuse what hardware would: a check that passes there means something."""

import ctypes
import mmap
import struct

import emulator
import numpy as np
import pytest
from helpers import guarded

if not emulator.AVAILABLE:
    pytest.skip("the emulator needs Linux on x86-64", allow_module_level=True)

from emulator.audit import Audit
from emulator.machine import shared_machine
from emulator.memory import Fault

# Each takes its address from rdi. Tile loads and stores have rows 64 bytes apart.
LOAD_ZMM, STORE_ZMM, CLEAR_RBX = "62f17c481007", "62f17c481107", "31db"
CONFIGURE, STRIDE, PASS_CONFIGURATION = "c4e2784907", "b840000000", "4883c740"
LOAD_TMM0, STORE_TMM0, MULTIPLY_0_1_2, MULTIPLY_0_1_1 = "c4e27b4b0407", "c4e27a4b0407", "c4e2695ec1", "c4e2715ec1"


def assembled(*instructions):
    return guarded(np.frombuffer(bytes.fromhex("".join(instructions) + "c3").ljust(32, b"\xcc"), np.uint8))


def run(instructions, data):
    code = assembled(*instructions)
    shared_machine().call(code.ctypes.data, data.ctypes.data)


def configuration(*shapes, palette=1, then=0):
    """Tiles of these (rows, bytes), and `then` bytes between the configuration and a guard page."""
    heights, widths = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    return guarded(np.frombuffer(struct.pack("<B15x16H16B", palette, *widths, *heights) + bytes(then), np.uint8))


def test_pages_keep_their_protection():
    run([LOAD_ZMM, STORE_ZMM], guarded(np.zeros(64, np.uint8)))
    with pytest.raises(Fault, match="cannot read"):
        run([LOAD_ZMM], guarded(np.zeros(63, np.uint8)))
    page = guarded(np.zeros(mmap.PAGESIZE, np.uint8))
    run([STORE_ZMM], page)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, mmap.PROT_READ)
    with pytest.raises(Fault, match="cannot write"):
        run([LOAD_ZMM, STORE_ZMM], page)


@pytest.mark.parametrize("move", [LOAD_TMM0, STORE_TMM0])
def test_tiles_stop_at_a_guard_page(move):
    run([CONFIGURE, STRIDE, PASS_CONFIGURATION, move], configuration((3, 8), then=136))
    with pytest.raises(Fault, match="cannot"):
        run([CONFIGURE, STRIDE, PASS_CONFIGURATION, move], configuration((3, 8), then=135))


@pytest.mark.parametrize(
    "shapes, product, complaint",
    [
        ([(17, 64)], MULTIPLY_0_1_2, "impossible"),
        ([(16, 68)], MULTIPLY_0_1_2, "impossible"),
        ([(0, 64)], MULTIPLY_0_1_2, "impossible"),
        ([(1, 4)] * 9, MULTIPLY_0_1_2, "reserved"),
        ([(5, 64), (5, 12)], MULTIPLY_0_1_2, "tmm2 has 0 rows"),
        ([(5, 62), (5, 12), (3, 62)], MULTIPLY_0_1_2, "62 bytes"),
        ([(4, 64), (5, 12), (3, 64)], MULTIPLY_0_1_2, "do not agree"),
        ([(5, 60), (5, 12), (3, 64)], MULTIPLY_0_1_2, "do not agree"),
        ([(5, 64), (5, 16), (3, 64)], MULTIPLY_0_1_2, "do not agree"),
        ([(16, 64), (16, 64)], MULTIPLY_0_1_1, "bad"),
    ],
)
def test_tiles_must_have_legal_shapes(shapes, product, complaint):
    run([CONFIGURE, MULTIPLY_0_1_2], configuration((5, 64), (5, 12), (3, 64)))
    with pytest.raises(Fault, match=complaint):
        run([CONFIGURE, product], configuration(*shapes))


def test_the_callers_registers_are_watched():
    with pytest.raises(Fault, match="belongs to its caller"):
        run([CLEAR_RBX], np.zeros(1))


def test_the_audit_finds_a_later_set():
    code = assembled(CLEAR_RBX, LOAD_ZMM)
    Audit("avx512").check(code.ctypes.data)
    with pytest.raises(Fault, match="needs AVX512F"):
        Audit("avx2_vnni").check(code.ctypes.data)
