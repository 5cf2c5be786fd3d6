#include "quantize/calibrate.h"

#include "base/os.h"
#include "passes/floors.h"
#include "quantize/gains.h"
#include "quantize/histogram.h"
#include "quantize/moments.h"
#include "quantize/outliers.h"
#include "quantize/placement.h"
#include "quantize/runner.h"

struct kiln_calibration {
    kiln_values tensors;
    kiln_runner runner;
    int threads;
    kiln_tensor *results;
    kiln_histogram *histograms;
    kiln_gains *gains;
    kiln_channel_peaks *peaks;
    kiln_moment_sums *moments;
    const char *what;

    kiln_calibration_method method;
    double percentile, *ranges;
};

kiln_values kiln_tensors_to_calibrate(kiln_arena *arena, kiln_graph *graph) {
    kiln_values tensors = {0};
    kiln_map seen = {.arena = arena};
    kiln_eight_bit_layers candidates = kiln_find_eight_bit_layers(arena, graph);
    KILN_EACH (c, &candidates) {
        kiln_value *read[] = {c->product->in[0], c->residual, c->averaged};
        for (size_t i = 0; i < KILN_COUNT(read); i++) {
            if (!read[i]) continue;
            const kiln_value *namesake = read[i]->name ? kiln_map_get(&seen, read[i]->name) : NULL;
            if (namesake == read[i]) continue;
            if (!read[i]->name || namesake)
                read[i]->name = kiln_format(graph->arena, "(Unnamed tensor %zu)", tensors.count);
            kiln_map_put(&seen, read[i]->name, read[i]);
            KILN_PUSH(arena, &tensors, read[i]);
        }
    }
    return tensors;
}

/* The graph with the tensors as its outputs, to be cloned. */
static kiln_graph *with_outputs(kiln_arena *arena, const kiln_graph *graph, kiln_values tensors) {
    kiln_graph shown = *graph;
    shown.body.results = tensors;
    shown.outputs = (__typeof__(shown.outputs)){0};
    KILN_EACH (tensor, &tensors)
        KILN_PUSH(arena, &shown.outputs, {kiln_format(arena, "%s (calibrated)", (*tensor)->name)});
    return kiln_copy(arena, &shown, 1, sizeof shown);
}

static void begin_channels(kiln_calibration *c, kiln_arena *arena, const kiln_graph *graph) {
    c->peaks = KILN_NEW(arena, kiln_channel_peaks, c->tensors.count);
    c->moments = KILN_NEW(arena, kiln_moment_sums, c->tensors.count);
    c->gains = kiln_find_gains(arena, graph);
    kiln_eight_bit_layers candidates = kiln_find_eight_bit_layers(arena, graph);
    for (size_t i = 0; i < c->tensors.count; i++) {
        const kiln_value *x = c->tensors.items[i];
        if (kiln_may_gain(c->gains, x))
            c->peaks[i] = kiln_peaks_begin(arena, 1, kiln_dim_usual(x->shape.dim[1]));
        KILN_EACH (reader, &candidates) {
            if (reader->product->in[0] != x) continue;
            if (!c->moments[i].channels) c->moments[i] = kiln_moments_begin(arena, reader->product);
            if (!c->peaks[i].channels)
                c->peaks[i] = kiln_peaks_begin(arena, x->shape.rank - 1,
                                               kiln_channels_to_balance(reader->product));
        }
    }
}

kiln_calibration *kiln_calibration_begin(kiln_arena *arena, const kiln_graph *graph,
                                         kiln_values tensors, kiln_device *device,
                                         const kiln_config *config) {
    kiln_calibration *c = KILN_NEW(arena, kiln_calibration, 1);
    c->tensors = tensors;
    c->threads = device->threads;
    const kiln_graph *shown = tensors.count ? with_outputs(arena, graph, tensors) : graph;
    c->results = KILN_NEW(arena, kiln_tensor, shown->outputs.count);
    c->histograms = KILN_NEW(arena, kiln_histogram, tensors.count);
    begin_channels(c, arena, graph);
    c->ranges = KILN_NEW(arena, double, tensors.count);
    c->runner = kiln_runner_start(arena, shown, device, config);
    return c;
}

static void count_tensor(void *user, size_t index) {
    kiln_calibration *c = user;
    if (!kiln_histogram_add(&c->histograms[index], &c->results[index]))
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "%s makes tensor \"%s\" infinite or NaN in FP32; check how the samples are scaled",
            c->what, c->tensors.items[index]->name);
    kiln_peaks_add(&c->peaks[index], &c->results[index]);
    kiln_moments_add(&c->moments[index], &c->results[index]);
}

void kiln_calibration_add(kiln_calibration *c, const kiln_tensor *inputs, const char *what) {
    c->what = what;
    kiln_runner_run(&c->runner, inputs, c->results, what);
    kiln_parallel(c->threads, c->tensors.count, count_tensor, c);
}

static void choose_range(void *user, size_t index) {
    kiln_calibration *c = user;
    int levels = kiln_depth_below_zero(c->tensors.items[index]) < 1 ? 255 : 127;
    c->ranges[index] =
        kiln_histogram_range(&c->histograms[index], c->method, c->percentile, levels);
}

void kiln_calibration_finish(kiln_calibration *c, kiln_calibration_method method, double percentile,
                             kiln_ranges *ranges) {
    c->method = method;
    c->percentile = percentile;
    kiln_parallel(c->threads, c->tensors.count, choose_range, c);
    for (size_t i = 0; i < c->tensors.count; i++)
        kiln_set_range(ranges, c->tensors.items[i]->name, c->ranges[i]);
    for (size_t i = 0; i < c->tensors.count; i++) {
        const kiln_value *x = c->tensors.items[i];
        if (kiln_may_gain(c->gains, x))
            kiln_record_small_channels(ranges, x->name, &c->peaks[i]);
        else
            kiln_record_outliers(ranges, x->name, &c->peaks[i]);
        kiln_record_moments(ranges, x->name, &c->moments[i]);
    }
}
