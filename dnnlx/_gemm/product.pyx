# cython: boundscheck=False, wraparound=False
"""What the three primitives share: the plan's driver, the variants, and the last steps of a call."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from .._core.arrays cimport array_in, data_of
from .._core.denormals cimport would_flush
from .._core.packing cimport Packed
from .._core.primitive cimport Binding
from .._core.values cimport check_byte_zero_points

from .._core import cpu
from .._core.dtypes import S32
from .._core.epilogue import DRIVER_OPERANDS
from .._core.kernels import Dot
from . import specs
from .plan import Plan

cnp.import_array()

cdef Py_ssize_t MOST_VARIANTS = 32, C = specs.C, ZERO_POINT = specs.ZERO_POINT


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Operands:
    """One call as the driver takes it. It is the first of the arrays that `gather` lists."""


cdef class Product(Primitive):
    """A call unlike the descriptor's goes to a variant, made when first needed."""

    def _prepare(self, desc):
        self.variants = {}
        plan = Plan(cpu.machine()._replace(keeps_denormals=self.keeps_denormals), desc.problem, self.weights)
        self.flushes = plan.dot == Dot.BF16 and desc.problem.fpmath == "strict"
        self.a_form, self.b_form, self.integer = plan.a_form, plan.b_form, desc.problem.sums == S32
        self.operand_count = DRIVER_OPERANDS + len(desc.epilogue.slots)
        self._expect({}, desc.epilogue, plan.dst)
        self.algorithm, self.usual.batch = plan.algorithm, 1
        if desc.problem.batch is not None:
            self.usual.batch = desc.problem.batch
            self.usual.batch_stride = self.a_form.byte_strides[0], self.b_form.byte_strides[0]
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

    cdef bint loses_denormals(self, tuple inputs) except -1:
        return would_flush(inputs[0], inputs[1])

    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        if self.flushes and self.loses_denormals(inputs):
            if self.careful is None:
                self.careful = built(type(self), self.desc, self.weights, True)
            return Primitive.execute(self.careful, inputs, bias, post_ops, quant, out)
        return Primitive.execute(self, inputs, bias, post_ops, quant, out)

    cdef int take_weights(self, Operands operands, Weights b) except -1:
        self.b_form.check(b.array, "b")
        operands.b = b if self.driver is not None and self.driver.packs_ahead else self.b_form.conform(b.array, "b")
        return 0

    cdef int resolve(self, Operands operands, Quant quant) except -1:
        """Finds the zero points and the first elements."""
        a, b = (None, None) if quant is None else (quant.values[1], quant.values[3])
        operands.call.zero_point[0] = self.zero_point(a, &operands.scalars[0], "src_zero_point")
        operands.call.zero_point[1] = self.zero_point(b, &operands.scalars[1], "weight_zero_point")
        operands.packed = self.locate(&operands.call, operands.a, operands.b, a, b)
        return 0

    cdef object locate(self, Call* call, object a, object b, object a_zero_point, object b_zero_point):
        """Points `call` at the first elements. Returns B packed, which the caller must keep, if the plan packs it."""
        cdef int side = not self.driver.loops.swapped
        call.base[0] = data_of(a) if type(a) is cnp.ndarray else NULL
        call.base[1] = data_of(b) if type(b) is cnp.ndarray else NULL
        call.operand_count = self.operand_count
        if not self.driver.packs_ahead:
            return None
        cdef Packed packed = self.driver.packer.pack(b if side else a, b_zero_point if side else a_zero_point)
        call.base[side], call.column_sums = packed.data, packed.column_sums
        call.batch_stride[side] = self.driver.loops.b.batch_stride
        return packed

    cdef const int32_t* zero_point(self, value, int32_t* scalar, str name) except? NULL:
        cdef const int32_t* values = scalar
        cdef int64_t count = 1
        if value is None:
            return NULL
        if type(value) is float:
            scalar[0] = <int32_t><double>value
        else:
            values, count = <int32_t*>data_of(value), cnp.PyArray_SIZE(<cnp.ndarray>value)
        check_byte_zero_points(values, count if self.integer else 0, name)
        return values

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Operands operands = <Operands>arrays[0]
        self.resolve(operands, quant)
        binding.operands[C], binding.operands[ZERO_POINT] = operands.c, operands.call.zero_point[0]
        operands.call.dst, operands.call.operands = binding.dst, binding.operands
        return self.driver.run(&operands.call)

    cdef bint reads_as_they_are(self, object a, object b) except -1:
        cdef bint packed = self.weights and self.driver.packs_ahead
        return lies_as(a, self.a_form) and (packed or lies_as(<object>array_in(b), self.b_form))

    cdef bint compute_again(self, object a, object b, Binding* binding) except -1:
        cdef Call call = self.usual
        if self.flushes and would_flush(a, b):
            return False
        _packed = self.locate(&call, a, b if self.driver.packs_ahead else <object>array_in(b), None, None)
        call.dst, call.operands = binding.dst, binding.operands
        self.driver.run(&call)
        return True


cdef inline bint lies_as(cnp.ndarray array, TensorDesc form) noexcept:
    return form.fits(array) and form.describes(array)


cdef Product built(cls, desc, bint weights, bint keeps_denormals=False):
    cdef Product primitive = cls.__new__(cls)
    primitive.weights, primitive.keeps_denormals = weights, keeps_denormals
    primitive.__init__(desc)
    return primitive
