/* Reads the parts of a packed panel. */
#pragma once

#include "cpu/kernels/packed.h"
#include "cpu/kernels/vector.h"

enum {
    VECTORS = KILN_PANEL_VECTORS,
    WORD_PITCH = VECTORS * sizeof(vec),
    RUN = 16, /* terms that are unrolled */
    /* The processor's own prefetcher stops at each page. */
    LOOKAHEAD_BYTES = 2048
};

#define EACH_SUM(...)                                                                              \
    UNROLLED (int r = 0; r < rows; r++)                                                            \
        UNROLLED (int v = 0; v < VECTORS; v++) __VA_ARGS__

INLINE int terms_in_word(kiln_coding coding) {
    return coding == KILN_NIBBLE_CODES ? 8 : coding < KILN_HALF_CODES ? 4 : 2;
}

/* Of whole words, or whole runs of six-bit codes. */
INLINE int64_t code_bytes(kiln_coding coding, int64_t terms) {
    return (coding == KILN_SIX_BIT_CODES ? terms / RUN * 3 : terms / terms_in_word(coding)) *
           WORD_PITCH;
}

INLINE void fetch_ahead(const char *word) {
    UNROLLED (int at = 0; at < WORD_PITCH; at += 64)
        __builtin_prefetch(word + at + LOOKAHEAD_BYTES);
}

INLINE int bits_of(kiln_coding coding) {
    return coding == KILN_NIBBLE_CODES ? 4 : coding == KILN_SIX_BIT_CODES ? 6 : 8;
}

/* Integer codes change between signed and unsigned by their top bit, which lifts them by a half of
 * their range. */
INLINE float lift_of(const kiln_panel_format *f, bool as_signed) {
    if (f->coding > KILN_BYTE_CODES || f->is_signed == as_signed) return 0;
    return (as_signed ? -1.0F : 1.0F) * (float)(1 << (bits_of(f->coding) - 1));
}

INLINE ivec flip_of(const kiln_panel_format *f, bool as_signed) {
    uint32_t tops =
        f->coding == KILN_NIBBLE_CODES ? 0x88888888 : 0x01010101U << (bits_of(f->coding) - 1);
    return (ivec){0} + (int32_t)(f->is_signed == as_signed ? 0 : tops);
}

/* The four words of a run of six-bit codes, as bytes. */
INLINE void unpack_six_bits(const char *run, ivec flip, ivec (*words)[VECTORS]) {
    UNROLLED (int v = 0; v < VECTORS; v++) words[3][v] = flip;
    UNROLLED (int i = 0; i < 3; i++, run += WORD_PITCH) {
        fetch_ahead(run);
        UNROLLED (int v = 0; v < VECTORS; v++) {
            const uvec word = (uvec)in_register(load(run + v * sizeof(vec)));
            words[i][v] = ((ivec)word ^ flip) & 0x3F3F3F3F;
            words[3][v] ^= (ivec)(word >> (6 - 2 * i) & 0x03030303U << 2 * i);
        }
    }
}

typedef uint16_t halves __attribute__((vector_size(LANES * 2)));

INLINE halves load_halves(const char *from) {
    halves h;
    memcpy(&h, from, sizeof h);
    return h;
}

INLINE uvec zero_extended(halves h) {
#if defined(KILN_AVX512)
    return (uvec)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(KILN_AVX2)
    return (uvec)_mm256_cvtepu16_epi32((__m128i)h);
#else
    return __builtin_convertvector(h, uvec);
#endif
}

/* A float of few exponent bits, given FP32's place for its fields and none of its sign. Subnormal
 * numbers are made by subtraction, since multiplying one is slow. */
INLINE vec rebiased(uvec fields, int bias) {
    vec least = (vec)((uvec){0} + ((128U - bias) << 23));
    vec normal = (vec)(fields + ((127U - bias) << 23));
    return at_most(normal, multiply_add(normal, splat(2), -least));
}

INLINE vec from_halves(halves h) {
#if defined(KILN_AVX512)
    return _mm512_cvtph_ps((__m256i)h);
#elif defined(KILN_AVX2)
    return _mm256_cvtph_ps((__m128i)h);
#elif defined(KILN_NEON)
    return vcvt_f32_f16((float16x4_t)h);
#else
    uvec bits = zero_extended(h), fields = (bits & 0x7FFF) << 13;
    uvec not_finite = (uvec)((ivec)fields >= 0x7C00 << 13) & 0x7F800000;
    return (vec)((uvec)rebiased(fields, 15) | not_finite | (bits & 0x8000) << 16);
#endif
}

INLINE void load_factors(const char *from, kiln_dtype dtype, vec *factors) {
    UNROLLED (int v = 0; v < VECTORS; v++) {
        const char *narrow = from + v * sizeof(halves);
        factors[v] = dtype == KILN_FLOAT16   ? from_halves(load_halves(narrow))
                     : dtype == KILN_FLOAT32 ? load(from + v * sizeof(vec))
                                             : (vec)(zero_extended(load_halves(narrow)) << 16);
    }
}

/* An integer code is masked where it lies in its half of the word, which saves a shift. It is then
 * too large by this power of two. */
INLINE int place_of(kiln_coding coding, int term) {
    return coding > KILN_BYTE_CODES ? 0 : term * 32 / terms_in_word(coding) % 16;
}

/* One term of a word, for vector v of the filters. */
INLINE vec term_of(kiln_coding coding, const char *word, int v, int term, ivec flip) {
    if (coding == KILN_HALF_CODES)
        return from_halves(load_halves(word + (term * VECTORS + v) * sizeof(halves)));
    uvec codes = (uvec)load(word + v * sizeof(vec));
    if (coding == KILN_BFLOAT_CODES) return (vec)(term ? codes & 0xFFFF0000 : codes << 16);
    if (coding == KILN_E4M3_CODES) {
        codes <<= 24 - 8 * term;
        return with_sign_of(rebiased(codes >> 4 & 0x7F << 20, 7), (vec)codes);
    }
    codes ^= (uvec)flip;
    if (2 * term >= terms_in_word(coding)) codes >>= 16;
    uint32_t mask = coding == KILN_NIBBLE_CODES ? 15 : 255;
    return to_float((ivec)(codes & mask << place_of(coding, term)));
}

INLINE vec lane_sums(vec x) {
    UNROLLED (int span = LANES / 2; span; span /= 2) x += permuted(x, lane_numbers() ^ span);
    return x;
}
