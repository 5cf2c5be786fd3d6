#include "runtime/state.h"

#include "base/dtype.h"
#include "kiln/session.h"

const char *kiln_engine_state(const kiln_engine *engine, size_t index, const char **output) {
    const kiln_graph *graph = engine->plan.graph;
    if (index >= graph->states.count) return NULL;
    if (output) *output = graph->outputs.items[graph->states.items[index].output].name;
    return graph->inputs.items[graph->states.items[index].input].name;
}

void kiln_copy_positions(const kiln_context *context, kiln_copy_kind kind, const kiln_tensor *used,
                         int axis, char *to, int64_t to_room, const char *from, int64_t from_room) {
    if (!kiln_tensor_count(used)) return;
    int64_t rows = 1, position = (int64_t)kiln_dtype_size(used->dtype), count = used->shape[axis];
    for (int i = 0; i < used->rank; i++)
        if (i != axis) *(i < axis ? &rows : &position) *= used->shape[i];
    if (to_room == count && from_room == count) count *= rows, rows = 1;
    for (int64_t row = 0; row < rows; row++)
        context->device->ops->copy(context->device, kind, to + row * to_room * position,
                                   from + row * from_room * position, (size_t)(count * position),
                                   context->frame.stream);
}

bool kiln_state_is_in_place(const kiln_context *context, const kiln_input *input) {
    const kiln_state *state = input->state;
    if (!state || state->kind == KILN_STATE_REPLACED) return false;
    if (context->session) return true;
    const kiln_output *output = &context->outputs.items[state->output];
    return state->kind != KILN_STATE_APPENDED && input->tensor.data == output->destination &&
           kiln_is_written_directly(context, output);
}

void kiln_bring_states(kiln_context *context) {
    const kiln_graph *graph = context->engine->plan.graph;
    KILN_EACH (state, &graph->states) {
        const kiln_input *input = &context->inputs.items[state->input];
        const kiln_output *output = &context->outputs.items[state->output];
        if (state->kind == KILN_STATE_REPLACED || kiln_state_is_in_place(context, input)) continue;
        if (state->kind != KILN_STATE_APPENDED) {
            context->device->ops->copy(context->device, KILN_COPY_ON_DEVICE, output->address,
                                       input->address, input->bytes, context->frame.stream);
            continue;
        }
        int64_t length = input->tensor.shape[state->axis], room = output->tensor.shape[state->axis];
        KILN_ASSERT(length <= room);
        kiln_copy_positions(context, KILN_COPY_ON_DEVICE, &input->tensor, state->axis,
                            output->address, room, input->address, length);
    }
}
