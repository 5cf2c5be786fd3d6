/* Random operators. An engine gives the same bits on every run, so their noise is a hash of the
 * user's seed, the node and the element, and they exist only if the user gives a seed. */
#include "lower/lowering.h"
#include "lower/operators/operators.h"

enum { UNIFORM, NORMAL };

static kiln_value *folded(kiln_builder *b, kiln_value *x, int shift) {
    return kiln_binary(b, KILN_XOR, x, kiln_binary_scalar(b, KILN_SHIFT_RIGHT, x, shift));
}

static kiln_value *scrambled(kiln_builder *b, kiln_value *x, uint32_t key) {
    x = mul_k(b, folded(b, kiln_binary_scalar(b, KILN_XOR, x, key), 16), 0x85EBCA6B);
    return folded(b, mul_k(b, folded(b, x, 13), 0xC2B2AE35), 16);
}

/* FP32, strictly between 0 and 1. Each `draw` of a node is independent of the others. */
static kiln_value *unit_noise(kiln_call *c, const kiln_shape *shape, int draw) {
    enum { BITS = 23 };
    kiln_builder *b = c->b;
    if (b->region->parent)
        kiln_unsupported(c, "random operators are not supported inside an If or a Loop");
    const kiln_lowering *lowering = c->scope->lowering;
    int64_t identity[] = {lowering->config->random_seed, (int64_t)lowering->layers_lowered, draw};
    uint64_t key = kiln_hash(identity, sizeof identity, 0);
    kiln_value *x =
        kiln_iota(b, KILN_UINT32, kiln_shape_product(b->graph->dims, shape, 0, shape->rank));
    x = scrambled(b, scrambled(b, x, (uint32_t)key), (uint32_t)(key >> 32));
    x = kiln_cast(b, kiln_binary_scalar(b, KILN_SHIFT_RIGHT, x, 32 - BITS), KILN_FLOAT32);
    return kiln_reshape(b, mul_k(b, add_k(b, x, 0.5), 1.0 / (1 << BITS)), shape);
}

/* By Box and Muller's transform. */
static kiln_value *normal_noise(kiln_call *c, const kiln_shape *shape) {
    kiln_builder *b = c->b;
    kiln_value *radius = kiln_unary(b, KILN_LOG, unit_noise(c, shape, 0));
    radius = kiln_unary(b, KILN_SQRT, mul_k(b, radius, -2));
    return mul(b, radius, kiln_unary(b, KILN_COS, mul_k(b, unit_noise(c, shape, 1), 2 * M_PI)));
}

static kiln_value *noise(kiln_call *c, const kiln_shape *shape, kiln_dtype dtype) {
    bool is_normal = c->variant == NORMAL;
    double offset = kiln_float_attribute(c, is_normal ? "mean" : "low", 0);
    double scale = is_normal ? kiln_float_attribute(c, "scale", 1)
                             : kiln_float_attribute(c, "high", 1) - offset;
    kiln_value *x = is_normal ? normal_noise(c, shape) : unit_noise(c, shape, 0);
    return kiln_cast(c->b, add_k(c->b, scale_k(c->b, x, scale), offset),
                     kiln_dtype_attribute(c, "dtype", dtype));
}

static kiln_value *lower_random(kiln_call *c) {
    kiln_value *sizes = kiln_attribute_or_input(c, "shape", 0);
    if (!sizes) kiln_invalid(c, "it has no shape");
    kiln_shape shape = kiln_shape_in(c, sizes, 0);
    return noise(c, &shape, KILN_FLOAT32);
}

static kiln_value *lower_random_like(kiln_call *c) {
    return noise(c, &kiln_input(c, 0)->shape, kiln_input(c, 0)->dtype);
}

static kiln_value *lower_bernoulli(kiln_call *c) {
    kiln_value *chance = kiln_input(c, 0), *draw = unit_noise(c, &chance->shape, 0);
    return kiln_cast(c->b, less(c->b, draw, kiln_cast(c->b, chance, KILN_FLOAT32)),
                     kiln_dtype_attribute(c, "dtype", chance->dtype));
}

/* The largest logit after Gumbel noise is a sample of their softmax. */
static kiln_value *lower_multinomial(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *logits = kiln_cast(b, kiln_input_of_rank(c, 0, 2, 2), KILN_FLOAT32);
    kiln_dim samples = kiln_size(b, kiln_count_attribute(c, "sample_size", 1));
    kiln_value *x = unit_noise(c, SHAPE(size_of(logits, 0), samples, size_of(logits, 1)), 0);
    x = kiln_unary(b, KILN_LOG, kiln_unary(b, KILN_NEG, kiln_unary(b, KILN_LOG, x)));
    x = kiln_arg_reduce(b, sub(b, kiln_unsqueeze(b, logits, 1), x), 2, true, false);
    return kiln_cast(b, kiln_squeeze(b, x, 2), kiln_dtype_attribute(c, "dtype", KILN_INT32));
}

const kiln_operator kiln_random_operators[] = {
    {"Bernoulli", lower_bernoulli},
    {"Multinomial", lower_multinomial},
    {"RandomNormal", lower_random, NORMAL},
    {"RandomNormalLike", lower_random_like, NORMAL},
    {"RandomUniform", lower_random, UNIFORM},
    {"RandomUniformLike", lower_random_like, UNIFORM},
    {0},
};
