#include "cuda/emit/recurrence.h"

#include "base/dtype.h"

#include <math.h>

kiln_kernel *kiln_recurrence_begin(const kiln_target *target, const kiln_group *group, int lanes,
                                   kiln_program_builder *out) {
    static const char *const readers[] = {"read_gates", "read_r", "read_extra",
                                          "read_h",     "read_c", "read_length"};
    static const char *const writers[] = {"write_y", "write_h", "write_c"};
    const kiln_node *node = group->anchor;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_define_types(kernel, node->in[0]->dtype);
    kiln_define(kernel, "IS_LSTM", node->attrs.recurrent.cell == KILN_CELL_LSTM);
    kiln_define(kernel, "IS_GRU", node->attrs.recurrent.cell == KILN_CELL_GRU);
    kiln_define(kernel, "LINEAR_BEFORE_RESET", node->attrs.recurrent.linear_before_reset);
    kiln_define(kernel, "IS_NARROW", kiln_dtype_size(node->in[0]->dtype) == 2);
    kiln_define_size(kernel, "STEPS", node->in[0]->shape.dim[0]);
    kiln_define_size(kernel, "HIDDEN", node->in[1]->shape.dim[1]);
    for (size_t i = 0; i < KILN_COUNT(readers); i++)
        kiln_emit_reader(kernel, readers[i], node->in[i], 1, i == 1 ? lanes : 1);
    for (size_t i = 0; i < KILN_COUNT(writers); i++)
        kiln_emit_writer(kernel, writers[i], node->out[i], 1, 1);
    return kernel;
}

void kiln_recurrence_launch(kiln_kernel *kernel, int cluster, int rows) {
    kiln_dim batch = kernel->group->anchor->in[0]->shape.dim[1];
    kiln_define(kernel, "CLUSTER", cluster);
    kiln_define(kernel, "ROWS", rows);
    kiln_define_size(kernel, "BATCH", batch);
    kernel->launch.grid[0] = kiln_dim_times(kiln_dim_ceil_div(batch, rows), cluster);
    kernel->launch.cluster = cluster > 1 ? cluster : 0;
}

double kiln_recurrence_us(const kiln_target *target, const kiln_node *node, const int64_t *symbols,
                          int cluster, int rows, double busy_us, double streamed_bytes) {
    const kiln_dim *gates = node->in[0]->shape.dim;
    double clusters = ceil((double)kiln_size_at(gates[1], symbols) / rows);
    /* A cluster's blocks must be neighbours, which leaves some multiprocessors over. */
    double at_once = floor(target->multiprocessors * (cluster > 2 ? 0.9 : 1) / cluster);
    return (double)kiln_size_at(gates[0], symbols) * ceil(clusters / fmax(at_once, 1)) *
           (busy_us + streamed_bytes / target->costs.l2_bytes_per_us);
}
