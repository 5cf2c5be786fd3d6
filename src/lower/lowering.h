/* The state of one lowering, shared by the files that drive it. */
#pragma once

#include "lower/call.h"
#include "lower/lower.h"

typedef struct {
    kiln_arena *arena; /* for what the graph does not keep */
    const kiln_network *network;
    const kiln_config *config;
    kiln_graph *graph;
    kiln_map operators; /* kiln_operator by qualified type */
    kiln_map sources;   /* kiln_source by layer */
    kiln_map orders;    /* kiln_layer_order by block */
    size_t layers_lowered;

    kiln_map shared_sizes; /* by a size's name, where it was first used */
    bool only_infers;      /* the graph will not run, and need not hold the network's loans */

    /* An input's size that has no range may be 0, until it is assumed not to be. Sizes made before
     * that are not as simple as they could be, so the walk stops after its layer, to start again.
     */
    kiln_names not_empty;           /* by the symbol's name; it outlasts an attempt */
    KILN_LIST(size_t) may_be_empty; /* symbols */
    bool start_again;
} kiln_lowering;

/* The turn counters of the loops that a layer lies in, innermost first. */
typedef struct kiln_turns {
    kiln_dim turn;
    const struct kiln_turns *outer;
} kiln_turns;

struct kiln_scope {
    kiln_lowering *lowering;
    kiln_scope *outer; /* NULL for the model's body and a function's */
    kiln_map names;
    const kiln_call *caller; /* of the function that this lies in, or NULL */
    const kiln_function *function;
    int depth;
    const kiln_turns *turns;
};

/* Gives the lowering an empty graph in `home`. */
void kiln_begin_attempt(kiln_lowering *lowering, kiln_arena *home);

/* Adds the graph's parameters and ports, and returns what each input stands for. */
kiln_lowered *kiln_lower_inputs(kiln_lowering *lowering, kiln_builder *b);

/* Fills `lowering->operators`, and raises one error for all the layers that have none. */
void kiln_find_operators(kiln_lowering *lowering);

/* kiln_block_order, worked out once for each block. */
const kiln_layer_order *kiln_order_of(kiln_lowering *lowering, const kiln_block *block);

/* Leaves `out` unset if it is the model's body, and the lowering must start again. */
void kiln_lower_block(kiln_scope *scope, kiln_builder *b, const kiln_block *block,
                      const kiln_lowered *in, kiln_lowered *out);

const kiln_source *kiln_source_of(kiln_lowering *lowering, const kiln_network_layer *layer);
