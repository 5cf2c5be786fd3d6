#include "cpu/geometry.h"

#include "base/dtype.h"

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

bool kiln_cpu_takes_padding(const kiln_node *anchor) {
    const kiln_node *pad =
        anchor->op == KILN_OP_CONV ? kiln_made_by(anchor->in[0], KILN_OP_PAD) : NULL;
    if (!pad || !pad->in[1]->constant || anchor->in[1]->dtype != KILN_INT8 ||
        kiln_dim_is(anchor->in[1]->shape.dim[1], 1))
        return false;
    const kiln_window *window = &anchor->attrs.conv.window;
    for (int axis = 0; axis < pad->in[0]->shape.rank; axis++) {
        kiln_dim before = pad->attrs.pad.before[axis], size = pad->in[0]->shape.dim[axis];
        kiln_dim after = kiln_dim_constant(kiln_dims_of(size), 0);
        if (axis < 2 ? !kiln_dim_is(before, 0) : !kiln_dim_is(window->pad[axis - 2], 0))
            return false;
        if (axis >= 2)
            after = kiln_dim_max(
                after,
                kiln_dim_sub(kiln_dim_sub(kiln_window_span(window, axis - 2), before), size));
        if (pad->out[0]->shape.dim[axis] != kiln_dim_add(kiln_dim_add(before, size), after))
            return false;
    }
    return true;
}

kiln_conv_input kiln_conv_input_of(const kiln_group *group) {
    kiln_conv_input x = {group->anchor->in[0], group->anchor->attrs.conv.window};
    const kiln_node *pad = kiln_made_by(x.value, KILN_OP_PAD);
    if (!pad || kiln_group_input(group, x.value)) return x;
    x.value = pad->in[0];
    x.fill = (int)kiln_load_int(x.value->dtype, pad->in[1]->constant->data, 0);
    for (int axis = 0; axis < x.window.rank; axis++)
        x.window.pad[axis] = pad->attrs.pad.before[2 + axis];
    return x;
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
