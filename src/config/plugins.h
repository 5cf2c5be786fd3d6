/* Plugins: tables of functions from libraries, and CUDA source files. */
#pragma once

#include "base/arena.h"
#include "kiln/plugin.h"

typedef struct kiln_plugin_entry {
    const char *identity; /* as kiln_plugin_identity gives it */
    kiln_plugin table;
    const char *path, *source; /* of a source file; NULL for a table */
} kiln_plugin_entry;

/* Such as "Swish", "acme::Swish" or "Swish version 2". The last two arguments may be NULL. */
const char *kiln_plugin_identity(kiln_arena *arena, const char *name, const char *version,
                                 const char *name_space);

/* Adds a library's plugins to the config, or that of a file whose name ends in ".cu". */
void kiln_load_plugins(kiln_config *config, const char *path);

/* Checks a table, and copies it with its names. `where` is for messages. */
kiln_plugin_entry kiln_plugin_entry_of(kiln_arena *arena, const kiln_plugin *plugin,
                                       const char *where);

const kiln_plugin_entry *kiln_find_registered_plugin(const char *identity);

/* By identity, or for a layer; NULL if neither the config nor the process has it. */
const kiln_plugin_entry *kiln_find_plugin(const kiln_config *config, const char *identity);
const kiln_plugin_entry *kiln_match_plugin(kiln_arena *arena, const kiln_config *config,
                                           const kiln_network_layer *layer);

/* The operator that a source file names. */
const char *kiln_source_plugin_name(kiln_arena *arena, const char *path, const char *source);

/* A source plugin's `describe`. Returns its source, with the node's attributes written in. */
const char *kiln_describe_source_plugin(kiln_arena *arena, const kiln_plugin_entry *plugin,
                                        kiln_plugin_node *node);
