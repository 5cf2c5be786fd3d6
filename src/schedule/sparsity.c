#include "schedule/sparsity.h"

#include "graph/sparsity.h"

static bool is_sparse(const kiln_group *group, const kiln_node *product) {
    if (kiln_sparse_axis(product) < 0) return false;
    const kiln_operand *weights = kiln_group_input(group, product->in[1]);
    if (!weights || !weights->view.constant || !kiln_dim_is_constant(weights->view.offset))
        return false;
    int64_t strides[KILN_MAX_RANK];
    for (int axis = 0; axis < weights->value->shape.rank; axis++)
        strides[axis] = kiln_dim_usual(weights->view.stride[axis]);
    return kiln_is_sparse_view(product, weights->view.constant,
                               kiln_dim_usual(weights->view.offset), strides);
}

void kiln_find_sparse_weights(kiln_schedule *schedule) {
    KILN_EACH (task, &schedule->tasks) {
        kiln_group *group = task->group;
        if (group && group->anchor)
            group->has_sparse_weights = is_sparse(group, group->anchor) &&
                                        (!group->sibling || is_sparse(group, group->sibling));
    }
}
