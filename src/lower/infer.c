/* A tensor's type and shape. Each question lowers only what the tensor needs and no earlier one has
 * lowered, into a graph that is never run; an edit forgets only what depends on it. */
#include "lower/lowering.h"
#include "network/index.h"

enum { SPARE_LAYERS = 1024 };

typedef struct kiln_inference {
    kiln_lowering lowering;
    kiln_network view; /* its body is the part being lowered */
    size_t taken;      /* questions and their layers, which stay in the graph however stale */
} kiln_inference;

/* What a question needs that is not yet known. */
typedef struct {
    kiln_network *network;
    kiln_arena *arena;             /* the inference's, since its graph points into the block */
    kiln_block block;              /* its outputs are every tensor that is new */
    kiln_block fresh;              /* the network's inputs among them */
    KILN_LIST(kiln_lowered) known; /* what the block's inputs stand for */
    kiln_map names_seen, layers_seen;
    kiln_names wanted;
} question;

static const kiln_config *query_config(kiln_arena *arena) {
    kiln_config *config = kiln_copy(arena, kiln_config_or_defaults(NULL), 1, sizeof *config);
    config->is_query = true;
    return config;
}

static kiln_inference *inference_of(kiln_network *network) {
    kiln_network_index *index = kiln_index_of(network);
    if (index->inference) return index->inference;
    kiln_inference *inference = KILN_NEW(index->arena, kiln_inference, 1);
    inference->view.functions = network->functions;
    inference->lowering = (kiln_lowering){
        .network = &inference->view,
        .config = kiln_with_plugins_of(index->arena, query_config(index->arena), network),
        .only_infers = true};
    inference->lowering.arena = inference->lowering.operators.arena = index->arena;
    kiln_begin_attempt(&inference->lowering, index->arena);
    return index->inference = inference;
}

static bool is_first_sight(kiln_map *seen, const void *key, size_t size) {
    void **slot = kiln_map_slot(seen, key, size);
    bool is_first = !*slot;
    *slot = seen;
    return is_first;
}

static bool writes(const kiln_network_layer *layer, const char *name) {
    for (size_t i = 0; i < layer->output_count; i++)
        if (!strcmp(layer->outputs[i], name)) return true;
    return false;
}

static void take_producers(question *q, const kiln_tensor_entry *entry, const char *name) {
    KILN_EACH (place, &entry->layers) {
        const kiln_network_layer *layer = &q->network->body.layers.items[*place];
        if (!writes(layer, name) || !is_first_sight(&q->layers_seen, place, sizeof *place))
            continue;
        KILN_PUSH(q->arena, &q->block.layers, *layer);
        kiln_list_reads(kiln_scratch(), layer, &q->wanted);
        for (size_t i = 0; i < layer->output_count; i++)
            KILN_PUSH(kiln_scratch(), &q->wanted, layer->outputs[i]);
    }
}

static void take(question *q, const char *name) {
    const kiln_block *body = &q->network->body;
    const kiln_tensor_entry *entry = kiln_index_entry(q->network, name);
    if (entry->inferred) {
        KILN_PUSH(q->arena, &q->block.inputs, (kiln_declaration){name});
        KILN_PUSH(kiln_scratch(), &q->known, *(kiln_lowered *)entry->inferred);
        return;
    }
    KILN_PUSH(q->arena, &q->block.outputs, (kiln_declaration){name});
    size_t layers = q->block.layers.count;
    take_producers(q, entry, name);
    if (entry->weight)
        KILN_PUSH(q->arena, &q->block.weights, body->weights.items[entry->weight - 1]);
    if (layers < q->block.layers.count) return;
    KILN_EACH (input, &body->inputs)
        if (!strcmp(input->name, name)) KILN_PUSH(q->arena, &q->fresh.inputs, *input);
}

static void gather(question *q, const char *name) {
    q->names_seen.arena = q->layers_seen.arena = kiln_scratch();
    KILN_PUSH(kiln_scratch(), &q->wanted, kiln_string(q->arena, name, strlen(name)));
    while (q->wanted.count) {
        name = q->wanted.items[--q->wanted.count];
        if (*name && is_first_sight(&q->names_seen, name, strlen(name))) take(q, name);
    }
}

static kiln_status answer(kiln_network *network, kiln_inference *inference, const char *name,
                          kiln_error *error) {
    KILN_GUARD(error);
    kiln_lowering *lowering = &inference->lowering;
    kiln_demand_files_unchanged(&network->files);
    question q = {network, lowering->arena};
    gather(&q, name);
    inference->taken += 1 + q.block.layers.count;
    lowering->layers_lowered = 0;
    kiln_builder b = {lowering->graph, &lowering->graph->body};
    inference->view.body = q.fresh;
    const kiln_lowered *inputs = kiln_lower_inputs(lowering, &b);
    for (size_t i = 0; i < q.fresh.inputs.count; i++) {
        KILN_PUSH(q.arena, &q.block.inputs, q.fresh.inputs.items[i]);
        KILN_PUSH(kiln_scratch(), &q.known, inputs[i]);
    }
    inference->view.body = q.block;
    lowering->orders = (kiln_map){.arena = kiln_scratch()};
    kiln_network_demand_limits(&inference->view);
    kiln_find_operators(lowering);
    kiln_scope scope = {.lowering = lowering, .names.arena = kiln_scratch()};
    kiln_lowered *out = KILN_NEW(q.arena, kiln_lowered, q.block.outputs.count);
    bool is_whole = kiln_lower_block(&scope, &b, &inference->view.body, q.known.items, out);
    for (size_t i = 0; is_whole && i < q.block.outputs.count; i++)
        kiln_index_entry(network, q.block.outputs.items[i].name)->inferred = &out[i];
    return kiln_guard_leave();
}

/* Starts afresh, but for what has been assumed about the inputs. */
static void start_again(kiln_network *network) {
    const kiln_names *assumed = &network->index->inference->lowering.not_empty;
    kiln_names kept = {0};
    KILN_EACH (name, assumed)
        KILN_PUSH(kiln_scratch(), &kept, kiln_string(kiln_scratch(), *name, strlen(*name)));
    kiln_network_drop_index(network);
    kiln_lowering *lowering = &inference_of(network)->lowering;
    KILN_EACH (name, &kept)
        KILN_PUSH(lowering->arena, &lowering->not_empty,
                  kiln_string(lowering->arena, *name, strlen(*name)));
}

static const kiln_lowered *inferred(kiln_network *network, const char *name) {
    while (!kiln_index_entry(network, name)->inferred) {
        kiln_inference *inference = inference_of(network);
        const kiln_lowering *lowering = &inference->lowering;
        bool is_mostly_stale = inference->taken > 4 * network->body.layers.count + SPARE_LAYERS;
        kiln_error error;
        if (lowering->start_again || is_mostly_stale)
            start_again(network);
        else if (answer(network, inference, name, &error) && !lowering->start_again)
            kiln_raise(error.code, "%s", error.message);
    }
    return kiln_index_entry(network, name)->inferred;
}

kiln_status kiln_network_infer(kiln_network *network, const char *name, kiln_tensor *signature,
                               kiln_error *error) {
    KILN_GUARD(error);
    if (!network || (name && !signature))
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_network_infer was given NULL");
    if (!name) {
        kiln_lower(kiln_scratch(), network, query_config(kiln_scratch()));
        return kiln_guard_leave();
    }
    if (!*name) kiln_raise(KILN_ERROR_ARGUMENT, "a tensor needs a name");
    const kiln_value *value = inferred(network, name)->tensor;
    if (!value)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "\"%s\" is a sequence or is absent, so it has no shape",
                   name);
    *signature = (kiln_tensor){value->dtype, value->shape.rank};
    for (int axis = 0; axis < signature->rank; axis++) {
        kiln_dim size = value->shape.dim[axis];
        signature->shape[axis] = kiln_dim_is_constant(size) ? kiln_dim_usual(size) : -1;
    }
    return kiln_guard_leave();
}
