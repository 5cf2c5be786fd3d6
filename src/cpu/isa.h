/* The instruction sets that the library holds kernels for, and the choice among them. */
#pragma once

#include "cpu/kernels/chain.h"
#include "cpu/kernels/matrix.h"
#include "cpu/kernels/packed.h"

/* The tiles for operands narrower than FP32. */
typedef struct {
    const kiln_tile_kernels *int8, *uint8;
    const kiln_tile_kernels *bfloat; /* NULL if there are no BF16 products */
} kiln_narrow_tiles;

typedef struct kiln_isa {
    const char *name;
    bool (*is_present)(void);
    int lanes; /* FP32 elements in a vector */
    const kiln_pointwise_kernels *pointwise;
    const kiln_integer_kernels *integer;
    const kiln_conversion_kernels *conversion;
    const kiln_copy_kernels *copy;
    const kiln_window_kernels *window;
    const kiln_winograd_kernels *winograd;
    const kiln_row_kernels *row;
    const kiln_cell_kernels *cell;
    const kiln_packed_kernels *packed_floats;
    kiln_expand_fn *expand_panel;
    const kiln_tile_kernels *float_tiles;
    kiln_narrow_tiles in_vectors;
    const kiln_packed_kernels *packed_bytes; /* NULL if rounding the input would gain nothing */
    const kiln_matrix_kernels *matrix;       /* NULL if there is no matrix unit */
    kiln_chain_fn *run_chain;                /* NULL where nests do all pointwise work */
    bool (*is_preferred)(void); /* unless NULL, where it is false the set must be asked for */
} kiln_isa;

/* From the best to the portable one, and then an entry with no name. */
extern const kiln_isa kiln_isas[];

/* The set that KILN_CPU_ISA names, or else the best that the processor has. */
const kiln_isa *kiln_choose_isa(void);
