/* Matmul and convolution on a matrix unit, whose tiles need rows that lie at one pitch. A
 * convolution's task copies the lines that it reads, padded, and takes every pixel of the copy for
 * a row. Each tap is then one offset, and the rows that wrap round a line's end are dropped. */
#pragma once

#include "cpu/epilogue.h"
#include "cpu/geometry.h"

/* How the depth is cut into the unit's steps, and how a copied pixel lies. */
typedef struct {
    int64_t words;  /* of a pixel, with the zeros that make the steps come out even */
    int64_t planes; /* among which they are shared */
    int64_t joined; /* taps that are one run */
    int64_t step_words, steps;
} kiln_matrix_steps;

kiln_matrix_steps kiln_matrix_steps_for(int64_t words, const kiln_window_axis *axes);

typedef struct {
    kiln_epilogue epilogue;
    const kiln_matrix_kernels *kernels;
    kiln_dtype a_type;
    const char *a, *b;
    kiln_geometry geometry;
    kiln_matrix_steps depth;
    int64_t pixel_bytes, groups, columns; /* the last is of a group */
    int64_t panel_bytes, matrix_bytes;    /* a panel is two tiles wide, one after the other */
    int64_t element_bytes, plane_pitch;
    bool is_planar; /* A is an image in planes of FP32, which is narrowed as it is copied */
    uint8_t fill;   /* each byte of the padding */
    int64_t staging_bytes;
    bool may_read_in_place;

    /* From the sizes. An item is some images' lines' pixels, by a range of panels. */
    bool reads_in_place;
    int64_t item_images, item_lines, item_pixels, image_blocks, line_blocks, pixel_blocks;
    int64_t panels, ranges, items, tasks, pass_rows;
} kiln_cpu_matrix;

/* What a task copies at the least, given the windows' taps, strides and dilations. */
int64_t kiln_matrix_least_staging(const kiln_matrix_steps *depth, const kiln_window_axis *axes);

kiln_cpu_matrix *kiln_cpu_matrix_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch, int column_axis,
                                       const kiln_matrix_steps *depth,
                                       const kiln_window_axis *axes);
void kiln_cpu_matrix_finish(kiln_cpu_launch *launch);

/* Whether a convolution does best to narrow its own input, as the first of a network does. */
bool kiln_matrix_takes_cast(const kiln_isa *isa, const kiln_node *anchor, const kiln_node *cast);

/* Adds the offers for a matmul or convolution. Returns whether its weights are so large that
 * vectors could win only while they lie in the cache, as they do for the tuner. */
bool kiln_cpu_offer_matrix(kiln_cpu_survey *survey);
void kiln_cpu_offer_matrix_attention(kiln_cpu_survey *survey);
