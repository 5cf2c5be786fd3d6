#include "cpu/kernels/functions.h"

/* Defines a kiln_block_fn from a statement on the n lanes at `out`, `a`, `b` and `c`, whose
 * elements have the given sizes in bytes. */
#define BLOCK_FUNCTION(name, out_size, a_size, b_size, c_size, ...)                                \
    static void name(const kiln_block *given) {                                                    \
        const kiln_block block = *given;                                                           \
        for (int64_t row = 0; row < block.rows; row++)                                             \
            EACH_VECTOR(block.columns, {                                                           \
                char *out = block.out + row * block.out_pitch + i * (out_size);                    \
                const char *a = element(&block.in[0], row, i, a_size);                             \
                const char *b = element(&block.in[1], row, i, b_size);                             \
                const char *c = element(&block.in[2], row, i, c_size);                             \
                (void)b, (void)c, __VA_ARGS__;                                                     \
            });                                                                                    \
    }

INLINE const char *element(const kiln_block_operand *in, int64_t row, int64_t i, int64_t size) {
    return size ? in->data + row * in->pitch + i * (in->step * size) : NULL;
}

INLINE vec vec_neg(vec x) { return -x; }
INLINE vec vec_relu(vec x) { return at_least(x, splat(0)); }
INLINE vec vec_floor(vec x) { return if_less(x, rounded(x), rounded(x) - 1, rounded(x)); }
INLINE vec vec_ceil(vec x) { return -vec_floor(-x); }
INLINE vec vec_sign(vec x) {
    return if_less(splat(0), magnitude(x), with_sign_of(splat(1), x), x);
}

#define BY_LANE(function)                                                                          \
    INLINE vec vec_##function(vec x) {                                                             \
        for (int lane = 0; lane < LANES; lane++) x[lane] = function##f(x[lane]);                   \
        return x;                                                                                  \
    }
BY_LANE(sin)
BY_LANE(cos)
BY_LANE(atan)

// clang-format off
#define UNARY_FUNCTIONS(X)                                                                         \
    X(NEG, vec_neg) X(ABS, magnitude) X(SIGN, vec_sign) X(FLOOR, vec_floor) X(CEIL, vec_ceil)      \
    X(ROUND, rounded) X(SQRT, square_root) X(EXP, vec_exp) X(LOG, vec_log) X(SIN, vec_sin)         \
    X(COS, vec_cos) X(ATAN, vec_atan) X(TANH, vec_tanh) X(ERF, vec_erf) X(RELU, vec_relu)          \
    X(SIGMOID, vec_sigmoid) X(SILU, vec_silu) X(GELU, vec_gelu) X(GELU_TANH, vec_gelu_tanh)        \
    X(SOFTPLUS, vec_softplus)
// clang-format on

#define DEFINE_UNARY(NAME, function)                                                               \
    BLOCK_FUNCTION(unary_##NAME, 4, 4, 0, 0, store_some(out, n, function(load_some(a, n))))
UNARY_FUNCTIONS(DEFINE_UNARY)

static kiln_block_fn *unary(kiln_unary_function function) {
#define LIST_UNARY(NAME, _) [KILN_##NAME] = unary_##NAME,
    static kiln_block_fn *const table[] = {UNARY_FUNCTIONS(LIST_UNARY)};
    return function < KILN_COUNT(table) ? table[function] : NULL;
}

INLINE vec vec_pow(vec x, vec y) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = powf(x[lane], y[lane]);
    return x;
}

#define FLOATS(p) load_some(p, n)
#define WORDS(p) ((uvec)load_some(p, n))
#define SIGNED(p) load_bytes(p, n, true)
#define UNSIGNED(p) load_bytes(p, n, false)
#define ARITHMETIC(name, value) BLOCK_FUNCTION(name, 4, 4, 4, 0, store_some(out, n, (vec)(value)))
#define COMPARISON(name, mask) BLOCK_FUNCTION(name, 1, 4, 4, 0, store_bytes(out, n, (mask) & 1))
#define LOGIC(name, value) BLOCK_FUNCTION(name, 1, 1, 1, 0, store_bytes(out, n, value))

ARITHMETIC(add, FLOATS(a) + FLOATS(b))
ARITHMETIC(subtract, FLOATS(a) - FLOATS(b))
ARITHMETIC(multiply, FLOATS(a) * FLOATS(b))
ARITHMETIC(divide, FLOATS(a) / FLOATS(b))
ARITHMETIC(power, vec_pow(FLOATS(a), FLOATS(b)))
ARITHMETIC(smaller, minimum(FLOATS(a), FLOATS(b)))
ARITHMETIC(larger, maximum(FLOATS(a), FLOATS(b)))
COMPARISON(equal, FLOATS(a) == FLOATS(b))
COMPARISON(less, FLOATS(a) < FLOATS(b))
COMPARISON(less_equal, FLOATS(a) <= FLOATS(b))
ARITHMETIC(add_words, WORDS(a) + WORDS(b))
ARITHMETIC(subtract_words, WORDS(a) - WORDS(b))
ARITHMETIC(multiply_words, WORDS(a) * WORDS(b))
LOGIC(both, (UNSIGNED(a) != 0) & (UNSIGNED(b) != 0) & 1)
LOGIC(either, ((UNSIGNED(a) | UNSIGNED(b)) != 0) & 1)

/* Indices are 64-bit, and vectors would gain little on them. */
#define INDEX_FUNCTION(name, type, value)                                                          \
    static void name(const kiln_block *block) {                                                    \
        for (int64_t row = 0; row < block->rows; row++)                                            \
            for (int64_t i = 0; i < block->columns; i++) {                                         \
                int64_t a = *(const int64_t *)element(&block->in[0], row, i, 8);                   \
                int64_t b = *(const int64_t *)element(&block->in[1], row, i, 8);                   \
                ((type *)(block->out + row * block->out_pitch))[i] = (value);                      \
            }                                                                                      \
    }
INDEX_FUNCTION(add_indices, uint64_t, (uint64_t)a + (uint64_t)b)
INDEX_FUNCTION(subtract_indices, uint64_t, (uint64_t)a - (uint64_t)b)
INDEX_FUNCTION(multiply_indices, uint64_t, (uint64_t)a *(uint64_t)b)
INDEX_FUNCTION(smaller_index, int64_t, a < b ? a : b)
INDEX_FUNCTION(larger_index, int64_t, a < b ? b : a)
INDEX_FUNCTION(equal_indices, uint8_t, a == b)
INDEX_FUNCTION(less_indices, uint8_t, a < b)
INDEX_FUNCTION(less_equal_indices, uint8_t, a <= b)

static kiln_block_fn *binary(kiln_binary_function function, kiln_dtype dtype) {
    static const struct {
        kiln_block_fn *floats, *indices, *words, *truths;
    } table[] = {
        [KILN_ADD] = {add, add_indices, add_words},
        [KILN_SUB] = {subtract, subtract_indices, subtract_words},
        [KILN_MUL] = {multiply, multiply_indices, multiply_words},
        [KILN_DIV] = {divide},
        [KILN_POW] = {power},
        [KILN_MIN] = {smaller, smaller_index},
        [KILN_MAX] = {larger, larger_index},
        [KILN_EQUAL] = {equal, equal_indices},
        [KILN_LESS] = {less, less_indices},
        [KILN_LESS_EQUAL] = {less_equal, less_equal_indices},
        [KILN_AND] = {.truths = both},
        [KILN_OR] = {.truths = either},
    };
    if (function >= KILN_COUNT(table)) return NULL;
    switch (dtype) {
    case KILN_FLOAT32: return table[function].floats;
    case KILN_INT64: return table[function].indices;
    case KILN_INT32: return table[function].words;
    case KILN_BOOL: return table[function].truths;
    default: return NULL;
    }
}

BLOCK_FUNCTION(select_words, 4, 1, 4, 4,
               store_some(out, n, choose(UNSIGNED(a) != 0, FLOATS(b), FLOATS(c))))

static kiln_block_fn *select_for(kiln_dtype dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_INT32 ? select_words : NULL;
}

typedef int16_t shorts __attribute__((vector_size(LANES * 2)));
INLINE void store_shorts(void *to, int64_t n, ivec v) {
    shorts narrow = __builtin_convertvector(v, shorts);
    memcpy(to, &narrow, (size_t)n * 2);
}

INLINE ivec to_bfloat(vec x) {
    uvec bits = (uvec)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    return (ivec)((uvec)choose(x == x, (vec)nearest, (vec)(bits | 0x400000)) >> 16); // NOLINT
}

BLOCK_FUNCTION(from_int32, 4, 4, 0, 0, store_some(out, n, to_float((ivec)WORDS(a))))
BLOCK_FUNCTION(from_int8, 4, 1, 0, 0, store_some(out, n, to_float(SIGNED(a))))
BLOCK_FUNCTION(from_uint8, 4, 1, 0, 0, store_some(out, n, to_float(UNSIGNED(a))))
BLOCK_FUNCTION(from_bool, 4, 1, 0, 0, store_some(out, n, to_float((UNSIGNED(a) != 0) & 1)))
BLOCK_FUNCTION(widen_int8, 2, 1, 0, 0, store_shorts(out, n, SIGNED(a)))
BLOCK_FUNCTION(widen_uint8, 2, 1, 0, 0, store_shorts(out, n, UNSIGNED(a)))
BLOCK_FUNCTION(narrow_to_bfloat, 2, 4, 0, 0, store_shorts(out, n, to_bfloat(FLOATS(a))))

/* NaN becomes zero. */
INLINE ivec saturate(vec x, float low, float high) {
    return to_int(choose(x == x, at_most(at_least(x, splat(low)), splat(high)), splat(0))); // NOLINT
}
BLOCK_FUNCTION(to_int8, 1, 4, 0, 0, store_bytes(out, n, saturate(FLOATS(a), -128, 127)))
BLOCK_FUNCTION(to_uint8, 1, 4, 0, 0, store_bytes(out, n, saturate(FLOATS(a), 0, 255)))

static kiln_block_fn *cast(kiln_dtype to, kiln_dtype from) {
    static const struct {
        kiln_dtype to, from;
        kiln_block_fn *function;
    } table[] = {
        {KILN_FLOAT32, KILN_INT32, from_int32}, {KILN_FLOAT32, KILN_INT8, from_int8},
        {KILN_FLOAT32, KILN_UINT8, from_uint8}, {KILN_FLOAT32, KILN_BOOL, from_bool},
        {KILN_INT16, KILN_INT8, widen_int8},    {KILN_BFLOAT16, KILN_FLOAT32, narrow_to_bfloat},
        {KILN_INT8, KILN_FLOAT32, to_int8},     {KILN_UINT8, KILN_FLOAT32, to_uint8}, {KILN_INT16, KILN_UINT8, widen_uint8},
    };
    for (size_t i = 0; i < KILN_COUNT(table); i++)
        if (table[i].to == to && table[i].from == from) return table[i].function;
    return NULL;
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

const kiln_pointwise_kernels FOR_ISA(kiln_pointwise) = {unary, binary,   select_for,
                                                        cast,  quantize, dequantize};
