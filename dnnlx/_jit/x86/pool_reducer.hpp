// What the pooling generators share: how two cells become one.
#pragma once

#include "dnnlx/pool.hpp"
#include "epilogue.hpp"

namespace dnnlx {

class Reducer : public Generator {
  protected:
    Reducer(Isa isa, Type lane_type, bool adds)
        : Generator(isa), vec(*this, lane_type == F64), integer(lane_type == S32), adds(adds) {}

    void combine(const Reg& acc, const Reg& x) {
        adds ? vec.add(acc, acc, x) : integer ? vec.max(acc, acc, x, true) : vec.max_keeping_nan(acc, x);
    }

    // Fetches ahead of the vector `offset` bytes into a run, once for each cache line.
    void fetch_ahead(const RegExp& run, int64_t offset, int64_t ahead) {
        if (ahead && offset % 64 == 0) prefetcht0(ptr[run + offset + ahead]);
    }

    Vec vec;
    const bool integer, adds;
};

}  // namespace dnnlx
