"""AMX, with the checks by which the hardware raises #GP and #UD (Intel's manual: LDTILECFG, classes AMX-E1 to E6)."""

import ml_dtypes
import numpy as np
from iced_x86 import Mnemonic, Register

from .memory import Fault

TILES, MOST_ROWS, MOST_BYTES = 8, 16, 64  # palette 1


def flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def multiply_bytes(c, a, b):
    b = b.view(np.int8).reshape(len(b), -1, 4).swapaxes(1, 2).reshape(4 * len(b), -1)
    c.view(np.int32)[...] += (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32)  # below 2**24: exact


def multiply_bfloat16(c, a, b):
    """Even and odd products are summed apart, and denormals count as zero."""
    with np.errstate(all="ignore"):
        a, b = (flushed(tile.view(ml_dtypes.bfloat16).astype(np.float32)) for tile in (a, b))
        sums = flushed(a[:, ::2] @ b[:, ::2] + a[:, 1::2] @ b[:, 1::2])
        c.view(np.float32)[...] = flushed(flushed(c.view(np.float32)) + sums)


PRODUCTS = {Mnemonic.TDPBUSD: multiply_bytes, Mnemonic.TDPBF16PS: multiply_bfloat16}


class Tiles:
    def __init__(self, memory):
        self.memory, self.configurations = memory, 0
        self.data = np.zeros((TILES, MOST_ROWS, MOST_BYTES), np.uint8)
        self.configure(bytes(64))

    def spoil(self):
        """No kernel may count on what an earlier one left in the tiles."""
        self.data[...] = 0xFF

    def configure(self, config):
        palette, start_row = config[:2]
        widths, heights = np.frombuffer(config, "<u2", 16, 16).tolist(), list(config[48:])
        if palette > 1 or (palette and (any(config[2:16]) or any(widths[TILES:]) or any(heights[TILES:]))):
            raise Fault("ldtilecfg: an unknown palette, or a reserved byte that is not zero")
        self.shapes = list(zip(heights, widths, strict=True))[:TILES] if palette else [(0, 0)] * TILES
        if any(rows > MOST_ROWS or width > MOST_BYTES or bool(rows) != bool(width) for rows, width in self.shapes):
            raise Fault(f"ldtilecfg: impossible shapes {self.shapes}")
        if palette and start_row:
            raise Fault("ldtilecfg: start_row is for the CPU to set")
        self.config = config if palette else bytes(64)
        self.data[...] = 0

    def tile(self, register):
        rows, width = self.shapes[register - Register.TMM0]
        if not rows or width % 4:
            raise Fault(f"tmm{register - Register.TMM0} has {rows} rows of {width} bytes")
        return self.data[register - Register.TMM0, :rows, :width]

    def execute(self, instruction, base, index):
        """`base` includes the displacement, and `index` the scale: it is the stride of a tile's rows."""
        mnemonic, registers = instruction.mnemonic, [instruction.op_register(n) for n in range(instruction.op_count)]
        if mnemonic in PRODUCTS:
            c, a, b = map(self.tile, registers)  # the decoder refuses one that is named twice
            if c.shape != (len(a), b.shape[1]) or a.shape[1] != 4 * len(b):
                raise Fault(f"{instruction}: the shapes {c.shape}, {a.shape} and {b.shape} in bytes do not agree")
            PRODUCTS[mnemonic](c, a, b)
        elif mnemonic in (Mnemonic.TILELOADD, Mnemonic.TILELOADDT1):
            tile = self.tile(registers[0])
            tile[...] = self.memory.rows(base, index, *tile.shape)
        elif mnemonic == Mnemonic.TILESTORED:
            tile = self.tile(registers[1])
            self.memory.rows(base, index, *tile.shape, write=True)[...] = tile
        elif mnemonic == Mnemonic.TILEZERO:
            self.tile(registers[0])[...] = 0
        elif mnemonic == Mnemonic.LDTILECFG:
            self.configurations += 1
            self.configure(self.memory.rows(base + index, 0, 1, 64).tobytes())
        elif mnemonic == Mnemonic.STTILECFG:
            self.memory.rows(base + index, 0, 1, 64, write=True)[0] = list(self.config)
        elif mnemonic == Mnemonic.TILERELEASE:
            self.configure(bytes(64))
        else:
            raise Fault(f"cannot emulate {instruction}")
