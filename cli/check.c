/* kiln check: compares an engine with the reference, tensor by tensor. */
#include "cli.h"
#include "images.h"
#include "kiln/inspect.h"

#include <math.h>

typedef struct {
    bool lists_all;
    size_t compared;
    const char *fault;
} verdict;

static void note(void *user, const kiln_comparison *row) {
    verdict *result = user;
    result->compared += row->error >= 0 && !row->is_output;
    if (row->fault) result->fault = cli_format("%s", row->fault);
    if (!row->is_output && !row->fault && !(result->lists_all && row->tensor)) return;
    const char *error = isinf(row->error) ? "not finite"
                        : row->error < 0  ? "-"
                                          : cli_format("%.1e", row->error);
    printf("%10s  %s%s", error, row->is_output ? "output " : "",
           row->tensor ? row->tensor : "(unnamed)");
    printf(*row->layer ? ", from %s\n" : "%s\n", row->layer);
}

static int run(const cli_arguments *arguments) {
    const char *path = arguments->operands[0];
    if (kiln_is_plan(path))
        cli_fail("%s is a plan; give the model, with the options that the plan was built with",
                 path);
    kiln_check_options options = {sizeof options,
                                  cli_number(arguments, "max-error", 0, 1e-12, 1e6)};
    cli_inputs inputs = cli_read_inputs(arguments);
    kiln_network *network = cli_read_network(path, cli_value(arguments, "weights"));
    kiln_engine *engine;
    CLI_CALL(kiln_build, network, arguments->config, &engine);
    cli_clear_progress();
    cli_match_inputs(&inputs, engine);
    cli_invent_inputs(&inputs, engine, arguments);
    kiln_context *context = cli_bind_inputs(engine, &inputs);

    verdict result = {cli_switch(arguments, "all")};
    printf("Device: %s\n\n%10s  %s\n", cli_device_text(engine), "Error", "Tensor");
    CLI_CALL(kiln_context_check, context, network, arguments->config, &options, note, &result);
    kiln_context_release(context);
    kiln_engine_release(engine);
    kiln_network_release(network);
    fflush(stdout);
    if (result.fault) cli_fail("%s", result.fault);
    printf("\nThe engine agrees with the reference (%zu stored tensors were compared).\n",
           result.compared);
    return 0;
}

const cli_command cli_check = {
    "check",
    "MODEL [OPTIONS]",
    "Finds the first layer where an engine goes wrong.",
    "Builds the model, and compares what each kernel stores with a plain evaluation of the model in "
    "its own types. Errors are relative L2. An input with no file is invented.",
    (const kiln_option[]){
        CLI_INPUT_FLAG,
        CLI_IMAGE_FLAGS,
        {"max-error", "E",
         "The most that an output may differ. The default is 1e-4 for FP32, 1e-2 for TF32 and FP16, 5e-2 for BF16 and 0.15 for 8 bits."},
        {"all", NULL, "Lists every tensor that was compared."},
        CLI_WEIGHTS_FLAG,
        {NULL}},
    .takes_options = true,
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
