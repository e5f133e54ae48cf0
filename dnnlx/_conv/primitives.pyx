"""The primitives and functions of convolution, its data gradient and its transpose."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memchr
from libcpp.string cimport string
from libcpp.vector cimport vector

import numpy as np

from .._core.arrays cimport TensorDesc, Weights, as_array, as_operand, as_writable, data_of, on_gpu
from .._core.boxes cimport may_stream
from .._core.cache cimport Ref, cached, note_recent, remember, repeat_recent
from .._core.denormals cimport would_flush
from .._core.keys cimport key_array, key_option
from .._core.primitive cimport Binding, Primitive
from .._core.values cimport Quant, as_post_ops, check_byte_zero_points, key_values
from .sweep cimport UNEVEN, WOULD_SPREAD, Call, Sweep

from .._core import cpu, kernels
from .._core.arrays import gpu_package
from .._core.dtypes import S8, S32, readable
from .._core.epilogue import DRIVER_OPERANDS, Reach
from .._core.kernels import Spread
from . import plan, problem
from .descriptors import ConvBackwardDataDesc, ConvDesc, ConvTransposeDesc
from .restating import simplified
from .request import Request

cnp.import_array()

# What only a call can tell. A primitive makes a sweep for each combination when it first meets it.
cdef enum:
    FRESH_WEIGHTS = 1
    WEIGHT_ZERO_POINT = 2  # is not zero
    WIDE_ZERO_POINT = 4  # the source's is not one byte for all channels
    NOT_FINITE = 8  # a weight is not, or is too large, so it must meet no padding and no transform
    REDO = 16  # for the boxes that a guard refused
    CACHED = 32  # the result must not stream. The plan is the same, so that bits do not depend on where arrays lie
    DENORMALS = 64  # the bfloat16 products would lose some
    UNCROSSED = 128  # the weights do not suit crossed products
    LARGE_SUMS = 256  # the weights are too large for the largest integer tiles
    SECOND_PART = 512  # of a problem that has two
    VARIANTS = 1024


cdef object varied(r, int variant):
    r = r._replace(fresh_weights=bool(variant & FRESH_WEIGHTS))
    if variant & WEIGHT_ZERO_POINT:
        r = r._replace(weight_zero_point=Spread.PER_COLUMN)
    if variant & WIDE_ZERO_POINT:
        r = r._replace(src_zero_point=Spread.PER_COLUMN)
    if variant & NOT_FINITE:
        r = r._replace(skip_padding=r.problem.padding_mode == "zeros" and r.sums != S32)
    if variant & (DENORMALS | NOT_FINITE | REDO):
        r = r._replace(machine=r.machine._replace(keeps_denormals=True))
    if variant & UNCROSSED:
        r = r._replace(machine=r.machine._replace(spare_adders=False))
    if variant & LARGE_SUMS:
        r = r._replace(large_sums=True)
    return r


cdef class Convolution(Primitive):
    """Convolution in either direction."""

    cdef object request
    cdef list parts, sweeps
    cdef Sweep margins, named
    cdef int64_t src_channels, unused_channels, byte_shift
    cdef bint has_zero_points
    cdef list channel_operands

    def _prepare(self, desc):
        g, epilogue = desc.geometry, desc.epilogue
        src = g.layout.served(desc.src, readable(desc.src.dtype, epilogue.sums))
        w, dst = desc.w.stored_as(readable(desc.w.dtype, epilogue.sums)), g.layout.served(epilogue.dst)
        self._expect({"dy" if "dy" in desc.arguments else "x": src, "w": w}, epilogue, dst)
        self.src_channels, channels = (g.oc, g.ic) if desc.backward else (g.ic, g.oc)
        self.unused_channels, self.algorithm = g.layout.split(dst.shape)[1] - channels, "empty"
        self.has_zero_points = not epilogue.given.isdisjoint(("src_zero_point", "weight_zero_point"))
        self.byte_shift, self.sweeps = 128 if src.dtype == S8 else 0, [None] * VARIANTS
        self.channel_operands = [
            (DRIVER_OPERANDS + number, channels * slot.dtype.itemsize, slot.dtype.itemsize)
            for number, slot in enumerate(epilogue.slots) if slot.reach == Reach.CHANNEL
        ]
        if not dst.size:
            return
        images = g.layout.image(src, self.src_channels), g.layout.image(dst, channels)
        may_join = "weight_zero_point" not in epilogue.given
        phases = problem.backward(g, *images, may_join) if desc.backward else problem.forward(g, *images)
        self.request = Request(simplified(phases), cpu.machine(), epilogue, w.dtype, desc.fpmath)
        if "src_zero_point" in epilogue.given:
            self.request = self.request._replace(src_zero_point=Spread.SCALAR)
        if desc.backward and may_join and phases.joined == 1 and not self.request.epilogue.reads_result_sized_operand:
            self.leave_out_margins(problem.reached(g, *images))
        variant = desc.fresh_weights * FRESH_WEIGHTS | self.read_zero_points(desc.quant, NULL, [])
        self.parts = plan.parts(varied(self.request, variant), desc.algorithm)
        for part in reversed(range(len(self.parts))):
            self.name_after(self.sweep(variant | part * SECOND_PART))

    cdef int leave_out_margins(self, inner) except -1:
        """Where they alone keep phases from joining. The whole result is then first filled as they must be."""
        if inner.joined > 1:
            empty = self.request._replace(problem=problem.without_sums(self.request.problem))
            self.margins = Sweep(empty, plan.choose(empty, "direct")._replace(streams=False))
            self.request = self.request._replace(problem=simplified(inner))
        return 0

    @cython.final
    cdef inline Sweep sweep(self, size_t variant):
        sweep = self.sweeps[variant]
        if sweep is None:
            sweep = self.sweeps[variant] = self.make_sweep(variant)
        return <Sweep>sweep

    @cython.final
    cdef inline Sweep name_after(self, Sweep sweep):
        if sweep is not self.named:
            self.named, self.algorithm = sweep, sweep.plan.name
        return sweep

    cdef Sweep make_sweep(self, int variant):
        r = varied(self.request._replace(problem=self.parts[variant // SECOND_PART]), variant)
        if variant & REDO:
            r = r.redoing(self.sweep(variant & ~(REDO | CACHED)).plan.box)
        with kernels.recording(self.kernels):
            chosen = plan.choose(r, "direct" if variant & (NOT_FINITE | REDO) else self.desc.algorithm)
            sweep = Sweep(r, chosen._replace(streams=False) if variant & CACHED else chosen)
        self.scratch_bytes = max(self.scratch_bytes, sweep.scratch_bytes)
        self.table_bytes += sweep.table_bytes
        return sweep

    cdef int read_zero_points(self, Quant quant, Call* call, list keep) except -1:
        """Returns the variant that they need. Appends the source's for each channel, and then the weights' or None."""
        cdef int variant = 0
        cdef int64_t i
        if not self.has_zero_points:
            return 0
        src = per_channel(quant.values[1], self.src_channels, "src_zero_point")
        weights = per_channel(quant.values[3], self.desc.epilogue.result.channels, "weight_zero_point")
        if src is not None:
            for i in range(self.src_channels):
                if (<int32_t*>data_of(src))[i] != (<int32_t*>data_of(src))[0]:
                    variant = WIDE_ZERO_POINT
            if self.src_channels and not 0 <= (<int32_t*>data_of(src))[0] + self.byte_shift < 256:
                variant = WIDE_ZERO_POINT
            if call and self.src_channels:
                call.zero_points = <int32_t*>data_of(src)
                call.zero_byte += call.zero_points[0]
        if weights is not None and not np.count_nonzero(weights):
            weights = None
        keep += (src, weights)
        return variant | (WEIGHT_ZERO_POINT if weights is not None else 0)

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Call call = Call(data_of(arrays[0]), binding, NULL, self.byte_shift, NULL, False)
        cdef int variant = self.read_zero_points(quant, &call, arrays)
        self.run_parts(&call, variant, arrays[0], arrays[1], arrays[-1] if self.has_zero_points else None)
        if self.unused_channels:
            axis = self.desc.geometry.layout.channel_axis
            np.moveaxis(dst, axis, 0)[-1, ..., -self.unused_channels:] = 0
        return 0

    cdef bint reads_as_they_are(self, object src, object w) except -1:
        return not self.unused_channels and (<TensorDesc>self.inputs[0]).describes(src) and (
            type(w) is Weights or (<TensorDesc>self.inputs[1]).describes(w)
        )

    cdef bint compute_again(self, object src, object w, Binding* binding) except -1:
        cdef Call call = Call(data_of(src), binding, NULL, self.byte_shift, NULL, False)
        self.run_parts(&call, 0, src, w, None)
        return True

    @cython.final
    cdef inline int run_parts(self, Call* call, int variant, object src, object w, object weight_zero_point) except -1:
        if self.margins is not None:
            self.margins.run(call, w, None)
        if len(self.parts) > 1:
            self.run_variant(call, variant | SECOND_PART, src, w, weight_zero_point)
            call.redo = False
        return self.run_variant(call, variant, src, w, weight_zero_point)

    @cython.final
    cdef int run_variant(self, Call* call, int variant, object src, object w, object weight_zero_point) except -1:
        """Runs its sweep, or the one that the arrays turn out to need."""
        cdef vector[uint8_t] refused
        variant |= 0 if type(w) is Weights else FRESH_WEIGHTS
        cdef Sweep sweep = self.sweep(variant)
        if sweep.flushes and would_flush(src, w):
            variant |= DENORMALS
            sweep = self.sweep(variant)
        if sweep.streams and not may_stream(call.binding.dst, call.src, sweep.pixel_period):
            variant |= CACHED
            sweep = self.sweep(variant)
        if sweep.guarded:
            refused.resize(sweep.regions)
            call.refused = refused.data()
        cdef int outcome = self.run_sweep(self.name_after(sweep), call, w, weight_zero_point)
        if outcome == UNEVEN:
            self.run_variant(call, variant | UNCROSSED, src, w, weight_zero_point)
        elif outcome == WOULD_SPREAD and self.request.sums == S32 and not variant & LARGE_SUMS:
            self.run_variant(call, variant | LARGE_SUMS, src, w, weight_zero_point)
        elif outcome == WOULD_SPREAD:
            self.run_sweep(self.name_after(self.sweep(variant | NOT_FINITE | CACHED)), call, w, weight_zero_point)
        elif sweep.guarded and memchr(call.refused, True, refused.size()):
            call.redo = True
            self.run_sweep(self.sweep(variant | REDO | CACHED), call, w, weight_zero_point)
        return 0

    @cython.final
    cdef int run_sweep(self, Sweep sweep, Call* call, object w, object weight_zero_point) except -1:
        """Where kernels see several pixels as one, they get the per-channel operands repeated."""
        if sweep.repeats_channels <= 1:
            return sweep.run(call, w, weight_zero_point)
        cdef Binding binding = call.binding[0]
        cdef Call repeated = call[0]
        cdef int64_t times = sweep.repeats_channels, number, size, item
        cdef bint one_by_one = self.channel_operands and self.request.problem.dst.blocked
        cdef list keep = []
        for number, size, item in self.channel_operands:
            values = (<const char*>binding.operands[number])[:size]
            keep.append(np.frombuffer(values, f"u{item}").repeat(times).tobytes() if one_by_one else values * times)
            binding.operands[number] = <const char*><bytes>keep[-1]
        repeated.binding = &binding
        return sweep.run(&repeated, w, weight_zero_point)


cdef object per_channel(object zero_point, cnp.npy_intp channels, str name):
    """None, or an int32 array."""
    cdef cnp.ndarray array
    cdef int32_t* values
    cdef cnp.npy_intp i
    if zero_point is None:
        return None
    array = cnp.PyArray_EMPTY(1, &channels, cnp.NPY_INT32, 0) if type(zero_point) is float else zero_point
    values = <int32_t*>data_of(array)
    for i in range(0 if array is zero_point else channels):
        values[i] = <int32_t><double>zero_point
    check_byte_zero_points(values, channels, name)
    return array


@cython.final
cdef class Conv(Convolution):
    """The primitive of `conv`, built from a `ConvDesc`."""

    descriptor = ConvDesc

    def __call__(self, x, w, bias=None, *, post_ops=None, quant=None, out=None):
        return self.call((x, w), bias, post_ops, quant, out)


@cython.final
cdef class ConvBackwardData(Convolution):
    """The primitive of `conv_backward_data` and `conv_transpose`.

    It is built from the `ConvDesc` of the forward pass or, to have an epilogue, from one of those functions' own.
    """

    descriptor = (ConvDesc, ConvBackwardDataDesc, ConvTransposeDesc)

    def __init__(self, desc):
        Convolution.__init__(self, ConvBackwardDataDesc.of(desc) if isinstance(desc, ConvDesc) else desc)

    def __call__(self, dy, w, bias=None, *, post_ops=None, quant=None, out=None):
        return self.call((dy, w), bias, post_ops, quant, out)


cdef tuple OPTIONS = ("stride", "padding", "dilation", "groups", "algorithm", "layout", "dtype", "fpmath")
# For each function: its descriptor, its primitive, and the names of its options, the first of which is its own.
cdef dict FUNCTIONS = {
    "conv": (ConvDesc, Conv, ("padding_mode", *OPTIONS)),
    "conv_backward_data": (ConvBackwardDataDesc, ConvBackwardData, ("x_shape", *OPTIONS)),
    "conv_transpose": (ConvTransposeDesc, ConvBackwardData, ("output_padding", *OPTIONS)),
}

cdef enum:
    KEYED = 10  # of a call's options: the function's name, and those that descriptors take
    LISTED = 13


cdef inline object dispatch(
    function, own, src, w, bias, stride, padding, dilation, groups, algorithm, layout, post_ops, quant, dtype, out,
    fpmath, device, stream,
):
    cdef Ref[LISTED] options = [
        <Ref>function, <Ref>own, <Ref>stride, <Ref>padding, <Ref>dilation, <Ref>groups, <Ref>algorithm, <Ref>layout,
        <Ref>dtype, <Ref>fpmath, <Ref>quant, <Ref>device, <Ref>stream,
    ]
    if (result := repeat_recent(options, LISTED, src, w, bias, post_ops, out)) is not None:
        return result
    return look_up(options, function, src, w, bias, as_post_ops(post_ops), quant, out, device, stream)


cdef object look_up(const Ref* options, str function, src, w, bias, tuple post_ops, quant, out, device, stream):
    cdef string key
    cdef Primitive primitive = None
    cdef int i
    cdef bint gpu = stream is not None or (
        on_gpu(src) or on_gpu(w) or on_gpu(bias) or on_gpu(out) if device is None else str(device) != "cpu"
    )
    src = src if gpu and on_gpu(src) else as_array(src, "dy" if function == "conv_backward_data" else "x")
    w = w if gpu and on_gpu(w) else as_operand(w, "w")
    bias = bias if bias is None or gpu and on_gpu(bias) else as_array(bias, "bias")
    target = out if out is None or gpu and on_gpu(out) else as_writable(out, "out")
    for i in range(KEYED):
        key_option(key, <object>options[i])
    key_values(key, post_ops, quant)
    if not gpu:
        key_array(key, src)
        key_array(key, w)
        key_array(key, bias)
        key_array(key, target)
        primitive = cached(key)
    if primitive is None:
        descriptor, build, names = <tuple>FUNCTIONS[function]
        values = tuple([<object>options[i] for i in range(1, KEYED)])
        if gpu:
            arrays = [src, w, target, bias]
            result = gpu_package().call(key, descriptor, names, values, arrays, post_ops, quant, device, stream)
            return result if out is None else out
        desc = descriptor(src, w, bias=bias, post_ops=post_ops, quant=quant, out=target, **dict(zip(names, values)))
        primitive = remember(key, build(desc))
    result = primitive.run((src, w), bias, post_ops, quant, out)
    note_recent(options, LISTED, src, w, primitive)
    return result


def conv(
    x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", padding_mode="zeros", layout=None,
    post_ops=(), quant=None, dtype=None, out=None, fpmath="strict", device=None, stream=None,
):
    """Cross-correlates `x` (N, IC, *spatial) with `w` (OC, IC / groups, *kernel), and applies the epilogue.

    >>> dnnlx.conv([[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]])
    array([[[21., 32.]]])
    """
    return dispatch(
        "conv", padding_mode, x, w, bias, stride, padding, dilation, groups, algorithm, layout,
        post_ops, quant, dtype, out, fpmath, device, stream,
    )


def conv_backward_data(
    dy, w, x_shape, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", layout=None, post_ops=(),
    quant=None, dtype=None, out=None, fpmath="strict", device=None, stream=None,
):
    """The gradient of `conv(x, w)` with respect to `x`, given that of its result, and then the epilogue.

    >>> dnnlx.conv_backward_data([[[1.0, 2.0]]], [[[1.0, 10.0]]], (1, 1, 3))
    array([[[ 1., 12., 20.]]])
    """
    return dispatch(
        "conv_backward_data", x_shape, dy, w, bias, stride, padding, dilation, groups, algorithm, layout,
        post_ops, quant, dtype, out, fpmath, device, stream,
    )


def conv_transpose(
    x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", output_padding=0, layout=None,
    post_ops=(), quant=None, dtype=None, out=None, fpmath="strict", device=None, stream=None,
):
    """The transposed convolution of `x` (N, IC, *spatial) with `w` (IC, OC / groups, *kernel), and the epilogue.

    >>> dnnlx.conv_transpose([[[1.0, 2.0]]], [[[1.0, 10.0]]], stride=2)
    array([[[ 1., 10.,  2., 20.]]])
    """
    return dispatch(
        "conv_transpose", output_padding, x, w, bias, stride, padding, dilation, groups, algorithm,
        layout, post_ops, quant, dtype, out, fpmath, device, stream,
    )
