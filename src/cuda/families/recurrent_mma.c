/* RNN, GRU and LSTM in 16 bits, on tensor cores. */
#include "base/numbers.h"
#include "cuda/emit/recurrence.h"
#include "cuda/product/macros.h"

#include <math.h>

enum { LARGEST_CLUSTER = 16, MOST_ROWS = 32, MOST_WARPS = 16, MOST_CELLS = 4 };
enum { LARGEST_TEAM = 256, SPREAD_WARPS = 8, MOST_SPREAD_CHUNKS = 32 };

/* kernels/recurrent_mma.cu explains these. The first four decide the rest. */
typedef struct {
    int team, rows, split, is_spread;
    int ahead, gates, units, warps, cells, chunks, held, stored, shared_bytes;
} plan;

static const kiln_tactic_form form = {"recurrent",
                                      {KILN_NUMBER(" mma cluster=", plan, team, 1, LARGEST_TEAM),
                                       KILN_NUMBER(" rows=", plan, rows, 1, MOST_ROWS),
                                       KILN_NUMBER(" split=", plan, split, 1, MOST_WARPS),
                                       KILN_WORD(plan, is_spread, "", " spread")}};

static bool applies(const kiln_target *target, const kiln_group *group) {
    if (!kiln_group_is(group, KILN_OP_RECURRENT)) return false;
    const kiln_value *r = group->anchor->in[1];
    return kiln_shape_is_constant(&r->shape) && !kiln_dim_is(r->shape.dim[1], 0) &&
           kiln_group_input(group, r) && kiln_group_input(group, group->anchor->in[0]) &&
           (r->dtype == KILN_FLOAT16 ||
            (r->dtype == KILN_BFLOAT16 && kiln_target_has(target, KILN_HAS_BF16)));
}

static int chunk_bytes(const plan *p) { return p->gates * p->warps * 16 * 32 * 2; }

static int64_t unit_tiles(const kiln_node *node) {
    return kiln_ceil_div(kiln_dim_usual(node->in[1]->shape.dim[1]), 16);
}

static int row_tiles(const plan *p) { return (int)kiln_ceil_div(p->rows, p->is_spread ? 8 : 4); }

static bool complete(const kiln_target *target, const kiln_node *node, plan *p) {
    int64_t hidden = kiln_dim_usual(node->in[1]->shape.dim[1]);
    int64_t tiles = kiln_ceil_div(hidden, 16LL * p->team);
    if (p->team > (p->is_spread ? target->multiprocessors : target->largest_cluster) ||
        tiles * p->split > MOST_WARPS || 16 * tiles * (p->team - 1) >= hidden)
        return false;
    p->gates = (int)(kiln_dim_usual(node->in[1]->shape.dim[0]) / hidden);
    p->units = 16 * (int)tiles;
    p->warps = (int)tiles * p->split;
    p->cells = (int)kiln_ceil_div(p->rows, 2LL * p->split);
    p->chunks = (int)kiln_ceil_div((int64_t)p->units * p->team, 32LL * p->split);

    int registers = (int)kiln_min(512 / kiln_ceil_div(p->warps, 4), 255);
    int busy = 32 + p->cells * (p->gates + 6) + row_tiles(p) * 4 * (p->gates + 1);
    if (p->is_spread) {
        p->ahead = (int)kiln_min(p->chunks, row_tiles(p) > 1 ? 2 : 4);
        busy += p->ahead * row_tiles(p) * 8;
        if (p->chunks > MOST_SPREAD_CHUNKS || p->rows & (p->rows - 1)) return false;
    }
    int fitting = (registers - busy) / (8 * p->gates);
    /* Weights from elsewhere pass through registers too. */
    p->held = p->chunks <= fitting ? p->chunks : fitting - !p->is_spread;
    int fixed = 256 + p->rows * (p->is_spread ? p->split * (p->units + 1) * (p->gates > 1 ? 16 : 4)
                                              : (p->split * p->chunks | 1) * 256 +
                                                    p->split * p->gates * (p->units + 8) * 4);
    p->stored = (int)kiln_min(p->chunks - p->held,
                              (target->shared_bytes_per_block - fixed) / chunk_bytes(p));
    p->shared_bytes = fixed + p->stored * chunk_bytes(p);
    return p->cells <= MOST_CELLS && p->held > 0 && fixed <= target->shared_bytes_per_block;
}

static double spread_steps_us(const kiln_target *target, const kiln_node *node,
                              const int64_t *symbols, const plan *p, double cycles,
                              double streamed) {
    const kiln_costs *costs = &target->costs;
    const kiln_dim *gates = node->in[0]->shape.dim;
    int64_t rounds = kiln_ceil_div(kiln_size_at(gates[1], symbols),
                                   (int64_t)p->rows * (target->multiprocessors / p->team));
    double state_bytes = 4.0 * p->rows * p->units * p->team;
    return costs->launch_us + (double)kiln_size_at(gates[0], symbols) * (double)rounds *
                                  ((costs->recurrent_spread_step + cycles) / costs->cycles_per_us +
                                   (state_bytes + streamed) / costs->l2_bytes_per_us);
}

static double cluster_steps_us(const kiln_target *target, const kiln_node *node,
                               const int64_t *symbols, const plan *p, double cycles,
                               double streamed) {
    const kiln_costs *costs = &target->costs;
    double busy_us = (costs->recurrent_step + cycles +
                      costs->recurrent_exchange * p->rows * p->units * p->team) /
                     costs->cycles_per_us;
    double us = kiln_recurrence_us(target, node, symbols, p->team, p->rows, busy_us, streamed);
    /* Two small blocks share a multiprocessor, at some cost to each. */
    if (p->warps <= 4 && 2 * p->shared_bytes < target->shared_bytes_per_block)
        us = fmin(us, kiln_recurrence_us(target, node, symbols, p->team, 2 * p->rows, 1.3 * busy_us,
                                         streamed));
    return us;
}

static double estimate_us(const kiln_target *target, const kiln_node *node, const int64_t *symbols,
                          const plan *p) {
    const kiln_costs *costs = &target->costs;
    double warps = ceil(p->warps / 4.0), pieces = row_tiles(p) << p->is_spread;
    double products = warps * p->chunks * p->gates * pieces * costs->recurrent_product +
                      p->stored * chunk_bytes(p) / costs->recurrent_shared_bytes_per_cycle;
    double cells =
        warps * p->cells * (costs->recurrent_cell + costs->recurrent_part * p->gates * p->split);
    double streamed = (p->chunks - p->held - p->stored) * (double)chunk_bytes(p);
    return costs->launch_us + p->chunks * (double)chunk_bytes(p) / costs->l2_bytes_per_us +
           (p->is_spread ? spread_steps_us : cluster_steps_us)(target, node, symbols, p,
                                                               products + cells, streamed);
}

/* The plans in which a block takes so many tiles of 16 units. */
static void offer(const kiln_target *target, const kiln_node *node, const int64_t *symbols,
                  int64_t tiles_each, bool is_spread, kiln_arena *arena, kiln_offers *offers) {
    int64_t batch = kiln_size_at(node->in[0]->shape.dim[1], symbols), tiles = unit_tiles(node);
    int most_rows = is_spread ? MOST_ROWS : MOST_ROWS / 2,
        least_warps = is_spread ? SPREAD_WARPS : 4,
        most_warps = is_spread ? SPREAD_WARPS : MOST_WARPS;
    for (int rows = 1; rows <= most_rows && (rows == 1 || rows < 2 * batch); rows *= 2)
        for (int warps = least_warps; warps <= most_warps; warps *= 2) {
            plan p = {(int)kiln_ceil_div(tiles, tiles_each), rows, (int)(warps / tiles_each),
                      is_spread};
            if (p.split && p.split <= tiles && complete(target, node, &p))
                KILN_PUSH(arena, offers,
                          (kiln_offer){kiln_tactic_of(&form, &p),
                                       estimate_us(target, node, symbols, &p)});
        }
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!applies(target, group)) return;
    int64_t tiles = unit_tiles(group->anchor);
    for (int most = 1; most <= LARGEST_CLUSTER && most < 2 * tiles; most *= 2)
        offer(target, group->anchor, symbols, kiln_ceil_div(tiles, most), false, arena, offers);
    for (int each = 1; each <= 4 && tiles > (int64_t)each * target->largest_cluster; each *= 2)
        offer(target, group->anchor, symbols, each, true, arena, offers);
}

/* As many teams as are resident at once, and before them a kernel that empties their mailboxes. */
static void spread(kiln_kernel *kernel, const plan *p) {
    kiln_dim batch = kernel->group->anchor->in[0]->shape.dim[1];
    kiln_dim teams = kiln_dim_min(
        kiln_dim_ceil_div(batch, p->rows),
        kiln_dim_constant(kiln_dims_of(batch), kernel->target->multiprocessors / p->team));
    kiln_dim bytes =
        kiln_dim_times(teams, kiln_round_up((int64_t)p->team * p->units, 32) * p->rows * 8);
    kiln_view mailbox = kiln_workspace_view(kernel->out, bytes);

    kiln_kernel *clearing = kiln_kernel_begin(kernel->target, kernel->group, kernel->out);
    kiln_define_pointer(clearing, "CLEARED", &mailbox, KILN_UINT8);
    kiln_define_items(clearing, kiln_dim_floor_div(bytes, 16), 256);
    kiln_kernel_finish(clearing, "clear.cu");

    kiln_define_pointer(kernel, "MAILBOX", &mailbox, KILN_UINT8);
    kiln_define(kernel, "AHEAD", p->ahead);
    kernel->launch.grid[0] = kiln_dim_times(teams, p->team);
    kernel->launch.is_cooperative = true;
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    plan p = {0};
    if (!applies(target, group) || !kiln_tactic_read(tactic, &form, &p) ||
        !complete(target, group->anchor, &p))
        return false;
    const kiln_operand *r = kiln_group_input(group, group->anchor->in[1]);
    kiln_kernel *kernel = kiln_recurrence_begin(target, group, 8, out);
    kiln_recurrence_launch(kernel, p.is_spread ? 1 : p.team, p.rows);
    if (p.is_spread) spread(kernel, &p);
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(r->value->dtype));
    kiln_define_strided_operand(kernel, "INPUTS", 0);
    kiln_define_strided_operand(kernel, "R", 1);
    const kiln_constant_macro macros[] = {
        {"R_IS_CONSTANT", r->view.constant != NULL},
        {"R_IS_ALIGNED",
         kiln_view_is_aligned(r, 1, 8) && kiln_dim_is_multiple_of(r->value->shape.dim[1], 8)},
        {"TEAM", p.team},
        {"IS_SPREAD", p.is_spread},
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
