#include "builder/stopwatch.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

#include <math.h>

enum {
    TYPE_COUNT = KILN_INT4 + 1,
    ALIGNMENT = 256,
    PATTERN_ELEMENTS = 65521, /* a prime, so that no stride lines up with it */
    SAMPLES = 16384,
    MOST_COPIES = 16
};

typedef struct {
    kiln_arena *arena;
    char *data;
    int64_t size;
} pool;

struct kiln_stopwatch {
    kiln_arena *arena;
    kiln_device *device;
    bool has_cold_weights;
    pool random[TYPE_COUNT], scratch, host, copies;

    kiln_trial *trial;
    kiln_arena *loaded; /* the trial's weights and code */
    char **buffers;
    const int64_t *symbols;
    kiln_frame frames[MOST_COPIES];
};

kiln_stopwatch *kiln_stopwatch_create(kiln_arena *arena, kiln_device *device,
                                      bool has_cold_weights) {
    kiln_stopwatch *watch = KILN_NEW(arena, kiln_stopwatch, 1);
    watch->arena = arena;
    watch->device = device;
    watch->has_cold_weights = has_cold_weights;
    return watch;
}

/* Returns whether the memory is new. */
static bool reserve(kiln_stopwatch *watch, pool *memory, int64_t size) {
    if (size <= memory->size) return false;
    kiln_arena_destroy(memory->arena);
    *memory = (pool){0};
    memory->arena = kiln_arena_create(watch->arena);
    const kiln_device_ops *ops = watch->device->ops;
    memory->data = (memory == &watch->host ? ops->allocate_pinned : ops->allocate)(
        watch->device, memory->arena, (size_t)size);
    memory->size = size;
    return true;
}

/* Fills device memory with copies of a pattern on the host. */
static void tile(kiln_device *device, char *to, int64_t size, const void *pattern,
                 int64_t pattern_size) {
    int64_t done = kiln_min(size, pattern_size);
    device->ops->copy(device, KILN_COPY_TO_DEVICE, to, pattern, (size_t)done, NULL);
    for (; done < size; done *= 2)
        device->ops->copy(device, KILN_COPY_ON_DEVICE, to + done, to,
                          (size_t)kiln_min(done, size - done), NULL);
    device->ops->wait(device, NULL);
}

void kiln_upload_random(kiln_device *device, kiln_dtype dtype, char *to, int64_t size) {
    int64_t element = (int64_t)kiln_dtype_size(dtype),
            count = kiln_min(PATTERN_ELEMENTS, size / element);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    void *pattern = kiln_alloc(arena, (size_t)count, (size_t)element);
    kiln_fill_random(dtype, pattern, count, 0);
    tile(device, to, size, pattern, count * element);
    kiln_arena_destroy(arena);
}

static int64_t size_of(const kiln_stopwatch *watch, const kiln_buffer *buffer) {
    return kiln_max(0, kiln_dim_eval(buffer->bytes, watch->symbols));
}

typedef struct {
    pool *pool; /* NULL until it is placed, and for weights */
    int64_t offset;
} slot;

static void take(const kiln_stopwatch *watch, slot *slots, const kiln_buffer *buffer, pool *from,
                 int64_t *used) {
    if (!buffer || buffer->kind == KILN_BUFFER_WEIGHT || slots[buffer->id].pool) return;
    slots[buffer->id] = (slot){from, *used};
    *used += kiln_round_up(size_of(watch, buffer) + 1, ALIGNMENT);
}

static void place_activations(kiln_stopwatch *watch) {
    const kiln_trial *trial = watch->trial;
    size_t count = trial->builder->program->buffers.count;
    slot *slots = KILN_NEW(watch->loaded, slot, count);
    int64_t random[TYPE_COUNT] = {0}, outputs = 0;
    KILN_EACH (input, &trial->group.inputs) {
        kiln_dtype dtype = input->value->dtype;
        take(watch, slots, input->view.buffer, &watch->random[dtype], &random[dtype]);
    }
    KILN_EACH (output, &trial->group.outputs)
        take(watch, slots, output->view.buffer, &watch->scratch, &outputs);
    int64_t scratch = outputs;
    KILN_EACH (instance, &trial->instances) {
        int64_t used = outputs;
        KILN_EACH (launch, &(*instance)->program.launches)
            KILN_EACH (argument, &launch->arguments)
                take(watch, slots, argument->address.buffer, &watch->scratch, &used);
        scratch = kiln_max(scratch, used);
    }
    for (kiln_dtype dtype = 0; dtype < TYPE_COUNT; dtype++)
        if (reserve(watch, &watch->random[dtype], random[dtype]))
            kiln_upload_random(watch->device, dtype, watch->random[dtype].data, random[dtype]);
    reserve(watch, &watch->scratch, scratch);
    for (size_t i = 0; i < count; i++)
        if (slots[i].pool) watch->buffers[i] = slots[i].pool->data + slots[i].offset;
}

/* Repeats would find in L2 the weights that a run reads from memory, so they take turns with
 * copies. Small weights need none, as the kernel before prefetches them. */
static void link_frames(kiln_stopwatch *watch) {
    const kiln_program *program = watch->trial->builder->program;
    kiln_device *device = watch->device;
    int64_t size = 0, cycle = 2 * device->target->l2_bytes;
    KILN_EACH (buffer, &program->buffers)
        if ((*buffer)->kind == KILN_BUFFER_WEIGHT)
            size += kiln_padded_size(size_of(watch, *buffer));
    int64_t count =
        watch->has_cold_weights && size * MOST_COPIES >= cycle ? kiln_ceil_div(cycle, size) : 1;
    reserve(watch, &watch->copies, (count - 1) * size);
    watch->frames[0] = (kiln_frame){watch->symbols, watch->buffers};
    char *to = watch->copies.data;
    for (int64_t i = 1; i < count; i++) {
        char **buffers = kiln_copy(watch->loaded, (const void *)watch->buffers,
                                   program->buffers.count, sizeof *buffers);
        KILN_EACH (at, &program->buffers) {
            const kiln_buffer *buffer = *at;
            if (buffer->kind != KILN_BUFFER_WEIGHT) continue;
            device->ops->copy(device, KILN_COPY_ON_DEVICE, to, buffers[buffer->id],
                              (size_t)size_of(watch, buffer), NULL);
            buffers[buffer->id] = to;
            to += kiln_padded_size(size_of(watch, buffer));
        }
        watch->frames[i - 1].next = &watch->frames[i];
        watch->frames[i] = (kiln_frame){watch->symbols, buffers, .next = watch->frames};
    }
    device->ops->wait(device, NULL);
}

void kiln_stopwatch_prepare(kiln_stopwatch *watch, kiln_trial *trial, const int64_t *symbols) {
    if (trial != watch->trial) {
        if (watch->trial) kiln_trial_unload(watch->trial);
        kiln_arena_destroy(watch->loaded);
        watch->loaded = NULL;
        watch->trial = trial;
        watch->loaded = kiln_arena_create(watch->arena);
        watch->buffers = kiln_place_weights(watch->loaded, watch->device, trial->builder->program);
    }
    watch->symbols = symbols;
    place_activations(watch);
    link_frames(watch);
}

static double run(kiln_stopwatch *watch, kiln_instance *instance, int repeats) {
    return kiln_instance_run(watch->trial, instance, watch->loaded, watch->frames, repeats);
}

double kiln_stopwatch_time(kiln_stopwatch *watch, kiln_instance *instance, double expected_us,
                           bool careful) {
    if (kiln_instance_failure(instance)) return INFINITY;
    /* A GPU warms up as it times, and needs two passes for one launch to overlap the next. */
    bool is_queued = kiln_device_has(watch->device, KILN_HAS_STREAMS);
    if (!is_queued && !instance->queue) run(watch, instance, 0);
    double repeats = fmin((careful ? 400 : 150) / fmax(expected_us, 1), careful ? 32 : 12);
    double microseconds =
        run(watch, instance, (int)fmax(repeats, is_queued && expected_us < 1e3 ? 2 : 1));
    return instance->failure ? INFINITY : microseconds;
}

static void poison_outputs(kiln_stopwatch *watch) {
    unsigned char poison[4096];
    KILN_EACH (output, &watch->trial->group.outputs) {
        const kiln_buffer *buffer = output->view.buffer;
        memset(poison, kiln_poison_byte(output->value->dtype), sizeof poison);
        tile(watch->device, watch->buffers[buffer->id], size_of(watch, buffer), poison,
             sizeof poison);
    }
}

/* Scattered elements, and the last ones, where partial tiles lie. */
static double *sample(kiln_stopwatch *watch, const kiln_operand *output, int64_t *count) {
    const kiln_buffer *buffer = output->view.buffer;
    kiln_device *device = watch->device;
    const char *data = watch->buffers[buffer->id];
    if (kiln_device_has(device, KILN_HAS_OWN_MEMORY)) {
        reserve(watch, &watch->host, size_of(watch, buffer));
        device->ops->copy(device, KILN_COPY_TO_HOST, watch->host.data, data,
                          (size_t)size_of(watch, buffer), NULL);
        device->ops->wait(device, NULL);
        data = watch->host.data;
    }
    kiln_places places = kiln_places_of(output, watch->symbols);
    *count = kiln_min(places.count, SAMPLES);
    double *values = KILN_NEW(watch->loaded, double, (size_t)*count);
    for (int64_t i = 0; i < *count; i++) {
        bool scattered = places.count > SAMPLES && i >= SAMPLES / 8;
        int64_t index = scattered ? i * 2654435761 % places.count : places.count - 1 - i;
        values[i] = kiln_load_float(output->value->dtype, data, kiln_places_at(&places, index));
    }
    return values;
}

const char *kiln_stopwatch_compare(kiln_stopwatch *watch, kiln_instance *instance,
                                   kiln_instance *reference) {
    const kiln_group *group = &watch->trial->group;
    double **wanted = KILN_NEW(watch->loaded, double *, group->outputs.count);
    int64_t count;
    poison_outputs(watch);
    run(watch, reference, 0);
    if (reference->failure) return NULL;
    for (size_t i = 0; i < group->outputs.count; i++)
        wanted[i] = sample(watch, &group->outputs.items[i], &count);
    poison_outputs(watch);
    run(watch, instance, 0);
    const char *fault = instance->failure;
    for (size_t i = 0; i < group->outputs.count && !fault; i++) {
        const kiln_operand *output = &group->outputs.items[i];
        const double *got = sample(watch, output, &count);
        fault = kiln_compare_results(instance->program.arena, group, output->value->dtype, got,
                                     wanted[i], count);
    }
    return fault;
}
