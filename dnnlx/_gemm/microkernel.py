"""What callers of the microkernel need in Python."""

from pathlib import Path


def get_include() -> str:
    """The directory of dnnlx.h, for C code and for Cython modules that `cimport dnnlx`."""
    return str(Path(__file__).parents[1] / "include")
