#include "base/arena.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef KILN_SANITIZED
#include <sanitizer/asan_interface.h>
#endif

enum { FIRST_BLOCK = 1024, LARGEST_BLOCK = 256 * 1024, CACHE_LINE = 64 };

typedef struct block {
    struct block *next;
} block;

typedef struct deferred {
    struct deferred *next;
    void (*cleanup)(void *);
    void *resource;
} deferred;

struct kiln_arena {
    kiln_arena *first_child, *next_sibling, **link_to_self;
    block *blocks;
    deferred *deferred;
    char *next;
    size_t left, block_size;
    size_t demand;   /* what one block would need to hold every allocation so far */
    char *kept_from; /* the start of the block that the last rewind kept */
};

static atomic_long allocations_until_failure;

long kiln_fail_allocation(long nth) { return atomic_exchange(&allocations_until_failure, nth); }

static void *try_allocate(size_t bytes) {
    if (allocations_until_failure > 0 && --allocations_until_failure == 0) return NULL;
    return calloc(1, bytes);
}

static void *allocate(size_t bytes) {
    void *memory = try_allocate(bytes);
    if (!memory) kiln_raise(KILN_ERROR_MEMORY, "out of host memory (%zu bytes wanted)", bytes);
    return memory;
}

kiln_arena *kiln_arena_create(kiln_arena *parent) {
    kiln_arena *arena = allocate(sizeof *arena);
    arena->block_size = FIRST_BLOCK;
    kiln_arena_adopt(parent, arena);
    return arena;
}

void kiln_arena_adopt(kiln_arena *parent, kiln_arena *child) {
    if (child->link_to_self) *child->link_to_self = child->next_sibling;
    if (child->next_sibling) child->next_sibling->link_to_self = child->link_to_self;
    child->link_to_self = parent ? &parent->first_child : NULL;
    child->next_sibling = parent ? parent->first_child : NULL;
    if (child->next_sibling) child->next_sibling->link_to_self = &child->next_sibling;
    if (parent) parent->first_child = child;
}

static void free_blocks(kiln_arena *arena) {
    for (block *at = arena->blocks, *next; at; at = next) {
        next = at->next;
        free(at);
    }
    arena->blocks = NULL;
}

void kiln_arena_destroy(kiln_arena *arena) {
    if (!arena) return;
    kiln_arena_adopt(NULL, arena);
    while (arena->first_child) kiln_arena_destroy(arena->first_child);
    for (deferred *call = arena->deferred, *next; call; call = next) {
        next = call->next;
        call->cleanup(call->resource);
        free(call);
    }
    free_blocks(arena);
    free(arena);
}

void kiln_arena_defer(kiln_arena *arena, void (*cleanup)(void *), void *resource) {
    deferred *call = try_allocate(sizeof *call);
    if (!call) {
        cleanup(resource);
        kiln_raise(KILN_ERROR_MEMORY, "out of host memory");
    }
    *call = (deferred){arena->deferred, cleanup, resource};
    arena->deferred = call;
}

static size_t padding(const char *at, size_t alignment) { return -(uintptr_t)at & (alignment - 1); }

static char *add_block(kiln_arena *arena, size_t bytes) {
    block *fresh = allocate(sizeof *fresh + CACHE_LINE + bytes);
    fresh->next = arena->blocks;
    arena->blocks = fresh;
    char *start = (char *)(fresh + 1);
    return start + padding(start, CACHE_LINE);
}

void kiln_arena_rewind(kiln_arena *arena) {
    size_t demand = arena->demand;
    arena->demand = 0;
    if (arena->kept_from && !arena->blocks->next) {
        size_t used = (size_t)(arena->next - arena->kept_from);
        arena->next = memset(arena->kept_from, 0, used);
        arena->left += used;
    } else if (demand) {
        free_blocks(arena);
        arena->kept_from = arena->next = NULL; /* in case the next line raises */
        arena->kept_from = arena->next = add_block(arena, demand);
        arena->left = demand;
    }
}

void *kiln_alloc(kiln_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX / 2)
        kiln_raise(KILN_ERROR_MEMORY, "out of host memory (%zu x %zu bytes wanted)", count, size);
    arena->demand += bytes + CACHE_LINE;
#ifdef KILN_SANITIZED
    char *alone = add_block(arena, bytes); /* so that AddressSanitizer sees each allocation's end */
    __asan_poison_memory_region(alone + bytes,
                                (size_t)((char *)(arena->blocks + 1) + CACHE_LINE - alone));
    return alone;
#endif
    size_t skip = padding(arena->next, bytes >= 256 ? CACHE_LINE : 16);
    if (!arena->next || skip + bytes > arena->left) {
        if (bytes > arena->block_size / 2) return add_block(arena, bytes);
        arena->next = add_block(arena, arena->block_size);
        arena->left = arena->block_size;
        if (arena->block_size < LARGEST_BLOCK) arena->block_size *= 2;
        skip = 0;
    }
    char *memory = arena->next + skip;
    arena->next = memory + bytes;
    arena->left -= skip + bytes;
    return memory;
}

void *kiln_copy(kiln_arena *arena, const void *data, size_t count, size_t size) {
    void *copy = kiln_alloc(arena, count, size);
    return count ? memcpy(copy, data, count * size) : copy;
}

void *kiln_grow(kiln_arena *arena, void *items, size_t count, size_t *capacity, size_t size) {
    if (count < *capacity) return items;
    size_t larger = count ? 2 * count : 4;
    void *moved = kiln_alloc(arena, larger, size);
    *capacity = larger;
    return count ? memcpy(moved, items, count * size) : moved;
}
