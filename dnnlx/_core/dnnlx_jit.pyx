"""The one module that links the C++ layer: kernels, the thread pool and aligned memory."""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libcpp cimport bool as flag

import threading

from . cimport native
from .native cimport Isa


cdef extern from "dnnlx/threads.hpp" namespace "dnnlx" nogil:
    struct Job:
        Task task
        void* context
        int64_t count
        size_t scratch_bytes
        double nanoseconds
        int (*interrupted)() noexcept nogil

    enum Outcome:
        FINISHED, OUT_OF_MEMORY, INTERRUPTED, FORKED

    Outcome run_job(const Job& job)
    NativeBuffer& spare_buffer()
    void set_thread_count(int count)
    int thread_count()
    flag& flushes_denormals()


cdef extern from "Python.h":
    int PyErr_CheckSignals() noexcept  # its exception stays pending until the job has stopped


cdef extern from * namespace "dnnlx":
    flag is_usable(Isa isa)
    flag request_tiles()
    flag has_spare_adders()
    flag has_half_width()
    int64_t cache_bytes(int level)
    NativeKernel make_kernel(Isa, native.BrgemmSpec) except +
    NativeKernel make_kernel(Isa, native.BalanceSpec) except +
    NativeKernel make_kernel(Isa, native.BalanceColumnsSpec) except +
    NativeKernel make_kernel(Isa, native.BrdgmmSpec) except +
    NativeKernel make_kernel(Isa, native.CorrelateSpec) except +
    NativeKernel make_kernel(Isa, native.PairSpec) except +
    NativeKernel make_kernel(Isa, native.RowDotsSpec) except +
    NativeKernel make_kernel(Isa, native.PoolSpec) except +
    NativeKernel make_kernel(Isa, native.LrnSpec) except +
    NativeKernel make_kernel(Isa, native.PoolPlanesSpec) except +
    NativeKernel make_kernel(Isa, native.ReorderSpec) except +
    NativeKernel make_kernel(Isa, native.ResampleSpec) except +
    NativeKernel make_kernel(Isa, native.PackSpec) except +
    NativeKernel make_kernel(Isa, native.LeastSpec) except +
    NativeKernel make_kernel(Isa, native.TinyGemmSpec) except +
    NativeKernel make_kernel(Isa, native.TransformSpec) except +
    NativeKernel make_kernel(Isa, native.ButterflySpec) except +


ctypedef void (*Function)(const void*, const void*) noexcept nogil

CROSS_SPAN, LONGEST_EPILOGUE, MOST_OPEN_LINES = native.CROSS_SPAN, native.LONGEST_EPILOGUE, native.MOST_OPEN_LINES
PAGE, RUN_STEPS = native.PAGE, native.RUN_STEPS

cdef size_t LARGEST_SPARE = 64 << 20
cdef double LONG_JOB = 5e6  # nanoseconds
cdef double BRIEF = 8000  # nanoseconds: less than handing the GIL to another thread takes
cdef uintptr_t runner = 0


@cython.final
cdef class Kernel:
    """Generated code, or a portable kernel, for the spec of `family` whose fields are given."""

    def __init__(self, int isa, str family, dict fields):
        if family == "BrgemmSpec":
            self.native = make_kernel(<Isa>isa, <native.BrgemmSpec>fields)
        elif family == "BalanceSpec":
            self.native = make_kernel(<Isa>isa, <native.BalanceSpec>fields)
        elif family == "BalanceColumnsSpec":
            self.native = make_kernel(<Isa>isa, <native.BalanceColumnsSpec>fields)
        elif family == "BrdgmmSpec":
            self.native = make_kernel(<Isa>isa, <native.BrdgmmSpec>fields)
        elif family == "CorrelateSpec":
            self.native = make_kernel(<Isa>isa, <native.CorrelateSpec>fields)
        elif family == "PairSpec":
            self.native = make_kernel(<Isa>isa, <native.PairSpec>fields)
        elif family == "RowDotsSpec":
            self.native = make_kernel(<Isa>isa, <native.RowDotsSpec>fields)
        elif family == "PoolSpec":
            self.native = make_kernel(<Isa>isa, <native.PoolSpec>fields)
        elif family == "LrnSpec":
            self.native = make_kernel(<Isa>isa, <native.LrnSpec>fields)
        elif family == "PoolPlanesSpec":
            self.native = make_kernel(<Isa>isa, <native.PoolPlanesSpec>fields)
        elif family == "ReorderSpec":
            self.native = make_kernel(<Isa>isa, <native.ReorderSpec>fields)
        elif family == "ResampleSpec":
            self.native = make_kernel(<Isa>isa, <native.ResampleSpec>fields)
        elif family == "PackSpec":
            self.native = make_kernel(<Isa>isa, <native.PackSpec>fields)
        elif family == "LeastSpec":
            self.native = make_kernel(<Isa>isa, <native.LeastSpec>fields)
        elif family == "TinyGemmSpec":
            self.native = make_kernel(<Isa>isa, <native.TinyGemmSpec>fields)
        elif family == "TransformSpec":
            self.native = make_kernel(<Isa>isa, <native.TransformSpec>fields)
        elif family == "ButterflySpec":
            self.native = make_kernel(<Isa>isa, <native.ButterflySpec>fields)
        else:
            raise ValueError(f"no kernel family {family}")
        if runner and self.native.code_bytes:
            self.native.function = <Function>runner

    @property
    def code_bytes(self):
        """0 for a portable kernel."""
        return self.native.code_bytes

    def __call__(self, uintptr_t args):
        """Runs the kernel alone, on the argument struct at this address."""
        self.native.call(<void*>args)


def run_generated_code_with(uintptr_t function):
    """Kernels made from now on call `function(args, code)` in place of their code; 0 ends that. For emulators."""
    global runner
    runner = function


@cython.final
cdef class Memory:
    def __dealloc__(self):
        if self.borrowed and spare_buffer().size() < self.buffer.size() <= LARGEST_SPARE:
            spare_buffer().swap(self.buffer)

    @property
    def nbytes(self):
        return self.buffer.size()


cdef Memory reserved(Memory memory, size_t size):
    if not memory.buffer.reserve(size):
        raise MemoryError(f"cannot allocate {size} bytes of working memory")
    memory.data = memory.buffer.data()
    return memory


cdef Memory allocate(size_t size):
    return reserved(Memory.__new__(Memory), size)


cdef Memory borrow(size_t size):
    """Memory for one call. It goes back to the calling thread, so that the next call takes no page faults."""
    cdef Memory memory = Memory.__new__(Memory)
    memory.borrowed = True
    memory.buffer.swap(spare_buffer())
    return reserved(memory, size)


def free_spare_memory():
    spare_buffer().clear()


cdef int check_signals() noexcept with gil:
    return PyErr_CheckSignals()


cdef int parallel_for(Task task, void* context, int64_t count, size_t scratch_bytes, double nanoseconds) except -1:
    """Runs task(context, i, scratch) for each i below count, without the GIL. `nanoseconds` estimates one thread."""
    cdef Job job
    cdef Outcome outcome
    job.task, job.context, job.count = task, context, count
    job.interrupted = NULL
    job.scratch_bytes, job.nanoseconds = scratch_bytes, nanoseconds
    # Only the main thread has signals to handle. Another that asked for the GIL at exit would die under its workers.
    if nanoseconds > LONG_JOB and threading.get_ident() == threading.main_thread().ident:
        job.interrupted = check_signals
    if nanoseconds < BRIEF and not runner:
        outcome = run_job(job)
    else:
        with nogil:
            outcome = run_job(job)
    if outcome == OUT_OF_MEMORY:
        raise MemoryError(f"cannot allocate {scratch_bytes} bytes of scratch memory")
    if outcome == FORKED:
        raise RuntimeError("a signal handler forked during this call, and its other threads stayed with the parent")
    return -1 if outcome == INTERRUPTED else 0


def set_threads(int count):
    set_thread_count(count)


def threads():
    return thread_count()


def flushing():
    return flushes_denormals()


def set_flushing(flag flush):
    """Returns the calling thread's previous setting."""
    cdef flag* setting = &flushes_denormals()
    previous = setting[0]
    setting[0] = flush
    return previous


def usable(int isa):
    return is_usable(<Isa>isa)


def tiles_permitted():
    return request_tiles()


def spare_adders():
    return has_spare_adders()


def half_width():
    return has_half_width()


def data_cache_bytes(int level):
    return cache_bytes(level)
