/* The data that a command runs on: read from files, or invented. */
#include "cli.h"
#include "npy.h"
#include "tensors.h"

#include <string.h>

cli_input *cli_add_input(cli_inputs *inputs, const char *name) {
    inputs->items = cli_grow(inputs->items, inputs->count, sizeof(cli_input));
    inputs->items[inputs->count] = (cli_input){name};
    return &inputs->items[inputs->count++];
}

cli_input *cli_find_input(const cli_inputs *inputs, const char *name) {
    for (size_t i = 0; i < inputs->count; i++)
        if (inputs->items[i].name && strcmp(inputs->items[i].name, name) == 0)
            return &inputs->items[i];
    return NULL;
}

cli_inputs cli_read_inputs(const cli_arguments *arguments) {
    cli_inputs inputs = {0};
    for (const char *value; (value = cli_value_at(arguments, "input", inputs.count));) {
        const char *equals = strchr(value, '=');
        const char *name = equals ? cli_format("%.*s", (int)(equals - value), value) : NULL;
        if (name && cli_find_input(&inputs, name))
            cli_wrong_usage(arguments->command, "input \"%s\" is given twice", name);
        cli_input *input = cli_add_input(&inputs, name);
        input->path = equals ? equals + 1 : value;
        cli_note_input(input->path);
        input->tensor = cli_read_npy(input->path);
    }
    return inputs;
}

/* NumPy makes float64 unasked, and has nothing narrower than float32 to offer for some types. */
static bool serves_for(kiln_dtype given, kiln_dtype wanted) {
    if (given == wanted || !cli_is_float(wanted)) return false;
    return given == KILN_FLOAT64 ||
           (given == KILN_FLOAT32 && wanted != KILN_FLOAT16 && wanted != KILN_FLOAT64);
}

static void convert_to(cli_input *input, kiln_dtype dtype) {
    if (input && serves_for(input->tensor.dtype, dtype))
        input->tensor = cli_convert(&input->tensor, dtype);
}

static bool is_state(const kiln_engine *engine, const char *name) {
    const char *input;
    for (size_t i = 0; (input = kiln_engine_state(engine, i, NULL)); i++)
        if (strcmp(input, name) == 0) return true;
    return false;
}

/* NULL unless there is just one, besides the state. */
static const char *only_input(const kiln_engine *engine) {
    const char *found = NULL, *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, NULL)); i++) {
        if (is_state(engine, name)) continue;
        if (found) return NULL;
        found = name;
    }
    return found;
}

void cli_match_inputs(cli_inputs *inputs, const kiln_engine *engine) {
    for (size_t i = 0; i < inputs->count; i++) {
        cli_input *input = &inputs->items[i];
        if (input->name) continue;
        input->name = only_input(engine);
        if (!input->name || inputs->count > 1)
            cli_fail("say which input %s is, as in --input NAME=%s", input->path, input->path);
    }
    kiln_tensor signature;
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, &signature)); i++)
        convert_to(cli_find_input(inputs, name), signature.dtype);
    for (size_t i = 0; (name = kiln_engine_default(engine, i, &signature)); i++)
        convert_to(cli_find_input(inputs, name), signature.dtype);
}

kiln_tensor cli_usual_input(const kiln_engine *engine, size_t index, size_t profile) {
    kiln_tensor tensor;
    int64_t min[KILN_MAX_RANK], max[KILN_MAX_RANK];
    const char *name = kiln_engine_input(engine, index, &tensor);
    if (!kiln_engine_input_range(engine, index, profile, min, tensor.shape, max))
        cli_fail("the engine has no profile %zu", profile);
    bool is_guess = false;
    for (int axis = 0; axis < tensor.rank; axis++) {
        if (tensor.shape[axis] >= 0) continue;
        tensor.shape[axis] = 1;
        is_guess = true;
    }
    if (is_guess)
        cli_warn("no shape is given for input \"%s\", so it is %s", name,
                 cli_shape_text(tensor.shape, tensor.rank));
    return tensor;
}

/* The one shape that --shape gives an input. A range is the builder's business. */
static bool find_shape(const cli_arguments *arguments, const char *name, kiln_tensor *tensor) {
    size_t length = strlen(name);
    const char *value;
    for (size_t i = 0; (value = cli_value_at(arguments, "shape", i)); i++)
        if (strncmp(value, name, length) == 0 && value[length] == '=')
            return cli_parse_shape(value + length + 1, tensor);
    return false;
}

void cli_invent_inputs(cli_inputs *inputs, const kiln_engine *engine,
                       const cli_arguments *arguments) {
    kiln_tensor tensor;
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, &tensor)); i++) {
        bool is_fixed = tensor.data;
        if (is_fixed || cli_find_input(inputs, name)) continue;
        if (!find_shape(arguments, name, &tensor)) tensor = cli_usual_input(engine, i, 0);
        cli_fill_uniform(&tensor, cli_is_float(tensor.dtype) ? -1 : 1, 1, (long)i);
        cli_add_input(inputs, name)->tensor = tensor;
    }
}

kiln_context *cli_bind_inputs(kiln_engine *engine, const cli_inputs *inputs) {
    kiln_context *context;
    CLI_CALL(kiln_context_create, engine, &context);
    for (size_t i = 0; i < inputs->count; i++) {
        const cli_input *input = &inputs->items[i];
        kiln_error error;
        if (kiln_context_set_input(context, input->name, &input->tensor, &error))
            cli_fail("%s%s", input->path ? cli_format("%s: ", input->path) : "", error.message);
    }
    return context;
}
