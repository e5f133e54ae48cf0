#include <array>
#include <cstring>
#include <set>

#include "pool_reducer.hpp"

namespace dnnlx {
namespace {

constexpr int ABSENT = -1, UNUSED = -2;  // in place of a lane's source: it must be 0, or may be anything

// Neighbouring results, with their sources counted from the first. Blocks that are equal share their code.
struct Block {
    std::vector<PoolRow::Range> sources;
    std::vector<int64_t> divisors;  // of each result, or for SHARES of each source
    int64_t readable = 0;           // elements, if pixels are packed into the lanes

    bool operator==(const Block& b) const {
        return sources == b.sources && divisors == b.divisors && readable == b.readable;
    }
};

// A block first reduces whole vectors of the source ("chunks") over the line's taps, and then picks each result's
// sources out of them. Element e of either is channel e % width of pixel e / width.
class PoolGenerator : public Reducer {
  public:
    PoolGenerator(Isa isa, const PoolSpec& spec)
        : Reducer(isa, spec.epilogue.sum_type, spec.kind != MAXIMA && spec.kind != PLACES), s(spec) {
        const Label next_slice = L();
        mov(line, arg(offsetof(PoolArgs, lines)));
        const Label next_line = L();
        row_of_blocks();
        add(line, sizeof(PoolLine));
        cmp(line, arg(offsetof(PoolArgs, end)));
        jb(next_line);
        advance(arg(offsetof(PoolArgs, src)), s.strides[3] * size_of(s.type));
        advance(arg(offsetof(PoolArgs, places)), s.place_strides[3] * size_of(real));
        advance(arg(offsetof(PoolArgs, output.offset)), s.dst_slice_stride);
        dec(arg(offsetof(PoolArgs, slices)));
        jnz(next_slice);
    }

  private:
    using Chunks = std::map<int, Reg>;
    using Lanes = std::vector<int>;

    Address field(size_t offset) const { return qword[line + offset]; }

    // Returns the block's first source.
    int64_t describe(int64_t first, Block& block) const {
        const int64_t origin = s.sources(first).first;
        int64_t span = 0;
        block = {};
        for (int64_t result = first; result < std::min(first + s.pixels, s.row.end); ++result) {
            const auto [low, high] = s.sources(result);
            block.sources.emplace_back(low - origin, high - origin);
            span = high - origin;
            if (s.kind == AVERAGES) block.divisors.push_back(s.row.divisor(result));
        }
        for (int64_t j = 0; s.kind == SHARES && j < span; ++j) block.divisors.push_back(s.row.divisor(origin + j));
        const int64_t left = ((s.backward() ? s.row.windows : s.row.cells) - origin) * s.channels;
        if (!s.vectors) block.readable = std::min(left, (span * s.channels + vec.lanes - 1) / vec.lanes * vec.lanes);
        return origin;
    }

    void row_of_blocks() {
        for (int64_t first = s.row.first, count; first < s.row.end; first += count * s.pixels) {
            Block next;
            const int64_t origin = describe(first, b);
            int64_t step = 0;
            for (count = 1; first + count * s.pixels < s.row.end; ++count) {
                const int64_t distance = describe(first + count * s.pixels, next) - origin;
                if (!(next == b) || (count > 1 && distance != count * step)) break;
                step = distance / count;
            }
            const int64_t after = first + count * s.pixels;
            consumed = count > 1 ? step : after < s.row.end ? s.sources(after).first - origin : b.sources.back().second;
            mov(source, origin);
            mov(pixel, first - s.row.first);
            repeat(count, [&] {
                const int64_t most = s.vectors ? s.vectors * vec.lanes : s.channels;
                xor_(column, column);
                repeat(s.channels / most, [&] {
                    block(static_cast<int>(most));
                    add(column, static_cast<int>(most));
                });
                if (s.channels % most) block(static_cast<int>(s.channels % most));
                advance(source, step);
                add(pixel, s.pixels);
            });
        }
    }

    void block(int channels) {
        const Scope scope(*this);
        const int pixels = static_cast<int>(b.sources.size()), columns = s.vectors ? channels : pixels * channels;
        const int rows = s.vectors ? pixels : 1, vectors = (columns + vec.lanes - 1) / vec.lanes;
        const Tile results{rows, vectors, columns % vec.lanes != 0, vec.take(rows * vectors)};
        block_channels = channels;
        width = s.vectors ? vectors * vec.lanes : channels;
        tail = static_cast<int>((s.vectors ? channels : b.readable) % vec.lanes);
        if (tail) vec.set_tail(tail);
        if (s.backward()) {
            Label none;
            for (const Reg& r : results.regs) vec.zero(r);
            cmp(field(offsetof(PoolLine, taps)), 0);
            je(none);
            s.kind == ROUTES ? route(results.regs) : reduce(results.regs);
            L(none);
        } else {
            s.kind == PLACES ? locate(results.regs) : reduce(results.regs);
        }
        if (results.tail) vec.set_tail(columns % vec.lanes);
        if (s.kind == AVERAGES) divide(results);
        Label unaligned, done;
        if (s.epilogue.stream) {
            test(arg(offsetof(PoolArgs, output.dst)), 63);
            jnz(unaligned);
            store(results, s.epilogue);
            jmp(done);
        }
        L(unaligned);
        EpilogueDesc cached = s.epilogue;
        cached.stream = false;
        store(results, cached);
        L(done);
    }

    void store(const Tile& results, const EpilogueDesc& desc) {
        const Scope scope(*this);
        Epilogue epilogue(*this, vec, desc, offsetof(PoolArgs, output), pixel, column);
        add(epilogue.offset, field(offsetof(PoolLine, dst)));
        if (s.ahead && s.kind != PLACES) epilogue.prefetch(results.rows, results.vectors * vec.lanes, 2048);
        epilogue.store(results);
    }

    // For each tap along the row, the element that each lane of result vector r takes.
    std::vector<Lanes> picks(int r) const {
        std::vector<Lanes> taps;
        for (bool more = true; more;) {
            Lanes lanes(vec.lanes, UNUSED);
            more = false;
            for (int i = 0, e = r * vec.lanes; i < vec.lanes && e / width < static_cast<int>(b.sources.size());
                 ++i, ++e) {
                const auto [low, high] = b.sources[e / width];
                const int64_t from = low + static_cast<int64_t>(taps.size());  // a maximum may see a cell twice
                lanes[i] = from >= high && adds ? ABSENT : std::min(from, high - 1) * width + e % width;
                more |= from < high;
            }
            if (more) taps.push_back(lanes);
        }
        return taps;
    }

    Chunks take_chunks(size_t results) {
        Chunks chunks;
        for (size_t r = 0; r < results; ++r)
            for (const Lanes& lanes : picks(static_cast<int>(r)))
                for (const int e : lanes)
                    if (e >= 0 && !chunks.count(e / vec.lanes)) chunks[e / vec.lanes] = reg();
        return chunks;
    }

    // Returns `to`, or the chunk that already holds these lanes.
    Reg pick(const Reg& to, const Chunks& chunks, const Lanes& lanes) {
        std::set<int> used;
        bool adjacent = lanes[0] >= 0, zeros = false;
        for (int i = 0; i < vec.lanes; ++i) {
            if (lanes[i] >= 0) used.insert(lanes[i] / vec.lanes);
            adjacent &= lanes[i] == lanes[0] + i || lanes[i] == UNUSED;
            zeros |= lanes[i] == ABSENT;
        }
        const Reg &low = chunks.at(*used.begin()), &high = chunks.at(*used.rbegin());
        if (adjacent && !zeros) {
            if (lanes[0] % vec.lanes == 0) return low;
            vec.shift(to, low, high, lanes[0] % vec.lanes);
        } else if (isa >= AVX512 && used.size() <= 2 && !vec.wide) {
            std::vector<uint32_t> order;
            uint32_t present = 0;
            for (const int e : lanes) {
                present |= (e != ABSENT) << order.size();
                order.push_back((e & 15) + 16 * (e / 16 == *used.rbegin()));
            }
            if (zeros) kmovw(k2, constant({present}));
            vec.move(to, constant(order));
            vpermi2ps(zeros ? to | k2 | T_z : to, low, high);
        } else {
            if (zeros) vec.zero(to);
            for (const int c : used) {
                const int others = zeros || c != *used.begin() ? -1 : 0;
                Lanes within;
                for (const int e : lanes) within.push_back(e >= 0 && e / vec.lanes == c ? e % vec.lanes : others);
                vec.permute(to, chunks.at(c), within);
            }
        }
        return to;
    }

    // A constant with value(pixel) in each lane of vector v, as a float or as an integer in each 32 bits.
    Address by_pixel(int v, const std::function<double(size_t)>& value, bool whole = false) {
        std::vector<uint32_t> words(vector_bytes / 4);
        for (int i = 0; i < vec.lanes; ++i) {
            const double number = value((v * vec.lanes + i) / width);
            const float single = static_cast<float>(number);
            vec.wide ? std::memcpy(&words[2 * i], &number, 8) : std::memcpy(&words[i], &single, 4);
            if (whole) std::fill_n(&words[i << vec.wide], 1 + vec.wide, static_cast<uint32_t>(number));
        }
        return constant(words);
    }

    double divisor_of(size_t pixel) const { return b.divisors[std::min(pixel, b.divisors.size() - 1)]; }

    // The block's first element at the line's first tap, in the array whose pointer is the argument at `array`.
    Gpr corner(size_t array, size_t offset, int64_t pitch, Type type) {
        const Gpr at = gpr();
        mov(at, pitch);
        imul(at, source);
        add(at, column);
        add(at, field(offset));
        mov(spare, arg(array));
        lea(at, ptr[spare + at * size_of(type)]);
        return at;
    }

    void load_chunk(const Reg& to, const Gpr& at, int c, int64_t pitch, Type type) {
        const int e = c * vec.lanes;
        const RegExp run = at + (s.vectors ? e / width * pitch * size_of(type) : 0);
        const int64_t offset = (s.vectors ? e % width : e) * size_of(type);
        vec.load(to, run + offset, type, integer || counts,
                 tail && (s.vectors ? (e + vec.lanes) % width == 0 : e + vec.lanes > b.readable));
    }

    // Each tap fetches `runs` of `bytes`, a pixel apart.
    struct Fetcher {
        Gpr cursor = Gpr();
        int64_t runs = 0, bytes = 0;
    };

    // Whatever the order of the blocks and taps, memory is asked for in its own order and at an even pace.
    Fetcher start_fetching(const Gpr& src) {
        const int64_t fresh = std::min(consumed, b.sources.back().second), rows = std::max<int64_t>(s.fresh_rows, 1);
        const int64_t size = size_of(s.type), adjacent = s.pitch == s.channels ? fresh : 1;
        const int64_t bytes = adjacent * block_channels * size;
        const Gpr cursor = gpr();
        imul(cursor, column, static_cast<int>((adjacent * rows - 1) * size));
        mov(spare, (rows - 1) * s.pitch * size);
        imul(spare, source);
        add(cursor, spare);
        add(cursor, src);
        return {cursor, s.pitch == s.channels ? 1 : fresh,
                s.fresh_rows ? (bytes * rows + 64 * s.height - 1) / (64 * s.height) * 64 : bytes};
    }

    // Emits `body(src, first)` for the first tap of the line, and in a loop for the others. If given, `other` moves by
    // the strides of the places times `scale`.
    void for_taps(const std::function<void(const Gpr&, bool)>& body, const Gpr& other = Gpr(), int scale = 0) {
        const Scope scope(*this);
        const Gpr src = corner(offsetof(PoolArgs, src), offsetof(PoolLine, src), s.pitch, s.type);
        const auto taps = [&](int axis) { return field(offsetof(PoolLine, taps) + 8 * axis); };
        std::map<int, Gpr, std::greater<>> left;
        for (int axis = 0; axis < 3; ++axis)
            if (s.strides[axis]) left[axis] = fetch(taps(axis));
        const int size = size_of(s.type);
        const Fetcher fetcher = s.ahead ? start_fetching(src) : Fetcher();
        const auto tap = [&](bool first) {
            for (int64_t run = 0; run < fetcher.runs; ++run)
                for (int64_t at = 0; at < fetcher.bytes; at += 64)
                    fetch_ahead(fetcher.cursor + run * s.pitch * size, at, s.ahead);
            body(src, first);
        };
        tap(true);
        Label next;
        jmp(next);
        const Label top = L();
        if (!left.empty()) tap(false);
        L(next);
        for (const auto& [axis, count] : left) {
            const std::pair<Gpr, int64_t> walkers[] = {
                {src, s.strides[axis] * size},
                {fetcher.cursor, axis == 1 && s.fresh_rows ? fetcher.bytes : s.strides[axis] * size * bool(s.ahead)},
                {other, s.place_strides[axis] * scale}};
            for (const auto& [at, stride] : walkers) advance(at, stride);
            dec(count);
            jnz(top);
            if (axis == left.rbegin()->first) break;
            mov(count, taps(axis));
            for (const auto& [at, stride] : walkers) {
                if (!stride) continue;
                mov(spare, stride);
                imul(spare, count);
                sub(at, spare);
            }
        }
    }

    void merge(const Reg& acc, const Reg& x) {
        s.packed != s.type ? vec.max_packed(acc, x, s.packed) : combine(acc, x);
    }

    void reduce(const std::vector<Reg>& results) {
        const Scope scope(*this);
        const Chunks chunks = take_chunks(results.size());
        const Reg x = reg();
        s.kind == SHARES ? weigh_taps(chunks, x) : reduce_taps(chunks, x);
        for (size_t r = 0; r < results.size(); ++r) reduce_row(results[r], chunks, static_cast<int>(r), x);
    }

    void reduce_row(const Reg& result, const Chunks& chunks, int r, const Reg& x) {
        const auto taps = picks(r);
        for (size_t t = 0; t < taps.size(); ++t)
            t ? merge(result, pick(x, chunks, taps[t])) : vec.move(result, pick(result, chunks, taps[t]));
    }

    void reduce_taps(const Chunks& chunks, const Reg& x) {
        const Scope scope(*this);
        const Gpr left = gpr();
        std::map<int, RegExp> totals;
        for (const auto& [c, chunk] : s.sum_block ? chunks : Chunks()) {
            vec.zero(x);
            vec.store_bits(totals[c] = local(vector_bytes), x);
            mov(left, s.sum_block);
        }
        for_taps([&](const Gpr& src, bool first) {
            for (const auto& [c, chunk] : chunks) {
                load_chunk(first ? chunk : x, src, c, s.pitch, s.type);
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

    void weigh_taps(const Chunks& chunks, const Reg& x) {
        const Scope scope(*this);
        const Gpr weights = fetch(field(offsetof(PoolLine, weights)));
        const Reg weight = reg();
        const auto take_tap = [&](const Gpr& src, bool first) {
            vec.broadcast_double(weight, weights);
            for (const auto& [c, chunk] : chunks) {
                load_chunk(x, src, c, s.pitch, s.type);
                first ? vec.mul(chunk, x, weight) : vec.fma(chunk, x, weight, chunk);
            }
        };
        for_taps(take_tap, weights, sizeof(double));
        for (const auto& [c, chunk] : chunks)
            vec.mul(chunk, chunk, by_pixel(c, [&](size_t j) { return 1 / divisor_of(j); }));
    }

    void divide(const Tile& results) {
        const Scope scope(*this);
        const Reg taps = reg(), divisor = reg();
        vec.broadcast_double(taps, line + offsetof(PoolLine, divisor));
        for (int r = 0; r < results.rows * results.vectors; ++r) {
            vec.mul(divisor, taps, by_pixel(r, [&](size_t j) { return divisor_of(j); }));
            if (s.fills) add_padding(results, r, divisor);
            vec.div(results.regs[r], results.regs[r], divisor);
        }
    }

    void add_padding(const Tile& results, int r, const Reg& divisor) {
        const Scope scope(*this);
        const Reg padded = reg(), fill = reg();
        const int v = r % results.vectors;
        vec.broadcast_double(padded, line + offsetof(PoolLine, cells));
        vec.mul(padded, padded, by_pixel(r, [&](size_t j) {
                    return j < b.sources.size() ? b.sources[j].second - b.sources[j].first : 0;
                }));
        vec.sub(padded, divisor, padded);
        mov(spare, arg(offsetof(PoolArgs, fill)));
        s.vectors ? vec.load_bits(fill, spare + column * size_of(real) + v * vector_bytes, results.is_tail(v))
                  : vec.broadcast_bits(fill, spare);
        vec.fma(results.regs[r], fill, padded, results.regs[r]);
    }

    void broadcast_place(const Reg& to, const Gpr& place) {
        if (isa >= AVX512) return vpbroadcastd(to, place.cvt32());
        vmovd(Xbyak::Xmm(to.getIdx()), place.cvt32());
        vpbroadcastd(to, Xbyak::Xmm(to.getIdx()));
    }

    // For each (to, then, otherwise): to = then where `a` is not NaN and `b` is greater or NaN.
    void where_beaten(const Reg& a, const Reg& b, const std::vector<std::array<Reg, 3>>& choices) {
        constexpr int ORDERED = 0x07, NOT_GREATER_EQUAL = 0x19;
        const Scope scope(*this);
        const auto compare = [&](const auto& to, const Reg& other, int is) {
            vec.wide ? vcmppd(to, a, other, is) : vcmpps(to, a, other, is);
        };
        if (isa >= AVX512) {
            compare(k2, a, ORDERED);
            compare(k2 | k2, b, NOT_GREATER_EQUAL);
            for (const auto& [to, then, otherwise] : choices)
                vec.wide ? vblendmpd(to | k2, otherwise, then) : vblendmps(to | k2, otherwise, then);
            return;
        }
        const Reg number = reg(), beaten = reg();
        compare(number, a, ORDERED);
        compare(beaten, b, NOT_GREATER_EQUAL);
        vandps(beaten, beaten, number);
        for (const auto& [to, then, otherwise] : choices) vblendvps(to, otherwise, then, beaten);
    }

    // Each chunk keeps the first tap that holds its maximum; a window's place is the least of those that hold its own.
    void locate(const std::vector<Reg>& results) {
        const Scope scope(*this);
        const Chunks maxima = take_chunks(results.size()), places = take_chunks(results.size());
        const Reg x = reg(), here = reg(), best = reg();
        const Gpr place = fetch(field(offsetof(PoolLine, place)));
        add(place, source);
        const auto take_tap = [&](const Gpr& src, bool first) {
            broadcast_place(here, place);
            for (const auto& [c, most] : maxima) {
                load_chunk(first ? most : x, src, c, s.pitch, s.type);
                first ? vec.move(places.at(c), here)
                      : where_beaten(most, x, {{most, x, most}, {places.at(c), here, places.at(c)}});
            }
        };
        for_taps(take_tap, place, 1);
        for (const auto& [c, at] : places) vec.add(at, at, by_pixel(c, [](size_t j) { return j; }, true), true);
        for (int r = 0; r < static_cast<int>(results.size()); ++r) {
            reduce_row(best, maxima, r, x);
            vec.move(results[r], vec.int32(INT32_MAX));
            for (const Lanes& lanes : picks(r)) {
                vec.min(here, results[r], pick(here, places, lanes), true);
                where_beaten(pick(x, maxima, lanes), best, {{results[r], results[r], here}});
            }
        }
    }

    void route(const std::vector<Reg>& results) {
        const Scope scope(*this);
        const Chunks dy = take_chunks(results.size()), places = take_chunks(results.size());
        const Reg origin = reg(), x = reg(), place = reg();
        const Gpr at = corner(offsetof(PoolArgs, places), offsetof(PoolLine, places), s.channels, real);
        mov(spare, field(offsetof(PoolLine, place)));  // the block's cells count from 1, since an absent lane is 0
        lea(spare, ptr[spare + pixel + static_cast<int>(s.row.first - 1)]);
        broadcast_place(origin, spare);
        const auto take_tap = [&](const Gpr& src, bool) {
            for (const auto& [c, chunk] : dy) {
                load_chunk(chunk, src, c, s.pitch, s.type);
                load_chunk(places.at(c), at, c, s.channels, real);
                vec.sub(places.at(c), places.at(c), origin, true);
            }
            for (int r = 0; r < static_cast<int>(results.size()); ++r) {
                const Address cells = by_pixel(r, [](size_t j) { return j + 1; }, true);
                for (Lanes& lanes : picks(r)) {
                    const Reg wanted = pick(place, places, lanes);
                    std::replace(lanes.begin(), lanes.end(), ABSENT, UNUSED);
                    const Reg amount = pick(x, dy, lanes);
                    if (isa >= AVX512) {
                        vec.wide ? vpcmpeqq(k2, wanted, cells) : vpcmpeqd(k2, wanted, cells);
                        vec.add(results[r] | k2, results[r], amount);
                    } else {
                        vpcmpeqd(place, wanted, cells);
                        vandps(place, place, amount);
                        vec.add(results[r], results[r], place);
                    }
                }
            }
        };
        for_taps(take_tap, at, size_of(real));
    }

    const PoolSpec& s;
    const Type real = s.epilogue.sum_type;
    const bool counts = s.kind == AVERAGES && is_integer(s.type) && !vec.wide && !s.sum_block;  // taps add as int32
    const Gpr line = gpr(), source = gpr(), pixel = gpr(), column = gpr();
    Block b;
    int64_t consumed = 0;  // sources from the block's first to the next block's
    int block_channels = 0, width = 0,
        tail = 0;  // of the block: elements in a pixel, and lanes of a chunk that ends early
};

}  // namespace

template <>
Kernel generate(Isa isa, const PoolSpec& spec) {
    const bool plain =
        size_of(spec.type) == 4 && size_of(spec.epilogue.dst_type) == 4 && spec.epilogue.program.slots < 8;
    const int64_t row = std::max(spec.row.cells, spec.row.end) * spec.channels * size_of(spec.epilogue.sum_type);
    if (plain && !spec.vectors && row <= 32) isa = AVX2;  // mostly masked vectors are slower than narrow ones
    return run_generator<PoolGenerator>(isa, spec);
}

}  // namespace dnnlx
