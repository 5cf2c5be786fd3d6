/* A group over a range of sizes: where it is tuned, the one packing that its weights get, and which
 * winner runs at which sizes. */
#include "builder/summary.h"
#include "builder/tuner.h"

#include <math.h>
#include <stdlib.h>

static const double apart = 2;

static bool is_apart(int64_t a, int64_t b, double factor) {
    return (double)a > factor * (double)b || (double)b > factor * (double)a;
}

static bool sizes_differ(const kiln_tuner *tuner, const int64_t *a, const int64_t *b) {
    for (int i = 0; i < KILN_SIZE_COUNT; i++)
        if (is_apart(a[i], b[i], tuner->config->verify_tactics ? 1 : apart)) return true;
    return false;
}

/* The corners of a range matter only where rows count apart from work. */
static int points_for(const kiln_tuner *tuner, const kiln_group *group, const kiln_dim *sizes) {
    if (!kiln_dim_is_constant(sizes[KILN_SIZE_ROWS])) return tuner->points.count;
    bool has_rungs =
        kiln_rows_on_rungs(group) && kiln_target_has(tuner->target, KILN_HAS_TENSOR_CORES);
    return has_rungs ? tuner->points.first_corner : tuner->points.first_rung;
}

static kiln_selection selection_at(const kiln_dim *sizes, const int64_t *symbols) {
    kiln_selection selection = {symbols};
    for (int i = 0; i < KILN_SIZE_COUNT; i++) selection.sizes[i] = kiln_dim_eval(sizes[i], symbols);
    return selection;
}

/* Sharing weights */

static bool has_variants(const kiln_tuner *tuner, const kiln_group *group) {
    if (kiln_group_is_late(group)) return false;
    kiln_dim sizes[KILN_SIZE_COUNT];
    kiln_group_sizes(tuner->dims, group, sizes);
    kiln_selection usual = selection_at(sizes, tuner->points.symbols[0]);
    for (int i = 1; i < points_for(tuner, group, sizes); i++) {
        kiln_selection other = selection_at(sizes, tuner->points.symbols[i]);
        if (sizes_differ(tuner, usual.sizes, other.sizes)) return true;
    }
    return false;
}

/* A product's constant operand, which may stand behind a cast. */
static const kiln_blob *weights_of(const kiln_group *group) {
    const kiln_node *anchor = group ? group->anchor : NULL;
    if (!anchor || (anchor->op != KILN_OP_MATMUL && anchor->op != KILN_OP_CONV)) return NULL;
    for (int i = 1; i >= 0; i--) {
        const kiln_operand *operand = kiln_group_input(group, anchor->in[i]);
        if (!operand && kiln_made_by(anchor->in[i], KILN_OP_CAST))
            operand = kiln_group_input(group, anchor->in[i]->producer->in[0]);
        if (operand && operand->view.constant) return operand->view.constant;
    }
    return NULL;
}

static void note_reader(const kiln_tuner *tuner, kiln_map *first_readers, kiln_group *group) {
    const kiln_blob *weights = weights_of(group);
    if (!weights) return;
    kiln_group **first =
        (kiln_group **)kiln_map_slot(first_readers, (const void *)&weights, sizeof(void *));
    if (!*first) *first = group;
    group->shares_weights |= group->when || has_variants(tuner, group);
    if (*first != group) (*first)->shares_weights = group->shares_weights = true;
}

/* A compound reads its weights as its parts would. */
void kiln_find_shared_weights(const kiln_tuner *tuner) {
    kiln_map first_readers = {.arena = tuner->arena};
    KILN_EACH (task, &tuner->schedule->tasks) {
        kiln_group *group = task->group;
        if (!group) continue;
        if (!group->parts.count) note_reader(tuner, &first_readers, group);
        KILN_EACH (part, &group->parts) {
            if (!task->replaces) note_reader(tuner, &first_readers, (kiln_group *)*part);
            group->shares_weights |= (*part)->shares_weights;
        }
    }
}

/* How many times longer the best with that packing takes than the best of all. */
static double slowdown(const kiln_selection *selection, int packing) {
    KILN_EACH (candidate, &selection->candidates)
        if (candidate->packing == packing)
            return candidate->estimate_us / selection->candidates.items[0].estimate_us;
    return INFINITY;
}

static int by_estimate(const void *first, const void *second) {
    const kiln_candidate *a = first, *b = second;
    if (a->is_last_resort != b->is_last_resort) return a->is_last_resort ? 1 : -1;
    if (a->estimate_us != b->estimate_us) return a->estimate_us < b->estimate_us ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void rank(kiln_selection *selection) {
    qsort(selection->candidates.items, selection->candidates.count, sizeof(kiln_candidate),
          by_estimate);
    selection->winner = selection->candidates.items[0];
}

/* The usual shapes weigh as much as all the others together. */
static void choose_packing(kiln_problem *problem) {
    const kiln_selection *usual = problem->selections.items;
    double least = INFINITY, others = fmax(1, (double)problem->selections.count - 1);
    int packing = 0;
    KILN_EACH (candidate, &usual->candidates) {
        double loss = 0;
        KILN_EACH (selection, &problem->selections)
            loss += slowdown(selection, candidate->packing) * (selection == usual ? others : 1);
        if (loss < least) least = loss, packing = candidate->packing;
    }
    KILN_EACH (selection, &problem->selections) {
        KILN_EACH (candidate, &selection->candidates)
            candidate->is_last_resort = isfinite(least) && candidate->packing != packing;
        rank(selection);
    }
}

/* Selections */

static void add_selection(kiln_tuner *tuner, kiln_problem *problem, kiln_selection selection) {
    kiln_offers offers = {0};
    kiln_backend_for(tuner->backend, problem->group->anchor)
        ->list(tuner->target, problem->group, selection.symbols, tuner->arena, &offers);
    if (!offers.count) KILN_PUSH(tuner->arena, &offers, {KILN_PLAIN_TACTIC, 1});
    KILN_EACH (offer, &offers)
        KILN_PUSH(tuner->arena, &selection.candidates,
                  {offer->tactic, kiln_tactic_text(tuner->arena, offer->tactic), offer->estimate_us,
                   .packing = offer->packing});
    rank(&selection);
    KILN_PUSH(tuner->arena, &problem->selections, selection);
}

void kiln_add_selections(kiln_tuner *tuner, kiln_problem *problem) {
    kiln_dim sizes[KILN_SIZE_COUNT];
    kiln_group_sizes(tuner->dims, problem->group, sizes);
    bool late = kiln_group_is_late(problem->group);
    kiln_dim when = problem->group->when;
    kiln_dim rows = kiln_target_has(tuner->target, KILN_HAS_TENSOR_CORES)
                        ? kiln_rows_on_rungs(problem->group)
                        : NULL;
    for (int i = 0; i < points_for(tuner, problem->group, sizes); i++) {
        kiln_selection selection = selection_at(sizes, tuner->points.symbols[i]);
        selection.runnable = !late && (problem->valid_points >> i & 1) &&
                             selection.sizes[KILN_SIZE_WORK] > 0 &&
                             (!when || kiln_dim_eval(when, selection.symbols));
        selection.is_ceiling =
            rows && kiln_dim_eval(rows, selection.symbols) <= kiln_last_tight_rung(problem->group);
        bool is_new = !i || selection.runnable;
        KILN_EACH (other, &problem->selections)
            is_new &= selection.is_ceiling
                          ? selection.sizes[KILN_SIZE_WORK] != other->sizes[KILN_SIZE_WORK]
                          : sizes_differ(tuner, selection.sizes, other->sizes);
        if (is_new) add_selection(tuner, problem, selection);
    }
    if (problem->selections.count > 1 && weights_of(problem->group)) choose_packing(problem);
}

/* Variants */

static int compare_size(const void *first, const void *second, int size) {
    int64_t a = ((const kiln_selection *)first)->sizes[size],
            b = ((const kiln_selection *)second)->sizes[size];
    return (a > b) - (a < b);
}

static int by_work(const void *a, const void *b) { return compare_size(a, b, KILN_SIZE_WORK); }
static int by_rows(const void *a, const void *b) { return compare_size(a, b, KILN_SIZE_ROWS); }

static int64_t half_way(const kiln_selection *pair, int size) {
    if (pair->is_ceiling) return pair->sizes[size];
    return (int64_t)sqrt(fmax(0, (double)pair[0].sizes[size] * (double)pair[1].sizes[size]));
}

static bool is_same_band(const kiln_bounded_tactic *a, const kiln_bounded_tactic *b, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!kiln_tactic_equal(a[i].tactic, b[i].tactic) ||
            a[i].most[KILN_SIZE_WORK] != b[i].most[KILN_SIZE_WORK])
            return false;
    return true;
}

/* Divides selections of about as many rows by their work. */
static void add_band(kiln_arena *arena, kiln_bounded_tactics *variants, kiln_selection *band,
                     size_t count, int64_t most_rows) {
    qsort(band, count, sizeof *band, by_work);
    for (size_t i = 0; i < count; i++) {
        bool is_last = i + 1 == count;
        if (is_last || !kiln_tactic_equal(band[i].winner.tactic, band[i + 1].winner.tactic))
            KILN_PUSH(arena, variants,
                      {band[i].winner.tactic,
                       {is_last ? INT64_MAX : half_way(&band[i], KILN_SIZE_WORK), most_rows}});
    }
}

kiln_bounded_tactics kiln_problem_variants(kiln_arena *arena, const kiln_problem *problem) {
    if (problem->inherited.count) return problem->inherited;
    size_t count = problem->selections.count;
    kiln_selection sorted[KILN_MOST_POINTS];
    memcpy(sorted, problem->selections.items, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, by_rows);
    kiln_bounded_tactics variants = {0};
    for (size_t first = 0, end = 0, previous = 0; first < count; first = end) {
        while (end < count && (end == first || !is_apart(sorted[first].sizes[KILN_SIZE_ROWS],
                                                         sorted[end].sizes[KILN_SIZE_ROWS], apart)))
            end++;
        size_t start = variants.count;
        add_band(arena, &variants, sorted + first, end - first,
                 end < count ? half_way(&sorted[end - 1], KILN_SIZE_ROWS) : INT64_MAX);
        size_t length = variants.count - start;
        if (length == start - previous &&
            is_same_band(variants.items + previous, variants.items + start, length)) {
            memcpy(variants.items + previous, variants.items + start,
                   length * sizeof *variants.items);
            variants.count = start;
        } else {
            previous = start;
        }
    }
    return variants;
}

void kiln_problem_inherit(const kiln_tuner *tuner, kiln_problem *problem, const kiln_layer *layer) {
    kiln_bounded_tactics variants = {0};
    KILN_EACH (variant, &layer->choice) {
        kiln_bounded_tactic known;
        if (!kiln_backend_parse(tuner->backend, variant->tactic, &known.tactic)) return;
        memcpy(known.most, variant->most, sizeof known.most);
        KILN_PUSH(tuner->arena, &variants, known);
    }
    problem->inherited = variants;
    problem->inherited_us = layer->tuned_us;
}

/* 1 where a size passes the variant's bound, else 0. */
static kiln_dim exceeds(kiln_dims *dims, const kiln_dim *sizes,
                        const kiln_bounded_tactic *variant) {
    kiln_dim any = kiln_dim_constant(dims, 0);
    for (int i = 0; i < KILN_SIZE_COUNT; i++)
        if (variant->most[i] != INT64_MAX)
            any = kiln_dim_max(any,
                               kiln_dim_less(kiln_dim_constant(dims, variant->most[i]), sizes[i]));
    return any;
}

static bool lies_within(const kiln_bounded_tactic *inner, const kiln_bounded_tactic *outer) {
    for (int i = 0; i < KILN_SIZE_COUNT; i++)
        if (inner->most[i] > outer->most[i]) return false;
    return true;
}

kiln_dim kiln_variant_condition(kiln_dims *dims, const kiln_group *group,
                                const kiln_bounded_tactics *variants, size_t index) {
    if (variants->count == 1) return NULL;
    const kiln_bounded_tactic *all = variants->items;
    kiln_dim sizes[KILN_SIZE_COUNT], beyond = kiln_dim_constant(dims, 1);
    kiln_group_sizes(dims, group, sizes);
    for (size_t i = 0; i < index; i++) {
        bool is_implied = false;
        for (size_t later = i + 1; later < index; later++)
            is_implied |= lies_within(&all[i], &all[later]);
        if (!is_implied) beyond = kiln_dim_min(beyond, exceeds(dims, sizes, &all[i]));
    }
    return kiln_dim_mul(beyond,
                        kiln_dim_plus(kiln_dim_times(exceeds(dims, sizes, &all[index]), -1), 1));
}
