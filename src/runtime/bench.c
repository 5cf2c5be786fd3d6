/* Whole runs, back to back. */
#include "kiln/measure.h"
#include "runtime/faults.h"
#include "runtime/stop.h"

#include <stdlib.h>

enum { IN_FLIGHT = 3 }; /* runs queued ahead, so that the device never waits for the host */

typedef enum { START, COMPUTE_START, COMPUTE_END, END, MARKS } mark;

typedef struct {
    kiln_sample sample;
    void *events[MARKS];
    double host_ms[MARKS]; /* on a device without events */
} flight;

typedef struct {
    kiln_context *context;
    kiln_bench_options options;
    kiln_arena *arena;
    double origin; /* seconds on the host's clock */
    void *origin_event;
    double origin_event_ms;
    flight flights[IN_FLIGHT];
    KILN_LIST(kiln_sample) samples;
} runner;

static double now_ms(const runner *self) { return 1000 * (kiln_seconds() - self->origin); }

static void set_mark(const runner *self, flight *run, mark which) {
    kiln_device *device = self->context->device;
    if (!self->origin_event)
        run->host_ms[which] = now_ms(self);
    else
        device->ops->record(device, run->events[which], self->context->frame.stream);
}

static void take_off(const runner *self, flight *run) {
    kiln_context *context = self->context;
    kiln_stop_if_asked(context);
    run->sample.enqueue_start = now_ms(self);
    if (self->options.transfers) {
        set_mark(self, run, START);
        kiln_resend_inputs(context);
    }
    memcpy(context->symbols, context->placement->symbols, context->symbol_count * sizeof(int64_t));
    set_mark(self, run, COMPUTE_START);
    kiln_run_steps(context);
    set_mark(self, run, COMPUTE_END);
    if (self->options.transfers) {
        kiln_fetch_outputs(context);
        set_mark(self, run, END);
    }
    run->sample.enqueue_end = now_ms(self);
}

/* Measured from the run's own first mark, as the driver's single precision is coarse further off.
 */
static void land(runner *self, flight *run) {
    kiln_device *device = self->context->device;
    mark first = self->options.transfers ? START : COMPUTE_START;
    mark last = self->options.transfers ? END : COMPUTE_END;
    double *ms = run->host_ms;
    for (mark which = first; self->origin_event && which <= last; which++)
        ms[which] =
            which == first
                ? self->origin_event_ms +
                      device->ops->elapsed(device, self->origin_event, run->events[first])
                : ms[first] + device->ops->elapsed(device, run->events[first], run->events[which]);
    run->sample.start = ms[first];
    run->sample.compute_start = ms[COMPUTE_START];
    run->sample.compute_end = ms[COMPUTE_END];
    run->sample.end = ms[last];
    if (run->sample.enqueue_start >= self->options.warmup_ms)
        KILN_PUSH(self->arena, &self->samples, run->sample);
}

static void keep_running(void *user, size_t index) {
    runner *self = (runner *)user + index;
    kiln_device *device = self->context->device;
    device->ops->enter(device, kiln_scratch());
    if (self->origin_event) {
        device->ops->record(device, self->origin_event, self->context->frame.stream);
        device->ops->elapsed(device, NULL, self->origin_event);
        self->origin_event_ms = now_ms(self);
    }
    const kiln_bench_options *options = &self->options;
    int64_t started = 0, landed = 0, counted = 0;
    while (counted < options->min_runs || !counted ||
           now_ms(self) < options->warmup_ms + options->duration_ms) {
        if (started - landed == IN_FLIGHT) land(self, &self->flights[landed++ % IN_FLIGHT]);
        flight *run = &self->flights[started++ % IN_FLIGHT];
        run->sample.context = (int64_t)index;
        take_off(self, run);
        counted += run->sample.enqueue_start >= options->warmup_ms;
    }
    while (landed < started) land(self, &self->flights[landed++ % IN_FLIGHT]);
    kiln_fetch_outputs(self->context);
    kiln_deliver_outputs(self->context);
    kiln_forget_faults(self->context);
}

/* Untimed runs allocate the memory and, on a GPU, make the graphs. */
static void get_ready(runner *self) {
    kiln_context *context = self->context;
    kiln_device *device = context->device;
    kiln_arena *visit = kiln_arena_create(kiln_scratch());
    device->ops->enter(device, visit);
    context->frame.stream = context->own_stream;
    for (int turn = 0; turn < (kiln_device_has(device, KILN_HAS_STREAMS) ? 2 : 1); turn++) {
        kiln_begin_run(context);
        kiln_run_steps(context);
        kiln_fetch_outputs(context);
        kiln_deliver_outputs(context);
    }
    if (device->ops->create_event) {
        self->origin_event = device->ops->create_event(device, self->arena);
        for (int i = 0; i < IN_FLIGHT * MARKS; i++)
            self->flights[i / MARKS].events[i % MARKS] =
                device->ops->create_event(device, self->arena);
    }
    kiln_arena_destroy(visit);
}

static int earliest_first(const void *a, const void *b) {
    double left = ((const kiln_sample *)a)->start, right = ((const kiln_sample *)b)->start;
    return (left > right) - (left < right);
}

kiln_status kiln_bench(kiln_context *const *contexts, size_t count,
                       const kiln_bench_options *options, kiln_sample_fn *report, void *user,
                       kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(contexts);
    KILN_REQUIRE(options);
    KILN_REQUIRE(report);
    runner *runners = KILN_NEW(kiln_scratch(), runner, count);
    for (size_t i = 0; i < count; i++) {
        KILN_REQUIRE(contexts[i]);
        runners[i] = (runner){contexts[i], .arena = kiln_arena_create(kiln_scratch())};
        memcpy(&runners[i].options, options,
               options->struct_size < sizeof *options ? options->struct_size : sizeof *options);
        get_ready(&runners[i]);
    }
    double origin = kiln_seconds();
    for (size_t i = 0; i < count; i++) runners[i].origin = origin;
    kiln_parallel((int)count, count, keep_running, runners);

    KILN_LIST(kiln_sample) all = {0};
    for (size_t i = 0; i < count; i++)
        KILN_EACH (sample, &runners[i].samples) KILN_PUSH(kiln_scratch(), &all, *sample);
    if (all.count) qsort(all.items, all.count, sizeof(kiln_sample), earliest_first);
    KILN_EACH (sample, &all) report(user, sample);
    return kiln_guard_leave();
}
