"""How many threads run a job, and in which floating-point mode."""

import math
import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import threadpoolctl

from . import dnnlx_jit

MOST_THREADS = 1024


def set_num_threads(n: int) -> None:
    """Sets how many threads a call may use, the caller included. Results do not depend on it."""
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, got {n!r}")
    if not 1 <= operator.index(n) <= MOST_THREADS:
        raise ValueError(f"n must be from 1 to {MOST_THREADS}, got {n}")
    dnnlx_jit.set_threads(n)


def get_num_threads() -> int:
    """How many threads a call may use."""
    return dnnlx_jit.threads()


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Within the block, this thread's calls treat denormal inputs and results as zero, which some CPUs do faster."""
    previous = dnnlx_jit.set_flushing(True)
    try:
        yield
    finally:
        dnnlx_jit.set_flushing(previous)


def cgroup_quota(root: Path = Path("/")) -> float:
    """The CPUs that this process's control groups allow: the least over its group and that group's parents."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            relative = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / level for level in (relative, *relative.parents)):
                with suppress(OSError, ValueError):  # no file, or "max": no limit at this level
                    quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                    quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def default_threads(environment: Mapping[str, str], cpus: int, quota: float) -> int:
    for name in ("DNNLX_NUM_THREADS", "OMP_NUM_THREADS"):
        first = environment.get(name, "").split(",")[0].strip()  # OpenMP allows one number per nesting level
        if first.isdecimal() and int(first) > 0:
            return min(int(first), MOST_THREADS)
        if first and name == "DNNLX_NUM_THREADS":
            raise ValueError(f"{name} must be a positive integer, got {environment[name]!r}")
    return min(math.ceil(min(cpus, quota)), MOST_THREADS)


class PoolController(threadpoolctl.LibController):
    user_api = internal_api = "dnnlx"
    filename_prefixes = ("dnnlx_jit",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(min(max(num_threads, 1), MOST_THREADS))

    def get_version(self) -> str:
        from .. import __version__

        return __version__


threadpoolctl.register(PoolController)
_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_quota = cgroup_quota()
MACHINE_CPUS = default_threads({}, os.cpu_count() or 1, _quota)
set_num_threads(default_threads(os.environ, _cpus, _quota))
