// What the pooling generators share: how two cells become one.
#pragma once

#include "dnnlx/pool.hpp"
#include "epilogue.hpp"

namespace dnnlx {

class Reducer : public Generator {
  protected:
    Reducer(Isa isa, Type lane_type, bool adds)
        : Generator(isa), vec(*this, lane_type == F64), integer(lane_type == S32), adds(adds) {
        if (!adds && !integer && isa >= AVX512) vec.move(nan_fixes = reg(), vec.int32(0x33));
    }

    // A maximum is NaN if either is, and always the same NaN.
    void combine(const Reg& acc, const Reg& x) {
        if (adds) return vec.add(acc, acc, x);
        vec.max(acc, x, acc, integer);
        if (integer) return;
        if (isa >= AVX512) return vec.wide ? vfixupimmpd(acc, x, nan_fixes, 0) : vfixupimmps(acc, x, nan_fixes, 0);
        const Scope scope(*this);
        const Reg nan = reg();  // all ones, which is a NaN
        vec.wide ? vcmpunordpd(nan, x, x) : vcmpunordps(nan, x, x);
        vorps(acc, acc, nan);
    }

    Vec vec;
    const bool integer, adds;
    Reg nan_fixes;  // vfixupimm's table: a NaN gives the default NaN, and other values change nothing
};

}  // namespace dnnlx
