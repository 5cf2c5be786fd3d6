/* A sequence whose length or order the run decides, held in two tensors. */
#pragma once

#include "lower/call.h"

struct kiln_stack {
    kiln_value *items; /* [length, ...], each padded at its ends to the largest */
    kiln_value *sizes; /* int64 [length, axes of `items`]: 1, then each item's true sizes */
    uint32_t ragged;   /* the axes of `items` on which those may differ from the padded size */
};

kiln_stack kiln_stack_of_rows(kiln_builder *b, kiln_value *items);
kiln_stack kiln_stack_of_one(kiln_builder *b, kiln_value *item);
/* Of either form of sequence. One that is known to be empty takes after `like`, if it is given. */
kiln_stack kiln_as_stack(kiln_call *c, kiln_builder *b, kiln_lowered sequence,
                         const kiln_stack *like);
kiln_lowered kiln_stack_operand(kiln_call *c, kiln_stack stack);

/* `x` cut along `axis` into parts of the `lengths`, which are at most `longest`. */
kiln_stack kiln_stack_of_parts(kiln_builder *b, kiln_value *x, int axis, kiln_value *lengths,
                               kiln_dim longest);
kiln_stack kiln_stack_join(kiln_builder *b, kiln_stack first, kiln_stack second);
kiln_stack kiln_stack_pick(kiln_builder *b, kiln_stack stack, kiln_value *positions);

kiln_value *kiln_stack_item(kiln_builder *b, kiln_stack stack, kiln_value *position);
/* The items, joined along one of their axes or else along a new one. */
kiln_value *kiln_stack_concat(kiln_builder *b, kiln_stack stack, int axis, bool is_new);

/* The axes that are ragged once the two meet. */
uint32_t kiln_ragged_together(kiln_builder *b, const kiln_stack *first, const kiln_stack *second);
