/* A plugin's launch: a call to its table, or a kernel round its source. A call's arguments
 * are the count of inputs, the workspace, and each tensor's address, type, rank and sizes. */
#include "cuda/kernel.h"

enum { BLOCK = 256, MOST_BLOCKS = 1 << 16 };

static kiln_layout layout(const kiln_target *target, const kiln_node *anchor, int operand) {
    (void)target, (void)anchor, (void)operand;
    kiln_layout dense = {.need = KILN_LAYOUT_DENSE, .prefers = true};
    for (int axis = 0; axis < KILN_MAX_RANK; axis++) dense.order[axis] = axis;
    return dense;
}

static bool takes_prologue(const kiln_target *target, const kiln_node *anchor, int operand,
                           const kiln_node *producer) {
    (void)target, (void)anchor, (void)operand, (void)producer;
    return false;
}

static bool takes_epilogue(const kiln_target *target, const kiln_group *group,
                           const kiln_node *node) {
    (void)target, (void)group, (void)node;
    return false;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    (void)target, (void)group, (void)symbols;
    KILN_PUSH(arena, offers, (kiln_offer){KILN_PLAIN_TACTIC, 1});
}

typedef struct {
    const kiln_group *group;
    kiln_program_builder *out;
    kiln_program *program;
    kiln_launch launch;
} maker;

static void pass_size(maker *m, kiln_dim size) {
    KILN_PUSH(m->program->arena, &m->launch.arguments,
              (kiln_argument){KILN_ARGUMENT_INT64, .size = size});
}

static void pass_number(maker *m, int64_t number) {
    pass_size(m, kiln_dim_constant(m->program->dims, number));
}

static void pass_address(maker *m, kiln_address address) {
    KILN_PUSH(m->program->arena, &m->launch.arguments,
              (kiln_argument){KILN_ARGUMENT_ADDRESS, address});
}

static kiln_dim element_count(const maker *m, const kiln_value *value) {
    return kiln_shape_product(m->program->dims, &value->shape, 0, value->shape.rank);
}

static kiln_address workspace(maker *m, kiln_dim bytes) {
    return (kiln_address){kiln_add_workspace(m->out, bytes),
                          kiln_dim_constant(m->program->dims, 0)};
}

/* An output that nothing reads still needs somewhere to go. */
static kiln_address address_of(maker *m, const kiln_value *value) {
    int64_t size = (int64_t)kiln_dtype_size(value->dtype);
    const kiln_operand *operand = kiln_group_input(m->group, value);
    KILN_EACH (output, &m->group->outputs)
        if (output->value == value) operand = output;
    if (!operand) return workspace(m, kiln_dim_times(element_count(m, value), size));
    kiln_view view = kiln_resident_view(m->out, operand, value->dtype);
    return (kiln_address){view.buffer, kiln_dim_times(view.offset, size)};
}

static const kiln_value *tensor_at(const kiln_node *node, size_t index) {
    return index < node->in_count ? node->in[index] : node->out[index - node->in_count];
}

static void make_call(maker *m, const kiln_node *node) {
    m->launch.plugin = kiln_format(m->program->arena, "%s", node->attrs.plugin.name);
    m->launch.plugin_fields = kiln_format(m->program->arena, "%s", node->attrs.plugin.fields);
    pass_number(m, (int64_t)node->in_count);
    pass_address(m, workspace(m, node->attrs.plugin.workspace));
    for (size_t i = 0; i < node->in_count + node->out_count; i++) {
        const kiln_value *value = tensor_at(node, i);
        pass_address(m, address_of(m, value));
        pass_number(m, value->dtype);
        pass_number(m, value->shape.rank);
        for (int axis = 0; axis < value->shape.rank; axis++) pass_size(m, value->shape.dim[axis]);
    }
}

static void make_kernel(maker *m, const kiln_node *node, const kiln_target *target) {
    kiln_text code = {.arena = kiln_scratch()};
    kiln_append(&code, "%sstruct Tensors {\n", kiln_cuda_prelude(code.arena, target));
    for (size_t i = 0; i < node->in_count + node->out_count; i++) {
        const kiln_value *value = tensor_at(node, i);
        bool is_input = i < node->in_count;
        const char *name = kiln_format(kiln_scratch(), "%s%zu", is_input ? "input" : "output",
                                       is_input ? i : i - node->in_count);
        kiln_append(&code, "    %s%s *%s;\n", is_input ? "const " : "",
                    kiln_cuda_stored_type(value->dtype), name);
        if (value->shape.rank)
            kiln_append(&code, "    i64 %s_shape[%d];\n", name, value->shape.rank);
        pass_address(m, address_of(m, value));
        for (int axis = 0; axis < value->shape.rank; axis++) pass_size(m, value->shape.dim[axis]);
    }
    kiln_dim count = element_count(m, node->out[0]), one = kiln_dim_constant(m->program->dims, 1);
    pass_size(m, count);
    kiln_append(&code, "    i64 count;\n};\n%s#include \"plugin.cu\"\n", node->attrs.plugin.source);
    m->launch.module = kiln_add_module(m->out, code.data);
    m->launch.block = BLOCK;
    m->launch.grid[0] =
        kiln_dim_min(kiln_dim_ceil_div(count, BLOCK), kiln_dim_times(one, MOST_BLOCKS));
    m->launch.grid[1] = m->launch.grid[2] = one;
    m->launch.overlaps = kiln_target_has(target, KILN_HAS_DEPENDENT_LAUNCH);
}

/* On the CPU a source plugin becomes a call that nothing answers, which the engine reports. */
static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_is_plain(tactic)) return false;
    maker m = {group, out, kiln_program_of(out)};
    if (kiln_target_has(target, KILN_HAS_GENERATED_KERNELS) && *group->anchor->attrs.plugin.source)
        make_kernel(&m, group->anchor, target);
    else
        make_call(&m, group->anchor);
    kiln_add_launch(out, &m.launch);
    return true;
}

const kiln_backend kiln_plugin_backend = {.layout = layout,
                                          .takes_prologue = takes_prologue,
                                          .takes_epilogue = takes_epilogue,
                                          .list = list,
                                          .make = make};
