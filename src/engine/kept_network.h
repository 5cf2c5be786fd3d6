/* The network that a refittable plan keeps, so that its weights can be changed by name. */
#pragma once

#include "config/config.h"
#include "network/network.h"
#include "runtime/engine.h"

/* Also keeps the options that a refit cannot read from the plan. */
void kiln_keep_network(kiln_engine *engine, const kiln_network *network, const kiln_config *config);

/* Gives a refit's config those options, where it has none of its own. */
void kiln_recall_options(const kiln_engine *earlier, kiln_config *config);
