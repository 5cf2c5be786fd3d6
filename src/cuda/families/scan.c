/* The primitives that carry a running total along an axis: cumulative and nonzero. */
#include "cuda/emit/family.h"

enum { BLOCK = 256, LANES = 4, SHORT_ROW = 32 };

static const kiln_tactic_form form = {"scan block"};

static kiln_walk cumulative_walk(const kiln_group *group) {
    const kiln_shape *shape = &group->anchor->in[0]->shape;
    int axis = group->anchor->attrs.cumulative.axis, order[KILN_MAX_RANK], count = 0;
    kiln_output_order(group, order);
    for (int i = 0; i < shape->rank; i++)
        if (order[i] != axis) order[count++] = order[i];
    kiln_walk walk = {shape};
    kiln_walk_add(&walk, order, count, 1);
    kiln_walk_add(&walk, &axis, 1, LANES);
    return walk;
}

static void make_cumulative(kiln_kernel *kernel, bool scans) {
    const kiln_node *node = kernel->group->anchor;
    kiln_walk walk = cumulative_walk(kernel->group);
    kiln_dim rows = kiln_walk_size(kernel->group, &walk, 0);
    kiln_define_types(kernel, node->in[0]->dtype);
    kiln_define_combine(kernel, node->attrs.cumulative.combine);
    kiln_define(kernel, "SCANS", scans);
    kiln_define(kernel, "LANES", LANES);
    kiln_define_size(kernel, "ROWS", rows);
    kiln_define_size(kernel, "COLUMNS", kiln_walk_size(kernel->group, &walk, 1));
    kiln_define_items(kernel, kiln_dim_times(rows, scans ? BLOCK : 1), BLOCK);
    kiln_emit_reader_over(kernel, "read", node->in[0], &walk);
    kiln_emit_writer_over(kernel, "write", node->out[0], &walk);
    kiln_kernel_finish(kernel, "cumulative.cu");
}

/* There are at most as many blocks as threads in one, so one scan adds up their counts. */
static void make_nonzero(const kiln_target *target, const kiln_group *group,
                         kiln_program_builder *out) {
    const kiln_node *node = group->anchor;
    kiln_dim length = node->in[0]->shape.dim[0], one = kiln_dim_constant(kiln_dims_of(length), 1);
    kiln_dim rounds = kiln_dim_max(kiln_dim_ceil_div(length, (int64_t)BLOCK * BLOCK), one);
    kiln_dim blocks = kiln_dim_min(kiln_dim_max(kiln_dim_ceil_div(length, BLOCK), one),
                                   kiln_dim_times(one, BLOCK));
    kiln_view counts = kiln_workspace_view(out, kiln_dim_times(one, BLOCK * sizeof(int32_t)));
    for (int counting = 1; counting >= 0; counting--) {
        kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
        kiln_define(kernel, "COUNTING", counting);
        kiln_define_size(kernel, "LENGTH", length);
        kiln_define_size(kernel, "STRETCH", kiln_dim_times(rounds, BLOCK));
        kiln_define_pointer(kernel, "COUNTS", &counts, KILN_INT32);
        kiln_define_items(kernel, kiln_dim_times(blocks, BLOCK), BLOCK);
        kiln_emit_reader(kernel, "read", node->in[0], 0, 1);
        if (!counting) {
            kiln_emit_writer(kernel, "write_place", node->out[0], 0, 1);
            kiln_emit_writer_over(kernel, "write_count", node->out[1],
                                  &(kiln_walk){&node->out[1]->shape});
        }
        kiln_kernel_finish(kernel, "nonzero.cu");
    }
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (kiln_group_is(group, KILN_OP_NONZERO))
        kiln_offer_plain(target, group, symbols, 2, 1, arena, offers);
    if (!kiln_group_is(group, KILN_OP_CUMULATIVE)) return;
    kiln_walk walk = cumulative_walk(group);
    kiln_dim columns = kiln_walk_size(group, &walk, 1);
    double rounds = (double)kiln_size_at(columns, symbols) / LANES;
    kiln_offer_plain(target, group, symbols, 1, 0.3 * rounds, arena, offers);
    if (kiln_dim_highest(columns) <= SHORT_ROW) return;
    double rows = (double)kiln_size_at(kiln_walk_size(group, &walk, 0), symbols);
    double us = target->costs.launch_us +
                kiln_group_traffic(group, symbols) / target->costs.bytes_per_us +
                0.7 * (1 + rounds / BLOCK) * (1 + rows / target->multiprocessors / 8);
    KILN_PUSH(arena, offers, (kiln_offer){{&form}, us});
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    bool scans = tactic.form == &form;
    if (kiln_group_is(group, KILN_OP_NONZERO) && kiln_is_plain(tactic))
        make_nonzero(target, group, out);
    else if (kiln_group_is(group, KILN_OP_CUMULATIVE) && (scans || kiln_is_plain(tactic)))
        make_cumulative(kiln_kernel_begin(target, group, out), scans);
    else
        return false;
    return true;
}

const kiln_cuda_family kiln_cuda_scan = {&form, list, make};
