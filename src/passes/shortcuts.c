/* Makes one convolution of two pointwise ones that are added, such as a residual block's last and
 * its projection. Their operands then share a buffer, and the wide sum is written only once. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/quantized.h"

enum { LARGEST_WEIGHTS = 1 << 20 };

typedef struct {
    const kiln_node *conv, *bias; /* `bias` may be NULL */
} term;

static kiln_value *weights_of(const kiln_node *conv) {
    kiln_value *floats = kiln_under_optional_pair(conv->in[1]);
    return floats ? floats : conv->in[1];
}

static bool term_of(const kiln_value *value, term *found) {
    const kiln_node *sum = kiln_made_by_binary(value, KILN_ADD);
    found->bias = sum && sum->in[1]->constant && kiln_is_sole(value) ? sum : NULL;
    const kiln_node *conv = found->conv =
        kiln_solely_made_by(found->bias ? sum->in[0] : value, KILN_OP_CONV);
    if (!conv || !weights_of(conv)->constant || conv->attrs.conv.groups != 1 ||
        !kiln_is_real(conv->in[0]->dtype) || !kiln_dim_is_multiple_of(conv->in[0]->shape.dim[1], 8))
        return false;
    for (int i = 0; i < conv->attrs.conv.window.rank; i++)
        if (!kiln_window_passes_through(&conv->attrs.conv.window, i, conv->in[0]->shape.dim[2 + i]))
            return false;
    return true;
}

/* Makes the merged convolution's operands, or gives false. */
typedef bool joining(kiln_builder *b, const kiln_node *one, const kiln_node *other,
                     kiln_value **in);

static bool join_floats(kiln_builder *b, const kiln_node *one, const kiln_node *other,
                        kiln_value **in) {
    if (!one->in[1]->constant || !other->in[1]->constant) return false;
    for (int i = 0; i < 2; i++)
        in[i] = kiln_concat(b, (kiln_value *[]){one->in[i], other->in[i]}, 2, 1);
    return true;
}

static bool has_calibrated_codes(const kiln_node *conv, double *scale) {
    return kiln_under_optional_pair(conv->in[0]) && !conv->in[1]->constant &&
           kiln_is_number(conv->in[0]->producer->in[2], 0) &&
           kiln_value_is_uniform(conv->in[0]->producer->in[1], scale);
}

/* Each input keeps its codes. The weights make up for their scales, and are then rounded together.
 */
static bool join_codes(kiln_builder *b, const kiln_node *one, const kiln_node *other,
                       kiln_value **in) {
    const kiln_node *convs[] = {one, other};
    kiln_value *codes[2], *weights[2];
    double scales[2];
    for (int i = 0; i < 2; i++) {
        if (!has_calibrated_codes(convs[i], &scales[i])) return false;
        codes[i] = convs[i]->in[0]->producer->in[0];
        weights[i] = kiln_binary_scalar(
            b, KILN_MUL, kiln_cast(b, weights_of(convs[i]), KILN_FLOAT32), scales[i] / scales[0]);
    }
    const kiln_node *dequantize = one->in[1]->producer;
    kiln_value *both = kiln_concat(b, weights, 2, 1);
    if (codes[0]->dtype != codes[1]->dtype || dequantize->in[0]->dtype != KILN_INT8 ||
        !both->constant)
        return false;
    kiln_value *largest = kiln_reduce(b, KILN_COMBINE_MAX, kiln_unary(b, KILN_ABS, both),
                                      (1u << both->shape.rank) - 2);
    kiln_value *operands[] = {both,
                              kiln_binary_scalar(b, KILN_MAX,
                                                 kiln_binary_scalar(b, KILN_DIV, largest, INT8_MAX),
                                                 0x1p-60),
                              dequantize->in[2]};
    operands[0] = kiln_redo_as(b, dequantize->in[0]->producer, &(kiln_attrs){0}, operands);
    in[0] = kiln_redo_over(b, one->in[0]->producer, kiln_concat(b, codes, 2, 1));
    in[1] = kiln_redo(b, dequantize, operands);
    return operands[0]->constant;
}

/* The terms are the same, in another order. The biases must be small, and must not cancel. */
static kiln_value *merge(kiln_builder *b, const kiln_node *node, const kiln_value *const *values,
                         joining *join) {
    term one, other;
    if (node->attrs.binary.function != KILN_ADD || !term_of(values[0], &one) ||
        !term_of(values[1], &other) || !kiln_same_shape(one.conv->out[0], other.conv->out[0]) ||
        one.conv->attrs.conv.tf32 != other.conv->attrs.conv.tf32)
        return NULL;
    const kiln_value *first = one.conv->in[1], *second = other.conv->in[1];
    int64_t filters = kiln_dim_usual(first->shape.dim[0]);
    int64_t channels = kiln_dim_usual(first->shape.dim[1]) + kiln_dim_usual(second->shape.dim[1]);
    /* With more filters than channels, it pays even if both operands must be copied. */
    if (channels > filters ||
        filters * channels * (int64_t)kiln_dtype_size(first->dtype) > LARGEST_WEIGHTS)
        return NULL;

    kiln_builder both = {b->graph, b->region};
    const kiln_node *parts[] = {one.conv, one.bias, other.conv, other.bias, node};
    for (size_t i = 0; i < KILN_COUNT(parts); i++)
        if (parts[i])
            both.origin = kiln_origin_join(b->graph->arena, both.origin, parts[i]->origin);
    kiln_value *bias = one.bias ? one.bias->in[1] : other.bias ? other.bias->in[1] : NULL;
    if (one.bias && other.bias && !(bias = kiln_joined_shifts(&both, bias, other.bias->in[1])))
        return NULL;
    if (bias && kiln_is_large_shift(bias)) return NULL;
    kiln_value *in[2];
    if (!join(&both, one.conv, other.conv, in)) return NULL;
    kiln_value *y = kiln_conv(&both, in[0], in[1], &one.conv->attrs.conv);
    return bias ? kiln_binary(&both, KILN_ADD, y, bias) : y;
}

static kiln_value *merge_projections(kiln_builder *b, const kiln_node *node) {
    return merge(b, node, (const kiln_value *const *)node->in, join_floats);
}

/* One term is the other's residual, whose rounding then goes too. */
static kiln_value *merge_calibrated_projections(kiln_builder *b, const kiln_node *node) {
    const kiln_value *values[2];
    for (int i = 0; i < 2; i++) {
        const kiln_value *floats = kiln_under_optional_pair(node->in[i]);
        values[i] = floats && kiln_is_sole(node->in[i]) ? floats : node->in[i];
    }
    return merge(b, node, values, join_codes);
}

const kiln_rule kiln_calibrated_shortcut_rules[] = {{"merge-calibrated-projections", KILN_OP_BINARY,
                                                     merge_calibrated_projections,
                                                     KILN_RULE_REGROUPS},
                                                    {0}};

const kiln_rule kiln_shortcut_rules[] = {
    {"merge-projections", KILN_OP_BINARY, merge_projections, KILN_RULE_REGROUPS}, {0}};
