/* Transcendental functions on vectors, within a few units in the last place. The polynomials are
 * minimax fits over the ranges that they are used on. */
#pragma once

#include "cpu/kernels/vector.h"

INLINE vec horner(vec x, const float *coefficients, int count) {
    vec sum = splat(coefficients[0]);
    UNROLLED (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}
#define POLYNOMIAL(x, ...)                                                                         \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

/* Adding this leaves a small number rounded, as an integer in the low bits. */
static const float ROUNDER = 0x1.8p23F;
static const float LOG2_E = 1.44269502F, LN2_HIGH = 0.693359375F, LN2_LOW = -2.12194442e-4F;

/* Adding this instead leaves the exponent field of 2^n there, for n from -127 (which gives zero) to
 * 128 (which gives infinity). */
static const float EXPONENT_ROUNDER = 0x1.8p23F + 127;
INLINE vec power_of_two(vec biased) { return (vec)((uvec)biased << 23); }

/* exp(x) / 2^n */
INLINE vec exp_remainder(vec x, vec n) {
    vec r = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x));
    return POLYNOMIAL(r, 0.00138146128F, 0.00836871006F, 0.041668389F, 0.166665211F, 0.49999994F, 1,
                      1);
}

/* For x from -88 to 88. */
INLINE vec exp_in_range(vec x) {
    vec biased = multiply_add(x, splat(LOG2_E), splat(EXPONENT_ROUNDER));
    return exp_remainder(x, biased - EXPONENT_ROUNDER) * power_of_two(biased);
}

/* For x up to 88. Gives zero for nearly all subnormals, which would slow the sums that follow. */
INLINE vec exp_flushed(vec x) { return exp_in_range(at_least(x, splat(-88))); }

INLINE vec vec_exp(vec x) {
    x = at_most(at_least(x, splat(-104)), splat(89));
    vec n = multiply_add(x, splat(LOG2_E), splat(ROUNDER)) - ROUNDER;
    vec half = multiply_add(n, splat(0.5F), splat(EXPONENT_ROUNDER));
    vec partly = exp_remainder(x, n) * power_of_two(half);
    return partly * power_of_two(n - (half - EXPONENT_ROUNDER) + EXPONENT_ROUNDER);
}

/* log(1 + f) for f from -0.5 to 1, as 2 atanh(f / (2 + f)). */
INLINE vec log_near_one(vec f) {
    vec s = f / (2 + f);
    return s * POLYNOMIAL(s * s, 2.F / 13, 2.F / 11, 2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3, 2);
}

INLINE vec vec_log(vec x) {
    vec least_normal = splat(0x1p-126F);
    uvec bits = (uvec)if_less(x, least_normal, x * 0x1p24F, x);
    ivec exponent = (ivec)(bits - (uvec)splat(0.707106769F)) >> 23;
    vec n = to_float(exponent) - if_less(x, least_normal, splat(24), splat(0));
    vec rest = log_near_one((vec)(bits - ((uvec)exponent << 23)) - 1);
    vec y = multiply_add(n, splat(LN2_HIGH), multiply_add(n, splat(LN2_LOW), rest));
    y = if_less(splat(0), x, y, choose(x == 0, splat(-INFINITY), splat(NAN)));
    return if_less(x, splat(INFINITY), y, x);
}

/* With x = r - n ln 2 and c = r coth(r / 2), exp(-x) is 2^n (c - r) / (c + r), whose division the
 * sigmoid's own absorbs. At the lower bound 2^n is infinite, and the result zero. */
INLINE vec vec_sigmoid(vec x) {
    x = at_most(at_least(x, splat(-89)), splat(80));
    vec biased = multiply_add(x, splat(-LOG2_E), splat(EXPONENT_ROUNDER));
    vec n = biased - EXPONENT_ROUNDER;
    vec r = multiply_add(n, splat(LN2_LOW), multiply_add(n, splat(LN2_HIGH), x));
    vec c = POLYNOMIAL(r * r, -0.0027668F, 0.16666625F, 2), sum = c + r;
    return sum / multiply_add(c - r, power_of_two(biased), sum);
}
INLINE vec times_sigmoid(vec y, vec x) { return y * vec_sigmoid(x); }
INLINE vec vec_silu(vec x) { return times_sigmoid(x, x); }
INLINE vec vec_gelu_tanh(vec x) {
    return times_sigmoid(x, x * POLYNOMIAL(x * x, 0.0713548139F, 1.59576917F));
}

INLINE vec vec_softplus(vec x) {
    return at_least(x, splat(0)) + log_near_one(exp_flushed(-magnitude(x)));
}

INLINE vec vec_tanh(vec x) {
    vec a = at_most(magnitude(x), splat(10)), s = a * a;
    vec small =
        POLYNOMIAL(s, -0.00566078443F, 0.0206020027F, -0.0537292287F, 0.133313283F, -0.333332777F);
    vec large = 1 - 2 / (exp_in_range(a + a) + 1);
    return with_sign_of(if_less(s, splat(0.4F), multiply_add(small * s, a, a), large), x);
}

/* The chance that a standard normal variable exceeds `a`, for `a` from 0 to 6. */
INLINE vec normal_tail(vec a) {
    vec power = POLYNOMIAL(a, -8.46906744e-07F, 1.49327843e-05F, -6.94632472e-05F, -0.000412564696F,
                           0.00740371738F, -0.0527093746F, -0.459148258F, -1.15111053F, -1);
    vec biased = power + EXPONENT_ROUNDER;
    vec fraction = POLYNOMIAL(power - (biased - EXPONENT_ROUNDER), 0.00132647273F, 0.00967151299F,
                              0.0555073358F, 0.240222424F, 0.693147004F, 1);
    return fraction * power_of_two(biased);
}

/* As x times its gate, it is NaN at -inf. */
INLINE vec vec_gelu(vec x) {
    vec a = at_most(magnitude(x), splat(6)), relu = if_less(x, splat(0), x * 0, x);
    return if_less(a, splat(6), multiply_add(-a, normal_tail(a), relu), relu);
}

INLINE vec vec_erf(vec x) {
    vec a = at_most(magnitude(x), splat(4.2F));
    vec small = a * POLYNOMIAL(a * a, 7.88871184e-05F, -0.00080207095F, 0.00518951891F,
                               -0.026854435F, 0.112835996F, -0.37612626F, 1.12837911F);
    vec large = multiply_add(splat(-2), normal_tail(a * 1.41421354F), splat(1));
    return with_sign_of(if_less(a, splat(1), small, large), x);
}

/* sin(x + phase * pi). Half turns come off in FP64, where their product with PI_HIGH is exact.
 * Larger arguments go to the C library. */
INLINE vec shifted_sine(vec x, float phase, float (*slowly)(float)) {
    typedef double doubles __attribute__((vector_size(LANES * 8)));
    const double PI_HIGH = 0x1.921fb544p1, PI_LOW = 0x1.0b4611a626331p-33;
    vec biased = multiply_add(x, splat(0.318309873F), splat(phase)) + ROUNDER;
    doubles turns = __builtin_convertvector(biased - ROUNDER - phase, doubles);
    doubles rest = __builtin_convertvector(x, doubles) - turns * PI_HIGH - turns * PI_LOW;
    vec r = (vec)((uvec) __builtin_convertvector(rest, vec) ^ (uvec)biased << 31), s = r * r;
    vec y = r * POLYNOMIAL(s, 1.F / 6227020800.F, -1.F / 39916800, 1.F / 362880, -1.F / 5040,
                           1.F / 120, -1.F / 6, 1);
    ivec is_large = magnitude(x) > 1e5F;
    if (any_lane(is_large))
        for (int lane = 0; lane < LANES; lane++)
            if (is_large[lane]) y[lane] = slowly(x[lane]);
    return y;
}
INLINE vec vec_sin(vec x) { return shifted_sine(x, 0, sinf); }
INLINE vec vec_cos(vec x) { return shifted_sine(x, 0.5F, cosf); }

/* Turns the point (1, |x|) back by the nearest eighth of a circle. */
INLINE vec vec_atan(vec x) {
    const vec a = magnitude(x), one = splat(1), low = splat(0.414213568F),
              high = splat(2.41421366F);
    vec t = if_less(high, a, -one, if_less(low, a, a - 1, a)) /
            if_less(high, a, a, if_less(low, a, a + 1, one));
    vec turned =
        if_less(high, a, splat(1.57079637F), if_less(low, a, splat(0.785398185F), splat(0)));
    vec s = t * t;
    return with_sign_of(
        turned +
            multiply_add(
                POLYNOMIAL(s, 0.0805684701F, -0.138788909F, 0.199778572F, -0.333329558F) * s, t, t),
        x);
}
