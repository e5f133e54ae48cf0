"""Turns what users pass into the dense arrays that drivers read."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.object cimport Py_TYPE
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint8_t, uintptr_t

from .native cimport PAGE
from .recycling cimport new_bytes

import math
import operator
import sys
from functools import cache, partial
from importlib import import_module

import numpy as np

from .dtypes import BF16, real_dtype

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object new_from_descr "PyArray_NewFromDescr" (
        cnp.PyTypeObject*, cnp.dtype, int, const cnp.npy_intp*, const cnp.npy_intp*, void*, int, void*
    )
    cnp.PyTypeObject PyArray_Type


cdef enum:
    ALIGNMENT = 64
    STAGGER = 1408  # bytes; modulo any power of two from 256 on, it is over a cache line from zero
    LEAST_STAGGERED = 16 * PAGE
    # From dlpack.h: a type's code for unsigned and bfloat, and where that code lies in each kind of capsule.
    DL_UINT = 1
    DL_BFLOAT = 4
    DL_CODE_AT = 20
    DL_VERSIONED_CODE_AT = 52


@cython.final
cdef class TensorDesc:
    """The shape and type of an array, for descriptors.

    `order` lists the axes from the outermost in memory to the innermost; the default is C order. `strides`, in
    elements, describes an array that is not dense, such as a matrix with a leading dimension.
    """

    def __cinit__(self, shape, dtype, order=None, strides=None):
        try:
            self.shape = tuple([operator.index(extent) for extent in shape])
        except TypeError:
            raise TypeError(f"shape must be a sequence of integers, got {shape!r}") from None
        if any([not 0 <= extent < 2**31 for extent in self.shape]):
            raise ValueError(f"each axis must be from 0 to 2**31 - 1 long, got shape {self.shape}")
        self.dtype = self.accepts = real_dtype(dtype, "an array")
        axes = range(len(self.shape))
        self.order = tuple(axes) if order is None else tuple([operator.index(axis) for axis in order])
        if sorted(self.order) != list(axes):
            raise ValueError(f"order must list each of the {len(self.shape)} axes once, got {order!r}")
        if math.prod([extent or 1 for extent in self.shape]) >= 2**58:
            raise MemoryError(f"an array of shape {self.shape} is too large for memory")
        self.extents = self.shape
        self.byte_strides.resize(len(self.shape))
        stride = self.dtype.itemsize
        for axis in reversed(self.order):
            self.byte_strides[axis] = stride
            stride *= self.shape[axis] or 1
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.dense = True
        if strides is not None:
            self.spread_out([operator.index(stride) * self.dtype.itemsize for stride in strides])

    cdef int spread_out(self, list byte_strides) except -1:
        if len(byte_strides) != len(self.shape):
            raise ValueError(f"strides must have one entry for each axis of {self.shape}, got {len(byte_strides)}")
        axes = [axis for axis, extent in enumerate(self.shape) if extent > 1 and self.size]
        span, lead = self.dtype.itemsize, 0
        for step, axis in sorted([(abs(byte_strides[axis]), axis) for axis in axes]):
            self.repeats = self.repeats or step < span
            span += (self.shape[axis] - 1) * step
            if span >= 2**62:
                raise MemoryError(f"an array of shape {self.shape} with these strides is too large for memory")
            lead += (self.shape[axis] - 1) * step * (byte_strides[axis] < 0)
            self.dense = self.dense and self.byte_strides[axis] == byte_strides[axis]
            self.byte_strides[axis] = byte_strides[axis]
        self.nbytes, self.lead_bytes = span if self.size else 0, lead
        return 0

    @staticmethod
    def of(value, name="an array"):
        """Describes an array-like or `Weights`, with the memory order that its strides show."""
        if isinstance(value, TensorDesc):
            return value
        array = value.array if isinstance(value, Weights) else as_array(value, name)
        shape, strides = array.shape, array.strides
        if any([extent >= 2**31 for extent in shape]):
            raise ValueError(f"{name} has shape {shape}, but each axis must be shorter than 2**31")
        # Of two axes with one stride, the longer is outside. Repeated axes keep their place.
        ranked = sorted([(-abs(stride), shape[axis] == 1, axis) for axis, stride in enumerate(strides) if stride])
        order = [rank[2] for rank in ranked]
        for axis, stride in enumerate(strides):
            if not stride:
                order.insert(axis, axis)
        return TensorDesc(shape, real_dtype(array.dtype, name), order)

    @staticmethod
    def in_place(value, name="an array"):
        """As `of`, but with the array's own strides, for drivers that follow them."""
        if isinstance(value, (TensorDesc, Weights)):
            return TensorDesc.of(value)
        cdef object array = as_array(value, name)
        dense = TensorDesc.of(array, name)
        if any([stride % array.itemsize for stride in array.strides]):
            return dense
        return TensorDesc(dense.shape, dense.dtype, dense.order, [stride // array.itemsize for stride in array.strides])

    def stored_as(self, dtype=None, order=None):
        """The form to which arrays of this description are converted before a driver reads them."""
        cdef TensorDesc stored = TensorDesc(self.shape, dtype or self.dtype, self.order if order is None else order)
        stored.accepts = self.accepts
        return stored

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def strides(self):
        """In elements."""
        return tuple([stride // self.dtype.itemsize for stride in self.byte_strides])

    cdef bint describes(self, cnp.ndarray array) noexcept:
        """Whether a driver can use an array of the right shape as it is."""
        if array.descr is not self.dtype and not cnp.PyArray_EquivTypes(array.descr, self.dtype):
            return False
        return self.same_strides(array) and cnp.PyArray_ISALIGNED(array)

    cdef bint same_strides(self, cnp.ndarray array) noexcept:
        cdef size_t axis
        for axis in range(self.extents.size()):
            if self.extents[axis] > 1 and cnp.PyArray_STRIDE(array, axis) != self.byte_strides[axis]:
                return False
        return True

    cdef bint fits(self, cnp.ndarray array) noexcept:
        cdef size_t axis
        cdef bint same = <size_t>cnp.PyArray_NDIM(array) == self.extents.size()
        for axis in range(self.extents.size()):
            same = same and cnp.PyArray_DIM(array, axis) == self.extents[axis]
        return same

    cdef int check(self, cnp.ndarray array, str name) except -1:
        if not self.fits(array):
            raise ValueError(f"{name} must have shape {self.shape}, got {(<object>array).shape}")
        if cnp.PyArray_TYPE(array) != self.accepts.type_num and real_dtype(array.dtype, name) != self.accepts:
            raise TypeError(f"{name} must have type {self.accepts}, got {array.dtype}")
        return 0

    cpdef cnp.ndarray conform(self, object value, str name):
        """`value` in this form, copied only if it must be. Raises if its shape or type is another."""
        cdef cnp.ndarray array = as_array(value, name), copy
        self.check(array, name)
        if self.describes(array):
            return array
        if self.repeats and not self.same_strides(array):
            raise ValueError(
                f"{name} must repeat its elements as the descriptor's does, with strides {self.strides} in elements; "
                "build the descriptor from an array like this one"
            )
        copy = self.empty()
        with np.errstate(all="ignore"):
            np.copyto(copy, array, casting="unsafe")
        if self.dtype.kind == "i" and not np.can_cast(array.dtype, self.dtype) and not np.array_equal(copy, array):
            raise ValueError(f"{name} must hold floats, or integers that fit {self.dtype}; got {array.dtype} beyond it")
        return copy

    cpdef cnp.ndarray empty(self):
        """A new array in this form, aligned to a cache line."""
        return self.placed(0, ALIGNMENT)

    cdef cnp.ndarray result_of(self, object src):
        """As `empty`. L1 takes addresses a page apart for the same, so stores must not keep step with the loads."""
        if self.nbytes < LEAST_STAGGERED or type(src) is not cnp.ndarray:
            return self.empty()
        return self.placed((<uintptr_t>data_of(src) + STAGGER) & -ALIGNMENT, PAGE)

    cdef cnp.ndarray placed(self, uintptr_t address, int64_t period):
        """A new array that starts at `address` modulo `period`, a power of two."""
        cdef cnp.ndarray raw = new_bytes(self.nbytes + period), array
        cdef char* data = data_of(raw) + ((address - <uintptr_t>data_of(raw)) & (period - 1)) + self.lead_bytes
        Py_INCREF(self.dtype)  # NumPy steals it
        array = new_from_descr(
            &PyArray_Type, self.dtype, self.extents.size(), self.extents.data(), self.byte_strides.data(), data,
            cnp.NPY_ARRAY_WRITEABLE, NULL,
        )
        cnp.set_array_base(array, raw)
        return array

    def __reduce__(self):
        return TensorDesc, (self.shape, self.dtype, self.order, None if self.dense else self.strides)

    def __eq__(self, other):
        return isinstance(other, TensorDesc) and self.__reduce__() == other.__reduce__()

    def __hash__(self):
        return hash(self.__reduce__())

    def __repr__(self):
        order = "" if self.order == tuple(range(len(self.shape))) else f", order={self.order}"
        strides = "" if self.dense else f", strides={self.strides}"
        return f"TensorDesc({self.shape}, '{self.dtype}'{order}{strides})"


@cython.final
cdef class Weights:
    """An immutable copy of `w`, converted to `dtype`, that keeps its packed forms between calls."""

    def __cinit__(self, w, dtype=None):
        w = gpu_package().to_host(w) if on_gpu(w) else w
        source = w.array if isinstance(w, Weights) else as_array(w, "w")
        given = TensorDesc.of(source, "w")
        stored = given.stored_as(None if dtype is None else real_dtype(dtype, "dtype"), range(given.ndim))
        copy = stored.empty()
        with np.errstate(all="ignore"):
            np.copyto(copy, source, casting="unsafe")
        if stored.dtype.kind in "iub" and not np.array_equal(copy, source):
            raise ValueError(f"w holds values that {stored.dtype} cannot; round and clip them first")
        copy.flags.writeable = copy.base.flags.writeable = False
        self.array, self.packed = copy, {}

    @property
    def shape(self):
        return (<object>self.array).shape

    @property
    def dtype(self):
        return self.array.dtype

    @property
    def ndim(self):
        return self.array.ndim

    def __array__(self, dtype=None, copy=None):
        return np.array(self.array, dtype, copy=True) if copy else np.asarray(self.array, dtype)

    def __reduce__(self):
        return Weights, (self.array,)

    def __repr__(self):
        return f"Weights(shape={self.shape}, dtype={self.dtype})"


class DisguisedExporter:
    """Passes a DLPack tensor on to NumPy, with bfloat16, which NumPy refuses, labelled as uint16."""

    def __init__(self, source):
        self.source, self.disguised = source, False

    def __dlpack__(self, **options):
        cdef uint8_t* code
        capsule = self.source.__dlpack__(**options)
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            code = <uint8_t*>PyCapsule_GetPointer(capsule, "dltensor_versioned") + DL_VERSIONED_CODE_AT
        else:
            code = <uint8_t*>PyCapsule_GetPointer(capsule, "dltensor") + DL_CODE_AT
        if code[0] == DL_BFLOAT:
            code[0], self.disguised = DL_UINT, True
        return capsule

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


gpu_package = cache(partial(import_module, "dnnlx._gpu"))  # CPU calls never pay for importing it
cdef set gpu_types = set()  # those met so far: asking for an attribute that is missing takes a microsecond


cpdef bint on_gpu(object value) except -1:
    """Whether `value` is a PyTorch, CUDA or PyOpenCL array in a device's memory."""
    if value is None or type(value) is cnp.ndarray or type(value) is Weights:
        return False
    if type(value) in gpu_types:
        return True
    if (is_cuda := getattr(value, "is_cuda", None)) is not None:
        return is_cuda
    if hasattr(value, "base_data") or hasattr(type(value), "__cuda_array_interface__"):
        gpu_types.add(type(value))
    return type(value) in gpu_types


cpdef cnp.ndarray as_array(object value, str name):
    """A NumPy view of anything array-like."""
    if type(value) is cnp.ndarray:
        return <cnp.ndarray>value
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(value) instead")
    if on_gpu(value):
        raise TypeError(f"{name} is on a GPU, but this call runs on the CPU; copy it to main memory")
    if hasattr(value, "is_neg") and value.is_neg():  # DLPack would drop the sign
        raise TypeError(f"{name} is a lazily negated tensor; pass {name}.resolve_neg() instead")
    try:
        if isinstance(value, (cnp.ndarray, np.generic)) or not hasattr(value, "__dlpack__"):
            array = np.asarray(value)
        else:
            exporter = DisguisedExporter(value)
            array = np.from_dlpack(exporter)
            array = array.view(BF16) if exporter.disguised else array
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be read as an array in main memory: {error}") from error
    if array.dtype == object:
        raise TypeError(f"{name} must be an array of real numbers, got {type(value).__name__}")
    return array


cdef cnp.ndarray as_writable(object out, str name):
    cdef cnp.ndarray array = as_array(out, name)
    if array is not out and cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_OWNDATA):
        raise TypeError(f"{name} must be a writable array, got {type(out).__name__}")
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{name} must be writable, got a read-only array")
    return array


def writable(out, str name):
    """A NumPy view of `out`, for Python code."""
    return as_writable(out, name)


cdef object as_operand(object value, str name):
    """An ndarray, or the `Weights` or None that `value` is."""
    return value if value is None or type(value) is Weights else as_array(value, name)


cdef inline int64_t reach(cnp.ndarray array, int direction) noexcept:
    """How many bytes after (direction 1) or before (-1) the first element the furthest one starts."""
    cdef int64_t total = 0
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        total += max((cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis) * direction, 0)
    return total


cdef bint overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    """Whether the two may share memory."""
    if data_of(a) > data_of(b):
        return overlap(b, a)
    return data_of(a) + reach(a, 1) + cnp.PyArray_ITEMSIZE(a) > data_of(b) - reach(b, -1)


cdef bint take_form(Form* form, object value) noexcept:
    """False if `value` has none."""
    cdef int axis
    form.kind = Py_TYPE(value)
    if array_in(value) == NULL:
        return value is None
    cdef cnp.ndarray array = <cnp.ndarray>array_in(value)
    form.type_number, form.ndim = cnp.PyArray_TYPE(array), array.ndim
    form.low, form.high = -reach(array, -1), reach(array, 1) + cnp.PyArray_ITEMSIZE(array)
    for axis in range(min(form.ndim, FORM_AXES)):
        form.extents[axis], form.strides[axis] = array.shape[axis], array.strides[axis]
    return form.ndim <= FORM_AXES and cnp.PyArray_ISBEHAVED_RO(array)
