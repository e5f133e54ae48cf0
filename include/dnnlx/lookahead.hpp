// While a task computes, its kernels prefetch the next one's memory at an even pace, so that the two overlap.
#pragma once

namespace dnnlx {

// A run of memory that is needed soon. The last of a list is its own successor.
struct Run {
    const char *start, *end;
    const Run* next;
};

}  // namespace dnnlx
