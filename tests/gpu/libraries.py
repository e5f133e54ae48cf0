"""The devices that tests need, and each array library's way to make an array from NumPy's, and to make a stream."""

import os

import numpy as np
import pytest

from dnnlx import _gpu
from dnnlx._gpu import engine


def need(kind):
    """Skips without such a device, unless DNNLX_TEST_DEVICES (such as "cuda,opencl") says that there is one."""
    if reason := _gpu.devices().get(kind):
        (pytest.fail if kind in os.environ.get("DNNLX_TEST_DEVICES", "") else pytest.skip)(reason)


class PyOpenCl:
    device = "opencl"

    def __init__(self, module):
        import pyopencl.array

        self.module, self.array = module, pyopencl.array
        self.context = module.Context([engine.engine_module("opencl").all_devices()[0]])
        self.queue = self.new_stream()

    def put(self, array):
        return self.array.to_device(self.queue, np.ascontiguousarray(array))

    def transposed(self, array, axes):
        return array.transpose(axes)

    def new_stream(self):
        return self.module.CommandQueue(self.context)

    def wait(self, stream):
        pass  # the result carries an event


class CuPy:
    device = "cuda"

    def __init__(self, module):
        self.module = module

    def put(self, array):
        return self.module.asarray(np.ascontiguousarray(array), blocking=True)

    def transposed(self, array, axes):
        return array.transpose(axes)

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def wait(self, stream):
        stream.synchronize()


class Torch(CuPy):
    def put(self, array):
        return self.module.from_numpy(np.ascontiguousarray(array)).cuda()

    def transposed(self, array, axes):
        return array.permute(axes)

    def new_stream(self):
        return self.module.cuda.Stream()


LIBRARIES = {"pyopencl": PyOpenCl, "cupy": CuPy, "torch": Torch}
