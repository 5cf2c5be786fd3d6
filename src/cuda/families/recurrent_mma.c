/* RNN, GRU and LSTM in 16 bits, on tensor cores. */
#include "base/numbers.h"
#include "cuda/emit/recurrence.h"
#include "cuda/product/macros.h"

#include <math.h>

enum { LARGEST_CLUSTER = 16, MOST_ROWS = 16, MOST_WARPS = 16, MOST_CELLS = 4 };

/* kernels/recurrent_mma.cu explains these. The first three decide the rest. */
typedef struct {
    int cluster, rows, split;
    int gates, units, warps, cells, chunks, held, stored, shared_bytes;
} plan;

static const kiln_tactic_form form = {
    "recurrent",
    {KILN_NUMBER(" mma cluster=", plan, cluster, 1, LARGEST_CLUSTER),
     KILN_NUMBER(" rows=", plan, rows, 1, MOST_ROWS),
     KILN_NUMBER(" split=", plan, split, 1, MOST_WARPS)}};

static bool applies(const kiln_target *target, const kiln_group *group) {
    if (!kiln_group_is(group, KILN_OP_RECURRENT)) return false;
    const kiln_value *r = group->anchor->in[1];
    return kiln_shape_is_constant(&r->shape) && !kiln_dim_is(r->shape.dim[1], 0) &&
           kiln_group_input(group, r) && kiln_group_input(group, group->anchor->in[0]) &&
           (r->dtype == KILN_FLOAT16 ||
            (r->dtype == KILN_BFLOAT16 && kiln_target_has(target, KILN_HAS_BF16)));
}

static int chunk_bytes(const plan *p) { return p->gates * p->warps * 16 * 32 * 2; }

static bool complete(const kiln_target *target, const kiln_node *node, plan *p) {
    int64_t hidden = kiln_dim_usual(node->in[1]->shape.dim[1]);
    int64_t tiles = kiln_ceil_div(hidden, 16LL * p->cluster);
    if (p->cluster > target->largest_cluster || tiles * p->split > MOST_WARPS ||
        16 * tiles * (p->cluster - 1) >= hidden)
        return false;
    p->gates = (int)(kiln_dim_usual(node->in[1]->shape.dim[0]) / hidden);
    p->units = 16 * (int)tiles;
    p->warps = (int)tiles * p->split;
    p->cells = (int)kiln_ceil_div(p->rows, 2LL * p->split);
    p->chunks = (int)kiln_ceil_div((int64_t)p->units * p->cluster, 32LL * p->split);

    int registers = (int)kiln_min(512 / kiln_ceil_div(p->warps, 4), 255);
    int busy = 32 + p->cells * (p->gates + 6) + (int)kiln_ceil_div(p->rows, 4) * 4 * (p->gates + 1);
    int fitting = (registers - busy) / (8 * p->gates);
    /* Weights from elsewhere pass through registers too. */
    p->held = p->chunks <= fitting ? p->chunks : fitting - 1;
    int fixed =
        p->rows * ((p->split * p->chunks | 1) * 256 + p->split * p->gates * (p->units + 8) * 4) +
        256;
    p->stored = (int)kiln_min(p->chunks - p->held,
                              (target->shared_bytes_per_block - fixed) / chunk_bytes(p));
    p->shared_bytes = fixed + p->stored * chunk_bytes(p);
    return p->cells <= MOST_CELLS && p->held > 0 && fixed <= target->shared_bytes_per_block;
}

static double estimate_us(const kiln_target *target, const kiln_node *node, const int64_t *symbols,
                          const plan *p) {
    const kiln_costs *costs = &target->costs;
    double warps = ceil(p->warps / 4.0), row_tiles = ceil(p->rows / 4.0);
    double products = warps * p->chunks * p->gates * row_tiles * costs->recurrent_product +
                      p->stored * chunk_bytes(p) / costs->recurrent_shared_bytes_per_cycle;
    double cells =
        warps * p->cells * (costs->recurrent_cell + costs->recurrent_part * p->gates * p->split);
    double busy_us = (costs->recurrent_step + products + cells +
                      costs->recurrent_exchange * p->rows * p->units * p->cluster) /
                     costs->cycles_per_us;
    double streamed = (p->chunks - p->held - p->stored) * (double)chunk_bytes(p);
    double us = kiln_recurrence_us(target, node, symbols, p->cluster, p->rows, busy_us, streamed);
    /* Two small blocks share a multiprocessor, at some cost to each. */
    if (p->warps <= 4 && 2 * p->shared_bytes < target->shared_bytes_per_block)
        us = fmin(us, kiln_recurrence_us(target, node, symbols, p->cluster, 2 * p->rows,
                                         1.3 * busy_us, streamed));
    return costs->launch_us + p->chunks * (double)chunk_bytes(p) / costs->l2_bytes_per_us + us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!applies(target, group)) return;
    const kiln_node *node = group->anchor;
    int64_t batch = kiln_size_at(node->in[0]->shape.dim[1], symbols);
    int64_t tiles = kiln_ceil_div(kiln_dim_usual(node->in[1]->shape.dim[1]), 16);
    for (int most = 1; most <= LARGEST_CLUSTER && most < 2 * tiles; most *= 2) {
        int64_t tiles_each = kiln_ceil_div(tiles, most);
        for (int rows = 1; rows <= MOST_ROWS && (rows == 1 || rows < 2 * batch); rows *= 2)
            for (int warps = 4; warps <= MOST_WARPS; warps *= 2) {
                plan p = {(int)kiln_ceil_div(tiles, tiles_each), rows, (int)(warps / tiles_each)};
                if (p.split && p.split <= tiles && complete(target, node, &p))
                    KILN_PUSH(arena, offers,
                              (kiln_offer){kiln_tactic_of(&form, &p),
                                           estimate_us(target, node, symbols, &p)});
            }
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    plan p = {0};
    if (!applies(target, group) || !kiln_tactic_read(tactic, &form, &p) ||
        !complete(target, group->anchor, &p))
        return false;
    const kiln_operand *r = kiln_group_input(group, group->anchor->in[1]);
    kiln_kernel *kernel = kiln_recurrence_begin(target, group, 8, out);
    kiln_recurrence_launch(kernel, p.cluster, p.rows);
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(r->value->dtype));
    kiln_define_strided_operand(kernel, "INPUTS", 0);
    kiln_define_strided_operand(kernel, "R", 1);
    const kiln_constant_macro macros[] = {
        {"R_IS_CONSTANT", r->view.constant != NULL},
        {"R_IS_ALIGNED",
         kiln_view_is_aligned(r, 1, 8) && kiln_dim_is_multiple_of(r->value->shape.dim[1], 8)},
        {"UNITS", p.units},
        {"SPLIT", p.split},
        {"CHUNKS", p.chunks},
        {"HELD", p.held},
        {"STORED", p.stored},
        {"SHARED_BYTES", p.shared_bytes},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kernel->launch.block = 32 * p.warps;
    kernel->launch.shared_bytes = p.shared_bytes;
    kiln_kernel_finish(kernel, "recurrent_mma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_recurrent_mma = {&form, list, make};
