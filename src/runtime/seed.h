/* The value of the graph's `seed` primitive, which kernels read from the device's memory. */
#pragma once

#include "runtime/context.h"

/* These do nothing if the program draws no noise. A new context's seed is zero. */
void kiln_create_seed(kiln_context *context);
void kiln_clear_seed(kiln_context *context);
/* In a capture, each replay draws its own. */
void kiln_draw_seed(kiln_context *context);
