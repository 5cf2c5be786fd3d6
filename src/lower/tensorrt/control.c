/* TensorRT's loops, conditionals and assertions.
 *
 * Boundary layers outline a loop or a conditional in a flat network, and nest.c turns each into one
 * node before a build. Lowered where they stand, they give the types and shapes of the first turn,
 * which is what a program that is still adding layers asks for. */
#include "lower/tensorrt/domain.h"

enum { LAST_VALUE, CONCATENATE, REVERSE };

static kiln_value *lower_assertion(kiln_call *c) {
    kiln_builder *b = c->b;
    const char *message = kiln_string_attribute(c, "message", "");
    kiln_value *all = flatten(b, kiln_cast(b, kiln_input(c, 0), KILN_BOOL));
    if (!kiln_known_sizes(b, all))
        all = kiln_reduce(b, KILN_COMBINE_MIN, kiln_cast(b, all, KILN_INT32), 1);
    kiln_dim_span truths = kiln_sizes_in(c, all, 0);
    for (size_t i = 0; i < truths.count; i++)
        kiln_require_at_most(b, kiln_size(b, 1), truths.items[i],
                             kiln_format(b->graph->arena, "its assertion failed: %s", message));
    return NULL;
}

static kiln_value *lower_first_value(kiln_call *c) { return kiln_input(c, 0); }

static kiln_value *lower_iterator(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    return kiln_gather(c->b, x, kiln_scalar(c->b, KILN_INT64, 0),
                       kiln_axis_attribute(c, 0, x->shape.rank));
}

static kiln_dim unknown_size(kiln_builder *b) {
    return kiln_dim_new_symbol(b->graph->dims,
                               (kiln_symbol){"turns", 0, KILN_LARGEST_SIZE, 1, true});
}

static kiln_value *lower_loop_output(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *length = kiln_optional_input(c, 1);
    if (kiln_trt_enum(c, "kind", LAST_VALUE, REVERSE + 1) == LAST_VALUE) return x;
    int axis = kiln_axis_attribute(c, 0, kiln_checked_rank(c, x->shape.rank + 1));
    x = kiln_unsqueeze(c->b, x, axis);
    kiln_shape shape = x->shape;
    shape.dim[axis] = length ? kiln_size_in(c, length, 0) : unknown_size(c->b);
    return kiln_broadcast(c->b, x, &shape);
}

static kiln_value *lower_conditional_output(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0),
               *other = kiln_input_of_rank(c, 1, x->shape.rank, x->shape.rank);
    kiln_shape shape = x->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.dim[axis] != size_of(other, axis)) shape.dim[axis] = unknown_size(b);
    kiln_value *any = kiln_reduce(b, KILN_COMBINE_MAX, flatten(b, widened(b, x)), 1);
    return kiln_broadcast(b, kiln_cast(b, as_scalar(b, any), x->dtype), &shape);
}

/* The inputs of trt.Loop are the count of turns, the recurrences' first values, the tensors to
 * iterate over, and a length for each output. Its subgraphs take the recurrences and iterators:
 * "condition" gives whether a turn starts, and "body" the next values and then each output's. */
typedef struct {
    kiln_call *c;
    const kiln_block *body, *condition;
    size_t recurrences, iterators;
    kiln_value **iterated; /* each with its steps on the first axis, in order */
    kiln_ints kinds;
} loop;

static kiln_lowered *evaluate(const loop *l, kiln_builder *b, const kiln_block *block,
                              kiln_value *index, kiln_value *const *carried) {
    kiln_lowered *in = KILN_NEW(l->c->arena, kiln_lowered, block->inputs.count);
    kiln_lowered *out = KILN_NEW(l->c->arena, kiln_lowered, block->outputs.count);
    for (size_t i = 0; i < l->recurrences; i++) in[i].tensor = carried[i];
    for (size_t i = 0; i < l->iterators; i++)
        in[l->recurrences + i].tensor = kiln_gather(b, l->iterated[i], index, 0);
    kiln_lower_subgraph(l->c, b, block, in, out);
    for (size_t i = 0; i < block->outputs.count; i++)
        if (!out[i].tensor) kiln_invalid(l->c, "only tensors may leave a turn");
    return out;
}

static kiln_value *starts_turn(const loop *l, kiln_builder *b, kiln_value *index,
                               kiln_value *const *carried) {
    if (!l->condition) return NULL;
    return kiln_as_condition(b, evaluate(l, b, l->condition, index, carried)->tensor);
}

static kiln_value *turn(void *user, kiln_builder *b, kiln_value *index, kiln_value *const *carried,
                        kiln_value **next) {
    const loop *l = user;
    const kiln_lowered *out = evaluate(l, b, l->body, index, carried);
    for (size_t i = 0; i < l->recurrences; i++)
        next[i] = kiln_cast(b, out[i].tensor, carried[i]->dtype);
    for (size_t i = 0, scan = l->recurrences; i < l->kinds.count; i++)
        if (l->kinds.items[i] != LAST_VALUE) next[scan++] = out[l->recurrences + i].tensor;
    return starts_turn(l, b, add_k(b, index, 1), next);
}

static kiln_ints list_of(kiln_call *c, const char *name, size_t count) {
    kiln_ints list = kiln_ints_attribute(c, name);
    if (list.count != count) kiln_invalid(c, "attribute \"%s\" needs %zu values", name, count);
    return list;
}

static kiln_dim prepare_iterators(loop *l) {
    kiln_call *c = l->c;
    kiln_ints axes = list_of(c, "iterator_axes", l->iterators);
    kiln_ints reversed = list_of(c, "iterator_reversed", l->iterators);
    kiln_value *count = kiln_scalar_input(c, 0, KILN_INT64, KILN_LARGEST_SIZE);
    kiln_dim turns = kiln_size_in(c, clamp_k(c->b, count, 0, KILN_LARGEST_SIZE), 0);
    for (size_t i = 0; i < l->iterators; i++) {
        kiln_value *x = kiln_input(c, 1 + l->recurrences + i);
        x = kiln_move_axis(c->b, x, kiln_checked_axis(c, axes.items[i], x->shape.rank), 0);
        l->iterated[i] = reversed.items[i] ? kiln_reverse(c->b, x, 0) : x;
        if (!l->condition)
            kiln_require_at_most(c->b, turns, size_of(x, 0),
                                 "an iterator must last for every turn");
    }
    return turns;
}

static kiln_value *lower_loop(kiln_call *c) {
    kiln_builder *b = c->b;
    loop l = {c, .recurrences = (size_t)kiln_trt_enum(c, "recurrences", 0, c->in_count),
              .iterators = kiln_ints_attribute(c, "iterator_axes").count,
              .kinds = list_of(c, "output_kinds", c->out_count)};
    size_t inputs = l.recurrences + l.iterators, scans = 0;
    l.body = kiln_subgraph_attribute(c, "body", inputs, l.recurrences + c->out_count);
    if (kiln_has_attribute(c, "condition"))
        l.condition = kiln_subgraph_attribute(c, "condition", inputs, 1);
    l.iterated = KILN_NEW(c->arena, kiln_value *, l.iterators);
    kiln_dim turns = prepare_iterators(&l);
    kiln_value **first = KILN_NEW(c->arena, kiln_value *, l.recurrences);
    for (size_t i = 0; i < l.recurrences; i++) first[i] = kiln_input(c, 1 + i);
    for (size_t i = 0; i < c->out_count; i++) scans += l.kinds.items[i] != LAST_VALUE;
    kiln_value *starts = starts_turn(&l, b, kiln_scalar(b, KILN_INT64, 0), first);
    kiln_value **last =
        kiln_repeat(c, &(kiln_loop_body){turn, &l, turns, starts, l.recurrences, scans}, first);

    /* For a last value, the "axis" is the recurrence's place. */
    kiln_ints axes = list_of(c, "output_axes", c->out_count);
    for (size_t i = 0, scan = l.recurrences; i < c->out_count; i++) {
        if (l.kinds.items[i] == LAST_VALUE) {
            c->out[i].tensor = last[kiln_checked_axis(c, axes.items[i], (int)l.recurrences)];
            continue;
        }
        kiln_value *y = last[scan++], *length = kiln_optional_input(c, 1 + inputs + i);
        if (l.kinds.items[i] == REVERSE) y = kiln_reverse(b, y, 0);
        if (length) y = kiln_pad_axis(b, y, 0, kiln_size(b, 0), kiln_size_in(c, length, 0), 0);
        c->out[i].tensor =
            kiln_move_axis(b, y, 0, kiln_checked_axis(c, axes.items[i], y->shape.rank));
    }
    return NULL;
}

const kiln_operator kiln_trt_control_operators[] = {
    {"trt.Assertion", lower_assertion},
    {"trt.Condition", lower_first_value},
    {"trt.ConditionalInput", lower_first_value},
    {"trt.ConditionalOutput", lower_conditional_output},
    {"trt.Feedback", lower_first_value},
    {"trt.Iterator", lower_iterator},
    {"trt.Loop", lower_loop},
    {"trt.LoopOutput", lower_loop_output},
    {"trt.Recurrence", lower_first_value},
    {"trt.TripLimit", lower_first_value},
    {0},
};
