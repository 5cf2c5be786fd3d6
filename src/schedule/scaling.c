/* Finds the arithmetic by channel ahead of a convolution that its kernel can do on each tile: a
 * squeeze-and-excite gate, a DenseNet's batch norm and ReLU, or what is left of a group norm. */
#include "schedule/scheduler.h"

enum { LONGEST_SCALING = 6 };

static bool varies_only_by_channel_and_image(const kiln_value *value, const kiln_value *scaled) {
    if (value->shape.rank != scaled->shape.rank || value->shape.dim[1] != scaled->shape.dim[1])
        return false;
    for (int axis = 2; axis < value->shape.rank; axis++)
        if (!kiln_dim_is(value->shape.dim[axis], 1)) return false;
    return true;
}

/* The one operand that is shaped like the node's result. The vectors among the rest are noted. */
static const kiln_value *step_back(const kiln_node *node, scaling *found) {
    const kiln_value *result = node->out[0], *whole = NULL;
    for (size_t i = 0; i < node->in_count; i++) {
        const kiln_value *operand = node->in[i];
        double number;
        if (operand->dtype != result->dtype && node->op != KILN_OP_CAST) return NULL;
        if (kiln_value_is_uniform(operand, &number)) continue;
        if (!whole && kiln_shape_equal(&operand->shape, &result->shape))
            whole = operand;
        else if (found->vector_count < KILN_MAX_SCALING_VECTORS &&
                 varies_only_by_channel_and_image(operand, result))
            found->vectors[found->vector_count++] = operand;
        else
            return NULL;
    }
    return whole;
}

bool kiln_find_scaling(const scheduler *s, const kiln_node *anchor, scaling *found) {
    const kiln_backend *backend = kiln_backend_for(s->backend, anchor);
    if (!backend->takes_scaling || anchor->op != KILN_OP_CONV) return false;
    *found = (scaling){anchor->in[0]};
    kiln_dtype type = found->source->dtype;
    bool is_widened = false;
    for (int length = 0; length < LONGEST_SCALING; length++) {
        const kiln_value *at = found->source;
        if (!(is_loose(s, at) || widens(at)) || !kiln_op_is_pointwise(at->producer->op) ||
            (at->uses > 1 && !widens(at)))
            break;
        found->source = step_back(at->producer, found);
        if (!found->source) return false;
        is_widened |= found->source->dtype != type;
        if (found->source->dtype != type && found->source->dtype != KILN_FLOAT32) return false;
        if (widens(at)) break;
    }
    if (found->source->dtype != type || !backend->takes_scaling(s->target, anchor, is_widened))
        return false;
    /* Anything else is made by a nest, which can do the arithmetic for nothing. */
    const kiln_value *base = is_widened ? facts_of(s, found->source)->base : found->source;
    return found->vector_count &&
           (facts_of(s, base)->member_of || kiln_made_by(base, KILN_OP_CONCAT));
}
