"""Packs weights into the panels that panels.py describes."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset

import numpy as np

from .arrays cimport Weights, data_of
from .balancing cimport Blocks, balance
from .boxes cimport pieces
from .dnnlx_jit cimport allocate, borrow, parallel_for
from .native cimport BrgemmArgs, Output, PackArgs, ReorderArgs, TransformArgs, plain_output

from . import kernels
from .dnnlx_jit import set_flushing
from .panels import kept_bytes


cdef extern from "<algorithm>" namespace "std" nogil:  # libcpp says that these may throw, which would take the GIL
    void nth_element(uint32_t* first, uint32_t* nth, uint32_t* last)
    uint32_t* max_element(uint32_t* first, uint32_t* last)


cdef uint32_t HUGE_WEIGHT = 0x55000000  # 9e12: Winograd's products could overflow where direct ones do not
cdef uint32_t TINY_WEIGHT = 0x0f000000  # 6e-30: they could underflow
cdef uint32_t FAINT = 4 << 23  # a factor of 16
cdef int64_t NO_OFFSET = 0


@cython.final
cdef class Packed:
    """Panels in memory. `finite` is false only if a survey or a transform found a weight that is not; `uneven` weights
    do not suit crossed products.
    """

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
    pack_band(<Packer>(<Packing*>context).packer, <Packing*>context, index, scratch)


cdef void survey_task(void* context, int64_t panel, char* scratch) noexcept nogil:
    cdef Packing* job = <Packing*>context
    if (<Packer>job.packer).transforms:
        correct_points(<Packer>job.packer, job.packed, panel, scratch)
    elif not survey_panel(<Packer>job.packer, job.packed, panel, scratch):
        job.finite = False


cdef void mask_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Packing* job = <Packing*>context
    job.finite = job.finite and mask_faint_rows(<Packer>job.packer, job.packed, <uint32_t*>scratch)


cdef class Packer:
    def __init__(self, panels):
        self.panels, self.key, self.arrange, self.taps = panels, repr(tuple(panels)), panels.arrange, panels.taps
        self.src_type, self.admits = panels.src_type, panels.admits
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
        self.fetches = pieces(self.depth, self.fetch_depth) if self.points else 0
        self.word, self.band, self.slice_steps = panels.word, panels.band, panels.crossed_slice
        self.bands = pieces(self.panel_count, self.band)
        # Fetched rows, those of one merged point, and a table of rows.
        rows = self.fetch_depth * (self.stored_taps + self.merge)
        in_place = panels.reads_rows or panels.fetches_to_points
        self.scratch_bytes = 0 if in_place else rows * self.width * self.size + 32 * (self.stored_taps + 4)
        specs = panels.fetch_spec(), panels.finish_spec(False), panels.finish_spec(True), panels.survey_spec()
        self.fetch, self.finish, self.finish_last, self.survey = [spec and kernels.make(spec) for spec in specs]
        count = self.matrices * self.panel_count
        self.stages.push_back(Stage(pack_task, self.matrices * self.bands * self.fetches, self.nbytes * 0.04))
        if self.survey is not None:
            self.stages.push_back(Stage(survey_task, count, self.nbytes * 0.01))
        if self.transforms and self.group == 1:
            self.stages.push_back(Stage(mask_task, 1, 0))
        if self.stages.size() > 1:
            self.scratch_bytes = max(self.scratch_bytes, 4 * self.depth, 8 * self.width)

    @cython.final
    cdef Packed pack(self, object w, object zero_point):
        """`w` is `Weights`, which keep the result, or an array. `zero_point` is None, a number or an int32 array."""
        cdef Packed packed
        cdef bint kept = type(w) is Weights
        if kept:
            packed = (<Weights>w).packed.get(self.key)
            if packed is not None:
                if packed.zero_point is zero_point or np.array_equal(packed.zero_point, zero_point):
                    return packed
        packed = Packed.__new__(Packed)
        packed.memory = allocate(self.nbytes) if kept else borrow(self.nbytes)
        packed.data, packed.zero_point = packed.memory.data, zero_point
        if not kept:
            self.fill(packed, w)
            return packed
        flushing = set_flushing(False)  # what is kept also serves calls that do not flush denormals
        try:
            self.fill(packed, np.asarray((<Weights>w).array, self.src_type))
        finally:
            set_flushing(flushing)
        if packed.uneven or not packed.finite:  # only the verdict is of use
            packed.memory = allocate(0)
        if self.transforms:
            make_room(w, packed.nbytes)
        (<Weights>w).packed[self.key] = packed
        return packed

    cdef int fill(self, Packed packed, object w) except -1:
        cdef int32_t scalar = 0
        cdef Blocks blocks
        cdef Stage stage
        w = w if self.arrange is None else self.arrange(w)
        cdef Packing job = Packing(<void*>self, data_of(w), &scalar, packed.data, True)
        if isinstance(packed.zero_point, (int, float)):
            scalar = <int32_t><double>packed.zero_point
        elif packed.zero_point is not None:
            job.zero_point = <const int32_t*>data_of(packed.zero_point)
        for stage in self.stages:
            parallel_for(stage.task, &job, stage.count, self.scratch_bytes, stage.nanoseconds)
        if self.slice_steps:
            blocks = Blocks(
                packed.data, self.matrices, self.panel_count, self.points * self.depth, self.width, self.panel_bytes,
                self.slice_steps, <float*>(packed.data + self.sums_at),
            )
            packed.uneven = not balance(&blocks)
        packed.column_sums = <const int32_t*>(packed.data + self.sums_at)
        packed.finite = job.finite and (self.admits is None or self.admits(w))
        return 0

    @cython.final
    cdef bint pack_alone(self, const char* w, char* packed, char* scratch) noexcept nogil:
        """On this thread, for a `w` that is arranged, has no zero point and needs no balancing. Returns `finite`."""
        cdef Packing job = Packing(<void*>self, w, NULL, packed, True)
        cdef int64_t stage, index
        for stage in range(<int64_t>self.stages.size()):
            for index in range(self.stages[stage].count):
                self.stages[stage].task(&job, index, scratch)
        return job.finite

    @cython.final
    cdef void pack_panel(self, const char* w, int64_t panel, char* to, char* scratch) noexcept nogil:
        """As `pack_alone`, with neither a transform nor a survey."""
        cdef Region region = Region(w, &NO_OFFSET, 1, NULL, 0, self.depth if self.points else 0, panel, 1, to, 0, 0)
        self.pack_region(&region, scratch)

    @cython.final
    cdef void pack_region(self, const Region* region, char* scratch) noexcept nogil:
        """Packs panels of one matrix to any place, with no transform."""
        cdef int64_t matrix = 0 if self.matrices == 1 else region.panel // self.panel_count, k = 0, i, panel
        cdef int64_t at_once = region.depth if self.fetch is None and region.panels == 1 else self.fetch_depth
        cdef PackArgs args = PackArgs(NULL, region.offsets, region.terms, 0, NULL, region.term_bytes)
        while k < region.depth:
            args.rows = min(at_once, region.depth - k)
            for i in range(region.panels):
                panel = region.panel - matrix * self.panel_count + i
                args.src = source(self, region.w, matrix, panel, region.first + k)
                args.dst = region.to + i * region.panel_bytes + k * self.width * self.size
                if self.fetch is not None:
                    pack_fetched(self, &args, region.zero_point, matrix, panel, region.first + k, scratch)
                elif panel + 1 < self.panel_count:
                    self.finish.native.call(&args)
                else:
                    self.finish_last.native.call(&args)
            k += args.rows


cdef void pack_fetched(
    Packer p, const PackArgs* args, const int32_t* zero_point, int64_t matrix, int64_t panel, int64_t first,
    char* scratch,
) noexcept nogil:
    """Does what the pack kernel would, for weights that it cannot read."""
    cdef int64_t term
    cdef char* to
    for term in range(args.terms):
        to = args.dst + term * args.dst_term_stride
        fetch_rows(
            p, args.src + args.offsets[2 * term], zero_point, matrix, panel, first, args.rows,
            to if p.finish is None else scratch,
        )
        if p.finish is not None:
            spread_rows(p, scratch, args.rows, to)


cdef void pack_band(Packer p, Packing* job, int64_t index, char* scratch) noexcept nogil:
    """Packs `fetch_depth` steps of k of one band of panels."""
    cdef int64_t first = index % p.fetches * p.fetch_depth, depth = min(p.fetch_depth, p.depth - first)
    cdef int64_t matrix = index // p.fetches // p.bands, within = index // p.fetches % p.bands * p.band
    cdef int64_t panel = matrix * p.panel_count + within
    cdef char* to = job.packed + panel * p.panel_bytes + first * p.width * p.size
    cdef Region region = Region(
        job.w, &NO_OFFSET, 1, job.zero_point, first, depth, panel, min(p.band, p.panel_count - within), to,
        p.panel_bytes, 0,
    )
    if not p.transforms:
        p.pack_region(&region, scratch)
        return
    fetch_rows(p, source(p, job.w, matrix, within, first), job.zero_point, matrix, within, first, depth, scratch)
    if not transform_rows(p, scratch, depth, to, <uint32_t*>(job.packed + p.sums_at) + panel * p.depth + first):
        job.finite = False


cdef bint survey_panel(Packer p, char* packed, int64_t panel, char* scratch) noexcept nogil:
    """Ones times the panel give its column sums; zeros times it give NaN where a weight is not finite."""
    cdef int64_t a = 0x01010101 if p.sums_columns else 0, first = panel % p.panel_count * p.width, i
    cdef BrgemmArgs args
    args.a, args.b, args.batch = <char*>&a, packed + panel * p.panel_bytes, p.points * p.depth > 0
    args.k, args.output = 0, plain_output(scratch, 0)
    p.survey.native.call(&args)
    if p.sums_columns:
        i = panel // p.panel_count * p.columns + first
        memcpy(packed + p.sums_at + 4 * i, scratch, 4 * min(p.width, p.columns - first))
        return True
    for i in range(p.width):
        if (<double*>scratch)[i] != 0 if p.size == 8 else (<float*>scratch)[i] != 0:
            return False
    return True


cdef void correct_points(Packer p, char* packed, int64_t panel, char* scratch) noexcept nogil:
    """A crossed product with zeros and no correction leaves the sum that needs correcting."""
    cdef int64_t point
    cdef BrgemmArgs args
    args.a, args.batch = <char*>memset(scratch, 0, 4 * pieces(p.depth, 2)), 1
    for point in range(p.points):
        args.b = packed + panel * p.panel_bytes + point * p.point_bytes
        args.output = plain_output(memset(<char*>args.b + p.point_bytes - p.step_bytes, 0, p.step_bytes), 0)
        p.survey.native.call(&args)


cdef int make_room(Weights w, int64_t needed) except -1:
    """Drops the oldest forms: each image size may ask for another transform, several times as large as `w`."""
    cdef int64_t room = kept_bytes((<object>w.array).size) - needed
    for key, form in reversed(list(w.packed.items())):
        if type(form) is Packed:  # a GPU's forms must stay, for graphs that captured them
            room -= form.nbytes
            if room < 0:
                w.packed.pop(key, None)
    return 0


cdef inline const char* source(Packer p, const char* w, int64_t matrix, int64_t panel, int64_t k) noexcept nogil:
    return w + (matrix * p.matrix_stride + panel * p.width * p.column_stride + k * p.k_stride) * p.src_size


cdef void fetch_rows(
    Packer p, const char* src, const int32_t* zero_point, int64_t matrix, int64_t panel, int64_t first, int64_t depth,
    char* to,
) noexcept nogil:
    """to[k][tap][column] = src[column][k][tap] - zero_point; [tap][k] if nothing is left to finish."""
    cdef int64_t column = panel * p.width, _k
    cdef ReorderArgs args
    args.src, args.n = src, min(p.width, p.columns - column)
    args.m = p.stored_taps * (depth // p.word if p.rows_of_k else 1)
    args.output = Output(to, <const void* const*>&zero_point, 0, first, matrix * p.zero_point_stride + column)
    if args.n < p.width:
        memset(to, 0, depth * p.stored_taps * p.width * p.size)
    for _k in range(1 if p.rows_of_k else depth):
        p.fetch.native.call(&args)
        args.src += p.k_stride * p.src_size
        args.output.offset += p.width * (1 if p.finish is None else p.stored_taps)


cdef void spread_rows(Packer p, char* rows, int64_t depth, char* to) noexcept nogil:
    """Moves each fetched row to its point. The rows of merged taps are first lined up behind the fetched ones."""
    cdef int64_t row_bytes = p.width * p.size, point, member, k
    cdef char* lined_up = rows + depth * p.stored_taps * row_bytes
    cdef PackArgs args = PackArgs(lined_up, &NO_OFFSET, 1, depth * p.merge, to, 0)
    for point in range(p.points):
        if p.merge == 1:
            args.src = rows + p.taps[point] * row_bytes
        for member in range(p.merge if p.merge > 1 else 0):
            for k in range(depth):
                memcpy(
                    lined_up + (member * depth + k) * row_bytes,
                    rows + (k * p.stored_taps + p.taps[point * p.merge + member]) * row_bytes, row_bytes,
                )
        p.finish.native.call(&args)
        args.dst += p.point_bytes


cdef bint transform_rows(Packer p, char* rows, int64_t depth, char* to, uint32_t* magnitudes) noexcept nogil:
    cdef int64_t row_bytes = p.width * p.size, k
    cdef int64_t* table = <int64_t*>(rows + depth * p.stored_taps * row_bytes)
    cdef uint32_t largest = 0
    cdef TransformArgs args
    for k in range(p.group * <int64_t>p.taps.size()):
        table[k] = (k // p.taps.size() * p.stored_taps + p.taps[k % p.taps.size()]) * row_bytes
    args.src_offsets, args.n = table, p.width
    for k in range(pieces(depth, p.group)):
        if (k + 1) * p.group > depth:  # an odd last row is paired with itself, and the data with zeros
            memcpy(table + p.taps.size(), table, 8 * p.taps.size())
        args.src, args.magnitude = rows + k * p.group * p.stored_taps * row_bytes, magnitudes + k
        args.output = plain_output(to + k * p.step_bytes, 0)
        magnitudes[k] = 0
        p.finish.native.call(&args)
        largest = max(largest, magnitudes[k])
    return largest < HUGE_WEIGHT


cdef bint mask_faint_rows(Packer p, char* packed, uint32_t* ranked) noexcept nogil:
    """Turns each matrix's first magnitudes into masks: 0 for a k whose weights are far below the usual, so that
    Winograd's guard does not judge a tile by a channel that adds little to it. False if the usual ones are tiny.
    """
    cdef int64_t matrix, panel, k
    cdef uint32_t* sizes
    cdef uint32_t usual
    for matrix in range(p.matrices):
        sizes = <uint32_t*>(packed + p.sums_at) + matrix * p.panel_count * p.depth
        for panel in range(1, p.panel_count):
            for k in range(p.depth):
                sizes[k] = max(sizes[k], sizes[panel * p.depth + k])
        memcpy(ranked, sizes, 4 * p.depth)
        nth_element(ranked, ranked + p.depth * 3 // 4, ranked + p.depth)
        usual = ranked[p.depth * 3 // 4] or max_element(ranked, ranked + p.depth)[0]
        if 0 < usual < TINY_WEIGHT:
            return False
        for k in range(p.depth):
            sizes[k] = 0x7fffffff if sizes[k] + FAINT >= usual else 0
    return True
