#include "cuda/kernel.h"

#include "base/map.h"

#include <inttypes.h>

struct kiln_kernel_tables {
    kiln_text members; /* of `struct Params`, one for each of the launch's arguments */
    kiln_map faults;   /* from the node that may fail to its argument's expression */
    kiln_map sizes;    /* from an argument's kind and size to its expression */
};

kiln_kernel *kiln_kernel_begin(const kiln_target *target, const kiln_group *group,
                               kiln_program_builder *out) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_kernel *kernel = KILN_NEW(arena, kiln_kernel, 1);
    *kernel = (kiln_kernel){.target = target, .group = group, .out = out, .arena = arena};
    kernel->code.arena = arena;
    kernel->tables = KILN_NEW(arena, struct kiln_kernel_tables, 1);
    kernel->tables->members.arena = kernel->tables->sizes.arena = kernel->tables->faults.arena =
        arena;
    return kernel;
}

const char *kiln_cuda_prelude(kiln_arena *arena, const kiln_target *target) {
    kiln_text text = {.arena = arena};
#define DEFINE(name, ...)                                                                          \
    kiln_append(&text, "#define HAS_" #name " %d\n", kiln_target_has(target, KILN_HAS_##name));
    KILN_INSTRUCTIONS(DEFINE)
    kiln_append(&text, "#include \"prelude.cuh\"\n");
    return text.data;
}

void kiln_kernel_finish(kiln_kernel *kernel, const char *family_file) {
    kiln_program *program = kiln_program_of(kernel->out);
    const char *source = kiln_format(kernel->arena, "%sstruct Params {\n%s};\n%s#include \"%s\"\n",
                                     kiln_cuda_prelude(kernel->arena, kernel->target),
                                     kiln_text_string(&kernel->tables->members),
                                     kiln_text_string(&kernel->code), family_file);
    kiln_launch launch = kernel->launch;
    launch.module = kiln_add_module(kernel->out, source);
    launch.overlaps =
        !launch.is_cooperative && kiln_target_has(kernel->target, KILN_HAS_DEPENDENT_LAUNCH);
    launch.arguments.capacity = launch.arguments.count;
    launch.arguments.items = kiln_copy(program->arena, launch.arguments.items,
                                       launch.arguments.count, sizeof(kiln_argument));
    for (int i = 0; i < 3; i++)
        if (!launch.grid[i]) launch.grid[i] = kiln_dim_constant(program->dims, 1);
    kiln_add_launch(kernel->out, &launch);
}

static const char *add_argument(kiln_kernel *kernel, const char *type, kiln_argument argument) {
    size_t place = kernel->launch.arguments.count;
    KILN_PUSH(kernel->arena, &kernel->launch.arguments, argument);
    kiln_append(&kernel->tables->members, "    %s a%zu;\n", type, place);
    return kiln_format(kernel->arena, "p.a%zu", place);
}

static const char *size_argument(kiln_kernel *kernel, kiln_dim size, bool wide) {
    const uintptr_t key[] = {(uintptr_t)size, wide};
    void **slot = kiln_map_slot(&kernel->tables->sizes, key, sizeof key);
    kiln_argument argument = {.kind = wide ? KILN_ARGUMENT_INT64 : KILN_ARGUMENT_INT32,
                              .size = size};
    if (!*slot) *slot = (void *)add_argument(kernel, wide ? "i64" : "int", argument);
    return *slot;
}

const char *kiln_kernel_size(kiln_kernel *kernel, kiln_dim size) {
    int64_t value = kiln_dim_usual(size);
    if (!kiln_dim_is_constant(size) || value > INT32_MAX || value < -INT32_MAX)
        return size_argument(kernel, size, false);
    return kiln_format(kernel->arena, value < 0 ? "(%" PRId64 ")" : "%" PRId64, value);
}

const char *kiln_kernel_wide_size(kiln_kernel *kernel, kiln_dim size) {
    if (!kiln_dim_is_constant(size)) return size_argument(kernel, size, true);
    return kiln_format(kernel->arena, "(i64)%" PRIu64 "ull", (uint64_t)kiln_dim_usual(size));
}

const char *kiln_kernel_scale(kiln_kernel *kernel, float scale) {
    int32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    kiln_dim passed =
        kiln_dim_constant(kiln_dims_of(kernel->group->outputs.items->view.offset), bits);
    return kiln_format(kernel->arena, "__int_as_float(%s)", size_argument(kernel, passed, false));
}

const char *kiln_kernel_pointer(kiln_kernel *kernel, const kiln_view *view, kiln_dtype dtype) {
    kiln_dim offset = kiln_dim_times(view->offset, (int64_t)kiln_dtype_size(dtype));
    const char *type = kiln_format(kernel->arena, "%s *", kiln_cuda_stored_type(dtype));
    return add_argument(
        kernel, type,
        (kiln_argument){.kind = KILN_ARGUMENT_ADDRESS, .address = {view->buffer, offset}});
}

const char *kiln_kernel_fault(kiln_kernel *kernel, const kiln_node *node) {
    if (!kernel->out) return "nullptr";
    void **slot = kiln_map_slot(&kernel->tables->faults, (const void *)&node, sizeof(void *));
    kiln_fault fault = {.is_overflow = node->op != KILN_OP_VALIDATE, .origin = node->origin};
    if (!fault.is_overflow) fault.rule = node->attrs.validate.rule;
    if (!*slot) *slot = (void *)add_argument(kernel, "Fault *", kiln_add_fault(kernel->out, fault));
    return *slot;
}

void kiln_define_text(kiln_kernel *kernel, const char *name, const char *text) {
    kiln_append(&kernel->code, "#define %s %s\n", name, text);
}

void kiln_define(kiln_kernel *kernel, const char *name, int64_t value) {
    const char *format = value < 0 ? "(%" PRId64 ")" : "%" PRId64;
    kiln_define_text(kernel, name, kiln_format(kernel->arena, format, value));
}

void kiln_define_size(kiln_kernel *kernel, const char *name, kiln_dim size) {
    kiln_define_text(kernel, name, kiln_kernel_size(kernel, size));
}

void kiln_define_argument(kiln_kernel *kernel, const char *name, int value) {
    kiln_dim size = kiln_dim_constant(kiln_program_of(kernel->out)->dims, value);
    kiln_argument argument = {.kind = KILN_ARGUMENT_INT32, .size = size};
    kiln_define_text(kernel, name, add_argument(kernel, "int", argument));
}

void kiln_define_pointer(kiln_kernel *kernel, const char *name, const kiln_view *view,
                         kiln_dtype dtype) {
    kiln_define_text(kernel, name, kiln_kernel_pointer(kernel, view, dtype));
}

void kiln_define_map(kiln_kernel *kernel, const char *name, kiln_address address,
                     const kiln_tensor_map *map) {
    kiln_arena *arena = kernel->out ? kiln_program_of(kernel->out)->arena : kernel->arena;
    kiln_argument argument = {.kind = KILN_ARGUMENT_TENSOR_MAP,
                              .address = address,
                              .map = kiln_copy(arena, map, 1, sizeof *map)};
    const char *member = add_argument(kernel, "TensorMap", argument);
    kiln_define_text(kernel, name, kiln_format(kernel->arena, "(&%s)", member));
}

void kiln_define_upcoming_weights(kiln_kernel *kernel) {
    kiln_argument argument = {.kind = KILN_ARGUMENT_PREFETCH};
    kiln_define_text(kernel, "UPCOMING_WEIGHTS", add_argument(kernel, "Span", argument));
}
