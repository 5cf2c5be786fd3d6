/* An epilogue that can pass through shared memory and TMA: one result with aligned rows, computed
 * from the sums, constants that vary only by column, and at most one residual laid out likewise. */
#pragma once

#include "cuda/product/product.h"

enum { KILN_MAX_COLUMN_VECTORS = 4 };

typedef struct {
    const kiln_operand *result, *residual;
    const kiln_operand *columns[KILN_MAX_COLUMN_VECTORS];
    int column_count, result_bytes;
} kiln_staged_epilogue;

bool kiln_staged_epilogue_of(const kiln_product *product, kiln_staged_epilogue *staged);

/* Defines RESULT, RESULT_VALUE, RESIDUAL, COLUMN_VECTORS, COLUMNS and
 * apply_epilogue(sum, columns, residual). */
void kiln_staged_epilogue_emit(kiln_kernel *kernel, const kiln_product *product,
                               const kiln_staged_epilogue *staged);
