/* A 3x3 convolution of an image whose pixels were doubled reads only 2x2 of the old ones. So it is
 * four convolutions of the small image, one for each phase, with 2.25 times less arithmetic in all.
 */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

/* With fewer pixels the time goes to reading the weights, of which there will be more. */
enum { FEWEST_PIXELS = 512, LARGE_PRODUCT = 1 << 30 };

/* The image of which the value has each pixel twice along both axes, or NULL. */
static kiln_value *undoubled(kiln_builder *b, const kiln_value *value) {
    const kiln_node *reshape = kiln_solely_made_by(value, KILN_OP_RESHAPE);
    const kiln_node *repeat = reshape ? kiln_made_by(reshape->in[0], KILN_OP_BROADCAST) : NULL;
    if (!repeat || repeat->out[0]->shape.rank != 6) return NULL;
    const kiln_dim *from = repeat->in[0]->shape.dim, *to = repeat->out[0]->shape.dim;
    for (int axis = 0; axis < 6; axis++)
        if (axis == 3 || axis == 5 ? !kiln_dim_is(from[axis], 1) || !kiln_dim_is(to[axis], 2)
                                   : from[axis] != to[axis])
            return NULL;
    kiln_shape doubled = {4, {to[0], to[1], kiln_dim_times(to[2], 2), kiln_dim_times(to[4], 2)}};
    if (!kiln_shape_equal(&doubled, &value->shape)) return NULL;
    return kiln_reshape(b, repeat->in[0], &(kiln_shape){4, {to[0], to[1], to[2], to[4]}});
}

static bool is_large_and_keeps_size(const kiln_node *conv) {
    const kiln_window *window = &conv->attrs.conv.window;
    const kiln_value *x = conv->in[0], *weights = conv->in[1];
    if (window->rank != 2 || conv->attrs.conv.groups != 1 || !weights->constant ||
        !kiln_is_real(weights->dtype) || weights->dtype == KILN_FLOAT64)
        return false;
    double pixels = (double)kiln_dim_usual(x->shape.dim[0]);
    for (int i = 0; i < 2; i++) {
        if (window->size[i] != 3 || window->stride[i] != 1 || window->dilation[i] != 1 ||
            !kiln_dim_is(window->pad[i], 1) || window->out[i] != x->shape.dim[2 + i])
            return false;
        pixels *= (double)kiln_dim_usual(window->out[i]) / 2;
    }
    return pixels >= FEWEST_PIXELS &&
           pixels * (double)kiln_usual_count(&weights->shape) >= LARGE_PRODUCT;
}

/* Along each axis, phase 0 has the taps (0, 1 + 2) and phase 1 has (0 + 1, 2). */
static kiln_value *phase_weights(kiln_builder *b, const kiln_value *weights, int row, int column) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    int64_t filters = kiln_dim_usual(weights->shape.dim[0]),
            channels = kiln_dim_usual(weights->shape.dim[1]);
    size_t size = kiln_dtype_size(weights->dtype), count = (size_t)channels;
    float *taps = KILN_NEW(arena, float, 9 * count), *sums = KILN_NEW(arena, float, 4 * count);
    char *all = kiln_alloc(arena, (size_t)filters * 4 * count, size);
    for (size_t filter = 0; filter < (size_t)filters; filter++) {
        kiln_convert(KILN_FLOAT32, taps, weights->dtype,
                     (const char *)weights->constant->data + filter * 9 * count * size,
                     9 * channels);
        for (size_t i = 0; i < 4 * count; i++) sums[i] = 0;
        for (size_t tap = 0; tap < 9; tap++) {
            size_t to = 2 * (tap / 3 > (size_t)row) + (tap % 3 > (size_t)column);
            for (size_t c = 0; c < count; c++) sums[4 * c + to] += taps[9 * c + tap];
        }
        kiln_convert(weights->dtype, all + filter * 4 * count * size, KILN_FLOAT32, sums,
                     4 * channels);
    }
    kiln_value *merged =
        kiln_constant(b, &(kiln_tensor){weights->dtype, 4, {filters, channels, 2, 2}, all});
    kiln_arena_destroy(arena);
    return merged;
}

/* The sums of up to four weights must stay in range. */
static kiln_value *convolve_before_doubling(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = is_large_and_keeps_size(node) ? undoubled(b, node->in[0]) : NULL;
    if (!x || 4 * kiln_largest_magnitude(node->in[1]) > kiln_dtype_highest(x->dtype)) return NULL;
    const kiln_dim *size = x->shape.dim;
    kiln_dim one = kiln_size(b, 1);
    kiln_shape apart = {6, {size[0], node->out[0]->shape.dim[1], size[2], one, size[3], one}};
    kiln_value *rows[2], *columns[2];
    for (int row = 0; row < 2; row++) {
        for (int column = 0; column < 2; column++) {
            kiln_attrs attrs = node->attrs;
            attrs.conv.window = (kiln_window){2,
                                              {2, 2},
                                              {1, 1},
                                              {1, 1},
                                              {kiln_size(b, 1 - row), kiln_size(b, 1 - column)},
                                              {size[2], size[3]}};
            kiln_value *in[] = {x, phase_weights(b, node->in[1], row, column)};
            columns[column] = kiln_reshape(b, kiln_redo_as(b, node, &attrs, in), &apart);
        }
        rows[row] = kiln_concat(b, columns, 2, 5);
    }
    return kiln_reshape(b, kiln_concat(b, rows, 2, 3), &node->out[0]->shape);
}

/* Whether the value only rearranges the pixels of convolutions' results, which have that rank. */
static bool is_interleaved(const kiln_value *value, int rank) {
    const kiln_node *node = kiln_is_sole(value) ? value->producer : NULL;
    if (!node) return false;
    if (node->op == KILN_OP_RESHAPE)
        return node->in[0]->shape.rank >= rank &&
               node->in[0]->shape.dim[0] == value->shape.dim[0] &&
               node->in[0]->shape.dim[1] == value->shape.dim[1] &&
               is_interleaved(node->in[0], rank);
    if (node->op == KILN_OP_CONCAT)
        return node->in_count == 2 && node->attrs.concat.axis >= 2 &&
               is_interleaved(node->in[0], rank) && is_interleaved(node->in[1], rank);
    const kiln_node *anchor = kiln_anchor_of(value, false);
    return anchor && anchor->op == KILN_OP_CONV && value->shape.rank == rank;
}

static kiln_value *apply_to_phases(kiln_builder *b, const kiln_node *node, kiln_value *value) {
    const kiln_node *move = value->producer;
    if (move->op != KILN_OP_RESHAPE && move->op != KILN_OP_CONCAT)
        return kiln_redo_over(b, node, value);
    kiln_value *in[2];
    for (size_t i = 0; i < move->in_count; i++) in[i] = apply_to_phases(b, node, move->in[i]);
    return kiln_redo(b, move, in);
}

/* A bias or an activation joins the epilogue of each phase. */
static kiln_value *compute_before_interleaving(kiln_builder *b, const kiln_node *node) {
    const kiln_node *reshape = kiln_made_by(node->in[0], KILN_OP_RESHAPE);
    int rank = node->out[0]->shape.rank;
    if (rank != 4 || !reshape || !kiln_made_by(reshape->in[0], KILN_OP_CONCAT) ||
        !kiln_same_shape(node->in[0], node->out[0]) || !is_interleaved(node->in[0], rank))
        return NULL;
    for (size_t i = 1; i < node->in_count; i++)
        if (!node->in[i]->constant || !kiln_dim_is(node->in[i]->shape.dim[2], 1) ||
            !kiln_dim_is(node->in[i]->shape.dim[3], 1))
            return NULL;
    return apply_to_phases(b, node, node->in[0]);
}

const kiln_rule kiln_upsampling_rules[] = {
    {"convolve-before-doubling", KILN_OP_CONV, convolve_before_doubling, KILN_RULE_REGROUPS},
    {"unary-before-interleaving", KILN_OP_UNARY, compute_before_interleaving},
    {"binary-before-interleaving", KILN_OP_BINARY, compute_before_interleaving},
    {0}};
