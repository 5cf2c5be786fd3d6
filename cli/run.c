/* kiln run: arrays or images in, .npy files out. */
#include "cli.h"
#include "images.h"
#include "npy.h"
#include "steps.h"
#include "tensors.h"

#include <string.h>

enum { STEM_LIMIT = 200 };

static bool is_taken(const char *stem, const char *const *stems, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (cli_is_same_name(stems[i], stem)) return true;
    return false;
}

/* An output's name as a file's, which stays inside the folder and differs from those before it. */
static const char *file_stem(const char *name, const char *const *earlier, size_t count) {
    const char *plain = cli_as_file_name(cli_format("%.*s", STEM_LIMIT, name)), *stem = plain;
    for (int copy = 2; is_taken(stem, earlier, count); copy++)
        stem = cli_format("%s-%d", plain, copy);
    return stem;
}

static void print_values(const kiln_tensor *tensor) {
    enum { SHOWN = 10 };
    size_t count = cli_element_count(tensor);
    for (size_t i = 0; i < count && i < SHOWN; i++) printf(" %g", cli_element(tensor, i));
    puts(count > SHOWN ? " ..." : "");
}

static const char **write_outputs(kiln_engine *engine, const kiln_tensor *outputs,
                                  const char *folder) {
    const char **stems = NULL, *name;
    cli_make_folder(folder);
    for (size_t i = 0; (name = kiln_engine_output(engine, i, NULL)); i++) {
        stems = cli_grow(stems, i, sizeof *stems);
        stems[i] = file_stem(name, stems, i);
        if (!outputs[i].dtype) continue;
        const char *path = cli_format("%s/%s.npy", folder, stems[i]);
        cli_note_output("output-dir", path);
        cli_write_npy(cli_create(path), &outputs[i]);
    }
    cli_commit();
    return stems;
}

static kiln_tensor *run_once(kiln_engine *engine, kiln_context *context) {
    CLI_CALL(kiln_context_run, context);
    size_t count = 0;
    while (kiln_engine_output(engine, count, NULL)) count++;
    kiln_tensor *outputs = cli_alloc(count, sizeof *outputs);
    CLI_CALL(kiln_context_get_outputs, context, outputs, count);
    return outputs;
}

static int run(const cli_arguments *arguments) {
    cli_inputs inputs = cli_read_inputs(arguments);
    kiln_engine *engine = cli_open_engine(arguments);
    cli_match_inputs(&inputs, engine);
    bool has_steps = cli_switch(arguments, "steps"),
         is_session = has_steps || kiln_engine_state(engine, 0, NULL);
    kiln_context *context = is_session ? NULL : cli_bind_inputs(engine, &inputs);
    const kiln_tensor *outputs =
        is_session ? cli_run_session(engine, &inputs, has_steps) : run_once(engine, context);

    const char *folder = cli_value(arguments, "output-dir"), *name;
    const char **stems = folder ? write_outputs(engine, outputs, folder) : NULL;
    for (size_t i = 0; (name = kiln_engine_output(engine, i, NULL)); i++) {
        kiln_tensor tensor = outputs[i];
        if (!tensor.dtype) {
            printf("%s: absent\n", name);
            continue;
        }
        printf("%s: %s %s", name, kiln_dtype_name(tensor.dtype),
               cli_shape_text(tensor.shape, tensor.rank));
        if (stems) {
            printf(" -> %s/%s.npy\n", folder, stems[i]);
        } else {
            printf(" =");
            print_values(&tensor);
        }
    }
    kiln_context_release(context);
    kiln_engine_release(engine);
    return 0;
}

const cli_command cli_run = {
    "run",
    "MODEL_OR_PLAN --input NAME=FILE ... --output-dir DIR [OPTIONS]",
    "Runs a model or a plan once, on arrays or images.",
    "NAME= may be left out for the only input, or for a .npz file whose arrays have the inputs' names.\n"
    "State that is not given starts empty, or as zeros.",
    (const kiln_option[]){
        CLI_INPUT_FLAG,
        {"output-dir", "DIR",
         "Where each output is written, as NAME.npy. Without it, their first values are printed."},
        {"steps", NULL,
         "Runs a session, with a step for each item on the inputs' first axis. Outputs are stacked likewise."},
        CLI_IMAGE_FLAGS,
        CLI_WEIGHTS_FLAG,
        {NULL}},
    .takes_options = true,
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
