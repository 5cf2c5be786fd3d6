/* Portable graph to program: specialise, schedule, tune and assemble. */
#pragma once

#include "config/config.h"
#include "runtime/device.h"

/* The program borrows the graph's dimensions and constants. A group whose key is among the layers
 * of `earlier`, which may be NULL, takes that tactic untimed, and that program's code. */
kiln_program *kiln_compile(kiln_arena *arena, const kiln_graph *graph, kiln_device *device,
                           const kiln_config *config, const kiln_program *earlier);
/* The same for a card that is not present, so that the cost model makes every choice. */
kiln_program *kiln_cross_compile(kiln_arena *arena, const kiln_graph *graph,
                                 const kiln_target *target, const kiln_config *config,
                                 const kiln_program *earlier);
