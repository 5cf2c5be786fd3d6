/* Integer codes times rows that are rounded to 8 bits, with a scale for each step. The including
 * file defines HAS_DOT: whether there is an instruction that sums four products of bytes. */
#pragma once

#include "cpu/kernels/packed_panel.h"

#include <float.h>

enum { MOST_ROWS = REGISTERS / 4 };

#define CODINGS(X) X(KILN_NIBBLE_CODES) X(KILN_SIX_BIT_CODES) X(KILN_BYTE_CODES)

/* For nibbles, each eight terms have the even ones first, as a word's low nibbles are. */
typedef struct {
    int8_t terms[KILN_LONGEST_STEP];
    float scale, offset;
} record;

#if defined(KILN_AVX512)
#define X86(name, ...) (ivec) _mm512_##name(__VA_ARGS__)
typedef __m512i native;
#elif defined(KILN_AVX2)
#define X86(name, ...) (ivec) _mm256_##name(__VA_ARGS__)
typedef __m256i native;
#endif

#if HAS_DOT

/* In assembly, as in tile_bytes.h. */
INLINE ivec accumulate(kiln_coding coding, ivec sum, ivec codes, ivec terms) {
    (void)coding;
#if defined(KILN_AVX512)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(terms));
#elif defined(KILN_AVX2)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(terms));
#else
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sum)
            : "w"(codes), "w"(terms));
#endif
    return sum;
}

INLINE ivec whole_sum(kiln_coding coding, ivec sum) { return (void)coding, sum; }

INLINE ivec add_six_bit_words(ivec sum, ivec first, ivec second, const int8_t *terms) {
    sum = accumulate(KILN_SIX_BIT_CODES, sum, first, load_word(terms));
    return accumulate(KILN_SIX_BIT_CODES, sum, second, load_word(terms + 4));
}

#else

/* A step of nibbles sums within 16 bits. Pairs of bytes do only if their codes are signed, and the
 * instruction takes them unsigned, so their signs go to the terms. */
INLINE ivec accumulate(kiln_coding coding, ivec sum, ivec codes, ivec terms) {
    if (coding == KILN_NIBBLE_CODES) {
        sum = X86(add_epi16, (native)sum, (native)X86(maddubs_epi16, (native)codes, (native)terms));
    } else {
#if defined(KILN_AVX512)
        terms = X86(mask_sub_epi8, (native)terms, _mm512_movepi8_mask((native)codes), (native){0},
                    (native)terms);
#else
        terms = X86(sign_epi8, (native)terms, (native)codes);
#endif
        ivec pairs = X86(maddubs_epi16, (native)X86(abs_epi8, (native)codes), (native)terms);
        sum = add_pair_products(sum, pairs, (ivec){0} + 0x10001);
    }
    __asm__("" : "+v"(sum)); /* or the compiler makes a tree of the sums, and spills it */
    return sum;
}

INLINE ivec whole_sum(kiln_coding coding, ivec sum) {
    return coding > KILN_NIBBLE_CODES ? sum
                                      : add_pair_products((ivec){0}, sum, (ivec){0} + 0x10001);
}

/* Four products of six bits sum within 16, so two words share one widening. */
INLINE ivec add_six_bit_words(ivec sum, ivec first, ivec second, const int8_t *terms) {
    ivec pairs = X86(maddubs_epi16, (native)first, (native)load_word(terms));
    pairs = accumulate(KILN_NIBBLE_CODES, pairs, second, load_word(terms + 4));
    sum = add_pair_products(sum, pairs, (ivec){0} + 0x10001);
    __asm__("" : "+v"(sum));
    return sum;
}

#endif

INLINE bool takes_signed(kiln_coding coding) {
    return coding == KILN_BYTE_CODES && (!HAS_DOT || LANES == 4);
}

INLINE vec scaled(vec sum, const record *x, vec offset) {
    return multiply_add(sum, splat(x->scale), offset);
}

INLINE void add_run(int rows, kiln_coding coding, const char *codes, const record *x, int first,
                    ivec flip, ivec (*whole)[VECTORS]) {
    if (coding == KILN_SIX_BIT_CODES) {
        ivec words[4][VECTORS];
        unpack_six_bits(codes + code_bytes(coding, first), flip, words);
        UNROLLED (int i = 0; i < 4; i += 2)
            EACH_SUM(whole[r][v] = add_six_bit_words(whole[r][v], words[i][v], words[i + 1][v],
                                                     x[r].terms + first + (int64_t)4 * i));
        return;
    }
    const int each = terms_in_word(coding);
    UNROLLED (int k = first; k < first + RUN; k += 4) {
        const char *word = codes + k / each * WORD_PITCH;
        if (k % each == 0) fetch_ahead(word);
        ivec weights[VECTORS];
        UNROLLED (int v = 0; v < VECTORS; v++) {
            uvec bytes = (uvec)load(word + v * sizeof(vec)) ^ (uvec)flip;
            weights[v] = (ivec)(each == 4 ? bytes : bytes >> k % each & 0x0F0F0F0F);
        }
        EACH_SUM(whole[r][v] =
                     accumulate(coding, whole[r][v], weights[v], load_word(x[r].terms + k)));
    }
}

INLINE void sum_step(int rows, kiln_coding coding, const char *codes, const record *x, int terms,
                     ivec flip, vec (*sum)[VECTORS]) {
    ivec whole[MOST_ROWS][VECTORS];
    EACH_SUM(whole[r][v] = (ivec){0});
    add_run(rows, coding, codes, x, 0, flip, whole);
    if (terms > RUN) add_run(rows, coding, codes, x, RUN, flip, whole);
    EACH_SUM(sum[r][v] = to_float(whole_sum(coding, whole[r][v])));
}

#include "cpu/kernels/packed_tile.h"

INLINE vec load_terms(const float *row, int k, bool evens_first) {
    if (!evens_first) return load(row + k);
#if defined(KILN_NEON)
    float32x4x2_t sorted = vld2q_f32(row + k / 8 * 8);
    return k % 8 ? sorted.val[1] : sorted.val[0];
#else
    ivec lane = lane_numbers();
    return permuted(load(row + k), (lane & 8) | (lane & 3) << 1 | (lane >> 2 & 1));
#endif
}

/* A NaN or an infinity spoils the step's scale, and so every sum that it is part of. */
INLINE void stage_steps(const kiln_panel_format *f, const float *row, char *records, int64_t pitch,
                        int step) {
    const float factor = offset_factor(f);
    const bool evens_first = f->coding == KILN_NIBBLE_CODES;
    for (const float *end = row + f->depth; row < end; row += step, records += pitch) {
        record *to = (record *)records;
        vec largest = splat(127 * FLT_MIN), sum = splat(0);
        UNROLLED (int k = 0; k < step; k += LANES)
            largest = maximum(magnitude(load(row + k)), largest);
        UNROLLED (int span = LANES / 2; span; span /= 2)
            largest = maximum(largest, permuted(largest, lane_numbers() ^ span));
        const vec inverse = splat(127 / largest[0]);
        UNROLLED (int k = 0; k < step; k += LANES) {
            vec terms = rounded(load_terms(row, k, evens_first) * inverse);
            sum += terms;
            store_bytes(to->terms + k, LANES, to_int(terms));
        }
        to->scale = largest[0] * (1.0F / 127);
        to->offset = lane_sums(sum)[0] * factor * to->scale;
    }
}

static void stage(const kiln_panel_format *f, const float *row, char *records, int64_t pitch) {
    if (f->step == RUN)
        stage_steps(f, row, records, pitch, RUN);
    else
        stage_steps(f, row, records, pitch, KILN_LONGEST_STEP);
}

#define BYTE_KERNELS                                                                               \
    { stage, multiply, MOST_ROWS, sizeof(record) }
