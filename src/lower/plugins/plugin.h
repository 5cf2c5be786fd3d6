/* Layers that a plugin supplies. */
#pragma once

#include "config/config.h"
#include "lower/call.h"

/* The config's plugin for the layer, else the stock one, else NULL. The domain plays no part. */
const kiln_operator *kiln_plugin_operator(kiln_arena *arena, const kiln_config *config,
                                          const kiln_network_layer *layer);
