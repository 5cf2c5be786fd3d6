/* The network that the flags describe. */
#include "exec/exec.h"
#include "tensors.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    kiln_dtype dtype;
} io_types[] = {{"fp32", KILN_FLOAT32}, {"fp16", KILN_FLOAT16}, {"bf16", KILN_BFLOAT16},
                {"int32", KILN_INT32},  {"int64", KILN_INT64},  {"uint8", KILN_UINT8},
                {"bool", KILN_BOOL},    {"int8", KILN_INT8}};

/* By TensorFormat. */
static const char *const layouts[] = {"chw",   "chw2",   "hwc8", "chw4",         "chw16", "chw32",
                                      "dhwc8", "cdhw32", "hwc",  [11] = "hwc16", "dhwc"};

exec_list exec_network_inputs(const kiln_network *network) {
    exec_list names = {0};
    for (const char *name; (name = kiln_network_input(network, names.count, NULL));)
        exec_append(&names, cli_format("%s", name));
    return names;
}

static exec_list network_outputs(const kiln_network *network) {
    exec_list names = {0};
    for (const char *name; (name = kiln_network_output(network, names.count));)
        exec_append(&names, cli_format("%s", name));
    return names;
}

exec_format exec_format_of(const cli_arguments *flags, const char *flag, size_t index,
                           size_t count) {
    exec_list entries = exec_values(flags, flag);
    if (!entries.count) return (exec_format){0};
    if (entries.count != 1 && entries.count != count)
        cli_fail("--%s has %zu entries for %zu tensors", flag, entries.count, count);
    const char *entry = entries.items[entries.count == 1 ? 0 : index];
    exec_pair pair = exec_split_pair(flag, entry);
    const char *allowed = cli_format("+%s+", pair.value);
    for (size_t i = 0; i < CLI_COUNT(io_types); i++)
        for (size_t j = 0; strcmp(pair.name, io_types[i].name) == 0 && j < CLI_COUNT(layouts); j++)
            if (layouts[j] && strstr(allowed, cli_format("+%s+", layouts[j])))
                return (exec_format){io_types[i].dtype, (int32_t)j};
    cli_fail(
        "Kiln does not support --%s=%s; it takes fp32, fp16, bf16, int8, int32, int64, uint8 or bool, in any layout but the DLA's",
        flag, entry);
}

/* From the calibration cache. Without one, trtexec takes the range to be 2 or 4. */
static float scale_of(const cli_arguments *flags, const char *name, float usual_range) {
    const char *path = cli_value(flags, "calib"), *key = cli_format("\n%s: ", name);
    if (!path) {
        cli_warn("there is no --calib, so the range of \"%s\" is %g", name, usual_range);
        return usual_range / 127;
    }
    size_t size;
    const char *line = strstr(cli_read_file(path, &size), key);
    if (!line) cli_fail("%s has no scale for \"%s\", which is to be int8", path, name);
    union {
        uint32_t bits;
        float scale;
    } value = {(uint32_t)strtoul(line + strlen(key), NULL, 16)};
    return value.scale;
}

static void store_as(const cli_arguments *flags, kiln_network *network, const char *name,
                     exec_format format, float usual_range) {
    kiln_tensor inner;
    CLI_CALL(kiln_trt_set_format, network, name, format.layout);
    if (format.dtype != KILN_INT8) return;
    CLI_CALL(kiln_network_infer, network, name, &inner);
    if (cli_is_float(inner.dtype))
        CLI_CALL(kiln_network_set_scale, network, name, scale_of(flags, name, usual_range));
}

static void choose_outputs(const cli_arguments *flags, kiln_network *network) {
    exec_list own = network_outputs(network), named = exec_values(flags, "output");
    exec_list chosen = named.count ? named : own;
    for (size_t i = 0; named.count && i < own.count; i++)
        CLI_CALL(kiln_network_unmark_output, network, own.items[i]);
    for (size_t i = 0; i < chosen.count; i++) {
        exec_format format = exec_format_of(flags, "outputIOFormats", i, chosen.count);
        if (named.count || format.dtype)
            CLI_CALL(kiln_network_mark_output, network, chosen.items[i], format.dtype);
        store_as(flags, network, chosen.items[i], format, 4);
    }
}

static void convert_inputs(const cli_arguments *flags, kiln_network *network) {
    exec_list names = exec_network_inputs(network);
    for (size_t i = 0; i < names.count; i++) {
        exec_format format = exec_format_of(flags, "inputIOFormats", i, names.count);
        if (format.dtype)
            CLI_CALL(kiln_network_convert_input, network, names.items[i], format.dtype);
        store_as(flags, network, names.items[i], format, 2);
    }
}

/* Caffe and UFF networks take their batch from --maxBatch, whatever the file says. */
static void open_batch_axes(kiln_network *network) {
    exec_list names = exec_network_inputs(network);
    for (size_t i = 0; i < names.count; i++) {
        kiln_tensor signature;
        kiln_network_input(network, i, &signature);
        signature.shape[0] = -1;
        if (signature.rank > 0)
            CLI_CALL(kiln_network_set_input, network, names.items[i], &signature);
    }
}

/* TensorFlow's layers read channels last. */
static void take_channels_first(kiln_network *network, const char *name) {
    static const int64_t order[] = {0, 2, 3, 1};
    const char *moved = cli_format("%s (channels last)", name);
    const kiln_network_layer *reader;
    for (size_t i = 0; (reader = kiln_network_layer_at(network, i)); i++) {
        kiln_network_layer edited = *reader;
        const char **inputs = cli_alloc(reader->input_count, sizeof *inputs);
        for (size_t j = 0; j < reader->input_count; j++)
            inputs[j] = strcmp(reader->inputs[j], name) == 0 ? moved : reader->inputs[j];
        edited.inputs = inputs;
        CLI_CALL(kiln_network_replace_layer, network, i, &edited);
    }
    kiln_attribute permutation = {"perm", KILN_ATTRIBUTE_INTS, CLI_COUNT(order), order};
    kiln_network_layer transpose = {moved,
                                    "Transpose",
                                    .input_count = 1,
                                    .output_count = 1,
                                    .attribute_count = 1,
                                    .inputs = &name,
                                    .outputs = &moved,
                                    .attributes = &permutation};
    CLI_CALL(kiln_network_add_layer, network, &transpose);
}

static void declare_uff_input(const cli_arguments *flags, kiln_network *network,
                              const char *value) {
    exec_list parts = exec_split(value);
    if (parts.count < 2 || parts.count > KILN_MAX_RANK)
        cli_fail("--uffInput takes NAME,C,H,W, not \"%s\"", value);
    const char *name;
    kiln_tensor stated;
    for (size_t i = 0;
         (name = kiln_network_input(network, i, &stated)) && strcmp(name, parts.items[0]) != 0;)
        i++;
    if (!name)
        cli_fail("--uffInput names \"%s\", which is not an input of the model", parts.items[0]);

    kiln_tensor signature = {stated.dtype, (int32_t)parts.count, {-1}};
    for (size_t i = 1; i < parts.count; i++)
        signature.shape[i] = (int64_t)exec_number("uffInput", parts.items[i], 1, INT_MAX);
    /* The flag always has three sizes, so a vector is padded with ones. */
    while (stated.rank > 0 && signature.rank > stated.rank &&
           signature.shape[signature.rank - 1] == 1)
        signature.rank--;
    CLI_CALL(kiln_network_set_input, network, parts.items[0], &signature);
    if (signature.rank == 4 && !cli_switch(flags, "uffNHWC"))
        take_channels_first(network, parts.items[0]);
}

kiln_network *exec_read_model(const cli_arguments *flags) {
    const char *onnx = cli_value(flags, "onnx"), *deploy = cli_value(flags, "deploy");
    const char *uff = cli_value(flags, "uff"), *weights = cli_value(flags, "model");
    if (!!onnx + !!deploy + !!uff != 1)
        cli_fail("give one model, with --onnx, --deploy or --uff, or a plan with --loadEngine");
    if (onnx && (exec_option(flags, "maxBatch", 1, 0, INT_MAX) > 1 ||
                 exec_option(flags, "batch", 1, 0, INT_MAX) > 1))
        cli_fail("--batch and --maxBatch are for Caffe and UFF; give an ONNX model --shapes");
    if (deploy && !weights) cli_warn("there is no --model, so the weights are random");

    kiln_network *network = deploy ? cli_read_network(deploy, weights ? weights : "")
                                   : cli_read_network(onnx ? onnx : uff, NULL);
    for (size_t i = 0; cli_value_at(flags, "uffInput", i); i++)
        declare_uff_input(flags, network, cli_value_at(flags, "uffInput", i));
    if (!onnx) open_batch_axes(network);
    convert_inputs(flags, network);
    choose_outputs(flags, network);
    return network;
}
