/* Any order of launches that the streams allow must give the same bits, in an arena that is reused.
 */
#include "builder/streams.h"
#include "expect.h"
#include "graph/build.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

#include <stdlib.h>

enum { SIDE = 8, BYTES = sizeof(float) * SIDE * SIDE, VALUES = 40 };

static uint64_t state;

static size_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 33) % limit;
}

static kiln_graph *random_graph(void) {
    kiln_graph *graph = kiln_graph_create(kiln_scratch());
    kiln_builder b = {graph, &graph->body};
    kiln_shape shape = kiln_shape_of_ints(&b, 2, (const int64_t[]){SIDE, SIDE});
    kiln_value *values[VALUES] = {kiln_parameter(&b, KILN_FLOAT32, &shape)};
    for (size_t i = 1; i < VALUES; i++) {
        kiln_value *pair[2] = {values[i - 1 - below(i < 6 ? i : 6)]};
        pair[1] = values[below(i)];
        if (below(3) == 0) {
            kiln_value *tall = kiln_concat(&b, pair, 2, 0);
            values[i] = kiln_matmul(&b, kiln_swap_axes(&b, tall, 0, 1), tall);
        } else {
            values[i] = kiln_matmul(&b, pair[0], pair[1]);
        }
        values[i] = kiln_unary(&b, KILN_SIN, values[i]);
    }
    kiln_value *sum = values[VALUES - 1];
    for (size_t i = VALUES - 6; i < VALUES - 1; i++)
        sum = kiln_binary(&b, KILN_ADD, sum, values[i]);
    KILN_PUSH(graph->arena, &graph->inputs, {"x"});
    KILN_PUSH(graph->arena, &graph->outputs, {"y"});
    KILN_PUSH(graph->arena, &graph->body.results, sum);
    kiln_graph_prune(graph);
    return graph;
}

static bool may_start(const kiln_program *program, const bool *done, size_t index) {
    const kiln_launch *launch = &program->launches.items[index];
    for (size_t i = 0; i < index; i++)
        if (!done[i] && program->launches.items[i].stream == launch->stream) return false;
    KILN_EACH (other, &launch->waits_for)
        if (!done[*other]) return false;
    return !done[index];
}

/* Runs a launch of the favoured stream whenever it can, to get that stream as far ahead as may be.
 */
static const void *run(kiln_device *device, const kiln_program *program, uint32_t favoured) {
    kiln_arena *arena = kiln_scratch();
    char **buffers = kiln_place_weights(arena, device, program), *output = NULL;
    int64_t *offsets = KILN_NEW(arena, int64_t, program->buffers.count);
    char *memory =
        device->ops->allocate(device, arena, (size_t)kiln_lay_out_arena(program, NULL, offsets));
    KILN_EACH (at, &program->buffers) {
        char **address = &buffers[(*at)->id];
        if ((*at)->kind == KILN_BUFFER_ARENA) *address = memory + offsets[(*at)->id];
        if ((*at)->kind == KILN_BUFFER_OUTPUT) *address = output = kiln_alloc(arena, BYTES, 1);
        if ((*at)->kind == KILN_BUFFER_INPUT)
            kiln_fill_random(KILN_FLOAT32, *address = kiln_alloc(arena, BYTES, 1),
                             (int64_t)SIDE * SIDE, 0);
    }
    kiln_queue *queue =
        device->ops->open_queue(device->ops->load(device, arena, program), arena, NULL);
    size_t count = program->launches.count;
    bool *done = KILN_NEW(arena, bool, count);
    for (size_t turn = 0; turn < count; turn++) {
        size_t next = count;
        for (size_t i = 0; i < count; i++)
            if (may_start(program, done, i) &&
                (next == count || program->launches.items[i].stream == favoured))
                next = i;
        EXPECT(next < count);
        device->ops->run(queue, &(kiln_frame){NULL, buffers}, (uint32_t)next, 1);
        done[next] = true;
    }
    return output;
}

static void every_order_agrees(void) {
    kiln_arena *arena = kiln_scratch();
    kiln_device *device = kiln_cpu_open(arena, 1);
    int spread = 0;
    for (int attempt = 0; attempt < 50; attempt++) {
        kiln_graph *graph = random_graph();
        kiln_tuner tuner = {arena,
                            device->target,
                            device,
                            &kiln_cpu_backend,
                            kiln_config_or_defaults(NULL),
                            graph->dims,
                            kiln_schedule_graph(arena, graph, device->target, &kiln_cpu_backend)};
        kiln_tune(&tuner, graph);
        KILN_EACH (problem, &tuner.problems)
            (*problem)->selections.items[0].winner.measured_us = 2 + (double)below(9);
        kiln_program *program = kiln_assemble(&tuner, arena, false);
        const void *in_order = run(device, program, 0);
        spread += kiln_assign_streams(&tuner, program, KILN_MOST_STREAMS);
        for (uint32_t stream = 0; stream < KILN_MOST_STREAMS; stream++)
            EXPECT(memcmp(run(device, program, stream), in_order, BYTES) == 0);
    }
    EXPECT(spread > 40);
}

int main(void) { return RUN(every_order_agrees); }
