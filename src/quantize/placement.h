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

/* The 8-bit type that the config asks or permits for the layer, or 0. Stems, depthwise and narrow
 * layers gain no speed for their error, so they get one only if it is asked for by name. */
kiln_dtype kiln_eight_bit_type(const kiln_config *config, const kiln_node *product);

/* How far below zero an element can be, as after ReLU or GELU; infinite if nothing bounds it. The
 * codes that it cannot reach go to finer steps. */
double kiln_depth_below_zero(const kiln_value *value);

/* Weights stay floats, each filter with a scale of its own. Layers with no range are left alone. */
void kiln_place_quantization(kiln_graph *graph, const kiln_config *config,
                             const kiln_ranges *ranges);
