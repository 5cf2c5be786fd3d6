/* The data that a command runs on: read from files, or invented. */
#include "cli.h"
#include "images.h"
#include "npz.h"
#include "paths.h"
#include "tensors.h"

#include <math.h>
#include <stdlib.h>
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

static cli_input *add_from_file(cli_inputs *inputs, const char *name, const char *path) {
    if (name && cli_find_input(inputs, name))
        cli_wrong_usage(inputs->arguments->command, "input \"%s\" is given twice", name);
    cli_input *input = cli_add_input(inputs, name);
    input->path = path;
    return input;
}

static void add_arrays(cli_inputs *inputs, const char *name, const char *path, cli_arrays arrays) {
    for (size_t i = 0; i < (name ? 1 : arrays.count); i++) {
        const cli_array *array = &arrays.items[i];
        if (!name && array->problem && arrays.count > 1) {
            cli_warn("\"%s\" in %s is passed over: %s", array->name, path, array->problem);
            continue;
        }
        cli_input *input = add_from_file(inputs, name ? name : array->name, path);
        input->tensor = cli_array_for(&arrays, path, input->name, true);
        input->is_archived = !name && array->name;
    }
}

cli_inputs cli_read_inputs(const cli_arguments *arguments) {
    cli_inputs inputs = {.arguments = arguments};
    const char *value, *name;
    for (size_t i = 0, size; (value = cli_value_at(arguments, "input", i)); i++) {
        const char *path = cli_split_named_path(value, &name);
        cli_note_input(path);
        char *bytes = cli_read_file(path, &size);
        if (!cli_holds_arrays(bytes, size) && cli_is_image(path, bytes, size))
            add_from_file(&inputs, name, path)->is_image = true;
        else
            add_arrays(&inputs, name, path, cli_arrays_in(path, bytes, size));
        free(bytes);
    }
    return inputs;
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

/* The one shape that --shape gives an input, in any spelling that the library has accepted. A range
 * is the builder's business. */
static bool find_shape(const cli_arguments *arguments, const kiln_engine *engine, const char *name,
                       kiln_tensor *tensor) {
    static const char digits[] = "0123456789";
    const char *value;
    for (size_t i = 0; (value = cli_value_at(arguments, "shape", i)); i++) {
        const char *end = strrchr(value, strchr(value, '=') ? '=' : ':');
        const char *meant =
            end ? cli_format("%.*s", (int)(end - value), value) : only_input(engine);
        if (!meant || strcmp(meant, name) != 0) continue;
        char *at = (char *)(end ? end + 1 : value);
        bool has_commas = strchr(at, ',');
        kiln_tensor found = {tensor->dtype};
        for (; (at = strpbrk(at, digits)); found.rank++) {
            if (found.rank == KILN_MAX_RANK) return false;
            found.shape[found.rank] = strtoll(at, &at, 10);
        }
        if (has_commas && found.rank == 3 * tensor->rank) return false;
        *tensor = found;
        return true;
    }
    return false;
}

/* False if the engine has no such input. `form` has the shape that the engine is tuned for, but a
 * size with no range stays open. */
static bool find_form(const kiln_engine *engine, const char *wanted, kiln_tensor *form) {
    int64_t min[KILN_MAX_RANK];
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, form)); i++) {
        if (strcmp(name, wanted) != 0) continue;
        kiln_engine_input_range(engine, i, 0, min, form->shape, NULL);
        for (int axis = 0; axis < form->rank; axis++)
            if (min[axis] < 0) form->shape[axis] = -1;
        return true;
    }
    for (size_t i = 0; (name = kiln_engine_default(engine, i, form)); i++)
        if (strcmp(name, wanted) == 0) return true;
    return false;
}

/* An archive's only array serves whatever its name, and those that are no inputs are left out. */
static void sift_archived(cli_inputs *inputs, const kiln_engine *engine) {
    size_t kept = 0;
    kiln_tensor form;
    for (size_t i = 0; i < inputs->count; i++) {
        cli_input input = inputs->items[i];
        bool is_stray = input.is_archived && !find_form(engine, input.name, &form);
        if (is_stray && inputs->count > 1) {
            cli_warn("\"%s\" in %s is no input of the model", input.name, input.path);
            continue;
        }
        if (is_stray) input.name = NULL;
        inputs->items[kept++] = input;
    }
    inputs->count = kept;
}

static void convert_floats(cli_input *input, kiln_dtype dtype) {
    kiln_tensor given = input->tensor;
    if (given.dtype == dtype || !cli_is_float(given.dtype) || !cli_is_float(dtype)) return;
    input->tensor = cli_convert(&given, dtype);
    for (size_t i = 0, count = cli_element_count(&given); i < count; i++) {
        if (isfinite(cli_element(&input->tensor, i)) || !isfinite(cli_element(&given, i))) continue;
        cli_warn("%s holds %g, which is out of the range of %s", input->path,
                 cli_element(&given, i), kiln_dtype_name(dtype));
        break;
    }
}

void cli_match_inputs(cli_inputs *inputs, const kiln_engine *engine) {
    sift_archived(inputs, engine);
    for (size_t i = 0; i < inputs->count; i++) {
        cli_input *input = &inputs->items[i];
        if (!input->name && inputs->count == 1) input->name = only_input(engine);
        if (!input->name)
            cli_fail("say which input %s is, as in --input NAME=%s", input->path, input->path);
        kiln_tensor form;
        if (!find_form(engine, input->name, &form)) continue; /* the library says so */
        if (input->is_image) {
            if (!cli_value(inputs->arguments, "image-input"))
                find_shape(inputs->arguments, engine, input->name, &form);
            input->tensor = cli_read_image(inputs->arguments, input->path, &form);
        }
        convert_floats(input, form.dtype);
    }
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

void cli_invent_inputs(cli_inputs *inputs, const kiln_engine *engine,
                       const cli_arguments *arguments) {
    kiln_tensor tensor;
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, &tensor)); i++) {
        bool is_fixed = tensor.data;
        if (is_fixed || cli_find_input(inputs, name)) continue;
        if (!find_shape(arguments, engine, name, &tensor)) tensor = cli_usual_input(engine, i, 0);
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
