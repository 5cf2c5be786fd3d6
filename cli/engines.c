/* The engine that a command's first operand names. */
#include "cli.h"

void cli_spare_model(const cli_arguments *arguments, const char *flag) {
    const char *path = cli_value(arguments, flag);
    if (cli_is_same_file(path, arguments->operands[0]) ||
        cli_is_same_file(path, cli_value(arguments, "weights")))
        cli_wrong_usage(arguments->command, "--%s would overwrite the model, %s", flag, path);
}

kiln_engine *cli_build_engine(const cli_arguments *arguments) {
    kiln_network *network;
    kiln_engine *engine;
    CLI_CALL(kiln_network_read, arguments->operands[0], cli_value(arguments, "weights"), &network);
    CLI_CALL(kiln_build, network, arguments->config, &engine);
    kiln_network_release(network);
    cli_clear_progress();
    return engine;
}

kiln_engine *cli_open_engine(const cli_arguments *arguments) {
    if (!kiln_is_plan(arguments->operands[0])) return cli_build_engine(arguments);
    if (cli_value(arguments, "precision"))
        cli_warn("--precision is ignored: a plan keeps the precision that it was built with");
    kiln_engine *engine;
    CLI_CALL(kiln_engine_load, arguments->operands[0], arguments->config, &engine);
    cli_clear_progress();
    return engine;
}

const char *cli_device_text(const kiln_engine *engine) {
    return cli_format("%s (%s)", kiln_engine_device(engine), kiln_engine_device_name(engine));
}
