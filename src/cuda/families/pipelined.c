/* Linear layers on sm_90, in two kernels: one prepares the rows, and takes in a compound's norm;
 * the other multiplies, and takes in its gate. A product that may round its input runs on FP8
 * tensor cores, at any count of rows. The others come here with few, when their weights are most of
 * the work. */
#include "cuda/product/pipelined.h"

#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/product.h"
#include "cuda/product/streaming.h"

#include <math.h>

enum { MOST_STAGES = 16, FEW_ROWS = 64, STREAMED_ROWS = 8 };
enum { MOST_DEPTH = 1 << 15 };        /* a block holds a row in its registers */
enum { LEAST_PLAIN_BYTES = 8 << 20 }; /* smaller weights of 16 bits are left to wgmma */

typedef struct {
    int rounds, rows, filters, step; /* a gate's filters count among those of a tile */
    int blocks_per_sm, split, paired;

    int steps, stages, shared_bytes; /* steps of each part */
} tiling;

static const kiln_tactic_form form = {
    "pipelined",
    {KILN_WORD(tiling, rounds, "", " fp8"), KILN_NUMBER(" ", tiling, rows, 16, 256),
     KILN_NUMBER("x", tiling, filters, 64, 256), KILN_NUMBER("x", tiling, step, 64, 256),
     KILN_NUMBER(" b", tiling, blocks_per_sm, 1, 2),
     KILN_NUMBER(" k", tiling, split, 1, KILN_PORTABLE_CLUSTER),
     KILN_WORD(tiling, paired, "", " paired")}};

static int64_t weight_bytes(const kiln_compound *c) {
    return c->matrices * c->linear.filters * kiln_linear_bytes(&c->linear, c->linear.depth);
}

static bool applies(const kiln_target *target, const kiln_group *group, kiln_compound *c) {
    return kiln_target_has(target, KILN_HAS_WGMMA) && kiln_compound_of(target, group, c) &&
           c->linear.depth <= MOST_DEPTH &&
           (c->linear.bits < 16 || weight_bytes(c) >= LEAST_PLAIN_BYTES);
}

static bool rounds(const kiln_compound *c) {
    return kiln_linear_takes_fp8(&c->linear) &&
           (c->matrices == 1 || kiln_linear_takes_fp8(&c->sibling));
}

static bool unpacks(const kiln_compound *c) { return c->linear.bits < 16 && !rounds(c); }

int64_t kiln_pipelined_rows(const kiln_target *target, const kiln_group *group) {
    kiln_compound c;
    return !applies(target, group, &c) ? 0 : rounds(&c) ? INT64_MAX : FEW_ROWS;
}

/* NULL if the input has to be prepared. */
static const kiln_operand *ready_input(const kiln_group *group, const kiln_compound *c) {
    return c->linear.bits == 16 && kiln_linear_pitch(&c->linear)
               ? kiln_group_input(group, c->linear.anchor->in[0])
               : NULL;
}

/* Tilings */

/* In terms. It takes 128 bytes of each filter, or twice that if the tile is small. */
static int step_of(const kiln_compound *c, int rows, int filters) {
    return (rows + filters <= 96 && !unpacks(c) ? 256 : 128) * 8 / c->linear.bits;
}

static int stage_bytes(const kiln_compound *c, const tiling *t) {
    int64_t input = (int64_t)t->rows * t->step * (t->rounds ? 1 : 2);
    int64_t weights = t->filters / c->matrices * kiln_linear_bytes(&c->linear, t->step);
    return (int)kiln_round_up(input + c->matrices * kiln_round_up(weights, 128), 1024);
}

static bool fits_in_registers(const kiln_compound *c, const tiling *t) {
    if (t->blocks_per_sm == 1) return t->filters <= 128 || t->rows <= 128;
    return t->filters <= 128 && t->rows <= (unpacks(c) ? 32 : 64);
}

static bool complete(const kiln_target *target, const kiln_compound *c, tiling *t) {
    int64_t steps = kiln_ceil_div(c->linear.depth, t->step);
    if (t->rounds != rounds(c) || t->rows % 16 || t->filters % 64 ||
        (!t->rounds && t->rows > FEW_ROWS) || t->step != step_of(c, t->rows, t->filters) ||
        t->split > steps || (t->paired && t->split > 1) || !fits_in_registers(c, t))
        return false;
    t->steps = (int)kiln_ceil_div(steps, t->split);
    int stage = stage_bytes(c, t);
    int rest = t->rows * ((t->rounds ? 2 : 4) * t->filters + 16) + 16 * MOST_STAGES;
    int available = (target->shared_bytes_per_block + 1024) / t->blocks_per_sm - 1024 - rest;
    t->stages = (int)kiln_min(available / stage, MOST_STAGES);
    t->shared_bytes = t->stages * stage + rest;
    return t->stages >= 2;
}

/* Counting a pair as one. */
static kiln_dim tiles_of(const kiln_compound *c, const tiling *t) {
    return kiln_packed_tiles(&c->linear, t->rows, (t->filters << t->paired) / c->matrices);
}

/* A multiprocessor's cycles for each term, when it has `turns` tiles. */
static double term_cycles(const kiln_costs *costs, const kiln_compound *c, const tiling *t,
                          double turns) {
    double products = turns * t->filters * fmax(t->rows, 32 + t->rows / 2.0) / (2048 << t->rounds);
    if (unpacks(c)) {
        double warpgroups = t->filters / 64.0 * (t->split > 1 ? fmin(turns, t->blocks_per_sm) : 1);
        products = fmax(products, turns * t->filters / (warpgroups * costs->unpacked_by_warpgroup));
    }
    double bytes = stage_bytes(c, t) / (double)t->step - t->paired * t->rows / 2.0;
    double feed = turns * bytes / costs->tile_bytes_per_cycle;
    return fmax(products, feed) + 0.1 * fmin(products, feed);
}

static double estimate_us(const kiln_target *target, const kiln_group *group,
                          const kiln_compound *c, const tiling *t, double rows, double blocks) {
    const kiln_costs *costs = &target->costs;
    double places = kiln_usable_multiprocessors(target, t->split, t->blocks_per_sm);
    double turns = ceil(blocks / places), results = (double)t->rows * t->filters;
    double cycles =
        fmax(t->steps * t->step * term_cycles(costs, c, t, turns), turns * results / 2) +
        turns * costs->tile_latency / 2 + results / 8 + (t->split > 1) * costs->wgmma_split;
    double arithmetic = cycles / costs->cycles_per_us;
    double memory = (double)weight_bytes(c) / costs->bytes_per_us;
    double preparing =
        costs->launch_us / 2 + 3 * rows * (double)c->linear.depth / costs->bytes_per_us;
    /* Half a multiprocessor lets a ring fill beside the kernel before. But blocks then pile up
     * where there is room first, which those with several tiles cannot make up for. */
    double start = costs->launch_us * (t->blocks_per_sm == 1 ? 0.75 : 0.5);
    if (t->blocks_per_sm > 1 && t->split == 1 && turns > 1) memory *= costs->pipelined_piling;
    return start + !ready_input(group, c) * preparing + fmax(memory, arithmetic) +
           costs->memory_overlap * fmin(memory, arithmetic);
}

static void offer(const kiln_target *target, const kiln_group *group, const kiln_compound *c,
                  tiling t, const int64_t *symbols, kiln_arena *arena, kiln_offers *offers) {
    int width = t.filters << t.paired;
    if (!complete(target, c, &t) || (width > 64 && width >= 2 * c->matrices * c->linear.filters))
        return;
    int64_t rows = kiln_size_at(c->linear.rows, symbols);
    int64_t blocks = kiln_size_at(tiles_of(c, &t), symbols) * (t.split << t.paired);
    if (t.split > 1 && blocks > (int64_t)t.blocks_per_sm * target->multiprocessors) return;
    KILN_PUSH(arena, offers,
              (kiln_offer){kiln_tactic_of(&form, &t),
                           estimate_us(target, group, c, &t, (double)rows, (double)blocks),
                           c->linear.bits == 16 ? KILN_PACKED_IN_ROWS : 0});
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int heights[] = {16, 32, 64, 128, 192, 256};
    static const struct {
        int blocks_per_sm, split, paired;
    } variants[] = {{1, 1}, {1, 2}, {1, 3}, {1, 4}, {1, 1, true}, {2, 1}, {2, 2}, {2, 4}, {2, 8}};
    kiln_compound c;
    if (!applies(target, group, &c)) return;
    int64_t rows = kiln_max(kiln_size_at(c.linear.rows, symbols), 1);
    int64_t most = kiln_pipelined_rows(target, group);
    if (group->parts.count ? rows <= kiln_streaming_compound_rows(target, group)
                           : rows <= STREAMED_ROWS || rows > most)
        return;
    for (size_t i = 0; i < KILN_COUNT(heights) && (!i || heights[i - 1] < rows); i++)
        for (int filters = 64; filters <= 256 && heights[i] >= kiln_min(rows, 64); filters += 64)
            for (size_t v = 0; v < KILN_COUNT(variants); v++) {
                tiling t = {rounds(&c),
                            heights[i],
                            filters,
                            step_of(&c, heights[i], filters),
                            variants[v].blocks_per_sm,
                            variants[v].split,
                            variants[v].paired};
                if (!t.paired || t.rows > FEW_ROWS)
                    offer(target, group, &c, t, symbols, arena, offers);
            }
}

/* Kernels */

typedef struct {
    kiln_byte_rows rows;
    kiln_view scales; /* if they are rounded */
} prepared;

static prepared add_preparation(const kiln_target *target, const kiln_group *group,
                                const kiln_compound *c, const tiling *t,
                                kiln_program_builder *out) {
    const kiln_linear *linear = &c->linear;
    int64_t pitch = (t->rounds ? 1 : 2) * kiln_round_up(linear->depth, unpacks(c) ? t->step : 1);
    kiln_view rows = kiln_workspace_view(out, kiln_dim_times(linear->rows, pitch));
    prepared x = {{{rows.buffer, rows.offset}, linear->rows, pitch}};
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    int threads = (int)kiln_min(kiln_round_up(kiln_ceil_div(linear->depth, 16), 32), 512);
    const kiln_constant_macro macros[] = {{"BLOCK", threads},
                                          {"DEPTH", linear->depth},
                                          {"PITCH", pitch},
                                          {"ROUNDS", t->rounds},
                                          {"CODE_BITS", linear->bits}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_pointer(kernel, "PREPARED", &rows, KILN_UINT8);
    if (t->rounds) {
        x.scales = kiln_workspace_view(out, kiln_dim_times(linear->rows, sizeof(float)));
        kiln_define_pointer(kernel, "ROW_SCALES", &x.scales, KILN_FLOAT32);
    } else {
        kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(linear->type));
        kiln_define_overflow(kernel, "INPUT", linear->anchor->in[0]);
    }
    kiln_emit_compound_input(kernel, c);
    kernel->launch.grid[0] = linear->rows;
    kernel->launch.block = threads;
    kiln_kernel_finish(kernel, "pipelined_rows.cu");
    return x;
}

static void define_operands(kiln_kernel *kernel, const kiln_compound *c, const tiling *t,
                            const prepared *x) {
    const kiln_linear *linear = &c->linear;
    kiln_define_byte_map(kernel, "INPUT_MAP", &x->rows, 128, t->rows >> t->paired);
    if (t->rounds) kiln_define_pointer(kernel, "ROW_SCALES", &x->scales, KILN_FLOAT32);
    for (int m = 0; m < c->matrices; m++) {
        kiln_linear_weights weights = m ? kiln_linear_define_sibling(kernel, &c->sibling)
                                        : kiln_linear_define(kernel, linear);
        kiln_linear_define_maps(kernel, m ? "SIBLING_" : "", linear, &weights,
                                128 * 8 / linear->bits, t->filters / c->matrices);
    }
    if (unpacks(c))
        kiln_define_wgmma_from_registers(kernel, linear->type, t->rows, false);
    else
        kiln_define_wgmma(kernel, t->rounds ? KILN_FLOAT8_E4M3 : linear->type, t->rows);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    kiln_compound c;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !applies(target, group, &c) ||
        !complete(target, &c, &t))
        return false;
    const kiln_operand *ready = ready_input(group, &c);
    prepared x = ready ? (prepared){0} : add_preparation(target, group, &c, &t, out);
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    if (ready)
        x.rows =
            (kiln_byte_rows){kiln_operand_address(kernel, ready), c.linear.rows, 2 * c.linear.depth,
                             kiln_dim_times(kiln_linear_pitch(&c.linear), 2)};
    const kiln_constant_macro macros[] = {{"ROUNDS", t.rounds},
                                          {"TILE_ROWS", t.rows},
                                          {"TILE_FILTERS", t.filters},
                                          {"STEP_DEPTH", t.step},
                                          {"SPLIT", t.split},
                                          {"PAIRED", t.paired},
                                          {"STAGES", t.stages},
                                          {"BLOCKS_PER_SM", t.blocks_per_sm},
                                          {"SHARED_BYTES", t.shared_bytes}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    define_operands(kernel, &c, &t, &x);
    const kiln_value *result = c.linear.anchor->out[0];
    kiln_walk walk = kiln_rows_walk(result, 8);
    kiln_emit_preloaded_writer(kernel, "write_result", result, &walk, KILN_PRELOAD_ALL);
    kiln_dim clusters = tiles_of(&c, &t);
    int64_t resident = kiln_max(1, target->multiprocessors >> t.paired);
    if (t.split == 1)
        clusters = kiln_dim_min(clusters, kiln_dim_constant(kiln_dims_of(clusters), resident));
    kernel->launch.cluster = t.split << t.paired;
    kernel->launch.grid[0] = kiln_dim_times(clusters, kernel->launch.cluster);
    kernel->launch.block = 2 * t.filters + 128;
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_kernel_finish(kernel, "pipelined.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_pipelined = {&form, list, make};
