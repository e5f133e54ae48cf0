// Drives the thread pool alone. test_stress.py runs it, and .ci/thread-sanitizer does so under ThreadSanitizer.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "dnnlx/threads.hpp"

using namespace dnnlx;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

namespace {

void require(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "failed: %s\n", what);
    std::_Exit(1);
}

template <class Body>
Outcome run(int64_t count, size_t scratch_bytes, double nanoseconds, Body body, int (*interrupted)() = nullptr) {
    const Task task = [](void* context, int64_t i, char* scratch) { (*static_cast<Body*>(context))(i, scratch); };
    return run_job({task, &body, count, scratch_bytes, nanoseconds, interrupted});
}

// The counts are plain memory, so the sanitizer sees whether a job's end is ordered after all its tasks.
void run_random_jobs(unsigned seed, int jobs) {
    std::mt19937 random(seed);
    for (int job = 0; job < jobs; ++job) {
        if (random() % 16 == 0) set_thread_count(1 + random() % 24);
        if (random() % 256 == 0) std::this_thread::sleep_for(random() % 1000 * 1us);
        std::vector<int> runs(random() % 100, 0);
        const size_t bytes = 1 + random() % (job + 1);
        const auto task = [&](int64_t i, char* scratch) {
            std::memset(scratch, static_cast<int>(i), bytes);
            runs[i] += scratch[0] == i && scratch[bytes - 1] == i ? 1 : 100;
        };
        require(run(runs.size(), bytes, 1 << random() % 20, task) == FINISHED, "a job finishes");
        for (const int count : runs) require(count == 1, "each task runs once, on scratch of its own");
    }
}

void concurrent_callers() {
    std::vector<std::thread> callers;
    for (unsigned seed = 0; seed < 4; ++seed) callers.emplace_back(run_random_jobs, seed, 5000);
    for (auto& caller : callers) caller.join();
}

// Each task waits for all the others to start, so one worker that sleeps on stalls the job. The pauses between jobs
// lie around the time at which workers go to sleep.
void no_lost_wake_up() {
    std::mt19937 random(0);
    for (int job = 0; job < 600; ++job) {
        const int threads = job % 8 ? 2 + random() % 2 : 2 + random() % 24;
        set_thread_count(threads);
        std::atomic<int> started{0};
        const auto deadline = Clock::now() + 30s;
        run(threads, 0, 1e9, [&](int64_t, char*) {
            for (++started; started < threads; std::this_thread::sleep_for(10us))
                require(Clock::now() < deadline, "every worker wakes");
        });
        std::this_thread::sleep_for((350 + random() % 250) * 1us);
    }
}

void interruption() {
    for (const int threads : {1, 5}) {
        set_thread_count(threads);
        std::atomic<int> running{0};
        const auto task = [&](int64_t, char*) { ++running, std::this_thread::sleep_for(1ms), --running; };
        require(run(1'000'000, 0, 1e12, task, [] { return 1; }) == INTERRUPTED, "a long job can be interrupted");
        require(running == 0, "no task outlives its job");
    }
}

void too_much_scratch() {
    const auto task = [](int64_t, char*) { require(false, "no task runs without its scratch"); };
    require(run(8, size_t{1} << 60, 1e9, task) == OUT_OF_MEMORY, "a lack of memory is reported");
}

}  // namespace

int main() {
    run_random_jobs(99, 10000);
    concurrent_callers();
    no_lost_wake_up();
    interruption();
    too_much_scratch();
    std::puts("passed");
}
