/* The errors that kernels find in the data. */
#pragma once

#include "runtime/context.h"

void kiln_create_fault_records(kiln_context *context);

/* If a kernel has reported a fault, waits for the frame's stream, clears the records and raises the
 * first. `is_earlier` says that it belongs to a run which has already returned. */
void kiln_raise_any_fault(kiln_context *context, bool is_earlier);

/* For measurements, whose data is often invented. The work must have been waited for. */
void kiln_forget_faults(kiln_context *context);
