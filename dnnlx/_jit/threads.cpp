#include "dnnlx/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "dnnlx/kernel.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace dnnlx {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto SPIN_TIME = 500us;     // bridges the Python code between two calls
constexpr auto POLL_PERIOD = 100ms;   // between two looks for Ctrl-C
constexpr double THREAD_SHARE = 900;  // nanoseconds of work that repay handing it to another thread
constexpr double CLAIM_SHARE = 500;   // nanoseconds of work that repay an atomic claim
constexpr int PATIENT_TURNS = 20000;  // of the caller's wait: about a millisecond
constexpr int FOLLOWERS = 4;          // that each thread wakes
constexpr int CONTEXT_LINES = 3;      // of a job's context, that a worker is likely to read
constexpr size_t HUGE_PAGE = 2 << 20;

#if defined(__x86_64__)
void relax() { _mm_pause(); }
void fetch_to_write(const void* line) { asm volatile("prefetchw (%0)" : : "r"(line)); }
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
constexpr uint64_t IEEE_MODE = 0x1f80, FLUSH_BITS = 0x8040, STATUS_BITS = 0x3f;
#elif defined(__aarch64__)
void relax() { asm volatile("yield"); }
void fetch_to_write(const void* line) { __builtin_prefetch(line, 1); }
uint64_t read_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
constexpr uint64_t IEEE_MODE = 0, FLUSH_BITS = 1 << 24, STATUS_BITS = 0;
#else
void relax() {}
void fetch_to_write(const void* line) { __builtin_prefetch(line, 1); }
uint64_t read_mode() { return 0; }
void write_mode(uint64_t) {}
constexpr uint64_t IEEE_MODE = 0, FLUSH_BITS = 0, STATUS_BITS = 0;
#endif

std::atomic<int> wanted_threads{1};

// One variable, because finding each costs a call.
thread_local struct {
    Buffer scratch, spare;
    bool flush = false;
} own;

// Tasks know by this that the scratch holds nothing of theirs.
void forget(const Buffer& scratch) {
    if (scratch.size()) std::fill_n(scratch.data(), 8, 0);
}

// One thread's time in a job.
struct Shift : FloatMode {
    Shift(const Buffer& scratch, bool flush) : FloatMode(flush) { forget(scratch); }
    ~Shift() { release_tiles(); }
};

// What a thread changes during a job. Nothing here is reset between jobs, so that starting one takes no cache line
// from a worker: tasks are numbered on from job to job, and what an earlier job left lies below the present one's.
struct alignas(128) Progress {
    std::atomic<int64_t> next{0};    // counts the claims on the tasks that the thread starts with
    std::atomic<int64_t> stolen{0};  // and those among them by threads whose own are done
    std::atomic<uint64_t> visit{0};  // a job's epoch once it is over for this worker, and one less while it takes part
};

struct Work {
    Task task;
    void* context;
    int64_t origin, count;  // origin: the number of the first task
    int threads;
    uint16_t chunk;
    bool flush;

    // Thread 0 is the caller.
    Outcome take_part(int thread, Progress* const* shares, const Buffer& scratch, int (*interrupted)()) const {
        const Shift shift(scratch, flush);
        auto next_poll = interrupted ? Clock::now() + POLL_PERIOD : Clock::time_point();
        for (int turn = 0, owner = thread; turn < threads; ++turn) {
            const int64_t begin = first_of(owner), end = first_of(owner + 1);
            Progress& share = *shares[owner];
            if (++owner == threads) owner = 0;
            for (int64_t last = begin, own_next = begin, first;
                 last < end && (first = claim(share, begin, end)) < end;) {
                last = std::min(first + chunk, end);
                if (last == end) __builtin_prefetch(shares[owner]);
                const int64_t tasks = last - first;
                const int64_t start = turn ? end - steal(share, tasks) : std::exchange(own_next, own_next + tasks);
                for (int64_t i = start; i < start + tasks; ++i) task(context, i, scratch.data());
                if (!interrupted || Clock::now() < next_poll) continue;
                if (const Outcome outcome = poll(interrupted); outcome != FINISHED) {
                    for (int other = 0; other < threads; ++other) shares[other]->next = origin + count;
                    return outcome;
                }
                forget(scratch);  // a signal handler may have run a job of its own
                next_poll = Clock::now() + POLL_PERIOD;
            }
        }
        return FINISHED;
    }

    int64_t first_of(int thread) const { return thread == threads ? count : thread ? count * thread / threads : 0; }

    // Claims a chunk of the tasks from `begin` to `end`. Returns `begin` plus those claimed before; `end` if that is
    // all.
    int64_t claim(Progress& share, int64_t begin, int64_t end) const {
        for (int64_t seen = share.next.load(std::memory_order_relaxed);;) {
            const int64_t first = std::max(seen - origin, begin), next = origin + std::min(first + chunk, end);
            if (first >= end || share.next.compare_exchange_weak(seen, next)) return first;
        }
    }

    // Others take their claims from the far end. Threads that took turns would write each other's cache lines.
    // Returns how many are stolen, with these.
    int64_t steal(Progress& share, int64_t tasks) const {
        for (int64_t seen = share.stolen.load(std::memory_order_relaxed);;) {
            const int64_t stolen = std::max(seen, origin) + tasks;
            if (share.stolen.compare_exchange_weak(seen, stolen)) return stolen - origin;
        }
    }

    // A signal handler may raise an exception, or fork: its child would wait in vain for the other threads' tasks.
    Outcome poll(int (*interrupted)()) const {
        const pid_t process = getpid();
        return interrupted() ? INTERRUPTED : threads > 1 && getpid() != process ? FORKED : FINISHED;
    }
};

int count_cores() {
#if defined(__linux__)
    if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return static_cast<int>(std::thread::hardware_concurrency());
}

class Pool;

// Never destroyed: workers outlive static destructors, and a forked child cannot trust the parent's locks.
std::atomic<Pool*> current_pool{nullptr};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

class Pool {
  public:
    std::atomic<bool> busy{false};

    // Starts workers and reserves their scratch; returns how many threads, the caller included, are ready.
    int prepare(int threads, size_t scratch_bytes) {
        try {
            shares_.reserve(threads), workers_.reserve(threads);
            while (static_cast<int>(shares_.size()) < threads) start_worker();
        } catch (const std::exception&) {
            threads = static_cast<int>(shares_.size());
        }
        for (int t = 1; t < threads; ++t)
            if (!workers_[t - 1]->scratch.reserve(scratch_bytes)) return t;
        return threads;
    }

    Outcome run(Work work, int (*interrupted)()) {
        const uint64_t epoch = epoch_.load(std::memory_order_relaxed) + 2;
        work.origin = numbered_;
        epoch_.store(epoch - 1, std::memory_order_relaxed);
        work_ = work;
        needed_.store(work.threads, std::memory_order_release);
        context_.store(work.context, std::memory_order_relaxed);
        epoch_ = epoch;
        wake_followers(0, work.threads);
        const Outcome outcome = work.take_part(0, shares_.data(), own.scratch, interrupted);
        for (int t = 1; t < work.threads; ++t) dismiss(*shares_[t], epoch);
        numbered_ += work.count;
        if (outcome != FINISHED) {  // only jobs that are cut short could make the numbers overflow
            numbered_ = 0;
            for (Progress* share : shares_) share->next = share->stolen = 0;
        }
        return outcome;
    }

  private:
    struct Worker {
        Progress progress;
        Buffer scratch;
        std::atomic<bool> asleep{false};
        std::mutex mutex;
        std::condition_variable wake;
    };

    // Shuts a worker out of the job if it has not come yet, and otherwise waits for it to leave.
    void dismiss(Progress& worker, uint64_t epoch) const {
        uint64_t visit = worker.visit;
        if (visit < epoch - 1 && worker.visit.compare_exchange_strong(visit, epoch)) return;
        for (int64_t turn = 0; worker.visit != epoch && current_pool == this; ++turn) spin(turn > PATIENT_TURNS);
    }

    // One turn of a wait. Yielding can cost a whole time slice, so it is for when the awaited thread may lack a core.
    void spin(bool overdue) const {
        overdue || needed_.load(std::memory_order_relaxed) > cores_ ? std::this_thread::yield() : relax();
    }

    void start_worker() {
        auto worker = std::make_unique<Worker>();
        std::thread(&Pool::serve, this, static_cast<int>(shares_.size()), worker.get()).detach();
        shares_.push_back(&worker->progress);
        workers_.push_back(std::move(worker));
    }

    // Waking spreads as a tree, so that no thread makes many system calls, and it stops at those the job needs.
    void wake_followers(int thread, int threads) {
        for (int t = thread * FOLLOWERS + 1; t <= (thread + 1) * FOLLOWERS && t < threads; ++t) {
            Worker& worker = *workers_[t - 1];
            if (!worker.asleep) continue;
            worker.mutex.lock(), worker.mutex.unlock();  // it is now either waiting or gone
            worker.wake.notify_one();
        }
    }

    // The caller has just touched all these lines. Asked for together, they cost one trip between cores, not one each.
    void fetch_job(Worker& self) const {
        fetch_to_write(&self.progress);
        const auto context = reinterpret_cast<uintptr_t>(context_.load(std::memory_order_relaxed));
        for (int line = 0; line < CONTEXT_LINES; ++line)
            __builtin_prefetch(reinterpret_cast<void*>(context + 64 * line));
    }

    void serve(int thread, Worker* self) {
        sigset_t asynchronous;
        sigfillset(&asynchronous);
        for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&asynchronous, fault);
        pthread_sigmask(SIG_BLOCK, &asynchronous, nullptr);
        for (uint64_t epoch = 0, visit;;) {
            epoch = await_job(thread, *self, epoch);
            fetch_job(*self);
            // Once a worker is inside, the caller waits for it, and so the job stays as it is.
            visit = self->progress.visit;
            if (visit >= epoch || !self->progress.visit.compare_exchange_strong(visit, epoch - 1)) continue;
            wake_followers(thread, work_.threads);
            work_.take_part(thread, shares_.data(), self->scratch, nullptr);
            self->progress.visit.store(epoch, std::memory_order_release);
        }
    }

    // The epoch of the latest job, if that is not `seen` and needs this thread; otherwise 0.
    uint64_t offer(int thread, uint64_t seen) const {
        const uint64_t epoch = epoch_;
        return epoch != seen && epoch % 2 == 0 && thread < needed_ && epoch_ == epoch ? epoch : 0;
    }

    uint64_t await_job(int thread, Worker& self, uint64_t seen) {
        uint64_t epoch;
        const auto bedtime = Clock::now() + SPIN_TIME;
        for (int turn = 1; turn % 32 || Clock::now() < bedtime; ++turn) {
            if ((epoch = offer(thread, seen))) return epoch;
            spin(false);
        }
        // A waker raises the epoch and then reads `asleep`; this is the reverse, so one of the two sees the other.
        std::unique_lock<std::mutex> lock(self.mutex);
        self.asleep = true;
        self.wake.wait(lock, [&] { return epoch = offer(thread, seen); });
        self.asleep = false;
        return epoch;
    }

    int64_t numbered_ = 0;  // tasks of all jobs so far
    // One cache line tells workers of a job. Unlike work_, the atomic copies of its fields may be read at any time.
    alignas(128) std::atomic<uint64_t> epoch_{0};  // odd while the job is being written
    std::atomic<const void*> context_{nullptr};
    std::atomic<int> needed_{0};
    Work work_{};
    Progress callers_share_;
    const int cores_ = count_cores();
    std::vector<Progress*> shares_{&callers_share_};
    std::vector<std::unique_ptr<Worker>> workers_;
};

Pool* claim_pool() {
    Pool* pool = current_pool;
    if (!pool) {
        auto fresh = std::make_unique<Pool>();
        if (current_pool.compare_exchange_strong(pool, fresh.get())) pool = fresh.release();
    }
    return pool->busy.exchange(true) ? nullptr : pool;
}

}  // namespace

bool Buffer::reserve(size_t bytes) {
    if (bytes <= size_) return true;
    const size_t alignment = bytes >= HUGE_PAGE / 4 ? HUGE_PAGE : 128;
    bytes = (bytes + alignment - 1) / alignment * alignment;
    void* memory;
    if (posix_memalign(&memory, alignment, bytes)) return false;
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    clear();
    data_ = static_cast<char*>(memory), size_ = bytes;
    return true;
}

void Buffer::clear() {
    free(data_);
    data_ = nullptr, size_ = 0;
}

void Buffer::swap(Buffer& other) {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
}

Buffer& spare_buffer() { return own.spare; }
bool& flushes_denormals() { return own.flush; }

FloatMode::FloatMode(bool flush) : saved_(read_mode()) {
    const uint64_t wanted = IEEE_MODE | (flush ? FLUSH_BITS : 0) | (saved_ & STATUS_BITS);
    if (wanted != saved_) write_mode(wanted);
}

FloatMode::~FloatMode() {
    if (read_mode() != saved_) write_mode(saved_);
}

void set_thread_count(int count) { wanted_threads = count; }
int thread_count() { return wanted_threads; }

Outcome run_job(const Job& job) {
    if (job.count <= 0) return FINISHED;
    auto& [scratch, spare, flush] = own;
    // Small pages may crowd into a few sets of L2, so scratch that outgrows L1 asks for enough to get a huge one.
    const size_t scratch_bytes = std::max(job.scratch_bytes, job.scratch_bytes > 64 << 10 ? HUGE_PAGE / 4 : 0);
    if (!scratch.reserve(scratch_bytes)) return OUT_OF_MEMORY;
    if (!job.interrupted && (job.nanoseconds < 2 * THREAD_SHARE || job.count == 1 || wanted_threads == 1)) {
        const Shift shift(scratch, flush);
        for (int64_t i = 0; i < job.count; ++i) job.task(job.context, i, scratch.data());
        return FINISHED;
    }
    const double count = static_cast<double>(job.count);
    const int threads = static_cast<int>(std::min({1.0 * wanted_threads, count, job.nanoseconds / THREAD_SHARE}));
    const auto chunk = static_cast<uint16_t>(std::min(CLAIM_SHARE, 1 + count * CLAIM_SHARE / (job.nanoseconds + 1)));
    Work work{job.task, job.context, 0, job.count, 1, chunk, flush};
    if (Pool* pool = threads > 1 ? claim_pool() : nullptr) {
        work.threads = pool->prepare(threads, scratch_bytes);
        const Outcome outcome = pool->run(work, job.interrupted);
        pool->busy.store(false, std::memory_order_release);
        return outcome;
    }
    Progress everything, *shares = &everything;
    return work.take_part(0, &shares, scratch, job.interrupted);
}

}  // namespace dnnlx
