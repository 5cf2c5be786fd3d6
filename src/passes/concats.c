/* Joins products before they are cut up and rearranged, not after, so that they can write their
 * results side by side. Joint attention does that to the queries, keys and values of two streams.
 */
#include "passes/match.h"
#include "passes/rule.h"

enum { MOST_PARTS = 4, MOST_VIEWS = 4, MOST_LEVELS = 8 };

/* The axis of the view's operand that is all of its result's `axis`, or -1. */
static int axis_before(const kiln_node *view, int axis) {
    const kiln_shape *from = &view->in[0]->shape, *to = &view->out[0]->shape;
    if (view->op == KILN_OP_TRANSPOSE) return view->attrs.transpose.from[axis];
    if (view->op == KILN_OP_SLICE)
        return from->dim[axis] == to->dim[axis] && view->attrs.slice.step[axis] == 1 ? axis : -1;
    if (view->op != KILN_OP_RESHAPE || axis >= from->rank) return -1;
    for (int i = 0; i <= axis; i++)
        if (from->dim[i] != to->dim[i]) return -1;
    return axis;
}

/* Whether two views do the same, apart from the length of the operands' `axis`. */
static bool are_alike(const kiln_node *a, const kiln_node *b, int axis) {
    const kiln_shape *x = &a->in[0]->shape, *y = &b->in[0]->shape;
    if (a->op != b->op || x->rank != y->rank) return false;
    for (int i = 0; i < x->rank; i++) {
        if (i != axis && x->dim[i] != y->dim[i]) return false;
        if (a->op == KILN_OP_TRANSPOSE && a->attrs.transpose.from[i] != b->attrs.transpose.from[i])
            return false;
        if (a->op == KILN_OP_SLICE && (a->attrs.slice.start[i] != b->attrs.slice.start[i] ||
                                       a->attrs.slice.step[i] != b->attrs.slice.step[i]))
            return false;
    }
    return true;
}

/* Moves each part back to its view's operand, and gives the axis there; or else gives -1. */
static int step_back(kiln_value **parts, size_t count, int axis) {
    const kiln_node *first = parts[0]->producer;
    int before = first && first->in_count == 1 ? axis_before(first, axis) : -1;
    for (size_t i = 0; i < count && before >= 0; i++) {
        const kiln_node *view = kiln_solely_made_by(parts[i], first->op);
        if (!view || axis_before(view, axis) != before || !are_alike(first, view, before))
            return -1;
        parts[i] = view->in[0];
    }
    return before;
}

static kiln_value *concat_before_slicing(kiln_builder *b, const kiln_node *node) {
    if (node->in_count > MOST_PARTS) return NULL;
    kiln_value *parts[MOST_PARTS] = {0};
    for (size_t i = 0; i < node->in_count; i++) parts[i] = node->in[i];
    const kiln_node *views[MOST_VIEWS];
    int axes[MOST_VIEWS + 1] = {node->attrs.concat.axis}, depth = 0;
    do {
        if (depth == MOST_VIEWS) return NULL;
        views[depth] = parts[0]->producer;
        axes[depth + 1] = step_back(parts, node->in_count, axes[depth]);
        if (axes[depth + 1] < 0) return NULL;
    } while (views[depth++]->op != KILN_OP_SLICE);
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_node *anchor = kiln_anchor_before(parts[i]->producer);
        if (!anchor || !kiln_is_dense_layer(anchor) || axes[depth] == parts[i]->shape.rank - 1)
            return NULL;
    }

    kiln_value *whole = kiln_concat(b, parts, node->in_count, axes[depth]);
    kiln_dim length = node->out[0]->shape.dim[axes[0]];
    while (depth--) {
        kiln_attrs attrs = views[depth]->attrs;
        if (views[depth]->op == KILN_OP_SLICE) attrs.slice.shape.dim[axes[depth]] = length;
        if (views[depth]->op == KILN_OP_RESHAPE) attrs.reshape.shape.dim[axes[depth]] = length;
        whole = kiln_redo_as(b, views[depth], &attrs, &whole);
    }
    return whole;
}

/* A detector flattens each level's scores, joins them, and activates them in FP32. If each level
 * does that for itself, its convolution can write straight into the output. */
static kiln_value *activate_before_joining(kiln_builder *b, const kiln_node *node) {
    const kiln_node *cast = kiln_solely_made_by(node->in[0], KILN_OP_CAST);
    const kiln_node *concat = cast ? kiln_solely_made_by(cast->in[0], KILN_OP_CONCAT) : NULL;
    if (!concat || node->out[0]->dtype != KILN_FLOAT32 || concat->in_count > MOST_LEVELS)
        return NULL;
    for (size_t i = 0; i < concat->in_count; i++) {
        const kiln_node *reshape = kiln_solely_made_by(concat->in[i], KILN_OP_RESHAPE);
        const kiln_node *anchor = reshape ? kiln_anchor_of(reshape->in[0], false) : NULL;
        if (!anchor || anchor->op != KILN_OP_CONV) return NULL;
    }
    kiln_value *parts[MOST_LEVELS];
    for (size_t i = 0; i < concat->in_count; i++) {
        const kiln_node *reshape = concat->in[i]->producer;
        kiln_value *scores = kiln_redo_over(b, cast, reshape->in[0]);
        parts[i] = kiln_redo_over(b, reshape, kiln_redo_over(b, node, scores));
    }
    return kiln_redo(b, concat, parts);
}

const kiln_rule kiln_concat_rules[] = {
    {"concat-before-slicing", KILN_OP_CONCAT, concat_before_slicing},
    {"activate-before-joining", KILN_OP_UNARY, activate_before_joining},
    {0}};
