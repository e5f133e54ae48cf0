"""8-bit convolution on GPUs. The functions of `_conv` import this package when a call first needs it.

    primitive.pyx finds a call's GpuPrimitive, binds its arrays, keeps packed weights and launches
    calls.py      prepares a new primitive, and shows calls to observers
    arrays.py     the arrays of each library, as forms and pointers
    describe.py   a descriptor and the forms of its arrays, as a Problem (problem.py)
    choose.py     the Plan (plan.py, strip.py) with the least cost (cost.py)
    source.py     a plan's constants, its epilogue in C (epilogue.py) and its files of kernels/
    engine.py     what cuda.py and opencl.py implement

Every direction is one launch of one kernel: "gemm" in general, "first" for at most four input channels, or
"depthwise". Each is written once, in what OpenCL C and CUDA have in common, and compiled for the problem's shapes.
The first two multiply with dot products, mma.sync or wgmma; all their indexing is the same for the three, so a CPU's
OpenCL driver tests it. Weights are packed on the device, by a second kernel in the same source.
"""

from .arrays import to_host
from .engine import devices
from .primitive import cache_clear, call

__all__ = ["cache_clear", "call", "devices", "to_host"]
