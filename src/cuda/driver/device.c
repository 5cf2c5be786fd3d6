/* A card, and its memory. The device's state is its CUDA context. */
#include "cuda/driver/queue.h"
#include "cuda/driver/streams.h"
#include "kiln/engine.h"

#include <stdatomic.h>

enum { MOST_CARDS = 256 };

static kiln_thread_state push(kiln_device *device) { return kiln_cuda_push(device->state); }

static void leave(void *before) { kiln_cuda_pop(*(kiln_thread_state *)before); }

static void enter(kiln_device *device, kiln_arena *arena) {
    kiln_thread_state *before = KILN_NEW(arena, kiln_thread_state, 1);
    *before = push(device);
    kiln_arena_defer(arena, leave, before);
}

static void check_allocation(int result, const char *what, size_t size) {
    if (result)
        kiln_cuda_check(
            result, kiln_format(kiln_scratch(), "allocating %.1f MB %s", (double)size / 1e6, what));
}

static void *allocate(kiln_device *device, kiln_arena *arena, size_t size) {
    void **memory = kiln_cuda_owned(device, arena, kiln_cu.cuMemFree_v2);
    check_allocation(kiln_cu.cuMemAlloc_v2(memory, size ? size : 1), "on the card", size);
    return *memory;
}

static void *allocate_pinned(kiln_device *device, kiln_arena *arena, size_t size) {
    void **memory = kiln_cuda_owned(device, arena, kiln_cu.cuMemFreeHost);
    check_allocation(kiln_cu.cuMemHostAlloc(memory, size ? size : 1, 0), "for staging", size);
    return *memory;
}

static size_t free_memory(kiln_device *device) {
    (void)device;
    size_t available, total;
    kiln_cuda_check(kiln_cu.cuMemGetInfo_v2(&available, &total), "asking how much memory is free");
    return available;
}

/* Addresses are unified, so the driver knows the direction. */
static void copy(kiln_device *device, kiln_copy_kind kind, void *to, const void *from, size_t size,
                 void *stream) {
    (void)device, (void)kind;
    if (size) KILN_CU(cuMemcpyAsync, to, from, size, stream);
}

static const kiln_device_ops cuda_ops = {
    .enter = enter,
    .allocate = allocate,
    .allocate_pinned = allocate_pinned,
    .free_memory = free_memory,
    .copy = copy,
    .wait = kiln_cuda_wait,
    .load = kiln_cuda_load,
    .open_queue = kiln_cuda_open_queue,
    .run = kiln_cuda_run,
    .time = kiln_cuda_time,
    .push = push,
    .pop = kiln_cuda_pop,
    .create_stream = kiln_cuda_create_stream,
    .create_event = kiln_cuda_create_event,
    .create_fence = kiln_cuda_create_fence,
    .record = kiln_cuda_record,
    .elapsed = kiln_cuda_elapsed,
    .has_passed = kiln_cuda_has_passed,
    .follow = kiln_cuda_follow,
    .capture_of = kiln_cuda_capture_of,
    .call_after_graph = kiln_cuda_call_after_graph,
    .call_in_graph = kiln_cuda_call_in_graph,
};

static int attribute(int card, int which) {
    int value = 0;
    KILN_CU(cuDeviceGetAttribute, &value, which, card);
    return value;
}

/* Never released: ending a primary context would make the next load pay for starting it again. */
static void *primary_context(int card) {
    static void *_Atomic retained[MOST_CARDS];
    void *context = card < MOST_CARDS ? retained[card] : NULL;
    if (!context) KILN_CU(cuDevicePrimaryCtxRetain, &context, card);
    if (card < MOST_CARDS) retained[card] = context;
    return context;
}

kiln_device *kiln_cuda_open(kiln_arena *arena, int ordinal) {
    kiln_cuda_load_driver();
    int count = 0, card, current_card = -1;
    void *current = NULL;
    KILN_CU(cuDeviceGetCount, &count);
    KILN_CU(cuCtxGetCurrent, &current);
    if (current) KILN_CU(cuCtxGetDevice, &current_card);
    if (ordinal < 0) ordinal = current ? current_card : 0;
    if (ordinal >= count)
        kiln_raise(KILN_ERROR_DEVICE,
                   "there is no cuda:%d: the driver sees %d GPU%s, numbered from 0", ordinal, count,
                   count == 1 ? "" : "s");
    KILN_CU(cuDeviceGet, &card, ordinal);

    char name[256] = "";
    KILN_CU(cuDeviceGetName, name, sizeof name - 1, card);
    int sm = 10 * attribute(card, KILN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
             attribute(card, KILN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    if (sm < KILN_OLDEST_SM)
        kiln_raise(KILN_ERROR_DEVICE,
                   "%s is sm_%d, and Kiln needs sm_%d (Turing) or newer; use the CPU", name, sm,
                   KILN_OLDEST_SM);

    const kiln_target *target = kiln_card_target(
        arena,
        &(kiln_card){name, sm, attribute(card, KILN_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                     attribute(card, KILN_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                     attribute(card, KILN_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE), kiln_cu.version});
    kiln_device *device = KILN_NEW(arena, kiln_device, 1);
    device->ops = &cuda_ops;
    device->id = kiln_format(arena, "cuda:%d", ordinal);
    device->target = kiln_cu.cuTensorMapEncodeTiled ? target : kiln_target_up_to(arena, target, 89);
    device->threads = kiln_core_count();
    device->state = current_card == card ? current : primary_context(card);
    return device;
}

static bool runs_cluster(kiln_device *device, kiln_arena *arena, const kiln_launch *launch) {
    void **module = kiln_cuda_owned(device, arena, kiln_cu.cuModuleUnload), *function;
    KILN_CU(cuModuleLoadData, module,
            kiln_string(arena, launch->module->code.data, launch->module->code.size));
    KILN_CU(cuModuleGetFunction, &function, *module, "kernel");
    KILN_CU(cuFuncSetAttribute, function, KILN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            launch->shared_bytes);
    unsigned size = (unsigned)launch->cluster;
    kiln_cu_launch_attribute cluster = {KILN_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {{size, 1, 1}}};
    kiln_cu_launch_config config = {{size, 1, 1},
                                    {(unsigned)launch->block, 1, 1},
                                    (unsigned)launch->shared_bytes,
                                    NULL,
                                    &cluster,
                                    1};
    int count = 0;
    return !kiln_cu.cuFuncSetAttribute(
               function, KILN_CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1) &&
           !kiln_cu.cuOccupancyMaxActiveClusters(&count, function, &config) && count > 0;
}

bool kiln_cuda_has_room_for(kiln_device *device, const kiln_program *program) {
    bool runs = true;
    KILN_EACH (launch, &program->launches) {
        if (launch->is_cooperative)
            runs &= kiln_dim_highest(launch->grid[0]) <= device->target->multiprocessors;
        if (!runs || launch->cluster <= KILN_PORTABLE_CLUSTER || !launch->module) continue;
        kiln_arena *arena = kiln_arena_create(kiln_scratch());
        enter(device, arena);
        runs = runs_cluster(device, arena, launch);
        kiln_arena_destroy(arena);
    }
    return runs;
}

kiln_status kiln_gpu_of(const void *data, int32_t *ordinal, kiln_error *error) {
    KILN_GUARD(error);
    if (!ordinal) kiln_raise(KILN_ERROR_ARGUMENT, "kiln_gpu_of: ordinal is NULL");
    kiln_cuda_load_driver();
    if (kiln_cu.cuPointerGetAttribute(ordinal, KILN_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, data))
        *ordinal = -1;
    return kiln_guard_leave();
}
