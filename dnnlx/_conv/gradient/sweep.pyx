"""Runs a plan: shares its slices and parts out among the threads, and walks their boxes."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._core.boxes cimport close_runs, open_runs
from ..._core.dnnlx_jit cimport Memory, borrow, parallel_for
from ..._core.native cimport Run
from ..._core.moves cimport Box, Held, box_at, runs_bytes
from .cores cimport Work
from .reduction cimport Block, Results, block_of

from ..._core.dnnlx_jit import flushing
from ..._core.sizes import ceil_div, round_up
from ..._core.staging import SLACK
from .cores import byte_steps
from .split import converting

cdef double LONGEST_TASK = 3e7  # nanoseconds. Longer slices are added in rounds, between which Ctrl-C is heard.


cdef struct Call:
    void* sweep
    void* stand_in  # as it was when the call began
    const char* x
    const char* dy
    Results results
    char* sums  # null if each task keeps its sums in its scratch, and reduces them itself
    int64_t round
    bint flushes, refused


cdef struct Task:
    Block block
    char* sums
    char* scratch
    Held held[2][2]  # by the adder and by the stand-in, of x and of dy
    bint fresh


cdef Source source_for(image, window):
    return Source(image, window, "zeros", lambda stride, _: converting(image.dtype, window.image.dtype, stride))


@cython.final
cdef class Adder:
    """A plan's sources and core, with their scratch from `at` on."""

    def __init__(self, plan, int64_t at):
        p = plan.request.problem
        self.x, self.dy, self.core = source_for(p.src, plan.x), source_for(p.dst, plan.dy), plan.core(plan)
        self.x_channel_bytes, self.dy_channel_bytes = byte_steps(plan.x.image)[4], byte_steps(plan.dy.image)[4]
        self.x_at, self.dy_at, self.core_at = at, at + self.x.nbytes, at + self.x.nbytes + self.dy.nbytes
        self.runs_at, self.table_bytes = self.core_at + self.core.scratch_bytes, self.core.table_bytes + 4096
        self.end = self.runs_at + runs_bytes(2 * self.core.fetches)


@cython.final
cdef class Sweep:
    def __init__(self, plan, dw_dtype, dbias_dtype):
        r = plan.request
        self.plan, self.depthwise, self.reduction = plan, plan.sums.depthwise, Reduction(plan, dw_dtype, dbias_dtype)
        self.shape, self.extent, self.box = self.reduction.shape, r.problem.extent, plan.box
        self.boxes, self.box_count = list(map(ceil_div, r.problem.extent, plan.box)), r.boxes(plan.box)
        nanoseconds = r.machine.nanoseconds(plan.cycles)
        self.round_boxes = max(int(LONGEST_TASK / nanoseconds * self.box_count * self.shape.part_count), 1)
        self.rounds = ceil_div(ceil_div(self.box_count, plan.slices), self.round_boxes)
        self.nanoseconds = nanoseconds / self.rounds
        self.stores = plan.stores
        if self.rounds == 1 and plan.keeps_sums:
            self.adder_at = 0 if plan.stores else round_up(self.shape.part_bytes, 64) + SLACK
        else:
            self.sums_bytes = plan.slices * plan.slice_bytes + SLACK
        self.adder = Adder(plan, self.adder_at)

    cdef Adder last_adder(self):
        return self.adder if self.stand_in is None else self.stand_in

    cdef bint run(self, const char* x, const char* dy, char* dw, char* dbias) except -1:
        """False if a box needs the stand-in and there is none."""
        cdef Memory sums = borrow(self.sums_bytes) if self.sums_bytes else None
        cdef Adder stand_in = self.stand_in
        cdef Call call = Call(<void*>self, NULL, x, dy, Results(dw, dbias), NULL, 0, flushing(), False)
        cdef int64_t scratch_bytes = max(self.last_adder().end, self.adder_at + self.reduction.scratch_bytes)
        if stand_in is not None:
            call.stand_in = <void*>stand_in
        if sums is not None:
            call.sums = sums.data
        while call.round < self.rounds and not call.refused:
            if call.round:
                PyErr_CheckSignals()
            parallel_for(sum_task, &call, self.shape.part_count * self.shape.slices, scratch_bytes, self.nanoseconds)
            call.round += 1
        if call.sums and not call.refused:
            self.reduction.run(call.sums, call.results)
        return not call.refused


cdef void sum_task(void* context, int64_t index, char* scratch) noexcept nogil:
    sum_slice(<Sweep>(<Call*>context).sweep, <Call*>context, index, scratch)


cdef void sum_slice(Sweep s, Call* call, int64_t index, char* scratch) noexcept nogil:
    cdef int64_t slice = index // s.shape.part_count, part = index % s.shape.part_count, number
    cdef int64_t first = slice * s.box_count // s.shape.slices + call.round * s.round_boxes
    cdef int64_t end = min(first + s.round_boxes, (slice + 1) * s.box_count // s.shape.slices)
    cdef int64_t fetched = s.box_count if s.shape.part_count == 1 else end  # a thread mostly goes on to the next slice
    cdef Box box = box_at(s.extent, s.box, s.boxes, first), following
    cdef Task task
    memset(&task, 0, sizeof(Task))
    task.block, task.scratch, task.fresh = block_of(&s.shape, part), scratch, True
    task.sums = call.sums + (part * s.shape.slices + slice) * s.shape.part_bytes if call.sums else scratch
    if s.stores:
        task.sums = call.results.dw
        task.sums += (task.block.first[1] * s.shape.oc + task.block.first[2] * s.shape.panel) * s.shape.size
    elif call.round == 0:
        memset(task.sums, 0, s.shape.part_bytes)
    for number in range(first, end):
        if call.refused:
            return
        following = box_at(s.extent, s.box, s.boxes, number + 1)
        sum_box(s, call, &task, &box, &following if number + 1 < fetched and s.adder.core.fetches else <Box*>NULL)
        box, task.fresh = following, False
    for number in range(0 if call.sums or call.refused or s.stores else s.reduction.chunks):
        s.reduction.reduce(task.sums, call.results, part, number, scratch + s.adder_at)


cdef void sum_box(Sweep s, Call* call, Task* task, const Box* box, const Box* following) noexcept nogil:
    cdef const Shape* shape = &s.shape
    cdef const Block* block = &task.block
    cdef int64_t group, first_oc = block.first[2] * shape.panel, dy_channel = block.first[0] * shape.oc + first_oc
    cdef bint stood_in = False
    cdef Run* runs = <Run*>(task.scratch + s.adder.runs_at)
    cdef Run* last = open_runs(runs)
    cdef Work work
    work.box, work.runs, work.flushes, work.fresh = box[0], runs, call.flushes, task.fresh
    work.channel = dy_channel if s.depthwise else block.first[0] * shape.ic + block.first[1]
    work.oc = min(block.count[2] * shape.panel, shape.oc - first_oc)
    work.ic = work.oc if s.depthwise else block.count[1]
    if following:
        last = s.adder.x.list_runs(call.x, following, work.channel, block.count[0] * work.ic, last)
        last = s.adder.dy.list_runs(call.dy, following, dy_channel, block.count[0] * work.oc, last)
    close_runs(runs, last)
    for group in range(block.count[0]):
        work.sums = task.sums + group * shape.group_bytes
        work.totals = <char*>NULL if block.first[1] or shape.swapped else work.sums + shape.totals_at
        if add(s.adder, call, task, &work, dy_channel, group, &task.held[0][0] if group == 0 else <Held*>NULL):
            continue
        if not call.stand_in:
            call.refused = True
            return
        add(<Adder>call.stand_in, call, task, &work, dy_channel, group, <Held*>NULL if stood_in else &task.held[1][0])
        stood_in = True


cdef bint add(
    Adder a, const Call* call, const Task* task, Work* work, int64_t dy_channel, int64_t group, Held* held
) noexcept nogil:
    """One group of the box. Given `held`, first stages the box for all groups."""
    cdef char* x_buffer = task.scratch + a.x_at
    cdef char* dy_buffer = task.scratch + a.dy_at
    cdef int64_t groups = task.block.count[0]
    if held and a.x.staged:
        a.x.stage(call.x, &work.box, work.channel, groups * work.ic, NULL, 0, &held[0], x_buffer)
    if held and a.dy.staged:
        a.dy.stage(call.dy, &work.box, dy_channel, groups * work.oc, NULL, 0, &held[1], dy_buffer)
    if held:
        held[0].key = held[1].key = 1
    work.x = a.x.origin(call.x, &work.box, work.channel, x_buffer) + group * work.ic * a.x_channel_bytes
    work.dy = a.dy.origin(call.dy, &work.box, dy_channel, dy_buffer) + group * work.oc * a.dy_channel_bytes
    work.scratch = task.scratch + a.core_at
    return a.core.run(work)
