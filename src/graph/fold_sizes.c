/* Folds the small integer tensors with which a model computes its shapes into dimensions. */
#include "graph/ops/elements.h"
#include "graph/tables.h"

#include <math.h>

enum { MAX_FOLDED = 256, MAX_KNOWN = 1 << 16, MAX_RATIO_DEPTH = 8 };

static int64_t fixed_count(const kiln_shape *shape) {
    if (!kiln_shape_is_constant(shape)) return INT64_MAX;
    kiln_tensor tensor = kiln_tensor_of(KILN_INT64, shape, NULL);
    return kiln_tensor_count(&tensor);
}

static const kiln_dim *sizes_in(kiln_arena *arena, kiln_builder *b, const kiln_value *x,
                                int64_t most) {
    int64_t count = fixed_count(&x->shape);
    if (kiln_dtype_is_float(x->dtype) || count > most) return NULL;
    if (kiln_made_by(x, KILN_OP_SIZES)) return x->producer->attrs.sizes.values.items;
    if (!x->constant) return NULL;
    kiln_dim *sizes = KILN_NEW(arena, kiln_dim, count);
    for (int64_t i = 0; i < count; i++) {
        int64_t value = kiln_load_int(x->dtype, x->constant->data, i);
        if (value < 0 && x->dtype == KILN_UINT64) return NULL;
        sizes[i] = kiln_size(b, value);
    }
    return sizes;
}

const kiln_dim *kiln_known_sizes(kiln_builder *b, const kiln_value *x) {
    return sizes_in(b->graph->arena, b, x, MAX_KNOWN);
}

static kiln_dim negated(kiln_dim x) { return kiln_dim_times(x, -1); }
static kiln_dim opposite(kiln_dim truth) { return kiln_dim_plus(negated(truth), 1); }
static kiln_dim zero_like(kiln_dim x) { return kiln_dim_constant(kiln_dims_of(x), 0); }

static kiln_dim truncated_quotient(kiln_dim x, kiln_dim y) {
    if (kiln_dim_lowest(y) < 0)
        return kiln_dim_highest(y) <= 0 ? truncated_quotient(negated(x), negated(y)) : NULL;
    kiln_dim above = kiln_dim_div(kiln_dim_max(x, zero_like(x)), y);
    return kiln_dim_sub(above, kiln_dim_div(kiln_dim_max(negated(x), zero_like(x)), y));
}

static kiln_dim fold_unary(kiln_unary_function function, kiln_dtype dtype, kiln_dim x) {
    kiln_dim zero = zero_like(x);
    switch (function) {
    case KILN_NEG: return negated(x);
    case KILN_ABS: return kiln_dim_max(x, negated(x));
    case KILN_RELU: return kiln_dim_max(x, zero);
    case KILN_SIGN: return kiln_dim_sub(kiln_dim_less(zero, x), kiln_dim_less(x, zero));
    case KILN_NOT: return dtype == KILN_BOOL ? opposite(x) : NULL;
    default: return NULL;
    }
}

static kiln_dim fold_remainder(kiln_binary_function function, kiln_dim x, kiln_dim y) {
    kiln_dim quotient = function == KILN_MOD ? kiln_dim_div(x, y) : truncated_quotient(x, y);
    if (!quotient) return NULL;
    kiln_dim remainder = kiln_dim_lowest(x) >= 0 && kiln_dim_lowest(y) >= 0
                             ? kiln_dim_mod(x, y)
                             : kiln_dim_sub(x, kiln_dim_mul(quotient, y));
    return kiln_dim_mul(remainder, opposite(kiln_dim_equal(y, zero_like(y))));
}

static kiln_dim fold_binary(kiln_binary_function function, kiln_dtype dtype, kiln_dim x,
                            kiln_dim y) {
    bool logical = dtype == KILN_BOOL;
    switch (function) {
    case KILN_ADD: return kiln_dim_add(x, y);
    case KILN_SUB: return kiln_dim_sub(x, y);
    case KILN_MUL: return kiln_dim_mul(x, y);
    case KILN_DIV: return truncated_quotient(x, y);
    case KILN_MOD:
    case KILN_REM: return fold_remainder(function, x, y);
    case KILN_POW: return kiln_dim_is(y, 2) ? kiln_dim_mul(x, x) : NULL;
    case KILN_MIN: return kiln_dim_min(x, y);
    case KILN_MAX: return kiln_dim_max(x, y);
    case KILN_EQUAL: return kiln_dim_equal(x, y);
    case KILN_LESS: return kiln_dim_less(x, y);
    case KILN_LESS_EQUAL: return opposite(kiln_dim_less(y, x));
    case KILN_AND: return logical ? kiln_dim_min(x, y) : NULL;
    case KILN_OR: return logical ? kiln_dim_max(x, y) : NULL;
    case KILN_XOR: return logical ? opposite(kiln_dim_equal(x, y)) : NULL;
    default: return NULL;
    }
}

/* Dimensions saturate where elements wrap, so constants near the ends of a type are left alone.
 * An open size is taken to fit 32 bits, as no run accepts a larger one. */
static bool is_moderate(kiln_dim x) {
    return kiln_dim_lowest(x) <= INT32_MAX && kiln_dim_highest(x) >= INT32_MIN;
}

static kiln_dim fold_element(const kiln_node *node, const kiln_dim *x) {
    kiln_dtype dtype = node->in[0]->dtype;
    if (node->op == KILN_OP_UNARY) return fold_unary(node->attrs.unary.function, dtype, x[0]);
    if (node->op == KILN_OP_CAST)
        return node->attrs.cast.dtype == KILN_BOOL ? opposite(kiln_dim_equal(x[0], zero_like(x[0])))
                                                   : x[0];
    if (node->op == KILN_OP_BINARY) {
        kiln_binary_function function = node->attrs.binary.function;
        bool may_wrap = function <= KILN_MUL && !(is_moderate(x[0]) && is_moderate(x[1]));
        return may_wrap ? NULL : fold_binary(function, dtype, x[0], x[1]);
    }
    if (node->op != KILN_OP_SELECT) return NULL;
    if (kiln_dim_is_constant(x[0])) return x[kiln_dim_is(x[0], 0) ? 2 : 1];
    if (!is_moderate(x[1]) || !is_moderate(x[2])) return NULL;
    return kiln_dim_add(x[2], kiln_dim_mul(x[0], kiln_dim_sub(x[1], x[2])));
}

/* Here a tensor's elements are dimensions. */
static bool fold_pointwise(const kiln_node *node, const kiln_tensor *in, kiln_tensor *out) {
    kiln_dim *results = out->data;
    for (int64_t i = 0; i < kiln_tensor_count(out); i++) {
        kiln_dim operands[3] = {0};
        for (size_t j = 0; j < node->in_count; j++) {
            kiln_strided view = kiln_strided_of(&in[j]);
            operands[j] = ((kiln_dim *)in[j].data)[kiln_strided_at(&view, out, i)];
        }
        results[i] = fold_element(node, operands);
        if (!results[i]) return false;
    }
    return true;
}

static bool fold_reduce(kiln_arena *arena, const kiln_node *node, const kiln_tensor *in,
                        kiln_tensor *out) {
    static kiln_dim (*const combiners[KILN_COMBINE_REPLACE])(kiln_dim, kiln_dim) = {
        [KILN_COMBINE_SUM] = kiln_dim_add,
        [KILN_COMBINE_PRODUCT] = kiln_dim_mul,
        [KILN_COMBINE_MIN] = kiln_dim_min,
        [KILN_COMBINE_MAX] = kiln_dim_max};
    kiln_dim (*combine)(kiln_dim, kiln_dim) = combiners[node->attrs.reduce.combine];
    kiln_rows rows = kiln_rows_along(arena, in, node->attrs.reduce.axes);
    if (!combine || !rows.length || rows.length > KILN_MAX_RANK) return false;
    kiln_dim *x = in->data, *results = out->data;
    for (int64_t r = 0; r < rows.count; r++) {
        results[r] = x[rows.starts[r]];
        for (int64_t i = 1; i < rows.length; i++)
            results[r] = combine(results[r], x[rows.starts[r] + rows.steps[i]]);
    }
    return true;
}

/* Moving elements never looks at them, so the reference evaluation moves pointers as well. */
static bool fold_movement(const kiln_node *node, kiln_tensor *in, kiln_tensor *out) {
    _Static_assert(sizeof(kiln_dim) == sizeof(int64_t), "a dimension is moved as an int64");
    if (!kiln_has_constant_attrs(node)) return false;
    if (node->op == KILN_OP_GATHER) {
        if (!node->in[1]->constant) return false;
        in[1].dtype = node->in[1]->dtype;
        in[1].data = (void *)node->in[1]->constant->data;
    }
    kiln_node_evaluate(node, NULL, in, out);
    return true;
}

/* Exporters scale sizes in floating point, as in floor(h * 0.5) and ceil(h / 7). The chains taken
 * here round at most once, too little to cross an integer for sizes that fit a float exactly. */
typedef struct {
    kiln_dim numerator; /* NULL if the element is not known */
    int64_t denominator;
} ratio;

static bool is_power_of_two(int64_t x) { return !(x & (x - 1)); }

static ratio ratio_of_number(kiln_builder *b, double x) {
    for (int64_t denominator = 1; denominator <= 256 && fabs(x) <= 65536; denominator *= 2) {
        double scaled = x * (double)denominator;
        if (scaled == floor(scaled)) return (ratio){kiln_size(b, (int64_t)scaled), denominator};
    }
    return (ratio){0};
}

static ratio round_ratio(kiln_unary_function function, ratio x) {
    if (!x.numerator || (function != KILN_FLOOR && function != KILN_CEIL)) return (ratio){0};
    return (ratio){(function == KILN_FLOOR ? kiln_dim_floor_div : kiln_dim_ceil_div)(x.numerator,
                                                                                     x.denominator),
                   1};
}

static ratio combine_ratios(kiln_binary_function function, ratio x, ratio y) {
    if (!x.numerator || !y.numerator || !is_power_of_two(x.denominator) ||
        !is_power_of_two(y.denominator) || x.denominator * y.denominator > 256)
        return (ratio){0};
    kiln_dim p = kiln_dim_times(x.numerator, y.denominator),
             q = kiln_dim_times(y.numerator, x.denominator);
    int64_t both = x.denominator * y.denominator;
    if (function == KILN_ADD) return (ratio){kiln_dim_add(p, q), both};
    if (function == KILN_SUB) return (ratio){kiln_dim_sub(p, q), both};
    if (function == KILN_MUL) return (ratio){kiln_dim_mul(x.numerator, y.numerator), both};
    bool by_constant =
        function == KILN_DIV && kiln_dim_is_constant(q) && kiln_dim_lowest(q) > 0 && is_moderate(q);
    return by_constant ? (ratio){p, kiln_dim_lowest(q)} : (ratio){0};
}

/* Operands are followed only if they have the result's count of elements, or one. */
static ratio ratio_at(kiln_arena *arena, kiln_builder *b, const kiln_value *x, int64_t index,
                      int64_t count, int depth) {
    int64_t own = fixed_count(&x->shape);
    if (depth > MAX_RATIO_DEPTH || (own != count && own != 1)) return (ratio){0};
    if (own == 1) index = 0;
    const kiln_dim *sizes = sizes_in(arena, b, x, MAX_FOLDED);
    if (sizes) return (ratio){sizes[index], 1};
    if (x->dtype != KILN_FLOAT32 && x->dtype != KILN_FLOAT64) return (ratio){0};
    if (x->constant) return ratio_of_number(b, kiln_load_float(x->dtype, x->constant->data, index));
    const kiln_node *node = x->producer;
    if (!node || !(node->op == KILN_OP_RESHAPE || kiln_op_is_pointwise(node->op)))
        return (ratio){0};
    ratio first = ratio_at(arena, b, node->in[0], index, count, depth + 1);
    if (node->op == KILN_OP_CAST || node->op == KILN_OP_RESHAPE || !first.numerator) return first;
    if (node->op == KILN_OP_UNARY) return round_ratio(node->attrs.unary.function, first);
    if (node->op != KILN_OP_BINARY) return (ratio){0};
    return combine_ratios(node->attrs.binary.function, first,
                          ratio_at(arena, b, node->in[1], index, count, depth + 1));
}

static bool fold_scaled(kiln_arena *arena, kiln_builder *b, const kiln_value *x, kiln_tensor *out) {
    int64_t count = kiln_tensor_count(out);
    for (int64_t i = 0; i < count; i++) {
        ratio element = ratio_at(arena, b, x, i, count, 0);
        if (!element.numerator) return false;
        ((kiln_dim *)out->data)[i] =
            truncated_quotient(element.numerator, kiln_size(b, element.denominator));
    }
    return true;
}

static bool fold(kiln_arena *arena, kiln_builder *b, const kiln_node *node, kiln_tensor *out) {
    if (node->op == KILN_OP_CAST && kiln_dtype_is_float(node->in[0]->dtype))
        return node->attrs.cast.dtype != KILN_BOOL && fold_scaled(arena, b, node->in[0], out);
    kiln_tensor *in = KILN_NEW(arena, kiln_tensor, node->in_count);
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_dim *sizes = sizes_in(arena, b, node->in[i], MAX_FOLDED);
        if (!sizes) return false;
        in[i] = kiln_tensor_of(KILN_INT64, &node->in[i]->shape, NULL);
        in[i].data = (void *)sizes;
    }
    if (kiln_op_is_pointwise(node->op)) return fold_pointwise(node, in, out);
    if (kiln_op_is_movement(node->op)) return fold_movement(node, in, out);
    return node->op == KILN_OP_REDUCE && fold_reduce(arena, node, in, out);
}

static bool holds_sizes(kiln_dtype dtype) {
    return dtype == KILN_INT64 || dtype == KILN_INT32 || dtype == KILN_BOOL;
}

bool kiln_fold_sizes(kiln_builder *b, const kiln_node *node, const kiln_type *type,
                     kiln_value **out) {
    if (!node->in_count || !holds_sizes(type->dtype) || fixed_count(&type->shape) > MAX_FOLDED)
        return false;
    if (node->op != KILN_OP_CAST && !holds_sizes(node->in[0]->dtype)) return false;
    kiln_arena *arena = kiln_arena_create(b->graph->arena);
    kiln_tensor result = kiln_tensor_of(KILN_INT64, &type->shape, NULL);
    result.data = KILN_NEW(arena, kiln_dim, kiln_tensor_count(&result));
    bool folded = fold(arena, b, node, &result);
    if (folded) *out = kiln_sizes(b, type->dtype, &type->shape, result.data);
    kiln_arena_destroy(arena);
    return folded;
}
