#include "pool_blocks.hpp"

#include <cstring>
#include <set>

#include "lookahead.hpp"

namespace dnnlx {

void PoolBlocks::emit(const std::function<void(Tile&)>& compute) {
    const Label next_slice = L();
    mov(line, arg(offsetof(PoolArgs, lines)));
    const Label next_line = L();
    row_of_blocks(compute);
    add(line, sizeof(PoolLine));
    cmp(line, arg(offsetof(PoolArgs, end)));
    jb(next_line);
    advance(arg(offsetof(PoolArgs, src)), s.strides[3] * size_of(s.type));
    advance(arg(offsetof(PoolArgs, places)), s.place_strides[3] * size_of(real));
    advance(arg(offsetof(PoolArgs, output.offset)), s.dst_slice_stride);
    dec(arg(offsetof(PoolArgs, slices)));
    jnz(next_slice);
}

// Returns the block's first source.
int64_t PoolBlocks::describe(int64_t first, Block& block) const {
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

void PoolBlocks::row_of_blocks(const std::function<void(Tile&)>& compute) {
    for (int64_t first = s.row.first, count; first < s.row.end; first += count * s.pixels) {
        Block next;
        const int64_t origin = describe(first, b);
        int64_t step = 0;
        for (count = 1; first + count * s.pixels < s.row.end; ++count) {
            const int64_t distance = describe(first + count * s.pixels, next) - origin;
            if (!(next == b) || (count > 1 && distance != count * step)) break;
            step = distance / count;
        }
        mov(source, origin);
        mov(pixel, first - s.row.first);
        repeat(count, [&] {
            const int64_t most = s.vectors ? s.vectors * vec.lanes : s.channels;
            xor_(column, column);
            repeat(s.channels / most, [&] {
                block(static_cast<int>(most), compute);
                add(column, static_cast<int>(most));
            });
            if (s.channels % most) block(static_cast<int>(s.channels % most), compute);
            advance(source, step);
            add(pixel, s.pixels);
        });
    }
}

void PoolBlocks::block(int channels, const std::function<void(Tile&)>& compute) {
    const Scope scope(*this);
    const int pixels = static_cast<int>(b.sources.size()), columns = s.vectors ? channels : pixels * channels;
    Tile results{s.vectors ? pixels : 1, (columns + vec.lanes - 1) / vec.lanes, columns % vec.lanes != 0, {}};
    width = s.vectors ? results.vectors * vec.lanes : channels;
    tail = static_cast<int>((s.vectors ? channels : b.readable) % vec.lanes);
    if (tail) vec.set_tail(tail);
    compute(results);
    if (results.tail && !s.vectors) vec.set_tail(columns % vec.lanes);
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

void PoolBlocks::store(const Tile& results, const EpilogueDesc& desc) {
    const Scope scope(*this);
    Epilogue epilogue(*this, vec, desc, offsetof(PoolArgs, output), pixel, column);
    add(epilogue.offset, field(offsetof(PoolLine, dst)));
    epilogue.store(results);
}

Gpr PoolBlocks::corner(size_t array, size_t offset, int64_t pitch, Type type) {
    const Gpr at = gpr();
    mov(at, pitch);
    imul(at, source);
    add(at, column);
    add(at, field(offset));
    mov(spare, arg(array));
    lea(at, ptr[spare + at * size_of(type)]);
    return at;
}

void PoolBlocks::for_taps(const std::function<void(const Gpr&, bool)>& body, const Gpr& other, int scale) {
    const Scope scope(*this);
    const Gpr src = corner(offsetof(PoolArgs, src), offsetof(PoolLine, src), s.pitch, s.type);
    const auto taps = [&](int axis) { return field(offsetof(PoolLine, taps) + 8 * axis); };
    std::map<int, Gpr, std::greater<>> left;
    for (int axis = 0; axis < 3; ++axis)
        if (s.strides[axis]) left[axis] = fetch(taps(axis));
    const int size = size_of(s.type);
    const auto tap = [&](bool first) {
        look_ahead(*this, offsetof(PoolArgs, ahead), s.pace);
        body(src, first);
    };
    Label next, none;
    if (s.backward()) {
        cmp(taps(0), 0);
        je(none);
    }
    tap(true);
    jmp(next);
    const Label top = L();
    if (!left.empty()) tap(false);
    L(next);
    for (const auto& [axis, count] : left) {
        const std::pair<Gpr, int64_t> walkers[] = {{src, s.strides[axis] * size},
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
    L(none);
}

PoolBlocks::Chunks PoolBlocks::take_chunks(const Tile& results) {
    Chunks chunks;
    for (int r = 0; r < results.rows * results.vectors; ++r)
        for (const Lanes& lanes : picks(r))
            for (const int e : lanes)
                if (e >= 0 && !chunks.count(e / vec.lanes)) chunks[e / vec.lanes] = reg();
    return chunks;
}

void PoolBlocks::load_chunk(const Reg& to, const Gpr& at, int c, int64_t pitch, Type type, bool as_integers) {
    const int e = c * vec.lanes;
    const RegExp run = at + (s.vectors ? e / width * pitch * size_of(type) : 0);
    const int64_t offset = (s.vectors ? e % width : e) * size_of(type);
    vec.load(to, run + offset, type, integer || as_integers,
             tail && (s.vectors ? (e + vec.lanes) % width == 0 : e + vec.lanes > b.readable));
}

void PoolBlocks::along_row(Tile& results, std::vector<Chunks> chunks,
                           const std::function<void(int, const Reg&)>& body) {
    std::map<int, int> last_use;
    for (int r = 0; r < results.rows * results.vectors; ++r)
        for (const Lanes& lanes : picks(r))
            for (const int e : lanes)
                if (e >= 0) last_use[e / vec.lanes] = r;
    for (int r = 0; r < results.rows * results.vectors; ++r) {
        results.regs.push_back(reg());
        {
            const Scope scope(*this);
            body(r, results.regs[r]);
        }
        for (const Chunks& each : chunks)
            for (const auto& [c, chunk] : each)
                if (last_use[c] == r) release(chunk);
    }
}

std::vector<PoolBlocks::Lanes> PoolBlocks::picks(int r) const {
    std::vector<Lanes> taps;
    for (bool more = true; more;) {
        Lanes lanes(vec.lanes, UNUSED);
        more = false;
        for (int i = 0, e = r * vec.lanes; i < vec.lanes && e / width < static_cast<int>(b.sources.size()); ++i, ++e) {
            const auto [low, high] = b.sources[e / width];
            const int64_t from = low + static_cast<int64_t>(taps.size());  // a maximum may see a cell twice
            lanes[i] = from >= high && adds ? ABSENT : std::min(from, high - 1) * width + e % width;
            more |= from < high;
        }
        if (more) taps.push_back(lanes);
    }
    return taps;
}

Reg PoolBlocks::pick(const Reg& to, const Chunks& chunks, const Lanes& lanes) {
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
    } else if (isa >= AVX512) {  // each permutation keeps the lanes of the chunks before, and so needs no mask
        const Scope scope(*this);
        const Reg order = used.size() > 2 ? reg() : to;
        const int words = 16 / vec.lanes, first = *used.begin();
        uint32_t present = 0;
        for (int i = 0; i < 16; ++i) present |= (lanes[i / words] != ABSENT) << i;
        if (zeros) kmovw(k2, constant({present}));
        if (used.size() > 1) used.erase(first);
        for (const int c : used) {
            const bool opens = c == *used.begin();
            std::vector<uint32_t> sources;
            for (int i = 0; i < 16; ++i) {
                const int word = lanes[i / words] * words + i % words;
                sources.push_back(word >= 0 && word / 16 == c ? 16 + word % 16 : opens ? word & 15 : i);
            }
            const Reg masked = zeros && c == *used.rbegin() ? to | k2 | T_z : to;
            vec.move(opens ? to : order, constant(sources));
            opens ? vpermi2ps(masked, low, chunks.at(c)) : vpermt2ps(masked, order, chunks.at(c));
        }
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

void PoolBlocks::reduce_row(const Reg& to, const Chunks& chunks, int r) {
    const Scope scope(*this);
    const Reg x = reg();
    const auto taps = picks(r);
    if (taps.empty()) vec.zero(to);
    for (size_t t = 0; t < taps.size(); ++t)
        t ? merge(to, pick(x, chunks, taps[t])) : vec.move(to, pick(to, chunks, taps[t]));
}

Address PoolBlocks::by_element(int v, const std::function<double(int)>& value, bool whole) {
    std::vector<uint32_t> words(vector_bytes / 4);
    for (int i = 0; i < vec.lanes; ++i) {
        const double number = value(v * vec.lanes + i);
        const float single = static_cast<float>(number);
        vec.wide ? std::memcpy(&words[2 * i], &number, 8) : std::memcpy(&words[i], &single, 4);
        if (whole) std::fill_n(&words[i << vec.wide], 1 + vec.wide, static_cast<int32_t>(number));
    }
    return constant(words);
}

}  // namespace dnnlx
