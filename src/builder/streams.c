#include "builder/streams.h"

#include <math.h>

/* What it costs to wait for another stream, rather than start under the last kernel of one's own.
 */
static const double crossing_us = 1.5;

/* For each stream, one more than the index of a layer in it; 0 for none. */
typedef struct {
    uint32_t in[KILN_MOST_STREAMS];
} latest;

typedef struct {
    uint32_t stream, first_launch, last_launch;
    latest waits, follows; /* directly, and through any chain of waits */
    double finish_us;
} layer_place;

typedef struct {
    int streams;
    layer_place *layers;
    size_t count;
    latest *writers, *users; /* by buffer */
    latest tails;
} planner;

static void merge(latest *into, const latest *other) {
    for (int stream = 0; stream < KILN_MOST_STREAMS; stream++)
        if (other->in[stream] > into->in[stream]) into->in[stream] = other->in[stream];
}

static double start_in(const planner *p, const latest *needs, int stream) {
    double start = p->tails.in[stream] ? p->layers[p->tails.in[stream] - 1].finish_us : 0;
    for (int other = 0; other < p->streams; other++)
        if (other != stream && needs->in[other])
            start = fmax(start, p->layers[needs->in[other] - 1].finish_us + crossing_us);
    return start;
}

/* A kernel writes only its own part of a buffer, so writers do not wait for one another,
 * unless the memory has held another value. */
static void place(planner *p, const kiln_program *program, const kiln_group *group,
                  double cost_us) {
    latest needs = {{0}};
    KILN_EACH (input, &group->inputs)
        if (input->view.buffer && kiln_program_has(program, input->view.buffer))
            merge(&needs, &p->writers[input->view.buffer->id]);
    KILN_EACH (output, &group->outputs)
        if (group->overwrites) merge(&needs, &p->users[output->view.buffer->id]);
    int stream = 0;
    for (int other = 1; other < p->streams; other++)
        if (start_in(p, &needs, other) < start_in(p, &needs, stream)) stream = other;
    layer_place *layer = &p->layers[p->count++];
    layer->stream = (uint32_t)stream;
    layer->finish_us = start_in(p, &needs, stream) + cost_us;
    if (p->tails.in[stream]) layer->follows = p->layers[p->tails.in[stream] - 1].follows;
    layer->follows.in[stream] = p->tails.in[stream];
    for (int other = 0; other < p->streams; other++) {
        if (needs.in[other] <= layer->follows.in[other]) continue;
        layer->follows.in[other] = layer->waits.in[other] = needs.in[other];
        merge(&layer->follows, &p->layers[needs.in[other] - 1].follows);
    }
    p->tails.in[stream] = (uint32_t)p->count;
    KILN_EACH (input, &group->inputs)
        if (input->view.buffer && kiln_program_has(program, input->view.buffer))
            p->users[input->view.buffer->id].in[stream] = (uint32_t)p->count;
    KILN_EACH (output, &group->outputs) {
        uint32_t id = output->view.buffer->id;
        p->users[id].in[stream] = p->writers[id].in[stream] = (uint32_t)p->count;
    }
}

/* A buffer must live until the last launch that is not sure to follow each of its users. */
static void widen_lives(const planner *p, kiln_arena *arena, kiln_program *program) {
    latest *horizon = KILN_NEW(arena, latest, p->count);
    for (size_t i = 0; i < p->count; i++)
        for (int stream = 0; stream < p->streams; stream++)
            horizon[p->layers[i].follows.in[stream]].in[stream] = p->layers[i].last_launch;
    for (size_t i = 1; i < p->count; i++) merge(&horizon[i], &horizon[i - 1]);
    KILN_EACH (launch, &program->launches)
        KILN_EACH (argument, &launch->arguments) {
            kiln_buffer *buffer = argument->address.buffer;
            uint32_t until = horizon[launch->layer].in[launch->stream];
            if (buffer && buffer->last_launch < until) buffer->last_launch = until;
        }
}

static void apply(const planner *p, kiln_program *program) {
    KILN_EACH (launch, &program->launches) {
        launch->stream = p->layers[launch->layer].stream;
        launch->waits_for.count = 0;
    }
    for (size_t i = 0; i < p->count; i++)
        for (int stream = 0; stream < p->streams; stream++) {
            uint32_t awaited = p->layers[i].waits.in[stream];
            kiln_launch *first = &program->launches.items[p->layers[i].first_launch];
            if (awaited)
                KILN_PUSH(program->arena, &first->waits_for, p->layers[awaited - 1].last_launch);
        }
}

/* False if some layer has no launch to carry its waits. */
static bool find_launches(planner *p, const kiln_program *program) {
    size_t seen = 0;
    for (uint32_t i = 0; i < program->launches.count; i++) {
        uint32_t layer = program->launches.items[i].layer;
        if (layer == seen) p->layers[seen++].first_launch = i;
        p->layers[layer].last_launch = i;
    }
    return seen == program->layers.count;
}

bool kiln_assign_streams(const kiln_tuner *tuner, kiln_program *program, int streams) {
    planner p = {streams, KILN_NEW(tuner->arena, layer_place, program->layers.count)};
    p.writers = KILN_NEW(tuner->arena, latest, program->buffers.count);
    p.users = KILN_NEW(tuner->arena, latest, program->buffers.count);
    if (program->steps.count != 1 || !find_launches(&p, program)) return false;
    for (size_t i = 0; i < tuner->schedule->tasks.count; i++) {
        const kiln_problem *problem = tuner->problem_of[i];
        if (!problem) continue;
        double cost_us = problem->inherited.count ? problem->inherited_us
                                                  : problem->selections.items[0].winner.measured_us;
        if (cost_us == 0)
            cost_us =
                problem->inherited.count ? 3 : problem->selections.items[0].winner.estimate_us;
        place(&p, program, tuner->schedule->tasks.items[i].group, cost_us);
    }
    apply(&p, program);
    if (!p.tails.in[1]) return false;
    widen_lives(&p, tuner->arena, program);
    return true;
}
