"""dnnlx as a guest in a process: fork, the GIL, the floating-point mode, memory and threads."""

import platform
import sys
import weakref

import numpy as np
import pytest
from helpers import run_python
from threads import REUSING_MEMORY

import dnnlx
from dnnlx import TensorDesc, post
from dnnlx._core.threads import default_threads

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
        import os, signal, threading, time
        import numpy as np, dnnlx
        rng = np.random.default_rng(0)
        x, w = rng.standard_normal((4, 32, 40, 40), "f4"), rng.standard_normal((32, 32, 3, 3), "f4")
        expected = dnnlx.conv(x, w)
"""


def script(source, **environment):
    return run_python(PRELUDE + source, **{"DNNLX_NUM_THREADS": "3"} | environment)


def test_fork_while_another_thread_computes():
    source = """
        def keep_busy():
            while True:
                dnnlx.conv(x, w)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(0 if np.array_equal(dnnlx.conv(x, w), expected) else 1)
            print(os.waitpid(child, 0)[1], np.array_equal(dnnlx.conv(x, w), expected))
    """
    assert script(source).splitlines() == ["0 True"] * 10


def test_the_gil_is_released_and_ctrl_c_ends_a_long_call():
    source = """
        import sys
        x, w = np.ones((1, 1, 4_000_000), "f4"), dnnlx.Weights(np.ones((64, 1, 100_000), "f4"))
        primitive = dnnlx.Conv(dnnlx.ConvDesc(x, w, stride=4, algorithm="direct"))
        sys.setswitchinterval(1000)  # the timer can now run only if the call lets it
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        try:
            primitive(x, w)
        except KeyboardInterrupt:
            print("interrupted", dnnlx.conv([[[2.0]]], [[[3.0]]]).item())
    """
    assert script(source) == "interrupted 6.0"


@LINUX
@pytest.mark.skipif(platform.machine() != "x86_64", reason="knows the layout of x86's fenv_t")
def test_the_callers_floating_point_mode_is_neither_used_nor_changed():
    source = """
        import ctypes
        libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        tiny = x * np.float32(2.0**-135)
        calls = [
            lambda: dnnlx.conv(x, w),
            lambda: dnnlx.conv(tiny, w),
            lambda: dnnlx.conv(x, w, post_ops=[dnnlx.post.mul(0.75)], dtype=np.int8),
        ]
        wanted = [call().tobytes() for call in calls]
        libm.fegetenv(state)
        state[7] = mode = 0x1F80 | 0x8040 | 0x4000  # MXCSR: flush to zero, and round upwards
        libm.fesetenv(state)
        print([call().tobytes() == bits for call, bits in zip(calls, wanted)])
        libm.fegetenv(state)
        print(state[7] & ~0x3F == mode)
    """
    assert script(source).splitlines() == ["[True, True, True]", "True"]


@LINUX
def test_no_openmp_and_no_page_both_writable_and_executable():
    source = """
        maps = [line.split() for line in open("/proc/self/maps")]
        print([m for m in maps if "wx" in m[1] or os.path.basename(m[-1]).startswith(("libgomp", "libomp", "libiomp"))])
    """
    assert script(source) == "[]"


@LINUX
def test_memory_and_mappings_level_off():
    source = """
        def usage():
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
            return resident, len(open("/proc/self/maps").readlines())
        x, w, marks = np.ones((1, 2, 3003, 4), "f4"), dnnlx.Weights(w[:2, :2]), []
        for height in range(3, 3003):
            dnnlx.conv(x[:, :, :height], w)
            marks += [usage()] if height % 1500 == 2 else []
        info = dnnlx.cache_info()
        print(info.entries < 1500, info.bytes <= info.max_bytes == 32 << 20, len(w.packed) < 10)
        print(marks[1][0] - marks[0][0] < 8 << 20, marks[1][1] - marks[0][1] < 100)
    """
    assert script(source, **REUSING_MEMORY).split() == ["True"] * 5


def test_the_cache_keeps_no_array_alive():
    dnnlx.cache_clear()
    arrays = [np.ones(shape, "f4") for shape in [(1, 2, 3), (2, 2, 1), 2, (1, 2, 3), (1, 2, 3)]]
    dnnlx.conv(*arrays[:3], post_ops=[post.add(arrays[3])], out=arrays[4])
    alive = list(map(weakref.ref, arrays))
    del arrays
    assert [reference() for reference in alive] == [None] * 5


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_code_and_scratch_do_not_grow_with_the_data(isa, order):
    for length in (129024, 129024 * 1000 + 1):
        desc = dnnlx.ConvDesc(TensorDesc((1, 32, length), "f4", order), TensorDesc((32, 32, 3), "f4"), dilation=5)
        for primitive in (dnnlx.Conv(desc), dnnlx.ConvBackwardData(desc)):
            assert sum(kernel.code_bytes for kernel in primitive.kernels) < 256 << 10
            assert primitive.scratch_bytes < 4 << 20


def test_who_sets_the_thread_count():
    assert default_threads({"DNNLX_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, 64, 2) == 5
    assert default_threads({"OMP_NUM_THREADS": "3,1"}, 64, 2) == 3
    with pytest.raises(ValueError, match="DNNLX_NUM_THREADS must be a positive integer"):
        default_threads({"DNNLX_NUM_THREADS": "0"}, 64, 2)


def test_environment_variables():
    source = "import sys; sys.stderr = sys.stdout; import dnnlx; dnnlx.conv([[[1.0]]], [[[2.0]]])"
    (line,) = run_python(source, DNNLX_VERBOSE="1", DNNLX_MAX_ISA="portable").splitlines()
    assert line.startswith("dnnlx: Conv(ConvDesc(") and ":portable " in line and line.endswith(" us")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 2048, 64, 64, 64), (32, 1024, 16, 16, 1), {"groups": 2}),
        ((2, 1024, 500, 4000), (256, 1024, 3, 1), {"stride": 50, "dilation": 300}),
        ((2, 2048, 4000, 64), (2048, 1, 16, 1), {"stride": 16, "groups": 2048}),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_wide_strides_and_large_kernels_need_little_scratch(x_shape, w_shape, options, dtype):
    for order in (None, (0, *range(2, len(x_shape)), 1)):
        desc = dnnlx.ConvDesc(TensorDesc(x_shape, dtype, order), TensorDesc(w_shape, "f4"), padding="same", **options)
        for primitive in (dnnlx.Conv, dnnlx.ConvBackwardData, dnnlx.ConvBackwardWeights):
            assert primitive(desc).scratch_bytes < 16 << 20
