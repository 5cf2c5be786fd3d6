/* Decides which FP32 nodes can move to a 16-bit type. */
#pragma once

#include "config/config.h"
#include "graph/graph.h"

/* By node id: the type that the node's FP32 operands and results should have. */
const kiln_dtype *kiln_choose_float_types(kiln_arena *arena, const kiln_graph *graph,
                                          const kiln_config *config);

/* Whether the operand has the node's float type, rather than one of its own. */
bool kiln_operand_shares_type(const kiln_node *node, size_t index);
