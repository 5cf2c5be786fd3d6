#include "quantize/judge.h"

#include "base/dtype.h"
#include "passes/passes.h"
#include "passes/quantized.h"
#include "quantize/placement.h"

#include <math.h>

enum { MOST_CASES = 256, MOST_BYTES = 1 << 30 };

static kiln_tensor *keep(kiln_judge *judge, const kiln_tensor *tensors, size_t count) {
    kiln_tensor *kept = kiln_copy(judge->arena, tensors, count, sizeof *tensors);
    for (size_t i = 0; i < count; i++) {
        kept[i].data = kiln_copy(judge->arena, kept[i].data, kiln_tensor_bytes(&kept[i]), 1);
        judge->kept_bytes += kiln_tensor_bytes(&kept[i]);
    }
    return kept;
}

void kiln_judge_add(kiln_judge *judge, const kiln_tensor *inputs, const char *what) {
    const kiln_graph *graph = judge->graph;
    if (judge->cases.count == MOST_CASES || judge->kept_bytes > MOST_BYTES) {
        judge->passed_over++;
        return;
    }
    if (!judge->reference_arena) {
        kiln_arena *arena = judge->reference_arena = kiln_arena_create(judge->arena);
        judge->reference = kiln_runner_start(arena, graph, judge->device, judge->config);
    }
    kiln_tensor *outputs = KILN_NEW(judge->arena, kiln_tensor, graph->outputs.count);
    kiln_runner_run(&judge->reference, inputs, outputs, what);
    kiln_case kept = {keep(judge, inputs, graph->inputs.count)};
    kept.expected = keep(judge, outputs, graph->outputs.count);
    KILN_PUSH(judge->arena, &judge->cases, kept);
}

typedef struct {
    double error, signal; /* sums of squares */
} energy;

static void compare(const kiln_tensor *found, const kiln_tensor *expected, energy *total) {
    if (memcmp(found->shape, expected->shape, (size_t)found->rank * sizeof(int64_t)) != 0) {
        total->error = INFINITY;
        return;
    }
    for (int64_t i = kiln_tensor_count(found) - 1; i >= 0; i--) {
        double x = kiln_load_float(found->dtype, found->data, i);
        double y = kiln_load_float(expected->dtype, expected->data, i);
        if (isfinite(y)) total->signal += y * y;
        if (x != y && !(isnan(x) && isnan(y)))
            total->error += isfinite(x - y) ? (x - y) * (x - y) : INFINITY;
    }
}

static kiln_graph *planned_graph(kiln_arena *arena, const kiln_judge *judge,
                                 const kiln_config *config) {
    kiln_graph *graph = kiln_graph_clone(arena, judge->graph);
    kiln_graph_prune(graph);
    kiln_lower_precision(graph, config);
    kiln_place_quantization(graph, config, judge->ranges, judge->known_scales);
    kiln_graph_prune(graph);
    return graph;
}

kiln_map kiln_judge_eight_bit_layers(kiln_judge *judge, const kiln_config *config,
                                     kiln_rounding rounding) {
    kiln_arena *arena = kiln_arena_create(judge->arena);
    kiln_graph *graph = planned_graph(arena, judge, config);
    const kiln_target *target = rounding == KILN_AS_RUN_HERE ? judge->device->target : NULL;
    kiln_drop_unprofitable_pairs(graph, target);
    kiln_map names = {.arena = judge->arena};
    KILN_EACH (node, &graph->body.nodes)
        if (kiln_has_eight_bit_form(*node, target))
            KILN_EACH (source, &(*node)->origin) kiln_map_put(&names, (*source)->name, judge);
    kiln_arena_destroy(arena);
    return names;
}

kiln_verdict kiln_judge_config(kiln_judge *judge, const kiln_config *config, kiln_rounding rounding,
                               size_t most_cases) {
    if (judge->reference_arena) kiln_arena_destroy(judge->reference_arena);
    judge->reference_arena = NULL;
    kiln_arena *arena = kiln_arena_create(judge->arena);
    kiln_graph *graph = planned_graph(arena, judge, config);
    if (rounding == KILN_AS_PLANNED) {
        kiln_settle_eight_bits(graph, NULL);
        if (!kiln_device_has(judge->device, KILN_HAS_NARROW_FLOATS) &&
            config->float_type != KILN_FLOAT32)
            kiln_widen(graph, KILN_WIDEN_AND_ROUND);
    }

    kiln_runner runner =
        kiln_runner_start(kiln_arena_create(arena), graph, judge->device, judge->config);
    size_t count = graph->outputs.count;
    kiln_tensor *outputs = KILN_NEW(arena, kiln_tensor, count);
    energy *totals = KILN_NEW(arena, energy, count);
    for (size_t c = 0; c < judge->cases.count && c < most_cases; c++) {
        const kiln_case *sample = &judge->cases.items[c];
        bool ran = kiln_runner_survives(&runner, sample->inputs, outputs, "measuring accuracy");
        for (size_t i = 0; i < count; i++) {
            if (ran)
                compare(&outputs[i], &sample->expected[i], &totals[i]);
            else
                totals[i].error = INFINITY;
        }
    }
    kiln_verdict worst = {0, ""};
    for (size_t i = 0; i < count; i++) {
        double error = sqrt(totals[i].error / (totals[i].signal > 0 ? totals[i].signal : 1));
        if (!i || error > worst.error)
            worst = (kiln_verdict){error, judge->graph->outputs.items[i].name};
    }
    kiln_arena_destroy(arena);
    return worst;
}
