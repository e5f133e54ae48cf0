"""A contender's process: it times each problem that it reads, and prints the answer."""

import ctypes
import json
import math
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Iterable
from importlib import import_module
from itertools import islice
from typing import Any

from benchmarks.problems import Call, Problem

from dnnlx._core.primitive import observers

from .applications import Application

# The module that holds the function of each peer's name.
PEERS = {
    "onednn": "native",
    "libxsmm": "native",
    "pytorch": "pytorch",
    "onnxruntime": "runtimes",
    "openvino": "runtimes",
    "ncnn": "runtimes",
    "numpy": "scientific",
    "scipy": "scientific",
    "opencv": "scientific",
}
EVERYDAY = (
    "pytorch",
    "numpy",
    "scipy",
    "opencv",
)  # they take fresh arrays on every call, so `plain` problems are theirs
JUDGE = "judge"
SECONDS = 0.04  # for each way of solving a problem
PATIENCE = 10  # seconds, after which a peer's way is given up
PR_SET_PDEATHSIG = 1
MARK, IF_STOPPED = "answer: ", "times if stopped: "  # peers print lines of their own


def seconds_per_call(call: Call) -> float:
    """The median of warm calls."""
    call()
    samples, repeats, start = [], 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS or (len(samples) < 5 and elapsed < 25 * SECONDS):
        before = time.perf_counter()
        for _ in range(repeats):
            call()
        samples.append((time.perf_counter() - before) / repeats)
        repeats = math.ceil(3e-4 / samples[-1])
    return statistics.median(samples)


def best_way(calls: Iterable[Call], times: list[float]) -> dict[str, Any]:
    """Goes on after the ways whose `times` an earlier process found.

    An alarm that has no handler ends the process, which also stops a call that is in native code.
    """
    for call in islice(calls, len(times), None):
        print(IF_STOPPED + json.dumps([*times, math.inf]), flush=True)
        signal.alarm(PATIENCE)
        try:
            times = [*times, seconds_per_call(call)]
        finally:
            signal.alarm(0)
    best = min(times, default=None)
    return {"seconds": None, "error": f"stopped after {PATIENCE} s"} if best == math.inf else {"seconds": best}


def implementations(call: Call) -> str:
    seen = {}
    observers.append(lambda primitive, *rest: seen.setdefault(primitive.impl.split(":")[0]) or rest[-1]())
    try:
        call()
    finally:
        observers.pop()
    return " ".join(seen)


def ways(name: str, p: Problem) -> Iterable[Call]:
    if isinstance(p, Application):
        return getattr(p, name, tuple)()
    if p.plain and name not in EVERYDAY:
        return ()
    return getattr(import_module(f".{PEERS[name]}", __package__), name)(p)


def answer(name: str, p: Problem, times: list[float]) -> dict[str, Any]:
    if name == JUDGE:
        is_right = type(p).is_right if isinstance(p, Application) else import_module(".pytorch", __package__).is_right
        return {"right": is_right(p)}
    if name == "dnnlx":
        call = p.call()
        return {"impl": implementations(call), "seconds": seconds_per_call(call)}
    return best_way(ways(name, p), times)


def main(name: str) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # or it could stay suspended for ever
    while sys.stdin.buffer.peek(1):
        problem, times = pickle.load(sys.stdin.buffer)
        try:
            reply = answer(name, problem, times)
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(MARK + json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
