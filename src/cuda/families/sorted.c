/* The primitives that begin with a sort: top_k, scatter and nms. */
#include "cuda/emit/family.h"

enum { BLOCK = 256, FEW_UPDATES = 64 };

/* The last axis is sorted, and the others are rows. */
static kiln_walk row_walk(const kiln_value *value) {
    kiln_walk walk = {&value->shape};
    kiln_walk_add_range(&walk, 0, value->shape.rank - 1, 1);
    kiln_walk_add_range(&walk, value->shape.rank - 1, value->shape.rank, 1);
    return walk;
}

static void make_top_k(const kiln_target *target, const kiln_group *group,
                       kiln_program_builder *out) {
    const kiln_node *node = group->anchor;
    const kiln_value *x = node->in[0];
    kiln_sort sort = {x, row_walk(x), node->attrs.top_k.k, node->attrs.top_k.largest};
    kiln_kernel *kernel = kiln_begin_after_sort(target, group, &sort, out);
    kiln_define_type(kernel, "Value", x);
    kiln_define_size(kernel, "KEEP", sort.keep);
    kiln_define_items(kernel, kiln_dim_mul(x->shape.dim[0], sort.keep), BLOCK);
    kiln_emit_reader(kernel, "read", x, 1, 1);
    kiln_emit_writer(kernel, "write_value", node->out[0], 1, 1);
    kiln_emit_writer(kernel, "write_place", node->out[1], 1, 1);
    kiln_kernel_finish(kernel, "top_k.cu");
}

static bool has_few_updates(const kiln_node *scatter) {
    return kiln_dim_highest(scatter->in[1]->shape.dim[0]) <= FEW_UPDATES;
}

static void make_scatter(const kiln_target *target, const kiln_group *group,
                         kiln_program_builder *out) {
    const kiln_node *node = group->anchor;
    const kiln_value *x = node->in[0], *indices = node->in[1];
    kiln_sort sort = {indices, row_walk(indices), indices->shape.dim[0], false, x->shape.dim[0]};
    kiln_kernel *kernel = has_few_updates(node) ? kiln_kernel_begin(target, group, out)
                                                : kiln_begin_after_sort(target, group, &sort, out);
    if (has_few_updates(node)) {
        kiln_define_type(kernel, "Index", indices);
        kiln_define_size(kernel, "UPDATES", sort.keep);
        kiln_define_size(kernel, "ROWS", x->shape.dim[0]);
        kiln_emit_reader_over(kernel, "read_index", indices, &sort.walk);
    }
    kiln_walk walk = row_walk(x);
    kiln_choose_lanes(target, group, x, &walk, 1, 8);
    int lanes = walk.coordinate[1].lanes;
    kiln_dim vectors = kiln_dim_ceil_div(x->shape.dim[1], lanes);
    kiln_define_type(kernel, "Value", x);
    kiln_define_combine(kernel, node->attrs.scatter.combine);
    kiln_define(kernel, "LANES", lanes);
    kiln_define_size(kernel, "VECTORS", vectors);
    if (group->is_in_place) {
        kiln_define(kernel, "IN_PLACE", 1);
        if (!has_few_updates(node)) kiln_define_size(kernel, "ROWS", x->shape.dim[0]);
    }
    kiln_dim rows = group->is_in_place ? sort.keep : x->shape.dim[0];
    kiln_define_items(kernel, kiln_dim_mul(rows, vectors), BLOCK);
    kiln_emit_reader(kernel, "read", x, 1, lanes);
    kiln_emit_reader(kernel, "read_update", node->in[2], 1, lanes);
    kiln_emit_writer(kernel, "write", node->out[0], 1, lanes);
    kiln_kernel_finish(kernel, "scatter.cu");
}

static void make_nms(const kiln_target *target, const kiln_group *group,
                     kiln_program_builder *out) {
    const kiln_node *node = group->anchor;
    const kiln_value *scores = node->in[1];
    kiln_sort sort = {scores, row_walk(scores), scores->shape.dim[2], true, .floor = node->in[3]};
    kiln_kernel *kernel = kiln_begin_after_sort(target, group, &sort, out);
    kiln_dim rows = kiln_walk_size(group, &sort.walk, 0), limit = node->attrs.nms.limit;
    kiln_view kept =
        kiln_workspace_view(out, kiln_dim_times(kiln_dim_mul(rows, limit), 6 * sizeof(double)));
    kiln_define_type(kernel, "Value", node->in[0]);
    kiln_define_type(kernel, "MostOverlap", node->in[2]);
    kiln_define_pointer(kernel, "KEPT", &kept, KILN_UINT8);
    kiln_define_size(kernel, "CLASSES", scores->shape.dim[1]);
    kiln_define_size(kernel, "LIMIT", limit);
    kiln_define_items(kernel, kiln_dim_times(rows, BLOCK), BLOCK);
    bool rotated = kiln_dim_is(node->in[0]->shape.dim[2], 5);
    kiln_define(kernel, "ROTATED", rotated);
    kiln_emit_reader(kernel, "read_box", node->in[0], 2, rotated ? 1 : 4);
    kiln_emit_reader_over(kernel, "read_overlap", node->in[2], &(kiln_walk){&node->in[2]->shape});
    kiln_walk walk = row_walk(node->out[0]);
    kiln_emit_writer_over(kernel, "write", node->out[0], &walk);
    kiln_kernel_finish(kernel, "nms.cu");
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    bool is_top_k = kiln_group_is(group, KILN_OP_TOP_K);
    bool is_scatter = kiln_group_is(group, KILN_OP_SCATTER);
    if (!is_top_k && !is_scatter && !kiln_group_is(group, KILN_OP_NMS)) return;
    bool sorts = !is_scatter || !has_few_updates(group->anchor);
    double keys = kiln_elements_at(group->anchor->in[!is_top_k], symbols);
    double sort_us = 5 + keys / target->multiprocessors / 100;
    kiln_offer_plain(target, group, symbols, 1 + sorts, sorts ? sort_us : 0, arena, offers);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!group->anchor || !kiln_is_plain(tactic)) return false;
    switch (group->anchor->op) {
    case KILN_OP_TOP_K: make_top_k(target, group, out); return true;
    case KILN_OP_SCATTER: make_scatter(target, group, out); return true;
    case KILN_OP_NMS: make_nms(target, group, out); return true;
    default: return false;
    }
}

const kiln_cuda_family kiln_cuda_sorted = {&kiln_plain_form, list, make};
