/* Ranks chain tilings, so that the tuner need time only a few. */
#include "base/numbers.h"
#include "cuda/product/chain.h"

#include <math.h>
#include <stdlib.h>

static double epilogue_cycles(const kiln_wgmma_problem *part, const kiln_wgmma_tiling *t,
                              const kiln_product_load *load) {
    const kiln_costs *costs = &part->target->costs;
    double direct = part->is_staged ? 1 : costs->wgmma_direct_epilogue;
    return t->tile_m * t->tile_n * load->epilogue_cycles * direct / t->split;
}

static double estimate_us(const kiln_chain_problem *problem, const kiln_chain_tiling *t,
                          const kiln_product_load loads[2], double memory_us,
                          const int64_t *symbols) {
    const kiln_target *target = problem->first.target;
    const kiln_costs *costs = &target->costs;
    const kiln_wgmma_tiling *a = &t->first, *b = &t->second;
    double tiles = (double)kiln_dim_eval(kiln_wgmma_row_tiles(&problem->first, a), symbols);
    double rounds = ceil(tiles * t->split / (target->multiprocessors * (t->split > 2 ? 0.9 : 1)));
    double together = fmin(rounds, a->blocks_per_sm * a->consumers);

    /* Of one chunk. */
    double steps = (double)a->steps, row_blocks = a->tile_m / 64.0;
    double chunk_bytes = a->tile_n * problem->first.staged.result_bytes;
    double tensor = row_blocks * (steps * a->step_taps * problem->first.step_bytes / 32.0 *
                                      fmax(a->sum_columns / 2.0, 16 + a->sum_columns / 4.0) +
                                  chunk_bytes / 32 * b->tile_n / 2);
    double streamed = steps * (a->input_box_bytes + (a->resident ? 0 : a->weight_step_bytes));
    double residual = problem->first.staged.residual ? a->tile_m * chunk_bytes : 0;
    double feed = fmax((streamed + residual + (b->resident ? 0 : chunk_bytes * b->tile_n)) /
                           costs->tile_bytes_per_cycle,
                       steps * a->patch_x * a->patch_y * 2);
    double waits = fmax(steps * costs->tile_latency / fmax(1, a->stages - 1) - tensor, 0) +
                   costs->chain_chunk + (residual > 0 ? costs->chain_residual : 0);
    double arithmetic = epilogue_cycles(&problem->first, a, &loads[0]);

    double last = epilogue_cycles(&t->rest, b, &loads[1]);
    double lone = a->warpgroups == 1 ? costs->wgmma_lone_epilogue : 1;
    double alone = t->chunks * tensor + lone * (t->chunks * arithmetic + last);
    if (a->warpgroups > 1) alone -= costs->chain_drift * t->chunks * fmin(tensor, arithmetic);
    alone = fmax(alone + t->chunks * waits, t->chunks * feed) + costs->wgmma_epilogue;
    if (t->split > 1) alone += costs->wgmma_split + a->tile_m * b->tile_n * costs->chain_split_sum;
    double shared = fmax(t->chunks * fmax(tensor, feed), t->chunks * arithmetic + last);
    double busy = fmax(ceil(rounds / together) * alone, rounds * shared + alone / 2);
    double us = busy / costs->cycles_per_us;
    return costs->launch_us + (a->blocks_per_sm == 1 ? costs->wgmma_late_start_us : 0) +
           fmax(us, memory_us) + costs->memory_overlap * fmin(us, memory_us);
}

typedef struct {
    const kiln_chain_problem *problem;
    const int64_t *symbols;
    kiln_product_load loads[2];
    double memory_us;
    kiln_arena *arena;
    kiln_offers found;
} search;

/* With as many of the weights resident as fit. */
static void add_variants(search *s, kiln_wgmma_tiling shape, int split) {
    for (int kept = 2; kept >= 0; kept--) {
        kiln_chain_tiling t = {shape, split, kept > 0};
        t.first.resident = kept == 2;
        if (!kiln_chain_complete(s->problem, &t)) continue;
        int64_t sms = s->problem->first.target->multiprocessors;
        int64_t tiles =
            kiln_dim_eval(kiln_wgmma_row_tiles(&s->problem->first, &t.first), s->symbols);
        if ((split > 1 && tiles * split > sms * shape.blocks_per_sm) ||
            ((shape.consumers > 1 || shape.blocks_per_sm > 2) && tiles <= sms))
            return;
        KILN_PUSH(s->arena, &s->found,
                  {kiln_tactic_of(&kiln_chain_form, &t),
                   estimate_us(s->problem, &t, s->loads, s->memory_us, s->symbols)});
        return;
    }
}

static void find_tilings(search *s) {
    static const int widths[] = {16, 32, 48, 64, 80, 96, 128, 192, 256}, splits[] = {1, 2, 3, 4};
    static const int schedules[][3] = {{64, 1, 1},  {64, 1, 2},  {128, 1, 1}, {128, 1, 2},
                                       {128, 2, 1}, {192, 3, 1}, {256, 2, 1}};
    static const int patches[] = {KILN_PATCH_NONE, KILN_PATCH_BOX, KILN_PATCH_BY_TAP};
    int64_t middle = kiln_dim_usual(s->problem->first.product.filters);
    for (size_t w = 0; w < KILN_COUNT(widths); w++)
        for (size_t c = 0; c < KILN_COUNT(schedules) && middle % widths[w] == 0; c++)
            for (int choice = 0; choice < 12; choice++) {
                kiln_wgmma_tiling shape = {patches[choice % 3], schedules[c][0], widths[w],
                                           schedules[c][1],     schedules[c][2], 1 + choice / 3};
                if (shape.patch == KILN_PATCH_BY_TAP && (shape.tile_n < 64 || choice > 2)) continue;
                for (size_t k = 0; k < KILN_COUNT(splits); k++) add_variants(s, shape, splits[k]);
            }
}

static int by_time(const void *a, const void *b) {
    double x = ((const kiln_offer *)a)->estimate_us, y = ((const kiln_offer *)b)->estimate_us;
    return (x > y) - (x < y);
}

void kiln_chain_list(const kiln_target *target, const kiln_group *chain, const int64_t *symbols,
                     kiln_arena *arena, kiln_offers *offers) {
    enum { MOST_LISTED = 24 };
    if (chain->fusion != KILN_FUSION_CHAIN) return;
    kiln_chain_problem problem;
    search s = {&problem, symbols, .arena = kiln_arena_create(arena)};
    if (kiln_chain_problem_of(target, chain, s.arena, &problem)) {
        s.loads[0] = kiln_product_load_at(target, &problem.first.product, symbols);
        s.loads[1] = kiln_product_load_at(target, &problem.second.product, symbols);
        double middle_us = s.loads[0].rows * s.loads[0].filters *
                           problem.first.staged.result_bytes / target->costs.bytes_per_us;
        s.memory_us = s.loads[0].memory_us + s.loads[1].memory_us -
                      middle_us * (1 + problem.first.staged.stays);
        find_tilings(&s);
    }
    if (s.found.count) qsort(s.found.items, s.found.count, sizeof(kiln_offer), by_time);
    for (size_t i = 0; i < s.found.count && i < MOST_LISTED; i++) {
        s.found.items[i].packing =
            chain->shares_weights ? KILN_PACKED_IN_ROWS : KILN_PACKED_IN_STEPS;
        KILN_PUSH(arena, offers, s.found.items[i]);
    }
    kiln_arena_destroy(s.arena);
}

bool kiln_chain_fits(const kiln_target *target, const kiln_group *chain) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_chain_problem problem;
    bool fits = false;
    if (kiln_chain_problem_of(target, chain, arena, &problem))
        /* These are listed whenever they fit. */
        for (int width = 16; width <= 32; width *= 2)
            fits |= kiln_chain_complete(&problem, &(kiln_chain_tiling){{0, 64, width, 1, 1, 1}, 1});
    kiln_arena_destroy(arena);
    return fits;
}
