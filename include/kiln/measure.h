/* Timing an engine, on any device, with the inputs that its contexts hold. */
#ifndef KILN_MEASURE_H
#define KILN_MEASURE_H

#include "kiln/engine.h"

typedef struct {
    size_t struct_size; /* sizeof(kiln_bench_options) */
    double warmup_ms;   /* runs that start earlier are not reported */
    double duration_ms; /* each context runs for this long after that, and `min_runs` times */
    int64_t min_runs;
    int32_t transfers; /* whether each run copies inputs in and outputs back, by pinned memory */
} kiln_bench_options;

/* One run, in milliseconds from the start of the benchmark. The first two times are the host's and
 * the rest the device's. Inputs are copied until `compute_start`, outputs from `compute_end`. */
typedef struct {
    int64_t context; /* its index */
    double enqueue_start, enqueue_end;
    double start, compute_start, compute_end, end;
} kiln_sample;

typedef void kiln_sample_fn(void *user, const kiln_sample *sample);

/* Runs the contexts side by side, each back to back on its own stream. Afterwards it reports every
 * run in order of starting, on the calling thread. */
KILN_API kiln_status kiln_bench(kiln_context *const *contexts, size_t count,
                                const kiln_bench_options *options, kiln_sample_fn *report,
                                void *user, kiln_error *error);

/* A kernel's share of one run. */
typedef struct {
    double microseconds;
    int64_t calls; /* 0 in a branch not taken, and more than 1 in a loop */
    double flops, bytes;
} kiln_kernel_cost;

/* Times each kernel by itself, and fills costs[i] for kiln_engine_kernel(engine, i), i < count. */
KILN_API kiln_status kiln_context_profile(kiln_context *context, kiln_kernel_cost *costs,
                                          size_t count, kiln_error *error);

#endif
