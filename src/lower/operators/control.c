/* If, Loop and Scan. */
#include "lower/operators/operators.h"

static const kiln_block *subgraph(kiln_call *c, const char *name, size_t inputs, size_t outputs) {
    const kiln_attribute *found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_GRAPH);
    if (!found) kiln_invalid(c, "attribute \"%s\" is missing", name);
    const kiln_block *block = found->values;
    if (block->inputs.count != inputs || block->outputs.count != outputs)
        kiln_invalid(c, "its %s has %zu inputs and %zu outputs, but needs %zu and %zu", name,
                     block->inputs.count, block->outputs.count, inputs, outputs);
    return block;
}

static kiln_value *tensor_in(kiln_call *c, kiln_operand operand) {
    if (!operand.tensor)
        kiln_unsupported(
            c,
            "only tensors, not a sequence or an optional, may come from a choice or a loop that the run decides");
    return operand.tensor;
}

static kiln_value *as_condition(kiln_builder *b, kiln_value *x) {
    return kiln_cast(b, as_scalar(b, x), KILN_BOOL);
}

/* 1 or 0 if a condition is known now, else -1. */
static int truth_of(kiln_builder *b, const kiln_value *condition) {
    const kiln_dim *known = kiln_known_sizes(b, condition);
    return known && kiln_dim_is_constant(*known) ? !kiln_dim_is(*known, 0) : -1;
}

typedef struct {
    const kiln_block *block;
    kiln_region *region;
    kiln_error error;
} branch;

static kiln_status try_branch(kiln_call *c, branch *side) {
    KILN_GUARD(&side->error);
    kiln_builder inner = *c->b;
    inner.region = side->region = kiln_region_create(c->b);
    kiln_lower_subgraph(c, &inner, side->block, NULL, c->out);
    for (size_t i = 0; i < c->out_count; i++)
        KILN_PUSH(c->b->graph->arena, &inner.region->results, tensor_in(c, c->out[i]));
    return kiln_guard_leave();
}

/* Positive if the first result whose rank differs has more axes when the condition holds. */
static int rank_difference(const branch *sides) {
    for (size_t i = 0; i < sides[0].region->results.count; i++) {
        int difference = sides[1].region->results.items[i]->shape.rank -
                         sides[0].region->results.items[i]->shape.rank;
        if (difference) return difference;
    }
    return 0;
}

/* Builds one branch only, and refuses a run that would take the other. */
static void settle(kiln_call *c, kiln_value *condition, const branch *sides, bool taken,
                   const char *why) {
    kiln_require_equal(c->b, kiln_size_in(c, condition, 0), kiln_size(c->b, taken), why);
    kiln_lower_subgraph(c, c->b, sides[taken].block, NULL, c->out);
}

static bool squeezes(const kiln_block *block) {
    KILN_EACH (layer, &block->layers) {
        if (!strcmp(layer->type, "Squeeze")) return true;
    }
    return false;
}

/* Takes the branch that the usual sizes take. PyTorch writes such an If to squeeze an axis of
 * unknown size, which its user expects to be 1; that beats usual sizes that are only a guess. */
static void settle_rank(kiln_call *c, kiln_value *condition, const branch *sides) {
    const kiln_dim *known = kiln_known_sizes(c->b, condition);
    bool taken = rank_difference(sides) < 0;
    bool trusted = known && !kiln_dim_is_late(*known) && kiln_usual_sizes_are_given(c);
    if (trusted || !squeezes(sides[taken].block))
        taken = (known ? kiln_dim_usual(*known) : kiln_fixed_int(c, condition)) != 0;
    settle(
        c, condition, sides, taken,
        "its branches differ in rank, and this engine holds only the other one; build an engine for these inputs, with --shape or --fix-input");
}

static kiln_value *lower_if(kiln_call *c) {
    kiln_value *condition = as_condition(c->b, kiln_input(c, 0));
    branch *sides = KILN_NEW(c->arena, branch, 2);
    sides[0].block = subgraph(c, "else_branch", 0, c->out_count);
    sides[1].block = subgraph(c, "then_branch", 0, c->out_count);
    int truth = truth_of(c->b, condition);
    if (truth >= 0) {
        kiln_lower_subgraph(c, c->b, sides[truth].block, NULL, c->out);
        return NULL;
    }
    for (int side = 1; side >= 0; side--) {
        kiln_status status = try_branch(c, &sides[side]);
        if (status == KILN_OK) continue;
        if (status != KILN_ERROR_MODEL) kiln_raise(status, "%s", sides[side].error.message);
        settle(c, condition, sides, !side,
               kiln_format(c->b->graph->arena, "these inputs take a branch that cannot run (%s)",
                           sides[side].error.message));
        return NULL;
    }
    if (rank_difference(sides)) {
        settle_rank(c, condition, sides);
        return NULL;
    }
    kiln_value **results = KILN_NEW(c->arena, kiln_value *, c->out_count);
    kiln_if(c->b, condition, sides[1].region, sides[0].region, results);
    for (size_t i = 0; i < c->out_count; i++) c->out[i] = (kiln_operand){results[i]};
    return NULL;
}

static kiln_dim late_size(kiln_builder *b, const char *name, int64_t usual) {
    return kiln_dim_new_symbol(b->graph->dims,
                               (kiln_symbol){name, 0, KILN_LARGEST_SIZE, usual, true});
}

/* Opens the sizes of a carried value that a turn changes; returns whether there were any. */
static bool open_changing_sizes(kiln_call *c, kiln_shape *shape, uint32_t *opened,
                                const kiln_value *next) {
    if (next->shape.rank != shape->rank)
        kiln_unsupported(
            c, "a value that the loop carries changes from %d axes to %d; ranks must stay the same",
            shape->rank, next->shape.rank);
    uint32_t before = *opened;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (*opened >> axis & 1 || shape->dim[axis] == size_of(next, axis)) continue;
        shape->dim[axis] = late_size(c->b, "carried", kiln_dim_usual(size_of(next, axis)));
        *opened |= 1U << axis;
    }
    return *opened != before;
}

kiln_value **kiln_repeat(kiln_call *c, const kiln_loop_body *body, kiln_value *const *initial) {
    size_t count = body->carried_count, total = count + body->scan_count;
    kiln_shape *shapes = KILN_NEW(c->arena, kiln_shape, count);
    uint32_t *opened = KILN_NEW(c->arena, uint32_t, count);
    kiln_value **carried = KILN_NEW(c->arena, kiln_value *, count),
               **next = KILN_NEW(c->arena, kiln_value *, total);
    for (size_t i = 0; i < count; i++) shapes[i] = initial[i]->shape;
    kiln_control_attrs attrs = {body->trip_limit, late_size(c->b, "iteration", 0)};
    kiln_value *always = kiln_scalar(c->b, KILN_BOOL, 1), *again = NULL;
    kiln_builder inner = *c->b;
    for (bool changed = true; changed;) {
        inner.region = kiln_region_create(c->b);
        for (size_t i = 0; i < count; i++)
            carried[i] = kiln_parameter(&inner, initial[i]->dtype, &shapes[i]);
        again = body->turn(body->user, &inner, kiln_size_value(&inner, KILN_INT64, attrs.iteration),
                           carried, next);
        changed = false;
        for (size_t i = 0; i < count; i++)
            changed |= open_changing_sizes(c, &shapes[i], &opened[i], next[i]);
    }
    KILN_PUSH(c->b->graph->arena, &inner.region->results, again ? again : always);
    for (size_t i = 0; i < total; i++)
        KILN_PUSH(c->b->graph->arena, &inner.region->results, next[i]);
    kiln_loop(c->b, &attrs, body->condition ? body->condition : always, initial, inner.region,
              next);
    return next;
}

typedef struct {
    kiln_call *c;
    const kiln_block *block;
    size_t carried_count, scanned_count;
    kiln_value **scanned; /* Scan's inputs, each with its steps on the first axis */
} subgraph_loop;

static kiln_operand *operands(kiln_call *c, size_t count) {
    return KILN_NEW(c->arena, kiln_operand, count);
}

static kiln_value *loop_turn(void *user, kiln_builder *b, kiln_value *index,
                             kiln_value *const *carried, kiln_value **next) {
    const subgraph_loop *loop = user;
    kiln_call *c = loop->c;
    kiln_operand *in = operands(c, 2 + loop->carried_count), *out = operands(c, 1 + c->out_count);
    in[0].tensor = index;
    in[1].tensor = kiln_scalar(b, KILN_BOOL, 1);
    for (size_t i = 0; i < loop->carried_count; i++) in[2 + i].tensor = carried[i];
    kiln_lower_subgraph(c, b, loop->block, in, out);
    for (size_t i = 0; i < c->out_count; i++) next[i] = tensor_in(c, out[1 + i]);
    return kiln_optional_input(c, 1) ? as_condition(b, tensor_in(c, out[0])) : NULL;
}

/* A loop that carries a sequence is unrolled, since a sequence exists only while building. */
static void unroll(kiln_call *c, const subgraph_loop *loop, kiln_value *condition) {
    enum { MOST_TURNS = 4096 };
    kiln_builder *b = c->b;
    size_t count = loop->carried_count;
    int64_t trips = kiln_optional_input(c, 0) ? kiln_fixed_int(c, kiln_input(c, 0)) : INT64_MAX;
    kiln_operand *in = operands(c, 2 + count), *out = operands(c, 1 + c->out_count);
    kiln_values *scans = KILN_NEW(c->arena, kiln_values, c->out_count);
    memcpy(in + 2, c->in + 2, count * sizeof *in);
    for (int64_t turn = 0; turn < trips && kiln_fixed_int(c, condition); turn++) {
        if (turn == MOST_TURNS)
            kiln_unsupported(c, "the limit for a loop that carries a sequence is %d turns",
                             MOST_TURNS);
        in[0].tensor = kiln_scalar(b, KILN_INT64, (double)turn);
        in[1].tensor = condition;
        kiln_lower_subgraph(c, b, loop->block, in, out);
        if (kiln_optional_input(c, 1)) condition = tensor_in(c, out[0]);
        memcpy(in + 2, out + 1, count * sizeof *in);
        for (size_t i = count; i < c->out_count; i++)
            KILN_PUSH(c->arena, &scans[i], kiln_unsqueeze(b, tensor_in(c, out[1 + i]), 0));
    }
    memcpy(c->out, in + 2, count * sizeof *in);
    for (size_t i = count; i < c->out_count; i++)
        if (scans[i].count) c->out[i].tensor = kiln_concat(b, scans[i].items, scans[i].count, 0);
}

static kiln_dim trip_limit_of(kiln_call *c) {
    kiln_value *trips = kiln_scalar_input(c, 0, KILN_INT64, KILN_LARGEST_SIZE);
    return kiln_size_in(c, clamp_k(c->b, trips, 0, KILN_LARGEST_SIZE), 0);
}

static kiln_value *lower_loop(kiln_call *c) {
    size_t count = c->in_count > 2 ? c->in_count - 2 : 0;
    if (c->out_count < count) kiln_invalid(c, "it has fewer outputs than carried values");
    subgraph_loop loop = {c, subgraph(c, "body", 2 + count, 1 + c->out_count), count};
    kiln_value *condition = kiln_scalar_input(c, 1, KILN_BOOL, 1),
               **initial = KILN_NEW(c->arena, kiln_value *, count);
    for (size_t i = 0; i < count; i++) {
        initial[i] = c->in[2 + i].tensor;
        if (initial[i]) continue;
        unroll(c, &loop, condition);
        return NULL;
    }
    kiln_loop_body body = {loop_turn, &loop, trip_limit_of(c),
                           condition, count, c->out_count - count};
    kiln_value **results = kiln_repeat(c, &body, initial);
    for (size_t i = 0; i < c->out_count; i++) c->out[i].tensor = results[i];
    return NULL;
}

static kiln_value *scan_turn(void *user, kiln_builder *b, kiln_value *index,
                             kiln_value *const *carried, kiln_value **next) {
    const subgraph_loop *loop = user;
    kiln_call *c = loop->c;
    kiln_operand *in = operands(c, loop->block->inputs.count), *out = operands(c, c->out_count);
    for (size_t i = 0; i < loop->carried_count; i++) in[i].tensor = carried[i];
    for (size_t i = 0; i < loop->scanned_count; i++)
        in[loop->carried_count + i].tensor = kiln_gather(b, loop->scanned[i], index, 0);
    kiln_lower_subgraph(c, b, loop->block, in, out);
    for (size_t i = 0; i < c->out_count; i++) next[i] = tensor_in(c, out[i]);
    return NULL;
}

static int64_t entry_or_zero(kiln_call *c, const char *name, size_t index) {
    kiln_ints list = kiln_ints_attribute(c, name);
    return index < list.count ? list.items[index] : 0;
}

/* `in` holds the initial states and then the tensors to scan. */
static kiln_value **scan(kiln_call *c, kiln_value *const *in, size_t in_count) {
    kiln_builder *b = c->b;
    size_t scanned = (size_t)kiln_count_attribute(c, "num_scan_inputs", 0),
           states = in_count - scanned;
    if (scanned > in_count || states > c->out_count)
        kiln_invalid(c, "num_scan_inputs does not fit its inputs and outputs");
    subgraph_loop loop = {c, subgraph(c, "body", in_count, c->out_count), states, scanned,
                          KILN_NEW(c->arena, kiln_value *, scanned)};
    for (size_t i = 0; i < scanned; i++) {
        kiln_value *x = in[states + i];
        x = kiln_move_axis(
            b, x, kiln_checked_axis(c, entry_or_zero(c, "scan_input_axes", i), x->shape.rank), 0);
        loop.scanned[i] = entry_or_zero(c, c->opset < 9 ? "directions" : "scan_input_directions", i)
                              ? kiln_reverse(b, x, 0)
                              : x;
        kiln_require_equal(b, size_of(x, 0), size_of(loop.scanned[0], 0),
                           "the scanned inputs must have one length");
    }
    kiln_loop_body body = {scan_turn, &loop,  size_of(loop.scanned[0], 0),
                           NULL,      states, c->out_count - states};
    kiln_value **results = kiln_repeat(c, &body, in);
    for (size_t i = 0; i < body.scan_count; i++) {
        kiln_value *y = results[states + i];
        if (entry_or_zero(c, "scan_output_directions", i)) y = kiln_reverse(b, y, 0);
        results[states + i] = kiln_move_axis(
            b, y, 0, kiln_checked_axis(c, entry_or_zero(c, "scan_output_axes", i), y->shape.rank));
    }
    return results;
}

/* In opset 8, every input and output has a batch axis in front. */
static kiln_value *scan_one_of_batch(void *user, kiln_builder *b, kiln_value *index,
                                     kiln_value *const *carried, kiln_value **next) {
    (void)carried;
    kiln_call c = *(kiln_call *)user;
    c.b = b;
    kiln_value **in = KILN_NEW(c.arena, kiln_value *, c.in_count);
    for (size_t i = 1; i < c.in_count; i++)
        in[i - 1] = kiln_gather(b, kiln_input_of_rank(&c, i, 1, KILN_MAX_RANK), index, 0);
    kiln_value **results = scan(&c, in, c.in_count - 1);
    for (size_t i = 0; i < c.out_count; i++) next[i] = results[i];
    return NULL;
}

static kiln_value *lower_scan(kiln_call *c) {
    kiln_value **values = KILN_NEW(c->arena, kiln_value *, c->in_count);
    if (c->opset < 9) {
        if (kiln_optional_input(c, 0))
            kiln_unsupported(
                c, "sequence_lens is not supported; export the model with opset 9 or later");
        kiln_dim batch = size_of(kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK), 0);
        values = kiln_repeat(
            c, &(kiln_loop_body){scan_one_of_batch, c, batch, .scan_count = c->out_count}, values);
    } else {
        for (size_t i = 0; i < c->in_count; i++) values[i] = kiln_input(c, i);
        values = scan(c, values, c->in_count);
    }
    for (size_t i = 0; i < c->out_count; i++) c->out[i].tensor = values[i];
    return NULL;
}

const kiln_operator kiln_control_operators[] = {
    {"If", lower_if},
    {"Loop", lower_loop},
    {"Scan", lower_scan},
    {0},
};
