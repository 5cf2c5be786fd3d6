/* The shapes of a session's state: how they start, and how much room a run needs. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/session.h"

#include <inttypes.h>

enum { FIRST_ROOM = 256 };

static bool is_settled(const kiln_dim *sources, kiln_dim size) {
    int symbol = kiln_dim_symbol_index(size);
    return kiln_dim_is_constant(size) || (symbol >= 0 && sources[symbol]);
}

static bool equate(kiln_dim *sources, kiln_dim open, kiln_dim settled) {
    if (kiln_dim_symbol_index(open) < 0 || is_settled(sources, open) ||
        !is_settled(sources, settled))
        return false;
    sources[kiln_dim_symbol_index(open)] =
        kiln_dim_is_constant(settled) ? settled : sources[kiln_dim_symbol_index(settled)];
    return true;
}

static bool follow_checks(kiln_dim *sources, const kiln_step *steps, size_t count) {
    bool has_changed = false;
    for (size_t i = 0; i < count; i++) {
        const kiln_check_attrs *check = &steps[i].check;
        if (steps[i].kind == KILN_STEP_CHECK && check->relation == KILN_CHECK_EQUAL)
            has_changed |=
                equate(sources, check->a, check->b) || equate(sources, check->b, check->a);
    }
    return has_changed;
}

static bool is_cache_axis(const kiln_held_state *state, int axis) {
    return kiln_state_grows(state->pair) && axis == state->pair->axis;
}

/* Exporters give one name to the batch of every input. */
static void follow_names(const kiln_dims *dims, kiln_dim *sources, kiln_dim size) {
    int symbol = kiln_dim_symbol_index(size);
    for (size_t other = 0; symbol >= 0 && !sources[symbol] && other < kiln_symbol_count(dims);
         other++)
        if (!strcmp(kiln_symbol_at(dims, other)->name, kiln_symbol_at(dims, (size_t)symbol)->name))
            sources[symbol] = sources[other];
}

void kiln_find_state_sources(kiln_context *context) {
    const kiln_program *program = context->engine->program;
    kiln_dim *sources = KILN_NEW(kiln_scratch(), kiln_dim, context->symbol_count);
    KILN_EACH (input, &context->inputs)
        for (int axis = 0; !input->state && axis < input->value->shape.rank; axis++) {
            kiln_dim size = input->value->shape.dim[axis];
            if (kiln_dim_symbol_index(size) >= 0) sources[kiln_dim_symbol_index(size)] = size;
        }
    while (follow_checks(sources, program->shape_checks.items, program->shape_checks.count) ||
           follow_checks(sources, program->steps.items, program->steps.count)) {
    }
    KILN_EACH (state, &context->session->states)
        for (int axis = 0; axis < state->input->value->shape.rank; axis++) {
            kiln_dim size = state->input->value->shape.dim[axis],
                     next = state->output->value->shape.dim[axis];
            if (is_cache_axis(state, axis)) continue;
            if (size == next || is_settled(sources, next))
                follow_names(program->dims, sources, size);
            equate(sources, size, next);
            int symbol = kiln_dim_symbol_index(size);
            state->sources[axis] = symbol < 0 ? size : sources[symbol];
        }
}

static int64_t first_size(const kiln_context *context, const kiln_held_state *state, int axis) {
    kiln_dim size = state->input->value->shape.dim[axis];
    if (state->sources[axis]) return kiln_dim_eval(state->sources[axis], context->session->symbols);
    if (is_cache_axis(state, axis)) return 0;
    if (state->asked.dtype) return state->asked.shape[axis];
    if (state->input->port->fallback) return state->input->port->fallback->shape[axis];
    if (size != state->output->value->shape.dim[axis]) return 0;
    if (kiln_dim_highest(size) >= INT32_MAX)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "nothing settles axis %d of the state \"%s\"; give the state a first value, or "
                   "build with a shape for it",
                   axis, state->input->port->name);
    return kiln_dim_highest(size);
}

static void demand_same_sizes(const kiln_context *context, const kiln_held_state *state) {
    for (int axis = 0; axis < state->value.rank; axis++) {
        kiln_dim source = state->sources[axis];
        int64_t wanted = source ? kiln_dim_eval(source, context->session->symbols) : 0;
        if (!source || wanted == state->value.shape[axis]) continue;
        kiln_text name = {.arena = kiln_scratch()};
        kiln_dim_print(&name, source);
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the session's state \"%s\" has a batch or other size of %" PRId64
                   " on axis %d, but this run has %s = %" PRId64
                   "; reset the session, or start another",
                   state->input->port->name, state->value.shape[axis], axis, name.data, wanted);
    }
}

static void bind_sizes(int64_t *symbols, const kiln_input *input) {
    for (int axis = 0; axis < input->tensor.rank; axis++) {
        int symbol = kiln_dim_symbol_index(input->value->shape.dim[axis]);
        if (symbol >= 0) symbols[symbol] = input->tensor.shape[axis];
    }
}

int64_t kiln_room_for_run(const kiln_context *context, const kiln_held_state *state) {
    const kiln_state *pair = state->pair;
    const int64_t *symbols = context->session->symbols;
    int64_t length = state->value.shape[pair->axis];
    int64_t needed = pair->kind == KILN_STATE_FILLED
                         ? length + kiln_dim_eval(pair->added, symbols)
                         : kiln_dim_eval(state->output->value->shape.dim[pair->axis], symbols);
    if (needed < length)
        kiln_raise(KILN_ERROR_ARGUMENT, "the inputs are too small to add to the state \"%s\"",
                   state->input->port->name);
    if (needed > state->limit)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the session is full: its state \"%s\" holds %" PRId64
                   " of a capacity of %" PRId64 " positions, and this run adds %" PRId64
                   "; reset the session, or build with a larger shape",
                   state->input->port->name, length, state->limit, needed - length);
    if (state->limit < INT32_MAX) return state->limit;
    int64_t room = state->has_value ? kiln_max(state->room, FIRST_ROOM) : FIRST_ROOM;
    while (room < needed) room *= 2;
    return kiln_min(room, INT32_MAX);
}

void kiln_shape_states(kiln_context *context) {
    struct kiln_session *session = context->session;
    session->is_placed = false;
    KILN_EACH (input, &context->inputs) {
        if (input->state) continue;
        if (!input->tensor.dtype && !input->port->present)
            kiln_raise(KILN_ERROR_ARGUMENT, "input \"%s\" has not been given", input->port->name);
        bind_sizes(session->symbols, input);
    }
    KILN_EACH (state, &session->states) {
        if (state->has_value) demand_same_sizes(context, state);
        for (int axis = 0; !state->has_value && axis < state->value.rank; axis++)
            state->value.shape[axis] = first_size(context, state, axis);
        state->input->tensor = state->value;
        bind_sizes(session->symbols, state->input);
    }
    KILN_EACH (state, &session->states) {
        int64_t room = kiln_state_grows(state->pair) ? kiln_room_for_run(context, state) : 0;
        if (state->pair->kind == KILN_STATE_FILLED)
            state->input->tensor.shape[state->pair->axis] = room;
        if (state->pair->kind == KILN_STATE_APPENDED)
            session->symbols[kiln_dim_symbol_index(state->pair->capacity)] = room;
        state->input->bytes = kiln_tensor_bytes(&state->input->tensor);
    }
}

void kiln_bind_capacities(kiln_context *context) {
    KILN_EACH (state, &context->session->states) {
        if (state->pair->kind != KILN_STATE_APPENDED) continue;
        int symbol = kiln_dim_symbol_index(state->pair->capacity);
        context->symbols[symbol] = context->session->symbols[symbol];
    }
}
