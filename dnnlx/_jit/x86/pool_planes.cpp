#include <cmath>

#include "pool_reducer.hpp"

namespace dnnlx {
namespace {

// Reduces each plane to one vector. A transposition then brings a vector's worth of planes side by side.
class PoolPlanesGenerator : public Reducer {
  public:
    PoolPlanesGenerator(Isa isa, const PoolPlanesSpec& spec)
        : Reducer(isa, spec.epilogue.sum_type, spec.kind), s(spec) {
        if (s.cells < vec.lanes) throw Unsupported();
        xor_(row, row);
        xor_(column, column);
        if (s.kind == ROUTES) prepare_keys();
        const auto run = [&](int count) { s.kind == ROUTES ? route(count) : planes(count); };
        repeat(s.n / vec.lanes, [&] { run(vec.lanes); });
        if (s.n % vec.lanes) run(static_cast<int>(s.n % vec.lanes));
    }

  private:
    // Fetches ahead of the vector `offset` bytes further, once for each cache line.
    void fetch_ahead(int64_t offset) {
        if (s.ahead && offset % 64 == 0) prefetcht0(ptr[src + offset + s.ahead]);
    }

    // Lane i of the result combines the lanes of the vector that `make(i)` returns, for i below `count`.
    Reg side_by_side(int count, const std::function<Reg(const Gpr&)>& make) {
        const RegExp made = local(vec.lanes * vector_bytes);
        {
            const Scope scope(*this);
            const Gpr i = gpr();
            xor_(i, i);
            repeat(count, [&] {
                const Reg one = make(i);
                imul(spare, i, vector_bytes);
                vec.store_bits(made + spare, one);
                inc(i);
            });
        }
        auto lines = vec.take(vec.lanes);
        Reg extra = reg();
        for (int i = 0; i < vec.lanes; ++i) vec.load_bits(lines[i], made + std::min(i, count - 1) * vector_bytes);
        vec.transpose(lines, extra);
        for (int half = vec.lanes / 2; half; half /= 2)
            for (int i = 0; i < half; ++i)
                s.kind == ROUTES ? greater_key(lines[i], lines[i], lines[i + half])
                                 : combine(lines[i], lines[i + half]);
        for (int i = 1; i < vec.lanes; ++i) release(lines[i]);
        release(extra);
        return lines[0];
    }

    // Emits `body(v, cells)` for the vectors of a plane: a few at a time, with `next(cells)` after each few.
    void for_vectors(const std::function<void(int, int)>& body, const std::function<void(int)>& next) {
        const auto some = [&](int cells) {
            for (int v = 0; v * vec.lanes < cells; ++v) body(v, std::min(cells - v * vec.lanes, vec.lanes));
            next(cells);
        };
        repeat(s.cells / (4 * vec.lanes), [&] { some(4 * vec.lanes); });
        some(s.cells % (4 * vec.lanes));
    }

    // Each lane keeps its first maximum. A plane's dy goes to the first place of the lanes that hold the greatest.
    // Places count down from the plane's size, so the first is the greatest.
    void route(int count) {
        const Scope scope(*this);
        const RegExp found = local(2 * vec.lanes * vector_bytes), best = local(vector_bytes);
        const Reg here = reg();
        std::vector<uint32_t> places(vec.lanes);
        for (int i = 0; i < vec.lanes; ++i) places[i] = static_cast<uint32_t>(s.cells + vec.lanes - i);
        const auto keep = [&](const Reg& r) { vec.store_bits(best, r), release(r); };
        keep(side_by_side(count, [&](const Gpr& i) {
            const Reg most = reg(), place = reg(), x = reg(), key = reg();
            vec.move(most, lowest_key());
            vec.move(here, constant(places));
            const auto search = [&](int v, int cells) {  // the last vector overlaps the one before
                fetch_ahead(v * vec.lanes * size_of(s.type));
                vec.load(x, src + ((v - 1) * vec.lanes + cells) * size_of(s.type), s.type, false);
                to_key(key, x);
                vec.sub(here, here, vec.int32(cells), true);
                take_greater(most, key, place, here);
            };
            for_vectors(search, [&](int cells) { advance(src, cells * size_of(s.type)); });
            imul(spare, i, 2 * vector_bytes);
            vec.store_bits(found + spare, most), vec.store_bits(found + spare + vector_bytes, place);
            return most;
        }));
        keep(side_by_side(count, [&](const Gpr& i) {
            const Reg first = reg(), place = reg();
            vec.broadcast_bits(first, best + i * 4);
            imul(spare, i, 2 * vector_bytes);
            vec.load_bits(place, found + spare + vector_bytes);
            where_equal(first, false, first, ptr[found + spare], place);
            return first;
        }));
        const Gpr place_at = gpr();
        lea(place_at, ptr[best]);
        if (s.cells % vec.lanes) vec.set_tail(static_cast<int>(s.cells % vec.lanes));
        repeat(count, [&] {
            const Reg place = reg(), dy = reg(), x = reg();
            mov(spare, arg(offsetof(PoolArgs, dy)));
            vec.broadcast(dy, spare + row * size_of(s.dy_type), s.dy_type, false);
            vec.broadcast_bits(place, place_at);
            vec.move(here, constant(places));
            Epilogue epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column);
            const auto store = [&](int v, int cells) {
                vec.add(place, place, vec.int32(vec.lanes), true);
                where_equal(x, false, here, place, dy);
                epilogue.store(x, 0, v * vec.lanes, cells < vec.lanes);
            };
            for_vectors(store, [&](int cells) { epilogue.advance(cells); });
            inc(row), add(place_at, 4);
        });
    }

    void planes(int count) {
        const Scope scope(*this);
        const auto make = [&](double scale) {
            if (scale != 1) advance(src, -count * s.cells * size_of(s.type));
            const Reg results = side_by_side(count, [&](const Gpr&) { return plane(scale); });
            const Scope inner(*this);
            const Reg divisor = reg();
            if (adds) {
                mov(spare, arg(offsetof(PoolArgs, lines)));
                vec.broadcast_double(divisor, spare + offsetof(PoolLine, divisor));
                vec.div(results, results, divisor);
            }
            return std::vector{results};
        };
        if (adds && s.cells % vec.lanes) vec.set_tail(static_cast<int>(s.cells % vec.lanes));
        const Reg results = (adds ? without_overflow(s.type, make) : make(1))[0];
        if (count < vec.lanes) vec.set_tail(count);
        Epilogue(*this, vec, s.epilogue, offsetof(PoolArgs, output), row, column)
            .store(results, 0, 0, count < vec.lanes);
        add(column, count);
    }

    Reg plane(double scale) {
        const Reg total = reg(), x = reg();
        const int64_t vectors = s.cells / vec.lanes, rest = s.cells % vec.lanes * size_of(s.type);
        vec.set(total, adds ? 0 : integer ? INT32_MIN : -HUGE_VAL, integer);
        repeat(vectors / s.sum_block, [&] { add_block(total, s.sum_block, scale); });
        if (vectors % s.sum_block) add_block(total, vectors % s.sum_block, scale);
        if (rest) {  // a maximum may see a cell twice
            fetch_ahead(0);
            vec.load(x, adds ? src + 0 : src + rest - vec.lanes * size_of(s.type), s.type, integer, adds);
            rescale(x, scale);
            combine(total, x);
            advance(src, rest);
        }
        return total;
    }

    void add_block(const Reg& total, int64_t vectors, double scale) {
        const Scope scope(*this);
        const auto partial = vec.take(static_cast<int>(std::min<int64_t>(vectors, 4)));
        const int chains = static_cast<int>(partial.size());
        const Reg x = reg();
        const auto take_in = [&](int count, bool first) {
            for (int v = 0; v < count; ++v) {
                fetch_ahead(v * vec.lanes * size_of(s.type));
                vec.load(first ? partial[v] : x, src + v * vec.lanes * size_of(s.type), s.type, integer);
                rescale(first ? partial[v] : x, scale);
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
