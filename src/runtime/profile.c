/* Time by kernel. The CPU's are timed where they stand in a run. On a GPU a marker between two
 * kernels costs as much as a small one, so each is timed as a train of itself. */
#include "kiln/measure.h"
#include "runtime/faults.h"
#include "runtime/stop.h"

#include <stdlib.h>

enum { GPU_TRAIN = 20, GPU_RUNS = 3, CPU_RUNS = 7 };

typedef struct {
    kiln_kernel_cost *costs; /* by layer, for one run */
    double *launch_us;       /* by launch, on a GPU; 0 until it is timed */
} profiler;

static double time_plugin(kiln_context *context, uint32_t index) {
    context->device->ops->wait(context->device, context->frame.stream);
    double start = kiln_seconds();
    kiln_run_launches(context, index, 1);
    context->device->ops->wait(context->device, context->frame.stream);
    return 1e6 * (kiln_seconds() - start);
}

static double time_launch(profiler *self, kiln_context *context, uint32_t index) {
    const kiln_device_ops *ops = context->device->ops;
    if (context->plugins && context->plugins[index]) return time_plugin(context, index);
    if (!kiln_device_has(context->device, KILN_HAS_STREAMS))
        return ops->time(context->queue, &context->frame, index, 1, 1);
    if (self->launch_us[index] > 0)
        ops->run(context->queue, &context->frame, index, 1);
    else
        self->launch_us[index] = ops->time(context->queue, &context->frame, index, 1, GPU_TRAIN);
    return self->launch_us[index];
}

static double amount(kiln_dim dim, const kiln_context *context) {
    return dim ? (double)kiln_dim_eval(dim, context->symbols) : 0;
}

/* A train finds its data in the cache, and a run may not. What a run takes beyond the trains is
 * shared out by the bytes that each kernel moves. */
static void add_cache_misses(const profiler *self, kiln_context *context) {
    const kiln_program *program = context->engine->program;
    double excess = context->device->ops->time(context->queue, &context->frame, 0,
                                               (uint32_t)program->launches.count, GPU_RUNS);
    double bytes = 0;
    for (size_t i = 0; i < program->layers.count; i++) {
        excess -= self->costs[i].microseconds;
        bytes += self->costs[i].bytes;
    }
    for (size_t i = 0; i < program->layers.count && excess > 0 && bytes > 0; i++)
        self->costs[i].microseconds += excess * self->costs[i].bytes / bytes;
}

static void profile_segment(void *user, kiln_context *context, uint32_t first, uint32_t count) {
    profiler *self = user;
    const kiln_program *program = context->engine->program;
    const kiln_kernel_cost *previous = NULL;
    for (uint32_t index = first; index < first + count; index++) {
        const kiln_launch *launch = &program->launches.items[index];
        if (launch->when && !kiln_dim_eval(launch->when, context->symbols)) continue;
        kiln_stop_if_asked(context);
        kiln_kernel_cost *cost = &self->costs[launch->layer];
        cost->microseconds += time_launch(self, context, index);
        if (cost == previous) continue;
        previous = cost;
        cost->calls++;
        cost->flops += amount(program->layers.items[launch->layer].flops, context);
        cost->bytes += amount(program->layers.items[launch->layer].bytes, context);
    }
    /* Only a whole program can be repeated: a part may write over what it was given. */
    if (kiln_device_has(context->device, KILN_HAS_STREAMS) && !context->plugins &&
        program->steps.count == 1)
        add_cache_misses(self, context);
}

static void unhook(void *context) { ((kiln_context *)context)->run_segment = NULL; }

static void run_once(kiln_context *context) {
    kiln_begin_run(context);
    kiln_run_steps(context);
    kiln_fetch_outputs(context);
    kiln_deliver_outputs(context);
    kiln_forget_faults(context);
}

static int by_time(const void *first, const void *second) {
    const kiln_kernel_cost *a = first, *b = second;
    return (a->microseconds > b->microseconds) - (a->microseconds < b->microseconds);
}

static kiln_kernel_cost median_cost(const kiln_kernel_cost *samples, size_t runs, size_t pitch) {
    kiln_kernel_cost sorted[CPU_RUNS];
    for (size_t run = 0; run < runs; run++) sorted[run] = samples[run * pitch];
    qsort(sorted, runs, sizeof *sorted, by_time);
    return sorted[runs / 2];
}

kiln_status kiln_context_profile(kiln_context *context, kiln_kernel_cost *costs, size_t count,
                                 kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    if (count) KILN_REQUIRE(costs);
    const kiln_program *program = context->engine->program;
    context->device->ops->enter(context->device, kiln_scratch());
    context->frame.stream = context->own_stream;
    profiler self = {.launch_us = KILN_NEW(kiln_scratch(), double, program->launches.count)};
    kiln_arena_defer(kiln_scratch(), unhook, context);
    context->run_segment = profile_segment;
    context->run_segment_user = &self;
    size_t runs = kiln_device_has(context->device, KILN_HAS_STREAMS) ? 1 : CPU_RUNS,
           layers = program->layers.count;
    kiln_kernel_cost *samples = KILN_NEW(kiln_scratch(), kiln_kernel_cost, runs * layers);
    for (size_t run = 0; run < runs; run++) {
        self.costs = samples + run * layers;
        run_once(context);
    }
    for (size_t i = 0; i < count; i++)
        costs[i] = i < layers ? median_cost(samples + i, runs, layers) : (kiln_kernel_cost){0};
    /* A launch that works in place has been repeated, so the outputs need an honest run. */
    unhook(context);
    if (kiln_device_has(context->device, KILN_HAS_STREAMS)) run_once(context);
    return kiln_guard_leave();
}
