#include "cuda/driver/executable.h"

#include "base/map.h"
#include "base/numbers.h"

#include <inttypes.h>

enum {
    MAP_BYTES = 128,
    MAP_ALIGNMENT = 64,
    LEAST_PREFETCH = 16 << 10,
    MOST_PREFETCH = 16 << 20,
    LOADING_THREADS = 4 /* the driver's lock leaves little for more to do */
};

typedef struct {
    const kiln_device *device;
    kiln_bytes code;
    int shared_bytes, cluster; /* the most that any launch asks for */
    void **handle, *function;
} module_load;

static void load_module(void *user, size_t index) {
    module_load *load = ((module_load **)user)[index];
    load->device->ops->enter((kiln_device *)load->device, kiln_scratch());
    /* The driver reads the ELF in place, and a mapped plan need not align it. */
    KILN_CU(cuModuleLoadData, load->handle,
            kiln_string(kiln_scratch(), load->code.data, load->code.size));
    KILN_CU(cuModuleGetFunction, &load->function, *load->handle, "kernel");
    if (load->shared_bytes)
        KILN_CU(cuFuncSetAttribute, load->function,
                KILN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, load->shared_bytes);
    if (load->cluster > KILN_PORTABLE_CLUSTER)
        KILN_CU(cuFuncSetAttribute, load->function,
                KILN_CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
}

static void load_modules(kiln_executable *executable, kiln_arena *arena) {
    const kiln_program *program = executable->program;
    kiln_arena *scratch = kiln_arena_create(kiln_scratch());
    kiln_map by_module = {.arena = scratch};
    KILN_LIST(module_load *) loads = {0};
    module_load **of_launch = KILN_NEW(scratch, module_load *, program->launches.count);
    KILN_EACH (launch, &program->launches) {
        if (!launch->module || !launch->module->code.size) continue;
        uintptr_t key = (uintptr_t)launch->module;
        void **slot = kiln_map_slot(&by_module, &key, sizeof key);
        module_load *load = *slot;
        if (!load) {
            *slot = load = KILN_NEW(scratch, module_load, 1);
            *load = (module_load){executable->device, launch->module->code};
            load->handle = kiln_cuda_owned(executable->device, arena, kiln_cu.cuModuleUnload);
            KILN_PUSH(scratch, &loads, load);
        }
        load->shared_bytes = (int)kiln_max(load->shared_bytes, launch->shared_bytes);
        load->cluster = (int)kiln_max(load->cluster, launch->cluster);
        of_launch[launch - program->launches.items] = load;
    }
    kiln_parallel((int)kiln_min(executable->device->threads, LOADING_THREADS), loads.count,
                  load_module, loads.items);
    for (size_t i = 0; i < program->launches.count; i++)
        if (of_launch[i]) executable->launches[i].function = of_launch[i]->function;
    kiln_arena_destroy(scratch);
}

static const kiln_buffer *sizeable_weights(const kiln_launch *launch) {
    const kiln_buffer *largest = NULL;
    int64_t most = LEAST_PREFETCH - 1;
    KILN_EACH (argument, &launch->arguments) {
        const kiln_buffer *buffer = argument->address.buffer;
        if (!buffer || buffer->kind != KILN_BUFFER_WEIGHT || kiln_dim_usual(buffer->bytes) <= most)
            continue;
        largest = buffer;
        most = kiln_dim_usual(buffer->bytes);
    }
    return largest;
}

static void link_weights(kiln_executable *executable) {
    size_t count = executable->program->launches.count;
    uint32_t next = 0;
    for (size_t step = 2 * count; step--;) { /* twice round, so that the last find the first */
        kiln_loaded_launch *launch = &executable->launches[step % count];
        launch->next_with_weights = next;
        if (launch->weights) next = (uint32_t)(step % count);
    }
}

void kiln_cuda_update_carveouts(const kiln_executable *executable) {
    enum { DRIVERS_CHOICE = -1, ALL = 100 };
    KILN_EACH (launch, &executable->program->launches) {
        kiln_loaded_launch *loaded =
            &executable->launches[launch - executable->program->launches.items];
        if (!loaded->function || loaded->prefers_shared == launch->module->prefers_shared) continue;
        loaded->prefers_shared = launch->module->prefers_shared;
        KILN_CU(cuFuncSetAttribute, loaded->function,
                KILN_CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                loaded->prefers_shared ? ALL : DRIVERS_CHOICE);
    }
}

kiln_executable *kiln_cuda_load(kiln_device *device, kiln_arena *arena,
                                const kiln_program *program) {
    kiln_executable *executable = KILN_NEW(arena, kiln_executable, 1);
    *executable = (kiln_executable){device, program,
                                    KILN_NEW(arena, kiln_loaded_launch, program->launches.count)};
    size_t most_arguments = 1;
    KILN_EACH (launch, &program->launches) {
        executable->launches[launch - program->launches.items].weights = sizeable_weights(launch);
        KILN_EACH (other, &launch->waits_for) executable->launches[*other].awaited = true;
        if (launch->arguments.count > most_arguments) most_arguments = launch->arguments.count;
    }
    executable->parameter_bytes = (most_arguments + 1) * (MAP_BYTES + MAP_ALIGNMENT);
    link_weights(executable);
    load_modules(executable, arena);
    kiln_cuda_update_carveouts(executable);
    return executable;
}

static const char *name_launch(const kiln_executable *executable, uint32_t index) {
    const kiln_program *program = executable->program;
    uint32_t layer = program->launches.items[index].layer;
    if (layer >= program->layers.count) return "a kernel";
    return kiln_format(kiln_scratch(), "%s [%s]",
                       kiln_origin_describe(kiln_scratch(), program->layers.items[layer].origin),
                       program->layers.items[layer].tactic);
}

void kiln_cuda_check_launch(const kiln_executable *executable, uint32_t index, int result,
                            const char *action) {
    if (result)
        kiln_cuda_check(
            result, kiln_format(kiln_scratch(), "%s %s", action, name_launch(executable, index)));
}

static _Noreturn void refuse_size(const kiln_executable *executable, uint32_t index, int64_t size) {
    kiln_raise(KILN_ERROR_UNSUPPORTED,
               "%s: a size of %" PRId64 " is past the GPU's limit; run smaller batches",
               name_launch(executable, index), size);
}

static int64_t value_or(kiln_dim dim, const kiln_frame *frame, int64_t otherwise) {
    return dim ? kiln_dim_eval(dim, frame->symbols) : otherwise;
}

static char *resolve(kiln_address address, const kiln_frame *frame) {
    char *base = address.buffer ? frame->buffers[address.buffer->id] : NULL;
    return base ? base + value_or(address.offset, frame, 0) : NULL;
}

static int map_type(const kiln_tensor_map *map) {
    if (map->dtype == KILN_FLOAT32)
        return map->round_to_tf32 ? KILN_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                  : KILN_CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    if (map->dtype == KILN_FLOAT16) return KILN_CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    if (map->dtype == KILN_BFLOAT16) return KILN_CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    switch (kiln_dtype_size(map->dtype)) {
    case 1: return KILN_CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return KILN_CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return KILN_CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return KILN_CU_TENSOR_MAP_DATA_TYPE_UINT64;
    }
}

static int map_swizzle(const kiln_tensor_map *map) {
    switch (map->swizzle_bytes) {
    case 32: return KILN_CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return KILN_CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return KILN_CU_TENSOR_MAP_SWIZZLE_128B;
    default: return KILN_CU_TENSOR_MAP_SWIZZLE_NONE;
    }
}

/* Corners go innermost first, like everything else, whatever NVIDIA's header says of them. */
static int encode_map(void *to, const kiln_tensor_map *map, void *base, const kiln_frame *frame) {
    uint64_t size[5], stride[5];
    unsigned box[5], step[5];
    int lower[3], upper[3];
    for (int axis = 0; axis < 5; axis++) {
        bool used = axis < map->rank;
        size[axis] = used ? (uint64_t)kiln_max(value_or(map->size[axis], frame, 1), 1) : 1;
        stride[axis] = used && axis ? (uint64_t)value_or(map->stride_bytes[axis], frame, 0) : 0;
        box[axis] = (unsigned)map->box[axis];
        step[axis] = (unsigned)kiln_max(map->element_stride[axis], 1);
    }
    KILN_ASSERT(kiln_cu.cuTensorMapEncodeTiled);
    if (!map->im2col)
        return kiln_cu.cuTensorMapEncodeTiled(to, map_type(map), (unsigned)map->rank, base, size,
                                              stride + 1, box, step, 0, map_swizzle(map),
                                              KILN_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
    for (int axis = 0; axis < 3; axis++) {
        lower[axis] = (int)value_or(map->lower_corner[axis], frame, 0);
        upper[axis] = (int)value_or(map->upper_corner[axis], frame, 0);
    }
    return kiln_cu.cuTensorMapEncodeIm2col(
        to, map_type(map), (unsigned)map->rank, base, size, stride + 1, lower, upper, box[0],
        box[1], step, 0, map_swizzle(map), KILN_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
}

/* As the kernels' Span. */
typedef struct {
    const char *data;
    size_t bytes;
} span;

/* Passes over the few launches that stand for other sizes of one layer. */
static span upcoming_weights(const kiln_executable *executable, uint32_t index,
                             const kiln_frame *frame) {
    for (int tries = 0; tries < 16; tries++) {
        index = executable->launches[index].next_with_weights;
        const kiln_buffer *weights = executable->launches[index].weights;
        if (!weights) break;
        if (!value_or(executable->program->launches.items[index].when, frame, 1)) continue;
        int64_t bytes = kiln_dim_usual(weights->bytes);
        if (bytes > MOST_PREFETCH || !frame->buffers[weights->id]) break;
        return (span){frame->buffers[weights->id], (size_t)bytes & ~(size_t)15};
    }
    return (span){0};
}

static void *take(char **cursor, size_t size, size_t alignment) {
    char *slot = *cursor + (-(uintptr_t)*cursor & (alignment - 1));
    *cursor = slot + size;
    return slot;
}

static void write_arguments(const kiln_executable *executable, uint32_t index,
                            const kiln_frame *frame, char *cursor) {
    KILN_EACH (argument, &executable->program->launches.items[index].arguments) {
        int64_t size = value_or(argument->size, frame, 0);
        char *address = resolve(argument->address, frame);
        switch (argument->kind) {
        case KILN_ARGUMENT_ADDRESS: *(char **)take(&cursor, 8, 8) = address; break;
        case KILN_ARGUMENT_FAULT:
            *(kiln_fault_record **)take(&cursor, 8, 8) = kiln_record_of(frame, argument);
            break;
        case KILN_ARGUMENT_INT64: *(int64_t *)take(&cursor, 8, 8) = size; break;
        case KILN_ARGUMENT_INT32:
            if (size != (int32_t)size) refuse_size(executable, index, size);
            *(int32_t *)take(&cursor, 4, 4) = (int32_t)size;
            break;
        case KILN_ARGUMENT_TENSOR_MAP:
            kiln_cuda_check_launch(
                executable, index,
                encode_map(take(&cursor, MAP_BYTES, MAP_ALIGNMENT), argument->map, address, frame),
                "encoding a tensor map for");
            break;
        case KILN_ARGUMENT_PREFETCH:
            *(span *)take(&cursor, sizeof(span), 8) = upcoming_weights(executable, index, frame);
        }
    }
}

bool kiln_cuda_prepare(const kiln_executable *executable, uint32_t index, const kiln_frame *frame,
                       void **parameters, kiln_cu_kernel_node *kernel) {
    const kiln_launch *launch = &executable->program->launches.items[index];
    if (launch->plugin || !value_or(launch->when, frame, 1)) return false;
    int64_t grid[3];
    for (int axis = 0; axis < 3; axis++)
        if ((grid[axis] = value_or(launch->grid[axis], frame, 1)) <= 0) return false;
    for (int axis = 0; axis < 3; axis++)
        if (grid[axis] > (axis ? UINT16_MAX : INT32_MAX))
            refuse_size(executable, index, grid[axis]);
    *kernel = (kiln_cu_kernel_node){
        .function = executable->launches[index].function,
        .grid = {(unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2]},
        .block = {(unsigned)launch->block, 1, 1},
        .shared_bytes = (unsigned)launch->shared_bytes,
        .parameters = parameters,
    };
    if (!kernel->function)
        kiln_raise(KILN_ERROR_INTERNAL, "%s has no code: %s", name_launch(executable, index),
                   launch->module && launch->module->failure ? launch->module->failure : "");
    write_arguments(executable, index, frame, *parameters);
    return true;
}
