#include "cuda/product/attention.h"

#include "base/numbers.h"

enum { LARGEST_HEAD = 256 };

bool kiln_attention_is_fused(const kiln_device *device, const kiln_node *attention) {
    kiln_dtype type = attention->in[0]->dtype;
    for (int i = 1; i < 3; i++) {
        const kiln_shape *shape = &attention->in[i]->shape;
        if (!kiln_dim_is_constant(shape->dim[3]) || kiln_dim_is(shape->dim[3], 0) ||
            kiln_dim_usual(shape->dim[3]) > LARGEST_HEAD || kiln_dim_is(shape->dim[2], 0))
            return false;
    }
    return attention->attrs.attention.scale > 0 &&
           (type == KILN_FLOAT16 || (type == KILN_BFLOAT16 && device->feature_sm >= 80));
}

bool kiln_attention_applies(const kiln_device *device, const kiln_group *group) {
    const kiln_node *anchor = group->anchor;
    if (!anchor || anchor->op != KILN_OP_ATTENTION || !kiln_attention_is_fused(device, anchor))
        return false;
    for (size_t i = 0; i < anchor->in_count; i++) {
        const kiln_operand *operand = kiln_group_input(group, anchor->in[i]);
        if (!operand || (i < 3 && !kiln_view_is_aligned(operand, 3, 8))) return false;
    }
    return true;
}

bool kiln_attention_is_one_pass(const kiln_node *anchor, const kiln_attention_tiling *t) {
    return kiln_dim_highest(anchor->in[1]->shape.dim[2]) <= t->keys;
}

kiln_dim kiln_attention_items(const kiln_node *anchor, const kiln_attention_tiling *t) {
    const kiln_dim *q = anchor->in[0]->shape.dim;
    return kiln_dim_mul(kiln_dim_mul(q[0], q[1]),
                        kiln_dim_ceil_div(q[2], (int64_t)16 * t->blocks_m * t->warps));
}

int kiln_even_share(int64_t total, int most) {
    total = kiln_max(total, 1);
    return (int)kiln_ceil_div(total, kiln_ceil_div(total, most));
}

void kiln_attention_define_operand(kiln_kernel *kernel, const char *name, int index) {
    const kiln_operand *operand = kiln_group_input(kernel->group, kernel->group->anchor->in[index]);
    kiln_define_operand(kernel, name, operand);
    for (int axis = 0; axis < 4; axis++)
        kiln_define_size(kernel, kiln_format(kernel->arena, "%s_STRIDE_%d", name, axis),
                         operand->view.stride[axis]);
}

static void define_problem(kiln_kernel *kernel, const kiln_node *anchor) {
    const kiln_attention_attrs *attrs = &anchor->attrs.attention;
    const kiln_dim *q = anchor->in[0]->shape.dim, *v = anchor->in[2]->shape.dim;
    const kiln_operand *bias =
        anchor->in_count > 3 ? kiln_group_input(kernel->group, anchor->in[3]) : NULL;
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(anchor->in[0]->dtype));
    kiln_define_text(kernel, "SCALE",
                     kiln_format(kernel->arena, "%af", (double)(float)attrs->scale));
    kiln_define_size(kernel, "HEADS", q[1]);
    kiln_define_size(kernel, "HEADS_PER_KEY", kiln_dim_div(q[1], v[1]));
    kiln_define_size(kernel, "QUERY_COUNT", q[2]);
    kiln_define_size(kernel, "KEY_COUNT", v[2]);
    kiln_define_size(kernel, "KEY_SIZE", anchor->in[1]->shape.dim[3]);
    kiln_define_size(kernel, "VALUE_SIZE", v[3]);
    kiln_define(kernel, "CAUSAL", attrs->causal);
    kiln_define_size(kernel, "CAUSAL_OFFSET",
                     attrs->causal ? attrs->causal_offset : kiln_dim_times(q[0], 0));
    kiln_define(kernel, "ZERO_MASKED_ROWS", attrs->zero_masked_rows);
    kiln_define(kernel, "HAS_BIAS", bias != NULL);
    kiln_define_text(kernel, "BIAS_KIND",
                     !bias                                  ? "NO_BIAS"
                     : kiln_dim_is(bias->view.stride[2], 0) ? "KEY_BIAS"
                                                            : "FULL_BIAS");
    if (bias) kiln_attention_define_operand(kernel, "BIAS", 3);
}

void kiln_attention_define(kiln_kernel *kernel, const kiln_attention_tiling *t) {
    const kiln_node *anchor = kernel->group->anchor;
    kiln_emit_writer(kernel, "write_result", anchor->out[0], 3, 8);
    const kiln_constant_macro macros[] = {
        {"WARPS", t->warps},
        {"BLOCKS_M", t->blocks_m},
        {"KEYS", t->keys},
        {"VALUE_STEPS", t->padded_value_size / 16},
        {"ONE_PASS", kiln_attention_is_one_pass(anchor, t)},
        {"BLOCKS_PER_SM", t->blocks_per_sm},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_size(kernel, "ITEMS", kiln_attention_items(anchor, t));
    define_problem(kernel, anchor);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kernel->launch.shared_bytes = t->shared_bytes;
}
