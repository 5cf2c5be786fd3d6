/* Part of vector.h: four lanes, in NEON or in portable C. */
#pragma once

INLINE vec if_less(vec a, vec b, vec then, vec otherwise) { return choose(a < b, then, otherwise); }
INLINE vec permuted(vec v, ivec lanes) {
    return (vec){v[lanes[0] & 3], v[lanes[1] & 3], v[lanes[2] & 3], v[lanes[3] & 3]};
}
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }
INLINE bool any_lane(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE vec load_some(const void *from, int64_t n) {
    if (n >= LANES) return load(from);
    const float *x = from;
    return (vec){x[0], n > 1 ? x[1] : 0, n > 2 ? x[2] : 0, 0};
}
INLINE void store_some(void *to, int64_t n, vec v) {
    float *x = to;
    if (n >= LANES) {
        store(to, v);
        return;
    }
    x[0] = v[0];
    if (n > 1) x[1] = v[1];
    if (n > 2) x[2] = v[2];
}

INLINE ivec load_bytes(const void *from, int64_t n, bool is_signed) {
    ivec v = {0};
    UNROLLED (int i = 0; i < LANES; i++)
        if (i < n) v[i] = is_signed ? ((const int8_t *)from)[i] : ((const uint8_t *)from)[i];
    return v;
}
INLINE void store_bytes(void *to, int64_t n, ivec v) {
    UNROLLED (int i = 0; i < LANES; i++)
        if (i < n) ((uint8_t *)to)[i] = (uint8_t)v[i];
}

#ifdef KILN_NEON

INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec at_least(vec x, vec bound) { return vmaxq_f32(x, bound); }
INLINE vec at_most(vec x, vec bound) { return vminq_f32(x, bound); }
INLINE vec rounded(vec x) { return vrndnq_f32(x); }
INLINE vec square_root(vec x) { return vsqrtq_f32(x); }

INLINE ivec add_pair_products(ivec sum, ivec a, ivec b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return vaddq_s32(sum, vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b)));
}

#else

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec at_least(vec x, vec bound) { return if_less(x, bound, bound, x); }
INLINE vec at_most(vec x, vec bound) { return if_less(bound, x, bound, x); }
INLINE vec square_root(vec x) { return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }

INLINE vec rounded(vec x) {
    vec whole = splat(0x1p23F); /* from here up, floats have no fraction */
    return if_less(magnitude(x), whole, with_sign_of(magnitude(x) + whole - whole, x), x);
}

/* The operands are widened bytes, so their products fit in 16 bits. */
INLINE ivec add_pair_products(ivec sum, ivec a, ivec b) {
    typedef int16_t pairs __attribute__((vector_size(sizeof(ivec))));
    uvec products = (uvec)((pairs)a * (pairs)b);
    return (ivec)((uvec)sum + (uvec)(((ivec)(products << 16) >> 16) + ((ivec)products >> 16)));
}

#endif
