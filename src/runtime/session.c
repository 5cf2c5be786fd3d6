/* A session's state: its memory, and how runs and callers change it. */
#include "runtime/session.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "kiln/session.h"

#include <inttypes.h>

static void copy(const kiln_context *context, kiln_copy_kind kind, void *to, const void *from,
                 size_t size) {
    context->device->ops->copy(context->device, kind, to, from, size, context->frame.stream);
}

static void finish(const kiln_context *context) {
    context->device->ops->wait(context->device, context->frame.stream);
}

static void clear(const kiln_context *context, char *memory, size_t size) {
    static const char zeros[4096];
    size_t done = size < sizeof zeros ? size : sizeof zeros;
    copy(context, KILN_COPY_TO_DEVICE, memory, zeros, done);
    for (; done < size; done *= 2)
        copy(context, KILN_COPY_ON_DEVICE, memory + done, memory,
             done < size - done ? done : size - done);
}

/* Runs */

static size_t bytes_with_room(const kiln_held_state *state, int64_t room) {
    kiln_tensor whole = state->value;
    if (kiln_state_grows(state->pair)) whole.shape[state->pair->axis] = room;
    return kiln_tensor_bytes(&whole);
}

/* Nothing reads past an appended state's length, but a filled one's lengths are the caller's. */
static void start(kiln_context *context, kiln_held_state *state, int64_t room) {
    size_t size = bytes_with_room(state, room);
    char *memory = kiln_reserve(context, &state->memory, size, false);
    const kiln_tensor *fallback = state->input->port->fallback;
    if (fallback && !kiln_state_grows(state->pair) && kiln_tensor_bytes(fallback) == size)
        copy(context, KILN_COPY_TO_DEVICE, memory, fallback->data, size);
    else if (state->pair->kind != KILN_STATE_APPENDED)
        clear(context, memory, size);
    state->room = room;
    state->has_value = true;
}

static void make_room(kiln_context *context, kiln_held_state *state, int64_t room) {
    kiln_dynamic_buffer larger = {0};
    size_t size = bytes_with_room(state, room);
    kiln_reserve(context, &larger, size, false);
    if (state->pair->kind == KILN_STATE_FILLED) clear(context, larger.data, size);
    kiln_copy_positions(context, KILN_COPY_ON_DEVICE, &state->value, state->pair->axis, larger.data,
                        room, state->memory.data, state->room);
    finish(context);
    kiln_retire(context, &state->memory);
    state->memory = larger;
    state->room = room;
}

static void place(kiln_context *context, kiln_held_state *state) {
    const kiln_state *pair = state->pair;
    int64_t room = pair->kind == KILN_STATE_FILLED ? state->input->tensor.shape[pair->axis]
                   : pair->kind == KILN_STATE_APPENDED
                       ? kiln_dim_eval(pair->capacity, context->session->symbols)
                       : 0;
    if (!state->has_value) start(context, state, room);
    if (room != state->room) make_room(context, state, room);
    state->input->tensor.data = state->memory.data;
    if (pair->kind == KILN_STATE_REPLACED) return;
    state->output->tensor.data = state->output->destination = state->memory.data;
    state->output->capacity = state->memory.capacity;
}

static int64_t length_with(const kiln_held_state *state, int64_t replayed) {
    int64_t length = state->has_value ? state->value.shape[state->pair->axis] : 0;
    return replayed ? kiln_min(length + replayed, state->room) : length;
}

static void take_in_replays(kiln_context *context) {
    KILN_EACH (state, &context->session->states) {
        if (!state->replayed) continue;
        state->value.shape[state->pair->axis] =
            length_with(state, atomic_exchange(&state->replayed, 0));
        state->has_value = true;
        context->placement = NULL;
    }
}

void kiln_prepare_session(kiln_context *context, bool is_captured) {
    struct kiln_session *session = context->session;
    if (context->has_late_sizes) context->placement = NULL;
    take_in_replays(context);
    KILN_EACH (state, &session->states) {
        kiln_state_kind kind = state->pair->kind;
        if (state->is_spoilt)
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "a run that failed has changed the state \"%s\"; reset the session, or give "
                       "that state a value",
                       state->input->port->name);
        if (is_captured && (kind == KILN_STATE_APPENDED || kind == KILN_STATE_REPLACED))
            kiln_raise(
                KILN_ERROR_UNSUPPORTED,
                "the run cannot be captured into a CUDA graph: each run changes the shape of "
                "the state \"%s\"; run it outside the graph",
                state->input->port->name);
        if (context->placement && kind == KILN_STATE_FILLED &&
            kiln_room_for_run(context, state) != state->room)
            context->placement = NULL;
    }
    kiln_accept_shapes(context);
    if (!session->is_placed) {
        KILN_EACH (state, &session->states) place(context, state);
        if (is_captured) finish(context);
    }
    session->is_placed = session->is_running = true;
}

/* A merged decoder gives an empty batch in place of the keys that it has not changed. */
static bool is_placeholder(const kiln_held_state *state) {
    return state->value.rank && state->sources[0] && state->value.shape[0] &&
           !state->output->tensor.shape[0];
}

typedef struct {
    struct kiln_session *session;
    int64_t added[]; /* by state */
} replay;

static void count_replay(void *user) {
    const replay *step = user;
    for (size_t i = 0; i < step->session->states.count; i++)
        step->session->states.items[i].replayed += step->added[i];
}

static void advance_in_graph(kiln_context *context) {
    size_t count = context->session->states.count;
    replay *step = kiln_alloc(context->arena, 1, sizeof *step + count * sizeof(int64_t));
    step->session = context->session;
    bool fills = false;
    for (size_t i = 0; i < count; i++) {
        const kiln_state *pair = context->session->states.items[i].pair;
        if (pair->kind != KILN_STATE_FILLED) continue;
        step->added[i] = kiln_dim_eval(pair->added, context->symbols);
        fills = true;
    }
    if (fills)
        context->device->ops->call_in_graph(context->device, context->frame.stream, count_replay,
                                            step);
}

void kiln_spoil_session(kiln_context *context) {
    struct kiln_session *session = context->session;
    KILN_EACH (state, &session->states)
        state->is_spoilt |= state->pair->kind == KILN_STATE_UPDATED ||
                            (state->pair->kind == KILN_STATE_REPLACED && !session->is_changing);
}

void kiln_advance_session(kiln_context *context) {
    context->session->is_changing = false;
    if (context->frame.is_captured) {
        advance_in_graph(context);
        return;
    }
    KILN_EACH (state, &context->session->states) {
        const kiln_state *pair = state->pair;
        if (pair->kind == KILN_STATE_FILLED)
            state->value.shape[pair->axis] += kiln_dim_eval(pair->added, context->symbols);
        if (pair->kind == KILN_STATE_FILLED || pair->kind == KILN_STATE_UPDATED ||
            is_placeholder(state))
            continue;
        memcpy(state->value.shape, state->output->tensor.shape, sizeof state->value.shape);
        context->has_late_sizes = true;
        if (pair->kind == KILN_STATE_APPENDED) continue;
        kiln_dynamic_buffer old = state->memory;
        state->memory = state->output->own;
        state->output->own = old;
    }
}

/* Calls */

static void hold_states(kiln_context *context) {
    struct kiln_session *session = context->session =
        KILN_NEW(context->arena, struct kiln_session, 1);
    session->symbols = KILN_NEW(context->arena, int64_t, context->symbol_count);
    KILN_EACH (pair, &context->engine->plan.graph->states) {
        kiln_held_state state = {pair, &context->inputs.items[pair->input],
                                 &context->outputs.items[pair->output]};
        const kiln_value *value = state.input->value;
        state.value = (kiln_tensor){value->dtype, value->shape.rank, .memory = KILN_MEMORY_DEVICE};
        if (kiln_state_grows(pair)) state.limit = kiln_dim_highest(value->shape.dim[pair->axis]);
        state.output->tensor.memory = KILN_MEMORY_DEVICE;
        state.input->is_owned = state.output->is_owned = true;
        KILN_PUSH(context->arena, &session->states, state);
    }
    kiln_find_state_sources(context);
}

static void release_unless_taken(void *resource) {
    kiln_context_release(*(kiln_context **)resource);
}

kiln_status kiln_session_create(kiln_engine *engine, kiln_context **session, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(session);
    *session = NULL;
    KILN_REQUIRE(engine);
    if (!engine->plan.graph->states.count)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "the engine has no state; build it with the option state, as in past.*=present.*");
    kiln_context **fresh = KILN_NEW(kiln_scratch(), kiln_context *, 1);
    kiln_arena_defer(kiln_scratch(), release_unless_taken, (void *)fresh);
    kiln_error failure;
    if (kiln_context_create(engine, fresh, &failure))
        kiln_raise(failure.code, "%s", failure.message);
    hold_states(*fresh);
    *session = *fresh;
    *fresh = NULL;
    return kiln_guard_leave();
}

static void demand_session(const kiln_context *context, const char *function) {
    if (!context || !context->session)
        kiln_raise(KILN_ERROR_ARGUMENT, "%s needs a context from kiln_session_create", function);
}

static void take_over(kiln_context *context) {
    context->device->ops->enter(context->device, kiln_scratch());
    kiln_await_queued_run(context);
    take_in_replays(context);
    context->placement = NULL;
}

/* A graph of the caller's may be replayed with no run to clear the memory first. */
static void forget(kiln_context *context, kiln_held_state *state) {
    if (context->graphs && state->has_value) start(context, state, state->room);
    state->has_value = state->is_spoilt = false;
}

kiln_status kiln_session_reset(kiln_context *session, kiln_error *error) {
    KILN_GUARD(error);
    demand_session(session, __func__);
    take_over(session);
    KILN_EACH (state, &session->session->states) forget(session, state);
    finish(session);
    return kiln_guard_leave();
}

static kiln_held_state *find_state(const kiln_context *context, const char *name) {
    KILN_EACH (state, &context->session->states)
        if (!strcmp(state->input->port->name, name)) return state;
    kiln_raise(KILN_ERROR_ARGUMENT, "\"%s\" is no input that is state, as \"%s\" is", name,
               context->session->states.items[0].input->port->name);
}

static void set_capacity(kiln_context *context, kiln_held_state *state, const kiln_tensor *tensor) {
    if (kiln_state_grows(state->pair)) {
        int64_t capacity = tensor->shape[state->pair->axis];
        kiln_dim size = state->input->value->shape.dim[state->pair->axis];
        if (capacity < kiln_dim_lowest(size) || capacity > kiln_dim_highest(size))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "a capacity of %" PRId64 " for \"%s\" is outside the range %" PRId64
                       " to %" PRId64 "; build again with a shape range that holds it",
                       capacity, state->input->port->name, kiln_dim_lowest(size),
                       kiln_dim_highest(size));
        state->limit = capacity;
    }
    state->asked = *tensor;
    forget(context, state);
}

kiln_status kiln_session_set_state(kiln_context *session, const char *input,
                                   const kiln_tensor *tensor, kiln_error *error) {
    KILN_GUARD(error);
    demand_session(session, __func__);
    KILN_REQUIRE(input);
    KILN_REQUIRE(tensor);
    kiln_held_state *state = find_state(session, input);
    kiln_tensor given = *tensor;
    bool is_cache = kiln_state_grows(state->pair);
    int axis = state->pair->axis;
    /* A cache of a fixed capacity may be given partly filled. */
    if (is_cache && given.data && given.shape[axis] >= 0 && given.shape[axis] <= state->limit)
        given.shape[axis] = kiln_dim_lowest(state->input->value->shape.dim[axis]);
    kiln_check_signature(state->input, &given);
    size_t size = kiln_tensor_bytes(tensor);
    take_over(session);
    if (tensor->data) {
        state->has_value = false;
        copy(session,
             tensor->memory == KILN_MEMORY_HOST ? KILN_COPY_TO_DEVICE : KILN_COPY_ON_DEVICE,
             kiln_reserve(session, &state->memory, size, false), tensor->data, size);
        memcpy(state->value.shape, tensor->shape, sizeof tensor->shape);
        state->room = is_cache ? tensor->shape[axis] : 0;
        state->has_value = true;
        state->is_spoilt = false;
    } else {
        set_capacity(session, state, tensor);
    }
    finish(session);
    return kiln_guard_leave();
}

kiln_status kiln_session_get_state(kiln_context *session, const char *input, kiln_tensor *tensor,
                                   kiln_error *error) {
    KILN_GUARD(error);
    demand_session(session, __func__);
    KILN_REQUIRE(input);
    KILN_REQUIRE(tensor);
    const kiln_held_state *state = find_state(session, input);
    session->device->ops->enter(session->device, kiln_scratch());
    kiln_await_queued_run(session);
    take_in_replays(session);
    kiln_tensor value = state->has_value ? state->value : kiln_signature(state->input->value);
    for (int axis = 0; !state->has_value && axis < value.rank; axis++)
        if (value.shape[axis] < 0 || (kiln_state_grows(state->pair) && axis == state->pair->axis))
            value.shape[axis] = 0;
    kiln_arena_destroy(session->session->copy);
    session->session->copy = NULL;
    kiln_arena *arena = session->session->copy = kiln_arena_create(session->arena);
    value.data = kiln_alloc(arena, kiln_tensor_bytes(&value) + 1, 1);
    value.memory = KILN_MEMORY_HOST;
    if (state->has_value && kiln_state_grows(state->pair))
        kiln_copy_positions(session, KILN_COPY_TO_HOST, &value, state->pair->axis, value.data,
                            value.shape[state->pair->axis], state->memory.data, state->room);
    else if (state->has_value)
        copy(session, KILN_COPY_TO_HOST, value.data, state->memory.data, kiln_tensor_bytes(&value));
    finish(session);
    *tensor = value;
    return kiln_guard_leave();
}

static int64_t length_of(const kiln_held_state *state) {
    return length_with(state, state->replayed);
}

int64_t kiln_session_length(const kiln_context *session) {
    if (!session || !session->session) return 0;
    KILN_EACH (state, &session->session->states)
        if (kiln_state_grows(state->pair)) return length_of(state);
    return 0;
}

kiln_status kiln_session_truncate(kiln_context *session, int64_t length, kiln_error *error) {
    KILN_GUARD(error);
    demand_session(session, __func__);
    take_in_replays(session);
    KILN_EACH (state, &session->session->states) {
        if (!kiln_state_grows(state->pair))
            kiln_raise(KILN_ERROR_UNSUPPORTED,
                       "the state \"%s\" is no cache that runs add to, so it cannot be truncated",
                       state->input->port->name);
        if (length < 0 || length > length_of(state))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "the session holds %" PRId64 " positions, so it cannot keep %" PRId64,
                       length_of(state), length);
    }
    KILN_EACH (state, &session->session->states) state->value.shape[state->pair->axis] = length;
    session->placement = NULL;
    return kiln_guard_leave();
}
