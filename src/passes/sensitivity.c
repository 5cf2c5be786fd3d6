/* Finds the values whose last bit can decide more than the last bits of an output. A walk backwards
 * starts at each jump and pole, and ends at the products and norms, whose order of summing is
 * nobody's promise. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/passes.h"

#include <math.h>

enum { DEEPEST_LOOK = 6 };

static const kiln_value *uncast(const kiln_value *x) {
    for (const kiln_node *cast;
         (cast = kiln_made_by(x, KILN_OP_CAST)) && kiln_is_real(cast->in[0]->dtype);)
        x = cast->in[0];
    return x;
}

/* The value's elements where x equals `point`; NaN if that is unknown. */
static double value_at(const kiln_value *value, const kiln_value *x, double point, int depth) {
    double number;
    value = uncast(value);
    if (value == x) return point;
    if (kiln_value_is_uniform(value, &number)) return number;
    const kiln_node *node = value->producer;
    if (!depth || !node || (node->op != KILN_OP_UNARY && node->op != KILN_OP_BINARY)) return NAN;
    double first = value_at(node->in[0], x, point, depth - 1);
    if (node->op == KILN_OP_UNARY) {
        kiln_unary_function function = node->attrs.unary.function;
        if (function == KILN_SOFTPLUS) return log1p(exp(first));
        return function == KILN_EXP ? exp(first) : function == KILN_NEG ? -first : NAN;
    }
    double second = value_at(node->in[1], x, point, depth - 1);
    switch (node->attrs.binary.function) {
    case KILN_ADD: return first + second;
    case KILN_SUB: return first - second;
    case KILN_MUL: return first == 0 || second == 0 ? 0 : first * second;
    case KILN_DIV: return first / second;
    default: return NAN;
    }
}

/* Whether the two branches meet at the threshold, as a leaky ReLU's do. */
static bool is_continuous(const kiln_node *select) {
    const kiln_node *test = kiln_made_by_binary(select->in[0], KILN_LESS);
    if (!test) test = kiln_made_by_binary(select->in[0], KILN_LESS_EQUAL);
    for (int side = 0; test && side < 2; side++) {
        double point;
        if (!kiln_value_is_uniform(test->in[side], &point)) continue;
        const kiln_value *x = uncast(test->in[!side]);
        double one = value_at(select->in[1], x, point, DEEPEST_LOOK);
        return fabs(one - value_at(select->in[2], x, point, DEEPEST_LOOK)) <= 0x1p-24 * fabs(one);
    }
    return false;
}

/* After a norm, or a layer in 8 bits or BF16, no two runtimes agree on a quantisation's ties. */
static bool quantizes_to_the_bit(const kiln_node *quantize) {
    if (quantize->attrs.quantize.optional) return false;
    const kiln_node *anchor = kiln_anchor_before(quantize->in[0]->producer);
    return !anchor ||
           (anchor->op != KILN_OP_NORM && anchor->in_count &&
            kiln_dtype_size(anchor->in[0]->dtype) > 1 && anchor->in[0]->dtype != KILN_BFLOAT16 &&
            !kiln_made_by(anchor->in[0], KILN_OP_DEQUANTIZE));
}

static kiln_sensitivity delicate_if(bool condition) {
    return condition ? KILN_DELICATE : KILN_SMOOTH;
}

static kiln_sensitivity unary_demand(const kiln_node *node) {
    switch (node->attrs.unary.function) {
    case KILN_FLOOR:
    case KILN_CEIL:
    case KILN_ROUND:
    case KILN_SIGN: return KILN_DECISIVE;
    case KILN_SQRT: return delicate_if(kiln_sign_of(node->in[0]) == KILN_ANY_SIGN);
    case KILN_LOG: return delicate_if(kiln_sign_of(node->in[0]) != KILN_POSITIVE);
    case KILN_ASIN:
    case KILN_ACOS:
    case KILN_ACOSH:
    case KILN_ATANH: return KILN_DELICATE;
    default: return KILN_SMOOTH;
    }
}

/* Adding a large number and taking it away again is a way to round. */
static bool adds_to_round(const kiln_node *node) {
    if (node->op != KILN_OP_BINARY || !kiln_is_real(node->in[0]->dtype)) return false;
    kiln_binary_function function = node->attrs.binary.function;
    if (function != KILN_ADD && function != KILN_SUB) return false;
    const kiln_node *sum = function == KILN_SUB ? kiln_made_by_binary(node->in[0], KILN_ADD) : NULL;
    for (int side = 0; side < 2; side++)
        if (kiln_is_large_shift(node->in[side]) || (sum && sum->in[side] == node->in[1]))
            return true;
    return false;
}

static kiln_sensitivity binary_demand(const kiln_node *node, size_t operand) {
    double power;
    switch (node->attrs.binary.function) {
    case KILN_MOD:
    case KILN_REM: return KILN_DECISIVE;
    case KILN_DIV: return delicate_if(operand == 1 && kiln_sign_of(node->in[1]) != KILN_POSITIVE);
    case KILN_POW:
        if (kiln_value_is_uniform(node->in[1], &power) && power >= 0 && power == floor(power))
            return KILN_SMOOTH;
        return delicate_if(kiln_sign_of(node->in[0]) != KILN_POSITIVE);
    default: return KILN_SMOOTH;
    }
}

/* What a node asks of a float operand, whoever reads its result. */
static kiln_sensitivity demand(const kiln_node *node, size_t operand) {
    switch (node->op) {
    case KILN_OP_UNARY: return unary_demand(node);
    case KILN_OP_BINARY: return binary_demand(node, operand);
    case KILN_OP_CAST:
        return kiln_dtype_is_float(node->out[0]->dtype) ? KILN_SMOOTH : KILN_DECISIVE;
    case KILN_OP_QUANTIZE: return delicate_if(quantizes_to_the_bit(node));
    case KILN_OP_BITCAST:
    case KILN_OP_ARG_REDUCE:
    case KILN_OP_TOP_K:
    case KILN_OP_NMS: return KILN_DECISIVE;
    default: return KILN_SMOOTH;
    }
}

/* Whether the value is a square root, or a product or quotient with one: a norm spelt out. */
static bool has_root_factor(const kiln_value *value, int depth) {
    const kiln_node *node = kiln_made_by_binary(value, KILN_MUL);
    if (!node) node = kiln_made_by_binary(value, KILN_DIV);
    if (!node || !depth) return kiln_made_by_unary(value, KILN_SQRT);
    return has_root_factor(node->in[0], depth - 1) || has_root_factor(node->in[1], depth - 1);
}

/* The most that a node passes on of its result's sensitivity. */
static kiln_sensitivity passed_on(const kiln_node *node) {
    switch (node->op) {
    case KILN_OP_UNARY: {
        kiln_unary_function f = node->attrs.unary.function;
        if (f == KILN_IS_NAN || f == KILN_IS_INF) return KILN_SMOOTH;
        return f == KILN_NEG || f == KILN_ABS || f == KILN_RELU ? KILN_DECISIVE : KILN_DELICATE;
    }
    case KILN_OP_BINARY: return has_root_factor(node->out[0], 3) ? KILN_DELICATE : KILN_DECISIVE;
    case KILN_OP_REDUCE:
    case KILN_OP_CUMULATIVE:
    case KILN_OP_POOL: return KILN_DELICATE;
    case KILN_OP_QUANTIZE: return KILN_SMOOTH;
    case KILN_OP_SCATTER: return KILN_DECISIVE;
    default:
        return kiln_op_is_pointwise(node->op) || kiln_op_is_movement(node->op) ? KILN_DECISIVE
                                                                               : KILN_SMOOTH;
    }
}

static bool raise_to(kiln_value *value, kiln_sensitivity level) {
    if (value->sensitivity >= level) return false;
    value->sensitivity = level;
    return true;
}

/* A bool is decisive once anything reads it but a continuous select, and its comparison passes that
 * on. Integers are exact whatever the rules do, and stay smooth. */
static void visit_node(const kiln_node *node) {
    if (adds_to_round(node)) raise_to(node->out[0], KILN_DELICATE);
    kiln_sensitivity passed = node->out_count ? node->out[0]->sensitivity : KILN_SMOOTH;
    if (passed && passed_on(node) < passed) passed = passed_on(node);
    for (size_t i = 0; i < node->in_count; i++) {
        kiln_value *x = node->in[i];
        if (x->constant) continue;
        if (kiln_dtype_is_float(x->dtype)) {
            raise_to(x, passed);
            raise_to(x, demand(node, i));
        } else if (x->dtype == KILN_BOOL &&
                   (node->op != KILN_OP_SELECT || i || !is_continuous(node))) {
            raise_to(x, KILN_DECISIVE);
        }
    }
}

static void visit_region(const kiln_region *region);

/* A loop's results begin with its condition, and its carried values go round until none rises. */
static void visit_control(const kiln_node *node, const kiln_region *inner) {
    kiln_value *const *results = inner->results.items + (node->op == KILN_OP_LOOP);
    for (size_t i = 0; i < node->out_count; i++) raise_to(results[i], node->out[i]->sensitivity);
    for (bool rose = true; rose;) {
        visit_region(inner);
        rose = false;
        for (size_t i = 0; i < inner->params.count; i++) {
            rose |= raise_to(results[i], inner->params.items[i]->sensitivity);
            raise_to(node->in[1 + i], results[i]->sensitivity);
        }
    }
}

static void visit_region(const kiln_region *region) {
    KILN_EACH (result, &region->results)
        if ((*result)->dtype == KILN_BOOL) raise_to(*result, KILN_DECISIVE);
    for (size_t n = region->nodes.count; n-- > 0;) {
        const kiln_node *node = region->nodes.items[n];
        for (int r = 0; r < 2 && node->regions[r]; r++) visit_control(node, node->regions[r]);
        visit_node(node);
    }
}

static void clear_region(const kiln_region *region) {
    KILN_EACH (param, &region->params) (*param)->sensitivity = KILN_SMOOTH;
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        for (size_t i = 0; i < node->out_count; i++) node->out[i]->sensitivity = KILN_SMOOTH;
        for (int r = 0; r < 2 && node->regions[r]; r++) clear_region(node->regions[r]);
    }
}

void kiln_find_sensitivity(kiln_graph *graph) {
    clear_region(&graph->body);
    visit_region(&graph->body);
}
