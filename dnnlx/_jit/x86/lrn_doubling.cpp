// Window sums in about log2(size) additions. Periods form one stream of vectors, with a gap of zeros after each. Level
// by level, the run of terms that ends at each element doubles or grows by one. Nothing is ever subtracted.
#include <algorithm>

#include "lrn.hpp"

namespace dnnlx {
namespace {

class DoublingGenerator : public Generator {
  public:
    DoublingGenerator(Isa isa, const LrnSpec& spec) : Generator(isa), s(spec), vec(*this, s.real == F64) {
        if (period % vec.lanes) vec.set_tail(static_cast<int>(period % vec.lanes));
        const int64_t size = s.before + 1 + s.after;
        for (int bit = 62 - __builtin_clzll(size); bit >= 0; --bit) {
            add_level((size >> (bit + 1)) * s.inner, &sums);
            if (size >> bit & 1) add_level(s.inner, &terms);
        }
        add_level(lag * vec.lanes - s.after * s.inner, nullptr);  // centres the windows
        xor_(place, place);
        const Label next = L();
        for (int64_t first = 0, count; first < total; first += count * block) {
            count = (total - first) / block;  // of blocks that are alike
            for (const int64_t end : {lag, period / vec.lanes, filled, lag + filled})
                if (first < end) count = std::min(count, (end - first) / block);
            count = std::max<int64_t>(count, 1);
            repeat(count, [&] { sum_block(first, static_cast<int>(std::min<int64_t>(block, total - first))); });
        }
        advance(src, (period - total * vec.lanes) * size_of(s.src_type));
        advance(dst, (period - total * vec.lanes) * size_of(s.real));
        sub(left, static_cast<uint32_t>(period));
        jg(next);
    }

  private:
    // sums = the addend + the last level's sums, `distance` elements earlier.
    struct Level {
        int64_t distance, depth;  // it looks `depth` vectors back
        const std::vector<Reg>* addend;
        std::vector<Reg> held;  // those vectors, or else they are in the ring
        RegExp ring;
        int64_t ring_bytes;
    };

    int64_t vectors(int64_t elements) const { return (elements + vec.lanes - 1) / vec.lanes; }

    void add_level(int64_t distance, const std::vector<Reg>* addend) {
        Level& level = levels.emplace_back(Level{distance, vectors(distance), addend, {}, {}, vector_bytes});
        if (level.depth <= 2 && level.depth <= free_regs()) {
            for (const Reg& r : level.held = vec.take(static_cast<int>(level.depth))) vec.zero(r);
            return;
        }
        while (level.ring_bytes < (level.depth + block) * vector_bytes) level.ring_bytes *= 2;
        level.ring = local(level.ring_bytes);
        vec.zero(shifted);
        xor_(place, place);
        repeat(level.depth, [&] {
            sub(place, vector_bytes);
            vec.store_bits(in_ring(level, 0), shifted);
        });
    }

    RegExp in_ring(const Level& level, int64_t v) {
        lea(spare, ptr[place + v * vector_bytes]);
        and_(spare, static_cast<uint32_t>(level.ring_bytes - 1));
        return level.ring + spare;
    }

    void sum_block(int64_t first, int n) {
        const int64_t elements = std::clamp<int64_t>(period - first * vec.lanes, 0, n * vec.lanes);
        fetch_ahead(*this, s, static_cast<double>(elements) / vec.lanes);
        for (int v = 0; v < n; ++v) {
            const RegExp at = src + v * vec.lanes * size_of(s.src_type);
            const bool present = first + v < filled;
            present ? vec.load(terms[v], at, s.src_type, false, (v + 1) * vec.lanes > elements) : vec.zero(terms[v]);
            if (present && s.squares) vec.mul(terms[v], terms[v], terms[v]);
        }
        for (const Level& level : levels) apply(level, &level == &levels[0] ? terms : sums, n);
        for (int v = 0; v < n; ++v)
            if (first + v >= lag && first + v < lag + filled) vec.store_bits(dst + (v - lag) * vector_bytes, sums[v]);
        add(src, n * vec.lanes * size_of(s.src_type));
        for (const Gpr& r : {dst, place}) add(r, n * vector_bytes);
    }

    // In place, so from the last vector to the first.
    void apply(const Level& level, const std::vector<Reg>& from, int n) {
        const int64_t depth = level.depth, kept = level.held.size(), lanes = depth * vec.lanes - level.distance;
        int64_t loaded = 0;
        const auto earlier = [&](int64_t v) {
            if (v >= 0 || kept) return v >= 0 ? from[v] : level.held[kept + v];
            if (v < loaded) vec.load_bits(room[v & 1], in_ring(level, loaded = v));
            return room[v & 1];
        };
        for (int i = 0; i < kept; ++i) vec.move(room[i], earlier(n - kept + i));
        for (int64_t v = std::max<int64_t>(n - depth, 0); !kept && v < n; ++v)
            vec.store_bits(in_ring(level, v), from[v]);
        for (int v = n - 1; v >= 0; --v) {
            const Reg high = earlier(v - depth + bool(lanes)), low = earlier(v - depth);
            if (lanes) vec.shift(shifted, low, high, static_cast<int>(lanes));
            const Reg& delayed = lanes ? shifted : low;
            if (!level.addend) {
                vec.move(sums[v], delayed);
            } else if (level.addend == &sums && &from == &sums && v % 2 == 0) {  // the multipliers would be idle
                vec.dot(vec.wide ? DOT_F64 : DOT_F32, sums[v], delayed, vec.real(1));
            } else {
                vec.add(sums[v], (level.addend == &sums ? from : terms)[v], delayed);
            }
        }
        for (int i = 0; i < kept; ++i) vec.move(level.held[i], room[i]);
    }

    const LrnSpec& s;
    Vec vec;
    // In vectors: a period, how far its sums lag behind its terms, and both with the gap.
    const int64_t period = s.length * s.inner, filled = vectors(period), lag = vectors(s.after * s.inner);
    const int64_t total = std::max(filled + lag, vectors(period + s.before * s.inner));
    const int block = static_cast<int>((total - 1) / ((total - 1) / s.vectors + 1) + 1);
    const std::vector<Reg> terms = vec.take(block), sums = vec.take(block), room = vec.take(2);
    const Reg shifted = reg();
    const Gpr src = fetch(arg(offsetof(LrnArgs, src))), dst = fetch(arg(offsetof(LrnArgs, arrays)));
    const Gpr left = fetch(arg(offsetof(LrnArgs, n))), place = gpr();  // in the stream, in bytes
    std::vector<Level> levels;
};

}  // namespace

Kernel generate_doubling(Isa isa, const LrnSpec& spec) { return run_generator<DoublingGenerator>(isa, spec); }

}  // namespace dnnlx
