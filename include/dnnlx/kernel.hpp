// The JIT boundary: a spec goes in, a callable kernel comes out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace dnnlx {

enum Type { F32, F64, BF16, F16, S32, S16, U16, S8, U8 };

constexpr int size_of(Type t) { return t == F64 ? 8 : t == F32 || t == S32 ? 4 : t == S8 || t == U8 ? 1 : 2; }
constexpr bool is_integer(Type t) { return t >= S32; }

// Each set includes those before it, except that AVX-512 does not imply AVX-VNNI.
enum Isa { PORTABLE, AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, AVX512_BF16, AVX512_FP16, AMX };

// Whether the CPU has the set and the system saves its registers. AMX also needs request_tiles() to succeed.
bool is_usable(Isa isa);

// Asks the system to let this process, and its forks, use AMX's tiles.
bool request_tiles();

// Kernels leave their tiles configured for the next call. This ends that, so the system need not save them.
void release_tiles();

// Whether two vector additions run beside two multiply-adds in every cycle.
bool has_spare_adders();

// Whether those pipes take a vector of AVX-512 in two halves, as Zen 4's do.
bool has_half_width();

constexpr int PAGE = 4096;  // bytes, after which the sets of L1 repeat

// Bytes of data cache that one core can use at level 1, 2 or 3; a modest guess where the CPU does not tell.
int64_t cache_bytes(int level);

struct Kernel {
    using Function = void (*)(const void* args, const void* context);

    Function function = nullptr;
    const void* context = nullptr;  // a portable kernel's spec, or the address of generated code
    size_t code_bytes = 0;          // 0 for a portable kernel
    std::shared_ptr<const void> owner;

    void call(const void* args) const { function(args, context); }
};

}  // namespace dnnlx
