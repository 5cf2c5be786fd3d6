/* Kernels move narrow floats through FP32, which rewrites a NaN, and a lower precision may round
 * any float that is moved. So what is moved on its way to or from a bitcast goes as integers. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

static kiln_value *move_as(kiln_builder *b, const kiln_node *move, kiln_dtype integer) {
    kiln_value **in = KILN_NEW(kiln_scratch(), kiln_value *, move->in_count);
    for (size_t i = 0; i < move->in_count; i++)
        in[i] = move->in[i]->dtype == move->out[0]->dtype ? kiln_bitcast(b, move->in[i], integer)
                                                          : move->in[i];
    return kiln_redo(b, move, in);
}

static kiln_value *bitcast_before_move(kiln_builder *b, const kiln_node *node) {
    const kiln_node *maker = node->in[0]->producer;
    kiln_dtype to = node->out[0]->dtype;
    if (!maker || !maker->in_count || kiln_dtype_is_float(to)) return NULL;
    if (maker->op == KILN_OP_BITCAST) return kiln_cast(b, maker->in[0], to);
    bool moves = kiln_op_is_movement(maker->op) || maker->op == KILN_OP_SELECT;
    return moves ? move_as(b, maker, to) : NULL;
}

static kiln_value *bitcast_after_move(kiln_builder *b, const kiln_node *node) {
    kiln_dtype dtype = node->out[0]->dtype;
    for (size_t i = 0; kiln_dtype_is_float(dtype) && i < node->in_count; i++) {
        const kiln_node *maker = kiln_made_by(node->in[i], KILN_OP_BITCAST);
        if (maker && node->in[i]->dtype == dtype)
            return kiln_bitcast(b, move_as(b, node, maker->in[0]->dtype), dtype);
    }
    return NULL;
}

const kiln_rule kiln_bit_rules[] = {
    {"bitcast-before-move", KILN_OP_BITCAST, bitcast_before_move},
    {"bitcast-after-select", KILN_OP_SELECT, bitcast_after_move},
    {"bitcast-after-reshape", KILN_OP_RESHAPE, bitcast_after_move},
    {"bitcast-after-transpose", KILN_OP_TRANSPOSE, bitcast_after_move},
    {"bitcast-after-broadcast", KILN_OP_BROADCAST, bitcast_after_move},
    {"bitcast-after-slice", KILN_OP_SLICE, bitcast_after_move},
    {"bitcast-after-pad", KILN_OP_PAD, bitcast_after_move},
    {"bitcast-after-concat", KILN_OP_CONCAT, bitcast_after_move},
    {"bitcast-after-gather", KILN_OP_GATHER, bitcast_after_move},
    {0}};
