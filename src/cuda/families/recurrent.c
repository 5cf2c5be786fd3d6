/* RNN, GRU and LSTM: all the steps in one launch. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/recurrence.h"

#include <math.h>

enum { BLOCK = 512, LARGEST_CLUSTER = 8, MOST_ROWS = 4, HELD_WEIGHTS = 64 };

/* kernels/recurrent_resident.cu explains these. The first two decide the rest. */
typedef struct {
    int cluster, rows;
    int gates, partners, block, chunks, held, stored, shared_bytes;
} resident_plan;

static const kiln_tactic_form form = {
    "recurrent",
    {KILN_NUMBER(" cluster=", resident_plan, cluster, 1, LARGEST_CLUSTER),
     KILN_NUMBER(" rows=", resident_plan, rows, 1, MOST_ROWS)}};

static bool complete(const kiln_target *target, const kiln_node *node, resident_plan *plan) {
    const kiln_shape *r = &node->in[1]->shape;
    int64_t hidden = kiln_dim_usual(r->dim[1]), units = kiln_ceil_div(hidden, plan->cluster);
    if (!kiln_shape_is_constant(r) || !hidden || node->in[0]->dtype == KILN_FLOAT64 ||
        (plan->cluster > 1 && !kiln_target_has(target, KILN_HAS_CLUSTERS)) || 2 * units > BLOCK)
        return false;
    plan->gates = (int)(kiln_dim_usual(r->dim[0]) / hidden);
    plan->partners = 2;
    while (plan->partners < 32 && 2 * units * plan->partners <= BLOCK &&
           16LL * plan->partners <= hidden)
        plan->partners *= 2;
    plan->block = (int)kiln_round_up(units * plan->partners, 32);
    plan->chunks = (int)kiln_ceil_div(hidden, 4LL * plan->partners);
    int registers = HELD_WEIGHTS - (plan->rows == MOST_ROWS ? 16 : 0);
    plan->held = (int)kiln_min(plan->chunks, registers / (4 * plan->gates));
    int states = 3 * plan->rows * plan->chunks * plan->partners * 16;
    int chunk_bytes = plan->gates * plan->block * 16;
    plan->stored = (int)kiln_min(plan->chunks - plan->held,
                                 (target->shared_bytes_per_block - states) / chunk_bytes);
    plan->shared_bytes = states + plan->stored * chunk_bytes;
    return plan->partners % plan->rows == 0 && states <= target->shared_bytes_per_block;
}

static double resident_us(const kiln_target *target, const kiln_node *node, const int64_t *symbols,
                          const resident_plan *plan) {
    double chunk_bytes = 16.0 * plan->gates * plan->block, warps = plan->block / 32.0;
    double instructions =
        plan->gates * plan->rows * (5.0 * plan->chunks + 4 * log2(plan->partners));
    double busy_us = (plan->cluster > 1 ? 0.9 : 0.3) +
                     (150 + instructions) * ceil(warps / 4) / target->costs.cycles_per_us +
                     plan->stored * chunk_bytes / 2e5;
    double streamed = (plan->chunks - plan->held - plan->stored) * chunk_bytes;
    return target->costs.launch_us + plan->chunks * chunk_bytes / target->costs.l2_bytes_per_us +
           kiln_recurrence_us(target, node, symbols, plan->cluster, plan->rows, busy_us, streamed);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!kiln_group_is(group, KILN_OP_RECURRENT)) return;
    const kiln_node *node = group->anchor;
    double bytes =
        kiln_elements_at(node->in[1], symbols) * (double)kiln_dtype_size(node->in[1]->dtype);
    kiln_offer_plain(target, group, symbols, 1,
                     kiln_recurrence_us(target, node, symbols, 1, 1, 1.5, bytes), arena, offers);
    int64_t batch = kiln_size_at(node->in[0]->shape.dim[1], symbols);
    int64_t hidden = kiln_size_at(node->in[1]->shape.dim[1], symbols);
    for (int cluster = 1; cluster <= LARGEST_CLUSTER && (cluster == 1 || 16LL * cluster <= hidden);
         cluster *= 2)
        for (int rows = 1; rows <= MOST_ROWS && (rows == 1 || rows <= batch); rows *= 2) {
            resident_plan plan = {cluster, rows};
            if (!complete(target, node, &plan)) continue;
            KILN_PUSH(arena, offers,
                      (kiln_offer){kiln_tactic_of(&form, &plan),
                                   resident_us(target, node, symbols, &plan)});
        }
}

static void make_plain(const kiln_target *target, const kiln_group *group,
                       kiln_program_builder *out) {
    const kiln_node *node = group->anchor;
    const kiln_dim *gates = node->in[0]->shape.dim;
    kiln_dim hidden = node->in[1]->shape.dim[1];
    int lanes = kiln_dim_is_multiple_of(hidden, 4) && node->in[0]->dtype != KILN_FLOAT64 ? 4 : 1;
    int partners = 1;
    while (partners < 32 && 8LL * partners * lanes <= kiln_dim_usual(hidden)) partners *= 2;
    kiln_dim values = kiln_dim_mul(gates[1], kiln_dim_add(gates[2], kiln_dim_times(hidden, 2)));
    kiln_view workspace = kiln_workspace_view(out, kiln_dim_times(values, sizeof(double)));

    kiln_kernel *kernel = kiln_recurrence_begin(target, group, lanes, out);
    kiln_define(kernel, "PARTNERS", partners);
    kiln_define(kernel, "LANES", lanes);
    kiln_define_pointer(kernel, "WORKSPACE", &workspace, KILN_UINT8);
    kiln_define_items(kernel, kiln_dim_times(gates[1], BLOCK), BLOCK);
    kiln_kernel_finish(kernel, "recurrent.cu");
}

static void make_resident(const kiln_target *target, const kiln_group *group,
                          const resident_plan *plan, kiln_program_builder *out) {
    kiln_kernel *kernel = kiln_recurrence_begin(target, group, 4, out);
    kiln_recurrence_launch(kernel, plan->cluster, plan->rows);
    kiln_define(kernel, "PARTNERS", plan->partners);
    kiln_define(kernel, "CHUNKS", plan->chunks);
    kiln_define(kernel, "HELD", plan->held);
    kiln_define(kernel, "STORED", plan->stored);
    kiln_define(kernel, "BLOCK", plan->block);
    kernel->launch.block = plan->block;
    kernel->launch.shared_bytes = plan->shared_bytes;
    kiln_kernel_finish(kernel, "recurrent_resident.cu");
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_group_is(group, KILN_OP_RECURRENT)) return false;
    if (kiln_is_plain(tactic)) {
        make_plain(target, group, out);
        return true;
    }
    resident_plan plan = {0};
    if (!kiln_tactic_read(tactic, &form, &plan) || !complete(target, group->anchor, &plan))
        return false;
    make_resident(target, group, &plan, out);
    return true;
}

const kiln_cuda_family kiln_cuda_recurrent = {&form, list, make};
