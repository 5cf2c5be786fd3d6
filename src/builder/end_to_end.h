/* Timing the whole program, where weights are cold and neighbours overlap, as they will in use. */
#pragma once

#include "builder/tuner.h"

/* Settles near-ties between tactics, chooses which prefer shared memory to L1, and returns how many
 * streams the program should have. */
int kiln_benchmark_network(kiln_tuner *tuner, const kiln_graph *graph);
