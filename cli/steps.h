/* Runs of an engine that has state, in one session. */
#pragma once

#include "cli.h"

/* Runs once or, if `is_stacked`, once for each item along the first axis of the inputs. An input
 * that is state gives its first value. Returns each output, stacked likewise, or for one that is
 * state its last value. */
kiln_tensor *cli_run_session(kiln_engine *engine, const cli_inputs *inputs, bool is_stacked);
