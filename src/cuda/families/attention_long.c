/* Long attention with no bias, on sm_90. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/attention.h"
#include "cuda/product/relay.h"

enum { MOST_KEYS = 128, MERGING_BLOCK = 256 };

typedef struct {
    kiln_relay relay;
    int splits;
    kiln_attention_tiling of;
} tiling;

static const kiln_tactic_form form = {"attention",
                                      {KILN_NUMBER(" long w", tiling, relay.warps, 8, 16),
                                       KILN_NUMBER(" k", tiling, relay.keys, 16, MOST_KEYS),
                                       KILN_WORD(tiling, relay.overlaps, "", " overlap"),
                                       KILN_WORD(tiling, splits, "", " split")}};

static int head_size(const kiln_node *anchor, int operand) {
    return (int)kiln_dim_usual(anchor->in[operand]->shape.dim[3]);
}

static bool applies(const kiln_target *target, const kiln_group *group) {
    return kiln_attention_fits_maps(target, group) && group->anchor->in_count == 3;
}

static bool complete(const kiln_target *target, const kiln_node *anchor, tiling *t) {
    t->of.warps = t->relay.warps, t->of.keys = t->relay.keys;
    t->of.blocks_m = t->of.blocks_per_sm = 1;
    t->of.padded_value_size = (int)kiln_round_up(head_size(anchor, 2), 16);
    if (anchor->attrs.attention.causal && t->splits) return false;
    return kiln_relay_complete(target, head_size(anchor, 1), head_size(anchor, 2), &t->relay);
}

/* kernels/attention_parts.cuh explains these. */
typedef struct {
    kiln_dim workers, whole, split, share;
} division;

static division divide(const kiln_target *target, const kiln_node *anchor, const tiling *t) {
    int workers = target->multiprocessors;
    kiln_dim items = kiln_attention_items(anchor, &t->of);
    kiln_dims *dims = kiln_dims_of(items);
    kiln_dim all = kiln_dim_constant(dims, workers);
    kiln_dim whole =
        t->splits ? kiln_dim_times(kiln_dim_floor_div(items, workers), workers) : items;
    kiln_dim split = kiln_dim_sub(items, whole);
    kiln_dim one = kiln_dim_constant(dims, 1);
    kiln_dim blocks = kiln_dim_max(kiln_dim_ceil_div(anchor->in[1]->shape.dim[2], t->of.keys), one);
    kiln_dim share = kiln_dim_max(kiln_dim_ceil_div(kiln_dim_mul(split, blocks), workers), one);
    return (division){t->splits ? all : kiln_dim_min(items, all), whole, split, share};
}

static int64_t part_rows(const tiling *t) { return (int64_t)16 * t->of.warps; }
static int64_t part_pitch(const kiln_node *anchor) {
    return kiln_round_up(head_size(anchor, 2), 8);
}
static int64_t part_bytes(const kiln_node *anchor, const tiling *t) {
    return part_rows(t) * (part_pitch(anchor) + 2) * 4;
}

static double estimate_us(const kiln_target *target, const kiln_node *anchor, const tiling *t,
                          const int64_t *symbols) {
    const kiln_costs *costs = &target->costs;
    division d = divide(target, anchor, t);
    double rounds = (double)kiln_dim_eval(d.whole, symbols) / target->multiprocessors;
    double passes = kiln_attention_passes(anchor, &t->of, symbols), us = costs->launch_us;
    if (t->splits) {
        /* A worker's share is at worst two parts. */
        passes = (rounds * passes + (double)kiln_dim_eval(d.share, symbols)) / (rounds + 2);
        rounds += 2;
        double parts = (double)kiln_dim_eval(kiln_dim_add(d.workers, d.split), symbols);
        us += costs->launch_us + parts * (double)part_bytes(anchor, t) / costs->bytes_per_us;
    }
    /* A third warpgroup hides as much. */
    bool overlap_helps = t->relay.overlaps && t->of.warps == 8;
    double cycles = kiln_attention_cycles(target, anchor, &t->of, costs->attention_lazy_key,
                                          overlap_helps, rounds, passes);
    return us + (cycles + rounds * costs->attention_long_item) / costs->cycles_per_us;
}

/* Takes the most keys at a time that fit. Fewer than 96 do not repay more warpgroups. */
static bool choose_keys(const kiln_target *target, const kiln_node *anchor, int64_t keys,
                        tiling *t) {
    for (int most = MOST_KEYS; most >= (t->relay.warps == 8 ? 64 : 96); most -= 16) {
        t->relay.keys = 16 * kiln_even_share(kiln_ceil_div(keys, 16), most / 16);
        if (complete(target, anchor, t)) return true;
    }
    return false;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const kiln_relay kinds[] = {{8, .overlaps = true}, {12}, {12, .overlaps = true}, {16}};
    if (!applies(target, group)) return;
    const kiln_node *anchor = group->anchor;
    int64_t queries = kiln_dim_eval(anchor->in[0]->shape.dim[2], symbols);
    int64_t keys = kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols);
    for (size_t i = 0; i < 2 * KILN_COUNT(kinds) && keys > MOST_KEYS; i++) {
        tiling t = {kinds[i / 2], .splits = i % 2};
        if (queries > (int64_t)16 * (t.relay.warps - 4) && choose_keys(target, anchor, keys, &t) &&
            (!t.splits || kiln_dim_eval(divide(target, anchor, &t).split, symbols)))
            KILN_PUSH(
                arena, offers,
                (kiln_offer){kiln_tactic_of(&form, &t), estimate_us(target, anchor, &t, symbols)});
    }
}

static kiln_kernel *begin(const kiln_target *target, const kiln_group *group, const tiling *t,
                          const division *d, const kiln_view *parts, kiln_program_builder *out) {
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_attention_define(kernel, &t->of, 4);
    kiln_define(kernel, "SPLITS", t->splits);
    kiln_define_size(kernel, "WHOLE_ITEMS", d->whole);
    kiln_define_size(kernel, "SHARE", d->share);
    if (t->splits)
        kiln_define_pointer(kernel, "PARTS", parts, KILN_FLOAT32);
    else
        kiln_define_text(kernel, "PARTS", "nullptr");
    return kernel;
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    static const char *const maps[] = {"Q_MAP", "K_MAP", "V_MAP"};
    const kiln_node *anchor = group->anchor;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !applies(target, group) ||
        !complete(target, anchor, &t))
        return false;
    division d = divide(target, anchor, &t);
    kiln_view parts = {0};
    if (t.splits)
        parts = kiln_workspace_view(
            out, kiln_dim_times(kiln_dim_add(d.workers, d.split), part_bytes(anchor, &t)));

    kiln_kernel *kernel = begin(target, group, &t, &d, &parts, out);
    kiln_relay_define(kernel, &t.relay);
    for (int i = 0; i < 3; i++)
        kiln_define_strided_map(
            kernel, maps[i], kiln_group_input(group, anchor->in[i]), (const int[]){3, 2, 1, 0}, 4,
            i < 2 ? t.relay.key_width : t.relay.value_width, i ? t.of.keys : 16 * t.of.warps);
    kernel->launch.grid[0] = d.workers;
    kiln_kernel_finish(kernel, "attention_long.cu");
    if (!t.splits) return true;

    kernel = begin(target, group, &t, &d, &parts, out);
    kiln_define(kernel, "BLOCK", kernel->launch.block = MERGING_BLOCK);
    kernel->launch.grid[0] = kiln_dim_ceil_div(
        kiln_dim_times(d.split, part_rows(&t) * part_pitch(anchor) / 4), MERGING_BLOCK);
    kiln_kernel_finish(kernel, "attention_merge.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention_long = {&form, list, make};
