#include "network/network.h"

#include "base/dtype.h"

kiln_network *kiln_network_new(kiln_arena *parent) {
    kiln_arena *arena = kiln_arena_create(parent);
    kiln_network *network = KILN_NEW(arena, kiln_network, 1);
    network->arena = network->functions.arena = arena;
    atomic_init(&network->references, 1);
    return network;
}

static void release(void *shared) {
    kiln_network *network = shared;
    if (atomic_fetch_sub(&network->references, 1) == 1) kiln_arena_destroy(network->arena);
}

void kiln_network_release(kiln_network *network) {
    if (!network) return;
    kiln_network_drop_index(network);
    KILN_EACH (weight, &network->body.weights) kiln_loan_release(weight->loan);
    release(network);
}

void kiln_network_retain(kiln_arena *arena, const kiln_network *network) {
    kiln_network *shared = (kiln_network *)network;
    atomic_fetch_add(&shared->references, 1);
    kiln_arena_defer(arena, release, shared);
}

static const char *copy_name(kiln_arena *arena, const char *name) {
    return name ? kiln_string(arena, name, strlen(name)) : "";
}

static const char **copy_names(kiln_arena *arena, const char *const *names, size_t count) {
    const char **copy = KILN_NEW(arena, const char *, count);
    for (size_t i = 0; i < count; i++) copy[i] = copy_name(arena, names[i]);
    return copy;
}

static const void *copy_values(kiln_arena *arena, const kiln_attribute *from) {
    switch (from->kind) {
    case KILN_ATTRIBUTE_INTS: return kiln_copy(arena, from->values, from->count, sizeof(int64_t));
    case KILN_ATTRIBUTE_FLOATS: return kiln_copy(arena, from->values, from->count, sizeof(float));
    case KILN_ATTRIBUTE_STRING: return kiln_string(arena, from->values, from->count);
    case KILN_ATTRIBUTE_STRINGS: return copy_names(arena, from->values, from->count);
    case KILN_ATTRIBUTE_TENSOR: {
        kiln_tensor *tensor = kiln_copy(arena, from->values, 1, sizeof *tensor);
        tensor->data = kiln_copy(arena, tensor->data, kiln_tensor_bytes(tensor), 1);
        return tensor;
    }
    default: return from->values;
    }
}

kiln_network_layer kiln_layer_copy(kiln_arena *arena, const kiln_network_layer *layer) {
    kiln_network_layer copy = *layer;
    copy.name = copy_name(arena, layer->name);
    copy.type = copy_name(arena, layer->type);
    copy.domain = copy_name(arena, layer->domain);
    copy.inputs = copy_names(arena, layer->inputs, layer->input_count);
    copy.outputs = copy_names(arena, layer->outputs, layer->output_count);
    kiln_attribute *attributes = KILN_NEW(arena, kiln_attribute, layer->attribute_count);
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *from = &layer->attributes[i];
        attributes[i] = *from;
        attributes[i].name = copy_name(arena, from->name);
        attributes[i].values = copy_values(arena, from);
    }
    copy.attributes = attributes;
    return copy;
}

void kiln_block_add_layer(kiln_arena *arena, kiln_block *block, const kiln_network_layer *layer) {
    KILN_PUSH(arena, &block->layers, kiln_layer_copy(arena, layer));
}

const char *kiln_qualified_type(kiln_arena *arena, const char *domain, const char *type) {
    if (!*domain || !strcmp(domain, "ai.onnx")) return type;
    return kiln_format(arena, "%s.%s", domain, type);
}

const char *kiln_layer_label(const kiln_network_layer *layer) {
    const char *label = layer->name;
    for (size_t i = 0; !*label && i < layer->output_count; i++) label = layer->outputs[i];
    return label;
}

const char *kiln_describe_missing_dtype(kiln_arena *arena, int64_t dtype) {
    static const char *const names[] = {
        [8] = "string",          [14] = "complex64",  [15] = "complex128", [18] = "float8e4m3fnuz",
        [20] = "float8e5m2fnuz", [23] = "float4e2m1", [24] = "float8e8m0", [25] = "uint2",
        [26] = "int2",           [27] = "float6e2m3", [28] = "float6e3m2"};
    if (dtype >= 0 && dtype < (int64_t)KILN_COUNT(names) && names[dtype])
        return kiln_format(arena, "%s elements are not supported", names[dtype]);
    return kiln_format(arena, "the element type %lld is unknown", (long long)dtype);
}
