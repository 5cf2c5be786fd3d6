/* Part of vector.h. */
#pragma once

INLINE __m256i first_lanes(int64_t n) { return (__m256i)(lane_numbers() < (int32_t)n); }

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec at_least(vec x, vec bound) { return _mm256_max_ps(bound, x); }
INLINE vec at_most(vec x, vec bound) { return _mm256_min_ps(bound, x); }
INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
INLINE vec rounded(vec x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
INLINE vec square_root(vec x) { return _mm256_sqrt_ps(x); }
INLINE bool any_lane(ivec mask) { return _mm256_movemask_ps((vec)mask); }

INLINE vec load_some(const void *from, int64_t n) {
    return n >= LANES ? load(from) : (vec)_mm256_maskload_ps(from, first_lanes(n));
}
INLINE void store_some(void *to, int64_t n, vec v) {
    if (n >= LANES)
        store(to, v);
    else
        _mm256_maskstore_ps(to, first_lanes(n), v);
}

INLINE ivec load_bytes(const void *from, int64_t n, bool is_signed) {
    int64_t word = 0;
    memcpy(&word, from, n >= LANES ? LANES : (size_t)n);
    __m128i bytes = _mm_cvtsi64_si128(word);
    return (ivec)(is_signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}
INLINE void store_bytes(void *to, int64_t n, ivec v) {
    __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    int64_t word = _mm_cvtsi128_si64(bytes);
    memcpy(to, &word, n >= LANES ? LANES : (size_t)n);
}

INLINE vec permuted(vec v, ivec lanes) { return _mm256_permutevar8x32_ps(v, (__m256i)lanes); }
INLINE vec zip_low(vec a, vec b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
INLINE vec zip_high(vec a, vec b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

/* Shuffles within halves cost less than zips, which cross them. */
#define HAS_TRANSPOSE
INLINE void transpose(vec *v) {
    vec zipped[LANES];
    UNROLLED (int round = 0; round < 2; round++) {
        UNROLLED (int i = 0; i < LANES; i += 2) {
            int first = i / 4 * 4 + i / 2 % 2;
            zipped[i] = _mm256_unpacklo_ps(v[first], v[first + 2]);
            zipped[i + 1] = _mm256_unpackhi_ps(v[first], v[first + 2]);
        }
        UNROLLED (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
    UNROLLED (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(zipped[i], zipped[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(zipped[i], zipped[i + 4], 0x31);
    }
}

INLINE ivec add_pair_products(ivec sum, ivec a, ivec b) {
    return (ivec)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
}
