/* Products with packed weights in any float type and layout: the oracle, and FP32's kernel. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/linear.h"

#include <math.h>

enum { BLOCK = 128, TILE_ROWS = 4, LANES = 16 };

static kiln_dim rows_of(const kiln_group *group) {
    const kiln_shape *x = &group->anchor->in[0]->shape;
    return kiln_shape_product(kiln_group_dims(group), x, 0, x->rank - 1);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (!kiln_group_is(group, KILN_OP_PACKED_MATMUL)) return;
    double terms = 2 * kiln_elements_at(group->anchor->in[1], symbols) *
                   fmax(TILE_ROWS, (double)kiln_size_at(rows_of(group), symbols));
    kiln_offer_plain(target, group, symbols, 1,
                     terms / 8 / target->multiprocessors / target->costs.instructions_per_us, arena,
                     offers);
}

/* A size of 1 is read at 0 whatever the index. */
static void emit_by_block(kiln_kernel *kernel, const char *type, const char *name,
                          const kiln_value *value) {
    kiln_define_type(kernel, type, value);
    kiln_emit_reader(kernel, name, value, 1, 1);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_is_plain(tactic) || !kiln_group_is(group, KILN_OP_PACKED_MATMUL)) return false;
    const kiln_node *node = group->anchor;
    const kiln_packed_attrs *attrs = &node->attrs.packed_matmul;
    int bits = kiln_code_bits(attrs->code),
        tile_rows = (int)kiln_max(1, kiln_min(kiln_dim_highest(rows_of(group)), TILE_ROWS));
    int64_t filters = kiln_dim_usual(node->in[1]->shape.dim[0]),
            across = kiln_ceil_div(filters, BLOCK / 32);
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    const kiln_constant_macro macros[] = {
        {"BLOCK", BLOCK},
        {"TILE_ROWS", tile_rows},
        {"FILTERS", filters},
        {"ACROSS", across},
        {"DEPTH", kiln_dim_usual(node->in[1]->shape.dim[1]) * 8 / bits},
        {"CODE_BITS", bits},
        {"BLOCK_DEPTH", attrs->block},
        {"HAS_ZEROS", node->in_count > 3}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_text(kernel, "CODE", kiln_cuda_stored_type(attrs->code));
    kiln_define_size(kernel, "ROWS", rows_of(group));
    kiln_define_type(kernel, "Value", node->in[0]);
    kiln_walk reading = kiln_rows_walk(node->in[0], LANES),
              writing = kiln_rows_walk(node->out[0], 1);
    kiln_emit_reader_over(kernel, "read_row", node->in[0], &reading);
    kiln_emit_reader(kernel, "read_codes", node->in[1], 1, LANES * bits / 8);
    emit_by_block(kernel, "Scale", "read_scale", node->in[2]);
    emit_by_block(kernel, "Zero", "read_zero", node->in[node->in_count - 1]);
    kiln_emit_writer_over(kernel, "write_result", node->out[0], &writing);
    kernel->launch.grid[0] = kiln_dim_times(kiln_dim_ceil_div(rows_of(group), tile_rows), across);
    kernel->launch.block = BLOCK;
    kiln_kernel_finish(kernel, "plain_packed.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_plain_packed = {&kiln_plain_form, list, make};
