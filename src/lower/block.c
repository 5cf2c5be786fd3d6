/* A block: binds names, calls each layer's lowering, and inlines functions. */
#include "lower/lowering.h"

#include "base/dtype.h"
#include "lower/plugins/plugin.h"

/* A weight becomes a constant when it is first read. */
typedef struct {
    kiln_lowered operand;
    const kiln_weight *weight;
} binding;

static void bind(kiln_scope *scope, const char *name, binding bound) {
    kiln_lowering *lowering = scope->lowering;
    kiln_value *tensor = bound.operand.tensor;
    if (!*name) return;
    kiln_map_put(&scope->names, name, kiln_copy(lowering->arena, &bound, 1, sizeof bound));
    if (tensor && !tensor->name) tensor->name = name;
}

void kiln_bind(kiln_scope *scope, const char *name, kiln_lowered operand) {
    bind(scope, name, (binding){operand});
}

kiln_lowered kiln_look_up_name(kiln_scope *scope, kiln_builder *b, const char *name) {
    if (!*name) return (kiln_lowered){0};
    const kiln_lowering *lowering = scope->lowering;
    binding *bound = NULL;
    for (; scope && !bound; scope = scope->outer) bound = kiln_map_get(&scope->names, name);
    if (!bound)
        kiln_reject(b, KILN_ERROR_MODEL, "nothing in the model makes the tensor \"%s\"", name);
    const kiln_weight *weight = bound->weight;
    if (weight && !bound->operand.tensor) {
        if (!kiln_dtype_size(weight->tensor.dtype))
            kiln_reject(b, KILN_ERROR_UNSUPPORTED, "weight \"%s\": %s", name,
                        kiln_describe_missing_dtype(lowering->arena, weight->tensor.dtype));
        if (!lowering->only_infers) kiln_loan_hold(b->graph->arena, weight->loan);
        bound->operand.tensor = kiln_borrowed_constant(b, &weight->tensor, weight->mapped);
        if (!bound->operand.tensor->name) bound->operand.tensor->name = weight->name;
    }
    return bound->operand;
}

static const kiln_source *new_source(kiln_graph *graph, const char *name, const char *type) {
    const kiln_source *source =
        kiln_copy(graph->arena, &(kiln_source){name, type}, 1, sizeof *source);
    KILN_PUSH(graph->arena, &graph->sources, source);
    return source;
}

const kiln_source *kiln_source_of(kiln_lowering *lowering, const kiln_network_layer *layer) {
    uintptr_t key = (uintptr_t)layer;
    void **slot = kiln_map_slot(&lowering->sources, &key, sizeof key);
    if (!*slot) *slot = (void *)new_source(lowering->graph, kiln_layer_label(layer), layer->type);
    return *slot;
}

/* A layer of a function is named after the call that it is part of. */
static kiln_origin origin_of(const kiln_scope *scope, const kiln_network_layer *layer) {
    kiln_graph *graph = scope->lowering->graph;
    const kiln_source **source = KILN_NEW(graph->arena, const kiln_source *, 1);
    if (scope->caller) {
        const char *caller = scope->caller->b->origin.items[0]->name;
        *source =
            new_source(graph, kiln_format(graph->arena, "%s/%s", caller, kiln_layer_label(layer)),
                       layer->type);
    } else {
        *source = kiln_source_of(scope->lowering, layer);
    }
    return (kiln_origin){1, source};
}

static const kiln_attribute *find_named(const kiln_attribute *attributes, size_t count,
                                        const char *name) {
    for (size_t i = 0; i < count; i++)
        if (!strcmp(attributes[i].name, name)) return &attributes[i];
    return NULL;
}

/* A function's layer, with the caller's attributes in place of its references to them. */
static const kiln_network_layer *resolve_references(const kiln_scope *scope,
                                                    const kiln_network_layer *layer) {
    kiln_arena *arena = scope->lowering->arena;
    const kiln_network_layer *caller = scope->caller->layer;
    kiln_network_layer *resolved = kiln_copy(arena, layer, 1, sizeof *layer);
    kiln_attribute *attributes = KILN_NEW(arena, kiln_attribute, layer->attribute_count);
    resolved->attributes = attributes;
    resolved->attribute_count = 0;
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *own = &layer->attributes[i], *value = own;
        if (own->kind == KILN_ATTRIBUTE_REFERENCE)
            value = find_named(caller->attributes, caller->attribute_count, own->values);
        if (!value)
            value = find_named(scope->function->defaults.items, scope->function->defaults.count,
                               own->values);
        if (value)
            attributes[resolved->attribute_count++] =
                (kiln_attribute){own->name, value->kind, value->count, value->values};
    }
    return resolved;
}

static kiln_scope inner_scope(const kiln_call *c, kiln_call *asker) {
    if (c->scope->depth >= KILN_MAX_NESTING)
        kiln_unsupported(c, "functions and subgraphs nest deeper than the limit of %d",
                         KILN_MAX_NESTING);
    kiln_scope scope = *c->scope;
    scope.names = (kiln_map){.arena = c->arena};
    scope.outer = c->scope;
    scope.asker = asker;
    scope.depth++;
    return scope;
}

void kiln_lower_subgraph(kiln_call *c, kiln_builder *b, const kiln_block *block,
                         const kiln_lowered *in, kiln_lowered *out) {
    kiln_scope scope = inner_scope(c, NULL);
    kiln_lower_block(&scope, b, block, in, out);
}

void kiln_lower_branch(kiln_call *c, kiln_builder *b, const kiln_block *block, kiln_dim condition,
                       bool truth, kiln_lowered *out) {
    kiln_scope scope = inner_scope(c, c);
    if (condition) kiln_suppose(&scope, (kiln_question){condition}, truth);
    kiln_lower_block(&scope, b, block, NULL, out);
}

static void inline_function(kiln_call *c, const kiln_function *function) {
    const kiln_block *body = &function->body;
    if (c->in_count > body->inputs.count || c->out_count > body->outputs.count)
        kiln_invalid(c, "it has more inputs or outputs than its function");
    kiln_scope scope = inner_scope(c, c);
    scope.outer = NULL;
    scope.caller = c;
    scope.function = function;
    kiln_lowered *in = KILN_NEW(c->arena, kiln_lowered, body->inputs.count);
    for (size_t i = 0; i < c->in_count; i++) in[i] = c->in[i];
    c->out = KILN_NEW(c->arena, kiln_lowered, body->outputs.count);
    kiln_lower_block(&scope, c->b, body, in, c->out);
}

static void dispatch(kiln_call *c) {
    const kiln_lowering *lowering = c->scope->lowering;
    const char *type = kiln_qualified_type(c->arena, c->layer->domain, c->layer->type);
    const kiln_function *function = kiln_map_get(&lowering->network->functions, type);
    if (function) {
        inline_function(c, function);
        return;
    }
    const kiln_operator *known = kiln_map_get(&lowering->operators, type);
    if (!known) known = kiln_plugin_operator(c->arena, lowering->config, c->layer);
    KILN_ASSERT(known);
    c->variant = known->variant;
    kiln_value *first = known->lower(c);
    if (first) c->out[0].tensor = first;
}

/* An operator sees an optional as there or not. False if the run decides that. */
static bool settle_optionals(kiln_call *c) {
    if (!c->scope->depth && !strcmp(c->layer->type, "Identity")) return true;
    for (size_t i = 0; i < c->in_count; i++) {
        int truth = c->in[i].present ? kiln_ask(c, c->in[i].present, true) : 1;
        if (truth < 0) return false;
        c->in[i].present = NULL;
        if (!truth) c->in[i] = (kiln_lowered){0};
    }
    return true;
}

kiln_question kiln_lower_layer(kiln_scope *scope, kiln_builder b, const kiln_network_layer *layer) {
    kiln_arena *arena = scope->lowering->arena;
    b.origin = origin_of(scope, layer);
    kiln_call c = {.b = &b,
                   .arena = arena,
                   .scope = scope,
                   .layer = scope->caller ? resolve_references(scope, layer) : layer,
                   .opset = layer->opset ? layer->opset : KILN_NEWEST_OPSET,
                   .in_count = layer->input_count,
                   .out_count = layer->output_count};
    c.place = kiln_hash(&layer, sizeof(void *), scope->asker ? scope->asker->place : 0);
    if (++scope->lowering->layers_lowered > KILN_MAX_LAYERS)
        kiln_unsupported(&c,
                         "with its loops unrolled, the model has more than the limit of %d nodes",
                         KILN_MAX_LAYERS);
    c.in = KILN_NEW(arena, kiln_lowered, c.in_count);
    c.out = KILN_NEW(arena, kiln_lowered, c.out_count + KILN_MOST_OPTIONAL_OUTPUTS);
    for (size_t i = 0; i < c.in_count; i++)
        c.in[i] = kiln_look_up_name(scope, &b, layer->inputs[i]);
    if (settle_optionals(&c)) dispatch(&c);
    for (size_t i = 0; !c.question.condition && i < c.out_count; i++)
        kiln_bind(scope, layer->outputs[i], c.out[i]);
    return c.question;
}

const kiln_layer_order *kiln_order_of(kiln_lowering *lowering, const kiln_block *block) {
    uintptr_t key = (uintptr_t)block;
    void **slot = kiln_map_slot(&lowering->orders, &key, sizeof key);
    if (!*slot) {
        kiln_layer_order order = kiln_block_order(lowering->orders.arena, block);
        *slot = kiln_copy(lowering->orders.arena, &order, 1, sizeof order);
    }
    return *slot;
}

bool kiln_lower_block(kiln_scope *scope, kiln_builder *b, const kiln_block *block,
                      const kiln_lowered *in, kiln_lowered *out) {
    KILN_EACH (weight, &block->weights) bind(scope, weight->name, (binding){.weight = weight});
    for (size_t i = 0; i < block->inputs.count; i++)
        bind(scope, block->inputs.items[i].name, (binding){in[i]});
    if (!kiln_walk(scope, b, block)) return false;
    for (size_t i = 0; i < block->outputs.count; i++) {
        out[i] = kiln_look_up_name(scope, b, block->outputs.items[i].name);
        if (!scope->depth || !out[i].present) continue;
        kiln_require_equal(b, out[i].present, kiln_size(b, 1),
                           "an optional that a subgraph hands on must be given");
        out[i].present = NULL;
    }
    return true;
}
