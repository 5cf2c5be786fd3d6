/* Where a sliding window reads, always as three spatial axes. */
#pragma once

#include "cpu/family.h"

typedef struct {
    int64_t in, out, pad, pitch; /* the pitch is the input's, in elements */
    int64_t taps, stride, dilation;
} kiln_window_axis;

typedef struct {
    int64_t images, image_pitch;
    kiln_window_axis axis[3];
} kiln_geometry;

/* For each of the three, which of the window's axes it is, or -1. Axes along which nothing slides
 * come first, so that the innermost has work in it. */
void kiln_geometry_axes(const kiln_window *window, int *axes);

/* `input` is a view of `shape`, as [N, C, ...]. */
void kiln_geometry_set(kiln_cpu_launch *launch, kiln_geometry *geometry, const kiln_window *window,
                       const kiln_shape *shape, const kiln_view *input);

/* The input size that an axis needs, padding included. */
kiln_dim kiln_window_span(const kiln_window *window, int axis);
int64_t kiln_window_taps(const kiln_window *window);

/* Whether the node is a convolution of bytes whose input is padded just for its window, as with a
 * zero point. The kernels then pad with that byte as they would with 0. */
bool kiln_cpu_takes_padding(const kiln_node *anchor);

/* What a group's convolution reads, with such a pad taken into its window. */
typedef struct {
    const kiln_value *value;
    kiln_window window;
    int fill;
} kiln_conv_input;
kiln_conv_input kiln_conv_input_of(const kiln_group *group);

/* Room for a row of zeros that stands for the padding. */
void kiln_cpu_set_zeros(kiln_cpu_launch *launch, void *field, int64_t bytes);

/* Where every pixel is a row and they lie evenly, they become one line. Returns whether they do. */
bool kiln_geometry_join_lines(kiln_geometry *g);
