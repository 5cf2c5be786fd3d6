/* A product whose constant weights stay in 4, 8 or 16 bits. One packing serves any count of rows: a
 * few unpack it in registers, and many expand a piece at a time for the dense tiles. */
#pragma once

#include "cpu/epilogue.h"

typedef struct {
    kiln_epilogue epilogue;
    kiln_panel_format format;
    const kiln_packed_kernels *direct;
    const kiln_tile_kernels *tiles; /* for more rows than `most_direct` */
    kiln_expand_fn *expand;
    /* Where a matrix unit takes the tiles' place; else NULL. */
    const kiln_matrix_kernels *matrix;
    kiln_chain_fn *run_chain;
    kiln_block_fn *narrow;
    const float *x;
    const char *weights;
    char *staged;
    int64_t rows, x_pitch, columns, width, most_direct;

    /* From the sizes. */
    int64_t block_rows, row_blocks, strip_columns, strips, tasks, staging_tasks;
} kiln_packed_product;

/* Sets all but the format, the kernels, the operands and their sizes. */
kiln_packed_product *kiln_packed_product_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch);
/* Adds the workspace for staged rows, once the rest is set. */
void kiln_packed_product_finish(kiln_cpu_launch *launch, kiln_packed_product *p, kiln_dim rows);
