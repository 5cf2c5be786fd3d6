/* Layers that run in 8 bits. A portable graph spells them as float layers over dequantised
 * operands; these passes choose which run that way on a device, and give them the 8-bit primitive.
 */
#pragma once

#include "passes/rule.h"
#include "target/target.h"

/* Moves a quantize up, and a dequantize down, through the nodes that only pick elements. */
extern const kiln_rule kiln_quantize_motion_rules[];
/* For layers that still have their optional pairs. */
extern const kiln_rule kiln_calibrated_shortcut_rules[];
/* For finished 8-bit layers, in kernels that would spend an instruction on each result's scale. */
extern const kiln_rule kiln_output_scale_rules[];
/* These go first, while each quantize is still beside its dequantize. */
extern const kiln_rule kiln_zero_point_rules[];

/* Movement and max pooling, which commute with quantising a whole tensor. Such a node picks from
 * this many of its leading operands; any other node, from none. */
size_t kiln_picked_operands(const kiln_node *node);

/* Such a node that also commutes with a scale for each position of the last axis. */
bool kiln_keeps_last_axis(const kiln_node *pick);

/* A mean over windows of an image, or over all of it. */
bool kiln_is_average_pool(const kiln_node *node);

/* For dequantize(quantize(x)) whose rounding a target may skip: x. Before a matmul, the quantize
 * may have a scale for each channel, which the weights' rows make up for. */
kiln_value *kiln_under_optional_pair(const kiln_value *value);

/* A matmul's weights, with each row multiplied by its element of the FP32 `factors`. */
kiln_value *kiln_scale_rows(kiln_builder *b, kiln_value *weights, kiln_value *factors);

/* Whether the node is a conv or matmul over dequantised operands that the device has 8-bit kernels
 * for. Here and below, a NULL device stands for the one that would round the most. */
bool kiln_has_eight_bit_form(const kiln_node *node, const kiln_target *target);

/* Drops the optional pairs wherever floats are faster, conversions counted. */
void kiln_drop_unprofitable_pairs(kiln_graph *graph, const kiln_target *target);

/* The same, and the pairs that remain are optional no more. */
void kiln_settle_eight_bits(kiln_graph *graph, const kiln_target *target);

/* Drops, moves and then rewrites the layers that remain. */
void kiln_use_eight_bits(kiln_graph *graph, const kiln_target *target, const kiln_config *config);
