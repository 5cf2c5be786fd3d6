/* Random operators. Their noise is a hash of a seed, the node, the turn of each loop around it and
 * the element, so it does not depend on the device, the tactic or the number of threads. */
#include "lower/lowering.h"
#include "lower/operators/operators.h"

enum { UNIFORM, NORMAL, DROPOUT };

static kiln_value *folded(kiln_builder *b, kiln_value *x, int shift) {
    return kiln_binary(b, KILN_XOR, x, kiln_binary_scalar(b, KILN_SHIFT_RIGHT, x, shift));
}

static kiln_value *scrambled(kiln_builder *b, kiln_value *x, uint32_t key) {
    x = mul_k(b, folded(b, kiln_binary_scalar(b, KILN_XOR, x, key), 16), 0x85EBCA6B);
    return folded(b, mul_k(b, folded(b, x, 13), 0xC2B2AE35), 16);
}

/* The user's seed leaves out the run's. A node's own leaves out the random half, so that every
 * engine of the model goes through the same series. */
static kiln_value *with_run_seed(kiln_call *c, kiln_value *x, int word) {
    if (c->scope->lowering->config->has_random_seed) return x;
    kiln_builder outermost = {c->b->graph, &c->b->graph->body, c->b->origin};
    kiln_value *seed = kiln_apply(&outermost, KILN_OP_SEED, NULL, NULL, 0);
    if (kiln_has_attribute(c, "seed")) word += KILN_SEED_WORDS / 2;
    return kiln_binary(c->b, KILN_XOR, x, slice_k(c->b, seed, 0, word, 1));
}

static int64_t fixed_seed(kiln_call *c) {
    const kiln_config *config = c->scope->lowering->config;
    if (config->has_random_seed) return config->random_seed;
    if (c->variant == DROPOUT) return kiln_int_attribute(c, "seed", 0);
    double seed = kiln_float_attribute(c, "seed", 0);
    return (int64_t)kiln_hash(&seed, sizeof seed, 0);
}

/* FP32, strictly between 0 and 1. Each `draw` of a node is independent of the others. */
static kiln_value *unit_noise(kiln_call *c, const kiln_shape *shape, int draw) {
    enum { BITS = 23 };
    kiln_builder *b = c->b;
    int64_t identity[] = {fixed_seed(c), (int64_t)c->scope->lowering->layers_lowered, draw};
    uint64_t key = kiln_hash(identity, sizeof identity, 0);
    kiln_value *x =
        kiln_iota(b, KILN_UINT32, kiln_shape_product(b->graph->dims, shape, 0, shape->rank));
    x = scrambled(b, with_run_seed(c, x, 0), (uint32_t)key);
    for (const kiln_turns *loop = c->scope->turns; loop; loop = loop->outer)
        x = scrambled(b, kiln_with_size(b, KILN_XOR, x, loop->turn), (uint32_t)key);
    x = scrambled(b, with_run_seed(c, x, 1), (uint32_t)(key >> 32));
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

/* The share of elements to drop, or NULL if it is known to be none. */
static kiln_value *dropout_ratio(kiln_call *c) {
    kiln_value *is_training = kiln_scalar_input(c, 2, KILN_BOOL, 0);
    if (!kiln_truth_of(c->b, is_training)) return NULL;
    kiln_value *ratio = select_k(c->b, is_training, kiln_scalar_input(c, 1, KILN_FLOAT32, 0.5), 0);
    double known;
    if (!kiln_value_is_uniform(ratio, &known)) return ratio;
    if (!(known >= 0 && known < 1))
        kiln_invalid(c, "its ratio must be at least 0 and below 1, but is %g", known);
    return known > 0 ? ratio : NULL;
}

static kiln_value *lower_dropout(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *ratio = dropout_ratio(c);
    kiln_value *kept = ratio ? less(b, ratio, unit_noise(c, &x->shape, 0)) : NULL;
    if (kiln_output_is_wanted(c, 1))
        c->out[1].tensor =
            kept ? kept : filled(b, c->opset < 10 ? x->dtype : KILN_BOOL, &x->shape, 1);
    if (!kept) return x;
    kiln_value *wide = widened(b, x);
    kiln_value *scale = reciprocal(b, one_minus(b, kiln_cast(b, ratio, wide->dtype)));
    return kiln_cast(b, mul(b, wide, select_k(b, kept, scale, 0)), x->dtype);
}

const kiln_operator kiln_random_operators[] = {
    {"Bernoulli", lower_bernoulli},
    {"Dropout", lower_dropout, DROPOUT},
    {"Multinomial", lower_multinomial},
    {"RandomNormal", lower_random, NORMAL},
    {"RandomNormalLike", lower_random_like, NORMAL},
    {"RandomUniform", lower_random, UNIFORM},
    {"RandomUniformLike", lower_random_like, UNIFORM},
    {0},
};
