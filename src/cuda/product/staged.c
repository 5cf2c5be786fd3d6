#include "cuda/product/staged.h"

#include "base/dtype.h"

static bool is_column_vector(const kiln_product *product, const kiln_operand *operand) {
    const kiln_value *value = operand->value;
    if (!operand->view.constant || !kiln_dtype_is_float(value->dtype) ||
        value->dtype == KILN_FLOAT64)
        return false;
    for (int i = 0; i < product->row_rank; i++)
        if (!kiln_dim_is(operand->view.stride[product->row_axes[i]], 0)) return false;
    return true;
}

/* Bytes reach the epilogue as ints, which only a dequantisation is sure to take alike. */
static bool is_only_dequantized(const kiln_group *group, const kiln_value *value) {
    KILN_EACH (node, &group->nodes)
        for (size_t i = 0; i < (*node)->in_count && *node != group->anchor; i++)
            if ((*node)->in[i] == value && (*node)->op != KILN_OP_DEQUANTIZE) return false;
    return value->dtype == KILN_INT8 || value->dtype == KILN_UINT8;
}

static bool is_residual(const kiln_product *product, const kiln_staged_epilogue *staged,
                        const kiln_operand *operand) {
    return kiln_shape_equal(&operand->value->shape, &staged->result->value->shape) &&
           (int)kiln_dtype_size(operand->value->dtype) == staged->result_bytes &&
           (kiln_dtype_is_float(operand->value->dtype) ||
            is_only_dequantized(product->group, operand->value)) &&
           kiln_product_pitch(product, operand);
}

static int column_index(const kiln_staged_epilogue *staged, const kiln_operand *operand) {
    for (int i = 0; i < staged->column_count; i++)
        if (staged->columns[i] == operand) return i;
    return -1;
}

static bool admit(const kiln_product *product, kiln_staged_epilogue *staged,
                  const kiln_operand *operand) {
    if (operand == staged->residual || column_index(staged, operand) >= 0 ||
        kiln_cuda_literal(kiln_scratch(), operand->value))
        return true;
    if (is_column_vector(product, operand) && staged->column_count < KILN_MAX_COLUMN_VECTORS) {
        staged->columns[staged->column_count++] = operand;
        return true;
    }
    if (staged->residual || !is_residual(product, staged, operand)) return false;
    staged->residual = operand;
    return true;
}

/* The place among the group's nodes at which the epilogue begins. */
static size_t epilogue_start(const kiln_group *group) {
    size_t place = 0;
    while (group->nodes.items[place] != group->anchor) place++;
    return place + 1;
}

bool kiln_staged_epilogue_of(const kiln_product *product, kiln_staged_epilogue *staged) {
    const kiln_group *group = product->group;
    *staged = (kiln_staged_epilogue){.result = &group->outputs.items[0]};
    staged->result_bytes = (int)kiln_dtype_size(staged->result->value->dtype);
    if (group->outputs.count != 1 || staged->result_bytes > 4 ||
        !kiln_product_pitch(product, staged->result))
        return false;
    /* TMA stores whole runs of 16 bytes, even past the end of a row. */
    if (!kiln_dim_is_multiple_of(product->filters, staged->result_bytes == 1 ? 16 : 8))
        return false;
    /* Other widths need the filters reordered, for which a pack may have no axes to spare. */
    if ((staged->result_bytes != 2 && product->groups > 1) ||
        (staged->result_bytes == 1 && product->is_volume))
        return false;
    for (size_t n = epilogue_start(group); n < group->nodes.count; n++) {
        const kiln_node *node = group->nodes.items[n];
        if (!kiln_is_plain_statement(group, node)) return false;
        for (size_t i = 0; i < node->in_count; i++) {
            const kiln_operand *operand = kiln_group_input(group, node->in[i]);
            if (operand && !admit(product, staged, operand)) return false;
        }
    }
    return true;
}

static const char *name_of(kiln_kernel *kernel, const kiln_staged_epilogue *staged,
                           const kiln_value *value) {
    const kiln_group *group = kernel->group;
    const kiln_operand *operand = kiln_group_input(group, value);
    if (!operand)
        return value->producer == group->anchor ? "sum"
                                                : kiln_node_variable(kernel, value->producer);
    if (operand == staged->residual) return "residual";
    int column = column_index(staged, operand);
    return column < 0 ? kiln_cuda_literal(kernel->arena, value)
                      : kiln_format(kernel->arena, "columns[%d]", column);
}

static void define_columns(kiln_kernel *kernel, const kiln_product *product,
                           const kiln_staged_epilogue *staged) {
    kiln_define(kernel, "COLUMN_VECTORS", staged->column_count);
    if (!staged->column_count) {
        kiln_define_text(kernel, "COLUMNS", "((const f32 *)0)");
        return;
    }
    int64_t filters = kiln_dim_usual(product->filters);
    kiln_pack packs[KILN_MAX_COLUMN_VECTORS];
    for (int i = 0; i < staged->column_count; i++) {
        const kiln_view *view = &staged->columns[i]->view;
        packs[i] = (kiln_pack){.source = view->constant,
                               .from_type = staged->columns[i]->value->dtype,
                               .to_type = KILN_FLOAT32,
                               .rank = 1,
                               .from_offset = kiln_dim_usual(view->offset),
                               .to_offset = i * filters,
                               .size = {filters},
                               .from_stride = {kiln_dim_usual(view->stride[product->column_axis])},
                               .to_stride = {1}};
    }
    kiln_view view = {.buffer = kiln_add_weights(kernel->out, staged->column_count * filters * 4,
                                                 packs, (size_t)staged->column_count),
                      .offset = kiln_dim_times(product->filters, 0)};
    kiln_define_pointer(kernel, "COLUMNS", &view, KILN_FLOAT32);
}

/* The last node, if it quantises symmetrically to 8-bit integers. */
static const kiln_node *final_rounding(const kiln_staged_epilogue *staged) {
    const kiln_value *result = staged->result->value;
    const kiln_node *node = kiln_made_by(result, KILN_OP_QUANTIZE);
    double zero, scale;
    return node && (result->dtype == KILN_INT8 || result->dtype == KILN_UINT8) &&
                   kiln_value_is_uniform(node->in[2], &zero) && zero == 0 &&
                   kiln_value_is_uniform(node->in[1], &scale) && scale > 0
               ? node
               : NULL;
}

/* Saturation to UINT8 does a ReLU's work. */
static const char *ratio_to_round(kiln_kernel *kernel, const kiln_staged_epilogue *staged,
                                  const kiln_node *rounding, bool fast) {
    const kiln_value *x = rounding->in[0];
    const kiln_node *relu =
        kiln_group_input(kernel->group, x) ? NULL : kiln_made_by(x, KILN_OP_UNARY);
    if (relu && relu->attrs.unary.function == KILN_RELU && rounding->out[0]->dtype == KILN_UINT8)
        x = relu->in[0];
    return kiln_format(kernel->arena, "%s::div((float)%s, %s)", fast ? "fast" : "exact",
                       name_of(kernel, staged, x), name_of(kernel, staged, rounding->in[1]));
}

void kiln_staged_epilogue_emit(kiln_kernel *kernel, const kiln_product *product,
                               const kiln_staged_epilogue *staged) {
    kiln_dtype result = staged->result->value->dtype;
    kiln_dtype residual = staged->residual ? staged->residual->value->dtype : result;
    kiln_define_text(kernel, "RESULT", kiln_cuda_stored_type(result));
    const kiln_node *rounding = final_rounding(staged);
    kiln_define_text(kernel, "RESULT_VALUE", rounding ? "float" : kiln_cuda_value_type(result));
    kiln_define_text(kernel, "RESIDUAL", kiln_cuda_stored_type(residual));
    kiln_define_overflow(kernel, "RESULT", staged->result->value);
    define_columns(kernel, product, staged);

    bool fast = kiln_cuda_may_approximate(product->group);
    kiln_append(
        &kernel->code,
        "DEVICE RESULT_VALUE apply_epilogue(SUM sum, const float *columns, %s residual) {\n",
        residual == KILN_INT8 || residual == KILN_UINT8 ? "int" : kiln_cuda_value_type(residual));
    for (size_t n = epilogue_start(product->group); n < product->group->nodes.count; n++) {
        const kiln_node *node = product->group->nodes.items[n];
        if (node == rounding) continue;
        const char *operands[3];
        for (size_t i = 0; i < node->in_count; i++)
            operands[i] = name_of(kernel, staged, node->in[i]);
        kiln_emit_statement(kernel, node, operands);
    }
    kiln_append(&kernel->code, "    return %s;\n}\n",
                rounding ? ratio_to_round(kernel, staged, rounding, fast)
                         : name_of(kernel, staged, staged->result->value));
}
