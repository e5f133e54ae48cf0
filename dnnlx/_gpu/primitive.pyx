"""A problem's kernels on one device, and the binding of a call's arrays to them: all that a warm call runs."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from ctypes import c_float, c_int32
from dataclasses import replace

import numpy as np

from .._core.arrays cimport TensorDesc, Weights, on_gpu
from .._core.values cimport PostOp, Quant

from .._conv.primitives import Conv, ConvBackwardData
from .._core import epilogue as epilogues
from .._core.dtypes import S32
from .arrays import HOST, Form, device_library
from .choose import choose
from .describe import describe
from .engine import Bounded
from .epilogue import is_inverted

cnp.import_array()

# A call's arrays; the operands of its post-ops follow.
cdef enum:
    X, W, OUT, BIAS_ARRAY

cdef int BIAS = epilogues.BIAS, QUANT = epilogues.QUANT, LARGEST_CONSTANT = 32 << 10

# Small host arrays on devices. They are found by their contents, so a warm call copies nothing.
constants = Bounded(512)


cpdef list operand_steps(tuple post_ops):
    """The post-ops whose operand is an array."""
    cdef PostOp op
    return [
        step for step, op in enumerate(post_ops)
        if op.has_operand and op.values[0] is not None and type(op.values[0]) is not float
    ]


def look(list arrays, tuple post_ops):
    """Appends the post-ops' operands to `arrays`, and returns the fields and the pointer of each, or None."""
    cdef list fields = [], pointers = []
    for step in operand_steps(post_ops):
        arrays.append((<PostOp>post_ops[step]).values[0])
    for array in arrays:
        field = pointer = None
        if array is not None:
            field, pointer = (device_library(type(array)) if on_gpu(array) else HOST).look(array)
        fields.append(field)
        pointers.append(pointer)
    return tuple(fields), pointers


@cython.final
cdef class Call:
    """The memory that one call holds until its launch. Temporary memory is then freed in stream order."""

    cdef object engine, stream
    cdef list temporary, cached

    def __cinit__(self, engine, stream):
        self.engine, self.stream, self.temporary, self.cached = engine, stream, [], []

    cdef object allocate(self, size):
        self.temporary.append(self.engine.allocate(size, self.stream))
        return self.temporary[-1].pointer

    cdef object upload(self, array):
        pointer = self.allocate(array.nbytes)
        self.engine.copy(pointer, array, array.nbytes, self.stream)
        return pointer

    cdef object set_aside(self, pointer, TensorDesc desc):
        """A copy of a device array, aligned to 16 bytes."""
        moved, lead = self.engine.moved, desc.lead_bytes
        copy = moved(self.allocate(desc.nbytes + 16), (lead + 15) // 16 * 16)
        self.engine.copy(moved(copy, -lead), moved(pointer, -lead), desc.nbytes, self.stream)
        return copy

    cdef object argument(self, value, cnp.dtype dtype):
        """A number or a host array, as a kernel takes it."""
        if type(value) is float:
            return c_int32(int(value)) if dtype.kind == c"i" else c_float(value)
        key = None
        if cnp.PyArray_NBYTES(<cnp.ndarray>value) <= LARGEST_CONSTANT:
            key = self.engine, value.dtype, dtype, cnp.PyArray_ToString(<cnp.ndarray>value, cnp.NPY_CORDER)
        if (memory := constants.get(key)) is None:
            with np.errstate(all="ignore"):
                value = value.astype(dtype, order="C", copy=False)
            if key is None:
                return self.upload(value)
            memory = self.engine.allocate(value.nbytes)
            self.engine.copy(memory.pointer, value, value.nbytes, self.stream)
            constants.add(key, memory)
        self.cached.append(memory)
        return memory.pointer


@cython.final
cdef class Source:
    """Where a call holds the value of one slot of the epilogue."""

    cdef int step, position
    cdef int array  # its place among the call's arrays if it is on the device, else -1
    cdef bint inverted
    cdef cnp.dtype dtype

    def __cinit__(self, slot, array, inverted):
        self.step, self.position, self.dtype = slot.step, slot.position, slot.dtype
        self.array, self.inverted = array, inverted

    cdef object argument(self, Call call, list pointers, tuple post_ops, Quant quant):
        if self.array >= 0:
            return pointers[self.array]
        if self.step == BIAS:
            return call.argument(pointers[BIAS_ARRAY], self.dtype)
        value = (quant.values if self.step == QUANT else (<PostOp>post_ops[self.step]).values)[self.position]
        return call.argument(1 / value if self.inverted else value, self.dtype)


@cython.final
cdef class Variant:
    """A plan for weights in so many parts; their zero point decides how many."""

    cdef object plan, pack, convolve, key  # key: of the packed weights

    def __cinit__(self, plan, engine):
        self.plan, self.key = plan, (engine, repr(plan.packing))
        self.pack, self.convolve = engine.build(plan)


@cython.final
cdef class GpuPrimitive:
    """`forms` describes a call's arrays, and `places` tells which is the operand of each step of the epilogue."""

    cdef readonly object desc, engine, impl
    cdef readonly object counterpart  # the CPU's primitive, by whose reference verify() judges this one
    cdef object problem, library
    cdef TensorDesc x, w, y, dst
    cdef dict on_device, variants
    cdef list sources, read
    cdef bint has_source_zero, has_weight_zero, signed_x, signed_w

    def __init__(self, desc, engine, dict forms, dict places):
        epilogue = desc.epilogue
        if OUT not in forms and epilogue.needs_out:
            raise ValueError("out must be given: post.sum adds what it holds")
        self.desc, self.engine, self.impl, self.variants = desc, engine, f"empty:{engine.name}", {}
        self.counterpart, self.library = ConvBackwardData if desc.backward else Conv, forms[X].library
        self.on_device = {place: form for place, form in forms.items() if form.library is not HOST}
        y = self.on_device.get(OUT, Form(HOST, None, epilogue.dst))
        self.x, self.w, self.y, self.dst = forms[X].desc, forms[W].desc, y.desc, epilogue.dst
        if self.y.repeats:
            raise ValueError(f"out must not repeat elements, but has strides {y.desc.strides}")
        self.sources, operands = [], []
        for slot in epilogue.slots:
            place = places.get(slot.step) if slot.position == 0 else None
            array = OUT if slot.reach == epilogues.Reach.PREVIOUS else place if place in self.on_device else -1
            self.sources.append(Source(slot, array, is_inverted(slot, epilogue)))
            uploaded = None if slot.shape is None else Form(HOST, None, TensorDesc(slot.shape, slot.dtype))
            operands.append(self.on_device.get(array, uploaded))
        # The arrays that the kernel reads while it writes `out`. An operand laid out like it may be `out` itself.
        self.read = [
            (place, form.desc, place != X and form.desc == self.y) for place, form in self.on_device.items()
            if OUT in self.on_device and place not in (W, OUT)
        ]
        self.problem = describe(desc, forms[X], forms[W], y, operands)
        self.has_source_zero, self.signed_x = self.problem.source_zero is not None, self.x.dtype.kind == c"i"
        self.has_weight_zero, self.signed_w = self.problem.weight_zero is not None, self.w.dtype.kind == c"i"

    def __repr__(self):
        return repr(self.desc)

    def stream(self, given, list arrays):
        """By default, that of the first array on the device."""
        if given is not None:
            return self.engine.stream(given)
        for place, form in self.on_device.items():
            return form.library.stream(arrays[place], form.place)
        return self.engine.default_stream

    def run(self, list arrays, list pointers, tuple post_ops, Quant quant, stream):
        """The pointer of an array in main memory is the array."""
        cdef Call call = Call.__new__(Call, self.engine, stream)
        out = arrays[OUT]
        if out is None:
            out = self.library.empty(self.dst, arrays[X], stream)
            pointers[OUT] = self.library.look(out)[1]
        if not self.dst.size:
            return out
        with self.engine:
            self.engine.await_arrays(arrays, stream)
            if type(out) is not cnp.ndarray:
                self.engine.mark_written(out, self.launch(call, pointers, post_ops, quant))
                return out
            reads_out = self.desc.epilogue.needs_out
            pointers[OUT] = call.upload(self.dst.conform(out, "out")) if reads_out else call.allocate(self.dst.nbytes)
            self.launch(call, pointers, post_ops, quant)
            dense = out if self.dst.describes(out) else self.dst.empty()
            self.engine.copy(dense, pointers[OUT], self.dst.nbytes, stream)
        if dense is not out:
            np.copyto(out, dense)
        return out

    cdef object launch(self, Call call, list pointers, tuple post_ops, Quant quant):
        cdef TensorDesc desc
        cdef Source source
        cdef double gap
        cdef int64_t below, above
        for place, desc, alike in self.read:
            gap = <double>self.engine.distance(pointers[place], pointers[OUT]) + desc.lead_bytes - self.y.lead_bytes
            if -self.y.nbytes < gap < desc.nbytes and not (alike and gap == 0):
                pointers[place] = call.set_aside(pointers[place], desc)
        x = pointers[X] if X in self.on_device else call.upload(self.x.conform(pointers[X], "x"))

        source_zero = quant.values[1] if self.has_source_zero else None
        weight_zero = quant.values[3] if self.has_weight_zero else None
        extremes(source_zero, self.signed_x, "src_zero_point")
        below, above = extremes(weight_zero, self.signed_w, "weight_zero_point")
        values = [pointers[OUT]] + [call.argument(zero, S32) for zero in (source_zero, weight_zero) if zero is not None]
        for source in self.sources:
            values.append(source.argument(call, pointers, post_ops, quant))

        cdef Variant variant = self.variant(max((below + 127) // 128, (above + 126) // 127))
        if type(pointers[W]) is Weights:
            packed = self.kept(call, variant, pointers[W], source_zero, weight_zero, values)
        else:
            packed = self.pack(call, variant, pointers[W], call.allocate(variant.plan.packed_bytes), values)
        call.cached.append(variant)
        self.engine.keep_for_graph(call.stream, call.cached)
        return variant.convolve(call.stream, [x, packed] + values)

    cdef Variant variant(self, parts):
        if parts not in self.variants:
            plan = choose(replace(self.problem, parts=parts), self.engine.target)
            self.variants[parts], self.impl = Variant(plan, self.engine), f"{plan.name}:{self.engine.name}"
        return <Variant>self.variants[parts]

    cdef object pack(self, Call call, Variant variant, w, to, list values):
        variant.pack(call.stream, [w if W in self.on_device else call.upload(self.w.conform(w, "w")), to] + values)
        return to

    cdef object kept(self, Call call, Variant variant, Weights w, source_zero, weight_zero, list values):
        """`Weights` keep a packed copy for each order, made for the latest zero points."""
        built_in = (
            source_zero.tobytes() if type(source_zero) is cnp.ndarray else None,  # a scalar is applied at run time
            weight_zero.tobytes() if type(weight_zero) is cnp.ndarray else weight_zero,
        )
        known, memory = w.packed.get(variant.key, (None, None))
        if known != built_in:
            memory = self.engine.allocate(variant.plan.packed_bytes)
            self.pack(call, variant, w.array, memory.pointer, values)
            self.engine.synchronize(call.stream)  # any stream may read them next
            w.packed[variant.key] = built_in, memory
        call.cached.append(memory)
        return memory.pointer


cdef (int64_t, int64_t) extremes(zero_point, bint is_signed, str name) except *:
    """How far a byte can lie below and above its zero point."""
    cdef int64_t low = -128 if is_signed else 0, least = 0, most = 0
    if type(zero_point) is cnp.ndarray:
        least, most = zero_point.min(), zero_point.max()
    elif zero_point is not None:
        least = most = <int64_t><double>zero_point
    if least < low or most > low + 255:
        raise ValueError(f"on a GPU, {name} must lie in the range of {'' if is_signed else 'u'}int8, got {zero_point}")
    return most - low, low + 255 - least
