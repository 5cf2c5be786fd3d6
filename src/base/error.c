#include "base/error.h"

#include "base/arena.h"
#include "base/ascii.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local kiln_guard *innermost;
static _Thread_local kiln_status raised;

void kiln_guard_enter(kiln_guard *guard, kiln_error *error) {
    guard->outer = innermost;
    guard->error = error;
    guard->scratch = NULL;
    innermost = guard;
}

kiln_status kiln_raised_status(void) { return raised; }

kiln_status kiln_guard_leave(void) {
    kiln_guard *guard = innermost;
    innermost = guard->outer;
    kiln_arena_destroy(guard->scratch);
    return KILN_OK;
}

kiln_arena *kiln_scratch(void) {
    if (!innermost->scratch) innermost->scratch = kiln_arena_create(NULL);
    return innermost->scratch;
}

void kiln_raise(kiln_status code, const char *format, ...) {
    kiln_error error = {.code = code};
    va_list arguments;
    va_start(arguments, format);
    kiln_print_va(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    kiln_guard *guard = innermost;
    if (!guard) {
        fprintf(stderr, "kiln: raised outside any guard: %s\n", error.message);
        abort();
    }
    if (guard->error) *guard->error = error;
    kiln_guard_leave();
    raised = code;
    longjmp(guard->landing, 1);
}
