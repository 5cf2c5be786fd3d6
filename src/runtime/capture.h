/* Runs that the caller captures into a CUDA graph of its own. Such a graph holds the context, and
 * through it the engine, so it never outlives the memory and the kernels that it uses. */
#pragma once

#include "runtime/context.h"

/* Raises, with the capture unharmed, if the run needs the host. Else has the graph hold the
 * context. */
void kiln_join_capture(kiln_context *context, uint64_t capture);

/* Destroys the context now, or else once the graphs that hold it are gone. */
void kiln_abandon_context(kiln_context *context);

/* The driver tells of a graph's end where nothing may be freed, so that waits for this call. */
void kiln_collect_contexts(void);
