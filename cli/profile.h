/* Time by kernel, and the forms in which it is shown. */
#pragma once

#include "cli.h"

typedef struct {
    const kiln_engine *engine;
    kiln_kernel_cost *costs; /* by kernel */
    size_t count;
    double total_us;
} cli_profile;

cli_profile cli_take_profile(kiln_engine *engine, const cli_inputs *inputs);

void cli_print_profile(const cli_profile *profile);
/* An array with an object for each kernel. */
void cli_write_profile(FILE *file, const cli_profile *profile);
/* For chrome://tracing and Perfetto. */
void cli_write_trace(FILE *file, const cli_profile *profile);
