/* Folds constant scales and shifts into weights and one bias. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

/* Larger or smaller scales stay in the epilogue, so that the weights keep to FP16's range. */
static bool is_moderate(const kiln_value *scale) {
    double largest = kiln_largest_magnitude(scale);
    for (int64_t i = kiln_usual_count(&scale->shape) - 1; i >= 0; i--)
        if (!isfinite(kiln_load_float(scale->dtype, scale->constant->data, i))) return false;
    return largest >= 1e-4 && largest <= 1e4;
}

/* Whether a constant can take a scale without overflow, or sinking among the subnormal numbers. */
static bool has_room_for(const kiln_value *constant, const kiln_value *scale) {
    double largest = kiln_largest_magnitude(constant) * kiln_largest_magnitude(scale);
    double least = constant->dtype == KILN_FLOAT16 ? 0x1p-10 : 0x1p-100;
    kiln_blob_release_pages(constant->constant);
    return largest == 0 || (largest >= least && largest <= kiln_dtype_highest(constant->dtype));
}

static bool varies_only_along(const kiln_value *x, int kept) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (axis != kept && !kiln_dim_is(x->shape.dim[axis], 1)) return false;
    return true;
}

/* The conv or matmul whose constant weights can take this scale of its result. */
static const kiln_node *scalable_product(const kiln_value *x, const kiln_value *scale) {
    const kiln_node *node = kiln_is_sole(x) ? x->producer : NULL;
    if (!node || (node->op != KILN_OP_CONV && node->op != KILN_OP_MATMUL)) return NULL;
    const kiln_value *weights = node->in[1];
    return weights->constant && kiln_is_sole(weights) && weights->dtype == x->dtype &&
                   varies_only_along(scale, node->op == KILN_OP_CONV ? 1 : x->shape.rank - 1) &&
                   has_room_for(weights, scale)
               ? node
               : NULL;
}

/* A packed product's own scales take it, unless they are narrower than the product. */
static kiln_value *rescale_packed(kiln_builder *b, const kiln_value *x, kiln_value *scale) {
    const kiln_node *node = kiln_solely_made_by(x, KILN_OP_PACKED_MATMUL);
    kiln_value *own = node ? node->in[2] : NULL;
    if (!own || !own->constant || !kiln_is_sole(own) || !kiln_is_sole(node->in[1]) ||
        own->dtype != x->dtype || !varies_only_along(scale, x->shape.rank - 1) ||
        !has_room_for(own, scale))
        return NULL;
    scale =
        kiln_reshape(b, scale, &(kiln_shape){2, {kiln_element_count(b, scale), kiln_size(b, 1)}});
    kiln_value *in[] = {node->in[0], node->in[1], kiln_binary(b, KILN_MUL, own, scale),
                        node->in[node->in_count - 1]};
    return in[2]->constant ? kiln_redo(b, node, in) : NULL;
}

/* For `x function constant`, with x's shape and no other reader: that node. */
static const kiln_node *with_constant(const kiln_value *value, kiln_binary_function function) {
    const kiln_node *node = kiln_is_sole(value) ? kiln_made_by_binary(value, function) : NULL;
    return node && node->in[1]->constant && kiln_same_shape(node->in[0], value) ? node : NULL;
}

static bool applies_constant(const kiln_node *node, kiln_binary_function function) {
    return node->attrs.binary.function == function && node->in[1]->constant &&
           kiln_is_real(node->in[1]->dtype) && kiln_same_shape(node->in[0], node->out[0]);
}

static bool combine_without_growing(kiln_builder *b, const kiln_value *x, const kiln_value *y) {
    kiln_shape shape = kiln_broadcast_shapes(b, &x->shape, &y->shape);
    return kiln_shape_equal(&shape, &x->shape) || kiln_shape_equal(&shape, &y->shape);
}

/* Regrouping sums changes their rounding, which only a value that is already rounded can afford. */
static bool is_inexact(const kiln_value *x) {
    const kiln_node *anchor = kiln_anchor_of(x, false);
    return anchor && anchor->op != KILN_OP_REDUCE;
}

static kiln_value *times(kiln_builder *b, kiln_value *x, kiln_value *scale) {
    const kiln_node *product = scalable_product(x, scale), *earlier = with_constant(x, KILN_MUL);
    if (product) {
        if (product->op == KILN_OP_CONV) scale = kiln_swap_axes(b, scale, 0, 1);
        kiln_value *weights = kiln_binary(b, KILN_MUL, product->in[1], scale);
        return kiln_redo(b, product, (kiln_value *[]){product->in[0], weights});
    }
    kiln_value *rescaled = rescale_packed(b, x, scale);
    if (rescaled) return rescaled;
    if (!earlier || !is_inexact(x) || !is_moderate(earlier->in[1]) ||
        !has_room_for(earlier->in[1], scale) || !combine_without_growing(b, earlier->in[1], scale))
        return NULL;
    return kiln_binary(b, KILN_MUL, earlier->in[0],
                       kiln_binary(b, KILN_MUL, earlier->in[1], scale));
}

/* The scale must be finite, and each constant that takes it must stay in range. */
static kiln_value *fold_scale(kiln_builder *b, const kiln_node *node) {
    if (!applies_constant(node, KILN_MUL)) return NULL;
    kiln_value *scale = node->in[1];
    const kiln_node *bias = with_constant(node->in[0], KILN_ADD);
    if (!is_inexact(node->in[0]) || !is_moderate(scale)) return NULL;
    if (!bias) return times(b, node->in[0], scale);
    if (kiln_is_large_shift(bias->in[1]) || !has_room_for(bias->in[1], scale) ||
        !combine_without_growing(b, bias->in[1], scale))
        return NULL;
    kiln_value *scaled = times(b, bias->in[0], scale);
    if (!scaled) return NULL;
    return kiln_redo(b, bias,
                     (kiln_value *[]){scaled, kiln_binary(b, KILN_MUL, bias->in[1], scale)});
}

/* The shifts must be small, and must not cancel. */
static kiln_value *fold_shift(kiln_builder *b, const kiln_node *node) {
    if (!applies_constant(node, KILN_ADD)) return NULL;
    const kiln_node *bias = with_constant(node->in[0], KILN_ADD);
    if (!bias || !is_inexact(node->in[0]) || !combine_without_growing(b, bias->in[1], node->in[1]))
        return NULL;
    kiln_value *sum = kiln_joined_shifts(b, bias->in[1], node->in[1]);
    return sum ? kiln_redo(b, bias, (kiln_value *[]){bias->in[0], sum}) : NULL;
}

const kiln_rule kiln_scale_rules[] = {
    {"fold-scale", KILN_OP_BINARY, fold_scale, KILN_RULE_REGROUPS},
    {"fold-shift", KILN_OP_BINARY, fold_shift, KILN_RULE_REGROUPS},
    {0}};
