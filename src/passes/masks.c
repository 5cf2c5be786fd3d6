/* Gives attention the smallest bias that is right, and turns causal masks into its flag. */
#include "base/dtype.h"
#include "passes/affine.h"
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

/* Scores of this size are 64 apart, so their last bit alone would decide a softmax. */
static const double beyond_any_score = -0x1p29;

/* Either may be NULL; without a bias, a mask means nothing. */
static kiln_value *with_bias(kiln_builder *b, const kiln_node *node, const kiln_attrs *attrs,
                             kiln_value *bias, kiln_value *mask) {
    kiln_value *in[5] = {node->in[0], node->in[1], node->in[2], bias, mask}, *result;
    kiln_add_node(b, KILN_OP_ATTENTION, attrs, in, !bias ? 3 : mask ? 5 : 4, &result);
    return result;
}

static kiln_value *mask_of(const kiln_node *node) {
    return node->in_count > 4 ? node->in[4] : NULL;
}

/* Every score meets the same bias and mask as before. */
static kiln_value *smallest_bias(kiln_builder *b, const kiln_node *node) {
    if (node->in_count < 4) return NULL;
    if (kiln_is_number(node->in[3], 0)) return with_bias(b, node, &node->attrs, NULL, NULL);
    kiln_value *bias = kiln_unbroadcast(b, node->in[3]), *mask = mask_of(node);
    if (mask) mask = kiln_is_number(mask, 1) ? NULL : kiln_unbroadcast(b, mask);
    if (bias == node->in[3] && mask == mask_of(node)) return NULL;
    return with_bias(b, node, &node->attrs, bias, mask);
}

/* A causal mask lets query s see the keys up to s + offset, and gives the others `fill`. */
typedef struct {
    kiln_dim offset;
    double fill;
    const kiln_node *attention;
} causality;

/* Whether no score could make up for the fill, so that -inf may stand for it. */
static bool hides_any_score(const causality *c) {
    return c->fill <= fmax(beyond_any_score, kiln_dtype_lowest(c->attention->in[0]->dtype));
}

static bool spans_scores(const kiln_value *mask, const kiln_node *attention) {
    return kiln_dim_is(mask->shape.dim[0], 1) && kiln_dim_is(mask->shape.dim[1], 1) &&
           mask->shape.dim[2] == attention->in[0]->shape.dim[2] &&
           mask->shape.dim[3] == attention->in[1]->shape.dim[2];
}

/* Whether a constant is `seen` up to some diagonal, and one other number past it. */
static bool is_triangle(kiln_builder *b, const kiln_value *mask, double seen, causality *c) {
    int64_t rows = kiln_dim_usual(mask->shape.dim[2]), columns = kiln_dim_usual(mask->shape.dim[3]);
    const void *data = mask->constant->data;
    int64_t offset = -1;
    while (rows && offset + 1 < columns && kiln_load_float(mask->dtype, data, offset + 1) == seen)
        offset++;
    if (!rows || offset + 1 == columns) return false;
    double hidden = kiln_load_float(mask->dtype, data, offset + 1);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            if (kiln_load_float(mask->dtype, data, row * columns + column) !=
                (column <= row + offset ? seen : hidden))
                return false;
    c->offset = kiln_size(b, offset);
    if (mask->dtype != KILN_BOOL) c->fill = hidden;
    return true;
}

/* Whether the condition equals `seen` on just the keys that a causal mask shows. */
static bool is_causal_condition(kiln_builder *b, const kiln_value *condition, bool seen,
                                causality *c) {
    if (!spans_scores(condition, c->attention)) return false;
    if (condition->constant) return is_triangle(b, condition, seen, c);
    const kiln_node *reshape = kiln_made_by(condition, KILN_OP_RESHAPE);
    const kiln_node *test = kiln_made_by(reshape ? reshape->in[0] : condition, KILN_OP_BINARY);
    kiln_affine margin;
    if (!test || !kiln_affine_margin(b, test, &margin)) return false;
    int last = margin.shape.rank - 1, sign = seen ? 1 : -1;
    if (last < 1 || margin.shape.dim[last] != condition->shape.dim[3] ||
        margin.shape.dim[last - 1] != condition->shape.dim[2] ||
        !kiln_dim_is(margin.step[last - 1], sign) || !kiln_dim_is(margin.step[last], -sign))
        return false;
    c->offset = seen ? margin.offset : kiln_dim_plus(kiln_dim_times(margin.offset, -1), -1);
    return true;
}

/* For select(condition, kept, fill) in either order, where the condition is causal or has a causal
 * term: sets `rest` to the bias without that. */
static bool split_select(kiln_builder *b, const kiln_node *select, causality *c,
                         kiln_value **rest) {
    for (int side = 1; side <= 2; side++) {
        bool seen = side == 1;
        kiln_value *condition = select->in[0];
        if (!kiln_value_is_uniform(select->in[3 - side], &c->fill) || !hides_any_score(c)) continue;
        *rest = select->in[side];
        if (is_causal_condition(b, condition, seen, c)) return true;
        const kiln_node *both = kiln_made_by_binary(condition, seen ? KILN_AND : KILN_OR);
        for (int i = 0; both && i < 2; i++)
            if (is_causal_condition(b, both->in[i], seen, c)) {
                *rest = kiln_redo_over(b, select, both->in[!i]);
                return true;
            }
    }
    return false;
}

/* `rest` is left NULL if the bias is only a causal mask. */
static bool split_mask(kiln_builder *b, kiln_value *bias, causality *c, kiln_value **rest) {
    *rest = NULL;
    if (bias->constant) return spans_scores(bias, c->attention) && is_triangle(b, bias, 0, c);
    const kiln_node *reshape = kiln_made_by(bias, KILN_OP_RESHAPE);
    const kiln_node *select = kiln_made_by(reshape ? reshape->in[0] : bias, KILN_OP_SELECT);
    if (!select) return false;
    kiln_value *in[3];
    for (int i = 0; i < 3; i++)
        if (!(in[i] =
                  kiln_reshape_operand(b, select->in[i], &select->out[0]->shape, &bias->shape, 0)))
            return false;
    kiln_node reshaped = *select;
    reshaped.in = in;
    if (!split_select(b, &reshaped, c, rest)) return false;
    if (kiln_is_number(*rest, 0)) *rest = NULL;
    return true;
}

static bool is_found_mask(kiln_builder *b, const kiln_value *condition, bool seen,
                          const causality *found) {
    const kiln_node *negation = kiln_made_by_unary(condition, KILN_NOT);
    causality c = *found;
    return is_causal_condition(b, negation ? negation->in[0] : condition, negation ? !seen : seen,
                               &c) &&
           c.offset == found->offset;
}

/* A condition that equals `seen` on the keys that are shown, without its term for the causal mask
 * that was found. NULL if it has no other. */
static kiln_value *beyond_causality(kiln_builder *b, kiln_value *condition, bool seen,
                                    const causality *found) {
    const kiln_node *negation = kiln_made_by_unary(condition, KILN_NOT);
    if (negation) {
        kiln_value *rest = beyond_causality(b, negation->in[0], !seen, found);
        return rest ? kiln_unary(b, KILN_NOT, rest) : NULL;
    }
    if (is_found_mask(b, condition, seen, found)) return NULL;
    const kiln_node *both = kiln_made_by_binary(condition, seen ? KILN_AND : KILN_OR);
    for (int i = 0; both && i < 2; i++)
        if (is_found_mask(b, both->in[i], seen, found)) return both->in[!i];
    return condition;
}

/* The fill must be one that no score can make up for: under -1e4, a later key can still win. */
static kiln_value *causal_mask(kiln_builder *b, const kiln_node *node) {
    if (node->in_count < 4 || node->attrs.attention.causal) return NULL;
    causality c = {.attention = node};
    kiln_value *rest;
    bool found = split_mask(b, node->in[3], &c, &rest);
    const kiln_node *sum = kiln_made_by_binary(node->in[3], KILN_ADD);
    for (int i = 0; !found && sum && i < 2; i++)
        if ((found = split_mask(b, sum->in[i], &c, &rest) && !rest)) rest = sum->in[!i];
    if (!found || !hides_any_score(&c)) return NULL;

    /* Under a finite fill, a query that is shown no key attends to all of them, later ones too. */
    if (c.fill != -INFINITY && (rest || kiln_dim_lowest(c.offset) < 0)) return NULL;
    kiln_attrs attrs = node->attrs;
    attrs.attention.causal = true;
    attrs.attention.causal_offset = c.offset;
    kiln_value *mask = rest && mask_of(node) ? beyond_causality(b, mask_of(node), true, &c) : NULL;
    return with_bias(b, node, &attrs, rest, mask);
}

const kiln_rule kiln_mask_rules[] = {{"smallest-bias", KILN_OP_ATTENTION, smallest_bias},
                                     {"causal-mask", KILN_OP_ATTENTION, causal_mask},
                                     {0}};
