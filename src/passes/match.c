#include "passes/match.h"

#include "base/dtype.h"

#include <math.h>
#include <string.h>

enum { LONGEST_EPILOGUE = 12, DEEPEST_SIGN = 8, LARGE_SHIFT = 1024, MOST_CANCELLATION = 16 };

const kiln_node *kiln_made_by_unary(const kiln_value *value, kiln_unary_function function) {
    const kiln_node *node = kiln_made_by(value, KILN_OP_UNARY);
    return node && node->attrs.unary.function == function ? node : NULL;
}

const kiln_node *kiln_made_by_binary(const kiln_value *value, kiln_binary_function function) {
    const kiln_node *node = kiln_made_by(value, KILN_OP_BINARY);
    return node && node->attrs.binary.function == function ? node : NULL;
}

bool kiln_is_real(kiln_dtype dtype) {
    return kiln_dtype_is_float(dtype) && kiln_dtype_size(dtype) > 1;
}

bool kiln_is_number(const kiln_value *value, double number) {
    double found;
    return kiln_value_is_uniform(value, &found) && found == number;
}

bool kiln_is_near(kiln_dtype dtype, double x, double y) {
    double tolerance = dtype == KILN_BFLOAT16  ? 8e-3
                       : dtype == KILN_FLOAT16 ? 1e-3
                       : dtype == KILN_FLOAT32 ? 2e-5
                                               : 1e-14;
    return fabs(x - y) <= tolerance * fabs(y);
}

int64_t kiln_usual_count(const kiln_shape *shape) {
    double count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= (double)kiln_dim_usual(shape->dim[axis]);
    return count < 0x1p62 ? (int64_t)count : INT64_MAX;
}

static kiln_sign sign_within(const kiln_value *value, int depth);

static kiln_sign binary_sign(const kiln_node *node, int depth) {
    kiln_binary_function function = node->attrs.binary.function;
    if ((function == KILN_MUL && node->in[0] == node->in[1]) ||
        (function == KILN_POW && kiln_is_number(node->in[1], 2)))
        return KILN_NOT_NEGATIVE;
    kiln_sign x = sign_within(node->in[0], depth), y = sign_within(node->in[1], depth);
    kiln_sign weaker = x < y ? x : y, stronger = x < y ? y : x;
    switch (function) {
    case KILN_MAX: return stronger;
    case KILN_MIN: return weaker;
    case KILN_ADD: return weaker ? stronger : KILN_ANY_SIGN;
    case KILN_MUL:
    case KILN_DIV: return weaker ? KILN_NOT_NEGATIVE : KILN_ANY_SIGN;
    default: return KILN_ANY_SIGN;
    }
}

static kiln_sign sign_within(const kiln_value *value, int depth) {
    double number;
    if (kiln_value_is_uniform(value, &number))
        return number > 0 ? KILN_POSITIVE : number == 0 ? KILN_NOT_NEGATIVE : KILN_ANY_SIGN;
    const kiln_node *node = value->producer;
    if (!node || !depth || !kiln_is_real(value->dtype)) return KILN_ANY_SIGN;
    switch (node->op) {
    case KILN_OP_BINARY: return binary_sign(node, depth - 1);
    case KILN_OP_UNARY: {
        kiln_unary_function f = node->attrs.unary.function;
        if (f == KILN_SQRT && sign_within(node->in[0], depth - 1) == KILN_POSITIVE)
            return KILN_POSITIVE;
        bool never_negative = f == KILN_SQRT || f == KILN_ABS || f == KILN_RELU || f == KILN_EXP ||
                              f == KILN_SIGMOID || f == KILN_SOFTPLUS;
        return never_negative ? KILN_NOT_NEGATIVE : KILN_ANY_SIGN;
    }
    case KILN_OP_RESHAPE:
    case KILN_OP_TRANSPOSE:
    case KILN_OP_BROADCAST:
    case KILN_OP_SLICE: return sign_within(node->in[0], depth - 1);
    case KILN_OP_CAST:
    case KILN_OP_REDUCE:
    case KILN_OP_POOL:
        return sign_within(node->in[0], depth - 1) ? KILN_NOT_NEGATIVE : KILN_ANY_SIGN;
    default: return KILN_ANY_SIGN;
    }
}

kiln_sign kiln_sign_of(const kiln_value *value) { return sign_within(value, DEEPEST_SIGN); }

bool kiln_is_large_shift(const kiln_value *value) {
    return value->constant && kiln_largest_magnitude(value) >= LARGE_SHIFT;
}

kiln_value *kiln_joined_shifts(kiln_builder *b, kiln_value *first, kiln_value *second) {
    if (kiln_is_large_shift(first) || kiln_is_large_shift(second)) return NULL;
    kiln_value *sum = kiln_binary(b, KILN_ADD, first, second);
    return sum->constant &&
                   kiln_largest_magnitude(first) <= MOST_CANCELLATION * kiln_largest_magnitude(sum)
               ? sum
               : NULL;
}

kiln_value *kiln_beside_number(const kiln_node *binary, double *number) {
    if (!binary) return NULL;
    kiln_binary_function function = binary->attrs.binary.function;
    bool commutes = function == KILN_ADD || function == KILN_MUL || function == KILN_MIN ||
                    function == KILN_MAX || function == KILN_AND || function == KILN_OR;
    for (int side = 0; side <= commutes; side++)
        if (kiln_same_shape(binary->in[side], binary->out[0]) &&
            kiln_value_is_uniform(binary->in[!side], number))
            return binary->in[side];
    return NULL;
}

kiln_value *kiln_unscaled(const kiln_value *value, double *factor) {
    if (!kiln_is_real(value->dtype)) return NULL;
    double number;
    kiln_value *x = kiln_beside_number(kiln_made_by_binary(value, KILN_MUL), &number);
    if (!x && (x = kiln_beside_number(kiln_made_by_binary(value, KILN_DIV), &number)))
        number = 1 / number;
    if (!x || !isnormal(number)) return NULL;
    *factor *= number;
    return x;
}

kiln_value *kiln_scaled(kiln_builder *b, kiln_value *x, double factor) {
    return kiln_is_near(x->dtype, factor, 1) ? x : kiln_binary_scalar(b, KILN_MUL, x, factor);
}

static const kiln_node *anchor_within(const kiln_value *value, bool across_views, int depth) {
    const kiln_node *node = value->producer;
    if (!node || !kiln_is_sole(value) || !depth) return NULL;
    if (node->op == KILN_OP_CONV || kiln_is_matmul(node) || node->op == KILN_OP_NORM ||
        node->op == KILN_OP_REDUCE)
        return node;
    if (node->op == KILN_OP_RESHAPE || node->op == KILN_OP_TRANSPOSE)
        return across_views ? anchor_within(node->in[0], true, depth - 1) : NULL;
    if (!kiln_op_is_pointwise(node->op)) return NULL;
    const kiln_node *latest = NULL;
    for (size_t i = 0; i < node->in_count; i++) {
        if (!kiln_same_shape(node->in[i], value)) continue;
        const kiln_node *anchor = anchor_within(node->in[i], false, depth - 1);
        if (anchor && (!latest || anchor->id > latest->id)) latest = anchor;
    }
    return latest;
}

const kiln_node *kiln_anchor_of(const kiln_value *value, bool across_views) {
    return anchor_within(value, across_views, LONGEST_EPILOGUE);
}

const kiln_node *kiln_anchor_before(const kiln_node *node) {
    if (!node || !kiln_op_is_pointwise(node->op)) return node;
    kiln_value result = {.shape = node->out[0]->shape, .producer = (kiln_node *)node};
    return kiln_anchor_of(&result, false);
}

static bool leading_products(kiln_builder *b, const kiln_shape *shape, kiln_dim *products) {
    products[0] = kiln_size(b, 1);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (kiln_dim_is(shape->dim[axis], 0)) return false;
        products[axis + 1] = kiln_dim_mul(products[axis], shape->dim[axis]);
    }
    return true;
}

/* Moves (i, j) on to the nearest pair of axes before which the products are equal. */
static bool next_cut(const kiln_dim *from, int from_rank, const kiln_dim *to, int to_rank, int *i,
                     int *j) {
    bool from_is_one = *i < from_rank && from[*i + 1] == from[*i];
    bool to_is_one = *j < to_rank && to[*j + 1] == to[*j];
    if (from_is_one || to_is_one) {
        *i += from_is_one;
        *j += to_is_one;
        return true;
    }
    for (int next_i = *i + 1; next_i <= from_rank; next_i++)
        for (int next_j = *j + 1; next_j <= to_rank; next_j++)
            if (from[next_i] == to[next_j]) {
                *i = next_i;
                *j = next_j;
                return true;
            }
    return false;
}

bool kiln_pair_axes(kiln_builder *b, const kiln_shape *from, const kiln_shape *to,
                    kiln_axis_runs *runs) {
    kiln_dim from_products[KILN_MAX_RANK + 1], to_products[KILN_MAX_RANK + 1];
    if (!leading_products(b, from, from_products) || !leading_products(b, to, to_products))
        return false;
    *runs = (kiln_axis_runs){0};
    for (int i = 0, j = 0; i < from->rank || j < to->rank;) {
        if (!next_cut(from_products, from->rank, to_products, to->rank, &i, &j)) return false;
        runs->count++;
        runs->from[runs->count] = i;
        runs->to[runs->count] = j;
    }
    return true;
}

kiln_value *kiln_reshape_operand(kiln_builder *b, kiln_value *x, const kiln_shape *from,
                                 const kiln_shape *to, int64_t limit) {
    kiln_axis_runs runs;
    if (!kiln_pair_axes(b, from, to, &runs)) return NULL;
    kiln_shape grown = x->shape, result = *to;
    for (int run = 0; run < runs.count; run++) {
        bool varies = false;
        for (int axis = runs.from[run]; axis < runs.from[run + 1]; axis++)
            varies |= !kiln_dim_is(x->shape.dim[axis], 1);
        for (int axis = runs.from[run]; varies && axis < runs.from[run + 1]; axis++)
            grown.dim[axis] = from->dim[axis];
        for (int axis = runs.to[run]; !varies && axis < runs.to[run + 1]; axis++)
            result.dim[axis] = kiln_size(b, 1);
    }
    if (!kiln_shape_equal(&grown, &x->shape)) {
        int64_t count = kiln_shape_is_constant(&grown) ? kiln_usual_count(&grown) : INT64_MAX;
        if (count > limit) return NULL;
        x = kiln_broadcast(b, x, &grown);
    }
    return kiln_reshape(b, x, &result);
}

static bool repeats_along(const kiln_value *constant, int axis) {
    size_t length = (size_t)kiln_dim_usual(constant->shape.dim[axis]);
    size_t row = kiln_dtype_size(constant->dtype);
    for (int inner = axis + 1; inner < constant->shape.rank; inner++)
        row *= (size_t)kiln_dim_usual(constant->shape.dim[inner]);
    if (length < 2 || !constant->constant->size) return false;
    const char *data = constant->constant->data;
    for (size_t at = 0; at < constant->constant->size; at += length * row)
        if (memcmp(data + at, data + at + row, (length - 1) * row) != 0) return false;
    return true;
}

kiln_value *kiln_unbroadcast(kiln_builder *b, kiln_value *x) {
    for (int axis = 0; x->constant && axis < x->shape.rank; axis++)
        if (repeats_along(x, axis)) x = kiln_slice(b, x, axis, kiln_size(b, 0), kiln_size(b, 1), 1);
    const kiln_node *broadcast = kiln_made_by(x, KILN_OP_BROADCAST);
    if (!broadcast) return x;

    /* An open size that may or may not turn out to be 1 still needs its broadcast. */
    kiln_value *source = broadcast->in[0];
    kiln_shape needed = x->shape;
    for (int axis = 0; axis < needed.rank; axis++)
        if (kiln_dim_is(source->shape.dim[axis], 1)) needed.dim[axis] = source->shape.dim[axis];
    return kiln_shape_equal(&needed, &x->shape) ? x : kiln_broadcast(b, source, &needed);
}

bool kiln_is_dense_layer(const kiln_node *node) {
    enum { STREAMED_ROWS = 8, TILE_ROWS = 64 };
    if (node->op != KILN_OP_MATMUL || !node->in[1]->constant || !kiln_is_real(node->in[1]->dtype) ||
        node->in[1]->dtype == KILN_FLOAT64 || !node->in[1]->constant->size)
        return false;
    const kiln_shape *result = &node->out[0]->shape;
    kiln_dims *dims = kiln_dims_of(result->dim[0]);
    kiln_dim rows = kiln_shape_product(dims, result, 0, result->rank - 1);
    return kiln_dim_is(kiln_shape_product(dims, &node->in[1]->shape, 0, result->rank - 2), 1) &&
           kiln_dim_lowest(rows) > STREAMED_ROWS && kiln_dim_usual(rows) >= TILE_ROWS;
}

kiln_value *kiln_moments(kiln_builder *b, kiln_value *x, uint32_t axes) {
    kiln_value *moments;
    kiln_add_node(b, KILN_OP_MOMENTS, &(kiln_attrs){.moments.axes = axes}, &x, 1, &moments);
    return moments;
}

void kiln_statistics(kiln_builder *b, const kiln_node *norm, kiln_value *moments, kiln_dtype dtype,
                     kiln_value **mean, kiln_value **scale) {
    kiln_attrs attrs = {
        .statistic = {dtype, 1, norm->attrs.norm.epsilon, norm->attrs.norm.centered}};
    const kiln_shape *shape = &norm->in[0]->shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (norm->attrs.norm.axes >> axis & 1)
            attrs.statistic.count *= kiln_dim_usual(shape->dim[axis]);
    *mean = NULL;
    if (attrs.statistic.centered) kiln_add_node(b, KILN_OP_STATISTIC, &attrs, &moments, 1, mean);
    attrs.statistic.is_scale = true;
    kiln_add_node(b, KILN_OP_STATISTIC, &attrs, &moments, 1, scale);
}
