/* The operators that ONNX Runtime's optimiser turns to channels-last. Layout is the scheduler's
 * affair, so the transposes around each cancel or cost nothing. */
#include "lower/operators/operators.h"

kiln_value *kiln_with_channels_first(kiln_call *c, const char *type, kiln_operand_list in) {
    kiln_value **operands = kiln_copy(c->arena, in.items, in.count, sizeof(kiln_value *));
    int last = kiln_input_of_rank(c, 0, 3, KILN_MAX_RANK)->shape.rank - 1;
    operands[0] = kiln_move_axis(c->b, operands[0], last, 1);
    kiln_value *y = kiln_delegate(c, type, (kiln_operand_list){in.count, operands},
                                  ATTRIBUTES(WITH_INTS("channels_last", 0)));
    return kiln_move_axis(c->b, y, 1, last);
}

static kiln_value *lower_pool(kiln_call *c) {
    const char *type = c->variant ? "MaxPool" : c->layer->type;
    return kiln_with_channels_first(c, type, OPERANDS(kiln_input(c, 0)));
}

static kiln_value *lower_qlinear_conv(kiln_call *c) {
    kiln_operand_list in = kiln_inputs_with(c, kiln_input(c, 0));
    return kiln_int_attribute(c, "channels_last", 0)
               ? kiln_with_channels_first(c, "QLinearConv", in)
               : kiln_delegate(c, "QLinearConv", in, NO_ATTRIBUTES);
}

static kiln_value *channels_first(kiln_call *c, size_t index) {
    if (!kiln_optional_input(c, index)) return NULL;
    kiln_value *x = kiln_input_of_rank(c, index, 3, KILN_MAX_RANK);
    return kiln_move_axis(c->b, x, x->shape.rank - 1, 1);
}

/* Only NhwcConv has its weights channels-last too. */
static kiln_value *lower_conv(kiln_call *c) {
    kiln_value *w = c->variant ? channels_first(c, 1) : kiln_input(c, 1),
               *sum = channels_first(c, 3);
    return kiln_with_channels_first(c, "com.microsoft.FusedConv",
                                    OPERANDS(kiln_input(c, 0), w, kiln_optional_input(c, 2), sum));
}

static kiln_value *lower_group_norm(kiln_call *c) {
    enum { INPUT, SCALE, SHIFT, SKIP, BIAS };
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, INPUT, 3, KILN_MAX_RANK);
    int rank = x->shape.rank, axis = kiln_int_attribute(c, "channels_last", 1) ? rank - 1 : 1;
    if (c->variant) {
        kiln_value *skip = kiln_input(c, SKIP), *bias = kiln_optional_input(c, BIAS);
        while (skip->shape.rank && skip->shape.rank < rank)
            skip = kiln_unsqueeze(b, skip, axis == 1 ? skip->shape.rank : 1);
        x = add(b, x, skip);
        c->out[1].tensor = x = bias ? add(b, x, kiln_along(b, bias, axis, rank)) : x;
    }
    kiln_value *y = kiln_delegate(
        c, "GroupNormalization",
        OPERANDS(kiln_move_axis(b, x, axis, 1), kiln_input(c, SCALE), kiln_input(c, SHIFT)),
        ATTRIBUTES(WITH_INTS("num_groups", kiln_count_attribute(c, "groups", 0))));
    if (kiln_int_attribute(c, "activation", 0)) y = kiln_unary(b, KILN_SILU, y);
    return kiln_move_axis(b, y, 1, axis);
}

const kiln_operator kiln_channels_last_operators[] = {
    {"com.microsoft.GroupNorm", lower_group_norm, false},
    {"com.microsoft.NhwcConv", lower_conv, true},
    {"com.microsoft.NhwcFusedConv", lower_conv, false},
    {"com.microsoft.NhwcMaxPool", lower_pool, true},
    {"com.microsoft.QLinearConv", lower_qlinear_conv},
    {"com.microsoft.SkipGroupNorm", lower_group_norm, true},
    {"com.ms.internal.nhwc.AveragePool", lower_pool},
    {"com.ms.internal.nhwc.GlobalAveragePool", lower_pool},
    {"com.ms.internal.nhwc.MaxPool", lower_pool},
    {0},
};
