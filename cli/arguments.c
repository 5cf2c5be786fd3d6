/* A command's flags and operands, and its --help. */
#include "calibration.h"
#include "cli.h"
#include "paths.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { HELP_COLUMN = 32, PAGE_WIDTH = 100 };

/* These go with the library's options. */
static const kiln_option building_flags[] = {
    CLI_CALIBRATION_FLAG, {"verbose", NULL, "Says what the builder does."}, {NULL}};

void cli_wrong_usage(const cli_command *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("kiln: error: ", stderr);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, " (see kiln %s --help)\n", command->name);
    va_end(arguments);
    exit(CLI_WRONG_USAGE);
}

void cli_print_flag(const char *name, const char *help) {
    int column = printf("  %s ", name);
    while (*help) {
        int length = (int)strcspn(help, " ");
        if (column + 1 + length > PAGE_WIDTH) column = printf("\n") - 1;
        int gap = column < HELP_COLUMN ? HELP_COLUMN - column : 1;
        column += printf("%*s%.*s", gap, "", length, help);
        help += length + (help[length] == ' ');
    }
    putchar('\n');
}

/* Only "output" has a short form. */
static void print_option(const kiln_option *option) {
    const char *name = cli_format("%s--%s %s", strcmp(option->key, "output") == 0 ? "-o, " : "",
                                  option->key, option->value_hint ? option->value_hint : "");
    cli_print_flag(name,
                   option->repeatable ? cli_format("%s Repeatable.", option->help) : option->help);
}

static void print_options(bool all) {
    static const char common[] = " device precision shape threads plugin ";
    puts("\nOptions for building and loading:");
    for (size_t i = 0; kiln_option_at(i); i++)
        if (all || strstr(common, cli_format(" %s ", kiln_option_at(i)->key)))
            print_option(kiln_option_at(i));
    for (const kiln_option *flag = building_flags; all && flag->key; flag++) print_option(flag);
    puts(all ? "\n--fp16, --int8 and the like stand for --precision."
             : "\nEvery other option that kiln build --help lists is taken too.");
}

static _Noreturn void print_help(const cli_command *command) {
    printf("Usage: kiln %s %s\n\n%s\n", command->name, command->usage, command->summary);
    if (command->details) printf("%s\n", command->details);
    if (command->flags) puts("\nFlags:");
    for (const kiln_option *flag = command->flags; flag && flag->key; flag++) print_option(flag);
    if (command->takes_options) print_options(strcmp(command->name, "build") == 0);
    exit(0);
}

static const kiln_option *find_flag(const kiln_option *flags, const char *key) {
    for (const kiln_option *flag = flags; flag && flag->key; flag++)
        if (strcmp(flag->key, key) == 0) return flag;
    return NULL;
}

static const kiln_option *own_flag(const cli_command *command, const char *key) {
    const kiln_option *flag = find_flag(command->flags, key);
    return !flag && command->takes_options ? find_flag(building_flags, key) : flag;
}

static const kiln_option *library_option(const cli_command *command, const char *key) {
    for (size_t i = 0; command->takes_options && kiln_option_at(i); i++)
        if (strcmp(kiln_option_at(i)->key, key) == 0) return kiln_option_at(i);
    return NULL;
}

/* --fp16 and its like, which add up as trtexec's do. */
static bool take_precision(cli_arguments *arguments, const char *word) {
    static const char *const flags[] = {"--fp32", "--tf32", "--fp16", "--half",
                                        "--bf16", "--int8", "--fp8"};
    size_t i = 0;
    while (i < CLI_COUNT(flags) && strcmp(word, flags[i]) != 0) i++;
    if (i == CLI_COUNT(flags) || !arguments->command->takes_options) return false;
    const char *earlier = cli_value(arguments, "precision"), *value = word + 2;
    if (earlier) value = strstr(earlier, value) ? earlier : cli_format("%s+%s", earlier, value);
    kiln_error error;
    if (kiln_config_set(arguments->config, "precision", value, &error))
        cli_wrong_usage(arguments->command, "%s", error.message);
    arguments->flags[arguments->flag_count++] = (cli_flag){"precision", value};
    return true;
}

/* As Python's keywords are spelt, too. */
static const char *key_of(const char *word) {
    char *key = cli_format("%.*s", (int)strcspn(word + 2, "="), word + 2);
    for (char *at = key; (at = strchr(at, '_'));) *at = '-';
    return strcmp(key, "shapes") == 0 ? "shape" : key;
}

/* Takes the flag in words[0], and returns how many words that used. */
static int take_flag(cli_arguments *arguments, char **words) {
    const cli_command *command = arguments->command;
    if (take_precision(arguments, words[0])) return 1;
    const char *word = strcmp(words[0], "-o") == 0 ? "--output" : words[0];
    const char *equals = strchr(word, '=');
    const char *key = key_of(word);
    const kiln_option *own = own_flag(command, key);
    const kiln_option *option = own ? own : library_option(command, key);
    if (word[1] != '-' || !option) cli_wrong_usage(command, "there is no flag %s", words[0]);

    bool takes_next = option->value_hint && !equals;
    const char *value = takes_next ? words[1] : equals ? equals + 1 : "true";
    if (!value || !*value) cli_wrong_usage(command, "--%s needs a value", key);
    if (own && !own->value_hint && equals) cli_wrong_usage(command, "--%s takes no value", key);
    value = cli_expand_home(value);
    kiln_error error;
    if (!own && kiln_config_set(arguments->config, key, value, &error)) {
        if (error.code != KILN_ERROR_ARGUMENT) cli_fail("%s", error.message);
        cli_wrong_usage(command, "%s", error.message);
    }
    arguments->flags[arguments->flag_count++] = (cli_flag){option->key, value};
    return takes_next ? 2 : 1;
}

cli_arguments cli_parse(const cli_command *command, int argc, char **argv) {
    cli_arguments arguments = {command, .operands = cli_alloc((size_t)argc, sizeof(char *)),
                               .flags = cli_alloc((size_t)argc, sizeof(cli_flag))};
    CLI_CALL(kiln_config_create, &arguments.config);
    bool only_operands = false;
    for (int i = 1; i < argc;) {
        if (only_operands || argv[i][0] != '-' || !argv[i][1]) {
            arguments.operands[arguments.operand_count++] = cli_expand_home(argv[i++]);
        } else if (strcmp(argv[i], "--") == 0) {
            only_operands = true;
            i++;
        } else if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            print_help(command);
        } else {
            i += take_flag(&arguments, argv + i);
        }
    }
    if (arguments.operand_count < command->min_operands)
        cli_wrong_usage(command, "the usage is: kiln %s %s", command->name, command->usage);
    if (arguments.operand_count > command->max_operands)
        cli_wrong_usage(command, "unexpected argument \"%s\"",
                        arguments.operands[command->max_operands]);
    cli_show_progress(arguments.config,
                      cli_switch(&arguments, "verbose") ? KILN_LOG_VERBOSE : KILN_LOG_INFO,
                      cli_switch(&arguments, "json") ? stderr : stdout);
    cli_note_inputs(&arguments, "plugin");
    cli_note_inputs(&arguments, "calibration-cache");
    const char *timings = cli_value(&arguments, "timing-cache");
    if (timings && strcmp(timings, "none") != 0) cli_note_input(timings);
    cli_use_calibration(&arguments);
    return arguments;
}

const char *cli_value_at(const cli_arguments *arguments, const char *key, size_t index) {
    for (size_t i = 0; i < arguments->flag_count; i++)
        if (strcmp(arguments->flags[i].key, key) == 0 && index-- == 0)
            return arguments->flags[i].value;
    return NULL;
}

const char *cli_value(const cli_arguments *arguments, const char *key) {
    for (size_t i = arguments->flag_count; i-- > 0;)
        if (strcmp(arguments->flags[i].key, key) == 0) return arguments->flags[i].value;
    return NULL;
}

bool cli_switch(const cli_arguments *arguments, const char *key) {
    return cli_value(arguments, key);
}

void cli_note_inputs(const cli_arguments *arguments, const char *key) {
    for (size_t i = 0; cli_value_at(arguments, key, i); i++)
        cli_note_input(cli_value_at(arguments, key, i));
}

double cli_number(const cli_arguments *arguments, const char *key, double fallback, double min,
                  double max) {
    const char *text = cli_value(arguments, key);
    if (!text) return fallback;
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value >= min && value <= max))
        cli_wrong_usage(arguments->command, "--%s takes a number from %g to %g, not \"%s\"", key,
                        min, max, text);
    return value;
}
