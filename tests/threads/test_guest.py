"""The public functions beside other threads, forks and signals. What could hang runs in a process of its own."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from helpers import assert_same, run_python

import dnnlx
from dnnlx._core.threads import cgroup_quota, default_threads

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

START = """
import os, signal, threading, time, warnings
import numpy as np, dnnlx
warnings.simplefilter("ignore", DeprecationWarning)  # of fork beside threads
dnnlx.set_num_threads(4)
rng = np.random.default_rng(0)
x, w = rng.random((8, 16, 48, 48), np.float32), rng.random((16, 16, 3, 3), np.float32)
expected = dnnlx.conv(x, w)

def works():
    return (dnnlx.conv(x, w) == expected).all()

def long_call():
    "A call of three million million operations, with nothing left to do before its work."
    arrays = np.ones((4, 32, 512, 512), np.float32), np.ones((32, 32, 41, 41), np.float32)
    primitive = dnnlx.Conv(dnnlx.ConvDesc(*arrays, algorithm="direct"))
    return lambda: primitive(*arrays)

def within(handler):
    "Makes the long call, in which a signal arrives for this handler once the work is under way."
    call = long_call()
    signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.3)
    call()
"""


def run(script):
    return run_python(START + script)


@pytest.fixture
def threads():
    before = dnnlx.get_num_threads()
    yield dnnlx.set_num_threads
    dnnlx.set_num_threads(before)


def test_concurrent_callers_with_more_threads_than_cores(threads):
    rng = np.random.default_rng(0)
    images, w = rng.random((6, 4, 16, 40, 40), np.float32), dnnlx.Weights(rng.random((32, 16, 3, 3), np.float32))
    threads(1)
    expected = [dnnlx.conv(x, w) for x in images]
    threads(40)
    dnnlx.cache_clear()
    with ThreadPoolExecutor(6) as callers:
        for number, result in enumerate(callers.map(lambda n: dnnlx.conv(images[n % 6], w), range(300))):
            assert_same(result, expected[number % 6])


def test_fork_at_any_moment():
    script = """
def keep_calling():
    while True:
        dnnlx.cache_clear()
        for _ in range(20):
            assert works()

for _ in range(2):
    threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(25):
    time.sleep(rng.random() / 500)
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if works() else 1)
    assert os.waitpid(child, 0)[1] == 0 and works()
print(threading.active_count())
"""
    assert run(script) == "3"


def test_a_child_forked_within_a_call_gets_an_error():
    script = """
def fork(*_):
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(30)

dnnlx.set_num_threads(2)
try:
    within(fork)
except RuntimeError as error:
    print("forked" in str(error), works())
"""
    assert run(script) == "True True"


def test_ctrl_c_stops_one_endless_sum():
    script = """
term = np.ones((64, 64), np.float32)
terms = np.broadcast_to(term, (2**31 - 1, 64, 64))
product = dnnlx.Brgemm(dnnlx.BrgemmDesc(term[None], term[None]))  # planned for one term
signal.signal(signal.SIGPROF, signal.default_int_handler)
for call in (product, dnnlx.brgemm):
    signal.setitimer(signal.ITIMER_PROF, 0.2)
    try:
        start = time.process_time()
        call(terms, terms)
    except KeyboardInterrupt:
        print(time.process_time() - start < 1)
"""
    assert run(script).split() == ["True"] * 2


@pytest.mark.parametrize(
    "call",
    [
        "conv_backward_data(zeros(1, 64, 300, 300), zeros(64, 64, 63, 63), (1, 64, 661, 661), stride=2)",
        "conv_backward_weights(zeros(1, 1, 4000, 4000), zeros(1, 1, 3700, 3700), (1, 1, 301, 301))",
        "matmul(zeros(8000, 8000), zeros(8000, 8000))",
        "brdgmm(np.broadcast_to(zeros(64, 64), (2**30, 64, 64)), np.broadcast_to(zeros(64), (2**30, 64)))",
        "lrn(zeros(200000, 1000), 201, layout='wc')",
        "pool(zeros(1, 16, 4000, 4000), 3, stride=1, post_ops=costly)",
        "resample(zeros(100, 100), (16000, 16000), post_ops=costly)",
        "reorder(zeros(1, 64, 2000, 2000), 'nchw', 'nhwc', post_ops=costly)",
    ],
    ids=lambda call: call.partition("(")[0],
)
def test_ctrl_c_stops_every_family(call):
    """A call that never looked for signals would leave one to handle at its end, and not one after another."""
    script = f"""
def zeros(*shape):
    return np.zeros(shape, np.float32)  # pages that are only read take no memory

def note(_, frame):
    if frame.f_globals["__name__"].endswith(("__main__", ".sliding")):  # where the work is done, and not planned
        times.append(time.process_time())
    if len(times) == 3:
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_PROF, 0.02)

costly, times = [dnnlx.post.mish(), dnnlx.post.gelu()] * 16, []
dnnlx.set_num_threads(1)
signal.signal(signal.SIGPROF, note)
signal.setitimer(signal.ITIMER_PROF, 0.02)
try:
    dnnlx.{call}
except KeyboardInterrupt:
    print(max(np.diff(times)) < 1, works())
finally:
    signal.setitimer(signal.ITIMER_PROF, 0)
"""
    assert run(script) == "True True"


def test_a_signal_handler_may_call_dnnlx_and_ctrl_c_takes_under_a_second():
    script = """
def call_and_interrupt(*_):
    assert works()
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
for threads in (1, 2):
    dnnlx.set_num_threads(threads)
    try:
        start = time.process_time()
        within(call_and_interrupt)
    except KeyboardInterrupt:
        print((time.process_time() - start - 0.3) / threads < 1, works())  # CPU time: other processes cannot stretch it
"""
    assert run(script).split() == ["True"] * 4


def test_exit_while_a_daemon_thread_is_in_a_call():
    assert run("threading.Thread(target=long_call(), daemon=True).start(); time.sleep(0.3); print('left')") == "left"


@on_linux
def test_workers_sleep_when_idle_or_not_needed():
    script = """
def wakings():
    def switches(task):
        with open(f"/proc/self/task/{task}/status") as status:
            return [line for line in status if "ctxt_switches" in line]
    return {task: switches(task) for task in os.listdir("/proc/self/task") if int(task) != os.getpid()}

def settled():
    while (before := wakings(), time.sleep(0.1))[0] != wakings():
        pass
    return before

dnnlx.set_num_threads(12)
dnnlx.conv(np.ones((8, 16, 64, 64), np.float32), w)
dnnlx.set_num_threads(2)
before, start = settled(), time.process_time()
time.sleep(0.2)
idle = time.process_time() - start < 0.05
for _ in range(50):
    works()
print(idle, sum(now != before[task] for task, now in settled().items()))
"""
    assert run_python(START + script, OPENBLAS_NUM_THREADS="1") == "True 1"


def test_threadpoolctl_limits_the_pool(threads):
    threads(3)
    with threadpoolctl.threadpool_limits(1):
        assert dnnlx.get_num_threads() == 1
    assert dnnlx.get_num_threads() == 3


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            {"proc/self/cgroup": "3:cpu,cpuacct:/"}
            | {f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{name}_us": n for name, n in [("quota", "50"), ("period", "100")]},
            1,
        ),
        ({}, 64),
    ],
)
def test_a_cpu_quota_sets_the_default(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_threads({}, 64, cgroup_quota(tmp_path)) == expected
