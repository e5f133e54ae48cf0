#include "dnnlx/kernel.hpp"

#if defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "xbyak/xbyak_util.h"
#endif

namespace dnnlx {

constexpr int64_t MODEST_CACHE[] = {32 << 10, 512 << 10, 8 << 20};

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
        case AVX512_FP16: return is_usable(AVX512_BF16) && has(Cpu::tAVX512_FP16);
        case AMX: return is_usable(AVX512_FP16) && has(Cpu::tAMX_TILE, Cpu::tAMX_INT8, Cpu::tAMX_BF16);
    }
    return false;
}

static std::atomic<bool> tiles_granted{false};

bool request_tiles() {
#if defined(__linux__)
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;  // ARCH_REQ_XCOMP_PERM, which older headers lack
    if (!tiles_granted) tiles_granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#endif
    return tiles_granted;
}

void release_tiles() {
    if (tiles_granted) asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0xc0");  // tilerelease, for any assembler
}

// Zen 3 and Zen 4 are family 0x19, and Zen 5 is 0x1a.
bool has_spare_adders() { return cpu().has(Cpu::tAMD) && cpu().displayFamily >= 0x19; }

bool has_half_width() { return cpu().has(Cpu::tAMD) && cpu().displayFamily == 0x19 && is_usable(AVX512); }

int64_t cache_bytes(int level) {
    const auto index = static_cast<uint32_t>(level - 1);
    const int64_t told = index < cpu().getDataCacheLevels() ? cpu().getDataCacheSize(index) : 0;
    return told >= MODEST_CACHE[index] / 2 ? told : MODEST_CACHE[index];
}
#else
bool is_usable(Isa isa) { return isa == PORTABLE; }
bool request_tiles() { return false; }
void release_tiles() {}
bool has_spare_adders() { return false; }
bool has_half_width() { return false; }
int64_t cache_bytes(int level) { return MODEST_CACHE[level - 1]; }
#endif

}  // namespace dnnlx
