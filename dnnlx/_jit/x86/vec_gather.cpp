// The vector layer's loads of elements that lie apart, in a pattern that is known when the kernel is made.
#include <algorithm>
#include <numeric>
#include <utility>

#include "vec.hpp"

namespace dnnlx {
namespace {

constexpr int QUAD = 4;  // words in 128 bits

// The least of the words from lane `first` to `end` that are not negative, or else -1.
int least_word(const std::vector<int>& words, int first, int end) {
    const auto below = [](unsigned a, unsigned b) { return a < b; };
    return *std::min_element(words.begin() + first, words.begin() + end, below);
}

// Where a plain load starts that brings all those words below `limit` to their lanes, if there is one.
std::optional<int> plain_start(const std::vector<int>& words, int first, int end, int limit = INT32_MAX) {
    std::optional<int> start;
    for (int i = first; i < end; ++i) {
        if (words[i] < 0 || words[i] >= limit) continue;
        if (start && *start != words[i] - (i - first)) return {};
        start = words[i] - (i - first);
    }
    return start;
}

}  // namespace

std::shared_ptr<Vec::Source> Vec::gather(const Reg& room, const RegExp& from, const std::vector<int>& sources) {
    const int count = g.vector_bytes / 4;
    std::vector<int> words(count);
    for (int i = 0; i < count; ++i) words[i] = sources[i >> wide] * (1 + wide) + (i & wide);
    if (const auto start = plain_start(words, 0, count)) return std::make_shared<Address>(g.ptr[from + 4 * *start]);
    const int least = least_word(words, 0, count);
    bool even = !evex;
    for (int i = 0; i < count; ++i) even &= words[i] < 0 || words[i] == least + 2 * i;
    if (evex || *std::max_element(words.begin(), words.end()) < least + count) {
        gather_vectors(room, from, words);
    } else if (even) {
        load_bits(room, from + 4 * least);
        g.vshufps(room, room, g.ptr[from + 4 * (least + count - 1)], 0xd8);
        g.vpermpd(room, room, 0xd8);
    } else {
        gather_quads(room, from, words);
    }
    return std::make_shared<Reg>(room);
}

// Each permutation takes the words of one more vector, and keeps the others. AVX2 can take but one.
void Vec::gather_vectors(const Reg& to, const RegExp& from, std::vector<int> words) {
    const int count = static_cast<int>(words.size());
    std::vector<uint32_t> indices(count);
    const auto take = [&](int table) {
        const int start = least_word(words, 0, count);
        for (int i = 0; i < count; ++i)
            if (words[i] >= 0 && words[i] < start + count) indices[i] = table + std::exchange(words[i], -1) - start;
        return g.ptr[from + 4 * start];
    };
    const Address first = take(0);
    if (least_word(words, 0, count) < 0) return move(to, g.constant(indices)), g.vpermps(to, to, first);
    const Generator::Scope scope(g);
    const Reg order = g.reg();
    move(to, first);
    while (least_word(words, 0, count) >= 0) {
        const Address next = take(count);
        move(order, g.constant(indices));
        g.vpermt2ps(to, order, next);
        std::iota(indices.begin(), indices.end(), 0);
    }
}

// Moves across the halves of a register are slow with AVX2, so each half loads its own quads.
void Vec::gather_quads(const Reg& to, const RegExp& from, std::vector<int> words) {
    const Generator::Scope scope(g);
    const Reg later = g.reg();
    for (Reg piece = to; least_word(words, 0, 2 * QUAD) >= 0; piece = later) {
        std::vector<uint32_t> order{0, 1, 2, 3, 0, 1, 2, 3};
        std::optional<int> starts[2];
        int taken = 0;
        bool shuffles = false;
        for (const int first : {0, QUAD}) {
            const int least = least_word(words, first, first + QUAD);
            if (least < 0) continue;
            const auto plain = plain_start(words, first, first + QUAD, least + QUAD);
            const int start = *(starts[first / QUAD] = plain.value_or(least));
            shuffles |= !plain;
            for (int i = first; i < first + QUAD; ++i)
                if (words[i] >= 0 && words[i] < least + QUAD)
                    order[i] = std::exchange(words[i], -1) - start, taken |= 1 << i;
        }
        const int low = starts[0] ? *starts[0] : *starts[1], high = starts[1].value_or(low);
        if (low == high) {
            g.vbroadcastf128(piece, g.ptr[from + 4 * low]);
        } else {
            g.vmovups(part(piece, 16), g.ptr[from + 4 * low]);
            g.vinsertf128(piece, piece, g.ptr[from + 4 * high], 1);
        }
        if (shuffles) g.vpermilps(piece, piece, g.constant(order));
        if (piece.getIdx() != to.getIdx()) g.vblendps(to, to, piece, static_cast<uint8_t>(taken));
    }
}

}  // namespace dnnlx
