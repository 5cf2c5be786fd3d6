/* Pooling, with a thread for some channels of one output pixel. */
#include "base/dtype.h"
#include "cuda/emit/family.h"

#include <math.h>

#define SETTINGS(lanes) (const kiln_setting[]){{"lanes", &(lanes), 2, 16}}, 1

static int64_t taps_of(const kiln_window *window) {
    int64_t taps = 1;
    for (int i = 0; i < window->rank; i++) taps *= window->size[i];
    return taps;
}

/* Instruction issue over the whole GPU, and the chain of work in one thread. */
static double work_us(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                      int lanes) {
    double instructions = (double)taps_of(&group->anchor->attrs.pool.window) * (4 + 2 * lanes) + 40;
    double warps = kiln_elements_at(group->anchor->out[0], symbols) / lanes / 32;
    return instructions * (0.002 + warps / device->multiprocessors / 5e3);
}

static void list(const kiln_device *device, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_tactics *tactics) {
    if (!kiln_group_is(group, KILN_OP_POOL)) return;
    kiln_walk walk = kiln_image_walk(group->anchor->in[0], 1);
    kiln_choose_lanes(device, group, group->anchor->in[0], &walk, 1, 16);
    double memory_us = kiln_group_traffic(group, symbols) / KILN_BYTES_PER_US;
    for (int lanes = walk.coordinate[1].lanes; lanes > 1; lanes /= 4) {
        double us = KILN_LAUNCH_US + memory_us + work_us(device, group, symbols, lanes);
        KILN_PUSH(arena, tactics,
                  (kiln_tactic){kiln_tactic_name(arena, "pool", SETTINGS(lanes)), us});
    }
    kiln_offer_plain(group, symbols, 1, work_us(device, group, symbols, 1), arena, tactics);
}

/* Whether the edge pixel that stands in for a tap outside the image is in the window anyway. */
static bool edge_repeats(const kiln_node *node) {
    const kiln_window *window = &node->attrs.pool.window;
    for (int i = 0; i < window->rank; i++) {
        kiln_dim last_start = kiln_dim_sub(
            kiln_dim_times(kiln_dim_plus(window->out[i], -1), window->stride[i]), window->pad[i]);
        if (window->dilation[i] != 1 || kiln_dim_highest(window->pad[i]) >= window->size[i] ||
            kiln_dim_highest(kiln_dim_sub(last_start, node->in[0]->shape.dim[2 + i])) >= 0)
            return false;
    }
    return node->attrs.pool.combine == KILN_COMBINE_MAX;
}

static void define_counted(kiln_kernel *kernel, const char *name, const kiln_pool_attrs *pool,
                           int axis) {
    bool counts = axis >= 0 && pool->combine == KILN_COMBINE_MEAN;
    const char *before = counts ? kiln_kernel_size(kernel, pool->counted_before[axis]) : "0";
    const char *after = counts ? kiln_kernel_size(kernel, pool->counted_after[axis]) : "0";
    kiln_define_text(kernel, name, kiln_format(kernel->arena, "%s, %s", before, after));
}

static bool make(const kiln_device *device, const kiln_group *group, const char *tactic,
                 kiln_program_builder *out) {
    int lanes = 1;
    if (!kiln_group_is(group, KILN_OP_POOL)) return false;
    if (!kiln_is_plain(tactic) && !kiln_tactic_parse(tactic, "pool", SETTINGS(lanes))) return false;
    const kiln_node *node = group->anchor;
    const kiln_pool_attrs *pool = &node->attrs.pool;
    int rank = pool->window.rank;
    kiln_dtype dtype = node->in[0]->dtype;

    kiln_kernel *kernel = kiln_kernel_begin(device, group, out);
    kiln_define_types(kernel, dtype);
    kiln_define_combine(kernel, pool->combine);
    kiln_define_window(kernel, &pool->window, lanes);
    define_counted(kernel, "COUNTED_DEPTH", pool, rank - 3);
    define_counted(kernel, "COUNTED_HEIGHT", pool, rank - 2);
    define_counted(kernel, "COUNTED_WIDTH", pool, rank - 1);
    kiln_define(kernel, "EDGE_REPEATS", edge_repeats(node));
    kiln_define_text(kernel, "UNROLL_ROWS", taps_of(&pool->window) <= 25 ? "UNROLL" : "NO_UNROLL");
    kiln_define_text(kernel, "UNROLL_COLUMNS",
                     pool->window.size[rank - 1] <= 16 ? "UNROLL" : "_Pragma(\"unroll 4\")");
    bool is_narrow = kiln_dtype_is_float(dtype) && kiln_dtype_size(dtype) < 4;
    kiln_define_text(kernel, "MATHS",
                     is_narrow && kiln_cuda_may_approximate(group) ? "fast" : "exact");
    kiln_walk from = kiln_image_walk(node->in[0], lanes), to = kiln_image_walk(node->out[0], lanes);
    kiln_emit_reader_over(kernel, "read", node->in[0], &from);
    kiln_emit_writer_over(kernel, "write", node->out[0], &to);
    kiln_kernel_finish(kernel, "pool.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_pool = {"pool", list, make};
