#include "runtime/weights.h"

#include "base/numbers.h"
#include "runtime/layout.h"
#include "runtime/pack.h"

#include <stdlib.h>
#include <string.h>

enum {
    TILES_A_SLICE = 64,
    ROUND_BYTES = 128 << 20,
    ELEMENTS_A_THREAD = 1 << 18,
    WAVE_BYTES = 24 << 20
};

typedef struct {
    const kiln_pack *pack;
    void *to;
    int64_t first, end;
    int64_t reach; /* its share of the source bytes that the pack spans */
} slice;

/* Packs that are done together. */
typedef struct {
    kiln_arena *arena;
    KILN_LIST(slice) slices;
    int64_t elements;
} wave;

/* A narrow strip of a matrix reads little, but brings in the pages of every row. */
static void add_slices(wave *work, const kiln_pack *pack, void *to) {
    int64_t tiles = kiln_pack_tile_count(pack), span = 1;
    if (!tiles) return;
    for (int axis = 0; axis < pack->rank; axis++)
        span += (pack->size[axis] - 1) * llabs(pack->from_stride[axis]);
    int64_t reach = kiln_ceil_div(span * (int64_t)kiln_dtype_size(pack->from_type), tiles);
    int64_t step = kiln_min(TILES_A_SLICE, kiln_ceil_div(WAVE_BYTES, reach));
    for (int64_t first = 0; first < tiles; first += step) {
        int64_t end = kiln_min(first + step, tiles);
        KILN_PUSH(work->arena, &work->slices, (slice){pack, to, first, end, (end - first) * reach});
    }
}

/* Returns the bytes that the packs fill. */
static int64_t add_buffer(wave *work, const kiln_buffer *buffer, void *to) {
    int64_t filled = 0;
    KILN_EACH (pack, &buffer->packs) {
        /* Checking a plan has just read it whole. */
        if (pack->source->size > WAVE_BYTES) kiln_blob_release_pages(pack->source);
        kiln_pack *simple = KILN_NEW(work->arena, kiln_pack, 1);
        *simple = kiln_pack_simplify(pack);
        add_slices(work, simple, to);
        int64_t elements = 1;
        for (int axis = 0; axis < pack->rank; axis++) elements *= pack->size[axis];
        work->elements += elements;
        filled += elements * kiln_pack_yield(pack) * (int64_t)kiln_dtype_size(pack->to_type);
    }
    return filled;
}

static void pack_slice(void *user, size_t index) {
    const slice *part = (const slice *)user + index;
    kiln_pack_tiles(part->pack, part->to, part->first, part->end);
}

/* In rounds, so that even the largest weight is never resident whole beside its packed copy. */
static void pack_wave(const wave *work, int threads) {
    if (threads <= 0) threads = kiln_core_count();
    threads = (int)kiln_min(threads, 1 + work->elements / ELEMENTS_A_THREAD);
    for (size_t first = 0, count; first < work->slices.count; first += count) {
        slice *round = work->slices.items + first;
        int64_t reach = 0;
        for (count = 0; first + count < work->slices.count && reach < ROUND_BYTES; count++)
            reach += round[count].reach;
        kiln_parallel(threads, count, pack_slice, round);
        for (size_t i = 0; i < count; i++)
            if (!i || round[i].pack->source != round[i - 1].pack->source)
                kiln_blob_release_pages(round[i].pack->source);
    }
}

void kiln_pack_weights(const kiln_buffer *buffer, void *to, int threads) {
    wave work = {kiln_arena_create(kiln_scratch())};
    add_buffer(&work, buffer, to);
    pack_wave(&work, threads);
    kiln_arena_destroy(work.arena);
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
    kiln_arena_destroy(work.arena);
}

/* Weights go in waves, so that little of the file is resident at once. One has at least a buffer.
 */
static size_t end_of_wave(const weight_block *block, size_t first, int64_t bytes) {
    const int64_t *offsets = block->offsets.items;
    size_t end = first + 1;
    while (end < block->buffers.count && offsets[end + 1] - offsets[first] <= bytes) end++;
    return end;
}

/* The large ones go first, so that their sources are resident while the block is still empty. */
static void fill_block(const weight_block *block, char *base, int threads) {
    const int64_t *offsets = block->offsets.items;
    for (int large = 1; large >= 0; large--)
        for (size_t first = 0, end; first < block->buffers.count; first = end) {
            end = end_of_wave(block, first, WAVE_BYTES);
            if ((offsets[end] - offsets[first] > WAVE_BYTES) == large)
                pack_span(block, first, end, base + offsets[first], threads);
        }
}

static void send_block(const weight_block *block, char *base, kiln_device *device,
                       kiln_arena *arena) {
    const int64_t *offsets = block->offsets.items;
    int64_t bytes = kiln_min(kiln_max(block->largest, WAVE_BYTES), offsets[block->buffers.count]);
    char *staging = kiln_pages(arena, (size_t)bytes);
    for (size_t first = 0, end; first < block->buffers.count; first = end) {
        end = end_of_wave(block, first, bytes);
        pack_span(block, first, end, staging, device->threads);
        device->ops->copy(device, KILN_COPY_TO_DEVICE, base + offsets[first], staging,
                          (size_t)(offsets[end] - offsets[first]), NULL);
        device->ops->wait(device, NULL);
    }
}

char **kiln_place_weights(kiln_arena *arena, kiln_device *device, const kiln_program *program) {
    kiln_arena *scratch = kiln_arena_create(kiln_scratch());
    weight_block block = lay_out(scratch, program);
    const int64_t *offsets = block.offsets.items;
    size_t count = block.buffers.count;
    char **addresses = KILN_NEW(arena, char *, program->buffers.count);
    char *base = device->ops->allocate(device, arena, (size_t)offsets[count]);
    for (size_t i = 0; i < count; i++) addresses[block.buffers.items[i]->id] = base + offsets[i];

    if (kiln_device_has(device, KILN_HAS_OWN_MEMORY))
        send_block(&block, base, device, scratch);
    else
        fill_block(&block, base, device->threads);
    kiln_arena_destroy(scratch);
    return addresses;
}
