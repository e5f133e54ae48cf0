"""Runs the passes of passes.py, and packs weights as their spectra."""

cimport cython
from libc.math cimport NAN, fabs, ilogb, ldexp, rint
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ..._core.arrays cimport data_of
from ..._core.dnnlx_jit cimport Memory, allocate, parallel_for
from ..._core.native cimport ButterflyArgs, ReorderArgs, plain_output
from ..._core.packing cimport Packed

import numpy as np

from ..._core import kernels
from ..._core.sizes import round_up
from . import passes

cdef int64_t SCANNED = passes.SCANNED
cdef int COARSE_BITS = 8  # below the largest tap's first


@cython.final
cdef class Transform:
    """Between a signal of `length` reals and its spectrum. The inverse is length / 2 times too large."""

    def __init__(self, dtype, shape):
        cdef Kernel forward, inverse
        cdef Memory memory
        cdef Pass step
        self.size, self.lanes, self.leaf, self.length = dtype.itemsize, shape.lanes, shape.leaf, 2 * shape.n
        self.leaves, self.nbytes, self.owned = shape.n // shape.leaf, self.length * self.size, []
        self.wide, self.outer = len(shape.wide), len(shape.wide) + len(shape.near)
        self.scratch_bytes = max(4 * self.leaf * self.size, 2 * self.nbytes // SCANNED)
        self.into_lanes = kernels.make(passes.transposition(dtype, self.leaf, self.lanes))
        self.out_of_lanes = kernels.make(passes.transposition(dtype, self.leaf, self.leaf // self.lanes))
        self.scan = kernels.make(passes.scan(dtype, shape))
        for *specs, factors in passes.passes(dtype, shape):
            (forward, inverse), memory = map(kernels.make, specs), allocate(factors.nbytes)
            memcpy(memory.data, data_of(factors), factors.nbytes)
            step.kernel[0], step.kernel[1] = &forward.native, &inverse.native
            step.factors, step.leaf_bytes = memory.data, factors[0].nbytes
            self.passes.push_back(step)
            self.owned += (forward, inverse, memory)
            self.table_bytes += factors.nbytes

    cdef void forward(self, const char* signal, char* spectrum, char* scratch) noexcept nogil:
        cdef int64_t leaf, step = self.leaf * self.size, i, last = self.passes.size() - 1
        cdef char* turned = scratch + 2 * step
        for i in range(self.wide):
            run(&self.passes[i], False, 0, signal, spectrum)
            signal = spectrum
        for leaf in range(self.leaves):
            for i in range(self.wide, self.outer):
                run(&self.passes[i], False, leaf, signal + leaf * step if i == self.wide else scratch, scratch)
            transpose(self, &self.into_lanes.native, self.lanes, scratch, turned)
            for i in range(self.outer, last + 1):
                run(&self.passes[i], False, leaf, turned, turned if i < last else spectrum + leaf * step)

    cdef void inverse_leaf(self, char* signal, int64_t leaf, char* scratch) noexcept nogil:
        """In place, like `inverse_wide`, which follows when all leaves are done."""
        cdef int64_t step = self.leaf * self.size, i, last = self.passes.size() - 1
        cdef char* turned = scratch + 2 * step
        for i in range(last, self.outer - 1, -1):
            run(&self.passes[i], True, leaf, turned if i < last else signal + leaf * step, turned)
        transpose(self, &self.out_of_lanes.native, self.leaf // self.lanes, turned, scratch)
        for i in range(self.outer - 1, self.wide - 1, -1):
            run(&self.passes[i], True, leaf, scratch, scratch if i > self.wide else signal + leaf * step)

    cdef void inverse_wide(self, char* signal) noexcept nogil:
        cdef int i
        for i in range(self.wide - 1, -1, -1):
            run(&self.passes[i], True, 0, signal, signal)

    cdef double largest(self, const char* signal, char* scratch) noexcept nogil:
        """The largest magnitude, or NaN if a value is not finite. Leaves the results of `passes.scan` in `scratch`."""
        cdef ButterflyArgs args = ButterflyArgs(signal, NULL, scratch)
        self.scan.native.call(&args)
        if self.size == 8:
            return largest_of(<double*>scratch, self.length // SCANNED)
        return largest_of(<float*>scratch, self.length // SCANNED)


cdef inline void run(const Pass* step, bint inverse, int64_t leaf, const char* src, char* dst) noexcept nogil:
    cdef ButterflyArgs args = ButterflyArgs(src, step.factors + leaf * step.leaf_bytes, dst)
    step.kernel[inverse].call(&args)


cdef inline void transpose(
    Transform t, const NativeKernel* kernel, int64_t rows, const char* src, char* dst
) noexcept nogil:
    cdef ReorderArgs args
    cdef int64_t part
    for part in range(2):
        args = ReorderArgs(src + part * t.leaf * t.size, rows, t.leaf // rows, plain_output(dst, part * t.leaf))
        kernel.call(&args)


cdef double largest_of(const real* sizes, int64_t count) noexcept nogil:
    cdef real largest = 0
    cdef int64_t i
    for i in range(count):
        if not sizes[i] <= largest:
            largest = sizes[i]
            if largest != largest:
                return NAN
    return largest


cdef struct Job:
    void* packer
    const char* w
    char* packed
    bint finite


@cython.final
cdef class Spectra(Packer):
    """Packs w as a Filter for each [group][output channel][input channel]. `strides` are a window's, along z, y and x.

    Of a Packer it has only `pack`. Magnitudes from `smallest` to `largest` neither lose digits nor overflow in a
    transform or a product of two.
    """

    def __init__(self, p, dtype, shape, strides, double nanoseconds):
        phase, limits = p.phases[0], np.finfo(dtype)
        self.transform, self.src_type, self.transforms = Transform(dtype, shape), dtype, True
        self.matrices, self.columns, self.depth, self.transposed = p.groups, p.oc, p.ic, p.transposed
        self.stored_taps, self.taps, self.nanoseconds = p.stored_taps, phase.taps, nanoseconds
        self.places = (strides @ np.indices(phase.kernel).reshape(3, -1)).tolist()
        self.filter_bytes = SPECTRUM_AT + self.transform.nbytes + round_up(len(phase.taps) * dtype.itemsize, 64)
        self.nbytes = p.groups * p.oc * p.ic * self.filter_bytes
        self.smallest, self.largest = float(limits.tiny) * 2.0**30, float(limits.max) ** 0.5 / 2**20
        self.key = repr((dtype, shape, strides, p.groups, p.transposed, phase.kernel, phase.taps[0], phase.taps[-1]))

    cdef int fill(self, Packed packed, object w) except -1:
        w = np.asarray(w, self.src_type)
        cdef Job job = Job(<void*>self, data_of(w), packed.data, True)
        cdef int64_t scratch_bytes = 64 + self.transform.nbytes + self.transform.scratch_bytes
        parallel_for(pack_task, &job, self.nbytes // self.filter_bytes, scratch_bytes, self.nanoseconds)
        packed.finite = job.finite
        return 0


cdef void pack_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    if (<Spectra>job.packer).transform.size == 8:
        pack_filter(<Spectra>job.packer, job, index, <double*>scratch)
    else:
        pack_filter(<Spectra>job.packer, job, index, <float*>scratch)


cdef void pack_filter(Spectra s, Job* job, int64_t index, real* signal) noexcept nogil:
    cdef int64_t length = s.transform.length, within = index % (s.columns * s.depth), tap
    cdef int64_t source = index - within + within % s.depth * s.columns + within // s.depth if s.transposed else index
    cdef const real* w = <const real*>job.w + source * s.stored_taps
    cdef Filter* packed = <Filter*>(job.packed + index * s.filter_bytes)
    cdef char* spectrum = <char*>packed + SPECTRUM_AT
    cdef real* taps = <real*>spectrum + length
    cdef real scale = 2.0 / length
    cdef real largest = 0
    memset(signal, 0, s.transform.nbytes)
    for tap in range(<int64_t>s.taps.size()):
        taps[tap] = w[s.taps[tap]]
        signal[s.places[tap]] = taps[tap] * scale
        largest = max(largest, fabs(taps[tap]))
    s.transform.forward(<char*>signal, spectrum, <char*>(signal + length))
    packed[0] = Filter(s.transform.largest(spectrum, <char*>(signal + length)) / scale, False)
    if s.smallest <= packed.gain * scale and packed.gain <= s.largest:
        packed.coarse = are_multiples(taps, s.taps.size(), min(ldexp(1, ilogb(largest) - COARSE_BITS), 1))
    elif packed.gain != 0 or largest != 0:
        job.finite = False


cdef bint are_multiples(const real* taps, int64_t count, double unit) noexcept nogil:
    cdef int64_t tap
    for tap in range(count):
        if taps[tap] / unit != rint(taps[tap] / unit):
            return False
    return True
