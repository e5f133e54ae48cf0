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
#include <vector>

#include "dnnlx/kernel.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace dnnlx {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto SPIN_TIME = 500us;      // bridges the Python code between two calls
constexpr auto POLL_PERIOD = 100ms;    // between two looks for Ctrl-C
constexpr double THREAD_SHARE = 1200;  // nanoseconds of work that repay handing it to another thread
constexpr double CLAIM_SHARE = 500;    // nanoseconds of work that repay an atomic claim
constexpr int PATIENT_TURNS = 20000;   // of the caller's wait: about a millisecond
constexpr int FOLLOWERS = 4;           // that each thread wakes
constexpr int CONTEXT_LINES = 3;       // of a job's context, that a worker is likely to read
constexpr size_t HUGE_PAGE = 2 << 20;

#if defined(__x86_64__)
void relax() { _mm_pause(); }
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
constexpr uint64_t IEEE_MODE = 0x1f80, FLUSH_BITS = 0x8040, STATUS_BITS = 0x3f;
#elif defined(__aarch64__)
void relax() { asm volatile("yield"); }
uint64_t read_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
constexpr uint64_t IEEE_MODE = 0, FLUSH_BITS = 1 << 24, STATUS_BITS = 0;
#else
void relax() {}
uint64_t read_mode() { return 0; }
void write_mode(uint64_t) {}
constexpr uint64_t IEEE_MODE = 0, FLUSH_BITS = 0, STATUS_BITS = 0;
#endif

std::atomic<int> wanted_threads{1};
thread_local Buffer own_scratch;

// The tasks that one thread starts with; the others take from them when their own are done.
struct alignas(128) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
};

struct Work {
    Job job;
    Share* const* shares;
    int threads;
    int64_t chunk;
    bool flush;

    void deal() const {
        for (int t = 0; t < threads; ++t) {
            shares[t]->next.store(job.count * t / threads, std::memory_order_relaxed);
            shares[t]->end = job.count * (t + 1) / threads;
        }
    }

    // Thread 0 is the caller.
    Outcome take_part(int thread, const Buffer& scratch) const {
        const FloatMode mode(flush);
        const Outcome outcome = run_tasks(thread, scratch);
        release_tiles();
        return outcome;
    }

    Outcome run_tasks(int thread, const Buffer& scratch) const {
        const auto forget_scratch = [&] { std::fill_n(scratch.data(), std::min<size_t>(scratch.size(), 8), 0); };
        forget_scratch();
        const bool polls = thread == 0 && job.interrupted;
        auto next_poll = polls ? Clock::now() + POLL_PERIOD : Clock::time_point();
        for (int t = 0; t < threads; ++t) {
            Share& share = *shares[(thread + t) % threads];
            while (share.next.load(std::memory_order_relaxed) < share.end) {
                const int64_t first = share.next.fetch_add(chunk, std::memory_order_relaxed);
                const int64_t last = std::min(first + chunk, share.end);
                if (last == share.end) __builtin_prefetch(shares[(thread + t + 1) % threads]);
                for (int64_t i = first; i < last; ++i) job.task(job.context, i, scratch.data());
                if (!polls || Clock::now() < next_poll) continue;
                if (const Outcome outcome = poll(); outcome != FINISHED) {
                    for (int other = 0; other < threads; ++other) shares[other]->next = job.count;
                    return outcome;
                }
                forget_scratch();  // a signal handler may have run a job of its own
                next_poll = Clock::now() + POLL_PERIOD;
            }
        }
        return FINISHED;
    }

    // A signal handler may raise an exception, or fork: its child would wait in vain for the other threads' tasks.
    Outcome poll() const {
        const pid_t process = getpid();
        return job.interrupted() ? INTERRUPTED : threads > 1 && getpid() != process ? FORKED : FINISHED;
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

    Outcome run(Work work) {
        work.shares = shares_.data();
        work.deal();
        work_ = work;
        context_.store(work.job.context, std::memory_order_relaxed);
        needed_.store(work.threads, std::memory_order_relaxed);
        ++epoch_;
        wake_followers(0);
        const Outcome outcome = work.take_part(0, own_scratch);
        ++epoch_;
        for (int64_t turn = 0; inside_ > 0 && current_pool == this; ++turn) spin(turn > PATIENT_TURNS);
        return outcome;
    }

  private:
    struct Worker {
        Share share;
        Buffer scratch;
        std::atomic<bool> asleep{false};
        std::mutex mutex;
        std::condition_variable wake;
    };

    // One turn of a wait. Yielding can cost a whole time slice, so it is for when the awaited thread may lack a core.
    void spin(bool overdue) const {
        overdue || needed_.load(std::memory_order_relaxed) > cores_ ? std::this_thread::yield() : relax();
    }

    void start_worker() {
        auto worker = std::make_unique<Worker>();
        std::thread(&Pool::serve, this, static_cast<int>(shares_.size()), worker.get()).detach();
        shares_.push_back(&worker->share);
        workers_.push_back(std::move(worker));
    }

    // Waking spreads as a tree, so that no thread makes many system calls, and it stops at those the job needs.
    void wake_followers(int thread) {
        for (int t = thread * FOLLOWERS + 1; t <= (thread + 1) * FOLLOWERS && t < work_.threads; ++t) {
            Worker& worker = *workers_[t - 1];
            if (!worker.asleep) continue;
            worker.mutex.lock(), worker.mutex.unlock();  // it is now either waiting or gone
            worker.wake.notify_one();
        }
    }

    // The caller has just written all these lines. Asked for together, they cost one trip between cores, not one each.
    void fetch_job(const Worker& self) const {
        const auto context = reinterpret_cast<uintptr_t>(context_.load(std::memory_order_relaxed));
        for (int line = 0; line < CONTEXT_LINES; ++line)
            __builtin_prefetch(reinterpret_cast<void*>(context + 64 * line));
        __builtin_prefetch(&work_.flush);
        __builtin_prefetch(&self.share);
    }

    void serve(int thread, Worker* self) {
        sigset_t asynchronous;
        sigfillset(&asynchronous);
        for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&asynchronous, fault);
        pthread_sigmask(SIG_BLOCK, &asynchronous, nullptr);
        for (uint64_t seen = 0;;) {
            seen = await_job(thread, *self, seen);
            fetch_job(*self);
            ++inside_;
            // The caller cannot leave while a worker is inside, and a late worker finds the epoch changed.
            if (epoch_ == seen && thread < work_.threads) {
                wake_followers(thread);
                work_.take_part(thread, self->scratch);
            }
            --inside_;
        }
    }

    // Returns the epoch of an open job that is not `seen` and seems to need this thread.
    uint64_t await_job(int thread, Worker& self, uint64_t seen) {
        for (;;) {
            const auto bedtime = Clock::now() + SPIN_TIME;
            uint64_t epoch = 0;
            for (int turn = 1; turn % 32 || Clock::now() < bedtime; ++turn) {
                epoch = epoch_;
                if (epoch != seen && epoch % 2 && thread < needed_.load(std::memory_order_relaxed)) return epoch;
                spin(false);
            }
            // A waker raises the epoch and then reads `asleep`; this is the reverse, so one of the two sees the other.
            std::unique_lock<std::mutex> lock(self.mutex);
            self.asleep = true;
            self.wake.wait(lock, [&] { return epoch_ > epoch + epoch % 2 && thread < needed_; });
            self.asleep = false;
        }
    }

    alignas(128) std::atomic<uint64_t> epoch_{0};  // odd while a job is open
    std::atomic<int> needed_{0};                   // threads; unlike work_, it may be read at any time
    std::atomic<const void*> context_{nullptr};
    const int cores_ = count_cores();
    Work work_{};
    alignas(128) std::atomic<int> inside_{0};
    Share callers_share_;
    std::vector<Share*> shares_{&callers_share_};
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

Buffer& spare_buffer() {
    thread_local Buffer buffer;
    return buffer;
}

bool& flushes_denormals() {
    thread_local bool flush = false;
    return flush;
}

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
    if (!own_scratch.reserve(job.scratch_bytes)) return OUT_OF_MEMORY;
    const double count = static_cast<double>(job.count);
    const int threads = static_cast<int>(std::min({1.0 * wanted_threads, count, job.nanoseconds / THREAD_SHARE}));
    const auto chunk = static_cast<int64_t>(std::min(count, 1 + count * CLAIM_SHARE / (job.nanoseconds + 1)));
    Work work{job, nullptr, 1, chunk, flushes_denormals()};
    if (Pool* pool = threads > 1 ? claim_pool() : nullptr) {
        work.threads = pool->prepare(threads, job.scratch_bytes);
        const Outcome outcome = pool->run(work);
        pool->busy = false;
        return outcome;
    }
    Share everything, *shares = &everything;
    work.shares = &shares;
    work.deal();
    return work.take_part(0, own_scratch);
}

}  // namespace dnnlx
