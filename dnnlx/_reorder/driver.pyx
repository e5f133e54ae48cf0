"""The descriptor, primitive and function of `reorder`."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from .._core.arrays cimport TensorDesc, as_array, as_operand, data_of
from .._core.cache cimport cached, remember
from .._core.dnnlx_jit cimport Kernel, parallel_for
from .._core.keys cimport key_array, key_option
from .._core.native cimport NativeKernel, ReorderArgs
from .._core.primitive cimport Binding, Descriptor, Primitive
from .._core.values cimport Quant, as_post_ops, key_values

from .._core import kernels
from .._core.checks import integer
from .._core.dtypes import BF16, BITS, F32, F64, NATIVE, S32, is_integer, promoted
from .._core.epilogue import Epilogue, Result
from .._core.layout import named_layout, parse_layout
from .plan import Side, plan

cnp.import_array()


cdef class ReorderDesc(Descriptor):
    """The problem of `reorder`, which explains the arguments."""

    cdef readonly object src, src_layout, dst_layout, channels

    def __init__(self, x, src_layout, dst_layout, *, channels=None, post_ops=(), quant=None, dtype=None, out=None):
        self._begin(post_ops, quant)
        given = TensorDesc.in_place(x, "x")
        self.src_layout = parse_layout(src_layout, given.shape, "x", "src_layout")
        self.dst_layout = named_layout(dst_layout, "dst_layout")
        n, stored_channels, size = self.src_layout.split(given.shape)
        self.channels = stored_channels if channels is None else integer(channels, "channels", 0)
        fewest = max(stored_channels - (self.src_layout.block or 1) + 1, 0)
        if not fewest <= self.channels <= stored_channels:
            fits = f"from {fewest} to {stored_channels}" if self.src_layout.block else stored_channels
            raise ValueError(f"channels must be {fits} for x of shape {given.shape} in {src_layout!r}, got {channels}")
        if len(self.dst_layout.spatial_axes) != len(size):
            raise ValueError(f"dst_layout must have the {len(size)} spatial axes of x, got {dst_layout!r}")
        if self.dst_layout.batch_axis is None and n != 1:
            raise ValueError(f"dst_layout {dst_layout!r} has no axis for the batch of {n}; add one, with 'n'")
        shape = self.dst_layout.shape(n, self.channels, size)
        axis = None if self.dst_layout.block else self.dst_layout.channel_axis
        result = Result(shape, tuple(range(len(shape))), self.channels, axis)

        dequantizes = quant is not None and quant.values[0] is not None and quant.values[4] is None
        default = F32 if dequantizes and is_integer(given.dtype) else given.dtype
        options = {"post_ops": self.post_ops, "quant": quant, "dtype": dtype, "out": out}
        epilogue = Epilogue(result, F32, default, **options)
        dst_type, read_as = epilogue.dst.dtype, given.dtype
        if epilogue.steps or epilogue.slots or dst_type != read_as or read_as.itemsize not in BITS:
            if dst_type not in NATIVE:
                raise TypeError(f"x of type {read_as} needs a dtype here, one of {', '.join(map(str, NATIVE))}")
            read_as = read_as if read_as in NATIVE else promoted(read_as)
            rounds_twice = read_as == S32 and dst_type == BF16 and not epilogue.steps and not epilogue.slots
            epilogue = Epilogue(result, F64 if rounds_twice else kernels.carrier(read_as, dst_type), default, **options)
        self.src = given if read_as == given.dtype and not given.repeats else given.stored_as(read_as)
        self._end(
            epilogue, x=given, src_layout=self.src_layout.name, dst_layout=self.dst_layout.name,
            channels=self.channels, dtype=dst_type, out=epilogue.out,
        )


cdef struct Axis:
    int64_t extent, src, dst, channel


cdef struct Sweep:
    # plan.Nest, with the source's strides in bytes.
    NativeKernel* kernel
    Axis origin
    vector[Axis] loops
    int row_loop, column_loop
    int64_t rows, columns, tile_rows, tile_columns, tiles
    bint reads_zeros
    double nanoseconds


cdef struct Job:
    Sweep* sweep
    const char* src
    Binding* binding


cdef int64_t[16] zeros


cdef void run_tile(void* context, int64_t tile, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef Sweep* s = job.sweep
    cdef Axis at = s.origin
    cdef ReorderArgs args
    cdef int64_t turn
    cdef int i
    for i in range(<int>s.loops.size() - 1, -1, -1):
        tile, turn = tile // s.loops[i].extent, tile % s.loops[i].extent
        at.src += turn * s.loops[i].src
        at.dst += turn * s.loops[i].dst
        at.channel += turn * s.loops[i].channel
        if i == s.row_loop:
            args.m = min(s.tile_rows, s.rows - turn * s.tile_rows)
        elif i == s.column_loop:
            args.n = min(s.tile_columns, s.columns - turn * s.tile_columns)
    args.src = job.src + at.src
    args.output.dst, args.output.operands, args.output.offset = job.binding.dst, job.binding.operands, at.dst
    args.output.row = args.output.column = at.channel
    s.kernel.call(&args)


cdef Axis in_bytes(axis, int64_t itemsize) except *:
    return Axis(axis.extent, axis.src * itemsize, axis.dst, axis.channel)


@cython.final
cdef class Reorder(Primitive):
    """Runs a `ReorderDesc`."""

    cdef vector[Sweep] sweeps

    descriptor = ReorderDesc

    def _prepare(self, desc):
        cdef Sweep* s
        dst = desc.epilogue.dst
        dst = dst.stored_as(None, range(dst.ndim)) if desc.dst_layout.block else dst
        self._expect({"x": desc.src}, desc.epilogue, dst)
        nests = plan(Side(desc.src, desc.src_layout), Side(dst, desc.dst_layout), desc.channels, desc.epilogue)
        self.algorithm = "transpose" if any([nest.spec.column_stride != 1 for nest in nests]) else "copy"
        for nest in nests:
            self.sweeps.resize(self.sweeps.size() + 1)
            s = &self.sweeps.back()
            s.kernel = &(<Kernel>kernels.make(nest.spec)).native
            s.origin, s.tiles = in_bytes(nest.origin, nest.spec.src_type.itemsize), 1
            for loop in nest.loops:
                s.loops.push_back(in_bytes(loop, nest.spec.src_type.itemsize))
                s.tiles *= loop.extent
            s.row_loop, s.column_loop, s.rows, s.columns = nest.row_loop, nest.column_loop, nest.rows, nest.columns
            s.tile_rows, s.tile_columns = nest.tile_rows, nest.tile_columns
            s.reads_zeros, s.nanoseconds = nest.reads_zeros, nest.nanoseconds

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Job job
        cdef size_t i
        job.binding = binding
        for i in range(self.sweeps.size()):
            job.sweep = &self.sweeps[i]
            job.src = <char*>zeros if job.sweep.reads_zeros else data_of(arrays[0])
            parallel_for(run_tile, &job, job.sweep.tiles, 0, job.sweep.nanoseconds)
        return 0

    def __call__(self, x, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(x, "x"),), None, post_ops, quant, out)


def reorder(x, src_layout, dst_layout, *, channels=None, post_ops=(), quant=None, dtype=None, out=None):
    """`x`, whose axes `src_layout` names, as a C-ordered array in `dst_layout`, passed through the epilogue.

    `channels` is the true count where `src_layout` is blocked; a blocked result holds zeros beyond it. The result has
    the type of `x`, unless `dtype` or `out` names another, or integers with a `src_scale` and no `dst_scale` are
    dequantized to float32.
    """
    cdef string key = b"reorder"
    cdef tuple steps = as_post_ops(post_ops)
    x = as_array(x, "x")
    key_array(key, x)
    key_array(key, as_operand(out, "out"))
    key_option(key, src_layout)
    key_option(key, dst_layout)
    key_option(key, channels)
    key_option(key, dtype)
    key_values(key, steps, quant)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        desc = ReorderDesc(
            x, src_layout, dst_layout, channels=channels, post_ops=steps, quant=quant, dtype=dtype, out=out
        )
        primitive = remember(key, Reorder(desc))
    return primitive.run((x,), None, steps, quant, out)
