// What the pooling generators share: how two cells become one, and how the first maximum is found.
#pragma once

#include <cmath>

#include "dnnlx/pool.hpp"
#include "epilogue.hpp"

namespace dnnlx {

class Reducer : public Generator {
  protected:
    Reducer(Isa isa, Type lane_type, Pooling kind)
        : Generator(isa), vec(*this, lane_type == F64), integer(lane_type == S32), adds(kind != MAXIMA) {
        if (!adds && !integer) prepare_maxima();
    }

    void prepare_maxima() {
        if (evex) vec.move(fixes = reg(), vec.int32(0x33));  // NaN gives the default NaN
    }

    void combine(const Reg& acc, const Reg& x) { adds ? vec.add(acc, acc, x) : raise(acc, x); }

    // A maximum is NaN if either is, and always the same NaN. Its bits change only if x is greater, or the first NaN.
    void raise(const Reg& acc, const Reg& x) { maximum(acc, acc, x); }
    void open_maximum(const Reg& acc, const Reg& x) { maximum(acc, vec.real(-HUGE_VAL), x); }

    void maximum(const Reg& acc, const Vec::Source& before, const Reg& x) {
        vec.max(acc, x, before, integer);
        if (integer) return;
        if (evex) return vec.wide ? vfixupimmpd(acc, x, fixes, 0) : vfixupimmps(acc, x, fixes, 0);
        const Scope scope(*this);
        const Reg nan = reg();  // all ones, which is a NaN
        vec.wide ? vcmpunordpd(nan, x, x) : vcmpunordps(nan, x, x);
        vorps(acc, acc, nan);
    }

    // For floats with AVX2, where one comparison finds a NaN in either. `room` may be y.
    void raise_by_two(const Reg& acc, const Reg& x, const Reg& y, const Reg& room) {
        vec.max(acc, x, acc), vec.max(acc, y, acc);
        vec.wide ? vcmpunordpd(room, x, y) : vcmpunordps(room, x, y);
        vorps(acc, acc, room);
    }

    // As `raise`; where that changes the maximum, `place` becomes `here`.
    void raise(const Reg& acc, const Reg& x, const Reg& place, const Vec::Source& here) {
        const Scope scope(*this);
        const Reg before = reg();
        vec.move(before, acc);
        raise(acc, x);
        if (evex) {
            vec.wide ? vpcmpq(k2, before, acc, 4) : vpcmpd(k2, before, acc, 4);  // not equal
            return vec.wide ? vpblendmq(place | k2, place, here) : vpblendmd(place | k2, place, here);
        }
        const Reg other = here.isMEM() ? reg() : static_cast<const Reg&>(here);
        vec.wide ? vpcmpeqq(before, before, acc) : vpcmpeqd(before, before, acc);
        vec.move(other, here);
        vblendvps(place, other, place, before);
    }

    void rescale(const Reg& x, double scale) {
        if (scale != 1) vec.mul(x, x, vec.real(scale));
    }

    // `average(scale)` makes averages of cells times `scale`, in the same registers each time. Those that are not
    // finite are made again of cells so small that no sum overflows.
    std::vector<Reg> without_overflow(Type type, const std::function<std::vector<Reg>(double)>& average) {
        const auto results = average(1);
        if (vec.wide || type != F32) return results;
        const Scope scope(*this);
        const RegExp plain = local(results.size() * vector_bytes);
        Label done;
        Reg x = reg();
        for (size_t i = 1; i < results.size(); ++i) vec.add(x, i > 1 ? x : results[0], results[i]);
        const Reg total = results.size() > 1 ? x : results[0];
        vec.sub(x, total, total);  // 0, or else NaN
        evex ? (vptestmd(k2, x, x), kortestw(k2, k2)) : vptest(x, x);
        jz(done);
        release(x);
        for (size_t i = 0; i < results.size(); ++i)
            vec.store_bits(plain + i * vector_bytes, results[i]), release(results[i]);
        average(0x1p-64);
        const Reg first = reg(), difference = reg();
        for (size_t i = 0; i < results.size(); ++i) {
            vec.load_bits(first, plain + i * vector_bytes);
            vec.sub(difference, first, first);
            rescale(results[i], 0x1p64);
            vec.select(results[i], difference, Vec::UNORDERED, difference, results[i], first);
        }
        L(done);
        return results;
    }

    // A key is an integer that is ordered as the float is. Both zeros have one key, and every NaN has the greatest.
    void prepare_keys() {
        vec.move(top_key = reg(), vec.wide ? constant({~0u, INT32_MAX}) : vec.int32(INT32_MAX));
        if (evex)
            vec.move(fixes = reg(), vec.int32(0x11111800));  // NaN leaves the target, a zero gives +0, others stay
    }

    // Overwrites x.
    void to_key(const Reg& key, const Reg& x) {
        if (evex) {
            vec.move(key, top_key);
            vec.wide ? vfixupimmpd(key, x, fixes, 0) : vfixupimmps(key, x, fixes, 0);
            vec.wide ? vpsraq(x, key, 63) : vpsrad(x, key, 31);
            return vpternlogd(key, x, top_key, 0x78);  // key ^ (x & top_key)
        }
        vec.add(x, x, vec.int32(0));  // flushes denormals, if that is asked for
        vec.wide ? vcmpunordpd(key, x, x) : vcmpunordps(key, x, x);
        vorps(key, key, x);
        vandps(key, key, top_key);
        vec.wide ? vcmplt_oqpd(x, x, vec.int32(0)) : vcmplt_oqps(x, x, vec.int32(0));
        vxorps(key, key, x);
    }

    // The same for what `raise` has made, whose NaN with AVX2 is all ones.
    void maximum_to_key(const Reg& key, const Reg& x) {
        if (evex || vec.wide) return to_key(key, x);
        vandps(key, x, top_key);
        vec.add(x, x, vec.int32(2), true);  // changes the sign of that NaN alone
        vpsignd(key, key, x);
    }

    Address lowest_key() { return vec.int32(INT32_MIN); }

    // Of 32 bits: most = max(most, key), and where that changes it, `place` becomes `here`.
    void take_greater(const Reg& most, const Reg& key, const Reg& place, const Reg& here) {
        const Scope scope(*this);
        const Reg greater = reg();
        evex ? vpcmpgtd(k2, key, most) : vpcmpgtd(greater, key, most);
        evex ? vmovaps(place | k2, here) : vblendvps(place, place, here, greater);
        greater_key(most, most, key);
    }

    // to = max(a, b)
    void greater_key(const Reg& to, const Reg& a, const Vec::Source& b) {
        if (!vec.wide) return vpmaxsd(to, a, b);
        if (evex) return vpmaxsq(to, a, b);
        const Scope scope(*this);
        const Reg keeps = reg(), other = b.isMEM() ? reg() : static_cast<const Reg&>(b);
        vec.move(other, b);
        vpcmpgtq(keeps, a, other);
        vblendvps(to, other, a, keeps);
    }

    // In the lanes where the bits of a and b are equal, x is added to `to`, or else is moved to it and zero elsewhere.
    void where_equal(const Reg& to, bool add, const Reg& a, const Vec::Source& b, const Vec::Source& x) {
        if (evex) {
            vec.wide ? vpcmpeqq(k2, a, b) : vpcmpeqd(k2, a, b);
            return add ? vec.add(to | k2, to, x) : vec.wide ? vmovapd(to | k2 | T_z, x) : vmovaps(to | k2 | T_z, x);
        }
        const Scope scope(*this);
        const Reg equal = add ? reg() : to;
        vec.wide ? vpcmpeqq(equal, a, b) : vpcmpeqd(equal, a, b);
        vandps(equal, equal, x);
        if (add) vec.add(to, to, equal);
    }

    Vec vec;
    const bool integer, adds, evex = isa >= AVX512;
    Reg fixes, top_key;  // the first is vfixupimm's table
};

}  // namespace dnnlx
