// What every kernel starts with: element types, conversions and dependent launch. No toolkit header
// is included. The stub says which instructions may be used, by HAS_WGMMA and the like.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

// Narrow floats are only stored; their values are computed as float.
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
struct e4m3 {
    u8 bits;
};
struct e5m2 {
    u8 bits;
};

struct Span {
    const char *data;
    i64 bytes;
};

struct alignas(64) TensorMap {
    u64 opaque[16];
};

#define INFINITY __uint_as_float(0x7F800000u)
#define NAN __uint_as_float(0x7FFFFFFFu)
#define LOG2_E 1.4426950408889634f
#define ALL_LANES 0xFFFFFFFFu

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_real = is_same<T, f32> || is_same<T, f64>;
template <class T>
constexpr bool is_narrow_float =
    is_same<T, f16> || is_same<T, bf16> || is_same<T, e4m3> || is_same<T, e5m2>;

// Returns once the previous kernel has finished and its writes are visible.
DEVICE void grid_wait() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// As grid_wait(), but only once `loaded` has arrived. The assembler otherwise moves the wait above
// the loads of weights that were meant to hide behind it.
template <class T> DEVICE void grid_wait_after(const T &loaded) {
#if HAS_DEPENDENT_LAUNCH
    u32 witness = 0;
    UNROLL
    for (int i = 0; i < (int)sizeof(T) / 4; i++) witness ^= ((const u32 *)&loaded)[i];
    asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 1; @p griddepcontrol.wait;}" ::"r"(witness)
                 : "memory");
#endif
    grid_wait();
}

// Lets the next kernel start. Calling it only after grid_wait() keeps at most two kernels in
// flight.
DEVICE void grid_release() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE char *dynamic_shared() {
    extern __shared__ __align__(1024) char dynamic_shared_memory[];
    return dynamic_shared_memory;
}

#define COMPILER (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

// Instructions for 8-bit floats came to sm_89 with CUDA 12.1.
template <class T> DEVICE float to_float(T x) { return (float)x; }
DEVICE float to_float(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
DEVICE float to_float(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE float to_float(e5m2 x) { return to_float(f16{(u16)(x.bits << 8)}); }
DEVICE float to_float(e4m3 x) {
#if HAS_FP8
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x.bits));
    return to_float(f16{(u16)pair});
#else
    const f16 scaled{(u16)((x.bits & 0x80) << 8 | (x.bits & 0x7F) << 7)};
    return (x.bits & 0x7F) == 0x7F ? NAN : to_float(scaled) * 256.0f;
#endif
}

template <int MANTISSA, int BIAS> DEVICE u8 round_to_fp8(float x, float highest) {
    if (x != x) return 0x7F;
    const float size = fminf(fabsf(x), highest);
    const u32 sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(size);
    if (size < 2.0f / (1 << BIAS))
        return sign | __float2int_rn(size * (1 << (BIAS - 1 + MANTISSA)));
    constexpr int DROPPED = 23 - MANTISSA;
    const u32 rounded = (bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    return sign | (rounded - ((127 - BIAS) << MANTISSA));
}

// To nearest even; 8-bit floats saturate.
template <class T> DEVICE T from_float(float x) {
    if constexpr (is_narrow_float<T>) {
        u16 bits;
        if constexpr (is_same<T, f16>) {
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        } else if constexpr (is_same<T, bf16>) {
#if HAS_BF16
            asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
            const u32 wide = __float_as_uint(x);
            bits = x != x ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
        } else {
#if HAS_FP8
            if constexpr (is_same<T, e4m3>)
                asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
            else
                asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
#else
            bits =
                is_same<T, e4m3> ? round_to_fp8<3, 7>(x, 448.0f) : round_to_fp8<2, 15>(x, 57344.0f);
#endif
        }
        return T{(decltype(T::bits))bits};
    } else {
        return (T)x;
    }
}

// Two f16 or bf16 in one register.
template <class T> DEVICE u32 pack2(float low, float high) {
#if HAS_BF16
    u32 pair;
    if constexpr (is_same<T, f16>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return from_float<T>(low).bits | (u32)from_float<T>(high).bits << 16;
#endif
}

template <class T> DEVICE float2 unpack2(u32 pair) {
    if constexpr (is_same<T, f16>) {
        u16 low, high;
        asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
        return make_float2(to_float(f16{low}), to_float(f16{high}));
    } else {
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u));
    }
}

// The special-function unit: relative errors of 2^-11 for tanh, and about 2^-22 for the rest.
DEVICE float approximate_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float approximate_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float approximate_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float approximate_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Unlike fminf and fmaxf, these pass NaN on.
DEVICE float least(float a, float b) {
#if HAS_NAN_MINMAX
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}
DEVICE float greatest(float a, float b) {
#if HAS_NAN_MINMAX
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}
template <class T> DEVICE T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T greatest(T a, T b) { return a > b || a != a ? a : b; }

#include "faults.cuh"
#include "lanes.cuh"
#include "maths.cuh"
