#include "steps.h"

#include "tensors.h"

#include <string.h>

/* The input of the state that has this input, or this output; NULL if there is none. */
static const char *find_state(const kiln_engine *engine, const char *name, bool is_output) {
    const char *input, *output;
    for (size_t i = 0; (input = kiln_engine_state(engine, i, &output)); i++)
        if (strcmp(is_output ? output : input, name) == 0) return input;
    return NULL;
}

static int64_t count_steps(const kiln_engine *engine, const cli_inputs *inputs) {
    int64_t steps = 0;
    for (size_t i = 0; i < inputs->count; i++) {
        const cli_input *input = &inputs->items[i];
        if (find_state(engine, input->name, false)) continue;
        if (!input->tensor.rank || !input->tensor.shape[0] ||
            (steps && input->tensor.shape[0] != steps))
            cli_fail("%s has the shape %s, but with --steps each input needs a first axis that "
                     "counts the same steps",
                     input->path, cli_shape_text(input->tensor.shape, input->tensor.rank));
        steps = input->tensor.shape[0];
    }
    if (!steps) cli_fail("--steps needs an --input that is no state, to count the steps");
    return steps;
}

static kiln_tensor item_of(kiln_tensor stack, int64_t index) {
    memmove(stack.shape, stack.shape + 1, (size_t)--stack.rank * sizeof *stack.shape);
    stack.data = (char *)stack.data + (size_t)index * cli_byte_size(&stack);
    return stack;
}

static void set_inputs(const kiln_engine *engine, kiln_context *session, const cli_inputs *inputs,
                       bool is_stacked, int64_t step) {
    for (size_t i = 0; i < inputs->count; i++) {
        const cli_input *input = &inputs->items[i];
        bool is_state = find_state(engine, input->name, false);
        if (is_state && step) continue;
        kiln_tensor tensor = is_stacked && !is_state ? item_of(input->tensor, step) : input->tensor;
        kiln_error error;
        if ((is_state ? kiln_session_set_state : kiln_context_set_input)(session, input->name,
                                                                         &tensor, &error))
            cli_fail("%s: %s", input->path, error.message);
    }
}

static kiln_tensor copy_of(kiln_tensor tensor) {
    size_t size = cli_byte_size(&tensor);
    void *data = cli_alloc(size + 1, 1);
    tensor.data = size ? memcpy(data, tensor.data, size) : data;
    return tensor;
}

static void stack_up(const char *name, kiln_tensor *stack, const kiln_tensor *item, int64_t step,
                     int64_t steps) {
    size_t size = cli_byte_size(item), axes = (size_t)item->rank * sizeof *item->shape;
    if (!step && item->rank < KILN_MAX_RANK) {
        *stack = (kiln_tensor){item->dtype, item->rank + 1, {steps}};
        memcpy(stack->shape + 1, item->shape, axes);
        stack->data = cli_alloc((size_t)steps, size + 1);
    }
    if (stack->rank != item->rank + 1 || memcmp(stack->shape + 1, item->shape, axes) != 0)
        cli_fail("output \"%s\" cannot be stacked, with the shape %s at step %lld", name,
                 cli_shape_text(item->shape, item->rank), (long long)step + 1);
    if (size) memcpy((char *)stack->data + (size_t)step * size, item->data, size);
}

kiln_tensor *cli_run_session(kiln_engine *engine, const cli_inputs *inputs, bool is_stacked) {
    kiln_context *session;
    CLI_CALL(kiln_session_create, engine, &session);
    size_t count = 0;
    while (kiln_engine_output(engine, count, NULL)) count++;
    kiln_tensor *outputs = cli_alloc(count, sizeof *outputs), tensor;
    int64_t steps = is_stacked ? count_steps(engine, inputs) : 1;
    for (int64_t step = 0; step < steps; step++) {
        set_inputs(engine, session, inputs, is_stacked, step);
        CLI_CALL(kiln_context_run, session);
        for (size_t i = 0; i < count; i++) {
            const char *name = kiln_engine_output(engine, i, NULL),
                       *state = find_state(engine, name, true);
            if (state && step + 1 < steps) continue;
            if (state)
                CLI_CALL(kiln_session_get_state, session, state, &tensor);
            else
                CLI_CALL(kiln_context_get_output, session, name, &tensor);
            if (is_stacked && !state)
                stack_up(name, &outputs[i], &tensor, step, steps);
            else
                outputs[i] = copy_of(tensor);
        }
    }
    kiln_context_release(session);
    return outputs;
}
