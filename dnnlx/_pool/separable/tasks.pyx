"""Runs the tasks of a plan."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._core.boxes cimport Range, close_runs, fetch_runs, open_runs, pieces
from ..._core.dnnlx_jit cimport Kernel, parallel_for
from ..._core.moves cimport Box, Held, Source, box_at, runs_bytes
from ..._core.native cimport Run, TransformArgs, plain_output

import math

from ..._core import kernels, staging
from ..._core.sizes import round_up
from .passes import UNIT

cdef enum:
    ARRAYS_AT = 128  # in the scratch, after a Held for each of two staged arrays
    BURST = 12  # cache lines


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
        self.result, self.runs_at = plan.result * self.itemsize, ARRAYS_AT + plan.end * self.itemsize
        moved = plan.dst.nbytes + sum([each.image.nbytes for each in plan.inputs])
        if machine.prefetches(moved):
            self.stored = Source(plan.dst, staging.pointwise(plan.dst), "zeros", None)
            bursts = pieces(moved * 5 // 4, self.tasks * BURST * 64)  # with what boxes share
            self.stretch = round_up(pieces(sum([each.length for each in plan.passes]), bursts), UNIT)
        self.scratch_bytes = self.runs_at + runs_bytes(3 * (self.stretch > 0))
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


cdef void run_pass(Separable s, const Pass* step, char* arrays, Run* ahead) noexcept nogil:
    cdef TransformArgs args
    cdef int64_t done = 0
    args.src_offsets = &s.inputs[step.first_input]
    while done < step.count:
        fetch_runs(ahead, BURST if s.stretch else 0)
        args.src, args.n = arrays + done * s.itemsize, min(step.count - done, s.stretch or step.count)
        args.output = plain_output(arrays, step.output + done)
        step.kernel.call(&args)
        done += args.n


cdef bint run_passes(Separable s, char* arrays, Run ahead) noexcept nogil:
    cdef size_t i
    for i in range(s.passes.size()):
        run_pass(s, &s.passes[i], arrays, &ahead)
        if i == 0 and s.searches and has_inf(arrays + s.passes[0].output * s.itemsize, s.passes[0].count, s.itemsize):
            return False
    return True


cdef Range share_of(Separable s, int64_t index, Box* box) noexcept nogil:
    """Finds a task's box, and returns its channels."""
    cdef int64_t groups = pieces(s.channels, s.group), channel = index % groups * s.group
    box[0] = box_at(s.extent, s.box, s.boxes, index // groups)
    return Range(channel, min(s.group, s.channels - channel))


cdef Run list_runs(Separable s, const Job* job, int64_t index, Run* runs) noexcept nogil:
    """Of a task's result and the next one's sources."""
    cdef Run* last = open_runs(runs)
    cdef Box box
    cdef Range c
    cdef size_t i
    if s.stretch:
        c = share_of(s, index, &box)
        last = s.stored.list_runs(job.binding.dst, &box, c.first, c.count, last)
        c = share_of(s, min(index + 1, s.tasks - 1), &box)
        for i in range(s.staged.size()):
            last = (<Source>s.staged[i].source).list_runs(job.tensors[s.staged[i].tensor], &box, c.first, c.count, last)
    return close_runs(runs, last)


cdef bint run_task(Separable s, const Job* job, int64_t index, char* scratch) noexcept nogil:
    cdef Held* held = <Held*>scratch
    cdef char* arrays = scratch + ARRAYS_AT
    cdef Box box
    cdef Range c = share_of(s, index, &box)
    cdef const Staged* each
    cdef size_t i
    if not held.key:  # staging leaves gaps
        memset(scratch, 0, s.runs_at)
    for i in range(s.staged.size()):
        each = &s.staged[i]
        (<Source>each.source).stage(
            job.tensors[each.tensor], &box, c.first, c.count, NULL, each.padding, &held[i], arrays + each.place
        )
        held[i].key = 1
    if not run_passes(s, arrays, list_runs(s, job, index, <Run*>(scratch + s.runs_at))):
        return False
    s.sink.flush(arrays + s.result, &box, c.first, c.count, job.binding.dst, job.binding.operands)
    return True
