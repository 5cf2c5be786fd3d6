/* Hashing the caller's memory where it lies, at the speed of that memory. */
#include "base/map.h"
#include "base/numbers.h"
#include "cuda/kernel.h"
#include "engine/targets.h"

enum {
    STRETCH_BYTES = 64 << 10,
    BLOCK = 256,
    STRETCHES_FOR_A_THREAD = 32 /* fewer take less time than starting one */
};

/* As the kernels' Span. */
typedef struct {
    const char *data;
    size_t size;
} span;

struct kiln_fingerprint {
    kiln_arena *arena;
    kiln_device *device;
    KILN_LIST(span) stretches;
    uint64_t *hashes; /* of the stretches, in host memory */
    /* On a GPU: */
    char *buffers[2]; /* its copy of `stretches`, and `hashes` */
    kiln_queue *queue;
    void *stream, *marked, *ended;
};

static kiln_program *make_program(const kiln_fingerprint *f) {
    kiln_arena *arena = f->arena;
    const kiln_target *target = f->device->target;
    kiln_module *module = KILN_NEW(arena, kiln_module, 1);
    module->source = kiln_format(arena, "%s#define BLOCK %d\n#include \"fingerprint.cu\"\n",
                                 kiln_cuda_prelude(arena, target), BLOCK);
    kiln_cuda_compile(target, 1, arena, &module, 1, NULL, NULL);
    kiln_program *program = KILN_NEW(arena, kiln_program, 1);
    kiln_dim blocks = kiln_dim_constant(kiln_dims_create(arena), (int64_t)f->stretches.count);
    kiln_launch launch = {.module = module, .grid = {blocks}, .block = BLOCK};
    for (uint32_t id = 0; id < KILN_COUNT(f->buffers); id++) {
        kiln_buffer *buffer = kiln_copy(arena, &(kiln_buffer){id}, 1, sizeof *buffer);
        KILN_PUSH(arena, &launch.arguments, (kiln_argument){KILN_ARGUMENT_ADDRESS, {buffer}});
    }
    KILN_PUSH(arena, &program->launches, launch);
    return program;
}

static void prepare_gpu(kiln_fingerprint *f) {
    kiln_device *device = f->device;
    const kiln_device_ops *ops = device->ops;
    f->queue = ops->open_queue(ops->load(device, f->arena, make_program(f)), f->arena, NULL);
    f->stream = ops->create_stream(device, f->arena);
    f->marked = ops->create_fence(device, f->arena);
    f->ended = ops->create_fence(device, f->arena);
    size_t size = f->stretches.count * sizeof(span);
    f->buffers[0] = ops->allocate(device, f->arena, size);
    f->buffers[1] = (char *)f->hashes;
    ops->copy(device, KILN_COPY_TO_DEVICE, f->buffers[0], f->stretches.items, size, f->stream);
    ops->wait(device, f->stream);
}

kiln_status kiln_fingerprint_create(const kiln_config *config, const void *const *data,
                                    const size_t *sizes, size_t count,
                                    kiln_fingerprint **fingerprint, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(fingerprint);
    *fingerprint = NULL;
    if (count) KILN_REQUIRE(data), KILN_REQUIRE(sizes);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_fingerprint *f = KILN_NEW(arena, kiln_fingerprint, 1);
    f->arena = arena;
    for (size_t i = 0; i < count; i++)
        for (size_t at = 0; at < sizes[i]; at += STRETCH_BYTES) {
            KILN_REQUIRE(data[i]);
            size_t size = (size_t)kiln_min((int64_t)(sizes[i] - at), STRETCH_BYTES);
            KILN_PUSH(arena, &f->stretches, (span){(const char *)data[i] + at, size});
        }
    kiln_device *device = f->device =
        kiln_open_device(arena, kiln_config_or_defaults(config), true);
    kiln_arena *entered = kiln_arena_create(kiln_scratch());
    device->ops->enter(device, entered);
    f->hashes = device->ops->allocate_pinned(device, arena, f->stretches.count * sizeof(uint64_t));
    if (device->ops->record) prepare_gpu(f);
    kiln_arena_destroy(entered);
    kiln_arena_adopt(NULL, arena);
    *fingerprint = f;
    return kiln_guard_leave();
}

void kiln_fingerprint_release(kiln_fingerprint *fingerprint) {
    if (fingerprint) kiln_arena_destroy(fingerprint->arena);
}

static void hash_stretches(void *user, size_t task) {
    const kiln_fingerprint *f = user;
    size_t first = task * STRETCHES_FOR_A_THREAD;
    for (size_t i = first; i < first + STRETCHES_FOR_A_THREAD && i < f->stretches.count; i++)
        f->hashes[i] = kiln_hash(f->stretches.items[i].data, f->stretches.items[i].size, 0);
}

static void start(kiln_fingerprint *f, void *stream, void *after) {
    kiln_device *device = f->device;
    if (!f->queue) {
        int64_t tasks = kiln_ceil_div((int64_t)f->stretches.count, STRETCHES_FOR_A_THREAD);
        kiln_parallel(device->threads, (size_t)tasks, hash_stretches, f);
        return;
    }
    device->ops->enter(device, kiln_scratch());
    if (after) device->ops->follow(device, after, stream);
    device->ops->run(f->queue, &(kiln_frame){.buffers = f->buffers, .stream = stream}, 0, 1);
    device->ops->record(device, f->ended, stream);
}

kiln_status kiln_fingerprint_start(kiln_fingerprint *fingerprint, void *stream, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(fingerprint);
    start(fingerprint, stream, NULL);
    return kiln_guard_leave();
}

kiln_status kiln_fingerprint_mark(kiln_fingerprint *fingerprint, void *stream, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(fingerprint);
    kiln_device *device = fingerprint->device;
    if (fingerprint->queue) {
        device->ops->enter(device, kiln_scratch());
        device->ops->record(device, fingerprint->marked, stream);
    }
    return kiln_guard_leave();
}

kiln_status kiln_fingerprint_start_at_mark(kiln_fingerprint *fingerprint, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(fingerprint);
    start(fingerprint, fingerprint->stream, fingerprint->marked);
    return kiln_guard_leave();
}

kiln_status kiln_fingerprint_finish(kiln_fingerprint *fingerprint, uint64_t *value,
                                    kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(fingerprint);
    KILN_REQUIRE(value);
    kiln_device *device = fingerprint->device;
    if (fingerprint->queue) {
        device->ops->enter(device, kiln_scratch());
        device->ops->elapsed(device, NULL, fingerprint->ended);
    }
    *value = kiln_hash(fingerprint->hashes, fingerprint->stretches.count * sizeof(uint64_t), 0);
    return kiln_guard_leave();
}
