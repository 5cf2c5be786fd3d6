/* Whole graphs: making, copying and pruning them. */
#include "graph/tables.h"

enum { MAX_SOURCES = 256, UNNUMBERED = -1 };

void kiln_tables_reset(kiln_graph *graph) {
    struct kiln_graph_tables *tables = graph->tables;
    kiln_arena *arena = kiln_arena_create(graph->arena);
    kiln_arena_destroy(tables->arena);
    tables->arena = arena;
    tables->results = tables->small_constants = (kiln_map){.arena = arena};
    tables->key = (kiln_text){.arena = arena};
}

kiln_graph *kiln_graph_create(kiln_arena *arena) {
    kiln_graph *graph = KILN_NEW(arena, kiln_graph, 1);
    graph->arena = arena;
    graph->dims = kiln_dims_create(arena);
    graph->tables = KILN_NEW(arena, struct kiln_graph_tables, 1);
    kiln_tables_reset(graph);
    return graph;
}

typedef struct {
    kiln_graph *graph;
    kiln_value **copies; /* by id, which a copy keeps */
} cloning;

static kiln_value **clone_values(cloning *c, kiln_value *const *values, size_t count) {
    kiln_value **copies = KILN_NEW(c->graph->arena, kiln_value *, count);
    for (size_t i = 0; i < count; i++) {
        kiln_value **copy = &c->copies[values[i]->id];
        if (!*copy) *copy = kiln_copy(c->graph->arena, values[i], 1, sizeof(kiln_value));
        copies[i] = *copy;
    }
    return copies;
}

static kiln_values clone_list(cloning *c, const kiln_values *list) {
    return (kiln_values){clone_values(c, list->items, list->count), list->count, list->count};
}

static void clone_region(cloning *c, const kiln_region *from, kiln_region *to) {
    kiln_arena *arena = c->graph->arena;
    to->params = clone_list(c, &from->params);
    KILN_EACH (old, &from->nodes) {
        kiln_node *node = kiln_copy(arena, *old, 1, sizeof *node);
        node->in = clone_values(c, node->in, node->in_count);
        for (int r = 0; r < 2 && node->regions[r]; r++) {
            node->regions[r] = kiln_region_create(&(kiln_builder){c->graph, to});
            clone_region(c, (*old)->regions[r], node->regions[r]);
        }
        node->out = clone_values(c, node->out, node->out_count);
        for (size_t i = 0; i < node->out_count; i++) node->out[i]->producer = node;
        KILN_PUSH(arena, &to->nodes, node);
    }
    to->results = clone_list(c, &from->results);
}

kiln_graph *kiln_graph_clone(kiln_arena *arena, const kiln_graph *graph) {
    kiln_graph *clone = kiln_graph_create(arena);
    clone->is_clone = true;
    clone->uses_sparsity = graph->uses_sparsity;
    clone->dims = graph->dims;
    clone->value_count = graph->value_count;
    clone->node_count = graph->node_count;
    clone->rewrite_count = graph->rewrite_count;
    clone->tables->source_bytes = graph->tables->source_bytes;
    KILN_EACH (port, &graph->inputs) KILN_PUSH(arena, &clone->inputs, *port);
    KILN_EACH (port, &graph->outputs) KILN_PUSH(arena, &clone->outputs, *port);
    KILN_EACH (state, &graph->states) KILN_PUSH(arena, &clone->states, *state);
    KILN_EACH (entry, &graph->metadata) KILN_PUSH(arena, &clone->metadata, *entry);
    KILN_EACH (source, &graph->sources) KILN_PUSH(arena, &clone->sources, *source);
    cloning c = {clone, KILN_NEW(clone->tables->arena, kiln_value *, graph->value_count)};
    clone_region(&c, &graph->body, &clone->body);
    return clone;
}

typedef void visit_fn(kiln_graph *graph, kiln_value *value);

static void visit_values(kiln_graph *graph, kiln_region *region, visit_fn *visit) {
    KILN_EACH (param, &region->params) visit(graph, *param);
    KILN_EACH (item, &region->nodes) {
        kiln_node *node = *item;
        node->id = graph->node_count++;
        for (size_t i = 0; i < node->in_count; i++) visit(graph, node->in[i]);
        for (int r = 0; r < 2 && node->regions[r]; r++) {
            node->regions[r]->parent = region;
            visit_values(graph, node->regions[r], visit);
        }
        for (size_t i = 0; i < node->out_count; i++) visit(graph, node->out[i]);
    }
    KILN_EACH (result, &region->results) visit(graph, *result);
}

static void forget(kiln_graph *graph, kiln_value *value) {
    (void)graph;
    value->id = (uint32_t)UNNUMBERED;
    value->uses = 0;
}

static void **blob_mark(kiln_graph *graph, const kiln_blob *blob) {
    return kiln_map_slot(&graph->tables->results, &blob, sizeof(kiln_blob *));
}

static void number(kiln_graph *graph, kiln_value *value) {
    if (value->id != (uint32_t)UNNUMBERED) return;
    value->id = graph->value_count++;
    if (!value->constant) return;
    kiln_constant_intern(graph, value);
    if (value->constant->owner) *blob_mark(graph, value->constant) = value;
}

/* A node with no results is there for its effect, and control flow may set sizes that others use.
 */
static bool is_live(const kiln_node *node) {
    for (size_t i = 0; i < node->out_count; i++) {
        const kiln_value *out = node->out[i];
        if (out->uses) return true;
        for (int d = 0; node->regions[0] && d < out->shape.rank; d++)
            if (kiln_dim_is_late(out->shape.dim[d])) return true;
    }
    return !node->out_count;
}

static void sweep(kiln_region *region) {
    KILN_EACH (result, &region->results) (*result)->uses++;
    size_t first = region->nodes.count;
    for (size_t at = first; at-- > 0;) {
        kiln_node *node = region->nodes.items[at];
        if (!is_live(node)) continue;
        region->nodes.items[--first] = node;
        for (size_t i = 0; i < node->in_count; i++) node->in[i]->uses++;
        for (int r = 0; r < 2 && node->regions[r]; r++) sweep(node->regions[r]);
    }
    region->nodes.count -= first;
    if (first)
        memmove(region->nodes.items, region->nodes.items + first,
                region->nodes.count * sizeof(kiln_node *));
}

static void free_unmarked_blobs(kiln_graph *graph) {
    struct kiln_graph_tables *tables = graph->tables;
    KILN_EACH (port, &graph->inputs) *blob_mark(graph, port->fixed) = port;
    size_t kept = 0;
    KILN_EACH (item, &tables->owned) {
        kiln_blob *blob = *item;
        if (*blob_mark(graph, blob)) {
            tables->owned.items[kept++] = blob;
            continue;
        }
        tables->owned_bytes -= blob->size;
        kiln_arena_destroy(blob->owner);
        *blob = (kiln_blob){0};
    }
    tables->owned.count = kept;
}

void kiln_graph_prune(kiln_graph *graph) {
    kiln_tables_reset(graph);
    visit_values(graph, &graph->body, forget);
    sweep(&graph->body);
    graph->value_count = graph->node_count = 0;
    visit_values(graph, &graph->body, number);
    free_unmarked_blobs(graph);
}

static bool lists(kiln_origin origin, const kiln_source *source) {
    for (size_t i = 0; i < origin.count; i++)
        if (origin.items[i] == source) return true;
    return false;
}

kiln_origin kiln_origin_join(kiln_arena *arena, kiln_origin first, kiln_origin second) {
    if (!first.count) return second;
    const kiln_source *items[MAX_SOURCES];
    size_t count = 0;
    for (size_t i = 0; i < second.count && first.count + count < MAX_SOURCES; i++)
        if (!lists(first, second.items[i])) items[first.count + count++] = second.items[i];
    if (!count) return first;
    memcpy(items, first.items, first.count * sizeof(kiln_source *));
    return (kiln_origin){first.count + count,
                         kiln_copy(arena, items, first.count + count, sizeof(kiln_source *))};
}

const char *kiln_origin_describe(kiln_arena *arena, kiln_origin origin) {
    if (!origin.count) return "the model";
    const kiln_source *source = origin.items[0];
    return kiln_format(arena, "node \"%s\" (%s)", source->name ? source->name : "",
                       source->type ? source->type : "");
}
