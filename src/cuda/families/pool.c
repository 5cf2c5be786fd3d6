/* Pooling, with a thread for some channels of one output pixel. */
#include "base/dtype.h"
#include "cuda/emit/family.h"
#include "cuda/product/macros.h"
#include "cuda/product/pooled_stem.h"

enum { MOST_UNROLLED = 64 };

typedef struct {
    int lanes, strip;
} pool_plan;

static const kiln_tactic_form form = {"pool",
                                      {KILN_NUMBER(" lanes=", pool_plan, lanes, 1, 16),
                                       KILN_NUMBER(" strip=", pool_plan, strip, 1, 4)}};

static int64_t taps_of(const kiln_window *window) {
    int64_t taps = 1;
    for (int i = 0; i < window->rank; i++) taps *= window->size[i];
    return taps;
}

static int64_t loads_of(const kiln_window *window, int strip) {
    int last = window->rank - 1;
    return taps_of(window) / window->size[last] *
           ((strip - 1) * window->stride[last] + window->size[last]);
}

static bool suits_strip(const kiln_window *window, int strip) {
    int last = window->rank - 1;
    return strip == 1 ||
           (window->dilation[last] == 1 && 2 * window->stride[last] <= window->size[last] &&
            loads_of(window, strip) <= MOST_UNROLLED);
}

/* Whether the kernel can take the maximum of two stored elements at a time. */
static bool takes_pairs(const kiln_target *target, const kiln_group *group, int lanes) {
    const kiln_value *x = group->anchor->in[0];
    const kiln_operand *image = kiln_group_input(group, x);
    bool is_narrow = x->dtype == KILN_FLOAT16 || x->dtype == KILN_BFLOAT16 ||
                     x->dtype == KILN_INT8 || x->dtype == KILN_UINT8;
    size_t bytes = (size_t)lanes * kiln_dtype_size(x->dtype);
    return is_narrow && image && x->shape.rank == 4 && (bytes == 4 || bytes == 8 || bytes == 16) &&
           kiln_target_has(target, KILN_HAS_NAN_MINMAX) && kiln_pool_repeats_edges(group->anchor) &&
           kiln_dim_lowest(x->shape.dim[2]) > 0 && kiln_dim_lowest(x->shape.dim[3]) > 0 &&
           kiln_dim_is_multiple_of(x->shape.dim[1], lanes) && kiln_view_is_aligned(image, 1, lanes);
}

/* Instruction issue over the whole GPU, and the chain of work in one thread. */
static double work_us(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                      pool_plan plan) {
    double loads = (double)loads_of(&group->anchor->attrs.pool.window, plan.strip);
    double each = takes_pairs(target, group, plan.lanes)
                      ? 1.0 / (double)kiln_dtype_size(group->anchor->in[0]->dtype)
                      : 2;
    double instructions = loads * (4 + each * plan.lanes) + 40 * plan.strip;
    double warps = kiln_elements_at(group->anchor->out[0], symbols) / plan.lanes / plan.strip / 32;
    return instructions *
           (0.002 + warps / target->multiprocessors / target->costs.instructions_per_us);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!kiln_group_is(group, KILN_OP_POOL)) return;
    kiln_walk walk = kiln_image_walk(group->anchor->in[0], 1);
    kiln_choose_lanes(target, group, group->anchor->in[0], &walk, 1, 16);
    int lanes = walk.coordinate[1].lanes;
    pool_plan plans[] = {{lanes, 1}, {lanes / 4, 1}, {lanes / 2, 4}, {lanes / 4, 4}};
    double memory_us = kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    for (pool_plan *plan = plans; plan < plans + KILN_COUNT(plans); plan++) {
        if (plan->lanes < 2 || !suits_strip(&group->anchor->attrs.pool.window, plan->strip))
            continue;
        double us = target->costs.launch_us + memory_us + work_us(target, group, symbols, *plan);
        KILN_PUSH(arena, offers, (kiln_offer){kiln_tactic_of(&form, plan), us});
    }
    kiln_offer_plain(target, group, symbols, 1, work_us(target, group, symbols, (pool_plan){1, 1}),
                     arena, offers);
}

bool kiln_pool_repeats_edges(const kiln_node *node) {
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

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    pool_plan plan = {1, 1};
    if (!kiln_group_is(group, KILN_OP_POOL)) return false;
    if (!kiln_is_plain(tactic) && !kiln_tactic_read(tactic, &form, &plan)) return false;
    const kiln_node *node = group->anchor;
    const kiln_pool_attrs *pool = &node->attrs.pool;
    if (!suits_strip(&pool->window, plan.strip)) return false;
    int rank = pool->window.rank, lanes = plan.lanes;
    kiln_dtype dtype = node->in[0]->dtype;

    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_define_types(kernel, dtype);
    kiln_define_combine(kernel, pool->combine);
    kiln_define_window(kernel, &pool->window, lanes, plan.strip);
    define_counted(kernel, "COUNTED_DEPTH", pool, rank - 3);
    define_counted(kernel, "COUNTED_HEIGHT", pool, rank - 2);
    define_counted(kernel, "COUNTED_WIDTH", pool, rank - 1);
    kiln_define(kernel, "EDGE_REPEATS", kiln_pool_repeats_edges(node));
    if (takes_pairs(target, group, lanes)) {
        kiln_define_text(kernel, "PAIRED", kiln_cuda_stored_type(dtype));
        kiln_define_strided_operand(kernel, "IMAGE", 0);
    }
    bool is_small = loads_of(&pool->window, plan.strip) <= MOST_UNROLLED;
    kiln_define_text(kernel, "UNROLL_ROWS", is_small ? "UNROLL" : "_Pragma(\"unroll 4\")");
    kiln_define_text(kernel, "UNROLL_COLUMNS", is_small ? "UNROLL" : "NO_UNROLL");
    bool is_narrow = kiln_dtype_is_float(dtype) && kiln_dtype_size(dtype) < 4;
    kiln_define_text(kernel, "MATHS",
                     is_narrow && kiln_cuda_may_approximate(group) ? "fast" : "exact");
    kiln_walk from = kiln_image_walk(node->in[0], lanes), to = kiln_image_walk(node->out[0], lanes);
    kiln_emit_reader_over(kernel, "read", node->in[0], &from);
    kiln_emit_writer_over(kernel, "write", node->out[0], &to);
    kiln_kernel_finish(kernel, "pool.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_pool = {&form, list, make};
