"""Normalization's primitives and functions."""

cimport cython
cimport numpy as cnp
from libcpp.string cimport string

from .._core.arrays cimport as_array, data_of
from .._core.boxes cimport pieces
from .._core.cache cimport cached, remember
from .._core.dnnlx_jit cimport Kernel, parallel_for
from .._core.keys cimport key_array, key_option
from .._core.primitive cimport Binding, Primitive
from .._core.values cimport Quant
from .rows cimport Geometry, Pass
from .tasks cimport Job, Recipe, normalize

from .._core import cpu, kernels
from .._core.dtypes import F32
from . import sliding
from .descriptor import LrnDesc
from .plan import Planner
from .specs import Taps

cnp.import_array()


cdef class LrnPrimitive(Primitive):
    cdef Recipe recipe
    cdef list tables
    cdef double nanoseconds

    descriptor = LrnDesc

    def _adopt(self, desc, bint backward):
        cdef Pass* target = NULL
        cdef Kernel kernel
        cdef int s, p
        plan = Planner(desc, cpu.machine(), backward).plan()
        self._expect(plan.inputs, desc.epilogue, plan.dst)
        self.algorithm, self.scratch_bytes, self.nanoseconds = plan.algorithm, plan.scratch_bytes, plan.nanoseconds
        self.recipe.geometry, self.recipe.backward, self.tables = plan.geometry._asdict(), backward, []
        for s, passes in enumerate(plan.stages):
            self.recipe.stages[s].count = len(passes)
            for p, (axis, spec, positions) in enumerate(passes):
                target = &self.recipe.stages[s].passes[p]
                kernel = kernels.make(spec)
                target.axis, target.kernel = axis._asdict(), &kernel.native
                target.unit, target.stacked = spec.length if spec.taps == Taps.BLOCKED else 1, spec.taps == Taps.STACKED
                target.periodic = positions is not None or spec.taps == Taps.UNROLLED
                if positions is not None:
                    target.positions = data_of(positions)
                    self.tables.append(positions)
                    self.table_bytes += positions.nbytes
        if plan.streaming:
            kernel = kernels.make(plan.streaming)
            self.recipe.streaming = target.streaming = &kernel.native
        for s, spec in enumerate(plan.copies):
            kernel = kernels.make(spec)
            self.recipe.copies[s] = &kernel.native

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Geometry* g = &self.recipe.geometry
        cdef Job job
        cdef bint slides = not self.recipe.stages[0].count
        job.recipe, job.overflowed = &self.recipe, False
        job.tensors = [data_of(arrays[0]), data_of(arrays[self.recipe.backward]), binding.dst]
        if not slides:
            parallel_for(normalize, &job, pieces(g.pieces, g.batch), self.scratch_bytes, self.nanoseconds)
        if slides or (job.overflowed and self.desc.epilogue.sums == F32):
            sliding.normalize(self.desc, arrays[: len(self.inputs)], dst, mends=not slides)
        return 0


@cython.final
cdef class Lrn(LrnPrimitive):
    """`lrn` for the problem of an `LrnDesc`."""

    def _prepare(self, desc):
        self._adopt(desc, False)

    def __call__(self, x, *, out=None):
        return self.call((as_array(x, "x"),), None, None, None, out)


@cython.final
cdef class LrnBackward(LrnPrimitive):
    """`lrn_backward` for the problem of an `LrnDesc`."""

    def _prepare(self, desc):
        self._adopt(desc, True)

    def __call__(self, x, dy, *, out=None):
        return self.call((as_array(x, "x"), as_array(dy, "dy")), None, None, None, out)


cdef object through_cache(tuple inputs, size, alpha, beta, k, within_channel, layout, out):
    cdef string key = b"lrn"
    cdef Primitive primitive
    target = None if out is None else as_array(out, "out")
    for array in inputs:
        key_array(key, array)
    for option in (size, alpha, beta, k, within_channel, layout):
        key_option(key, option)
    key_array(key, target)
    primitive = cached(key)
    if primitive is None:
        dy = inputs[1] if len(inputs) > 1 else None
        desc = LrnDesc(
            inputs[0], size, alpha=alpha, beta=beta, k=k, within_channel=within_channel, layout=layout, out=target,
            dy=dy,
        )
        primitive = remember(key, Lrn(desc) if dy is None else LrnBackward(desc))
    return primitive.run(inputs, None, (), None, out)


def lrn(x, size=5, *, alpha=1e-4, beta=0.75, k=1.0, within_channel=False, layout=None, out=None):
    """Local response normalization: `x * (k + alpha * S / m) ** -beta`.

    `S` is the sum of squares over a window of `size` channels, or with `within_channel` of `size` cells along each
    spatial axis, and `m` is the window's full size.

    >>> lrn([[3.0], [4.0]], 3, alpha=3, beta=0.5, k=0, layout="cw").round(6).tolist()
    [[0.6], [0.8]]
    """
    return through_cache((as_array(x, "x"),), size, alpha, beta, k, within_channel, layout, out)


def lrn_backward(x, dy, size=5, *, alpha=1e-4, beta=0.75, k=1.0, within_channel=False, layout=None, out=None):
    """The gradient of `lrn` with respect to `x`. It needs nothing from the forward call."""
    return through_cache((as_array(x, "x"), as_array(dy, "dy")), size, alpha, beta, k, within_channel, layout, out)
