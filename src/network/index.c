#include "network/index.h"

static kiln_tensor_entry *entry_of(kiln_network_index *index, const char *name) {
    void **slot = kiln_map_slot(&index->entries, name, strlen(name));
    if (!*slot) *slot = KILN_NEW(index->arena, kiln_tensor_entry, 1);
    return *slot;
}

static void note_name(kiln_network_index *index, const char *name, size_t place) {
    if (!*name) return;
    kiln_tensor_entry *entry = entry_of(index, name);
    if (!entry->layers.count || entry->layers.items[entry->layers.count - 1] != place)
        KILN_PUSH(index->arena, &entry->layers, place);
}

static void note_layer(kiln_network_index *index, const kiln_network_layer *layer, size_t place) {
    for (size_t i = 0; i < layer->input_count; i++) note_name(index, layer->inputs[i], place);
    for (size_t i = 0; i < layer->output_count; i++) note_name(index, layer->outputs[i], place);
    for (size_t i = 0; i < layer->attribute_count; i++) {
        if (layer->attributes[i].kind != KILN_ATTRIBUTE_GRAPH) continue;
        const kiln_block *block = layer->attributes[i].values;
        KILN_EACH (input, &block->inputs) note_name(index, input->name, place);
        KILN_EACH (output, &block->outputs) note_name(index, output->name, place);
        KILN_EACH (weight, &block->weights) note_name(index, weight->name, place);
        KILN_EACH (inner, &block->layers) note_layer(index, inner, place);
    }
}

kiln_network_index *kiln_index_of(kiln_network *network) {
    if (!network->index) {
        kiln_arena *arena = kiln_arena_create(network->arena);
        network->index = kiln_copy(arena, &(kiln_network_index){arena, {.arena = arena}}, 1,
                                   sizeof *network->index);
    }
    kiln_network_index *index = network->index;
    const kiln_block *body = &network->body;
    for (size_t *i = &index->weight_count; *i < body->weights.count; ++*i)
        entry_of(index, body->weights.items[*i].name)->weight = *i + 1;
    for (size_t *i = &index->layer_count; *i < body->layers.count; ++*i)
        note_layer(index, &body->layers.items[*i], *i);
    return index;
}

void kiln_network_drop_index(kiln_network *network) {
    if (network->index) kiln_arena_destroy(network->index->arena);
    network->index = NULL;
}

kiln_tensor_entry *kiln_index_entry(kiln_network *network, const char *name) {
    return entry_of(kiln_index_of(network), name);
}

void kiln_index_layer(kiln_network *network, const kiln_network_layer *layer, size_t place) {
    if (network->index) note_layer(network->index, layer, place);
}

/* The stack runs through the entries, so that running out of memory cannot leave half of it done.
 */
static void push_stale(const kiln_network_index *index, const char *name, kiln_tensor_entry **top) {
    kiln_tensor_entry *entry = kiln_map_get(&index->entries, name);
    if (!entry || !entry->inferred) return;
    entry->inferred = NULL;
    entry->next_stale = *top;
    *top = entry;
}

void kiln_invalidate(kiln_network *network, const char *name) {
    kiln_tensor_entry *top = NULL;
    if (network->index) push_stale(network->index, name, &top);
    while (top) {
        const kiln_tensor_entry *entry = top;
        top = top->next_stale;
        KILN_EACH (place, &entry->layers) {
            const kiln_network_layer *layer = &network->body.layers.items[*place];
            for (size_t i = 0; i < layer->output_count; i++)
                push_stale(network->index, layer->outputs[i], &top);
        }
    }
}

void kiln_invalidate_outputs(kiln_network *network, const kiln_network_layer *layer) {
    for (size_t i = 0; i < layer->output_count; i++) kiln_invalidate(network, layer->outputs[i]);
}
