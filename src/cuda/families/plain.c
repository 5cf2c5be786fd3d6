/* Matmul, convolution and attention for every type, rank and layout, with no tiling: the tuner's
 * oracle, and the fallback where no faster family applies. */
#include "cuda/emit/family.h"

enum { BLOCK = 128, ATTENTION_LANES = 8 };

static void define_product_types(kiln_kernel *kernel, const kiln_node *node) {
    kiln_define_type(kernel, "Left", node->in[0]);
    kiln_define_type(kernel, "Right", node->in[1]);
    kiln_define_type(kernel, "Value", node->out[0]);
}

/* All batch axes as one, then the two of the matrix. */
static kiln_walk matrix_walk(const kiln_shape *shape) {
    kiln_walk walk = {shape};
    kiln_walk_add_range(&walk, 0, shape->rank - 2, 1);
    kiln_walk_add_range(&walk, shape->rank - 2, shape->rank - 1, 1);
    kiln_walk_add_range(&walk, shape->rank - 1, shape->rank, 1);
    return walk;
}

static void make_matmul(kiln_kernel *kernel, const kiln_node *node) {
    const kiln_shape *result = &node->out[0]->shape;
    int rank = result->rank;
    kiln_shape left = *result, right = *result;
    left.dim[rank - 1] = right.dim[rank - 2] = node->in[0]->shape.dim[rank - 1];
    define_product_types(kernel, node);
    kiln_define_size(kernel, "ROWS", result->dim[rank - 2]);
    kiln_define_size(kernel, "COLUMNS", result->dim[rank - 1]);
    kiln_define_size(kernel, "INNER", left.dim[rank - 1]);
    kiln_define_items(kernel, kiln_shape_product(kiln_group_dims(kernel->group), result, 0, rank),
                      BLOCK);
    kiln_walk walks[] = {matrix_walk(&left), matrix_walk(&right), matrix_walk(result)};
    kiln_emit_reader_over(kernel, "read_a", node->in[0], &walks[0]);
    kiln_emit_reader_over(kernel, "read_b", node->in[1], &walks[1]);
    kiln_emit_writer_over(kernel, "write", node->out[0], &walks[2]);
    kiln_kernel_finish(kernel, "plain_matmul.cu");
}

static void make_conv(kiln_kernel *kernel, const kiln_node *node) {
    const kiln_shape *filter = &node->in[1]->shape;
    define_product_types(kernel, node);
    kiln_define_window(kernel, &node->attrs.conv.window, 1, 1);
    kiln_define_size(kernel, "GROUP_FILTERS",
                     kiln_dim_floor_div(filter->dim[0], node->attrs.conv.groups));
    kiln_define_size(kernel, "GROUP_CHANNELS", filter->dim[1]);
    kiln_walk walks[] = {kiln_image_walk(node->in[0], 1), kiln_image_walk(node->in[1], 1),
                         kiln_image_walk(node->out[0], 1)};
    kiln_emit_reader_over(kernel, "read_a", node->in[0], &walks[0]);
    kiln_emit_reader_over(kernel, "read_b", node->in[1], &walks[1]);
    kiln_emit_writer_over(kernel, "write", node->out[0], &walks[2]);
    kiln_kernel_finish(kernel, "plain_conv.cu");
}

static void make_attention(kiln_kernel *kernel, const kiln_node *node) {
    const kiln_attention_attrs *attrs = &node->attrs.attention;
    const kiln_dim *q = node->in[0]->shape.dim, *v = node->in[2]->shape.dim;
    kiln_dim vectors = kiln_dim_ceil_div(v[3], ATTENTION_LANES);
    kiln_define_type(kernel, "Value", node->in[0]);
    kiln_define(kernel, "LANES", ATTENTION_LANES);
    kiln_define_size(kernel, "VECTORS", vectors);
    kiln_define_size(kernel, "HEADS", q[1]);
    kiln_define_size(kernel, "HEADS_PER_KEY", kiln_dim_div(q[1], v[1]));
    kiln_define_size(kernel, "QUERIES", q[2]);
    kiln_define_size(kernel, "KEYS", v[2]);
    kiln_define_size(kernel, "DEPTH", q[3]);
    kiln_define_number(kernel, "SCALE", node->in[0]->dtype, attrs->scale);
    kiln_define(kernel, "CAUSAL", attrs->causal);
    kiln_define_text(kernel, "CAUSAL_OFFSET",
                     attrs->causal ? kiln_kernel_size(kernel, attrs->causal_offset) : "0");
    kiln_define(kernel, "ZERO_MASKED_ROWS", attrs->zero_masked_rows);
    kiln_define(kernel, "ZERO_NAN_ROWS", attrs->zero_nan_rows);
    kiln_define(kernel, "HAS_BIAS", node->in_count > 3);
    kiln_define(kernel, "HAS_MASK", node->in_count > 4);
    kiln_define(kernel, "MASKED_SCORE", KILN_MASKED_SCORE);
    kiln_dim rows = kiln_dim_mul(kiln_dim_mul(q[0], q[1]), q[2]);
    kiln_define_items(kernel, kiln_dim_mul(rows, vectors), BLOCK);
    kiln_emit_reader(kernel, "read_q", node->in[0], 3, 1);
    kiln_emit_reader(kernel, "read_k", node->in[1], 3, 1);
    kiln_emit_reader(kernel, "read_v", node->in[2], 3, ATTENTION_LANES);
    if (node->in_count > 3) {
        kiln_define_type(kernel, "Bias", node->in[3]);
        kiln_emit_reader(kernel, "read_bias", node->in[3], 3, 1);
    }
    if (node->in_count > 4) kiln_emit_reader(kernel, "read_mask", node->in[4], 3, 1);
    kiln_emit_writer(kernel, "write", node->out[0], 3, ATTENTION_LANES);
    kiln_kernel_finish(kernel, "plain_attention.cu");
}

/* The multiplications behind one output; negative if the group is not this family's. */
static double terms_of(const kiln_group *group, const int64_t *symbols) {
    const kiln_node *node = group->anchor;
    if (kiln_group_is(group, KILN_OP_MATMUL))
        return (double)kiln_size_at(node->in[0]->shape.dim[node->in[0]->shape.rank - 1], symbols);
    if (kiln_group_is(group, KILN_OP_CONV)) {
        const kiln_shape *filter = &node->in[1]->shape;
        return (double)kiln_size_at(
            kiln_shape_product(kiln_group_dims(group), filter, 1, filter->rank), symbols);
    }
    if (!kiln_group_is(group, KILN_OP_ATTENTION)) return -1;
    const kiln_dim *k = node->in[1]->shape.dim;
    return (double)kiln_size_at(kiln_dim_mul(k[2], k[3]), symbols);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    double terms = terms_of(group, symbols);
    if (terms < 0) return;
    double outputs = kiln_elements_at(group->anchor->out[0], symbols);
    double us =
        terms * (0.05 + outputs / target->multiprocessors / target->costs.instructions_per_us);
    /* With no tiles, memory gives it half the rate. */
    us += kiln_group_traffic(group, symbols) / target->costs.bytes_per_us;
    kiln_offer_plain(target, group, symbols, 1, us, arena, offers);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (!kiln_is_plain(tactic) || terms_of(group, NULL) < 0) return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    switch (group->anchor->op) {
    case KILN_OP_MATMUL: make_matmul(kernel, group->anchor); break;
    case KILN_OP_CONV: make_conv(kernel, group->anchor); break;
    default: make_attention(kernel, group->anchor);
    }
    return true;
}

const kiln_cuda_family kiln_cuda_plain = {&kiln_plain_form, list, make};
