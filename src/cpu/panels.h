/* Packs the right-hand operand of a product as [matrix][panel][segment][word][column][part], where
 * a panel is a few vectors of columns wide and a word holds the parts that one instruction sums. */
#pragma once

#include "cpu/family.h"

typedef struct {
    kiln_dim size, stride;
} kiln_run;

typedef struct {
    kiln_view view; /* only its memory and offset */
    kiln_dtype dtype;
    int matrix_rank, segment_rank;
    kiln_run matrices[KILN_MAX_RANK], segments[3], depth, columns;
    int64_t words; /* to which a constant's segments are filled with zeros; or 0 */
} kiln_panel_source;

typedef struct {
    kiln_address address;
    kiln_dim panel_bytes, matrix_bytes;
} kiln_panels;

kiln_run kiln_run_of(const kiln_shape *shape, const kiln_view *view, int axis);

/* Of a convolution's filters, or of a matmul's right operand, or its left if `swapped`. */
kiln_panel_source kiln_panel_source_of(const kiln_group *group, bool swapped);

/* Whether the packing has few enough axes. */
bool kiln_panels_fit(const kiln_panel_source *source);

/* A constant is packed once, with the weights, and anything else by launches on each run. */
kiln_panels kiln_panels_pack(kiln_cpu_maker *m, const kiln_panel_source *source, kiln_dtype dtype,
                             int64_t width);

/* For a constant of INT8: `factor` times the sum of each column of each matrix. */
const int32_t *kiln_panels_offsets(kiln_arena *arena, const kiln_panel_source *source, int factor);

/* The widest panel, in columns, that is not mostly empty. */
int64_t kiln_panel_width(const kiln_isa *isa, kiln_dim columns);
