#include "schedule/group.h"

const kiln_operand *kiln_group_input(const kiln_group *group, const kiln_value *value) {
    for (size_t i = 0; i < group->inputs.count; i++)
        if (group->inputs.items[i].value == value) return &group->inputs.items[i];
    return NULL;
}

bool kiln_view_merges(const kiln_operand *operand, const int *axes, int count, kiln_dim *stride) {
    const kiln_view *view = &operand->view;
    kiln_dim innermost = NULL, next = NULL;
    for (int i = count - 1; i >= 0; i--) {
        kiln_dim size = operand->value->shape.dim[axes[i]], step = view->stride[axes[i]];
        if (kiln_dim_is(size, 1)) continue;
        if (next && step != next) return false;
        if (!innermost) innermost = step;
        next = kiln_dim_mul(step, size);
    }
    if (stride) *stride = innermost ? innermost : kiln_dim_constant(kiln_dims_of(view->offset), 0);
    return true;
}

bool kiln_view_is_aligned(const kiln_operand *operand, int axis, int64_t elements) {
    const kiln_shape *shape = &operand->value->shape;
    for (int i = 0; i < shape->rank; i++) {
        kiln_dim stride = operand->view.stride[i];
        if (kiln_dim_is(shape->dim[i], 1)) continue;
        if (i == axis ? !kiln_dim_is(stride, 1) : !kiln_dim_is_multiple_of(stride, elements))
            return false;
    }
    return kiln_dim_is_multiple_of(operand->view.offset, elements);
}

int kiln_updated_operand(const kiln_node *anchor, size_t result) {
    if (anchor->op == KILN_OP_PAGED_ATTENTION)
        return result ? KILN_PAGED_KEYS + (int)result - 1 : -1;
    return anchor->op == KILN_OP_SCATTER ? 0 : -1;
}

const kiln_operand *kiln_update_of(const kiln_group *group, const kiln_operand *operand) {
    for (size_t i = 0; group->is_in_place && i < group->anchor->out_count; i++) {
        int updated = kiln_updated_operand(group->anchor, i);
        if (updated < 0) continue;
        const kiln_value *old = group->anchor->in[updated], *next = group->anchor->out[i];
        if (operand->value == next) return kiln_group_input(group, old);
        KILN_EACH (output, &group->outputs)
            if (operand->value == old && output->value == next) return output;
    }
    return NULL;
}
