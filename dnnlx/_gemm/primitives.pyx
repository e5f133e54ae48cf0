# cython: boundscheck=False, wraparound=False
"""Descriptors, primitives and functions of the matrix family, and the microkernel."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t
from libc.stdlib cimport abs
from libc.string cimport memcpy
from libcpp.string cimport string
from libcpp.vector cimport vector

from dnnlx cimport BrgemmArgs

from .._core.arrays cimport TensorDesc, Weights, as_array, as_operand, data_of, key_array, key_int, key_option
from .._core.denormals cimport would_flush
from .._core.packing cimport Packed
from .._core.primitive cimport MOST_OPERANDS, Binding, Descriptor, Primitive, cached, remember
from .._core.values cimport Quant, as_post_ops, key_values
from .driver cimport ZERO_POINT, C, Call, Driver

import numpy as np

from .._core import cpu
from .._core.dtypes import S32
from .._core.epilogue import BIAS, DRIVER_OPERANDS, Reach
from .._core.kernels import Dot
from .plan import Plan
from .problem import batch_problem, matmul_problem

cnp.import_array()

cdef int32_t LARGEST_ZERO_POINT = 32767 - 255  # a byte less its zero point must fit int16
cdef Py_ssize_t MOST_VARIANTS = 32


cdef class ProductDesc(Descriptor):
    cdef readonly object problem

    def _describe(self, problem, bias, **options):
        self.problem = problem
        bias = None if bias is None else TensorDesc.of(bias, "bias")
        dst = problem.epilogue.dst
        out = None if problem.out == TensorDesc(dst.shape, dst.dtype) else problem.out
        self._end(problem.epilogue, a=problem.a, b=problem.b, bias=bias, **options, dtype=dst.dtype, out=out)


@cython.final
cdef class MatmulDesc(ProductDesc):
    """The problem of `matmul`, with an array or a `TensorDesc` for each tensor."""

    def __init__(self, a, b, bias=None, *, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None):
        self._begin(post_ops, quant)
        problem = matmul_problem(a, b, bias, self.post_ops, quant, dtype, out, fpmath)
        self._describe(problem, bias, fpmath=fpmath)


@cython.final
cdef class BrgemmDesc(ProductDesc):
    """The problem of `brgemm`, with an array or a `TensorDesc` for each tensor.

    With `epilogue=False` the result is `alpha * sum + beta * c`, in the type of the sums. `hints` is a `BrgemmHints`.
    """

    def __init__(
        self, a, b, bias=None, *, c=None, alpha=1.0, beta=1.0, skip_rows=None, row_mask=None, fpmath="strict",
        epilogue=True, hints=None, post_ops=(), quant=None, dtype=None, out=None,
    ):
        self._begin(post_ops, quant)
        c = None if c is None else TensorDesc.in_place(c, "c")
        p = batch_problem(
            a, b, bias, self.post_ops, quant, dtype, out, diagonal=False, c=c, skips_rows=skip_rows is not None,
            masks_rows=row_mask is not None, alpha=alpha, beta=beta, fpmath=fpmath, finishes=as_flag(epilogue),
            hints=hints,
        )
        row_mask = None if row_mask is None else tuple(checked_row_mask(row_mask, p.m).tolist())
        self._describe(
            p, bias, c=c, alpha=p.alpha, beta=p.beta, skip_rows=frozen_skip_rows(skip_rows, p),
            row_mask=row_mask, fpmath=fpmath, epilogue=bool(epilogue), hints=hints,
        )


@cython.final
cdef class BrdgmmDesc(ProductDesc):
    """The problem of `brdgmm`, with an array or a `TensorDesc` for each tensor."""

    def __init__(
        self, a, b, bias=None, *, c=None, skip_rows=None, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None
    ):
        self._begin(post_ops, quant)
        c = None if c is None else TensorDesc.in_place(c, "c")
        p = batch_problem(
            a, b, bias, self.post_ops, quant, dtype, out, diagonal=True, c=c, skips_rows=skip_rows is not None,
            fpmath=fpmath,
        )
        self._describe(p, bias, c=c, skip_rows=frozen_skip_rows(skip_rows, p), fpmath=fpmath)


cdef bint as_flag(epilogue) except -1:
    if epilogue is not True and epilogue is not False and not isinstance(epilogue, np.bool_):
        raise TypeError(f"epilogue must be True or False, got {epilogue!r}")
    return epilogue


# Tables are private copies, which no other thread can change once they are checked.

cdef cnp.ndarray pairs(value, str name, str meaning):
    cdef cnp.ndarray array = as_array(value, name)
    cdef cnp.npy_intp size = cnp.PyArray_SIZE(array)
    if size and not cnp.PyArray_ISINTEGER(array):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if not (array.ndim == 2 and array.shape[1] == 2) and not (array.ndim == 1 and not size):
        raise ValueError(f"{name} must have shape (batch, 2), {meaning} for each term; got {(<object>array).shape}")
    return cnp.PyArray_FROM_OTF(
        array, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_ENSURECOPY | cnp.NPY_ARRAY_FORCECAST
    )


cdef cnp.ndarray checked_skip_rows(skip_rows, int64_t batch, int64_t m):
    cdef cnp.ndarray table = pairs(skip_rows, "skip_rows", "(top, bottom)")
    cdef const int64_t* counts = <int64_t*>data_of(table)
    cdef int64_t i
    if table.shape[0] != batch:
        raise ValueError(f"skip_rows must have {batch} pairs, one for each term; got {table.shape[0]}")
    for i in range(2 * batch):
        if not 0 <= counts[i] <= m:
            raise ValueError(f"skip_rows must hold counts from 0 to M = {m}, got {counts[i]} for term {i // 2}")
    return table


cdef object frozen_skip_rows(skip_rows, problem):
    if skip_rows is None:
        return None
    return tuple(map(tuple, checked_skip_rows(skip_rows, problem.batch, problem.m).tolist()))


cdef cnp.ndarray checked_row_mask(row_mask, int64_t m):
    cdef cnp.ndarray mask = as_array(row_mask, "row_mask")
    if cnp.PyArray_SIZE(mask) and not cnp.PyArray_ISBOOL(mask):
        raise TypeError(f"row_mask must have type bool, got {mask.dtype}")
    if mask.ndim != 1 or mask.shape[0] != m:
        raise ValueError(f"row_mask must have shape ({m},), got {(<object>mask).shape}")
    return cnp.PyArray_NewCopy(mask, cnp.NPY_CORDER)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Operands:
    """One call as the driver takes it, and what its pointers need alive."""

    cdef Call call
    cdef int32_t scalars[2]  # zero points
    cdef const void* c
    cdef vector[int64_t] offsets
    cdef object a, b, packed, skip_rows, row_mask


cdef class Product(Primitive):
    """What the three primitives share. A call unlike the descriptor's goes to a variant, made when first needed."""

    cdef Driver driver
    cdef TensorDesc a_form, b_form
    cdef bint weights  # whether b is `Weights`
    cdef bint integer, flushes, keeps_denormals
    cdef Product careful  # keeps the denormals that this one would flush
    cdef int operand_count
    cdef dict variants

    def _prepare(self, ProductDesc desc):
        self.variants = {}
        plan = Plan(cpu.machine()._replace(keeps_denormals=self.keeps_denormals), desc.problem, self.weights)
        self.flushes = plan.dot == Dot.BF16 and desc.problem.fpmath == "strict"
        self.a_form, self.b_form, self.integer = plan.a_form, plan.b_form, desc.problem.sums == S32
        self.operand_count = DRIVER_OPERANDS + len(desc.epilogue.slots)
        self._expect({}, desc.epilogue, plan.dst)
        self.algorithm = plan.algorithm
        if plan.dst.size:
            self.driver = Driver(plan)
            self.scratch_bytes = self.driver.loops.scratch_bytes + self.driver.slices_bytes
        return plan

    cdef Product add_variant(self, key, bint weights, dict changes):
        cdef Product variant = built(type(self), type(self.desc)(**self.desc._all_arguments() | changes), weights)
        if len(self.variants) >= MOST_VARIANTS:
            self.variants.clear()
        self.variants[key] = variant
        return variant

    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        # With skip_rows or offsets, only parts of the operands may be read, so they cannot be searched.
        if self.flushes and (
            len(inputs) > 2 and (inputs[3] is not None or inputs[5] is not None) or would_flush(inputs[0], inputs[1])
        ):
            if self.careful is None:
                self.careful = built(type(self), self.desc, self.weights, True)
            return Primitive.execute(self.careful, inputs, bias, post_ops, quant, out)
        return Primitive.execute(self, inputs, bias, post_ops, quant, out)

    cdef int check_built(self) except -1:
        if self.operands is None:
            raise TypeError(f"this {type(self).__name__} was never built from a descriptor")
        return 0

    cdef int take_weights(self, Operands operands, Weights b) except -1:
        self.b_form.check(b.array, "b")
        operands.b = b if self.driver is not None and self.driver.packs_ahead else self.b_form.conform(b.array, "b")
        return 0

    cdef int resolve(self, Operands operands, Quant quant) except -1:
        """Finds the zero points and the first elements, packing B if the plan says so."""
        cdef Call* call = &operands.call
        cdef Packed packed
        cdef int side = not self.driver.loops.swapped
        cdef tuple zero_points = (None, None) if quant is None else (quant.values[1], quant.values[3])
        if quant is not None:
            call.zero_point[0] = self.zero_point(zero_points[0], &operands.scalars[0], "src_zero_point")
            call.zero_point[1] = self.zero_point(zero_points[1], &operands.scalars[1], "weight_zero_point")
        call.base[0] = data_of(operands.a) if type(operands.a) is cnp.ndarray else NULL
        call.base[1] = data_of(operands.b) if type(operands.b) is cnp.ndarray else NULL
        if self.driver.packs_ahead:
            operands.packed = packed = self.driver.packer.pack(operands.b if side else operands.a, zero_points[side])
            call.base[side], call.column_sums = packed.data, packed.column_sums
            call.batch_stride[side] = self.driver.loops.b.batch_stride
        call.operand_count = self.operand_count
        return 0

    cdef const int32_t* zero_point(self, value, int32_t* scalar, str name) except? NULL:
        cdef const int32_t* values = scalar
        cdef int64_t count = 1, i
        cdef bint fits = True
        if value is None:
            return NULL
        if type(value) is float:
            scalar[0] = <int32_t><double>value
        else:
            values, count = <int32_t*>data_of(value), cnp.PyArray_SIZE(<cnp.ndarray>value)
        for i in range(count if self.integer else 0):
            fits &= abs(values[i]) <= LARGEST_ZERO_POINT
        if not fits:
            raise ValueError(f"{name} of 8-bit data must be from {-LARGEST_ZERO_POINT} to {LARGEST_ZERO_POINT}")
        return values

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Operands operands = <Operands>arrays[0]
        self.resolve(operands, quant)
        binding.operands[<int>C], binding.operands[<int>ZERO_POINT] = operands.c, operands.call.zero_point[0]
        operands.call.dst, operands.call.operands = binding.dst, binding.operands
        return self.driver.run(&operands.call)


cdef Product built(cls, desc, bint weights, bint keeps_denormals=False):
    cdef Product primitive = cls.__new__(cls)
    primitive.weights, primitive.keeps_denormals = weights, keeps_denormals
    primitive.__init__(desc)
    return primitive


@cython.final
cdef class Matmul(Product):
    """`matmul` for one `MatmulDesc`."""

    descriptor = MatmulDesc

    def __call__(self, a, b, bias=None, *, post_ops=None, quant=None, out=None):
        cdef Product variant = self
        self.check_built()
        if type(b) is Weights:
            variant = self.variants.get(None) or self.add_variant(None, True, {})
        return unwrapped(variant.call((a, b), bias, post_ops, quant, out), out)

    cdef Py_ssize_t gather(self, tuple inputs, list arrays) except -1:
        cdef Operands operands = Operands.__new__(Operands)
        operands.a, operands.call.batch = self.a_form.conform(inputs[0], "a"), 1
        if self.weights:
            self.take_weights(operands, inputs[1])
        else:
            operands.b = self.b_form.conform(inputs[1], "b")
        arrays.append(operands)
        arrays.append(operands.a)
        arrays.append(operands.b)
        return 3


cdef object unwrapped(result, out):
    """The product of two vectors is a NumPy scalar."""
    return result[()] if out is None and not cnp.PyArray_NDIM(<cnp.ndarray>result) else result


@cython.final
cdef class Batch:
    """Finds the terms of a or b in a 3-D array of any length, in a sequence, or at offsets in a base array."""

    cdef TensorDesc whole, term
    cdef str name
    cdef int side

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

    cdef Batch a_batch, b_batch
    cdef TensorDesc c_form
    cdef int64_t m
    cdef int c_type  # NumPy's number for the type of the descriptor's c, or -1
    cdef bint finishes, reads_c
    cdef object skip_rows, row_mask

    def _prepare(self, ProductDesc desc):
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
        cdef cnp.ndarray array
        cdef Py_ssize_t gathered
        a, b, c, skip_rows, row_mask, offsets = inputs
        arrays.append(operands)
        if offsets is None:
            self.take_terms(operands, a, b, arrays)
        else:
            self.take_offsets(operands, a, b, offsets, arrays)
        if skip_rows is not None:
            operands.skip_rows = checked_skip_rows(skip_rows, call.batch, self.m)
            call.skip_rows = <int64_t*>data_of(operands.skip_rows)
        if row_mask is not None:
            operands.row_mask = checked_row_mask(row_mask, self.m)
            call.row_mask = <uint8_t*>data_of(operands.row_mask)
        gathered = len(arrays)
        if c is not None and not self.reads_c:
            self.c_form.check(as_array(c, "c"), "c")
        elif c is not None:
            array = self.c_form.conform(c, "c")
            arrays.append(array)
            operands.c = data_of(array)
        return gathered

    cdef int take_terms(self, Operands operands, a, b, list arrays) except -1:
        cdef Call* call = &operands.call
        cdef int64_t b_count, i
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
        operands.offsets.resize(2 * call.batch)
        call.offsets, call.offset_unit[0], call.offset_unit[1] = operands.offsets.data(), 1, 1
        for side in range(2):
            terms = operands.b if side else operands.a
            for i in range(call.batch):
                operands.offsets[2 * i + side] = (
                    <uintptr_t>data_of((<list>terms)[i]) if type(terms) is list else i * call.batch_stride[side]
                )
        return 0

    cdef int take_offsets(self, Operands operands, a, b, offsets, list arrays) except -1:
        cdef Call* call = &operands.call
        cdef cnp.ndarray table = pairs(offsets, "offsets", "one into a and one into b")
        arrays.append(table)
        call.offsets, call.batch = <int64_t*>data_of(table), table.shape[0]
        call.offset_unit[0], call.offset_unit[1] = self.a_form.dtype.itemsize, self.b_form.dtype.itemsize
        operands.a = self.a_batch.base(a, call.offsets, call.batch, arrays)
        operands.b = self.b_batch.base(b, call.offsets, call.batch, arrays)
        return 0


@cython.final
cdef class Brdgmm(BatchProduct):
    """`brdgmm` for one `BrdgmmDesc`. The number of terms may change from call to call."""

    descriptor = BrdgmmDesc

    def __call__(self, a, b, bias=None, *, c=None, skip_rows=None, post_ops=None, quant=None, out=None):
        return self.dispatch(a, b, bias, c, skip_rows, None, None, True, post_ops, quant, out)


@cython.final
cdef class Brgemm(BatchProduct):
    """`brgemm` for one `BrgemmDesc`, and a microkernel for C, Cython and Numba: see dnnlx.h in `get_include()`.

    The number of terms may change from call to call. With `offsets`, a and b are base arrays, and term i starts
    `offsets[i]` elements into each. `epilogue=False` gives `alpha * sum + beta * c` in the type of the sums.
    """

    cdef Microkernel plain

    descriptor = BrgemmDesc

    def __call__(
        self, a, b, bias=None, *, c=None, skip_rows=None, row_mask=None, offsets=None, epilogue=None, post_ops=None,
        quant=None, out=None,
    ):
        cdef bint finishes = self.finishes if epilogue is None else as_flag(epilogue)
        return self.dispatch(a, b, bias, c, skip_rows, row_mask, offsets, finishes, post_ops, quant, out)

    cdef Microkernel microkernel(self):
        cdef Microkernel made
        if self.plain is None:
            made = Microkernel(self, None)
            self.plain = self.plain or made  # another thread may have handed out its handle meanwhile
        return self.plain

    @property
    def address(self):
        """Of the function `void f(const dnnlx_brgemm_args*)`."""
        return self.microkernel().address

    @property
    def handle(self):
        """The first field of the function's arguments."""
        return self.microkernel().handle

    def with_weights(self, weights):
        """A microkernel that holds `weights` packed once. It ignores `b`, and each offset into b numbers a term."""
        if type(weights) is not Weights:
            raise TypeError(f"weights must be dnnlx.Weights, got {type(weights).__name__}")
        return Microkernel(self, weights)


@cython.final
cdef class Microkernel:
    """A `Brgemm` with everything bound that the arguments in dnnlx.h do not bring."""

    cdef readonly uintptr_t address, handle
    cdef readonly int64_t scratch_bytes
    cdef Driver driver
    cdef Operands operands
    cdef Binding binding
    cdef vector[int] sources  # for each operand: the post-op whose operand it is, or one of the constants below
    cdef list keep

    def __init__(self, Brgemm primitive not None, Weights weights):
        primitive.check_built()
        if self.keep is not None:
            raise TypeError("a microkernel cannot be changed")
        cdef Brgemm p = primitive if weights is None else built(Brgemm, primitive.desc, True)
        cdef Call* call
        check_microkernel(p)
        self.driver, self.operands, self.keep = p.driver, Operands.__new__(Operands), [p.desc]
        call = &self.operands.call
        call.batch_stride[0], call.batch_stride[1] = p.a_form.byte_strides[0], p.b_form.byte_strides[0]
        if weights is not None:
            p.take_weights(self.operands, weights)
        p.resolve(self.operands, p.desc.quant)
        call.offset_unit[0], call.offset_unit[1] = 1, 1 if weights is None else call.batch_stride[1]
        bias = p.desc.epilogue.bias
        p.bind(&self.binding, self.keep, bias and np.zeros(bias.shape, bias.dtype), p.desc.post_ops, p.desc.quant)
        self.binding.operands[<int>ZERO_POINT] = call.zero_point[0]
        self.sources = [FROM_C] + [BOUND] * (DRIVER_OPERANDS - 1) + [source_of(s) for s in p.desc.epilogue.slots]
        self.address, self.handle = <uintptr_t>run_microkernel, <uintptr_t><void*>self
        self.scratch_bytes = p.scratch_bytes


cdef enum:
    BOUND = -1
    FROM_BIAS = -2
    FROM_C = -3
    FROM_OUT = -4


cdef int source_of(slot) except? -1:
    if slot.step == BIAS:
        return FROM_BIAS
    if slot.reach == Reach.PREVIOUS:
        return FROM_OUT
    return slot.step if slot.step >= 0 and slot.position == 0 and slot.shape is not None else BOUND


cdef int check_microkernel(Brgemm p) except -1:
    """A microkernel has no place to copy an argument to."""
    problem, epilogue = (<ProductDesc>p.desc).problem, p.desc.epilogue
    if p.driver is None:
        raise ValueError(f"a microkernel needs a result that is not empty, got shape {epilogue.dst.shape}")
    types = {"a": (p.a_form.dtype, problem.a.dtype), "b": (p.b_form.dtype, problem.b.dtype)}
    if problem.c is not None:
        types["c"] = p.c_form.dtype, problem.c.dtype
    for slot in epilogue.slots:
        if slot.step == BIAS:
            types["bias"] = slot.dtype, epilogue.bias.dtype
        elif source_of(slot) >= 0:
            types[slot.name] = slot.dtype, p.desc.post_ops[slot.step].values[0].dtype
    for name, (needed, given) in types.items():
        if needed != given:
            raise TypeError(f"this microkernel reads {name} as {needed}, but the descriptor's has type {given}")
    for name, given in (("out", problem.out), ("c", problem.c)):
        if given is not None and not same_layout(given, p.dst):
            raise ValueError(f"this microkernel needs {name} with strides {p.dst.strides}, got {given.strides}")
    return 0


cdef bint same_layout(TensorDesc this, TensorDesc that) except -1:
    return all([extent == 1 or x == y for extent, x, y in zip(this.shape, this.strides, that.strides)])


cdef void run_microkernel(const BrgemmArgs* args) noexcept nogil:
    cdef Call call = (<Microkernel>args.handle).operands.call
    cdef const void* operands[MOST_OPERANDS]
    cdef int i, source
    memcpy(operands, (<Microkernel>args.handle).binding.operands, call.operand_count * sizeof(void*))
    for i in range(call.operand_count):
        source = (<Microkernel>args.handle).sources[i]
        if source < BOUND:
            operands[i] = args.bias if source == FROM_BIAS else args.c if source == FROM_C else args.out
        elif source > BOUND and args.post_operands != NULL and args.post_operands[source] != NULL:
            operands[i] = args.post_operands[source]
    call.base[0] = <const char*>args.a
    if call.base[1] == NULL:
        call.base[1] = <const char*>args.b
    call.offsets, call.batch, call.skip_rows, call.row_mask = args.offsets, args.batch, args.skip_rows, args.row_mask
    call.dst, call.operands = <char*>args.out, operands
    (<Microkernel>args.handle).driver.run_alone(&call, <char*>args.scratch)


cdef int key_epilogue(string& key, bias, tuple post_ops, quant, dtype, out, fpmath) except -1:
    key_array(key, bias)
    key_array(key, out)
    key_option(key, dtype)
    key_option(key, fpmath)
    return key_values(key, post_ops, quant)


cdef object optional_array(value, str name):
    return None if value is None else as_array(value, name)


cdef object keyed_batch(string& key, value, str name):
    """An array or `Weights`, or a sequence, which is known by its length and its first term."""
    if not isinstance(value, (list, tuple)):
        value = as_operand(value, name)
        key_array(key, value)
        return value
    key.push_back(c"L")
    key_int(key, len(value))
    key_array(key, as_array(value[0], name) if value else None)
    return value


def matmul(a, b, bias=None, *, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None):
    """`epilogue(a @ b)`, with the shapes and broadcasting of `np.matmul`. `bias` has one value for each column."""
    cdef string key = b"matmul"
    cdef tuple ops = as_post_ops(post_ops)
    a, b, bias, target = as_array(a, "a"), as_operand(b, "b"), optional_array(bias, "bias"), optional_array(out, "out")
    key_array(key, a)
    key_array(key, b)
    key_epilogue(key, bias, ops, quant, dtype, target, fpmath)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        desc = MatmulDesc(a, b, bias, fpmath=fpmath, post_ops=ops, quant=quant, dtype=dtype, out=target)
        primitive = remember(key, built(Matmul, desc, type(b) is Weights))
    return unwrapped(primitive.run((a, b), bias, ops, quant, out), out)


def brgemm(
    a, b, bias=None, *, c=None, alpha=1.0, beta=1.0, skip_rows=None, row_mask=None, fpmath="strict", post_ops=(),
    quant=None, dtype=None, out=None,
):
    """`epilogue(alpha * sum(a[i] @ b[i] for i in range(batch)) + beta * c)`.

    `a` and `b` are 3-D arrays or sequences of 2-D arrays. `skip_rows[i] = (top, bottom)` treats that many rows of
    `a[i]` as absent. Where `row_mask` is false, `out` keeps its rows.
    """
    cdef string key = b"brgemm"
    cdef tuple ops = as_post_ops(post_ops)
    a, b = keyed_batch(key, a, "a"), keyed_batch(key, b, "b")
    bias, c, target = optional_array(bias, "bias"), optional_array(c, "c"), optional_array(out, "out")
    key_array(key, c)
    key_option(key, alpha)
    key_option(key, beta)
    key.push_back((skip_rows is None) + 2 * (row_mask is None))
    key_epilogue(key, bias, ops, quant, dtype, target, fpmath)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        desc = BrgemmDesc(
            a, b, bias, c=c, alpha=alpha, beta=beta, skip_rows=skip_rows, row_mask=row_mask, fpmath=fpmath,
            post_ops=ops, quant=quant, dtype=dtype, out=target,
        )
        primitive = remember(key, built(Brgemm, desc, type(b) is Weights))
    return primitive.run((a, b, c, skip_rows, row_mask, None), bias, ops, quant, out)


def brdgmm(a, b, bias=None, *, c=None, skip_rows=None, fpmath="strict", post_ops=(), quant=None, dtype=None, out=None):
    """`epilogue(sum(a[i] * b[i][None, :] for i in range(batch)) + c)`: `brgemm` with diagonal matrices for b.

    `a` is (batch, M, N) and `b` is (batch, N); either may be a sequence of its terms.
    """
    cdef string key = b"brdgmm"
    cdef tuple ops = as_post_ops(post_ops)
    a, b = keyed_batch(key, a, "a"), keyed_batch(key, b, "b")
    bias, c, target = optional_array(bias, "bias"), optional_array(c, "c"), optional_array(out, "out")
    key_array(key, c)
    key.push_back(skip_rows is None)
    key_epilogue(key, bias, ops, quant, dtype, target, fpmath)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        desc = BrdgmmDesc(
            a, b, bias, c=c, skip_rows=skip_rows, fpmath=fpmath, post_ops=ops, quant=quant, dtype=dtype, out=target
        )
        primitive = remember(key, built(Brdgmm, desc, type(b) is Weights))
    return primitive.run((a, b, c, skip_rows, None, None), bias, ops, quant, out)
