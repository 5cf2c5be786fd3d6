/* Calling plugins' tables from a run. */
#pragma once

#include "runtime/context.h"

/* Finds the table for each launch that names a plugin, or raises with what is missing. */
void kiln_bind_plugins(kiln_engine *engine, const kiln_config *config);

/* The first plugin of the graph that is CUDA source, or NULL. */
const char *kiln_first_source_plugin(const kiln_graph *graph);

/* Gives the context its plugins' states, which die with it. */
void kiln_create_plugin_states(kiln_context *context);

void kiln_call_plugin(kiln_context *context, uint32_t launch_index);
