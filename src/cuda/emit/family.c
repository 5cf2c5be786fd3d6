#include "base/dtype.h"
#include "base/numbers.h"
#include "cuda/emit/emit.h"

void kiln_offer_plain(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                      int launches, double work_us, kiln_arena *arena, kiln_offers *offers) {
    double memory_us = kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    KILN_PUSH(
        arena, offers,
        (kiln_offer){KILN_PLAIN_TACTIC, launches * target->costs.launch_us + memory_us + work_us});
}

void kiln_define_type(kiln_kernel *kernel, const char *name, const kiln_value *value) {
    kiln_append(&kernel->code, "typedef %s %s;\n", kiln_cuda_value_type(value->dtype), name);
}

void kiln_define_types(kiln_kernel *kernel, kiln_dtype dtype) {
    const char *value = kiln_cuda_value_type(dtype);
    const char *whole = kiln_dtype_is_signed(dtype) ? "i64" : "u64";
    kiln_append(&kernel->code, "typedef %s Value;\ntypedef %s Sum;\n", value,
                kiln_dtype_is_float(dtype) ? value : whole);
}

void kiln_define_combine(kiln_kernel *kernel, kiln_combine combine) {
    static const char *const names[] = {
        [KILN_COMBINE_SUM] = "Add",          [KILN_COMBINE_MEAN] = "Mean",
        [KILN_COMBINE_PRODUCT] = "Multiply", [KILN_COMBINE_MIN] = "Least",
        [KILN_COMBINE_MAX] = "Greatest",     [KILN_COMBINE_REPLACE] = "Replace"};
    kiln_define_text(kernel, "COMBINE", names[combine]);
}

void kiln_define_number(kiln_kernel *kernel, const char *name, kiln_dtype dtype, double number) {
    kiln_define_text(kernel, name, kiln_cuda_number(kernel->arena, dtype, number));
}

int kiln_block_for(const kiln_target *target, double threads) {
    int block = 128;
    while (block < 512 && threads >= 6.0 * block * target->multiprocessors) block *= 2;
    return block;
}

void kiln_define_items(kiln_kernel *kernel, kiln_dim items, int block) {
    kiln_define_size(kernel, "ITEMS", items);
    kiln_define(kernel, "BLOCK", block);
    kernel->launch.block = block;
    kernel->launch.grid[0] = kiln_dim_ceil_div(items, block);
}

kiln_view kiln_workspace_view(kiln_program_builder *out, kiln_dim bytes) {
    return (kiln_view){.buffer = kiln_add_workspace(out, bytes),
                       .offset = kiln_dim_constant(kiln_dims_of(bytes), 0)};
}

kiln_walk kiln_image_walk(const kiln_value *image, int channel_lanes) {
    int rank = image->shape.rank;
    kiln_walk walk = {&image->shape};
    kiln_walk_add_range(&walk, 0, 1, 1);
    kiln_walk_add_range(&walk, 1, 2, channel_lanes);
    kiln_walk_add_range(&walk, 2, rank - 2, 1);
    kiln_walk_add_range(&walk, rank - 2, rank - 1, 1);
    kiln_walk_add_range(&walk, rank - 1, rank, 1);
    return walk;
}

static void define_window_axis(kiln_kernel *kernel, const char *name, const kiln_window *window,
                               int axis) {
    const kiln_shape *in = &kernel->group->anchor->in[0]->shape;
    const char *fields = "1, 1, 0, 1, 1, 1";
    if (axis >= 0) {
        const char *size = kiln_kernel_size(kernel, in->dim[2 + axis]);
        const char *out = kiln_kernel_size(kernel, window->out[axis]);
        const char *pad = kiln_kernel_size(kernel, window->pad[axis]);
        fields = kiln_format(kernel->arena, "%s, %s, %s, %d, %d, %d", size, out, pad,
                             (int)window->size[axis], (int)window->stride[axis],
                             (int)window->dilation[axis]);
    }
    kiln_define_text(kernel, name, kiln_format(kernel->arena, "(Axis{%s})", fields));
}

void kiln_define_window(kiln_kernel *kernel, const kiln_window *window, int lanes, int strip) {
    const kiln_shape *shape = &kernel->group->anchor->out[0]->shape;
    define_window_axis(kernel, "DEPTH", window, window->rank - 3);
    define_window_axis(kernel, "HEIGHT", window, window->rank - 2);
    define_window_axis(kernel, "WIDTH", window, window->rank - 1);
    int order[KILN_MAX_RANK];
    kiln_output_order(kernel->group, order);
    kiln_define(kernel, "CHANNELS_LAST", lanes > 1 || order[shape->rank - 1] == 1);
    kiln_define(kernel, "LANES", lanes);
    kiln_dim vectors = kiln_dim_ceil_div(shape->dim[1], lanes);
    kiln_define_size(kernel, "CHANNEL_VECTORS", vectors);
    kiln_dim strips = kiln_dim_ceil_div(shape->dim[shape->rank - 1], strip);
    kiln_define(kernel, "STRIP", strip);
    kiln_define_size(kernel, "STRIPS", strips);
    kiln_dim lines = kiln_shape_product(kiln_dims_of(vectors), shape, 2, shape->rank - 1);
    kiln_dim items =
        kiln_dim_mul(kiln_dim_mul(shape->dim[0], vectors), kiln_dim_mul(lines, strips));
    kiln_define_items(
        kernel, items,
        (int)kiln_min(kiln_block_for(kernel->target, (double)kiln_dim_usual(items)), 256));
}
