#include "cpu/launch.h"

#include <stdatomic.h>

void *kiln_cpu_begin(kiln_cpu_launch *launch, kiln_program_builder *out, size_t parameter_bytes) {
    kiln_arena *arena = kiln_program_of(out)->arena;
    kiln_cpu_kernel *kernel = KILN_NEW(arena, kiln_cpu_kernel, 1);
    kernel->parameters = kiln_alloc(arena, 1, parameter_bytes);
    kernel->parameter_bytes = parameter_bytes;
    *launch = (kiln_cpu_launch){out, arena, kernel, {.closure = kernel}};
    return kernel->parameters;
}

static void add_argument(kiln_cpu_launch *launch, const void *field, kiln_argument argument) {
    size_t offset = (size_t)((const char *)field - (const char *)launch->kernel->parameters);
    KILN_ASSERT(offset < launch->kernel->parameter_bytes);
    KILN_PUSH(launch->arena, &launch->kernel->fields, offset);
    KILN_PUSH(launch->arena, &launch->launch.arguments, argument);
}

void kiln_cpu_set_size(kiln_cpu_launch *launch, int64_t *field, kiln_dim size) {
    if (kiln_dim_is_constant(size))
        *field = kiln_dim_usual(size);
    else
        add_argument(launch, field, (kiln_argument){.kind = KILN_ARGUMENT_INT64, .size = size});
}

void kiln_cpu_set_address(kiln_cpu_launch *launch, void *field, kiln_address address) {
    add_argument(launch, field, (kiln_argument){.kind = KILN_ARGUMENT_ADDRESS, .address = address});
}

void kiln_cpu_set_fault(kiln_cpu_launch *launch, kiln_fault_record **field,
                        const kiln_node *validate) {
    kiln_fault fault = {.rule = validate->attrs.validate.rule, .origin = validate->origin};
    add_argument(launch, (const void *)field, kiln_add_fault(launch->out, fault));
}

void kiln_cpu_validate(kiln_validity rule, const int64_t *x, int64_t step, const int64_t *bound,
                       int64_t bound_step, int64_t count, kiln_fault_record *record) {
    for (int64_t i = 0; record && i < count; i++, x += step, bound += bound_step) {
        if (kiln_is_valid(rule, *x, *bound)) continue;
        /* Of the threads that find one, the first fills the record. */
        if (atomic_exchange((_Atomic uint32_t *)&record->mark, 1)) return;
        record->value = *x;
        record->bound = (int32_t)*bound;
        return;
    }
}

void kiln_cpu_finish(kiln_cpu_launch *launch, void (*run)(const void *, const kiln_cpu_workers *)) {
    launch->kernel->run = run;
    kiln_add_launch(launch->out, &launch->launch);
}

void *kiln_cpu_allocate(kiln_arena *arena, size_t size) {
    enum { OWN_PAGES_FROM = 256 << 10 };
    if (size >= OWN_PAGES_FROM) return kiln_pages(arena, size);
    char *memory = kiln_alloc(arena, 1, size + KILN_CPU_ALIGNMENT);
    return memory + -(uintptr_t)memory % KILN_CPU_ALIGNMENT;
}

kiln_dim kiln_cpu_constant(kiln_program_builder *out, int64_t value) {
    return kiln_dim_constant(kiln_program_of(out)->dims, value);
}

kiln_address kiln_cpu_view_address(const kiln_view *view, kiln_dtype dtype) {
    return (kiln_address){view->buffer,
                          kiln_dim_times(view->offset, (int64_t)kiln_dtype_size(dtype))};
}

kiln_view kiln_cpu_temporary(kiln_program_builder *out, const kiln_shape *shape, kiln_dtype dtype,
                             const int *order) {
    kiln_view view = {.offset = kiln_cpu_constant(out, 0)};
    kiln_dim count = kiln_cpu_constant(out, 1);
    for (int i = shape->rank - 1; i >= 0; i--) {
        int axis = order ? order[i] : i;
        view.stride[axis] = count;
        count = kiln_dim_mul(count, shape->dim[axis]);
    }
    view.buffer = kiln_add_workspace(out, kiln_dim_times(count, (int64_t)kiln_dtype_size(dtype)));
    return view;
}

typedef struct {
    const kiln_cpu_workers *workers;
    kiln_cpu_task *task;
    const void *parameters;
} spread_job;

static void run_spread_task(const void *user, int64_t index, int thread) {
    const spread_job *job = user;
    job->task(job->parameters, index,
              job->workers->scratch + (size_t)thread * job->workers->scratch_pitch);
}

void kiln_cpu_spread(const kiln_cpu_workers *workers, int64_t count, kiln_cpu_task *task,
                     const void *parameters) {
    if (count == 1)
        task(parameters, 0, workers->scratch);
    else
        kiln_pool_run(workers->pool, count, run_spread_task,
                      &(spread_job){workers, task, parameters});
}
