/* Times a problem's shortlists, and checks each winner. */
#include "builder/stopwatch.h"
#include "builder/summary.h"
#include "builder/tuner.h"

#include <math.h>
#include <stdlib.h>

enum { FINALISTS = 3, ROUNDS = 3, RUNNERS_UP = 6 };

typedef struct {
    kiln_tuner *tuner;
    kiln_stopwatch *watch;
    kiln_problem *problem;
    kiln_selection *selection;
    kiln_candidates timed;
} benchmark;

static kiln_instance *instance_of(const benchmark *b, kiln_tactic tactic) {
    return kiln_trial_instance(b->problem->trial, tactic);
}

static int by_time(const void *first, const void *second) {
    const kiln_candidate *a = first, *b = second;
    if (a->measured_us != b->measured_us) return a->measured_us < b->measured_us ? -1 : 1;
    if (a->estimate_us != b->estimate_us) return a->estimate_us < b->estimate_us ? -1 : 1;
    return strcmp(a->name, b->name);
}

static void rank(benchmark *b) {
    qsort(b->timed.items, b->timed.count, sizeof(kiln_candidate), by_time);
}

/* Winners at other shapes take part too, since one kernel for the whole range is best. */
static void gather_candidates(benchmark *b) {
    kiln_arena *arena = b->tuner->arena;
    for (size_t i = 0; i < b->selection->shortlisted; i++)
        KILN_PUSH(arena, &b->timed, b->selection->candidates.items[i]);
    for (const kiln_selection *other = b->problem->selections.items; other != b->selection;
         other++) {
        const kiln_candidate *listed =
            kiln_find_candidate(&b->selection->candidates, other->winner.tactic);
        if (listed && !kiln_find_candidate(&b->timed, listed->tactic))
            KILN_PUSH(arena, &b->timed, *listed);
    }
}

/* A quick round for all, then rounds in turn for the best, so that drift favours none of them. */
static void time_candidates(benchmark *b) {
    double expected_us = b->timed.items[0].estimate_us;
    KILN_EACH (candidate, &b->timed) {
        candidate->measured_us =
            kiln_stopwatch_time(b->watch, instance_of(b, candidate->tactic), expected_us, false);
    }
    rank(b);
    expected_us = b->timed.items[0].measured_us;
    double margin = b->tuner->target->costs.timing_noise, best[FINALISTS];
    size_t finalists = 0;
    while (finalists < FINALISTS && finalists < b->timed.count &&
           b->timed.items[finalists].measured_us < margin * expected_us)
        best[finalists++] = INFINITY;
    if (finalists < 2) return;
    for (int round = 0; round < (expected_us < 2e4 ? ROUNDS : 1); round++)
        for (size_t i = 0; i < finalists; i++)
            best[i] = fmin(best[i],
                           kiln_stopwatch_time(b->watch, instance_of(b, b->timed.items[i].tactic),
                                               expected_us, true));
    for (size_t i = 0; i < finalists; i++) b->timed.items[i].measured_us = best[i];
    qsort(b->timed.items, finalists, sizeof(kiln_candidate), by_time);
}

static void prefer_earlier_winner(benchmark *b) {
    for (const kiln_selection *other = b->problem->selections.items; other != b->selection;
         other++) {
        kiln_candidate *same = kiln_find_candidate(&b->timed, other->winner.tactic),
                       first = b->timed.items[0];
        if (!same || same->measured_us > 1.05 * first.measured_us) continue;
        b->timed.items[0] = *same;
        *same = first;
        return;
    }
}

/* Where the plain kernel would take long, it is asked only if another candidate disagrees. */
static const char *find_fault(benchmark *b, size_t place) {
    kiln_instance *instance = instance_of(b, b->timed.items[place].tactic),
                  *plain = instance_of(b, KILN_PLAIN_TACTIC);
    if (instance == plain) return NULL;
    const kiln_candidate *listed =
        kiln_find_candidate(&b->selection->candidates, KILN_PLAIN_TACTIC);
    bool plain_runs = !kiln_instance_failure(plain);
    if (!plain_runs || (listed && listed->estimate_us > b->tuner->target->costs.longest_check_us))
        for (size_t i = b->timed.count - 1; i > place; i--) {
            kiln_instance *other = instance_of(b, b->timed.items[i].tactic);
            if (kiln_instance_failure(other)) continue;
            if (!kiln_stopwatch_compare(b->watch, instance, other)) return NULL;
            break;
        }
    return plain_runs ? kiln_stopwatch_compare(b->watch, instance, plain) : NULL;
}

static const kiln_candidate *first_that_is_right(benchmark *b) {
    for (size_t i = 0; i < b->timed.count; i++) {
        kiln_instance *instance = instance_of(b, b->timed.items[i].tactic);
        if (kiln_instance_failure(instance)) continue;
        const char *fault = find_fault(b, i);
        if (!fault) return &b->timed.items[i];
        instance->failure = fault;
        kiln_log(
            b->tuner->config, KILN_LOG_WARNING,
            "%s: the kernel \"%s\" disagrees with the plain one, and is not used (%s); please report it",
            kiln_origin_describe(b->tuner->arena, b->problem->origin), instance->name, fault);
    }
    return NULL;
}

static bool spills(const kiln_instance *instance) {
    KILN_EACH (launch, &instance->program.launches)
        if (launch->module && launch->module->spills) return true;
    return false;
}

static void log_timings(const benchmark *b) {
    const char *title =
        kiln_group_describe(b->tuner->arena, b->problem->group, b->selection->symbols);
    KILN_EACH (candidate, &b->timed) {
        const kiln_instance *instance = instance_of(b, candidate->tactic);
        if (kiln_instance_failure(instance)) continue;
        kiln_log(b->tuner->config, KILN_LOG_VERBOSE, "%s: %s: estimate %.2f us, timed %.2f us%s%s",
                 title, candidate->name, candidate->estimate_us, candidate->measured_us,
                 spills(instance) ? ", spills" : "",
                 kiln_tactic_equal(candidate->tactic, b->selection->winner.tactic) ? ", chosen"
                                                                                   : "");
    }
}

void kiln_declare_winner(kiln_tuner *tuner, kiln_selection *selection, kiln_candidate winner) {
    kiln_timing timing = {winner.name, llround(winner.measured_us * 1e3)};
    winner.measured_us = (double)timing.nanoseconds / 1e3;
    selection->winner = winner;
    selection->shortlisted = 0;
    kiln_timing_cache_add(tuner->cache, selection->question, timing);
}

/* Those that might yet win in the whole program. */
static void keep_runners_up(benchmark *b, const kiln_candidate *winner) {
    const kiln_tuner *tuner = b->tuner;
    if (!kiln_target_has(tuner->target, KILN_HAS_STREAMS) ||
        tuner->config->optimization_level < 3 || b->selection != b->problem->selections.items)
        return;
    double margin = winner->measured_us < 15 ? 1.5 : 1.1;
    for (const kiln_candidate *at = winner + 1;
         at < b->timed.items + b->timed.count && at <= winner + RUNNERS_UP; at++)
        if (at->measured_us < margin * winner->measured_us &&
            !kiln_stopwatch_compare(b->watch, instance_of(b, at->tactic),
                                    instance_of(b, winner->tactic)))
            KILN_PUSH(tuner->arena, &b->problem->runners_up, *at);
}

static void run(benchmark *b) {
    kiln_stopwatch_prepare(b->watch, b->problem->trial, b->selection->symbols);
    gather_candidates(b);
    time_candidates(b);
    prefer_earlier_winner(b);
    const kiln_candidate *right = first_that_is_right(b);
    kiln_candidate winner = right ? *right
                                  : (kiln_candidate){KILN_PLAIN_TACTIC, kiln_plain_form.family,
                                                     b->selection->winner.estimate_us};
    kiln_declare_winner(b->tuner, b->selection, winner);
    if (right) keep_runners_up(b, right);
    log_timings(b);
}

void kiln_benchmark_problem(kiln_tuner *tuner, kiln_stopwatch *watch, kiln_problem *problem) {
    KILN_EACH (selection, &problem->selections)
        if (selection->shortlisted) run(&(benchmark){tuner, watch, problem, selection});
    KILN_EACH (instance, &problem->trial->instances) {
        const char *failure = kiln_instance_failure(*instance);
        bool is_refused = false;
        KILN_EACH (launch, &(*instance)->program.launches)
            is_refused |= launch->module && launch->module->is_refused;
        if (failure) kiln_problem_drop(tuner, problem, (*instance)->tactic, failure, is_refused);
    }
}
