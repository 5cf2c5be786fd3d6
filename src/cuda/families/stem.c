/* The first convolution of an image network, which reads the user's input itself. */
#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>

typedef struct {
    int tile_y, tile_x, warps, blocks_m, blocks_per_sm;
    int ahead; /* the next tile's pixels wait in registers during this one's products */
} tiling;

static const kiln_tactic_form form = {
    "stem",
    {KILN_NUMBER(" ", tiling, tile_y, 1, 64), KILN_NUMBER("x", tiling, tile_x, 1, 64),
     KILN_NUMBER(" w", tiling, warps, 1, 8), KILN_NUMBER(" m", tiling, blocks_m, 1, 4),
     KILN_WORD(tiling, ahead, "", " ahead")}};

static const tiling tilings[] = {
    {4, 16, 4, 1, 4},        {8, 16, 8, 1, 2},       {8, 16, 4, 2, 4},
    {16, 16, 4, 2, 4},       {16, 16, 4, 4, 2},      {16, 16, 8, 2, 2},
    {8, 32, 4, 2, 5},        {8, 32, 8, 2, 3},       {8, 64, 8, 2, 3},
    {16, 16, 4, 2, 4, true}, {6, 32, 4, 3, 4, true}, {12, 16, 4, 3, 4, true},
    {8, 32, 4, 2, 4, true},  {8, 64, 8, 2, 2, true}};

typedef struct {
    int64_t margin, patch_y, patch_x, pass_filters, padded_filters, shared_bytes;
} geometry;

static bool applies(const kiln_target *target, const kiln_group *group, kiln_product *product) {
    return kiln_product_of(group, product) && product->is_conv && kiln_is_stem(group->anchor) &&
           (product->type == KILN_FLOAT16 || kiln_target_has(target, KILN_HAS_BF16)) &&
           kiln_dim_is_constant(product->window.pad[1]);
}

static bool measure(const kiln_target *target, const kiln_product *product, const tiling *t,
                    geometry *g) {
    const kiln_window *w = &product->window;
    int64_t filters = kiln_dim_usual(product->filters);
    g->margin = -kiln_dim_usual(w->pad[1]) & 3;
    g->patch_y = (t->tile_y - 1) * w->stride[0] + (w->size[0] - 1) * w->dilation[0] + 1;
    g->patch_x = kiln_round_up(
        g->margin + (t->tile_x - 1) * w->stride[1] + (w->size[1] - 1) * w->dilation[1] + 1, 4);
    g->padded_filters = kiln_round_up(filters, 16);
    g->pass_filters = 64;
    while (g->padded_filters % g->pass_filters) g->pass_filters -= 16;
    g->shared_bytes =
        kiln_ceil_div(product->taps, 4) * g->padded_filters * 32 + g->patch_y * g->patch_x * 8;
    int64_t registers = 65536 / (32 * t->warps * t->blocks_per_sm);
    int64_t passes = kiln_ceil_div(g->patch_y * g->patch_x, (int64_t)128 * t->warps);
    int64_t sums = t->blocks_m * g->pass_filters / 2;
    int64_t live = t->ahead ? sums + passes * 4 * kiln_product_width(product) + 16
                            : kiln_max(sums, passes * 16);
    return product->taps <= 128 && g->shared_bytes <= target->shared_bytes_per_block &&
           live + 45 <= registers;
}

static kiln_dim tiles_of(const kiln_product *product, const tiling *t) {
    return kiln_dim_mul(
        kiln_dim_mul(product->images, kiln_dim_ceil_div(product->window.out[0], t->tile_y)),
        kiln_dim_ceil_div(product->window.out[1], t->tile_x));
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    kiln_product product;
    geometry g;
    if (!applies(target, group, &product)) return;
    kiln_product_load load = kiln_product_load_at(target, &product, symbols);
    for (const tiling *t = tilings; t < tilings + KILN_COUNT(tilings); t++) {
        if (!measure(target, &product, t, &g)) continue;
        double rounds =
            ceil((double)kiln_dim_eval(tiles_of(&product, t), symbols) / target->multiprocessors);
        double each = (double)product.taps * (0.003 + 0.002 / t->blocks_m) + load.epilogue_cycles;
        double us = rounds * t->tile_y * t->tile_x * (double)g.padded_filters * each /
                    target->costs.cycles_per_us;
        /* A lone tile has nothing to fetch ahead. Else less of the shorter time is left in view. */
        if (t->ahead && rounds <= t->blocks_per_sm) continue;
        double unhidden = (t->ahead ? 0.2 : 0.4) * fmin(us, load.memory_us);
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&form, t),
                               target->costs.launch_us + fmax(us, load.memory_us) + unhidden,
                               KILN_PACKED_FOR_STEM});
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_product product;
    geometry g;
    const tiling *t = KILN_TACTIC_IN(tactic, &form, tilings);
    if (!t || !applies(target, group, &product)) return false;
    if (!measure(target, &product, t, &g)) return false;

    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    int lanes = g.pass_filters % 32 ? 4 : 8;
    const kiln_constant_macro macros[] = {
        {"TILE_Y", t->tile_y},
        {"TILE_X", t->tile_x},
        {"WARPS", t->warps},
        {"BLOCKS_M", t->blocks_m},
        {"BLOCKS_PER_SM", t->blocks_per_sm},
        {"MARGIN", g.margin},
        {"PATCH_Y", g.patch_y},
        {"PATCH_X", g.patch_x},
        {"PASS_FILTERS", g.pass_filters},
        {"PADDED_FILTERS", g.padded_filters},
        {"LANES", lanes},
        {"AHEAD", t->ahead},
        {"PRELOADS", g.padded_filters <= 32 && kiln_has_column_constants(&product)},
    };
    kiln_product_define(kernel, &product);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_weight_layout rows = kiln_product_rows(&product, 8, 32);
    kiln_product_define_rows(kernel, &product, &rows);
    kiln_emit_reader(kernel, "read_pixels", group->anchor->in[0], 3, 4);
    kernel->defers_overflow = true;
    kiln_walk walk = kiln_walk_by_axes(group->anchor->out[0], 1, lanes);
    kiln_emit_preloaded_writer(kernel, "write_result", group->anchor->out[0], &walk,
                               KILN_PRELOAD_WEIGHTS);
    kiln_define_upcoming_weights(kernel);
    kiln_dim tiles = tiles_of(&product, t);
    int64_t resident = (int64_t)target->multiprocessors * t->blocks_per_sm;
    kernel->launch.grid[0] = kiln_dim_min(tiles, kiln_dim_constant(kiln_dims_of(tiles), resident));
    kernel->launch.block = 32 * t->warps;
    kernel->launch.shared_bytes = (int)g.shared_bytes;
    kiln_kernel_finish(kernel, "stem.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_stem = {&form, list, make};
