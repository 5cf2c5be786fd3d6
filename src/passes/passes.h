/* Rewrites of the graph. */
#pragma once

#include "builder/options.h"
#include "runtime/device.h"

/* The passes that know no target: simplify, recognise, fold and merge, then lower the precision.
 * Their result is what a plan's portable section holds. */
void kiln_optimize(kiln_graph *graph, const kiln_config *config);

/* Rewrites a clone of that result for one device. Makes no large constant. */
void kiln_specialize(kiln_graph *graph, const kiln_device *device);
