/* A linear layer in 16 bits: rows times constant weights, which may be packed in 4 or 8. */
#pragma once

#include "cuda/product/product.h"

typedef struct {
    const kiln_group *group;
    const kiln_node *anchor;
    kiln_dtype type;
    kiln_dim rows;
    int64_t depth, filters;

    int bits; /* of a weight */
    int64_t block;
    /* As kernels/packed.cuh has them. */
    enum { KILN_SAME_ZERO, KILN_WHOLE_ZEROS, KILN_REAL_ZEROS } zeros;
    int zero;
    int factor_bytes; /* for each block; 0 if a filter has one scale and all have one zero point */
} kiln_linear;

bool kiln_linear_of(const kiln_target *target, const kiln_group *group, kiln_linear *linear);

/* Whether it may round its input to E4M3, and its codes can go to the tensor cores as they are. */
bool kiln_linear_takes_fp8(const kiln_linear *linear);

/* What a run of so many terms of one filter takes, with its factors. */
int64_t kiln_linear_bytes(const kiln_linear *linear, int64_t terms);

/* Over the rows and the last axis of a value that is shaped like the input or the result. */
kiln_walk kiln_rows_walk(const kiln_value *value, int lanes);
/* The distance between the input's rows, if they lie in memory evenly and aligned; else NULL. */
kiln_dim kiln_linear_pitch(const kiln_linear *linear);

typedef struct {
    kiln_view codes, factors;
} kiln_linear_weights;

/* Defines OPERAND, ROWS, DEPTH, FILTERS, WEIGHTS, WEIGHT_RUN, and all that
 * kernels/packed.cuh needs. Every family reads this one packing. */
kiln_linear_weights kiln_linear_define(kiln_kernel *kernel, const kiln_linear *linear);
/* Whether one kernel's macros would serve both. */
bool kiln_linears_are_alike(const kiln_linear *a, const kiln_linear *b);
/* Defines the second's WEIGHTS, WEIGHT_RUN, and FACTORS or FILTER_SCALES, as SIBLING_WEIGHTS and so
 * on. */
kiln_linear_weights kiln_linear_define_sibling(kiln_kernel *kernel, const kiln_linear *sibling);

typedef struct {
    kiln_address address;
    kiln_dim count;
    int64_t length;
    kiln_dim pitch; /* NULL if the rows are dense */
} kiln_byte_rows;

/* A swizzled map whose box is `width` bytes by `height` rows. */
void kiln_define_byte_map(kiln_kernel *kernel, const char *name, const kiln_byte_rows *rows,
                          int width, int height);
/* Defines CODE_MAP and any FACTOR_MAP behind the prefix, for boxes of so many terms and filters. */
void kiln_linear_define_maps(kiln_kernel *kernel, const char *prefix, const kiln_linear *linear,
                             const kiln_linear_weights *weights, int terms, int filters);

/* Large clusters of large blocks leave some over. */
static inline double kiln_usable_multiprocessors(const kiln_target *target, int cluster,
                                                 int blocks_per_sm) {
    return target->multiprocessors * (cluster > 2 && blocks_per_sm == 1 ? 0.9 : 1);
}

/* For kernels/packed_tile.cuh. */
enum { KILN_PACKED_STEP = 128 };
int kiln_packed_stage_bytes(const kiln_linear *linear, int tile_rows, int tile_filters);
int kiln_packed_sums_bytes(int tile_rows, int tile_filters);
kiln_dim kiln_packed_tiles(const kiln_linear *linear, int tile_rows, int tile_filters);
