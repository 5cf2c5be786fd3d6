#include "schedule/view.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

bool kiln_op_is_view(kiln_op op) {
    return op == KILN_OP_RESHAPE || op == KILN_OP_TRANSPOSE || op == KILN_OP_BROADCAST ||
           op == KILN_OP_SLICE;
}

double kiln_usual_elements(const kiln_value *value) {
    double count = 1;
    for (int i = 0; i < value->shape.rank; i++)
        count *= (double)kiln_dim_usual(value->shape.dim[i]);
    return count < 1 ? 1 : count;
}

bool kiln_value_is_empty(const kiln_value *value) {
    for (int i = 0; i < value->shape.rank; i++)
        if (kiln_dim_is(value->shape.dim[i], 0)) return true;
    return false;
}

bool kiln_shape_is_late(const kiln_shape *shape) {
    for (int i = 0; i < shape->rank; i++)
        if (kiln_dim_is_late(shape->dim[i])) return true;
    return false;
}

int kiln_buffer_alignment(const kiln_buffer *buffer) {
    bool is_port =
        buffer && (buffer->kind == KILN_BUFFER_INPUT || buffer->kind == KILN_BUFFER_OUTPUT);
    return is_port ? 16 : 256;
}

static void clear_unit_axes(const kiln_shape *shape, kiln_view *view) {
    for (int i = 0; i < KILN_MAX_RANK; i++)
        if (i >= shape->rank || kiln_dim_is(shape->dim[i], 1))
            view->stride[i] = kiln_dim_constant(kiln_dims_of(view->offset), 0);
}

static int64_t aligned_elements(const kiln_value *value, const kiln_layout *layout) {
    return kiln_max(1, layout->align / (int64_t)kiln_dtype_size(value->dtype));
}

kiln_layout kiln_row_major(int need) {
    return (kiln_layout){.need = need, .order = {0, 1, 2, 3, 4, 5, 6, 7}};
}

kiln_view kiln_view_in_layout(kiln_dims *dims, const kiln_value *value, const kiln_layout *layout) {
    const kiln_shape *shape = &value->shape;
    int64_t unit = layout->need == KILN_LAYOUT_DENSE ? 1 : aligned_elements(value, layout);
    kiln_view view = {.offset = kiln_dim_constant(dims, 0)};
    kiln_dim stride = kiln_dim_constant(dims, 1);
    for (int i = shape->rank - 1; i >= 0; i--) {
        view.stride[layout->order[i]] = stride;
        stride = kiln_dim_mul(stride, shape->dim[layout->order[i]]);
        if (!kiln_dim_is_multiple_of(stride, unit))
            stride = kiln_dim_times(kiln_dim_ceil_div(stride, unit), unit);
    }
    clear_unit_axes(shape, &view);
    return view;
}

kiln_view kiln_dense_view(kiln_dims *dims, const kiln_value *value) {
    kiln_layout layout = kiln_row_major(KILN_LAYOUT_DENSE);
    return kiln_view_in_layout(dims, value, &layout);
}

kiln_layout kiln_layout_of_view(const kiln_view *view, int rank, int align) {
    kiln_layout layout = kiln_row_major(KILN_LAYOUT_ANY);
    layout.align = align;
    int moving[KILN_MAX_RANK], count = 0; /* an axis with no stride keeps its place */
    int64_t stride[KILN_MAX_RANK];
    for (int i = 0; i < rank; i++) {
        stride[i] = llabs(kiln_dim_usual(view->stride[i]));
        if (stride[i]) moving[count++] = i;
    }
    for (int i = 1; i < count; i++)
        for (int j = i; j > 0; j--) {
            int *outer = &layout.order[moving[j - 1]], *inner = &layout.order[moving[j]];
            if (stride[*outer] >= stride[*inner]) break;
            int swapped = *outer;
            *outer = *inner;
            *inner = swapped;
        }
    return layout;
}

kiln_dim kiln_view_extent(const kiln_value *value, const kiln_view *view) {
    if (kiln_value_is_empty(value)) return kiln_dim_times(view->offset, 0);
    kiln_dim extent = kiln_dim_plus(view->offset, 1);
    for (int i = 0; i < value->shape.rank; i++) {
        kiln_dim last = kiln_dim_plus(value->shape.dim[i], -1);
        extent = kiln_dim_add(extent, kiln_dim_mul(last, view->stride[i]));
    }
    return extent;
}

/* Each run of axes that can be walked as one must be exactly the product of some of the new axes.
 */
static bool reshape(const kiln_value *from, const kiln_value *to, kiln_view *view) {
    kiln_dims *dims = kiln_dims_of(view->offset);
    kiln_view result = *view;
    for (int i = 0; i < KILN_MAX_RANK; i++) result.stride[i] = kiln_dim_constant(dims, 0);
    int old_axis = kiln_value_is_empty(from) ? -1 : from->shape.rank - 1;
    int new_axis = to->shape.rank - 1;
    while (old_axis >= 0) {
        kiln_dim stride = view->stride[old_axis], run = from->shape.dim[old_axis--];
        if (kiln_dim_is(run, 1)) continue;
        for (; old_axis >= 0; old_axis--) {
            kiln_dim size = from->shape.dim[old_axis];
            if (!kiln_dim_is(size, 1) && view->stride[old_axis] != kiln_dim_mul(stride, run)) break;
            run = kiln_dim_mul(run, size);
        }
        bool outermost = old_axis < 0;
        kiln_dim taken = kiln_dim_constant(dims, 1);
        for (; new_axis >= 0 && (outermost || taken != run); new_axis--) {
            result.stride[new_axis] = kiln_dim_mul(stride, taken);
            taken = kiln_dim_mul(taken, to->shape.dim[new_axis]);
        }
        if (!outermost && taken != run) return false;
    }
    clear_unit_axes(&to->shape, &result);
    *view = result;
    return true;
}

bool kiln_view_forward(const kiln_node *node, kiln_view *view) {
    const kiln_shape *from = &node->in[0]->shape, *to = &node->out[0]->shape;
    if (node->op == KILN_OP_RESHAPE) return reshape(node->in[0], node->out[0], view);
    kiln_view old = *view;
    kiln_dim one = kiln_dim_constant(kiln_dims_of(view->offset), 1);
    for (int i = 0; i < to->rank; i++) {
        if (node->op == KILN_OP_TRANSPOSE) {
            view->stride[i] = old.stride[node->attrs.transpose.from[i]];
        } else if (node->op == KILN_OP_SLICE) {
            kiln_dim skipped = kiln_dim_mul(node->attrs.slice.start[i], old.stride[i]);
            view->offset = kiln_dim_add(view->offset, skipped);
            view->stride[i] = kiln_dim_times(old.stride[i], node->attrs.slice.step[i]);
        } else if (from->dim[i] != to->dim[i]) {
            view->stride[i] = kiln_dim_mul(old.stride[i], kiln_dim_less(one, from->dim[i]));
        }
    }
    clear_unit_axes(to, view);
    return true;
}

bool kiln_view_backward(const kiln_node *node, kiln_view *view) {
    if (node->op == KILN_OP_RESHAPE) return reshape(node->out[0], node->in[0], view);
    if (node->op != KILN_OP_TRANSPOSE) return false;
    kiln_view old = *view;
    for (int i = 0; i < node->out[0]->shape.rank; i++)
        view->stride[node->attrs.transpose.from[i]] = old.stride[i];
    return true;
}

bool kiln_view_meets(const kiln_value *value, const kiln_view *view, const kiln_layout *layout) {
    int rank = value->shape.rank;
    if (layout->need == KILN_LAYOUT_ANY || rank == 0 || kiln_value_is_empty(value)) return true;
    for (int i = 0; i < rank; i++)
        if (kiln_dim_usual(view->stride[i]) < 0) return false;
    kiln_operand operand = {value, *view};
    int64_t unit = aligned_elements(value, layout);
    if (layout->align > kiln_buffer_alignment(view->buffer)) return false;
    kiln_dim pitch;
    if (layout->need == KILN_LAYOUT_DENSE)
        return kiln_view_merges(&operand, layout->order, rank, &pitch) &&
               (kiln_dim_is(pitch, 1) ||
                kiln_dim_is(kiln_shape_product(kiln_dims_of(pitch), &value->shape, 0, rank), 1)) &&
               kiln_dim_is_multiple_of(view->offset, unit);
    if (!kiln_view_is_aligned(&operand, layout->order[rank - 1], unit)) return false;
    if (layout->need == KILN_LAYOUT_INNER) return true;
    for (int i = 0; i < rank; i++)
        if (kiln_dim_is(view->stride[i], 0) && !kiln_dim_is(value->shape.dim[i], 1)) return false;
    return kiln_view_merges(&operand, layout->order, rank - 1, &pitch);
}

bool kiln_view_suits(const kiln_value *value, const kiln_view *view, const kiln_layout *layout) {
    kiln_layout stricter = *layout;
    if (layout->need == KILN_LAYOUT_ANY && layout->prefers) stricter.need = KILN_LAYOUT_INNER;
    return kiln_view_meets(value, view, &stricter);
}

bool kiln_view_equal(const kiln_view *a, const kiln_view *b, int rank) {
    return a->buffer == b->buffer && a->constant == b->constant && a->offset == b->offset &&
           memcmp(a->stride, b->stride, (size_t)rank * sizeof(kiln_dim)) == 0;
}

bool kiln_view_is_static(const kiln_value *value, const kiln_view *view) {
    for (int i = 0; i < value->shape.rank; i++)
        if (!kiln_dim_is_constant(view->stride[i])) return false;
    return kiln_dim_is_constant(view->offset) && kiln_shape_is_constant(&value->shape);
}

bool kiln_view_is_late(const kiln_value *value, const kiln_view *view) {
    for (int i = 0; i < value->shape.rank; i++)
        if (kiln_dim_is_late(view->stride[i])) return true;
    return kiln_dim_is_late(view->offset) || kiln_shape_is_late(&value->shape) ||
           (view->buffer && kiln_dim_is_late(view->buffer->bytes));
}
