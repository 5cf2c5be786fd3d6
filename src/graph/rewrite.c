#include "graph/tables.h"

typedef struct {
    kiln_graph *graph;
    kiln_arena *arena;
    kiln_rule_fn *rule;
    void *user;
    kiln_value **rebuilt; /* by old id; NULL for constants and parameters, which stay */
    uint32_t old_count;
    size_t replaced;
} rewriting;

static void rebuild_nodes(rewriting *r, const kiln_region *from, kiln_region *into);

static kiln_value *current(const rewriting *r, kiln_value *old) {
    return old->id < r->old_count && r->rebuilt[old->id] ? r->rebuilt[old->id] : old;
}

/* No rule sees a region's results, so they get their types back here. */
static kiln_value *current_as_typed(const rewriting *r, kiln_region *region, kiln_value *old) {
    kiln_value *value = current(r, old);
    if (value->dtype == old->dtype) return value;
    kiln_builder b = {r->graph, region, old->producer ? old->producer->origin : (kiln_origin){0}};
    return kiln_cast(&b, value, old->dtype);
}

static kiln_region *rebuild_region(rewriting *r, const kiln_region *from, kiln_region *parent) {
    kiln_region *into = kiln_region_create(&(kiln_builder){r->graph, parent});
    into->params = from->params;
    rebuild_nodes(r, from, into);
    KILN_EACH (old, &from->results) {
        kiln_value *value = current_as_typed(r, into, *old);
        kiln_builder b = {r->graph, into,
                          (*old)->producer ? (*old)->producer->origin : (kiln_origin){0}};
        if (parent)
            value =
                kiln_conform(&b, value, &(*old)->shape, "a region's result must keep its sizes");
        KILN_PUSH(r->graph->arena, &into->results, value);
    }
    return into;
}

/* The branch that a constant condition takes, unless the node has sizes of its own to set. */
static const kiln_region *sure_branch(const kiln_node *node, const kiln_value *condition) {
    double truth;
    if (node->op != KILN_OP_IF || !kiln_value_is_uniform(condition, &truth)) return NULL;
    const kiln_region *branch = node->regions[truth == 0];
    for (size_t i = 0; i < node->out_count; i++)
        if (!kiln_shape_equal(&node->out[i]->shape, &branch->results.items[i]->shape)) return NULL;
    return branch;
}

static void rebuild_control(rewriting *r, kiln_builder *b, const kiln_node *node, kiln_value **in,
                            kiln_value **out) {
    const kiln_region *branch = sure_branch(node, in[0]);
    if (branch) {
        rebuild_nodes(r, branch, b->region);
        for (size_t i = 0; i < node->out_count; i++)
            out[i] = current_as_typed(r, b->region, branch->results.items[i]);
        return;
    }
    kiln_node draft = *node;
    draft.in = in;
    for (size_t i = 0; i < node->in_count; i++)
        in[i] = kiln_conform(b, current_as_typed(r, b->region, node->in[i]), &node->in[i]->shape,
                             "a carried value must keep its sizes");
    for (int i = 0; i < 2 && node->regions[i]; i++)
        draft.regions[i] = rebuild_region(r, node->regions[i], b->region);
    kiln_type *types = KILN_NEW(r->arena, kiln_type, node->out_count);
    for (size_t i = 0; i < node->out_count; i++)
        types[i] = (kiln_type){node->out[i]->dtype, node->out[i]->shape};
    kiln_add_control(b, &draft, types, out);
}

static void inherit(kiln_value *value, const kiln_value *old, bool fresh) {
    if (value == old) return;
    if (old->name && (fresh || !value->name)) value->name = old->name;
    /* A value that was there already loses one reader, the old node, and gains that node's. */
    value->uses =
        fresh ? old->uses : (uint32_t)kiln_max((int64_t)value->uses + old->uses - 1, old->uses);
}

static void rebuild_nodes(rewriting *r, const kiln_region *from, kiln_region *into) {
    KILN_EACH (item, &from->nodes) {
        kiln_node *node = *item;
        kiln_builder b = {r->graph, into, node->origin};
        kiln_value **in = KILN_NEW(r->arena, kiln_value *, node->in_count + node->out_count),
                   **out = in + node->in_count;
        bool changed = false;
        for (size_t i = 0; i < node->in_count; i++) {
            in[i] = current(r, node->in[i]);
            if (in[i]->constant) in[i] = kiln_constant_intern(r->graph, in[i]);
            changed |= in[i] != node->in[i];
        }
        uint32_t first_fresh = r->graph->value_count;
        if (r->rule && r->rule(r->user, &b, node, in, out)) {
            r->replaced++;
        } else {
            b.origin = node->origin;
            if (node->regions[0])
                rebuild_control(r, &b, node, in, out);
            else if (changed)
                kiln_add_node(&b, node->op, &node->attrs, in, node->in_count, out);
            else
                kiln_keep_node(&b, node, out);
        }
        for (size_t i = 0; i < node->out_count; i++) {
            KILN_ASSERT(out[i]);
            inherit(out[i], node->out[i], out[i]->id >= first_fresh);
            r->rebuilt[node->out[i]->id] = out[i];
        }
    }
}

size_t kiln_graph_rewrite(kiln_graph *graph, kiln_rule_fn *rule, void *user) {
    kiln_arena *arena = kiln_arena_create(graph->arena);
    rewriting r = {graph,
                   arena,
                   rule,
                   user,
                   KILN_NEW(arena, kiln_value *, graph->value_count),
                   graph->value_count};
    graph->body = *rebuild_region(&r, &graph->body, NULL);
    kiln_arena_destroy(arena);
    kiln_graph_prune(graph);
    return r.replaced;
}
