"""Runs the tasks of a plan."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._core.moves cimport Box, Held, Source, box_at
from ..._core.boxes cimport pieces
from ..._core.dnnlx_jit cimport Kernel, parallel_for
from ..._core.native cimport TransformArgs, plain_output

import math

from ..._core import kernels

cdef enum:
    ARRAYS_AT = 128  # in the scratch, after a Held for each of two staged arrays


cdef struct Job:
    void* tasks
    const char* tensors[2]
    Binding* binding
    bint gave_up


@cython.final
cdef class Separable:
    def __init__(self, plan, machine):
        real, extent = plan.tile.image.dtype, (plan.dst.n, *plan.dst.size)
        self.sources = [Source(each.image, each.window, "zeros", each.store) for each in plan.inputs]
        self.sink, self.itemsize, self.searches = Sink(plan.tile, plan.dst, plan.store), real.itemsize, plan.searches
        for source, each in zip(self.sources, plan.inputs):
            self.staged.push_back(Staged(<void*>source, each.tensor, each.padding, each.place * self.itemsize))
        for program, inputs, output, count in plan.passes:
            kernel = kernels.make(kernels.TransformSpec(real, (program,), 0, 1, kernels.plain_store(real, real, 0)))
            self.passes.push_back(Pass(&(<Kernel>kernel).native, self.inputs.size(), output, count))
            for place in inputs:
                self.inputs.push_back(place * self.itemsize)
        self.extent, self.box, self.channels, self.group = extent, plan.box, plan.dst.channels, plan.tile.image.channels
        self.boxes = list(map(pieces, extent, plan.box))
        self.tasks = math.prod(self.boxes) * pieces(self.channels, self.group)
        self.result, self.scratch_bytes = plan.result * self.itemsize, ARRAYS_AT + plan.end * self.itemsize
        self.nanoseconds = machine.nanoseconds(plan.cycles, plan.dst.nbytes)

    cdef bint run(self, const char* x, const char* dy, Binding* binding) except -1:
        """False if it gave up, with some of the result stored."""
        cdef Job job
        job.tasks, job.tensors, job.binding, job.gave_up = <void*>self, [x, dy], binding, False
        parallel_for(task, &job, self.tasks, self.scratch_bytes, self.nanoseconds)
        return not job.gave_up


cdef void task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    if not job.gave_up and not run_task(<Separable>job.tasks, job, index, scratch):
        job.gave_up = True


cdef bint has_inf(const char* values, int64_t count, int64_t itemsize) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        if (<const double*>values)[i] == INFINITY if itemsize == 8 else (<const float*>values)[i] == INFINITY:
            return True
    return False


cdef bint run_passes(Separable s, char* arrays) noexcept nogil:
    cdef TransformArgs args
    cdef size_t i
    for i in range(s.passes.size()):
        args.src, args.src_offsets, args.n = arrays, &s.inputs[s.passes[i].first_input], s.passes[i].count
        args.output = plain_output(arrays, s.passes[i].output)
        s.passes[i].kernel.call(&args)
        if i == 0 and s.searches and has_inf(arrays + args.output.offset * s.itemsize, args.n, s.itemsize):
            return False
    return True


cdef bint run_task(Separable s, const Job* job, int64_t index, char* scratch) noexcept nogil:
    cdef Held* held = <Held*>scratch
    cdef char* arrays = scratch + ARRAYS_AT
    cdef int64_t groups = pieces(s.channels, s.group), channel = index % groups * s.group
    cdef int64_t channels = min(s.group, s.channels - channel)
    cdef Box box = box_at(s.extent, s.box, s.boxes, index // groups)
    cdef const Staged* each
    cdef size_t i
    if not held.key:  # staging leaves gaps
        memset(scratch, 0, s.scratch_bytes)
    for i in range(s.staged.size()):
        each = &s.staged[i]
        (<Source>each.source).stage(
            job.tensors[each.tensor], &box, channel, channels, NULL, each.padding, &held[i], arrays + each.place
        )
        held[i].key = 1
    if not run_passes(s, arrays):
        return False
    s.sink.flush(arrays + s.result, &box, channel, channels, job.binding.dst, job.binding.operands)
    return True
