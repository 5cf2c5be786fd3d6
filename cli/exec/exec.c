/* The order of work, and the inputs for the timed runs. */
#include "exec/exec.h"
#include "tensors.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_STREAMS = 256 };

static void fill_as_trtexec_does(kiln_tensor *tensor, long seed) {
    /* Such a list is likely to hold sizes, which must not be random. */
    if ((tensor->dtype == KILN_INT32 || tensor->dtype == KILN_INT64) && tensor->rank <= 1 &&
        cli_element_count(tensor) <= KILN_MAX_RANK) {
        cli_fill_uniform(tensor, 1, 1, seed);
        return;
    }
    switch (tensor->dtype) {
    case KILN_BOOL: cli_fill_uniform(tensor, 0, 2, seed); break;
    case KILN_UINT8:
    case KILN_UINT16:
    case KILN_UINT32:
    case KILN_UINT64: cli_fill_uniform(tensor, 0, 256, seed); break;
    case KILN_INT8:
    case KILN_INT16:
    case KILN_INT32:
    case KILN_INT64: cli_fill_uniform(tensor, -128, 128, seed); break;
    default: cli_fill_uniform(tensor, tensor->dtype == KILN_UINT4 ? 0 : -1, 1, seed);
    }
}

static void load_raw(cli_input *input, const char *path) {
    size_t size;
    kiln_tensor *tensor = &input->tensor;
    tensor->data = cli_read_file(path, &size);
    input->path = path;
    if (size == cli_byte_size(tensor)) return;
    /* TensorRT 8.6 narrows 64-bit inputs, so files made for it hold 32 bits. */
    if (tensor->dtype != KILN_INT64 || 2 * size != cli_byte_size(tensor))
        cli_fail("%s has %zu bytes, but input \"%s\" (%s %s) takes %zu", path, size, input->name,
                 kiln_dtype_name(tensor->dtype), cli_shape_text(tensor->shape, tensor->rank),
                 cli_byte_size(tensor));
    tensor->dtype = KILN_INT32;
    *tensor = cli_convert(tensor, KILN_INT64);
}

static cli_inputs make_inputs(const cli_arguments *flags, const kiln_engine *engine) {
    exec_list names = {0};
    for (const char *name; (name = kiln_engine_input(engine, names.count, NULL));)
        exec_append(&names, name);
    const char **shapes = exec_assign("shapes", exec_values(flags, "shapes"), names);
    const char **files = exec_assign("loadInputs", exec_values(flags, "loadInputs"), names);
    const char **usual = exec_assign(
        "optShapes", exec_values(flags, cli_value(flags, "loadEngine") ? "optShapes" : "shapes"),
        names);

    cli_inputs inputs = {0};
    for (size_t i = 0; i < names.count; i++) {
        kiln_tensor tensor;
        kiln_engine_input(engine, i, &tensor);
        bool is_fixed = tensor.data;
        if (is_fixed && !files[i]) continue;
        tensor = exec_input_to_run(flags, engine, i, shapes[i] ? shapes[i] : usual[i]);
        cli_input *input = cli_add_input(&inputs, names.items[i]);
        input->tensor = tensor;
        if (files[i])
            load_raw(input, files[i]);
        else
            fill_as_trtexec_does(&input->tensor, (long)i);
        exec_info("Input binding for %s with dimensions %s is created, from %s", input->name,
                  cli_shape_text(tensor.shape, tensor.rank), files[i] ? files[i] : "random values");
        if (cli_switch(flags, "dumpRawBindingsToFile"))
            exec_write_raw(input->name, "input", &input->tensor, files[i]);
    }
    return inputs;
}

static void infer(const cli_arguments *flags, kiln_engine *engine) {
    size_t streams = (size_t)exec_option(flags, "infStreams", 1, 1, MAX_STREAMS);
    double seconds = exec_option(flags, "duration", 3, -1, INT_MAX);
    kiln_bench_options options = {
        .warmup_ms = exec_option(flags, "warmUp", 200, 0, INT_MAX),
        .duration_ms = 1000 * (seconds < 0 ? 1 : seconds),
        .min_runs = (int64_t)exec_option(flags, "iterations", 10, 0, INT_MAX),
        .transfers = !cli_switch(flags, "noDataTransfers"),
    };
    cli_inputs inputs = make_inputs(flags, engine);
    kiln_context *contexts[MAX_STREAMS] = {NULL};
    for (size_t i = 0; i < streams; i++) contexts[i] = cli_bind_inputs(engine, &inputs);

    exec_info("Starting inference");
    cli_samples samples = cli_measure(contexts, streams, options);
    while (seconds < 0) {
        free(samples.items);
        samples = cli_measure(contexts, streams, options);
    }
    exec_report_times(flags, &samples);
    exec_report_outputs(flags, engine, contexts[0]);
    exec_report_profile(flags, engine, contexts[0]);
    for (size_t i = 0; i < streams; i++) kiln_context_release(contexts[i]);
}

/* Before any work, so that a mistake costs neither time nor a file. */
static void note_files(const cli_arguments *flags) {
    static const char *const read[] = {
        "onnx",          "deploy", "model",           "uff",
        "refitFromOnnx", "calib",  "timingCacheFile", "staticPlugins"};
    static const char *const written[] = {"saveEngine", "exportTimes", "exportOutput",
                                          "exportProfile", "exportLayerInfo"};
    for (size_t i = 0; i < CLI_COUNT(read); i++) cli_note_inputs(flags, read[i]);
    exec_list tensors = exec_values(flags, "loadInputs");
    for (size_t i = 0; i < tensors.count; i++)
        cli_note_input(exec_split_pair("loadInputs", tensors.items[i]).value);
    /* A plan may be refitted in place. */
    const char *plan = cli_value(flags, "loadEngine");
    if (!cli_is_same_file(plan, cli_value(flags, "saveEngine"))) cli_note_input(plan);
    for (size_t i = 0; i < CLI_COUNT(written); i++)
        cli_note_output(written[i], cli_value(flags, written[i]));
}

static int run(int argc, char **argv) {
    bool wants_help = argc < 2;
    for (int i = 1; i < argc; i++)
        wants_help |= strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0;
    if (wants_help) {
        exec_print_help();
        return 0;
    }
    if (strcmp(argv[0], "exec") == 0) argv[0] = "kiln exec";
    exec_begin(argc, argv);
    cli_arguments flags = exec_parse(argc, argv);
    note_files(&flags);
    kiln_engine *engine = exec_make_engine(&flags);
    exec_report_layers(&flags, engine);
    if (!cli_switch(&flags, "skipInference")) infer(&flags, engine);
    cli_commit();
    kiln_engine_release(engine);
    exec_passed();
    return 0;
}

const cli_command cli_exec = {"exec", .summary = "Builds and times a model with trtexec's flags.",
                              .run_unparsed = run};
