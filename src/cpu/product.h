/* Matmul and convolution as one kernel. Each row of the result reads its segments of A through a
 * table of pointers: a convolution's taps, or a matmul's one row. */
#pragma once

#include "cpu/epilogue.h"
#include "cpu/geometry.h"

typedef struct {
    int64_t size, a_pitch, b_matrices;
} kiln_cpu_product_batch;

typedef struct {
    kiln_epilogue epilogue;
    const kiln_tile_kernels *tiles;
    const char *a, *b, *padding; /* the last is one pixel */
    const int32_t *offsets;      /* where the tiles move A: what undoes it, by matrix and column */
    kiln_geometry geometry;
    int64_t element_bytes, a_step;
    int64_t depth; /* of a segment, in words */
    int64_t columns, width;
    int64_t b_pitch, panel_bytes, matrix_bytes;

    /* A matmul's batches follow each other in the result's rows, and a convolution's groups in its
     * columns. Innermost first. */
    bool batches_are_groups;
    int batch_rank;
    kiln_cpu_product_batch batch[KILN_MAX_RANK];

    /* From the sizes. */
    int64_t rows, segments, panels, batches;
    int64_t block_rows, row_blocks, task_panels, panel_ranges, chunk_segments, chunk_depth;
    int64_t input_per_row, input_lead; /* in bytes, if the input is to be fetched ahead */
    int64_t items, tasks;
} kiln_cpu_product;

/* `segments` is the most that a row can have. */
kiln_cpu_product *kiln_cpu_product_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch,
                                         const kiln_tile_kernels *tiles, int column_axis,
                                         int64_t segments);
void kiln_cpu_product_finish(kiln_cpu_launch *launch);

/* The cost of one product of rows x depth x columns, with the depth in elements. */
double kiln_cpu_product_cycles(const kiln_isa *isa, const kiln_tile_kernels *tiles, int vectors,
                               double rows, double depth, double columns);
