/* Keeps tensors in 8 bits from the kernel that makes them to the one that uses them. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/quantized.h"

enum { MOST_PARTS = 64 };

size_t kiln_picked_operands(const kiln_node *node) {
    if (node->op == KILN_OP_POOL) return node->attrs.pool.combine == KILN_COMBINE_MAX;
    if (node->op == KILN_OP_GATHER) return 1;
    return kiln_op_is_movement(node->op) && node->in_count <= MOST_PARTS ? node->in_count : 0;
}

bool kiln_keeps_last_axis(const kiln_node *pick) {
    const kiln_shape *from = &pick->in[0]->shape, *to = &pick->out[0]->shape;
    int last = to->rank - 1;
    if (last < 0 || !from->rank || from->dim[from->rank - 1] != to->dim[last]) return false;
    switch (pick->op) {
    case KILN_OP_RESHAPE: return true;
    case KILN_OP_TRANSPOSE: return pick->attrs.transpose.from[last] == last;
    case KILN_OP_SLICE: return pick->attrs.slice.step[last] == 1;
    case KILN_OP_CONCAT: return pick->attrs.concat.axis != last;
    default: return false;
    }
}

/* A quantize or dequantize with one positive scale and one zero point. */
typedef struct {
    double scale, zero;
    kiln_dtype dtype;
} grid;

static bool has_one_grid(const kiln_node *node, grid *g) {
    if (!node) return false;
    g->dtype = node->in[2]->dtype;
    return kiln_value_is_uniform(node->in[1], &g->scale) && g->scale > 0 &&
           kiln_value_is_uniform(node->in[2], &g->zero);
}

static bool is_on_grid(const kiln_node *node, grid g) {
    grid own;
    return has_one_grid(node, &own) && own.scale == g.scale && own.zero == g.zero &&
           own.dtype == g.dtype;
}

static kiln_value *redo_on_grid(kiln_builder *b, const kiln_node *node, kiln_value *x, grid g) {
    kiln_shape ones = {x->shape.rank};
    for (int axis = 0; axis < ones.rank; axis++) ones.dim[axis] = kiln_size(b, 1);
    kiln_value *in[3] = {x, kiln_reshape(b, kiln_scalar(b, KILN_FLOAT32, g.scale), &ones)};
    in[2] = kiln_reshape(b, kiln_scalar(b, g.dtype, g.zero), &ones);
    return kiln_redo(b, node, in);
}

static bool varies_only_by_column(const kiln_node *node) {
    for (int i = 1; i <= 2; i++)
        for (int axis = 0; axis < node->in[i]->shape.rank - 1; axis++)
            if (!kiln_dim_is(node->in[i]->shape.dim[axis], 1)) return false;
    return kiln_same_shape(node->in[0], node->out[0]);
}

static kiln_value *redo_by_column(kiln_builder *b, const kiln_node *node, kiln_value *x) {
    kiln_value *in[3] = {x};
    for (int i = 1; i <= 2; i++) {
        kiln_shape row = {x->shape.rank};
        for (int axis = 0; axis < row.rank - 1; axis++) row.dim[axis] = kiln_size(b, 1);
        row.dim[row.rank - 1] = kiln_element_count(b, node->in[i]);
        in[i] = kiln_reshape(b, node->in[i], &row);
    }
    return kiln_redo(b, node, in);
}

/* Picking does no arithmetic, and a positive scale keeps the order that a maximum goes by. */
static kiln_value *quantize_before_picking(kiln_builder *b, const kiln_node *node) {
    const kiln_node *pick = node->in[0]->producer;
    if (!pick || !kiln_picked_operands(pick) || pick->in[0]->constant) return NULL;
    grid g;
    bool by_column = !has_one_grid(node, &g);
    if (by_column && !(kiln_keeps_last_axis(pick) && varies_only_by_column(node))) return NULL;
    bool is_free = pick->op == KILN_OP_RESHAPE || pick->op == KILN_OP_TRANSPOSE ||
                   pick->op == KILN_OP_SLICE || pick->op == KILN_OP_BROADCAST;
    if (!is_free && !kiln_is_sole(node->in[0])) return NULL;
    kiln_value *in[MOST_PARTS];
    for (size_t i = 0; i < pick->in_count; i++)
        in[i] = i >= kiln_picked_operands(pick) ? pick->in[i]
                : by_column                     ? redo_by_column(b, node, pick->in[i])
                                                : redo_on_grid(b, node, pick->in[i], g);
    return kiln_redo(b, pick, in);
}

/* Likewise, if every part is on one grid; a fill of 0 is its zero point. */
static kiln_value *pick_before_dequantize(kiln_builder *b, const kiln_node *node) {
    size_t picked = kiln_picked_operands(node);
    const kiln_node *first = picked ? kiln_made_by(node->in[0], KILN_OP_DEQUANTIZE) : NULL;
    grid g;
    if (!has_one_grid(first, &g) || kiln_dtype_size(g.dtype) != 1 ||
        kiln_under_optional_pair(node->in[0]))
        return NULL;
    kiln_value *in[MOST_PARTS];
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_node *dequantize = kiln_made_by(node->in[i], KILN_OP_DEQUANTIZE);
        if (i >= picked)
            in[i] = node->in[i];
        else if (is_on_grid(dequantize, g))
            in[i] = dequantize->in[0];
        else if (node->op == KILN_OP_PAD && kiln_is_number(node->in[i], 0))
            in[i] = kiln_scalar(b, g.dtype, g.zero);
        else
            return NULL;
    }
    return redo_on_grid(b, first, kiln_redo(b, node, in), g);
}

/* Weights with a scale for each channel, which a Gemm transposes or a 1-D convolution reshapes.
 * Scales and zero points move with their weights. */
static kiln_value *view_weights_before_dequantize(kiln_builder *b, const kiln_node *node) {
    const kiln_node *dequantize = kiln_made_by(node->in[0], KILN_OP_DEQUANTIZE);
    if (!dequantize || !dequantize->in[0]->constant) return NULL;
    kiln_value *in[3];
    for (int i = 0; i < 3; i++) {
        in[i] = node->op == KILN_OP_TRANSPOSE
                    ? kiln_redo_over(b, node, dequantize->in[i])
                    : kiln_reshape_operand(b, dequantize->in[i], &node->in[0]->shape,
                                           &node->out[0]->shape, 0);
        if (!in[i]) return NULL;
    }
    return kiln_redo(b, dequantize, in);
}

/* The floats between the two must tell every point of the grid from its neighbours. */
static kiln_value *requantize_on_same_grid(kiln_builder *b, const kiln_node *node) {
    (void)b;
    const kiln_node *dequantize = kiln_made_by(node->in[0], KILN_OP_DEQUANTIZE);
    grid g;
    if (!has_one_grid(node, &g) || !is_on_grid(dequantize, g)) return NULL;
    kiln_dtype real = node->in[0]->dtype;
    double widest = g.scale * (kiln_dtype_highest(g.dtype) - kiln_dtype_lowest(g.dtype));
    bool is_lossless = kiln_dtype_size(real) > kiln_dtype_size(g.dtype) &&
                       g.scale >= (real == KILN_FLOAT16 ? 0x1p-22 : 0x1p-126) &&
                       widest <= kiln_dtype_highest(real);
    return is_lossless ? dequantize->in[0] : NULL;
}

/* INT8 from -128 is UINT8 from 0, and UINT8 about 128 is INT8 about 0. With no zero point, a
 * convolution can pad as usual. */
static kiln_value *remove_zero_point(kiln_builder *b, const kiln_node *node) {
    const kiln_node *quantize = kiln_made_by(node->in[0], KILN_OP_QUANTIZE);
    grid g;
    if (!has_one_grid(node, &g) || !is_on_grid(quantize, g)) return NULL;
    if (g.dtype == KILN_INT8 && g.zero == -128)
        g = (grid){g.scale, 0, KILN_UINT8};
    else if (g.dtype == KILN_UINT8 && g.zero == 128)
        g = (grid){g.scale, 0, KILN_INT8};
    else
        return NULL;
    return redo_on_grid(b, node, redo_on_grid(b, quantize, quantize->in[0], g), g);
}

const kiln_rule kiln_zero_point_rules[] = {
    {"remove-zero-point", KILN_OP_DEQUANTIZE, remove_zero_point}, {0}};

const kiln_rule kiln_quantize_motion_rules[] = {
    {"requantize-on-same-grid", KILN_OP_QUANTIZE, requantize_on_same_grid},
    {"quantize-before-picking", KILN_OP_QUANTIZE, quantize_before_picking},
    {"reshape-weights-before-dequantize", KILN_OP_RESHAPE, view_weights_before_dequantize},
    {"transpose-weights-before-dequantize", KILN_OP_TRANSPOSE, view_weights_before_dequantize},
    {"reshape-before-dequantize", KILN_OP_RESHAPE, pick_before_dequantize},
    {"transpose-before-dequantize", KILN_OP_TRANSPOSE, pick_before_dequantize},
    {"slice-before-dequantize", KILN_OP_SLICE, pick_before_dequantize},
    {"pad-before-dequantize", KILN_OP_PAD, pick_before_dequantize},
    {"concat-before-dequantize", KILN_OP_CONCAT, pick_before_dequantize},
    {"gather-before-dequantize", KILN_OP_GATHER, pick_before_dequantize},
    {"pool-before-dequantize", KILN_OP_POOL, pick_before_dequantize},
    {0}};
