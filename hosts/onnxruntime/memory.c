/* GPU memory as ONNX Runtime wants it of a provider: an allocator for each card, and copies. */
#include <pthread.h>
#include <stdlib.h>

#include "provider.h"

/* The host allocates a partition's inputs and outputs for every run, and the driver is slow to, so
 * the blocks that were freed last are kept. */
enum { MOST_IDLE = 64, ALIGNMENT = 256 };

typedef struct block {
    void *data;
    size_t size;
    struct block *next;
} block;

struct ep_allocator {
    uint32_t version;
    void *(*allocate)(ep_allocator *, size_t);
    void (*release)(ep_allocator *, void *);
    const ort_memory *(*describe)(const ep_allocator *);
    void *(*reserve)(ep_allocator *, size_t);
    void *defaults[2];

    ort_memory *memory;
    int gpu;
    block *used, *idle; /* the newest first */
};

static ep_allocator allocators[HOST_MOST_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void move(block **from, block **to) {
    block *moved = *from;
    *from = moved->next;
    moved->next = *to;
    *to = moved;
}

static void trim(ep_allocator *self, int kept) {
    block **place = &self->idle;
    for (; *place && kept; kept--) place = &(*place)->next;
    while (*place) {
        block *last = *place;
        *place = last->next;
        host_gpu_free(self->gpu, last->data);
        free(last);
    }
}

static bool add_block(ep_allocator *self, size_t size) {
    kiln_error error;
    block *added = malloc(sizeof *added);
    if (!added) return false;
    *added = (block){host_gpu_allocate(self->gpu, size, &error), size, self->idle};
    if (!added->data) return free(added), false;
    self->idle = added;
    return true;
}

/* In steps of at most an eighth, so that shapes that differ a little share blocks. */
static size_t rounded(size_t size) {
    size_t step = ALIGNMENT;
    while (step <= size / 16) step *= 2;
    return size > SIZE_MAX - step ? size : (size + step - 1) / step * step;
}

static void *allocate(ep_allocator *self, size_t size) {
    size = rounded(size);
    pthread_mutex_lock(&lock);
    block **place = &self->idle;
    while (*place && (*place)->size != size) place = &(*place)->next;
    if (!*place) {
        if (!add_block(self, size)) trim(self, 0), add_block(self, size);
        place = &self->idle;
    }
    void *data = *place ? (*place)->data : NULL;
    if (data) move(place, &self->used);
    pthread_mutex_unlock(&lock);
    return data;
}

static void release(ep_allocator *self, void *data) {
    pthread_mutex_lock(&lock);
    block **place = &self->used;
    while (*place && (*place)->data != data) place = &(*place)->next;
    if (*place) move(place, &self->idle);
    trim(self, MOST_IDLE);
    pthread_mutex_unlock(&lock);
}

static const ort_memory *describe(const ep_allocator *self) { return self->memory; }

ort_status *ep_gpu_memory(int gpu, const ort_memory **memory) {
    ep_allocator *self = &allocators[gpu];
    ort_status *status = NULL;
    if (!self->memory) {
        *self = (ep_allocator){ORT_TABLES, allocate, release, describe, allocate, .gpu = gpu};
        status = ort.new_memory("Cuda", ORT_DEVICE_GPU, ORT_NVIDIA, gpu, 0, 0, 0, &self->memory);
    }
    *memory = self->memory;
    return status;
}

ep_allocator *ep_allocator_of(const ort_memory *memory) {
    return &allocators[ort.place_id(ort.memory_place(memory))];
}

void ep_trim(ep_allocator *allocator) {
    pthread_mutex_lock(&lock);
    trim(allocator, 0);
    pthread_mutex_unlock(&lock);
}

static bool is_ours(const ort_place *place) {
    return ort.place_kind(place) == ORT_DEVICE_GPU && ort.place_vendor(place) == ORT_NVIDIA;
}

static bool can_copy(const ep_transfer *self, const ort_place *from, const ort_place *to) {
    (void)self;
    if (is_ours(from)) return is_ours(to) || ort.place_kind(to) == ORT_DEVICE_CPU;
    return is_ours(to) && ort.place_kind(from) == ORT_DEVICE_CPU;
}

/* This provider has no streams, so each copy is waited for. A stream given is another's. */
static ort_status *copy(ep_transfer *self, const ort_value **from, ort_value **to, void **streams,
                        size_t count) {
    (void)self;
    kiln_error error;
    for (size_t i = 0; i < count; i++) {
        const ort_place *place = ort.value_place(to[i]);
        int gpu = (int)ort.place_id(is_ours(place) ? place : ort.value_place(from[i]));
        const void *source;
        void *destination, *stream = streams && streams[i] ? ort.stream_handle(streams[i]) : NULL;
        size_t size;
        if (!ort_ok(ort.data(from[i], &source), &error) ||
            !ort_ok(ort.writable_data(to[i], &destination), &error) ||
            !ort_ok(ort.byte_count(from[i], &size), &error) ||
            (stream && !host_gpu_wait(gpu, stream, &error)) ||
            !host_gpu_copy(gpu, destination, source, size, &error) ||
            !host_gpu_wait(gpu, NULL, &error))
            return ort_status_of(&error);
    }
    return NULL;
}

static void keep(ep_transfer *self) { (void)self; }

struct ep_transfer {
    uint32_t version;
    void (*release)(ep_transfer *);
    bool (*can_copy)(const ep_transfer *, const ort_place *, const ort_place *);
    ort_status *(*copy)(ep_transfer *, const ort_value **, ort_value **, void **, size_t);
};

ep_transfer *ep_copier(void) {
    static ep_transfer only = {ORT_TABLES, keep, can_copy, copy};
    return &only;
}
