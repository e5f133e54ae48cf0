#include "pool_blocks.hpp"

namespace dnnlx {
namespace {

// Maxima, averages and the shares of an average's gradient. A block first reduces its chunks over the line's taps.
class PoolGenerator : public PoolBlocks {
  public:
    PoolGenerator(Isa isa, const PoolSpec& spec) : PoolBlocks(isa, spec) {
        emit([&](Tile& results) {
            const auto make = [&](double scale) { return reduce(results, scale); };
            results.regs = s.kind == AVERAGES ? without_overflow(s.type, make) : make(1);
            if (results.tail && !s.vectors) vec.set_tail(b.sources.size() * width % vec.lanes);
            const Address offset = field(offsetof(PoolLine, dst));
            with_epilogue(pixel, &offset, [&](Epilogue& end) { end.store(results); });
        });
    }

  private:
    Regs reduce(Tile results, double scale) {
        Chunks chunks;
        std::map<int, int> last_use;
        for (int r = 0; r < results.rows * results.vectors; ++r)
            for (const Lanes& lanes : picks(r, b.sources, adds))
                for (const int c : chunks_of(lanes)) {
                    if (!chunks.count(c)) chunks[c] = reg();
                    last_use[c] = r;
                }
        s.kind == SHARES ? weigh_taps(chunks) : reduce_taps(chunks, scale);
        for (int r = 0; r < results.rows * results.vectors; ++r) {  // results take the registers of idle chunks
            reduce_row(results.regs.emplace_back(reg()), chunks, r);
            for (const auto& [c, chunk] : chunks)
                if (last_use[c] == r) release(chunk);
        }
        if (s.kind == AVERAGES) divide(results, scale);
        return results.regs;
    }

    double divisor_of(size_t element) const { return b.divisors[std::min(element / width, b.divisors.size() - 1)]; }

    void merge(const Reg& acc, const Reg& x) {
        s.packed != s.type ? vec.max_packed(acc, x, s.packed) : combine(acc, x);
    }

    void reduce_row(const Reg& to, const Chunks& chunks, int r) {
        const Scope scope(*this);
        const Reg x = reg();
        const auto taps = picks(r, b.sources, adds);
        if (taps.empty()) vec.zero(to);
        if (!taps.empty()) vec.move(to, pick(to, chunks, taps[0]));
        for (size_t t = 1; t < taps.size(); ++t) {
            const Scope inner(*this);
            const Reg one = pick(x, chunks, taps[t]);
            if (adds || integer || evex || t + 1 == taps.size()) {
                merge(to, one);
            } else {
                const Reg room = reg();
                raise_by_two(to, one, pick(room, chunks, taps[++t]), room);
            }
        }
    }

    void reduce_taps(const Chunks& chunks, double scale) {
        const Scope scope(*this);
        const Reg x = reg();
        const Gpr left = gpr();
        std::map<int, RegExp> totals;
        for (const auto& [c, chunk] : s.sum_block ? chunks : Chunks()) {
            vec.zero(x);
            vec.store_bits(totals[c] = local(vector_bytes), x);
            mov(left, s.sum_block);
        }
        for_taps([&](const Gpr& src, bool first) {
            for (const auto& [c, chunk] : chunks) {
                load_chunk(first ? chunk : x, src, c, counts);
                rescale(first ? chunk : x, scale);
                if (!first) counts ? vec.add(chunk, chunk, x, true) : merge(chunk, x);
            }
            if (first || !s.sum_block) return;
            Label unfinished;
            dec(left);
            jnz(unfinished);
            for (const auto& [c, total] : totals) {
                vec.add(x, chunks.at(c), ptr[total]);
                vec.store_bits(total, x);
                vec.zero(chunks.at(c));
            }
            mov(left, s.sum_block);
            L(unfinished);
        });
        for (const auto& [c, total] : totals) vec.add(chunks.at(c), chunks.at(c), ptr[total]);
        for (const auto& [c, chunk] : counts ? chunks : Chunks()) vcvtdq2ps(chunk, chunk);
    }

    void weigh_taps(const Chunks& chunks) {
        const Scope scope(*this);
        const Reg x = reg(), weight = reg();
        for (const auto& [c, chunk] : chunks) vec.zero(chunk);
        for_taps([&](const Gpr& src, bool) {
            vec.broadcast_double(weight, table);
            for (const auto& [c, chunk] : chunks) {
                load_chunk(x, src, c);
                vec.fma(chunk, x, weight, chunk);
            }
        });
        for (const auto& [c, chunk] : chunks)
            vec.mul(chunk, chunk, by_element(c, [&](int e) { return 1 / divisor_of(e); }));
    }

    void divide(const Tile& results, double scale) {
        const Scope scope(*this);
        const Reg taps = reg(), divisor = reg();
        vec.broadcast_double(taps, line + offsetof(PoolLine, divisor));
        for (int r = 0; r < results.rows * results.vectors; ++r) {
            bool same = r > 0;
            for (int e = r * vec.lanes; same && e < (r + 1) * vec.lanes; ++e)
                same = divisor_of(e) == divisor_of(e - vec.lanes);
            if (!same) vec.mul(divisor, taps, by_element(r, [&](int e) { return divisor_of(e); }));
            if (s.fills) add_padding(results, r, divisor, scale);
            vec.div(results.regs[r], results.regs[r], divisor);
        }
    }

    void add_padding(const Tile& results, int r, const Reg& divisor, double scale) {
        const Scope scope(*this);
        const Reg padded = reg(), fill = reg();
        const int v = r % results.vectors;
        vec.broadcast_double(padded, line + offsetof(PoolLine, cells));
        vec.mul(padded, padded, by_element(r, [&](size_t e) {
                    const size_t j = e / width;
                    return j < b.sources.size() ? b.sources[j].second - b.sources[j].first : 0;
                }));
        vec.sub(padded, divisor, padded);
        mov(spare, arg(offsetof(PoolArgs, fill)));
        s.vectors ? vec.load_bits(fill, spare + column * size_of(real) + v * vector_bytes, results.is_tail(v))
                  : vec.broadcast_bits(fill, spare);
        rescale(fill, scale);
        vec.fma(results.regs[r], fill, padded, results.regs[r]);
    }

    const bool counts = s.kind == AVERAGES && is_integer(s.type) && !vec.wide && !s.sum_block;  // taps add as int32
};

}  // namespace

template <>
Kernel generate(Isa isa, const PoolSpec& spec) {
    const bool plain =
        size_of(spec.type) == 4 && size_of(spec.epilogue.dst_type) == 4 && spec.epilogue.program.slots < 8;
    const int64_t row = std::max(spec.row.cells, spec.row.end) * spec.channels * size_of(spec.epilogue.sum_type);
    if (plain && !spec.vectors && row <= 32) isa = AVX2;  // mostly masked vectors are slower than narrow ones
    if (spec.kind != ROUTES) return run_generator<PoolGenerator>(isa, spec);
    return spec.by_columns ? generate_by_columns(isa, spec) : generate_by_windows(isa, spec);
}

}  // namespace dnnlx
