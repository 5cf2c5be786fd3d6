/* What the families of recurrent kernels share. */
#pragma once

#include "cuda/emit/family.h"

/* Begins a kernel with what kernels/recurrent.cuh needs: a reader for each operand, that of the
 * weights `lanes` wide, and a writer for each result. */
kiln_kernel *kiln_recurrence_begin(const kiln_target *target, const kiln_group *group, int lanes,
                                   kiln_program_builder *out);

/* Launches a cluster for each `rows` of the batch, and defines CLUSTER, ROWS and BATCH. */
void kiln_recurrence_launch(kiln_kernel *kernel, int cluster, int rows);

/* The time of all the steps, when each is busy for so long and each block streams so many bytes. */
double kiln_recurrence_us(const kiln_target *target, const kiln_node *node, const int64_t *symbols,
                          int cluster, int rows, double busy_us, double streamed_bytes);
