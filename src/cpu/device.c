#include "cpu/device.h"

#include "base/numbers.h"

#include <string.h>

enum { MOST_THREADS = 1024 };

struct kiln_executable {
    const kiln_device *device;
    const kiln_program *program;
};

/* A pointer among a launch's parameters, which is set on every run. */
typedef struct {
    char **field;
    size_t buffer;
    int64_t offset;
} pointer;

typedef struct {
    const kiln_cpu_kernel *kernel;
    void *parameters;
    pointer *pointers;
    size_t pointer_count;
    uint64_t bound_in; /* the epoch whose sizes it holds */
    bool skipped;
} bound_launch;

struct kiln_queue {
    const kiln_program *program;
    kiln_cpu_workers workers;
    bound_launch *launches;
    int64_t *symbols; /* as last seen; a change begins an epoch */
    size_t symbol_count;
    uint64_t epoch;
};

static void enter(kiln_device *device, kiln_arena *arena) { (void)device, (void)arena; }

static void *allocate(kiln_device *device, kiln_arena *arena, size_t size) {
    (void)device;
    return kiln_cpu_allocate(arena, size);
}

static size_t free_memory(kiln_device *device) {
    (void)device;
    return kiln_available_memory();
}

static void copy(kiln_device *device, kiln_copy_kind kind, void *to, const void *from, size_t size,
                 void *stream) {
    (void)device, (void)kind, (void)stream;
    if (size) memmove(to, from, size);
}

static void wait_for(kiln_device *device, void *stream) { (void)device, (void)stream; }

static kiln_executable *load(kiln_device *device, kiln_arena *arena, const kiln_program *program) {
    return kiln_copy(arena, &(kiln_executable){device, program}, 1, sizeof(kiln_executable));
}

static kiln_queue *open_queue(kiln_executable *executable, kiln_arena *arena, void **stream) {
    const kiln_program *program = executable->program;
    const kiln_cpu_state *state = executable->device->state;
    kiln_queue *queue = KILN_NEW(arena, kiln_queue, 1);
    queue->program = program;
    queue->epoch = 1;
    queue->symbol_count = kiln_symbol_count(program->dims);
    queue->symbols = KILN_NEW(arena, int64_t, queue->symbol_count);
    queue->launches = KILN_NEW(arena, bound_launch, program->launches.count);
    int64_t scratch = 0;
    for (size_t i = 0; i < program->launches.count; i++) {
        const kiln_cpu_kernel *kernel = program->launches.items[i].closure;
        if (!kernel) continue; /* a plugin's, which the runtime calls */
        queue->launches[i].kernel = kernel;
        queue->launches[i].parameters = kiln_alloc(arena, 1, kernel->parameter_bytes);
        queue->launches[i].pointers = KILN_NEW(arena, pointer, kernel->fields.count);
        scratch = kiln_max(scratch, (int64_t)kernel->scratch_bytes);
    }
    int threads = executable->device->threads;
    size_t pitch = (size_t)kiln_round_up(scratch, KILN_CPU_ALIGNMENT);
    queue->workers = (kiln_cpu_workers){state->pool,
                                        threads,
                                        state->isa->lanes,
                                        queue->symbols,
                                        kiln_arena_create(arena),
                                        kiln_cpu_allocate(arena, pitch * (size_t)threads),
                                        pitch};
    if (stream) *stream = NULL;
    return queue;
}

static void bind(const kiln_queue *queue, const kiln_frame *frame, const kiln_launch *launch,
                 bound_launch *bound) {
    const kiln_cpu_kernel *kernel = bound->kernel;
    bound->bound_in = queue->epoch;
    bound->skipped = !kernel || (launch->when && !kiln_dim_eval(launch->when, queue->symbols));
    if (bound->skipped) return;
    memcpy(bound->parameters, kernel->parameters, kernel->parameter_bytes);
    bound->pointer_count = 0;
    for (size_t i = 0; i < kernel->fields.count; i++) {
        const kiln_argument *argument = &launch->arguments.items[i];
        void *field = (char *)bound->parameters + kernel->fields.items[i];
        if (argument->kind == KILN_ARGUMENT_ADDRESS)
            bound->pointers[bound->pointer_count++] =
                (pointer){field, argument->address.buffer->id,
                          kiln_dim_eval(argument->address.offset, queue->symbols)};
        else if (argument->kind == KILN_ARGUMENT_FAULT)
            *(kiln_fault_record **)field = kiln_record_of(frame, argument);
        else
            *(int64_t *)field = kiln_dim_eval(argument->size, queue->symbols);
    }
    if (kernel->prepare) kernel->prepare(bound->parameters, &queue->workers);
}

static void run(kiln_queue *queue, const kiln_frame *frame, uint32_t first, uint32_t count) {
    size_t symbol_bytes = queue->symbol_count * sizeof *queue->symbols;
    if (symbol_bytes && memcmp(queue->symbols, frame->symbols, symbol_bytes) != 0) {
        memcpy(queue->symbols, frame->symbols, symbol_bytes);
        queue->epoch++;
    }
    for (uint32_t i = first; i < first + count; i++) {
        bound_launch *bound = &queue->launches[i];
        if (bound->bound_in != queue->epoch)
            bind(queue, frame, &queue->program->launches.items[i], bound);
        if (bound->skipped) continue;
        for (const pointer *p = bound->pointers; p < bound->pointers + bound->pointer_count; p++)
            *p->field = frame->buffers[p->buffer] + p->offset;
        bound->kernel->run(bound->parameters, &queue->workers);
    }
}

static double time_launches(kiln_queue *queue, const kiln_frame *frame, uint32_t first,
                            uint32_t count, int repeats) {
    double start = kiln_seconds();
    for (int i = 0; i < repeats; i++) run(queue, frame, first, count);
    return (kiln_seconds() - start) * 1e6 / repeats;
}

static const kiln_device_ops operations = {
    .enter = enter,
    .allocate = allocate,
    .allocate_pinned = allocate,
    .free_memory = free_memory,
    .copy = copy,
    .wait = wait_for,
    .load = load,
    .open_queue = open_queue,
    .run = run,
    .time = time_launches,
};

kiln_device *kiln_cpu_open(kiln_arena *arena, int threads) {
    threads = (int)kiln_min(threads > 0 ? threads : kiln_core_count(), MOST_THREADS);
    kiln_cpu_state *state = KILN_NEW(arena, kiln_cpu_state, 1);
    state->isa = kiln_choose_isa();
    state->pool = kiln_pool_create(arena, threads);
    const char *name = kiln_format(arena, "%s (%s)", kiln_processor_name(arena), state->isa->name);
    bool has_bf16 = state->isa->in_vectors.bfloat || state->isa->matrix;
    kiln_device device = {.ops = &operations,
                          .id = "cpu",
                          .target = kiln_cpu_target(arena, name, state->isa, has_bf16, threads),
                          .threads = threads,
                          .state = state};
    return kiln_copy(arena, &device, 1, sizeof device);
}
