/* Settles comparisons and gathers whose integer operands follow from positions alone. */
#include "passes/affine.h"
#include "passes/match.h"
#include "passes/rule.h"

static kiln_value *provable_comparison(kiln_builder *b, const kiln_node *node) {
    kiln_affine margin;
    kiln_dim least, greatest;
    if (!kiln_affine_margin(b, node, &margin) || !kiln_affine_bounds(&margin, &least, &greatest))
        return NULL;
    if (kiln_dim_lowest(least) >= 0) return kiln_scalar(b, KILN_BOOL, 1);
    return kiln_dim_highest(greatest) < 0 ? kiln_scalar(b, KILN_BOOL, 0) : NULL;
}

/* Whether the axes along which the indices vary make one run with an even step. */
static bool is_one_run(kiln_builder *b, const kiln_affine *indices, kiln_dim *count,
                       int64_t *step) {
    *count = kiln_size(b, 1);
    *step = 0;
    for (int axis = indices->shape.rank - 1; axis >= 0; axis--) {
        kiln_dim own = indices->step[axis];
        if (kiln_dim_is(own, 0)) continue;
        if (!*step && kiln_dim_is_constant(own)) *step = kiln_dim_usual(own);
        if (own != kiln_dim_times(*count, *step)) return false;
        *count = kiln_dim_mul(*count, indices->shape.dim[axis]);
    }
    if (!*step) *step = 1;
    return true;
}

static kiln_value *gather_as_slice(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0];
    int axis = node->attrs.gather.axis;
    kiln_affine indices;
    kiln_dim count, least, greatest, size = x->shape.dim[axis];
    int64_t step;
    if (!kiln_affine_of(b, node->in[1], &indices) || !is_one_run(b, &indices, &count, &step) ||
        !kiln_affine_bounds(&indices, &least, &greatest))
        return NULL;
    kiln_dim wrap = kiln_dim_highest(greatest) < 0 ? size : kiln_size(b, 0);
    if (kiln_dim_lowest(kiln_dim_add(least, wrap)) < 0 ||
        !kiln_dim_is_at_most(kiln_dim_plus(kiln_dim_add(greatest, wrap), 1), size))
        return NULL;

    kiln_shape shape = node->out[0]->shape;
    for (int i = 0; i < indices.shape.rank; i++)
        if (kiln_dim_is(indices.step[i], 0)) shape.dim[axis + i] = kiln_size(b, 1);
    kiln_value *run = kiln_slice(b, x, axis, kiln_dim_add(indices.offset, wrap), count, step);
    return kiln_reshape(b, run, &shape);
}

const kiln_rule kiln_index_rules[] = {{"provable-comparison", KILN_OP_BINARY, provable_comparison},
                                      {"gather-as-slice", KILN_OP_GATHER, gather_as_slice},
                                      {0}};
