#include "passes/match.h"
#include "passes/passes.h"
#include "passes/quantized.h"

/* Larger constants stay behind their casts and transposes, which packing carries out. */
enum { LARGEST_NEW_CONSTANT = 1 << 20, MOST_IMAGE_CHANNELS = 4 };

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

/* Patches that do not overlap are rows of a matrix, which a few channels at a time are not. */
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

static const kiln_rule cuda_rules[] = {{"patches-as-rows", KILN_OP_CONV, patches_as_rows}, {0}};

void kiln_specialize(kiln_graph *graph, const kiln_device *device) {
    static const kiln_rule *const for_cuda[] = {cuda_rules, kiln_view_rules, kiln_hoist_rules,
                                                NULL};
    kiln_graph_prune(graph);
    kiln_use_eight_bits(graph, device);
    graph->fold_limit = LARGEST_NEW_CONSTANT;
    if (device->is_cuda)
        kiln_apply_rules(graph, for_cuda, NULL);
    else
        kiln_widen(graph, device->has_bf16 ? KILN_WIDEN_BUT_BF16_LAYERS : KILN_WIDEN_ALL);
}
