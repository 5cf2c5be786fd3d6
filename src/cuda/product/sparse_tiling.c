/* Which sparse tilings fit a product, and what each should cost. */
#include "base/numbers.h"
#include "cuda/product/sparse.h"

#include <math.h>

enum { BARRIER_BYTES = 512, FEWEST_STAGES = 3, ENOUGH_STAGES = 4, MOST_STAGES = 12 };

const kiln_tactic_form kiln_sparse_form = {"sparse",
                                           {KILN_NUMBER(" ", kiln_sparse_tiling, tile_m, 64, 256),
                                            KILN_NUMBER("x", kiln_sparse_tiling, tile_n, 64, 256),
                                            KILN_NUMBER(" g", kiln_sparse_tiling, warpgroups, 1, 4),
                                            KILN_NUMBER(" t", kiln_sparse_tiling, consumers, 1, 2),
                                            KILN_WORD(kiln_sparse_tiling, paired, "", " paired")}};

/* There is one result, from which any moments are summed. */
static bool takes_staging(const kiln_wgmma_problem *problem) {
    const kiln_staged_epilogue *staged = &problem->staged;
    const kiln_group *group = problem->product.group;
    if (!problem->is_staged || staged->result_bytes > 2 || staged->residual_period) return false;
    if (!group->moments) return group->outputs.count == 1;
    return staged->measures == KILN_MEASURES_ROWS &&
           group->moments->in[0]->producer->in[0] == staged->result->value;
}

bool kiln_sparse_problem_of(const kiln_target *target, const kiln_group *group,
                            kiln_wgmma_problem *problem) {
    const kiln_product *product = &problem->product;
    if (!group->has_sparse_weights || !kiln_wgmma_problem_of(target, group, problem) ||
        !product->input || product->element_bytes > 2 ||
        !kiln_dim_is_multiple_of(product->channels, 16))
        return false;
    problem->step_bytes = KILN_SPARSE_STEP_BYTES;
    problem->channel_blocks = kiln_ceil_div(
        kiln_dim_usual(product->channels) * product->element_bytes, KILN_SPARSE_STEP_BYTES);
    if (takes_staging(problem)) return true;
    if (group->fusion == KILN_FUSION_PAIR || problem->staged.statistic) return false;
    problem->is_staged = false;
    problem->staged = (kiln_staged_epilogue){.result_bytes = 2};
    return true;
}

/* Consumers that need more than their share take it from the last warpgroup, which loads. */
static bool fit_registers(kiln_sparse_tiling *t) {
    enum { BESIDE_SUMS = 40, OF_LOADERS = 40 };
    int groups = t->consumers * t->warpgroups, sums = t->products * t->tile_m / 2;
    int share = 512 / (groups + 1) / 8 * 8;
    t->threads = 128 * (groups + 1);
    t->consumer_registers = groups > 1 ? (share * (groups + 1) - OF_LOADERS) / groups / 8 * 8 : 0;
    return sums + BESIDE_SUMS <= (groups > 1 ? t->consumer_registers : 255);
}

static void place_buffers(const kiln_wgmma_problem *problem, kiln_sparse_tiling *t, int slots) {
    const kiln_staged_epilogue *staged = &problem->staged;
    int input = t->tile_m * KILN_SPARSE_STEP_BYTES;
    int staging = problem->is_staged * t->consumers * slots * KILN_SPARSE_SLAB_ROWS * t->tile_n *
                  staged->result_bytes;
    int statistics = staged->statistic ? 2 * t->tile_m * 2 * (int)sizeof(float) : 0;
    int available = problem->target->shared_bytes_per_block - staging - statistics - BARRIER_BYTES;
    t->stages = (int)kiln_min(available / (input + t->weight_stage_bytes), MOST_STAGES);
    t->staging_slots = slots;
    t->staging_at = t->stages * input;
    t->weights_at = t->staging_at + staging;
    t->statistics_at = t->weights_at + t->stages * t->weight_stage_bytes;
    t->barriers_at = t->statistics_at + statistics;
    t->shared_bytes = t->barriers_at + BARRIER_BYTES;
}

/* The slots are a ring that runs on from tile to tile, so they must divide the slabs. A residual
 * and moments need the whole tile. */
static bool fit_shared_memory(const kiln_wgmma_problem *problem, kiln_sparse_tiling *t) {
    int slabs = t->tile_m / KILN_SPARSE_SLAB_ROWS;
    int fewest = problem->staged.residual || problem->staged.measures ? slabs : 2;
    place_buffers(problem, t, slabs);
    for (int slots = slabs - 1; slots >= fewest && t->stages < ENOUGH_STAGES; slots--)
        if (slabs % slots == 0) place_buffers(problem, t, slots);
    return t->stages >= FEWEST_STAGES;
}

bool kiln_sparse_complete(const kiln_wgmma_problem *problem, kiln_sparse_tiling *t) {
    const kiln_product *product = &problem->product;
    if (t->consumers * t->warpgroups > 4 || t->tile_m % KILN_SPARSE_SLAB_ROWS ||
        t->tile_n % (KILN_PANEL_FILTERS * t->warpgroups) ||
        t->tile_n > kiln_round_up(kiln_dim_usual(product->filters), KILN_PANEL_FILTERS))
        return false;
    if (problem->staged.varies_by_image &&
        !kiln_dim_is_multiple_of(kiln_rows_of_image(product), t->tile_m))
        return false;
    t->products =
        t->tile_n / KILN_PANEL_FILTERS / t->warpgroups * (product->group->sibling ? 2 : 1);
    t->steps = problem->channel_blocks * product->taps;
    t->weight_stage_bytes = t->warpgroups * t->products * kiln_sparse_panel_bytes(product);
    return fit_registers(t) && fit_shared_memory(problem, t) &&
           problem->target->multiprocessors >= (t->paired ? 2 : 1);
}

kiln_dim kiln_sparse_tiles(const kiln_wgmma_problem *problem, const kiln_sparse_tiling *t) {
    const kiln_product *product = &problem->product;
    kiln_dim down = kiln_dim_ceil_div(product->rows, t->tile_m);
    return kiln_dim_times(kiln_dim_ceil_div(down, t->paired ? 2 : 1),
                          kiln_ceil_div(kiln_dim_usual(product->filters), t->tile_n));
}

/* At twice the dense rate, the products alone take all that shared memory can deliver. */
static double step_cycles(const kiln_costs *costs, const kiln_sparse_tiling *t) {
    double input = t->tile_m * KILN_SPARSE_STEP_BYTES, weights = t->weight_stage_bytes;
    double shared = t->warpgroups * t->products * (t->tile_m + 32) +
                    (input + weights) / costs->sparse_arriving_bytes_per_cycle;
    double fetched = input + weights * (t->paired ? costs->wgmma_paired_weights : 1);
    return fmax(fmax(shared, fetched / costs->sparse_bytes_per_cycle),
                costs->tile_latency / (t->stages - 1));
}

static double statistics_cycles(const kiln_wgmma_problem *problem, const kiln_sparse_tiling *t) {
    const kiln_node *node = problem->staged.statistic;
    if (!node) return 0;
    int64_t runs = kiln_dim_usual(node->in[0]->shape.dim[problem->product.column_axis]);
    return (double)(kiln_ceil_div(t->tile_m, 64) * kiln_ceil_div(runs, 12)) *
           problem->target->costs.sparse_moments_latency;
}

static double estimate_us(const kiln_wgmma_problem *problem, const kiln_sparse_tiling *t,
                          const kiln_product_load *load, double rounds) {
    const kiln_costs *costs = &problem->target->costs;
    double products = (double)t->steps * step_cycles(costs, t);
    double statistics = statistics_cycles(problem, t);
    double epilogue =
        costs->wgmma_epilogue + t->tile_m * t->tile_n * load->epilogue_cycles *
                                    (problem->is_staged ? 1 : costs->wgmma_direct_epilogue) *
                                    (t->warpgroups == 1 ? costs->wgmma_lone_epilogue : 1);
    double exposed = t->consumers > 1 ? costs->sparse_exposed_epilogue : 1;
    double period = fmax(products + epilogue * exposed, (products + epilogue) / t->consumers);
    double busy = fmax(products, statistics) + epilogue + (rounds - 1) * fmax(period, statistics);
    double us = busy / costs->cycles_per_us;
    return costs->launch_us + (t->paired ? costs->sparse_pairing_us : 0) +
           fmax(us, load->memory_us) + costs->memory_overlap * fmin(us, load->memory_us);
}

void kiln_sparse_list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                      kiln_arena *arena, kiln_offers *offers) {
    static const int heights[] = {64, 96, 128, 192, 256};
    static const struct {
        int tile_n, warpgroups, consumers;
    } schedules[] = {{64, 1, 1},  {64, 1, 2},  {128, 2, 1}, {128, 1, 2}, {128, 2, 2},
                     {192, 3, 1}, {192, 1, 2}, {256, 2, 1}, {256, 4, 1}};
    kiln_wgmma_problem problem;
    if (!kiln_sparse_problem_of(target, group, &problem)) return;
    kiln_product_load load = kiln_product_load_at(target, &problem.product, symbols);
    for (size_t h = 0; h < KILN_COUNT(heights) && (!h || heights[h - 1] < load.rows); h++)
        for (size_t i = 0; i < 2 * KILN_COUNT(schedules); i++) {
            size_t s = i / 2;
            kiln_sparse_tiling t = {heights[h], schedules[s].tile_n, schedules[s].warpgroups,
                                    schedules[s].consumers, (int)(i % 2)};
            if (!kiln_sparse_complete(&problem, &t)) continue;
            double blocks = (double)kiln_dim_eval(kiln_sparse_tiles(&problem, &t), symbols) *
                            (t.paired ? 2 : 1);
            double rounds = ceil(blocks / target->multiprocessors);
            if ((t.consumers > 1 && rounds < 2) ||
                (t.paired && 2 * blocks < target->multiprocessors))
                continue;
            KILN_PUSH(arena, offers,
                      (kiln_offer){kiln_tactic_of(&kiln_sparse_form, &t),
                                   estimate_us(&problem, &t, &load, rounds), KILN_PACKED_SPARSE});
        }
}
