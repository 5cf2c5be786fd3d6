/* Gathers each of TensorRT's loops and conditionals into one node, innermost first. Its boundary
 * layers share the attribute "scope", and the layers that depend on its entries lie inside it. */
#include "lower/tensorrt/domain.h"

typedef enum {
    RECURRENCE,
    ITERATOR,
    CONDITIONAL_INPUT, /* the entries end here */
    FEEDBACK,          /* (a recurrence's output, its next value) */
    TRIP_LIMIT,
    LOOP_OUTPUT,
    CONDITION,
    CONDITIONAL_OUTPUT,
    ORDINARY
} role;

typedef struct {
    kiln_network_layer layer;
    role role;
    const char *scope;
    kiln_names reads; /* with those of its subgraphs */
    bool is_nested;
    size_t visit; /* the last search that reached it */
} item;

typedef KILN_LIST(item *) items;

typedef struct {
    kiln_arena *arena;
    items all;
    kiln_map readers; /* items by a tensor's name */
    size_t searches;
} nesting;

static const kiln_attribute *attribute_of(const kiln_network_layer *layer, const char *name,
                                          kiln_attribute_kind kind) {
    for (size_t i = 0; i < layer->attribute_count; i++)
        if (layer->attributes[i].kind == kind && !strcmp(layer->attributes[i].name, name))
            return &layer->attributes[i];
    return NULL;
}

static int64_t number_of(const item *it, const char *name) {
    const kiln_attribute *found = attribute_of(&it->layer, name, KILN_ATTRIBUTE_INTS);
    return found && found->count ? *(const int64_t *)found->values : 0;
}

static role role_of(const kiln_network_layer *layer) {
    static const char *const types[] = {"Recurrence", "Iterator",         "ConditionalInput",
                                        "Feedback",   "TripLimit",        "LoopOutput",
                                        "Condition",  "ConditionalOutput"};
    for (role r = 0; r < ORDINARY && !strcmp(layer->domain, "trt"); r++)
        if (!strcmp(layer->type, types[r])) return r;
    return ORDINARY;
}

static _Noreturn void refuse(const item *it, const char *why) {
    kiln_raise(KILN_ERROR_MODEL, "node \"%s\" (%s): %s", kiln_layer_label(&it->layer),
               it->layer.type, why);
}

static const char *input_of(const item *it, size_t index) {
    if (index >= it->layer.input_count) refuse(it, "an input is missing");
    return it->layer.inputs[index];
}

static const char *output_of(const item *it) {
    if (!it->layer.output_count) refuse(it, "it has no output");
    return it->layer.outputs[0];
}

static void add_item(nesting *n, const kiln_network_layer *layer) {
    item *it = kiln_copy(n->arena, &(item){*layer, role_of(layer)}, 1, sizeof *it);
    if (it->role != ORDINARY) {
        const kiln_attribute *scope = attribute_of(layer, "scope", KILN_ATTRIBUTE_STRING);
        if (!scope) refuse(it, "it belongs to no loop or conditional");
        it->scope = scope->values;
    }
    kiln_list_reads(n->arena, layer, &it->reads);
    KILN_EACH (name, &it->reads) {
        items **readers = (items **)kiln_map_slot(&n->readers, *name, strlen(*name));
        if (!*readers) *readers = KILN_NEW(n->arena, items, 1);
        KILN_PUSH(n->arena, *readers, it);
    }
    KILN_PUSH(n->arena, &n->all, it);
}

typedef struct {
    items by_role[ORDINARY + 1]; /* the ordinary ones are those inside it */
} construct;

/* False if another loop or conditional lies inside. */
static bool find_inside(nesting *n, const char *scope, construct *found) {
    items pending = {0};
    n->searches++;
    KILN_EACH (at, &n->all) {
        item *it = *at;
        if (!it->scope || strcmp(it->scope, scope) != 0) continue;
        KILN_PUSH(n->arena, &found->by_role[it->role], it);
        it->visit = n->searches;
        if (it->role <= CONDITIONAL_INPUT) KILN_PUSH(n->arena, &pending, it);
    }
    while (pending.count) {
        const kiln_network_layer *layer = &pending.items[--pending.count]->layer;
        for (size_t i = 0; i < layer->output_count; i++) {
            const items *readers =
                *layer->outputs[i] ? kiln_map_get(&n->readers, layer->outputs[i]) : NULL;
            for (size_t j = 0; readers && j < readers->count; j++) {
                item *reader = readers->items[j];
                if (reader->is_nested || reader->visit == n->searches) continue;
                if (reader->role != ORDINARY) return false;
                reader->visit = n->searches;
                KILN_PUSH(n->arena, &pending, reader);
            }
        }
    }
    KILN_EACH (at, &n->all)
        if ((*at)->role == ORDINARY && (*at)->visit == n->searches)
            KILN_PUSH(n->arena, &found->by_role[ORDINARY], *at);
    return true;
}

typedef struct {
    kiln_arena *arena;
    const construct *parts;
    kiln_names inputs, outputs;
    KILN_LIST(kiln_attribute) attributes;
} node;

static kiln_block *add_subgraph(node *made, const char *name) {
    kiln_block *block = KILN_NEW(made->arena, kiln_block, 1);
    const items *by_role = made->parts->by_role;
    for (role r = RECURRENCE; r <= ITERATOR; r++)
        KILN_EACH (entry, &by_role[r])
            KILN_PUSH(made->arena, &block->inputs,
                      (kiln_declaration){output_of(*entry), .rank = -1});
    KILN_EACH (it, &by_role[CONDITIONAL_INPUT])
        KILN_PUSH(made->arena, &block->layers, (*it)->layer);
    KILN_EACH (it, &by_role[ORDINARY]) KILN_PUSH(made->arena, &block->layers, (*it)->layer);
    KILN_PUSH(made->arena, &made->attributes, {name, KILN_ATTRIBUTE_GRAPH, 1, block});
    return block;
}

static void give(node *made, kiln_block *block, const char *name) {
    KILN_PUSH(made->arena, &block->outputs, (kiln_declaration){name, .rank = -1});
}

/* A list of one of their attributes. */
static int64_t *add_list(node *made, const char *name, role r, const char *their_name) {
    const items *layers = &made->parts->by_role[r];
    int64_t *values = KILN_NEW(made->arena, int64_t, layers->count);
    for (size_t i = 0; i < layers->count; i++) values[i] = number_of(layers->items[i], their_name);
    KILN_PUSH(made->arena, &made->attributes, INTS(name, layers->count, values));
    return values;
}

static void add_limits(node *made, const item *any) {
    enum { COUNT, WHILE };
    const item *limits[2] = {0};
    KILN_EACH (limit, &made->parts->by_role[TRIP_LIMIT]) {
        const item **slot = &limits[number_of(*limit, "kind") == WHILE];
        if (*slot) refuse(*limit, "its loop has two limits of one kind");
        *slot = *limit;
    }
    if (!limits[COUNT] && !limits[WHILE]) refuse(any, "its loop has no trip limit");
    KILN_PUSH(made->arena, &made->inputs, limits[COUNT] ? input_of(limits[COUNT], 0) : "");
    if (limits[WHILE]) give(made, add_subgraph(made, "condition"), input_of(limits[WHILE], 0));
}

static void make_loop(node *made, const item *any) {
    const items *by_role = made->parts->by_role, *recurrences = &by_role[RECURRENCE];
    add_limits(made, any);
    kiln_block *body = add_subgraph(made, "body");
    KILN_EACH (recurrence, recurrences) {
        const char *next = NULL;
        KILN_EACH (feedback, &by_role[FEEDBACK])
            if (!strcmp(input_of(*feedback, 0), output_of(*recurrence)))
                next = input_of(*feedback, 1);
        if (!next) refuse(*recurrence, "it has no next value; set its input 1");
        KILN_PUSH(made->arena, &made->inputs, input_of(*recurrence, 0));
        give(made, body, next);
    }
    KILN_EACH (iterator, &by_role[ITERATOR])
        KILN_PUSH(made->arena, &made->inputs, input_of(*iterator, 0));
    int64_t *count =
        kiln_copy(made->arena, &(int64_t){(int64_t)recurrences->count}, 1, sizeof *count);
    KILN_PUSH(made->arena, &made->attributes, INTS("recurrences", 1, count));
    add_list(made, "iterator_axes", ITERATOR, "axis");
    add_list(made, "iterator_reversed", ITERATOR, "reverse");
    const int64_t *kinds = add_list(made, "output_kinds", LOOP_OUTPUT, "kind");
    int64_t *axes = add_list(made, "output_axes", LOOP_OUTPUT, "axis");
    for (size_t i = 0; i < by_role[LOOP_OUTPUT].count; i++) {
        const item *output = by_role[LOOP_OUTPUT].items[i];
        const char *name = input_of(output, 0);
        give(made, body, name);
        KILN_PUSH(made->arena, &made->inputs,
                  output->layer.input_count > 1 ? input_of(output, 1) : "");
        KILN_PUSH(made->arena, &made->outputs, output_of(output));
        if (kinds[i]) continue;
        size_t place = 0;
        while (place < recurrences->count &&
               strcmp(output_of(recurrences->items[place]), name) != 0)
            place++;
        if (place == recurrences->count) refuse(output, "a last value must be a recurrence's");
        axes[i] = (int64_t)place;
    }
}

static void make_conditional(node *made, const item *any) {
    const items *by_role = made->parts->by_role;
    if (by_role[CONDITION].count != 1) refuse(any, "its conditional needs one condition");
    KILN_PUSH(made->arena, &made->inputs, input_of(by_role[CONDITION].items[0], 0));
    kiln_block *branches[] = {add_subgraph(made, "then_branch"), NULL};
    branches[1] = add_subgraph(made, "else_branch");
    KILN_EACH (output, &by_role[CONDITIONAL_OUTPUT]) {
        for (size_t side = 0; side < 2; side++) give(made, branches[side], input_of(*output, side));
        KILN_PUSH(made->arena, &made->outputs, output_of(*output));
    }
}

static bool try_to_nest(nesting *n, const item *any) {
    construct parts = {0};
    if (!find_inside(n, any->scope, &parts)) return false;
    node made = {n->arena, &parts};
    bool is_loop = any->role != CONDITIONAL_INPUT && any->role < CONDITION;
    (is_loop ? make_loop : make_conditional)(&made, any);
    for (role r = 0; r <= ORDINARY; r++)
        KILN_EACH (it, &parts.by_role[r]) (*it)->is_nested = true;
    add_item(n,
             &(kiln_network_layer){any->scope, is_loop ? "Loop" : "If", is_loop ? "trt" : "", 0,
                                   made.inputs.count, made.outputs.count, made.attributes.count,
                                   made.inputs.items, made.outputs.items, made.attributes.items});
    return true;
}

const kiln_network *kiln_trt_nest_control_flow(kiln_arena *arena, const kiln_network *network) {
    bool has_any = false;
    KILN_EACH (layer, &network->body.layers) has_any |= role_of(layer) != ORDINARY;
    if (!has_any) return network;

    kiln_network *nested = kiln_trt_view(arena, network);
    nesting n = {nested->arena, .readers.arena = nested->arena};
    KILN_EACH (layer, &network->body.layers) add_item(&n, layer);
    for (bool done = false; !done;) {
        const item *stuck = NULL;
        size_t before = n.all.count;
        for (size_t i = 0; i < before; i++) {
            const item *it = n.all.items[i];
            if (it->scope && !it->is_nested && !try_to_nest(&n, it)) stuck = it;
        }
        if (stuck && n.all.count == before)
            refuse(stuck, "its loop or conditional overlaps another");
        done = !stuck;
    }
    memset(&nested->body.layers, 0, sizeof nested->body.layers);
    KILN_EACH (it, &n.all)
        if (!(*it)->is_nested) KILN_PUSH(nested->arena, &nested->body.layers, (*it)->layer);
    return nested;
}
