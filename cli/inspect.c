/* kiln inspect: an engine's inputs, outputs and kernels. */
#include "images.h"
#include "page.h"
#include "tensors.h"

#include <stdlib.h>
#include <string.h>

static void print_ranges(const kiln_engine *engine, size_t index, int rank) {
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
    for (size_t profile = 0; kiln_engine_input_range(engine, index, profile, min, opt, max);
         profile++)
        if (profile || memcmp(min, max, (size_t)rank * sizeof *min) != 0)
            printf("    profile %zu: from %s to %s, tuned for %s\n", profile,
                   cli_shape_text(min, rank), cli_shape_text(max, rank), cli_shape_text(opt, rank));
}

static void print_port(const char *name, const kiln_tensor *signature) {
    printf("  %s: %s %s\n", name, kiln_dtype_name(signature->dtype),
           cli_shape_text(signature->shape, signature->rank));
}

static void print_summary(const kiln_engine *engine) {
    kiln_tensor signature;
    const char *name;
    printf("Device: %s\nTargets:", cli_device_text(engine));
    for (size_t i = 0; (name = kiln_engine_target(engine, i)); i++) printf(" %s", name);
    puts("\n\nInputs");
    for (size_t i = 0; (name = kiln_engine_input(engine, i, &signature)); i++) {
        print_port(name, &signature);
        print_ranges(engine, i, signature.rank);
    }
    puts("\nOutputs");
    for (size_t i = 0; (name = kiln_engine_output(engine, i, &signature)); i++)
        print_port(name, &signature);
}

static void print_kernel(void *count, const kiln_kernel_info *kernel) {
    const char *precision = kiln_dtype_name(kernel->precision);
    printf("  %4zu  %-9s %-36s %s\n", ++*(size_t *)count, precision ? precision : "",
           kernel->tactic, kernel->name);
}

/* Those of a target or, for NULL, those that run here. */
static void print_kernels(const kiln_engine *engine, const char *target) {
    size_t count = 0;
    printf("\nKernels%s\n  %4s  %-9s %-36s %s\n", target ? cli_format(" for %s", target) : "", "",
           "precision", "tactic", "layers");
    if (target) CLI_CALL(kiln_engine_list_kernels, engine, target, print_kernel, &count);
    while (!target && kiln_engine_kernel(engine, count))
        print_kernel(&count, kiln_engine_kernel(engine, count));
}

/* `list` is a value of --target, such as sm_86,8.9. */
static void print_targets(const kiln_engine *engine, const char *list) {
    for (char *at = (char *)list; (at = strpbrk(at, "0123456789"));) {
        long number = strtol(at, &at, 10);
        if (*at == '.') number = 10 * number + strtol(at + 1, &at, 10);
        const char *wanted = cli_format("sm_%ld", number), *name;
        for (size_t i = 0; (name = kiln_engine_target(engine, i)); i++)
            if (strncmp(name, wanted, strlen(wanted)) == 0) break;
        print_kernels(engine, name ? name : wanted);
    }
}

static cli_page_plan time_plan(const cli_arguments *arguments, kiln_engine *engine,
                               cli_inputs inputs) {
    cli_match_inputs(&inputs, engine);
    cli_invent_inputs(&inputs, engine, arguments);
    return (cli_page_plan){arguments->operands[0], cli_take_profile(engine, &inputs)};
}

/* `engine` is that of the first operand. The layers are those of --model or of an operand. */
static void write_page(const cli_arguments *arguments, kiln_engine *engine, cli_inputs inputs) {
    const char *source = cli_value(arguments, "model"), *weights = NULL;
    for (size_t i = 0; !source && i < arguments->operand_count; i++)
        if (!kiln_is_plan(arguments->operands[i])) {
            source = arguments->operands[i];
            weights = cli_value(arguments, "weights");
        }
    kiln_network *model = source ? cli_read_network(source, weights) : NULL;
    cli_page_plan plans[2] = {time_plan(arguments, engine, inputs)};
    kiln_engine *other = NULL;
    if (arguments->operand_count == 2) {
        cli_arguments rest = *arguments;
        rest.operands++;
        rest.operand_count--;
        other = cli_open_engine(&rest);
        plans[1] = time_plan(&rest, other, cli_read_inputs(arguments));
    }
    cli_write_page(cli_create(cli_value(arguments, "html")), plans, other ? 2 : 1, model, source);
    cli_commit();
    if (other) kiln_engine_release(other);
    if (model) kiln_network_release(model);
}

static int run(const cli_arguments *arguments) {
    const char *page = cli_value(arguments, "html");
    if (arguments->operand_count == 2 && (!page || cli_switch(arguments, "json")))
        cli_wrong_usage(arguments->command, "only --html shows two engines, so %s is one too many",
                        arguments->operands[1]);
    if (cli_value(arguments, "model") && !page)
        cli_wrong_usage(arguments->command, "--model goes with --html");
    cli_note_output("html", page);
    cli_inputs inputs = cli_read_inputs(arguments);
    kiln_engine *engine = cli_open_engine(arguments);
    if (page) write_page(arguments, engine, inputs);
    if (cli_switch(arguments, "json")) {
        const char *json;
        CLI_CALL(kiln_engine_describe, engine, &json);
        puts(json);
    } else if (!page) {
        print_summary(engine);
        if (!cli_value(arguments, "target")) print_kernels(engine, NULL);
        for (size_t i = 0; cli_value_at(arguments, "target", i); i++)
            print_targets(engine, cli_value_at(arguments, "target", i));
    }
    if (cli_value(arguments, "target") && (page || cli_switch(arguments, "json")))
        cli_warn("these kernels are for %s; only the text lists those of --target",
                 cli_device_text(engine));
    kiln_engine_release(engine);
    return 0;
}

const cli_command cli_inspect = {
    "inspect",
    "MODEL_OR_PLAN [--json] [--html FILE [OTHER]] [OPTIONS]",
    "Shows an engine's targets, inputs, outputs and kernels.",
    "With --target, the kernels are that card's, which need not be present.",
    (const kiln_option[]){
        {"json", NULL,
         "Prints everything as JSON, with the arena's layout and the model's metadata."},
        {"html", "FILE",
         "Times each kernel, and writes a page with the layers, the kernels and the arena. "
         "A second model or plan is shown beside the first."},
        {"model", "FILE", "The model that a plan was built from, for its layers on the page."},
        CLI_INPUT_FLAG,
        CLI_IMAGE_FLAGS,
        CLI_WEIGHTS_FLAG,
        {NULL}},
    .takes_options = true,
    .min_operands = 1,
    .max_operands = 2,
    .run = run,
};
