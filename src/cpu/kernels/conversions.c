/* Casts, and the ways into and out of 8 bits. */
#include "cpu/kernels/blocks.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 2)));
INLINE void store_shorts(void *to, int64_t n, ivec v) {
    shorts narrow = __builtin_convertvector(v, shorts);
    memcpy(to, &narrow, (size_t)n * 2);
}

INLINE uvec load_shorts(const void *from, int64_t n) {
    shorts narrow = {0};
    memcpy(&narrow, from, (size_t)n * 2);
    return __builtin_convertvector(narrow, uvec);
}

INLINE ivec to_bfloat(vec x) {
    uvec bits = (uvec)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    return (ivec)((uvec)choose(x == x, (vec)nearest, (vec)(bits | 0x400000)) >> 16); // NOLINT
}

/* The finite magnitude that these bits have in a narrow float. */
INLINE vec widened(ivec size, int mantissa, int bias) {
    vec normal = (vec)((size << (23 - mantissa)) + ((127 - bias) << 23));
    return choose(size < 1 << mantissa, to_float(size) * (2.0F / (float)(1 << (bias + mantissa))),
                  normal);
}

INLINE vec from_half_bits(const void *from, int64_t n) {
#ifdef KILN_AVX512
    if (n >= LANES) return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#endif
    uvec bits = load_shorts(from, n);
    ivec size = (ivec)bits & 0x7fff;
    vec wide = choose(size < 0x7c00, widened(size, 10, 15), (vec)(size << 13 | 0x7f800000));
    return with_sign_of(wide, (vec)(bits << 16));
}

INLINE vec from_e4m3_bits(ivec bits) {
    ivec size = bits & 0x7f;
    return with_sign_of(choose(size < 0x7f, widened(size, 3, 7), splat(NAN)),
                        (vec)((uvec)bits << 24));
}

BLOCK_FUNCTION(from_half, 4, 2, 0, 0, store_some(out, n, from_half_bits(a, n)))
BLOCK_FUNCTION(from_e4m3, 4, 1, 0, 0, store_some(out, n, from_e4m3_bits(UNSIGNED(a))))
BLOCK_FUNCTION(from_int32, 4, 4, 0, 0, store_some(out, n, to_float((ivec)WORDS(a))))
BLOCK_FUNCTION(from_uint32, 4, 4, 0, 0, store_some(out, n, __builtin_convertvector(WORDS(a), vec)))
BLOCK_FUNCTION(from_int8, 4, 1, 0, 0, store_some(out, n, to_float(SIGNED(a))))
BLOCK_FUNCTION(from_uint8, 4, 1, 0, 0, store_some(out, n, to_float(UNSIGNED(a))))
BLOCK_FUNCTION(from_bool, 4, 1, 0, 0, store_some(out, n, to_float(TRUTHS(a))))
BLOCK_FUNCTION(widen_int8, 2, 1, 0, 0, store_shorts(out, n, SIGNED(a)))
BLOCK_FUNCTION(widen_uint8, 2, 1, 0, 0, store_shorts(out, n, UNSIGNED(a)))
BLOCK_FUNCTION(from_bfloat, 4, 2, 0, 0, store_some(out, n, (vec)(load_shorts(a, n) << 16)))
BLOCK_FUNCTION(narrow_to_bfloat, 2, 4, 0, 0, store_shorts(out, n, to_bfloat(FLOATS(a))))

/* NaN becomes zero. */
INLINE ivec saturate(vec x, float low, float high) {
    return to_int(
        choose(x == x, at_most(at_least(x, splat(low)), splat(high)), splat(0))); // NOLINT
}
BLOCK_FUNCTION(to_int8, 1, 4, 0, 0, store_bytes(out, n, saturate(FLOATS(a), -128, 127)))
BLOCK_FUNCTION(to_uint8, 1, 4, 0, 0, store_bytes(out, n, saturate(FLOATS(a), 0, 255)))

/* The largest float below 2^31 is 127 short of INT32_MAX. */
INLINE ivec saturate_to_words(vec x) {
    return saturate(x, -0x1p31F, 0x1p31F - 128) | ((x >= 0x1p31F) & 127);
}
BLOCK_FUNCTION(to_int32, 4, 4, 0, 0, store_some(out, n, (vec)saturate_to_words(FLOATS(a))))
BLOCK_FUNCTION(to_bool, 1, 4, 0, 0, store_bytes(out, n, (FLOATS(a) != 0) & 1))

BLOCK_FUNCTION(same_bytes, 1, 1, 0, 0, store_bytes(out, n, UNSIGNED(a)))
BLOCK_FUNCTION(byte_truths, 1, 1, 0, 0, store_bytes(out, n, TRUTHS(a)))
BLOCK_FUNCTION(word_truths, 1, 4, 0, 0, store_bytes(out, n, (INTEGERS(a) != 0) & 1))
BLOCK_FUNCTION(low_bytes, 1, 4, 0, 0, store_bytes(out, n, INTEGERS(a)))
BLOCK_FUNCTION(int8_words, 4, 1, 0, 0, store_some(out, n, (vec)SIGNED(a)))
BLOCK_FUNCTION(uint8_words, 4, 1, 0, 0, store_some(out, n, (vec)UNSIGNED(a)))
BLOCK_FUNCTION(bool_words, 4, 1, 0, 0, store_some(out, n, (vec)TRUTHS(a)))

INLINE int64_t saturate_to_index(float x) {
    if (fabsf(x) < 0x1p63F) return (int64_t)x;
    return x > 0 ? INT64_MAX : x < 0 ? INT64_MIN : 0;
}
SCALAR_FUNCTION(to_int64, int64_t, float, saturate_to_index(a))
SCALAR_FUNCTION(from_int64, float, int64_t, a)
SCALAR_FUNCTION(widen_int32, int64_t, int32_t, a)
SCALAR_FUNCTION(narrow_int64, int32_t, int64_t, a)
SCALAR_FUNCTION(uint8_indices, int64_t, uint8_t, a)
SCALAR_FUNCTION(bool_indices, int64_t, uint8_t, a != 0)
SCALAR_FUNCTION(low_index_bytes, uint8_t, int64_t, a)
SCALAR_FUNCTION(index_truths, uint8_t, int64_t, a != 0)

static kiln_block_fn *cast(kiln_dtype to, kiln_dtype from) {
    enum { TYPES = KILN_FLOAT8_E4M3 + 1 };
    static kiln_block_fn *const from_to[TYPES][TYPES] = {
        [KILN_FLOAT32] = {[KILN_BFLOAT16] = narrow_to_bfloat,
                          [KILN_INT64] = to_int64,
                          [KILN_INT32] = to_int32,
                          [KILN_INT8] = to_int8,
                          [KILN_UINT8] = to_uint8,
                          [KILN_BOOL] = to_bool},
        [KILN_FLOAT16] = {[KILN_FLOAT32] = from_half},
        [KILN_BFLOAT16] = {[KILN_FLOAT32] = from_bfloat},
        [KILN_FLOAT8_E4M3] = {[KILN_FLOAT32] = from_e4m3},
        [KILN_INT64] = {[KILN_FLOAT32] = from_int64,
                        [KILN_INT32] = narrow_int64,
                        [KILN_UINT32] = narrow_int64,
                        [KILN_INT8] = low_index_bytes,
                        [KILN_UINT8] = low_index_bytes,
                        [KILN_BOOL] = index_truths},
        [KILN_INT32] = {[KILN_FLOAT32] = from_int32,
                        [KILN_INT64] = widen_int32,
                        [KILN_INT8] = low_bytes,
                        [KILN_UINT8] = low_bytes,
                        [KILN_BOOL] = word_truths},
        [KILN_UINT32] = {[KILN_FLOAT32] = from_uint32},
        [KILN_INT8] = {[KILN_FLOAT32] = from_int8,
                       [KILN_INT32] = int8_words,
                       [KILN_INT16] = widen_int8,
                       [KILN_UINT8] = same_bytes,
                       [KILN_BOOL] = byte_truths},
        [KILN_UINT8] = {[KILN_FLOAT32] = from_uint8,
                        [KILN_INT64] = uint8_indices,
                        [KILN_INT32] = uint8_words,
                        [KILN_INT16] = widen_uint8,
                        [KILN_INT8] = same_bytes,
                        [KILN_BOOL] = byte_truths},
        [KILN_BOOL] = {[KILN_FLOAT32] = from_bool,
                       [KILN_INT64] = bool_indices,
                       [KILN_INT32] = bool_words,
                       [KILN_INT8] = byte_truths,
                       [KILN_UINT8] = byte_truths},
    };
    return (int)from < TYPES && (int)to < TYPES ? from_to[from][to] : NULL;
}

#define QUANTIZED(zero, low, high)                                                                 \
    store_bytes(out, n, saturate(rounded(FLOATS(a) / FLOATS(b)) + to_float(zero), low, high))
BLOCK_FUNCTION(quantize_int8, 1, 4, 4, 1, QUANTIZED(SIGNED(c), -128, 127))
BLOCK_FUNCTION(quantize_uint8, 1, 4, 4, 1, QUANTIZED(UNSIGNED(c), 0, 255))

static kiln_block_fn *quantize(kiln_dtype to) {
    return to == KILN_INT8 ? quantize_int8 : to == KILN_UINT8 ? quantize_uint8 : NULL;
}

#define DEQUANTIZED(read) store_some(out, n, to_float(read(a) - read(c)) * FLOATS(b))
BLOCK_FUNCTION(dequantize_int8, 4, 1, 4, 1, DEQUANTIZED(SIGNED))
BLOCK_FUNCTION(dequantize_uint8, 4, 1, 4, 1, DEQUANTIZED(UNSIGNED))

static kiln_block_fn *dequantize(kiln_dtype from) {
    return from == KILN_INT8 ? dequantize_int8 : from == KILN_UINT8 ? dequantize_uint8 : NULL;
}

INLINE ivec requantized(vec x, const kiln_requantization *r) {
    vec level = rounded(at_least(x, splat(r->floor)) / r->scale) + r->zero;
    return saturate(level, r->lowest, r->highest);
}

#define SCALED_SUMS (to_float((ivec)WORDS(a)) * FLOATS(b) + FLOATS(c))
#define RESIDUAL(read)                                                                             \
    ((to_float(read(d)) - k->requantization.residual_zero) * k->requantization.residual_scale)
#define REQUANTIZE(name, residual_size, value)                                                     \
    WIDE_FUNCTION(name, 1, 4, 4, 4, residual_size,                                                 \
                  store_bytes(out, n, requantized(value, &k->requantization)))
REQUANTIZE(requantize_alone, 0, SCALED_SUMS)
REQUANTIZE(requantize_with_float, 4, SCALED_SUMS + FLOATS(d))
REQUANTIZE(requantize_with_int8, 1, SCALED_SUMS + RESIDUAL(SIGNED))
REQUANTIZE(requantize_with_uint8, 1, SCALED_SUMS + RESIDUAL(UNSIGNED))

static kiln_block_fn *requantize(kiln_dtype residual) {
    switch (residual) {
    case KILN_FLOAT32: return requantize_with_float;
    case KILN_INT8: return requantize_with_int8;
    case KILN_UINT8: return requantize_with_uint8;
    default: return requantize_alone;
    }
}

const kiln_conversion_kernels FOR_ISA(kiln_conversion) = {cast, quantize, dequantize, requantize};
