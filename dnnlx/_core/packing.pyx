"""Packs weights into the panels that panels.py describes."""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset
from libcpp.algorithm cimport max_element, nth_element
from libcpp.vector cimport vector

import numpy as np

from .arrays cimport Weights, data_of
from .dnnlx_jit cimport allocate, borrow, parallel_for
from .native cimport BrgemmArgs, Output, ReorderArgs, TransformArgs

from . import kernels
from .dnnlx_jit import set_flushing

cdef uint32_t HUGE_WEIGHT = 0x55000000  # 9e12: Winograd's products could overflow where direct ones do not
cdef uint32_t TINY_WEIGHT = 0x0f000000  # 6e-30: they could underflow
cdef uint32_t FAINT = 4 << 23  # a factor of 16
cdef int64_t KEPT_BYTES = 4 << 20, KEPT_BYTES_PER_WEIGHT = 80  # room for both directions of the largest tiles


@cython.final
cdef class Packed:
    """Panels in memory. `finite` is false only if a survey or a transform found a weight that is not."""

    @property
    def nbytes(self):
        return self.memory.nbytes


cdef struct Packing:
    void* packer
    const char* w
    const int32_t* zero_point
    char* packed
    bint finite


cdef void pack_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Packing* job = <Packing*>context
    cdef int64_t fetches = (<Packer>job.packer).fetches, first = index % fetches * (<Packer>job.packer).fetch_depth
    if not (<Packer>job.packer).pack_rows(job.w, job.zero_point, job.packed, index // fetches, first, scratch):
        job.finite = False


cdef void survey_task(void* context, int64_t panel, char* scratch) noexcept nogil:
    cdef Packing* job = <Packing*>context
    if not (<Packer>job.packer).survey_panel(job.packed, panel, scratch):
        job.finite = False


@cython.final
cdef class Packer:
    def __init__(self, panels):
        self.panels, self.key, self.arrange, self.taps = panels, repr(tuple(panels)), panels.arrange, panels.taps
        self.admits = panels.admits
        self.src_size, self.size, self.group = panels.src_type.itemsize, panels.dtype.itemsize, panels.group
        self.columns, self.depth, self.width = panels.columns, panels.depth, panels.width
        self.column_stride, self.k_stride = panels.column_stride, panels.k_stride
        self.matrices, self.matrix_stride = panels.matrices, panels.matrix_stride
        self.zero_point_stride = 0 if panels.shared_zero_point else panels.columns
        self.stored_taps, self.merge, self.points = panels.stored_taps, panels.merge, panels.points
        self.step_bytes, self.point_bytes, self.panel_bytes = panels.step_bytes, panels.point_bytes, panels.panel_bytes
        self.panel_count, self.sums_at, self.nbytes = panels.panels, panels.sums_at, panels.nbytes
        self.rows_of_k, self.transforms = panels.fetches_rows_of_k, bool(panels.transform)
        self.sums_columns, self.fetch_depth = panels.survey == kernels.Dot.U8S8, max(panels.fetch_depth, 1)
        self.fetches = (self.depth + self.fetch_depth - 1) // self.fetch_depth if self.points else 0
        # Fetched rows, a row of zeros, and a table of rows.
        self.scratch_bytes = (self.fetch_depth * self.stored_taps + 1) * self.width * 8 + 32 * (self.stored_taps + 4)
        specs = panels.fetch_spec(), panels.finish_spec(), panels.survey_spec()
        self.fetch, self.finish, self.survey = [spec and kernels.make(spec) for spec in specs]

    cdef Packed pack(self, object w, object zero_point):
        """`w` is `Weights`, which keep the result, or an array. `zero_point` is None, a number or an int32 array."""
        cdef Packed packed
        cdef Packing job
        cdef int32_t scalar = 0
        cdef bint kept = type(w) is Weights
        if kept:
            packed = (<Weights>w).packed.get(self.key)
            if packed is not None:
                if packed.zero_point is zero_point or np.array_equal(packed.zero_point, zero_point):
                    return packed
        array = np.asarray((<Weights>w).array, self.panels.src_type) if kept else w
        array = array if self.arrange is None else self.arrange(array)
        packed = Packed.__new__(Packed)
        packed.memory = allocate(self.nbytes) if kept else borrow(self.nbytes)
        packed.data, packed.zero_point = packed.memory.data, zero_point
        packed.column_sums = <const int32_t*>(packed.data + self.sums_at)
        job = Packing(<void*>self, data_of(array), &scalar, packed.data, True)
        if isinstance(zero_point, (int, float)):
            scalar = <int32_t><double>zero_point
        elif zero_point is not None:
            job.zero_point = <const int32_t*>data_of(zero_point)
        panels = self.matrices * self.panel_count
        flushing = kept and set_flushing(False)  # what is kept also serves calls that do not flush denormals
        try:
            parallel_for(pack_task, &job, panels * self.fetches, self.scratch_bytes, self.nbytes * 0.04)
        finally:
            if flushing:
                set_flushing(True)
        if self.survey is not None:
            parallel_for(survey_task, &job, panels, self.scratch_bytes, self.nbytes * 0.01)
        if self.transforms and self.group == 1 and job.finite:
            job.finite = mask_faint_rows(self, packed.data)
        packed.finite = job.finite and (self.admits is None or self.admits(array))
        if kept:
            if self.transforms:
                make_room(w, packed.nbytes)
            (<Weights>w).packed[self.key] = packed
        return packed

    cdef bint pack_rows(
        self, const char* w, const int32_t* zero_point, char* packed, int64_t panel, int64_t first, char* scratch
    ) noexcept nogil:
        """Packs `fetch_depth` steps of k from `first` on, of one panel (counted across matrices) of `packed`."""
        cdef char* to = packed + panel * self.panel_bytes + first * self.width * self.size
        cdef int64_t depth = min(self.fetch_depth, self.depth - first)
        if not self.transforms:
            return self.pack_block(w, zero_point, panel, first, depth, to, scratch)
        fetch_rows(self, w, zero_point, panel, first, depth, scratch)
        return transform_rows(self, scratch, depth, to, <uint32_t*>(packed + self.sums_at) + panel * self.depth + first)

    cdef bint pack_block(
        self, const char* w, const int32_t* zero_point, int64_t panel, int64_t first, int64_t depth, char* to,
        char* scratch,
    ) noexcept nogil:
        """Packs at most `fetch_depth` steps of k of one panel to any place, with no transform."""
        cdef int64_t row_bytes = self.width * self.size, rows = depth * self.stored_taps
        cdef int64_t* table = <int64_t*>(scratch + (rows + 1) * self.width * 8)
        if self.finish is None and self.stored_taps == 1:
            fetch_rows(self, w, zero_point, panel, first, depth, to)
            return True
        fetch_rows(self, w, zero_point, panel, first, depth, scratch)
        memset(scratch + rows * row_bytes, 0, row_bytes)
        spread_rows(self, scratch, depth, table, to)
        return True

    cdef bint survey_panel(self, char* packed, int64_t panel, char* scratch) noexcept nogil:
        """Ones times the panel give its column sums; zeros times it give NaN where a weight is not finite."""
        cdef int64_t a = 0x01010101 if self.sums_columns else 0, first = panel % self.panel_count * self.width, i
        cdef BrgemmArgs args
        args.a, args.b, args.batch = <char*>&a, packed + panel * self.panel_bytes, self.points * self.depth > 0
        args.k, args.output = 0, Output(scratch, NULL, 0, 0, 0)
        self.survey.native.call(&args)
        if self.sums_columns:
            i = panel // self.panel_count * self.columns + first
            memcpy(packed + self.sums_at + 4 * i, scratch, 4 * min(self.width, self.columns - first))
            return True
        for i in range(self.width):
            if (<double*>scratch)[i] != 0 if self.size == 8 else (<float*>scratch)[i] != 0:
                return False
        return True


cdef int make_room(Weights w, int64_t needed) except -1:
    """Drops the oldest forms: each image size may ask for another transform, several times as large as `w`."""
    cdef int64_t room = KEPT_BYTES + KEPT_BYTES_PER_WEIGHT * (<object>w.array).size - needed
    for key, form in reversed(list(w.packed.items())):
        if type(form) is Packed:  # a GPU's forms must stay, for graphs that captured them
            room -= form.nbytes
            if room < 0:
                w.packed.pop(key, None)
    return 0


cdef void fetch_rows(
    Packer p, const char* w, const int32_t* zero_point, int64_t panel, int64_t first, int64_t depth, char* to
) noexcept nogil:
    """to[k][tap][column] = w[column][first + k][tap] - zero_point"""
    cdef int64_t matrix = panel // p.panel_count, column = panel % p.panel_count * p.width, _k
    cdef ReorderArgs args
    args.src = w + (matrix * p.matrix_stride + column * p.column_stride + first * p.k_stride) * p.src_size
    args.m, args.n = p.stored_taps * (depth if p.rows_of_k else 1), min(p.width, p.columns - column)
    args.output = Output(to, <const void* const*>&zero_point, 0, first, matrix * p.zero_point_stride + column)
    if args.n < p.width:
        memset(to, 0, depth * p.stored_taps * p.width * p.size)
    for _k in range(1 if p.rows_of_k else depth):
        p.fetch.native.call(&args)
        args.src += p.k_stride * p.src_size
        args.output.offset += p.stored_taps * p.width


cdef void spread_rows(Packer p, const char* rows, int64_t depth, int64_t* table, char* to) noexcept nogil:
    """Moves each fetched row to its point, interleaving a group at a time. A row of zeros follows the last."""
    cdef int64_t row_bytes = p.width * p.size, point, step, member, k, tap
    cdef TransformArgs args
    args.src, args.src_offsets, args.n = rows, table, p.width
    for point in range(p.points):
        k, tap = 0, 0
        for step in range((depth * p.merge + p.group - 1) // p.group):
            for member in range(p.group):
                table[member] = row_bytes * (
                    k * p.stored_taps + p.taps[point * p.merge + tap] if tap < p.merge else depth * p.stored_taps
                )
                k += 1
                if k == depth:
                    k, tap = 0, tap + 1
            args.output = Output(to + point * p.point_bytes + step * p.step_bytes, NULL, 0, 0, 0)
            if p.finish is None:
                memcpy(args.output.dst, rows + table[0], row_bytes)
            else:
                p.finish.native.call(&args)


cdef bint transform_rows(Packer p, char* rows, int64_t depth, char* to, uint32_t* magnitudes) noexcept nogil:
    cdef int64_t row_bytes = p.width * p.size, k
    cdef int64_t* table = <int64_t*>(rows + (depth * p.stored_taps + 1) * p.width * 8)
    cdef uint32_t largest = 0
    cdef TransformArgs args
    for k in range(p.group * <int64_t>p.taps.size()):
        table[k] = (k // p.taps.size() * p.stored_taps + p.taps[k % p.taps.size()]) * row_bytes
    args.src_offsets, args.n = table, p.width
    for k in range(depth // p.group):
        args.src, args.magnitude = rows + k * p.group * p.stored_taps * row_bytes, magnitudes + k
        args.output = Output(to + k * p.step_bytes, NULL, 0, 0, 0)
        magnitudes[k] = 0
        p.finish.native.call(&args)
        largest = max(largest, magnitudes[k])
    return largest < HUGE_WEIGHT


cdef bint mask_faint_rows(Packer p, char* packed) except -1:
    """Turns each matrix's first magnitudes into masks: 0 for a k whose weights are far below the usual, so that
    Winograd's guard does not judge a tile by a channel that adds little to it. False if the usual ones are tiny.
    """
    cdef int64_t matrix, panel, k
    cdef uint32_t* sizes
    cdef uint32_t usual
    cdef vector[uint32_t] ranked
    for matrix in range(p.matrices):
        sizes = <uint32_t*>(packed + p.sums_at) + matrix * p.panel_count * p.depth
        for panel in range(1, p.panel_count):
            for k in range(p.depth):
                sizes[k] = max(sizes[k], sizes[panel * p.depth + k])
        ranked.assign(sizes, sizes + p.depth)
        nth_element(ranked.begin(), ranked.begin() + p.depth * 3 // 4, ranked.end())
        usual = ranked[p.depth * 3 // 4] or dereference(max_element(ranked.begin(), ranked.end()))
        if 0 < usual < TINY_WEIGHT:
            return False
        for k in range(p.depth):
            sizes[k] = 0x7fffffff if sizes[k] + FAINT >= usual else 0
    return True
