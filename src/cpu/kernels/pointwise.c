#include "cpu/kernels/functions.h"

enum { SHORT_ROW = 4 }; /* in vectors */

/* Where a run of vectors lies in one operand. */
typedef struct {
    const char *at;
    int64_t next;
} cursor;

INLINE const char *element(const kiln_block_operand *in, int64_t row, int64_t i, int64_t size) {
    return in->data + row * in->pitch + i * (in->step * size);
}

INLINE cursor cursor_at(const kiln_block_operand *in, int64_t row, int64_t i, int64_t size,
                        bool down) {
    if (!size) return (cursor){0};
    return (cursor){element(in, row, i, size), down ? in->pitch : in->step * size * LANES};
}

typedef void lanes_fn(char *out, const char *a, const char *b, const char *c, const char *d,
                      const kiln_block_constants *k, int64_t n);

/* `count` vectors of n lanes, along a row or down a column. */
INLINE void apply_run(const kiln_block *block, lanes_fn *apply, const int *sizes, int64_t row,
                      int64_t i, bool down, int64_t count, int64_t n) {
    char *out = block->out + row * block->out_pitch + i * sizes[0];
    const int64_t next = down ? block->out_pitch : (int64_t)sizes[0] * LANES;
    cursor a = cursor_at(block->in[0], row, i, sizes[1], down);
    cursor b = cursor_at(block->in[1], row, i, sizes[2], down);
    cursor c = cursor_at(block->in[2], row, i, sizes[3], down);
    cursor d = cursor_at(block->in[3], row, i, sizes[4], down);
    const kiln_block_constants constants = *block->constants;
    for (; count > 0;
         count--, out += next, a.at += a.next, b.at += b.next, c.at += c.next, d.at += d.next)
        apply(out, a.at, b.at, c.at, d.at, &constants, n);
}

/* Short rows are taken a column at a time, so that the inner loop is the long one. */
INLINE void apply_block(const kiln_block *block, lanes_fn *apply, const int *sizes) {
    const int64_t rows = block->rows, whole = (int64_t)((uint64_t)block->columns / LANES);
    const int64_t rest = (int64_t)((uint64_t)block->columns % LANES);
    const bool down = whole <= SHORT_ROW && rows > whole;
    for (int64_t run = 0; run < (down ? whole : rows); run++)
        apply_run(block, apply, sizes, down ? 0 : run, down ? run * LANES : 0, down,
                  down ? rows : whole, LANES);
    if (rest) apply_run(block, apply, sizes, 0, whole * LANES, true, rows, rest);
}

/* Defines a kiln_block_fn from a statement on the n lanes at `out`, `a`, `b`, `c` and `d`, whose
 * elements have the given sizes in bytes, and on the constants `k`. */
#define WIDE_FUNCTION(name, out_size, a_size, b_size, c_size, d_size, ...)                         \
    INLINE void name##_lanes(char *out, const char *a, const char *b, const char *c,               \
                             const char *d, const kiln_block_constants *k, int64_t n) {            \
        (void)b, (void)c, (void)d, (void)k, __VA_ARGS__;                                           \
    }                                                                                              \
    static void name(const kiln_block *block) {                                                    \
        apply_block(block, name##_lanes, (const int[]){out_size, a_size, b_size, c_size, d_size}); \
    }
#define BLOCK_FUNCTION(name, out_size, a_size, b_size, c_size, ...)                                \
    WIDE_FUNCTION(name, out_size, a_size, b_size, c_size, 0, __VA_ARGS__)

INLINE vec vec_neg(vec x) { return -x; }
INLINE vec vec_relu(vec x) { return at_least(x, splat(0)); }
INLINE vec vec_floor(vec x) { return if_less(x, rounded(x), rounded(x) - 1, rounded(x)); }
INLINE vec vec_ceil(vec x) { return -vec_floor(-x); }
INLINE vec vec_sign(vec x) { return if_less(splat(0), magnitude(x), with_sign_of(splat(1), x), x); }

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

#define SCALAR_FUNCTION(name, to, from, value)                                                     \
    static void name(const kiln_block *block) {                                                    \
        for (int64_t row = 0; row < block->rows; row++)                                            \
            for (int64_t i = 0; i < block->columns; i++) {                                         \
                from a = *(const from *)element(block->in[0], row, i, sizeof(from));               \
                ((to *)(block->out + row * block->out_pitch))[i] = (to)(value);                    \
            }                                                                                      \
    }
SCALAR_FUNCTION(negate_index, uint64_t, uint64_t, -a)
SCALAR_FUNCTION(index_magnitude, uint64_t, int64_t, a < 0 ? -(uint64_t)a : (uint64_t)a)

static kiln_block_fn *unary(kiln_unary_function function, kiln_dtype dtype) {
    if (dtype == KILN_INT64 && function == KILN_NEG) return negate_index;
    if (dtype == KILN_INT64 && function == KILN_ABS) return index_magnitude;
#define LIST_UNARY(NAME, _) [KILN_##NAME] = unary_##NAME,
    static kiln_block_fn *const table[] = {UNARY_FUNCTIONS(LIST_UNARY)};
    return dtype == KILN_FLOAT32 && function < KILN_COUNT(table) ? table[function] : NULL;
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
#define COMPARISON(name, mask) BLOCK_FUNCTION(name, 1, 4, 4, 0, store_bytes(out, n, (mask)&1))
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
BLOCK_FUNCTION(affine, 4, 4, 4, 4, store_some(out, n, FLOATS(a) * FLOATS(b) + FLOATS(c)))
BLOCK_FUNCTION(rectified_affine, 4, 4, 4, 4,
               store_some(out, n, vec_relu(FLOATS(a) * FLOATS(b) + FLOATS(c))))
BLOCK_FUNCTION(affine_int32, 4, 4, 4, 4,
               store_some(out, n, to_float((ivec)WORDS(a)) * FLOATS(b) + FLOATS(c)))

INLINE vec ramp_of(vec x, const kiln_ramp *r) {
    return at_most(at_least(x * r->scale + r->shift, splat(r->low)), splat(r->high));
}
BLOCK_FUNCTION(ramp, 4, 4, 0, 0, store_some(out, n, ramp_of(FLOATS(a), &k->ramp)))
#define GATED (FLOATS(a) * ramp_of(FLOATS(a), &k->ramp))
BLOCK_FUNCTION(gate, 4, 4, 0, 0, store_some(out, n, GATED * k->ramp.factor))
BLOCK_FUNCTION(divided_gate, 4, 4, 0, 0, store_some(out, n, GATED / k->ramp.factor))
ARITHMETIC(leaky, if_less(FLOATS(a), splat(0), FLOATS(a) * FLOATS(b), FLOATS(a)))
WIDE_FUNCTION(blend, 4, 4, 4, 4, 4,
              store_some(out, n, FLOATS(a) * FLOATS(b) + FLOATS(c) * FLOATS(d)))
BLOCK_FUNCTION(centered, 4, 4, 4, 4, store_some(out, n, (FLOATS(a) - FLOATS(b)) * FLOATS(c)))

ARITHMETIC(add_words, WORDS(a) + WORDS(b))
ARITHMETIC(subtract_words, WORDS(a) - WORDS(b))
ARITHMETIC(multiply_words, WORDS(a) * WORDS(b))
#define INTEGERS(p) ((ivec)load_some(p, n))
ARITHMETIC(smaller_word, choose(INTEGERS(a) < INTEGERS(b), FLOATS(a), FLOATS(b)))
ARITHMETIC(larger_word, choose(INTEGERS(a) < INTEGERS(b), FLOATS(b), FLOATS(a)))
COMPARISON(equal_words, INTEGERS(a) == INTEGERS(b))
COMPARISON(less_words, INTEGERS(a) < INTEGERS(b))
COMPARISON(less_equal_words, INTEGERS(a) <= INTEGERS(b))
LOGIC(both, (UNSIGNED(a) != 0) & (UNSIGNED(b) != 0) & 1)
LOGIC(either, ((UNSIGNED(a) | UNSIGNED(b)) != 0) & 1)

LOGIC(differ, ((UNSIGNED(a) != 0) ^ (UNSIGNED(b) != 0)) & 1)

static int64_t quotient(int64_t a, int64_t b) {
    return b == 0 ? 0 : b == -1 ? (int64_t) - (uint64_t)a : a / b;
}
static int64_t modulus(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Indices are 64-bit, and vectors would gain little on them. */
#define INDEX_FUNCTION(name, type, value)                                                          \
    static void name(const kiln_block *block) {                                                    \
        for (int64_t row = 0; row < block->rows; row++)                                            \
            for (int64_t i = 0; i < block->columns; i++) {                                         \
                int64_t a = *(const int64_t *)element(block->in[0], row, i, 8);                    \
                int64_t b = *(const int64_t *)element(block->in[1], row, i, 8);                    \
                ((type *)(block->out + row * block->out_pitch))[i] = (value);                      \
            }                                                                                      \
    }
INDEX_FUNCTION(add_indices, uint64_t, (uint64_t)a + (uint64_t)b)
INDEX_FUNCTION(subtract_indices, uint64_t, (uint64_t)a - (uint64_t)b)
INDEX_FUNCTION(multiply_indices, uint64_t, (uint64_t)a *(uint64_t)b)
INDEX_FUNCTION(divide_indices, int64_t, quotient(a, b))
INDEX_FUNCTION(wrap_indices, int64_t, modulus(a, b))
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
        [KILN_DIV] = {divide, divide_indices},
        [KILN_MOD] = {.indices = wrap_indices},
        [KILN_POW] = {power},
        [KILN_MIN] = {smaller, smaller_index, smaller_word},
        [KILN_MAX] = {larger, larger_index, larger_word},
        [KILN_EQUAL] = {equal, equal_indices, equal_words},
        [KILN_LESS] = {less, less_indices, less_words},
        [KILN_LESS_EQUAL] = {less_equal, less_equal_indices, less_equal_words},
        [KILN_AND] = {.truths = both},
        [KILN_OR] = {.truths = either},
        [KILN_XOR] = {.truths = differ},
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

static void select_indices(const kiln_block *block) {
    for (int64_t row = 0; row < block->rows; row++)
        for (int64_t i = 0; i < block->columns; i++) {
            const kiln_block_operand *chosen = block->in[*element(block->in[0], row, i, 1) ? 1 : 2];
            memcpy(block->out + row * block->out_pitch + i * 8, element(chosen, row, i, 8), 8);
        }
}

static kiln_block_fn *select_for(kiln_dtype dtype) {
    if (dtype == KILN_INT64) return select_indices;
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
    return to_int(
        choose(x == x, at_most(at_least(x, splat(low)), splat(high)), splat(0))); // NOLINT
}
BLOCK_FUNCTION(to_int8, 1, 4, 0, 0, store_bytes(out, n, saturate(FLOATS(a), -128, 127)))
BLOCK_FUNCTION(to_uint8, 1, 4, 0, 0, store_bytes(out, n, saturate(FLOATS(a), 0, 255)))

SCALAR_FUNCTION(widen_int32, int64_t, int32_t, a)
SCALAR_FUNCTION(narrow_int64, int32_t, int64_t, a)
SCALAR_FUNCTION(from_int64, float, int64_t, a)

static kiln_block_fn *cast(kiln_dtype to, kiln_dtype from) {
    static const struct {
        kiln_dtype to, from;
        kiln_block_fn *function;
    } table[] = {
        {KILN_FLOAT32, KILN_INT32, from_int32}, {KILN_FLOAT32, KILN_INT8, from_int8},
        {KILN_FLOAT32, KILN_UINT8, from_uint8}, {KILN_FLOAT32, KILN_BOOL, from_bool},
        {KILN_INT16, KILN_INT8, widen_int8},    {KILN_BFLOAT16, KILN_FLOAT32, narrow_to_bfloat},
        {KILN_INT8, KILN_FLOAT32, to_int8},     {KILN_UINT8, KILN_FLOAT32, to_uint8},
        {KILN_INT16, KILN_UINT8, widen_uint8},  {KILN_INT64, KILN_INT32, widen_int32},
        {KILN_INT32, KILN_INT64, narrow_int64}, {KILN_FLOAT32, KILN_INT64, from_int64},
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

const kiln_pointwise_kernels FOR_ISA(kiln_pointwise) = {
    unary,  binary,       select_for,       cast,      quantize, dequantize,
    ramp,   gate,         divided_gate,     leaky,     blend,    centered,
    affine, affine_int32, rectified_affine, requantize};
