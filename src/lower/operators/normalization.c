/* Normalisation. */
#include "lower/operators/operators.h"

static double epsilon_of(kiln_call *c) { return kiln_float_attribute(c, "epsilon", 1e-5F); }

static kiln_value *mean(kiln_builder *b, kiln_value *x, uint32_t axes) {
    return kiln_reduce(b, KILN_COMBINE_MEAN, x, axes);
}

static kiln_value *variance(kiln_builder *b, kiln_value *x, uint32_t axes) {
    kiln_value *deviation = sub(b, x, mean(b, x, axes));
    return mean(b, mul(b, deviation, deviation), axes);
}

static kiln_value *deviation_of(kiln_builder *b, kiln_value *variances, double epsilon) {
    return kiln_unary(b, KILN_SQRT, add_k(b, variances, epsilon));
}

/* An input with a value for each channel, shaped to broadcast against `x`. Before opset 9 it may
 * have one for each position too. */
static kiln_value *per_channel(kiln_call *c, size_t index, const kiln_value *x, kiln_dtype dtype) {
    kiln_value *values = kiln_cast(c->b, kiln_input(c, index), dtype);
    if (values->shape.rank > 1 && values->shape.rank == x->shape.rank - 1) return values;
    return kiln_along(c->b, values, x->shape.rank > 1, x->shape.rank);
}

static kiln_value *running_average(kiln_call *c, size_t index, kiln_value *current) {
    kiln_builder *b = c->b;
    kiln_value *old = kiln_input(c, index);
    double momentum = kiln_float_attribute(c, "momentum", 0.9F);
    current = kiln_cast(b, mul_k(b, flatten(b, current), 1 - momentum), old->dtype);
    return add(b, mul_k(b, old, momentum), current);
}

static kiln_value *lower_batch_norm(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK);
    kiln_dtype dtype = working_type(x->dtype);
    kiln_value *means = per_channel(c, 3, x, dtype), *variances = per_channel(c, 4, x, dtype);
    if (kiln_int_attribute(c, "training_mode", 0)) {
        uint32_t axes = axes_between(0, x->shape.rank) & ~2U;
        means = mean(b, widened(b, x), axes);
        variances = variance(b, widened(b, x), axes);
        c->out[1].tensor = running_average(c, 3, means);
        c->out[2].tensor = running_average(c, 4, variances);
    }
    kiln_value *deviation = deviation_of(b, variances, epsilon_of(c));
    kiln_value *scale = divide(b, per_channel(c, 1, x, dtype), deviation);
    kiln_value *offset = mul(b, means, scale);
    kiln_value *shift = kiln_cast(b, sub(b, per_channel(c, 2, x, dtype), offset), x->dtype);
    return add(b, mul(b, x, kiln_cast(b, scale, x->dtype)), shift);
}

static kiln_value *scale_and_shift_channels(kiln_call *c, kiln_value *y) {
    y = mul(c->b, y, per_channel(c, 1, y, y->dtype));
    return add(c->b, y, per_channel(c, 2, y, y->dtype));
}

static kiln_value *lower_instance_norm(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 3, KILN_MAX_RANK);
    return scale_and_shift_channels(
        c, kiln_norm(c->b, x, axes_between(2, x->shape.rank), epsilon_of(c), true));
}

/* Opset 18 has a scale and a bias for each group, and later ones for each channel. */
static kiln_value *lower_group_norm(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK);
    kiln_dim groups = kiln_size(b, kiln_count_attribute(c, "num_groups", 0));
    kiln_dim members = kiln_dim_div(size_of(x, 1), groups);
    kiln_value *y = kiln_reshape(
        b, x, SHAPE(size_of(x, 0), groups, members, size_between(b, x, 2, x->shape.rank)));
    y = kiln_norm(b, y, axes_between(2, 4), epsilon_of(c), true);
    if (c->opset < 21 && kiln_element_count(b, kiln_input(c, 1)) == groups)
        return kiln_reshape(b, scale_and_shift_channels(c, y), &x->shape);
    return scale_and_shift_channels(c, kiln_reshape(b, y, &x->shape));
}

kiln_value *kiln_layer_norm(kiln_builder *b, kiln_value *x, int axis, double epsilon, bool centered,
                            kiln_value *scale, kiln_value *bias) {
    kiln_value *y = kiln_norm(b, x, axes_between(axis, x->shape.rank), epsilon, centered);
    y = mul(b, kiln_cast(b, y, scale->dtype), scale);
    return bias ? add(b, y, bias) : y;
}

static kiln_value *lower_layer_norm(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    int axis = kiln_axis_attribute(c, -1, x->shape.rank);
    if (c->variant && c->out_count > 1) {
        uint32_t axes = axes_between(axis, x->shape.rank);
        kiln_value *stashed = kiln_cast(b, x, kiln_dtype_attribute(c, "stash_type", KILN_FLOAT32));
        c->out[1].tensor = mean(b, stashed, axes);
        c->out[2].tensor =
            reciprocal(b, deviation_of(b, variance(b, stashed, axes), epsilon_of(c)));
    }
    return kiln_layer_norm(b, x, axis, epsilon_of(c), c->variant, kiln_input(c, 1),
                           kiln_optional_input(c, 2));
}

static kiln_value *lower_mean_variance_norm(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *list = kiln_attribute_or_input(c, "axes", 1),
               *wide = widened(b, x);
    uint32_t axes = kiln_fixed_axes(c, list, x->shape.rank).mask;
    if (!list) axes &= axes_between(0, 4) & ~(kiln_int_attribute(c, "across_channels", 0) ? 0 : 2U);
    kiln_value *y = sub(b, wide, mean(b, wide, axes));
    if (kiln_int_attribute(c, "normalize_variance", 1))
        y = divide(b, y,
                   add_k(b, kiln_unary(b, KILN_SQRT, variance(b, wide, axes)),
                         kiln_float_attribute(c, "epsilon", 1e-9)));
    return kiln_cast(b, y, x->dtype);
}

static kiln_value *lower_lp_norm(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = widened(b, kiln_input(c, 0));
    int64_t p = kiln_int_attribute(c, "p", 2);
    if (p != 1 && p != 2) kiln_invalid(c, "p must be 1 or 2");
    kiln_value *terms = p == 1 ? kiln_unary(b, KILN_ABS, x) : mul(b, x, x);
    kiln_value *length =
        kiln_reduce(b, KILN_COMBINE_SUM, terms, 1U << kiln_axis_attribute(c, -1, x->shape.rank));
    if (p == 2) length = kiln_unary(b, KILN_SQRT, length);
    length = select_k(b, negation(b, equal_k(b, length, 0)), length, 1);
    return kiln_cast(b, divide(b, x, length), kiln_input(c, 0)->dtype);
}

static kiln_value *lower_lrn(kiln_call *c) {
    enum { WIDEST = 1024 };
    kiln_builder *b = c->b;
    kiln_value *x = widened(b, kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK));
    int64_t size = kiln_count_attribute(c, "size", 0);
    if (size > WIDEST) kiln_unsupported(c, "the limit for its size is %d", WIDEST);
    kiln_dim channels = size_of(x, 1);
    kiln_value *padded =
        kiln_pad_axis(b, x, 1, kiln_size(b, (size - 1) / 2), kiln_dim_plus(channels, size - 1), 0);
    kiln_value *sum = NULL;
    for (int64_t i = 0; i < size; i++) {
        kiln_value *neighbour = kiln_slice(b, padded, 1, kiln_size(b, i), channels, 1);
        kiln_value *square = mul(b, neighbour, neighbour);
        sum = sum ? add(b, sum, square) : square;
    }
    sum = mul_k(b, sum, kiln_float_attribute(c, "alpha", 1e-4F) / (double)size);
    kiln_value *base = add_k(b, sum, kiln_float_attribute(c, "bias", 1));
    kiln_value *y = mul(b, x, power_k(b, base, -kiln_float_attribute(c, "beta", 0.75)));
    return kiln_cast(b, y, kiln_input(c, 0)->dtype);
}

const kiln_operator kiln_normalization_operators[] = {
    {"BatchNormalization", lower_batch_norm},
    {"GroupNormalization", lower_group_norm},
    {"InstanceNormalization", lower_instance_norm},
    {"LRN", lower_lrn},
    {"LayerNormalization", lower_layer_norm, true},
    {"LpNormalization", lower_lp_norm},
    {"MeanVarianceNormalization", lower_mean_variance_norm},
    {"RMSNormalization", lower_layer_norm, false},
    {"SimplifiedLayerNormalization", lower_layer_norm, false},
    {0},
};
