/* Convolutions of few channels and filters, by mma.sync with the weights in registers. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/product/planes.h"

#include <math.h>

enum { MOST_FILTERS = 64, MOST_WEIGHT_REGISTERS = 80, MOST_PASSES = 20 };

typedef struct {
    const kiln_target *target;
    kiln_product product;
    int blocks_n, steps;
    int vectors, residuals; /* the epilogue's operands */
} problem;

typedef struct {
    int tile_y, tile_x, warps, blocks_m;

    kiln_patch_planes planes;
    int stages, blocks_per_sm;
} tiling;

static const kiln_tactic_form form = {
    "narrow",
    {KILN_NUMBER(" ", tiling, tile_y, 8, 16), KILN_NUMBER("x", tiling, tile_x, 8, 64),
     KILN_NUMBER(" w", tiling, warps, 4, 8), KILN_NUMBER(" m", tiling, blocks_m, 1, 4)}};

static const tiling tilings[] = {{8, 16, 4, 1}, {8, 16, 4, 2}, {16, 16, 4, 2}, {16, 16, 4, 4},
                                 {8, 8, 4, 1},  {8, 32, 4, 2}, {8, 40, 4, 1},  {16, 32, 4, 4}};

static bool describe(const kiln_target *target, const kiln_group *group, problem *it) {
    *it = (problem){target};
    kiln_product *product = &it->product;
    if (!kiln_product_of(group, product) || !kiln_fits_planes(target, product) ||
        product->groups > 1 || (product->element_bytes != 2 && product->type != KILN_INT8))
        return false;
    int64_t bytes = kiln_product_width(product) * product->element_bytes;
    int64_t blocks_n = kiln_ceil_div(kiln_dim_usual(product->filters), 8);
    int64_t steps = kiln_ceil_div(product->taps * bytes, 32);
    if (8 * blocks_n > MOST_FILTERS || 2 * steps * blocks_n > MOST_WEIGHT_REGISTERS) return false;
    it->blocks_n = (int)blocks_n, it->steps = (int)steps;
    KILN_EACH (input, &group->inputs) {
        double number;
        if (input != product->input && input != product->weights &&
            !kiln_value_is_uniform(input->value, &number))
            ++*(kiln_is_same_for_all_rows(product, input) ? &it->vectors : &it->residuals);
    }
    return true;
}

static int chunks_of(const kiln_patch_planes *planes) {
    return planes->patch_y * planes->patch_x * planes->chunks;
}

static int64_t weight_bytes(const problem *it) {
    return 128LL * it->blocks_n * (2 * it->steps + 1);
}

static bool complete(const problem *it, tiling *t) {
    t->planes = kiln_planes_for_tile(&it->product, t->tile_y, t->tile_x);
    int threads = 32 * t->warps;
    int64_t passes = kiln_ceil_div(chunks_of(&t->planes), threads);
    int64_t registers =
        44 + 2 * passes + 4LL * t->blocks_m +
        2LL * it->blocks_n * (it->steps + it->vectors + 2 * t->blocks_m * (1 + it->residuals));
    int64_t shared = it->target->shared_bytes_per_block + 1024;
    t->blocks_per_sm = (int)kiln_min(kiln_min(65536 / (kiln_round_up(registers, 8) * threads), 6),
                                     shared / (2 * t->planes.bytes + 1024));
    if (registers > 240 || passes > MOST_PASSES || !t->blocks_per_sm) return false;
    t->stages = (int)kiln_min((shared / t->blocks_per_sm - 1024) / t->planes.bytes, 4);
    return true;
}

static double estimate_us(const problem *it, const tiling *t, const kiln_product_load *load,
                          const int64_t *symbols) {
    const kiln_costs *costs = &it->target->costs;
    double rounds =
        ceil((double)kiln_dim_eval(kiln_plane_tiles(&it->product, &t->planes), symbols) /
             it->target->multiprocessors);
    double blocks = t->tile_y * t->tile_x / 16.0, loads = chunks_of(&t->planes) / 32.0;
    double instructions = 40.0 * t->warps + 9 * loads +
                          blocks * (30.0 / t->blocks_m + 12 + it->steps * (1 + it->blocks_n));
    double issue = instructions / 4 + blocks * 128 * it->blocks_n * load->epilogue_cycles / 2;
    double pipes = blocks * it->steps * fmax(4, 0.8 * it->blocks_n);
    double warps = t->warps * fmin(rounds, t->blocks_per_sm);
    double cycles = rounds * fmax(issue, pipes) * (1 + costs->narrow_stalls / warps) +
                    costs->tile_latency + 2.0 * warps * it->steps * it->blocks_n;
    double us = cycles / costs->cycles_per_us;
    return costs->launch_us + fmax(us, load->memory_us) +
           costs->memory_overlap * fmin(us, load->memory_us);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    problem it;
    if (!describe(target, group, &it)) return;
    kiln_product_load load = kiln_product_load_at(target, &it.product, symbols);
    for (size_t i = 0; i < KILN_COUNT(tilings); i++) {
        tiling t = tilings[i];
        if (complete(&it, &t))
            KILN_PUSH(arena, offers,
                      (kiln_offer){kiln_tactic_of(&form, &t), estimate_us(&it, &t, &load, symbols),
                                   KILN_PACKED_IN_ROWS});
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem it;
    const tiling *listed = KILN_TACTIC_IN(tactic, &form, tilings);
    if (!listed || !describe(target, group, &it)) return false;
    tiling t = *listed;
    if (!complete(&it, &t)) return false;

    const kiln_product *product = &it.product;
    int lanes = 16 / (int)kiln_min((int64_t)kiln_dtype_size(group->outputs.items->value->dtype), 4);
    while (2 * it.blocks_n % lanes) lanes /= 2;
    kiln_weight_layout layout = kiln_product_shared_rows(target, product);
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    const kiln_constant_macro macros[] = {
        {"BLOCKS_M", t.blocks_m},
        {"STAGES", t.stages},
        {"LANES", lanes},
    };
    kernel->launch.block = 32 * t.warps;
    kernel->launch.shared_bytes =
        (int)kiln_max((int64_t)t.stages * t.planes.bytes, weight_bytes(&it));
    kiln_define_planes(kernel, product, product->input, &t.planes, t.blocks_per_sm);
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_product_define_rows(kernel, product, &layout);
    kiln_walk walk = kiln_product_result_walk(product, lanes);
    kernel->defers_overflow = true;
    kiln_emit_preloaded_writer(kernel, "write", product->anchor->out[0], &walk, KILN_PRELOAD_ALL);
    kiln_kernel_finish(kernel, "narrow.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_narrow = {&form, list, make};
