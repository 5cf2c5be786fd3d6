/* Calibration permits 8 bits. A roofline, with the conversions counted, says where they pay. */
#include "passes/match.h"
#include "passes/quantized.h"

#include <math.h>

enum { ROUNDS = 4, DEEPEST_SOURCE = 8 };

/* A layer must gain this share of its time, so that the model's errors do not decide. */
static const double least_gain = 0.03;

typedef struct {
    double float_flops, eight_bit_flops, bytes; /* in a microsecond */
    double launch_us;
    double least_gain_us; /* a smaller kernel's time is all latency */
    int64_t least_depth;
} speeds;

typedef struct {
    speeds speed;
    const kiln_target *target;
    bool *in_eight_bits; /* by node */
    bool *read_as_float; /* by value */
    int *code_readers;   /* by value: the chosen layers that read it */
} choice;

static speeds speeds_of(const kiln_target *target) {
    const kiln_costs *costs = &target->costs;
    return (speeds){costs->flops_per_us,  costs->eight_bit_speedup * costs->flops_per_us,
                    costs->bytes_per_us,  costs->launch_us,
                    costs->least_gain_us, costs->least_eight_bit_depth};
}

kiln_value *kiln_under_optional_pair(const kiln_value *value) {
    const kiln_node *dequantize = kiln_made_by(value, KILN_OP_DEQUANTIZE);
    const kiln_node *quantize =
        dequantize ? kiln_made_by(dequantize->in[0], KILN_OP_QUANTIZE) : NULL;
    return quantize && quantize->attrs.quantize.optional ? quantize->in[0] : NULL;
}

bool kiln_is_average_pool(const kiln_node *node) {
    if (node->op == KILN_OP_POOL) return node->attrs.pool.combine == KILN_COMBINE_MEAN;
    return node->op == KILN_OP_REDUCE && node->attrs.reduce.combine == KILN_COMBINE_MEAN &&
           node->in[0]->shape.rank >= 4 && !(node->attrs.reduce.axes & 3);
}

static bool is_in_chosen_layer(const choice *c, const kiln_node *node) {
    const kiln_node *anchor = kiln_anchor_before(node);
    return anchor && c->in_eight_bits[anchor->id];
}

/* A chosen layer itself, or the sum in its epilogue that takes a residual. A GPU's kernels can
 * widen as they read, so there also an average of its result, and any sum that is wanted only in 8
 * bits. */
static bool reads_eight_bits(const choice *c, const kiln_node *node) {
    bool widens = !c->target || kiln_target_has(c->target, KILN_HAS_GENERATED_KERNELS);
    if (!kiln_is_average_pool(node))
        return is_in_chosen_layer(c, node) ||
               (widens && node->op == KILN_OP_BINARY && !c->read_as_float[node->out[0]->id]);
    const kiln_value *x = kiln_under_optional_pair(node->in[0]);
    return x && widens && (!kiln_is_sole(node->in[0]) || is_in_chosen_layer(c, x->producer));
}

static void find_float_readers(choice *c, const kiln_region *region) {
    KILN_EACH (result, &region->results) c->read_as_float[(*result)->id] = true;
    for (size_t n = region->nodes.count; n-- > 0;) {
        const kiln_node *node = region->nodes.items[n];
        for (int r = 0; r < 2 && node->regions[r]; r++) find_float_readers(c, node->regions[r]);
        if (c->in_eight_bits[node->id] && kiln_under_optional_pair(node->in[0]))
            c->code_readers[kiln_under_optional_pair(node->in[0])->id]++;
        bool passes_on = kiln_picked_operands(node) || node->op == KILN_OP_DEQUANTIZE ||
                         node->op == KILN_OP_QUANTIZE;
        for (size_t i = 0; i < node->in_count; i++)
            c->read_as_float[node->in[i]->id] |=
                passes_on
                    ? c->read_as_float[node->out[0]->id]
                    : !kiln_made_by(node->in[i], KILN_OP_DEQUANTIZE) || !reads_eight_bits(c, node);
    }
}

static double float_width(const choice *c, const kiln_value *x) {
    return (double)kiln_dtype_size(
        kiln_target_has(c->target, KILN_HAS_NARROW_FLOATS) ? x->dtype : KILN_FLOAT32);
}

/* A GPU's matrix kernels have a quick epilogue only for a residual as wide as the result. Only
 * wgmma's can write that result as codes too. */
static bool mixes_widths(const choice *c, const kiln_value *x) {
    const kiln_node *node = x->producer;
    const kiln_node *anchor = kiln_anchor_before(node);
    if (anchor->op != KILN_OP_CONV && anchor->op != KILN_OP_MATMUL) return false;
    bool writes_floats = c->read_as_float[x->id];
    while (node != anchor) {
        const kiln_node *earlier = anchor;
        for (size_t i = 0; i < node->in_count; i++) {
            const kiln_value *operand = node->in[i], *floats = kiln_under_optional_pair(operand);
            if (kiln_anchor_of(operand, false) == anchor)
                earlier = operand->producer;
            else if (!operand->constant &&
                     writes_floats !=
                         (!floats || !reads_eight_bits(c, node) || c->read_as_float[floats->id]))
                return true;
        }
        node = earlier;
    }
    return writes_floats && !kiln_target_has(c->target, KILN_HAS_WGMMA);
}

/* What it costs to have the value in 8 bits. Below zero where that replaces writing it as floats.
 */
static double conversion_us(const choice *c, const kiln_value *x, int depth) {
    const kiln_node *node = x->producer;
    double count = (double)kiln_usual_count(&x->shape), width = float_width(c, x);
    size_t picked = node && depth && kiln_op_is_movement(node->op) ? kiln_picked_operands(node) : 0;
    double total = 0;
    for (size_t i = 0; i < picked; i++)
        if (!node->in[i]->constant)
            total += conversion_us(c, node->in[i], picked > 1 ? depth / 2 : depth - 1);
    if (picked) return total;
    bool in_epilogue = kiln_anchor_before(node) && !kiln_op_is_movement(node->op);
    if (!in_epilogue) return c->speed.launch_us + count * (width + 1) / c->speed.bytes;
    double bytes = c->read_as_float[x->id] ? 1 : 1 - width;
    if (kiln_target_has(c->target, KILN_HAS_TENSOR_CORES) && mixes_widths(c, x)) bytes += 2 * width;
    return count * bytes / c->speed.bytes;
}

/* In floats, the value between the two layers would never reach memory. */
static bool ends_separable(const choice *c, const kiln_node *node, const kiln_value *x) {
    const kiln_node *before = kiln_is_sole(x) ? kiln_anchor_before(x->producer) : NULL;
    if (!before || before->op != KILN_OP_CONV || node->op != KILN_OP_CONV ||
        node->attrs.conv.window.rank != 2 || float_width(c, x) != 2)
        return false;
    const kiln_shape *taps = &before->in[1]->shape, *w = &node->in[1]->shape;
    int64_t channels = before->attrs.conv.groups, filters = kiln_dim_usual(w->dim[0]);
    return kiln_dim_is(x->shape.dim[1], channels) && kiln_dim_is(taps->dim[1], 1) &&
           kiln_usual_count(w) == filters * channels &&
           kiln_usual_count(&x->shape) * filters ==
               kiln_usual_count(&node->out[0]->shape) * channels &&
           kiln_target_joins_separable(c->target, kiln_usual_count(taps) / channels, channels,
                                       filters);
}

static bool pays(const choice *c, const kiln_node *node) {
    const kiln_value *x = kiln_under_optional_pair(node->in[0]), *w = node->in[1];
    const speeds *speed = &c->speed;
    double width = float_width(c, w);
    double weights = (double)kiln_usual_count(&w->shape);
    double read = (double)kiln_usual_count(&x->shape) + weights;
    double results = (double)kiln_usual_count(&node->out[0]->shape);
    int filter_axis = node->op == KILN_OP_CONV ? 0 : w->shape.rank - 1;
    double depth = weights / (double)kiln_dim_usual(w->shape.dim[filter_axis]);
    double flops = 2 * results * depth;

    double in_floats = fmax(flops / speed->float_flops, (read + results) * width / speed->bytes);
    double in_bytes = fmax(flops / speed->eight_bit_flops, (read + results * width) / speed->bytes);
    double conversion = conversion_us(c, x, DEEPEST_SOURCE);
    in_bytes += fmin(conversion, conversion / c->code_readers[x->id]);
    return depth >= (double)speed->least_depth && !ends_separable(c, node, x) &&
           in_floats - in_bytes >
               fmax(speed->least_gain_us, least_gain * (in_floats + speed->launch_us));
}

kiln_value *kiln_scale_rows(kiln_builder *b, kiln_value *weights, kiln_value *factors) {
    factors = kiln_reshape(b, factors,
                           &(kiln_shape){2, {kiln_element_count(b, factors), kiln_size(b, 1)}});
    kiln_value *scaled = kiln_binary(b, KILN_MUL, kiln_cast(b, weights, KILN_FLOAT32), factors);
    return kiln_cast(b, scaled, weights->dtype);
}

/* The weights of a matmul whose input goes without its pair, and so without the pair's ratio. */
static kiln_value *with_ratio_of(kiln_builder *b, kiln_value *weights,
                                 const kiln_node *dequantize) {
    kiln_value *scales = dequantize->in[0]->producer->in[1];
    if (kiln_usual_count(&scales->shape) == 1) return weights;
    return kiln_scale_rows(b, weights, kiln_binary(b, KILN_DIV, dequantize->in[1], scales));
}

static bool drop_pairs(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                       kiln_value **out) {
    const choice *c = user;
    kiln_value *operands[3] = {0};
    if (node->in_count > KILN_COUNT(operands) || c->in_eight_bits[node->id]) return false;
    bool changed = false;
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_value *x = kiln_under_optional_pair(node->in[i]);
        operands[i] = in[i];
        if (!x || (reads_eight_bits(c, node) && !c->read_as_float[x->id])) continue;
        operands[i] = kiln_cast(b, kiln_under_optional_pair(in[i]), in[i]->dtype);
        changed = true;
    }
    if (changed && node->op == KILN_OP_MATMUL && operands[0] != in[0])
        operands[1] = with_ratio_of(b, operands[1], in[0]->producer);
    if (changed) out[0] = kiln_redo(b, node, operands);
    return changed;
}

void kiln_drop_unprofitable_pairs(kiln_graph *graph, const kiln_target *target) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    choice c = {target ? speeds_of(target) : (speeds){0}, target,
                KILN_NEW(arena, bool, graph->node_count)};
    KILN_EACH (node, &graph->body.nodes)
        c.in_eight_bits[(*node)->id] = kiln_has_eight_bit_form(*node, target);

    /* A layer that goes back to floats can leave its neighbours with conversions to pay for. */
    for (int round = 0;; round++) {
        c.read_as_float = KILN_NEW(arena, bool, graph->value_count);
        c.code_readers = KILN_NEW(arena, int, graph->value_count);
        find_float_readers(&c, &graph->body);
        if (round == ROUNDS || !target) break;
        KILN_EACH (node, &graph->body.nodes)
            if (c.in_eight_bits[(*node)->id] && kiln_under_optional_pair((*node)->in[0]))
                c.in_eight_bits[(*node)->id] = pays(&c, *node);
    }
    kiln_graph_rewrite(graph, drop_pairs, &c);
    kiln_arena_destroy(arena);
}
