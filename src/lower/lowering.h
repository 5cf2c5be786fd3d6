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

    /* By symbol. An input's size that has no range may be 0 until it is assumed not to be. */
    KILN_LIST(bool) may_be_empty;
    bool start_again;

    /* Hears of each tensor of the model's body as it gets its value; may be NULL. */
    void (*watch)(void *user, const char *name, const kiln_value *value);
    void *watch_user;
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

/* kiln_lower, for a lowering whose network, config and watch are set. */
kiln_graph *kiln_run_lowering(kiln_arena *arena, kiln_lowering *lowering);

/* Adds the graph's parameters and ports, and returns what each input stands for. */
kiln_operand *kiln_lower_inputs(kiln_lowering *lowering, kiln_builder *b);

/* Fills `lowering->operators`, and raises one error for all the layers that have none. */
void kiln_find_operators(kiln_lowering *lowering);

/* kiln_block_order, worked out once for each block. */
const kiln_layer_order *kiln_order_of(kiln_lowering *lowering, const kiln_block *block);

void kiln_lower_block(kiln_scope *scope, kiln_builder *b, const kiln_block *block,
                      const kiln_operand *in, kiln_operand *out);

const kiln_source *kiln_source_of(kiln_lowering *lowering, const kiln_network_layer *layer);
