# cython: boundscheck=False, wraparound=False
"""What the three primitives share: the plan's driver, the variants, and the last steps of a call."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from .._core.arrays cimport data_of
from .._core.denormals cimport would_flush
from .._core.packing cimport Packed
from .._core.primitive cimport Binding
from .._core.values cimport check_byte_zero_points
from .driver cimport ZERO_POINT, C

from .._core import cpu
from .._core.dtypes import S32
from .._core.epilogue import DRIVER_OPERANDS
from .._core.kernels import Dot
from .plan import Plan

cnp.import_array()

cdef Py_ssize_t MOST_VARIANTS = 32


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

    cdef bint loses_denormals(self, tuple inputs) except -1:
        return would_flush(inputs[0], inputs[1])

    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        if self.flushes and self.loses_denormals(inputs):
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
        binding.operands[<int>C], binding.operands[<int>ZERO_POINT] = operands.c, operands.call.zero_point[0]
        operands.call.dst, operands.call.operands = binding.dst, binding.operands
        return self.driver.run(&operands.call)


cdef Product built(cls, desc, bint weights, bint keeps_denormals=False):
    cdef Product primitive = cls.__new__(cls)
    primitive.weights, primitive.keeps_denormals = weights, keeps_denormals
    primitive.__init__(desc)
    return primitive
