/* The registry of the process. Entries are only ever added or marked, so readers take no lock. */
#include "base/text.h"
#include "config/plugins.h"

#include <stdatomic.h>
#include <string.h>

typedef struct record {
    kiln_arena *arena;
    kiln_plugin_entry entry;
    atomic_bool is_removed;
    struct record *_Atomic next;
} record;

static record *_Atomic first;

const kiln_plugin_entry *kiln_find_registered_plugin(const char *identity) {
    for (const record *at = first; at; at = at->next)
        if (!at->is_removed && !strcmp(at->entry.identity, identity)) return &at->entry;
    return NULL;
}

kiln_status kiln_plugin_register(const kiln_plugin *plugin, kiln_error *error) {
    KILN_GUARD(error);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    record *fresh = KILN_NEW(arena, record, 1);
    fresh->arena = arena;
    fresh->entry = kiln_plugin_entry_of(arena, plugin, __func__);
    record *at = NULL;
    for (record *_Atomic *place = &first; !atomic_compare_exchange_strong(place, &at, fresh);
         at = NULL) {
        if (!at->is_removed && !strcmp(at->entry.identity, fresh->entry.identity))
            kiln_raise(KILN_ERROR_ARGUMENT, "a plugin \"%s\" is registered already",
                       at->entry.identity);
        place = &at->next;
    }
    kiln_arena_adopt(NULL, arena);
    return kiln_guard_leave();
}

static bool is_same(const char *kept, const char *given, const char *fallback) {
    return !strcmp(kept, given ? given : fallback);
}

void kiln_plugin_deregister(const kiln_plugin *plugin) {
    for (record *at = first; plugin && at; at = at->next) {
        const kiln_plugin *own = &at->entry.table;
        if (is_same(own->name, plugin->name, "") && is_same(own->version, plugin->version, "1") &&
            is_same(own->name_space, plugin->name_space, ""))
            at->is_removed = true;
    }
}

const kiln_plugin *kiln_plugin_registered(size_t index) {
    for (const record *at = first; at; at = at->next)
        if (!at->is_removed && !index--) return &at->entry.table;
    return NULL;
}
