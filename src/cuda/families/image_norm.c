/* Group and instance norms of large images whose channels lie last, or only their moments, over
 * the whole GPU. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/moments.h"

#include <math.h>

enum { USUAL_BLOCK = 256, LARGEST_BLOCK = 512, MOST_PARTS = 1024, JOINING_BLOCK = 128 };
enum { IMAGE_AXES, PIXEL_AXES, GROUP_AXES, MEMBER_AXES };

typedef struct {
    const kiln_target *target;
    const kiln_group *group;
    kiln_walk walk; /* images, pixels, channels */
    kiln_dim images, pixels;
    int channels, groups, lanes, block;
} norm_problem;

/* Its one setting is a bare int. */
static const kiln_tactic_form form = {"image_norm", {{" parts=", 0, 1, MOST_PARTS}}};

/* From the outside in, memory must run through kept, reduced, kept and perhaps reduced axes. */
static bool sort_axes(norm_problem *it, kiln_dim *groups) {
    const kiln_node *node = it->group->anchor;
    const kiln_shape *shape = &node->in[0]->shape;
    int order[KILN_MAX_RANK], run = IMAGE_AXES, last_kept = 0;
    uint32_t axes = node->op == KILN_OP_NORM ? node->attrs.norm.axes : node->attrs.moments.axes;
    kiln_source_order(it->target, it->group, node->in[0], order);
    it->walk = (kiln_walk){shape, 3, {{.lanes = 1}, {.lanes = 1}, {.lanes = 1}}};
    for (int i = 0; i < shape->rank; i++) {
        if (kiln_dim_is(shape->dim[order[i]], 1)) continue;
        run += (int)(axes >> order[i] & 1) != run % 2;
        if (run > MEMBER_AXES) return false;
        kiln_coordinate *c = &it->walk.coordinate[kiln_min(run, GROUP_AXES)];
        c->axes[c->count++] = order[i];
        /* Moments are written in the order of their axes. */
        if (node->op == KILN_OP_MOMENTS && run % 2 == 0 && order[i] < last_kept) return false;
        if (run % 2 == 0) last_kept = order[i];
        if (run == GROUP_AXES) *groups = kiln_dim_mul(*groups, shape->dim[order[i]]);
    }
    return run >= GROUP_AXES;
}

static bool describe(const kiln_target *target, const kiln_group *group, norm_problem *it) {
    if ((!kiln_group_is(group, KILN_OP_NORM) && !kiln_group_is(group, KILN_OP_MOMENTS)) ||
        group->anchor->in[0]->dtype == KILN_FLOAT64)
        return false;
    *it = (norm_problem){target, group};
    kiln_dim groups = kiln_dim_constant(kiln_group_dims(group), 1);
    if (!sort_axes(it, &groups)) return false;
    kiln_dim channels = kiln_walk_size(group, &it->walk, 2);
    if (!kiln_dim_is_constant(channels) || kiln_dim_is(channels, 0)) return false;
    it->images = kiln_walk_size(group, &it->walk, 0);
    it->pixels = kiln_walk_size(group, &it->walk, 1);
    it->channels = (int)kiln_dim_usual(channels), it->groups = (int)kiln_dim_usual(groups);
    it->lanes = 8;
    while (it->channels % it->lanes) it->lanes /= 2;
    it->walk.coordinate[2].lanes = it->lanes;
    int vectors = it->channels / it->lanes;
    it->block = (int)kiln_round_up(vectors * kiln_max(1, USUAL_BLOCK / vectors), 32);
    return it->block <= LARGEST_BLOCK;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    norm_problem it;
    if (!describe(target, group, &it)) return;
    double images = fmax(1, (double)kiln_size_at(it.images, symbols));
    double pixels = (double)kiln_size_at(it.pixels, symbols);
    double sweeps = ceil(pixels * it.channels / it.lanes / it.block / 4);
    bool applies = kiln_group_is(group, KILN_OP_NORM);
    double memory_us =
        (applies ? 1.5 : 1) * kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    for (int blocks_each = 2, earlier = 0; blocks_each <= 32; blocks_each *= 4) {
        double filling = ceil(blocks_each * target->multiprocessors / images);
        int parts = (int)fmax(1, fmin(fmin(filling, sweeps), MOST_PARTS));
        if (parts == earlier) break;
        earlier = parts;
        double waves = ceil(images * parts / target->multiprocessors / 4);
        double latency_us = waves * (1.5 + 1.6 * ceil(sweeps / parts)) * (applies ? 1 : 0.5);
        KILN_PUSH(
            arena, offers,
            (kiln_offer){kiln_tactic_of(&form, &parts), (2 + applies) * target->costs.launch_us +
                                                            fmax(memory_us, latency_us) +
                                                            0.1 * fmin(memory_us, latency_us)});
    }
}

static kiln_kernel *begin(const norm_problem *it, const char *role, int parts,
                          kiln_program_builder *out) {
    kiln_kernel *kernel = kiln_kernel_begin(it->target, it->group, out);
    kiln_define(kernel, role, 1);
    kiln_define(kernel, "CHANNELS", it->channels);
    kiln_define(kernel, "GROUPS", it->groups);
    kiln_define(kernel, "LANES", it->lanes);
    kiln_define(kernel, "PARTS", parts);
    return kernel;
}

static kiln_kernel *begin_over_pixels(const norm_problem *it, const char *role, int parts,
                                      kiln_program_builder *out) {
    kiln_kernel *kernel = begin(it, role, parts, out);
    kiln_define_size(kernel, "PIXELS", it->pixels);
    kiln_define_items(kernel, kiln_dim_times(it->images, (int64_t)parts * it->block), it->block);
    kiln_emit_reader_over(kernel, "read", it->group->anchor->in[0], &it->walk);
    return kernel;
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    norm_problem it;
    int parts;
    if (!kiln_tactic_read(tactic, &form, &parts) || !describe(target, group, &it)) return false;
    const kiln_node *node = group->anchor;
    kiln_dim rows = kiln_dim_times(it.images, it.groups);
    kiln_view of_parts = kiln_workspace_view(out, kiln_dim_times(rows, 16LL * parts));

    kiln_kernel *kernel = begin_over_pixels(&it, "MEASURES", parts, out);
    int group_threads = 32;
    while (group_threads > 1 && group_threads * it.groups > it.block) group_threads /= 2;
    kiln_define(kernel, "GROUP_THREADS", group_threads);
    kiln_define_pointer(kernel, "OF_PARTS", &of_parts, KILN_UINT8);
    kiln_kernel_finish(kernel, "image_norm.cu");

    kernel = begin(&it, "JOINS", parts, out);
    kiln_define_size(kernel, "IMAGES", it.images);
    kiln_define_pointer(kernel, "OF_PARTS", &of_parts, KILN_UINT8);
    kiln_define_items(kernel, kiln_dim_times(rows, 32), JOINING_BLOCK);
    if (node->op == KILN_OP_MOMENTS) {
        kiln_emit_moment_writer(kernel, node);
        kiln_kernel_finish(kernel, "image_norm.cu");
        return true;
    }
    kiln_view of_groups = kiln_workspace_view(out, kiln_dim_times(rows, 8));
    kiln_define_number(kernel, "EPSILON", node->in[0]->dtype, node->attrs.norm.epsilon);
    kiln_define(kernel, "CENTERED", node->attrs.norm.centered);
    kiln_define_pointer(kernel, "OF_GROUPS", &of_groups, KILN_UINT8);
    kiln_kernel_finish(kernel, "image_norm.cu");

    kernel = begin_over_pixels(&it, "APPLIES", parts, out);
    kiln_define_pointer(kernel, "OF_GROUPS", &of_groups, KILN_UINT8);
    kiln_emit_writer_over(kernel, "write", node->out[0], &it.walk);
    kiln_kernel_finish(kernel, "image_norm.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_image_norm = {&form, list, make};
