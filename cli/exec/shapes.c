/* The shapes to build for and to run with. For a shape tensor, the flags give its values. */
#include "exec/exec.h"
#include "tensors.h"

#include <limits.h>
#include <math.h>
#include <string.h>

enum { MIN, OPT, MAX, BOUNDS, MAX_PROFILE = 1000 };
static const char *const bound_flags[BOUNDS] = {"minShapes", "optShapes", "maxShapes"};

/* As the engine stores it. */
static void parse_shape(const char *flag, const char *text, kiln_trt_layout layout,
                        kiln_tensor *tensor) {
    bool has_values = layout.format == KILN_TRT_SHAPE_VALUES;
    if (!cli_parse_shape(has_values ? cli_format("0x%s", text) : text, tensor))
        cli_fail("--%s takes shapes such as 1x3x224x224, not \"%s\"", flag, text);
    kiln_trt_to_stored(&layout, tensor);
}

/* A shape flag belongs to the last --profile before it. */
static exec_list shapes_in_profile(const cli_arguments *flags, const char *flag, int profile) {
    const char *text = NULL;
    int current = 0;
    for (const cli_flag *at = flags->flags; at < flags->flags + flags->flag_count; at++) {
        if (strcmp(at->key, "profile") == 0)
            current = (int)exec_number("profile", at->value, 0, MAX_PROFILE);
        if (strcmp(at->key, flag) == 0 && current == profile)
            text = text ? cli_format("%s,%s", text, at->value) : at->value;
    }
    return exec_split(text);
}

/* For an input that no flag gives a shape. It leaves `range` as it is if the model fixes it. */
static void default_range(const cli_arguments *flags, const char *name, kiln_tensor input,
                          const char **range) {
    bool has_batch_axis = !cli_value(flags, "onnx") && input.rank > 0, is_guess = false;
    for (int axis = has_batch_axis; axis < input.rank; axis++) {
        is_guess |= input.shape[axis] < 0;
        if (input.shape[axis] < 0) input.shape[axis] = 1;
    }
    if (has_batch_axis) input.shape[0] = 1;
    const char *smallest = cli_shape_text(input.shape, input.rank);
    if (is_guess)
        cli_warn(
            "Dynamic dimensions required for input: %s, but no shapes were provided. Automatically overriding shape to: %s",
            name, smallest);
    if (is_guess || has_batch_axis) range[MIN] = range[OPT] = range[MAX] = smallest;
    if (!has_batch_axis) return;
    input.shape[0] = (int64_t)fmax(
        1, exec_option(flags, "maxBatch", exec_option(flags, "batch", 1, 0, INT_MAX), 0, INT_MAX));
    range[OPT] = range[MAX] = cli_shape_text(input.shape, input.rank);
}

static void fill_range(const char *name, const char **range) {
    if ((range[MIN] || range[MAX]) && !(range[MIN] && range[OPT] && range[MAX]))
        cli_warn(
            "input \"%s\" lacks one of --minShapes, --optShapes and --maxShapes, so another stands in",
            name);
    if (!range[OPT]) range[OPT] = range[MAX] ? range[MAX] : range[MIN];
    if (!range[MIN]) range[MIN] = range[OPT];
    if (!range[MAX]) range[MAX] = range[OPT];
}

static bool is_shape_tensor(const kiln_network *network, const char *name,
                            const kiln_tensor *input) {
    return !cli_is_float(input->dtype) && input->rank >= 0 && input->rank <= 1 &&
           (!input->rank || (input->shape[0] > 0 && input->shape[0] < KILN_MAX_RANK)) &&
           kiln_trt_is_shape_tensor(network, name);
}

/* Adds one profile's bounds. Those of a shape tensor are noted in `values` too. */
static void set_range(const cli_arguments *flags, const char *name, const char **range,
                      kiln_trt_layout layout, const char **values) {
    const char *option = name;
    for (int bound = 0; bound < BOUNDS; bound++) {
        kiln_tensor stored;
        parse_shape(bound_flags[bound], range[bound], layout, &stored);
        option = cli_format("%s%s%s", option, bound ? "," : "=",
                            cli_shape_text(stored.shape, stored.rank));
        for (int axis = 1; layout.format == KILN_TRT_SHAPE_VALUES && axis < stored.rank; axis++)
            *values = cli_format("%s%lld ", *values ? *values : "", (long long)stored.shape[axis]);
    }
    CLI_CALL(kiln_config_set, flags->config, "shape", option);
}

static void set_profile(const cli_arguments *flags, const kiln_network *network, int profile,
                        const char **values) {
    exec_list inputs = exec_network_inputs(network);
    const char **bounds[BOUNDS],
        **run = exec_assign("shapes", exec_values(flags, "shapes"), inputs);
    for (int i = 0; i < BOUNDS; i++)
        bounds[i] =
            exec_assign(bound_flags[i], shapes_in_profile(flags, bound_flags[i], profile), inputs);
    for (size_t i = 0; i < inputs.count; i++) {
        const char *range[BOUNDS] = {bounds[MIN][i], bounds[OPT][i], bounds[MAX][i]},
                   *name = inputs.items[i];
        if (!range[MIN] && !range[OPT] && !range[MAX]) range[OPT] = run[i];
        fill_range(name, range);
        kiln_tensor input;
        kiln_network_input(network, i, &input);
        int32_t format = range[OPT] && is_shape_tensor(network, name, &input)
                             ? KILN_TRT_SHAPE_VALUES
                             : exec_format_of(flags, "inputIOFormats", i, inputs.count).layout;
        if (!range[OPT]) default_range(flags, name, input, range);
        if (range[OPT])
            set_range(flags, name, range, kiln_trt_layout_for(format, &input), &values[i]);
    }
}

void exec_set_profiles(const cli_arguments *flags, kiln_network *network) {
    exec_list inputs = exec_network_inputs(network);
    const char **values = cli_alloc(inputs.count, sizeof *values);
    double last = 0;
    for (size_t i = 0; cli_value_at(flags, "profile", i); i++)
        last =
            fmax(last, exec_number("profile", cli_value_at(flags, "profile", i), 0, MAX_PROFILE));
    for (int profile = 0; profile <= (int)last; profile++)
        set_profile(flags, network, profile, values);
    for (size_t i = 0; i < inputs.count; i++) {
        if (!values[i]) continue;
        CLI_CALL(kiln_trt_set_format, network, inputs.items[i], KILN_TRT_SHAPE_VALUES);
        CLI_CALL(kiln_network_set_metadata, network,
                 cli_format("tensorrt.values:%s", inputs.items[i]), values[i]);
    }
}

/* trtexec runs a loaded engine with 1 for each open size. Here the profile must allow that. */
static void take_ones(const kiln_engine *engine, size_t index, size_t profile, kiln_tensor *usual) {
    kiln_tensor ones;
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
    const char *name = kiln_engine_input(engine, index, &ones);
    kiln_engine_input_range(engine, index, profile, min, opt, max);
    bool differs = false;
    for (int axis = 0; axis < ones.rank; axis++) {
        if (ones.shape[axis] >= 0) continue;
        if (min[axis] > 1) return;
        ones.shape[axis] = 1;
        differs |= usual->shape[axis] != 1;
    }
    if (!differs) return;
    memcpy(usual->shape, ones.shape, sizeof ones.shape);
    cli_warn("Shape missing for input with dynamic shape: %s. Automatically setting shape to: %s",
             name, cli_shape_text(ones.shape, ones.rank));
}

kiln_tensor exec_input_to_run(const cli_arguments *flags, const kiln_engine *engine, size_t index,
                              const char *given) {
    size_t profile = (size_t)exec_option(flags, "useProfile", 0, 0, INT_MAX);
    int64_t batch = (int64_t)exec_option(flags, "batch", 0, 0, INT_MAX);
    kiln_tensor tensor;
    const char *name = kiln_engine_input(engine, index, &tensor);
    if (given)
        parse_shape("shapes", given, kiln_trt_layout_of(engine, name), &tensor);
    else
        tensor = cli_usual_input(engine, index, profile);
    if (batch && !cli_value(flags, "onnx"))
        tensor.shape[0] = batch;
    else if (!given && cli_value(flags, "loadEngine"))
        take_ones(engine, index, profile, &tensor);
    return tensor;
}
