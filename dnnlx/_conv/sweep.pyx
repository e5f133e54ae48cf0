"""Runs a plan: shares its boxes and panels out among the threads."""

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr, memcpy, memset

from .._core.arrays cimport data_of
from .._core.boxes cimport close_runs, open_runs, pieces, quotient
from .._core.dnnlx_jit cimport parallel_for
from .._core.native cimport Output, Run
from .._core.packing cimport Packed, Packer
from .._core.primitive cimport MOST_OPERANDS
from .cores cimport Core, Work
from .._core.moves cimport Box, Held, box_at, runs_bytes

from functools import partial

from .._core.dnnlx_jit import PAGE
from .._core.dtypes import S8, S32, U8
from .._core.kernels import EpilogueSpec, Operand, Spread, carrier
from .._core.sizes import round_up
from .._core.program import lower, read
from . import lookahead, results

cdef enum:
    SHARED, PRIVATE, LATE  # as request.Packing


cdef struct Opening:
    Held held
    int64_t packed  # the first panel of those that are packed LATE


cdef struct Share:
    # What a task computes.
    Box box
    int64_t first_panel, panels, group, groups, region


cdef int64_t BUFFER_AT = round_up(sizeof(Opening), 64)  # in the scratch


cdef struct Job:
    void* sweep
    const Call* call
    const char** weights  # of each phase: packed if that is SHARED
    bint spreads  # a thread found that its weights would


def staging_store(request, plan):
    """Converts the source for the cores: signed bytes move up to unsigned, and int16 loses its zero point."""
    src, staged = request.problem.src.dtype, plan.window.image.dtype
    lanes = carrier(src, staged)
    x = read(0, lanes == S32)

    def store(row_stride, channel):
        if staged == U8 or request.src_zero_point is None:
            value, operands = x + 128 if (src, staged) == (S8, U8) else x, ()
        else:
            spread = Spread.SCALAR if request.src_zero_point == Spread.SCALAR else channel
            value, operands = x - read(1, True), (Operand(S32, spread),)
        return EpilogueSpec(lower([value], x), operands, lanes, staged, row_stride)

    return store


@cython.final
cdef class Sweep:
    def __init__(self, request, plan):
        cdef Core core
        cdef int64_t at
        p = request.problem
        self.plan, self.extent, self.box, self.has_gaps = plan, p.extent, plan.box, p.has_gaps
        self.boxes = [pieces(extent, size) for extent, size in zip(p.extent, plan.box)]
        self.guarded_box = list(request.guarded_box or plan.box)
        self.ic, self.oc, self.groups, self.panel, self.per_task = p.ic, p.oc, p.groups, plan.panel, plan.per_task
        self.panels_in_group = pieces(p.oc, plan.panel)
        self.parts = pieces(p.groups * self.panels_in_group, plan.per_task)
        self.tasks, self.regions = request.tasks(plan), request.boxes(plan.box) * p.groups
        self.nanoseconds = request.machine.nanoseconds(plan.cycles, p.dst.nbytes)
        self.compensated = plan.compensated
        self.guarded, self.repeats_channels = plan.guarded, plan.repeats_channels or p.joined
        self.streams, self.flushes = plan.streams, plan.flushes
        self.pixel_period = 0 if plan.window.staged else PAGE // max(p.src.pixel_sets, p.dst.pixel_sets)
        by_channel = request.src_zero_point == Spread.PER_COLUMN
        self.source = Source(p.src, plan.window, p.padding_mode, staging_store(request, plan), by_channel)
        self.sink = Sink(plan.tile, p.dst, partial(results.moved, request, plan.tile))
        self.cores = list(filter(None, [plan.core(request, plan, phase) for phase in p.phases]))  # one may do several
        self.tile_at = BUFFER_AT + self.source.nbytes
        self.runs_at = self.tile_at + self.sink.nbytes
        self.fetches_result, self.fetches_source = lookahead.fetched(request, plan)
        self.result = Source(p.dst, lookahead.result_window(p), "zeros", None) if self.fetches_result else None
        self.scratch_bytes = at = self.runs_at + runs_bytes(self.fetches_result + self.fetches_source)
        for core in self.cores:
            self.core_pointers.push_back(<void*>core)
            self.core_scratch.push_back(at)
            self.scratch_bytes = max(self.scratch_bytes, at + core.scratch_bytes)
            self.table_bytes += core.table_bytes + 4096
            at += core.scratch_bytes * core.keeps_scratch
        self.packing, self.packer_at = plan.packing, round_up(self.scratch_bytes, 64)
        for core in self.cores if self.packing != SHARED else ():
            self.core_weights.push_back(self.packer_at)
            nbytes = core.packer.nbytes if self.packing == PRIVATE else plan.per_task * core.packer.panel_bytes
            self.packer_at += round_up(nbytes, 64) + 64  # a vector may start at the last step of a narrow panel
        for core in self.cores if self.packing != SHARED else ():
            self.scratch_bytes = max(self.scratch_bytes, self.packer_at + core.packer.scratch_bytes)

    cdef int run(self, Call* call, object w, object weight_zero_point) except -1:
        """Returns an Outcome."""
        cdef const char* only
        cdef vector[const char*] several
        cdef Job job = Job(<void*>self, call, &only, False)
        cdef list earlier = None  # keeps their memory
        cdef Packer packer
        cdef Packed packed
        cdef size_t i
        if self.core_pointers.size() > 1:
            several.resize(self.core_pointers.size())
            job.weights, earlier = several.data(), []
        for i in range(self.core_pointers.size()):
            packer = (<Core>self.core_pointers[i]).packer
            if self.packing == SHARED:
                source = packed = packer.pack(w, weight_zero_point)
                if packed.uneven or not packed.finite:
                    return UNEVEN if packed.uneven else WOULD_SPREAD
                job.weights[i] = packed.data
            else:
                source = w if packer.arrange is None else packer.arrange(w)
                if packer.admits is not None and not packer.admits(source):
                    return WOULD_SPREAD
                job.weights[i] = data_of(source)
            if earlier is not None:
                earlier.append(source)
        parallel_for(task, &job, self.tasks, self.scratch_bytes, self.nanoseconds)
        return WOULD_SPREAD if job.spreads else DONE


cdef void task(void* context, int64_t index, char* scratch) noexcept nogil:
    run_task(<Sweep>(<Job*>context).sweep, <Job*>context, index, scratch)


cdef bint pack_own(Sweep s, Packer packer, const char* w, const Work* work, char* to, char* scratch) noexcept nogil:
    """False for weights that the plan would spread. Each thread finds that before it stores anything."""
    cdef int64_t i
    if s.packing == PRIVATE:
        return packer.pack_alone(w, to, scratch + s.packer_at)
    for i in range(work.panels):
        packer.pack_panel(w, work.first_panel + i, to + i * packer.panel_bytes, scratch + s.packer_at)
    return True


cdef bint provide_weights(Sweep s, Job* job, const Work* work, char* scratch) noexcept nogil:
    cdef Opening* opening = <Opening*>scratch
    cdef size_t i
    if s.packing == SHARED or (opening.held.key and (s.packing == PRIVATE or opening.packed == work.first_panel)):
        return True
    opening.packed = work.first_panel
    for i in range(s.core_pointers.size()):
        if job.spreads or not pack_own(
            s, (<Core>s.core_pointers[i]).packer, job.weights[i], work, scratch + s.core_weights[i], scratch
        ):
            job.spreads = True
            return False
    return True


cdef inline int64_t channel_of(Sweep s, int64_t panel) noexcept nogil:
    cdef int64_t group = quotient(panel, s.panels_in_group)
    return group * s.oc + (panel - group * s.panels_in_group) * s.panel


cdef int64_t guarded_number(Sweep s, const Box* box) noexcept nogil:
    """Of the guarded plan's box that holds this one."""
    cdef int64_t number = 0
    cdef int axis
    for axis in range(4):
        number = number * pieces(s.extent[axis], s.guarded_box[axis]) + box.first[axis] // s.guarded_box[axis]
    return number


cdef inline void find_share(Sweep s, int64_t index, Share* share) noexcept nogil:
    cdef int64_t rest = quotient(index, s.parts)
    share.first_panel = (index - rest * s.parts) * s.per_task
    share.panels = min(s.per_task, s.groups * s.panels_in_group - share.first_panel)
    share.group = quotient(share.first_panel, s.panels_in_group)
    share.groups = quotient(share.first_panel + share.panels - 1, s.panels_in_group) - share.group + 1
    share.region = rest * s.groups + share.group
    share.box = box_at(s.extent, s.box, s.boxes, rest)


cdef void list_runs(Sweep s, const Call* call, int64_t index, const Share* own, Run* runs) noexcept nogil:
    """This region's result, and the source of the next."""
    cdef Run* last = open_runs(runs)
    cdef Share after
    index += pieces(s.panels_in_group - own.first_panel % s.panels_in_group, s.per_task)
    if s.fetches_result:
        last = s.result.list_runs(call.binding.dst, &own.box, own.group * s.oc, own.groups * s.oc, last)
    if s.fetches_source and index < s.tasks:
        find_share(s, index, &after)
        last = s.source.list_runs(call.src, &after.box, after.group * s.ic, after.groups * s.ic, last)
    close_runs(runs, last)


cdef void run_task(Sweep s, Job* job, int64_t index, char* scratch) noexcept nogil:
    cdef const Call* call = job.call
    cdef Held* held = &(<Opening*>scratch).held
    cdef const void* operands[MOST_OPERANDS]
    cdef char* dst = scratch + s.tile_at if s.sink.staged else call.binding.dst
    cdef size_t i
    cdef Share share
    cdef Work work
    if s.packing == LATE and not s.source.staged:
        index = index % (s.tasks // s.parts) * s.parts + index // (s.tasks // s.parts)
    find_share(s, index, &share)
    cdef Box* box = &share.box
    cdef int64_t group = share.group, groups = share.groups, channel = channel_of(s, share.first_panel), offset
    work.first_panel, work.panels, work.runs = share.first_panel, share.panels, <Run*>(scratch + s.runs_at)
    cdef const uint8_t* refused = call.refused + guarded_number(s, box) * s.groups + group if call.redo else NULL
    if (call.redo and not memchr(refused, True, groups)) or not provide_weights(s, job, &work, scratch):
        return
    if s.has_gaps and held.key == 0:
        memset(dst, 0, s.sink.nbytes)
    work.fresh = held.key != share.region + 1
    if work.fresh and s.source.staged:
        s.source.stage(
            call.src, box, group * s.ic, groups * s.ic, call.zero_points, call.zero_byte if s.compensated else 0, held,
            scratch + BUFFER_AT,
        )
    if work.fresh and (s.fetches_result or s.fetches_source):
        list_runs(s, call, index, &share, work.runs)
    held.key = share.region + 1
    work.tensor, work.zero_points = call.src, call.zero_points
    work.src = s.source.origin(call.src, box, group * s.ic, scratch + BUFFER_AT)
    work.output = Output(dst, &call.binding.operands[0], 0, channel, channel)
    if s.compensated:
        work.output.operands = <const void**>memcpy(operands, call.binding.operands, sizeof(operands))
    offset = 0 if s.sink.staged else s.sink.offset(box, channel)
    for i in range(s.core_pointers.size()):
        work.weights = job.weights[i] if s.packing == SHARED else scratch + s.core_weights[i]
        if s.packing == LATE:
            work.weights -= work.first_panel * (<Core>s.core_pointers[i]).packer.panel_bytes
        if s.compensated:
            operands[0], operands[1] = work.weights + (<Core>s.core_pointers[i]).packer.sums_at, &call.zero_byte
        work.scratch = scratch + s.core_scratch[i]
        if not run_core(<Core>s.core_pointers[i], box, offset, &work):
            memset(call.refused + share.region, True, groups)
            return
    if s.sink.staged and call.redo and groups > 1:
        flush_refused(s, call, box, refused, channel, groups, dst)
    elif s.sink.staged:
        s.sink.flush(
            dst, box, channel, channel_of(s, work.first_panel + work.panels) - channel, call.binding.dst,
            call.binding.operands,
        )


cdef void flush_refused(
    Sweep s, const Call* call, const Box* box, const uint8_t* refused, int64_t channel, int64_t groups, const char* tile
) noexcept nogil:
    """Run by run. The other groups are stored already."""
    cdef int64_t first = 0, end
    for end in range(groups + 1):
        if end < groups and refused[end]:
            continue
        if first < end:
            s.sink.flush(
                tile + first * s.oc * s.sink.buffer.channel * s.sink.size, box, channel + first * s.oc,
                (end - first) * s.oc, call.binding.dst, call.binding.operands,
            )
        first = end + 1


cdef inline bint run_core(Core core, const Box* box, int64_t offset, Work* work) noexcept nogil:
    """A later phase may be one pixel shorter on any axis."""
    cdef int axis
    for axis in range(4):
        work.box.first[axis] = box.first[axis]
        work.box.count[axis] = min(box.count[axis], core.size[axis] - box.first[axis])
        if work.box.count[axis] == 0:
            return True
    work.output.offset = offset + core.offset
    return core.run(work)
