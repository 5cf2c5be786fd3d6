#include "cuda/product/macros.h"

#include "cuda/emit/emit.h"

void kiln_define_all(kiln_kernel *kernel, const kiln_constant_macro *macros, size_t count) {
    for (size_t i = 0; i < count; i++) kiln_define(kernel, macros[i].name, macros[i].value);
}

static int64_t usual_bytes(const kiln_value *value) {
    const kiln_shape *shape = &value->shape;
    return kiln_dim_usual(kiln_shape_product(kiln_dims_of(shape->dim[0]), shape, 0, shape->rank)) *
           (int64_t)kiln_dtype_size(value->dtype);
}

void kiln_define_direction(kiln_kernel *kernel) {
    int64_t bytes = usual_bytes(kernel->group->anchor->in[0]) +
                    usual_bytes(kernel->group->outputs.items[0].value);
    /* By layer rather than by launch, so that a layer's candidates all walk the same way. */
    if (bytes > kernel->target->l2_bytes / 2)
        kiln_define_argument(kernel, "BACKWARDS",
                             kiln_program_of(kernel->out)->layers.count % 2 == 0);
    else
        kiln_define(kernel, "BACKWARDS", false);
}

void kiln_define_operand(kiln_kernel *kernel, const char *name, const kiln_operand *operand) {
    kiln_view view = kiln_resident_view(kernel->out, operand, operand->value->dtype);
    kiln_define_pointer(kernel, name, &view, operand->value->dtype);
}

void kiln_define_strided_operand(kiln_kernel *kernel, const char *name, int index) {
    const kiln_operand *operand = kiln_group_input(kernel->group, kernel->group->anchor->in[index]);
    kiln_define_operand(kernel, name, operand);
    for (int axis = 0; axis < operand->value->shape.rank; axis++)
        kiln_define_size(kernel, kiln_format(kernel->arena, "%s_STRIDE_%d", name, axis),
                         operand->view.stride[axis]);
}

kiln_address kiln_operand_address(kiln_kernel *kernel, const kiln_operand *operand) {
    kiln_dtype dtype = operand->value->dtype;
    kiln_view view = kiln_resident_view(kernel->out, operand, dtype);
    return (kiln_address){view.buffer,
                          kiln_dim_times(view.offset, (int64_t)kiln_dtype_size(dtype))};
}

bool kiln_fits_tensor_map(const kiln_operand *operand, int inner_axis) {
    const kiln_dim *stride = operand->view.stride;
    for (int axis = 0; axis < operand->value->shape.rank; axis++)
        if (!kiln_dim_is(stride[axis], 0) && kiln_dim_lowest(stride[axis]) <= 0) return false;
    return kiln_dim_is(stride[inner_axis], 1) &&
           kiln_view_is_aligned(operand, inner_axis,
                                16 / (int64_t)kiln_dtype_size(operand->value->dtype));
}

void kiln_define_strided_map(kiln_kernel *kernel, const char *name, const kiln_operand *operand,
                             const int *axes, int count, int width, int rows) {
    int element_bytes = (int)kiln_dtype_size(operand->value->dtype);
    kiln_dim one = kiln_dim_constant(kiln_dims_of(operand->view.offset), 1);
    kiln_tensor_map map = {.dtype = operand->value->dtype,
                           .rank = count,
                           .swizzle_bytes = width,
                           .box = {width / element_bytes, rows, 1, 1, 1},
                           .element_stride = {1, 1, 1, 1, 1}};
    for (int i = 0; i < count; i++) {
        bool moves = axes[i] >= 0 && !kiln_dim_is(operand->view.stride[axes[i]], 0);
        map.size[i] = moves ? operand->value->shape.dim[axes[i]] : one;
        map.stride_bytes[i] = moves ? kiln_dim_times(operand->view.stride[axes[i]], element_bytes)
                                    : kiln_dim_times(one, 16);
    }
    kiln_define_map(kernel, name, kiln_operand_address(kernel, operand), &map);
}

static const char *depth_and_types(kiln_dtype input_type) {
    switch (input_type) {
    case KILN_BFLOAT16: return "k16.f32.bf16.bf16";
    case KILN_FLOAT32: return "k8.f32.tf32.tf32";
    case KILN_FLOAT8_E4M3: return "k32.f32.e4m3.e4m3";
    case KILN_INT8: return "k32.s32.s8.s8";
    case KILN_UINT8: return "k32.s32.u8.s8";
    default: return "k16.f32.f16.f16";
    }
}

static bool is_integer(kiln_dtype type) { return type == KILN_INT8 || type == KILN_UINT8; }

static const char *dense_form(kiln_kernel *kernel, kiln_dtype type, int columns) {
    return kiln_format(kernel->arena, "sync.aligned.m64n%d%s", columns, depth_and_types(type));
}

static void define_instruction(kiln_kernel *kernel, const char *name, kiln_dtype type, int columns,
                               const char *before, const char *form, const char *after) {
    kiln_text *code = &kernel->code;
    kiln_append(code, "#define %s_TEXT \"{%s wgmma.mma_async.%s {", name, before, form);
    for (int i = 0; i < columns / 2; i++) kiln_append(code, "%s%%%d", i ? ", " : "", i);
    kiln_append(code, "}, %s;}\"\n#define %s_SUMS(d) ", after, name);
    for (int i = 0; i < columns / 2; i++)
        kiln_append(code, "%s\"+%c\"(d[%d])", i ? ", " : "", is_integer(type) ? 'r' : 'f', i);
    kiln_append(code, "\n");
}

static void define_with_options(kiln_kernel *kernel, const char *name, kiln_dtype type, int columns,
                                const char *options) {
    int next = columns / 2;
    define_instruction(
        kernel, name, type, columns,
        kiln_format(kernel->arena, ".reg .pred p; setp.ne.b32 p, %%%d, 0;", next + 2),
        dense_form(kernel, type, columns),
        kiln_format(kernel->arena, "%%%d, %%%d, p%s", next, next + 1, options));
}

void kiln_define_transposing_wgmma(kiln_kernel *kernel, kiln_dtype type, int columns, bool a_across,
                                   bool b_across) {
    define_with_options(kernel, "WGMMA", type, columns,
                        kiln_format(kernel->arena, ", 1, 1, %d, %d", a_across, b_across));
}

void kiln_define_named_wgmma(kiln_kernel *kernel, const char *name, kiln_dtype input_type,
                             int columns) {
    const char *options = is_integer(input_type) ? "" : ", 1, 1";
    define_with_options(kernel, name, input_type, columns,
                        kiln_dtype_size(input_type) == 2 ? ", 1, 1, 0, 0" : options);
}

void kiln_define_wgmma(kiln_kernel *kernel, kiln_dtype input_type, int columns) {
    kiln_define_named_wgmma(kernel, "WGMMA", input_type, columns);
}

void kiln_define_wgmma_from_registers(kiln_kernel *kernel, kiln_dtype type, int columns,
                                      bool b_across) {
    int next = columns / 2;
    const char *options = kiln_dtype_size(type) == 2
                              ? kiln_format(kernel->arena, ", 1, 1, %d", b_across)
                          : is_integer(type) ? ""
                                             : ", 1, 1";
    define_instruction(kernel, "WGMMA_FROM_REGISTERS", type, columns, "",
                       dense_form(kernel, type, columns),
                       kiln_format(kernel->arena, "{%%%d, %%%d, %%%d, %%%d}, %%%d, 1%s", next,
                                   next + 1, next + 2, next + 3, next + 4, options));
}

/* It is twice as deep, and the weights come first. */
void kiln_define_sparse_wgmma(kiln_kernel *kernel, kiln_dtype input_type, int columns) {
    bool is_half = kiln_dtype_size(input_type) == 2;
    const char *types =
        input_type == KILN_UINT8 ? ".s32.s8.u8" : strchr(depth_and_types(input_type), '.');
    const char *options = is_half ? ", 1, 1, 0, 0" : is_integer(input_type) ? "" : ", 1, 1";
    int next = columns / 2;
    define_instruction(
        kernel, "SPARSE_WGMMA", input_type, columns,
        kiln_format(kernel->arena, ".reg .pred p; setp.ne.b32 p, %%%d, 0;", next + 4),
        kiln_format(kernel->arena, "sp.sync.aligned.m64n%dk%d%s", columns, is_half ? 32 : 64,
                    types),
        kiln_format(kernel->arena, "%%%d, %%%d, %%%d, %%%d, p%s", next, next + 1, next + 2,
                    next + 3, options));
}

const char *kiln_node_variable(kiln_kernel *kernel, const kiln_node *node) {
    size_t place = 0;
    while (kernel->group->nodes.items[place] != node) place++;
    return kiln_format(kernel->arena, "v%zu", place);
}

bool kiln_is_plain_statement(const kiln_group *group, const kiln_node *node) {
    if (!kiln_op_is_pointwise(node->op) || node->op == KILN_OP_VALIDATE) return false;
    return !kiln_overflow_check(group, node->out[0]) || !kiln_is_rounded_early(group, node->out[0]);
}

void kiln_emit_statement(kiln_kernel *kernel, const kiln_node *node, const char *const *operands) {
    bool fast = kiln_cuda_may_approximate(kernel->group);
    bool is_idle = fast && kiln_rounding_is_idle(kernel->group, node);
    kiln_append(&kernel->code, "    const %s %s = %s;\n", kiln_cuda_value_type(node->out[0]->dtype),
                kiln_node_variable(kernel, node),
                is_idle ? operands[0] : kiln_cuda_expression(kernel->arena, node, operands, fast));
}
