#include "dnnlx/kernel.hpp"

#if defined(__x86_64__)
#include "xbyak/xbyak_util.h"
#endif

namespace dnnlx {

constexpr int64_t MODEST_CACHE[] = {32 << 10, 512 << 10};

#if defined(__x86_64__)
using Xbyak::util::Cpu;

static const Cpu& cpu() {
    static const Cpu detected;
    return detected;
}

bool is_usable(Isa isa) {
    const auto has = [](const auto&... features) { return (cpu().has(features) && ...); };
    switch (isa) {
        case PORTABLE: return true;
        case AVX2: return has(Cpu::tAVX2, Cpu::tFMA, Cpu::tF16C, Cpu::tBMI2);
        case AVX2_VNNI: return is_usable(AVX2) && has(Cpu::tAVX_VNNI);
        case AVX512: return is_usable(AVX2) && has(Cpu::tAVX512F, Cpu::tAVX512BW, Cpu::tAVX512DQ, Cpu::tAVX512VL);
        case AVX512_VNNI: return is_usable(AVX512) && has(Cpu::tAVX512_VNNI);
        case AVX512_BF16: return is_usable(AVX512_VNNI) && has(Cpu::tAVX512_BF16);
        default: return false;
    }
}

int64_t cache_bytes(int level) {
    const auto index = static_cast<uint32_t>(level - 1);
    const int64_t told = index < cpu().getDataCacheLevels() ? cpu().getDataCacheSize(index) : 0;
    return told >= MODEST_CACHE[index] / 2 ? told : MODEST_CACHE[index];
}
#else
bool is_usable(Isa isa) { return isa == PORTABLE; }
int64_t cache_bytes(int level) { return MODEST_CACHE[level - 1]; }
#endif

}  // namespace dnnlx
