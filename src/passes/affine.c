#include "passes/affine.h"

#include "base/dtype.h"
#include "passes/match.h"

enum { MOST_VISITS = 48 };

typedef struct {
    kiln_builder *b;
    int visits;
} search;

static bool follow(search *s, const kiln_value *value, kiln_affine *affine);

static kiln_affine zeros(kiln_builder *b, const kiln_shape *shape) {
    kiln_affine affine = {.shape = *shape, .offset = kiln_size(b, 0)};
    for (int axis = 0; axis < shape->rank; axis++) affine.step[axis] = affine.offset;
    return affine;
}

static bool from_constant(kiln_builder *b, const kiln_value *value, kiln_affine *affine) {
    const int64_t largest = INT32_MAX; /* so that sums and products of a few cannot overflow */
    const void *data = value->constant->data;
    int64_t count = kiln_usual_count(&value->shape), pitch = 1;
    if (!count) return false;
    int64_t offset = kiln_load_int(value->dtype, data, 0);
    if (offset < -largest || offset > largest) return false;
    affine->offset = kiln_size(b, offset);
    for (int axis = value->shape.rank - 1; axis >= 0; axis--) {
        int64_t size = kiln_dim_usual(value->shape.dim[axis]);
        int64_t next = size > 1 ? kiln_load_int(value->dtype, data, pitch) : offset;
        if (next < -largest || next > largest) return false;
        for (int64_t i = pitch; i < size * pitch; i++)
            if (kiln_load_int(value->dtype, data, i) !=
                kiln_load_int(value->dtype, data, i - pitch) + next - offset)
                return false;
        affine->step[axis] = kiln_size(b, next - offset);
        pitch *= size;
    }
    return true;
}

static bool from_sizes(const kiln_node *node, kiln_affine *affine) {
    const kiln_dim_span *values = &node->attrs.sizes.values;
    if (!values->count) return false;
    affine->offset = values->items[0];
    size_t pitch = 1;
    for (int axis = affine->shape.rank - 1; axis >= 0; axis--) {
        size_t size = (size_t)kiln_dim_usual(affine->shape.dim[axis]);
        if (size > 1) affine->step[axis] = kiln_dim_sub(values->items[pitch], affine->offset);
        for (size_t i = pitch; i < size * pitch; i++)
            if (values->items[i] != kiln_dim_add(values->items[i - pitch], affine->step[axis]))
                return false;
        pitch *= size;
    }
    return true;
}

static bool is_level(const kiln_affine *affine) {
    for (int axis = 0; axis < affine->shape.rank; axis++)
        if (!kiln_dim_is(affine->step[axis], 0)) return false;
    return true;
}

static bool combine(search *s, const kiln_node *node, kiln_binary_function function,
                    kiln_affine *affine) {
    kiln_affine x, y;
    if (function != KILN_ADD && function != KILN_SUB && function != KILN_MUL) return false;
    if (!follow(s, node->in[0], &x) || !follow(s, node->in[1], &y)) return false;
    if (function == KILN_MUL) {
        if (!is_level(&x) && !is_level(&y)) return false;
        affine->offset = kiln_dim_mul(x.offset, y.offset);
        for (int axis = 0; axis < affine->shape.rank; axis++)
            affine->step[axis] = kiln_dim_add(kiln_dim_mul(x.step[axis], y.offset),
                                              kiln_dim_mul(y.step[axis], x.offset));
        return true;
    }
    kiln_dim (*join)(kiln_dim, kiln_dim) = function == KILN_ADD ? kiln_dim_add : kiln_dim_sub;
    affine->offset = join(x.offset, y.offset);
    for (int axis = 0; axis < affine->shape.rank; axis++)
        affine->step[axis] = join(x.step[axis], y.step[axis]);
    return true;
}

static bool through_reshape(kiln_builder *b, const kiln_affine *x, kiln_affine *affine) {
    kiln_axis_runs runs;
    if (!kiln_pair_axes(b, &x->shape, &affine->shape, &runs)) return false;
    for (int run = 0; run < runs.count; run++) {
        if (runs.from[run] == runs.from[run + 1]) continue;
        kiln_dim inner = x->step[runs.from[run + 1] - 1], step = inner;
        for (int axis = runs.from[run + 1] - 1; axis >= runs.from[run]; axis--) {
            if (x->step[axis] != step && !kiln_dim_is(x->shape.dim[axis], 1)) return false;
            step = kiln_dim_mul(step, x->shape.dim[axis]);
        }
        for (int axis = runs.to[run + 1] - 1; axis >= runs.to[run]; axis--) {
            affine->step[axis] = inner;
            inner = kiln_dim_mul(inner, affine->shape.dim[axis]);
        }
    }
    return true;
}

static bool through_view(search *s, const kiln_node *node, kiln_affine *affine) {
    kiln_affine x;
    if (!follow(s, node->in[0], &x)) return false;
    affine->offset = x.offset;
    if (node->op == KILN_OP_RESHAPE) return through_reshape(s->b, &x, affine);
    for (int axis = 0; axis < x.shape.rank; axis++) {
        kiln_dim step = x.step[axis];
        if (node->op == KILN_OP_TRANSPOSE) {
            step = x.step[node->attrs.transpose.from[axis]];
        } else if (node->op == KILN_OP_SLICE) {
            affine->offset =
                kiln_dim_add(affine->offset, kiln_dim_mul(step, node->attrs.slice.start[axis]));
            step = kiln_dim_times(step, node->attrs.slice.step[axis]);
        } else if (x.shape.dim[axis] != affine->shape.dim[axis] && !kiln_dim_is(step, 0)) {
            return false;
        }
        affine->step[axis] = step;
    }
    return true;
}

static bool from_node(search *s, const kiln_node *node, kiln_affine *affine) {
    switch (node->op) {
    case KILN_OP_IOTA: affine->step[0] = kiln_size(s->b, 1); return true;
    case KILN_OP_SIZES: return from_sizes(node, affine);
    case KILN_OP_BINARY: return combine(s, node, node->attrs.binary.function, affine);
    case KILN_OP_CAST: return node->out[0]->dtype == KILN_INT64 && through_view(s, node, affine);
    case KILN_OP_RESHAPE:
    case KILN_OP_TRANSPOSE:
    case KILN_OP_BROADCAST:
    case KILN_OP_SLICE: return through_view(s, node, affine);
    default: return false;
    }
}

static bool follow(search *s, const kiln_value *value, kiln_affine *affine) {
    if ((value->dtype != KILN_INT64 && value->dtype != KILN_INT32) || ++s->visits > MOST_VISITS)
        return false;
    *affine = zeros(s->b, &value->shape);
    if (value->constant) return from_constant(s->b, value, affine);
    if (!value->producer || !from_node(s, value->producer, affine)) return false;
    for (int axis = 0; axis < value->shape.rank; axis++)
        if (kiln_dim_is(value->shape.dim[axis], 1)) affine->step[axis] = kiln_size(s->b, 0);
    return true;
}

bool kiln_affine_of(kiln_builder *b, const kiln_value *value, kiln_affine *affine) {
    return follow(&(search){b, 0}, value, affine);
}

bool kiln_affine_margin(kiln_builder *b, const kiln_node *comparison, kiln_affine *margin) {
    kiln_binary_function function = comparison->attrs.binary.function;
    if (function != KILN_LESS && function != KILN_LESS_EQUAL) return false;
    kiln_node reversed = {.in = (kiln_value *[]){comparison->in[1], comparison->in[0]}};
    *margin = zeros(b, &comparison->out[0]->shape);
    if (!combine(&(search){b, 0}, &reversed, KILN_SUB, margin)) return false;
    if (function == KILN_LESS) margin->offset = kiln_dim_plus(margin->offset, -1);
    return true;
}

bool kiln_affine_bounds(const kiln_affine *affine, kiln_dim *least, kiln_dim *greatest) {
    *least = *greatest = affine->offset;
    for (int axis = 0; axis < affine->shape.rank; axis++) {
        kiln_dim step = affine->step[axis];
        kiln_dim *end = kiln_dim_lowest(step) >= 0    ? greatest
                        : kiln_dim_highest(step) <= 0 ? least
                                                      : NULL;
        if (!end) return false;
        *end = kiln_dim_add(*end, kiln_dim_mul(step, kiln_dim_plus(affine->shape.dim[axis], -1)));
    }
    return true;
}
