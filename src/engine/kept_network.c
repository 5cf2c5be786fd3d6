#include "engine/kept_network.h"

#include "base/dtype.h"
#include "plan/codec.h"

typedef struct {
    kiln_codec codec;
    kiln_network *network;
    kiln_map functions_seen;
} coder;

static void code_block(coder *k, kiln_block *block);

/* An array of `*count` items, made if it is being read. */
static void *code_array(kiln_codec *c, const void *items, size_t *count, size_t size) {
    if (!c->reading) return kiln_code_count(c, *count), (void *)items;
    *count = kiln_code_count(c, 0);
    return kiln_alloc(c->arena, *count, size);
}

static const char *const *code_names(kiln_codec *c, const char *const *given, size_t *count) {
    const char **names = code_array(c, given, count, sizeof *names);
    for (size_t i = 0; i < *count; i++) KILN_CODE(c, string, names[i]);
    return names;
}

static void code_sizes(kiln_codec *c, int *rank, int64_t *shape, int64_t lowest) {
    KILN_CODE(c, int, *rank);
    KILN_VALID(*rank >= lowest && *rank <= KILN_MAX_RANK, "a rank");
    for (int axis = 0; axis < *rank; axis++) {
        KILN_CODE(c, int, shape[axis]);
        KILN_VALID(shape[axis] >= lowest, "a size");
    }
}

/* With a zero after them. */
static const void *code_data(kiln_codec *c, const void *data, size_t size) {
    kiln_bytes bytes = kiln_code_bytes(c, (kiln_bytes){data, size});
    KILN_VALID(bytes.size == size, "a constant's size");
    if (!c->reading) return data;
    char *copy = kiln_alloc(c->arena, size + 1, 1);
    return size ? memcpy(copy, bytes.data, size) : copy;
}

static void code_tensor(kiln_codec *c, kiln_tensor *tensor) {
    KILN_CODE(c, int, tensor->dtype);
    code_sizes(c, &tensor->rank, tensor->shape, 0);
    const void *data =
        code_data(c, tensor->data, kiln_dtype_size(tensor->dtype) ? kiln_tensor_bytes(tensor) : 0);
    if (c->reading) tensor->data = (void *)data;
}

static const void *code_values(coder *k, kiln_attribute *attribute) {
    kiln_codec *c = &k->codec;
    size_t width = attribute->kind == KILN_ATTRIBUTE_INTS     ? 8
                   : attribute->kind == KILN_ATTRIBUTE_FLOATS ? 4
                                                              : 1;
    void *values = (void *)attribute->values;
    switch (attribute->kind) {
    case KILN_ATTRIBUTE_INTS:
    case KILN_ATTRIBUTE_FLOATS:
    case KILN_ATTRIBUTE_STRING:
        KILN_CODE(c, count, attribute->count);
        return code_data(c, values, attribute->count * width);
    case KILN_ATTRIBUTE_STRINGS: return code_names(c, values, &attribute->count);
    case KILN_ATTRIBUTE_REFERENCE: return kiln_code_string(c, values);
    case KILN_ATTRIBUTE_TENSOR:
        if (c->reading) values = KILN_NEW(c->arena, kiln_tensor, attribute->count = 1);
        return code_tensor(c, values), values;
    case KILN_ATTRIBUTE_GRAPH:
        if (c->reading) values = KILN_NEW(c->arena, kiln_block, attribute->count = 1);
        return code_block(k, values), values;
    default: kiln_raise(KILN_ERROR_PLAN, "an attribute's kind is invalid");
    }
}

static void code_attribute(coder *k, kiln_attribute *attribute) {
    kiln_attribute copy = *attribute;
    KILN_CODE(&k->codec, string, copy.name);
    KILN_CODE(&k->codec, int, copy.kind);
    copy.values = code_values(k, &copy);
    if (k->codec.reading) *attribute = copy;
}

/* A function follows the first layer that calls it. */
static void code_function(coder *k, const kiln_network_layer *layer) {
    kiln_codec *c = &k->codec;
    const char *type = kiln_qualified_type(c->work, layer->domain, layer->type);
    kiln_function *function = kiln_map_get(&k->network->functions, type);
    if (!kiln_code_bool(c, function && !kiln_map_get(&k->functions_seen, type))) return;
    if (c->reading)
        kiln_map_put(&k->network->functions, type, function = KILN_NEW(c->arena, kiln_function, 1));
    kiln_map_put(&k->functions_seen, type, function);
    KILN_CODE_EACH (c, attribute, &function->defaults) code_attribute(k, attribute);
    code_block(k, &function->body);
}

static void code_layer(coder *k, kiln_network_layer *given) {
    kiln_codec *c = &k->codec;
    kiln_network_layer layer = *given;
    KILN_CODE(c, string, layer.name);
    KILN_CODE(c, string, layer.type);
    KILN_CODE(c, string, layer.domain);
    KILN_CODE(c, int, layer.opset);
    layer.inputs = code_names(c, layer.inputs, &layer.input_count);
    layer.outputs = code_names(c, layer.outputs, &layer.output_count);
    kiln_attribute *attributes =
        code_array(c, layer.attributes, &layer.attribute_count, sizeof *attributes);
    for (size_t i = 0; i < layer.attribute_count; i++) code_attribute(k, &attributes[i]);
    layer.attributes = attributes;
    code_function(k, &layer);
    if (c->reading) *given = layer;
}

static void code_declaration(kiln_codec *c, kiln_declaration *declared) {
    KILN_CODE(c, string, declared->name);
    KILN_CODE(c, int, declared->dtype);
    code_sizes(c, &declared->rank, declared->shape, -1);
    for (int axis = 0; axis < declared->rank; axis++)
        KILN_CODE(c, maybe_string, declared->size_names[axis]);
    KILN_CODE(c, int, declared->bound_sizes);
    KILN_CODE(c, bool, declared->is_optional);
    KILN_CODE(c, bool, declared->is_sequence);
    KILN_CODE(c, maybe_string, declared->container);
    KILN_CODE(c, maybe_dtype, declared->outer_dtype);
    KILN_CODE(c, real, declared->scale);
    KILN_CODE(c, bool, declared->resizable);
}

static void code_block(coder *k, kiln_block *block) {
    kiln_codec *c = &k->codec;
    KILN_VALID(++c->depth <= 2 * KILN_MAX_NESTING, "the depth of subgraphs");
    KILN_CODE_EACH (c, input, &block->inputs) code_declaration(c, input);
    KILN_CODE_EACH (c, input, &block->defaults) code_declaration(c, input);
    KILN_CODE_EACH (c, output, &block->outputs) code_declaration(c, output);
    KILN_CODE_EACH (c, weight, &block->weights) {
        KILN_CODE(c, string, weight->name);
        code_tensor(c, &weight->tensor);
    }
    KILN_CODE_EACH (c, layer, &block->layers) code_layer(k, layer);
    c->depth--;
}

/* The options come first, so that they can be read alone. */
static void code_options(kiln_codec *c, kiln_config *config) {
    KILN_CODE_EACH (c, pin, &config->layer_precisions) {
        KILN_CODE(c, string, pin->pattern);
        KILN_CODE(c, dtype, pin->dtype);
    }
    kiln_bytes *scales = &config->calibration_memory.content;
    *scales = kiln_code_bytes(c, *scales);
}

static void code_network(coder *k) {
    KILN_CODE_EACH (&k->codec, entry, &k->network->metadata) {
        KILN_CODE(&k->codec, string, entry->key);
        KILN_CODE(&k->codec, string, entry->value);
    }
    code_block(k, &k->network->body);
}

static coder start(kiln_arena *arena, const kiln_network *network, const kiln_bytes *to_read) {
    coder k = {kiln_codec_start(arena, kiln_scratch(), NULL, NULL),
               (kiln_network *)network,
               {.arena = kiln_scratch()}};
    k.codec.reading = to_read;
    if (to_read) k.codec.in = *to_read;
    return k;
}

void kiln_keep_network(kiln_engine *engine, const kiln_network *network,
                       const kiln_config *config) {
    coder k = start(kiln_scratch(), network, NULL);
    code_options(&k.codec, &(kiln_config){.layer_precisions = config->layer_precisions,
                                          .calibration_memory = config->calibration_memory});
    code_network(&k);
    kiln_append_bytes(&k.codec.out, "", 1); /* a count is less than what is left */
    engine->plan.network = (kiln_bytes){
        kiln_copy(engine->arena, k.codec.out.data, k.codec.out.length, 1), k.codec.out.length};
}

void kiln_recall_options(const kiln_engine *earlier, kiln_config *config) {
    if (!earlier->plan.network.size) return;
    kiln_config kept = {0};
    coder k = start(config->arena, NULL, &earlier->plan.network);
    code_options(&k.codec, &kept);
    config->refittable = true;
    if (!config->layer_precisions.count) config->layer_precisions = kept.layer_precisions;
    if (!config->calibration_memory.content.size && !config->calibration_cache &&
        !config->next_batch)
        config->calibration_memory = kept.calibration_memory;
}

int32_t kiln_engine_is_refittable(const kiln_engine *engine) {
    return engine && engine->plan.network.size;
}

kiln_status kiln_engine_network(const kiln_engine *engine, kiln_network **network,
                                kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(network);
    *network = NULL;
    KILN_REQUIRE(engine);
    if (!engine->plan.network.size)
        kiln_raise(KILN_ERROR_ARGUMENT, "the engine does not keep its network; build it with the "
                                        "option refittable, or TensorRT's flag REFIT");
    kiln_network *fresh = kiln_network_new(kiln_scratch());
    coder k = start(fresh->arena, fresh, &engine->plan.network);
    code_options(&k.codec, &(kiln_config){0});
    code_network(&k);
    kiln_arena_adopt(NULL, fresh->arena);
    *network = fresh;
    return kiln_guard_leave();
}
