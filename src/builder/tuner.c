#include "builder/tuner.h"

#include "builder/guess.h"
#include "builder/stopwatch.h"
#include "builder/summary.h"
#include "builder/verify.h"

static void find_problems(kiln_tuner *tuner) {
    kiln_arena *arena = tuner->arena;
    kiln_map by_key = {.arena = arena}, inherited = {.arena = arena};
    if (tuner->earlier)
        KILN_EACH (layer, &tuner->earlier->layers)
            if (layer->key && strlen(layer->key) >= KILN_TACTIC_KEY_LENGTH)
                *kiln_map_slot(&inherited, layer->key, KILN_TACTIC_KEY_LENGTH) = layer;
    size_t count = tuner->schedule->tasks.count;
    tuner->problem_of = KILN_NEW(arena, kiln_problem *, count);
    tuner->key_of = KILN_NEW(arena, const char *, count);
    for (size_t i = 0; i < count; i++) {
        const kiln_task *task = &tuner->schedule->tasks.items[i];
        if (!task->group) continue;
        const char *key = tuner->key_of[i] = kiln_group_key(arena, tuner->target, task->group);
        void **slot = kiln_map_slot(&by_key, key, KILN_TACTIC_KEY_LENGTH);
        if (!*slot) {
            kiln_problem problem = {task->group, task->origin, key, .is_optional = task->replaces};
            const kiln_layer *layer = kiln_map_find(&inherited, key, KILN_TACTIC_KEY_LENGTH);
            if (layer) kiln_problem_inherit(tuner, &problem, layer);
            *slot = kiln_copy(arena, &problem, 1, sizeof problem);
            KILN_PUSH(arena, &tuner->problems, *slot);
        }
        tuner->problem_of[i] = *slot;
        tuner->problem_of[i]->group_count++;
    }
}

static void draw_shortlists(kiln_tuner *tuner, const kiln_graph *graph) {
    tuner->points =
        kiln_tuning_points(tuner->arena, graph, tuner->schedule, kiln_usual_point(tuner, graph));
    const uint32_t *valid = kiln_valid_points(tuner->arena, tuner->schedule, &tuner->points);
    for (size_t i = 0; i < tuner->schedule->tasks.count; i++) {
        kiln_problem *problem = tuner->problem_of[i];
        if (!problem || problem->group != tuner->schedule->tasks.items[i].group) continue;
        problem->valid_points = valid[i];
        if (!problem->inherited.count) kiln_add_selections(tuner, problem);
    }
    kiln_drop_unlikely_fusions(tuner);
    KILN_EACH (problem, &tuner->problems)
        if (!(*problem)->is_optional) tuner->estimate_us += kiln_problem_estimate(*problem);
    KILN_EACH (problem, &tuner->problems)
        KILN_EACH (selection, &(*problem)->selections)
            kiln_draw_shortlist(tuner, *problem, selection);
}

static bool needs_timing(const kiln_problem *problem) {
    KILN_EACH (selection, &problem->selections)
        if (selection->shortlisted) return true;
    return false;
}

/* A plugin has one tactic, and no reference to check it against. */
static bool is_plugin(const kiln_tuner *tuner, const kiln_problem *problem) {
    return kiln_backend_for(tuner->backend, problem->group->anchor) == &kiln_plugin_backend;
}

static bool refill_shortlists(const kiln_tuner *tuner) {
    bool refilled = false;
    KILN_EACH (problem, &tuner->problems)
        KILN_EACH (selection, &(*problem)->selections)
            refilled |= kiln_refill_shortlist(*problem, selection);
    return refilled;
}

static void verify_all(kiln_tuner *tuner) {
    kiln_text faults = {.arena = tuner->arena};
    KILN_EACH (at, &tuner->problems) {
        const kiln_problem *problem = *at;
        kiln_report_progress(tuner->config, "verifying kernels", at - tuner->problems.items,
                             (int64_t)tuner->problems.count);
        if (is_plugin(tuner, problem)) continue;
        size_t known_faults = faults.length;
        KILN_EACH (selection, &problem->selections) {
            const char *title = kiln_format(
                tuner->arena, "%s, %s", kiln_origin_describe(tuner->arena, problem->origin),
                kiln_group_describe(tuner->arena, problem->group, selection->symbols));
            kiln_verify_trial(problem->trial, selection->runnable ? selection->symbols : NULL,
                              title, &faults);
            if (faults.length > known_faults) break;
            KILN_EACH (instance, &problem->trial->instances)
                kiln_log(tuner->config, KILN_LOG_VERBOSE, "%s: %s: %s", title, (*instance)->name,
                         selection->runnable && tuner->device ? "verified" : "compiled");
        }
    }
    if (faults.length)
        kiln_raise(KILN_ERROR_INTERNAL, "some kernels are faulty; please report it:%s",
                   faults.data);
}

static kiln_status attempt(void (*step)(void *user), void *user, kiln_error *error) {
    KILN_GUARD(error);
    step(user);
    return kiln_guard_leave();
}

bool kiln_if_memory_allows(void (*step)(void *user), void *user) {
    kiln_error error;
    kiln_status status = attempt(step, user, &error);
    if (status && status != KILN_ERROR_MEMORY) kiln_raise(status, "%s", error.message);
    return !status;
}

typedef struct {
    kiln_tuner *tuner;
    kiln_arena *parent, *arena; /* the second holds the stopwatch */
    kiln_stopwatch *watch;
    kiln_problem *problem;
    size_t next, *module_ends; /* by problem, in the batch that is compiling */
} timing;

static void benchmark_problem(void *user) {
    const timing *t = user;
    kiln_benchmark_problem(t->tuner, t->watch, t->problem);
}

static bool has_cold_weights(const kiln_tuner *tuner) {
    size_t bytes = 0;
    KILN_EACH (problem, &tuner->problems)
        if (!(*problem)->is_optional)
            bytes += kiln_weight_bytes((*problem)->group) * (*problem)->group_count;
    return kiln_target_has(tuner->target, KILN_HAS_OWN_MEMORY) &&
           bytes > 2 * (size_t)tuner->target->l2_bytes;
}

static void new_stopwatch(timing *t) {
    kiln_arena_destroy(t->arena);
    t->arena = kiln_arena_create(t->parent);
    t->watch = kiln_stopwatch_create(t->arena, t->tuner->device, has_cold_weights(t->tuner));
}

static void time_problem(timing *t, kiln_problem *problem) {
    t->problem = problem;
    if (kiln_if_memory_allows(benchmark_problem, t)) return;
    kiln_trial_unload(problem->trial);
    new_stopwatch(t);
    KILN_EACH (selection, &problem->selections) selection->shortlisted = 0;
    kiln_log(t->tuner->config, KILN_LOG_INFO,
             "%s: too little memory is free to time its kernels, so the cost model chooses",
             kiln_origin_describe(t->arena, problem->origin));
}

static void time_the_rest(timing *t) {
    kiln_tuner *tuner = t->tuner;
    double start = kiln_seconds();
    int64_t count = (int64_t)tuner->problems.count;
    for (int64_t i = 0; i < count; i++) {
        kiln_report_progress(tuner->config, "timing kernels", i, count);
        if (needs_timing(tuner->problems.items[i])) time_problem(t, tuner->problems.items[i]);
    }
    kiln_report_progress(tuner->config, "timing kernels", count, count);
    kiln_log(tuner->config, KILN_LOG_VERBOSE, "timed the kernels in %.2f s",
             kiln_seconds() - start);
}

/* While later ones compile. A problem with a failure waits for its shortlist to be refilled. */
static bool time_next(void *user, size_t ready) {
    timing *t = user;
    if (t->next == t->tuner->problems.count || t->module_ends[t->next] > ready) return false;
    kiln_problem *problem = t->tuner->problems.items[t->next++];
    if (!problem->trial || !needs_timing(problem)) return true;
    KILN_EACH (instance, &problem->trial->instances)
        if (kiln_instance_failure(*instance)) return true;
    time_problem(t, problem);
    return true;
}

/* Choices that are settled join the batch too, so that there need be no second one. */
static bool make_trial(kiln_tuner *tuner, kiln_problem *problem) {
    bool verifying = tuner->config->verify_tactics;
    if (is_plugin(tuner, problem)) return false;
    if (!verifying && !needs_timing(problem) && !tuner->backend->compile) return false;
    if (!problem->trial)
        problem->trial =
            kiln_trial_create(tuner->arena, tuner->target, tuner->device, tuner->backend,
                              tuner->dims, problem->group, problem->origin);
    KILN_EACH (selection, &problem->selections) {
        kiln_trial_instance(problem->trial, selection->winner.tactic);
        if (verifying) kiln_add_for_verifying(tuner, problem->trial, selection);
        for (size_t i = 0; i < selection->shortlisted; i++)
            kiln_trial_instance(problem->trial, selection->candidates.items[i].tactic);
    }
    if (verifying || needs_timing(problem)) kiln_trial_instance(problem->trial, KILN_PLAIN_TACTIC);
    return true;
}

static void make_trials(timing *t) {
    kiln_tuner *tuner = t->tuner;
    KILN_LIST(kiln_module *) modules = {0};
    for (size_t i = 0; i < tuner->problems.count; i++) {
        kiln_problem *problem = tuner->problems.items[i];
        if (make_trial(tuner, problem))
            KILN_EACH (module, &problem->trial->builder->program->modules)
                KILN_PUSH(tuner->arena, &modules, *module);
        t->module_ends[i] = modules.count;
    }
    t->next = 0;
    kiln_compile_modules(tuner, modules.items, modules.count,
                         (kiln_meanwhile){t->watch ? time_next : NULL, t});
}

static void run_trials(kiln_tuner *tuner) {
    kiln_arena *arena = kiln_arena_create(tuner->arena);
    timing t = {tuner, arena, .module_ends = KILN_NEW(arena, size_t, tuner->problems.count)};
    if (tuner->device) tuner->device->ops->enter(tuner->device, arena);
    if (!tuner->config->verify_tactics) new_stopwatch(&t);
    do make_trials(&t);
    while (refill_shortlists(tuner));
    if (t.watch)
        time_the_rest(&t);
    else
        verify_all(tuner);
    kiln_arena_destroy(arena);
}

void kiln_tune(kiln_tuner *tuner, const kiln_graph *graph) {
    const kiln_config *config = tuner->config;
    tuner->compiled.arena = tuner->arena;
    tuner->points = kiln_tuning_points(tuner->arena, graph, tuner->schedule, NULL);
    kiln_find_shared_weights(tuner);
    find_problems(tuner);
    draw_shortlists(tuner, graph);
    bool runs = config->verify_tactics;
    KILN_EACH (problem, &tuner->problems) runs |= needs_timing(*problem);
    if (runs) run_trials(tuner);
    kiln_settle_fusions(tuner);
}

static void remove_candidate(kiln_candidates *candidates, kiln_tactic tactic) {
    size_t kept = 0;
    KILN_EACH (candidate, candidates)
        if (!kiln_tactic_equal(candidate->tactic, tactic)) candidates->items[kept++] = *candidate;
    candidates->count = kept;
}

void kiln_problem_drop(kiln_tuner *tuner, kiln_problem *problem, kiln_tactic tactic,
                       const char *reason, bool is_fault) {
    if (problem->inherited.count) {
        problem->inherited.count = 0;
        kiln_add_selections(tuner, problem);
        return;
    }
    const char *name = kiln_tactic_text(tuner->arena, tactic);
    if (is_fault && !is_plugin(tuner, problem))
        kiln_log(tuner->config, KILN_LOG_WARNING,
                 "%s: the kernel \"%s\" does not compile, and is not used; please report it:\n%s",
                 kiln_origin_describe(tuner->arena, problem->origin), name, reason);
    else
        kiln_log(tuner->config, KILN_LOG_VERBOSE, "%s: %s: failed: %s",
                 kiln_group_describe(tuner->arena, problem->group, tuner->points.symbols[0]), name,
                 reason);
    remove_candidate(&problem->runners_up, tactic);
    KILN_EACH (selection, &problem->selections) {
        remove_candidate(&selection->candidates, tactic);
        if (is_plugin(tuner, problem))
            kiln_raise(KILN_ERROR_ARGUMENT, "%s: its plugin does not compile:\n%s",
                       kiln_origin_describe(tuner->arena, problem->origin), reason);
        if (!selection->candidates.count)
            kiln_raise(KILN_ERROR_INTERNAL,
                       "%s: no kernel works for it; please report it. The last was \"%s\": %s",
                       kiln_origin_describe(tuner->arena, problem->origin), name, reason);
        if (kiln_tactic_equal(selection->winner.tactic, tactic))
            selection->winner = selection->candidates.items[0];
    }
}
