/* A few trials share the error out among the layers. Those are then raised in order of error for
 * their work, as few as should be enough, and those that prove needless are lowered again. */
#include "quantize/guard.h"

#include "base/numbers.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "quantize/blame.h"
#include "quantize/placement.h"

#include <math.h>
#include <stdlib.h>

enum {
    FEWEST_RANKING_CASES = 3,
    MOST_RANKING_CASES = 8,
    IDLE_DISCOUNT = 1000,
    MOST_MISSES = 3,
    USUAL_SEARCH = 8
};

/* Tuned kernels sum in another order, which moves a network's 8-bit error by a few percent. */
static const double aimed_share = 0.95;

/* What is raised as one: a product or other kernel, with the small nodes that follow it. */
typedef struct {
    KILN_LIST(const char *) names; /* of the user's layers */
    const kiln_node *node;
    size_t place;
    kiln_blame blame;
    double work, merit;
    bool is_needed;    /* lowering it again has failed */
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
    size_t ranking_cases;
    int64_t trials, expected_trials;
} guard;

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
                      {.node = node, .place = g->half.layers.count, .work = kiln_work_of(node)});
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
        layer found = {
            .node = c->product, .place = g->eight.layers.count, .work = kiln_work_of(c->product)};
        add_name(arena, &found, c->product);
        found.idle = !kiln_map_get(&used, found.names.items[0]);
        if (kiln_map_get(&planned, found.names.items[0])) KILN_PUSH(arena, &g->eight.layers, found);
    }
}

static void pin(kiln_arena *arena, kiln_config *config, const layer *l, kiln_dtype dtype) {
    KILN_EACH (name, &l->names) KILN_PUSH(arena, &config->layer_precisions, {*name, dtype});
}

static kiln_config current_config(const guard *g, kiln_arena *arena, bool eight_bits) {
    kiln_config config = *g->config;
    config.layer_precisions = (__typeof__(config.layer_precisions)){0};
    if (!eight_bits) config.quantized_type = 0;
    KILN_EACH (l, &g->eight.layers)
        if (l->raised && eight_bits) pin(arena, &config, l, g->eight.high);
    KILN_EACH (l, &g->half.layers)
        if (l->raised) pin(arena, &config, l, g->half.high);
    KILN_EACH (own, &g->config->layer_precisions) KILN_PUSH(arena, &config.layer_precisions, *own);
    return config;
}

static kiln_verdict measure_as(guard *g, const step *s, kiln_rounding rounding, size_t cases) {
    if (g->trials >= g->expected_trials) g->expected_trials = g->trials + 1;
    kiln_report_progress(g->config, "guarding accuracy", g->trials++, g->expected_trials);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_config config = current_config(g, arena, s == &g->eight);
    kiln_verdict verdict = kiln_judge_config(g->judge, &config, rounding, cases);
    kiln_arena_destroy(arena);
    return verdict;
}

/* A device may round less than is planned, which can, by chance, err more. */
static kiln_verdict confirm(guard *g, const step *s, kiln_verdict planned) {
    bool is_wider_here = (s == &g->eight && g->config->quantized_type) ||
                         (!kiln_device_has(g->judge->device, KILN_HAS_NARROW_FLOATS) &&
                          g->config->float_type != KILN_FLOAT32);
    if (!is_wider_here || planned.error > g->config->tolerance) return planned;
    kiln_verdict here = measure_as(g, s, KILN_AS_RUN_HERE, SIZE_MAX);
    return here.error > planned.error ? here : planned;
}

static kiln_verdict measure(guard *g, const step *s, size_t cases) {
    kiln_verdict planned = measure_as(g, s, KILN_AS_PLANNED, cases);
    return cases == SIZE_MAX ? confirm(g, s, planned) : planned;
}

static void raise_first(step *s, size_t count) {
    for (size_t i = 0; i < s->layers.count; i++) s->layers.items[i].raised = i < count;
}

static kiln_verdict try_raising_first(guard *g, step *s, size_t count, size_t cases) {
    raise_first(s, count);
    return measure(g, s, cases);
}

/* Such as the same product in two blocks of a transformer. */
static bool are_alike(const kiln_node *a, const kiln_node *b) {
    if (a->op != b->op || a->in_count != b->in_count) return false;
    for (size_t i = 0; i < a->in_count; i++) {
        const kiln_node *x = a->in[i]->producer, *y = b->in[i]->producer;
        if (!kiln_same_shape(a->in[i], b->in[i]) || (x && y && x->op != y->op)) return false;
    }
    return true;
}

static int by_kind(const void *first, const void *second) {
    const layer *x = first, *y = second;
    if (x->blame.kind != y->blame.kind) return x->blame.kind < y->blame.kind ? -1 : 1;
    return x->place < y->place ? -1 : 1;
}

static void sort_by_kind(step *s) {
    KILN_EACH (l, &s->layers) {
        const layer *first = s->layers.items;
        while (!are_alike(first->node, l->node)) first++;
        l->blame.kind = first->place;
    }
    qsort(s->layers.items, s->layers.count, sizeof(layer), by_kind);
}

typedef struct {
    guard *g;
    step *s;
    double floor; /* the squared error with every layer raised */
} ranking;

static double energy_of_run(void *user, size_t first, size_t end) {
    const ranking *r = user;
    for (size_t i = 0; i < r->s->layers.count; i++)
        r->s->layers.items[i].raised = i < first || i >= end;
    double error = measure(r->g, r->s, r->g->ranking_cases).error;
    return fmax(0, error * error - r->floor);
}

static int by_merit(const void *first, const void *second) {
    const layer *x = first, *y = second;
    if (x->merit != y->merit) return x->merit > y->merit ? -1 : 1;
    return x->place < y->place ? -1 : 1;
}

static void rank_layers(guard *g, step *s, double tolerance, double floor) {
    size_t count = s->layers.count;
    double mean_work = 0;
    kiln_blame *blames = KILN_NEW(g->judge->arena, kiln_blame, count);
    sort_by_kind(s);
    KILN_EACH (l, &s->layers) mean_work += l->work / (double)count;
    KILN_EACH (l, &s->layers) {
        /* However small a layer is, raising it costs conversions. */
        l->blame.cost = (l->work + mean_work / 4 + 1) / (l->idle ? IDLE_DISCOUNT : 1);
        blames[l - s->layers.items] = l->blame;
    }
    kiln_share_blame(g->judge->arena, blames, count, tolerance * tolerance - floor, energy_of_run,
                     &(ranking){g, s, floor});
    KILN_EACH (l, &s->layers) {
        l->blame = blames[l - s->layers.items];
        l->merit = l->blame.energy / l->blame.cost;
    }
    qsort(s->layers.items, count, sizeof(layer), by_merit);
}

/* The squared error that is expected with the first `count` layers raised. */
static double energy_after(const step *s, size_t count, double floor) {
    for (size_t i = count; i < s->layers.count; i++) floor += s->layers.items[i].blame.energy;
    return floor;
}

/* Each miss corrects the estimates. Where they explain nothing, as when layers overflow only
 * together, half of the rest are raised. */
static kiln_verdict raise_enough(guard *g, step *s, double tolerance, double floor) {
    size_t count = 1, all = s->layers.count;
    double correction = 1;
    for (int misses = 0;; misses++) {
        while (count < all && correction * energy_after(s, count, floor) > tolerance * tolerance)
            count++;
        raise_first(s, count);
        kiln_verdict verdict = measure_as(g, s, KILN_AS_PLANNED, SIZE_MAX);
        if (verdict.error <= tolerance || count == all) return verdict;
        correction = verdict.error * verdict.error / energy_after(s, count, floor);
        bool is_lost = misses >= MOST_MISSES || !isfinite(correction);
        if (is_lost) correction = 0;
        count += is_lost ? (all - count + 1) / 2 : 1;
    }
}

/* Lowers at once as many as seem to fill half of the room, and half as many after a failure. */
static kiln_verdict lower_needless(guard *g, step *s, double tolerance, kiln_verdict best) {
    layer **tried = KILN_NEW(g->judge->arena, layer *, s->layers.count);
    size_t most = SIZE_MAX;
    for (int near_misses = 0; near_misses < MOST_MISSES;) {
        double room = tolerance * tolerance - best.error * best.error;
        size_t count = 0;
        for (size_t i = s->layers.count; i-- > 0 && count < most;) {
            layer *l = &s->layers.items[i];
            if (!l->raised || l->is_needed || l->blame.energy > room) continue;
            room -= 2 * l->blame.energy;
            l->raised = false;
            tried[count++] = l;
        }
        if (!count) break;
        kiln_verdict verdict = measure_as(g, s, KILN_AS_PLANNED, SIZE_MAX);
        if (verdict.error <= tolerance) {
            best = verdict;
            continue;
        }
        for (size_t i = 0; i < count; i++) tried[i]->raised = true;
        near_misses += verdict.error < 1.1 * tolerance;
        most = count > 1 ? count / 2 : SIZE_MAX;
        if (count == 1) tried[0]->is_needed = true, tried[0]->overflows = isinf(verdict.error);
    }
    return best;
}

/* `floor` is the error with every layer of the step raised, on the cases for ranking. */
static kiln_verdict lower_most(guard *g, step *s, double tolerance, double floor) {
    g->expected_trials = g->trials + (int64_t)kiln_blame_trials(s->layers.count) + USUAL_SEARCH;
    rank_layers(g, s, tolerance, floor * floor);
    kiln_verdict verdict = raise_enough(g, s, tolerance, floor * floor);
    verdict = confirm(g, s, lower_needless(g, s, tolerance, verdict));
    KILN_EACH (l, &s->layers) {
        if (l->raised || verdict.error <= tolerance) continue;
        l->raised = true;
        verdict = measure(g, s, SIZE_MAX);
    }
    return verdict;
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
        if (l->overflows || isinf(l->blame.energy))
            kiln_append(report, "overflows");
        else
            kiln_append(report, "%s %.2g",
                        l->blame.is_alone ? "alone costs an error of" : "costs an error of about",
                        sqrt(l->blame.energy));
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

static void require_tolerance(const kiln_config *config, kiln_verdict verdict) {
    if (verdict.error <= config->tolerance) return;
    kiln_raise(
        KILN_ERROR_UNSUPPORTED,
        "cannot meet the tolerance of %g: with every layer raised, the error on output \"%s\" is still %.3g; allow that much%s",
        config->tolerance, verdict.output, verdict.error,
        config->layer_precisions.count ? ", or remove a layer-precision"
        : config->tf32                 ? ", or use fp32 rather than tf32"
                                       : "");
}

static kiln_verdict repair_floats(guard *g, double aim) {
    const kiln_graph *graph = g->judge->graph;
    find_half_layers(g, &graph->body, KILN_NEW(g->judge->arena, size_t, graph->value_count));
    kiln_verdict verdict = try_raising_first(g, &g->half, SIZE_MAX, SIZE_MAX);
    /* Half of the squared error is kept for the 8-bit layers. */
    double share = g->eight.layers.count ? aim * M_SQRT1_2 : aim;
    if (verdict.error > share || !g->half.layers.count) return verdict;
    return lower_most(g, &g->half, share, measure(g, &g->half, g->ranking_cases).error);
}

static kiln_verdict repair(guard *g, kiln_verdict before) {
    const kiln_config *config = g->config;
    double aim = aimed_share * config->tolerance;
    find_eight_bit_layers(g);
    kiln_verdict verdict = before;
    /* With nothing else to round, a few cases show that raising every layer would do. */
    bool rounds_more =
        config->float_type != KILN_FLOAT32 || config->tf32 || config->layer_precisions.count;
    if (g->eight.layers.count)
        verdict =
            try_raising_first(g, &g->eight, SIZE_MAX, rounds_more ? SIZE_MAX : g->ranking_cases);
    bool repairs_floats = verdict.error > aim && config->float_type != KILN_FLOAT32;
    if (repairs_floats) verdict = repair_floats(g, aim);
    require_tolerance(config, verdict);
    if (!g->eight.layers.count) return verdict;
    /* Floats that were raised take their 8-bit layers with them, which may be all that erred. */
    if (repairs_floats && (verdict = try_raising_first(g, &g->eight, 0, SIZE_MAX)).error <= aim)
        return verdict;
    if (rounds_more) verdict = try_raising_first(g, &g->eight, SIZE_MAX, g->ranking_cases);
    verdict = lower_most(g, &g->eight, aim, verdict.error);
    require_tolerance(config, verdict);
    return verdict;
}

kiln_config kiln_guard_accuracy(kiln_judge *judge, kiln_graph *graph, const kiln_config *config) {
    guard g = {judge, config, .half = {.low = config->float_type, .high = KILN_FLOAT32},
               .eight = {.low = config->quantized_type, .high = config->float_type}};
    g.ranking_cases = (size_t)kiln_min(
        kiln_max((int64_t)judge->cases.count / 4, FEWEST_RANKING_CASES), MOST_RANKING_CASES);
    if (judge->passed_over)
        kiln_log(config, KILN_LOG_INFO, "accuracy is measured on the first %zu batches",
                 judge->cases.count);
    kiln_verdict before = measure(&g, &g.eight, SIZE_MAX);
    kiln_verdict after =
        before.error <= aimed_share * config->tolerance ? before : repair(&g, before);
    kiln_report_progress(config, "guarding accuracy", g.trials, g.trials);
    report(&g, graph, before, after);
    return current_config(&g, judge->arena, true);
}
