#include "dnnlx/correlate.hpp"

#include <algorithm>
#include <optional>

#include "lookahead.hpp"
#include "vec.hpp"

namespace dnnlx {
namespace {

constexpr int LONGEST_RUN = 8;

using Place = std::pair<int64_t, int64_t>;  // in A: bytes along the rows, and across them

// One vector of columns at a time. A run of B's pixels in a few rows waits in registers, so that each A is loaded once
// for all its taps.
class CorrelateGenerator : public Generator {
  public:
    CorrelateGenerator(Isa isa, const CorrelateSpec& spec) : Generator(isa), s(spec), vec(*this, s.sum_type == F64) {
        if (s.group > 1 && !broadcasts) prepare_members();
        const int spare_regs = free_regs() - s.bands * static_cast<int>(s.taps.size());
        if (s.a_type == BF16 && spare_regs > LONGEST_RUN) vec.hold_widening();
        xor_(column, column);
        vec.for_columns(column, arg(offsetof(CorrelateArgs, n)), s.ragged ? Vec::ANY_REST : 0, [&](bool tail) {
            const Tile sums{s.bands, static_cast<int>(s.taps.size()), tail, vec.take(s.bands * s.taps.size())};
            const Reg total = reg();
            for (const Reg& r : sums.regs) vec.zero(r);
            vec.zero(total);
            sum_rows(sums, total);
            add_to_memory(sums, total);
        });
    }

  private:
    void prepare_members() {
        if (vec.wide || s.group > vec.lanes) throw Unsupported();
        std::vector<uint32_t> firsts(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) firsts[i] = i & -s.group;
        vec.broadcast_bits(*(members = reg()), args + offsetof(CorrelateArgs, member));
        vec.add(*members, *members, constant(firsts), true);
    }

    Gpr at_column(size_t pointer, Type type, int repeats = 1) {
        const Gpr address = fetch(column);
        if (repeats > 1) shr(address, 1);
        imul(address, address, size_of(type));
        add(address, arg(pointer));
        return address;
    }

    void sum_rows(const Tile& sums, const Reg& total) {
        const Scope scope(*this);
        const Gpr a = at_column(offsetof(CorrelateArgs, a), s.a_type),
                  b = at_column(offsetof(CorrelateArgs, b), s.b_type, s.b_repeat);
        if (broadcasts) imul(spare, arg(offsetof(CorrelateArgs, member)), 4), add(a, spare);
        if (s.b_repeat > 1 && !sums.tail) vec.set_tail(vec.lanes / 2);
        const Gpr rows = fetch(arg(offsetof(CorrelateArgs, rows)));
        if (s.lines > 1) {
            Label few;
            const Label again = L();
            cmp(rows, s.lines), jl(few);
            sum_lines(sums, total, a, b, s.lines);
            sub(rows, s.lines), jmp(again);
            L(few);
        }
        repeat(rows, [&] { sum_lines(sums, total, a, b, 1); });
    }

    void sum_lines(const Tile& sums, const Reg& total, const Gpr& a, const Gpr& b, int lines) {
        const int length = std::min((free_regs() - 1) / lines, LONGEST_RUN);
        if (!length) throw Unsupported();
        for (int64_t first = 0; first < s.pixels;) {
            const int64_t runs = std::max<int64_t>(pixels_alike(first) / length, 1);
            const int count = static_cast<int>(std::min<int64_t>(length, s.pixels - first));
            repeat(runs, [&] { sum_run(sums, total, a, b, first, lines, count); });
            first += runs * count;
        }
        advance(a, lines * s.a_row_stride - s.pixels * s.a_pixel_stride);
        advance(b, lines * s.b_row_stride - s.pixels * s.b_pixel_stride);
    }

    // How many pixels from `first` on have the same taps.
    int64_t pixels_alike(int64_t first) const {
        int64_t end = s.pixels;
        for (const CorrelateTap& tap : s.taps)
            for (const int64_t change : {tap.low, tap.high})
                if (change > first) end = std::min(end, change);
        return end - first;
    }

    std::vector<Reg> load_b(const Gpr& b, int lines, int count, bool tail) {
        const auto lanes = vec.take(lines * count);
        for (int i = 0; i < lines * count; ++i)
            vec.load(lanes[i], b + i / count * s.b_row_stride + i % count * s.b_pixel_stride, s.b_type, false, tail);
        return lanes;
    }

    std::vector<Reg> load_repeated(const Gpr& b, int lines, int count, bool tail) {
        if (tail) set_tail(true);
        const auto lanes = load_b(b, lines, count, true);
        for (const Reg& r : lanes) vec.shuffle(r, r, [](int i) { return i / 2; });
        if (!tail) return lanes;
        // After an odd tail, the last element's twin would meet a zero, and turn Inf into NaN.
        const Scope scope(*this);
        set_tail(false);
        const Reg present = reg();
        vec.move(present, vec.int32(-1));
        vec.store_bits(ones, present);
        vec.load_bits(present, ones, true);
        for (const Reg& r : lanes) vandps(r, r, present);
        return lanes;
    }

    // To the columns that are left, or to the elements of B that they repeat.
    void set_tail(bool halved) {
        const Scope scope(*this);
        const Gpr left = fetch(arg(offsetof(CorrelateArgs, n)));
        sub(left, column);
        if (halved) inc(left), shr(left, 1);
        vec.set_tail(left);
    }

    void sum_run(const Tile& sums, const Reg& total, const Gpr& a, const Gpr& b, int64_t first, int lines, int count) {
        const Scope scope(*this);
        const int pixels = lines * count;
        const auto b_lanes =
            s.b_repeat > 1 ? load_repeated(b, lines, count, sums.tail) : load_b(b, lines, count, sums.tail);
        const Reg a_lanes = reg();
        std::map<Place, std::vector<std::pair<Reg, Reg>>> uses;  // the B that meets it, and their sum
        for (int i = 0; i < pixels; ++i) {
            const int line = i / count, p = i % count;
            for (int t = 0; t < sums.vectors; ++t) {
                const CorrelateTap& tap = s.taps[t];
                for (int band = 0; band < s.bands && tap.low <= first + p && first + p < tap.high; ++band) {
                    const Place place{p * s.a_pixel_stride + tap.offset,
                                      line * s.a_row_stride + band * s.a_band_stride};
                    uses[place].emplace_back(b_lanes[i], sums(band, t));
                }
            }
        }
        const int a_bytes = pixels * s.a_prefetch * vec.lanes * size_of(s.a_type);
        const int b_bytes = pixels * s.b_prefetch * vec.lanes / s.b_repeat * size_of(s.b_type);
        SpreadFetch ahead(*this, offsetof(CorrelateArgs, runs), s.run_bytes * pixels, uses.size());
        Prefetches next_a, next_b;
        for (int band = 0; band < s.a_prefetch_bands; ++band) next_a.add(a_ahead + band * s.a_band_stride, a_bytes);
        next_b.add(b_ahead, b_bytes);
        int step = 0;
        for (const auto& [place, users] : uses) {
            ahead.step();
            next_a.share(step, uses.size()).emit(*this);
            next_b.share(step++, uses.size()).emit(*this);
            const RegExp at = a + place.first + place.second;
            broadcasts ? vec.broadcast_bits(a_lanes, at) : vec.load(a_lanes, at, s.a_type, false, sums.tail);
            if (members) s.group > 4 ? vpermps(a_lanes, *members, a_lanes) : vpermilps(a_lanes, a_lanes, *members);
            for (const auto& [factor, sum] : users) vec.fma(sum, a_lanes, factor, sum);
        }
        for (int gap = 1; gap < pixels; gap *= 2)
            for (int p = 0; p + gap < pixels; p += 2 * gap) vec.add(b_lanes[p], b_lanes[p], b_lanes[p + gap]);
        vec.add(total, total, b_lanes[0]);
        advance(a, count * s.a_pixel_stride);
        advance(b, count * s.b_pixel_stride);
        advance(a_ahead, a_bytes);
        advance(b_ahead, b_bytes);
    }

    void add_to_memory(const Tile& sums, const Reg& total) {
        const auto add_to = [&](const RegExp& at, const Reg& sum) {
            vec.add(sum, sum, ptr[at]);
            vec.store_bits(at, sum);
        };
        const Gpr to = at_column(offsetof(CorrelateArgs, sums), s.sum_type);
        for (int band = 0; band < s.bands; ++band)
            for (int t = 0; t < sums.vectors; ++t)
                add_to(to + band * s.sum_band_stride + t * s.sum_tap_stride, sums(band, t));
        Label unwanted;
        cmp(arg(offsetof(CorrelateArgs, totals)), 0);
        je(unwanted);
        add_to(at_column(offsetof(CorrelateArgs, totals), s.sum_type), total);
        L(unwanted);
    }

    const CorrelateSpec& s;
    Vec vec;
    const bool broadcasts = s.group == vec.lanes && s.a_type == F32 && !vec.wide;  // a vector is one group
    std::optional<Reg> members;
    const RegExp ones = local(vector_bytes);
    const Gpr column = gpr();
    const Gpr a_ahead = fetch(arg(offsetof(CorrelateArgs, a_ahead))),
              b_ahead = fetch(arg(offsetof(CorrelateArgs, b_ahead)));
};

}  // namespace

template <>
Kernel generate(Isa isa, const CorrelateSpec& spec) {
    return run_generator<CorrelateGenerator>(isa, spec);
}

}  // namespace dnnlx
