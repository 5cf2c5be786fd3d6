/* Attention as matmuls and a softmax, for the shapes and types that a device has no kernel for. */
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/rule.h"

#include <math.h>

typedef struct {
    const kiln_target *target;
    kiln_runs_whole_fn *runs_whole;
} speller;

static kiln_value *hide_later_keys(kiln_builder *b, kiln_value *scores, kiln_dim offset) {
    kiln_value *queries = kiln_iota(b, KILN_INT64, scores->shape.dim[2]);
    kiln_value *keys = kiln_iota(b, KILN_INT64, scores->shape.dim[3]);
    kiln_value *shift = kiln_sizes(b, KILN_INT64, &(kiln_shape){0}, &offset);
    kiln_value *last = kiln_binary(b, KILN_ADD, kiln_unsqueeze(b, queries, 1), shift);
    kiln_value *seen = kiln_binary(b, KILN_LESS_EQUAL, keys, last);
    return kiln_select(b, seen, scores, kiln_scalar(b, scores->dtype, -INFINITY));
}

static kiln_value *with_bias(kiln_builder *b, kiln_value *scores, kiln_value *bias,
                             kiln_value *mask) {
    kiln_value *sum = kiln_binary(b, KILN_ADD, scores, bias);
    if (!mask) return sum;
    kiln_value *is_low = kiln_binary_scalar(b, KILN_LESS_EQUAL, bias, KILN_MASKED_SCORE);
    kiln_value *hidden = kiln_binary(b, KILN_AND, kiln_unary(b, KILN_NOT, mask), is_low);
    return kiln_select(b, hidden, bias, sum);
}

static kiln_value *all_hidden(kiln_builder *b, kiln_value *scores) {
    kiln_value *peaks = kiln_reduce(b, KILN_COMBINE_MAX, scores, 1u << 3);
    return kiln_binary_scalar(b, KILN_EQUAL, peaks, -INFINITY);
}

/* Query heads that share keys become more rows of one product. */
static kiln_value *grouped_matmul(kiln_builder *b, kiln_value *x, kiln_value *y) {
    kiln_shape grouped = x->shape, result = x->shape;
    grouped.dim[1] = y->shape.dim[1];
    if (grouped.dim[1] != x->shape.dim[1])
        grouped.dim[2] =
            kiln_dim_mul(x->shape.dim[2], kiln_dim_div(x->shape.dim[1], y->shape.dim[1]));
    result.dim[3] = y->shape.dim[3];
    return kiln_reshape(b, kiln_matmul(b, kiln_reshape(b, x, &grouped), y), &result);
}

static bool spell_out(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                      kiln_value **out) {
    const speller *t = user;
    if (node->op != KILN_OP_ATTENTION || t->runs_whole(t->target, node)) return false;
    const kiln_attention_attrs *attrs = &node->attrs.attention;
    kiln_dtype wide = in[0]->dtype == KILN_FLOAT64 ? KILN_FLOAT64 : KILN_FLOAT32;
    kiln_value *scores = grouped_matmul(b, in[0], kiln_swap_axes(b, in[1], 2, 3));
    scores = kiln_binary_scalar(b, KILN_MUL, kiln_cast(b, scores, wide), attrs->scale);
    if (node->in_count > 3)
        scores = with_bias(b, scores, kiln_cast(b, in[3], wide), node->in_count > 4 ? in[4] : NULL);
    if (attrs->causal) scores = hide_later_keys(b, scores, attrs->causal_offset);
    kiln_value *weights = kiln_softmax(b, scores, 3, false);
    if (attrs->zero_masked_rows) {
        kiln_value *masked =
            attrs->zero_nan_rows ? kiln_unary(b, KILN_IS_NAN, weights) : all_hidden(b, scores);
        weights = kiln_select(b, masked, kiln_scalar(b, wide, 0), weights);
    }
    out[0] = grouped_matmul(b, kiln_cast(b, weights, in[2]->dtype), in[2]);
    return true;
}

void kiln_spell_out_attention(kiln_graph *graph, const kiln_target *target,
                              kiln_runs_whole_fn *runs_whole) {
    kiln_graph_rewrite(graph, spell_out, &(speller){target, runs_whole});
}
