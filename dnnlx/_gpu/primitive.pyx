"""A problem's kernels on one device, and the binding of a call's arrays to them: all that a warm call runs."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t
from libcpp.string cimport string

from dataclasses import replace
from functools import partial

import numpy as np

from .._core.arrays cimport TensorDesc, Weights, data_of
from .._core.keys cimport key_array, key_int, key_option
from .._core.values cimport PostOp, Quant, check_byte_zero_points

from .._conv.primitives import Conv, ConvBackwardData
from .._core import epilogue as epilogues
from .._core.dtypes import S32
from .._core.primitive import observers
from .arrays import CUPY, HOST, TORCH, Form, device_library, handles_of
from .calls import observed, prepare
from .choose import choose
from .describe import describe
from .engine import Bounded, moved

cnp.import_array()

# A call's arrays; the operands of its post-ops follow.
cdef enum:
    X, W, OUT, BIAS_ARRAY

# Among the values of a Quant.
cdef enum:
    SOURCE_ZERO = 1
    WEIGHT_ZERO = 3

cdef int BIAS = epilogues.BIAS, QUANT = epilogues.QUANT, LARGEST_CONSTANT = 32 << 10

primitives = Bounded(256)
constants = Bounded(512)  # small host arrays on devices, found by their contents so that a warm call copies nothing
# A call's arrays mostly agree on these, and even a cached look-up would show in a warm call.
cdef object latest_type = None, latest_library, latest_queue = object(), latest_handles


def cache_clear():
    global latest_queue
    latest_queue = object()
    primitives.clear()
    constants.clear()


def call(string key, descriptor, tuple names, tuple options, list arrays, tuple post_ops, Quant quant, device, stream):
    """`arrays` is [x, w, out, bias]. `key` tells apart descriptors, options and the forms of post-ops and `quant`."""
    cdef PostOp op
    cdef GpuPrimitive primitive
    cdef list steps = [], pointers
    cdef Py_ssize_t step
    for step, op in enumerate(post_ops):
        if op.has_operand and op.values[0] is not None and type(op.values[0]) is not float:
            steps.append(step)
            arrays.append(op.values[0])
    key_option(key, device if device is None else str(device))
    pointers = [look(array, key) for array in arrays]
    if (primitive := (<dict>primitives).get(<bytes>key)) is None:
        describer = partial(descriptor, quant=quant, **dict(zip(names, options)))
        primitive = primitives.add(<bytes>key, GpuPrimitive(*prepare(describer, arrays, post_ops, steps, device)))
    stream = primitive.stream(stream, arrays)
    if observers:
        run = partial(primitive.run, arrays, pointers, post_ops, quant, stream)
        return observed(primitive, run, arrays, post_ops, steps, quant, stream)
    return primitive.run(arrays, pointers, post_ops, quant, stream)


cdef object look(array, string& key):
    """Adds all that decides an array's form to `key`, and returns its pointer; in main memory, the array itself."""
    if array is None or type(array) is Weights or type(array) is cnp.ndarray:
        key_array(key, array)
        return array
    global latest_type, latest_library, latest_queue, latest_handles
    if type(array) is not latest_type:
        latest_library, latest_type = device_library(type(array)), type(array)
    library = latest_library
    if library is TORCH:
        pointer = start = array.data_ptr()
        key_device_array(key, c"T", start, array.shape, array.stride(), array.dtype)
        key_int(key, array.get_device())
    elif library is CUPY:
        memory = array.data
        pointer = start = memory.ptr
        key_device_array(key, c"C", start, array.shape, array.strides, array.dtype)
        key_int(key, memory.device_id)
    else:
        start = array.offset
        pointer = array.base_data, start
        key_device_array(key, c"O", start, array.shape, array.strides, array.dtype)
        if (queue := array.queue) is not latest_queue:
            latest_handles, latest_queue = handles_of(queue), queue
        key.append(<char*>latest_handles)
    return pointer


cdef int key_device_array(string& key, char library, int64_t start, shape, strides, dtype) except -1:
    cdef Py_ssize_t axis, ndim = len(<tuple>shape)
    key.push_back(library)
    key.push_back(start & 15)
    key.push_back(ndim)
    for axis in range(ndim):
        key_int(key, (<tuple>shape)[axis])
        key_int(key, (<tuple>strides)[axis])
    if isinstance(dtype, cnp.dtype):
        key.push_back((<cnp.dtype>dtype).byteorder)
        return key_int(key, (<cnp.dtype>dtype).type_num)
    return key_int(key, <size_t><PyObject*>dtype)  # each of PyTorch's exists once


cdef double distance(start, end) except? -1:
    """Between two pointers, in bytes."""
    if type(start) is not tuple:
        return <int64_t>end - <int64_t>start
    (buffer, start), (other, end) = <tuple>start, <tuple>end
    return <int64_t>end - <int64_t>start if buffer is not None and buffer == other else INFINITY


cdef int add(list arguments, value) except -1:
    """A pointer may be a tuple of arguments."""
    if type(value) is tuple:
        arguments.extend(value)
    else:
        arguments.append(value)
    return 0


@cython.final
@cython.no_gc
cdef class Call:
    """One call until its launch, as engine.py describes it. Its temporary memory is then freed in stream order."""

    cdef readonly object stream, out
    cdef readonly list arrays, cached
    cdef object engine
    cdef list temporary

    def events(self, dict issued):
        """Those of the arrays' OpenCL events that `issued` does not show to be ahead in the call's own queue."""
        cdef list events = []
        for array in self.arrays:
            for event in array.events:
                known = issued.get(<size_t><PyObject*>event)
                if known is None or (<tuple>known)[1] is not self.stream:
                    events.append(event)
        return events

    cdef object allocate(self, size):
        self.temporary.append(self.engine.allocate(size, self.stream))
        return self.temporary[-1].pointer

    cdef object upload(self, array):
        pointer = self.allocate(array.nbytes)
        self.engine.copy(pointer, array, array.nbytes, self.stream)
        return pointer

    cdef object set_aside(self, pointer, TensorDesc desc):
        """A copy of a device array, aligned to 16 bytes."""
        lead = desc.lead_bytes
        copy = moved(self.allocate(desc.nbytes + 16), (lead + 15) // 16 * 16)
        self.engine.copy(moved(copy, -lead), moved(pointer, -lead), desc.nbytes, self.stream, self.arrays)
        return copy

    cdef object enqueue(self, launcher, source, packed, list values):
        cdef list arguments = []
        add(arguments, source)
        add(arguments, packed)
        arguments.extend(values)
        launcher(self, arguments)

    cdef object constant(self, cnp.ndarray array, cnp.dtype dtype):
        """The memory of a small host array, as `dtype`."""
        key = self.engine, array.descr, dtype, cnp.PyArray_ToString(array, cnp.NPY_CORDER)
        if (memory := constants.get(key)) is None:
            values = converted(array, dtype)
            memory = self.engine.allocate(values.nbytes)
            self.engine.copy(memory.pointer, values, values.nbytes, self.stream)
            constants.add(key, memory)
        return memory


cdef object converted(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtype, order="C", copy=False)


@cython.final
cdef class Source:
    """Where a call holds the value of one of the kernels' parameters: at a position among the values of a step."""

    cdef int step, position
    cdef int array  # its place among the call's arrays if it is on the device, else -1
    cdef cnp.dtype dtype
    cdef tuple latest  # a value that cannot change, its argument and its memory

    def __cinit__(self, step, position, dtype, array=-1):
        self.step, self.position, self.dtype, self.array = step, position, dtype, array
        self.latest = None, None, None

    cdef object argument(self, Call call, list pointers, tuple post_ops, Quant quant):
        if self.array >= 0:
            return pointers[self.array]
        if self.step == BIAS:
            value = pointers[BIAS_ARRAY]
        else:
            value = (quant.values if self.step == QUANT else (<PostOp>post_ops[self.step]).values)[self.position]
        known, argument, memory = self.latest
        if value is not known:
            if type(value) is float:
                argument = call.engine.scalar(int(value) if self.dtype == S32 else value)
            elif value.nbytes > LARGEST_CONSTANT:
                return call.upload(converted(value, self.dtype))
            else:
                memory = call.constant(value, self.dtype)
                argument = memory.pointer
            if type(value) is float or self.step == QUANT or self.position:  # the others are the caller's own arrays
                self.latest = value, argument, memory
        call.cached.append(memory)
        return argument


@cython.final
cdef class Variant:
    """A plan's kernels. The values of the zero points decide which plan a call needs."""

    cdef object plan, pack, convolve, key  # key: of the packed weights

    def __cinit__(self, plan, engine):
        self.plan, self.key = plan, frozenset([engine, repr(plan.packing)])  # which keeps its hash
        self.pack, self.convolve = engine.build(plan)


@cython.final
cdef class GpuPrimitive:
    """`forms` describes a call's arrays, and `places` tells which is the operand of each step of the epilogue."""

    cdef readonly object desc, engine, impl
    cdef readonly object counterpart  # the CPU's primitive, by whose reference verify() judges this one
    cdef object problem, library, stream_of, place
    cdef TensorDesc x, w, y, dst
    cdef dict on_device, variants
    cdef list sources, read, places
    cdef Variant only  # where no zero point could ask for another
    cdef bint has_source_zero, has_weight_zero

    def __init__(self, desc, engine, dict forms, dict places):
        epilogue = desc.epilogue
        if OUT not in forms and epilogue.needs_out:
            raise ValueError("out must be given: post.sum adds what it holds")
        self.desc, self.engine, self.impl, self.variants = desc, engine, f"empty:{engine.name}", {}
        self.counterpart, self.library = ConvBackwardData if desc.backward else Conv, forms[X].library
        self.on_device = {place: form for place, form in forms.items() if form.library is not HOST}
        self.places = list(self.on_device)
        for form in list(self.on_device.values())[:1]:
            self.stream_of, self.place = form.library.stream, form.place
        y = self.on_device.get(OUT, Form(HOST, None, epilogue.dst))
        self.x, self.w, self.y, self.dst = forms[X].desc, forms[W].desc, y.desc, epilogue.dst
        if self.y.repeats:
            raise ValueError(f"out must not repeat elements, but has strides {y.desc.strides}")
        self.sources, operands = [], []
        for slot in epilogue.slots:
            place = places.get(slot.step) if slot.position == 0 else None
            array = OUT if slot.reach == epilogues.Reach.PREVIOUS else place if place in self.on_device else -1
            self.sources.append(Source(slot.step, slot.position, slot.dtype, array))
            uploaded = None if slot.shape is None else Form(HOST, None, TensorDesc(slot.shape, slot.dtype))
            operands.append(self.on_device.get(array, uploaded))
        # The arrays that the kernel reads while it writes `out`. An operand laid out like it may be `out` itself.
        self.read = [
            (place, form.desc, place != X and form.desc == self.y) for place, form in self.on_device.items()
            if OUT in self.on_device and place not in (W, OUT)
        ]
        self.problem = describe(desc, forms[X], forms[W], y, operands)
        self.has_source_zero = self.problem.source_zero is not None
        self.has_weight_zero = self.problem.weight_zero is not None
        zeros = {SOURCE_ZERO: self.has_source_zero, WEIGHT_ZERO: self.has_weight_zero}
        self.sources[:0] = [Source(QUANT, position, S32) for position, given in zeros.items() if given]

    def __repr__(self):
        return repr(self.desc)

    cdef object stream(self, given, list arrays):
        """By default, that of the first array on the device."""
        if given is not None:
            return self.engine.stream(given)
        return self.stream_of(arrays[self.places[0]], self.place) if self.places else self.engine.default_stream

    cpdef run(self, list arrays, list pointers, tuple post_ops, Quant quant, stream):
        cdef string unused_key
        cdef Call call = Call.__new__(Call)
        call.engine, call.stream, call.temporary, call.cached = self.engine, stream, [], []
        call.arrays = [arrays[place] for place in self.places]
        out = arrays[OUT]
        if out is None:
            out = self.library.empty(self.dst, arrays[X], stream)
            pointers[OUT] = look(out, unused_key)
        if not self.dst.size:
            return out
        with self.engine:
            if type(out) is not cnp.ndarray:
                call.out = out
                self.launch(call, pointers, post_ops, quant)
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
        for place, desc, alike in self.read:
            gap = distance(pointers[place], pointers[OUT]) + desc.lead_bytes - self.y.lead_bytes
            if -self.y.nbytes < gap < desc.nbytes and not (alike and gap == 0):
                pointers[place] = call.set_aside(pointers[place], desc)
        x = pointers[X] if X in self.on_device else call.upload(self.x.conform(pointers[X], "x"))

        source_zero = quant.values[SOURCE_ZERO] if self.has_source_zero else None
        weight_zero = quant.values[WEIGHT_ZERO] if self.has_weight_zero else None
        cdef Variant variant = self.only or self.variant(source_zero, weight_zero)
        cdef list values = []
        add(values, pointers[OUT])
        for source in self.sources:
            add(values, source.argument(call, pointers, post_ops, quant))
        if type(pointers[W]) is Weights:
            packed = self.kept(call, variant, pointers[W], source_zero, weight_zero, values)
        else:
            packed = self.pack(call, variant, pointers[W], call.allocate(variant.plan.packed_bytes), values)
        call.cached.append(variant)
        call.enqueue(variant.convolve, x, packed, values)

    cdef Variant variant(self, source_zero, weight_zero):
        cdef int64_t below, above
        below, above = extremes(source_zero, self.x.dtype, "src_zero_point")
        cdef bint wide_zero = max(below, above) > 255
        below, above = extremes(weight_zero, self.w.dtype, "weight_zero_point")
        parts = max((below + 127) // 128, (above + 126) // 127)
        if (key := (parts, wide_zero)) not in self.variants:
            plan = choose(replace(self.problem, parts=parts, wide_zero=wide_zero), self.engine.target)
            self.variants[key], self.impl = Variant(plan, self.engine), f"{plan.name}:{self.engine.name}"
        self.only = None if self.has_source_zero or self.has_weight_zero else self.variants[key]
        return <Variant>self.variants[key]

    cdef object pack(self, Call call, Variant variant, w, to, list values):
        call.enqueue(variant.pack, w if W in self.on_device else call.upload(self.w.conform(w, "w")), to, values)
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


cdef (int64_t, int64_t) extremes(zero_point, cnp.dtype dtype, str name) except *:
    """How far a byte can lie below and above its zero point."""
    cdef int32_t scalar = <int32_t><double>zero_point if type(zero_point) is float else 0, value
    cdef const int32_t* values = &scalar
    cdef int64_t low = -128 if dtype.kind == c"i" else 0, count = 1
    if type(zero_point) is cnp.ndarray:
        values, count = <int32_t*>data_of(zero_point), cnp.PyArray_SIZE(<cnp.ndarray>zero_point)
    check_byte_zero_points(values, count, name)
    cdef int64_t least = values[0], most = values[0]
    for value in values[:count]:
        least, most = min(least, value), max(most, value)
    return most - low, low + 255 - least
