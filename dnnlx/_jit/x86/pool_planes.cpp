#include <cmath>

#include "pool_reducer.hpp"

namespace dnnlx {
namespace {

// Reduces each plane to one vector. A transposition then brings a vector's worth of planes side by side.
class PoolPlanesGenerator : public Reducer {
  public:
    PoolPlanesGenerator(Isa isa, const PoolPlanesSpec& spec)
        : Reducer(isa, spec.epilogue.sum_type, spec.average), s(spec) {
        if (s.cells < vec.lanes) throw Unsupported();
        xor_(row, row);
        xor_(column, column);
        repeat(s.n / vec.lanes, [&] { planes(vec.lanes); });
        if (s.n % vec.lanes) planes(static_cast<int>(s.n % vec.lanes));
    }

  private:
    // Fetches ahead of the vector `offset` bytes further, once for each cache line.
    void fetch_ahead(int64_t offset) {
        if (s.ahead && offset % 64 == 0) prefetcht0(ptr[src + offset + s.ahead]);
    }

    void planes(int count) {
        const Scope scope(*this);
        const RegExp reduced = local(vec.lanes * vector_bytes);
        const Gpr next = gpr();
        if (adds && s.cells % vec.lanes) vec.set_tail(static_cast<int>(s.cells % vec.lanes));
        lea(next, ptr[reduced]);
        repeat(count, [&] {
            plane(next);
            add(next, vector_bytes);
        });
        auto lines = vec.take(vec.lanes);
        Reg extra = reg();
        for (int i = 0; i < vec.lanes; ++i) vec.load_bits(lines[i], reduced + std::min(i, count - 1) * vector_bytes);
        vec.transpose(lines, extra);
        for (int half = vec.lanes / 2; half; half /= 2)
            for (int i = 0; i < half; ++i) combine(lines[i], lines[i + half]);
        for (int i = 1; i < vec.lanes; ++i) release(lines[i]);
        if (adds) {
            mov(spare, arg(offsetof(PoolArgs, lines)));
            vec.broadcast_double(extra, spare + offsetof(PoolLine, divisor));
            vec.div(lines[0], lines[0], extra);
        }
        if (count < vec.lanes) vec.set_tail(count);
        Epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column)
            .store(lines[0], 0, 0, count < vec.lanes);
        add(column, count);
    }

    void plane(const Gpr& result) {
        const Scope scope(*this);
        const Reg total = reg(), x = reg();
        const int64_t vectors = s.cells / vec.lanes, rest = s.cells % vec.lanes * size_of(s.type);
        vec.set(total, adds ? 0 : integer ? INT32_MIN : -HUGE_VAL, integer);
        repeat(vectors / s.sum_block, [&] { add_block(total, s.sum_block); });
        if (vectors % s.sum_block) add_block(total, vectors % s.sum_block);
        if (rest) {  // a maximum may see a cell twice
            fetch_ahead(0);
            vec.load(x, adds ? src + 0 : src + rest - vec.lanes * size_of(s.type), s.type, integer, adds);
            combine(total, x);
            advance(src, rest);
        }
        vec.store_bits(result, total);
    }

    void add_block(const Reg& total, int64_t vectors) {
        const Scope scope(*this);
        const auto partial = vec.take(static_cast<int>(std::min<int64_t>(vectors, 4)));
        const int chains = static_cast<int>(partial.size());
        const Reg x = reg();
        const auto take_in = [&](int count, bool first) {
            for (int v = 0; v < count; ++v) {
                fetch_ahead(v * vec.lanes * size_of(s.type));
                vec.load(first ? partial[v] : x, src + v * vec.lanes * size_of(s.type), s.type, integer);
                if (!first) combine(partial[v], x);
            }
            advance(src, count * vec.lanes * size_of(s.type));
        };
        take_in(chains, true);
        repeat(vectors / chains - 1, [&] { take_in(chains, false); });
        take_in(static_cast<int>(vectors % chains), false);
        for (const Reg& r : partial) combine(total, r);
    }

    const PoolPlanesSpec& s;
    const Gpr src = fetch(arg(offsetof(PoolArgs, src))), row = gpr(), column = gpr();
};

}  // namespace

template <>
Kernel generate(Isa isa, const PoolPlanesSpec& spec) {
    return run_generator<PoolPlanesGenerator>(isa, spec);
}

}  // namespace dnnlx
