/* Shortens chains of reshapes, transposes, slices and concats. These do no arithmetic, so each rule
 * holds for any elements; its precondition is on shapes alone. */
#include "passes/match.h"
#include "passes/rule.h"

enum { MOST_PARTS_SEARCHED = 256 };

static kiln_value *merge_reshapes(kiln_builder *b, const kiln_node *node) {
    const kiln_node *inner = kiln_made_by(node->in[0], KILN_OP_RESHAPE);
    return inner ? kiln_reshape(b, inner->in[0], &node->out[0]->shape) : NULL;
}

static kiln_value *merge_transposes(kiln_builder *b, const kiln_node *node) {
    const kiln_node *inner = kiln_made_by(node->in[0], KILN_OP_TRANSPOSE);
    if (!inner) return NULL;
    int from[KILN_MAX_RANK];
    for (int axis = 0; axis < node->out[0]->shape.rank; axis++)
        from[axis] = inner->attrs.transpose.from[node->attrs.transpose.from[axis]];
    return kiln_transpose(b, inner->in[0], from);
}

static kiln_value *transpose_of_unit_axes(kiln_builder *b, const kiln_node *node) {
    const kiln_shape *shape = &node->out[0]->shape;
    for (int axis = 0, previous = -1; axis < shape->rank; axis++) {
        if (kiln_dim_is(shape->dim[axis], 1)) continue;
        if (node->attrs.transpose.from[axis] < previous) return NULL;
        previous = node->attrs.transpose.from[axis];
    }
    return kiln_reshape(b, node->in[0], shape);
}

/* For a `fine` shape that only splits the axes of `coarse`: which coarse axis holds each fine one,
 * or -1 for a size of 1 that it lacks. */
static bool find_holders(kiln_builder *b, const kiln_shape *fine, const kiln_shape *coarse,
                         int *holder) {
    kiln_axis_runs runs;
    if (!kiln_pair_axes(b, fine, coarse, &runs)) return false;
    for (int run = 0; run < runs.count; run++) {
        int width = runs.to[run + 1] - runs.to[run];
        if (width > 1) return false;
        for (int axis = runs.from[run]; axis < runs.from[run + 1]; axis++)
            holder[axis] = width ? runs.to[run] : -1;
    }
    return true;
}

/* For transpose(reshape(x)), where the reshape only merges axes: a transpose of x that has the same
 * elements in the same order. */
static kiln_value *transpose_before_merging(kiln_builder *b, const kiln_node *transpose,
                                            const kiln_node *reshape) {
    kiln_value *x = reshape->in[0];
    const kiln_shape *coarse = &reshape->out[0]->shape;
    int holder[KILN_MAX_RANK], from[KILN_MAX_RANK], count = 0;
    if (!find_holders(b, &x->shape, coarse, holder)) return NULL;
    for (int place = -1; place < coarse->rank; place++)
        for (int axis = 0; axis < x->shape.rank; axis++)
            if (holder[axis] == (place < 0 ? -1 : transpose->attrs.transpose.from[place]))
                from[count++] = axis;
    return kiln_transpose(b, x, from);
}

/* For reshape(transpose(x)), where the reshape only splits axes: the same as transpose(reshape(x)),
 * with x given apart. */
static kiln_value *split_before_transposing(kiln_builder *b, const kiln_node *reshape,
                                            const kiln_node *transpose, kiln_value *x) {
    const kiln_shape *fine = &reshape->out[0]->shape, *coarse = &transpose->out[0]->shape;
    int holder[KILN_MAX_RANK], from[KILN_MAX_RANK];
    if (!find_holders(b, fine, coarse, holder)) return NULL;
    kiln_shape split = {0};
    for (int source = -1; source < coarse->rank; source++)
        for (int axis = 0; axis < fine->rank; axis++)
            if ((holder[axis] < 0 ? -1 : transpose->attrs.transpose.from[holder[axis]]) == source) {
                from[axis] = split.rank;
                split.dim[split.rank++] = fine->dim[axis];
            }
    return kiln_transpose(b, kiln_reshape(b, x, &split), from);
}

static kiln_value *join_reshapes_across_transpose(kiln_builder *b, const kiln_node *node) {
    const kiln_node *transpose = kiln_solely_made_by(node->in[0], KILN_OP_TRANSPOSE);
    const kiln_node *inner = transpose ? kiln_made_by(transpose->in[0], KILN_OP_RESHAPE) : NULL;
    if (!inner) return NULL;
    kiln_value *moved = transpose_before_merging(b, transpose, inner);
    if (moved) return kiln_reshape(b, moved, &node->out[0]->shape);
    return split_before_transposing(b, node, transpose, inner->in[0]);
}

static kiln_value *join_transposes_across_reshape(kiln_builder *b, const kiln_node *node) {
    const kiln_node *reshape = kiln_solely_made_by(node->in[0], KILN_OP_RESHAPE);
    const kiln_node *inner = reshape ? kiln_made_by(reshape->in[0], KILN_OP_TRANSPOSE) : NULL;
    if (!inner) return NULL;
    kiln_value *moved = transpose_before_merging(b, node, reshape);
    if (moved) return kiln_reshape(b, moved, &node->out[0]->shape);
    moved = split_before_transposing(b, reshape, inner, inner->in[0]);
    return moved ? kiln_redo_over(b, node, moved) : NULL;
}

static kiln_value *merge_slices(kiln_builder *b, const kiln_node *node) {
    const kiln_node *inner = kiln_made_by(node->in[0], KILN_OP_SLICE);
    if (!inner) return NULL;
    kiln_attrs attrs = node->attrs;
    for (int axis = 0; axis < attrs.slice.shape.rank; axis++) {
        int64_t step = inner->attrs.slice.step[axis];
        if (__builtin_mul_overflow(step, attrs.slice.step[axis], &attrs.slice.step[axis]))
            return NULL;
        attrs.slice.start[axis] = kiln_dim_add(inner->attrs.slice.start[axis],
                                               kiln_dim_times(attrs.slice.start[axis], step));
    }
    return kiln_redo_as(b, node, &attrs, inner->in);
}

static kiln_value *slice_of_one_part(kiln_builder *b, const kiln_node *node) {
    const kiln_node *concat = kiln_made_by(node->in[0], KILN_OP_CONCAT);
    if (!concat || concat->in_count > MOST_PARTS_SEARCHED) return NULL;
    int axis = concat->attrs.concat.axis;
    kiln_attrs attrs = node->attrs;
    kiln_dim *start = &attrs.slice.start[axis], count = attrs.slice.shape.dim[axis];
    if (attrs.slice.step[axis] != 1) return NULL;
    for (size_t i = 0; i < concat->in_count && kiln_dim_lowest(*start) >= 0; i++) {
        kiln_dim length = concat->in[i]->shape.dim[axis];
        if (kiln_dim_is_at_most(kiln_dim_add(*start, count), length))
            return kiln_redo_as(b, node, &attrs, &concat->in[i]);
        *start = kiln_dim_sub(*start, length);
    }
    return NULL;
}

/* One slice for two of one value that follow each other along `axis`, or NULL. */
static kiln_value *join_slices(kiln_builder *b, const kiln_value *first, const kiln_value *second,
                               int axis) {
    const kiln_node *x = kiln_made_by(first, KILN_OP_SLICE);
    const kiln_node *y = kiln_made_by(second, KILN_OP_SLICE);
    if (!x || !y || x->in[0] != y->in[0] || x->attrs.slice.step[axis] != 1) return NULL;
    for (int i = 0; i < first->shape.rank; i++) {
        kiln_dim expected = x->attrs.slice.start[i];
        if (i == axis) expected = kiln_dim_add(expected, first->shape.dim[i]);
        if (y->attrs.slice.start[i] != expected || y->attrs.slice.step[i] != x->attrs.slice.step[i])
            return NULL;
    }
    kiln_attrs attrs = x->attrs;
    attrs.slice.shape.dim[axis] = kiln_dim_add(first->shape.dim[axis], second->shape.dim[axis]);
    return kiln_redo_as(b, x, &attrs, x->in);
}

/* Takes in the parts of inner concats, and mends what a split cut apart. */
static kiln_value *flatten_concat(kiln_builder *b, const kiln_node *node) {
    int axis = node->attrs.concat.axis;
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_values parts = {0};
    bool changed = false;
    for (size_t i = 0; i < node->in_count; i++) {
        kiln_value *part = node->in[i], *joined = NULL;
        const kiln_node *inner = kiln_solely_made_by(part, KILN_OP_CONCAT);
        if (inner && inner->attrs.concat.axis == axis && inner->in_count <= MOST_PARTS_SEARCHED) {
            for (size_t j = 0; j < inner->in_count; j++) KILN_PUSH(arena, &parts, inner->in[j]);
            changed = true;
        } else if (i && (joined = join_slices(b, parts.items[parts.count - 1], part, axis))) {
            parts.items[parts.count - 1] = joined;
            changed = true;
        } else {
            KILN_PUSH(arena, &parts, part);
        }
    }
    kiln_value *result = changed ? kiln_concat(b, parts.items, parts.count, axis) : NULL;
    kiln_arena_destroy(arena);
    return result;
}

/* Exporters flatten the rows before a Gemm and restore them after its bias. */
static kiln_value *keep_leading_axes(kiln_builder *b, const kiln_node *node) {
    const kiln_value *x = node->in[0];
    const kiln_node *bias = kiln_is_sole(x) ? kiln_made_by_binary(x, KILN_ADD) : NULL;
    const kiln_node *matmul = kiln_solely_made_by(bias ? bias->in[0] : x, KILN_OP_MATMUL);
    if (!matmul || !matmul->in[1]->constant || (bias && !bias->in[1]->constant)) return NULL;

    const kiln_node *flatten = kiln_made_by(matmul->in[0], KILN_OP_RESHAPE);
    const kiln_shape *weights = &matmul->in[1]->shape;
    kiln_shape rows = node->out[0]->shape, matrix = {2};
    matrix.dim[0] = weights->dim[weights->rank - 2];
    matrix.dim[1] = weights->dim[weights->rank - 1];
    if (!flatten || rows.rank < 2 || rows.dim[rows.rank - 1] != matrix.dim[1] ||
        kiln_usual_count(weights) != kiln_usual_count(&matrix) || !kiln_usual_count(&matrix) ||
        !kiln_same_shape(matmul->out[0], x))
        return NULL;

    kiln_value *offset = NULL;
    if (bias && !(offset = kiln_reshape_operand(b, bias->in[1], &x->shape, &rows, 0))) return NULL;
    kiln_shape stacked = {rows.rank};
    for (int axis = 0; axis < rows.rank; axis++)
        stacked.dim[axis] =
            axis < rows.rank - 2 ? kiln_size(b, 1) : matrix.dim[axis - rows.rank + 2];
    rows.dim[rows.rank - 1] = matrix.dim[0];
    kiln_value *in[2] = {kiln_reshape(b, flatten->in[0], &rows)};
    in[1] = kiln_reshape(b, matmul->in[1], &stacked);
    kiln_value *product = kiln_redo(b, matmul, in);
    return bias ? kiln_redo(b, bias, (kiln_value *[]){product, offset}) : product;
}

static kiln_value *keep_packed_axes(kiln_builder *b, const kiln_node *node) {
    const kiln_value *x = node->in[0];
    const kiln_node *bias = kiln_is_sole(x) ? kiln_made_by_binary(x, KILN_ADD) : NULL;
    const kiln_node *packed = kiln_solely_made_by(bias ? bias->in[0] : x, KILN_OP_PACKED_MATMUL);
    const kiln_node *flatten = packed ? kiln_made_by(packed->in[0], KILN_OP_RESHAPE) : NULL;
    kiln_shape rows = node->out[0]->shape;
    int last = x->shape.rank - 1;
    if (!flatten || (bias && !bias->in[1]->constant) || !kiln_same_shape(packed->out[0], x) ||
        !rows.rank || rows.dim[rows.rank - 1] != x->shape.dim[last] ||
        kiln_dim_is(x->shape.dim[last], 0))
        return NULL;
    kiln_value *offset = NULL;
    if (bias && !(offset = kiln_reshape_operand(b, bias->in[1], &x->shape, &rows, 0))) return NULL;
    rows.dim[rows.rank - 1] = packed->in[0]->shape.dim[last];
    kiln_value *product = kiln_redo_over(b, packed, kiln_reshape(b, flatten->in[0], &rows));
    return bias ? kiln_redo(b, bias, (kiln_value *[]){product, offset}) : product;
}

const kiln_rule kiln_view_rules[] = {
    {"merge-reshapes", KILN_OP_RESHAPE, merge_reshapes},
    {"join-reshapes-across-transpose", KILN_OP_RESHAPE, join_reshapes_across_transpose},
    {"keep-leading-axes", KILN_OP_RESHAPE, keep_leading_axes},
    {"keep-packed-axes", KILN_OP_RESHAPE, keep_packed_axes},
    {"merge-transposes", KILN_OP_TRANSPOSE, merge_transposes},
    {"transpose-of-unit-axes", KILN_OP_TRANSPOSE, transpose_of_unit_axes},
    {"join-transposes-across-reshape", KILN_OP_TRANSPOSE, join_transposes_across_reshape},
    {"merge-slices", KILN_OP_SLICE, merge_slices},
    {"slice-of-one-part", KILN_OP_SLICE, slice_of_one_part},
    {"flatten-concat", KILN_OP_CONCAT, flatten_concat},
    {0}};
