/* Building a network again with new weights. */
#pragma once

#include "config/config.h"
#include "runtime/engine.h"

/* `given`, with the precision, shapes, fixed inputs, targets and device that `earlier` has. */
kiln_config kiln_refit_config(const kiln_engine *earlier, const kiln_config *given);

/* Raises unless the graphs came from the same layers. */
void kiln_check_same_network(const kiln_graph *earlier, const kiln_graph *graph);
