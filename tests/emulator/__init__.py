"""Runs generated code for instruction sets that the CPU lacks, and checks that code keeps to its own set.

Within `running(isa)`, each call of generated code comes here. It is audited once (audit.py) and then runs on the CPU
if it can, or else in Bochs (machine.py), in place on the process's memory. Bochs lacks AMX: tiles.py interprets that.
Drivers and portable kernels run as they always do.
"""

import ctypes
import platform
import sys
import threading
from contextlib import contextmanager

import dnnlx
from dnnlx._core import cpu, dnnlx_jit, kernels

AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"

_Runner = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_one_at_a_time = threading.Lock()


def _start_afresh(isa):
    cpu.use_isa(isa)
    dnnlx.cache_clear()
    kernels._living.clear()  # a kernel keeps the runner that it was made with


@contextmanager
def targeting(isa):
    """Plans and kernels made within the block are for `isa`."""
    before = cpu.machine().isa
    _start_afresh(isa)
    try:
        yield
    finally:
        _start_afresh(before)


@contextmanager
def running(isa, emulate):
    """As `targeting`, with every kernel audited. Yields the features that they used; raises their first fault."""
    from .audit import Audit
    from .machine import shared_machine

    audit, faults = Audit(isa), []
    execute = shared_machine().call if emulate else lambda code, args: _Runner(code)(args, code)

    @_Runner
    def runner(args, code):
        with _one_at_a_time:
            try:
                if not faults:
                    audit.check(code)
                    execute(code, args)
            except BaseException as fault:  # it cannot cross the driver
                faults.append(fault)

    dnnlx_jit.run_generated_code_with(ctypes.cast(runner, ctypes.c_void_p).value)
    try:
        with targeting(isa):
            yield audit.used
    finally:
        dnnlx_jit.run_generated_code_with(0)
        if faults:
            raise faults[0]
