"""What a report of a fault or a timing should say about the installation."""

import platform

import ml_dtypes
import numpy as np

from ._core import cpu
from ._core.cache import cache_info
from ._core.kernels import isa
from ._core.threads import get_num_threads


def show_config() -> None:
    """Prints the versions, the instruction set, the thread count and the cache sizes in use."""
    from . import __version__

    machine = cpu.machine()
    facts = {
        "dnnlx": __version__,
        "Python": f"{platform.python_version()}, NumPy {np.__version__}, ml_dtypes {ml_dtypes.__version__}",
        "system": f"{platform.system()} {platform.machine()}",
        "instruction set": f"{isa()} (usable: {', '.join(cpu.usable_isas())})",
        "threads": get_num_threads(),
        "data caches": f"L1 {machine.l1_bytes >> 10} KiB, L2 {machine.l2_bytes >> 10} KiB",
        "primitive cache": f"at most {cache_info().max_bytes >> 20} MiB",
    }
    for name, value in facts.items():
        print(f"{name:<17}{value}")
