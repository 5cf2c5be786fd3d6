/* kiln exec: trtexec's flags and log over Kiln. */
#pragma once

#include "cli.h"

/* The release of TensorRT whose behaviour is followed. */
#define EXEC_VERSION "10.16.1"
#define EXEC_VERSION_NUMBER "101601"

/* log.c */

/* Prints the RUNNING line, and from then on ends a failure with the FAILED line. */
void exec_begin(int argc, char **argv);
void exec_passed(void);
/* Prints the time and a severity (E, W, I or V), and returns the stream for the rest of the line.
 */
FILE *exec_begin_line(char severity);
void exec_info(const char *format, ...) CLI_PRINTF(1);
void exec_log_to(kiln_config *config, bool verbose);

/* flags.c: the result answers cli_value and cli_switch, with old spellings under their new names.
 */

cli_arguments exec_parse(int argc, char **argv);
void exec_print_help(void);
double exec_number(const char *flag, const char *text, double min, double max);
double exec_option(const cli_arguments *flags, const char *flag, double fallback, double min,
                   double max);

typedef struct {
    const char **items;
    size_t count;
} exec_list;

/* The parts of `text`, which may be NULL, between commas outside single quotes. */
exec_list exec_split(const char *text);
/* The same for every use of a repeatable flag. */
exec_list exec_values(const cli_arguments *flags, const char *flag);

typedef struct {
    const char *name, *value;
} exec_pair;

/* Splits name:value at the last colon, and takes the quotes off the name. */
exec_pair exec_split_pair(const char *flag, const char *item);
/* In the pattern, one * stands for any text. */
bool exec_matches(const char *pattern, const char *name);
/* For each input, its value in a flag's list of pairs, or NULL. A name is a pattern, but
 * an input's own name wins. A pair that names no input is a failure. */
const char **exec_assign(const char *flag, exec_list pairs, exec_list inputs);
void exec_append(exec_list *list, const char *item);

/* model.c */

/* Reads the model, and applies the flags that change its inputs and outputs. */
kiln_network *exec_read_model(const cli_arguments *flags);
exec_list exec_network_inputs(const kiln_network *network);

typedef struct {
    kiln_dtype dtype; /* 0 to leave it as it is */
    int32_t layout;   /* a TensorFormat */
} exec_format;

/* For tensor `index` of `count`. */
exec_format exec_format_of(const cli_arguments *flags, const char *flag, size_t index,
                           size_t count);

/* shapes.c */

void exec_set_profiles(const cli_arguments *flags, kiln_network *network);
/* The engine's input, with the shape to run. `given` is a flag's text for it, or NULL. */
kiln_tensor exec_input_to_run(const cli_arguments *flags, const kiln_engine *engine, size_t index,
                              const char *given);

/* engine.c */

/* Builds or loads, and saves if asked. */
kiln_engine *exec_make_engine(const cli_arguments *flags);

/* report.c */

void exec_report_layers(const cli_arguments *flags, const kiln_engine *engine);
void exec_report_times(const cli_arguments *flags, const cli_samples *samples);
void exec_report_outputs(const cli_arguments *flags, const kiln_engine *engine,
                         kiln_context *context);
void exec_report_profile(const cli_arguments *flags, const kiln_engine *engine,
                         kiln_context *context);
/* `source` is the file that the tensor was read from, or NULL. */
void exec_write_raw(const char *name, const char *role, const kiln_tensor *tensor,
                    const char *source);
