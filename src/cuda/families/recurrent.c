/* RNN, GRU and LSTM: all the steps in one launch. */
#include "cuda/emit/family.h"

#include <math.h>

enum { BLOCK = 512, CLUSTER = 8, SMALL_HIDDEN = 64 };

static const char cluster_tactic[] = "recurrent cluster";

static bool suits_cluster(const kiln_device *device, const kiln_node *node) {
    return device->feature_sm == 90 && kiln_dim_highest(node->in[1]->shape.dim[1]) > SMALL_HIDDEN;
}

/* Every step streams the recurrent weights through the SMs that share a batch row. */
static double steps_us(const kiln_device *device, const kiln_node *node, const int64_t *symbols,
                       int cluster) {
    const kiln_dim *gates = node->in[0]->shape.dim;
    double bytes =
        kiln_elements_at(node->in[1], symbols) * (double)kiln_dtype_size(node->in[1]->dtype);
    double waves =
        ceil((double)kiln_size_at(gates[1], symbols) * cluster / device->multiprocessors);
    double step_us = (cluster > 1 ? 2 : 1) + bytes / cluster / 6e4;
    return (double)kiln_size_at(gates[0], symbols) * waves * step_us;
}

static void list(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_tactics *tactics) {
    if (!kiln_group_is(group, KILN_OP_RECURRENT)) return;
    kiln_offer_plain(group, symbols, 1, steps_us(device, group->anchor, symbols, 1), arena,
                     tactics);
    if (!suits_cluster(device, group->anchor)) return;
    double us = KILN_LAUNCH_US + steps_us(device, group->anchor, symbols, CLUSTER);
    KILN_PUSH(arena, tactics, (kiln_tactic){cluster_tactic, us});
}

static void emit_operands(kiln_kernel *kernel, const kiln_node *node, int lanes) {
    static const char *const readers[] = {"read_gates", "read_r", "read_extra",
                                          "read_h",     "read_c", "read_length"};
    static const char *const writers[] = {"write_y", "write_h", "write_c"};
    for (size_t i = 0; i < KILN_COUNT(readers); i++)
        kiln_emit_reader(kernel, readers[i], node->in[i], 1, i == 1 ? lanes : 1);
    for (size_t i = 0; i < KILN_COUNT(writers); i++)
        kiln_emit_writer(kernel, writers[i], node->out[i], 1, 1);
}

static bool make(const kiln_device *device, const kiln_group *group, const char *tactic,
                 kiln_program_builder *out) {
    if (!kiln_group_is(group, KILN_OP_RECURRENT)) return false;
    const kiln_node *node = group->anchor;
    bool clusters = strcmp(tactic, cluster_tactic) == 0 && suits_cluster(device, node);
    if (!clusters && !kiln_is_plain(tactic)) return false;
    const kiln_dim *gates = node->in[0]->shape.dim;
    kiln_dim hidden = node->in[1]->shape.dim[1];
    int cluster = clusters ? CLUSTER : 1, partners = 1;
    int lanes = kiln_dim_is_multiple_of(hidden, 4) && node->in[0]->dtype != KILN_FLOAT64 ? 4 : 1;
    while (partners < 32 && 8LL * partners * lanes <= kiln_dim_usual(hidden)) partners *= 2;
    kiln_dim values = kiln_dim_mul(gates[1], kiln_dim_add(gates[2], kiln_dim_times(hidden, 2)));
    kiln_view workspace = kiln_workspace_view(out, kiln_dim_times(values, sizeof(double)));

    kiln_kernel *kernel = kiln_kernel_begin(device, group, out);
    kiln_define_types(kernel, node->in[0]->dtype);
    kiln_define(kernel, "IS_LSTM", node->attrs.recurrent.cell == KILN_CELL_LSTM);
    kiln_define(kernel, "IS_GRU", node->attrs.recurrent.cell == KILN_CELL_GRU);
    kiln_define(kernel, "LINEAR_BEFORE_RESET", node->attrs.recurrent.linear_before_reset);
    kiln_define(kernel, "CLUSTER", cluster);
    kiln_define(kernel, "PARTNERS", partners);
    kiln_define(kernel, "LANES", lanes);
    kiln_define_size(kernel, "STEPS", gates[0]);
    kiln_define_size(kernel, "HIDDEN", hidden);
    kiln_define_pointer(kernel, "WORKSPACE", &workspace, KILN_UINT8);
    kiln_define_items(kernel, kiln_dim_times(gates[1], (int64_t)cluster * BLOCK), BLOCK);
    emit_operands(kernel, node, lanes);
    kernel->launch.cluster = clusters ? CLUSTER : 0;
    kiln_kernel_finish(kernel, "recurrent.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_recurrent = {"recurrent", list, make};
