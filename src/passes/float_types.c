/* Kernels compute in FP32 and round what they store, so the question is which values can be stored
 * in 16 bits. A walk backwards finds what each value is for; a walk forwards, what it may hold. */
#include "passes/float_types.h"

#include "base/dtype.h"
#include "passes/match.h"
#include "passes/passes.h"

enum { SMALLEST_TABLE = 4096, LONGEST_VECTOR = 4, LARGEST_BIAS = 64, WIDEST_EXACT_STATE = 128 };

/* Why a value is in FP32. The weak reasons lapse when it meets an ordinary activation. */
typedef enum {
    ORDINARY,
    WEAK_GIVEN,     /* an input, a plain sum, or the result of a layer that is kept in FP32 */
    WEAK_STEEP,     /* a square, power or exponential */
    STRONG_PRECISE, /* coordinates, or a mask made with a huge constant */
    STRONG_ENERGY   /* a sum of steep values: too large even for a matmul to take in 16 bits */
} care;

typedef struct {
    bool feeds_product; /* a later product rounds it anyway; if not, it is on its way out */
    bool feeds_index;   /* a small change could move it to another integer or box */
    bool feeds_scores;  /* of a softmax, so that an input among its terms may be a huge mask */
    bool feeds_divisor; /* it is a sum that has yet to be normalised, as in linear attention */
    bool is_output, in_epilogue;
    care care;
    kiln_dtype stored;
} facts;

typedef struct {
    const kiln_config *config;
    facts *of;
    kiln_dtype *types;
} analysis;

bool kiln_operand_shares_type(const kiln_node *node, size_t index) {
    if (node->in[index]->dtype != KILN_FLOAT32) return false;
    switch (node->op) {
    case KILN_OP_QUANTIZE:
    case KILN_OP_PACKED_MATMUL: return index == 0;
    case KILN_OP_DEQUANTIZE: return false;
    case KILN_OP_ATTENTION: return index < 3;
    default: return true;
    }
}

/* A narrow one is no faster in 16 bits, and one of a single step would have its state rounded at
 * every step of a stream. */
static bool is_wide_recurrence(const kiln_node *node) {
    return kiln_dim_usual(node->in[1]->shape.dim[1]) > WIDEST_EXACT_STATE &&
           kiln_dim_highest(node->in[0]->shape.dim[0]) > 1;
}

/* A matmul over a handful of terms transforms coordinates or positions. */
static bool is_product(const kiln_node *node) {
    if (node->op == KILN_OP_RECURRENT) return is_wide_recurrence(node);
    if (!kiln_is_matmul(node))
        return node->op == KILN_OP_CONV || node->op == KILN_OP_ATTENTION ||
               node->op == KILN_OP_PAGED_ATTENTION;
    const kiln_shape *shape = &node->in[0]->shape;
    return kiln_dim_highest(shape->dim[shape->rank - 1]) > LONGEST_VECTOR;
}

static bool makes_index(const kiln_node *node) {
    if (node->op == KILN_OP_CAST)
        return !kiln_dtype_is_float(node->out[0]->dtype) && node->out[0]->dtype != KILN_BOOL;
    if (node->op != KILN_OP_UNARY) return node->op == KILN_OP_NMS || node->op == KILN_OP_BITCAST;
    kiln_unary_function function = node->attrs.unary.function;
    return function == KILN_FLOOR || function == KILN_CEIL || function == KILN_ROUND;
}

static bool passes_scores_on(const analysis *a, const kiln_node *node, size_t operand) {
    if (kiln_op_is_pointwise(node->op) || kiln_op_is_movement(node->op))
        return a->of[node->out[0]->id].feeds_scores;
    return node->op == KILN_OP_SOFTMAX || (node->op == KILN_OP_ATTENTION && operand == 3);
}

static bool multiplies_activations(const kiln_node *node) {
    return node->op == KILN_OP_MATMUL && !node->in[0]->constant && !node->in[1]->constant;
}

static bool passes_divisor_on(const analysis *a, const kiln_node *node, size_t operand) {
    bool passes = kiln_op_is_movement(node->op) || multiplies_activations(node);
    if (node->op == KILN_OP_BINARY) {
        kiln_binary_function function = node->attrs.binary.function;
        if (function == KILN_DIV && operand == 1) return true;
        passes = function == KILN_ADD || function == KILN_MAX;
    }
    return passes && a->of[node->out[0]->id].feeds_divisor;
}

static void find_purposes(analysis *a, const kiln_region *region) {
    for (size_t n = region->nodes.count; n-- > 0;) {
        const kiln_node *node = region->nodes.items[n];
        bool product = is_product(node) || node->op == KILN_OP_LOOP, index = makes_index(node);
        for (size_t i = 0; i < node->out_count && !is_product(node); i++) {
            if (!kiln_dtype_is_float(node->out[i]->dtype) && node->op != KILN_OP_QUANTIZE) continue;
            product |= a->of[node->out[i]->id].feeds_product;
            index |= a->of[node->out[i]->id].feeds_index && node->op != KILN_OP_NORM;
        }
        for (int r = 0; r < 2 && node->regions[r]; r++) {
            KILN_EACH (result, &node->regions[r]->results)
                a->of[(*result)->id].feeds_product |= product;
            find_purposes(a, node->regions[r]);
        }
        for (size_t i = 0; i < node->in_count; i++) {
            a->of[node->in[i]->id].feeds_product |= product;
            a->of[node->in[i]->id].feeds_index |= index;
            a->of[node->in[i]->id].feeds_scores |= passes_scores_on(a, node, i);
            a->of[node->in[i]->id].feeds_divisor |= passes_divisor_on(a, node, i);
        }
    }
}

/* What a node's FP32 operands have in common. */
typedef struct {
    care most;
    int variables, steep;
    double largest_constant;
    bool huge_constant, tiny_constant;
    bool any_in_epilogue;
    bool continues_wide_chain; /* an operand is FP32 in the registers of the same kernel */
    bool any_plain;            /* an operand of the result's shape is ordinary */
    kiln_dtype narrow_stored;
} operands;

static bool is_clamp(const kiln_node *node) {
    return node->op == KILN_OP_BINARY &&
           (node->attrs.binary.function == KILN_MIN || node->attrs.binary.function == KILN_MAX);
}

static void weigh_constant(const kiln_node *node, const kiln_value *constant, kiln_dtype narrow,
                           operands *o) {
    if (is_clamp(node)) return; /* a bound out of range saturates, to the same effect */
    double largest = kiln_largest_magnitude(constant);
    if (largest > o->largest_constant) o->largest_constant = largest;
    o->huge_constant |= largest > kiln_dtype_highest(narrow) / 8;
    o->tiny_constant |= narrow == KILN_FLOAT16 && largest > 0 && largest < 0x1p-14;
}

/* A kernel makes packed weights in the narrow type from scales of that type, unless a row has but
 * one scale, which multiplies its sum in FP32. */
static void weigh_packed(const kiln_node *node, kiln_dtype narrow, operands *o) {
    const kiln_packed_attrs *attrs = &node->attrs.packed_matmul;
    const kiln_value *zeros = node->in_count > 3 ? node->in[3] : NULL;
    if (narrow != KILN_FLOAT16 || !node->in[2]->constant) return;
    double scale = kiln_largest_magnitude(node->in[2]), code = kiln_dtype_highest(attrs->code);
    if (zeros && zeros->constant && kiln_dtype_is_float(zeros->dtype))
        code += kiln_largest_magnitude(zeros);
    bool scales_sums =
        !zeros && kiln_dim_is(node->in[0]->shape.dim[node->in[0]->shape.rank - 1], attrs->block);
    o->huge_constant =
        code * scale > kiln_dtype_highest(narrow) / 8 || code > kiln_dtype_highest(narrow);
    o->tiny_constant = scale > 0 && (scales_sums ? code : 1) * scale < 0x1p-14;
}

static operands survey(const analysis *a, const kiln_node *node, kiln_dtype narrow) {
    operands o = {0};
    if (node->op == KILN_OP_PACKED_MATMUL) weigh_packed(node, narrow, &o);
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_value *x = node->in[i];
        if (!kiln_operand_shares_type(node, i)) continue;
        if (x->constant) {
            weigh_constant(node, x, narrow, &o);
            continue;
        }
        facts f = a->of[x->id];
        if (!x->producer) f = (facts){.care = WEAK_GIVEN, .stored = KILN_FLOAT32};
        o.variables++;
        o.steep += f.care == WEAK_STEEP;
        if (f.care > o.most) o.most = f.care;
        o.any_in_epilogue |= f.in_epilogue;
        o.any_plain |= f.care == ORDINARY && kiln_same_shape(x, node->out[0]);
        if (f.stored != KILN_FLOAT32) o.narrow_stored = f.stored;
        o.continues_wide_chain |= f.stored == KILN_FLOAT32 && kiln_is_sole(x) && x->producer &&
                                  kiln_op_is_pointwise(x->producer->op);
    }
    return o;
}

static care care_of(const analysis *a, const kiln_value *x) {
    return x->producer ? a->of[x->id].care : WEAK_GIVEN;
}

static care unary_care(kiln_unary_function function, care operand) {
    switch (function) {
    case KILN_SIGMOID:
    case KILN_TANH:
    case KILN_ERF:
    case KILN_SIN:
    case KILN_COS:
    case KILN_SIGN:
    case KILN_LOG: return ORDINARY;
    case KILN_EXP:
    case KILN_SINH:
    case KILN_COSH: return WEAK_STEEP;
    case KILN_SQRT: return operand == STRONG_ENERGY ? STRONG_PRECISE : operand;
    default: return operand;
    }
}

/* Whether an activation is scaled by something strong, as in normalising or masking it. */
static bool is_rescaling(const analysis *a, const kiln_node *node) {
    kiln_binary_function function = node->attrs.binary.function;
    for (int side = 0; side < (function == KILN_MUL ? 2 : function == KILN_DIV); side++) {
        const kiln_value *x = node->in[side], *by = node->in[!side];
        if (!x->constant && !by->constant && care_of(a, x) < STRONG_PRECISE &&
            care_of(a, by) >= STRONG_PRECISE && kiln_same_shape(x, node->out[0]) &&
            (function == KILN_DIV || !kiln_same_shape(by, x)))
            return true;
    }
    return false;
}

static care pointwise_care(const analysis *a, const kiln_node *node, const operands *o) {
    if (node->op == KILN_OP_DEQUANTIZE) return ORDINARY;
    if (node->op == KILN_OP_CAST) {
        kiln_dtype from = node->in[0]->dtype;
        return kiln_dtype_size(from) > 1 && !kiln_dtype_is_float(from) ? STRONG_PRECISE
                                                                       : WEAK_GIVEN;
    }
    if (node->op == KILN_OP_UNARY) return unary_care(node->attrs.unary.function, o->most);
    if (o->huge_constant) return o->most > STRONG_PRECISE ? o->most : STRONG_PRECISE;
    if (node->op == KILN_OP_BINARY) {
        kiln_binary_function function = node->attrs.binary.function;
        if (function == KILN_POW) return o->most > WEAK_STEEP ? STRONG_PRECISE : WEAK_STEEP;
        if (function == KILN_MUL && node->in[0] == node->in[1] && o->most <= WEAK_STEEP)
            return WEAK_STEEP;
        if (function == KILN_ADD && o->steep == 2) return STRONG_ENERGY;
        if (is_rescaling(a, node)) return ORDINARY;
    }
    if (o->most >= STRONG_PRECISE) return o->most;
    if (o->most == ORDINARY && (o->tiny_constant || !o->variables)) return WEAK_GIVEN;
    return o->any_plain && !a->of[node->out[0]->id].feeds_scores ? ORDINARY : o->most;
}

/* A bias, activation or residual straight after a product or norm. */
static bool is_plain_epilogue(const kiln_node *node, const operands *o) {
    return o->any_in_epilogue && o->largest_constant <= LARGEST_BIAS &&
           (node->op != KILN_OP_BINARY || node->attrs.binary.function != KILN_DIV);
}

static kiln_dtype choose_pointwise(const analysis *a, const kiln_node *node, const operands *o,
                                   kiln_dtype narrow, facts *result) {
    if (node->op == KILN_OP_QUANTIZE) {
        if (node->in[0]->constant)
            return o->huge_constant || o->tiny_constant ? KILN_FLOAT32 : narrow;
        return o->narrow_stored ? o->narrow_stored : KILN_FLOAT32;
    }
    if (node->out[0]->dtype != KILN_FLOAT32) return KILN_FLOAT32;
    result->care = pointwise_care(a, node, o);
    result->in_epilogue = is_plain_epilogue(node, o) || node->op == KILN_OP_DEQUANTIZE;
    bool decodes = !result->feeds_product || result->feeds_index;
    if (decodes && !result->in_epilogue && result->care < STRONG_PRECISE)
        result->care = STRONG_PRECISE;
    bool wide = result->care != ORDINARY || o->most != ORDINARY || o->tiny_constant ||
                o->continues_wide_chain;
    return wide ? KILN_FLOAT32 : narrow;
}

/* An output's cast joins the kernel before such a reshape. After it, the cast would be a kernel. */
static bool reshapes_an_output(const kiln_node *node, const facts *result) {
    return node->op == KILN_OP_RESHAPE && result->is_output && kiln_is_sole(node->out[0]) &&
           kiln_anchor_of(node->in[0], false);
}

/* For nodes that only pick among their operands' elements. */
static kiln_dtype choose_movement(const kiln_node *node, const operands *o, kiln_dtype narrow,
                                  facts *result) {
    result->care = o->huge_constant && o->most < STRONG_PRECISE ? STRONG_PRECISE : o->most;
    if (node->op == KILN_OP_IOTA) {
        result->care = STRONG_PRECISE;
    } else if (!o->variables && result->care == ORDINARY) {
        bool is_table = node->in_count && result->feeds_product && !result->feeds_index &&
                        !o->tiny_constant &&
                        kiln_usual_count(&node->in[0]->shape) >= SMALLEST_TABLE;
        if (!is_table) result->care = WEAK_GIVEN;
    } else if (result->care == WEAK_GIVEN && o->narrow_stored && result->feeds_product &&
               !result->feeds_scores) {
        result->care = ORDINARY;
    }
    if (result->care != ORDINARY || reshapes_an_output(node, result)) return KILN_FLOAT32;
    return o->narrow_stored ? o->narrow_stored : narrow;
}

static kiln_dtype choose_reduction(kiln_combine combine, const kiln_node *node, const operands *o,
                                   kiln_dtype narrow, facts *result) {
    if (combine == KILN_COMBINE_MIN || combine == KILN_COMBINE_MAX)
        return choose_movement(node, o, narrow, result);
    result->care = o->most == WEAK_STEEP ? STRONG_ENERGY : o->most;
    if (result->care == ORDINARY && (combine != KILN_COMBINE_MEAN || !result->feeds_product))
        result->care = WEAK_GIVEN;
    return result->care == ORDINARY ? narrow : KILN_FLOAT32;
}

static kiln_dtype choose(const analysis *a, const kiln_node *node, kiln_dtype narrow,
                         facts *result) {
    operands o = survey(a, node, narrow);
    if (is_product(node)) {
        result->in_epilogue = true;
        bool unbounded =
            o.most == STRONG_ENERGY || (result->feeds_divisor && multiplies_activations(node));
        if (!unbounded && !o.huge_constant && !o.tiny_constant) return narrow;
        result->care = WEAK_GIVEN;
        return KILN_FLOAT32;
    }
    if (kiln_op_is_pointwise(node->op)) return choose_pointwise(a, node, &o, narrow, result);
    if (kiln_op_is_movement(node->op)) return choose_movement(node, &o, narrow, result);
    switch (node->op) {
    case KILN_OP_TOP_K:
    case KILN_OP_ARG_REDUCE: return choose_movement(node, &o, narrow, result);
    case KILN_OP_REDUCE:
        return choose_reduction(node->attrs.reduce.combine, node, &o, narrow, result);
    case KILN_OP_POOL: return choose_reduction(node->attrs.pool.combine, node, &o, narrow, result);
    case KILN_OP_BITCAST: result->care = STRONG_PRECISE; return KILN_FLOAT32;
    case KILN_OP_NORM:
        result->in_epilogue = true;
        if (a->config->has_wide_norms) result->care = WEAK_GIVEN;
        return o.most == ORDINARY && result->care == ORDINARY ? narrow : KILN_FLOAT32;
    case KILN_OP_SOFTMAX:
        if (result->feeds_product && !result->feeds_index)
            return o.most == ORDINARY ? narrow : KILN_FLOAT32;
        result->care = STRONG_PRECISE;
        return KILN_FLOAT32;
    default: result->care = o.most > WEAK_GIVEN ? o.most : WEAK_GIVEN; return KILN_FLOAT32;
    }
}

static bool can_be_pinned(const kiln_node *node) {
    return !node->regions[0] && node->op != KILN_OP_PLUGIN && node->op != KILN_OP_IOTA &&
           node->op != KILN_OP_NMS && node->op != KILN_OP_CAST && node->op != KILN_OP_BITCAST;
}

static void choose_types(analysis *a, const kiln_region *region) {
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        for (int r = 0; r < 2 && node->regions[r]; r++) choose_types(a, node->regions[r]);
        a->types[node->id] = KILN_FLOAT32;
        if (!node->out_count) continue;
        facts result = a->of[node->out[0]->id];
        kiln_dtype type = kiln_pinned_precision(a->config, node->origin);
        if (!kiln_is_real(type) || !can_be_pinned(node)) {
            type = a->config->float_type;
            if (type != KILN_FLOAT32) type = choose(a, node, type, &result);
        } else if (type == KILN_FLOAT32) {
            choose(a, node, a->config->float_type, &result);
            if (result.care == ORDINARY) result.care = WEAK_GIVEN;
        }
        result.stored = a->types[node->id] = type;
        for (size_t i = 0; i < node->out_count; i++) a->of[node->out[i]->id] = result;
    }
}

const kiln_dtype *kiln_choose_float_types(kiln_arena *arena, const kiln_graph *graph,
                                          const kiln_config *config) {
    analysis a = {config, KILN_NEW(arena, facts, graph->value_count),
                  KILN_NEW(arena, kiln_dtype, graph->node_count)};
    KILN_EACH (output, &graph->body.results) a.of[(*output)->id].is_output = true;
    find_purposes(&a, &graph->body);
    choose_types(&a, &graph->body);
    return a.types;
}
