/* Attention over a paged cache on tensor cores. Its time depends on lengths, which are data, so
 * there is nothing for the tuner to time. One tactic has launches for all sizes, of which most have
 * empty grids in any one run:
 * - A decoding step is one kernel with narrow tiles, which also writes the cache.
 * - A few tokens a sequence take the same with wide tiles.
 * - Prompts that fit a narrow tile take one. For the others, a kernel writes the cache and a
 *   prefill kernel follows.
 * Without clusters, keys that are split over blocks need a second kernel to merge them. */
#include "cuda/product/paged.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/relay.h"

enum { LARGEST_HEAD = 256, MOST_SPLIT = 64, TILE_BYTES = 32, LIST_HEADER_BYTES = 16 };
enum { MERGING_BLOCK = 128, DEEP_RING_SPLIT = 4, LONG_CACHE = 12288 };
/* For each multiprocessor: the blocks that splitting aims at, the items in a section of the heads,
 * and the rows from which a prefill kernel pays, since it does not split keys. */
enum { SPLIT_BLOCKS = 4, SECTION_ITEMS = 4, PREFILL_ROWS = 32 };

static const kiln_tactic_form form = {"paged"};

typedef struct {
    const kiln_target *target;
    const kiln_group *group;
    kiln_program_builder *out;
    kiln_paged of;
    kiln_dim rows; /* of one key head */
    int padded_size;
    bool has_clusters;
} problem;

/* kernels/paged_mma.cu and paged_parts.cuh explain these. */
typedef struct {
    int blocks_m, team_warps, teams, keys, stages, least_turns;
    bool has_inbox, prefetches;
} tiling;

static bool applies(const kiln_target *target, const kiln_group *group) {
    if (!kiln_group_is(group, KILN_OP_PAGED_ATTENTION)) return false;
    kiln_paged paged = kiln_paged_of(group);
    return (paged.operand == KILN_FLOAT16 ||
            (paged.operand == KILN_BFLOAT16 && kiln_target_has(target, KILN_HAS_BF16))) &&
           paged.heads > 0 && paged.head_size > 0 && paged.head_size <= LARGEST_HEAD &&
           kiln_paged_lanes(group, 16) * (int)kiln_dtype_size(paged.cache) == 16;
}

/* Conditions, as sizes that are 0 or 1 */

static kiln_dim number(const problem *p, int64_t value) {
    return kiln_dim_constant(kiln_dims_of(p->rows), value);
}
static kiln_dim exceeds(const problem *p, kiln_dim size, int64_t bound) {
    return kiln_dim_less(number(p, bound), size);
}
static kiln_dim both(kiln_dim a, kiln_dim b) { return kiln_dim_min(a, b); }
static kiln_dim negated(kiln_dim a) { return kiln_dim_plus(kiln_dim_times(a, -1), 1); }
static bool is_never(kiln_dim when) { return kiln_dim_highest(when) <= 0; }

/* Tilings */

static int tile_rows(const tiling *t) { return 16 * t->blocks_m * t->team_warps; }

static int pitch_of(const problem *p, kiln_dtype dtype) {
    int chunks = p->padded_size * (int)kiln_dtype_size(dtype) / 16;
    return 16 * (chunks % 8 ? chunks | 1 : chunks);
}

static int run_bytes(const problem *p, const tiling *t) {
    return 2 * t->keys * pitch_of(p, p->of.cache);
}

static int partial_bytes(const problem *p) { return 4 * (p->padded_size + 4); }

static int teams_bytes(const problem *p, const tiling *t) {
    return t->teams * tile_rows(t) * 4 * (p->padded_size + 8);
}

static int shared_bytes(const problem *p, const tiling *t) {
    int in = t->teams * t->stages * run_bytes(p, t) + tile_rows(t) * pitch_of(p, p->of.operand);
    return (int)kiln_max(in, teams_bytes(p, t)) + t->has_inbox * tile_rows(t) * partial_bytes(p) +
           16;
}

static int blocks_per_sm(const problem *p, const tiling *t) {
    int64_t registers = kiln_round_up(t->blocks_m * (t->keys + p->padded_size) / 2 + 80, 8);
    int64_t by_registers = 2048 / registers / (t->teams * t->team_warps),
            by_memory = (p->target->shared_bytes_per_block + 1024) / (shared_bytes(p, t) + 1024);
    return (int)kiln_max(1, kiln_min(by_registers, by_memory));
}

/* Gives up the least valuable things first, until the block fits in `wanted` bytes if it can. */
static tiling fitted(const problem *p, tiling t, int wanted) {
    int most = p->target->shared_bytes_per_block;
    if (!kiln_target_has(p->target, KILN_HAS_ASYNC_COPY)) t.stages = 1;
    while (t.teams == 1 && teams_bytes(p, &t) >= most) t.team_warps /= 2;
    while (shared_bytes(p, &t) > wanted && t.stages > 2) t.stages--;
    while (shared_bytes(p, &t) > wanted && t.teams > 2) t.teams /= 2;
    while (shared_bytes(p, &t) > wanted && t.keys > 32) t.keys /= 2;
    while (shared_bytes(p, &t) > most && t.keys > 16) t.keys /= 2;
    while (shared_bytes(p, &t) > most && t.teams > 1) t.teams /= 2;
    while (shared_bytes(p, &t) > most && t.blocks_m > 1) t.blocks_m /= 2;
    while (shared_bytes(p, &t) > most && t.team_warps > 1) t.team_warps /= 2;
    return t;
}

/* What leaves room for a kernel of the same size beside it. */
static int half_of_memory(const problem *p) {
    return (p->target->shared_bytes_per_block - 1024) / 2;
}

/* A few blocks need deep rings to keep memory busy. Many do better if several share an SM, where
 * one starts or ends while the others stream. */
static tiling narrow_tiling(const problem *p, bool is_deep) {
    tiling t = {.blocks_m = 1, .team_warps = 1, .keys = 16, .has_inbox = p->has_clusters};
    while (tile_rows(&t) < p->of.heads_per_key && t.team_warps < 4) t.team_warps *= 2;
    if (pitch_of(p, p->of.cache) < 128) t.keys = 32;
    t.teams = (int)kiln_max(1, (is_deep && p->padded_size <= 64 ? 8 : 4) / t.team_warps);
    t.stages = is_deep ? 4 : 3;
    t.least_turns = is_deep && p->has_clusters ? 1 : 4;
    t.prefetches = is_deep;
    return fitted(p, t, is_deep ? half_of_memory(p) : half_of_memory(p) * 3 / 4);
}

/* Where deep blocks fill the card, shorter rings were timed faster. */
static tiling crowded_tiling(const problem *p, tiling deep) {
    return fitted(p, deep, half_of_memory(p) * 3 / 4);
}

/* Two deep blocks in one. */
static tiling doubled_tiling(const problem *p) {
    tiling t = narrow_tiling(p, true);
    t.teams *= 2;
    return fitted(p, t, p->target->shared_bytes_per_block);
}

static tiling wide_tiling(const problem *p) {
    tiling t = {1, 4, 1, 64, .stages = 2, .least_turns = 1, .has_inbox = p->has_clusters};
    return fitted(p, t, half_of_memory(p));
}

static tiling prefill_tiling(const problem *p) {
    tiling t = {1 + (p->padded_size <= 96),
                p->padded_size > 96 && p->padded_size <= 128 ? 8 : 4,
                1,
                64,
                .stages = 2,
                .least_turns = 1};
    return fitted(p, t, p->target->shared_bytes_per_block);
}

/* Launches by mma.sync */

static kiln_kernel *begin_mma(const problem *p, const tiling *t) {
    kiln_kernel *kernel = kiln_paged_begin(p->target, p->group, 8, 4, p->out);
    const kiln_constant_macro macros[] = {
        {"BLOCKS_M", t->blocks_m},
        {"TEAM_WARPS", t->team_warps},
        {"TEAMS", t->teams},
        {"KEYS", t->keys},
        {"STAGES", t->stages},
        {"LEAST_TURNS", t->least_turns},
        {"VALUE_STEPS", p->padded_size / 16},
        {"MERGES_IN_CLUSTER", t->has_inbox},
        {"PREFETCHED_TURNS",
         t->prefetches && kiln_target_has(p->target, KILN_HAS_BULK_PREFETCH) ? t->stages : 0},
        {"READS_ONCE", t->team_warps == 1},
        {"RUNS_LIE_IN_PAGES",
         p->of.has_one_page || kiln_dim_is_multiple_of(p->of.page_slots, t->keys)},
        {"SHARED_BYTES", shared_bytes(p, t)},
        {"BLOCKS_PER_SM", blocks_per_sm(p, t)}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    return kernel;
}

static void finish_mma(const problem *p, kiln_kernel *kernel, const tiling *t, kiln_dim blocks) {
    kernel->launch.grid[0] = blocks;
    kernel->launch.block = 32 * t->teams * t->team_warps;
    kernel->launch.shared_bytes = shared_bytes(p, t);
    kiln_kernel_finish(kernel, "paged_mma.cu");
}

/* A launch that finds its own tiles, as paged_parts.cuh does. */
typedef struct {
    tiling shallow, deep; /* of the same rows */
    kiln_dim when, only_short;
    bool may_double;
    kiln_dim items;
} step;

static kiln_dim most_keys(const problem *p) {
    int64_t window = p->of.attrs->window;
    return window ? kiln_dim_min(p->of.capacity, number(p, window)) : p->of.capacity;
}

/* Whether each tile gets at least that many blocks. */
static kiln_dim splits_into(const problem *p, const step *s, int split) {
    int64_t blocks = (int64_t)p->target->multiprocessors * SPLIT_BLOCKS;
    int most = p->has_clusters ? p->target->largest_cluster : MOST_SPLIT;
    if (split == 1 || split > most) return number(p, split == 1);
    if (split >= DEEP_RING_SPLIT) blocks /= 2;
    /* Large clusters leave gaps, and one that finds no room waits for the others to end. */
    if (p->has_clusters && split >= KILN_PORTABLE_CLUSTER) blocks = blocks * 3 / 4;
    const tiling *t = &s->shallow;
    return both(negated(exceeds(p, s->items, blocks / split)),
                exceeds(p, most_keys(p), (int64_t)split / 2 * t->teams * t->keys));
}

static void add_cluster_launch(const problem *p, const step *s, const tiling *t, int split,
                               kiln_dim when) {
    if (is_never(when)) return;
    kiln_kernel *kernel = begin_mma(p, t);
    kiln_define_argument(kernel, "SPLIT", split);
    kiln_define_size(kernel, "ONLY_SHORT", s->only_short);
    kernel->launch.cluster = split;
    finish_mma(p, kernel, t, kiln_dim_mul(when, kiln_dim_times(s->items, split)));
}

/* The largest clusters cannot spread evenly over a whole card, so the slowest holds up a long
 * cache. Half as many blocks of twice the size can. */
static void add_clustered(const problem *p, const step *s) {
    for (int split = 1; split <= p->target->largest_cluster; split *= 2) {
        kiln_dim when =
            both(s->when, both(splits_into(p, s, split), negated(splits_into(p, s, 2 * split))));
        if (s->may_double && split > KILN_PORTABLE_CLUSTER) {
            tiling doubled = doubled_tiling(p);
            kiln_dim doubles =
                both(exceeds(p, most_keys(p), LONG_CACHE),
                     exceeds(p, s->items, p->target->multiprocessors * 3 / 4 / split));
            add_cluster_launch(p, s, &doubled, split / 2, both(when, doubles));
            when = both(when, negated(doubles));
        }
        tiling t = split < DEEP_RING_SPLIT ? s->shallow : s->deep;
        if (s->may_double && split == DEEP_RING_SPLIT) t = crowded_tiling(p, t);
        add_cluster_launch(p, s, &t, split, when);
    }
}

static void add_with_merge(const problem *p, const step *s) {
    const tiling *t = &s->shallow;
    kiln_dim split = number(p, 1);
    for (int next = 2; next <= MOST_SPLIT; next *= 2)
        split = kiln_dim_max(split, kiln_dim_times(splits_into(p, s, next), next));
    kiln_dim merged = kiln_dim_mul(both(s->when, splits_into(p, s, 2)), s->items);
    kiln_view partials = kiln_workspace_view(
        p->out,
        kiln_dim_mul(merged, kiln_dim_times(split, (int64_t)tile_rows(t) * partial_bytes(p))));
    for (int is_merge = 0; is_merge <= !is_never(merged); is_merge++) {
        kiln_kernel *kernel = begin_mma(p, t);
        kiln_define_size(kernel, "SPLIT", split);
        kiln_define_size(kernel, "ONLY_SHORT", s->only_short);
        if (!is_never(merged)) kiln_define_pointer(kernel, "PARTIALS", &partials, KILN_FLOAT32);
        if (is_merge) {
            kiln_define(kernel, "BLOCK", kernel->launch.block = MERGING_BLOCK);
            kernel->launch.grid[0] = merged;
            kiln_kernel_finish(kernel, "paged_merge.cu");
        } else {
            finish_mma(p, kernel, t, kiln_dim_mul(kiln_dim_mul(s->when, s->items), split));
        }
    }
}

static void add_step(const problem *p, step s) {
    if (is_never(s.when)) return;
    kiln_dim further = kiln_dim_plus(kiln_dim_ceil_div(p->rows, tile_rows(&s.shallow)), -1);
    further = kiln_dim_mul(negated(s.only_short), kiln_dim_max(further, number(p, 0)));
    /* With no sequence, someone must still clear the padding. */
    s.items = kiln_dim_times(kiln_dim_max(kiln_dim_add(p->of.sequences, further), number(p, 1)),
                             p->of.key_heads);
    (p->has_clusters ? add_clustered : add_with_merge)(p, &s);
}

/* Prefill */

/* A box of TMA lies within a page, and covers whole swizzles of 8 rows. 0 if there is none. */
static int box_rows(const problem *p, int keys) {
    int rows = keys & -keys;
    while (rows >= 8 && !kiln_dim_is_multiple_of(p->of.page_slots, rows)) rows /= 2;
    return p->of.has_one_page ? keys : rows >= 8 ? rows : 0;
}

static bool plan_relay(const problem *p, kiln_relay *relay) {
    int size = (int)p->of.head_size;
    *relay = (kiln_relay){size <= 64 ? 12 : 8,
                          size <= 128   ? 128
                          : size <= 192 ? 96
                                        : 64,
                          .overlaps = true};
    return kiln_target_has(p->target, KILN_HAS_WGMMA) && p->of.cache == p->of.operand &&
           box_rows(p, relay->keys) && kiln_relay_complete(p->target, size, size, relay);
}

static void define_relay(const problem *p, kiln_kernel *kernel, const kiln_relay *relay,
                         const kiln_view *queries) {
    const kiln_constant_macro macros[] = {{"WARPS", relay->warps},
                                          {"BLOCKS_M", 1},
                                          {"KEYS", relay->keys},
                                          {"VALUE_STEPS", kiln_ceil_div(relay->value_size, 16)},
                                          {"BOX_ROWS", box_rows(p, relay->keys)}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_relay_define(kernel, relay);
    kiln_value rows = {
        .dtype = p->of.operand,
        .shape = {3, {number(p, p->of.key_heads), p->rows, number(p, p->of.head_size)}}};
    kiln_operand staged = {&rows, *queries};
    staged.view.stride[0] = kiln_dim_times(p->rows, p->of.head_size);
    staged.view.stride[1] = number(p, p->of.head_size), staged.view.stride[2] = number(p, 1);
    kiln_define_strided_map(kernel, "Q_MAP", &staged, (const int[]){2, 1, 0, -1}, 4,
                            relay->key_width, 16 * relay->warps);
    for (int i = 0; i < 2; i++)
        kiln_define_strided_map(
            kernel, i ? "V_MAP" : "K_MAP", kiln_paged_operand(p->group, KILN_PAGED_KEYS + i),
            (const int[]){3, 2, 1, 0}, 4, relay->key_width, box_rows(p, relay->keys));
    kiln_define_upcoming_weights(kernel);
}

static void add_prefill(const problem *p, kiln_dim when, int short_rows) {
    if (is_never(when)) return;
    kiln_relay relay;
    bool is_relay = plan_relay(p, &relay);
    tiling t = prefill_tiling(p);
    int rows = is_relay ? 16 * relay.warps : tile_rows(&t);
    kiln_dim whole = kiln_dim_floor_div(p->rows, rows);
    kiln_dim tiles = kiln_dim_add(
        whole, kiln_dim_min(p->of.sequences, kiln_dim_floor_div(p->rows, short_rows + 1)));
    kiln_view list = kiln_workspace_view(
                  p->out, kiln_dim_plus(kiln_dim_times(tiles, TILE_BYTES), LIST_HEADER_BYTES)),
              queries = {0};

    kiln_kernel *kernel = kiln_paged_begin(p->target, p->group, 8, 4, p->out);
    kiln_define_pointer(kernel, "TILE_LIST", &list, KILN_UINT8);
    kiln_define_size(kernel, "MOST_TILES", tiles);
    kiln_define(kernel, "TILE_ROWS", rows);
    kiln_define(kernel, "SHORT_ROWS", short_rows);
    if (is_relay) {
        kiln_dim bytes = kiln_dim_times(p->of.tokens, 2 * p->of.heads * p->of.head_size);
        queries = kiln_workspace_view(p->out, kiln_dim_mul(when, bytes));
        kiln_define_pointer(kernel, "QUERY_ROWS", &queries, p->of.operand);
    }
    kiln_paged_finish_prepare(kernel, 8, when, true);

    /* As few heads at a time as give every multiprocessor several items. */
    kiln_dim section = kiln_dim_div(number(p, (int64_t)SECTION_ITEMS * p->target->multiprocessors),
                                    kiln_dim_plus(whole, 1));
    kiln_dim items = kiln_dim_times(tiles, p->of.key_heads);
    kernel = is_relay ? kiln_paged_begin(p->target, p->group, 8, 4, p->out) : begin_mma(p, &t);
    kiln_define_pointer(kernel, "TILE_LIST", &list, KILN_UINT8);
    kiln_define_size(kernel, "SECTION",
                     kiln_dim_min(kiln_dim_plus(section, 1), number(p, p->of.key_heads)));
    if (is_relay) {
        define_relay(p, kernel, &relay, &queries);
        kernel->launch.grid[0] =
            kiln_dim_mul(when, kiln_dim_min(items, number(p, p->target->multiprocessors)));
        kiln_kernel_finish(kernel, "paged_wgmma.cu");
    } else {
        kiln_define(kernel, "SPLIT", 1);
        finish_mma(p, kernel, &t, kiln_dim_mul(when, items));
    }
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!applies(target, group)) return;
    kiln_paged paged = kiln_paged_of(group);
    double cache =
        (double)kiln_size_at(kiln_dim_mul(paged.sequences, paged.capacity), symbols) *
        (double)(paged.key_heads * paged.head_size * (int64_t)kiln_dtype_size(paged.cache));
    double bytes = kiln_group_traffic(group, symbols);
    KILN_PUSH(arena, offers,
              (kiln_offer){{&form},
                           target->costs.launch_us +
                               (cache < bytes ? cache : bytes) / target->costs.bytes_per_us});
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (tactic.form != &form || !applies(target, group)) return false;
    problem p = {target, group, out, kiln_paged_of(group),
                 .has_clusters = kiln_target_has(target, KILN_HAS_CLUSTERS)};
    p.rows = kiln_dim_times(p.of.tokens, p.of.heads_per_key);
    p.padded_size = (int)kiln_round_up(p.of.head_size, 32 / (int64_t)kiln_dtype_size(p.of.cache));
    tiling narrow = narrow_tiling(&p, false), deep = narrow_tiling(&p, true),
           wide = wide_tiling(&p);
    kiln_dim is_step = negated(kiln_dim_less(p.of.sequences, p.of.tokens));
    kiln_dim has_prompts =
        both(negated(is_step),
             exceeds(&p, p.rows, (int64_t)PREFILL_ROWS * target->multiprocessors / p.of.key_heads));
    kiln_dim is_wide =
        both(both(negated(is_step), negated(has_prompts)),
             kiln_dim_less(kiln_dim_times(p.of.sequences, tile_rows(&narrow)), p.rows));
    add_step(&p, (step){narrow, deep, negated(is_wide), has_prompts, .may_double = true});
    add_step(&p, (step){wide, wide, is_wide, number(&p, 0)});
    add_prefill(&p, has_prompts, tile_rows(&narrow));
    return true;
}

const kiln_cuda_family kiln_cuda_paged = {&form, list, make};
