/* Products with few rows, such as classifiers and squeeze-and-excite gates. */
#include "base/numbers.h"
#include "cuda/product/product.h"

#include <math.h>

enum { THREADS = 128 };

typedef struct {
    int span, tile_m;
} tiling;

static const kiln_tactic_form form = {
    "gemv", {KILN_NUMBER(" ", tiling, tile_m, 1, 4), KILN_NUMBER("x", tiling, span, 1, 32)}};

static const tiling tilings[] = {{1, 1},  {2, 1}, {4, 1}, {8, 1}, {16, 1},
                                 {32, 1}, {4, 4}, {8, 4}, {32, 4}};

static bool applies(const kiln_group *group, kiln_product *product) {
    return kiln_product_of(group, product) && product->packs_weights && product->is_pointwise &&
           product->groups == 1;
}

static kiln_dim blocks_of(const kiln_product *product, const tiling *t) {
    return kiln_dim_mul(kiln_dim_ceil_div(kiln_dim_times(product->filters, t->span), THREADS),
                        kiln_dim_ceil_div(product->rows, t->tile_m));
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    kiln_product product;
    if (!applies(group, &product)) return;
    kiln_product_load load = kiln_product_load_at(target, &product, symbols);
    double chunks = ceil(load.depth * product.element_bytes / 16);
    if (load.rows > 64) return;
    const kiln_costs *costs = &target->costs;
    double memory = load.filters * chunks * 16 / costs->bytes_per_us;
    for (const tiling *t = tilings; t < tilings + KILN_COUNT(tilings); t++) {
        double own = ceil(chunks / t->span);
        if (t->span >= 2 * chunks || (t->span < 32 && own > 8) || t->tile_m > 2 * load.rows)
            continue;
        double rounds =
            ceil((double)kiln_dim_eval(blocks_of(&product, t), symbols) / target->multiprocessors);
        double cycles = fmax(rounds, 2) * (40 + t->tile_m * (own * 30 + 4 * log2(t->span)));
        double arithmetic = fmax(cycles / costs->cycles_per_us,
                                 rounds * target->multiprocessors * costs->block_start_us);
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&form, t),
                               costs->launch_us + fmax(memory, arithmetic) +
                                   costs->memory_overlap * fmin(memory, arithmetic),
                               KILN_PACKED_IN_ROWS});
    }
}

static kiln_walk rows_and_columns(const kiln_product *product, const kiln_value *value, int lanes) {
    kiln_walk walk = {.shape = &value->shape};
    kiln_walk_add(&walk, product->row_axes, product->row_rank, 1);
    kiln_walk_add(&walk, &product->column_axis, 1, lanes);
    return walk;
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_product product;
    const tiling *t = KILN_TACTIC_IN(tactic, &form, tilings);
    if (!t || !applies(group, &product)) return false;

    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    const kiln_constant_macro macros[] = {
        {"SPAN", t->span}, {"TILE_M", t->tile_m}, {"THREADS", THREADS}};
    kiln_product_define(kernel, &product);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_weight_layout rows = kiln_product_shared_rows(target, &product);
    kiln_product_define_rows(kernel, &product, &rows);
    const kiln_value *input = group->anchor->in[0], *result = group->anchor->out[0];
    kiln_walk reading = rows_and_columns(&product, input, 16 / product.element_bytes);
    kiln_walk writing = rows_and_columns(&product, result, 1);
    kiln_emit_reader_over(kernel, "read_row", input, &reading);
    kiln_emit_preloaded_writer(kernel, "write_result", result, &writing, KILN_PRELOAD_WEIGHTS);
    kiln_define_upcoming_weights(kernel);
    kernel->launch.grid[0] = blocks_of(&product, t);
    kernel->launch.block = THREADS;
    kiln_kernel_finish(kernel, "gemv.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_gemv = {&form, list, make};
