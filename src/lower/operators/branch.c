/* If. */
#include "lower/operators/operators.h"
#include "lower/operators/stack.h"

const kiln_block *kiln_subgraph_attribute(kiln_call *c, const char *name, size_t inputs,
                                          size_t outputs) {
    const kiln_attribute *found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_GRAPH);
    if (!found) kiln_invalid(c, "attribute \"%s\" is missing", name);
    const kiln_block *block = found->values;
    if (block->inputs.count != inputs || block->outputs.count != outputs)
        kiln_invalid(c, "its %s has %zu inputs and %zu outputs, but needs %zu and %zu", name,
                     block->inputs.count, block->outputs.count, inputs, outputs);
    return block;
}

kiln_value *kiln_as_condition(kiln_builder *b, kiln_value *x) {
    return kiln_cast(b, as_scalar(b, x), KILN_BOOL);
}

int kiln_truth_of(kiln_builder *b, const kiln_value *condition) {
    const kiln_dim *known = kiln_known_sizes(b, condition);
    return known && kiln_dim_is_constant(*known) ? !kiln_dim_is(*known, 0) : -1;
}

typedef struct {
    const kiln_block *block;
    kiln_builder b; /* of its region */
    kiln_lowered *out;
    kiln_error error;
} branch;

static kiln_status try_branch(kiln_call *c, branch *side, kiln_dim condition, bool truth) {
    KILN_GUARD(&side->error);
    side->b = *c->b;
    side->b.region = kiln_region_create(c->b);
    side->out = KILN_NEW(c->arena, kiln_lowered, c->out_count);
    kiln_lower_branch(c, &side->b, side->block, condition, truth, side->out);
    return kiln_guard_leave();
}

/* Positive if the first result whose rank differs has more axes when the condition holds. */
static int rank_difference(const kiln_call *c, const branch *sides) {
    for (size_t i = 0; i < c->out_count; i++) {
        const kiln_value *x = sides[1].out[i].tensor, *y = sides[0].out[i].tensor;
        if (x && y && x->shape.rank != y->shape.rank) return x->shape.rank - y->shape.rank;
    }
    return 0;
}

static bool is_absent(kiln_lowered x) { return !x.tensor && !kiln_is_sequence(x); }

/* Whether what follows can be lowered once for both. */
static bool are_alike(const kiln_call *c, const branch *sides) {
    for (size_t i = 0; i < c->out_count; i++)
        if (is_absent(sides[0].out[i]) || is_absent(sides[1].out[i])) return false;
    return !rank_difference(c, sides);
}

static void take(kiln_call *c, const branch *sides, int truth) {
    if (truth >= 0) kiln_lower_branch(c, c->b, sides[truth].block, NULL, truth, c->out);
}

static bool squeezes(const kiln_block *block) {
    KILN_EACH (layer, &block->layers) {
        if (!strcmp(layer->type, "Squeeze")) return true;
    }
    return false;
}

/* PyTorch writes an If to squeeze an axis of unknown size, which its user expects to be 1; that
 * beats usual sizes that are only a guess. */
static bool usual_branch(kiln_call *c, kiln_dim condition, const branch *sides) {
    bool lower = rank_difference(c, sides) < 0;
    bool trusted = !kiln_dim_is_late(condition) && kiln_usual_sizes_are_given(c);
    return !trusted && squeezes(sides[lower].block) ? lower : kiln_dim_usual(condition) != 0;
}

static void give(branch *side, kiln_value *result) {
    KILN_PUSH(side->b.graph->arena, &side->b.region->results, result);
}

/* Has each branch give a sequence as a stack's two tensors, and returns its ragged axes. */
static uint32_t give_stacks(kiln_call *c, branch *sides, size_t index) {
    const kiln_values *known = sides[0].out[index].sequence;
    int first = known && !known->count; /* an empty one takes after the other */
    kiln_stack stacks[2];
    stacks[first] = kiln_as_stack(c, &sides[first].b, sides[first].out[index], NULL);
    stacks[!first] = kiln_as_stack(c, &sides[!first].b, sides[!first].out[index], &stacks[first]);
    for (int side = 0; side < 2; side++) {
        give(&sides[side], stacks[side].items);
        give(&sides[side], stacks[side].sizes);
    }
    return kiln_ragged_together(c->b, &stacks[0], &stacks[1]);
}

static void choose_in_the_run(kiln_call *c, kiln_value *condition, branch *sides) {
    uint32_t *ragged = KILN_NEW(c->arena, uint32_t, c->out_count);
    for (size_t i = 0; i < c->out_count; i++) {
        if (kiln_is_sequence(sides[0].out[i]) && kiln_is_sequence(sides[1].out[i])) {
            ragged[i] = give_stacks(c, sides, i);
            continue;
        }
        if (!sides[0].out[i].tensor || !sides[1].out[i].tensor)
            kiln_invalid(c, "one branch gives a sequence where the other gives a tensor");
        for (int side = 0; side < 2; side++) give(&sides[side], sides[side].out[i].tensor);
    }
    kiln_value **results = KILN_NEW(c->arena, kiln_value *, 2 * c->out_count);
    kiln_if(c->b, condition, sides[1].b.region, sides[0].b.region, results);
    for (size_t i = 0; i < c->out_count; i++, results++) {
        c->out[i] = (kiln_lowered){*results};
        if (sides[0].out[i].tensor) continue;
        c->out[i] = kiln_stack_operand(c, (kiln_stack){results[0], results[1], ragged[i]});
        results++;
    }
}

static kiln_value *lower_if(kiln_call *c) {
    kiln_value *condition = kiln_as_condition(c->b, kiln_input(c, 0));
    branch *sides = KILN_NEW(c->arena, branch, 2);
    sides[0].block = kiln_subgraph_attribute(c, "else_branch", 0, c->out_count);
    sides[1].block = kiln_subgraph_attribute(c, "then_branch", 0, c->out_count);
    const kiln_dim *known = kiln_known_sizes(c->b, condition);
    int truth = known ? kiln_assumed(c, *known) : -1;
    if (truth >= 0) {
        take(c, sides, truth);
        return NULL;
    }
    for (int side = 1; side >= 0; side--) {
        kiln_status status = try_branch(c, &sides[side], known ? *known : NULL, side);
        if (c->question.condition) return NULL;
        if (status == KILN_OK) continue;
        if (status != KILN_ERROR_MODEL) kiln_raise(status, "%s", sides[side].error.message);
        kiln_require_equal(c->b, *kiln_read_sizes(c->b, condition, 0, 1), kiln_size(c->b, !side),
                           kiln_format(c->arena, "these inputs take a branch that cannot run (%s)",
                                       sides[side].error.message));
        take(c, sides, !side);
        return NULL;
    }
    if (are_alike(c, sides)) {
        choose_in_the_run(c, condition, sides);
        return NULL;
    }
    kiln_dim holds = *kiln_read_sizes(c->b, condition, 0, 1);
    take(c, sides, kiln_ask(c, holds, usual_branch(c, holds, sides)));
    return NULL;
}

const kiln_operator kiln_branch_operators[] = {
    {"If", lower_if},
    {0},
};
