#include "base/map.h"

struct kiln_map_entry {
    uint64_t hash;
    const void *key;
    size_t size;
    void *value;
};

/* A bijection of `state` for each `word` and of `word` for each `state`, so that a change to any
 * one word always changes the hash. */
static uint64_t absorb(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15u;
    return state ^ state >> 29;
}

uint64_t kiln_hash(const void *data, size_t size, uint64_t seed) {
    enum { LANES = 4, READ_AHEAD = 2048 };
    const char *bytes = data;
    uint64_t lanes[LANES] = {1, 2, 3, 4}, words[LANES];
    size_t done = 0;
    for (; done + sizeof words <= size; done += sizeof words) {
        if (done + READ_AHEAD < size) __builtin_prefetch(bytes + done + READ_AHEAD);
#pragma GCC unroll 4 /* or else it is vectorised, through memory and with no 64-bit product */
        for (int i = 0; i < LANES; i++) {
            memcpy(&words[i], bytes + done + i * sizeof *words, sizeof *words);
            lanes[i] = absorb(lanes[i], words[i]);
        }
    }
    memset(words, 0, sizeof words);
    if (done < size) memcpy(words, bytes + done, size - done);
    uint64_t hash = absorb(seed, size);
    for (int i = 0; i < LANES; i++) hash = absorb(absorb(hash, absorb(lanes[i], words[i])), 0);
    return hash;
}

static struct kiln_map_entry *probe(const kiln_map *map, uint64_t hash, const void *key,
                                    size_t size) {
    for (size_t at = hash;; at++) {
        struct kiln_map_entry *entry = &map->entries[at & (map->capacity - 1)];
        if (!entry->key) return entry;
        if (entry->hash == hash && entry->size == size && !memcmp(entry->key, key, size))
            return entry;
    }
}

void *kiln_map_find(const kiln_map *map, const void *key, size_t size) {
    return map->count ? probe(map, kiln_hash(key, size, 0), key, size)->value : NULL;
}

static void grow(kiln_map *map) {
    kiln_map larger = *map;
    larger.capacity = map->capacity ? 2 * map->capacity : 16;
    larger.entries = KILN_NEW(map->arena, struct kiln_map_entry, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        const struct kiln_map_entry *entry = &map->entries[i];
        if (entry->key) *probe(&larger, entry->hash, entry->key, entry->size) = *entry;
    }
    *map = larger;
}

void **kiln_map_slot(kiln_map *map, const void *key, size_t size) {
    if (2 * map->count >= map->capacity) grow(map);
    uint64_t hash = kiln_hash(key, size, 0);
    struct kiln_map_entry *entry = probe(map, hash, key, size);
    if (!entry->key) {
        *entry = (struct kiln_map_entry){hash, kiln_copy(map->arena, key, size, 1), size, NULL};
        map->count++;
    }
    return &entry->value;
}
