#include "pool_blocks.hpp"

#include <cstring>

namespace dnnlx {

void PoolBlocks::emit(const Compute& compute) {
    const auto [begin, end] = s.steps();
    emit({{s.kind == SHARES ? Pass::ITS_WINDOWS : Pass::ITS_CELLS, begin, end, s.pixels, compute}});
}

void PoolBlocks::emit(const std::vector<Pass>& passes) {
    const Label next_slice = L();
    mov(line, arg(offsetof(PoolArgs, lines)));
    const Label next_line = L();
    row_of_blocks(passes);
    add(line, sizeof(PoolLine));
    cmp(line, arg(offsetof(PoolArgs, end)));
    jb(next_line);
    advance(arg(offsetof(PoolArgs, src)), s.strides[3] * size_of(s.type));
    advance(arg(offsetof(PoolArgs, dy)), s.dy_slice_stride * size_of(s.dy_type));
    advance(arg(offsetof(PoolArgs, output.offset)), s.dst_slice_stride);
    dec(arg(offsetof(PoolArgs, slices)));
    jnz(next_slice);
}

PoolRow::Range PoolBlocks::sources_of(const Pass& pass, int64_t step) const {
    if (pass.reads == Pass::ITSELF) return {step, step + 1};
    return pass.reads == Pass::ITS_CELLS ? s.row.cells_of(step) : s.row.windows_of(step);
}

// It has no sources if the pass has not begun, or is over.
PoolBlocks::Block PoolBlocks::describe(const Pass& pass, int64_t turn) const {
    if (turn < pass.lag || turn >= pass.lag + pass.blocks()) return {};
    const bool gathers = pass.reads == Pass::ITS_WINDOWS;
    const int64_t first = pass.begin + (turn - pass.lag) * pass.pixels, origin = sources_of(pass, first).first;
    Block block{first, origin};
    for (int64_t step = first; step < std::min(first + pass.pixels, pass.end); ++step) {
        const auto [low, high] = sources_of(pass, step);
        block.sources.emplace_back(low - origin, high - origin);
        if (s.kind == AVERAGES) block.divisors.push_back(s.row.divisor(step));
    }
    const int64_t span = block.sources.back().second;
    for (int64_t j = 0; s.kind == SHARES && j < span; ++j) block.divisors.push_back(s.row.divisor(origin + j));
    if (s.kind == ROUTES && pass.reads != Pass::ITSELF) {
        block.start = gathers ? first - s.row.start_of(origin) : s.row.start_of(first) - origin;
        if (s.by_columns) return block;  // these passes read only the state
        describe_targets(block);
    }
    const int64_t left = ((gathers ? s.row.windows : s.row.cells) - origin) * s.channels;
    if (!s.vectors) block.readable = std::min(left, (span * s.channels + vec.lanes - 1) / vec.lanes * vec.lanes);
    return block;
}

// A block owns the cells up to the start of the next.
void PoolBlocks::describe_targets(Block& block) const {
    const int64_t next = block.first + s.pixels, begin = block.first ? s.row.start_of(block.first) : s.row.first;
    block.owned = begin - block.origin;
    for (int64_t cell = begin; cell < (next < s.row.windows ? s.row.start_of(next) : s.row.end); ++cell) {
        const auto [low, high] = s.row.windows_of(cell);
        block.targets.emplace_back(low - block.first, high - block.first);
    }
}

// Turns share their code while their blocks are alike, and evenly spaced.
void PoolBlocks::row_of_blocks(const std::vector<Pass>& passes) {
    const auto blocks_at = [&](int64_t turn) {
        std::vector<Block> blocks;
        for (const Pass& pass : passes) blocks.push_back(describe(pass, turn));
        return blocks;
    };
    int64_t turns = 0;
    for (const Pass& pass : passes) turns = std::max(turns, pass.lag + pass.blocks());
    for (int64_t turn = 0, count; turn < turns; turn += count) {
        const auto blocks = blocks_at(turn), next = blocks_at(turn + 1);
        const auto repeats = [&](const std::vector<Block>& later) {
            for (size_t i = 0; i < blocks.size(); ++i) {
                const int64_t origin = blocks[i].origin + count * (next[i].origin - blocks[i].origin);
                if (later[i].members() != blocks[i].members() || later[i].origin != origin) return false;
            }
            return true;
        };
        for (count = 1; turn + count < turns && repeats(blocks_at(turn + count));) ++count;
        repeat_turn(passes, blocks, next, count);
    }
}

void PoolBlocks::repeat_turn(const std::vector<Pass>& passes, const std::vector<Block>& blocks,
                             const std::vector<Block>& next, int64_t count) {
    const Scope scope(*this);
    const RegExp variables = local(16 * passes.size());
    const auto each_pass = [&](const std::function<void(size_t)>& body) {
        for (size_t i = 0; i < passes.size(); ++i) {
            b = blocks[i], source = qword[variables + 16 * i], pixel = qword[variables + 16 * i + 8];
            if (!b.sources.empty()) body(i);
        }
    };
    const auto run = [&](int64_t channels) {
        each_pass([&](size_t i) { block(static_cast<int>(channels), passes[i].compute); });
    };
    each_pass([&](size_t i) { mov(source, b.origin), mov(pixel, b.first - (s.kind == ROUTES ? 0 : passes[i].begin)); });
    repeat(count, [&] {
        const int64_t most = s.vectors ? s.vectors * vec.lanes : s.channels;
        xor_(column, column);
        repeat(s.channels / most, [&] { run(most), advance(column, most); });
        if (s.channels % most) run(s.channels % most);
        if (count > 1)
            each_pass([&](size_t i) { advance(source, next[i].origin - b.origin), add(pixel, passes[i].pixels); });
    });
}

void PoolBlocks::block(int channels, const Compute& compute) {
    const Scope scope(*this);
    const int pixels = static_cast<int>(b.sources.size()), columns = s.vectors ? channels : pixels * channels;
    Tile results{s.vectors ? pixels : 1, (columns + vec.lanes - 1) / vec.lanes, columns % vec.lanes != 0, {}};
    width = s.vectors ? results.vectors * vec.lanes : channels;
    tail = static_cast<int>((s.vectors ? channels : b.readable) % vec.lanes);
    if (tail) vec.set_tail(tail);
    compute(results);
}

void PoolBlocks::with_epilogue(const Address& pixels, const Address* offset,
                               const std::function<void(Epilogue&)>& body) {
    Label cached, done;
    EpilogueSpec desc = s.epilogue;
    const auto store = [&] {
        const Scope scope(*this);
        Epilogue epilogue(*this, vec, desc, offsetof(PoolArgs, output), pixels, column);
        if (offset) add(epilogue.offset, *offset);
        body(epilogue);
    };
    if (desc.stream) {
        cmp(arg(offsetof(PoolArgs, streams)), 0);
        je(cached);
        store();
        jmp(done);
    }
    L(cached);
    desc.stream = false;
    store();
    L(done);
}

Gpr PoolBlocks::corner(size_t array, const Address& offset, const Address& pixels, int itemsize) {
    const Gpr at = gpr();
    mov(at, s.pitch);
    imul(at, pixels);
    add(at, column);
    add(at, offset);
    mov(spare, arg(array));
    lea(at, ptr[spare + at * itemsize]);
    return at;
}

void PoolBlocks::for_taps(const std::function<void(const Gpr&, bool)>& body, bool reads) {
    const Scope scope(*this);
    const Gpr src =
        reads ? corner(offsetof(PoolArgs, src), field(offsetof(PoolLine, src)), source, size_of(s.type)) : Gpr();
    if (s.kind >= ROUTES) mov(table, field(offsetof(PoolLine, table)));
    const auto taps = [&](int axis) { return field(offsetof(PoolLine, taps) + 8 * axis); };
    // A loop that stores may have to leave the registers to the epilogue.
    std::map<int, std::shared_ptr<Xbyak::Operand>, std::greater<>> left;
    for (int axis = 0; axis < 3; ++axis) {
        if (!s.strides[axis]) continue;
        if (!reads && free_gprs() < 3)
            left[axis] = std::make_shared<Address>(variable());
        else
            left[axis] = std::make_shared<Gpr>(gpr());
        mov(spare, taps(axis));
        mov(*left[axis], spare);
    }
    Label next, none;
    if (s.kind == SHARES) {
        cmp(taps(0), 0);
        je(none);
    }
    if (reads) body(src, true), jmp(next);
    const Label top = L();
    if (!reads || !left.empty()) body(src, false);
    L(next);
    for (const auto& [axis, count] : left) {
        const std::pair<Gpr, int64_t> walkers[] = {{src, s.strides[axis] * size_of(s.type) * reads},
                                                   {table, s.table_strides[axis]}};
        for (const auto& [at, stride] : walkers) advance(at, stride);
        dec(*count);
        jnz(top);
        if (axis == left.rbegin()->first) break;
        mov(spare, taps(axis));
        mov(*count, spare);
        for (const auto& [at, stride] : walkers) {
            if (!stride) continue;
            mov(spare, stride);
            imul(spare, taps(axis));
            sub(at, spare);
        }
    }
    L(none);
}

void PoolBlocks::fetch_ahead(const RegExp& at, int tensor) {
    if (!s.fetches) return;
    mov(spare, arg(offsetof(PoolArgs, ahead) + 8 * tensor));
    prefetcht0(ptr[at + spare]);
}

void PoolBlocks::load_chunk(const Reg& to, const Gpr& src, int c, bool as_integers) {
    const int e = c * vec.lanes, in_run = s.vectors ? e % width : e;
    const RegExp at = src + ((e - in_run) / width * s.pitch + in_run) * size_of(s.type);
    if (in_run * size_of(s.type) % 64 == 0) fetch_ahead(at, 0);
    vec.load(to, at, s.type, integer || as_integers,
             tail && (s.vectors ? (e + vec.lanes) % width == 0 : e + vec.lanes > b.readable));
}

std::set<int> PoolBlocks::chunks_of(const Lanes& lanes) const {
    std::set<int> used;
    for (const int e : lanes)
        if (e >= 0) used.insert(e / vec.lanes);
    return used;
}

std::vector<PoolBlocks::Lanes> PoolBlocks::picks(int r, const Ranges& ranges, bool once) const {
    std::vector<Lanes> taps;
    for (bool more = true; more;) {
        Lanes lanes(vec.lanes, UNUSED);
        more = false;
        for (int i = 0, e = r * vec.lanes; i < vec.lanes && e / width < static_cast<int>(ranges.size()); ++i, ++e) {
            const auto [low, high] = ranges[e / width];
            const int64_t from = low + static_cast<int64_t>(taps.size());
            lanes[i] = from >= high && once ? ABSENT : std::min(from, high - 1) * width + e % width;
            more |= from < high;
        }
        if (more) taps.push_back(lanes);
    }
    return taps;
}

Reg PoolBlocks::pick(const Reg& to, const Chunks& chunks, const Lanes& lanes) {
    std::set<int> used = chunks_of(lanes);
    bool adjacent = lanes[0] >= 0, alternate = adjacent && lanes[0] % vec.lanes < 2, zeros = false;
    for (int i = 0; i < vec.lanes; ++i) {
        adjacent &= lanes[i] == lanes[0] + i || lanes[i] == UNUSED;
        alternate &= lanes[i] == lanes[0] + 2 * i || lanes[i] == UNUSED;
        zeros |= lanes[i] == ABSENT;
    }
    const Reg &low = chunks.at(*used.begin()), &high = chunks.at(*used.rbegin());
    if (adjacent && !zeros) {
        if (lanes[0] % vec.lanes == 0) return low;
        vec.shift(to, low, high, lanes[0] % vec.lanes);
    } else if (!evex && !vec.wide && alternate && used.size() == 2) {
        vshufps(to, low, high, lanes[0] % 2 ? 0xdd : 0x88), vpermpd(to, to, 0xd8);
    } else if (evex) {  // each permutation keeps the lanes of the chunks before, and so needs no mask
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
