/* An epilogue that can pass through shared memory and TMA: one result with aligned rows, computed
 * from the sums, vectors that vary only by column and image, one norm's statistics for each row,
 * and at most one residual laid out like the result. A pair adds a gate's sums, or moments. */
#pragma once

#include "cuda/product/product.h"

enum { KILN_MAX_COLUMN_VECTORS = 4, KILN_SLAB_ROWS = 16 };

typedef enum { KILN_MEASURES_NOTHING, KILN_MEASURES_ROWS, KILN_MEASURES_COLUMNS } kiln_measures;

typedef struct {
    const kiln_operand *result, *residual;
    const kiln_operand *codes; /* a second output: a 16-bit result, quantised */
    const kiln_operand *columns[KILN_MAX_COLUMN_VECTORS]; /* the constants first */
    int column_count, constant_count, result_bytes;
    bool varies_by_image;       /* one of the vectors does */
    bool is_strided;            /* the result's rows have no one pitch */
    bool stays;                 /* in shared memory, where a chain's second product reads it */
    const kiln_node *statistic; /* one of those that it has */
    int64_t residual_period;    /* after so many rows a constant residual repeats; or 0 */
    kiln_measures measures;
    int moment_columns; /* in a run of a row */
} kiln_staged_epilogue;

bool kiln_staged_epilogue_of(const kiln_product *product, kiln_staged_epilogue *staged);

/* The rows of the result that have one index on its first axis. */
kiln_dim kiln_rows_of_image(const kiln_product *product);

/* Defines RESULT, RESULT_VALUE, RESIDUAL, what wgmma_epilogue.cuh needs to load vectors and
 * statistics, and apply_epilogue(p, sum, gate, columns, of_row, residual, measured). */
void kiln_staged_epilogue_emit(kiln_kernel *kernel, const kiln_product *product,
                               const kiln_staged_epilogue *staged);
