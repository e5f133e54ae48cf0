#include "dnnlx/pack.hpp"

#include <cstring>

#include "lanes.hpp"

namespace dnnlx {
namespace portable {
namespace {

// `Bits` has the size of an element of dst.
template <class Bits>
void pack_row(const PackSpec& s, const char* from, Bits* to) {
    const Bits shift = s.src_type == S8 && s.dst_type == U8 ? 128 : 0;
    for (int64_t column = 0; column < s.width; column += RUN) {
        const int n = from && column < s.n ? run_length(column, s.n) : 0;
        Bits run[RUN] = {};
        if (n && size_of(s.src_type) == sizeof(Bits)) {
            std::memcpy(run, from + column * sizeof(Bits), n * sizeof(Bits));
        } else if (n) {
            const Type lane_type = is_integer(s.dst_type) ? S32 : F32;
            Lanes values;
            load(values, lane_type, from + column * size_of(s.src_type), s.src_type, n);
            store(run, s.dst_type, values, lane_type, n);
        }
        for (int i = 0; i < run_length(column, s.width); ++i) to[(column + i) * s.group] = run[i] ^ shift;
    }
}

template <class Bits>
void pack(const PackArgs& args, const PackSpec& s) {
    for (int64_t term = 0; term < args.terms; ++term) {
        for (int64_t row = 0; row < (args.rows + s.group - 1) / s.group * s.group; ++row) {
            const char* from = row < args.rows ? args.src + args.offsets[2 * term] + row * s.src_stride : nullptr;
            char* to = args.dst + term * args.dst_term_stride + row / s.group * s.dst_stride;
            pack_row(s, from, reinterpret_cast<Bits*>(to) + row % s.group);
        }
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
