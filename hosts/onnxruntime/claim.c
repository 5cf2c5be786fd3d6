/* Partitioning. Kiln takes every node that is ready and that lowers, then the host takes those that
 * were refused, and so on by turns. No path can therefore leave a partition and come back to it. */
#include <stdio.h>
#include <string.h>

#include "provider.h"

typedef enum { WAITING, REFUSED, PLACED } node_state;

typedef struct {
    const ort_node *node;
    size_t id;
    ort_edges inputs, captures, outputs;
} entry;

typedef struct {
    host_pool pool;
    const ort_graph *graph;
    const ep_settings *settings;
    size_t count, id_count;
    entry *entries;
    node_state *states; /* by id */
    const ort_node **taken;
} survey;

static bool begin(survey *s, kiln_error *error) {
    s->taken = ort_nodes_of(&s->pool, s->graph, &s->count, error);
    s->entries = s->taken ? host_allocate(&s->pool, s->count, sizeof *s->entries, error) : NULL;
    if (!s->entries) return false;
    for (size_t i = 0; i < s->count; i++) {
        entry *e = &s->entries[i];
        e->node = s->taken[i];
        if (!ort_ok(ort.node_id(e->node, &e->id), error) ||
            !ort_edges_of(&s->pool, e->node, ORT_INPUTS, &e->inputs, error) ||
            !ort_edges_of(&s->pool, e->node, ORT_CAPTURES, &e->captures, error) ||
            !ort_edges_of(&s->pool, e->node, ORT_OUTPUTS, &e->outputs, error))
            return false;
        if (e->id >= s->id_count) s->id_count = e->id + 1;
    }
    s->states = host_allocate(&s->pool, s->id_count, sizeof *s->states, error);
    return s->states != NULL;
}

static bool are_made(const survey *s, const ort_edges *edges) {
    for (size_t i = 0; i < edges->count; i++) {
        const ort_node *producer = NULL;
        size_t index, id;
        kiln_error none; /* a value from an outer graph has no producer here */
        if (edges->items[i] && ort_ok(ort.producer(edges->items[i], &producer, &index), &none) &&
            producer && ort_ok(ort.node_id(producer, &id), &none) && id < s->id_count &&
            s->states[id] != PLACED)
            return false;
    }
    return true;
}

static bool is_ready(const survey *s, const entry *e, node_state state) {
    return s->states[e->id] == state && are_made(s, &e->inputs) && are_made(s, &e->captures);
}

/* Leaving out unused nodes makes sure that each partition has an output. */
static bool is_used(const entry *e, kiln_error *error) {
    for (size_t i = 0; i < e->outputs.count; i++) {
        const ort_edge *edge = e->outputs.items[i];
        size_t consumers;
        bool is_output;
        if (!edge) continue;
        if (!ort_ok(ort.consumer_count(edge, &consumers), error) ||
            !ort_ok(ort.is_output(edge, &is_output), error))
            return false;
        if (consumers || is_output) return true;
    }
    return host_fail(error, "nothing reads its results");
}

static bool accepts(const survey *s, kiln_network *network, const entry *e) {
    kiln_error reason;
    const char *owner = NULL, *name = "";
    if (!ort_ok(ort.node_provider(e->node, &owner), &reason) || (owner && *owner) ||
        !ort_ok(ort.node_name(e->node, &name), &reason))
        return false;
    if (is_used(e, &reason) && ep_add_node(s->settings, network, s->graph, e->node, &reason))
        return true;
    char message[sizeof reason.message + 256];
    snprintf(message, sizeof message, "Kiln leaves node \"%.200s\": %s", name, reason.message);
    ort_log(s->settings->logger, ORT_LOG_INFO, message);
    return false;
}

static bool take_turn(survey *s, ort_claims *claims, size_t *placed, kiln_error *error) {
    kiln_network *network;
    if (kiln_network_create(&network, error)) return false;
    size_t taken = 0;
    for (const entry *e = s->entries; e < s->entries + s->count; e++) {
        if (!is_ready(s, e, WAITING)) continue;
        s->states[e->id] = accepts(s, network, e) ? PLACED : REFUSED;
        if (s->states[e->id] == PLACED) s->taken[taken++] = e->node;
    }
    kiln_network_release(network);
    *placed = taken;
    for (const entry *e = s->entries; e < s->entries + s->count; e++) {
        if (!is_ready(s, e, REFUSED)) continue;
        s->states[e->id] = PLACED;
        ++*placed;
    }
    ort_fusion fusion = {ORT_TABLES, .drops_constants = s->settings->freezes_defaults};
    return !taken || ort_ok(ort.fuse(claims, s->taken, taken, &fusion), error);
}

/* The host may still copy the subgraph of any other operator, such as SequenceMap, as it expands
 * that into a function's body, and a partition does not survive the copy. */
static bool is_settled(const ort_graph *graph) {
    kiln_error ignored;
    const ort_node *parent;
    const char *type;
    if (!ort_ok(ort.parent(graph, &parent), &ignored)) return false;
    if (!parent) return true;
    return ort_ok(ort.node_type(parent, &type), &ignored) &&
           (!strcmp(type, "If") || !strcmp(type, "Loop") || !strcmp(type, "Scan"));
}

bool ep_claim(const ep_settings *settings, const ort_graph *graph, ort_claims *claims,
              kiln_error *error) {
    if (!is_settled(graph)) return true;
    survey s = {.graph = graph, .settings = settings};
    bool ok = begin(&s, error);
    for (size_t placed = 1; ok && placed;) ok = take_turn(&s, claims, &placed, error);
    host_free(&s.pool);
    return ok;
}
