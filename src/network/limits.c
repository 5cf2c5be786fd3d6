/* A few functions that each call the next twice stand for billions of layers. */
#include "network/network.h"

typedef struct {
    const kiln_network *network;
    kiln_map counts; /* int64_t by function */
} census;

static int64_t count_block(census *c, const kiln_block *block, int depth);

static int64_t count_call(census *c, const kiln_network_layer *layer, int depth) {
    if (!c->network->functions.count) return 0;
    const char *type = kiln_qualified_type(c->counts.arena, layer->domain, layer->type);
    const kiln_function *function = kiln_map_get(&c->network->functions, type);
    if (!function) return 0;
    const int64_t *known = kiln_map_get(&c->counts, type);
    if (known) return *known;
    if (depth >= KILN_MAX_NESTING)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "node \"%s\" (%s): functions and subgraphs nest deeper than the limit of %d",
                   kiln_layer_label(layer), layer->type, KILN_MAX_NESTING);
    int64_t count = count_block(c, &function->body, depth + 1);
    kiln_map_put(&c->counts, type, kiln_copy(c->counts.arena, &count, 1, sizeof count));
    return count;
}

static int64_t count_block(census *c, const kiln_block *block, int depth) {
    int64_t count = 0;
    KILN_EACH (layer, &block->layers) {
        count += 1 + count_call(c, layer, depth);
        for (size_t i = 0; i < layer->attribute_count; i++)
            if (layer->attributes[i].kind == KILN_ATTRIBUTE_GRAPH)
                count += count_block(c, layer->attributes[i].values, depth + 1);
        if (count > KILN_MAX_LAYERS)
            kiln_raise(KILN_ERROR_UNSUPPORTED,
                       "with its functions expanded, the model has more than the limit of %d nodes",
                       KILN_MAX_LAYERS);
    }
    return count;
}

void kiln_network_demand_limits(const kiln_network *network) {
    census c = {network, {.arena = kiln_arena_create(kiln_scratch())}};
    count_block(&c, &network->body, 0);
    kiln_arena_destroy(c.counts.arena);
}
