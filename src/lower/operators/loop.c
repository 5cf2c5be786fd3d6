/* Loop and Scan. */
#include "lower/lowering.h"
#include "lower/operators/operators.h"
#include "lower/operators/stack.h"

static kiln_value *tensor_in(kiln_call *c, kiln_lowered operand) {
    if (!operand.tensor)
        kiln_unsupported(c, "its body gives a sequence or an optional where only tensors may come");
    return operand.tensor;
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
    kiln_turns turns = {attrs.iteration, c->scope->turns};
    c->scope->turns = kiln_copy(c->arena, &turns, 1, sizeof turns);
    for (bool changed = true; changed;) {
        inner.region = kiln_region_create(c->b);
        for (size_t i = 0; i < count; i++)
            carried[i] = kiln_parameter(&inner, initial[i]->dtype, &shapes[i]);
        if (body->is_stale) *body->is_stale = false;
        again = body->turn(body->user, &inner, kiln_size_value(&inner, KILN_INT64, attrs.iteration),
                           carried, next);
        changed = body->is_stale && *body->is_stale;
        for (size_t i = 0; i < count; i++)
            changed |= open_changing_sizes(c, &shapes[i], &opened[i], next[i]);
    }
    c->scope->turns = turns.outer;
    KILN_PUSH(c->b->graph->arena, &inner.region->results, again ? again : always);
    for (size_t i = 0; i < total; i++)
        KILN_PUSH(c->b->graph->arena, &inner.region->results, next[i]);
    kiln_loop(c->b, &attrs, body->condition ? body->condition : always, initial, inner.region,
              next);
    return next;
}

static kiln_lowered *operands(kiln_call *c, size_t count) {
    return KILN_NEW(c->arena, kiln_lowered, count);
}

enum { INDEX, CONDITION, CARRIED }; /* a body's inputs; its outputs lack the first */

typedef struct {
    kiln_call *c;
    const kiln_block *block;
    size_t carried_count;
    kiln_lowered *in;   /* of the next turn */
    int64_t turns_done; /* by unrolling */
    kiln_values *scans; /* by output: the pieces so far */
    uint32_t *ragged;   /* by carried value, for stacks */
    bool is_stale;
} open_loop;

static kiln_value *goes_on(const open_loop *loop, kiln_builder *b, const kiln_lowered *out) {
    return kiln_optional_input(loop->c, CONDITION)
               ? kiln_as_condition(b, tensor_in(loop->c, out[0]))
               : kiln_scalar(b, KILN_BOOL, 1);
}

/* A sequence costs nothing while its length is known, so a loop that carries one is unrolled for as
 * long as its turns are certain. Returns whether the loop has ended. */
static bool unroll(open_loop *loop, kiln_dim trips) {
    enum { MOST_TURNS = 4096 };
    kiln_call *c = loop->c;
    kiln_lowered *out = operands(c, 1 + c->out_count);
    for (; kiln_dim_is_constant(trips) && loop->turns_done < MOST_TURNS; loop->turns_done++) {
        int truth = kiln_truth_of(c->b, loop->in[CONDITION].tensor);
        if (!truth || loop->turns_done == kiln_dim_usual(trips)) return true;
        if (truth < 0) break;
        loop->in[INDEX].tensor = kiln_scalar(c->b, KILN_INT64, (double)loop->turns_done);
        kiln_lower_subgraph(c, c->b, loop->block, loop->in, out);
        loop->in[CONDITION].tensor = goes_on(loop, c->b, out);
        memcpy(loop->in + CARRIED, out + 1, loop->carried_count * sizeof *out);
        for (size_t i = loop->carried_count; i < c->out_count; i++)
            KILN_PUSH(c->arena, &loop->scans[i], kiln_unsqueeze(c->b, tensor_in(c, out[1 + i]), 0));
    }
    return false;
}

/* What a turn makes of carried value `index`, in a region that is thrown away. */
static kiln_stack foresee(const open_loop *loop, size_t index) {
    kiln_call *c = loop->c;
    kiln_builder trial = *c->b;
    kiln_lowered *in = kiln_copy(c->arena, loop->in, CARRIED + loop->carried_count, sizeof *in),
                 *out = operands(c, 1 + c->out_count);
    trial.region = kiln_region_create(c->b);
    in[INDEX].tensor = kiln_size_value(&trial, KILN_INT64, late_size(c->b, "iteration", 0));
    kiln_lower_subgraph(c, &trial, loop->block, in, out);
    return kiln_as_stack(c, &trial, out[1 + index], NULL);
}

/* The tensors that the run carries: one for a tensor, and two for a sequence. */
static kiln_values initial_tensors(open_loop *loop) {
    kiln_call *c = loop->c;
    kiln_values tensors = {0};
    for (size_t i = 0; i < loop->carried_count; i++) {
        kiln_lowered initial = loop->in[CARRIED + i];
        if (!kiln_is_sequence(initial)) {
            KILN_PUSH(c->arena, &tensors, tensor_in(c, initial));
            continue;
        }
        kiln_stack stack =
            initial.sequence && !initial.sequence->count ? foresee(loop, i) : (kiln_stack){0};
        stack = kiln_as_stack(c, c->b, initial, &stack);
        loop->ragged[i] = stack.ragged;
        KILN_PUSH(c->arena, &tensors, stack.items);
        KILN_PUSH(c->arena, &tensors, stack.sizes);
    }
    return tensors;
}

/* The reverse. Returns the tensors that follow. */
static kiln_value *const *as_operands(const open_loop *loop, kiln_builder *b,
                                      kiln_value *const *tensors, kiln_lowered *carried) {
    for (size_t i = 0; i < loop->carried_count; i++) {
        kiln_value *first = *tensors++;
        if (loop->in[CARRIED + i].tensor) {
            carried[i] = (kiln_lowered){first};
            continue;
        }
        kiln_value *sizes = kiln_slice(b, *tensors++, 0, kiln_size(b, 0), size_of(first, 0), 1);
        carried[i] = kiln_stack_operand(loop->c, (kiln_stack){first, sizes, loop->ragged[i]});
    }
    return tensors;
}

static kiln_value *loop_turn(void *user, kiln_builder *b, kiln_value *index,
                             kiln_value *const *carried, kiln_value **next) {
    open_loop *loop = user;
    kiln_call *c = loop->c;
    kiln_lowered *in = operands(c, CARRIED + loop->carried_count),
                 *out = operands(c, 1 + c->out_count);
    in[INDEX].tensor = add_k(b, index, (double)loop->turns_done);
    in[CONDITION].tensor = kiln_scalar(b, KILN_BOOL, 1);
    as_operands(loop, b, carried, in + CARRIED);
    kiln_lower_subgraph(c, b, loop->block, in, out);
    for (size_t i = 0; i < c->out_count; i++) {
        const kiln_stack *before = i < loop->carried_count ? in[CARRIED + i].stack : NULL;
        if (!before) {
            *next++ = tensor_in(c, out[1 + i]);
            continue;
        }
        kiln_stack after = kiln_as_stack(c, b, out[1 + i], before);
        loop->ragged[i] = kiln_ragged_together(b, before, &after);
        loop->is_stale |= loop->ragged[i] != before->ragged;
        *next++ = after.items;
        *next++ = after.sizes;
    }
    return goes_on(loop, b, out);
}

static void leave_to_the_run(open_loop *loop, kiln_dim trips) {
    kiln_call *c = loop->c;
    kiln_values initial = initial_tensors(loop);
    kiln_loop_body body = {loop_turn,
                           loop,
                           kiln_dim_plus(trips, -loop->turns_done),
                           loop->in[CONDITION].tensor,
                           initial.count,
                           c->out_count - loop->carried_count,
                           &loop->is_stale};
    kiln_value *const *scans =
        as_operands(loop, c->b, kiln_repeat(c, &body, initial.items), loop->in + CARRIED);
    for (size_t i = loop->carried_count; i < c->out_count; i++)
        KILN_PUSH(c->arena, &loop->scans[i], *scans++);
}

static kiln_value *lower_loop(kiln_call *c) {
    kiln_builder *b = c->b;
    size_t count = c->in_count > CARRIED ? c->in_count - CARRIED : 0;
    if (c->out_count < count) kiln_invalid(c, "it has fewer outputs than carried values");
    open_loop loop = {c,
                      kiln_subgraph_attribute(c, "body", CARRIED + count, 1 + c->out_count),
                      count,
                      operands(c, CARRIED + count),
                      .scans = KILN_NEW(c->arena, kiln_values, c->out_count),
                      .ragged = KILN_NEW(c->arena, uint32_t, count)};
    kiln_value *limit = kiln_scalar_input(c, 0, KILN_INT64, KILN_LARGEST_SIZE);
    kiln_dim trips = kiln_size_in(c, clamp_k(b, limit, 0, KILN_LARGEST_SIZE), 0);
    loop.in[CONDITION].tensor = kiln_scalar_input(c, CONDITION, KILN_BOOL, 1);
    bool has_only_tensors = true;
    for (size_t i = CARRIED; i < c->in_count; i++) {
        loop.in[i] = c->in[i];
        has_only_tensors &= c->in[i].tensor != NULL;
    }
    if (has_only_tensors || !unroll(&loop, trips)) leave_to_the_run(&loop, trips);
    memcpy(c->out, loop.in + CARRIED, count * sizeof *c->out);
    for (size_t i = count; i < c->out_count; i++)
        if (loop.scans[i].count)
            c->out[i].tensor = kiln_concat(b, loop.scans[i].items, loop.scans[i].count, 0);
    return NULL;
}

typedef struct {
    kiln_call *c;
    const kiln_block *block;
    size_t carried_count, scanned_count;
    kiln_value **scanned; /* each with its steps on the first axis */
} open_scan;

static kiln_value *scan_turn(void *user, kiln_builder *b, kiln_value *index,
                             kiln_value *const *carried, kiln_value **next) {
    const open_scan *loop = user;
    kiln_call *c = loop->c;
    kiln_lowered *in = operands(c, loop->block->inputs.count), *out = operands(c, c->out_count);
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
    open_scan loop = {c, kiln_subgraph_attribute(c, "body", in_count, c->out_count), states,
                      scanned, KILN_NEW(c->arena, kiln_value *, scanned)};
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

const kiln_operator kiln_loop_operators[] = {
    {"Loop", lower_loop},
    {"Scan", lower_scan},
    {0},
};
