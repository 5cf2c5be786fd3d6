/* The log, in the form that scripts parse. */
#include "exec/exec.h"

#include <stdarg.h>
#include <time.h>

static const char *command_line;
static bool is_verbose;

static void print_verdict(const char *verdict) {
    printf("&&&& %s TensorRT.trtexec [TensorRT v" EXEC_VERSION_NUMBER "] # %s\n", verdict,
           command_line);
}

FILE *exec_begin_line(char severity) {
    FILE *file = severity == 'I' || severity == 'V' ? stdout : stderr;
    char stamp[32];
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime(&now));
    fprintf(file, "[%s] [%c] ", stamp, severity);
    return file;
}

void exec_info(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(exec_begin_line('I'), format, arguments);
    va_end(arguments);
    putchar('\n');
}

static void report(bool is_failure, const char *message) {
    fprintf(exec_begin_line(is_failure ? 'E' : 'W'), "%s\n", message);
    if (is_failure) print_verdict("FAILED");
}

void exec_begin(int argc, char **argv) {
    command_line = argv[0];
    for (int i = 1; i < argc; i++) command_line = cli_format("%s %s", command_line, argv[i]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    cli_redirect_reports(report);
    print_verdict("RUNNING");
    exec_info("This is TensorKiln %s (kiln exec), standing in for trtexec", kiln_version());
    exec_info("TensorRT version: " EXEC_VERSION);
}

void exec_passed(void) { print_verdict("PASSED"); }

static void print_message(void *user, kiln_log_level level, const char *message) {
    (void)user;
    if (level == KILN_LOG_VERBOSE && !is_verbose) return;
    fprintf(exec_begin_line("WIV"[level - KILN_LOG_WARNING]), "[Kiln] %s\n", message);
}

void exec_log_to(kiln_config *config, bool verbose) {
    is_verbose = verbose;
    kiln_config_set_logger(config, print_message, NULL);
}
