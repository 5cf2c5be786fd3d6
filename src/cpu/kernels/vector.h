/* Vectors of the instruction set being compiled for. Arithmetic uses the compiler's operators; this
 * holds what they cannot say. `n` counts the lanes that memory has, and may exceed LANES. */
#pragma once

#include "base/numbers.h"
#include "cpu/kernels/kernels.h"

#include <math.h>
#include <string.h>

#if defined(KILN_AVX512)
#include <immintrin.h>
#define FOR_ISA(name) name##_avx512
enum { LANES = 16, REGISTERS = 32 };
#elif defined(KILN_AVX2)
#include <immintrin.h>
#define FOR_ISA(name) name##_avx2
enum { LANES = 8, REGISTERS = 16 };
#elif defined(KILN_NEON)
#include <arm_neon.h>
#define FOR_ISA(name) name##_neon
enum { LANES = 4, REGISTERS = 32 };
#else
#define FOR_ISA(name) name##_portable
enum { LANES = 4, REGISTERS = 16 };
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)
#else
#define UNROLLED(...) _Pragma("GCC unroll 32") for (__VA_ARGS__)
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE ivec load_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (ivec){0} + word;
}
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec with_sign_of(vec positive, vec x) {
    return (vec)((ivec)positive | ((ivec)x & INT32_MIN));
}
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }
INLINE ivec to_int(vec x) { return __builtin_convertvector(x, ivec); }
INLINE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLLED (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

/* Each set then defines:
 *   multiply_add(a, b, c)            a * b + c
 *   at_least, at_most(x, bound)      a NaN in x passes
 *   if_less(a, b, then, otherwise)
 *   rounded, square_root
 *   any_lane(mask)
 *   load_some, store_some            lanes past n load as zero
 *   load_bytes, store_bytes          one byte to a lane; the low one is stored
 *   permuted(v, lanes)               lane i is v[lanes[i] % LANES]
 *   zip_low, zip_high                the lanes of two halves, alternating
 *   add_pair_products(sum, a, b)     over the two int16 in each lane */
#if defined(KILN_AVX512)
#include "cpu/kernels/vector_avx512.h"
#elif defined(KILN_AVX2)
#include "cpu/kernels/vector_avx2.h"
#else
#include "cpu/kernels/vector_128.h"
#endif

#ifndef HAS_TRANSPOSE
/* Of LANES vectors. */
INLINE void transpose(vec *v) {
    vec zipped[LANES];
    UNROLLED (int span = 1; span < LANES; span *= 2) {
        UNROLLED (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip_low(v[i], v[i + LANES / 2]);
            zipped[2 * i + 1] = zip_high(v[i], v[i + LANES / 2]);
        }
        UNROLLED (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
}
#endif

/* Or the compiler loads it again for each use, as an operand in memory. */
INLINE vec in_register(vec x) {
#if defined(KILN_AVX512) || defined(KILN_AVX2)
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* Keeps the compiler from working out every address of an unrolled loop ahead, and spilling them.
 */
#define STEP_POINTER(pointer, step) __asm__("" : "=r"(pointer) : "0"((pointer) + (step)))

INLINE vec load_bfloats(const void *from, int64_t n) {
#ifdef KILN_AVX512
    __m256i halves =
        is_whole(n) ? _mm256_loadu_si256(from) : _mm256_maskz_loadu_epi16(first_lanes(n), from);
    return (vec)((uvec)_mm512_cvtepu16_epi32(halves) << 16);
#else
    uint16_t __attribute__((vector_size(LANES * 2))) halves = {0};
    memcpy(&halves, from, (size_t)kiln_min(n, LANES) * 2);
    return (vec)(__builtin_convertvector(halves, uvec) << 16);
#endif
}

/* These pass on a NaN from either side. */
INLINE vec maximum(vec a, vec b) { return (vec)((ivec)at_least(a, b) | (b != b)); } // NOLINT
INLINE vec minimum(vec a, vec b) { return (vec)((ivec)at_most(a, b) | (b != b)); }  // NOLINT

/* Lanes past n are `fill`. */
INLINE vec keep_some(vec x, int64_t n, vec fill) {
    return n >= LANES ? x : choose(lane_numbers() < (int32_t)n, x, fill);
}

INLINE void fetch_wanted(const kiln_finish *f, int64_t row, int64_t rows, int64_t columns) {
    enum { CACHE_LINE = 64 };
    for (const kiln_wanted_rows *w = f->wanted; w < f->wanted + f->wanted_count; w++)
        for (int64_t at = 0; at < columns * w->element_bytes; at += CACHE_LINE) {
            const char *line = w->data + row * w->pitch + at;
            for (int64_t r = 0; r < rows; r++, line += w->pitch) __builtin_prefetch(line);
        }
}

INLINE vec load_bias(const kiln_finish *f, int64_t column, int64_t n) {
    return f->bias ? load_some(f->bias + column, n) : splat(0);
}

/* Runs the statement for `i` = 0, LANES, ... below `count`, with `n` lanes left. The whole vectors
 * get a copy of their own, in which `n` is a constant. */
#define EACH_VECTOR(count, ...)                                                                    \
    do {                                                                                           \
        int64_t i = 0;                                                                             \
        for (const int64_t n = LANES; i + LANES <= (count); i += LANES) __VA_ARGS__;               \
        const int64_t n = (count)-i;                                                               \
        if (n > 0) __VA_ARGS__;                                                                    \
    } while (0)
