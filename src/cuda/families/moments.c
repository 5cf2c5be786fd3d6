/* Moments that no product has taken on, and the joining of those that one has. */
#include "cuda/product/moments.h"

#include "base/numbers.h"
#include "cuda/emit/family.h"

enum { USUAL_BLOCK = 128, LARGEST_BLOCK = 512, LOADS_OF_A_THREAD = 4 };

void kiln_emit_moment_writer(kiln_kernel *kernel, const kiln_node *moments) {
    kiln_walk walk = {&moments->out[0]->shape};
    kiln_walk_add_range(&walk, 0, walk.shape->rank - 1, 1);
    kiln_walk_add_range(&walk, walk.shape->rank - 1, walk.shape->rank, 2);
    kiln_emit_writer_over(kernel, "write", moments->out[0], &walk);
}

static void finish(kiln_kernel *kernel, int64_t loads) {
    const kiln_node *node = kernel->group->anchor;
    const kiln_shape *shape = &node->out[0]->shape;
    kiln_dim rows = kiln_shape_product(kiln_group_dims(kernel->group), shape, 0, shape->rank - 1);
    int threads = 1;
    while (threads < LARGEST_BLOCK && (int64_t)threads * LOADS_OF_A_THREAD < loads) threads *= 2;
    kiln_define_size(kernel, "ROWS", rows);
    kiln_define(kernel, "ROW_THREADS", threads);
    kiln_define_items(kernel, kiln_dim_times(rows, threads), threads > 32 ? threads : USUAL_BLOCK);
    kiln_emit_moment_writer(kernel, node);
    kiln_kernel_finish(kernel, "moments.cu");
}

void kiln_join_moments_of_tiles(const kiln_target *target, const kiln_group *pair,
                                const kiln_view *of_tiles, kiln_dim tiles,
                                kiln_program_builder *out) {
    const kiln_node *node = pair->moments;
    kiln_group part = {node, {&node, 1}, .outputs = {&pair->outputs.items[1], 1}};
    const kiln_dim *size = node->in[0]->shape.dim;
    int64_t pairs = kiln_dim_usual(size[2]) / 2;
    tiles = kiln_dim_div(tiles, size[0]);
    kiln_kernel *kernel = kiln_kernel_begin(target, &part, out);
    kiln_define_pointer(kernel, "OF_TILES", of_tiles, KILN_FLOAT32);
    kiln_define_size(kernel, "TILES", tiles);
    kiln_define_size(kernel, "GROUPS", size[1]);
    kiln_define(kernel, "PAIRS", pairs);
    finish(kernel, kiln_dim_usual(tiles) * pairs);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!kiln_group_is(group, KILN_OP_MOMENTS)) return;
    double elements = kiln_elements_at(group->anchor->in[0], symbols);
    kiln_offer_plain(target, group, symbols, 1, 20 * elements / target->costs.bytes_per_us, arena,
                     offers);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_group_is(group, KILN_OP_MOMENTS) || !kiln_is_plain(tactic)) return false;
    const kiln_node *node = group->anchor;
    kiln_walk walk = {&node->in[0]->shape};
    int sorted[2][KILN_MAX_RANK], count[2] = {0};
    for (int axis = 0; axis < walk.shape->rank; axis++) {
        bool is_summed = node->attrs.moments.axes >> axis & 1;
        sorted[is_summed][count[is_summed]++] = axis;
    }
    for (int i = 0; i < 2; i++) kiln_walk_add(&walk, sorted[i], count[i], 1);
    kiln_dim columns = kiln_walk_size(group, &walk, 1);
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_define_size(kernel, "COLUMNS", columns);
    kiln_emit_reader_over(kernel, "read", node->in[0], &walk);
    finish(kernel, kiln_dim_usual(columns));
    return true;
}

const kiln_cuda_family kiln_cuda_moments = {&kiln_plain_form, list, make};
