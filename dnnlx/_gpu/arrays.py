"""The arrays of NumPy, CuPy, PyTorch and PyOpenCL, seen alike. None of the GPU libraries is imported here."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from math import gcd
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._core.arrays import TensorDesc, as_array, on_gpu
from .._core.dtypes import real_dtype
from .engine import Engine, engine_module


class Form(NamedTuple):
    """All that a kernel is compiled for in an array. Of one in main memory, it describes the copy that is uploaded."""

    library: "Library"
    place: Any
    desc: TensorDesc
    alignment: int = 16  # of the first element in bytes, up to 16


class Library:
    """Arrays in main memory, and the interface of the others."""

    def form(self, array: Any, name: str) -> Form:
        """`look` in primitive.pyx, which runs on every call, must tell apart all arrays whose forms differ."""
        return Form(self, None, TensorDesc.of(array, name))

    def engine(self, place: Any) -> Engine:
        engine: Engine = engine_module("cuda").engine(place)
        return engine

    def stream(self, array: Any, place: Any) -> Any:
        """The stream on which the library would work on an array."""

    def empty(self, desc: TensorDesc, like: Any, stream: Any) -> Any:
        """A new array, for use on `stream`."""
        return desc.empty()

    def to_host(self, array: Any) -> np.ndarray:
        return as_array(array, "an array")


def form_in_place(
    library: Library, place: Any, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype, start: int, name: str
) -> Form:
    """`strides` and `start` count bytes."""
    if real_dtype(dtype, name) != dtype or any(part % dtype.itemsize for part in (*strides, start)):
        raise ValueError(f"{name} is on a GPU, so its elements must be aligned and in native byte order; copy it")
    never_read = np.lib.stride_tricks.as_strided(np.empty(0, f"u{dtype.itemsize}"), shape, strides).view(dtype)
    return Form(library, place, TensorDesc.in_place(never_read, name), gcd(start, 16))


class CuPy(Library):
    def form(self, array: Any, name: str) -> Form:
        return form_in_place(self, array.device.id, array.shape, array.strides, array.dtype, array.data.ptr, name)

    def stream(self, array: Any, place: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(place).ptr)

    def empty(self, desc: TensorDesc, like: Any, stream: int) -> Any:
        cupy = sys.modules["cupy"]
        current = stream == self.stream(like, like.device.id)
        with like.device, nullcontext() if current else cupy.cuda.Stream.from_external(Handle(stream)):
            return cupy.empty([desc.shape[axis] for axis in desc.order], desc.dtype).transpose(
                np.argsort(desc.order).tolist()
            )

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array.get())


class Handle(NamedTuple):
    """A CUDA stream, for a library that takes only objects."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Torch(Library):
    def form(self, array: Any, name: str) -> Form:
        spelled = str(array.dtype).removeprefix("torch.")
        dtype = real_dtype(getattr(ml_dtypes, spelled, spelled), name)
        strides = [stride * dtype.itemsize for stride in array.stride()]
        return form_in_place(self, array.get_device(), array.shape, strides, dtype, array.data_ptr(), name)

    def stream(self, array: Any, place: int) -> int:
        # What torch.cuda.current_stream(place).cuda_stream gives, in a tenth of the time.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(place))

    def empty(self, desc: TensorDesc, like: Any, stream: int) -> Any:
        torch = sys.modules["torch"]
        current = stream == self.stream(like, like.get_device())
        with nullcontext() if current else torch.cuda.stream(torch.cuda.get_stream_from_external(stream, like.device)):
            return like.new_empty_strided(desc.shape, desc.strides, dtype=getattr(torch, desc.dtype.name))

    def to_host(self, array: Any) -> np.ndarray:
        return as_array(array.detach().cpu(), "an array")


# Each question to an OpenCL driver takes a noticeable part of a warm call.
@lru_cache(16)
def handles_of(queue: Any) -> bytes:
    if queue is None:
        raise ValueError("a PyOpenCL array must have a queue; pass array.with_queue(queue)")
    return b"%x:%x;" % (queue.context.int_ptr, queue.device.int_ptr)


@lru_cache(16)
def as_stream(queue: Any) -> Any:
    return engine_module("opencl").engine_on(queue.context, queue.device).stream(queue)


class PyOpenCl(Library):
    def form(self, array: Any, name: str) -> Form:
        handles_of(array.queue)  # checks that there is one
        place = array.context, array.queue.device
        return form_in_place(self, place, array.shape, array.strides, array.dtype, array.offset, name)

    def engine(self, place: Any) -> Engine:
        engine: Engine = engine_module("opencl").engine_on(*place)
        return engine

    def stream(self, array: Any, place: Any) -> Any:
        return as_stream(array.queue)

    def empty(self, desc: TensorDesc, like: Any, stream: Any) -> Any:
        strides = tuple(stride * desc.dtype.itemsize for stride in desc.strides)
        return type(like)(stream, desc.shape, desc.dtype, strides=strides, allocator=like.allocator)

    def to_host(self, array: Any) -> np.ndarray:
        form = self.form(array, "an array")
        engine, lead = self.engine(form.place), form.desc.lead_bytes
        span = np.empty(form.desc.nbytes, np.uint8)
        engine.copy(span, (array.base_data, array.offset - lead), span.nbytes, array.queue, [array])
        return np.ndarray(array.shape, array.dtype, span, lead, array.strides)


HOST, CUPY, TORCH, PYOPENCL = Library(), CuPy(), Torch(), PyOpenCl()
LIBRARIES = {"cupy": CUPY, "torch": TORCH, "pyopencl": PYOPENCL}


@cache
def device_library(kind: type) -> Library:
    for base in kind.__mro__:
        if library := LIBRARIES.get(base.__module__.partition(".")[0]):
            return library
    raise TypeError(
        f"a GPU array must be CuPy's, PyTorch's or PyOpenCL's, got {kind.__name__}; "
        "cupy.from_dlpack and torch.from_dlpack view others without a copy"
    )


def library_of(array: Any) -> Library:
    return device_library(array.__class__) if on_gpu(array) else HOST


def to_host(array: Any) -> np.ndarray:
    return library_of(array).to_host(array)
