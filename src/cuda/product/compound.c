#include "cuda/product/compound.h"

#include "cuda/emit/family.h"

static bool is_row_norm(const kiln_node *node) {
    return node->op == KILN_OP_NORM &&
           node->attrs.norm.axes == 1u << (node->in[0]->shape.rank - 1) &&
           node->in[0]->dtype != KILN_FLOAT64;
}

bool kiln_compound_of(const kiln_target *target, const kiln_group *group, kiln_compound *c) {
    const kiln_group *const *parts = group->parts.count ? group->parts.items : &group;
    size_t count = group->parts.count ? group->parts.count : 1;
    *c = (kiln_compound){.matrices = group->sibling ? 2 : 1};
    if (count > (size_t)c->matrices) c->norm = parts[0]->anchor;
    if (!kiln_linear_of(target, parts[count - 1], &c->linear) || !c->linear.filters ||
        (c->norm && !is_row_norm(c->norm)))
        return false;
    return !group->sibling || (kiln_linear_of(target, parts[count - 2], &c->sibling) &&
                               kiln_linears_are_alike(&c->linear, &c->sibling));
}

void kiln_emit_compound_input(kiln_kernel *kernel, const kiln_compound *c) {
    const kiln_value *x = c->linear.anchor->in[0];
    kiln_walk walk = kiln_rows_walk(x, 8);
    kiln_emit_reader_over(kernel, "read_row", c->norm ? c->norm->in[0] : x, &walk);
    if (!c->norm) return;
    kiln_define_number(kernel, "NORM_EPSILON", KILN_FLOAT32, c->norm->attrs.norm.epsilon);
    kiln_define(kernel, "NORM_IS_CENTERED", c->norm->attrs.norm.centered);
    kiln_emit_preloaded_map(kernel, "after_norm", c->norm->out[0], x, &walk);
}
