/* Attention that is too small to fill the card, by mma.sync, with a block's keys split among its
 * warps. */
#include "base/numbers.h"
#include "cuda/product/attention.h"

#include <math.h>

enum { LARGEST_HEAD = 128, MOST_ROUNDS = 4 };

typedef struct {
    kiln_attention_tiling of;
    int slices;
} tiling;

static const kiln_tactic_form form = {"attention sliced",
                                      {KILN_NUMBER(" w", tiling, slices, 1, 16),
                                       KILN_NUMBER(" m", tiling, of.blocks_m, 1, 2),
                                       KILN_NUMBER(" k", tiling, of.keys, 16, 32)}};

static int head_size(const kiln_node *anchor, int operand) {
    return (int)kiln_dim_usual(anchor->in[operand]->shape.dim[3]);
}

static bool applies(const kiln_target *target, const kiln_group *group) {
    if (!kiln_attention_applies(target, group)) return false;
    for (int i = 1; i < 3; i++)
        if (head_size(group->anchor, i) % 8 || head_size(group->anchor, i) > LARGEST_HEAD)
            return false;
    return true;
}

/* Of a key and its value, as a warp holds them. */
static int width_of(const kiln_node *anchor, const tiling *t) {
    return (int)kiln_round_up(head_size(anchor, 1), 32) + t->of.padded_value_size;
}

static bool complete(const kiln_target *target, const kiln_node *anchor, tiling *t) {
    kiln_attention_tiling *of = &t->of;
    of->warps = of->blocks_per_sm = 1;
    of->padded_value_size = (int)kiln_round_up(head_size(anchor, 2), 64);
    of->shared_bytes =
        4 * t->slices * (16 * of->blocks_m * (of->padded_value_size + 18) + of->keys);
    int registers = 24 + (of->keys + 16 * of->blocks_m) * width_of(anchor, t) / 64 +
                    of->blocks_m * (of->keys + of->padded_value_size / 2) / 2;
    return of->keys % 16 == 0 && of->shared_bytes <= target->shared_bytes_per_block &&
           registers <= kiln_min(512 / kiln_ceil_div(t->slices, 4), 232);
}

static double estimate_us(const kiln_target *target, const kiln_group *group, const tiling *t,
                          double rounds, const int64_t *symbols) {
    const kiln_node *anchor = group->anchor;
    const kiln_costs *costs = &target->costs;
    double passes = kiln_attention_passes(anchor, &t->of, symbols), width = width_of(anchor, t);
    double fetch = passes * t->of.keys * width * 2 / costs->tile_bytes_per_cycle;
    double work = t->of.blocks_m * t->of.keys * (4 + width * 0.05) * ceil(t->slices / 4.0);
    double turns = ceil(passes / t->slices);
    /* A bias for each query is read only once the scores are there. */
    double waits = kiln_attention_full_bias(group) ? 1.5 * turns : turns;
    return costs->launch_us + (waits * costs->attention_slice + rounds * (fetch + turns * work)) /
                                  costs->cycles_per_us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!applies(target, group)) return;
    const kiln_node *anchor = group->anchor;
    int64_t keys = kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols);
    for (int choice = 0; choice < 4; choice++) {
        tiling t = {{.blocks_m = 1 + choice % 2, .keys = 16 << choice / 2}};
        bool fits = false;
        for (int most = 16; most >= 4 && !fits; most /= 2) {
            t.slices = kiln_even_share(kiln_ceil_div(keys, t.of.keys), most);
            fits = complete(target, anchor, &t);
        }
        int64_t rounds = kiln_ceil_div(kiln_dim_eval(kiln_attention_items(anchor, &t.of), symbols),
                                       target->multiprocessors);
        if (fits && rounds <= MOST_ROUNDS)
            KILN_PUSH(arena, offers,
                      {kiln_tactic_of(&form, &t),
                       estimate_us(target, group, &t, (double)rounds, symbols)});
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    const kiln_node *anchor = group->anchor;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !applies(target, group) ||
        !complete(target, anchor, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_attention_define(kernel, &t.of, 8);
    kiln_define_strided_operand(kernel, "Q", 0);
    kiln_define_strided_operand(kernel, "K", 1);
    kiln_define_strided_operand(kernel, "V", 2);
    kiln_define(kernel, "SLICES", t.slices);
    kiln_define(kernel, "SHARED_BYTES", t.of.shared_bytes);
    kiln_define(kernel, "ONE_ROUND",
                kiln_dim_highest(anchor->in[1]->shape.dim[2]) <= (int64_t)t.slices * t.of.keys);
    kernel->launch.grid[0] = kiln_attention_items(anchor, &t.of);
    kernel->launch.block = 32 * t.slices;
    kiln_kernel_finish(kernel, "attention_sliced.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention_sliced = {&form, list, make};
