#include "cuda/product/attention.h"

#include "base/numbers.h"
#include "cuda/emit/emit.h"
#include "schedule/view.h"

#include <math.h>

enum { LARGEST_HEAD = 256 };

bool kiln_attention_is_fused(const kiln_target *target, const kiln_node *attention) {
    kiln_dtype type = attention->in[0]->dtype;
    for (int i = 1; i < 3; i++) {
        const kiln_shape *shape = &attention->in[i]->shape;
        if (!kiln_dim_is_constant(shape->dim[3]) || kiln_dim_is(shape->dim[3], 0) ||
            kiln_dim_usual(shape->dim[3]) > LARGEST_HEAD || kiln_dim_is(shape->dim[2], 0))
            return false;
    }
    return attention->attrs.attention.scale > 0 &&
           (type == KILN_FLOAT16 ||
            (type == KILN_BFLOAT16 && kiln_target_has(target, KILN_HAS_BF16)));
}

bool kiln_attention_applies(const kiln_target *target, const kiln_group *group) {
    const kiln_node *anchor = group->anchor;
    if (!anchor || anchor->op != KILN_OP_ATTENTION || !kiln_attention_is_fused(target, anchor))
        return false;
    for (size_t i = 0; i < anchor->in_count; i++) {
        const kiln_operand *operand = kiln_group_input(group, anchor->in[i]);
        if (!operand || (i < 3 && !kiln_view_is_aligned(operand, 3, 8))) return false;
    }
    return true;
}

/* A tensor map cannot repeat or reverse an axis. */
bool kiln_attention_fits_maps(const kiln_target *target, const kiln_group *group) {
    if (!kiln_target_has(target, KILN_HAS_WGMMA) || !kiln_attention_applies(target, group))
        return false;
    for (int i = 0; i < 3; i++) {
        const kiln_operand *operand = kiln_group_input(group, group->anchor->in[i]);
        for (int axis = 0; axis < 3; axis++)
            if (!kiln_dim_is(operand->value->shape.dim[axis], 1) &&
                kiln_dim_usual(operand->view.stride[axis]) <= 0)
                return false;
    }
    return true;
}

bool kiln_attention_is_one_pass(const kiln_node *anchor, const kiln_attention_tiling *t) {
    return kiln_dim_highest(anchor->in[1]->shape.dim[2]) <= t->keys;
}

int kiln_attention_staging_bytes(const kiln_attention_tiling *t) {
    return t->warps * 16 * ((int)kiln_min(t->padded_value_size, 64) + 8) * 4;
}

const kiln_operand *kiln_attention_full_bias(const kiln_group *group) {
    if (group->anchor->in_count < 4) return NULL;
    const kiln_operand *bias = kiln_group_input(group, group->anchor->in[3]);
    return kiln_dim_is(bias->view.stride[2], 0) ? NULL : bias;
}

double kiln_attention_passes(const kiln_node *anchor, const kiln_attention_tiling *t,
                             const int64_t *symbols) {
    double all = ceil((double)kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols) / t->keys);
    if (!anchor->attrs.attention.causal) return all;
    double queries = (double)kiln_dim_eval(anchor->in[0]->shape.dim[2], symbols);
    double offset = (double)kiln_dim_eval(anchor->attrs.attention.causal_offset, symbols);
    double seen = offset + (queries + 16 * t->blocks_m * t->warps) / 2;
    return fmin(all, fmax(seen / t->keys + 0.3, 1));
}

kiln_dim kiln_attention_items(const kiln_node *anchor, const kiln_attention_tiling *t) {
    const kiln_dim *q = anchor->in[0]->shape.dim;
    return kiln_dim_mul(kiln_dim_mul(q[0], q[1]),
                        kiln_dim_ceil_div(q[2], (int64_t)16 * t->blocks_m * t->warps));
}

/* The slower of one warpgroup's latency and a multiprocessor's throughput. */
double kiln_attention_cycles(const kiln_target *target, const kiln_node *anchor,
                             const kiln_attention_tiling *t, double key_cycles, bool overlaps,
                             double rounds, double passes) {
    const kiln_costs *costs = &target->costs;
    double waves = rounds / t->blocks_per_sm;
    if (anchor->attrs.attention.causal) /* small items fill the gaps */
        rounds = fmax(rounds, 1), waves = fmax(waves, 1);
    else
        rounds = ceil(rounds), waves = ceil(waves);
    int64_t key_size = kiln_round_up(kiln_dim_usual(anchor->in[1]->shape.dim[3]), 16);
    double tensor = t->keys * (double)(key_size + t->padded_value_size) / 32;
    double softmax = t->keys * key_cycles;
    double alone = waves * (passes * (tensor * (overlaps ? costs->attention_overlap : 1) + softmax +
                                      costs->attention_pass) +
                            costs->attention_item);
    double crowded = rounds * t->warps / 4 *
                     (passes * (costs->attention_longer_pipe * fmax(tensor, softmax) +
                                costs->attention_shorter_pipe * fmin(tensor, softmax)) +
                      costs->attention_crowded_item);
    return cbrt(pow(alone, 3) + pow(crowded, 3));
}

int kiln_even_share(int64_t total, int most) {
    total = kiln_max(total, 1);
    return (int)kiln_ceil_div(total, kiln_ceil_div(total, most));
}

static void define_bias(kiln_kernel *kernel, const kiln_attention_tiling *t) {
    const kiln_node *anchor = kernel->group->anchor;
    const kiln_operand *full = kiln_attention_full_bias(kernel->group);
    bool has_bias = anchor->in_count > 3;
    bool in_pairs = full && kiln_view_is_aligned(full, 3, 2) &&
                    kiln_dim_is(full->view.stride[3], 1) &&
                    kiln_dim_is_multiple_of(anchor->in[1]->shape.dim[2], 2);
    kiln_define(kernel, "READS_BIAS", has_bias && !t->stages_bias);
    kiln_define_text(kernel, "BIAS_KIND",
                     t->stages_bias ? "TILE_BIAS"
                     : full         ? "FULL_BIAS"
                     : has_bias     ? "KEY_BIAS"
                                    : "NO_BIAS");
    kiln_define_text(kernel, "BIAS_TYPE",
                     kiln_cuda_stored_type(anchor->in[has_bias ? 3 : 0]->dtype));
    kiln_define(kernel, "BIAS_LANES", in_pairs ? 2 : 1);
    if (has_bias && !t->stages_bias) kiln_define_strided_operand(kernel, "BIAS", 3);
    kiln_define(kernel, "HAS_MASK", anchor->in_count > 4);
    kiln_define(kernel, "MASKED_SCORE", KILN_MASKED_SCORE);
    if (anchor->in_count > 4) kiln_define_strided_operand(kernel, "MASK", 4);
}

static bool keys_fit_in_l2(const kiln_target *target, const kiln_node *anchor) {
    return 2 * (kiln_usual_elements(anchor->in[1]) + kiln_usual_elements(anchor->in[2])) <
           (double)target->l2_bytes / 2;
}

static void define_problem(kiln_kernel *kernel, const kiln_node *anchor) {
    const kiln_attention_attrs *attrs = &anchor->attrs.attention;
    const kiln_dim *q = anchor->in[0]->shape.dim, *v = anchor->in[2]->shape.dim;
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(anchor->in[0]->dtype));
    kiln_define_text(kernel, "SCALE", kiln_cuda_number(kernel->arena, KILN_FLOAT32, attrs->scale));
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
    kiln_define(kernel, "ZERO_NAN_ROWS", attrs->zero_nan_rows);
    kiln_define(kernel, "BAND", keys_fit_in_l2(kernel->target, anchor) ? 1 : 4);
}

void kiln_attention_define(kiln_kernel *kernel, const kiln_attention_tiling *t, int lanes) {
    const kiln_node *anchor = kernel->group->anchor;
    kiln_emit_writer(kernel, "write_result", anchor->out[0], 3, lanes);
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
    define_bias(kernel, t);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kernel->launch.shared_bytes = t->shared_bytes;
}
