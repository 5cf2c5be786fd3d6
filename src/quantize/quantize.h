/* The part of a build that may need data: calibration, 8-bit layers and the accuracy guard. */
#pragma once

#include "config/config.h"
#include "runtime/device.h"

/* kiln_optimize, with what the config asks for beyond it. Samples run on `device`. Returns whether
 * ranges were invented. */
bool kiln_optimize_with_samples(kiln_graph *graph, const kiln_config *config, kiln_device *device);
