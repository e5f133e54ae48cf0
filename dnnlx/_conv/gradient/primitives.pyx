"""The primitive and function of the weight gradient."""

cimport cython
cimport numpy as cnp
from libcpp.string cimport string

import numpy as np

from ..._core.arrays cimport TensorDesc, as_array, as_writable, data_of, overlap
from ..._core.cache cimport cached, remember
from ..._core.keys cimport key_array, key_option
from ..._core.primitive cimport Primitive
from ..._core.values cimport Quant
from .sweep cimport Adder, Sweep

from ..._core import cpu, kernels
from ..._core.dtypes import F32, readable
from .. import problem
from ..descriptors import ConvDesc
from ..restating import simplified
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

    cdef TensorDesc dbias
    cdef Sweep sweep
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
            p = simplified(problem.forward(g, g.layout.image(x, g.ic), g.layout.image(dy, g.oc)))
            chosen = plan.choose(Request(p, cpu.machine(), epilogue, F32), desc.arguments["algorithm"])
            with kernels.recording(self.kernels):
                self.sweep, self.algorithm = Sweep(chosen, self.dst.dtype, self.dbias.dtype), chosen.name
            self.count(self.sweep.adder)
        if dy.size and (not x.size or chosen.swapped):  # dbias is that of any layer with this dy
            w_shape, out = (g.oc, 1, *[1] * len(g.kernel)), (None, self.dbias)
            self.bias_only = ConvBackwardWeights(
                ConvBackwardWeightsDesc(dy, dy, w_shape, groups=g.oc, layout=g.layout.name, out=out)
            )

    cdef count(self, Adder adder):
        self.scratch_bytes, self.table_bytes = adder.end, self.table_bytes + adder.table_bytes

    @property
    def sums_bytes(self):
        """The memory that a call needs for partial sums, beside each thread's `scratch_bytes`."""
        return 0 if self.sweep is None else self.sweep.sums_bytes

    cpdef object execute(self, tuple inputs, object bias, tuple post_ops, Quant quant, object out):
        cdef list arrays = []
        self.gather((as_array(inputs[0], "x"), as_array(inputs[1], "dy")), arrays)
        given_dw, given_dbias = (None, None) if out is None else as_pair(out)
        cdef cnp.ndarray dw_target = target_of(given_dw, self.result), dbias_target = target_of(given_dbias, self.dbias)
        if given_dw is not None and given_dbias is not None and np.shares_memory(dw_target, dbias_target):
            raise ValueError("out's two arrays must not share memory")
        cdef cnp.ndarray dw = room_for(dw_target, self.dst, arrays), dbias = room_for(dbias_target, self.dbias, arrays)
        cdef char* x = data_of(arrays[0])
        cdef char* dy = data_of(arrays[1])
        if self.sweep is None:
            dw[...] = dbias[...] = 0
        elif self.sweep.shape.swapped:
            self.fill(dy, x, data_of(dw), NULL)
        else:
            self.fill(x, dy, data_of(dw), data_of(dbias))
        if self.bias_only is not None:
            unwanted = self.bias_only.dst.empty()
            self.bias_only.fill(dy, dy, data_of(unwanted), data_of(dbias))
        return delivered(dw, dw_target, given_dw), delivered(dbias, dbias_target, given_dbias)

    cdef int fill(self, const char* x, const char* dy, char* dw, char* dbias) except -1:
        """The stand-in is made when a box first needs it, and that call starts again."""
        while not self.sweep.run(x, dy, dw, dbias):
            with kernels.recording(self.kernels):
                self.sweep.stand_in = Adder(direct.stand_in(self.sweep.plan), self.sweep.adder.end)
            self.count(self.sweep.stand_in)
        return 0


cdef cnp.ndarray target_of(object given, TensorDesc result):
    if given is None:
        return None
    cdef cnp.ndarray target = as_writable(given, "out")
    result.check(target, "out")
    return target


cdef cnp.ndarray room_for(cnp.ndarray target, TensorDesc form, list inputs):
    """`target` itself, if the reduction can write it while other tasks still read the inputs."""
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
