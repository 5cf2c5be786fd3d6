/* Part of vector.h. */
#pragma once

/* A mask costs less than a branch, so it is left out only where the compiler can see to. */
INLINE bool is_whole(int64_t n) { return __builtin_constant_p(n >= LANES) && n >= LANES; }
INLINE __mmask16 first_lanes(int64_t n) { return (__mmask16)((1U << kiln_min(n, LANES)) - 1); }

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec at_least(vec x, vec bound) { return _mm512_max_ps(bound, x); }
INLINE vec at_most(vec x, vec bound) { return _mm512_min_ps(bound, x); }
INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}
INLINE vec rounded(vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
INLINE vec square_root(vec x) { return _mm512_sqrt_ps(x); }
INLINE bool any_lane(ivec mask) { return _mm512_movepi32_mask((__m512i)mask); }

INLINE vec load_some(const void *from, int64_t n) {
    return is_whole(n) ? load(from) : (vec)_mm512_maskz_loadu_ps(first_lanes(n), from);
}
INLINE void store_some(void *to, int64_t n, vec v) {
    if (is_whole(n))
        store(to, v);
    else
        _mm512_mask_storeu_ps(to, first_lanes(n), v);
}

INLINE ivec load_bytes(const void *from, int64_t n, bool is_signed) {
    __m128i bytes =
        is_whole(n) ? _mm_loadu_si128(from) : _mm_maskz_loadu_epi8(first_lanes(n), from);
    return (ivec)(is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}
INLINE void store_bytes(void *to, int64_t n, ivec v) {
    __m128i bytes = _mm512_cvtepi32_epi8((__m512i)v);
    if (is_whole(n))
        _mm_storeu_si128(to, bytes);
    else
        _mm_mask_storeu_epi8(to, first_lanes(n), bytes);
}

INLINE vec permuted(vec v, ivec lanes) { return _mm512_permutexvar_ps((__m512i)lanes, v); }
INLINE vec zip_from(vec a, vec b, int first) {
    ivec lane = lane_numbers();
    return _mm512_permutex2var_ps(a, (__m512i)(first + (lane >> 1) + (lane & 1) * LANES), b);
}
INLINE vec zip_low(vec a, vec b) { return zip_from(a, b, 0); }
INLINE vec zip_high(vec a, vec b) { return zip_from(a, b, LANES / 2); }

INLINE ivec add_pair_products(ivec sum, ivec a, ivec b) {
    return (ivec)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b));
}
