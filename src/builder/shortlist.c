/* Which tactics are worth compiling and timing, and at which shapes. */
#include "builder/summary.h"
#include "builder/tuner.h"

#include <math.h>
#include <stdlib.h>

static const size_t shortlist_by_level[] = {1, 2, 4, 8, 16, SIZE_MAX};

static int by_estimate(const void *first, const void *second) {
    const kiln_entrant *a = first, *b = second;
    if (a->estimate_us != b->estimate_us) return a->estimate_us < b->estimate_us ? -1 : 1;
    return strcmp(a->tactic, b->tactic);
}

static size_t weight_bytes(const kiln_group *group) {
    size_t bytes = 0;
    KILN_EACH (input, &group->inputs)
        if (input->view.constant) bytes += input->view.constant->size;
    return bytes;
}

static bool worth_timing(const kiln_tuner *tuner, const kiln_problem *problem,
                         const kiln_contest *contest) {
    if (!tuner->cache || !contest->runnable || problem->is_too_large) return false;
    double best_us = contest->entrants.items[0].estimate_us;
    if (best_us < tuner->target->costs.least_timed_us && tuner->config->optimization_level < 5)
        return false;
    /* Each entrant packs a copy of the weights, and the host must hold them all. */
    if (!kiln_target_has(tuner->target, KILN_HAS_OWN_MEMORY) &&
        weight_bytes(problem->group) > 256 << 20)
        return false;
    if (contest == problem->contests.items) return true;
    /* The far end of a range can be too large to try. */
    return best_us < 5e4 &&
           kiln_dim_eval(kiln_group_bytes(tuner->dims, problem->group), contest->symbols) < 1 << 30;
}

static bool is_same_family(const char *a, const char *b) {
    return strncmp(a, b, strcspn(a, " ") + 1) == 0;
}

static size_t better_in_family(const kiln_contest *contest, size_t place) {
    size_t better = 0;
    for (size_t i = 0; i < place; i++)
        better += is_same_family(contest->entrants.items[i].tactic,
                                 contest->entrants.items[place].tactic);
    return better;
}

/* Estimates compare less well between families than within one, so each gets a chance. */
static size_t add_other_families(kiln_contest *contest, size_t count) {
    kiln_entrant *entrants = contest->entrants.items;
    for (size_t i = count;
         i < contest->entrants.count && entrants[i].estimate_us < 2 * entrants[0].estimate_us;
         i++) {
        if (!strchr(entrants[i].tactic, ' ') || better_in_family(contest, i)) continue;
        kiln_entrant promoted = entrants[i];
        memmove(entrants + count + 1, entrants + count, (i - count) * sizeof *entrants);
        entrants[count++] = promoted;
    }
    return count;
}

/* Compiling is most of a build's time. So each group gets a few candidates, and spare ones go by
 * its share of the network's time; a network of many groups has fewer to spare. */
static size_t allowance(const kiln_tuner *tuner, const kiln_problem *problem) {
    int level = tuner->config->optimization_level;
    if (!tuner->backend->compile || level < 3 || level == 5) return shortlist_by_level[level];
    double share = kiln_problem_estimate(problem) / tuner->estimate_us;
    double spare = fmax(100, fmin(220, 330 - 3 * (double)tuner->problems.count));
    return (size_t)fmax(2, fmin(12, 1.5 + spare * share)) * (size_t)(level - 2);
}

static size_t shortlist(const kiln_tuner *tuner, const kiln_problem *problem,
                        kiln_contest *contest) {
    enum { HOPELESS = 8 };
    int level = tuner->config->optimization_level;
    size_t most = allowance(tuner, problem), count = 0;
    if (contest != problem->contests.items && most > 2 && level < 5) most = (most + 1) / 2;
    const kiln_entrant *entrants = contest->entrants.items;
    while (count < most && count < contest->entrants.count &&
           (level == 5 || entrants[count].estimate_us <= HOPELESS * entrants[0].estimate_us))
        count++;
    if (level >= 3) count = add_other_families(contest, count);
    return count > 1 ? count : 0;
}

static uint64_t question_of(const kiln_problem *problem, const kiln_contest *contest) {
    uint64_t hash = kiln_hash(problem->key, KILN_TACTIC_KEY_LENGTH, (uint64_t)contest->size);
    for (size_t i = 0; i < contest->shortlisted; i++) {
        const char *tactic = contest->entrants.items[i].tactic;
        hash = kiln_hash(tactic, strlen(tactic), hash);
    }
    return hash;
}

static void add_contest(kiln_tuner *tuner, kiln_problem *problem, kiln_contest contest) {
    kiln_tactics tactics = {0};
    kiln_backend_for(tuner->backend, problem->group->anchor)
        ->list(tuner->target, problem->group, contest.symbols, tuner->arena, &tactics);
    if (!tactics.count) KILN_PUSH(tuner->arena, &tactics, {KILN_PLAIN_TACTIC, 1});
    KILN_EACH (tactic, &tactics)
        KILN_PUSH(tuner->arena, &contest.entrants, {tactic->name, tactic->estimate_us});
    qsort(contest.entrants.items, contest.entrants.count, sizeof(kiln_entrant), by_estimate);
    contest.winner = contest.entrants.items[0];
    KILN_PUSH(tuner->arena, &problem->contests, contest);
}

void kiln_add_contests(kiln_tuner *tuner, kiln_problem *problem) {
    double apart = tuner->config->verify_tactics ? 1 : 2;
    kiln_dim size = kiln_group_size(tuner->dims, problem->group);
    bool late = kiln_group_is_late(problem->group);
    for (int i = 0; i < tuner->points.count; i++) {
        const int64_t *symbols = tuner->points.symbols[i];
        kiln_contest contest = {symbols, kiln_dim_eval(size, symbols),
                                !late && (problem->valid_points >> i & 1)};
        contest.runnable &= contest.size > 0;
        bool is_new = !i || contest.runnable;
        KILN_EACH (other, &problem->contests)
            is_new &= (double)contest.size > apart * (double)other->size ||
                      (double)other->size > apart * (double)contest.size;
        if (is_new) add_contest(tuner, problem, contest);
    }
}

void kiln_add_for_verifying(const kiln_tuner *tuner, kiln_trial *trial,
                            const kiln_contest *contest) {
    int level = tuner->config->optimization_level;
    for (size_t i = 0; i < contest->entrants.count; i++)
        if (level >= 3 || better_in_family(contest, i) < shortlist_by_level[level])
            kiln_trial_candidate(trial, contest->entrants.items[i].tactic);
}

double kiln_problem_estimate(const kiln_problem *problem) {
    return problem->contests.count ? problem->contests.items[0].entrants.items[0].estimate_us *
                                         (double)problem->group_count
                                   : 0;
}

/* A cache may come from anyone, so it only chooses among the tactics that apply. */
static const kiln_timing *recall(const kiln_tuner *tuner, const kiln_contest *contest) {
    const kiln_timing *known = kiln_timing_cache_find(tuner->cache, contest->question);
    KILN_EACH (entrant, &contest->entrants)
        if (known && !strcmp(entrant->tactic, known->tactic)) return known;
    return NULL;
}

void kiln_draw_shortlist(kiln_tuner *tuner, const kiln_problem *problem, kiln_contest *contest) {
    if (worth_timing(tuner, problem, contest))
        contest->shortlisted = shortlist(tuner, problem, contest);
    contest->question = question_of(problem, contest);
    const kiln_timing *known = contest->shortlisted ? recall(tuner, contest) : NULL;
    if (known) {
        contest->winner.tactic = known->tactic;
        contest->winner.measured_us = (double)known->nanoseconds / 1e3;
        contest->shortlisted = 0;
    }
    if (contest->shortlisted) return;
    kiln_log(tuner->config, KILN_LOG_VERBOSE, "%s: %s: %s %.2f us",
             kiln_group_describe(tuner->arena, problem->group, contest->symbols),
             contest->winner.tactic, known ? "from the timing cache," : "untimed, estimate",
             known ? contest->winner.measured_us : contest->winner.estimate_us);
}

bool kiln_refill_shortlist(const kiln_problem *problem, kiln_contest *contest) {
    size_t failed = 0, listed = contest->shortlisted;
    for (size_t i = 0; i < listed; i++)
        failed += kiln_candidate_failure(kiln_trial_candidate(
                      problem->trial, contest->entrants.items[i].tactic)) != NULL;
    if (!failed || listed - failed >= 2) return false;
    contest->shortlisted =
        2 * listed < contest->entrants.count ? 2 * listed : contest->entrants.count;
    return contest->shortlisted > listed;
}
