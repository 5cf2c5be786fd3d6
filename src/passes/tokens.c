/* Turns the pointwise convolution that makes an image into tokens into a matmul. */
#include "passes/match.h"
#include "passes/rule.h"

#include <string.h>

/* The image whose pixels are the value's rows, or NULL. */
static kiln_value *image_under(const kiln_node *view) {
    static const int channels_last[2][4] = {{0, 2, 1}, {0, 2, 3, 1}};
    const kiln_node *inner = kiln_is_sole(view->in[0]) ? view->in[0]->producer : NULL;
    if (!inner || view->out[0]->shape.rank != 3 ||
        inner->op != (view->op == KILN_OP_RESHAPE ? KILN_OP_TRANSPOSE : KILN_OP_RESHAPE))
        return NULL;
    const kiln_node *transpose = view->op == KILN_OP_TRANSPOSE ? view : inner;
    const kiln_dim *rows = view->out[0]->shape.dim;
    kiln_value *image = inner->in[0];
    int rank = transpose->out[0]->shape.rank;
    return image->shape.rank == 4 && image->shape.dim[0] == rows[0] &&
                   image->shape.dim[1] == rows[2] &&
                   !memcmp(transpose->attrs.transpose.from, channels_last[rank - 3],
                           (size_t)rank * sizeof(int))
               ? image
               : NULL;
}

/* Where a pointwise convolution starts a transformer's stream, a matmul can serve its first norm.
 */
static kiln_value *tokens_from_matmul(kiln_builder *b, const kiln_node *node) {
    const kiln_value *image = kiln_is_sole(node->out[0]) ? NULL : image_under(node);
    const kiln_node *bias =
        image && kiln_is_sole(image) ? kiln_made_by_binary(image, KILN_ADD) : NULL;
    const kiln_node *conv = bias ? kiln_solely_made_by(bias->in[0], KILN_OP_CONV) : NULL;
    if (!conv || !conv->in[1]->constant || !kiln_is_sole(conv->in[1]) ||
        !kiln_is_real(image->dtype) || conv->attrs.conv.groups != 1 || !bias->in[1]->constant ||
        !kiln_same_shape(conv->out[0], image))
        return NULL;
    const kiln_dim *size = conv->in[0]->shape.dim;
    for (int i = 0; i < 2; i++)
        if (!kiln_window_passes_through(&conv->attrs.conv.window, i, size[2 + i])) return NULL;
    kiln_value *offset = kiln_transpose(b, bias->in[1], (int[]){0, 2, 3, 1});
    kiln_shape pixels = {4, {size[0], size[2], size[3], image->shape.dim[1]}};
    if (!(offset = kiln_reshape_operand(b, offset, &pixels, &node->out[0]->shape, 0))) return NULL;
    kiln_value *in[2], *sums;
    in[0] = kiln_reshape(b, conv->in[0],
                         &(kiln_shape){3, {size[0], size[1], node->out[0]->shape.dim[1]}});
    in[0] = kiln_swap_axes(b, in[0], 1, 2);
    in[1] =
        kiln_reshape(b, conv->in[1], &(kiln_shape){3, {kiln_size(b, 1), pixels.dim[3], size[1]}});
    in[1] = kiln_swap_axes(b, in[1], 1, 2);
    kiln_add_node(b, KILN_OP_MATMUL, &(kiln_attrs){.matmul.tf32 = conv->attrs.conv.tf32}, in, 2,
                  &sums);
    return kiln_redo(b, bias, (kiln_value *[]){sums, offset});
}

const kiln_rule kiln_token_rules[] = {
    {"reshaped-tokens-from-matmul", KILN_OP_RESHAPE, tokens_from_matmul},
    {"transposed-tokens-from-matmul", KILN_OP_TRANSPOSE, tokens_from_matmul},
    {0}};
