/* Exporters compute a size such as floor(height * 0.5) in floats. Following that arithmetic in
 * fractions keeps the size symbolic, where it would otherwise be read back during each run. Only
 * steps that floats take exactly are followed, but for a last division before rounding. */
#include "lower/formula.h"

#include <stdlib.h>

enum { DEEPEST = 12, LARGEST_BOTTOM = 1 << 12, LARGEST_NUMBER = 1 << 24, MOST_ELEMENTS = 16 };

static bool follow(kiln_builder *b, const kiln_value *x, int64_t index, int depth,
                   kiln_fraction *out);

static bool is_dyadic(kiln_fraction x) { return !(x.bottom & (x.bottom - 1)); }

static kiln_dim floored(kiln_fraction x) { return kiln_dim_floor_div(x.top, x.bottom); }

static bool from_number(kiln_builder *b, double number, kiln_fraction *out) {
    if (!(fabs(number) <= LARGEST_NUMBER)) return false;
    for (int64_t bottom = 1; bottom <= LARGEST_BOTTOM; bottom *= 2) {
        double top = number * (double)bottom;
        if (top != floor(top)) continue;
        *out = (kiln_fraction){kiln_size(b, (int64_t)top), bottom};
        return true;
    }
    return false;
}

static bool combine(kiln_binary_function function, kiln_fraction x, kiln_fraction y,
                    kiln_fraction *out) {
    if (!is_dyadic(x) || !is_dyadic(y)) return false;
    kiln_dim left = kiln_dim_times(x.top, y.bottom), right = kiln_dim_times(y.top, x.bottom);
    out->bottom = x.bottom * y.bottom;
    switch (function) {
    case KILN_ADD: out->top = kiln_dim_add(left, right); break;
    case KILN_SUB: out->top = kiln_dim_sub(left, right); break;
    case KILN_MIN: out->top = kiln_dim_min(left, right); break;
    case KILN_MAX: out->top = kiln_dim_max(left, right); break;
    case KILN_MUL: out->top = kiln_dim_mul(x.top, y.top); break;
    case KILN_DIV:
        if (!kiln_dim_is_constant(right) || kiln_dim_is(right, 0)) return false;
        out->bottom = llabs(kiln_dim_usual(right));
        out->top = kiln_dim_times(left, kiln_dim_usual(right) < 0 ? -1 : 1);
        break;
    default: return false;
    }
    return out->bottom <= LARGEST_NUMBER;
}

static bool round_off(kiln_unary_function function, kiln_fraction x, kiln_fraction *out) {
    *out = (kiln_fraction){function == KILN_FLOOR ? floored(x) : kiln_dim_ceil_div(x.top, x.bottom),
                           1};
    return function == KILN_FLOOR || function == KILN_CEIL;
}

static bool follow_operand(kiln_builder *b, const kiln_node *node, size_t which, int64_t index,
                           int depth, kiln_fraction *out) {
    const kiln_value *x = node->in[which];
    return follow(b, x, kiln_dim_is(kiln_element_count(b, x), 1) ? 0 : index, depth + 1, out);
}

static bool follow_concat(kiln_builder *b, const kiln_node *node, int64_t index, int depth,
                          kiln_fraction *out) {
    for (size_t i = 0; i < node->in_count; i++) {
        int64_t length = kiln_dim_usual(size_of(node->in[i], 0));
        if (index < length) return follow(b, node->in[i], index, depth + 1, out);
        index -= length;
    }
    return false;
}

static bool follow_node(kiln_builder *b, const kiln_node *node, int64_t index, int depth,
                        kiln_fraction *out) {
    kiln_fraction x, y;
    switch (node->op) {
    case KILN_OP_CAST:
    case KILN_OP_RESHAPE:
    case KILN_OP_BROADCAST: return follow_operand(b, node, 0, index, depth, out);
    case KILN_OP_CONCAT: return follow_concat(b, node, index, depth, out);
    case KILN_OP_SLICE:
        if (!kiln_dim_is_constant(node->attrs.slice.start[0])) return false;
        index = kiln_dim_usual(node->attrs.slice.start[0]) + index * node->attrs.slice.step[0];
        return follow_operand(b, node, 0, index, depth, out);
    case KILN_OP_UNARY:
        return follow_operand(b, node, 0, index, depth, &x) &&
               round_off(node->attrs.unary.function, x, out);
    case KILN_OP_BINARY:
        return follow_operand(b, node, 0, index, depth, &x) &&
               follow_operand(b, node, 1, index, depth, &y) &&
               combine(node->attrs.binary.function, x, y, out);
    default: return false;
    }
}

static bool is_short_list(const kiln_value *x) {
    return x->shape.rank == 0 || (x->shape.rank == 1 && kiln_dim_is_constant(size_of(x, 0)) &&
                                  kiln_dim_usual(size_of(x, 0)) <= MOST_ELEMENTS);
}

static bool follow(kiln_builder *b, const kiln_value *x, int64_t index, int depth,
                   kiln_fraction *out) {
    if (depth > DEEPEST || !is_short_list(x)) return false;
    if (index < 0 || index >= kiln_dim_usual(kiln_element_count(b, x))) return false;
    if (x->constant)
        return from_number(b, kiln_load_float(x->dtype, x->constant->data, index), out);
    if (x->dtype == KILN_FLOAT32 || x->dtype == KILN_FLOAT64)
        return x->producer && follow_node(b, x->producer, index, depth, out);
    const kiln_dim *known = kiln_dtype_is_float(x->dtype) ? NULL : kiln_known_sizes(b, x);
    if (known) *out = (kiln_fraction){known[index], 1};
    return known;
}

bool kiln_exact_element(kiln_builder *b, const kiln_value *x, int64_t index,
                        kiln_fraction *element) {
    return follow(b, x, index, 0, element);
}

kiln_value *kiln_to_integer(kiln_builder *b, kiln_value *x, kiln_dtype dtype) {
    if (x->constant || !kiln_dtype_is_float(x->dtype) || !is_short_list(x))
        return kiln_cast(b, x, dtype);
    kiln_dim sizes[MOST_ELEMENTS];
    for (int64_t i = 0; i < kiln_dim_usual(kiln_element_count(b, x)); i++) {
        kiln_fraction element;
        if (!kiln_exact_element(b, x, i, &element)) return kiln_cast(b, x, dtype);
        kiln_dim negative = kiln_dim_less(element.top, kiln_size(b, 0));
        sizes[i] =
            choose_size(negative, kiln_dim_ceil_div(element.top, element.bottom), floored(element));
    }
    return kiln_cast(b, kiln_sizes(b, KILN_INT64, &x->shape, sizes), dtype);
}
