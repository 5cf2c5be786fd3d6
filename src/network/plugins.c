/* The plugins that belong to one network. */
#include "config/plugins.h"
#include "config/config.h"
#include "network/network.h"

kiln_status kiln_network_add_plugin(kiln_network *network, const kiln_plugin *plugin,
                                    kiln_error *error) {
    KILN_GUARD(error);
    if (!network) kiln_raise(KILN_ERROR_ARGUMENT, "the network is NULL");
    kiln_plugin_entry entry = kiln_plugin_entry_of(network->arena, plugin, __func__);
    kiln_network_drop_index(network);
    KILN_PUSH(network->arena, &network->plugins,
              kiln_copy(network->arena, &entry, 1, sizeof entry));
    return kiln_guard_leave();
}

const kiln_config *kiln_with_plugins_of(kiln_arena *arena, const kiln_config *config,
                                        const kiln_network *network) {
    if (!network->plugins.count) return config;
    kiln_config *copy = kiln_copy(arena, config, 1, sizeof *config);
    memset(&copy->plugins, 0, sizeof copy->plugins);
    KILN_EACH (entry, &network->plugins) KILN_PUSH(arena, &copy->plugins, *entry);
    KILN_EACH (entry, &config->plugins) KILN_PUSH(arena, &copy->plugins, *entry);
    return copy;
}
