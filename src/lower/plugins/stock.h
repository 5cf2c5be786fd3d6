/* The plugins that TensorRT, mmdeploy and mmcv ship, lowered to primitives like any operator. */
#pragma once

#include "lower/operators/operators.h"

/* A row's type has a domain only where the bare name could be somebody else's. */
#define KILN_STOCK_FAMILIES(X)                                                                     \
    X(attention) X(layers) X(nms) X(pillars) X(quantization) X(regions) X(selection)

#define KILN_DECLARE_STOCK(name) extern const kiln_operator kiln_stock_##name[];
KILN_STOCK_FAMILIES(KILN_DECLARE_STOCK)

const kiln_operator *kiln_stock_plugin(kiln_arena *arena, const kiln_network_layer *layer);

/* Weights that a plugin takes as a field, flat and of that type; NULL if absent and optional. */
kiln_value *kiln_weights_field(kiln_call *c, const char *name, kiln_dtype dtype, bool required);
/* A field of at least `count` floats. */
const float *kiln_floats_field(kiln_call *c, const char *name, size_t count);
