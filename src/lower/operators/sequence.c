/* Sequences and optionals inside a model, as PyTorch writes them for lists of tensors. They exist
 * only while building, so their lengths and positions must be known then. */
#include "lower/operators/operators.h"

enum { LONGEST_SEQUENCE = 1 << 12 };

static const kiln_values *sequence_input(kiln_call *c, size_t index) {
    if (index >= c->in_count || !c->in[index].sequence)
        kiln_invalid(c, "input %zu must be a sequence", index);
    return c->in[index].sequence;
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
    return kiln_scalar(c->b, KILN_INT64, (double)sequence_input(c, 0)->count);
}

static kiln_value *lower_at(kiln_call *c) {
    const kiln_values *sequence = sequence_input(c, 0);
    return sequence
        ->items[position_in(c, 1, (int64_t)sequence->count, (int64_t)sequence->count - 1)];
}

static kiln_value *lower_insert(kiln_call *c) {
    const kiln_values *old = sequence_input(c, 0);
    size_t position = position_in(c, 2, (int64_t)old->count, (int64_t)old->count);
    kiln_values *made = new_output(c, 0, (int64_t)old->count + 1);
    for (size_t i = 0; i < made->count; i++)
        made->items[i] = i == position ? kiln_input(c, 1) : old->items[i - (i > position)];
    return NULL;
}

static kiln_value *lower_erase(kiln_call *c) {
    const kiln_values *old = sequence_input(c, 0);
    size_t position = position_in(c, 1, (int64_t)old->count, (int64_t)old->count - 1);
    kiln_values *made = new_output(c, 0, (int64_t)old->count - 1);
    for (size_t i = 0; i < made->count; i++) made->items[i] = old->items[i + (i >= position)];
    return NULL;
}

static kiln_value *lower_split(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *split = kiln_optional_input(c, 1);
    int axis = kiln_axis_attribute(c, 0, x->shape.rank);
    bool listed = split && split->shape.rank > 0,
         squeezes = !split && !kiln_int_attribute(c, "keepdims", 1);
    kiln_dim_span sizes = listed ? kiln_sizes_in(c, split, 0) : (kiln_dim_span){0};
    kiln_dim whole = size_of(x, axis), start = kiln_size(b, 0),
             share = split && !listed ? kiln_size_in(c, split, 1) : kiln_size(b, 1);
    kiln_dim shares = kiln_dim_div(kiln_dim_plus(kiln_dim_add(whole, share), -1), share);
    kiln_values *made = new_output(c, 0,
                                   listed ? (int64_t)sizes.count
                                          : kiln_fixed_size(c, shares, "the length of a sequence"));
    for (size_t i = 0; i < made->count; i++) {
        kiln_dim size = listed                ? sizes.items[i]
                        : i + 1 < made->count ? share
                                              : kiln_dim_sub(whole, start);
        kiln_value *part = kiln_slice(b, x, axis, start, size, 1);
        made->items[i] = squeezes ? kiln_squeeze(b, part, axis) : part;
        start = kiln_dim_add(start, size);
    }
    return NULL;
}

static kiln_value *lower_concat(kiln_call *c) {
    const kiln_values *sequence = sequence_input(c, 0);
    if (!sequence->count) kiln_invalid(c, "its sequence is empty");
    bool stacks = kiln_int_attribute(c, "new_axis", 0);
    int axis = kiln_axis_attribute(c, 0, sequence->items[0]->shape.rank + stacks);
    kiln_values parts = {0};
    KILN_EACH (item, sequence)
        KILN_PUSH(c->arena, &parts, stacks ? kiln_unsqueeze(c->b, *item, axis) : *item);
    return kiln_concat(c->b, parts.items, parts.count, axis);
}

static kiln_value *lower_optional(kiln_call *c) {
    if (c->in_count) c->out[0] = c->in[0];
    return NULL;
}

static kiln_value *lower_has_element(kiln_call *c) {
    return kiln_scalar(c->b, KILN_BOOL, c->in_count && (c->in[0].tensor || c->in[0].sequence));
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
    {"SplitToSequence", lower_split},
    {0},
};
