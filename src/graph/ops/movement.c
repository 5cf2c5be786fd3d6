/* Primitives that rearrange elements in a way that their attributes fix. */
#include "graph/ops/elements.h"

#include <string.h>

static void infer_reshape(kiln_builder *b, kiln_node *node, kiln_type *out) {
    const kiln_shape *from = &node->in[0]->shape;
    out->shape = node->attrs.reshape.shape;
    kiln_dim before = kiln_element_count(b, node->in[0]);
    kiln_dim after = kiln_shape_product(b->graph->dims, &out->shape, 0, out->shape.rank);
    KILN_DEMAND(b, before == after || !kiln_dim_is_constant(before) || !kiln_dim_is_constant(after),
                "shape %s cannot be reshaped to %s, which has a different number of elements",
                kiln_shape_text(from), kiln_shape_text(&out->shape));
    kiln_require_equal(b, before, after,
                       "the element counts before and after a reshape must be equal");
}

static void evaluate_reshape(const kiln_evaluation *e) {
    memcpy(e->out->data, e->in->data, kiln_tensor_bytes(e->out));
}

const kiln_primitive kiln_primitive_reshape = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("shape", reshape.shape, DIM, SHAPE)),
    infer_reshape,
    evaluate_reshape,
    kiln_identity_if_same_type};

static void infer_transpose(kiln_builder *b, kiln_node *node, kiln_type *out) {
    uint32_t seen = 0;
    for (int i = 0; i < out->shape.rank; i++) {
        int from = node->attrs.transpose.from[i];
        kiln_demand_axis(b, node->in[0], from);
        KILN_DEMAND(b, !(seen >> from & 1), "the permutation names axis %d twice", from);
        seen |= 1U << from;
        out->shape.dim[i] = node->in[0]->shape.dim[from];
    }
}

static void evaluate_transpose(const kiln_evaluation *e) {
    kiln_strided dense = kiln_strided_of(e->in), from = dense;
    for (int i = 0; i < e->out->rank; i++)
        from.stride[i] = dense.stride[e->attrs->transpose.from[i]];
    kiln_strided_copy(e->out, kiln_strided_of(e->out), from);
}

static bool keeps_order(const kiln_node *node) {
    for (int i = 0; i < node->in[0]->shape.rank; i++)
        if (node->attrs.transpose.from[i] != i) return false;
    return true;
}

const kiln_primitive kiln_primitive_transpose = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("from", transpose.from, INT, PER_AXIS)),
    infer_transpose,
    evaluate_transpose,
    keeps_order};

static void infer_broadcast(kiln_builder *b, kiln_node *node, kiln_type *out) {
    const kiln_shape *from = &node->in[0]->shape;
    out->shape = node->attrs.broadcast.shape;
    kiln_demand_rank(b, node->in[0], out->shape.rank, "the operand");
    for (int i = 0; i < from->rank; i++) {
        kiln_dim size = from->dim[i], wanted = out->shape.dim[i];
        if (size == wanted || kiln_dim_is(size, 1)) continue;
        KILN_DEMAND(b, !kiln_dim_is_constant(size) || !kiln_dim_is_constant(wanted),
                    "shape %s does not broadcast to %s", kiln_shape_text(from),
                    kiln_shape_text(&out->shape));
        kiln_dim stretch =
            kiln_dim_mul(kiln_dim_equal(size, kiln_size(b, 1)), kiln_dim_sub(wanted, size));
        kiln_require_equal(b, kiln_dim_add(size, stretch), wanted,
                           "sizes that broadcast together must be equal, or 1");
    }
}

static void evaluate_broadcast(const kiln_evaluation *e) {
    kiln_strided_copy(e->out, kiln_strided_of(e->out), kiln_strided_of(e->in));
}

const kiln_primitive kiln_primitive_broadcast = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("shape", broadcast.shape, DIM, SHAPE)),
    infer_broadcast,
    evaluate_broadcast,
    kiln_identity_if_same_type};

static void require_within(kiln_builder *b, kiln_dim first, kiln_dim end, kiln_dim size,
                           kiln_dim count) {
    kiln_dim zero = kiln_size(b, 0), any = kiln_dim_min(count, kiln_size(b, 1));
    if (!kiln_dim_is_at_most(zero, first))
        kiln_require_at_most(b, zero, kiln_dim_mul(first, any), "a slice must start at 0 or later");
    if (!kiln_dim_is_at_most(end, size))
        kiln_require_at_most(b, kiln_dim_mul(end, any), size,
                             "a slice's end must be at most the axis's size");
}

static void infer_slice(kiln_builder *b, kiln_node *node, kiln_type *out) {
    out->shape = node->attrs.slice.shape;
    kiln_demand_rank(b, node->in[0], out->shape.rank, "the operand");
    for (int i = 0; i < out->shape.rank; i++) {
        int64_t *step = &node->attrs.slice.step[i];
        kiln_dim start = node->attrs.slice.start[i], count = out->shape.dim[i],
                 size = node->in[0]->shape.dim[i];
        KILN_DEMAND(b, *step != 0, "a slice's step cannot be 0");
        bool leaps = *step > INT32_MAX || *step < -INT32_MAX;
        if (leaps)
            kiln_require_at_most(b, count, kiln_size(b, 1),
                                 "a slice with so long a step must have at most 1 element");
        if (leaps || kiln_dim_highest(count) <= 1) *step = 1;
        if (*step == 1 && count == size && kiln_dim_is(start, 0)) continue;
        kiln_dim last = kiln_dim_add(start, kiln_dim_times(kiln_dim_plus(count, -1), *step));
        require_within(b, *step > 0 ? start : last, kiln_dim_plus(*step > 0 ? last : start, 1),
                       size, count);
    }
}

static void evaluate_slice(const kiln_evaluation *e) {
    kiln_strided from = kiln_strided_of(e->in);
    for (int i = 0; i < e->out->rank; i++) {
        from.offset += kiln_dim_eval(e->attrs->slice.start[i], e->symbols) * from.stride[i];
        if (e->out->shape[i] > 1) from.stride[i] *= e->attrs->slice.step[i];
    }
    kiln_strided_copy(e->out, kiln_strided_of(e->out), from);
}

static bool takes_all(const kiln_node *node) {
    for (int i = 0; i < node->in[0]->shape.rank; i++)
        if (!kiln_dim_is(node->attrs.slice.start[i], 0) || node->attrs.slice.step[i] != 1)
            return false;
    return true;
}

const kiln_primitive kiln_primitive_slice = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("start", slice.start, DIM, PER_AXIS),
                KILN_FIELD("step", slice.step, INT64, PER_AXIS),
                KILN_FIELD("shape", slice.shape, DIM, SHAPE)),
    infer_slice,
    evaluate_slice,
    takes_all};

static void infer_pad(kiln_builder *b, kiln_node *node, kiln_type *out) {
    out->shape = node->attrs.pad.shape;
    kiln_demand_rank(b, node->in[0], out->shape.rank, "the operand");
    kiln_demand_same_dtype(b, node->in[0], node->in[1]);
    node->in[1] = kiln_reshape(b, node->in[1], &(kiln_shape){0});
    for (int i = 0; i < out->shape.rank; i++) {
        kiln_dim before = node->attrs.pad.before[i];
        KILN_DEMAND(b,
                    kiln_dim_lowest(before) <= INT32_MAX && kiln_dim_highest(before) >= -INT32_MAX,
                    "the padding is too large");
    }
}

static void evaluate_pad(const kiln_evaluation *e) {
    kiln_strided to = kiln_strided_of(e->out), from = kiln_strided_of(e->in);
    kiln_strided_copy(e->out, to, (kiln_strided){e->in[1].data});
    kiln_tensor kept = *e->out;
    for (int i = 0; i < kept.rank; i++) {
        int64_t before = kiln_dim_eval(e->attrs->pad.before[i], e->symbols);
        if (before >= e->out->shape[i] || before <= -e->in->shape[i]) return;
        int64_t first = kiln_max(before, 0);
        kept.shape[i] = kiln_min(before + e->in->shape[i], e->out->shape[i]) - first;
        to.offset += first * to.stride[i];
        from.offset += (first - before) * from.stride[i];
    }
    kiln_strided_copy(&kept, to, from);
}

static bool pads_nothing(const kiln_node *node) {
    for (int i = 0; i < node->in[0]->shape.rank; i++)
        if (!kiln_dim_is(node->attrs.pad.before[i], 0)) return false;
    return true;
}

const kiln_primitive kiln_primitive_pad = {
    2,
    2,
    1,
    KILN_FIELDS(KILN_FIELD("before", pad.before, DIM, PER_AXIS),
                KILN_FIELD("shape", pad.shape, DIM, SHAPE)),
    infer_pad,
    evaluate_pad,
    pads_nothing};

static void drop_empty_parts(kiln_node *node) {
    size_t kept = 0;
    for (size_t i = 0; i < node->in_count; i++)
        if (!kiln_dim_is(node->in[i]->shape.dim[node->attrs.concat.axis], 0))
            node->in[kept++] = node->in[i];
    node->in_count = kept ? kept : 1;
}

/* The parts keep their own dimensions, which are checked to equal the result's. */
static void infer_concat(kiln_builder *b, kiln_node *node, kiln_type *out) {
    int axis = node->attrs.concat.axis;
    kiln_demand_axis(b, node->in[0], axis);
    for (size_t i = 1; i < node->in_count; i++) {
        kiln_demand_same_dtype(b, node->in[0], node->in[i]);
        kiln_demand_rank(b, node->in[i], out->shape.rank, "each part");
    }
    drop_empty_parts(node);
    out->shape = node->in[0]->shape;
    for (size_t i = 1; i < node->in_count; i++) {
        for (int d = 0; d < out->shape.rank; d++) {
            kiln_dim so_far = out->shape.dim[d], size = node->in[i]->shape.dim[d];
            if (d != axis)
                kiln_require_equal(b, so_far, size,
                                   "the parts' sizes must be equal off the joined axis");
            out->shape.dim[d] =
                d == axis ? kiln_dim_add(so_far, size) : kiln_plainer_size(so_far, size);
        }
    }
}

static void evaluate_concat(const kiln_evaluation *e) {
    kiln_strided to = kiln_strided_of(e->out);
    int axis = e->attrs->concat.axis;
    for (size_t i = 0; i < e->in_count; i++) {
        kiln_strided_copy(&e->in[i], to, kiln_strided_of(&e->in[i]));
        to.offset += e->in[i].shape[axis] * to.stride[axis];
    }
}

const kiln_primitive kiln_primitive_concat = {
    1,
    SIZE_MAX,
    1,
    KILN_FIELDS(KILN_FIELD("axis", concat.axis, INT, SINGLE)),
    infer_concat,
    evaluate_concat,
    kiln_identity_if_same_type};
