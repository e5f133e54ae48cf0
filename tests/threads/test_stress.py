import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_pool_alone(tmp_path, monkeypatch):
    """CXX and CXXFLAGS choose the compiler and, for instance, a sanitizer."""
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # a sanitizer that was loaded for Python's sake
    compiler = shlex.split(os.environ.get("CXX", sysconfig.get_config_var("CXX")))
    flags = ["-std=c++17", "-pthread", f"-I{ROOT / 'include'}", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    sources = [Path(__file__).with_name("stress.cpp"), ROOT / "dnnlx/_jit/threads.cpp", ROOT / "dnnlx/_jit/cpu.cpp"]
    subprocess.run([*compiler, *flags, *sources, "-o", tmp_path / "stress"], check=True)
    done = subprocess.run([tmp_path / "stress"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")
