"""The process's memory as emulated code may use it: whatever would fault on the CPU raises Fault."""

import ctypes
import os

import numpy as np

PAGE = 4096

_libc = ctypes.CDLL(None)
_libc.read.argtypes = _libc.write.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]


class Fault(AssertionError):
    """What the hardware would have refused."""


class HostMemory:
    def __init__(self):
        self.outlet, self.inlet = os.pipe()

    def check(self, address, write):
        """Sends the byte through a pipe, and back if `write`: a system call fails where an instruction would crash."""
        if _libc.write(self.inlet, address, 1) == 1:
            if write and _libc.read(self.outlet, address, 1) == 1:
                return
            os.read(self.outlet, 1)
            if not write:
                return
        raise Fault(f"cannot {'write' if write else 'read'} address {address:#x}")

    def rows(self, address, stride, count, width, write=False):
        """A view of `count` rows of `width` bytes."""
        starts = [address + row * stride for row in range(count)]
        for byte in {(start + at) // PAGE: start + at for start in starts for at in (0, width - 1)}.values():
            self.check(byte, write)
        low = min(starts)
        span = (ctypes.c_char * (max(starts) + width - low)).from_address(low)
        return np.ndarray((count, width), np.uint8, span, address - low, (stride, 1))
