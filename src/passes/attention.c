/* Recognises attention: a product with a softmax whose scores are a product. The search walks back
 * from the last matmul over stacks of matrices, which reshapes regroup and transposes flip. */
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

enum { MOST_TERMS = 6, LONGEST_WALK = 12 };

/* A fill this low is still a masked score, whatever is added to it afterwards. */
static const double absorbing_score = -1e30;

/* Something added to the scores, or a condition under which they are replaced. */
typedef struct {
    kiln_value *value;
    const kiln_shape *shape; /* of the scores at that point */
    bool keys_last, is_condition, keeps_if_true;
    double factor, fill;
} term;

typedef struct {
    bool keys_last; /* whether the stack now in hand is [..., queries, keys] */
    bool zero_nan_rows;
    double scale;
    term terms[MOST_TERMS]; /* outermost first */
    int term_count;
    const kiln_node *product;
} match;

static bool regroups_matrices(const kiln_node *node) {
    if (node->op != KILN_OP_RESHAPE) return false;
    const kiln_shape *x = &node->in[0]->shape, *y = &node->out[0]->shape;
    return x->rank >= 2 && y->rank >= 2 && x->dim[x->rank - 1] == y->dim[y->rank - 1] &&
           x->dim[x->rank - 2] == y->dim[y->rank - 2];
}

static bool flips_matrices(const kiln_node *node) {
    int rank = node->out[0]->shape.rank;
    if (node->op != KILN_OP_TRANSPOSE || rank < 2) return false;
    for (int axis = 0; axis < rank - 2; axis++)
        if (node->attrs.transpose.from[axis] != axis) return false;
    return node->attrs.transpose.from[rank - 1] == rank - 2;
}

/* Steps over a node that only changes how the stack is held. */
static bool step_over(const kiln_node *node, match *m) {
    if (flips_matrices(node)) {
        m->keys_last = !m->keys_last;
        return true;
    }
    return regroups_matrices(node) ||
           (node->op == KILN_OP_CAST && kiln_is_real(node->in[0]->dtype));
}

static bool find_scores(const kiln_value *value, match *m, int depth);

static bool find_scores_beside(const kiln_node *node, int side, term found, match *m, int depth) {
    if (m->term_count == MOST_TERMS || !kiln_same_shape(node->in[side], node->out[0])) return false;
    match trial = *m;
    found.shape = &node->out[0]->shape;
    found.keys_last = m->keys_last;
    trial.terms[trial.term_count++] = found;
    if (!find_scores(node->in[side], &trial, depth - 1)) return false;
    *m = trial;
    return true;
}

static bool find_scores_in_select(const kiln_node *node, match *m, int depth) {
    for (int side = 1; side <= 2; side++) {
        term found = {.value = node->in[0], .is_condition = true, .keeps_if_true = side == 1};
        if (!kiln_value_is_uniform(node->in[3 - side], &found.fill)) continue;
        found.fill *= m->scale;
        if (!(found.fill <= (m->term_count ? absorbing_score : KILN_MASKED_SCORE))) continue;
        if (find_scores_beside(node, side, found, m, depth)) return true;
    }
    return false;
}

static bool find_scores(const kiln_value *value, match *m, int depth) {
    const kiln_node *node = value->producer;
    if (!node || !depth || !kiln_is_sole(value)) return false;
    if (node->op == KILN_OP_MATMUL) {
        m->product = node;
        return true;
    }
    if (step_over(node, m)) return find_scores(node->in[0], m, depth - 1);
    const kiln_value *unscaled = kiln_unscaled(value, &m->scale);
    if (unscaled) return find_scores(unscaled, m, depth - 1);
    if (node->op == KILN_OP_SELECT) return find_scores_in_select(node, m, depth);
    if (kiln_made_by_binary(value, KILN_SUB))
        return find_scores_beside(node, 0, (term){node->in[1], .factor = -m->scale}, m, depth);
    return kiln_made_by_binary(value, KILN_ADD) &&
           (find_scores_beside(node, 0, (term){node->in[1], .factor = m->scale}, m, depth) ||
            find_scores_beside(node, 1, (term){node->in[0], .factor = m->scale}, m, depth));
}

/* For select(is_nan(p), 0, p): p. */
static const kiln_value *unguarded(const kiln_node *node) {
    if (node->op != KILN_OP_SELECT) return NULL;
    const kiln_node *test = kiln_made_by_unary(node->in[0], KILN_IS_NAN);
    return test && test->in[0] == node->in[2] && kiln_is_number(node->in[1], 0) &&
                   kiln_same_shape(node->in[2], node->out[0])
               ? node->in[2]
               : NULL;
}

static bool find_softmax(const kiln_value *value, match *m) {
    for (uint32_t depth = 0, readers = 1; depth < LONGEST_WALK; depth++) {
        const kiln_node *node = value->producer;
        if (!node || value->uses > readers) return false;
        if (node->op == KILN_OP_SOFTMAX)
            return !node->attrs.softmax.log &&
                   node->attrs.softmax.axis == value->shape.rank - (m->keys_last ? 1 : 2) &&
                   find_scores(node->in[0], m, LONGEST_WALK);
        const kiln_value *guarded = unguarded(node);
        if (!guarded && !step_over(node, m)) return false;
        m->zero_nan_rows |= guarded != NULL;
        readers = guarded ? 2 : 1;
        value = guarded ? guarded : node->in[0];
    }
    return false;
}

/* Takes multiplications by numbers out from under any reshapes and transposes. */
static kiln_value *without_scale(kiln_builder *b, kiln_value *x, double *scale, int depth) {
    if (!x->producer || !depth || !kiln_is_sole(x)) return x;
    kiln_value *inner = kiln_unscaled(x, scale);
    if (inner) return without_scale(b, inner, scale, depth - 1);
    const kiln_node *view = x->producer;
    if (view->op != KILN_OP_RESHAPE && view->op != KILN_OP_TRANSPOSE) return x;
    inner = without_scale(b, view->in[0], scale, depth - 1);
    return inner == view->in[0] ? x : kiln_redo_over(b, view, inner);
}

static kiln_value *flipped(kiln_builder *b, kiln_value *x) {
    return kiln_swap_axes(b, x, x->shape.rank - 2, x->shape.rank - 1);
}

/* The shape [batch, heads, ...] under which the stack is most likely a view of its sources. */
static kiln_shape choose_heads(kiln_builder *b, const match *m, const kiln_value *q) {
    const kiln_shape *shape = &m->product->out[0]->shape;
    for (int i = 0; i < m->term_count && shape->rank < 4; i++) shape = m->terms[i].shape;
    if (shape->rank < 4 && q->producer && regroups_matrices(q->producer) &&
        kiln_shape_product(b->graph->dims, &q->shape, 0, q->shape.rank - 2) ==
            kiln_shape_product(b->graph->dims, shape, 0, shape->rank - 2))
        shape = &q->producer->in[0]->shape;
    int heads = shape->rank > 2 ? shape->rank - 3 : 0;
    kiln_shape result = {4};
    result.dim[0] = kiln_shape_product(b->graph->dims, shape, 0, heads);
    result.dim[1] = kiln_shape_product(b->graph->dims, shape, heads, shape->rank - 2);
    return result;
}

/* An operand of `matmul`, as [batch, heads, rows, columns]. */
static kiln_value *as_heads(kiln_builder *b, kiln_value *x, const kiln_node *matmul,
                            kiln_shape heads) {
    kiln_shape whole = matmul->out[0]->shape;
    for (int i = 1; i <= 2; i++)
        heads.dim[4 - i] = whole.dim[whole.rank - i] = x->shape.dim[whole.rank - i];
    return kiln_reshape(b, kiln_broadcast(b, x, &whole), &heads);
}

static kiln_value *term_as_heads(kiln_builder *b, const term *t, const kiln_shape *scores) {
    kiln_value *x = t->keys_last ? t->value : flipped(b, t->value);
    kiln_shape shape = *t->shape;
    shape.dim[shape.rank - 2] = scores->dim[2];
    shape.dim[shape.rank - 1] = scores->dim[3];
    return kiln_reshape_operand(b, x, &shape, scores, INT64_MAX);
}

/* The bias is what the terms make of scores of zero, and the mask is false where one replaces them.
 */
static bool make_bias(kiln_builder *b, const match *m, const kiln_shape *scores, kiln_value **bias,
                      kiln_value **mask) {
    *bias = *mask = NULL;
    for (int i = m->term_count - 1; i >= 0; i--) {
        const term *t = &m->terms[i];
        kiln_value *x = term_as_heads(b, t, scores);
        if (!x) return false;
        if (t->is_condition) {
            kiln_value *kept = *bias ? *bias : kiln_scalar(b, KILN_FLOAT32, 0);
            kiln_value *fill = kiln_scalar(b, KILN_FLOAT32, t->fill);
            *bias =
                t->keeps_if_true ? kiln_select(b, x, kept, fill) : kiln_select(b, x, fill, kept);
            if (!t->keeps_if_true) x = kiln_unary(b, KILN_NOT, x);
            *mask = *mask ? kiln_binary(b, KILN_AND, *mask, x) : x;
        } else {
            x = kiln_scaled(b, kiln_cast(b, x, KILN_FLOAT32), t->factor);
            *bias = *bias ? kiln_binary(b, KILN_ADD, *bias, x) : x;
        }
    }
    return true;
}

static kiln_dim stack_size(kiln_builder *b, const kiln_value *x) {
    return kiln_shape_product(b->graph->dims, &x->shape, 0, x->shape.rank - 2);
}

/* `side` is the operand of the last matmul that holds the probabilities. */
static kiln_value *make_attention(kiln_builder *b, const kiln_node *node, int side, match *m) {
    const kiln_node *product = m->product;
    kiln_value *q = product->in[!m->keys_last], *k = product->in[m->keys_last];
    kiln_value *v = node->in[!side];
    if (q->dtype != v->dtype || q->dtype == KILN_FLOAT64 || (k->constant && v->constant) ||
        stack_size(b, product->out[0]) != stack_size(b, node->out[0]))
        return NULL;
    q = without_scale(b, q, &m->scale, LONGEST_WALK);
    k = without_scale(b, k, &m->scale, LONGEST_WALK);
    if (!(m->scale > 0) || !isnormal((float)m->scale)) return NULL;

    kiln_shape heads = choose_heads(b, m, q);
    kiln_value *in[5], *result;
    in[0] = as_heads(b, m->keys_last ? q : flipped(b, q), product, heads);
    in[1] = as_heads(b, m->keys_last ? flipped(b, k) : k, product, heads);
    in[2] = as_heads(b, side ? flipped(b, v) : v, node, heads);
    heads.dim[2] = in[0]->shape.dim[2];
    heads.dim[3] = in[1]->shape.dim[2];
    if (!make_bias(b, m, &heads, &in[3], &in[4])) return NULL;

    kiln_attrs attrs = {.attention = {.scale = m->scale,
                                      .zero_nan_rows = m->zero_nan_rows,
                                      .causal_offset = kiln_size(b, 0)}};
    kiln_add_node(b, KILN_OP_ATTENTION, &attrs, in, in[4] ? 5 : in[3] ? 4 : 3, &result);
    return kiln_reshape(b, side ? flipped(b, result) : result, &node->out[0]->shape);
}

/* The scale must be positive. A select keeps its fill and still replaces the score, so a NaN that
 * it hides stays hidden, and a row that is all hidden is weighed as the model weighs it. */
static kiln_value *spelt_out_attention(kiln_builder *b, const kiln_node *node) {
    for (int side = 0; side < 2; side++) {
        match m = {.keys_last = !side, .scale = 1};
        if (find_softmax(node->in[side], &m)) return make_attention(b, node, side, &m);
    }
    return NULL;
}

/* Keys or values before each of their heads was repeated for several queries' heads. */
static kiln_value *unrepeated(kiln_builder *b, kiln_value *x) {
    if (x->producer && flips_matrices(x->producer)) {
        kiln_value *few = unrepeated(b, x->producer->in[0]);
        return few ? flipped(b, few) : NULL;
    }
    const kiln_node *merge = kiln_made_by(x, KILN_OP_RESHAPE);
    const kiln_node *repeat = kiln_made_by(merge ? merge->in[0] : x, KILN_OP_BROADCAST);
    if (!repeat) return NULL;
    const kiln_shape *few = &repeat->in[0]->shape, *many = &repeat->out[0]->shape;
    int repeated = many->rank - 3;
    if (many->rank != (merge ? 5 : 4) || !kiln_dim_is(few->dim[repeated], 1) ||
        many->dim[0] != x->shape.dim[0] || many->dim[repeated + 1] != x->shape.dim[2] ||
        many->dim[repeated + 2] != x->shape.dim[3])
        return NULL;
    for (int axis = 0; axis < many->rank; axis++)
        if (axis != repeated && few->dim[axis] != many->dim[axis]) return NULL;
    kiln_shape shape = x->shape;
    shape.dim[1] = few->dim[1];
    return kiln_reshape(b, repeat->in[0], &shape);
}

/* Each query head meets the same keys and values as before. */
static kiln_value *grouped_keys(kiln_builder *b, const kiln_node *node) {
    kiln_value *in[5] = {node->in[0], unrepeated(b, node->in[1])};
    in[2] = unrepeated(b, node->in[2]);
    for (size_t i = 3; i < node->in_count; i++) in[i] = node->in[i];
    if (!in[1] || !in[2] || in[1]->shape.dim[1] != in[2]->shape.dim[1]) return NULL;
    return kiln_redo(b, node, in);
}

const kiln_rule kiln_attention_rules[] = {
    {"spelt-out-attention", KILN_OP_MATMUL, spelt_out_attention, KILN_RULE_RECOGNISES},
    {"grouped-keys", KILN_OP_ATTENTION, grouped_keys},
    {0}};
