/* Functions of FP32, and selection. */
#include "base/dtype.h"
#include "cpu/kernels/blocks.h"
#include "cpu/kernels/functions.h"

INLINE vec vec_neg(vec x) { return -x; }
INLINE vec vec_relu(vec x) { return at_least(x, splat(0)); }
INLINE vec vec_floor(vec x) { return if_less(x, rounded(x), rounded(x) - 1, rounded(x)); }
INLINE vec vec_ceil(vec x) { return -vec_floor(-x); }
INLINE vec vec_sign(vec x) { return if_less(splat(0), magnitude(x), with_sign_of(splat(1), x), x); }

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

BLOCK_FUNCTION(is_nan, 1, 4, 0, 0, store_bytes(out, n, (FLOATS(a) != FLOATS(a)) & 1)) // NOLINT
BLOCK_FUNCTION(is_inf, 1, 4, 0, 0, store_bytes(out, n, (magnitude(FLOATS(a)) == INFINITY) & 1))

static kiln_block_fn *unary(kiln_unary_function function, kiln_dtype dtype) {
#define LIST_UNARY(NAME, _) [KILN_##NAME] = unary_##NAME,
    static kiln_block_fn *const table[] = {
        [KILN_IS_NAN] = is_nan, [KILN_IS_INF] = is_inf, UNARY_FUNCTIONS(LIST_UNARY)};
    return dtype == KILN_FLOAT32 && function < KILN_COUNT(table) ? table[function] : NULL;
}

INLINE vec vec_pow(vec x, vec y) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = powf(x[lane], y[lane]);
    return x;
}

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

static kiln_block_fn *binary(kiln_binary_function function, kiln_dtype dtype) {
    static kiln_block_fn *const table[] = {[KILN_ADD] = add,      [KILN_SUB] = subtract,
                                           [KILN_MUL] = multiply, [KILN_DIV] = divide,
                                           [KILN_POW] = power,    [KILN_MIN] = smaller,
                                           [KILN_MAX] = larger,   [KILN_EQUAL] = equal,
                                           [KILN_LESS] = less,    [KILN_LESS_EQUAL] = less_equal};
    return dtype == KILN_FLOAT32 && function < KILN_COUNT(table) ? table[function] : NULL;
}

BLOCK_FUNCTION(select_bytes, 1, 1, 1, 1,
               store_bytes(out, n,
                           (ivec)choose(UNSIGNED(a) != 0, (vec)UNSIGNED(b), (vec)UNSIGNED(c))))
BLOCK_FUNCTION(select_words, 4, 1, 4, 4,
               store_some(out, n, choose(UNSIGNED(a) != 0, FLOATS(b), FLOATS(c))))

static void select_indices(const kiln_cpu_block *block) {
    for (int64_t row = 0; row < block->rows; row++)
        for (int64_t i = 0; i < block->columns; i++) {
            const kiln_block_operand *chosen = block->in[*element(block->in[0], row, i, 1) ? 1 : 2];
            memcpy(block->out + row * block->out_pitch + i * 8, element(chosen, row, i, 8), 8);
        }
}

static kiln_block_fn *select_for(kiln_dtype dtype) {
    static kiln_block_fn *const by_size[] = {
        [1] = select_bytes, [4] = select_words, [8] = select_indices};
    return by_size[kiln_dtype_size(dtype)];
}

const kiln_pointwise_kernels FOR_ISA(kiln_pointwise) = {
    unary, binary, select_for, ramp,   gate,         divided_gate,
    leaky, blend,  centered,   affine, affine_int32, rectified_affine};
