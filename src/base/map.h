/* A hash, and a hash map from byte strings to pointers. */
#pragma once

#include "base/arena.h"

#include <string.h>

/* Stored in plans and caches, so its values never change. */
uint64_t kiln_hash(const void *data, size_t size, uint64_t seed);

/* Start it as {.arena = arena}. It copies its keys. */
typedef struct {
    kiln_arena *arena;
    struct kiln_map_entry *entries;
    size_t count, capacity;
} kiln_map;

/* The key's value, or NULL. */
void *kiln_map_find(const kiln_map *map, const void *key, size_t size);

/* Where the key's value is kept, NULL for a new key. Valid until the next insertion. */
void **kiln_map_slot(kiln_map *map, const void *key, size_t size);

static inline void *kiln_map_get(const kiln_map *map, const char *key) {
    return kiln_map_find(map, key, strlen(key));
}
static inline void kiln_map_put(kiln_map *map, const char *key, void *value) {
    *kiln_map_slot(map, key, strlen(key)) = value;
}
