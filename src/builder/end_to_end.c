#include "builder/end_to_end.h"

#include "builder/stopwatch.h"
#include "builder/streams.h"
#include "builder/summary.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

#include <math.h>
#include <stdlib.h>

static const double budget_seconds = 3, short_kernel_us = 20;

typedef struct {
    kiln_tuner *tuner;
    kiln_arena *arena, *loaded;
    kiln_program *program; /* holds every runner-up; all but the winners are switched off */
    kiln_queue *queue;
    kiln_frame frame;
    char **buffers;
    int64_t arena_bytes;
    int passes, streams;
    const kiln_graph *graph;
} network_benchmark;

static void switch_to(network_benchmark *s, const kiln_problem *problem, kiln_tactic tactic) {
    KILN_EACH (span, &problem->spans)
        for (size_t i = span->first; span->has_alternatives && i < span->end; i++)
            s->program->launches.items[i].when =
                kiln_dim_constant(s->tuner->dims, kiln_tactic_equal(span->tactic, tactic));
}

static void place_ports(network_benchmark *s) {
    kiln_device *device = s->tuner->device;
    KILN_EACH (at, &s->program->buffers) {
        const kiln_buffer *buffer = *at;
        if (buffer->kind == KILN_BUFFER_WEIGHT || buffer->kind == KILN_BUFFER_ARENA) continue;
        int64_t size = kiln_padded_size(kiln_dim_eval(buffer->bytes, s->frame.symbols) + 1);
        s->buffers[buffer->id] = device->ops->allocate(device, s->arena, (size_t)size);
        if (buffer->kind == KILN_BUFFER_INPUT)
            kiln_upload_random(device, s->graph->body.params.items[buffer->port]->dtype,
                               s->buffers[buffer->id], size);
    }
}

/* Loads the program with its streams as they now are. False if that would take far more memory. */
static bool load(network_benchmark *s) {
    kiln_device *device = s->tuner->device;
    int64_t *offsets = KILN_NEW(s->arena, int64_t, s->program->buffers.count);
    int64_t size = kiln_lay_out_arena(s->program, s->frame.symbols, offsets);
    if (s->loaded && size > 2 * s->arena_bytes + (64 << 20)) return false;
    if (!s->loaded) s->arena_bytes = size;
    kiln_arena_destroy(s->loaded);
    s->loaded = kiln_arena_create(s->arena);
    char *memory = device->ops->allocate(device, s->loaded, (size_t)kiln_padded_size(size + 1));
    KILN_EACH (buffer, &s->program->buffers)
        if ((*buffer)->kind == KILN_BUFFER_ARENA)
            s->buffers[(*buffer)->id] = memory + offsets[(*buffer)->id];
    s->queue = device->ops->open_queue(device->ops->load(device, s->loaded, s->program), s->loaded,
                                       &s->frame.stream);
    return true;
}

static double time_once(const network_benchmark *s) {
    return s->tuner->device->ops->time(s->queue, &s->frame, 0, (uint32_t)s->program->launches.count,
                                       s->passes);
}

/* A runner-up must win every round, so that noise seldom unseats a winner. */
static double advantage_us(network_benchmark *s, const kiln_problem *problem, kiln_tactic winner,
                           kiln_tactic runner_up) {
    enum { ROUNDS = 3 };
    double least = INFINITY;
    for (int round = 0; round < ROUNDS && least > 0; round++) {
        switch_to(s, problem, runner_up);
        double runner_up_us = time_once(s);
        switch_to(s, problem, winner);
        least = fmin(least, time_once(s) - runner_up_us);
    }
    return least;
}

static void settle(network_benchmark *s, kiln_problem *problem) {
    kiln_selection *selection = &problem->selections.items[0];
    KILN_EACH (runner_up, &problem->runners_up) {
        double gain_us = advantage_us(s, problem, selection->winner.tactic, runner_up->tactic);
        kiln_log(s->tuner->config, KILN_LOG_VERBOSE,
                 "%s: %s: gains %.2f us on %s in the whole program%s",
                 kiln_group_describe(s->arena, problem->group, selection->symbols), runner_up->name,
                 gain_us, selection->winner.name, gain_us > 0 ? ", chosen" : "");
        if (gain_us <= 0) continue;
        kiln_declare_winner(s->tuner, selection, *runner_up);
        switch_to(s, problem, runner_up->tactic);
    }
}

static double weight_of(const kiln_problem *problem) {
    return problem->selections.items[0].winner.measured_us * (double)problem->spans.count /
           (double)(problem->runners_up.count + 1);
}

static int heaviest_first(const void *first, const void *second) {
    double a = weight_of(*(kiln_problem *const *)first),
           b = weight_of(*(kiln_problem *const *)second);
    return (a < b) - (a > b);
}

static void settle_ties(network_benchmark *s) {
    const kiln_tuner *tuner = s->tuner;
    size_t count = tuner->problems.count;
    kiln_problem **problems =
        kiln_copy(s->arena, (const void *)tuner->problems.items, count, sizeof(void *));
    qsort((void *)problems, count, sizeof(void *), heaviest_first);
    double deadline = kiln_seconds() + budget_seconds * (tuner->config->optimization_level - 2);
    for (size_t i = 0; i < count && kiln_seconds() < deadline; i++) {
        kiln_report_progress(tuner->config, "timing the network", (int64_t)i, (int64_t)count);
        settle(s, problems[i]);
    }
    kiln_report_progress(tuner->config, "timing the network", (int64_t)count, (int64_t)count);
}

static double best_time(const network_benchmark *s) {
    return fmin(time_once(s), fmin(time_once(s), time_once(s)));
}

static void choose_streams(network_benchmark *s) {
    double best_us = best_time(s);
    kiln_log(s->tuner->config, KILN_LOG_VERBOSE, "the whole program in one stream: %.1f us",
             best_us);
    for (int streams = 2; streams <= KILN_MOST_STREAMS; streams *= 2) {
        if (!kiln_assign_streams(s->tuner, s->program, streams) || !load(s)) break;
        double microseconds = best_time(s);
        kiln_log(s->tuner->config, KILN_LOG_VERBOSE, "the whole program in %d streams: %.1f us",
                 streams, microseconds);
        if (microseconds > 0.99 * best_us) continue;
        s->streams = streams;
        best_us = microseconds;
    }
}

/* A multiprocessor must empty before it divides its memory anew between L1 and shared. Short
 * kernels thus overlap better if all take the most shared memory, but some then miss L1, or crowd.
 */
static void set_carveout(network_benchmark *s, kiln_problem *problem, bool prefers_shared) {
    problem->prefers_shared = prefers_shared;
    KILN_EACH (span, &problem->spans) kiln_set_carveout(s->program, span, prefers_shared);
}

static void try_without_carveout(network_benchmark *s, kiln_problem *const *problems,
                                 size_t count) {
    enum { ROUNDS = 3 };
    bool *had = KILN_NEW(s->arena, bool, count), is_faster = true;
    for (size_t i = 0; i < count; i++) had[i] = problems[i]->prefers_shared;
    for (int round = 0; round < ROUNDS && is_faster; round++) {
        for (size_t i = 0; i < count; i++) set_carveout(s, problems[i], false);
        double without_us = time_once(s);
        for (size_t i = 0; i < count; i++) set_carveout(s, problems[i], had[i]);
        is_faster = without_us < time_once(s);
    }
    for (size_t i = 0; i < count && is_faster; i++) set_carveout(s, problems[i], false);
}

static void choose_carveouts(network_benchmark *s) {
    const kiln_tuner *tuner = s->tuner;
    double deadline = kiln_seconds() + budget_seconds / 2 * (tuner->config->optimization_level - 2);
    KILN_EACH (problem, &tuner->problems)
        if ((*problem)->prefers_shared && kiln_seconds() < deadline)
            try_without_carveout(s, problem, 1);
    try_without_carveout(s, tuner->problems.items, tuner->problems.count);
    size_t count = 0;
    KILN_EACH (problem, &tuner->problems) count += (*problem)->prefers_shared;
    kiln_log(tuner->config, KILN_LOG_VERBOSE,
             "the whole program with %zu of %zu kinds of kernel preferring shared memory: %.1f us",
             count, tuner->problems.count, time_once(s));
}

static uint64_t network_question(const kiln_tuner *tuner) {
    uint64_t hash = 0;
    for (size_t i = 0; i < tuner->schedule->tasks.count; i++)
        if (tuner->key_of[i]) hash = kiln_hash(tuner->key_of[i], KILN_TACTIC_KEY_LENGTH, hash);
    return hash;
}

static bool can_benchmark(const kiln_tuner *tuner) {
    if (!tuner->cache || !kiln_target_has(tuner->target, KILN_HAS_STREAMS) ||
        tuner->config->optimization_level < 3 || tuner->schedule->tasks.count < 3)
        return false;
    KILN_EACH (task, &tuner->schedule->tasks)
        if (task->kind != KILN_TASK_GROUP) return false;
    KILN_EACH (problem, &tuner->problems)
        if (!(*problem)->selections.items[0].runnable || (*problem)->is_too_large) return false;
    return true;
}

static void benchmark(void *user) {
    network_benchmark *s = user;
    kiln_tuner *tuner = s->tuner;
    s->program = kiln_assemble(tuner, s->arena, true);
    s->buffers = kiln_place_weights(s->arena, tuner->device, s->program);
    s->frame = (kiln_frame){tuner->points.symbols[0], s->buffers};
    KILN_EACH (problem, &tuner->problems)
        switch_to(s, *problem, (*problem)->selections.items[0].winner.tactic);
    place_ports(s);
    load(s);
    s->passes = time_once(s) < 600 ? 3 : 1;
    bool overlaps = kiln_target_has(tuner->target, KILN_HAS_DEPENDENT_LAUNCH);
    KILN_EACH (problem, &tuner->problems) {
        const kiln_candidate *winner = &(*problem)->selections.items[0].winner;
        double us = winner->measured_us > 0 ? winner->measured_us : winner->estimate_us;
        set_carveout(s, *problem, overlaps && us < short_kernel_us);
    }
    settle_ties(s);
    choose_streams(s);
    if (!overlaps) return;
    kiln_assign_streams(tuner, s->program, s->streams);
    if (load(s))
        choose_carveouts(s);
    else
        KILN_EACH (problem, &tuner->problems) (*problem)->prefers_shared = false;
}

static uint64_t carveout_question(uint64_t network, const kiln_problem *problem) {
    return kiln_hash(problem->key, KILN_TACTIC_KEY_LENGTH, ~network);
}

static void remember(const network_benchmark *s, uint64_t network) {
    kiln_timing_cache_add_number(s->tuner->cache, network, s->streams);
    KILN_EACH (problem, &s->tuner->problems)
        if ((*problem)->prefers_shared)
            kiln_timing_cache_add_number(s->tuner->cache, carveout_question(network, *problem),
                                         true);
}

int kiln_benchmark_network(kiln_tuner *tuner, const kiln_graph *graph) {
    if (!can_benchmark(tuner)) return 1;
    uint64_t network = network_question(tuner);
    int64_t known = kiln_timing_cache_number(tuner->cache, network);
    if (known >= 1 && known <= KILN_MOST_STREAMS) {
        KILN_EACH (problem, &tuner->problems)
            (*problem)->prefers_shared =
                kiln_timing_cache_number(tuner->cache, carveout_question(network, *problem));
        return (int)known;
    }
    double start = kiln_seconds();
    network_benchmark s = {tuner, kiln_arena_create(tuner->arena), .passes = 1, .streams = 1,
                           .graph = graph};
    tuner->device->ops->enter(tuner->device, s.arena);
    if (kiln_if_memory_allows(benchmark, &s))
        remember(&s, network);
    else
        kiln_log(tuner->config, KILN_LOG_INFO,
                 "too little memory is free to time the whole network");
    kiln_arena_destroy(s.arena);
    kiln_log(tuner->config, KILN_LOG_VERBOSE, "timed the whole program in %.2f s",
             kiln_seconds() - start);
    return s.streams;
}
