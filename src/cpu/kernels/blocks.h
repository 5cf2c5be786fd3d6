/* Makes a kiln_block_fn out of a statement on one vector. */
#pragma once

#include "cpu/kernels/vector.h"

enum { SHORT_ROW = 4 }; /* in vectors */

/* Where a run of vectors lies in one operand. */
typedef struct {
    const char *at;
    int64_t next;
} cursor;

INLINE const char *element(const kiln_block_operand *in, int64_t row, int64_t i, int64_t size) {
    return in->data + row * in->pitch + i * (in->step * size);
}

INLINE cursor cursor_at(const kiln_block_operand *in, int64_t row, int64_t i, int64_t size,
                        bool down) {
    if (!size) return (cursor){0};
    return (cursor){element(in, row, i, size), down ? in->pitch : in->step * size * LANES};
}

INLINE const char *advance(cursor *c) {
    const char *at = c->at;
    c->at += c->next;
    return at;
}

typedef void lanes_fn(char *out, const char *a, const char *b, const char *c, const char *d,
                      const kiln_block_constants *k, int64_t n);

/* `count` vectors of n lanes, along a row or down a column. */
INLINE void apply_run(const kiln_cpu_block *block, lanes_fn *apply, const int *sizes, int64_t row,
                      int64_t i, bool down, int64_t count, int64_t n) {
    char *out = block->out + row * block->out_pitch + i * sizes[0];
    const int64_t next = down ? block->out_pitch : (int64_t)sizes[0] * LANES;
    cursor a = cursor_at(block->in[0], row, i, sizes[1], down);
    cursor b = cursor_at(block->in[1], row, i, sizes[2], down);
    cursor c = cursor_at(block->in[2], row, i, sizes[3], down);
    cursor d = cursor_at(block->in[3], row, i, sizes[4], down);
    const kiln_block_constants constants = *block->constants;
    /* With the first store held back, two vectors' long chains of arithmetic overlap better. */
    for (; __builtin_constant_p(n) && count >= 2; count -= 2) {
        vec results[2];
        UNROLLED (int v = 0; v < 2; v++)
            apply((char *)&results[v], advance(&a), advance(&b), advance(&c), advance(&d),
                  &constants, LANES);
        UNROLLED (int v = 0; v < 2; v++, out += next)
            memcpy(out, &results[v], (size_t)sizes[0] * LANES);
    }
    for (; count > 0; count--, out += next)
        apply(out, advance(&a), advance(&b), advance(&c), advance(&d), &constants, n);
}

/* Short rows are taken a column at a time, so that the inner loop is the long one. */
INLINE void apply_block(const kiln_cpu_block *block, lanes_fn *apply, const int *sizes) {
    const int64_t rows = block->rows, whole = (int64_t)((uint64_t)block->columns / LANES);
    const int64_t rest = (int64_t)((uint64_t)block->columns % LANES);
    const bool down = whole <= SHORT_ROW && rows > whole;
    for (int64_t run = 0; run < (down ? whole : rows); run++)
        apply_run(block, apply, sizes, down ? 0 : run, down ? run * LANES : 0, down,
                  down ? rows : whole, LANES);
    if (rest) apply_run(block, apply, sizes, 0, whole * LANES, true, rows, rest);
}

/* Defines a kiln_block_fn from a statement on the n lanes at `out`, `a`, `b`, `c` and `d`, whose
 * elements have the given sizes in bytes, and on the constants `k`. */
#define WIDE_FUNCTION(name, out_size, a_size, b_size, c_size, d_size, ...)                         \
    INLINE void name##_lanes(char *out, const char *a, const char *b, const char *c,               \
                             const char *d, const kiln_block_constants *k, int64_t n) {            \
        (void)b, (void)c, (void)d, (void)k, __VA_ARGS__;                                           \
    }                                                                                              \
    static void name(const kiln_cpu_block *block) {                                                \
        apply_block(block, name##_lanes, (const int[]){out_size, a_size, b_size, c_size, d_size}); \
    }
#define BLOCK_FUNCTION(name, out_size, a_size, b_size, c_size, ...)                                \
    WIDE_FUNCTION(name, out_size, a_size, b_size, c_size, 0, __VA_ARGS__)

/* For 64-bit numbers, on which vectors would gain little. */
#define SCALAR_FUNCTION(name, to, from, value)                                                     \
    static void name(const kiln_cpu_block *block) {                                                \
        for (int64_t row = 0; row < block->rows; row++)                                            \
            for (int64_t i = 0; i < block->columns; i++) {                                         \
                from a = *(const from *)element(block->in[0], row, i, sizeof(from));               \
                ((to *)(block->out + row * block->out_pitch))[i] = (to)(value);                    \
            }                                                                                      \
    }

#define FLOATS(p) load_some(p, n)
#define WORDS(p) ((uvec)load_some(p, n))
#define INTEGERS(p) ((ivec)load_some(p, n))
#define SIGNED(p) load_bytes(p, n, true)
#define UNSIGNED(p) load_bytes(p, n, false)
#define TRUTHS(p) ((UNSIGNED(p) != 0) & 1)
#define ARITHMETIC(name, value) BLOCK_FUNCTION(name, 4, 4, 4, 0, store_some(out, n, (vec)(value)))
#define COMPARISON(name, mask) BLOCK_FUNCTION(name, 1, 4, 4, 0, store_bytes(out, n, (mask)&1))
