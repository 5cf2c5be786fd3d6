#include "lower/operators/stack.h"

#include "lower/operators/operators.h"

static int rank_of(const kiln_stack *stack) { return stack->items->shape.rank; }

static kiln_value *leading(kiln_builder *b, kiln_value *x, int axis, kiln_dim count) {
    return kiln_slice(b, x, axis, kiln_size(b, 0), count, 1);
}

kiln_stack kiln_stack_of_rows(kiln_builder *b, kiln_value *items) {
    kiln_shape row = items->shape;
    kiln_dim rank = kiln_size(b, row.rank);
    row.dim[0] = kiln_size(b, 1);
    kiln_value *sizes = kiln_sizes(b, KILN_INT64, SHAPE(rank), row.dim);
    return (kiln_stack){items, kiln_broadcast(b, sizes, SHAPE(size_of(items, 0), rank))};
}

kiln_stack kiln_stack_of_one(kiln_builder *b, kiln_value *item) {
    return kiln_stack_of_rows(b, kiln_unsqueeze(b, item, 0));
}

/* The late sizes of `like` may belong to another region. */
static kiln_stack empty_like(kiln_builder *b, const kiln_stack *like) {
    kiln_shape shape = like->items->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (!axis || kiln_dim_is_late(shape.dim[axis])) shape.dim[axis] = kiln_size(b, 0);
    return kiln_stack_of_rows(b, filled(b, like->items->dtype, &shape, 0));
}

kiln_stack kiln_as_stack(kiln_call *c, kiln_builder *b, kiln_lowered sequence,
                         const kiln_stack *like) {
    if (sequence.stack) return *sequence.stack;
    if (!sequence.sequence) kiln_invalid(c, "it mixes a sequence with something else");
    if (!sequence.sequence->count) {
        if (!like) kiln_unsupported(c, "its sequence is empty, so its items have no known rank");
        return empty_like(b, like);
    }
    kiln_stack stack = kiln_stack_of_one(b, sequence.sequence->items[0]);
    for (size_t i = 1; i < sequence.sequence->count; i++)
        stack = kiln_stack_join(b, stack, kiln_stack_of_one(b, sequence.sequence->items[i]));
    return stack;
}

kiln_lowered kiln_stack_operand(kiln_call *c, kiln_stack stack) {
    return (kiln_lowered){.stack = kiln_copy(c->arena, &stack, 1, sizeof stack)};
}

kiln_stack kiln_stack_of_parts(kiln_builder *b, kiln_value *x, int axis, kiln_value *lengths,
                               kiln_dim longest) {
    kiln_value *starts = sub(b, kiln_cumulative(b, KILN_COMBINE_SUM, lengths, 0), lengths);
    starts = kiln_unsqueeze(b, starts, 1);
    kiln_value *parts = kiln_gather(b, x, add(b, starts, kiln_iota(b, KILN_INT64, longest)), axis);
    kiln_stack stack = kiln_stack_of_rows(b, kiln_move_axis(b, parts, axis, 0));
    kiln_value *is_cut = equal_k(b, kiln_iota(b, KILN_INT64, size_of(stack.sizes, 1)), axis + 1);
    stack.sizes = kiln_select(b, is_cut, kiln_unsqueeze(b, lengths, 1), stack.sizes);
    stack.ragged = 1U << (axis + 1);
    return stack;
}

uint32_t kiln_ragged_together(kiln_builder *b, const kiln_stack *first, const kiln_stack *second) {
    if (rank_of(first) != rank_of(second))
        kiln_reject(
            b, KILN_ERROR_UNSUPPORTED,
            "where the run decides a sequence's length or order, its items must have one rank");
    uint32_t ragged = first->ragged | second->ragged;
    for (int axis = 1; axis < rank_of(first); axis++)
        ragged |= (uint32_t)(size_of(first->items, axis) != size_of(second->items, axis)) << axis;
    return ragged;
}

kiln_stack kiln_stack_join(kiln_builder *b, kiln_stack first, kiln_stack second) {
    uint32_t ragged = kiln_ragged_together(b, &first, &second);
    for (int axis = 1; axis < rank_of(&first); axis++) {
        kiln_dim size = kiln_dim_max(size_of(first.items, axis), size_of(second.items, axis));
        first.items = kiln_pad_axis(b, first.items, axis, kiln_size(b, 0), size, 0);
        second.items = kiln_pad_axis(b, second.items, axis, kiln_size(b, 0), size, 0);
    }
    kiln_value *items = kiln_join(b, first.items, second.items, 0);
    return (kiln_stack){items, kiln_join(b, first.sizes, second.sizes, 0), ragged};
}

kiln_stack kiln_stack_pick(kiln_builder *b, kiln_stack stack, kiln_value *positions) {
    stack.items = kiln_gather(b, stack.items, positions, 0);
    stack.sizes = kiln_gather(b, stack.sizes, positions, 0);
    return stack;
}

static const kiln_dim *read_row(kiln_builder *b, kiln_value *sizes) {
    return kiln_read_sizes(b, sizes, 0, KILN_LARGEST_SIZE);
}

kiln_value *kiln_stack_item(kiln_builder *b, kiln_stack stack, kiln_value *position) {
    kiln_stack one = kiln_stack_pick(b, stack, position);
    for (int axis = 1; axis < rank_of(&stack); axis++)
        if (stack.ragged >> axis & 1)
            one.items = leading(b, one.items, axis - 1, read_row(b, one.sizes)[axis]);
    return one.items;
}

/* Drops the padding of the `axes`, on which the items must agree. */
static kiln_value *trimmed(kiln_builder *b, kiln_stack stack, uint32_t axes) {
    for (int axis = 1; axis < rank_of(&stack); axis++) {
        if (!(axes >> axis & 1)) continue;
        kiln_dim least = read_row(b, kiln_reduce(b, KILN_COMBINE_MIN, stack.sizes, 1))[axis];
        kiln_dim most = read_row(b, kiln_reduce(b, KILN_COMBINE_MAX, stack.sizes, 1))[axis];
        kiln_require_equal(b, least, most, "the items of the sequence must have one size");
        stack.items = leading(b, stack.items, axis, most);
    }
    return stack.items;
}

kiln_value *kiln_stack_concat(kiln_builder *b, kiln_stack stack, int axis, bool is_new) {
    kiln_dim length = size_of(stack.items, 0);
    kiln_require_at_most(b, kiln_size(b, 1), length, "the sequence must not be empty");
    uint32_t joined = is_new ? 0 : 1U << (axis + 1);
    kiln_value *x = trimmed(b, stack, stack.ragged & ~joined);
    if (is_new) return kiln_move_axis(b, x, 0, axis);
    x = kiln_move_axis(b, x, axis + 1, 1);
    kiln_dim longest = size_of(x, 1);
    kiln_shape rows = {x->shape.rank - 1, {kiln_dim_mul(length, longest)}};
    for (int i = 1; i < rows.rank; i++) rows.dim[i] = size_of(x, i + 1);
    x = kiln_reshape(b, x, &rows);
    if (stack.ragged & joined) {
        kiln_value *lengths = slice_k(b, stack.sizes, 1, axis + 1, 1);
        kiln_value *is_real = less(b, kiln_iota(b, KILN_INT64, longest), lengths);
        x = kiln_gather(b, x, kiln_nonzero_positions(b, is_real), 0);
    }
    return kiln_move_axis(b, x, 0, axis);
}
