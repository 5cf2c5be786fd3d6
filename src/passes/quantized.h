/* Layers that run in 8 bits. A portable graph spells them as float layers over dequantised
 * operands; these passes choose which run that way on a device, and give them the 8-bit primitive.
 */
#pragma once

#include "passes/rule.h"
#include "runtime/device.h"

/* Moves a quantize up, and a dequantize down, through the nodes that only pick elements. */
extern const kiln_rule kiln_quantize_motion_rules[];

/* Movement and max pooling, which commute with quantising a whole tensor. Such a node picks from
 * this many of its leading operands; any other node, from none. */
size_t kiln_picked_operands(const kiln_node *node);

/* For dequantize(quantize(x)) that a target may drop: x. */
kiln_value *kiln_under_optional_pair(const kiln_value *value);

/* Whether the node is a conv or matmul over dequantised operands that the device has 8-bit kernels
 * for. */
bool kiln_has_eight_bit_form(const kiln_node *node, const kiln_device *device);

/* Drops the optional pairs wherever floats are faster, conversions counted. */
void kiln_drop_unprofitable_pairs(kiln_graph *graph, const kiln_device *device);

/* All of the above, then the rewrite itself. */
void kiln_use_eight_bits(kiln_graph *graph, const kiln_device *device);
