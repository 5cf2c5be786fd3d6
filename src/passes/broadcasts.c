/* Moves broadcasts after the nodes that read them, so that those work on the smaller value. Each
 * element comes from the same operands as before. Constants repeat only if their bits do, so 0 is
 * not -0. */
#include "passes/match.h"
#include "passes/rule.h"

static kiln_value *compute_before_broadcast(kiln_builder *b, const kiln_node *node) {
    kiln_value *in[3];
    bool changed = false;
    for (size_t i = 0; i < node->in_count; i++) {
        in[i] = kiln_unbroadcast(b, node->in[i]);
        changed |= in[i] != node->in[i];
    }
    return changed ? kiln_redo(b, node, in) : NULL;
}

/* A broadcast's source, if every size that grows is known to be 1. */
static kiln_value *source_of(const kiln_value *value) {
    const kiln_node *broadcast = kiln_made_by(value, KILN_OP_BROADCAST);
    if (!broadcast) return NULL;
    const kiln_shape *shape = &broadcast->in[0]->shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dim[axis] != value->shape.dim[axis] && !kiln_dim_is(shape->dim[axis], 1))
            return NULL;
    return broadcast->in[0];
}

static kiln_value *merge_broadcasts(kiln_builder *b, const kiln_node *node) {
    kiln_value *source = source_of(node->in[0]);
    return source ? kiln_redo_over(b, node, source) : NULL;
}

static kiln_value *reshape_before_broadcast(kiln_builder *b, const kiln_node *node) {
    kiln_value *source = source_of(node->in[0]);
    return source ? kiln_reshape_operand(b, source, &node->in[0]->shape, &node->out[0]->shape, -1)
                  : NULL;
}

static kiln_value *transpose_before_broadcast(kiln_builder *b, const kiln_node *node) {
    kiln_value *source = source_of(node->in[0]);
    return source ? kiln_redo_over(b, node, source) : NULL;
}

static kiln_value *slice_before_broadcast(kiln_builder *b, const kiln_node *node) {
    kiln_value *source = source_of(node->in[0]);
    if (!source) return NULL;
    kiln_attrs attrs = node->attrs;
    for (int axis = 0; axis < source->shape.rank; axis++) {
        if (!kiln_dim_is(source->shape.dim[axis], 1)) continue;
        attrs.slice.start[axis] = kiln_size(b, 0);
        attrs.slice.step[axis] = 1;
        attrs.slice.shape.dim[axis] = source->shape.dim[axis];
    }
    return kiln_redo_as(b, node, &attrs, &source);
}

static kiln_value *gather_before_broadcast(kiln_builder *b, const kiln_node *node) {
    kiln_value *indices = kiln_unbroadcast(b, node->in[1]);
    if (indices == node->in[1]) return NULL;
    return kiln_redo(b, node, (kiln_value *[]){node->in[0], indices});
}

const kiln_rule kiln_broadcast_rules[] = {
    {"unary-before-broadcast", KILN_OP_UNARY, compute_before_broadcast},
    {"binary-before-broadcast", KILN_OP_BINARY, compute_before_broadcast},
    {"select-before-broadcast", KILN_OP_SELECT, compute_before_broadcast},
    {"cast-before-broadcast", KILN_OP_CAST, compute_before_broadcast},
    {"merge-broadcasts", KILN_OP_BROADCAST, merge_broadcasts},
    {"reshape-before-broadcast", KILN_OP_RESHAPE, reshape_before_broadcast},
    {"transpose-before-broadcast", KILN_OP_TRANSPOSE, transpose_before_broadcast},
    {"slice-before-broadcast", KILN_OP_SLICE, slice_before_broadcast},
    {"gather-before-broadcast", KILN_OP_GATHER, gather_before_broadcast},
    {0}};
