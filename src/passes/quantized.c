#include "passes/quantized.h"

#include "base/dtype.h"
#include "passes/floors.h"
#include "passes/match.h"
#include "passes/passes.h"

enum {
    FEWEST_CHANNELS = 8,
    DEEPEST_SUM = 1 << 16 /* within INT32 */,
    MOST_DEPTHWISE_TAPS = 256 /* within FP32 */
};

static int filter_axis(const kiln_node *node) {
    return node->op == KILN_OP_CONV ? 0 : node->in[1]->shape.rank - 1;
}

static int channel_axis(const kiln_node *node) {
    return node->op == KILN_OP_CONV ? 1 : node->in[1]->shape.rank - 2;
}

static bool is_constant_along(const kiln_value *x, int varying) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (axis != varying && !kiln_dim_is(x->shape.dim[axis], 1)) return false;
    return x->constant != NULL;
}

static bool suits_target(const kiln_node *node, kiln_dtype dtype, const kiln_target *target) {
    const kiln_shape *w = &node->in[1]->shape;
    int64_t channels = kiln_dim_usual(w->dim[channel_axis(node)]);
    int64_t filters = kiln_dim_usual(w->dim[filter_axis(node)]), count = kiln_usual_count(w);
    if (!count || count / filters > DEEPEST_SUM) return false;
    if (node->op == KILN_OP_MATMUL && count != channels * filters) return false;
    int64_t groups = node->op == KILN_OP_CONV ? node->attrs.conv.groups : 1;
    bool is_depthwise = groups > 1 && filters == groups && channels == 1;
    if (is_depthwise ? count / filters > MOST_DEPTHWISE_TAPS : channels < FEWEST_CHANNELS)
        return false;
    if (groups > 1 && kiln_dtype_is_float(dtype)) return false;
    if (!target) return true;
    /* Tensor cores take groups merged into wider ones, and only in floats. */
    if (groups > 1 && kiln_target_has(target, KILN_HAS_TENSOR_CORES)) return false;
    if (channels % target->eight_bit_alignment || 2 * filters % target->eight_bit_alignment)
        return false;
    if (dtype == KILN_INT8 || dtype == KILN_UINT8) return true;
    return dtype == KILN_FLOAT8_E4M3 && node->op == KILN_OP_MATMUL &&
           kiln_target_has(target, KILN_HAS_FP8);
}

bool kiln_has_eight_bit_form(const kiln_node *node, const kiln_target *target) {
    if (node->op != KILN_OP_CONV && node->op != KILN_OP_MATMUL) return false;
    const kiln_node *x = kiln_made_by(node->in[0], KILN_OP_DEQUANTIZE);
    const kiln_node *w = kiln_made_by(node->in[1], KILN_OP_DEQUANTIZE);
    if (!x || !w || node->out[0]->dtype == KILN_FLOAT64) return false;
    kiln_dtype x_type = x->in[0]->dtype, w_type = w->in[0]->dtype;
    const kiln_value *floats = kiln_under_optional_pair(node->in[1]);
    bool types_agree =
        kiln_dtype_is_float(x_type)
            ? w_type == x_type && kiln_is_number(x->in[2], 0) && kiln_is_number(w->in[2], 0)
            : kiln_dtype_size(w_type) == 1 && !kiln_dtype_is_float(w_type);
    return types_agree && (floats ? floats : w->in[0])->constant &&
           is_constant_along(x->in[1], -1) && is_constant_along(x->in[2], -1) &&
           is_constant_along(w->in[1], filter_axis(node)) && w->in[2]->constant &&
           suits_target(node, x_type, target);
}

/* The weights as 8-bit numbers about zero, or NULL if their zero point leaves them too wide. */
static kiln_value *eight_bit_weights(kiln_builder *b, const kiln_node *dequantize) {
    kiln_value *w = dequantize->in[0], *zero = dequantize->in[2];
    if (!w->constant) w = kiln_redo_as(b, w->producer, &(kiln_attrs){0}, w->producer->in);
    if (kiln_is_number(zero, 0) && (w->dtype == KILN_INT8 || kiln_dtype_is_float(w->dtype)))
        return w;
    w = kiln_cast(b, w, KILN_INT16);
    w = kiln_binary(b, KILN_SUB, w, kiln_cast(b, zero, KILN_INT16));
    if (!w->constant) return NULL;
    for (int64_t i = kiln_usual_count(&w->shape) - 1; i >= 0; i--) {
        int64_t value = kiln_load_int(KILN_INT16, w->constant->data, i);
        if (value < INT8_MIN || value > INT8_MAX) return NULL;
    }
    return kiln_cast(b, w, KILN_INT8);
}

/* The primitive pads with 0, so padding that stands for a zero point is spelt out. */
static kiln_value *pad_with(kiln_builder *b, kiln_value *x, kiln_window *window, double zero) {
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK], none = kiln_size(b, 0);
    for (int axis = 0; axis < x->shape.rank; axis++) before[axis] = after[axis] = none;
    for (int i = 0; i < window->rank; i++) {
        kiln_dim reach =
            kiln_dim_plus(kiln_dim_times(kiln_dim_plus(window->out[i], -1), window->stride[i]),
                          (window->size[i] - 1) * window->dilation[i] + 1);
        before[2 + i] = window->pad[i];
        after[2 + i] = kiln_dim_max(
            none, kiln_dim_sub(kiln_dim_sub(reach, window->pad[i]), x->shape.dim[2 + i]));
        window->pad[i] = none;
    }
    return kiln_pad(b, x, before, after, kiln_scalar(b, x->dtype, zero));
}

/* A value with one element for each filter, laid along the result's channels. */
static kiln_value *per_channel(kiln_builder *b, const kiln_node *node, kiln_value *x) {
    return node->op == KILN_OP_CONV ? kiln_swap_axes(b, x, 0, 1) : x;
}

static bool make_eight_bit(void *user, kiln_builder *b, const kiln_node *old, kiln_value *const *in,
                           kiln_value **out) {
    kiln_node node = *old;
    node.in = (kiln_value **)in;
    if (!kiln_has_eight_bit_form(&node, user)) return false;
    const kiln_node *x = in[0]->producer, *w = in[1]->producer;
    kiln_value *operands[2] = {x->in[0], eight_bit_weights(b, w)};
    if (!operands[1]) return false;
    double zero = kiln_load_float(x->in[2]->dtype, x->in[2]->constant->data, 0);
    if (node.op == KILN_OP_CONV)
        node.attrs.conv.tf32 = false;
    else
        node.attrs.matmul.tf32 = false;
    if (zero != 0 && node.op == KILN_OP_CONV)
        operands[0] = pad_with(b, operands[0], &node.attrs.conv.window, zero);

    kiln_value *y = kiln_cast(b, kiln_redo(b, &node, operands), KILN_FLOAT32);
    kiln_value *scale = kiln_binary(b, KILN_MUL, per_channel(b, &node, w->in[1]), x->in[1]);
    scale = kiln_unbroadcast(b, scale);
    y = kiln_binary(b, KILN_MUL, y, scale);
    if (zero != 0) {
        uint32_t summed = ((1u << in[1]->shape.rank) - 1) & ~(1u << filter_axis(&node));
        kiln_value *sums =
            kiln_reduce(b, KILN_COMBINE_SUM, kiln_cast(b, operands[1], KILN_FLOAT32), summed);
        sums = kiln_binary_scalar(b, KILN_MUL, per_channel(b, &node, sums), -zero);
        y = kiln_binary(b, KILN_ADD, y, kiln_binary(b, KILN_MUL, sums, scale));
    }
    out[0] = kiln_cast(b, y, old->out[0]->dtype);
    return true;
}

/* For the cast that rounds an 8-bit layer's result to 16 bits: the FP32 value. */
static kiln_value *before_rounding(const kiln_value *value) {
    const kiln_node *cast = kiln_made_by(value, KILN_OP_CAST);
    if (!cast || cast->in[0]->dtype != KILN_FLOAT32 || !kiln_is_real(value->dtype) ||
        kiln_dtype_size(value->dtype) != 2)
        return NULL;
    const kiln_node *maker = cast->in[0]->producer;
    const kiln_node *anchor =
        maker && kiln_op_is_pointwise(maker->op) ? kiln_anchor_before(maker) : NULL;
    return anchor && kiln_dtype_size(anchor->in[0]->dtype) == 1 ? cast->in[0] : NULL;
}

static kiln_value *as_fp32(kiln_builder *b, kiln_value *x) {
    const kiln_node *dequantize = kiln_made_by(x, KILN_OP_DEQUANTIZE);
    if (dequantize)
        return kiln_redo_as(b, dequantize, &(kiln_attrs){.dequantize.dtype = KILN_FLOAT32},
                            dequantize->in);
    return kiln_cast(b, x, KILN_FLOAT32);
}

/* The epilogue is in FP32 registers anyway, so rounding in the middle of it only adds work. That
 * rounding is the precision pass's own, or one that any fused kernel leaves out. */
static kiln_value *round_last(kiln_builder *b, const kiln_node *node) {
    const kiln_node *anchor = kiln_anchor_before(node);
    kiln_value *in[2] = {0};
    for (size_t i = 0; anchor && i < node->in_count; i++)
        if (kiln_anchor_of(node->in[i], false) == anchor) in[i] = before_rounding(node->in[i]);
    if (!in[0] && !in[1]) return NULL;
    for (size_t i = 0; i < node->in_count; i++)
        if (!in[i]) in[i] = as_fp32(b, node->in[i]);
    return kiln_cast(b, kiln_redo(b, node, in), node->out[0]->dtype);
}

static kiln_value *round_after_constant(kiln_builder *b, const kiln_node *node) {
    return node->in[0]->constant || node->in[1]->constant ? round_last(b, node) : NULL;
}

static kiln_value *quantize_unrounded(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = before_rounding(node->in[0]);
    return x ? kiln_redo_over(b, node, x) : NULL;
}

static kiln_value *widen_unrounded(kiln_builder *b, const kiln_node *node) {
    (void)b;
    return node->out[0]->dtype == KILN_FLOAT32 ? before_rounding(node->in[0]) : NULL;
}

/* A division by each channel's scale is slow, and our own scales need not break ties alike. */
static kiln_value *quantize_by_reciprocals(kiln_builder *b, const kiln_node *node) {
    double number;
    if (!node->attrs.quantize.optional || node->in[0]->constant ||
        kiln_value_is_uniform(node->in[1], &number))
        return NULL;
    kiln_value *one = kiln_reshape(b, kiln_scalar(b, KILN_FLOAT32, 1), &node->in[2]->shape);
    kiln_value *reciprocals = kiln_binary(b, KILN_DIV, one, node->in[1]);
    kiln_value *x = kiln_binary(b, KILN_MUL, kiln_cast(b, node->in[0], KILN_FLOAT32), reciprocals);
    return kiln_redo(b, node, (kiln_value *[]){x, one, node->in[2]});
}

static kiln_value *dequantize_by_arithmetic(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = kiln_cast(b, node->in[0], KILN_FLOAT32);
    x = kiln_binary(b, KILN_SUB, x, kiln_cast(b, node->in[2], KILN_FLOAT32));
    return kiln_cast(b, kiln_binary(b, KILN_MUL, x, node->in[1]), node->out[0]->dtype);
}

/* The weights of a layer that stays in floats. */
static kiln_value *dequantize_constant(kiln_builder *b, const kiln_node *node) {
    bool is_constant = node->in[0]->constant && node->in[1]->constant && node->in[2]->constant;
    return is_constant ? dequantize_by_arithmetic(b, node) : NULL;
}

static kiln_value *quantize_for_good(kiln_builder *b, const kiln_node *node) {
    return node->attrs.quantize.optional ? kiln_redo_as(b, node, &(kiln_attrs){0}, node->in) : NULL;
}

/* These come first, since the cast that round_last puts on a residual is no reader that asked for
 * FP32: the residual must still be stored in 16 bits. */
static const kiln_rule widening_rules[] = {
    {"round-after-unary", KILN_OP_UNARY, round_last},
    {"round-after-constant", KILN_OP_BINARY, round_after_constant},
    {"widen-unrounded", KILN_OP_CAST, widen_unrounded},
    {0}};

static const kiln_rule finishing_rules[] = {
    {"round-after-unary", KILN_OP_UNARY, round_last},
    {"round-after-binary", KILN_OP_BINARY, round_last},
    {"quantize-unrounded", KILN_OP_QUANTIZE, quantize_unrounded},
    {"quantize-by-reciprocals", KILN_OP_QUANTIZE, quantize_by_reciprocals},
    {"quantize-for-good", KILN_OP_QUANTIZE, quantize_for_good}, /* so that equal ones merge */
    {"dequantize-constant", KILN_OP_DEQUANTIZE, dequantize_constant},
    {0}};

static bool dequantizes(const kiln_region *region) {
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        if (node->op == KILN_OP_DEQUANTIZE) return true;
        for (int r = 0; r < 2 && node->regions[r]; r++)
            if (dequantizes(node->regions[r])) return true;
    }
    return false;
}

static void choose_pairs(kiln_graph *graph, const kiln_target *target) {
    kiln_drop_unprofitable_pairs(graph, target);
    if (target && !kiln_target_has(target, KILN_HAS_TENSOR_CORES)) kiln_use_idle_codes(graph);
    if (target && kiln_target_has(target, KILN_HAS_TENSOR_CORES))
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_calibrated_shortcut_rules, NULL},
                         NULL);
}

void kiln_use_eight_bits(kiln_graph *graph, const kiln_target *target, const kiln_config *config) {
    if (!dequantizes(&graph->body)) return;
    choose_pairs(graph, target);
    kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_zero_point_rules, NULL}, config);
    kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_quantize_motion_rules, NULL}, config);
    kiln_graph_rewrite(graph, make_eight_bit, (void *)target);
    kiln_apply_rules(graph, (const kiln_rule *const[]){widening_rules, NULL}, config);
    kiln_apply_rules(graph, (const kiln_rule *const[]){finishing_rules, kiln_scale_rules, NULL},
                     NULL);
    if (kiln_target_has(target, KILN_HAS_GENERATED_KERNELS))
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_output_scale_rules, NULL}, config);
}

void kiln_settle_eight_bits(kiln_graph *graph, const kiln_target *target) {
    static const kiln_rule rules[] = {{"quantize-for-good", KILN_OP_QUANTIZE, quantize_for_good},
                                      {0}};
    kiln_graph_prune(graph);
    choose_pairs(graph, target);
    kiln_apply_rules(graph, (const kiln_rule *const[]){rules, NULL}, NULL);
}

void kiln_simulate_eight_bits(kiln_graph *graph, const kiln_target *target) {
    static const kiln_rule rules[] = {
        {"dequantize-by-arithmetic", KILN_OP_DEQUANTIZE, dequantize_by_arithmetic}, {0}};
    kiln_settle_eight_bits(graph, target);
    kiln_widen(graph, KILN_WIDEN_ALL);
    kiln_apply_rules(graph, (const kiln_rule *const[]){rules, NULL}, NULL);
}
