# cython: boundscheck=False, wraparound=False
"""Turns the batch that a call of brgemm or brdgmm brings into the driver's strides and tables."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uintptr_t

from .._core.arrays cimport Weights, as_array, data_of
from .descriptors cimport checked_row_mask, checked_skip_rows, pairs

import numpy as np

cnp.import_array()


cdef inline char* kept(cnp.ndarray array, list arrays) except NULL:
    arrays.append(array)
    return data_of(array)


@cython.final
cdef class Batch:
    """Finds the terms of a or b in a 3-D array of any length, in a sequence, or at offsets in a base array."""

    def __init__(self, TensorDesc whole, int side):
        order = [axis - 1 for axis in whole.order if axis]
        self.whole, self.side, self.name = whole, side, "ab"[side]
        self.term = TensorDesc(whole.shape[1:], whole.dtype, order, whole.strides[1:])
        self.term.accepts = whole.accepts

    cdef object take(self, value, Call* call, list arrays):
        """An array whose terms can be read at its batch stride, or else a list of terms."""
        cdef cnp.ndarray array
        if isinstance(value, (list, tuple)):
            return self.terms(value, arrays)
        array = as_array(value, self.name)
        if array.ndim != <int>self.whole.extents.size():
            raise ValueError(f"{self.name} must be a batch of terms of shape {self.term.shape}, got {np.shape(array)}")
        if not (self.whole.fits(array) and self.whole.describes(array)):
            if not array.shape[0]:
                self.term.check(np.empty(np.shape(array)[1:], array.dtype), f"each term of {self.name}")
            elif not (self.term.fits(array[0]) and self.term.describes(array[0]) and cnp.PyArray_ISALIGNED(array)):
                if not self.whole.fits(array) or self.whole.repeats:
                    return self.terms(array, arrays)
                array = self.whole.conform(array, self.name)
        call.batch_stride[self.side] = array.strides[0]
        arrays.append(array)
        return array

    cdef list terms(self, values, list arrays):
        cdef list terms = [self.term.conform(value, self.name) for value in values]
        arrays += terms
        return terms

    cdef cnp.ndarray base(self, value, const int64_t* offsets, int64_t batch, list arrays):
        """Offsets count elements in the order of memory."""
        cdef cnp.ndarray array = as_array(value, self.name)
        cdef int64_t size = self.term.dtype.itemsize, i
        cdef int64_t low = self.term.lead_bytes // size, high = cnp.PyArray_SIZE(array) + low - self.term.nbytes // size
        if not (array.descr is self.term.accepts is self.term.dtype and cnp.PyArray_ISCARRAY_RO(array)):
            given = TensorDesc.of(array, self.name)
            array = TensorDesc(given.shape, self.term.accepts, given.order).stored_as(self.term.dtype).conform(
                array, self.name
            )
        for i in range(batch):
            if not low <= offsets[2 * i + self.side] <= high:
                raise ValueError(
                    f"offsets[{i}] puts a term of shape {self.term.shape} and strides {self.term.strides} at "
                    f"{offsets[2 * i + self.side]}, outside the {cnp.PyArray_SIZE(array)} elements of {self.name}"
                )
        arrays.append(array)
        return array


cdef class BatchProduct(Product):
    """Its inputs are (a, b, c, skip_rows, row_mask, offsets)."""

    def _prepare(self, desc):
        plan = Product._prepare(self, desc)
        arguments, c = desc.arguments, desc.arguments["c"]
        self.a_batch, self.b_batch, self.m = Batch(self.a_form, 0), Batch(self.b_form, 1), desc.problem.m
        self.skip_rows, self.row_mask = arguments["skip_rows"], arguments.get("row_mask")
        self.c_type, self.finishes = -1 if c is None else c.dtype.num, arguments.get("epilogue", True)
        self.needs_out |= self.row_mask is not None
        self.table_bytes = 8 * len(self.row_mask or ()) + 64 * len(self.skip_rows or ())
        self.c_form, self.reads_c = c, desc.problem.c is not None
        if self.reads_c:
            self.c_form = TensorDesc(c.shape, plan.c_type, plan.dst.order, plan.dst.strides)
            self.c_form.accepts = c.dtype

    cdef bint loses_denormals(self, tuple inputs) except -1:
        """With skip_rows or offsets, only parts of the operands may be read, so they cannot be searched."""
        return inputs[3] is not None or inputs[5] is not None or Product.loses_denormals(self, inputs)

    cdef object dispatch(self, a, b, bias, c, skip_rows, row_mask, offsets, bint finishes, post_ops, quant, out):
        cdef BatchProduct variant = self
        cdef int c_type = -1
        cdef int64_t packed_batch = -1
        self.check_built()
        skip_rows = self.skip_rows if skip_rows is None else skip_rows
        row_mask = self.row_mask if row_mask is None else row_mask
        if c is not None:
            c = as_array(c, "c")
            c_type = cnp.PyArray_TYPE(<cnp.ndarray>c)
        if type(b) is Weights and offsets is None and (<Weights>b).array.ndim:
            packed_batch = (<Weights>b).array.shape[0]
        if not (
            c_type == self.c_type and finishes == self.finishes and packed_batch < 0
            and (skip_rows is None) == (self.skip_rows is None) and (row_mask is None) == (self.row_mask is None)
        ):
            key = (c_type, finishes, skip_rows is None, row_mask is None, packed_batch)
            variant = self.variants.get(key) or self.add_variant(
                key, packed_batch >= 0, self.changes(c, skip_rows, row_mask, finishes, packed_batch, out)
            )
        inputs = (a, b, c, skip_rows, row_mask, offsets)
        return variant.call(inputs, bias if finishes else None, post_ops, quant, out)

    cdef dict changes(self, c, skip_rows, row_mask, bint finishes, int64_t batch, out):
        """The arguments in which a variant's descriptor differs."""
        arguments, changes = self.desc.arguments, {"c": c}
        if batch < 0:
            batch = self.a_form.extents[0]
        for name in ("a", "b"):
            given = arguments[name]
            changes[name] = TensorDesc((batch, *given.shape[1:]), given.dtype, given.order, given.strides)
        changes["skip_rows"] = None if skip_rows is None else [(0, 0)] * batch
        if row_mask is not None:
            changes["row_mask"] = row_mask
        if finishes != self.finishes:
            changes |= {"epilogue": bool(finishes), "dtype": None, "out": out}
        return changes

    cdef Py_ssize_t gather(self, tuple inputs, list arrays) except -1:
        cdef Operands operands = Operands.__new__(Operands)
        cdef Call* call = &operands.call
        cdef Py_ssize_t gathered
        a, b, c, skip_rows, row_mask, offsets = inputs
        arrays.append(operands)
        if offsets is None:
            self.take_terms(operands, a, b, arrays)
        else:
            self.take_offsets(operands, a, b, offsets, arrays)
        if skip_rows is not None:
            call.skip_rows = <int64_t*>kept(checked_skip_rows(skip_rows, call.batch, self.m), arrays)
        if row_mask is not None:
            call.row_mask = <uint8_t*>kept(checked_row_mask(row_mask, self.m), arrays)
        gathered = len(arrays)
        if c is not None and not self.reads_c:
            self.c_form.check(as_array(c, "c"), "c")
        elif c is not None:
            operands.c = kept(self.c_form.conform(c, "c"), arrays)
        return gathered

    cdef int take_terms(self, Operands operands, a, b, list arrays) except -1:
        cdef Call* call = &operands.call
        cdef int64_t b_count, i
        cdef int64_t* offsets
        cdef cnp.npy_intp entries
        cdef int side
        operands.a = self.a_batch.take(a, call, arrays)
        if self.weights:
            self.take_weights(operands, b)
            call.batch_stride[1], b_count = self.b_form.byte_strides[0], self.b_form.extents[0]
        else:
            operands.b = self.b_batch.take(b, call, arrays)
            b_count = len(operands.b)
        call.batch = len(operands.a)
        if call.batch != b_count:
            raise ValueError(f"a and b must have as many terms as each other, got {call.batch} and {b_count}")
        if type(operands.a) is not list and type(operands.b) is not list:
            return 0
        if self.driver is not None and self.driver.packs_ahead:
            call.batch_stride[1] = self.driver.loops.b.batch_stride
        entries = 2 * call.batch
        offsets = <int64_t*>kept(cnp.PyArray_EMPTY(1, &entries, cnp.NPY_INT64, 0), arrays)
        call.offsets, call.offset_unit[0], call.offset_unit[1] = offsets, 1, 1
        for side in range(2):
            terms = operands.b if side else operands.a
            for i in range(call.batch):
                offsets[2 * i + side] = (
                    <uintptr_t>data_of((<list>terms)[i]) if type(terms) is list else i * call.batch_stride[side]
                )
        return 0

    cdef int take_offsets(self, Operands operands, a, b, offsets, list arrays) except -1:
        cdef Call* call = &operands.call
        cdef cnp.ndarray table = pairs(offsets, "offsets", "one into a and one into b")
        call.offsets, call.batch = <int64_t*>kept(table, arrays), table.shape[0]
        call.offset_unit[0], call.offset_unit[1] = self.a_form.dtype.itemsize, self.b_form.dtype.itemsize
        operands.a = self.a_batch.base(a, call.offsets, call.batch, arrays)
        operands.b = self.b_batch.base(b, call.offsets, call.batch, arrays)
        return 0
