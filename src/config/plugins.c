/* The plugins that a config offers. */
#include "config/plugins.h"
#include "base/ascii.h"
#include "base/library.h"
#include "base/os.h"
#include "config/config.h"

#include <string.h>

const char *kiln_plugin_identity(kiln_arena *arena, const char *name, const char *version,
                                 const char *name_space) {
    kiln_text text = {.arena = arena};
    if (name_space && *name_space) kiln_append(&text, "%s::", name_space);
    kiln_append(&text, "%s", name);
    if (version && strcmp(version, "1") != 0) kiln_append(&text, " version %s", version);
    return text.data;
}

const kiln_plugin_entry *kiln_find_plugin(const kiln_config *config, const char *identity) {
    KILN_EACH (entry, &config->plugins)
        if (!strcmp((*entry)->identity, identity)) return *entry;
    return kiln_find_registered_plugin(identity);
}

static const char *text_attribute(kiln_arena *arena, const kiln_network_layer *layer,
                                  const char *name) {
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *attribute = &layer->attributes[i];
        if (attribute->kind == KILN_ATTRIBUTE_STRING && !strcmp(attribute->name, name))
            return kiln_string(arena, attribute->values, attribute->count);
    }
    return NULL;
}

const kiln_plugin_entry *kiln_match_plugin(kiln_arena *arena, const kiln_config *config,
                                           const kiln_network_layer *layer) {
    if (!config->plugins.count && !kiln_plugin_registered(0)) return NULL;
    const char *version = text_attribute(arena, layer, "plugin_version");
    const char *name_space = text_attribute(arena, layer, "plugin_namespace");
    return kiln_find_plugin(config, kiln_plugin_identity(arena, layer->type, version, name_space));
}

static void add_entry(kiln_config *config, kiln_plugin_entry entry) {
    const kiln_plugin_entry *known = kiln_find_plugin(config, entry.identity);
    if (known != kiln_find_registered_plugin(entry.identity) &&
        (known->table.describe != entry.table.describe ||
         (entry.source && strcmp(known->source, entry.source) != 0)))
        kiln_raise(KILN_ERROR_ARGUMENT, "two plugins are named \"%s\"; give only one",
                   entry.identity);
    KILN_PUSH(config->arena, &config->plugins, kiln_copy(config->arena, &entry, 1, sizeof entry));
}

kiln_plugin_entry kiln_plugin_entry_of(kiln_arena *arena, const kiln_plugin *plugin,
                                       const char *where) {
    kiln_plugin table = {0};
    if (plugin)
        memcpy(&table, plugin,
               plugin->struct_size < sizeof table ? plugin->struct_size : sizeof table);
    if (!table.name || !table.describe || !(table.run_cpu || table.run_cuda))
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "%s: a plugin needs struct_size, name, describe, and run_cpu or run_cuda",
                   where);
    table.name = kiln_format(arena, "%s", table.name);
    table.version = kiln_format(arena, "%s", table.version ? table.version : "1");
    table.name_space = kiln_format(arena, "%s", table.name_space ? table.name_space : "");
    if (table.user_type) table.user_type = kiln_format(arena, "%s", table.user_type);
    return (kiln_plugin_entry){
        kiln_plugin_identity(arena, table.name, table.version, table.name_space), table};
}

static void add_table(kiln_config *config, const kiln_plugin *plugin, const char *where) {
    add_entry(config, kiln_plugin_entry_of(config->arena, plugin, where));
}

kiln_status kiln_config_add_plugin(kiln_config *config, const kiln_plugin *plugin,
                                   kiln_error *error) {
    KILN_GUARD(error);
    if (!config || !plugin)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_config_add_plugin needs a config and a plugin");
    add_table(config, plugin, __func__);
    return kiln_guard_leave();
}

static void load_source(kiln_config *config, const char *path) {
    const char *source = kiln_file_read(config->arena, path).data;
    if (!strncmp(source, "\xEF\xBB\xBF", 3)) source += 3;
    add_entry(config, (kiln_plugin_entry){kiln_source_plugin_name(config->arena, path, source),
                                          .path = kiln_format(config->arena, "%s", path),
                                          .source = source});
}

/* The library stays loaded, since engines outlive the config. */
static kiln_library *open_library(const char *path) {
    /* A bare name would send the loader along its search path. */
    kiln_error why_not;
    kiln_library *library = kiln_library_open(kiln_absolute_path(kiln_scratch(), path), &why_not);
    if (!library) kiln_raise(KILN_ERROR_FILE, "cannot load the plugin library %s", why_not.message);
    return library;
}

kiln_status kiln_plugin_open_library(const char *path, const char *symbol, void **address,
                                     kiln_error *error) {
    KILN_GUARD(error);
    if (!path || !symbol || !address)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_plugin_open_library was given NULL");
    kiln_library_find(open_library(path), symbol, (void *)address);
    return kiln_guard_leave();
}

static void load_library(kiln_config *config, const char *path) {
    size_t registered = 0;
    while (kiln_plugin_registered(registered)) registered++;
    kiln_library *library = open_library(path);
    const kiln_plugin *(*plugin_at)(size_t);
    kiln_library_find(library, "kiln_plugin_at", (void *)&plugin_at);
    for (size_t i = 0; plugin_at && plugin_at(i); i++) add_table(config, plugin_at(i), path);
    /* One that links with Kiln may have registered its plugins when it was first loaded. */
    if (plugin_at || kiln_plugin_registered(registered) ||
        kiln_library_find(library, "kiln_plugin_register", (void *)&plugin_at))
        return;
    kiln_library_close(library);
    kiln_raise(
        KILN_ERROR_ARGUMENT,
        "%s does not define kiln_plugin_at; compile a TensorRT plugin again with `kiln sdk`, as "
        "docs/tensorrt.md shows",
        path);
}

void kiln_load_plugins(kiln_config *config, const char *path) {
    const char *extension = strrchr(path, '.');
    if (extension && kiln_is_same_word(extension, ".cu"))
        load_source(config, path);
    else
        load_library(config, path);
}
