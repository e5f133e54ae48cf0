"""The OpenCL engine, through PyOpenCL."""

import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from .engine import Call, Engine, Kernels, Launcher, Memory
from .plan import Plan, Target
from .problem import Tensor
from .source import PACK_THREADS, source

Pointer = tuple[Any, int]
BUILDING = threading.Lock()  # two threads in catch_warnings at once would spoil the filters
REMEMBERED_EVENTS = 64


class OpenClEngine(Engine):
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        nvidia = "cl_nv_device_attribute_query" in device.extensions
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if nvidia else 0
        self.context, self.device = context, device
        self.name = f"opencl:{all_devices().index(device)}" if device in all_devices() else "opencl"
        # Compilers keep a little local memory for themselves.
        shared = min(device.local_mem_size, 64 << 10) - 1024
        self.target = Target(device.max_compute_units, shared, device.max_work_group_size, capability)
        self.default_stream = cl.CommandQueue(context, device)
        # Recent launches and their queues, by id. A queue is in order, and waiting for its own events costs time.
        self.issued: dict[int, tuple[cl.Event, cl.CommandQueue]] = {}
        self.options = ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self.options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if "cl_khr_integer_dot_product" in device.extensions and device.version.startswith("OpenCL 3"):
            self.options.append("-cl-std=CL3.0")

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and isinstance(error, cl.MemoryError):
            raise MemoryError(f"{self.name} is out of memory; free some arrays or use a smaller batch") from error

    def stream(self, given: Any) -> cl.CommandQueue:
        if not isinstance(given, cl.CommandQueue):
            raise TypeError(f"stream must be a pyopencl.CommandQueue, got {given!r}")
        if given.context != self.context or given.device != self.device:
            raise ValueError("stream must be a queue on the context and device of the call's PyOpenCL arrays")
        if given.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ValueError("stream, or else the array's queue, must be an in-order queue")
        return given

    def build(self, plan: Plan) -> Kernels:
        try:
            with BUILDING, warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA's driver always writes a log
                program = cl.Program(self.context, source(plan)).build(self.options, [self.device])
        except cl.RuntimeError as error:
            raise RuntimeError(
                f"{self.device.name} could not build {plan.name}; update its driver, or use another device:\n{error}"
            ) from error

        types: list[Any] = [None, np.int64] * 3  # a pointer is a buffer and an offset
        for value in plan.problem.values.values():
            types += [None, np.int64] if isinstance(value, Tensor) else [value]

        def launcher(name: str, blocks: int, threads: int) -> Launcher:
            kernel, lock, total, local = cl.Kernel(program, name), threading.Lock(), (blocks * threads,), (threads,)
            kernel.set_scalar_arg_dtypes(types)

            def launch(call: Call, arguments: list[Any]) -> None:
                stream, issued = call.stream, self.issued
                events = call.events(issued)
                with lock:  # a kernel holds its arguments until it is enqueued
                    kernel.set_args(*arguments)
                    event = cl.enqueue_nd_range_kernel(stream, kernel, total, local, None, events)
                if len(issued) >= REMEMBERED_EVENTS:
                    issued.clear()
                issued[id(event)] = event, stream
                if (out := call.out) is not None:
                    out.events[:] = (event,)  # it follows the others

            return launch

        return Kernels(launcher("pack", plan.slots, PACK_THREADS), launcher("convolve", plan.blocks, plan.threads))

    def allocate(self, size: int, stream: Any = None) -> Memory:
        if size > (most := self.device.max_mem_alloc_size):
            raise MemoryError(f"{self.name} allows arrays of {most} bytes, but one needs {size}; use a smaller batch")
        return Memory((cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1)), 0))

    def copy(
        self, to: Pointer | np.ndarray, source: Pointer | np.ndarray, size: int, stream: Any, after: Sequence[Any] = ()
    ) -> None:
        if not size:
            return
        if events := [event for array in after for event in array.events]:
            cl.enqueue_barrier(stream, events)
        if isinstance(to, np.ndarray):
            cl.enqueue_copy(stream, to.ravel("K").view("u1"), source[0], src_offset=source[1])
        elif isinstance(source, np.ndarray):
            cl.enqueue_copy(stream, to[0], source.ravel("K").view("u1"), dst_offset=to[1]).wait()
        else:
            cl.enqueue_copy(stream, to[0], source[0], byte_count=size, src_offset=source[1], dst_offset=to[1])

    def synchronize(self, stream: cl.CommandQueue) -> None:
        stream.finish()


@cache
def all_devices() -> list[cl.Device]:
    """GPUs first."""
    devices = []
    with suppress(cl.LogicError):  # there is no platform
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def device_names() -> list[str]:
    if not all_devices():
        raise RuntimeError("no OpenCL device was found; install your GPU's OpenCL driver")
    return [f"{device.name} ({device.platform.name})" for device in all_devices()]


@lru_cache(16)
def engine_on(context: cl.Context, device: cl.Device) -> OpenClEngine:
    """For a context of the caller's."""
    return OpenClEngine(context, device)


@cache
def engine(index: int) -> OpenClEngine:
    device = all_devices()[index]
    return OpenClEngine(cl.Context([device]), device)
