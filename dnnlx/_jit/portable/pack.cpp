#include "dnnlx/pack.hpp"

#include <cstring>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// Fills `count` elements from those of a row at `column` and after. `Bits` has the size of an element of dst.
template <class Bits>
void convert(const PackSpec& s, const char* row, int64_t column, Bits* to, int count) {
    const int n = row && column < s.n ? run_length(column, s.n) : 0;
    if (n && size_of(s.src_type) == sizeof(Bits)) {
        std::memcpy(to, row + column * sizeof(Bits), n * sizeof(Bits));
    } else if (n) {
        const Type lane_type = is_integer(s.dst_type) ? S32 : F32;
        Lanes values;
        load(values, lane_type, row + column * size_of(s.src_type), s.src_type, n);
        store(to, s.dst_type, values, lane_type, n);
    }
    std::fill(to + n, to + count, 0);
    if (s.src_type == S8 && s.dst_type == U8)
        for (int i = 0; i < count; ++i) to[i] ^= 128;
}

template <class Bits, int GROUP = std::max<int>(4 / sizeof(Bits), 1)>
void pack_group(const PackSpec& s, const char* src, int64_t rows, Bits* dst) {
    if constexpr (GROUP == 4)
        if (s.group == 2) return pack_group<Bits, 2>(s, src, rows, dst);
    for (int64_t column = 0; column < s.width; column += RUN) {
        const int count = run_length(column, s.width);
        if (s.group == 1) {
            convert(s, src, column, dst + column, count);
            continue;
        }
        Bits runs[GROUP][RUN];
        for (int r = 0; r < GROUP; ++r) convert(s, r < rows ? src + r * s.src_stride : nullptr, column, runs[r], count);
        for (int i = 0; i < count; ++i)
            for (int r = 0; r < GROUP; ++r) dst[(column + i) * GROUP + r] = runs[r][i];
    }
}

template <class Bits>
void pack(const PackArgs& args, const PackSpec& s) {
    for (int64_t term = 0; term < args.terms; ++term) {
        const char* src = args.src + args.offsets[2 * term];
        char* dst = args.dst + term * args.dst_term_stride;
        for (int64_t row = 0; row < args.rows; row += s.group, dst += s.dst_stride)
            pack_group(s, src + row * s.src_stride, args.rows - row, reinterpret_cast<Bits*>(dst));
    }
}

void find_least(const LeastArgs& args, const LeastSpec&) {
    int16_t least = 0x7fff;  // of the magnitudes less one, which puts zero last
    for (int64_t i = 0; i < args.n; ++i)
        least = std::min<int16_t>(least, (reinterpret_cast<const uint16_t*>(args.src)[i] - 1) & 0x7fff);
    *args.least = (least + 1) & 0x7fff;
}

}  // namespace
}  // namespace portable

Kernel make_kernel(Isa isa, const PackSpec& spec) {
    using namespace portable;
    constexpr decltype(&pack<uint8_t>) BY_SIZE[] = {pack<uint8_t>, pack<uint16_t>, pack<uint32_t>, pack<uint64_t>};
    return generated_or_portable(isa, spec, BY_SIZE[__builtin_ctz(size_of(spec.dst_type))]);
}

Kernel make_kernel(Isa isa, const LeastSpec& spec) { return generated_or_portable(isa, spec, portable::find_least); }

}  // namespace dnnlx
