/* Replays the run against a heap. A buffer takes the most recently freed hole that fits it, since
 * that is the memory most likely to be in cache. */
#include "runtime/layout.h"

#include "base/numbers.h"

#include <inttypes.h>

enum { HOLES_TRIED = 64 };

typedef struct block {
    int64_t offset, size;
    bool is_free;
    int64_t until;               /* the last launch of the buffer that is in it */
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

static int64_t occupied_until(const block *neighbour) {
    return neighbour ? neighbour->until : INT64_MAX;
}

/* The end of the hole whose neighbour stays longer, so that the rest soon joins another hole. */
static block *carve(heap *memory, block *hole, int64_t size) {
    if (hole->size == size) {
        unlist(memory, hole);
        return hole;
    }
    block *taken = KILN_NEW(memory->arena, block, 1);
    hole->size -= size;
    if (occupied_until(hole->below) >= occupied_until(hole->above)) {
        *taken = (block){hole->offset, size, .below = hole->below, .above = hole};
        hole->offset += size;
    } else {
        *taken = (block){hole->offset + hole->size, size, .below = hole, .above = hole->above};
    }
    if (taken->below) taken->below->above = taken;
    *(taken->above ? &taken->above->below : &memory->top) = taken;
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

typedef struct lifetime {
    size_t index;
    int64_t size, last;
    block *home;
    struct lifetime *next_arrival, *next_departure;
} lifetime;

/* The buffers that a launch is the first and the last to touch. */
typedef struct {
    lifetime *arrivals, *departures;
} moment;
typedef KILN_LIST(moment) timeline;

static timeline list_lifetimes(kiln_arena *arena, const kiln_program *program,
                               const kiln_buffer *const *buffers, const int64_t *sizes,
                               size_t count) {
    int64_t end = (int64_t)program->launches.count;
    moment *moments = KILN_NEW(arena, moment, (size_t)end + 1);
    for (size_t i = count; i--;) {
        int64_t first = kiln_min(buffers[i]->first_launch, end);
        int64_t last = kiln_max(first, kiln_min(buffers[i]->last_launch, end));
        lifetime *entry = KILN_NEW(arena, lifetime, 1);
        *entry =
            (lifetime){i, sizes[i], last, NULL, moments[first].arrivals, moments[last].departures};
        moments[first].arrivals = moments[last].departures = entry;
    }
    return (timeline){moments, (size_t)end + 1};
}

static int64_t most_live_bytes(const timeline *run) {
    int64_t live = 0, most = 0;
    KILN_EACH (now, run) {
        for (const lifetime *entry = now->arrivals; entry; entry = entry->next_arrival)
            live = kiln_padded_size(live + entry->size);
        most = kiln_max(most, live);
        for (const lifetime *entry = now->departures; entry; entry = entry->next_departure)
            live -= entry->size;
    }
    return most;
}

int64_t kiln_lay_out_buffers(const kiln_program *program, const kiln_buffer *const *buffers,
                             const int64_t *sizes, size_t count, int64_t *offsets) {
    heap memory = {kiln_arena_create(kiln_scratch())};
    timeline run = list_lifetimes(memory.arena, program, buffers, sizes, count);
    release(&memory, claim(&memory, most_live_bytes(&run))); /* no layout needs less */
    KILN_EACH (now, &run) {
        for (lifetime *entry = now->arrivals; entry; entry = entry->next_arrival) {
            offsets[entry->index] = 0;
            if (!entry->size) continue;
            entry->home = claim(&memory, entry->size);
            entry->home->until = entry->last;
            offsets[entry->index] = entry->home->offset;
        }
        for (lifetime *entry = now->departures; entry; entry = entry->next_departure)
            if (entry->home) release(&memory, entry->home);
    }
    int64_t size = memory.top->offset + memory.top->size;
    kiln_arena_destroy(memory.arena);
    return size;
}

int64_t kiln_lay_out_arena(const kiln_program *program, const int64_t *symbols, int64_t *offsets) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    size_t most = program->buffers.count, count = 0;
    const kiln_buffer **buffers = KILN_NEW(arena, const kiln_buffer *, most);
    int64_t *sizes = KILN_NEW(arena, int64_t, most), *placed = KILN_NEW(arena, int64_t, most);
    KILN_EACH (buffer, &program->buffers) {
        if ((*buffer)->kind != KILN_BUFFER_ARENA) continue;
        sizes[count] = kiln_padded_size(kiln_dim_eval((*buffer)->bytes, symbols));
        buffers[count++] = *buffer;
    }
    int64_t size = kiln_lay_out_buffers(program, buffers, sizes, count, placed);
    for (size_t i = 0; i < count; i++) offsets[buffers[i]->id] = placed[i];
    kiln_arena_destroy(arena);
    return size;
}
