/* Plans to engines. */
#pragma once

#include "config/config.h"
#include "plan/plan.h"

/* Refuses a plan that is good only for timing, unless that is all that the config asks for. */
void kiln_demand_real_results(const kiln_plan *plan, const kiln_config *config, const char *name);
