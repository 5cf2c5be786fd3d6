#include "cuda/driver/footprint.h"

#include "graph/dim_node.h"

typedef struct {
    bool is_key; /* an input's size, or one that decides a launch's grid or whether it runs */
    kiln_symbol_readers readers;
} symbol_use;

typedef struct {
    kiln_arena *arena;
    symbol_use *uses;
    uint32_t *seen_in; /* by dimension: one more than the last launch that used it */
    uint32_t launch;
} survey;

static void note(survey *s, kiln_dim dim, bool shapes_the_launch) {
    if (!dim || s->seen_in[dim->id] == s->launch + 1) return;
    s->seen_in[dim->id] = s->launch + 1;
    if (dim->kind == KILN_DIM_SYMBOL) {
        symbol_use *use = &s->uses[dim->constant];
        use->is_key |= shapes_the_launch || !dim->late;
        KILN_PUSH(s->arena, &use->readers.launches, s->launch);
    } else if (dim->kind == KILN_DIM_SUM) {
        for (size_t i = 0; i < dim->count; i++) note(s, dim->terms[i].product, shapes_the_launch);
    } else {
        note(s, dim->a, shapes_the_launch);
        note(s, dim->b, shapes_the_launch);
    }
}

static void note_map(survey *s, const kiln_tensor_map *map) {
    for (int axis = 0; axis < map->rank; axis++) {
        note(s, map->size[axis], false);
        note(s, map->stride_bytes[axis], false);
    }
    for (size_t axis = 0; axis < KILN_COUNT(map->lower_corner); axis++) {
        note(s, map->lower_corner[axis], false);
        note(s, map->upper_corner[axis], false);
    }
}

/* The grid goes first, as a dimension is noted once for each launch. */
static void note_launch(survey *s, const kiln_launch *launch) {
    note(s, launch->when, true);
    for (int axis = 0; axis < 3; axis++) note(s, launch->grid[axis], true);
    KILN_EACH (argument, &launch->arguments) {
        note(s, argument->size, false);
        note(s, argument->address.offset, false);
        if (argument->map) note_map(s, argument->map);
    }
}

kiln_footprint kiln_footprint_of(kiln_arena *arena, const kiln_program *program, uint32_t first,
                                 uint32_t count) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    size_t symbol_count = kiln_symbol_count(program->dims);
    survey s = {arena, KILN_NEW(work, symbol_use, symbol_count),
                KILN_NEW(work, uint32_t, program->dims->count)};
    bool *listed = KILN_NEW(work, bool, program->buffers.count);
    kiln_footprint footprint = {0};
    for (s.launch = first; s.launch < first + count; s.launch++) {
        const kiln_launch *launch = &program->launches.items[s.launch];
        note_launch(&s, launch);
        KILN_EACH (argument, &launch->arguments) {
            const kiln_buffer *buffer = argument->address.buffer;
            if (!buffer || buffer->kind == KILN_BUFFER_WEIGHT || listed[buffer->id]) continue;
            listed[buffer->id] = true;
            KILN_PUSH(arena, &footprint.movable, buffer->id);
        }
    }
    for (uint32_t symbol = 0; symbol < symbol_count; symbol++) {
        symbol_use *use = &s.uses[symbol];
        use->readers.symbol = symbol;
        if (use->is_key || 2 * use->readers.launches.count > count)
            KILN_PUSH(arena, &footprint.key, use->readers);
        else if (use->readers.launches.count)
            KILN_PUSH(arena, &footprint.patched, use->readers);
    }
    kiln_arena_destroy(work);
    return footprint;
}
