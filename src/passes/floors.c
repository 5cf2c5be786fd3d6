#include "passes/floors.h"

#include "base/map.h"
#include "passes/match.h"
#include "passes/quantized.h"

#include <math.h>

enum { DEEPEST_SIGN = 8 };

static double depth_of_activation(kiln_unary_function function) {
    switch (function) {
    case KILN_RELU:
    case KILN_SIGMOID:
    case KILN_ABS: return 0;
    case KILN_GELU:
    case KILN_GELU_TANH: return 0.171;
    case KILN_SILU: return 0.279;
    default: return INFINITY;
    }
}

static double depth_within(const kiln_value *value, int steps) {
    const kiln_value *unrounded = kiln_under_optional_pair(value);
    if (unrounded) value = unrounded;
    const kiln_node *node = value->producer;
    double number;
    if (kiln_value_is_uniform(value, &number)) return fmax(0, -number);
    if (!node || !steps) return INFINITY;
    if (node->op == KILN_OP_UNARY) return depth_of_activation(node->attrs.unary.function);
    size_t count = kiln_picked_operands(node);
    bool is_mean = (node->op == KILN_OP_POOL && node->attrs.pool.combine == KILN_COMBINE_MEAN) ||
                   (node->op == KILN_OP_REDUCE && node->attrs.reduce.combine == KILN_COMBINE_MEAN);
    bool adds = kiln_made_by_binary(value, KILN_ADD),
         multiplies = kiln_made_by_binary(value, KILN_MUL);
    if (is_mean || node->op == KILN_OP_CAST) count = 1;
    if (adds || multiplies || kiln_made_by_binary(value, KILN_MIN)) count = 2;
    double depth = count ? 0 : INFINITY;
    for (size_t i = 0; i < count && depth < INFINITY; i++) {
        double own = depth_within(node->in[i], count > 2 ? steps / 2 : steps - 1);
        depth = adds ? depth + own : fmax(depth, own);
    }
    return multiplies && depth > 0 ? INFINITY : depth;
}

double kiln_depth_below_zero(const kiln_value *value) { return depth_within(value, DEEPEST_SIGN); }

double kiln_zero_point_for(double range, double depth) {
    if (depth == 0) return 0;
    return depth < range / 2 ? ceil(UINT8_MAX * depth / (range + depth)) : -1;
}

/* The scale of an optional pair that rounds a computed tensor to INT8 about zero, or else 0. */
static double symmetric_scale(const kiln_node *node) {
    const kiln_value *x =
        node->op == KILN_OP_DEQUANTIZE ? kiln_under_optional_pair(node->out[0]) : NULL;
    if (!x || x->constant || node->in[2]->dtype != KILN_INT8) return 0;
    const kiln_node *quantize = node->in[0]->producer;
    double scale;
    bool is_plain = kiln_value_is_uniform(node->in[1], &scale) &&
                    kiln_is_number(quantize->in[1], scale) && kiln_is_number(node->in[2], 0) &&
                    kiln_is_number(quantize->in[2], 0);
    return is_plain && scale > 0 ? scale : 0;
}

static bool give_zero_point(void *depths, kiln_builder *b, const kiln_node *node,
                            kiln_value *const *in, kiln_value **out) {
    double scale = symmetric_scale(node), range = INT8_MAX * scale;
    const double *depth = kiln_map_find(depths, &scale, sizeof scale);
    double zero = depth ? kiln_zero_point_for(range, *depth) : -1;
    const kiln_node *quantize = zero < 0 ? NULL : kiln_made_by(in[0], KILN_OP_QUANTIZE);
    if (!quantize) return false;
    kiln_value *operands[3] = {quantize->in[0]};
    operands[1] =
        kiln_reshape(b, kiln_scalar(b, KILN_FLOAT32, range / (UINT8_MAX - zero)), &in[1]->shape);
    operands[2] = kiln_reshape(b, kiln_scalar(b, KILN_UINT8, zero), &in[2]->shape);
    kiln_builder own = {b->graph, b->region, quantize->origin};
    operands[0] = kiln_redo(&own, quantize, operands);
    out[0] = kiln_redo(b, node, operands);
    return true;
}

/* Tensors that share a scale, as the parts of a concat do, must go on sharing one. */
void kiln_use_idle_codes(kiln_graph *graph) {
    kiln_map depths = {.arena = kiln_arena_create(kiln_scratch())};
    KILN_EACH (node, &graph->body.nodes) {
        double scale = symmetric_scale(*node);
        if (scale == 0) continue;
        void **slot = kiln_map_slot(&depths, &scale, sizeof scale);
        if (!*slot) *slot = KILN_NEW(depths.arena, double, 1);
        double *depth = *slot;
        *depth = fmax(*depth, kiln_depth_below_zero(kiln_under_optional_pair((*node)->out[0])));
    }
    if (depths.count) kiln_graph_rewrite(graph, give_zero_point, &depths);
    kiln_arena_destroy(depths.arena);
}
