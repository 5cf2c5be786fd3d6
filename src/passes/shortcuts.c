/* Makes one convolution of two pointwise ones that are added, such as a residual block's last and
 * its projection. Their operands then share a buffer, and the wide sum is written only once. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

typedef struct {
    const kiln_node *conv, *bias; /* `bias` may be NULL */
} term;

static bool term_of(const kiln_value *value, term *found) {
    const kiln_node *sum = kiln_made_by_binary(value, KILN_ADD);
    found->bias = sum && sum->in[1]->constant && kiln_is_sole(value) ? sum : NULL;
    const kiln_node *conv = found->conv =
        kiln_solely_made_by(found->bias ? sum->in[0] : value, KILN_OP_CONV);
    if (!conv || !conv->in[1]->constant || conv->attrs.conv.groups != 1 ||
        !kiln_is_real(conv->in[0]->dtype) || !kiln_dim_is_multiple_of(conv->in[0]->shape.dim[1], 8))
        return false;
    for (int i = 0; i < conv->attrs.conv.window.rank; i++)
        if (!kiln_window_passes_through(&conv->attrs.conv.window, i, conv->in[0]->shape.dim[2 + i]))
            return false;
    return true;
}

/* The terms are the same, in another order. The biases must be small, and must not cancel. */
static kiln_value *merge_projections(kiln_builder *b, const kiln_node *node) {
    term one, other;
    if (node->attrs.binary.function != KILN_ADD || !term_of(node->in[0], &one) ||
        !term_of(node->in[1], &other) || !kiln_same_shape(one.conv->out[0], other.conv->out[0]) ||
        one.conv->attrs.conv.tf32 != other.conv->attrs.conv.tf32)
        return NULL;
    const kiln_value *first = one.conv->in[1], *second = other.conv->in[1];
    int64_t filters = kiln_dim_usual(first->shape.dim[0]);
    int64_t channels = kiln_dim_usual(first->shape.dim[1]) + kiln_dim_usual(second->shape.dim[1]);
    /* With more filters than channels, it pays even if both operands must be copied. */
    if (channels > filters ||
        filters * channels * (int64_t)kiln_dtype_size(first->dtype) > (int64_t)b->graph->fold_limit)
        return NULL;

    kiln_builder both = {b->graph, b->region};
    const kiln_node *parts[] = {one.conv, one.bias, other.conv, other.bias, node};
    for (size_t i = 0; i < KILN_COUNT(parts); i++)
        if (parts[i])
            both.origin = kiln_origin_join(b->graph->arena, both.origin, parts[i]->origin);
    kiln_value *bias = one.bias ? one.bias->in[1] : other.bias ? other.bias->in[1] : NULL;
    if (one.bias && other.bias && !(bias = kiln_joined_shifts(&both, bias, other.bias->in[1])))
        return NULL;
    if (bias && kiln_is_large_shift(bias)) return NULL;
    kiln_value *in[2];
    for (int i = 0; i < 2; i++)
        in[i] = kiln_concat(&both, (kiln_value *[]){one.conv->in[i], other.conv->in[i]}, 2, 1);
    kiln_value *y = kiln_conv(&both, in[0], in[1], &one.conv->attrs.conv);
    return bias ? kiln_binary(&both, KILN_ADD, y, bias) : y;
}

const kiln_rule kiln_shortcut_rules[] = {
    {"merge-projections", KILN_OP_BINARY, merge_projections, KILN_RULE_REGROUPS}, {0}};
