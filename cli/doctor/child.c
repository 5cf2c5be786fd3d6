#include "doctor/doctor.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* Answers have a descriptor of their own, as libraries print what they like. */
enum { ANSWERS = 3, PATIENCE_SECONDS = 120 };

static _Noreturn void be_child(int answers, void (*probe)(const void *), const void *subject) {
    int kept = fcntl(answers, F_DUPFD, ANSWERS + 1), nothing = open("/dev/null", O_RDWR);
    for (int stream = 0; stream < ANSWERS; stream++) dup2(nothing, stream);
    dup2(kept, ANSWERS);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    setenv("CUDA_CACHE_DISABLE", "1", 1);
    setenv("KILN_CACHE_DIR", "/dev/null", 1);
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    alarm(PATIENCE_SECONDS);
    probe(subject);
    _exit(0);
}

cli_answers cli_ask_child(void (*probe)(const void *subject), const void *subject) {
    int file = memfd_create("answers", 0), status;
    fflush(NULL);
    signal(SIGCHLD, SIG_DFL);
    pid_t child = file < 0 ? -1 : fork();
    if (child == 0) be_child(file, probe, subject);
    if (child < 0 || waitpid(child, &status, 0) < 0)
        cli_fail("cannot start a process: %s", strerror(errno));

    cli_answers answers = {0};
    if (WIFSIGNALED(status))
        answers.failure = WTERMSIG(status) == SIGALRM
                              ? cli_format("it hung for %d s", PATIENCE_SECONDS)
                              : cli_format("it crashed (%s)", strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status))
        answers.failure = cli_format("it exited with %d", WEXITSTATUS(status));
    FILE *stream = fdopen(file, "r");
    if (!stream || fseek(stream, 0, SEEK_SET))
        cli_fail("cannot read a process's answer: %s", strerror(errno));
    size_t size = 0;
    for (char *line = NULL; getline(&line, &size, stream) > 0; line = NULL)
        CLI_PUSH(&answers.lines, strsep(&line, "\n"));
    fclose(stream);
    return answers;
}

void cli_answer(const char *key, const char *format, ...) {
    char value[sizeof(kiln_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    for (char *at = value; (at = strchr(at, '\n'));) *at = ' ';
    dprintf(ANSWERS, "%s=%s\n", key, value);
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
