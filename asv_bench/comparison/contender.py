"""Each contender has a process of its own, so that no thread pool disturbs another and a crash costs one problem."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.problems import Problem

from . import worker
from .native import CXX_RUNTIME


class Contender:
    """Between problems its process is suspended, since idle pools spin for up to 200 ms."""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.process: subprocess.Popen | None = None
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        self.environment |= dict.fromkeys(("OMP_NUM_THREADS", "DNNLX_NUM_THREADS"), str(threads))
        if worker.PEERS.get(name) == "native" and CXX_RUNTIME.exists():
            self.environment["LD_PRELOAD"] = str(CXX_RUNTIME)

    def ask(self, p: Problem, times: list[float] | None = None) -> dict[str, Any]:
        """An answer that failed holds "error". `times` are those of the first ways, if a process was stopped."""
        if self.process and self.process.poll() is not None:
            self.close()
        process = self.process = self.process or self.start()
        process.send_signal(signal.SIGCONT)
        pickle.dump((p, times or []), process.stdin)
        process.stdin.flush()
        for raw in process.stdout:
            line = raw.decode(errors="replace")
            if worker.IF_STOPPED in line:
                times = json.loads(line.partition(worker.IF_STOPPED)[2])
            if worker.MARK in line:
                process.send_signal(signal.SIGSTOP)
                return json.loads(line.partition(worker.MARK)[2])
        status = process.wait()
        self.close()
        return self.ask(p, times) if status == -signal.SIGALRM else {"error": f"the process ended with status {status}"}

    def start(self) -> subprocess.Popen:
        return subprocess.Popen(
            [sys.executable, "-m", worker.__name__, self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env=self.environment,
        )

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.process = None
