/* Replays the run against a heap. A buffer takes the most recently freed hole that fits it, since
 * that is the memory most likely to be in cache. */
#include "runtime/layout.h"

#include "base/numbers.h"

#include <inttypes.h>

enum { HOLES_TRIED = 64 };

typedef struct block {
    int64_t offset, size;
    bool is_free;
    struct block *below, *above; /* neighbours in memory */
    struct block *newer, *older; /* among the holes */
} block;

typedef struct {
    kiln_arena *arena;
    block *top, *newest_hole;
} heap;

int64_t kiln_padded_size(int64_t bytes) {
    if (bytes > (int64_t)1 << 46)
        kiln_raise(KILN_ERROR_MEMORY,
                   "out of memory (%" PRId64 " bytes wanted); use smaller shapes", bytes);
    return kiln_round_up(kiln_max(bytes, 0), KILN_BUFFER_ALIGNMENT);
}

static void unlist(heap *memory, block *hole) {
    *(hole->newer ? &hole->newer->older : &memory->newest_hole) = hole->older;
    if (hole->older) hole->older->newer = hole->newer;
    hole->is_free = false;
}

static void absorb_above(heap *memory, block *lower) {
    const block *upper = lower->above;
    lower->size += upper->size;
    lower->above = upper->above;
    *(upper->above ? &upper->above->below : &memory->top) = lower;
}

static void release(heap *memory, block *freed) {
    if (freed->above && freed->above->is_free) {
        unlist(memory, freed->above);
        absorb_above(memory, freed);
    }
    if (freed->below && freed->below->is_free) {
        freed = freed->below;
        unlist(memory, freed);
        absorb_above(memory, freed);
    }
    freed->is_free = true;
    freed->newer = NULL;
    freed->older = memory->newest_hole;
    if (freed->older) freed->older->newer = freed;
    memory->newest_hole = freed;
}

/* The start of the hole; the rest keeps its place among the holes. */
static block *carve(heap *memory, block *hole, int64_t size) {
    if (hole->size == size) {
        unlist(memory, hole);
        return hole;
    }
    block *taken = KILN_NEW(memory->arena, block, 1);
    *taken = (block){hole->offset, size, .below = hole->below, .above = hole};
    if (hole->below) hole->below->above = taken;
    hole->below = taken;
    hole->offset += size;
    hole->size -= size;
    return taken;
}

static block *claim(heap *memory, int64_t size) {
    block *hole = memory->newest_hole, *top = memory->top;
    for (int tries = 0; hole && tries < HOLES_TRIED; tries++, hole = hole->older)
        if (hole->size >= size) return carve(memory, hole, size);
    if (top && top->is_free) {
        top->size = kiln_max(top->size, size);
        return carve(memory, top, size);
    }
    block *fresh = KILN_NEW(memory->arena, block, 1);
    *fresh = (block){top ? kiln_padded_size(top->offset + top->size) : 0, size, .below = top};
    if (top) top->above = fresh;
    return memory->top = fresh;
}

typedef struct tenant {
    const kiln_buffer *buffer;
    block *home;
    struct tenant *next_arrival, *next_departure;
} tenant;

int64_t kiln_lay_out_arena(const kiln_program *program, const int64_t *symbols, int64_t *offsets) {
    heap memory = {kiln_arena_create(kiln_scratch())};
    int64_t last_moment = (int64_t)program->launches.count;
    tenant **arrivals = KILN_NEW(memory.arena, tenant *, (size_t)last_moment + 1);
    tenant **departures = KILN_NEW(memory.arena, tenant *, (size_t)last_moment + 1);
    for (size_t id = program->buffers.count; id--;) {
        const kiln_buffer *buffer = program->buffers.items[id];
        if (buffer->kind != KILN_BUFFER_ARENA) continue;
        int64_t first = kiln_min(buffer->first_launch, last_moment);
        int64_t last = kiln_max(first, kiln_min(buffer->last_launch, last_moment));
        tenant *entry = KILN_NEW(memory.arena, tenant, 1);
        *entry = (tenant){buffer, NULL, arrivals[first], departures[last]};
        arrivals[first] = departures[last] = entry;
    }
    for (int64_t moment = 0; moment <= last_moment; moment++) {
        for (tenant *entry = arrivals[moment]; entry; entry = entry->next_arrival) {
            int64_t size = kiln_padded_size(kiln_dim_eval(entry->buffer->bytes, symbols));
            entry->home = size ? claim(&memory, size) : NULL;
            offsets[entry->buffer->id] = size ? entry->home->offset : 0;
        }
        for (tenant *entry = departures[moment]; entry; entry = entry->next_departure)
            if (entry->home) release(&memory, entry->home);
    }
    int64_t size = memory.top ? memory.top->offset + memory.top->size : 0;
    kiln_arena_destroy(memory.arena);
    return size;
}
