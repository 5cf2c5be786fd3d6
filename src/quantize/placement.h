/* Where a calibrated graph gets its quantize and dequantize nodes. */
#pragma once

#include "quantize/ranges.h"

/* A conv or matmul with constant weights, the residual that its epilogue adds, if any, and the
 * epilogue's result if an average pool reads it. */
typedef struct {
    const kiln_node *product, *sum;
    kiln_value *residual, *averaged;
} kiln_eight_bit_layer;
typedef KILN_LIST(kiln_eight_bit_layer) kiln_eight_bit_layers;

/* Those outside any branch or loop, in order. */
kiln_eight_bit_layers kiln_find_eight_bit_layers(kiln_arena *arena, const kiln_graph *graph);

/* A product's multiply-adds, or another node's results, at the usual sizes. */
double kiln_work_of(const kiln_node *node);

/* Weights stay floats, each filter with a scale of its own. Layers with no range are left alone.
 * Builds of one graph share `known_scales`, which starts empty. */
void kiln_place_quantization(kiln_graph *graph, const kiln_config *config,
                             const kiln_ranges *ranges, kiln_map *known_scales);
