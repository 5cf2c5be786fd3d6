/* Ending a run early. */
#pragma once

#include "runtime/context.h"

/* Raises KILN_ERROR_CANCELLED if the run is to stop. It reads the clock, so call it only between
 * pieces of work that are worth that. */
void kiln_stop_if_asked(kiln_context *context);
