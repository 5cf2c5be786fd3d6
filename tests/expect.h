/* What the C tests share. A test is a function; RUN gives it a guard and reports what it raises. */
#pragma once

#include "base/arena.h"

#include <stdio.h>

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0                                                                         \
                 : kiln_raise(KILN_ERROR_INTERNAL, "%s:%d: %s", __FILE__, __LINE__, #condition))

static inline kiln_status attempt(void (*body)(void), kiln_error *error) {
    KILN_GUARD(error);
    body();
    return kiln_guard_leave();
}

/* 1 if the test failed, so that main can return the sum. */
#define RUN(test) run_test(#test, test)
static inline int run_test(const char *name, void (*test)(void)) {
    kiln_error error;
    if (attempt(test, &error) == KILN_OK) return 0;
    printf("FAILED %s: %s\n", name, error.message);
    return 1;
}
