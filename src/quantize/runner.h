/* Runs a graph in the middle of a build, untuned and without a word to the user. */
#pragma once

#include "config/config.h"
#include "runtime/engine.h"

typedef struct {
    const kiln_graph *graph;
    kiln_context *context;
} kiln_runner;

/* It lasts as long as `arena`, and borrows the graph's names and constants. */
kiln_runner kiln_runner_start(kiln_arena *arena, const kiln_graph *graph, kiln_device *device,
                              const kiln_config *config);

/* Inputs and outputs are on the host, and the outputs last until the next run. `what` names the
 * inputs in a message. */
void kiln_runner_run(const kiln_runner *runner, const kiln_tensor *inputs, kiln_tensor *outputs,
                     const char *what);
/* As that, but a fault in the data, such as an FP16 overflow, gives false. */
bool kiln_runner_survives(const kiln_runner *runner, const kiln_tensor *inputs,
                          kiln_tensor *outputs, const char *what);
