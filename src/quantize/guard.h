/* The accuracy guard: raises the precision of as little as it can to meet the config's tolerance.
 */
#pragma once

#include "quantize/judge.h"

/* Returns the config with a precision added for each raised layer. The report goes to the log and
 * to the metadata of `graph`, which is the judge's. */
kiln_config kiln_guard_accuracy(kiln_judge *judge, kiln_graph *graph, const kiln_config *config);
