/* What the commands share. A command runs once and exits, so a failure ends the process, and
 * memory lasts until then. */
#pragma once

#include "kiln/kiln.h"
#include "system.h"

#include <stdbool.h>
#include <stdio.h>

#define CLI_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define CLI_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define CLI_LIST(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
    }
#define CLI_PUSH(list, ...)                                                                        \
    ((list)->items = cli_grow((list)->items, (list)->count, sizeof *(list)->items),                \
     (list)->items[(list)->count] = __VA_ARGS__, (list)->count++)
#define CLI_EACH(item, list)                                                                       \
    for (__typeof__(*(list)->items) *item = (list)->items;                                         \
         item && item != (list)->items + (list)->count; item++)

typedef CLI_LIST(const char *) cli_paths;

enum { CLI_FAILED = 1, CLI_WRONG_USAGE = 2 };

typedef struct cli_arguments cli_arguments;

typedef struct {
    const char *name;
    const char *usage;        /* what follows the name */
    const char *summary;      /* one line */
    const char *details;      /* for --help; may be NULL */
    const kiln_option *flags; /* its own, ending with a NULL key; may be NULL */
    bool takes_options;       /* also the library's options, --calibration and --verbose */
    size_t min_operands, max_operands;
    int (*run)(const cli_arguments *arguments);
    int (*run_unparsed)(int argc, char **argv); /* instead of `run`; argv[0] is its name */
} cli_command;

/* doctor/child.c: the command that the doctor runs for each of its probes, which no help lists. */

extern const cli_command cli_probe;

/* language_models.c */

void cli_refuse_checkpoint(const char *path);

/* arguments.c */

typedef struct {
    const char *key, *value;
} cli_flag;

struct cli_arguments {
    const cli_command *command;
    const char **operands;
    size_t operand_count;
    cli_flag *flags;
    size_t flag_count;
    kiln_config *config; /* the library's options, with a logger and a progress bar */
};

/* Answers --help itself. argv[0] is the command's name. */
cli_arguments cli_parse(const cli_command *command, int argc, char **argv);

/* The last value of a flag, or NULL. A switch that is given has the value "true". */
const char *cli_value(const cli_arguments *arguments, const char *key);
/* Value `index` of a repeated flag, or NULL past the last. */
const char *cli_value_at(const cli_arguments *arguments, const char *key, size_t index);
bool cli_switch(const cli_arguments *arguments, const char *key);
/* Notes each value of the flag as an input file. */
void cli_note_inputs(const cli_arguments *arguments, const char *key);
double cli_number(const cli_arguments *arguments, const char *key, double fallback, double min,
                  double max);
_Noreturn void cli_wrong_usage(const cli_command *command, const char *format, ...) CLI_PRINTF(2);

/* Prints a flag's name and its help, wrapped, as a row of --help. */
void cli_print_flag(const char *name, const char *help);

/* console.c */

_Noreturn void cli_fail(const char *format, ...) CLI_PRINTF(1);
_Noreturn void cli_misuse(const char *format, ...) CLI_PRINTF(1);
void cli_warn(const char *format, ...) CLI_PRINTF(1);
/* Failures name these files first, until this is called with NULL. */
void cli_suspect(const char *files);

/* Sends failures and warnings to `report` rather than to standard error. */
typedef void cli_report_fn(bool is_failure, const char *message);
void cli_redirect_reports(cli_report_fn *report);

/* Calls a function of the library, adding its last argument, and fails with its message. */
#define CLI_CALL(function, ...)                                                                    \
    do {                                                                                           \
        kiln_error error_;                                                                         \
        if (function(__VA_ARGS__, &error_)) cli_fail("%s", error_.message);                        \
    } while (0)

/* Prints messages up to `level` on `notes`, and draws a progress bar if on a terminal. */
void cli_show_progress(kiln_config *config, kiln_log_level level, FILE *notes);
void cli_clear_progress(void);

/* support.c */

/* Fails if `memory` is NULL. */
void *cli_allocated(void *memory);
/* Zeroed, and never NULL. */
void *cli_alloc(size_t count, size_t size);
/* Returns `items` with room for one more than `count`. Start with NULL. */
void *cli_grow(void *items, size_t count, size_t size);
char *cli_format(const char *format, ...) CLI_PRINTF(1);

/* A copy, which outlasts changes. NULL if the variable is unset or empty. */
const char *cli_environment(const char *name);
/* The entries of a list such as PATH, empty ones included. */
cli_paths cli_split_list(const char *list);
/* With the system's own separator. */
const char *cli_joined(const char *folder, const char *name);
const char *cli_folder_of(const char *path);

/* Writes `text` as a JSON string, quotes included, that may also stand in a page's script element.
 */
void cli_json_string(FILE *file, const char *text);

/* files.c */

/* Each file is noted as soon as it is known, in any order, and the command fails if an output is
 * also an input or another output. A NULL path is passed over. */
void cli_note_input(const char *path);
void cli_note_output(const char *flag, const char *path);

/* The whole file, followed by a zero byte. */
char *cli_read_file(const char *path, size_t *size);
char *cli_read_stream(FILE *file, size_t *size);

/* Files are written whole or not at all: what goes to the stream that cli_create returns takes the
 * place of `path` only at cli_commit, which closes every such stream. */
FILE *cli_create(const char *path);
void cli_commit(void);
void cli_make_folder(const char *path);
/* False if either is NULL or does not exist. */
bool cli_is_same_file(const char *path, const char *other_path);

/* engines.c */

#define CLI_WEIGHTS_FLAG                                                                           \
    { "weights", "FILE", "The caffemodel that goes with a prototxt." }
#define CLI_INPUT_FLAG                                                                             \
    { "input", "NAME=FILE", "An input's data: a .npy or .npz file, or an image.", true }

/* Reads a model, and notes each of its files as an input. */
kiln_network *cli_read_network(const char *path, const char *weights_path);
/* Builds the first operand, a model, with the command's options and --weights. */
kiln_engine *cli_build_engine(const cli_arguments *arguments);
/* Loads the first operand if it is a plan, and otherwise builds it. */
kiln_engine *cli_open_engine(const cli_arguments *arguments);
/* The plan's targets, such as "sm_86, sm_89", but for the CPU that it is open on; or NULL. */
const char *cli_other_targets(const kiln_engine *engine);
/* Such as "cuda:0 (NVIDIA H100)". */
const char *cli_device_text(const kiln_engine *engine);

/* inputs.c */

typedef struct {
    const char *name;
    kiln_tensor tensor; /* in host memory */
    const char *path;   /* the file that it came from, or NULL */
    bool is_image;      /* whose tensor waits for the engine to say what it takes */
    bool is_archived;   /* one of several in a file that was given no name, which may hold more */
} cli_input;

typedef struct {
    cli_input *items;
    size_t count;
    const cli_arguments *arguments; /* that named the files */
} cli_inputs;

cli_input *cli_add_input(cli_inputs *inputs, const char *name);
cli_input *cli_find_input(const cli_inputs *inputs, const char *name);

/* Reads the files that --input names. */
cli_inputs cli_read_inputs(const cli_arguments *arguments);

/* Names an input that was given as a bare file, decodes images, and converts floats to the
 * input's type. */
void cli_match_inputs(cli_inputs *inputs, const kiln_engine *engine);

/* Adds what is missing: floats uniform in [-1, 1] and other types all ones, in the shape that
 * --shape gives, or else the usual one. */
void cli_invent_inputs(cli_inputs *inputs, const kiln_engine *engine,
                       const cli_arguments *arguments);

/* Input `index` at its usual shape in a profile, with no data. An open size with no range is 1. */
kiln_tensor cli_usual_input(const kiln_engine *engine, size_t index, size_t profile);

/* A new context with the inputs set. */
kiln_context *cli_bind_inputs(kiln_engine *engine, const cli_inputs *inputs);

/* timing.c */

typedef struct {
    kiln_sample *items;
    size_t count;
} cli_samples;

cli_samples cli_measure(kiln_context *const *contexts, size_t count, kiln_bench_options options);

/* From the start of the first run to the end of the last. */
double cli_elapsed_ms(const cli_samples *samples);

typedef enum { CLI_LATENCY, CLI_ENQUEUE, CLI_TO_DEVICE, CLI_COMPUTE, CLI_TO_HOST } cli_phase;
double cli_phase_ms(const kiln_sample *sample, cli_phase phase);

typedef struct {
    double min, max, mean, median;
    const double *sorted;
    size_t count;
} cli_statistics;

/* Sorts `values`, of which there is at least one. */
cli_statistics cli_summarize(double *values, size_t count);
cli_statistics cli_summarize_phase(const cli_samples *samples, cli_phase phase);
double cli_percentile(const cli_statistics *statistics, double percent);
