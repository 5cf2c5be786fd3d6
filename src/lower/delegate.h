/* Lowers a vendor's node through an operator that does the same job under other names. */
#pragma once

#include "lower/call.h"

typedef struct {
    size_t count;
    kiln_value *const *items; /* NULL for an absent one */
} kiln_operand_list;

typedef struct {
    size_t count;
    const kiln_attribute *items;
} kiln_attribute_list;

#define KILN_SPAN_OF(type, ...) KILN_COUNT(((type[]){__VA_ARGS__})), ((type[]){__VA_ARGS__})
/* Each operand is evaluated once. */
#define OPERANDS(...) ((kiln_operand_list){KILN_SPAN_OF(kiln_value *, __VA_ARGS__)})
#define ATTRIBUTES(...) ((kiln_attribute_list){KILN_SPAN_OF(kiln_attribute, __VA_ARGS__)})
#define NO_ATTRIBUTES ((kiln_attribute_list){0})
#define WITH_INTS(name, ...)                                                                       \
    { name, KILN_ATTRIBUTE_INTS, KILN_SPAN_OF(int64_t, __VA_ARGS__) }
#define WITH_FLOAT(name, value)                                                                    \
    { name, KILN_ATTRIBUTE_FLOATS, KILN_SPAN_OF(float, (float)(value)) }
#define WITH_TEXT(name, text)                                                                      \
    { name, KILN_ATTRIBUTE_STRING, strlen(text), text }

/* Lowers the newest version of `type` as part of this call, and returns its outputs. */
kiln_lowered *kiln_lower_as(kiln_call *c, const char *type, kiln_operand_list in,
                            kiln_attribute_list attributes, size_t out_count);
/* Its first output. It sees `attributes`, then the call's own. */
kiln_value *kiln_delegate(kiln_call *c, const char *type, kiln_operand_list in,
                          kiln_attribute_list attributes);
/* The same, and its other outputs become the call's. */
kiln_value *kiln_delegate_whole(kiln_call *c, const char *type, kiln_operand_list in,
                                kiln_attribute_list attributes);
/* The call's own inputs, with `first` in place of the first. */
kiln_operand_list kiln_inputs_with(kiln_call *c, kiln_value *first);
