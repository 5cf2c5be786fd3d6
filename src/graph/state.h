/* State: an output that is the next value of an input. */
#pragma once

#include "graph/dim.h"

typedef enum {
    KILN_STATE_REPLACED, /* by a tensor of another shape, in other memory */
    /* For the rest, a run finds the input in the output's memory. */
    KILN_STATE_UPDATED, /* it keeps its shape */
    KILN_STATE_FILLED,  /* so does this cache, in which each run fills `added` more of `axis` */
    KILN_STATE_APPENDED /* `axis` grows, in memory that has room on it for `capacity` or more */
} kiln_state_kind;

typedef struct {
    uint32_t input, output;
    kiln_state_kind kind;
    int axis;
    union {
        kiln_dim added;
        kiln_dim capacity; /* a symbol that only a session sets */
    };
} kiln_state;

struct kiln_graph;

/* NULL if the input is no state. */
kiln_state *kiln_state_of_input(const struct kiln_graph *graph, size_t input);

/* Whether the pair's types and shapes allow for its kind. */
bool kiln_state_is_sound(const struct kiln_graph *graph, const kiln_state *state);

/* The shape of the memory that holds both the input and the output. */
kiln_shape kiln_state_extent(const struct kiln_graph *graph, const kiln_state *state);
