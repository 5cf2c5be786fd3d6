/* Timing the whole program, where weights are cold and neighbours overlap, as they will in use. */
#pragma once

#include "builder/tuner.h"

/* Settles near-ties between tactics, and returns how many lanes the program should have. */
int kiln_rehearse(kiln_tuner *tuner, const kiln_graph *graph);
