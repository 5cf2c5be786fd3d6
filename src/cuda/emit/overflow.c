/* Checks of the values that a kernel rounds to FP16; kernels/faults.cuh has the device's half. */
#include "cuda/emit/emit.h"

enum { ABOVE = 1, BELOW = 2, AMID_INFINITIES = 4 };

int kiln_overflow_check(const kiln_group *group, const kiln_value *value) {
    bool is_product = kiln_group_is(group, KILN_OP_CONV) || kiln_group_is(group, KILN_OP_MATMUL) ||
                      kiln_group_is(group, KILN_OP_PACKED_MATMUL);
    bool is_sum = is_product && value != group->anchor->in[0] && value != group->anchor->in[1];
    KILN_EACH (overflow, &group->overflows)
        if (overflow->value == value)
            return (overflow->above ? ABOVE : 0) | (overflow->below ? BELOW : 0) |
                   (is_sum ? 0 : AMID_INFINITIES);
    return 0;
}

/* What follows a product is blamed on the product, which is the layer to keep in FP32. */
const char *kiln_overflow_fault(kiln_kernel *kernel, const kiln_value *value) {
    const kiln_node *anchor = kernel->group->anchor;
    return kiln_kernel_fault(kernel, anchor ? anchor : value->producer);
}

bool kiln_is_rounded_early(const kiln_group *group, const kiln_value *value) {
    const kiln_node *node = value->producer;
    if (!node || kiln_group_input(group, value) || node->op != KILN_OP_CAST ||
        node->in[0]->dtype == value->dtype)
        return false;
    return !kiln_cuda_may_approximate(group) || !kiln_rounding_is_idle(group, node);
}

void kiln_define_overflow(kiln_kernel *kernel, const char *name, const kiln_value *value) {
    int how = kiln_overflow_check(kernel->group, value);
    if (how && kiln_is_rounded_early(kernel->group, value)) how = 0;
    kiln_define(kernel, kiln_format(kernel->arena, "%s_CHECK", name), how);
    kiln_define_text(kernel, kiln_format(kernel->arena, "%s_FAULT", name),
                     how ? kiln_overflow_fault(kernel, value) : "nullptr");
}

void kiln_emit_overflow_check(kiln_emitter *e, const kiln_value *value, const kiln_position *at,
                              const char *const *lanes, int count) {
    int how = kiln_overflow_check(e->kernel->group, value);
    const kiln_node *node = value->producer;
    /* Rounding does a ReLU for nothing, unless the check needs its result. */
    const char *operands[KILN_MAX_LANES];
    if ((how & ABOVE) && !kiln_group_input(e->kernel->group, value) && node->op == KILN_OP_UNARY &&
        node->attrs.unary.function == KILN_RELU) {
        kiln_evaluate(e, node->in[0], at, count, operands);
        lanes = operands;
        how &= ~BELOW;
    }
    if (!how) return;
    kiln_text seen = {.arena = e->arena};
    for (int l = 0; l < count; l++) kiln_append(&seen, "peak.see<%d>(%s); ", how, lanes[l]);
    const char *fault = kiln_overflow_fault(e->kernel, value);
    if (e->deferred_fault) {
        e->deferred_fault = fault;
        kiln_emit_line(e, "%s", kiln_text_string(&seen));
    } else {
        kiln_emit_line(e, "{ Peak peak; %speak.check(%s); }", kiln_text_string(&seen), fault);
    }
}
