/* Failures, warnings, the library's messages and the progress bar. */
#include "cli.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { BAR_WIDTH = 30 };
static const double redraw_seconds = 0.05;

static struct {
    cli_report_fn *report;
    kiln_log_level level;
    FILE *notes;
    const char *suspect;
    bool bar_is_drawn;
    double drawn_at;
} console;

static void redraw(const char *line) {
    fprintf(stderr, cli_system.has_escape_codes ? "\r%s\033[K" : "\r%-79s\r", line);
}

void cli_clear_progress(void) {
    if (console.bar_is_drawn) redraw("");
    console.bar_is_drawn = false;
}

static void tell(bool is_failure, const char *format, va_list arguments) {
    char message[2 * sizeof(kiln_error)] = "";
    if (is_failure && console.suspect)
        snprintf(message, sizeof(kiln_error), "%s: ", console.suspect);
    size_t length = strlen(message);
    vsnprintf(message + length, sizeof message - length, format, arguments);
    cli_clear_progress();
    fflush(stdout);
    if (console.report)
        console.report(is_failure, message);
    else
        fprintf(stderr, "kiln: %s: %s\n", is_failure ? "error" : "warning", message);
}

void cli_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell(true, format, arguments);
    va_end(arguments);
    exit(CLI_FAILED);
}

void cli_misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell(true, format, arguments);
    va_end(arguments);
    exit(console.report ? CLI_FAILED : CLI_WRONG_USAGE); /* trtexec has one status for both */
}

void cli_warn(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell(false, format, arguments);
    va_end(arguments);
}

void cli_suspect(const char *files) { console.suspect = files; }

void cli_redirect_reports(cli_report_fn *report) { console.report = report; }

static void print_message(void *user, kiln_log_level level, const char *message) {
    (void)user;
    if (level == KILN_LOG_WARNING) {
        cli_warn("%s", message);
    } else if (level <= console.level) {
        cli_clear_progress();
        fprintf(console.notes, "%s\n", message);
    }
}

static int32_t draw_bar(void *user, const char *stage, int64_t done, int64_t total) {
    (void)user;
    if (done >= total) {
        cli_clear_progress();
    } else if (!console.bar_is_drawn || cli_seconds() - console.drawn_at > redraw_seconds) {
        char bar[BAR_WIDTH + 1] = "", line[128];
        memset(bar, '#', (size_t)(BAR_WIDTH * done / total));
        snprintf(line, sizeof line, "%-20.30s [%-*s] %lld/%lld", stage, BAR_WIDTH, bar,
                 (long long)done, (long long)total);
        redraw(line);
        console.bar_is_drawn = true;
        console.drawn_at = cli_seconds();
    }
    return 0;
}

void cli_show_progress(kiln_config *config, kiln_log_level level, FILE *notes) {
    console.level = level;
    console.notes = notes;
    kiln_config_set_logger(config, print_message, NULL);
    if (cli_is_terminal(stderr)) kiln_config_set_progress(config, draw_bar, NULL);
}
