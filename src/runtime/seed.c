#include "runtime/seed.h"

typedef struct {
    uint64_t random, counted;
} seed;
_Static_assert(sizeof(seed) == KILN_SEED_WORDS * sizeof(uint32_t), "as the primitive has it");

static void send(kiln_context *context, const seed *from, void *stream) {
    context->device->ops->copy(context->device, KILN_COPY_TO_DEVICE, context->seed.data, from,
                               sizeof *from, stream);
}

void kiln_create_seed(kiln_context *context) {
    KILN_EACH (buffer, &context->engine->program->buffers)
        if ((*buffer)->kind == KILN_BUFFER_SEED)
            context->buffers[(*buffer)->id] =
                kiln_reserve(context, &context->seed, sizeof(seed), false);
    if (!context->seed.data) return;
    send(context, &(seed){0}, context->own_stream);
    context->device->ops->wait(context->device, context->own_stream);
}

void kiln_clear_seed(kiln_context *context) {
    if (context->seed.data) send(context, &(seed){0}, context->frame.stream);
}

/* The clock and the address set apart processes, forked ones too, that run the same plan. */
static seed next_seed(kiln_engine *engine) {
    uint64_t count = ++engine->seeds_drawn, counted = kiln_hash(&count, sizeof count, 0);
    double now = kiln_seconds();
    return (seed){kiln_hash(&now, sizeof now, counted ^ (uintptr_t)engine), counted};
}

static void stage_seed(void *user) {
    kiln_context *context = user;
    *(seed *)context->seed_staging.data = next_seed(context->engine);
}

void kiln_draw_seed(kiln_context *context) {
    if (!context->seed.data || context->repeats_noise) return;
    void *stream = context->frame.stream;
    if (context->frame.is_captured) {
        char *staged = kiln_reserve_pinned(context, &context->seed_staging, sizeof(seed));
        context->device->ops->call_in_graph(context->device, stream, stage_seed, context);
        send(context, (const seed *)staged, stream);
    } else {
        seed drawn = next_seed(context->engine);
        send(context, &drawn, stream); /* the driver copies pageable memory before it returns */
    }
}
