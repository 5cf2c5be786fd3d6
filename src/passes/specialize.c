#include "passes/match.h"
#include "passes/passes.h"
#include "passes/quantized.h"

/* Larger constants stay behind their casts and transposes, which packing carries out. */
enum { LARGEST_NEW_CONSTANT = 1 << 20, MOST_IMAGE_CHANNELS = 4, FEW_FILTERS = 8 };

static bool cuts_patches(const kiln_node *conv) {
    const kiln_window *window = &conv->attrs.conv.window;
    const kiln_shape *image = &conv->in[0]->shape;
    if (window->rank != 2 || conv->attrs.conv.groups != 1 || !kiln_is_real(conv->in[0]->dtype) ||
        kiln_dim_highest(image->dim[1]) > MOST_IMAGE_CHANNELS)
        return false;
    for (int i = 0; i < 2; i++)
        if (window->size[i] < 2 || window->size[i] != window->stride[i] ||
            window->dilation[i] != 1 || !kiln_dim_is(window->pad[i], 0) ||
            window->out[i] != kiln_dim_floor_div(image->dim[2 + i], window->size[i]))
            return false;
    return true;
}

/* Patches that do not overlap are rows of a matrix, which a few channels at a time are not. The
 * terms of each sum are the same, with no zeros among them. */
static kiln_value *patches_as_rows(kiln_builder *b, const kiln_node *node) {
    if (!cuts_patches(node)) return NULL;
    const kiln_window *window = &node->attrs.conv.window;
    kiln_value *x = node->in[0], *w = node->in[1];
    kiln_dim batch = x->shape.dim[0], filters = w->shape.dim[0], one = kiln_size(b, 1);
    kiln_dim depth = kiln_shape_product(b->graph->dims, &w->shape, 1, 4);
    for (int i = 0; i < 2; i++)
        x = kiln_slice(b, x, 2 + i, kiln_size(b, 0),
                       kiln_dim_times(window->out[i], window->size[i]), 1);
    kiln_shape grid = {
        6,
        {batch, x->shape.dim[1], window->out[0], w->shape.dim[2], window->out[1], w->shape.dim[3]}};
    x = kiln_transpose(b, kiln_reshape(b, x, &grid), (int[]){0, 2, 4, 1, 3, 5});

    kiln_value *in[2], *y;
    in[0] = kiln_reshape(
        b, x, &(kiln_shape){3, {batch, kiln_dim_mul(window->out[0], window->out[1]), depth}});
    in[1] = kiln_swap_axes(b, kiln_reshape(b, w, &(kiln_shape){3, {one, filters, depth}}), 1, 2);
    kiln_add_node(b, KILN_OP_MATMUL, &(kiln_attrs){.matmul.tf32 = node->attrs.conv.tf32}, in, 2,
                  &y);
    return kiln_reshape(b, kiln_swap_axes(b, y, 1, 2), &node->out[0]->shape);
}

/* A few filters on one channel would leave most of a vector idle, so each gets a copy of it. */
static kiln_value *repeat_channels(kiln_builder *b, const kiln_node *node) {
    const kiln_shape *filters = &node->in[1]->shape;
    kiln_conv_attrs attrs = node->attrs.conv;
    int64_t count = kiln_dim_usual(filters->dim[0]), each = count / attrs.groups;
    if (attrs.groups == 1 || each < 2 || each > FEW_FILTERS || !node->in[1]->constant ||
        !kiln_dim_is(filters->dim[1], 1) || !kiln_is_real(node->in[0]->dtype))
        return NULL;
    int64_t *sources = KILN_NEW(kiln_scratch(), int64_t, (size_t)count);
    for (int64_t i = 0; i < count; i++) sources[i] = i / each;
    kiln_value *indices = kiln_constant(b, &(kiln_tensor){KILN_INT64, 1, {count}, sources});
    attrs.groups = count;
    return kiln_conv(b, kiln_gather(b, node->in[0], indices, 1), node->in[1], &attrs);
}

/* Attention takes a bias of its own type too, which is half the bytes of a widened one. */
static kiln_value *bias_as_computed(kiln_builder *b, const kiln_node *node) {
    const kiln_node *cast = node->in_count > 3 ? kiln_made_by(node->in[3], KILN_OP_CAST) : NULL;
    if (!cast || cast->in[0]->dtype != node->in[0]->dtype) return NULL;
    kiln_value *in[5] = {node->in[0], node->in[1], node->in[2], cast->in[0]};
    if (node->in_count > 4) in[4] = node->in[4];
    return kiln_redo(b, node, in);
}

static const kiln_rule vector_rules[] = {{"repeat-channels", KILN_OP_CONV, repeat_channels}, {0}};
static const kiln_rule tensor_core_rules[] = {
    {"patches-as-rows", KILN_OP_CONV, patches_as_rows},
    {"bias-as-computed", KILN_OP_ATTENTION, bias_as_computed},
    {0}};

void kiln_specialize(kiln_graph *graph, const kiln_target *target, const kiln_config *config) {
    static const kiln_rule *const for_tensor_cores[] = {tensor_core_rules,
                                                        kiln_shortcut_rules,
                                                        kiln_view_rules,
                                                        kiln_hoist_rules,
                                                        kiln_concat_rules,
                                                        kiln_upsampling_rules,
                                                        NULL};
    static const kiln_rule *const for_vectors[] = {vector_rules, NULL};
    kiln_graph_prune(graph);
    kiln_use_eight_bits(graph, target, config);
    graph->fold_limit = LARGEST_NEW_CONSTANT;
    kiln_apply_rules(
        graph, kiln_target_has(target, KILN_HAS_TENSOR_CORES) ? for_tensor_cores : for_vectors,
        config);
    /* Hoisting would undo these. */
    if (kiln_target_has(target, KILN_HAS_WGMMA))
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_image_norm_rules, NULL}, config);
    if (kiln_target_has(target, KILN_HAS_GENERATED_KERNELS))
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_modulation_rules, NULL}, config);
    if (!kiln_target_has(target, KILN_HAS_NARROW_FLOATS))
        kiln_widen(graph, kiln_target_has(target, KILN_HAS_BF16) ? KILN_WIDEN_BUT_BF16_LAYERS
                                                                 : KILN_WIDEN_ALL);
    if (kiln_target_has(target, KILN_HAS_TENSOR_CORES)) kiln_expand_for_many_rows(graph);
    kiln_find_sensitivity(graph);
}
