/* Network to graph. */
#pragma once

#include "config/config.h"
#include "graph/graph.h"
#include "kiln/network.h"

/* Applies the config's shapes and fixed inputs. The graph keeps the network's weights alive. */
kiln_graph *kiln_lower(kiln_arena *arena, const kiln_network *network, const kiln_config *config);
