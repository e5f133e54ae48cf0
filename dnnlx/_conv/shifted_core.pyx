"""All phases of one task that multiplies first. Its planes of products take turns in a ring."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.vector cimport vector

from .._core.boxes cimport close_runs, open_runs, pieces
from .._core.dnnlx_jit cimport Kernel
from .._core.native cimport BrdgmmArgs, BrgemmArgs, NativeKernel, Run, plain_output
from .cores cimport Core, Work
from .._core.moves cimport Box, Held, Source, box_at, runs_bytes

from .._core.kernels import plain_store
from .._core import staging

cdef float ONE = 1
cdef double WIDE_ONE = 1


cdef struct Adder:
    # Of one phase.
    const NativeKernel* whole
    const NativeKernel* last  # along rows, the last box may be narrower
    int64_t size[3]
    int64_t offset, first_term, terms


cdef struct Walk:
    # Over the part of a box's window that is multiplied, piece by piece.
    Box present
    Held held
    int64_t start[3]  # of the window, in the source
    int64_t pieces[4]
    int64_t done, total


@cython.final
cdef class ShiftedCore(Core):
    """The scratch holds the ring, a staged piece, a list of runs, and a table of terms."""

    cdef Source source
    cdef Kernel multiply
    cdef list owned
    cdef vector[Adder] adders
    cdef vector[int64_t] terms  # bytes into the ring, for a box's first output
    cdef int64_t piece[4]
    cdef int64_t reach[3]
    cdef int64_t strides[3]  # of the products, in elements
    cdef int64_t c_stride, itemsize, piece_at, runs_at, table_at
    cdef bint along_rows, fetches

    def finish(self, src, detail, products, Kernel multiply, bint fetches, list adders):
        cdef Kernel whole, last
        sums, staged = products.image.dtype, detail.reading.image.dtype
        self.source = Source(src, detail.reading, "zeros", lambda row_stride, _: plain_store(sums, staged, row_stride))
        self.along_rows, self.piece, self.multiply, self.fetches = detail.along_rows, detail.piece, multiply, fetches
        self.reach, self.before, self.strides = products.reach, products.before, products.image.strides
        self.c_stride, self.itemsize, self.owned = products.image.c_stride, sums.itemsize, adders
        for whole, last, terms, size, offset in adders:
            self.adders.push_back(Adder(&whole.native, &last.native, size, offset, self.terms.size(), len(terms)))
            for term in terms:
                self.terms.push_back(term)
        self.piece_at = staging.buffer_bytes(products.image)
        self.runs_at = self.piece_at + self.source.nbytes
        self.table_at = self.runs_at + runs_bytes(1)
        self.scratch_bytes = self.table_at + 16 * self.terms.size()
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t plane_bytes = self.strides[0] * self.itemsize, n, z, slot, _piece
        cdef Walk walk
        if self.begin(&work.box, &walk):
            memset(work.scratch, 0, self.reach[0] * plane_bytes)
        for n in range(work.box.count[0]):
            for z in range(work.box.count[1] + self.reach[0] - 1):
                slot = z % self.reach[0]
                if 0 <= walk.start[0] + z < self.src_size[0]:
                    for _piece in range(walk.pieces[2] * walk.pieces[3]):
                        self.multiply_piece(work, &walk, slot)
                else:
                    memset(work.scratch + slot * plane_bytes, 0, plane_bytes)
                if z >= self.reach[0] - 1:
                    self.add_plane(work, n, z - self.reach[0] + 1)
        return True

    cdef bint begin(self, const Box* box, Walk* walk) noexcept nogil:
        """Returns whether the walk leaves out padding within a plane."""
        cdef int64_t first, end, length
        cdef bint skips = False
        cdef int axis
        walk.present, walk.pieces[0], walk.done, walk.total = box[0], box.count[0], 0, box.count[0]
        walk.held.key = 0
        for axis in range(3):
            first = walk.start[axis] = box.first[1 + axis] - self.before[axis]
            length = box.count[1 + axis] + self.reach[axis] - 1
            end = first + length
            if axis == 0 or not self.along_rows:
                first, end = max(first, 0), min(end, self.src_size[axis])
            walk.present.first[1 + axis], walk.present.count[1 + axis] = first, max(end - first, 0)
            walk.pieces[1 + axis] = pieces(walk.present.count[1 + axis], self.piece[1 + axis])
            walk.total *= walk.pieces[1 + axis]
            skips |= axis > 0 and end - first < length
        return skips

    cdef Box next_piece(self, const Walk* walk) noexcept nogil:
        cdef Box box = box_at(walk.present.count, self.piece, walk.pieces, walk.done)
        cdef int axis
        for axis in range(4):
            box.first[axis] += walk.present.first[axis]
        return box

    cdef void multiply_piece(self, const Work* work, Walk* walk, int64_t slot) noexcept nogil:
        """The kernel fetches the one after it."""
        cdef Box box = self.next_piece(walk), following
        cdef char* buffer = work.scratch + self.piece_at
        cdef BrgemmArgs args
        cdef int64_t panel
        if self.source.staged:
            self.source.stage(work.tensor, &box, 0, self.ic, NULL, 0, &walk.held, buffer)
        walk.held.key, walk.done = 1, walk.done + 1
        args.runs = <Run*>(work.scratch + self.runs_at)
        cdef Run* last = open_runs(args.runs)
        if self.fetches and walk.done < walk.total:
            following = self.next_piece(walk)
            last = self.source.list_runs(work.tensor, &following, 0, self.ic, last)
        close_runs(args.runs, last)
        args.a, args.b = self.source.origin(work.tensor, &box, 0, buffer), work.weights
        args.batch, args.stack, args.m = 1, box.count[2], box.count[3]
        args.output = plain_output(work.scratch, slot * self.strides[0])
        args.output.offset += (box.first[2] - walk.start[1]) * self.strides[1]
        args.output.offset += (box.first[3] - walk.start[2]) * self.strides[2]
        if not self.along_rows:
            self.multiply.native.call(&args)
            return
        args.a, args.b = args.b, args.a
        for panel in range(self.packer.panel_count):
            args.m = min(self.packer.width, self.packer.columns - panel * self.packer.width)
            self.multiply.native.call(&args)
            args.a += self.packer.panel_bytes
            args.output.offset += args.m * self.c_stride

    cdef void add_plane(self, const Work* work, int64_t n, int64_t z) noexcept nogil:
        """A call makes a row or, along rows, a channel. A later phase may be one pixel shorter on any axis."""
        cdef int64_t* table = <int64_t*>(work.scratch + self.table_at)
        cdef int64_t plane_bytes = self.strides[0] * self.itemsize, height, width, i
        cdef BrdgmmArgs args
        cdef Adder adder
        args.b, args.offsets, args.output = <char*>&WIDE_ONE if self.itemsize == 8 else <char*>&ONE, table, work.output
        for adder in self.adders:
            height = min(work.box.count[2], adder.size[1] - work.box.first[2])
            width = min(work.box.count[3], adder.size[2] - work.box.first[3])
            if height == 0 or width == 0 or work.box.first[1] + z == adder.size[0]:
                continue
            for i in range(adder.terms):
                table[2 * i] = (self.terms[adder.first_term + i] + z * plane_bytes) % (self.reach[0] * plane_bytes)
                table[2 * i + 1] = 0
            args.a, args.batch, args.m = work.scratch, adder.terms, height if self.along_rows else width
            args.output.offset = work.output.offset + adder.offset + n * self.dst_steps[0] + z * self.dst_steps[1]
            for i in range(self.oc if self.along_rows else height):
                args.output.row = i
                (adder.whole if width == self.box[3] else adder.last).call(&args)
                args.a += (self.c_stride if self.along_rows else self.strides[1]) * self.itemsize
                args.output.offset += self.dst_channel if self.along_rows else self.dst_steps[2]
