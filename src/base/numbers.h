/* Small integer arithmetic. */
#pragma once

#include "base/error.h"

static inline int64_t kiln_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t kiln_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t kiln_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t kiln_round_up(int64_t a, int64_t b) { return kiln_ceil_div(a, b) * b; }

/* For sizes that come from a file or a caller. */
static inline int64_t kiln_checked_mul(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product))
        kiln_raise(KILN_ERROR_MODEL, "a size overflows 64 bits");
    return product;
}
