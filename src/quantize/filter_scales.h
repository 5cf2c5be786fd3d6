/* The scale of each filter of an 8-bit layer.
 *
 * The rounding errors of a filter's weights, times the means of its inputs, shift all its results
 * alike, and no pooling averages that out. Scales that differ by a percent round differently, so of
 * a few such each filter takes the one with the least expected error. That does the work of bias
 * correction, and leaves the weights exact for a device that keeps the layer in floats. */
#pragma once

#include "graph/build.h"
#include "quantize/moments.h"

/* The axis of the product's weights that counts its filters. */
int kiln_filter_axis(const kiln_node *product);

/* The scale that takes `range` to the code `levels`. */
float kiln_scale_for(double range, double levels);

typedef struct {
    const kiln_node *product;
    const kiln_value *weights; /* the product's, which may have been multiplied by channel */
    const kiln_moment *inputs; /* as those weights meet them; without any, nothing is tried */
    kiln_dtype dtype;
} kiln_filters;

/* A constant that broadcasts against the weights. `known` keeps what was found, for the next build
 * with the same weights. */
kiln_value *kiln_filter_scales(kiln_builder *b, const kiln_filters *filters, kiln_map *known,
                               int threads);
