/* Times a problem's shortlists, and checks each winner. */
#include "builder/stopwatch.h"
#include "builder/summary.h"
#include "builder/tuner.h"

#include <math.h>
#include <stdlib.h>

enum { FINALISTS = 3, ROUNDS = 3, RIVALS = 3 };

typedef struct {
    kiln_tuner *tuner;
    kiln_stopwatch *watch;
    kiln_problem *problem;
    kiln_contest *contest;
    KILN_LIST(kiln_entrant) field;
} race;

static kiln_candidate *candidate_of(const race *r, const char *tactic) {
    return kiln_trial_candidate(r->problem->trial, tactic);
}

static kiln_entrant *find(kiln_entrant *entrants, size_t count, const char *tactic) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(entrants[i].tactic, tactic) == 0) return &entrants[i];
    return NULL;
}

static int by_time(const void *first, const void *second) {
    const kiln_entrant *a = first, *b = second;
    if (a->measured_us != b->measured_us) return a->measured_us < b->measured_us ? -1 : 1;
    if (a->estimate_us != b->estimate_us) return a->estimate_us < b->estimate_us ? -1 : 1;
    return strcmp(a->tactic, b->tactic);
}

static void rank(race *r) { qsort(r->field.items, r->field.count, sizeof(kiln_entrant), by_time); }

/* Winners at other shapes take part too, since one kernel for the whole range is best. */
static void enter_field(race *r) {
    kiln_arena *arena = r->tuner->arena;
    for (size_t i = 0; i < r->contest->shortlisted; i++)
        KILN_PUSH(arena, &r->field, r->contest->entrants.items[i]);
    for (const kiln_contest *other = r->problem->contests.items; other != r->contest; other++) {
        const kiln_entrant *listed =
            find(r->contest->entrants.items, r->contest->entrants.count, other->winner.tactic);
        if (listed && !find(r->field.items, r->field.count, listed->tactic))
            KILN_PUSH(arena, &r->field, *listed);
    }
}

/* A quick round for all, then rounds in turn for the best, so that drift favours none of them. */
static void time_field(race *r) {
    double expected_us = r->field.items[0].estimate_us;
    KILN_EACH (entrant, &r->field) {
        entrant->measured_us =
            kiln_stopwatch_time(r->watch, candidate_of(r, entrant->tactic), expected_us, false);
    }
    rank(r);
    expected_us = r->field.items[0].measured_us;
    double margin = r->tuner->target->costs.timing_noise, best[FINALISTS];
    size_t finalists = 0;
    while (finalists < FINALISTS && finalists < r->field.count &&
           r->field.items[finalists].measured_us < margin * expected_us)
        best[finalists++] = INFINITY;
    if (finalists < 2) return;
    for (int round = 0; round < (expected_us < 2e4 ? ROUNDS : 1); round++)
        for (size_t i = 0; i < finalists; i++)
            best[i] = fmin(best[i],
                           kiln_stopwatch_time(r->watch, candidate_of(r, r->field.items[i].tactic),
                                               expected_us, true));
    for (size_t i = 0; i < finalists; i++) r->field.items[i].measured_us = best[i];
    qsort(r->field.items, finalists, sizeof(kiln_entrant), by_time);
}

static void prefer_earlier_winner(race *r) {
    for (const kiln_contest *other = r->problem->contests.items; other != r->contest; other++) {
        kiln_entrant *same = find(r->field.items, r->field.count, other->winner.tactic),
                     first = r->field.items[0];
        if (!same || same->measured_us > 1.05 * first.measured_us) continue;
        r->field.items[0] = *same;
        *same = first;
        return;
    }
}

/* Where the plain kernel would take long, it is asked only if another entrant disagrees. */
static const char *find_fault(race *r, size_t place) {
    kiln_candidate *candidate = candidate_of(r, r->field.items[place].tactic),
                   *plain = candidate_of(r, KILN_PLAIN_TACTIC);
    if (candidate == plain) return NULL;
    const kiln_entrant *listed =
        find(r->contest->entrants.items, r->contest->entrants.count, KILN_PLAIN_TACTIC);
    bool plain_runs = !kiln_candidate_failure(plain);
    if (!plain_runs || (listed && listed->estimate_us > r->tuner->target->costs.longest_check_us))
        for (size_t i = r->field.count - 1; i > place; i--) {
            kiln_candidate *other = candidate_of(r, r->field.items[i].tactic);
            if (kiln_candidate_failure(other)) continue;
            if (!kiln_stopwatch_compare(r->watch, candidate, other)) return NULL;
            break;
        }
    return plain_runs ? kiln_stopwatch_compare(r->watch, candidate, plain) : NULL;
}

static const kiln_entrant *first_that_is_right(race *r) {
    for (size_t i = 0; i < r->field.count; i++) {
        kiln_candidate *candidate = candidate_of(r, r->field.items[i].tactic);
        if (kiln_candidate_failure(candidate)) continue;
        const char *fault = find_fault(r, i);
        if (!fault) return &r->field.items[i];
        candidate->failure = fault;
        kiln_log(
            r->tuner->config, KILN_LOG_WARNING,
            "%s: the kernel \"%s\" disagrees with the plain one, and is not used (%s); please report it",
            kiln_origin_describe(r->tuner->arena, r->problem->origin), candidate->tactic, fault);
    }
    return NULL;
}

static bool spills(const kiln_candidate *candidate) {
    KILN_EACH (launch, &candidate->program.launches)
        if (launch->module && launch->module->spills) return true;
    return false;
}

static void log_field(const race *r) {
    const char *title =
        kiln_group_describe(r->tuner->arena, r->problem->group, r->contest->symbols);
    KILN_EACH (entrant, &r->field) {
        const kiln_candidate *candidate = candidate_of(r, entrant->tactic);
        if (kiln_candidate_failure(candidate)) continue;
        kiln_log(r->tuner->config, KILN_LOG_VERBOSE, "%s: %s: estimate %.2f us, timed %.2f us%s%s",
                 title, entrant->tactic, entrant->estimate_us, entrant->measured_us,
                 spills(candidate) ? ", spills" : "",
                 entrant->tactic == r->contest->winner.tactic ? ", chosen" : "");
    }
}

void kiln_declare_winner(kiln_tuner *tuner, kiln_contest *contest, kiln_entrant winner) {
    kiln_timing timing = {winner.tactic, llround(winner.measured_us * 1e3)};
    winner.measured_us = (double)timing.nanoseconds / 1e3;
    contest->winner = winner;
    contest->shortlisted = 0;
    kiln_timing_cache_add(tuner->cache, contest->question, timing);
}

/* Those that might yet win in the whole program. */
static void keep_rivals(race *r, const kiln_entrant *winner) {
    const kiln_tuner *tuner = r->tuner;
    if (!kiln_target_has(tuner->target, KILN_HAS_STREAMS) ||
        tuner->config->optimization_level < 3 || r->contest != r->problem->contests.items)
        return;
    double margin = winner->measured_us < 15 ? 1.3 : 1.1;
    for (const kiln_entrant *at = winner + 1;
         at < r->field.items + r->field.count && at <= winner + RIVALS; at++)
        if (at->measured_us < margin * winner->measured_us &&
            !kiln_stopwatch_compare(r->watch, candidate_of(r, at->tactic),
                                    candidate_of(r, winner->tactic)))
            KILN_PUSH(tuner->arena, &r->problem->rivals, *at);
}

static void hold(race *r) {
    kiln_stopwatch_prepare(r->watch, r->problem->trial, r->contest->symbols);
    enter_field(r);
    time_field(r);
    prefer_earlier_winner(r);
    const kiln_entrant *right = first_that_is_right(r);
    kiln_entrant winner =
        right ? *right : (kiln_entrant){KILN_PLAIN_TACTIC, r->contest->winner.estimate_us};
    kiln_declare_winner(r->tuner, r->contest, winner);
    if (right) keep_rivals(r, right);
    log_field(r);
}

void kiln_hold_contests(kiln_tuner *tuner, kiln_stopwatch *watch, kiln_problem *problem) {
    KILN_EACH (contest, &problem->contests)
        if (contest->shortlisted) hold(&(race){tuner, watch, problem, contest});
    KILN_EACH (candidate, &problem->trial->candidates) {
        const char *failure = kiln_candidate_failure(*candidate);
        bool is_refused = false;
        KILN_EACH (launch, &(*candidate)->program.launches)
            is_refused |= launch->module && launch->module->is_refused;
        if (failure) kiln_problem_drop(tuner, problem, (*candidate)->tactic, failure, is_refused);
    }
}
