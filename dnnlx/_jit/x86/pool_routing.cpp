// The gradient of a maximum: finds each window's place, and then routes dy to it.
#include "pool_blocks.hpp"

namespace dnnlx {
namespace {

// Operations that read or write a mask are the scarce ones, so each comparison steers only one other.
class RoutingGenerator : public PoolBlocks {
  public:
    RoutingGenerator(Isa isa, const PoolSpec& spec) : PoolBlocks(isa, spec) {
        emit([&](Tile& results) { s.kind == PLACES ? locate(results) : route(results); });
    }

  private:
    // Each chunk keeps the first tap that holds its maximum; a window's place is the least of those that hold its own.
    void locate(Tile& results) {
        const Chunks maxima = take_chunks(results), places = take_chunks(results);
        locate_in_columns(maxima, places);
        along_row(results, {maxima, places}, [&](int r, const Reg& to) {
            const auto taps = picks(r);
            if (taps.size() == 1) return vec.move(to, pick(to, places, taps[0]));
            const Reg best = reg();
            reduce_row(best, maxima, r);
            const Reg x = reg(), other = reg();
            vec.move(to, vec.int32(-1));
            for (const Lanes& lanes : taps) {
                const Reg place = pick(other, places, lanes);
                compare(x, pick(x, maxima, lanes), best);
                if (evex) {
                    vec.wide ? vpminuq(to | k2, to, place) : vpminud(to | k2, to, place);
                } else {
                    vpminud(other, to, place);
                    vblendvps(to, to, other, x);
                }
            }
        });
    }

    // Leaves maxima whose bits are equal if their values are: `combine` makes but one NaN, and adding 0 removes -0.
    void locate_in_columns(const Chunks& maxima, const Chunks& places) {
        const Scope scope(*this);
        const Reg x = reg(), here = reg(), before = reg();
        const Gpr place = fetch(field(offsetof(PoolLine, place)));
        add(place, source);
        const auto take_tap = [&](const Gpr& src, bool first) {
            broadcast(here, place);
            for (const auto& [c, most] : maxima) {
                const Reg& at = places.at(c);
                load_chunk(x, src, c, s.pitch, s.type);
                vec.move(first ? most : before, first ? x : most);
                combine(most, x);
                if (first) vec.move(at, here);
                if (first) continue;
                compare(before, before, most);
                if (!evex) vblendvps(at, here, at, before);
                if (evex) vec.wide ? vpblendmq(at | k2, here, at) : vpblendmd(at | k2, here, at);
            }
        };
        for_taps(take_tap, place, 1);
        vec.zero(x);
        for (const auto& [c, at] : places) {
            vec.add(at, at, by_element(c, [&](int e) { return e / width; }, true), true);
            vec.add(maxima.at(c), maxima.at(c), x);
        }
    }

    // Windows that lie above one another and have their places in this row all have the same one. So each chunk sums
    // their gradients, and only then is it spread along the row.
    void route(Tile& results) {
        const Chunks sums = take_chunks(results), places = take_chunks(results);
        sum_in_columns(sums, places);
        along_row(results, {sums, places}, [&](int r, const Reg& to) {
            const Reg x = reg(), other = reg();
            vec.zero(to);
            for (Lanes& lanes : picks(r)) {
                const auto cell = [&](int e) { return lanes[e % vec.lanes] < 0 ? INT32_MIN : e / width; };
                const Address cells = by_element(r, cell, true);
                std::replace(lanes.begin(), lanes.end(), ABSENT, UNUSED);
                const Reg amount = pick(other, sums, lanes);
                compare(x, pick(x, places, lanes), cells);
                add_where(x, to, amount);
            }
        });
    }

    // Places count from the block's first cell. As unsigned numbers, those within the block are the least.
    void sum_in_columns(const Chunks& sums, const Chunks& places) {
        const Scope scope(*this);
        const Reg origin = reg(), dy = reg(), place = reg(), last = reg();
        const Gpr at = corner(offsetof(PoolArgs, places), offsetof(PoolLine, places), s.channels, real);
        const bool alone = !s.strides[0] && !s.strides[1] && !s.strides[2];
        mov(spare, field(offsetof(PoolLine, place)));
        lea(spare, ptr[spare + pixel + static_cast<int>(s.row.first)]);
        broadcast(origin, spare);
        vec.move(last, vec.int32(b.sources.size() - 1));
        for (const auto& [c, sum] : sums) vec.zero(sum);
        const auto take_tap = [&](const Gpr& src, bool first) {
            for (const auto& [c, sum] : sums) {
                const Reg &least = places.at(c), &own = first ? least : place;
                load_chunk(own, at, c, s.channels, real);
                vec.sub(own, own, origin, true);
                load_chunk(alone ? sum : dy, src, c, s.pitch, s.type);
                if (alone) continue;
                if (!first) vpminud(least, least, own);
                const Scope inner(*this);
                const Reg within = evex ? Reg() : reg();
                if (evex) {
                    vec.wide ? vpcmpuq(k2, own, last, AT_MOST) : vpcmpud(k2, own, last, AT_MOST);
                } else {
                    vpminud(within, own, last);
                    vpcmpeqd(within, within, own);
                }
                add_where(within, sum, dy);
            }
        };
        for_taps(take_tap, at, size_of(real));
    }

    void broadcast(const Reg& to, const Gpr& place) {
        if (evex) return vpbroadcastd(to, place.cvt32());
        vmovd(Xbyak::Xmm(to.getIdx()), place.cvt32());
        vpbroadcastd(to, Xbyak::Xmm(to.getIdx()));
    }

    // Marks the lanes whose bits are equal: in `to`, or with AVX-512 in k2.
    void compare(const Reg& to, const Reg& a, const Vec::Source& b) {
        if (evex) return vec.wide ? vpcmpeqq(k2, a, b) : vpcmpeqd(k2, a, b);
        vec.wide ? vpcmpeqq(to, a, b) : vpcmpeqd(to, a, b);
    }

    // acc += x in the marked lanes. Overwrites `marks`.
    void add_where(const Reg& marks, const Reg& acc, const Reg& x) {
        if (evex) return vec.add(acc | k2, acc, x);
        vandps(marks, marks, x);
        vec.add(acc, acc, marks);
    }

    static constexpr int AT_MOST = 2;
    const bool evex = isa >= AVX512;
};

}  // namespace

Kernel generate_routing(Isa isa, const PoolSpec& spec) { return run_generator<RoutingGenerator>(isa, spec); }

}  // namespace dnnlx
