/* Fused attention on sm_90's warpgroup products and TMA. */
#include "base/numbers.h"
#include "cuda/product/attention.h"
#include "cuda/product/product.h"

#include <math.h>
#include <stdio.h>

/* A tensor map cannot repeat or reverse an axis. */
static bool applies(const kiln_device *device, const kiln_group *group) {
    if (!kiln_has_wgmma(device) || !kiln_attention_applies(device, group)) return false;
    for (int i = 0; i < 3; i++) {
        const kiln_operand *operand = kiln_group_input(group, group->anchor->in[i]);
        for (int axis = 0; axis < 3; axis++)
            if (!kiln_dim_is(operand->value->shape.dim[axis], 1) &&
                kiln_dim_usual(operand->view.stride[axis]) <= 0)
                return false;
    }
    return true;
}

static int head_size(const kiln_node *anchor, int operand) {
    return (int)kiln_dim_usual(anchor->in[operand]->shape.dim[3]);
}

static int panel_bytes(const kiln_node *anchor, int operand) {
    return head_size(anchor, operand) > 32 ? 128 : 64;
}

static int row_bytes(const kiln_node *anchor, int operand) {
    return (int)kiln_round_up((int64_t)2 * head_size(anchor, operand),
                              panel_bytes(anchor, operand));
}

static bool complete(const kiln_device *device, const kiln_node *anchor, kiln_attention_tiling *t) {
    if (t->warps < 4 || t->warps > 12 || t->warps % 4 || t->keys < 16 || t->keys > 256 ||
        t->keys % 16)
        return false;
    t->blocks_m = 1;
    t->padded_value_size = row_bytes(anchor, 2) / 2;
    t->shared_bytes = 2 * (16 * t->warps + t->keys) * row_bytes(anchor, 1) +
                      2 * t->keys * (row_bytes(anchor, 2) + 4) +
                      t->warps * 64 * (t->padded_value_size + 8) + 128;
    int result = t->padded_value_size / 2;
    int64_t registers =
        44 + (kiln_attention_is_one_pass(anchor, t) ? kiln_max(t->keys / 2, t->keys / 4 + result)
                                                    : t->keys / 2 + result + 8);
    t->blocks_per_sm = (int)kiln_min(512 / kiln_round_up(registers, 8) * 4 / (t->warps + 1),
                                     device->shared_bytes_per_block / (t->shared_bytes + 1024));
    return registers <= 255 && t->blocks_per_sm > 0;
}

static double estimate_us(const kiln_device *device, const kiln_node *anchor,
                          const kiln_attention_tiling *t, const int64_t *symbols) {
    double rounds = ceil((double)kiln_dim_eval(kiln_attention_items(anchor, t), symbols) /
                         device->multiprocessors);
    double passes = ceil((double)kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols) / t->keys);
    double width = row_bytes(anchor, 1) + row_bytes(anchor, 2), groups = t->warps / 4.0;
    double tensor = passes * t->keys * width / 64, softmax = passes * (t->keys * 5 + 100);
    double alone = tensor + softmax + passes * 250 + 600;
    double crowded = fmax(groups * (fmax(tensor, softmax) + 250), passes * t->keys * width / 35);
    double cycles =
        fmax(ceil(rounds / t->blocks_per_sm) * alone, rounds * crowded) + 0.2 * rounds * crowded;
    return KILN_LAUNCH_US + cycles / KILN_CYCLES_PER_US;
}

static void list(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_tactics *tactics) {
    static const int most_key_blocks[] = {4, 6, 8, 11, 15};
    if (!applies(device, group)) return;
    const kiln_node *anchor = group->anchor;
    int64_t queries = kiln_dim_eval(anchor->in[0]->shape.dim[2], symbols);
    int64_t keys = kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols);
    for (int groups = 1; groups <= 3 && (groups == 1 || queries > (int64_t)64 * (groups - 1));
         groups++) {
        int previous = 0;
        for (size_t i = 0; i < KILN_COUNT(most_key_blocks); i++) {
            kiln_attention_tiling t = {
                .warps = 4 * groups,
                .keys = 16 * kiln_even_share(kiln_ceil_div(keys, 16), most_key_blocks[i])};
            if (t.keys == previous || !complete(device, anchor, &t)) continue;
            previous = t.keys;
            KILN_PUSH(arena, tactics,
                      (kiln_tactic){kiln_format(arena, "attention wgmma w%d k%d", t.warps, t.keys),
                                    estimate_us(device, anchor, &t, symbols)});
        }
    }
}

static void define_map(kiln_kernel *kernel, const char *name, int index, int rows) {
    const kiln_node *anchor = kernel->group->anchor;
    const kiln_operand *operand = kiln_group_input(kernel->group, anchor->in[index]);
    kiln_tensor_map map = {.dtype = operand->value->dtype,
                           .rank = 4,
                           .swizzle_bytes = panel_bytes(anchor, index),
                           .box = {panel_bytes(anchor, index) / 2, rows, 1, 1},
                           .element_stride = {1, 1, 1, 1}};
    for (int i = 0; i < 4; i++) {
        kiln_dim bytes = kiln_dim_times(operand->view.stride[3 - i], 2);
        map.size[i] = operand->value->shape.dim[3 - i];
        map.stride_bytes[i] = kiln_dim_is(map.size[i], 1) ? kiln_dim_times(map.size[i], 16) : bytes;
    }
    kiln_define_map(kernel, name, kiln_operand_address(kernel, operand), &map);
}

static bool make(const kiln_device *device, const kiln_group *group, const char *tactic,
                 kiln_program_builder *out) {
    const kiln_node *anchor = group->anchor;
    kiln_attention_tiling t = {0};
    if (sscanf(tactic, "attention wgmma w%2d k%3d", &t.warps, &t.keys) != 2 ||
        !applies(device, group) || !complete(device, anchor, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(device, group, out);
    kiln_attention_define(kernel, &t);
    kiln_define(kernel, "KEY_WIDTH", panel_bytes(anchor, 1));
    kiln_define(kernel, "VALUE_WIDTH", panel_bytes(anchor, 2));
    kiln_define(kernel, "SHARED_BYTES", t.shared_bytes);
    define_map(kernel, "Q_MAP", 0, 16 * t.warps);
    define_map(kernel, "K_MAP", 1, t.keys);
    define_map(kernel, "V_MAP", 2, t.keys);
    kiln_define_wgmma(kernel, anchor->in[0]->dtype, t.keys);
    kiln_define_wgmma_from_registers(kernel, anchor->in[0]->dtype, panel_bytes(anchor, 2) / 2);
    kiln_dim items = kiln_attention_items(anchor, &t);
    int64_t resident = (int64_t)device->multiprocessors * t.blocks_per_sm;
    kernel->launch.grid[0] = kiln_dim_min(items, kiln_dim_constant(kiln_dims_of(items), resident));
    kernel->launch.block = 32 * t.warps + 32;
    kiln_kernel_finish(kernel, "attention_wgmma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention_wgmma = {"attention wgmma", list, make};
