#include "runtime/late.h"

#include "runtime/context.h"
#include "runtime/layout.h"

static uint32_t *count_reserves(kiln_arena *arena, const kiln_program *program) {
    uint32_t *counts = KILN_NEW(arena, uint32_t, program->buffers.count);
    KILN_EACH (step, &program->steps)
        if (step->kind == KILN_STEP_RESERVE) counts[step->reserve.at.buffer->id]++;
    return counts;
}

/* What a branch or a loop hands on is sized by several steps, or keeps its contents. */
static bool begins_in(const kiln_step *segment, const kiln_step *step, const uint32_t *reserves) {
    const kiln_buffer *buffer = step->reserve.at.buffer;
    return buffer->kind == KILN_BUFFER_LATE && reserves[buffer->id] == 1 &&
           !step->reserve.keeps_contents && step->reserve.bytes == buffer->bytes &&
           buffer->first_launch >= segment->segment.first_launch &&
           buffer->first_launch - segment->segment.first_launch < segment->segment.count;
}

kiln_late_arena **kiln_find_late_arenas(kiln_arena *arena, const kiln_program *program,
                                        const kiln_device *device) {
    const kiln_step *steps = program->steps.items;
    kiln_late_arena **found = KILN_NEW(arena, kiln_late_arena *, program->steps.count);
    /* A GPU's launches overlap, and its streams were assigned for buffers that lie apart. */
    if (kiln_device_has(device, KILN_HAS_OWN_MEMORY)) return found;
    const uint32_t *reserves = count_reserves(arena, program);
    for (size_t at = 0; at < program->steps.count; at++) {
        if (steps[at].kind != KILN_STEP_SEGMENT) continue;
        for (size_t i = at; i-- > 0;) {
            if (steps[i].kind == KILN_STEP_CHECK) continue;
            if (steps[i].kind != KILN_STEP_RESERVE) break;
            if (!begins_in(&steps[at], &steps[i], reserves)) continue;
            if (!found[at]) found[at] = KILN_NEW(arena, kiln_late_arena, 1);
            found[i] = found[at];
            KILN_PUSH(arena, &found[at]->buffers, steps[i].reserve.at.buffer);
        }
        if (!found[at]) continue;
        found[at]->sizes = KILN_NEW(arena, int64_t, found[at]->buffers.count);
        found[at]->offsets = KILN_NEW(arena, int64_t, found[at]->buffers.count);
    }
    return found;
}

void kiln_place_late_arena(kiln_context *context, kiln_late_arena *late) {
    size_t count = late->buffers.count;
    for (size_t i = 0; i < count; i++) {
        int64_t size =
            kiln_padded_size(kiln_dim_eval(late->buffers.items[i]->bytes, context->symbols));
        if (size != late->sizes[i]) late->size = -1;
        late->sizes[i] = size;
    }
    if (late->size < 0)
        late->size = kiln_lay_out_buffers(context->engine->program, late->buffers.items,
                                          late->sizes, count, late->offsets);
    char *base = kiln_reserve(context, &late->memory, (size_t)late->size, false);
    for (size_t i = 0; i < count; i++)
        context->buffers[late->buffers.items[i]->id] = base + late->offsets[i];
}
