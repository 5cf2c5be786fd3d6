/* Rounding to BF16, and functions that are only as exact as such a result can show. The
 * polynomials are minimax fits. */
#pragma once

#include "cpu/kernels/vector.h"

#ifdef KILN_AVX512

/* The 16 of `low`, and then those of `high`. */
INLINE __m512i bfloats_of(vec low, vec high) {
    __m512i both;
    __asm__("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(high), "v"(low));
    return both;
}

INLINE vec rounded_to_bfloat(vec x) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm512_castsi512_si256(bfloats_of(x, x))) << 16);
}

/* Zero where x is NaN. */
INLINE vec if_ordered(vec x, vec then) { return (vec)((ivec)then & (x == x)); } // NOLINT

/* 2^x, within 9e-5. */
INLINE vec rough_power_of_two(vec x) {
    const vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vec power = multiply_add(f, splat(0.07706858F), splat(0.22764331F));
    power = multiply_add(multiply_add(power, f, splat(0.69511717F)), f, splat(1));
    return _mm512_scalef_ps(power, x);
}

INLINE vec gated_by(vec x, vec exponent) {
    return x * (vec)_mm512_rcp14_ps(1 + rough_power_of_two(exponent));
}

INLINE vec rough_silu(vec x) { return gated_by(x, x * -1.44269502F); }

INLINE vec rough_gelu(vec x) {
    const vec s = at_most(x * x, splat(49));
    const vec slope = multiply_add(s, splat(0.00101448186F), splat(-0.106776729F));
    return gated_by(x, x * multiply_add(slope, s, splat(-2.30112048F)));
}

#endif
