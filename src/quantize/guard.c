/* Each layer is lowered alone to see what it costs. Layers are then raised in order of error for
 * their work, as few as a bisection finds enough, and those that prove needless are lowered again.
 */
#include "quantize/guard.h"

#include "passes/match.h"
#include "passes/passes.h"
#include "quantize/placement.h"

#include <math.h>
#include <stdlib.h>

enum { CASES_FOR_RANKING = 4, IDLE_DISCOUNT = 1000 };

/* Tuned kernels sum in another order, which moves a network's 8-bit error by a few percent. */
static const double aimed_share = 0.95;

/* What is raised as one: a product or other kernel, with the small nodes that follow it. */
typedef struct {
    KILN_LIST(const char *) names; /* of the user's layers */
    size_t place;
    double work, error_alone, merit;
    bool overflows;    /* beside the other lowered layers, if not alone */
    bool raised, idle; /* an idle layer gains nothing from 8 bits on this device */
} layer;

/* One step down in precision: from FP32 to 16 bits, or from floats to 8 bits. */
typedef struct {
    KILN_LIST(layer) layers;
    kiln_dtype low, high;
} step;

typedef struct {
    kiln_judge *judge;
    const kiln_config *config;
    step half, eight;
    int64_t trials, expected_trials;
} guard;

static double work_of(const kiln_node *node) {
    double results = (double)kiln_usual_count(&node->out[0]->shape);
    if (node->op != KILN_OP_CONV && node->op != KILN_OP_MATMUL) return results;
    const kiln_shape *w = &node->in[1]->shape;
    if (node->op == KILN_OP_MATMUL) return results * (double)kiln_dim_usual(w->dim[w->rank - 2]);
    return results * (double)kiln_usual_count(w) / fmax(1, (double)kiln_dim_usual(w->dim[0]));
}

static bool can_be_raised(const guard *g, const kiln_node *node) {
    return node->out_count && node->origin.count && !kiln_pinned_precision(g->config, node->origin);
}

static void add_name(kiln_arena *arena, layer *l, const kiln_node *node) {
    const char *name = node->origin.items[0]->name;
    if (!l->names.count || l->names.items[l->names.count - 1] != name)
        KILN_PUSH(arena, &l->names, name);
}

/* `layer_of` counts from 1, by value. */
static void find_half_layers(guard *g, const kiln_region *region, size_t *layer_of) {
    kiln_arena *arena = g->judge->arena;
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        for (int r = 0; r < 2 && node->regions[r]; r++)
            find_half_layers(g, node->regions[r], layer_of);
        if (!can_be_raised(g, node) || node->regions[0] || node->out[0]->dtype != KILN_FLOAT32)
            continue;
        size_t own = 0;
        if (kiln_op_is_pointwise(node->op) || kiln_op_is_movement(node->op))
            for (size_t i = 0; i < node->in_count; i++)
                if (layer_of[node->in[i]->id] > own) own = layer_of[node->in[i]->id];
        if (!own) {
            KILN_PUSH(arena, &g->half.layers,
                      {.place = g->half.layers.count, .work = work_of(node)});
            own = g->half.layers.count;
        }
        layer_of[node->out[0]->id] = own;
        add_name(arena, &g->half.layers.items[own - 1], node);
    }
}

static void find_eight_bit_layers(guard *g) {
    kiln_arena *arena = g->judge->arena;
    kiln_eight_bit_layers candidates = kiln_find_eight_bit_layers(arena, g->judge->graph);
    kiln_map planned = kiln_judge_eight_bit_layers(g->judge, g->config, KILN_AS_PLANNED);
    kiln_map used = kiln_judge_eight_bit_layers(g->judge, g->config, KILN_AS_RUN_HERE);
    KILN_EACH (c, &candidates) {
        if (!can_be_raised(g, c->product)) continue;
        layer found = {.place = g->eight.layers.count, .work = work_of(c->product)};
        add_name(arena, &found, c->product);
        found.idle = !kiln_map_get(&used, found.names.items[0]);
        if (kiln_map_get(&planned, found.names.items[0])) KILN_PUSH(arena, &g->eight.layers, found);
    }
}

static void pin(kiln_arena *arena, kiln_config *config, const layer *l, kiln_dtype dtype) {
    KILN_EACH (name, &l->names) KILN_PUSH(arena, &config->layer_precisions, {*name, dtype});
}

/* With `eight_bits` false, only `forced`, which may be NULL, is quantised. */
static kiln_config current_config(const guard *g, kiln_arena *arena, bool eight_bits,
                                  const layer *forced) {
    kiln_config config = *g->config;
    config.layer_precisions = (__typeof__(config.layer_precisions)){0};
    if (!eight_bits) config.quantized_type = 0;
    if (forced) pin(arena, &config, forced, g->eight.low);
    KILN_EACH (l, &g->eight.layers)
        if (l->raised && eight_bits) pin(arena, &config, l, g->eight.high);
    KILN_EACH (l, &g->half.layers)
        if (l->raised) pin(arena, &config, l, g->half.high);
    KILN_EACH (own, &g->config->layer_precisions) KILN_PUSH(arena, &config.layer_precisions, *own);
    return config;
}

static kiln_verdict measure(guard *g, bool eight_bits, const layer *forced, size_t cases) {
    if (g->trials >= g->expected_trials) g->expected_trials = g->trials + 1;
    kiln_report_progress(g->config, "guarding accuracy", g->trials++, g->expected_trials);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_config config = current_config(g, arena, eight_bits, forced);
    kiln_verdict verdict = kiln_judge_config(g->judge, &config, KILN_AS_PLANNED, cases);
    /* Rounding less can, by chance, err more. */
    bool is_wider_here =
        config.quantized_type || (!kiln_device_has(g->judge->device, KILN_HAS_NARROW_FLOATS) &&
                                  config.float_type != KILN_FLOAT32);
    if (cases == SIZE_MAX && is_wider_here && verdict.error <= config.tolerance) {
        kiln_verdict here = kiln_judge_config(g->judge, &config, KILN_AS_RUN_HERE, cases);
        if (here.error > verdict.error) verdict = here;
    }
    kiln_arena_destroy(arena);
    return verdict;
}

static kiln_verdict try_raising_first(guard *g, step *s, size_t count) {
    for (size_t i = 0; i < s->layers.count; i++) s->layers.items[i].raised = i < count;
    return measure(g, s == &g->eight, NULL, SIZE_MAX);
}

static int by_merit(const void *first, const void *second) {
    const layer *x = first, *y = second;
    if (x->merit != y->merit) return x->merit > y->merit ? -1 : 1;
    return x->place < y->place ? -1 : 1;
}

/* Every layer is raised on entry. */
static void rank_layers(guard *g, step *s) {
    double floor = measure(g, false, NULL, CASES_FOR_RANKING).error, mean_work = 0;
    KILN_EACH (l, &s->layers) mean_work += l->work / (double)s->layers.count;
    KILN_EACH (l, &s->layers) {
        l->raised = false;
        double error = measure(g, false, s == &g->eight ? l : NULL, CASES_FOR_RANKING).error;
        l->raised = true;
        l->error_alone = sqrt(fmax(0, error * error - floor * floor));
        /* However small a layer is, raising it costs conversions. */
        l->merit = l->error_alone * l->error_alone / (l->work + mean_work / 4 + 1);
        if (l->idle) l->merit *= IDLE_DISCOUNT;
    }
    qsort(s->layers.items, s->layers.count, sizeof(layer), by_merit);
}

/* `best` is the verdict with every layer of the step raised, as they are on entry. */
static kiln_verdict lower_most(guard *g, step *s, double tolerance, kiln_verdict best) {
    if (!s->layers.count) return best;
    g->expected_trials += (int64_t)s->layers.count + 12;
    rank_layers(g, s);
    size_t enough = s->layers.count;
    double with_one_fewer = 0;
    for (size_t too_few = 0; too_few < enough;) {
        size_t count = (too_few + enough) / 2;
        kiln_verdict verdict = try_raising_first(g, s, count);
        if (verdict.error <= tolerance) {
            enough = count;
            best = verdict;
        } else {
            too_few = count + 1;
            with_one_fewer = verdict.error;
        }
    }
    for (size_t i = 0; i < s->layers.count; i++) s->layers.items[i].raised = i < enough;
    if (enough) s->layers.items[enough - 1].overflows = isinf(with_one_fewer);
    for (size_t i = enough ? enough - 1 : 0; i-- > 0;) {
        layer *l = &s->layers.items[i];
        if (hypot(best.error, l->error_alone) > 1.05 * tolerance) continue;
        l->raised = false;
        kiln_verdict verdict = measure(g, s == &g->eight, NULL, SIZE_MAX);
        l->raised = verdict.error > tolerance;
        l->overflows = isinf(verdict.error);
        if (!l->raised) best = verdict;
    }
    return best;
}

static const char *type_name(kiln_dtype dtype) {
    return dtype == KILN_FLOAT32    ? "fp32"
           : dtype == KILN_FLOAT16  ? "fp16"
           : dtype == KILN_BFLOAT16 ? "bf16"
           : dtype == KILN_INT8     ? "int8"
                                    : "fp8";
}

static void report_step(const guard *g, const step *s, kiln_text *report) {
    KILN_EACH (l, &s->layers) {
        if (!l->raised) continue;
        size_t start = report->length;
        kiln_append(report, "raised \"%s\" to %s: in %s it ", l->names.items[0], type_name(s->high),
                    type_name(s->low));
        if (l->overflows || isinf(l->error_alone))
            kiln_append(report, "overflows");
        else
            kiln_append(report, "alone costs an error of %.2g", l->error_alone);
        kiln_log(g->config, KILN_LOG_INFO, "%s", report->data + start);
        kiln_append(report, "\n");
    }
}

static void report(const guard *g, kiln_graph *graph, kiln_verdict before, kiln_verdict after) {
    kiln_text text = {.arena = graph->arena};
    report_step(g, &g->half, &text);
    report_step(g, &g->eight, &text);
    const char *summary =
        kiln_format(graph->arena, "the error on \"%s\" is %.3g, within the tolerance of %g",
                    after.output, after.error, g->config->tolerance);
    if (text.length)
        summary =
            kiln_format(graph->arena, "%s; with no layer raised it is %.3g", summary, before.error);
    kiln_log(g->config, KILN_LOG_INFO, "%s", summary);
    kiln_append(&text, "%s", summary);
    KILN_PUSH(graph->arena, &graph->metadata, {"kiln.accuracy", text.data});
}

static kiln_verdict repair(guard *g) {
    const kiln_config *config = g->config;
    double aim = aimed_share * config->tolerance;
    find_eight_bit_layers(g);
    kiln_verdict verdict = try_raising_first(g, &g->eight, SIZE_MAX);
    if (verdict.error > aim && config->float_type != KILN_FLOAT32) {
        const kiln_graph *graph = g->judge->graph;
        find_half_layers(g, &graph->body, KILN_NEW(g->judge->arena, size_t, graph->value_count));
        verdict = try_raising_first(g, &g->half, SIZE_MAX);
        /* Half of the squared error is kept for the 8-bit layers. */
        double share = g->eight.layers.count ? aim * M_SQRT1_2 : aim;
        if (verdict.error <= share) verdict = lower_most(g, &g->half, share, verdict);
    }
    if (verdict.error > config->tolerance)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "cannot meet the tolerance of %g: with every layer raised, the error on output \"%s\" is still %.3g; allow that much%s",
            config->tolerance, verdict.output, verdict.error,
            config->layer_precisions.count ? ", or remove a layer-precision"
            : config->tf32                 ? ", or use fp32 rather than tf32"
                                           : "");
    return lower_most(g, &g->eight, aim, verdict);
}

kiln_config kiln_guard_accuracy(kiln_judge *judge, kiln_graph *graph, const kiln_config *config) {
    guard g = {judge, config, .half = {.low = config->float_type, .high = KILN_FLOAT32},
               .eight = {.low = config->quantized_type, .high = config->float_type}};
    if (judge->passed_over)
        kiln_log(config, KILN_LOG_INFO, "accuracy is measured on the first %zu batches",
                 judge->cases.count);
    kiln_verdict before = measure(&g, true, NULL, SIZE_MAX);
    kiln_verdict after = before.error <= aimed_share * config->tolerance ? before : repair(&g);
    kiln_report_progress(config, "guarding accuracy", g.trials, g.trials);
    report(&g, graph, before, after);
    return current_config(&g, judge->arena, true, NULL);
}
