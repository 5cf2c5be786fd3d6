#include "runtime/weights.h"

#include "base/numbers.h"
#include "runtime/layout.h"
#include "runtime/pack.h"

#include <string.h>

enum { TILES_A_SLICE = 64, ELEMENTS_A_THREAD = 1 << 18, WAVE_BYTES = 24 << 20 };

typedef struct {
    const kiln_pack *pack;
    void *to;
    int64_t first, end;
} slice;

/* Packs that are done together. */
typedef struct {
    kiln_arena *arena;
    KILN_LIST(slice) slices;
    int64_t elements;
} wave;

/* Returns the bytes that the packs fill. */
static int64_t add_buffer(wave *work, const kiln_buffer *buffer, void *to) {
    int64_t filled = 0;
    KILN_EACH (pack, &buffer->packs) {
        kiln_pack *simple = KILN_NEW(work->arena, kiln_pack, 1);
        *simple = kiln_pack_simplify(pack);
        int64_t tiles = kiln_pack_tile_count(simple), elements = 1;
        for (int64_t first = 0; first < tiles; first += TILES_A_SLICE)
            KILN_PUSH(work->arena, &work->slices,
                      (slice){simple, to, first, kiln_min(first + TILES_A_SLICE, tiles)});
        for (int axis = 0; axis < pack->rank; axis++) elements *= pack->size[axis];
        work->elements += elements;
        filled += elements * (int64_t)kiln_dtype_size(pack->to_type);
    }
    return filled;
}

static void pack_slice(void *user, size_t index) {
    const slice *part = (const slice *)user + index;
    kiln_pack_tiles(part->pack, part->to, part->first, part->end);
}

static void pack_wave(const wave *work, int threads) {
    if (threads <= 0) threads = kiln_core_count();
    kiln_parallel((int)kiln_min(threads, 1 + work->elements / ELEMENTS_A_THREAD),
                  work->slices.count, pack_slice, work->slices.items);
}

void kiln_pack_weights(const kiln_buffer *buffer, void *to, int threads) {
    wave work = {kiln_arena_create(kiln_scratch())};
    add_buffer(&work, buffer, to);
    pack_wave(&work, threads);
    kiln_arena_destroy(work.arena);
}

static void release_sources(const wave *work) {
    const kiln_blob *previous = NULL;
    KILN_EACH (part, &work->slices) {
        const kiln_blob *source = part->pack->source;
        if (source != previous) kiln_blob_release_pages(source);
        previous = source;
    }
}

/* Weight buffers side by side; `offsets` has one more entry, for the end. */
typedef struct {
    KILN_LIST(const kiln_buffer *) buffers;
    KILN_LIST(int64_t) offsets;
    int64_t largest;
} weight_block;

static weight_block lay_out(kiln_arena *arena, const kiln_program *program) {
    weight_block block = {0};
    int64_t end = 0;
    KILN_PUSH(arena, &block.offsets, end);
    KILN_EACH (buffer, &program->buffers) {
        if ((*buffer)->kind != KILN_BUFFER_WEIGHT) continue;
        int64_t bytes = kiln_padded_size(kiln_dim_usual((*buffer)->bytes));
        block.largest = kiln_max(block.largest, bytes);
        KILN_PUSH(arena, &block.buffers, *buffer);
        KILN_PUSH(arena, &block.offsets, end = kiln_padded_size(end + bytes));
    }
    return block;
}

/* Packs buffers first..end-1 into host memory that starts with the first. */
static void pack_span(const weight_block *block, size_t first, size_t end, char *to, int threads) {
    wave work = {kiln_arena_create(kiln_scratch())};
    for (size_t i = first; i < end; i++) {
        const kiln_buffer *buffer = block->buffers.items[i];
        char *place = to + (block->offsets.items[i] - block->offsets.items[first]);
        int64_t bytes = kiln_dim_usual(buffer->bytes);
        if (add_buffer(&work, buffer, place) != bytes) memset(place, 0, (size_t)bytes);
    }
    pack_wave(&work, threads);
    release_sources(&work);
    kiln_arena_destroy(work.arena);
}

char **kiln_place_weights(kiln_arena *arena, kiln_device *device, const kiln_program *program) {
    kiln_arena *scratch = kiln_arena_create(kiln_scratch());
    weight_block block = lay_out(scratch, program);
    const int64_t *offsets = block.offsets.items;
    size_t count = block.buffers.count;
    char **addresses = KILN_NEW(arena, char *, program->buffers.count);
    char *base = device->ops->allocate(device, arena, (size_t)offsets[count]);
    for (size_t i = 0; i < count; i++) addresses[block.buffers.items[i]->id] = base + offsets[i];

    /* In waves, so that little of the file is resident at once and one staging area serves. */
    int64_t room = kiln_min(kiln_max(block.largest, WAVE_BYTES), offsets[count]);
    char *staging = device->is_cuda ? kiln_pages(scratch, (size_t)room) : NULL;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && offsets[end + 1] - offsets[first] <= room) end++;
        pack_span(&block, first, end, staging ? staging : base + offsets[first], device->threads);
        if (!staging) continue;
        device->ops->copy(device, KILN_COPY_TO_DEVICE, base + offsets[first], staging,
                          (size_t)(offsets[end] - offsets[first]), NULL);
        device->ops->wait(device, NULL);
    }
    kiln_arena_destroy(scratch);
    return addresses;
}
