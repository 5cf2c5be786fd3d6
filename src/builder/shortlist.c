/* Which tactics are worth compiling and timing. */
#include "builder/summary.h"
#include "builder/tuner.h"

#include <math.h>

static const size_t shortlist_by_level[] = {1, 2, 4, 8, 16, SIZE_MAX};

kiln_candidate *kiln_find_candidate(const kiln_candidates *candidates, kiln_tactic tactic) {
    KILN_EACH (candidate, candidates)
        if (kiln_tactic_equal(candidate->tactic, tactic)) return candidate;
    return NULL;
}

static size_t count_eligible(const kiln_selection *selection) {
    size_t count = 0;
    KILN_EACH (candidate, &selection->candidates) count += !candidate->is_last_resort;
    return count;
}

size_t kiln_weight_bytes(const kiln_group *group) {
    size_t bytes = 0;
    KILN_EACH (input, &group->inputs)
        if (input->view.constant) bytes += input->view.constant->size;
    return bytes;
}

static bool worth_timing(const kiln_tuner *tuner, const kiln_problem *problem,
                         const kiln_selection *selection) {
    if (!tuner->cache || !selection->runnable || problem->is_too_large) return false;
    /* A second run would see the first one's results, and the data decides how long each takes. */
    if (problem->group->is_in_place) return false;
    double best_us = selection->candidates.items[0].estimate_us;
    if (best_us < tuner->target->costs.least_timed_us && tuner->config->optimization_level < 5)
        return false;
    /* Each candidate packs a copy of the weights, and the host must hold them all. */
    if (!kiln_target_has(tuner->target, KILN_HAS_OWN_MEMORY) &&
        kiln_weight_bytes(problem->group) > 256 << 20)
        return false;
    if (selection == problem->selections.items) return true;
    /* The far end of a range can be too large to try. */
    return best_us < 5e4 && kiln_dim_eval(kiln_group_bytes(tuner->dims, problem->group),
                                          selection->symbols) < 1 << 30;
}

static bool is_same_family(kiln_tactic a, kiln_tactic b) {
    return strcmp(a.form->family, b.form->family) == 0;
}

static size_t better_in_family(const kiln_selection *selection, size_t place) {
    size_t better = 0;
    for (size_t i = 0; i < place; i++)
        better += is_same_family(selection->candidates.items[i].tactic,
                                 selection->candidates.items[place].tactic);
    return better;
}

/* Estimates compare less well between families than within one, so each gets a chance. */
static size_t add_other_families(kiln_selection *selection, size_t count) {
    kiln_candidate *candidates = selection->candidates.items;
    for (size_t i = count;
         i < count_eligible(selection) && candidates[i].estimate_us < 2 * candidates[0].estimate_us;
         i++) {
        if (kiln_is_plain(candidates[i].tactic) || better_in_family(selection, i)) continue;
        kiln_candidate promoted = candidates[i];
        memmove(candidates + count + 1, candidates + count, (i - count) * sizeof *candidates);
        candidates[count++] = promoted;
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
                        kiln_selection *selection) {
    enum { HOPELESS = 8 };
    int level = tuner->config->optimization_level;
    size_t most = allowance(tuner, problem), count = 0;
    if (selection != problem->selections.items && most > 2 && level < 5) most = (most + 1) / 2;
    const kiln_candidate *candidates = selection->candidates.items;
    while (count < most && count < count_eligible(selection) &&
           (level == 5 || candidates[count].estimate_us <= HOPELESS * candidates[0].estimate_us))
        count++;
    if (level >= 3 && tuner->backend->compile) count = add_other_families(selection, count);
    return count > 1 ? count : 0;
}

static uint64_t question_of(const kiln_problem *problem, const kiln_selection *selection) {
    uint64_t hash =
        kiln_hash(problem->key, KILN_TACTIC_KEY_LENGTH, (uint64_t)selection->sizes[KILN_SIZE_WORK]);
    const int64_t *rows = &selection->sizes[KILN_SIZE_ROWS];
    if (*rows != 1) hash = kiln_hash(rows, sizeof *rows, hash);
    for (size_t i = 0; i < selection->shortlisted; i++) {
        const char *name = selection->candidates.items[i].name;
        hash = kiln_hash(name, strlen(name), hash);
    }
    return hash;
}

void kiln_add_for_verifying(const kiln_tuner *tuner, kiln_trial *trial,
                            const kiln_selection *selection) {
    int level = tuner->config->optimization_level;
    for (size_t i = 0; i < selection->candidates.count; i++)
        if (level >= 3 || !tuner->backend->compile ||
            better_in_family(selection, i) < shortlist_by_level[level])
            kiln_trial_instance(trial, selection->candidates.items[i].tactic);
}

double kiln_problem_estimate(const kiln_problem *problem) {
    return problem->selections.count
               ? problem->selections.items[0].candidates.items[0].estimate_us *
                     (double)problem->group_count
               : 0;
}

/* A cache may come from anyone, so it only chooses among the tactics that apply. */
static bool recall(const kiln_tuner *tuner, kiln_selection *selection) {
    kiln_timing known = kiln_timing_cache_find(tuner->cache, selection->question);
    kiln_tactic tactic;
    if (!known.tactic || !kiln_backend_parse(tuner->backend, known.tactic, &tactic)) return false;
    const kiln_candidate *candidate = kiln_find_candidate(&selection->candidates, tactic);
    if (!candidate || candidate->is_last_resort) return false;
    selection->winner = *candidate;
    selection->winner.measured_us = (double)known.nanoseconds / 1e3;
    selection->shortlisted = 0;
    return true;
}

/* For bench/fit_costs.py. */
static void log_estimates(const kiln_tuner *tuner, const kiln_problem *problem,
                          const kiln_selection *selection) {
    const char *title = kiln_group_describe(tuner->arena, problem->group, selection->symbols);
    KILN_EACH (candidate, &selection->candidates)
        kiln_log(tuner->config, KILN_LOG_VERBOSE, "%s: %s: listed at %.9g us", title,
                 candidate->name, candidate->estimate_us);
}

void kiln_draw_shortlist(kiln_tuner *tuner, const kiln_problem *problem,
                         kiln_selection *selection) {
    if (worth_timing(tuner, problem, selection))
        selection->shortlisted = shortlist(tuner, problem, selection);
    selection->question = question_of(problem, selection);
    if (tuner->config->optimization_level == 5) log_estimates(tuner, problem, selection);
    bool known = selection->shortlisted && recall(tuner, selection);
    if (selection->shortlisted) return;
    kiln_log(tuner->config, KILN_LOG_VERBOSE, "%s: %s: %s %.2f us",
             kiln_group_describe(tuner->arena, problem->group, selection->symbols),
             selection->winner.name, known ? "from the timing cache," : "untimed, estimate",
             known ? selection->winner.measured_us : selection->winner.estimate_us);
}

bool kiln_refill_shortlist(const kiln_problem *problem, kiln_selection *selection) {
    size_t failed = 0, listed = selection->shortlisted;
    for (size_t i = 0; i < listed; i++)
        failed += kiln_instance_failure(kiln_trial_instance(
                      problem->trial, selection->candidates.items[i].tactic)) != NULL;
    if (!failed || listed - failed >= 2) return false;
    size_t eligible = count_eligible(selection);
    selection->shortlisted = 2 * listed < eligible ? 2 * listed : eligible;
    return selection->shortlisted > listed;
}
