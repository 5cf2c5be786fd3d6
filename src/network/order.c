/* Which layers run, and in what order. */
#include "network/network.h"

typedef struct {
    const kiln_network_layer *layer;
    kiln_names reads;
    size_t next_read;
    enum { UNSEEN, OPEN, PLACED } state;
    bool needed;
} visit;

typedef KILN_LIST(visit *) visits;

/* The tensors that a subgraph takes from outside. */
static void list_captures(kiln_arena *arena, const kiln_block *block, kiln_names *captures) {
    kiln_map known = {.arena = arena};
    kiln_names reads = {0};
    KILN_EACH (input, &block->inputs) kiln_map_put(&known, input->name, input);
    KILN_EACH (weight, &block->weights) kiln_map_put(&known, weight->name, weight);
    KILN_EACH (output, &block->outputs) KILN_PUSH(arena, &reads, output->name);
    KILN_EACH (layer, &block->layers) {
        kiln_list_reads(arena, layer, &reads);
        for (size_t i = 0; i < layer->output_count; i++)
            kiln_map_put(&known, layer->outputs[i], layer);
    }
    KILN_EACH (name, &reads) {
        if (kiln_map_get(&known, *name)) continue;
        kiln_map_put(&known, *name, name);
        KILN_PUSH(arena, captures, *name);
    }
}

void kiln_list_reads(kiln_arena *arena, const kiln_network_layer *layer, kiln_names *reads) {
    for (size_t i = 0; i < layer->input_count; i++) KILN_PUSH(arena, reads, layer->inputs[i]);
    for (size_t i = 0; i < layer->attribute_count; i++)
        if (layer->attributes[i].kind == KILN_ATTRIBUTE_GRAPH)
            list_captures(arena, layer->attributes[i].values, reads);
}

static void note_outputs(kiln_map *producers, visit *producer) {
    for (size_t i = 0; i < producer->layer->output_count; i++) {
        const char *name = producer->layer->outputs[i];
        if (!*name) continue;
        const visit *other = kiln_map_get(producers, name);
        if (other)
            kiln_raise(KILN_ERROR_MODEL, "nodes \"%s\" and \"%s\" both write the tensor \"%s\"",
                       kiln_layer_label(other->layer), kiln_layer_label(producer->layer), name);
        kiln_map_put(producers, name, producer);
    }
}

static void mark_needed(kiln_arena *arena, const kiln_block *block, const kiln_map *producers,
                        visit *all) {
    kiln_names wanted = {0};
    for (visit *check = all; check < all + block->layers.count; check++) {
        check->needed = !strcmp(check->layer->type, "Assertion") && !check->layer->output_count;
        if (check->needed) kiln_list_reads(arena, check->layer, &check->reads);
        KILN_EACH (name, &check->reads) KILN_PUSH(arena, &wanted, *name);
    }
    KILN_EACH (output, &block->outputs) KILN_PUSH(arena, &wanted, output->name);
    while (wanted.count) {
        visit *producer = kiln_map_get(producers, wanted.items[--wanted.count]);
        if (!producer || producer->needed) continue;
        producer->needed = true;
        kiln_list_reads(arena, producer->layer, &producer->reads);
        KILN_EACH (name, &producer->reads) KILN_PUSH(arena, &wanted, *name);
    }
}

/* The first layer that `reader` reads from and that is not yet placed, or NULL. */
static visit *next_producer(visit *reader, const kiln_map *producers) {
    while (reader->next_read < reader->reads.count) {
        const char *name = reader->reads.items[reader->next_read++];
        visit *producer = kiln_map_get(producers, name);
        if (!producer || producer->state == PLACED) continue;
        if (producer->state == OPEN)
            kiln_raise(KILN_ERROR_MODEL, "node \"%s\" depends on itself, through the tensor \"%s\"",
                       kiln_layer_label(reader->layer), name);
        return producer;
    }
    return NULL;
}

kiln_layer_order kiln_block_order(kiln_arena *arena, const kiln_block *block) {
    kiln_arena *work = kiln_arena_create(arena);
    kiln_map producers = {.arena = work};
    visit *all = KILN_NEW(work, visit, block->layers.count);
    for (size_t i = 0; i < block->layers.count; i++) {
        all[i].layer = &block->layers.items[i];
        note_outputs(&producers, &all[i]);
    }
    mark_needed(work, block, &producers, all);

    kiln_layer_order order = {0};
    visits path = {0};
    for (size_t i = 0; i < block->layers.count; i++) {
        if (all[i].needed && all[i].state == UNSEEN) KILN_PUSH(work, &path, &all[i]);
        while (path.count) {
            visit *last = path.items[path.count - 1];
            last->state = OPEN;
            visit *producer = next_producer(last, &producers);
            if (producer) {
                KILN_PUSH(work, &path, producer);
                continue;
            }
            last->state = PLACED;
            path.count--;
            KILN_PUSH(arena, &order, last->layer);
        }
    }
    kiln_arena_destroy(work);
    return order;
}
