#include "cpu/geometry.h"

void kiln_geometry_axes(const kiln_window *window, int *axes) {
    int count = 0;
    while (count < 3 - window->rank) axes[count++] = -1;
    for (int slides = 0; slides < 2; slides++)
        for (int axis = 0; axis < window->rank; axis++)
            if ((window->size[axis] > 1 || !kiln_dim_is(window->out[axis], 1)) == slides)
                axes[count++] = axis;
}

void kiln_geometry_set(kiln_cpu_launch *launch, kiln_geometry *geometry, const kiln_window *window,
                       const kiln_shape *shape, const kiln_view *input) {
    int axes[3];
    kiln_geometry_axes(window, axes);
    kiln_cpu_set_size(launch, &geometry->images, shape->dim[0]);
    kiln_cpu_set_size(launch, &geometry->image_pitch, input->stride[0]);
    for (int i = 0; i < 3; i++) {
        kiln_window_axis *to = &geometry->axis[i];
        *to = (kiln_window_axis){.in = 1, .out = 1, .taps = 1, .stride = 1, .dilation = 1};
        int axis = axes[i];
        if (axis < 0) continue;
        to->taps = window->size[axis];
        to->stride = window->stride[axis];
        to->dilation = window->dilation[axis];
        kiln_cpu_set_size(launch, &to->in, shape->dim[2 + axis]);
        kiln_cpu_set_size(launch, &to->out, window->out[axis]);
        kiln_cpu_set_size(launch, &to->pad, window->pad[axis]);
        kiln_cpu_set_size(launch, &to->pitch, input->stride[2 + axis]);
    }
}

kiln_dim kiln_window_span(const kiln_window *window, int axis) {
    kiln_dim last = kiln_dim_times(kiln_dim_plus(window->out[axis], -1), window->stride[axis]);
    return kiln_dim_plus(last, (window->size[axis] - 1) * window->dilation[axis] + 1);
}

int64_t kiln_window_taps(const kiln_window *window) {
    int64_t taps = 1;
    for (int axis = 0; axis < window->rank; axis++) taps *= window->size[axis];
    return taps;
}

void kiln_cpu_set_zeros(kiln_cpu_launch *launch, void *field, int64_t bytes) {
    kiln_buffer *zeros = kiln_add_weights(launch->out, bytes, NULL, 0);
    kiln_cpu_set_address(launch, field, (kiln_address){zeros, kiln_cpu_constant(launch->out, 0)});
}

static bool is_pointwise(const kiln_window_axis *axis) {
    return axis->taps == 1 && axis->stride == 1 && !axis->pad && axis->out <= axis->in;
}

bool kiln_geometry_join_lines(kiln_geometry *g) {
    kiln_window_axis line = g->axis[2];
    const kiln_window_axis images = {g->images, g->images, 0, g->image_pitch, 1, 1, 1};
    if (!is_pointwise(&line)) return false;
    for (int i = 1; i >= -1; i--) {
        const kiln_window_axis *axis = i < 0 ? &images : &g->axis[i];
        if (line.out == 1) line.pitch = axis->pitch;
        if (!is_pointwise(axis) || (axis->out > 1 && axis->pitch != line.out * line.pitch))
            return false;
        line.in = line.out *= axis->out;
    }
    const kiln_window_axis one = {1, 1, 0, 0, 1, 1, 1};
    *g = (kiln_geometry){1, 0, {one, one, line}};
    return true;
}
