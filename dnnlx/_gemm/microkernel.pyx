# cython: boundscheck=False, wraparound=False
"""`Brgemm` as a C function for other people's loops; dnnlx/include/dnnlx.h documents its arguments."""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from dnnlx cimport BrgemmArgs

from .._core.arrays cimport TensorDesc, Weights
from .._core.primitive cimport MOST_OPERANDS, Binding
from .batches cimport BatchProduct
from .driver cimport Driver
from .loops cimport Call
from .product cimport Operands, built

from pathlib import Path

import numpy as np

from .._core.epilogue import BIAS, DRIVER_OPERANDS, Reach
from .specs import ZERO_POINT


def get_include():
    """The directory of dnnlx.h, for C code and for Cython modules that `cimport dnnlx`."""
    return str(Path(__file__).parents[1] / "include")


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

    def __init__(self, BatchProduct primitive not None, Weights weights):
        primitive.check_built()
        if self.keep is not None:
            raise TypeError("a microkernel cannot be changed")
        cdef BatchProduct p = primitive if weights is None else built(type(primitive), primitive.desc, True)
        cdef Call* call
        check_microkernel(p)
        self.driver, self.operands, self.keep = p.driver, Operands.__new__(Operands), [p.desc]
        call = &self.operands.call
        call[0] = p.usual
        if weights is not None:
            p.take_weights(self.operands, weights)
        p.resolve(self.operands, p.desc.quant)
        call.offset_unit[0], call.offset_unit[1] = 1, 1 if weights is None else call.batch_stride[1]
        bias = p.desc.epilogue.bias
        p.bind(&self.binding, self.keep, bias and np.zeros(bias.shape, bias.dtype), p.desc.post_ops, p.desc.quant)
        self.binding.operands[ZERO_POINT] = call.zero_point[0]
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


cdef int check_microkernel(BatchProduct p) except -1:
    """A microkernel has no place to copy an argument to."""
    problem, epilogue = p.desc.problem, p.desc.epilogue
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
