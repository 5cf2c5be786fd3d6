/* Takes the division by an output's scale out of an 8-bit layer's epilogue, and into its constants.
 */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/quantized.h"

enum { DEEPEST = 6 };

static bool is_sums(const kiln_value *value) {
    const kiln_node *cast = kiln_made_by(value, KILN_OP_CAST);
    const kiln_node *product = (cast ? cast->in[0] : value)->producer;
    return product && (product->op == KILN_OP_CONV || product->op == KILN_OP_MATMUL) &&
           kiln_dtype_size(product->in[0]->dtype) == 1;
}

/* The operands that between them take a positive factor of the node's result, as bits. */
static int scaled_operands(const kiln_node *node) {
    const kiln_value *y = node->out[0];
    if (node->op == KILN_OP_DEQUANTIZE) return 2;
    if (kiln_made_by_unary(y, KILN_RELU)) return 1;
    if (kiln_made_by_binary(y, KILN_MUL)) return is_sums(node->in[0]) ? 2 : 0;
    return kiln_made_by_binary(y, KILN_ADD) || kiln_made_by_binary(y, KILN_MIN) ||
                   kiln_made_by_binary(y, KILN_MAX)
               ? 3
               : 0;
}

static bool takes_factor(const kiln_value *x, int depth) {
    if (x->dtype != KILN_FLOAT32) return false;
    if (x->constant) return kiln_largest_magnitude(x) < 0x1p64;
    const kiln_node *node = x->producer;
    int operands = node && depth && kiln_is_sole(x) ? scaled_operands(node) : 0;
    for (int i = 0; i < 2; i++)
        if (operands >> i & 1 && !takes_factor(node->in[i], depth - 1)) return false;
    return operands;
}

static kiln_value *divided(kiln_builder *b, kiln_value *x, double scale) {
    if (x->constant) return kiln_binary_scalar(b, KILN_DIV, x, scale);
    const kiln_node *node = x->producer;
    kiln_value *in[3];
    for (size_t i = 0; i < node->in_count; i++)
        in[i] = scaled_operands(node) >> i & 1 ? divided(b, node->in[i], scale) : node->in[i];
    return kiln_redo(b, node, in);
}

static kiln_value *fold_output_scale(kiln_builder *b, const kiln_node *node) {
    const kiln_node *anchor = kiln_anchor_of(node->in[0], false);
    double scale;
    if (!anchor || !is_sums(anchor->out[0]) || !kiln_value_is_uniform(node->in[1], &scale) ||
        scale == 1 || !(scale > 0x1p-60 && scale < 0x1p30) || !takes_factor(node->in[0], DEEPEST))
        return NULL;
    kiln_value *one = kiln_binary_scalar(b, KILN_DIV, node->in[1], scale);
    return kiln_redo(b, node, (kiln_value *[]){divided(b, node->in[0], scale), one, node->in[2]});
}

const kiln_rule kiln_output_scale_rules[] = {
    {"fold-output-scale", KILN_OP_QUANTIZE, fold_output_scale, KILN_RULE_REGROUPS}, {0}};
