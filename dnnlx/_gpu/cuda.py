"""The CUDA engine: NVRTC through cuda-core, on each device's primary context, which CuPy and PyTorch use too."""

import weakref
from collections.abc import Sequence
from ctypes import c_float, c_int32
from functools import cache, lru_cache
from typing import Any

import numpy as np
from cuda import core
from cuda.bindings import driver
from cuda.core.utils import FileStreamProgramCache

from .engine import Call, Engine, Kernels, Launcher, Memory
from .plan import Plan, Target
from .source import PACK_THREADS, source

DISK_CACHE_BYTES = 256 << 20
NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
MOST_SHARED_MEMORY = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def checked(returned: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if returned[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory; free some arrays or use a smaller batch")
    if returned[0]:
        raise RuntimeError(f"the CUDA driver reported {returned[0].name}")
    return returned[-1]


def compile_plan(plan: Plan) -> core.ObjectCode:
    """Needs NVRTC, but no driver."""
    arch = f"sm_{plan.target.capability}{'a' if plan.unit == 'wgmma' else ''}"
    try:
        program = core.Program(source(plan), "c++", core.ProgramOptions(arch=arch, fma=False, disable_warnings=True))
        return program.compile("cubin", cache=FileStreamProgramCache(max_size_bytes=DISK_CACHE_BYTES))
    except (core.CUDAError, RuntimeError) as error:
        raise RuntimeError(
            f"NVRTC could not build {plan.name} for {arch}; check that 'dnnlx[cuda]' is installed and up to date, "
            f"or use device='opencl':\n{error}"
        ) from error


class CudaEngine(Engine):
    def __init__(self, index: int) -> None:
        device = core.Device(index)
        major, minor = device.compute_capability
        limits = device.properties
        self.index, self.name, self.default_stream = index, f"cuda:{index}", 0
        self.target = Target(
            limits.multiprocessor_count,
            limits.max_shared_memory_per_block_optin,
            limits.max_threads_per_block,
            10 * major + minor,
            cuda=True,
        )
        self.context = checked(driver.cuDevicePrimaryCtxRetain(index))
        self.kept: dict[int, object] = {}  # for good, since a graph may be replayed at any time
        self.wrapped = lru_cache(64)(core.Stream.from_handle)

    def __enter__(self) -> None:
        driver.cuCtxPushCurrent(self.context)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        driver.cuCtxPopCurrent()

    def stream(self, given: Any) -> int:
        if hasattr(given, "__cuda_stream__"):
            return int(given.__cuda_stream__()[1])
        if type(given) is not int or given < 0:
            raise TypeError(f"stream must be a CuPy, PyTorch or cuda-core stream, or a stream's handle; got {given!r}")
        return given

    def build(self, plan: Plan) -> Kernels:
        module = compile_plan(plan)

        def launcher(name: str, blocks: int, threads: int, shared: int, overlaps: bool) -> Launcher:
            kernel = module.get_kernel(name)
            checked(driver.cuKernelSetAttribute(MOST_SHARED_MEMORY, shared, kernel.handle, self.index))
            config = core.LaunchConfig(blocks, None, threads, shared, programmatic_stream_serialization=overlaps)

            def launch(call: Call, arguments: list[Any]) -> None:
                stream = call.stream
                if stream and driver.cuStreamIsCapturing(stream)[1] != NOT_CAPTURING:
                    self.kept.update({id(resource): resource for resource in call.cached})
                core.launch(self.wrapped(stream), config, kernel, *arguments)

            return launch

        return Kernels(
            launcher("pack", plan.slots, PACK_THREADS, 4 * PACK_THREADS, False),
            launcher("convolve", plan.blocks, plan.threads, plan.shared_bytes, self.target.overlaps),
        )

    def allocate(self, size: int, stream: int | None = None) -> Memory:
        size = max(size, 1)
        memory = Memory(
            int(checked(driver.cuMemAlloc(size) if stream is None else driver.cuMemAllocAsync(size, stream)))
        )
        weakref.finalize(memory, self.free, memory.pointer, stream).atexit = False
        return memory

    def free(self, pointer: int, stream: int | None) -> None:
        with self:
            if stream is None:
                driver.cuMemFree(pointer)  # waits for the kernels that may read it
            else:
                driver.cuMemFreeAsync(pointer, stream)

    def scalar(self, value: float) -> Any:
        return c_int32(value) if isinstance(value, int) else c_float(value)

    def copy(
        self, to: int | np.ndarray, source: int | np.ndarray, size: int, stream: int, after: Sequence[Any] = ()
    ) -> None:
        ends = [end.ctypes.data if isinstance(end, np.ndarray) else end for end in (to, source)]
        checked(driver.cuMemcpyAsync(*ends, size, stream))
        if isinstance(to, np.ndarray) or isinstance(source, np.ndarray):
            self.synchronize(stream)

    def synchronize(self, stream: int) -> None:
        checked(driver.cuStreamSynchronize(stream))


def device_names() -> list[str]:
    try:
        return [device.name for device in core.Device.get_all_devices()]
    except (core.CUDAError, RuntimeError) as error:
        raise RuntimeError(f"no CUDA device was found; install an NVIDIA driver for CUDA 13 ({error})") from error


@cache
def engine(index: int) -> CudaEngine:
    return CudaEngine(index)
