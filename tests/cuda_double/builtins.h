// What NVRTC gives a kernel without any header, for the host's compiler.
#pragma once

#include "interface.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#ifdef _WIN32
#define HOST_EXPORT extern "C" __declspec(dllexport)
#else
#define HOST_EXPORT extern "C" __attribute__((visibility("default")))
#endif

typedef __SIZE_TYPE__ size_t;

static HostMachine *host_machine;
#define threadIdx host_machine->thread
#define blockIdx host_machine->block
#define blockDim host_machine->block_size
#define gridDim host_machine->grid_size

#define HOST_VECTORS(name, T)                                                                      \
    struct __attribute__((aligned(2 * sizeof(T)), may_alias)) name##2 {                            \
        T x, y;                                                                                    \
    };                                                                                             \
    struct __attribute__((aligned(4 * sizeof(T)), may_alias)) name##4 {                            \
        T x, y, z, w;                                                                              \
    };                                                                                             \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                     \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
HOST_VECTORS(int, int)
HOST_VECTORS(uint, unsigned)
HOST_VECTORS(float, float)

template <class To, class From> inline To host_bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
    return to;
}
#define __uint_as_float(...) host_bits<float, unsigned>(__VA_ARGS__)
#define __int_as_float(...) host_bits<float, int>(__VA_ARGS__)
#define __float_as_uint(...) host_bits<unsigned, float>(__VA_ARGS__)
#define __float_as_int(...) host_bits<int, float>(__VA_ARGS__)
#define __longlong_as_double(...) host_bits<double, long long>(__VA_ARGS__)
#define __double_as_longlong(...) host_bits<long long, double>(__VA_ARGS__)

#define HOST_UNARY(name)                                                                           \
    extern "C" double name(double);                                                                \
    extern "C" float name##f(float);
#define HOST_BINARY(name)                                                                          \
    extern "C" double name(double, double);                                                        \
    extern "C" float name##f(float, float);
// clang-format off
HOST_UNARY(sqrt) HOST_UNARY(exp) HOST_UNARY(exp2) HOST_UNARY(log) HOST_UNARY(log2) HOST_UNARY(log1p)
HOST_UNARY(sin) HOST_UNARY(cos) HOST_UNARY(tan) HOST_UNARY(asin) HOST_UNARY(acos) HOST_UNARY(atan)
HOST_UNARY(sinh) HOST_UNARY(cosh) HOST_UNARY(tanh) HOST_UNARY(asinh) HOST_UNARY(acosh)
HOST_UNARY(atanh) HOST_UNARY(erf) HOST_UNARY(erfc) HOST_UNARY(floor) HOST_UNARY(ceil)
HOST_UNARY(rint) HOST_UNARY(trunc) HOST_UNARY(fabs) HOST_UNARY(expm1)
HOST_BINARY(fmin) HOST_BINARY(fmax) HOST_BINARY(fmod) HOST_BINARY(pow) HOST_BINARY(copysign)
extern "C" float fmaf(float, float, float);
// clang-format on

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void sincospi(double x, double *sine, double *cosine) {
    const double angle = 3.14159265358979323846 * x;
    const bool on_axis = 2 * x == rint(2 * x);
    *sine = on_axis ? rint(sin(angle)) : sin(angle);
    *cosine = on_axis ? rint(cos(angle)) : cos(angle);
}
inline void sincospif(float x, float *sine, float *cosine) {
    double wide_sine, wide_cosine;
    sincospi(x, &wide_sine, &wide_cosine);
    *sine = wide_sine, *cosine = wide_cosine;
}
inline float __expf(float x) { return expf(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline int __float2int_rn(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : x <= -0x1p31f ? -0x7FFFFFFF - 1 : (int)rintf(x);
}
template <class A, class B> inline auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> inline auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned choice) {
    unsigned long long bytes = (unsigned long long)b << 32 | a;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> (choice >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
    return result;
}
inline int __dp4a(int a, int b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i);
    return sum;
}

// Threads take turns only where they wait, so plain accesses are atomic.
template <class T> inline T __ldg(const T *from) { return *from; }
template <class T> inline T __ldcs(const T *from) { return *from; }
template <class T> inline T __ldcg(const T *from) { return *from; }
template <class T, class U> inline T atomicAdd(T *to, U x) { return (*to += x) - x; }
inline void __threadfence() {}
#define __trap() __builtin_trap()

inline void __syncthreads() { host_machine->sync_block(false); }
inline int __syncthreads_count(int x) { return host_machine->sync_block(x); }
inline int __syncthreads_or(int x) { return host_machine->sync_block(x) != 0; }
inline int __syncthreads_and(int x) { return host_machine->sync_block(!x) == 0; }
inline unsigned __ballot_sync(unsigned mask, int x) { return host_machine->vote(mask, x); }
inline int __any_sync(unsigned mask, int x) { return __ballot_sync(mask, x) != 0; }
inline int __all_sync(unsigned mask, int x) { return __ballot_sync(mask, !x) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }

inline int host_lane() { return threadIdx.x % 32; }
template <class T> inline T __shfl_sync(unsigned mask, T x, int source, int width = 32) {
    source = host_lane() / width * width + (source & (width - 1));
    return host_bits<T>(host_machine->shuffle(mask, host_bits<unsigned long long>(x), source));
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T x, int flip) {
    return __shfl_sync(mask, x, host_lane() ^ flip);
}
template <class T> inline T __shfl_up_sync(unsigned mask, T x, int step) {
    return __shfl_sync(mask, x, host_lane() - (host_lane() >= step ? step : 0));
}
template <class T> inline T __shfl_down_sync(unsigned mask, T x, int step) {
    return __shfl_sync(mask, x, host_lane() + (host_lane() + step < 32 ? step : 0));
}

inline size_t __cvta_generic_to_shared(const void *pointer) {
    return (const char *)pointer - host_machine->shared_window;
}

// What inline PTX and shared variables are rewritten to.
template <class T> inline HostOperand host_output(T &x) { return {(void *)&x, 0, sizeof x}; }
template <class T> inline HostOperand host_input(T x) {
    return {nullptr, host_bits<unsigned long long>(x), sizeof x};
}
template <class Holder> inline Holder &host_shared() {
    static char key;
    return *(Holder *)host_machine->static_shared(&key, sizeof(Holder), alignof(Holder));
}
