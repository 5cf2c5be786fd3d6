/* Moves pointwise nodes ahead of reshapes, transposes and concats, where that lets them join the
 * epilogue of the kernel that makes their operand. Each element comes from the same operands as
 * before. */
#include "passes/match.h"
#include "passes/rule.h"

enum { LARGEST_GROWN_CONSTANT = 16384, MOST_PARTS = 16 };

/* The view under the operand that is ready last: only its kernel can see all the others. */
static const kiln_node *view_to_pass(const kiln_node *node) {
    const kiln_node *latest = NULL, *view = NULL;
    for (size_t i = 0; i < node->in_count; i++) {
        if (!kiln_same_shape(node->in[i], node->out[0])) continue;
        const kiln_node *anchor = kiln_anchor_of(node->in[i], true);
        if (!anchor || (latest && anchor->id < latest->id)) continue;
        latest = anchor;
        view = node->in[i]->producer;
    }
    return view && (view->op == KILN_OP_RESHAPE || view->op == KILN_OP_TRANSPOSE) ? view : NULL;
}

static kiln_value *undo_view(kiln_builder *b, const kiln_node *view, kiln_value *x) {
    if (x == view->out[0]) return view->in[0];
    if (view->op == KILN_OP_RESHAPE)
        return kiln_reshape_operand(b, x, &view->out[0]->shape, &view->in[0]->shape,
                                    x->constant ? LARGEST_GROWN_CONSTANT : 0);
    int from[KILN_MAX_RANK];
    for (int axis = 0; axis < x->shape.rank; axis++) from[view->attrs.transpose.from[axis]] = axis;
    return kiln_transpose(b, x, from);
}

static kiln_value *compute_before_view(kiln_builder *b, const kiln_node *node) {
    const kiln_node *view = view_to_pass(node);
    if (!view) return NULL;
    kiln_value *in[3];
    for (size_t i = 0; i < node->in_count; i++)
        if (!(in[i] = undo_view(b, view, node->in[i]))) return NULL;
    return kiln_redo_over(b, view, kiln_redo(b, node, in));
}

static bool is_fixed(const kiln_value *x) {
    const kiln_node *broadcast = kiln_made_by(x, KILN_OP_BROADCAST);
    return (broadcast ? broadcast->in[0] : x)->constant != NULL;
}

/* Each part must be a constant, such as a class token, or come straight from a kernel. */
static bool parts_can_compute(const kiln_node *concat) {
    bool any_fixed = false;
    for (size_t i = 0; i < concat->in_count; i++) any_fixed |= is_fixed(concat->in[i]);
    for (size_t i = 0; i < concat->in_count; i++)
        if (!is_fixed(concat->in[i]) && !kiln_anchor_of(concat->in[i], any_fixed)) return false;
    return true;
}

static kiln_value *compute_before_concat(kiln_builder *b, const kiln_node *node) {
    const kiln_node *concat = kiln_solely_made_by(node->in[0], KILN_OP_CONCAT);
    if (!concat || concat->in_count > MOST_PARTS || !kiln_same_shape(node->in[0], node->out[0]) ||
        !parts_can_compute(concat))
        return NULL;
    for (size_t i = 1; i < node->in_count; i++)
        if (!node->in[i]->constant) return NULL;

    int axis = concat->attrs.concat.axis;
    kiln_value *parts[MOST_PARTS];
    kiln_dim start = kiln_size(b, 0);
    for (size_t part = 0; part < concat->in_count; part++) {
        kiln_value *in[3] = {concat->in[part]};
        kiln_dim length = in[0]->shape.dim[axis];
        for (size_t i = 1; i < node->in_count; i++)
            in[i] = kiln_dim_is(node->in[i]->shape.dim[axis], 1)
                        ? node->in[i]
                        : kiln_slice(b, node->in[i], axis, start, length, 1);
        parts[part] = kiln_redo(b, node, in);
        start = kiln_dim_add(start, length);
    }
    return kiln_redo(b, concat, parts);
}

const kiln_rule kiln_hoist_rules[] = {
    {"unary-before-view", KILN_OP_UNARY, compute_before_view},
    {"binary-before-view", KILN_OP_BINARY, compute_before_view},
    {"quantize-before-view", KILN_OP_QUANTIZE, compute_before_view},
    {"unary-before-concat", KILN_OP_UNARY, compute_before_concat},
    {"binary-before-concat", KILN_OP_BINARY, compute_before_concat},
    {0}};
