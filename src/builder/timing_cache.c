#include "builder/timing_cache.h"

#include "base/ascii.h"
#include "base/map.h"
#include "base/os.h"

#include <inttypes.h>
#include <stdlib.h>

#define SIGNATURE "kiln timing cache "
static const char header[] = SIGNATURE "1", byte_order_mark[] = "\xEF\xBB\xBF";
enum { MOST_ENTRIES = 20000, HASH_DIGITS = 16 };

typedef struct {
    uint64_t key;
    int64_t number; /* nanoseconds, or with no tactic any choice */
    const char *tactic;
} entry;

typedef struct {
    kiln_map by_key;
    KILN_LIST(entry *) entries; /* oldest first */
    bool damaged;
} table;

struct kiln_timing_cache {
    kiln_arena *arena;
    const kiln_config *config;
    const char *path;  /* NULL for none */
    bool is_named;     /* by the user, who may have anything at that path */
    kiln_bytes memory; /* the caller's cache, as it last was */
    uint64_t device;
    table known, added;
};

static void put(kiln_arena *arena, table *into, entry added) {
    into->by_key.arena = arena;
    entry **slot = (entry **)kiln_map_slot(&into->by_key, &added.key, sizeof added.key);
    if (!*slot) {
        *slot = KILN_NEW(arena, entry, 1);
        KILN_PUSH(arena, &into->entries, *slot);
    }
    **slot = added;
}

/* The first release wrote a count of streams as the tactic "2 lanes". */
static entry migrated(entry read) {
    if (!read.tactic || !*read.tactic || strcmp(read.tactic + 1, " lanes") != 0) return read;
    return (entry){read.key, *read.tactic - '0'};
}

/* A line is "CHECKSUM KEY NANOSECONDS TACTIC" or "CHECKSUM KEY NUMBER". */
static bool read_line(kiln_arena *arena, table *into, const char *line) {
    char *at;
    uint64_t checksum = strtoull(line, &at, 16);
    if (at != line + HASH_DIGITS || checksum != kiln_hash(at, strlen(at), 0)) return false;
    entry read = {.key = strtoull(at, &at, 16)};
    read.number = strtoll(at, &at, 10);
    if ((*at && *at != ' ') || read.number < 0) return false;
    read.tactic = *at ? at + 1 : NULL;
    put(arena, into, migrated(read));
    return true;
}

static kiln_status look_at_start(const char *path, bool *is_ours) {
    KILN_GUARD(NULL);
    kiln_bytes file;
    kiln_mapping_open(kiln_scratch(), path, &file);
    size_t enough = sizeof byte_order_mark + sizeof header;
    const char *text =
        kiln_string(kiln_scratch(), file.data, file.size < enough ? file.size : enough);
    text += strspn(text, byte_order_mark);
    *is_ours = !file.size || !strncmp(text, SIGNATURE, strlen(SIGNATURE));
    return kiln_guard_leave();
}

/* A file that cannot be read is not known to be ours. */
static bool may_replace(const char *path) {
    bool is_ours = !kiln_file_exists(path);
    if (!is_ours) look_at_start(path, &is_ours);
    return is_ours;
}

static table read_table(const kiln_timing_cache *cache) {
    kiln_arena *arena = cache->arena;
    table read = {.damaged = false};
    kiln_bytes file = cache->path ? kiln_cache_read(arena, cache->path) : cache->memory;
    if (!cache->path) file.data = kiln_string(arena, file.data, file.size);
    if (!file.data || !file.size) return read;
    char *rest = (char *)file.data;
    read.damaged = strlen(rest) != file.size;
    rest += strspn(rest, byte_order_mark);
    if (strcmp(kiln_split(&rest, "\r\n"), header) != 0) return (table){.damaged = true};
    while (rest) {
        const char *line = kiln_split(&rest, "\r\n");
        if (*line) read.damaged |= !read_line(arena, &read, line);
    }
    return read;
}

kiln_timing_cache *kiln_timing_cache_open(kiln_arena *arena, const kiln_target *target,
                                          const kiln_config *config) {
    kiln_timing_cache *cache = KILN_NEW(arena, kiln_timing_cache, 1);
    const char *identity =
        kiln_format(arena, "%s %s %s %d %d %d", kiln_version(), target->processor, target->name,
                    target->feature_sm, target->multiprocessors, target->threads);
    *cache = (kiln_timing_cache){arena, config, .device = kiln_hash(identity, strlen(identity), 0)};
    const char *named = config->timing_cache;
    if (named && *named && !may_replace(named)) {
        kiln_log(
            config, KILN_LOG_WARNING,
            "%s is not a Kiln timing cache, so it is left as it is, and timings go to the cache "
            "folder; name another file to keep them there",
            named);
        named = NULL;
    }
    cache->is_named = named;
    cache->memory = config->timing_memory.content;
    if (named) {
        cache->path = *named ? named : NULL;
    } else {
        const char *folder = kiln_cache_folder(arena, "timings");
        if (folder)
            cache->path = kiln_format(arena, "%s/%016" PRIx64 ".txt", folder, cache->device);
    }
    cache->known = read_table(cache);
    if (cache->known.damaged && cache->path)
        kiln_log(config, named ? KILN_LOG_WARNING : KILN_LOG_VERBOSE,
                 "the timing cache %s is damaged or from another release; it will be replaced",
                 cache->path);
    return cache;
}

static uint64_t key_of(const kiln_timing_cache *cache, uint64_t question) {
    return kiln_hash(&question, sizeof question, cache->device);
}

static entry find(const kiln_timing_cache *cache, uint64_t question) {
    uint64_t key = key_of(cache, question);
    const entry *found = kiln_map_find(&cache->known.by_key, &key, sizeof key);
    return found ? *found : (entry){0};
}

kiln_timing kiln_timing_cache_find(const kiln_timing_cache *cache, uint64_t question) {
    entry found = find(cache, question);
    return (kiln_timing){found.tactic, found.number};
}

int64_t kiln_timing_cache_number(const kiln_timing_cache *cache, uint64_t question) {
    entry found = find(cache, question);
    return found.tactic ? 0 : found.number;
}

void kiln_timing_cache_add(kiln_timing_cache *cache, uint64_t question, kiln_timing timing) {
    put(cache->arena, &cache->added,
        (entry){key_of(cache, question), timing.nanoseconds,
                kiln_format(cache->arena, "%s", timing.tactic)});
}

void kiln_timing_cache_add_number(kiln_timing_cache *cache, uint64_t question, int64_t number) {
    put(cache->arena, &cache->added, (entry){key_of(cache, question), number});
}

void kiln_timing_cache_save(kiln_timing_cache *cache) {
    const kiln_memory_cache *memory = &cache->config->timing_memory;
    if (cache->path ? cache->is_named && !may_replace(cache->path) : !memory->keep) return;
    bool must_exist =
        cache->path ? cache->is_named && !kiln_file_exists(cache->path) : !cache->memory.size;
    if (!cache->added.entries.count && !cache->known.damaged && !must_exist) return;
    table merged = read_table(cache);
    KILN_EACH (added, &cache->added.entries) put(cache->arena, &merged, **added);
    kiln_text text = {.arena = cache->arena};
    kiln_append(&text, "%s\n", header);
    size_t count = merged.entries.count;
    for (size_t i = count > MOST_ENTRIES ? count - MOST_ENTRIES : 0; i < count; i++) {
        const entry *at = merged.entries.items[i];
        const char *line =
            kiln_format(cache->arena, " %016" PRIx64 " %" PRId64 "%s%s", at->key, at->number,
                        at->tactic ? " " : "", at->tactic ? at->tactic : "");
        kiln_append(&text, "%016" PRIx64 "%s\n", kiln_hash(line, strlen(line), 0), line);
    }
    cache->memory = (kiln_bytes){text.data, text.length};
    if (!cache->path)
        memory->keep(memory->user, text.data, text.length);
    else if (!kiln_cache_write(cache->path, &cache->memory, 1) && cache->is_named)
        kiln_log(cache->config, KILN_LOG_WARNING,
                 "cannot write the timing cache %s; check that its folder exists and is writable",
                 cache->path);
    cache->added = (table){.damaged = false};
    cache->known.damaged = false;
}
