// What differs between OpenCL C and CUDA C++. The other files use only what the two have in common.

// Unrolled loops, so that the arrays they index stay in registers.
#define EVERY(i, end, step) _Pragma("unroll") for (int i = 0; i < (int)(end); i += (step))
#define EACH(i, end) EVERY(i, end, 1)
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define PTX (CAPABILITY >= 75)  // NVIDIA's OpenCL takes inline PTX too
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#ifdef __OPENCL_VERSION__
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL(threads, blocks_per_unit) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FN static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED_MEMORY(name, bytes)                 \
    __local uint name##_[(bytes) / 4] ALIGNED(16); \
    __local uchar* const name = (__local uchar*)name##_
#define THREAD ((uint)get_local_id(0))
#define BLOCK ((uint)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
// Follows the branches after a kernel's last barrier, which PoCL 3 otherwise miscompiles.
#define REJOIN() BARRIER()
// A buffer cannot be passed from its middle, so an array is a buffer and an offset in bytes.
#define ARRAY_PARAMETER(name) __global uchar *name, long name##_offset
#define ARRAY_START(name) (name + name##_offset)
typedef long int64;
#define nearest_int convert_int_sat_rte
FN float from_half(ushort bits) { return vload_half(0, (const half*)&bits); }
FN ushort to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half*)&bits);
    return bits;
}
#else
#define KERNEL(threads, blocks_per_unit) extern "C" __global__ void __launch_bounds__(threads, blocks_per_unit)
#define FN static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED_MEMORY(name, bytes) extern __shared__ ALIGNED(1024) uchar name[]
#define THREAD threadIdx.x
#define BLOCK blockIdx.x
#define BARRIER() __syncthreads()
#define REJOIN()
#define ARRAY_PARAMETER(name) uchar* name
#define ARRAY_START(name) name
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64;
typedef unsigned long long ulong;
#define nearest_int __float2int_rn
#define as_float(bits) __uint_as_float(bits)
#define as_uint(value) __float_as_uint(value)
FN float from_half(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
FN ushort to_half(float value) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

typedef signed char schar;
typedef struct ALIGNED(16) {
    uint word[4];
} Chunk;

FN float from_bfloat(ushort bits) { return as_float((uint)bits << 16); }
FN ushort to_bfloat(float value) {
    const uint bits = as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A kernel may be scheduled while the one before it runs. It calls this before it touches global memory.
FN void await_previous_kernel(void) {
#if OVERLAP
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Threads that run in step add up their values without memory. A driver may group them as it likes.
#if CAPABILITY >= 80
#define SUBGROUP (THREAD / 32)
#define SUBGROUPS(threads) ((threads) / 32)
#define LEADS_SUBGROUP (THREAD % 32 == 0)
FN uint subgroup_sum(uint value) {
    asm volatile("redux.sync.add.u32 %0, %0, -1;" : "+r"(value));
    return value;
}
#elif defined(cl_khr_subgroups) || defined(cl_intel_subgroups) || defined(__opencl_c_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#define SUBGROUP get_sub_group_id()
#define SUBGROUPS(threads) get_num_sub_groups()
#define LEADS_SUBGROUP (get_sub_group_local_id() == 0)
#define subgroup_sum sub_group_reduce_add
#else
#define SUBGROUP THREAD
#define SUBGROUPS(threads) (threads)
#define LEADS_SUBGROUP true
#define subgroup_sum(value) (value)
#endif

// sum + x . w modulo 2**32, for four data bytes and four signed weights.
FN uint dot4(uint x, uint w, uint sum) {
#if PTX
    asm("dp4a." X_SIGN "32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(w));
#elif defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
    sum += (X_TYPE)-1 < 0 ? dot_4x8packed_ss_int(x, w) : dot_4x8packed_us_int(x, w);
#else
    EVERY(i, 32, 8) sum += (X_TYPE)(x >> i) * (schar)(w >> i);
#endif
    return sum;
}

// Byte i of the result is the byte of (high, low) that hexadecimal digit i of `order` names.
FN uint permute(uint low, uint high, uint order) {
    uint word = 0;
#if PTX
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(order));
#else
    EACH(i, 4) word |= ((order >> 4 * i & 4 ? high : low) >> 8 * (order >> 4 * i & 3) & 255) << 8 * i;
#endif
    return word;
}

// Word j of the result holds byte j of the first `count` words (at most four); its other bytes are arbitrary.
FN Chunk transpose(const uint* words, int count) {
    const uint a = words[0], b = words[min(1, count - 1)], c = words[min(2, count - 1)], d = words[min(3, count - 1)];
    Chunk out;
    EACH(j, 4) {
        const uint pairs = j < 2 ? 0x5140 : 0x7362, front = permute(a, b, pairs);
        out.word[j] = count > 3 ? permute(front, permute(c, d, pairs), j % 2 ? 0x7632 : 0x5410)
                                : permute(front, c, (4 + j) << 8 | (j % 2 ? 0x32 : 0x10));
    }
    return out;
}

// (word << 16) | (high << 8) | low, with high and low saturated to a byte.
FN uint push_bytes(uint word, int high, int low) {
#if PTX
    asm("cvt.pack.sat." Y_SIGN "8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
#else
    const int least = (Y_TYPE)-1 < 0 ? -128 : 0, most = least + 255;
    word = word << 16 | (min(max(high, least), most) & 255) << 8 | (min(max(low, least), most) & 255);
#endif
    return word;
}

// The greater and the lesser of a bound, which is never NaN, and a value, which stays NaN.
#if CAPABILITY >= 80
FN float at_least(float bound, float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
}
FN float at_most(float bound, float value) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
}
#else
FN float at_least(float bound, float value) { return bound > value ? bound : value; }
FN float at_most(float bound, float value) { return bound < value ? bound : value; }
#endif
