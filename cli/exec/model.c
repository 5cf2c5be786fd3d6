/* The network that the flags describe. */
#include "exec/exec.h"

#include <limits.h>
#include <string.h>

static const struct {
    const char *name;
    kiln_dtype dtype;
} io_types[] = {{"fp32", KILN_FLOAT32}, {"fp16", KILN_FLOAT16}, {"bf16", KILN_BFLOAT16},
                {"int32", KILN_INT32},  {"int64", KILN_INT64},  {"uint8", KILN_UINT8},
                {"bool", KILN_BOOL}};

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

/* The type for tensor `index` of `count`, or 0 to leave it as it is. */
static kiln_dtype io_type(const cli_arguments *flags, const char *flag, size_t index,
                          size_t count) {
    exec_list entries = exec_values(flags, flag);
    if (!entries.count) return 0;
    if (entries.count != 1 && entries.count != count)
        cli_fail("--%s has %zu entries for %zu tensors", flag, entries.count, count);
    const char *entry = entries.items[entries.count == 1 ? 0 : index];
    exec_pair format = exec_split_pair(flag, entry);
    for (size_t i = 0; strstr(cli_format("+%s+", format.value), "+chw+") && i < CLI_COUNT(io_types);
         i++)
        if (strcmp(format.name, io_types[i].name) == 0) return io_types[i].dtype;
    cli_fail(
        "Kiln does not support --%s=%s; it takes the layout chw, with fp32, fp16, bf16, int32, int64, uint8 or bool",
        flag, entry);
}

static void choose_outputs(const cli_arguments *flags, kiln_network *network) {
    exec_list own = network_outputs(network), named = exec_values(flags, "output");
    exec_list chosen = named.count ? named : own;
    for (size_t i = 0; named.count && i < own.count; i++)
        CLI_CALL(kiln_network_unmark_output, network, own.items[i]);
    for (size_t i = 0; i < chosen.count; i++) {
        kiln_dtype dtype = io_type(flags, "outputIOFormats", i, chosen.count);
        if (named.count || dtype)
            CLI_CALL(kiln_network_mark_output, network, chosen.items[i], dtype);
    }
}

static void convert_inputs(const cli_arguments *flags, kiln_network *network) {
    exec_list names = exec_network_inputs(network);
    for (size_t i = 0; i < names.count; i++) {
        kiln_dtype dtype = io_type(flags, "inputIOFormats", i, names.count);
        if (dtype) CLI_CALL(kiln_network_convert_input, network, names.items[i], dtype);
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
