/* Fused attention by mma.sync. */
#include "cuda/product/attention.h"

#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>

typedef kiln_attention_tiling tiling;

static const kiln_tactic_form form = {"attention",
                                      {KILN_NUMBER(" w", tiling, warps, 1, 16),
                                       KILN_NUMBER(" m", tiling, blocks_m, 1, 2),
                                       KILN_NUMBER(" k", tiling, keys, 16, 256)}};

static int padded_size(const kiln_node *anchor, int operand) {
    return (int)kiln_round_up(kiln_dim_usual(anchor->in[operand]->shape.dim[3]), 16);
}

static bool complete(const kiln_target *target, const kiln_node *anchor, tiling *t) {
    if (t->keys % 16) return false;
    int key_pitch = 2 * padded_size(anchor, 1) + 16, value_size = padded_size(anchor, 2);
    t->padded_value_size = value_size;
    int buffers = kiln_attention_is_one_pass(anchor, t) ? 1 : 2;
    t->shared_bytes = (int)kiln_max(16 * t->blocks_m * t->warps * key_pitch +
                                        buffers * t->keys * (key_pitch + 2 * value_size + 20),
                                    kiln_attention_staging_bytes(t));
    /* In one pass the scores are packed to half their size before the result starts. */
    int live =
        buffers > 1 ? t->keys + value_size : (int)kiln_max(t->keys, t->keys / 2 + value_size);
    int registers = (int)kiln_round_up(t->blocks_m * (live / 2 + 10) + 44, 8);
    t->blocks_per_sm = (int)kiln_min(512 / registers * 4 / t->warps,
                                     target->shared_bytes_per_block / (t->shared_bytes + 1024));
    t->blocks_per_sm = (int)kiln_min(t->blocks_per_sm, 8);
    return registers <= 256 && t->blocks_per_sm > 0;
}

static double estimate_us(const kiln_target *target, const kiln_node *anchor, const tiling *t,
                          const int64_t *symbols) {
    double rounds = ceil((double)kiln_dim_eval(kiln_attention_items(anchor, t), symbols) /
                         target->multiprocessors);
    double passes = kiln_attention_passes(anchor, t, symbols);
    double together = fmin(rounds, t->blocks_per_sm),
           width = padded_size(anchor, 1) + padded_size(anchor, 2);
    double warp =
        passes * (t->keys * (t->blocks_m * (width * 0.05 + 4) + width * 0.03) + 150 * t->blocks_m);
    double fetch = passes * t->keys * width * 2 / 40;
    double alone = 1500 + fetch + 1.6 * warp * ceil(t->warps / 4.0);
    double crowded = rounds * fmax(warp * t->warps / 4, fetch);
    double waves = ceil(rounds / together);
    return target->costs.launch_us +
           (fmax(waves * alone, crowded) + 0.3 * fmin(waves * alone, crowded)) /
               target->costs.cycles_per_us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int most_warps[] = {2, 4, 8}, most_key_blocks[] = {2, 4, 8, 13};
    if (!kiln_attention_applies(target, group)) return;
    const kiln_node *anchor = group->anchor;
    int64_t queries = kiln_dim_eval(anchor->in[0]->shape.dim[2], symbols);
    int64_t keys = kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols);
    KILN_LIST(tiling) found = {0};
    for (size_t choice = 0; choice < 2 * KILN_COUNT(most_warps) * KILN_COUNT(most_key_blocks);
         choice++) {
        tiling t = {.blocks_m = 1 + (int)(choice % 2)};
        t.warps = kiln_even_share(kiln_ceil_div(queries, (int64_t)16 * t.blocks_m),
                                  most_warps[choice / 2 % KILN_COUNT(most_warps)]);
        t.keys = 16 * kiln_even_share(kiln_ceil_div(keys, 16),
                                      most_key_blocks[choice / 2 / KILN_COUNT(most_warps)]);
        bool fresh = complete(target, anchor, &t);
        if (!fresh && t.keys == 32) { /* for wide heads in a small shared memory, as a T4's */
            t.keys = 16;
            fresh = complete(target, anchor, &t);
        }
        KILN_EACH (old, &found)
            fresh &= old->warps != t.warps || old->blocks_m != t.blocks_m || old->keys != t.keys;
        if (!fresh) continue;
        KILN_PUSH(arena, &found, t);
        KILN_PUSH(
            arena, offers,
            (kiln_offer){kiln_tactic_of(&form, &t), estimate_us(target, anchor, &t, symbols)});
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !kiln_attention_applies(target, group) ||
        !complete(target, group->anchor, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_attention_define(kernel, &t, 8);
    kiln_define_strided_operand(kernel, "Q", 0);
    kiln_define_strided_operand(kernel, "K", 1);
    kiln_define_strided_operand(kernel, "V", 2);
    kernel->launch.grid[0] = kiln_attention_items(group->anchor, &t);
    kernel->launch.block = 32 * t.warps;
    kiln_kernel_finish(kernel, "attention.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention = {&form, list, make};
