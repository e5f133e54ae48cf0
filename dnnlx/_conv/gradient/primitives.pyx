"""The primitive and function of the weight gradient."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memchr
from libcpp.string cimport string
from libcpp.vector cimport vector

import numpy as np

from ..._core.arrays cimport TensorDesc, as_array, as_writable, data_of, key_array, key_option, overlap
from ..._core.denormals cimport would_flush
from ..._core.dnnlx_jit cimport Memory, borrow
from ..._core.primitive cimport Primitive, cached, remember
from ..._core.values cimport Quant
from .sweep cimport Call, Reduction, Sweep

from ..._core import cpu, kernels
from ..._core.dtypes import F32, readable
from .. import problem
from ..descriptors import ConvDesc
from ..request import Request
from . import direct, plan
from .descriptor import ConvBackwardWeightsDesc, as_pair

cnp.import_array()


@cython.final
cdef class ConvBackwardWeights(Primitive):
    """The primitive of `conv_backward_weights`.

    It is built from the `ConvDesc` of the forward pass or, to choose the results' types, from a
    `ConvBackwardWeightsDesc`.
    """

    descriptor = (ConvDesc, ConvBackwardWeightsDesc)

    cdef object request
    cdef bint flushes
    cdef TensorDesc dbias
    cdef Sweep sweep, stand_in_sweep, careful_sweep
    cdef Reduction reduction, careful_reduction
    cdef ConvBackwardWeights bias_only

    def __init__(self, desc):
        Primitive.__init__(self, ConvBackwardWeightsDesc.of(desc) if isinstance(desc, ConvDesc) else desc)

    def __call__(self, x, dy, *, out=None):
        return self.call((x, dy), None, None, None, out)

    def _prepare(self, desc):
        g, epilogue = desc.geometry, desc.epilogue
        given = desc.arguments["x"], desc.arguments["dy"]
        x, dy = [g.layout.served(tensor, readable(tensor.dtype, epilogue.sums)) for tensor in given]
        self._expect({"x": x, "dy": dy}, epilogue, epilogue.dst.stored_as(None, range(len(g.w_shape))))
        self.dbias, self.algorithm = desc.bias_epilogue.dst, "empty"
        if dy.size and x.size:
            p = problem.simplified(problem.forward(g, g.layout.image(x, g.ic), g.layout.image(dy, g.oc)))
            self.request = Request(p, cpu.machine(), epilogue, F32)
            chosen = plan.choose(self.request, desc.arguments["algorithm"])
            self.sweep, self.reduction, self.algorithm = self.sweep_for(chosen), self.reduction_for(chosen), chosen.name
            self.flushes = getattr(chosen.detail, "dot", None) == kernels.Dot.BF16
        elif dy.size:  # dw is zero, and dbias is that of any layer with this dy
            w_shape, out = (g.oc, 1, *[1] * len(g.kernel)), (None, self.dbias)
            self.bias_only = ConvBackwardWeights(
                ConvBackwardWeightsDesc(dy, dy, w_shape, groups=g.oc, layout=g.layout.name, out=out)
            )

    cdef Sweep sweep_for(self, chosen):
        with kernels.recording(self.kernels):
            sweep = Sweep(self.request, chosen)
        self.scratch_bytes = max(self.scratch_bytes, sweep.scratch_bytes)
        self.table_bytes += sweep.table_bytes
        return sweep

    cdef Reduction reduction_for(self, chosen):
        with kernels.recording(self.kernels):
            return Reduction(self.request, chosen, self.dst.dtype, self.dbias.dtype)

    @property
    def sums_bytes(self):
        """The memory that a call needs for partial sums, beside each thread's `scratch_bytes`."""
        return 0 if self.sweep is None else self.sweep.shape.slices * self.sweep.shape.nbytes

    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        cdef list arrays = []
        self.gather((as_array(inputs[0], "x"), as_array(inputs[1], "dy")), arrays)
        given_dw, given_dbias = (None, None) if out is None else as_pair(out)
        cdef cnp.ndarray dw_target = target_of(given_dw, self.result), dbias_target = target_of(given_dbias, self.dbias)
        if given_dw is not None and given_dbias is not None and np.shares_memory(dw_target, dbias_target):
            raise ValueError("out's two arrays must not share memory")
        cdef cnp.ndarray dw = room_for(dw_target, self.dst, arrays), dbias = room_for(dbias_target, self.dbias, arrays)
        if self.sweep is not None:
            careful = self.flushes and would_flush(arrays[0], arrays[1])
            self.fill(data_of(arrays[0]), data_of(arrays[1]), data_of(dw), data_of(dbias), careful)
        else:
            dw[...] = dbias[...] = 0
            if self.bias_only is not None:
                self.bias_only.execute((arrays[1], arrays[1]), None, (), None, (None, dbias))
        return delivered(dw, dw_target, given_dw), delivered(dbias, dbias_target, given_dbias)

    cdef bint fill_quickly(self, Call* call) except -1:
        """Returns whether the result is finite."""
        cdef vector[uint8_t] refused = vector[uint8_t](self.sweep.regions)
        cdef Memory sums = borrow(self.sweep.shape.slices * self.sweep.shape.nbytes)
        call.sums, call.refused = sums.data, refused.data()
        self.sweep.run(call)
        if refused.size() and memchr(call.refused, True, refused.size()):
            if self.stand_in_sweep is None:
                self.stand_in_sweep = self.sweep_for(direct.stand_in(self.request, self.sweep.plan))
            call.redo = True
            self.stand_in_sweep.run(call)
        self.reduction.run(call)
        return call.finite

    cdef int fill(self, const char* x, const char* dy, char* dw, char* dbias, bint careful) except -1:
        """The careful plan multiplies no padding and flushes no denormal."""
        cdef Call call = Call(x, dy, dw, dbias, NULL, NULL, False, True)
        if not careful and self.fill_quickly(&call):
            return 0
        if self.careful_reduction is None:
            chosen = plan.choose(self.request._replace(skip_padding=True), "direct")
            self.careful_sweep, self.careful_reduction = self.sweep_for(chosen), self.reduction_for(chosen)
        cdef Memory sums = borrow(self.careful_sweep.shape.slices * self.careful_sweep.shape.nbytes)
        call.sums, call.redo = sums.data, False
        self.careful_sweep.run(&call)
        return self.careful_reduction.run(&call)


cdef cnp.ndarray target_of(object given, TensorDesc result):
    if given is None:
        return None
    cdef cnp.ndarray target = as_writable(given, "out")
    result.check(target, "out")
    return target


cdef cnp.ndarray room_for(cnp.ndarray target, TensorDesc form, list inputs):
    """`target` itself, if the reduction can write it and a second pass could still read the inputs."""
    if target is not None and form.describes(target) and not (overlap(target, inputs[0]) or overlap(target, inputs[1])):
        return target
    return form.empty()


cdef object delivered(cnp.ndarray result, cnp.ndarray target, object given):
    if target is None:
        return result
    if result is not target:
        np.copyto(target, result)
    return given


def conv_backward_weights(
    x, dy, w_shape, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", layout=None, dtype=None, out=None
):
    """The gradients (dw, dbias) of `conv(x, w, bias)` with respect to `w` and `bias`, given that of its result.

    >>> dnnlx.conv_backward_weights([[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]], (1, 1, 2))
    (array([[[21., 32.]]]), array([11.]))
    """
    cdef string key
    cdef Primitive primitive
    key.reserve(192)
    key.append(<char*>b"dw")
    x, dy, targets = as_array(x, "x"), as_array(dy, "dy"), (None, None)
    if out is not None:
        targets = [target if target is None else as_writable(target, "out") for target in as_pair(out)]
    for array in (x, dy, targets[0], targets[1]):
        key_array(key, array)
    for option in (w_shape, stride, padding, dilation, groups, algorithm, layout, dtype):
        key_option(key, option)
    primitive = cached(key)
    if primitive is None:
        desc = ConvBackwardWeightsDesc(
            x, dy, w_shape, stride=stride, padding=padding, dilation=dilation, groups=groups, algorithm=algorithm,
            layout=layout, dtype=dtype, out=targets,
        )
        primitive = remember(key, ConvBackwardWeights(desc))
    return primitive.run((x, dy), None, (), None, out)
