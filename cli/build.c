/* kiln build: a model in, a plan out. */
#include "cli.h"

static kiln_engine *refit(const cli_arguments *arguments, const char *plan) {
    kiln_engine *earlier, *engine;
    kiln_network *network =
        cli_read_network(arguments->operands[0], cli_value(arguments, "weights"));
    CLI_CALL(kiln_engine_load, plan, arguments->config, &earlier);
    CLI_CALL(kiln_refit, earlier, network, arguments->config, &engine);
    return engine;
}

static int run(const cli_arguments *arguments) {
    const char *source = arguments->operands[0], *path = cli_value(arguments, "output");
    if (!path) cli_wrong_usage(arguments->command, "say where the plan goes, with -o PLAN");
    cli_refuse_checkpoint(source);
    /* A plan that is rebuilt or refitted is not noted, as it may be brought up to date in place. */
    cli_note_output("output", path);
    cli_note_inputs(arguments, "weights");

    double start = cli_seconds();
    kiln_engine *engine;
    if (cli_value(arguments, "refit"))
        engine = refit(arguments, cli_value(arguments, "refit"));
    else if (kiln_is_plan(source))
        CLI_CALL(kiln_rebuild, source, arguments->config, &engine);
    else
        engine = cli_build_engine(arguments);
    cli_clear_progress();
    CLI_CALL(kiln_engine_save, engine, path);

    const char *device = cli_device_text(engine);
    if (cli_value(arguments, "target") && cli_other_targets(engine))
        device = cli_format("%s, and this machine's %s,", cli_other_targets(engine), device);
    printf("Built %s (%.2f MB) for %s in %.1f s\n", path, (double)cli_stat(path).size / 1e6, device,
           cli_seconds() - start);
    kiln_engine_release(engine);
    return 0;
}

const cli_command cli_build = {
    "build",
    "MODEL -o PLAN [OPTIONS]",
    "Compiles and tunes a model, and saves the plan.",
    "MODEL is an ONNX, Caffe or UFF file, or a plan to which this device is to be added.\n"
    "It may also be a language model: a checkpoint's folder or hub name, or a GGUF file.",
    (const kiln_option[]){
        {"output", "PLAN", "The plan to write."},
        CLI_WEIGHTS_FLAG,
        {"refit", "OLD_PLAN", "Reuses the kernels of a plan of this model with other weights."},
        {NULL}},
    .takes_options = true,
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
