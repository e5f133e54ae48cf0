// The thread pool and the memory that its jobs use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dnnlx {

// Memory aligned to a cache line, and to huge pages when large. It only grows, and growing loses its contents.
class Buffer {
  public:
    Buffer() = default;
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { clear(); }

    bool reserve(size_t bytes);
    void clear();
    void swap(Buffer& other);
    char* data() const { return data_; }
    size_t size() const { return size_; }

  private:
    char* data_ = nullptr;
    size_t size_ = 0;
};

// A buffer that the calling thread keeps between calls.
Buffer& spare_buffer();

// A thread's scratch keeps its contents from one task to its next, unless the first 8 bytes have been zeroed.
using Task = void (*)(void* context, int64_t index, char* scratch);

struct Job {
    Task task;
    void* context;
    int64_t count;
    size_t scratch_bytes;  // for each thread
    double nanoseconds;    // an estimate for the whole job on one thread
    int (*interrupted)();  // if not null, asked now and then on the calling thread
};

enum Outcome { FINISHED, OUT_OF_MEMORY, INTERRUPTED, FORKED };

// Runs every task once. Out of memory means that none has run; forked, that this is a child made by `interrupted`.
Outcome run_job(const Job& job);

void set_thread_count(int count);
int thread_count();

// Whether the calling thread's jobs flush denormals to zero.
bool& flushes_denormals();

// Sets the floating-point mode that kernels need, and restores the caller's.
class FloatMode {
  public:
    explicit FloatMode(bool flush);
    ~FloatMode();

  private:
    uint64_t saved_;
};

}  // namespace dnnlx
