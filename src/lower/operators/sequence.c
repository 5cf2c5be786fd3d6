/* Sequences and optionals, as PyTorch writes them for lists of tensors. A sequence
 * costs nothing while its length and the positions in it are known, and else becomes a stack. */
#include "lower/operators/operators.h"
#include "lower/operators/stack.h"

enum { LONGEST_SEQUENCE = 1 << 12 };

static bool is_known(kiln_call *c, size_t index) {
    kiln_value *position = kiln_optional_input(c, index);
    const kiln_dim *known = position ? kiln_known_sizes(c->b, as_scalar(c->b, position)) : NULL;
    return !position || (known && kiln_dim_is_constant(*known));
}

/* The first input, or NULL if it must be a stack, given the position at input `index`. */
static const kiln_values *known_sequence(kiln_call *c, size_t index) {
    if (!c->in_count || !kiln_is_sequence(c->in[0])) kiln_invalid(c, "input 0 must be a sequence");
    return is_known(c, index) ? c->in[0].sequence : NULL;
}

/* From 0 to `last`, which stands for an absent input. */
static kiln_value *late_position(kiln_call *c, size_t index, kiln_dim length, kiln_dim last) {
    kiln_builder *b = c->b;
    if (!kiln_optional_input(c, index)) return kiln_size_value(b, KILN_INT64, last);
    kiln_value *position = kiln_scalar_input(c, index, KILN_INT64, 0);
    kiln_value *from_end = kiln_with_size(b, KILN_ADD, position, length);
    position = kiln_select(b, less_k(b, position, 0), from_end, position);
    return kiln_validated(b, KILN_VALID_POSITION, position, kiln_dim_plus(last, 1));
}

static kiln_values *new_output(kiln_call *c, size_t index, int64_t length) {
    if (length > LONGEST_SEQUENCE)
        kiln_unsupported(c, "the limit for a sequence is %d tensors", LONGEST_SEQUENCE);
    kiln_values *sequence = KILN_NEW(c->arena, kiln_values, 1);
    *sequence =
        (kiln_values){KILN_NEW(c->arena, kiln_value *, length), (size_t)length, (size_t)length};
    c->out[index].sequence = sequence;
    return sequence;
}

static size_t position_in(kiln_call *c, size_t index, int64_t length, int64_t last) {
    int64_t given = kiln_optional_input(c, index) ? kiln_fixed_int(c, kiln_input(c, index)) : last;
    int64_t position = given < 0 ? given + length : given;
    if (position < 0 || position > last)
        kiln_invalid(c, "there is no position %lld in a sequence of %lld", (long long)given,
                     (long long)length);
    return (size_t)position;
}

static kiln_value *lower_construct(kiln_call *c) {
    kiln_values *made = new_output(c, 0, (int64_t)c->in_count);
    for (size_t i = 0; i < c->in_count; i++) made->items[i] = kiln_input(c, i);
    return NULL;
}

static kiln_value *lower_length(kiln_call *c) {
    const kiln_values *sequence = known_sequence(c, 1);
    return sequence ? kiln_scalar(c->b, KILN_INT64, (double)sequence->count)
                    : kiln_size_value(c->b, KILN_INT64,
                                      size_of(kiln_as_stack(c, c->b, c->in[0], NULL).items, 0));
}

static kiln_value *lower_at(kiln_call *c) {
    const kiln_values *sequence = known_sequence(c, 1);
    if (sequence)
        return sequence
            ->items[position_in(c, 1, (int64_t)sequence->count, (int64_t)sequence->count - 1)];
    kiln_stack stack = kiln_as_stack(c, c->b, c->in[0], NULL);
    kiln_value *position = kiln_validated(c->b, KILN_VALID_INDEX, as_scalar(c->b, kiln_input(c, 1)),
                                          size_of(stack.items, 0));
    return kiln_stack_item(c->b, stack, position);
}

static kiln_stack inserted_late(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_stack added = kiln_stack_of_one(b, kiln_input(c, 1));
    kiln_stack stack = kiln_as_stack(c, b, c->in[0], &added);
    kiln_dim length = size_of(stack.items, 0);
    stack = kiln_stack_join(b, stack, added);
    if (!kiln_optional_input(c, 2)) return stack;
    kiln_value *position = late_position(c, 2, length, length);
    kiln_value *place = kiln_iota(b, KILN_INT64, size_of(stack.items, 0));
    kiln_value *source = sub(b, place, kiln_cast(b, less(b, position, place), KILN_INT64));
    return kiln_stack_pick(b, stack,
                           select_k(b, negation(b, equal(b, place, position)), source, -1));
}

static kiln_value *lower_insert(kiln_call *c) {
    const kiln_values *old = known_sequence(c, 2);
    if (!old) {
        c->out[0] = kiln_stack_operand(c, inserted_late(c));
        return NULL;
    }
    size_t position = position_in(c, 2, (int64_t)old->count, (int64_t)old->count);
    kiln_values *made = new_output(c, 0, (int64_t)old->count + 1);
    for (size_t i = 0; i < made->count; i++)
        made->items[i] = i == position ? kiln_input(c, 1) : old->items[i - (i > position)];
    return NULL;
}

static kiln_stack erased_late(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_stack stack = kiln_as_stack(c, b, c->in[0], NULL);
    kiln_dim length = size_of(stack.items, 0), last = kiln_dim_plus(length, -1);
    kiln_value *position = late_position(c, 1, length, last),
               *place = kiln_iota(b, KILN_INT64, last);
    return kiln_stack_pick(b, stack,
                           add(b, place, kiln_cast(b, at_most(b, position, place), KILN_INT64)));
}

static kiln_value *lower_erase(kiln_call *c) {
    const kiln_values *old = known_sequence(c, 1);
    if (!old) {
        c->out[0] = kiln_stack_operand(c, erased_late(c));
        return NULL;
    }
    size_t position = position_in(c, 1, (int64_t)old->count, (int64_t)old->count - 1);
    kiln_values *made = new_output(c, 0, (int64_t)old->count - 1);
    for (size_t i = 0; i < made->count; i++) made->items[i] = old->items[i + (i >= position)];
    return NULL;
}

/* SplitToSequence's parts have listed lengths, or else each has a `share` but for the last. */
typedef struct {
    kiln_value *x, *listed;
    int axis;
    kiln_dim share, count;
    bool squeezes;
} division;

/* As by ConstantOfShape. */
static bool is_filled(const kiln_value *x, double *element) {
    if (x->producer && x->producer->op == KILN_OP_BROADCAST) x = x->producer->in[0];
    return kiln_value_is_uniform(x, element);
}

static kiln_stack divided_late(kiln_call *c, const division *d) {
    kiln_builder *b = c->b;
    kiln_dim whole = size_of(d->x, d->axis);
    if (d->listed) {
        kiln_value *lengths = kiln_cast(b, flatten(b, d->listed), KILN_INT64);
        kiln_require_equal(b, kiln_size_in(c, kiln_reduce(b, KILN_COMBINE_SUM, lengths, 1), 0),
                           whole, "the parts' lengths must add up to the axis");
        double share;
        if (is_filled(lengths, &share) && share >= 0) {
            kiln_stack stack =
                kiln_stack_of_parts(b, d->x, d->axis, lengths, kiln_size(b, (int64_t)share));
            return (kiln_stack){stack.items, stack.sizes};
        }
        kiln_value *longest = maximum_k(b, kiln_reduce(b, KILN_COMBINE_MAX, lengths, 1), 0);
        return kiln_stack_of_parts(b, d->x, d->axis, lengths, kiln_size_in(c, longest, 0));
    }
    if (d->squeezes) return kiln_stack_of_rows(b, kiln_move_axis(b, d->x, d->axis, 0));
    kiln_value *starts = kiln_with_size(b, KILN_MUL, kiln_iota(b, KILN_INT64, d->count), d->share);
    kiln_value *left = sub(b, kiln_size_value(b, KILN_INT64, whole), starts);
    kiln_stack stack = kiln_stack_of_parts(b, d->x, d->axis,
                                           kiln_with_size(b, KILN_MIN, left, d->share), d->share);
    if (kiln_dim_mul(d->count, d->share) == whole) stack.ragged = 0;
    return stack;
}

static kiln_value *lower_split(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *split = kiln_optional_input(c, 1);
    division d = {x, split && split->shape.rank > 0 ? split : NULL,
                  kiln_axis_attribute(c, 0, x->shape.rank)};
    kiln_dim whole = size_of(x, d.axis), start = kiln_size(b, 0);
    d.share = split && !d.listed ? kiln_size_in(c, split, 1) : kiln_size(b, 1);
    /* By the standard a given share rules this out, but PyTorch writes unbind so. */
    d.squeezes = !d.listed && kiln_dim_is(d.share, 1) && !kiln_int_attribute(c, "keepdims", 1);
    d.count = d.listed ? kiln_element_count(b, split)
                       : kiln_dim_div(kiln_dim_plus(kiln_dim_add(whole, d.share), -1), d.share);
    if (!kiln_dim_is_constant(d.count) || kiln_dim_usual(d.count) > LONGEST_SEQUENCE) {
        c->out[0] = kiln_stack_operand(c, divided_late(c, &d));
        return NULL;
    }
    kiln_dim_span sizes = d.listed ? kiln_sizes_in(c, split, 0) : (kiln_dim_span){0};
    kiln_values *made = new_output(c, 0, kiln_dim_usual(d.count));
    for (size_t i = 0; i < made->count; i++) {
        kiln_dim size = d.listed              ? sizes.items[i]
                        : i + 1 < made->count ? d.share
                                              : kiln_dim_sub(whole, start);
        kiln_value *part = kiln_slice(b, x, d.axis, start, size, 1);
        made->items[i] = d.squeezes ? kiln_squeeze(b, part, d.axis) : part;
        start = kiln_dim_add(start, size);
    }
    return NULL;
}

static kiln_value *lower_concat(kiln_call *c) {
    const kiln_values *sequence = known_sequence(c, 1);
    bool stacks = kiln_int_attribute(c, "new_axis", 0);
    if (!sequence) {
        kiln_stack stack = kiln_as_stack(c, c->b, c->in[0], NULL);
        return kiln_stack_concat(
            c->b, stack, kiln_axis_attribute(c, 0, stack.items->shape.rank - !stacks), stacks);
    }
    if (!sequence->count) kiln_invalid(c, "its sequence is empty");
    int axis = kiln_axis_attribute(c, 0, sequence->items[0]->shape.rank + stacks);
    kiln_values parts = {0};
    KILN_EACH (item, sequence)
        KILN_PUSH(c->arena, &parts, stacks ? kiln_unsqueeze(c->b, *item, axis) : *item);
    return kiln_concat(c->b, parts.items, parts.count, axis);
}

typedef struct {
    kiln_call *c;
    const kiln_block *body;
    kiln_stack *stacks; /* by input, where that is a sequence */
} mapping;

static kiln_dim length_of(kiln_builder *b, kiln_lowered x) {
    return x.stack ? size_of(x.stack->items, 0) : kiln_size(b, (int64_t)x.sequence->count);
}

static const kiln_lowered *apply(const mapping *m, kiln_builder *b, const kiln_lowered *in) {
    kiln_call *c = m->c;
    kiln_lowered *out = KILN_NEW(c->arena, kiln_lowered, c->out_count);
    kiln_lower_subgraph(c, b, m->body, in, out);
    for (size_t i = 0; i < c->out_count; i++)
        if (!out[i].tensor) kiln_invalid(c, "its body must give tensors");
    return out;
}

static void map_known(const mapping *m, size_t length) {
    kiln_call *c = m->c;
    kiln_values **made = KILN_NEW(c->arena, kiln_values *, c->out_count);
    for (size_t i = 0; i < c->out_count; i++) made[i] = new_output(c, i, (int64_t)length);
    kiln_lowered *in = kiln_copy(c->arena, c->in, c->in_count, sizeof *in);
    for (size_t at = 0; at < length; at++) {
        for (size_t i = 0; i < c->in_count; i++)
            if (c->in[i].sequence) in[i] = (kiln_lowered){c->in[i].sequence->items[at]};
        const kiln_lowered *out = apply(m, c->b, in);
        for (size_t i = 0; i < c->out_count; i++) made[i]->items[at] = out[i].tensor;
    }
}

static const kiln_lowered *apply_at(const mapping *m, kiln_builder *b, kiln_value *position) {
    kiln_call *c = m->c;
    kiln_lowered *in = kiln_copy(c->arena, c->in, c->in_count, sizeof *in);
    for (size_t i = 0; i < c->in_count; i++)
        if (kiln_is_sequence(in[i]))
            in[i] = (kiln_lowered){kiln_stack_item(b, m->stacks[i], position)};
    return apply(m, b, in);
}

/* Carries the two tensors of each result. */
static kiln_value *map_turn(void *user, kiln_builder *b, kiln_value *index,
                            kiln_value *const *carried, kiln_value **next) {
    const mapping *m = user;
    const kiln_lowered *out = apply_at(m, b, index);
    for (size_t i = 0; i < m->c->out_count; i++) {
        kiln_stack added = kiln_stack_of_one(b, out[i].tensor);
        kiln_stack all =
            kiln_stack_join(b, (kiln_stack){carried[2 * i], carried[2 * i + 1]}, added);
        next[2 * i] = all.items;
        next[2 * i + 1] = all.sizes;
    }
    return NULL;
}

static void map_late(mapping *m, kiln_dim length) {
    kiln_call *c = m->c;
    kiln_builder *b = c->b, trial = *b;
    m->stacks = KILN_NEW(c->arena, kiln_stack, c->in_count);
    for (size_t i = 0; i < c->in_count; i++)
        if (kiln_is_sequence(c->in[i])) m->stacks[i] = kiln_as_stack(c, b, c->in[i], NULL);
    /* A turn in a region that is thrown away tells the results' ranks, and which sizes vary. */
    trial.region = kiln_region_create(b);
    const kiln_lowered *foreseen =
        apply_at(m, &trial, kiln_parameter(&trial, KILN_INT64, &(kiln_shape){0}));
    kiln_value **tensors = KILN_NEW(c->arena, kiln_value *, 2 * c->out_count);
    for (size_t i = 0; i < c->out_count; i++) {
        kiln_stack like = kiln_stack_of_one(&trial, foreseen[i].tensor);
        kiln_stack empty =
            kiln_as_stack(c, b, (kiln_lowered){.sequence = &(kiln_values){0}}, &like);
        tensors[2 * i] = empty.items;
        tensors[2 * i + 1] = empty.sizes;
    }
    tensors =
        kiln_repeat(c, &(kiln_loop_body){map_turn, m, length, NULL, 2 * c->out_count}, tensors);
    for (size_t i = 0; i < c->out_count; i++) {
        kiln_stack stack = {kiln_slice(b, tensors[2 * i], 0, kiln_size(b, 0), length, 1)};
        stack.sizes = kiln_slice(b, tensors[2 * i + 1], 0, kiln_size(b, 0), length, 1);
        for (int axis = 0; axis < foreseen[i].tensor->shape.rank; axis++)
            stack.ragged |= (uint32_t)kiln_dim_is_late(size_of(foreseen[i].tensor, axis))
                            << (axis + 1);
        c->out[i] = kiln_stack_operand(c, stack);
    }
}

static kiln_value *lower_map(kiln_call *c) {
    bool are_known = known_sequence(c, c->in_count);
    mapping m = {c, kiln_subgraph_attribute(c, "body", c->in_count, c->out_count)};
    kiln_dim length = length_of(c->b, c->in[0]);
    for (size_t i = 1; i < c->in_count; i++) {
        if (!kiln_is_sequence(c->in[i])) continue;
        kiln_require_equal(c->b, length, length_of(c->b, c->in[i]),
                           "its sequences must have one length");
        are_known &= !c->in[i].stack;
    }
    if (are_known)
        map_known(&m, c->in[0].sequence->count);
    else
        map_late(&m, length);
    return NULL;
}

static kiln_value *lower_optional(kiln_call *c) {
    if (c->in_count) c->out[0] = c->in[0];
    return NULL;
}

static kiln_value *lower_has_element(kiln_call *c) {
    return kiln_scalar(c->b, KILN_BOOL,
                       c->in_count && (c->in[0].tensor || kiln_is_sequence(c->in[0])));
}

const kiln_operator kiln_sequence_operators[] = {
    {"ConcatFromSequence", lower_concat},
    {"Optional", lower_optional},
    {"OptionalGetElement", lower_optional},
    {"OptionalHasElement", lower_has_element},
    {"SequenceAt", lower_at},
    {"SequenceConstruct", lower_construct},
    {"SequenceEmpty", lower_construct},
    {"SequenceErase", lower_erase},
    {"SequenceInsert", lower_insert},
    {"SequenceLength", lower_length},
    {"SequenceMap", lower_map},
    {"SplitToSequence", lower_split},
    {0},
};
