/* What a context that owns its state adds to a run. */
#pragma once

#include "runtime/state.h"

typedef struct {
    const kiln_state *pair;
    kiln_input *input;
    kiln_output *output;
    kiln_dynamic_buffer memory;
    bool has_value;
    bool is_spoilt;        /* by a run that failed */
    atomic_llong replayed; /* positions that the caller's graphs have added to `value` */
    kiln_tensor value;     /* its shape, with the positions that are filled on a cache's axis */
    int64_t room;          /* for positions, in `memory` */
    int64_t limit;         /* to which that may grow */
    kiln_tensor asked;     /* sizes that nothing else settles, if it has a dtype */
    kiln_dim
        sources[KILN_MAX_RANK]; /* of each size, in terms of the other inputs' sizes; or NULL */
} kiln_held_state;

struct kiln_session {
    KILN_LIST(kiln_held_state) states;
    int64_t *symbols;
    bool is_placed;   /* the memory suits the shapes that the context has accepted */
    bool is_running;  /* as opposed to being timed or checked */
    bool is_changing; /* the run's kernels have begun, and it has not yet advanced the state */
    kiln_arena *copy;
};

/* session_shapes.c */
void kiln_find_state_sources(kiln_context *context);
/* Gives the state's inputs their shapes, as the context begins to accept the others'. */
void kiln_shape_states(kiln_context *context);
/* The room that a cache needs for the shapes now accepted. */
int64_t kiln_room_for_run(const kiln_context *context, const kiln_held_state *state);
/* Sets the capacities, once the context has bound its other symbols. */
void kiln_bind_capacities(kiln_context *context);

/* session.c */
void kiln_prepare_session(kiln_context *context, bool is_captured);
void kiln_advance_session(kiln_context *context);
/* After a run has failed: no other may build on what it left. A cache can be truncated instead. */
void kiln_spoil_session(kiln_context *context);
