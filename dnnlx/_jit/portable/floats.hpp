// The 16-bit floats, for portable kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace dnnlx::portable {

template <class To, class From>
To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

struct Bfloat16 {
    uint16_t bits;

    explicit Bfloat16(float value) {
        const auto u = bit_cast<uint32_t>(value);
        bits = static_cast<uint16_t>((value != value ? u | 0x00400000 : u + 0x7fff + (u >> 16 & 1)) >> 16);
    }
    operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
    uint16_t bits;

    explicit Float16(float value) {
        const uint32_t u = bit_cast<uint32_t>(value), size = u & 0x7fffffff;
        const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
        const uint32_t denormal = bit_cast<uint32_t>(std::fabs(value) + 0.5f) - bit_cast<uint32_t>(0.5f);
        const uint32_t finite = size < (113u << 23) ? denormal : std::min(normal, 0x7c00u);
        bits = static_cast<uint16_t>((u >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : finite));
    }
    operator float() const {
        const uint32_t size = bits & 0x7fff, rebias = size >= 0x7c00 ? 224u << 23 : 112u << 23;
        const float value = size < 0x400 ? static_cast<float>(size) * 0x1p-24f : bit_cast<float>((size << 13) + rebias);
        return bits & 0x8000 ? -value : value;
    }
};

}  // namespace dnnlx::portable
