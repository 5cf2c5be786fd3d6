/* Computes only the rows that a slice keeps, as when a classifier reads one token of many. No axis
 * that is summed over is cut, so each kept element has the same terms as before. */
#include "passes/match.h"
#include "passes/rule.h"

enum { DEEPEST_PUSH = 24 };

static bool is_cut(const kiln_attrs *cut, const kiln_value *x, int axis) {
    return cut->slice.shape.dim[axis] != x->shape.dim[axis] || cut->slice.step[axis] != 1;
}

/* Whether the kernel that makes x could make just the part that is kept. */
static bool kernel_can_be_cut(const kiln_value *x, const kiln_attrs *cut) {
    const kiln_node *anchor = kiln_anchor_of(x, false);
    if (!anchor || (!kiln_is_matmul(anchor) && anchor->op != KILN_OP_NORM)) return false;
    uint32_t whole =
        anchor->op == KILN_OP_NORM ? anchor->attrs.norm.axes : 1u << (x->shape.rank - 1);
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (whole >> axis & 1 && is_cut(cut, x, axis)) return false;
    return true;
}

/* The cut for an operand, which is whole along the axes that it repeats and those in `spared`. */
static kiln_attrs cut_for(kiln_builder *b, kiln_attrs cut, const kiln_value *x, uint32_t spared) {
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (!(spared >> axis & 1) && !kiln_dim_is(x->shape.dim[axis], 1)) continue;
        cut.slice.start[axis] = kiln_size(b, 0);
        cut.slice.step[axis] = 1;
        cut.slice.shape.dim[axis] = x->shape.dim[axis];
    }
    return cut;
}

static kiln_value *compute_part(kiln_builder *b, const kiln_node *slice, kiln_value *x,
                                const kiln_attrs *cut, int depth) {
    if (!depth || kiln_shape_equal(&x->shape, &cut->slice.shape) || !kernel_can_be_cut(x, cut))
        return kiln_redo_as(b, slice, cut, &x);
    const kiln_node *node = x->producer;
    if (node->op == KILN_OP_PACKED_MATMUL) {
        kiln_attrs own = cut_for(b, *cut, node->in[0], 1u << (x->shape.rank - 1));
        return kiln_redo_over(b, node, compute_part(b, slice, node->in[0], &own, depth - 1));
    }
    kiln_value *in[3];
    for (size_t i = 0; i < node->in_count; i++) {
        uint32_t summed = node->op == KILN_OP_MATMUL ? (i ? 3u : 2u) << (x->shape.rank - 2) : 0;
        kiln_attrs own = cut_for(b, *cut, node->in[i], summed);
        in[i] = compute_part(b, slice, node->in[i], &own, depth - 1);
    }
    return kiln_redo(b, node, in);
}

static kiln_value *compute_only_kept_rows(kiln_builder *b, const kiln_node *node) {
    int64_t kept = kiln_usual_count(&node->out[0]->shape);
    if (!kept || kept > kiln_usual_count(&node->in[0]->shape) / 2 ||
        !kernel_can_be_cut(node->in[0], &node->attrs))
        return NULL;
    return compute_part(b, node, node->in[0], &node->attrs, DEEPEST_PUSH);
}

const kiln_rule kiln_slice_rules[] = {
    {"compute-only-kept-rows", KILN_OP_SLICE, compute_only_kept_rows}, {0}};
