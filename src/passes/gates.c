/* Brings the products of gated and modulated layers into forms that one kernel computes. */
#include "passes/match.h"
#include "passes/rule.h"

/* The slice of whole rows that the value is, or is an activation of. */
static const kiln_node *columns_under(const kiln_value *value) {
    const kiln_node *activation = kiln_solely_made_by(value, KILN_OP_UNARY);
    const kiln_node *slice =
        kiln_solely_made_by(activation ? activation->in[0] : value, KILN_OP_SLICE);
    for (int axis = 0; slice && axis + 1 < value->shape.rank; axis++)
        if (slice->in[0]->shape.dim[axis] != value->shape.dim[axis] ||
            slice->attrs.slice.step[axis] != 1)
            return NULL;
    return slice;
}

static kiln_value *same_columns(kiln_builder *b, const kiln_node *slice, kiln_value *constant) {
    int last = constant->shape.rank - 1;
    if (kiln_dim_is(constant->shape.dim[last], 1)) return constant;
    return kiln_slice(b, constant, last, slice->attrs.slice.start[last],
                      slice->attrs.slice.shape.dim[last], slice->attrs.slice.step[last]);
}

/* GEGLU and its kin multiply one half of a layer's columns by an activation of the other. As two
 * layers, the second has that in its epilogue. Each sum has the same terms as before. */
static kiln_value *split_gated_layer(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_MUL || !kiln_same_shape(node->in[0], node->in[1]))
        return NULL;
    const kiln_node *slices[] = {columns_under(node->in[0]), columns_under(node->in[1])};
    if (!slices[0] || !slices[1] || slices[0]->in[0] != slices[1]->in[0]) return NULL;
    const kiln_value *both = slices[0]->in[0];
    const kiln_node *bias = kiln_made_by_binary(both, KILN_ADD);
    const kiln_node *layer =
        bias ? kiln_solely_made_by(bias->in[0], KILN_OP_MATMUL) : both->producer;
    if (both->uses != 2 || !layer || !kiln_is_dense_layer(layer) || !kiln_is_sole(layer->in[1]) ||
        !kiln_same_shape(layer->out[0], both) || (bias && !bias->in[1]->constant) ||
        2 * kiln_usual_count(&node->out[0]->shape) > kiln_usual_count(&both->shape))
        return NULL;
    kiln_value *factors[2];
    int gate = node->in[0]->producer == slices[0];
    for (int turn = 0; turn < 2; turn++) {
        int i = gate ^ turn;
        kiln_value *in[] = {layer->in[0], same_columns(b, slices[i], layer->in[1])};
        in[0] = kiln_redo(b, layer, in);
        if (bias) {
            in[1] = same_columns(b, slices[i], bias->in[1]);
            in[0] = kiln_redo(b, bias, in);
        }
        const kiln_node *activation = kiln_made_by(node->in[i], KILN_OP_UNARY);
        factors[i] = activation ? kiln_redo(b, activation, in) : in[0];
    }
    return kiln_redo(b, node, factors);
}

/* x * (1 + s) as x * s + x, which is one instruction, where 1 + s would be a kernel of its own. */
static kiln_value *modulate_in_one_step(kiln_builder *b, const kiln_node *node) {
    for (int side = 0; side < 2 && node->attrs.binary.function == KILN_MUL; side++) {
        kiln_value *x = node->in[side], *factor = node->in[!side];
        double number;
        kiln_value *s = kiln_beside_number(kiln_made_by_binary(factor, KILN_ADD), &number);
        const kiln_node *anchor = kiln_anchor_of(x, false);
        if (s && number == 1 && kiln_is_sole(factor) && anchor && anchor->op == KILN_OP_NORM &&
            !kiln_anchor_of(s, false) && !kiln_same_shape(s, x))
            return kiln_binary(b, KILN_ADD, kiln_binary(b, KILN_MUL, x, s), x);
    }
    return NULL;
}

const kiln_rule kiln_gate_rules[] = {{"split-gated-layer", KILN_OP_BINARY, split_gated_layer}, {0}};
const kiln_rule kiln_modulation_rules[] = {
    {"modulate-in-one-step", KILN_OP_BINARY, modulate_in_one_step, KILN_RULE_REGROUPS}, {0}};
