// While a task computes, its kernels prefetch the next one's memory at an even pace, so that the two overlap.
#pragma once

namespace dnnlx {

constexpr int RUN_STEPS = 4;  // of brgemm, over which its rate of prefetching along a list is counted

// A run of memory that is needed soon. A list opens with an empty one, and its last is its own successor.
struct Run {
    const char *start, *end;
    Run* next;
};

}  // namespace dnnlx
