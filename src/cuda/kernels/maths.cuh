// The pointwise primitives over value types, as graph/ops.h and base/dtype.h define them.
#pragma once

template <class T> constexpr bool is_signed = (T)-1 < (T)0;

template <class T> DEVICE T highest() {
    if constexpr (is_real<T>)
        return INFINITY;
    else
        return (T)(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> DEVICE T lowest() {
    if constexpr (is_real<T>)
        return -INFINITY;
    else
        return is_signed<T> ? (T)(-highest<T>() - 1) : (T)0;
}

// A float to an integer type: truncated and saturating, with NaN as 0.
template <class T, class Real>
DEVICE T saturate(Real x, T low = lowest<T>(), T high = highest<T>()) {
    return x != x ? (T)0 : x <= (Real)low ? low : x >= (Real)high ? high : (T)x;
}

template <class Narrow> DEVICE float rounded_to(float x) { return to_float(from_float<Narrow>(x)); }

// `ratio` is x / scale. The type is at most 16 bits wide.
template <class T> DEVICE T quantized(float ratio, int zero, int low, int high) {
    return (T)(min(max(__float2int_rn(ratio), low - zero), high - zero) + zero);
}

// Conversions take a slow unit. In a sum with this, a float is rounded to an integer, and shows
// that in its last bits.
constexpr float ROUNDER = 0x1.8p23f;
DEVICE float rounded_plus(float x, float whole) { return x + ROUNDER - (ROUNDER - whole); }
DEVICE float byte_to_float(int x) { return __int_as_float(__float_as_int(ROUNDER) + x) - ROUNDER; }
DEVICE float byte_to_float(float widened) { return widened; }

// The compiler would fuse a plain product with the addition that follows, and leave out its
// rounding.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

namespace exact {

// Signed integers wrap, so their arithmetic is done unsigned.
template <class T> DEVICE auto wrapping(T x) {
    if constexpr (is_real<T>)
        return x;
    else if constexpr (sizeof(T) == 8)
        return (u64)x;
    else
        return (u32)x;
}

#define LIBRARY_FUNCTION(name)                                                                     \
    DEVICE float name(float x) { return ::name##f(x); }                                            \
    DEVICE double name(double x) { return ::name(x); }
LIBRARY_FUNCTION(sqrt)
LIBRARY_FUNCTION(exp)
LIBRARY_FUNCTION(log)
LIBRARY_FUNCTION(log1p)
LIBRARY_FUNCTION(sin)
LIBRARY_FUNCTION(cos)
LIBRARY_FUNCTION(tan)
LIBRARY_FUNCTION(asin)
LIBRARY_FUNCTION(acos)
LIBRARY_FUNCTION(atan)
LIBRARY_FUNCTION(sinh)
LIBRARY_FUNCTION(cosh)
LIBRARY_FUNCTION(tanh)
LIBRARY_FUNCTION(asinh)
LIBRARY_FUNCTION(acosh)
LIBRARY_FUNCTION(atanh)
LIBRARY_FUNCTION(erf)
LIBRARY_FUNCTION(erfc)
LIBRARY_FUNCTION(floor)
LIBRARY_FUNCTION(ceil)
LIBRARY_FUNCTION(rint)
template <class T> DEVICE T round(T x) { return rint(x); }

template <class T> DEVICE bool is_negative(T x) {
    if constexpr (is_signed<T>) return x < 0;
    return false;
}

template <class T> DEVICE T neg(T x) { return (T)-wrapping(x); }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE double abs(double x) { return fabs(x); }
template <class T> DEVICE T abs(T x) { return is_negative(x) ? neg(x) : x; }
template <class T> DEVICE T sign(T x) { return x > 0 ? (T)1 : is_negative(x) ? (T)-1 : x; }
template <class T> DEVICE T relu(T x) { return greatest(x, (T)0); }
template <class T> DEVICE T sigmoid(T x) { return 1 / (1 + exp(neg(x))); }
template <class T> DEVICE T silu(T x) { return x / (1 + exp(neg(x))); }
template <class T> DEVICE T gelu(T x) { return (T)0.5 * x * erfc(x * (T)-0.70710678118654752); }
template <class T> DEVICE T gelu_tanh(T x) {
    return x * sigmoid(x * ((T)1.5957691216057308 + (T)0.071354816272600250 * x * x));
}
template <class T> DEVICE T softplus(T x) { return relu(x) + log1p(exp(neg(abs(x)))); }
template <class T> DEVICE bool is_nan(T x) { return x != x; }
template <class T> DEVICE bool is_inf(T x) { return is_real<T> && abs(x) == highest<T>(); }
DEVICE bool bit_not(bool x) { return !x; }
template <class T> DEVICE T bit_not(T x) { return (T)~x; }

template <class T> DEVICE T add(T a, T b) { return (T)(wrapping(a) + wrapping(b)); }
template <class T> DEVICE T sub(T a, T b) { return (T)(wrapping(a) - wrapping(b)); }
template <class T> DEVICE T mul(T a, T b) { return (T)(wrapping(a) * wrapping(b)); }

template <class T> DEVICE T div(T a, T b) {
    if constexpr (is_real<T>)
        return a / b;
    else
        return b == 0 ? (T)0 : is_signed<T> && b == (T)-1 ? neg(a) : (T)(a / b);
}

DEVICE float rem(float a, float b) { return fmodf(a, b); }
DEVICE double rem(double a, double b) { return fmod(a, b); }
template <class T> DEVICE T rem(T a, T b) {
    return b == 0 || (is_signed<T> && b == (T)-1) ? (T)0 : (T)(a % b);
}

template <class T> DEVICE T mod(T a, T b) {
    const T rest = rem(a, b);
    return rest != 0 && is_negative(rest) != is_negative(b) ? (T)(rest + b) : rest;
}

DEVICE float pow(float a, float b) { return b == 2.0f ? a * a : powf(a, b); }
DEVICE double pow(double a, double b) { return ::pow(a, b); }
template <class T> DEVICE T pow(T a, T b) {
    if (is_negative(b)) return a == 1 || a == (T)-1 ? (b & 1 ? a : (T)1) : (T)0;
    T power = 1;
    for (; b; b >>= 1, a = mul(a, a))
        if (b & 1) power = mul(power, a);
    return power;
}

template <class T> DEVICE T min(T a, T b) { return least(a, b); }
template <class T> DEVICE T max(T a, T b) { return greatest(a, b); }
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool less_equal(T a, T b) { return a <= b; }
template <class T> DEVICE T bit_and(T a, T b) { return (T)(a & b); }
template <class T> DEVICE T bit_or(T a, T b) { return (T)(a | b); }
template <class T> DEVICE T bit_xor(T a, T b) { return (T)(a ^ b); }
template <class T> DEVICE T shift_left(T a, T b) {
    return (u64)b < 8 * sizeof(T) ? (T)(wrapping(a) << b) : (T)0;
}
template <class T> DEVICE T shift_right(T a, T b) {
    return (u64)b < 8 * sizeof(T) ? (T)(a >> b) : is_negative(a) ? (T)-1 : (T)0;
}

} // namespace exact

// For floats that end up in 16 bits or fewer. These sit in the epilogues of matrix products, where
// each use of the special-function unit costs as much as 128 steps along K.
namespace fast {
using namespace exact;

DEVICE float sqrt(float x) { return approximate_sqrt(x); }
DEVICE float exp(float x) { return approximate_exp2(x * LOG2_E); }
DEVICE float tanh(float x) { return approximate_tanh(x); }
DEVICE float div(float a, float b) { return __fdividef(a, b); }
DEVICE float sigmoid(float x) { return fmaf(approximate_tanh(0.5f * x), 0.5f, 0.5f); }

// For an FP32 result of a 16-bit number: about 20 bits, even of the smallest scores.
DEVICE float fine_sigmoid(float x) { return approximate_reciprocal(1 + exp(-x)); }

DEVICE float silu(float x) {
    const float half = 0.5f * x;
    return fmaf(half, approximate_tanh(half), half);
}

// A minimax fit of atanh(erf(x / sqrt 2)), which leaves GELU within 2.6e-5. The square is capped
// where tanh has saturated, before the polynomial turns.
DEVICE float gelu(float x) {
    const float square = fminf(x * x, 50.0f), half = 0.5f * x;
    const float slope = fmaf(fmaf(-3.5151679e-4f, square, 3.7005646e-2f), square, 0.79750788f);
    return fmaf(half, approximate_tanh(x * slope), half);
}

// For 8 bits: GELU within 2.8e-4, which is about the error of the tanh itself.
DEVICE float twice_gelu_times(float x, float factor) {
    const float half = factor * x, slope = fmaf(0.03471f, x * x, 0.800125f);
    return fmaf(half, approximate_tanh(x * slope), half);
}

DEVICE float gelu_tanh(float x) {
    const float half = 0.5f * x, slope = fmaf(0.035677408f, x * x, 0.79788456f);
    return fmaf(half, approximate_tanh(x * slope), half);
}

} // namespace fast

// What a norm multiplies by, from the means of the elements and of their squares. As in
// graph/ops/reduce.c, elements that are all alike get zero.
DEVICE float norm_scale(float mean, float square, float epsilon) {
    const float variance = fmaf(-mean, mean, square);
    return variance <= mean * mean * 0x1p-20f ? 0.0f : rsqrtf(variance + epsilon);
}
