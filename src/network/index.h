/* Where each tensor appears in a network's body, so that an edit or a question about a shape costs
 * only what it touches. It is built when first needed, and catches up with what was appended. */
#pragma once

#include "network/network.h"

typedef struct kiln_tensor_entry {
    size_t weight;            /* its place among the weights, from 1; else 0 */
    KILN_LIST(size_t) layers; /* all that name it, in subgraphs too, and some that once did */
    /* What inference made of it, or NULL. If it is set, so is that of all that it depends on. */
    void *inferred;
    struct kiln_tensor_entry *next_stale;
} kiln_tensor_entry;

struct kiln_network_index {
    kiln_arena *arena;
    kiln_map entries;
    size_t weight_count, layer_count; /* indexed so far */
    struct kiln_inference *inference; /* in `arena`, or NULL */
};

kiln_network_index *kiln_index_of(kiln_network *network);

/* An empty one for a name that is new. */
kiln_tensor_entry *kiln_index_entry(kiln_network *network, const char *name);

/* Notes the names of a layer that is about to take that place. */
void kiln_index_layer(kiln_network *network, const kiln_network_layer *layer, size_t place);

/* Forgets what was inferred for the tensor, and for all that depends on it. */
void kiln_invalidate(kiln_network *network, const char *name);
void kiln_invalidate_outputs(kiln_network *network, const kiln_network_layer *layer);
