#include "doctor/doctor.h"

#include "doctor/platform.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_SECONDS = 120 };

cli_answers cli_ask_program(const char *const *words) {
    cli_answers answers = {0};
    size_t size;
    cli_set_variable("CUDA_CACHE_DISABLE", "1");
    cli_set_variable("KILN_CACHE_DIR", cli_system.null_device);
    cli_set_variable("ORT_DISABLE_TELEMETRY", "1");
    FILE *output = cli_run_apart(words, PATIENCE_SECONDS, &answers.failure);
    if (fseek(output, 0, SEEK_SET)) cli_fail("cannot read the answer of %s", *words);
    for (char *line = strtok(cli_read_stream(output, &size), "\r\n"); line;
         line = strtok(NULL, "\r\n"))
        CLI_PUSH(&answers.lines, line);
    fclose(output);
    return answers;
}

static cli_probe_fn *const probes[] = {cli_probe_driver, cli_probe_library, cli_probe_loader,
                                       cli_probe_device};

cli_answers cli_ask_child(cli_probe_fn *probe, const char *subject) {
    size_t index = 0;
    while (probes[index] != probe) index++;
    const char *command = cli_command_file();
    if (!command) cli_fail("cannot find where Kiln is installed");
    return cli_ask_program(
        (const char *[]){command, cli_probe.name, cli_format("%zu", index), subject, NULL});
}

static FILE *answer_file;

static int be_child(int argc, char **argv) {
    size_t index = argc == 3 ? strtoul(argv[1], NULL, 10) : CLI_COUNT(probes);
    if (index >= CLI_COUNT(probes)) cli_misuse("%s is for kiln doctor's own use", argv[0]);
    answer_file = cli_take_output();
    probes[index](argv[2]);
    _Exit(0);
}

const cli_command cli_probe = {"doctor-probe", .run_unparsed = be_child};

void cli_answer(const char *key, const char *format, ...) {
    char value[sizeof(kiln_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    for (char *at = value; (at = strchr(at, '\n'));) *at = ' ';
    fprintf(answer_file, "%s=%s\n", key, value);
    fflush(answer_file);
}

const char *cli_answer_at(const cli_answers *answers, const char *key, size_t index) {
    size_t length = strlen(key);
    CLI_EACH (line, &answers->lines)
        if (!strncmp(*line, key, length) && (*line)[length] == '=' && !index--)
            return *line + length + 1;
    return NULL;
}

const char *cli_answer_to(const cli_answers *answers, const char *key) {
    const char *value = cli_answer_at(answers, key, 0);
    return value ? value : "";
}

int64_t cli_answered_number(const cli_answers *answers, const char *key) {
    return strtoll(cli_answer_to(answers, key), NULL, 10);
}

const char *cli_answered_error(const cli_answers *answers) {
    const char *error = cli_answer_at(answers, "error", 0);
    return error ? error : answers->failure;
}
