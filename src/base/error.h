/* Failure. Inside the library a function that fails raises, which unwinds to the nearest guard.
 * Every resource belongs to an arena (see kiln_arena_defer), so unwinding leaks nothing.
 * Never raise while holding a lock; every public function that can fail begins with a guard. */
#pragma once

#include "kiln/types.h"

#include <setjmp.h>
#include <stdbool.h>

#define KILN_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

typedef struct kiln_arena kiln_arena;

typedef struct kiln_guard {
    jmp_buf landing;
    struct kiln_guard *outer;
    kiln_error *error;
    kiln_arena *scratch;
} kiln_guard;

/* Until kiln_guard_leave, a raise fills `error` (which may be NULL), frees the guard's scratch
 * arena, and makes the enclosing function return the status. */
#define KILN_GUARD(error)                                                                          \
    kiln_guard guard_;                                                                             \
    kiln_guard_enter(&guard_, error);                                                              \
    if (setjmp(guard_.landing)) return kiln_raised_status()

void kiln_guard_enter(kiln_guard *guard, kiln_error *error);
kiln_status kiln_raised_status(void);

/* Ends the innermost guard and frees its scratch arena. Returns KILN_OK. */
kiln_status kiln_guard_leave(void);

/* An arena that lasts as long as the innermost guard. */
kiln_arena *kiln_scratch(void);

_Noreturn void kiln_raise(kiln_status code, const char *format, ...) KILN_PRINTF(2, 3);

/* For our own invariants. Bad input gets a kiln_raise that names the remedy. */
#define KILN_ASSERT(condition)                                                                     \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : kiln_raise(KILN_ERROR_INTERNAL, "internal error at %s:%d (%s); please report it",       \
                      __FILE__, __LINE__, #condition))
