/* The public calls on a network's metadata, and on another model's weights. */
#include "network/network.h"

kiln_status kiln_network_set_metadata(kiln_network *network, const char *key, const char *value,
                                      kiln_error *error) {
    KILN_GUARD(error);
    if (!network || !key)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_network_set_metadata was given NULL");
    size_t kept = 0;
    KILN_EACH (entry, &network->metadata)
        if (strcmp(entry->key, key) != 0) network->metadata.items[kept++] = *entry;
    network->metadata.count = kept;
    kiln_arena *arena = network->arena;
    if (value)
        KILN_PUSH(arena, &network->metadata,
                  {kiln_string(arena, key, strlen(key)), kiln_string(arena, value, strlen(value))});
    return kiln_guard_leave();
}

const char *kiln_network_size_name(const kiln_network *network, size_t input, int32_t axis) {
    bool exists =
        network && input < network->body.inputs.count && axis >= 0 && axis < KILN_MAX_RANK;
    return exists ? network->body.inputs.items[input].size_names[axis] : NULL;
}

static void demand_same_layers(const kiln_block *own, const kiln_block *other) {
    bool same = own->layers.count >= other->layers.count;
    for (size_t i = 0; same && i < other->layers.count; i++)
        same = !strcmp(own->layers.items[i].type, other->layers.items[i].type);
    if (!same)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the model differs from the network by more than its weights");
}

kiln_status kiln_network_take_weights(kiln_network *network, const kiln_network *model,
                                      kiln_error *error) {
    KILN_GUARD(error);
    if (!network || !model)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_network_take_weights was given NULL");
    demand_same_layers(&network->body, &model->body);
    kiln_map known = {.arena = kiln_scratch()};
    KILN_EACH (weight, &network->body.weights) kiln_map_put(&known, weight->name, &known);
    KILN_EACH (weight, &model->body.weights)
        if (!kiln_map_get(&known, weight->name))
            kiln_raise(KILN_ERROR_ARGUMENT, "the network has no weights \"%s\"", weight->name);
    kiln_error cause;
    KILN_EACH (weight, &model->body.weights)
        if (weight->tensor.data &&
            kiln_network_set_constant(network, weight->name, &weight->tensor, &cause))
            kiln_raise(cause.code, "%s", cause.message);
    kiln_network_retain(network->arena, model); /* for its subgraphs */
    for (size_t i = 0; i < model->body.layers.count; i++) {
        kiln_network_layer layer = network->body.layers.items[i];
        layer.attribute_count = model->body.layers.items[i].attribute_count;
        layer.attributes = model->body.layers.items[i].attributes;
        if (kiln_network_replace_layer(network, i, &layer, &cause))
            kiln_raise(cause.code, "%s", cause.message);
    }
    kiln_demand_files_unchanged(&model->files);
    return kiln_guard_leave();
}
