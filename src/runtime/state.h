/* A state's memory, as rows that each have room for some positions of its axis. */
#pragma once

#include "runtime/context.h"

static inline bool kiln_state_grows(const kiln_state *state) {
    return state->kind == KILN_STATE_FILLED || state->kind == KILN_STATE_APPENDED;
}

/* Copies the first `used->shape[axis]` positions of each row, on the context's stream. */
void kiln_copy_positions(const kiln_context *context, kiln_copy_kind kind, const kiln_tensor *used,
                         int axis, char *to, int64_t to_room, const char *from, int64_t from_room);

/* Whether the input lies where the run expects it, in its output's memory. */
bool kiln_state_is_in_place(const kiln_context *context, const kiln_input *input);

/* Copies there the states that do not, once inputs and outputs have their addresses. */
void kiln_bring_states(kiln_context *context);
