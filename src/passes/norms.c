/* Recognises layer, RMS, instance and group norms. Gamma and beta stay outside, as mul and add. */
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

enum { MOST_FACTORS = 6 };

/* The mean over `axes` of the square of `x`, or of its distance from its mean, times `factor`. */
typedef struct {
    kiln_value *x;
    uint32_t axes;
    bool centered;
    double factor;
} moment;

/* What the value is `factor` times the mean of. */
static kiln_value *averaged(const kiln_value *value, uint32_t *axes, double *factor) {
    for (const kiln_value *inner; (inner = kiln_unscaled(value, factor));) value = inner;
    const kiln_node *reduce = kiln_made_by(value, KILN_OP_REDUCE);
    if (!reduce) return NULL;
    kiln_value *x = reduce->in[0];
    *axes = reduce->attrs.reduce.axes;
    if (reduce->attrs.reduce.combine == KILN_COMBINE_MEAN) return x;
    if (reduce->attrs.reduce.combine != KILN_COMBINE_SUM) return NULL;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (!(*axes >> axis & 1)) continue;
        if (!kiln_dim_is_constant(x->shape.dim[axis])) return NULL;
        *factor *= (double)kiln_dim_usual(x->shape.dim[axis]);
    }
    return x;
}

static bool is_mean(const kiln_value *value, const kiln_value *x, uint32_t axes) {
    uint32_t found;
    double factor = 1;
    return averaged(value, &found, &factor) == x && found == axes &&
           kiln_is_near(x->dtype, factor, 1);
}

/* For x - mean(x): x. */
static kiln_value *uncentered(const kiln_value *value, uint32_t axes) {
    const kiln_node *sub = kiln_made_by_binary(value, KILN_SUB);
    return sub && is_mean(sub->in[1], sub->in[0], axes) ? sub->in[0] : NULL;
}

static kiln_value *squared(const kiln_value *value) {
    const kiln_node *mul = value ? kiln_made_by_binary(value, KILN_MUL) : NULL;
    return mul && mul->in[0] == mul->in[1] ? mul->in[0] : NULL;
}

static bool match_moment(const kiln_value *value, moment *m) {
    *m = (moment){.factor = 1};
    const kiln_node *clamp = kiln_made_by_unary(value, KILN_RELU);
    if (clamp) value = clamp->in[0];
    const kiln_node *difference = kiln_made_by_binary(value, KILN_SUB);
    m->x = squared(averaged(difference ? difference->in[0] : value, &m->axes, &m->factor));
    if (!m->x || !(m->factor > 0)) return false;
    if (difference) { /* mean(x * x) - mean(x) * mean(x) */
        const kiln_value *mean = squared(difference->in[1]);
        m->centered = true;
        return mean && is_mean(mean, m->x, m->axes) && kiln_is_near(m->x->dtype, m->factor, 1);
    }
    kiln_value *source = uncentered(m->x, m->axes);
    if (source) m->x = source;
    m->centered = source != NULL;
    return true;
}

/* sqrt(moment + epsilon) */
static bool match_deviation(const kiln_value *value, moment *m, double *epsilon) {
    const kiln_node *root = kiln_made_by_unary(value, KILN_SQRT);
    if (!root) return false;
    const kiln_value *inner =
        kiln_beside_number(kiln_made_by_binary(root->in[0], KILN_ADD), epsilon);
    if (!inner) *epsilon = 0;
    return *epsilon >= 0 && match_moment(inner ? inner : root->in[0], m);
}

/* One value, over another, times constants. */
typedef struct {
    kiln_value *above, *below, *constants[MOST_FACTORS];
    int constant_count, steps;
} quotient;

static bool collect(kiln_value *value, quotient *q) {
    if (++q->steps > MOST_FACTORS) return false;
    if (value->constant) {
        if (!kiln_is_number(value, 1)) q->constants[q->constant_count++] = value;
        return true;
    }
    /* Only a product that holds the division is opened, as x may be a product itself. */
    const kiln_node *node = kiln_made_by_binary(value, KILN_DIV);
    if (node && !q->below && kiln_made_by_unary(node->in[1], KILN_SQRT)) {
        q->below = node->in[1];
        return collect(node->in[0], q);
    }
    node = kiln_made_by_binary(value, KILN_MUL);
    for (int side = 0; node && !q->below && side < 2; side++) {
        quotient trial = *q;
        if (collect(node->in[side], &trial) && trial.below && collect(node->in[!side], &trial)) {
            *q = trial;
            return true;
        }
    }
    if (q->above) return false;
    q->above = value;
    return true;
}

static bool is_deviation_of(const kiln_value *above, const moment *m) {
    return (m->centered ? uncentered(above, m->axes) : above) == m->x;
}

static kiln_value *make_norm(kiln_builder *b, const moment *m, double epsilon, const quotient *q) {
    kiln_value *y = kiln_norm(b, m->x, m->axes, epsilon / m->factor, m->centered);
    y = kiln_scaled(b, y, 1 / sqrt(m->factor));
    for (int i = 0; i < q->constant_count; i++) y = kiln_binary(b, KILN_MUL, y, q->constants[i]);
    return y;
}

/* Epsilon must not be negative. Formula and primitive then give NaN in the same places: for a row
 * that holds a NaN or an infinity, and for 0 / 0. */
static kiln_value *spelt_out_norm(kiln_builder *b, const kiln_node *node) {
    kiln_value now = *node->out[0];
    now.producer = (kiln_node *)node;
    quotient q = {0};
    moment m;
    double epsilon;
    if (!kiln_is_real(now.dtype) || !collect(&now, &q) || !q.above || !q.below ||
        !match_deviation(q.below, &m, &epsilon))
        return NULL;
    const kiln_node *gamma = kiln_made_by_binary(q.above, KILN_MUL);
    if (!is_deviation_of(q.above, &m) && gamma && gamma->in[1]->constant) {
        q.above = gamma->in[0];
        q.constants[q.constant_count++] = gamma->in[1];
    }
    return is_deviation_of(q.above, &m) ? make_norm(b, &m, epsilon, &q) : NULL;
}

/* For `x * scale` in either order: the scale. */
static kiln_value *other_factor(const kiln_node *mul, const kiln_value *x) {
    return mul->in[0] == x ? mul->in[1] : mul->in[1] == x ? mul->in[0] : NULL;
}

/* TensorFlow writes x * scale + (beta - mean * scale), with scale = gamma / deviation. */
static kiln_value *distributed_norm(kiln_builder *b, const kiln_node *node) {
    const kiln_node *scaled = kiln_made_by_binary(node->in[0], KILN_MUL);
    const kiln_node *shift = kiln_made_by_binary(node->in[1], KILN_SUB);
    if (node->attrs.binary.function != KILN_ADD || !scaled || !shift) return NULL;
    const kiln_node *scaled_mean = kiln_made_by_binary(shift->in[1], KILN_MUL);
    for (int side = 0; scaled_mean && side < 2; side++) {
        kiln_value *scale = scaled->in[side];
        const kiln_value *mean = other_factor(scaled_mean, scale);
        quotient q = {0};
        moment m;
        double epsilon;
        if (mean && collect(scale, &q) && !q.above && q.below &&
            match_deviation(q.below, &m, &epsilon) && m.centered && m.x == scaled->in[!side] &&
            is_mean(mean, m.x, m.axes))
            return kiln_binary(b, KILN_ADD, make_norm(b, &m, epsilon, &q), shift->in[0]);
    }
    return NULL;
}

/* A group norm is exported over [N, G, C/G * H * W]. Over [N, G, C/G, H, W] it can read a
 * channels-last image in place, and take a per-channel gamma. The sets that are normalised stay the
 * same. */
static kiln_value *norm_over_unmerged_axes(kiln_builder *b, const kiln_node *node) {
    const kiln_node *reshape = kiln_made_by(node->in[0], KILN_OP_RESHAPE);
    const kiln_shape *merged = &node->in[0]->shape;
    if (!reshape || !merged->rank || node->attrs.norm.axes != 1u << (merged->rank - 1)) return NULL;
    const kiln_shape *source = &reshape->in[0]->shape;
    kiln_dim rest = merged->dim[merged->rank - 1];
    int first = source->rank;
    while (first > 0 && !kiln_dim_is(rest, 1)) {
        kiln_dim size = source->dim[first - 1], share = kiln_dim_div(rest, size);
        if (kiln_dim_mul(share, size) != rest) break;
        rest = share;
        first--;
    }
    int pieces = source->rank - first + !kiln_dim_is(rest, 1);
    if (source->rank - first < 2 || merged->rank - 1 + pieces > KILN_MAX_RANK) return NULL;

    kiln_shape fine = *merged;
    fine.rank--;
    if (!kiln_dim_is(rest, 1)) fine.dim[fine.rank++] = rest;
    for (int axis = first; axis < source->rank; axis++) fine.dim[fine.rank++] = source->dim[axis];
    kiln_attrs attrs = node->attrs;
    attrs.norm.axes = ((1u << pieces) - 1) << (merged->rank - 1);
    kiln_value *x = kiln_reshape(b, reshape->in[0], &fine);
    return kiln_reshape(b, kiln_redo_as(b, node, &attrs, &x), merged);
}

const kiln_rule kiln_norm_rules[] = {
    {"spelt-out-norm", KILN_OP_BINARY, spelt_out_norm, KILN_RULE_RECOGNISES},
    {"distributed-norm", KILN_OP_BINARY, distributed_norm, KILN_RULE_RECOGNISES},
    {"norm-over-unmerged-axes", KILN_OP_NORM, norm_over_unmerged_axes},
    {0}};
