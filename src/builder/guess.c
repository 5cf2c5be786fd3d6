#include "builder/guess.h"

#include "base/numbers.h"
#include "builder/summary.h"

#include <inttypes.h>
#include <math.h>

/* For one run of each problem, of which timing takes about 25, and for the largest one's data. */
static const double most_us = 2e5, most_bytes = 512 << 20;

static bool is_guessed(const kiln_graph *graph, size_t symbol) {
    bool found = false;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const kiln_shape *shape = &graph->body.params.items[i]->shape;
        for (int axis = 0; axis < shape->rank; axis++) {
            if (kiln_dim_symbol_index(shape->dim[axis]) != (int)symbol) continue;
            if (graph->inputs.items[i].ranges.count) return false;
            found = true;
        }
    }
    return found;
}

/* The usual point, with no guessed size above `most`. */
static const int64_t *capped(const kiln_tuner *tuner, const kiln_graph *graph, int64_t most) {
    size_t count = kiln_symbol_count(graph->dims);
    int64_t *symbols = KILN_NEW(tuner->arena, int64_t, count);
    for (size_t i = 0; i < count; i++) {
        symbols[i] = kiln_symbol_at(graph->dims, i)->usual;
        if (is_guessed(graph, i)) symbols[i] = kiln_min(symbols[i], most);
    }
    return symbols;
}

static double activation_bytes(const kiln_operand *operands, size_t count, const int64_t *symbols) {
    double bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (operands[i].view.buffer && operands[i].view.buffer->kind != KILN_BUFFER_WEIGHT)
            bytes += (double)kiln_dim_eval(operands[i].view.buffer->bytes, symbols);
    return bytes;
}

static double group_bytes(const kiln_group *group, const int64_t *symbols) {
    return activation_bytes(group->inputs.items, group->inputs.count, symbols) +
           activation_bytes(group->outputs.items, group->outputs.count, symbols);
}

static double best_estimate_us(const kiln_tuner *tuner, const kiln_group *group,
                               const int64_t *symbols) {
    kiln_arena *arena = kiln_arena_create(tuner->arena);
    kiln_offers offers = {0};
    kiln_backend_for(tuner->backend, group->anchor)
        ->list(tuner->target, group, symbols, arena, &offers);
    double best = offers.count ? INFINITY : 0;
    KILN_EACH (offer, &offers) best = fmin(best, offer->estimate_us);
    kiln_arena_destroy(arena);
    return best;
}

typedef KILN_LIST(kiln_problem *) problem_list;

static bool is_quick(const kiln_tuner *tuner, const problem_list *problems,
                     const int64_t *symbols) {
    double total_us = 0;
    KILN_EACH (problem, problems) {
        if (group_bytes((*problem)->group, symbols) > most_bytes) return false;
        total_us += best_estimate_us(tuner, (*problem)->group, symbols);
    }
    return total_us <= most_us;
}

/* Whether the model takes `smaller` wherever it takes the usual shapes. */
static bool is_as_valid(const kiln_tuner *tuner, const int64_t *usual, const int64_t *smaller) {
    const uint32_t *valid =
        kiln_valid_points(tuner->arena, tuner->schedule, &(kiln_points){2, {usual, smaller}});
    for (size_t i = 0; i < tuner->schedule->tasks.count; i++) {
        const kiln_group *group = tuner->schedule->tasks.items[i].group;
        if (!group || !(valid[i] & 1)) continue;
        kiln_dim size = kiln_group_work(tuner->dims, group);
        if (!(valid[i] & 2) ||
            (kiln_dim_eval(size, usual) > 0 && kiln_dim_eval(size, smaller) <= 0))
            return false;
    }
    return true;
}

static void log_guess(const kiln_tuner *tuner, const kiln_graph *graph, const int64_t *symbols) {
    kiln_text sizes = {.arena = tuner->arena};
    for (size_t i = 0; i < kiln_symbol_count(graph->dims); i++)
        if (is_guessed(graph, i))
            kiln_append(&sizes, "%s%s = %" PRId64, sizes.length ? ", " : "",
                        kiln_symbol_at(graph->dims, i)->name, symbols[i]);
    kiln_log(tuner->config, KILN_LOG_INFO, "tuning for %s; give a shape to tune for other sizes",
             kiln_text_string(&sizes));
}

const int64_t *kiln_usual_point(const kiln_tuner *tuner, const kiln_graph *graph) {
    static const int64_t caps[] = {128, 96, 64, 48, 32, 16, 8, 4};
    const int64_t *usual = capped(tuner, graph, INT64_MAX), *least = capped(tuner, graph, 1);
    problem_list growing = {0};
    KILN_EACH (at, &tuner->problems) {
        const kiln_group *group = (*at)->group;
        if (!(*at)->inherited.count && !kiln_group_is_late(group) &&
            group_bytes(group, usual) != group_bytes(group, least))
            KILN_PUSH(tuner->arena, &growing, *at);
    }
    if (is_quick(tuner, &growing, usual)) return usual;
    for (size_t i = 0; i < KILN_COUNT(caps); i++) {
        const int64_t *smaller = capped(tuner, graph, caps[i]);
        if (!is_as_valid(tuner, usual, smaller) || !is_quick(tuner, &growing, smaller)) continue;
        log_guess(tuner, graph, smaller);
        return smaller;
    }
    KILN_EACH (problem, &growing) (*problem)->is_too_large = true;
    return usual;
}
