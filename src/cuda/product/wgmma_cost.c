/* Ranks wgmma tilings, so that the tuner need time only a few. */
#include "base/numbers.h"
#include "cuda/product/wgmma_tiling.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    kiln_wgmma_tiling tiling;
    double us;
} candidate;
typedef KILN_LIST(candidate) candidates;

static double estimate_us(const kiln_wgmma_problem *problem, const kiln_wgmma_tiling *t,
                          const kiln_product_load *load, const int64_t *symbols) {
    const kiln_costs *costs = &problem->target->costs;
    double sms = problem->target->multiprocessors, cluster = t->paired ? 2 : t->split;
    double tiles = (double)kiln_dim_eval(kiln_wgmma_tiles(problem, t), symbols) * cluster;
    /* A cluster lies in one group of multiprocessors, and large ones leave some of each idle. */
    static const double usable[] = {[1] = 1, 1, 0.89, 0.91, [6] = 0.78, [8] = 0.91};
    sms *= usable[t->split];
    double rounds = ceil(tiles / sms), steps = (double)t->block_steps;
    double together = fmin(rounds, t->blocks_per_sm * t->consumers);

    double instructions = t->step_taps * problem->step_bytes / 32.0 * t->tile_m / 64;
    double tensor = instructions * fmax(t->sum_columns / 2.0, 16 + t->sum_columns / 4.0);
    /* Operands pass through shared memory twice, and a patch that is scaled four times. */
    if (t->tap_stages || t->scalers)
        tensor = fmax(
            tensor, instructions * (16 + t->sum_columns / 4.0) +
                        (t->weight_step_bytes + t->input_box_bytes * (t->scalers ? 3 : 1)) / 128.0);
    if (t->warpgroups * fmin(rounds, t->blocks_per_sm) == 1)
        tensor = tensor * 1.05 + costs->wgmma_lone_step;
    double scaling = t->scalers ? t->input_box_bytes * costs->wgmma_scaled_byte / t->scalers : 0;
    if (t->scalers)
        tensor = fmax(tensor, scaling / fmin(rounds, t->blocks_per_sm));
    else if (problem->scaling.vector_count)
        tensor += t->tile_m * problem->step_bytes / 64.0 + 120 / fmin(rounds, t->blocks_per_sm);
    double weights =
        t->resident ? 0 : t->weight_step_bytes * (t->paired ? costs->wgmma_paired_weights : 1);
    double rows = t->patch_x * t->patch_y;
    double feed = fmax((t->input_box_bytes + weights) / costs->tile_bytes_per_cycle, rows * 2);
    double latency = costs->tile_latency / (t->stages * fmin(rounds, t->blocks_per_sm));
    /* Of two stages, one is released only when the other's products have nearly all been issued. */
    if (t->stages == 2 && !t->tap_stages && steps > 2)
        latency = (costs->tile_latency + feed + tensor) / fmin(rounds, t->blocks_per_sm);
    if (t->tap_stages) latency *= (double)t->step_taps * t->stages / t->tap_stages;
    double products = steps * fmax(fmax(tensor, feed), latency);

    double epilogue = costs->wgmma_epilogue +
                      t->tile_m * t->tile_n * load->epilogue_cycles *
                          (problem->is_staged ? 1 : costs->wgmma_direct_epilogue) *
                          (t->warpgroups == 1 ? costs->wgmma_lone_epilogue : 1) / t->split;
    /* Merged groups have little else to hide their scattered stores behind. */
    if (!problem->is_staged && problem->product.merged > 1) epilogue *= 2;
    if (t->column_home == KILN_COLUMNS_HELD &&
        (problem->product.taps > 1 || problem->staged.residual))
        epilogue *= costs->wgmma_held_columns;
    if (t->split > 1) epilogue += costs->wgmma_split + t->tile_m * t->tile_n / 8.0;
    double busy = together > 1
                      ? rounds * fmax(products, (products + epilogue) / together) + epilogue
                      : rounds * (products + epilogue);
    busy += scaling;
    if (t->tap_stages) busy *= costs->wgmma_patch_by_tap;
    if (t->patch && kiln_product_width(&problem->product) <= 16) busy *= costs->wgmma_thin_patch;
    if (t->resident) busy += steps * t->weight_step_bytes / 100;
    if (t->split > 1) busy += (ceil(rounds / t->blocks_per_sm) - 1) * costs->wgmma_split_wave;
    /* Every row of tiles fetches each line of the weights, and L2 serves one line only so often. */
    double queue_us =
        t->resident ? 0 : costs->wgmma_weight_reread_us * tiles / cluster / (double)t->tiles_n;
    double us = fmax(busy / costs->cycles_per_us, queue_us);
    double memory_us = load->memory_us;
    if (problem->staged.residual && problem->staged.result_bytes == 1 && t->tiles_n > 1 &&
        t->tile_n < 128)
        memory_us *= costs->wgmma_part_lines;
    /* A block that fills its multiprocessor cannot start under the previous kernel. */
    return costs->launch_us + (t->blocks_per_sm == 1 ? costs->wgmma_late_start_us : 0) +
           fmax(us, memory_us) + costs->memory_overlap * fmin(us, memory_us);
}

/* Passes over tiles that are mostly padding, or that pad more than a narrower one with as many. */
static bool suits_filters(const kiln_wgmma_problem *problem, int tile_n) {
    int64_t filters = kiln_product_group_filters(&problem->product);
    if (problem->staged.result_bytes == 1) filters = kiln_round_up(filters, 32);
    int64_t tiles = kiln_ceil_div(filters, tile_n);
    if (tile_n == 16) return true;
    if (tile_n & (tile_n - 1)) return tiles * tile_n - filters < (tiles > 1 ? 32 : 16);
    return filters > tile_n / 2;
}

static void add_variants(const kiln_wgmma_problem *problem, kiln_wgmma_tiling shape,
                         const kiln_product_load *load, const int64_t *symbols, kiln_arena *arena,
                         candidates *found) {
    static const struct {
        int split;
        bool paired, resident;
    } variants[] = {{1}, {1, true}, {1, false, true}, {2}, {3}, {4}, {6}, {8}};
    int64_t sms = problem->target->multiprocessors;
    for (size_t i = 0; i < KILN_COUNT(variants); i++) {
        kiln_wgmma_tiling t = shape;
        t.split = variants[i].split, t.paired = variants[i].paired;
        t.resident = variants[i].resident;
        if (!kiln_wgmma_complete(problem, &t)) continue;
        int64_t tiles = kiln_dim_eval(kiln_wgmma_tiles(problem, &t), symbols) * (t.paired ? 2 : 1);
        if (t.split > 1 && tiles * t.split > sms * t.blocks_per_sm) continue;
        if ((t.consumers > 1 || t.blocks_per_sm > 2) && tiles <= sms) continue;
        if (t.paired &&
            (t.blocks_per_sm > (tiles <= sms ? 2 : 1) || tiles < sms / 2 || t.steps < 4))
            continue;
        if (t.resident && tiles <= sms && t.steps <= 2) continue;
        KILN_PUSH(arena, found, (candidate){t, estimate_us(problem, &t, load, symbols)});
    }
}

static int by_time(const void *a, const void *b) {
    double x = ((const candidate *)a)->us, y = ((const candidate *)b)->us;
    return (x > y) - (x < y);
}

/* Only timing tells what buffering gains, so the best two get a buffered twin behind the third. */
static void add_buffered(const kiln_wgmma_problem *problem, const int64_t *symbols,
                         kiln_arena *arena, candidates *sorted) {
    if (problem->product.element_bytes > 1 || sorted->count < 3) return;
    for (size_t i = 3; i < sorted->count; i++) sorted->items[i].us += 3e-6;
    for (int i = 0; i < 2; i++) {
        kiln_wgmma_tiling t = sorted->items[i].tiling;
        int64_t at_once = problem->target->multiprocessors * t.blocks_per_sm * t.consumers;
        t.buffered = true;
        if (!t.paired && t.block_steps <= 4 &&
            kiln_dim_eval(kiln_wgmma_tiles(problem, &t), symbols) >= 3 * at_once &&
            kiln_wgmma_complete(problem, &t))
            KILN_PUSH(arena, sorted, (candidate){t, sorted->items[2].us + (i + 1) * 1e-6});
    }
    qsort(sorted->items, sorted->count, sizeof(candidate), by_time);
}

void kiln_wgmma_list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                     kiln_arena *arena, kiln_offers *offers) {
    static const int widths[] = {16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256};
    static const struct {
        int tile_m, warpgroups, consumers;
    } schedules[] = {{64, 1, 1},  {64, 1, 2},  {128, 1, 1}, {128, 1, 2}, {128, 2, 1},
                     {192, 1, 2}, {192, 3, 1}, {256, 1, 2}, {256, 2, 1}};
    enum { MOST_LISTED = 40 };
    kiln_wgmma_problem problem;
    if (!kiln_wgmma_problem_of(target, group, &problem)) return;
    kiln_product_load load = kiln_product_load_at(target, &problem.product, symbols);
    bool is_flat = problem.product.is_conv && problem.product.window.size[0] == 1 &&
                   kiln_dim_eval(problem.product.window.out[0], symbols) < 8;
    const int patches[] = {KILN_PATCH_NONE, is_flat ? KILN_PATCH_LINE : KILN_PATCH_BOX,
                           KILN_PATCH_BY_TAP};
    int packing = group->shares_weights ? KILN_PACKED_IN_ROWS : KILN_PACKED_IN_STEPS;
    kiln_arena *scratch = kiln_arena_create(arena);
    candidates found = {0};
    for (size_t w = 0; w < KILN_COUNT(widths); w++) {
        if (!suits_filters(&problem, widths[w])) continue;
        for (size_t c = 0; c < KILN_COUNT(schedules); c++)
            for (int choice = 0; choice < 9; choice++) {
                kiln_wgmma_tiling shape = {.patch = patches[choice % 3],
                                           .tile_m = schedules[c].tile_m,
                                           .tile_n = widths[w],
                                           .warpgroups = schedules[c].warpgroups,
                                           .consumers = schedules[c].consumers,
                                           .blocks_per_sm = 1 << choice / 3};
                if (shape.patch == KILN_PATCH_BY_TAP && (shape.tile_n < 64 || choice > 2)) continue;
                add_variants(&problem, shape, &load, symbols, scratch, &found);
            }
    }
    if (found.count) qsort(found.items, found.count, sizeof(candidate), by_time);
    add_buffered(&problem, symbols, scratch, &found);
    for (size_t i = 0; i < found.count && i < MOST_LISTED; i++)
        KILN_PUSH(arena, offers,
                  (kiln_offer){kiln_tactic_of(&kiln_wgmma_form, &found.items[i].tiling),
                               found.items[i].us, packing});
    kiln_arena_destroy(scratch);
}
