cimport cython
cimport numpy as cnp
from cpython.object cimport Py_TYPE, PyTypeObject
from libc.stdint cimport int64_t, uintptr_t
from libcpp.vector cimport vector


@cython.final
cdef class TensorDesc:
    cdef readonly tuple shape, order
    cdef readonly cnp.dtype dtype, accepts
    cdef readonly int64_t size, nbytes
    cdef readonly int64_t lead_bytes  # of the nbytes spanned, those that negative strides put before the first element
    cdef readonly bint dense, repeats  # repeats: two elements may have one address
    cdef vector[cnp.npy_intp] extents, byte_strides

    cdef bint describes(self, cnp.ndarray array) noexcept
    cdef int spread_out(self, list byte_strides) except -1
    cdef bint same_strides(self, cnp.ndarray array) noexcept
    cdef bint fits(self, cnp.ndarray array) noexcept
    cdef int check(self, cnp.ndarray array, str name) except -1
    cpdef cnp.ndarray conform(self, object value, str name)
    cpdef cnp.ndarray empty(self)
    cdef cnp.ndarray result_of(self, object src)
    cdef cnp.ndarray placed(self, uintptr_t address, int64_t period)


@cython.final
cdef class Weights:
    cdef readonly cnp.ndarray array
    cdef readonly dict packed
    cdef object __weakref__


cdef enum:
    FORM_AXES = 6


cdef struct Form:
    # Of None, `Weights` or an aligned ndarray in native byte order: all that a primitive's checks depend on.
    PyTypeObject* kind
    int type_number, ndim
    cnp.npy_intp extents[FORM_AXES]
    cnp.npy_intp strides[FORM_AXES]
    int64_t low, high  # the bytes that it spans, counted from its first element


cdef bint take_form(Form* form, object value) noexcept
cpdef bint on_gpu(object value) except -1
cpdef cnp.ndarray as_array(object value, str name)
cdef cnp.ndarray as_writable(object out, str name)
cdef object as_operand(object value, str name)
cdef bint overlap(cnp.ndarray a, cnp.ndarray b) noexcept


cdef inline char* data_of(object array) noexcept:
    """The first element of an ndarray."""
    return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline void* array_in(object value) noexcept:
    """The ndarray that `value` is or, as `Weights`, holds; null for anything else."""
    if type(value) is Weights:
        return <void*>(<Weights>value).array
    return <void*>value if type(value) is cnp.ndarray else NULL


cdef inline bint has_form(object value, const Form* form) noexcept:
    cdef void* array = array_in(value)
    cdef cnp.npy_intp difference = 0
    cdef int axis
    if Py_TYPE(value) != form.kind or array == NULL:
        return Py_TYPE(value) == form.kind
    if cnp.PyArray_NDIM(<cnp.ndarray>array) != form.ndim or cnp.PyArray_TYPE(<cnp.ndarray>array) != form.type_number:
        return False
    for axis in range(form.ndim):
        difference |= cnp.PyArray_DIM(<cnp.ndarray>array, axis) ^ form.extents[axis]
        difference |= cnp.PyArray_STRIDE(<cnp.ndarray>array, axis) ^ form.strides[axis]
    return not difference and cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>array)
