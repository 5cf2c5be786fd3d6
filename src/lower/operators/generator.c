/* Tensors made from attributes and sizes. */
#include "lower/operators/operators.h"

static kiln_value *tensor_attribute(kiln_call *c, const char *name) {
    const kiln_attribute *found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_TENSOR);
    if (!found) return NULL;
    const kiln_tensor *tensor = found->values;
    kiln_checked_dtype(c, tensor->dtype);
    return kiln_borrowed_constant(c->b, tensor, false);
}

static kiln_value *lower_constant(kiln_call *c) {
    if (c->layer->attribute_count != 1 || c->in_count)
        kiln_invalid(c, "it must have one attribute and no inputs");
    const kiln_attribute *only = c->layer->attributes;
    if (only->kind == KILN_ATTRIBUTE_TENSOR) return tensor_attribute(c, only->name);
    if (only->kind == KILN_ATTRIBUTE_STRING || only->kind == KILN_ATTRIBUTE_STRINGS)
        kiln_unsupported(c, "string elements are not supported");
    kiln_value *list = kiln_attribute_or_input(c, only->name, 0);
    bool single = !strcmp(only->name, "value_int") || !strcmp(only->name, "value_float");
    return single ? as_scalar(c->b, list) : list;
}

static kiln_value *lower_constant_of_shape(kiln_call *c) {
    kiln_shape shape = kiln_shape_in(c, kiln_input(c, 0), 0);
    kiln_value *value = tensor_attribute(c, "value");
    if (!value) return filled(c->b, KILN_FLOAT32, &shape, 0);
    return kiln_broadcast(c->b, as_scalar(c->b, value), &shape);
}

static kiln_value *lower_constant_fill(kiln_call *c) {
    kiln_value *source = kiln_attribute_or_input(c, "shape", 0);
    if (!source) kiln_invalid(c, "it has no shape");
    bool holds_shape = !c->in_count || kiln_int_attribute(c, "input_as_shape", 0);
    kiln_shape shape = holds_shape ? kiln_shape_in(c, source, 0) : source->shape;
    kiln_ints extra = kiln_ints_attribute(c, "extra_shape");
    kiln_checked_rank(c, shape.rank + (int64_t)extra.count);
    for (size_t i = 0; i < extra.count; i++)
        shape.dim[shape.rank++] = kiln_size(c->b, extra.items[i]);
    return filled(c->b, kiln_dtype_attribute(c, "dtype", KILN_FLOAT32), &shape,
                  kiln_float_attribute(c, "value", 0));
}

/* ceil(span / delta), where that is positive */
static kiln_value *steps_in(kiln_builder *b, kiln_value *span, kiln_value *delta) {
    if (kiln_dtype_is_float(span->dtype))
        return kiln_cast(b, kiln_unary(b, KILN_CEIL, divide(b, span, delta)), KILN_INT64);
    return divide(b, add(b, span, sub(b, delta, kiln_unary(b, KILN_SIGN, delta))), delta);
}

static kiln_value *lower_range(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_dtype result = kiln_input(c, 0)->dtype;
    kiln_dtype dtype = kiln_dtype_is_float(result) ? working_type(result) : KILN_INT64;
    kiln_value *start = kiln_cast(b, as_scalar(b, kiln_input(c, 0)), dtype);
    kiln_value *limit = kiln_cast(b, as_scalar(b, kiln_input(c, 1)), dtype);
    kiln_value *delta = kiln_cast(b, as_scalar(b, kiln_input(c, 2)), dtype);
    kiln_value *steps = steps_in(b, sub(b, limit, start), delta);
    kiln_value *index = kiln_iota(b, dtype, kiln_size_in(c, maximum_k(b, steps, 0), 0));
    return kiln_cast(b, add(b, mul(b, index, delta), start), result);
}

/* column - row, over the last two axes of `x`. */
static kiln_value *diagonal_numbers(kiln_builder *b, const kiln_value *x) {
    kiln_value *row = kiln_iota_along(b, KILN_INT64, size_of(x, -2), 0, 2);
    return sub(b, kiln_iota_along(b, KILN_INT64, size_of(x, -1), 1, 2), row);
}

static kiln_value *lower_eye_like(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 2, 2);
    kiln_value *ones =
        equal_k(c->b, diagonal_numbers(c->b, x), (double)kiln_int_attribute(c, "k", 0));
    return kiln_cast(c->b, ones, kiln_dtype_attribute(c, "dtype", x->dtype));
}

static kiln_value *lower_trilu(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK),
               *k = kiln_scalar_input(c, 1, KILN_INT64, 0);
    kiln_value *diagonal = diagonal_numbers(b, x);
    bool upper = kiln_int_attribute(c, "upper", 1);
    return select_k(b, upper ? at_most(b, k, diagonal) : at_most(b, diagonal, k), x, 0);
}

static kiln_value *lower_one_hot(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *index = kiln_cast(b, kiln_input(c, 0), KILN_INT64),
               *values = flatten(b, kiln_input(c, 2));
    int rank = kiln_checked_rank(c, index->shape.rank + 1), axis = kiln_axis_attribute(c, -1, rank);
    kiln_dim depth = kiln_size_in(c, kiln_input(c, 1), 0);
    kiln_value *from_end = kiln_with_size(b, KILN_ADD, index, depth);
    index = kiln_unsqueeze(b, kiln_select(b, less_k(b, index, 0), from_end, index), axis);
    kiln_value *hot = equal(b, index, kiln_iota_along(b, KILN_INT64, depth, axis, rank));
    kiln_value *off = pick(b, values, 0, 0);
    return kiln_select(b, hot, pick(b, values, 0, 1), off);
}

const kiln_operator kiln_generator_operators[] = {
    {"Constant", lower_constant},
    {"ConstantFill", lower_constant_fill},
    {"ConstantOfShape", lower_constant_of_shape},
    {"EyeLike", lower_eye_like},
    {"OneHot", lower_one_hot},
    {"Range", lower_range},
    {"Trilu", lower_trilu},
    {0},
};
