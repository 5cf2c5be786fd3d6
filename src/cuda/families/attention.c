/* Fused attention for 16-bit types. */
#include "cuda/families/attention.h"

#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGEST_HEAD = 256, MOST_LISTED = 24 };

typedef struct {
    int warps, blocks_m, keys;
    int buffers, blocks_per_sm, shared_bytes; /* derived */
    double us;
} tiling;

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

static bool applies(const kiln_device *device, const kiln_group *group) {
    const kiln_node *anchor = group->anchor;
    if (!anchor || anchor->op != KILN_OP_ATTENTION || !kiln_attention_is_fused(device, anchor))
        return false;
    for (size_t i = 0; i < anchor->in_count; i++) {
        const kiln_operand *operand = kiln_group_input(group, anchor->in[i]);
        if (!operand || (i < 3 && !kiln_view_is_aligned(operand, 3, 8))) return false;
    }
    return true;
}

static int padded_size(const kiln_node *anchor, int operand) {
    return (int)kiln_round_up(kiln_dim_usual(anchor->in[operand]->shape.dim[3]), 16);
}

static bool complete(const kiln_device *device, const kiln_node *anchor, tiling *t) {
    if (t->warps < 1 || t->warps > 16 || t->blocks_m < 1 || t->blocks_m > 2 || t->keys < 16 ||
        t->keys % 16)
        return false;
    int key_pitch = 2 * padded_size(anchor, 1) + 16, value_size = padded_size(anchor, 2);
    t->buffers = kiln_dim_highest(anchor->in[1]->shape.dim[2]) <= t->keys ? 1 : 2;
    t->shared_bytes = (int)kiln_max(16 * t->blocks_m * t->warps * key_pitch +
                                        t->buffers * t->keys * (key_pitch + 2 * value_size + 20),
                                    (int64_t)t->warps * 16 * (value_size + 8) * 4);
    /* In one pass the scores are packed to half their size before the result starts. */
    int live =
        t->buffers > 1 ? t->keys + value_size : (int)kiln_max(t->keys, t->keys / 2 + value_size);
    int registers = (int)kiln_round_up(t->blocks_m * (live / 2 + 10) + 44, 8);
    t->blocks_per_sm = (int)kiln_min(512 / registers * 4 / t->warps,
                                     device->shared_bytes_per_block / (t->shared_bytes + 1024));
    t->blocks_per_sm = (int)kiln_min(t->blocks_per_sm, 8);
    return registers <= 256 && t->blocks_per_sm > 0;
}

static kiln_dim blocks_of(const kiln_node *anchor, const tiling *t) {
    const kiln_dim *q = anchor->in[0]->shape.dim;
    return kiln_dim_mul(kiln_dim_mul(q[0], q[1]),
                        kiln_dim_ceil_div(q[2], (int64_t)16 * t->blocks_m * t->warps));
}

static double estimate_us(const kiln_device *device, const kiln_node *anchor, const tiling *t,
                          const int64_t *symbols) {
    double rounds =
        ceil((double)kiln_dim_eval(blocks_of(anchor, t), symbols) / device->multiprocessors);
    double passes = ceil((double)kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols) / t->keys);
    double together = fmin(rounds, t->blocks_per_sm),
           width = padded_size(anchor, 1) + padded_size(anchor, 2);
    double warp =
        passes * (t->keys * (t->blocks_m * (width * 0.05 + 4) + width * 0.03) + 150 * t->blocks_m);
    double fetch = passes * t->keys * width * 2 / 40;
    double alone = 1500 + fetch + 1.6 * warp * ceil(t->warps / 4.0);
    double crowded = rounds * fmax(warp * t->warps / 4, fetch);
    double waves = ceil(rounds / together);
    return KILN_LAUNCH_US +
           (fmax(waves * alone, crowded) + 0.3 * fmin(waves * alone, crowded)) / KILN_CYCLES_PER_US;
}

static int by_time(const void *a, const void *b) {
    double x = ((const tiling *)a)->us, y = ((const tiling *)b)->us;
    return (x > y) - (x < y);
}

/* The size of equal shares of `total` when no share may exceed `most`. */
static int even_share(int64_t total, int most) {
    total = kiln_max(total, 1);
    return (int)kiln_ceil_div(total, kiln_ceil_div(total, most));
}

static void list(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_tactics *tactics) {
    static const int most_warps[] = {1, 2, 4, 8, 16}, most_key_blocks[] = {2, 3, 4, 5, 8, 13};
    if (!applies(device, group)) return;
    const kiln_node *anchor = group->anchor;
    int64_t queries = kiln_dim_eval(anchor->in[0]->shape.dim[2], symbols);
    int64_t keys = kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols);
    KILN_LIST(tiling) found = {0};
    for (size_t choice = 0; choice < 2 * KILN_COUNT(most_warps) * KILN_COUNT(most_key_blocks);
         choice++) {
        tiling t = {.blocks_m = 1 + (int)(choice % 2)};
        t.warps = even_share(kiln_ceil_div(queries, (int64_t)16 * t.blocks_m),
                             most_warps[choice / 2 % KILN_COUNT(most_warps)]);
        t.keys = 16 * even_share(kiln_ceil_div(keys, 16),
                                 most_key_blocks[choice / 2 / KILN_COUNT(most_warps)]);
        bool fresh = complete(device, anchor, &t);
        KILN_EACH (old, &found)
            fresh &= old->warps != t.warps || old->blocks_m != t.blocks_m || old->keys != t.keys;
        if (!fresh) continue;
        t.us = estimate_us(device, anchor, &t, symbols);
        KILN_PUSH(arena, &found, t);
    }
    if (found.count) qsort(found.items, found.count, sizeof(tiling), by_time);
    for (size_t i = 0; i < found.count && i < MOST_LISTED; i++) {
        const tiling *t = &found.items[i];
        KILN_PUSH(arena, tactics,
                  (kiln_tactic){
                      kiln_format(arena, "attention w%d m%d k%d", t->warps, t->blocks_m, t->keys),
                      t->us});
    }
}

static void define_strided(kiln_kernel *kernel, const char *name, const kiln_value *value) {
    const kiln_operand *operand = kiln_group_input(kernel->group, value);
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
    static const char *const names[] = {"Q", "K", "V", "BIAS"};
    for (size_t i = 0; i < anchor->in_count; i++) define_strided(kernel, names[i], anchor->in[i]);
}

static bool make(const kiln_device *device, const kiln_group *group, const char *tactic,
                 kiln_program_builder *out) {
    tiling t = {0};
    if (sscanf(tactic, "attention w%2d m%1d k%3d", &t.warps, &t.blocks_m, &t.keys) != 3 ||
        !applies(device, group) || !complete(device, group->anchor, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(device, group, out);
    /* The writer goes first, since the short names below could spoil its text. */
    kiln_emit_writer(kernel, "write_result", group->anchor->out[0], 3, 8);
    const kiln_constant_macro macros[] = {{"WARPS", t.warps},
                                          {"BLOCKS_M", t.blocks_m},
                                          {"KEYS", t.keys},
                                          {"BUFFERS", t.buffers},
                                          {"BLOCKS_PER_SM", t.blocks_per_sm}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    define_problem(kernel, group->anchor);
    kiln_define_upcoming_weights(kernel);
    kiln_define_direction(kernel);
    kernel->launch.grid[0] = blocks_of(group->anchor, &t);
    kernel->launch.block = 32 * t.warps;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_kernel_finish(kernel, "attention.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention = {"attention", list, make};
