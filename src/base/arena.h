/* Arenas own all memory and, through kiln_arena_defer, every other resource. They form a tree, and
 * one thread uses each at a time. Allocation zeroes, and raises rather than return NULL. */
#pragma once

#include "base/error.h"

/* `parent` may be NULL. To build an object that outlives a call, make its arena a child of
 * kiln_scratch() and adopt it out once nothing more can fail. */
kiln_arena *kiln_arena_create(kiln_arena *parent);
void kiln_arena_adopt(kiln_arena *parent, kiln_arena *child);

/* Destroys the children, runs the deferred calls from last to first, and frees the memory. */
void kiln_arena_destroy(kiln_arena *arena);

/* Forgets every allocation of an arena that has no children or deferred calls, but keeps the
 * memory, so that asking for as much again allocates nothing. */
void kiln_arena_rewind(kiln_arena *arena);

/* Calls `cleanup(resource)` when the arena dies, or at once if this call runs out of memory.
 * A cleanup never raises. */
void kiln_arena_defer(kiln_arena *arena, void (*cleanup)(void *), void *resource);

/* Aligned to 16 bytes, and to 64 from 256 bytes up. */
void *kiln_alloc(kiln_arena *arena, size_t count, size_t size);
void *kiln_copy(kiln_arena *arena, const void *data, size_t count, size_t size);
#define KILN_NEW(arena, type, count) ((type *)kiln_alloc(arena, count, sizeof(type)))

/* For tests: makes the library's nth allocation from now fail. 0 turns that off. Returns
 * what was left of the previous count. */
long kiln_fail_allocation(long nth);

#define KILN_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* A growable array that starts as {0}. Pushing may move its items. */
#define KILN_LIST(type)                                                                            \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }
#define KILN_PUSH(arena, list, ...)                                                                \
    do {                                                                                           \
        __typeof__(*(list)->items) pushed_ = __VA_ARGS__;                                          \
        (list)->items =                                                                            \
            kiln_grow(arena, (list)->items, (list)->count, &(list)->capacity, sizeof pushed_);     \
        (list)->items[(list)->count++] = pushed_;                                                  \
    } while (0)
#define KILN_EACH(item, list)                                                                      \
    for (__typeof__(*(list)->items) *item = (list)->items;                                         \
         item && item != (list)->items + (list)->count; item++)

void *kiln_grow(kiln_arena *arena, void *items, size_t count, size_t *capacity, size_t size);
