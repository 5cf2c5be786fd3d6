/* Lets an optional fusion compete with the groups that it would replace. */
#include "builder/summary.h"
#include "builder/tuner.h"

#include <math.h>

/* Shares of its parts' time. A fusion's estimate must be under the first for it to be timed, and
 * under the second for it to be taken untimed. The third holds away from the usual shapes. */
static const double worth_timing = 1.1, surely_faster = 0.85, tolerable = 1.3;

static const kiln_task *task_at(const kiln_tuner *tuner, size_t index) {
    return &tuner->schedule->tasks.items[index];
}

static size_t first_part(const kiln_tuner *tuner, size_t fusion) {
    size_t at = fusion;
    for (size_t left = task_at(tuner, fusion)->replaces; left;)
        left -= !task_at(tuner, --at)->replaces;
    return at;
}

static const kiln_candidate *winner_at(const kiln_problem *problem, const int64_t *symbols) {
    KILN_EACH (selection, &problem->selections)
        if (selection->symbols == symbols) return &selection->winner;
    return NULL;
}

typedef struct {
    double whole_us, parts_us; /* both 0 if some group was not tuned at those shapes */
    bool is_timed;
} comparison;

static comparison compare(const kiln_tuner *tuner, size_t fusion, const int64_t *symbols) {
    comparison estimated = {0}, timed = {.is_timed = true};
    for (size_t i = first_part(tuner, fusion); i <= fusion; i++) {
        if (i < fusion && task_at(tuner, i)->replaces) continue;
        const kiln_candidate *winner = winner_at(tuner->problem_of[i], symbols);
        if (!winner) return (comparison){0};
        *(i < fusion ? &estimated.parts_us : &estimated.whole_us) += winner->estimate_us;
        *(i < fusion ? &timed.parts_us : &timed.whole_us) += winner->measured_us;
        timed.is_timed &= winner->measured_us > 0;
    }
    return timed.is_timed ? timed : estimated;
}

static int64_t compared_gain(const kiln_tuner *tuner, size_t fusion) {
    const kiln_problem *problem = tuner->problem_of[fusion];
    comparison usual = compare(tuner, fusion, tuner->points.symbols[0]);
    kiln_log(tuner->config, KILN_LOG_VERBOSE, "%s: %s %.2f us fused, and %.2f apart",
             kiln_group_describe(tuner->arena, problem->group, tuner->points.symbols[0]),
             usual.is_timed ? "timed" : "estimate", usual.whole_us, usual.parts_us);
    KILN_EACH (selection, &problem->selections) {
        comparison other = compare(tuner, fusion, selection->symbols);
        if (other.whole_us > tolerable * other.parts_us || kiln_is_plain(selection->winner.tactic))
            return 0;
    }
    double gain_us = usual.parts_us * (usual.is_timed ? 1 : surely_faster) - usual.whole_us;
    return llround(fmax(gain_us, 0) * 1e3);
}

static bool was_taken(const kiln_tuner *tuner, size_t fusion) {
    const char *origin = kiln_origin_describe(tuner->arena, task_at(tuner, fusion)->origin);
    KILN_EACH (layer, &tuner->earlier->layers)
        if (layer->key && !strncmp(layer->key, tuner->key_of[fusion], KILN_TACTIC_KEY_LENGTH) &&
            !strcmp(kiln_origin_describe(tuner->arena, layer->origin), origin))
            return true;
    return false;
}

/* In nanoseconds. It is cached, since timing the whole network may change the parts' winners. */
static int64_t gain_of(const kiln_tuner *tuner, size_t fusion) {
    if (tuner->earlier) return was_taken(tuner, fusion);
    if (!tuner->cache) return compared_gain(tuner, fusion);
    uint64_t question = ~tuner->problem_of[fusion]->selections.items[0].question;
    int64_t known = kiln_timing_cache_number(tuner->cache, question);
    if (known) return known - 1;
    int64_t gain = compared_gain(tuner, fusion);
    kiln_timing_cache_add_number(tuner->cache, question, gain + 1);
    return gain;
}

static void drop_tasks(kiln_tuner *tuner, const bool *is_dropped) {
    kiln_task *tasks = tuner->schedule->tasks.items;
    size_t kept = 0;
    for (size_t i = 0; i < tuner->schedule->tasks.count; i++) {
        if (is_dropped[i]) {
            tuner->problem_of[i]->group_count--;
            continue;
        }
        tasks[kept] = tasks[i];
        tuner->problem_of[kept] = tuner->problem_of[i];
        tuner->key_of[kept++] = tuner->key_of[i];
    }
    tuner->schedule->tasks.count = kept;
    kept = 0;
    KILN_EACH (problem, &tuner->problems)
        if ((*problem)->group_count) tuner->problems.items[kept++] = *problem;
    tuner->problems.count = kept;
}

void kiln_drop_unlikely_fusions(kiln_tuner *tuner) {
    if (tuner->config->verify_tactics || tuner->config->optimization_level == 5) return;
    bool *is_dropped = KILN_NEW(tuner->arena, bool, tuner->schedule->tasks.count);
    for (size_t i = 0; i < tuner->schedule->tasks.count; i++) {
        if (!task_at(tuner, i)->replaces) continue;
        comparison usual = compare(tuner, i, tuner->points.symbols[0]);
        is_dropped[i] = usual.whole_us > worth_timing * usual.parts_us;
    }
    if (!tuner->earlier) drop_tasks(tuner, is_dropped);
}

/* Fusions overlap, so this finds the set that gains most: best[i] is the gain within the first i
 * tasks, and a fusion adds to that of the tasks before its parts. */
void kiln_settle_fusions(kiln_tuner *tuner) {
    size_t count = tuner->schedule->tasks.count;
    int64_t *best = KILN_NEW(tuner->arena, int64_t, count + 1);
    for (size_t i = 0; i < count; i++) {
        int64_t gain = task_at(tuner, i)->replaces ? gain_of(tuner, i) : 0;
        int64_t with = gain ? best[first_part(tuner, i)] + gain : 0;
        best[i + 1] = with > best[i] ? with : best[i];
    }
    bool *is_dropped = KILN_NEW(tuner->arena, bool, count);
    for (size_t i = count; i--;) {
        is_dropped[i] = task_at(tuner, i)->replaces && best[i + 1] == best[i];
        if (best[i + 1] == best[i]) continue;
        for (size_t first = first_part(tuner, i); i > first;) is_dropped[--i] = true;
    }
    drop_tasks(tuner, is_dropped);
}
