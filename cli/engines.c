/* The engine that a command's first operand names. */
#include "cli.h"

#include <string.h>

kiln_network *cli_read_network(const char *path, const char *weights_path) {
    kiln_network *network;
    CLI_CALL(kiln_network_read, path, weights_path, &network);
    for (size_t i = 0; kiln_network_file(network, i); i++)
        cli_note_input(cli_format("%s", kiln_network_file(network, i)));
    return network;
}

kiln_engine *cli_build_engine(const cli_arguments *arguments) {
    kiln_network *network =
        cli_read_network(arguments->operands[0], cli_value(arguments, "weights"));
    kiln_engine *engine;
    CLI_CALL(kiln_build, network, arguments->config, &engine);
    kiln_network_release(network);
    cli_clear_progress();
    return engine;
}

kiln_engine *cli_open_engine(const cli_arguments *arguments) {
    if (!kiln_is_plan(arguments->operands[0])) return cli_build_engine(arguments);
    if (cli_value(arguments, "precision"))
        cli_warn("--precision is ignored: a plan keeps the precision that it was built with");
    cli_note_input(arguments->operands[0]);
    cli_note_inputs(arguments, "weights");
    kiln_engine *engine;
    CLI_CALL(kiln_engine_load, arguments->operands[0], arguments->config, &engine);
    cli_clear_progress();
    return engine;
}

const char *cli_other_targets(const kiln_engine *engine) {
    const char *text = NULL, *name;
    for (size_t i = 0; (name = kiln_engine_target(engine, i)); i++) {
        if (strcmp(name, kiln_engine_device(engine)) == 0) continue;
        text = text ? cli_format("%s, %s", text, name) : name;
    }
    return text;
}

const char *cli_device_text(const kiln_engine *engine) {
    return cli_format("%s (%s)", kiln_engine_device(engine), kiln_engine_device_name(engine));
}
