#include "cuda/product/staged.h"

#include "base/dtype.h"
#include "cuda/emit/emit.h"

enum { WARPGROUP_ROWS = 64 };

kiln_dim kiln_rows_of_image(const kiln_product *product) {
    const kiln_shape *shape = &product->anchor->out[0]->shape;
    kiln_dim rows = kiln_dim_constant(kiln_dims_of(product->rows), 1);
    for (int i = 1; i < product->row_rank; i++)
        rows = kiln_dim_mul(rows, shape->dim[product->row_axes[i]]);
    return rows;
}

static bool varies_by_image(const kiln_operand *vector) {
    return !kiln_dim_is(vector->view.stride[0], 0);
}

static bool is_column_vector(const kiln_product *product, const kiln_operand *operand) {
    const kiln_value *value = operand->value;
    if (!kiln_dtype_is_float(value->dtype) || value->dtype == KILN_FLOAT64) return false;
    for (int i = 1; i < product->row_rank; i++)
        if (!kiln_dim_is(operand->view.stride[product->row_axes[i]], 0)) return false;
    return !varies_by_image(operand) ||
           (!operand->view.constant &&
            kiln_dim_is_multiple_of(kiln_rows_of_image(product), WARPGROUP_ROWS));
}

/* Bytes reach the epilogue as floats, which only a dequantisation is sure to take alike. */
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

/* The rows of a constant that is added to each sequence, as positions are; or 0. */
static int64_t period_of(const kiln_product *product, const kiln_staged_epilogue *staged,
                         const kiln_operand *operand) {
    const kiln_value *value = operand->value, *result = staged->result->value;
    if (product->is_conv || product->row_rank != 2 || !operand->view.constant ||
        !kiln_dtype_is_float(value->dtype) || value->dtype != result->dtype ||
        !kiln_dim_is(operand->view.stride[0], 0) || !kiln_dim_is_constant(operand->view.offset))
        return 0;
    for (int axis = 1; axis < 3; axis++)
        if (!kiln_dim_is_constant(result->shape.dim[axis]) ||
            !kiln_dim_is_constant(operand->view.stride[axis]))
            return 0;
    int64_t rows = kiln_dim_usual(result->shape.dim[1]);
    return rows >= KILN_SLAB_ROWS ? rows : 0;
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
        int place = operand->view.constant ? staged->constant_count++ : staged->column_count;
        for (int i = staged->column_count++; i > place; i--)
            staged->columns[i] = staged->columns[i - 1];
        staged->columns[place] = operand;
        staged->varies_by_image |= varies_by_image(operand);
        return true;
    }
    if (staged->residual) return false;
    if (!is_residual(product, staged, operand) &&
        !(staged->residual_period = period_of(product, staged, operand)))
        return false;
    staged->residual = operand;
    return true;
}

/* The distance between rows of the moments of runs, or NULL if it varies. */
static kiln_dim moment_pitch(const kiln_product *product, const kiln_operand *moments) {
    kiln_dim pitch;
    return moments && moments->view.buffer &&
                   kiln_view_is_aligned(moments, moments->value->shape.rank - 1, 2) &&
                   kiln_view_merges(moments, product->row_axes, product->row_rank, &pitch)
               ? pitch
               : NULL;
}

static bool admit_statistic(const kiln_product *product, kiln_staged_epilogue *staged,
                            const kiln_node *node) {
    const kiln_shape *shape = &node->out[0]->shape, *result = &staged->result->value->shape;
    if (product->is_conv || shape->rank != result->rank) return false;
    for (int axis = 0; axis + 1 < shape->rank; axis++)
        if (shape->dim[axis] != result->dim[axis]) return false;
    const kiln_node *other = staged->statistic ? staged->statistic : node;
    staged->statistic = node;
    return other->in[0] == node->in[0] &&
           other->attrs.statistic.epsilon == node->attrs.statistic.epsilon &&
           other->attrs.statistic.centered == node->attrs.statistic.centered &&
           moment_pitch(product, kiln_group_input(product->group, node->in[0]));
}

/* The moments' operand is a reshape of a value of the epilogue, which splits its columns. */
static bool admit_moments(const kiln_product *product, kiln_staged_epilogue *staged) {
    const kiln_node *node = product->group->moments;
    const kiln_shape *split = &node->in[0]->shape, *result = &staged->result->value->shape;
    int axis = product->column_axis;
    if (staged->result_bytes != 2 || product->groups > 1 || split->rank != result->rank + 1 ||
        node->attrs.moments.axes != (1u << split->rank) - (2u << axis))
        return false;
    for (int i = 0; i < result->rank; i++)
        if (i != axis && split->dim[i + (i > axis)] != result->dim[i]) return false;
    int64_t width = kiln_dim_usual(split->dim[axis + 1]);
    staged->measures = product->is_conv ? KILN_MEASURES_COLUMNS : KILN_MEASURES_ROWS;
    if (product->is_conv) return width % 2 == 0;
    staged->moment_columns = (int)width;
    return (width == 32 || width == 64) && moment_pitch(product, &product->group->outputs.items[1]);
}

/* The nodes of the epilogue, which are all but the products, a prologue and the moments. */
static const kiln_node **epilogue_start(const kiln_group *group) {
    const kiln_node **at = group->nodes.items;
    while (*at != (group->sibling ? group->sibling : group->anchor)) at++;
    return at + 1;
}

static const kiln_node **epilogue_end(const kiln_group *group) {
    return group->nodes.items + group->nodes.count - (group->moments ? 2 : 0);
}

/* A tensor map has three axes for rows. */
static bool is_strided(const kiln_product *product, const kiln_operand *result) {
    const kiln_shape *shape = &result->value->shape;
    return product->row_rank <= 3 && kiln_fits_tensor_map(result, product->column_axis) &&
           kiln_dim_is_multiple_of(shape->dim[product->row_axes[product->row_rank - 1]],
                                   KILN_SLAB_ROWS);
}

/* Codes are made from the result as it is stored, so they may be of what that rounds. */
static bool has_codes_of(const kiln_product *product, const kiln_operand *codes,
                         const kiln_operand *result) {
    kiln_final_rounding rounding;
    const kiln_node *cast = kiln_made_by(result->value, KILN_OP_CAST);
    if (kiln_dtype_size(result->value->dtype) != 2 || !kiln_dtype_is_float(result->value->dtype) ||
        !kiln_find_final_rounding(product->group, codes->value, &rounding) || !rounding.fast)
        return false;
    const kiln_value *x = rounding.node->in[0];
    return (x == result->value || (cast && x == cast->in[0])) && kiln_product_pitch(product, codes);
}

bool kiln_staged_epilogue_of(const kiln_product *product, kiln_staged_epilogue *staged) {
    const kiln_group *group = product->group;
    const kiln_operand *outputs = group->outputs.items;
    *staged = (kiln_staged_epilogue){.result = outputs};
    for (int i = 0; i < 2 && group->outputs.count == 2 && !group->moments; i++)
        if (has_codes_of(product, &outputs[i], &outputs[!i]))
            staged->codes = &outputs[i], staged->result = &outputs[!i];
    staged->result_bytes = (int)kiln_dtype_size(staged->result->value->dtype);
    staged->is_strided = !kiln_product_pitch(product, staged->result);
    if (group->outputs.count != (group->moments || staged->codes ? 2 : 1) ||
        staged->result_bytes > 4 || (staged->is_strided && !is_strided(product, staged->result)) ||
        (group->moments && !admit_moments(product, staged)))
        return false;
    /* TMA stores whole runs of 16 bytes, even past the end of a row. */
    if (!kiln_dim_is_multiple_of(product->filters, staged->result_bytes == 1 ? 16 : 8))
        return false;
    /* Other widths need the filters reordered, for which a pack may have no axes to spare. */
    if ((staged->result_bytes != 2 && product->groups > 1) ||
        (staged->result_bytes == 1 && product->is_volume))
        return false;
    for (const kiln_node **at = epilogue_start(group); at < epilogue_end(group); at++) {
        const kiln_node *node = *at;
        if (node == group->anchor ||
            (node->op == KILN_OP_STATISTIC && admit_statistic(product, staged, node)))
            continue;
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
    if (!operand) {
        const kiln_node *node = value->producer;
        if (node->op == KILN_OP_STATISTIC)
            return node->attrs.statistic.is_scale ? "of_row.y" : "of_row.x";
        return node == group->anchor    ? "sum"
               : node == group->sibling ? "gate"
                                        : kiln_node_variable(kernel, node);
    }
    if (operand == staged->residual) return "residual";
    int column = column_index(staged, operand);
    return column < 0 ? kiln_cuda_literal(kernel->arena, value)
                      : kiln_format(kernel->arena, "columns[%d]", column);
}

static void define_computed_columns(kiln_kernel *kernel, const kiln_product *product,
                                    const kiln_staged_epilogue *staged) {
    kiln_text cases = {.arena = kernel->arena};
    for (int i = staged->constant_count; i < staged->column_count; i++) {
        const kiln_operand *vector = staged->columns[i];
        const char *pointer = kiln_kernel_pointer(kernel, &vector->view, vector->value->dtype);
        const char *rows = kiln_kernel_size(kernel, kiln_rows_of_image(product));
        const char *by_image = kiln_kernel_size(kernel, vector->view.stride[0]);
        kiln_append(&cases, "    if (v == %d) return to_float(%s[row / %s * %s + column * %s]);\n",
                    i, pointer, rows, by_image,
                    kiln_kernel_size(kernel, vector->view.stride[product->column_axis]));
    }
    kiln_append(&kernel->code,
                "DEVICE float read_column(const Params &p, int v, int row, int column) {\n"
                "%s    return 0;\n}\n",
                kiln_text_string(&cases));
}

static void define_moments(kiln_kernel *kernel, const kiln_product *product, const char *name,
                           const kiln_operand *moments) {
    kiln_define_pointer(kernel, kiln_format(kernel->arena, "%sS", name), &moments->view,
                        KILN_FLOAT32);
    kiln_define_size(kernel, kiln_format(kernel->arena, "%s_ROW_STRIDE", name),
                     moment_pitch(product, moments));
    kiln_define_size(kernel, kiln_format(kernel->arena, "%s_RUN_STRIDE", name),
                     moments->view.stride[product->column_axis]);
}

static void define_statistics(kiln_kernel *kernel, const kiln_product *product,
                              const kiln_node *node) {
    kiln_define(kernel, "STATISTIC_RUNS",
                kiln_dim_usual(node->in[0]->shape.dim[product->column_axis]));
    define_moments(kernel, product, "STATISTIC", kiln_group_input(product->group, node->in[0]));
    const kiln_statistic_attrs *attrs = &node->attrs.statistic;
    kiln_define_number(kernel, "STATISTIC_SHARE", KILN_FLOAT32, 1 / (double)attrs->count);
    kiln_define_number(kernel, "STATISTIC_EPSILON", KILN_FLOAT32, attrs->epsilon);
    kiln_define(kernel, "STATISTIC_CENTERED", attrs->centered);
}

static void define_columns(kiln_kernel *kernel, const kiln_product *product,
                           const kiln_staged_epilogue *staged) {
    kiln_define(kernel, "COLUMN_VECTORS", staged->column_count);
    kiln_define(kernel, "CONSTANT_VECTORS", staged->constant_count);
    define_computed_columns(kernel, product, staged);
    if (!staged->constant_count) {
        kiln_define_text(kernel, "COLUMNS", "((const f32 *)0)");
        return;
    }
    int64_t filters = kiln_dim_usual(product->filters);
    kiln_pack packs[KILN_MAX_COLUMN_VECTORS];
    for (int i = 0; i < staged->constant_count; i++) {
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
    kiln_view view = {.buffer = kiln_add_weights(kernel->out, staged->constant_count * filters * 4,
                                                 packs, (size_t)staged->constant_count),
                      .offset = kiln_dim_times(product->filters, 0)};
    kiln_define_pointer(kernel, "COLUMNS", &view, KILN_FLOAT32);
}

static void define_codes(kiln_kernel *kernel, const kiln_product *product,
                         const kiln_operand *codes) {
    kiln_final_rounding rounding;
    kiln_find_final_rounding(product->group, codes->value, &rounding);
    kiln_define_operand(kernel, "CODES", codes);
    kiln_define_size(kernel, "CODE_PITCH", kiln_product_pitch(product, codes));
    kiln_append(&kernel->code, "DEVICE float code_of(const Params &p, float x) { return %s; }\n",
                kiln_unrounded_code(kernel, &rounding, "x"));
}

/* Whether the node is (x - mean) * scale, which takes one instruction as x * scale - mean * scale.
 */
static bool normalises(const kiln_group *group, const kiln_node *node) {
    if (node->op != KILN_OP_BINARY || node->attrs.binary.function != KILN_MUL ||
        kiln_group_input(group, node->in[0]) || kiln_group_input(group, node->in[1]))
        return false;
    const kiln_node *centred = kiln_made_by(node->in[0], KILN_OP_BINARY);
    const kiln_node *scale = kiln_made_by(node->in[1], KILN_OP_STATISTIC);
    if (!centred || centred->attrs.binary.function != KILN_SUB ||
        kiln_group_input(group, centred->in[1]))
        return false;
    const kiln_node *mean = kiln_made_by(centred->in[1], KILN_OP_STATISTIC);
    return scale && scale->attrs.statistic.is_scale && mean && !mean->attrs.statistic.is_scale;
}

void kiln_staged_epilogue_emit(kiln_kernel *kernel, const kiln_product *product,
                               const kiln_staged_epilogue *staged) {
    kiln_dtype result = staged->result->value->dtype;
    kiln_dtype residual = staged->residual ? staged->residual->value->dtype : result;
    kiln_define_text(kernel, "RESULT", kiln_cuda_stored_type(result));
    kiln_final_rounding rounding;
    bool rounds = kiln_find_final_rounding(product->group, staged->result->value, &rounding);
    kiln_define_text(kernel, "RESULT_VALUE", rounds ? "float" : kiln_cuda_value_type(result));
    kiln_define_text(kernel, "RESIDUAL", kiln_cuda_stored_type(residual));
    kiln_define_overflow(kernel, "RESULT", staged->result->value);
    define_columns(kernel, product, staged);
    if (staged->codes) define_codes(kernel, product, staged->codes);
    const kiln_group *group = product->group;
    if (staged->statistic) define_statistics(kernel, product, staged->statistic);
    if (staged->measures == KILN_MEASURES_ROWS)
        define_moments(kernel, product, "MOMENT", &group->outputs.items[1]);

    kiln_append(&kernel->code,
                "DEVICE RESULT_VALUE apply_epilogue(const Params &p, SUM sum, SUM gate,\n"
                "    const float *columns, float2 of_row, %s residual, float &measured) {\n",
                residual == KILN_INT8 || residual == KILN_UINT8 ? "float"
                                                                : kiln_cuda_value_type(residual));
    for (const kiln_node **at = epilogue_start(group); at < epilogue_end(group); at++) {
        const kiln_node *node = *at;
        if (!kiln_op_is_pointwise(node->op) || (rounds && node == rounding.node) ||
            (staged->codes && node->out[0] == staged->codes->value))
            continue;
        const char *operands[3];
        for (size_t i = 0; i < node->in_count; i++) {
            const char *scale = kiln_passed_scale(kernel, node, i);
            operands[i] = scale ? scale : name_of(kernel, staged, node->in[i]);
        }
        if (kiln_cuda_may_approximate(group) && normalises(group, node))
            kiln_append(&kernel->code,
                        "    const float %s = fmaf(%s, of_row.y, -of_row.x * of_row.y);\n",
                        kiln_node_variable(kernel, node),
                        name_of(kernel, staged, node->in[0]->producer->in[0]));
        else
            kiln_emit_statement(kernel, node, operands);
    }
    if (group->moments)
        kiln_append(&kernel->code, "    measured = %s;\n",
                    name_of(kernel, staged, group->moments->in[0]->producer->in[0]));
    kiln_append(
        &kernel->code, "    return %s;\n}\n",
        rounds ? kiln_unrounded_code(kernel, &rounding, name_of(kernel, staged, rounding.operand))
               : name_of(kernel, staged, staged->result->value));
}
