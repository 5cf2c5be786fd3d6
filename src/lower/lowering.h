/* The state of one lowering, shared by the files that drive it. */
#pragma once

#include "lower/call.h"
#include "lower/lower.h"

typedef KILN_LIST(size_t) kiln_symbol_list;

/* A condition that the walk has forked on. */
typedef struct {
    kiln_dim condition;
    kiln_symbol_list symbols;
} kiln_asked;

/* An open size of an input, which an exporter has named. */
typedef struct {
    size_t input;
    int axis;
    size_t symbol;
} kiln_labelled_size;

typedef struct {
    kiln_arena *arena; /* for what the graph does not keep */
    const kiln_network *network;
    const kiln_config *config;
    kiln_graph *graph;
    kiln_map operators;       /* kiln_operator by qualified type */
    kiln_map sources;         /* kiln_source by layer */
    kiln_map orders;          /* kiln_layer_order by block */
    const char **next_values; /* by input: the output that it is paired with as state, or NULL */
    kiln_map settled_sizes;   /* of states, by input and axis; it outlasts an attempt */
    size_t layers_lowered, forks;
    KILN_LIST(kiln_asked) asked;
    size_t last_layer; /* unless 0, the walk stops after lowering so many */

    kiln_map shared_sizes; /* by a size's name, where it was first used */
    size_t *
        ties; /* sets of inputs' axes, within which a name means one size; NULL if it always does */
    KILN_LIST(kiln_labelled_size) labelled;
    bool only_infers; /* the graph will not run, so it folds little, never forks, and holds no loans
                       */

    /* An input's size that has no range may be 0, until it is assumed not to be. Sizes made before
     * that are not as simple as they could be, so the walk stops after its layer, to start again.
     */
    kiln_names not_empty;           /* by the symbol's name; it outlasts an attempt */
    KILN_LIST(size_t) may_be_empty; /* symbols */
    bool start_again;
    bool keeps_empty_batches; /* nothing is assumed of an input's first axis */
} kiln_lowering;

/* The turn counters of the loops that a layer lies in, innermost first. */
typedef struct kiln_turns {
    kiln_dim turn;
    const struct kiln_turns *outer;
} kiln_turns;

typedef struct kiln_assumption {
    kiln_dim condition;
    bool truth;
    uint64_t place; /* of the question that it answers, or 0 */
    const struct kiln_assumption *outer;
} kiln_assumption;

struct kiln_scope {
    kiln_lowering *lowering;
    kiln_scope *outer; /* NULL for the model's body and a function's */
    kiln_map names;
    const kiln_call *caller; /* of the function that this lies in, or NULL */
    const kiln_function *function;
    int depth;
    const kiln_turns *turns;

    const kiln_assumption *assumed;
    kiln_call *asker;   /* the layer that owns the block, if it can fork in its stead */
    size_t forks_until; /* in a fork: the count of layers lowered past which it forks no further */
};

/* Gives the lowering an empty graph in `home`. */
void kiln_begin_attempt(kiln_lowering *lowering, kiln_arena *home);

/* Adds the graph's parameters and ports, and returns what each input stands for. */
kiln_lowered *kiln_lower_inputs(kiln_lowering *lowering, kiln_builder *b);

void kiln_lower_outputs(kiln_lowering *lowering, kiln_builder *b, const kiln_lowered *made);

/* A graph that only tells the outputs' types and shapes. */
kiln_graph *kiln_lower_for_shapes(kiln_arena *arena, const kiln_network *network,
                                  const kiln_config *config);

/* Applies the options "inputs" and "outputs" to shallow copies of a network and its config. */
void kiln_cut(kiln_arena *arena, kiln_network *view, kiln_config *config);

/* Leaves only inputs' names among the keys of `config->shapes`, and fills `config->sizes`. */
void kiln_resolve_shape_keys(kiln_arena *arena, const kiln_block *body, kiln_config *config);

/* The graph's states are opened once it has inputs, and closed once it has outputs. */
void kiln_open_states(kiln_lowering *lowering);
/* False if the lowering must start again, having settled a size. */
bool kiln_close_states(kiln_lowering *lowering);
/* The number that the model holds an open size of a state to, or NULL. */
const int64_t *kiln_settled_size(kiln_lowering *lowering, const char *input, int axis);

/* Appends to the inputs those defaults that a run may replace. */
void kiln_open_defaults(kiln_arena *arena, kiln_block *body, const kiln_config *config);
/* After a failure, makes constants again of those that it names, or else of all. False if none is
 * left. */
bool kiln_freeze_defaults(kiln_block *body, const char *message);
/* `listed` may be NULL. */
kiln_declaration kiln_input_with_default(const kiln_declaration *listed, const kiln_weight *weight);

/* The first axes of inputs that have no range, and are assumed not to be empty. */
kiln_symbol_list kiln_assumed_batches(kiln_arena *arena, const kiln_graph *graph);
/* `general` is the same network lowered with no such assumption. */
bool kiln_empty_batches_give_nothing(const kiln_graph *graph, const kiln_graph *general);

/* Makes each axis a set of its own. */
void kiln_untie_sizes(kiln_lowering *lowering, size_t input_count);
/* Unites the sizes of one name that the graph so far relates. False if there were none. */
bool kiln_tie_sizes(kiln_lowering *lowering);
size_t kiln_tie_of(kiln_lowering *lowering, size_t input, int axis);

kiln_symbol_list kiln_symbols_in(kiln_arena *arena, kiln_dim size);

/* Fills `lowering->operators`, and raises one error for all the layers that have none. */
void kiln_find_operators(kiln_lowering *lowering);

/* kiln_block_order, worked out once for each block. */
const kiln_layer_order *kiln_order_of(kiln_lowering *lowering, const kiln_block *block);

/* False, with `out` unset, if it stopped short: to start again, at `last_layer`, or for its asker.
 */
bool kiln_lower_block(kiln_scope *scope, kiln_builder *b, const kiln_block *block,
                      const kiln_lowered *in, kiln_lowered *out);
/* The part of that which lowers the layers. */
bool kiln_walk(kiln_scope *scope, kiln_builder *b, const kiln_block *block);

/* Binds the layer's outputs, unless it has a question. */
kiln_question kiln_lower_layer(kiln_scope *scope, kiln_builder b, const kiln_network_layer *layer);
void kiln_suppose(kiln_scope *scope, kiln_question question, bool truth);

void kiln_bind(kiln_scope *scope, const char *name, kiln_lowered operand);
kiln_lowered kiln_look_up_name(kiln_scope *scope, kiln_builder *b, const char *name);

const kiln_source *kiln_source_of(kiln_lowering *lowering, const kiln_network_layer *layer);
