/* ONNX Runtime's nodes as a network's layers. */
#include <string.h>

#include "provider.h"

static bool read_tensor(host_pool *pool, const ort_attribute *from, kiln_attribute *to,
                        kiln_error *error) {
    ort_value *value;
    kiln_tensor *tensor = host_allocate(pool, 1, sizeof *tensor, error);
    if (!tensor || !ort_ok(ort.attribute_tensor(from, &value), error)) return false;
    void *copy =
        ort_tensor(value, tensor, error) ? host_allocate(pool, host_bytes(tensor), 1, error) : NULL;
    if (copy) tensor->data = memcpy(copy, tensor->data, host_bytes(tensor));
    ort.release_value(value);
    *to = (kiln_attribute){to->name, KILN_ATTRIBUTE_TENSOR, 1, tensor};
    return copy != NULL;
}

/* They come end to end, each with its terminator. */
static bool split_strings(host_pool *pool, const char *text, size_t size, kiln_attribute *to,
                          kiln_error *error) {
    const char **strings = host_allocate(pool, size, sizeof *strings, error);
    if (!strings) return false;
    *to = (kiln_attribute){to->name, KILN_ATTRIBUTE_STRINGS, 0, strings};
    for (size_t at = 0; at < size; at += strlen(text + at) + 1) strings[to->count++] = text + at;
    return true;
}

static bool read_attribute(host_pool *pool, const ort_attribute *from, kiln_attribute *to,
                           kiln_error *error) {
    int kind;
    if (!ort_ok(ort.attribute_name(from, &to->name), error) ||
        !ort_ok(ort.attribute_kind(from, &kind), error))
        return false;
    if (kind == ORT_TENSOR) return read_tensor(pool, from, to, error);
    if (kind < ORT_INT || kind > ORT_STRINGS)
        return host_fail(error, "its attribute \"%s\" is a subgraph or a type", to->name);
    size_t size = 0;
    ort_ok(ort.read_attribute(from, kind, NULL, 0, &size), error); /* fails, and gives the size */
    char *data = host_allocate(pool, size + 1, 1, error);
    if (!data || (size && !ort_ok(ort.read_attribute(from, kind, data, size, &size), error)))
        return false;
    if (kind == ORT_STRINGS) return split_strings(pool, data, size, to, error);
    if (kind == ORT_STRING)
        *to = (kiln_attribute){to->name, KILN_ATTRIBUTE_STRING, size, data};
    else if (kind == ORT_INT || kind == ORT_INTS)
        *to = (kiln_attribute){to->name, KILN_ATTRIBUTE_INTS, size / sizeof(int64_t), data};
    else
        *to = (kiln_attribute){to->name, KILN_ATTRIBUTE_FLOATS, size / sizeof(float), data};
    return true;
}

static bool read_attributes(host_pool *pool, const ort_node *node, kiln_network_layer *layer,
                            kiln_error *error) {
    size_t count;
    if (!ort_ok(ort.attribute_count(node, &count), error)) return false;
    const ort_attribute **from = host_allocate(pool, count, sizeof *from, error);
    kiln_attribute *to = host_allocate(pool, count, sizeof *to, error);
    if (!from || !to || !ort_ok(ort.attributes(node, from, count), error)) return false;
    /* Sorted by name, since their order is a hash table's and the plan cache would see it. */
    for (size_t i = 0; i < count; i++) {
        kiln_attribute next;
        if (!read_attribute(pool, from[i], &next, error)) return false;
        size_t place = i;
        for (; place && strcmp(to[place - 1].name, next.name) > 0; place--)
            to[place] = to[place - 1];
        to[place] = next;
    }
    layer->attributes = to;
    layer->attribute_count = count;
    return true;
}

static bool read_opset(host_pool *pool, const ort_graph *graph, kiln_network_layer *layer,
                       kiln_error *error) {
    size_t count;
    if (!ort_ok(ort.opset_count(graph, &count), error)) return false;
    const char **domains = host_allocate(pool, count, sizeof *domains, error);
    int64_t *versions = host_allocate(pool, count, sizeof *versions, error);
    if (!domains || !versions || !ort_ok(ort.opsets(graph, domains, versions, count), error))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!strcmp(domains[i], layer->domain)) layer->opset = (int32_t)versions[i];
    return layer->opset || host_fail(error, "the model does not import \"%s\"", layer->domain);
}

static bool declare(const ep_settings *settings, kiln_network *network, const ort_edge *edge,
                    const char *name, kiln_error *error) {
    kiln_tensor tensor;
    const ort_value *value = NULL;
    bool is_constant;
    if (!edge || !kiln_network_infer(network, name, &tensor, error)) return true;
    if (!ort_ok(ort.is_constant(edge, &is_constant), error)) return false;
    if ((is_constant || settings->freezes_defaults) && !ort_ok(ort.constant(edge, &value), error))
        return false;
    if (is_constant || value)
        return ort_tensor(value, &tensor, error) &&
               !kiln_network_set_constant(network, name, &tensor, error);
    if (!ort_signature(edge, &tensor, error)) return false;
    if (tensor.rank < 0) return host_fail(error, "the rank of \"%s\" is not known", name);
    return !kiln_network_set_input(network, name, &tensor, error);
}

/* Any result may end up as an output of its partition. */
static bool check_result(kiln_network *network, const ort_edge *edge, const char *name,
                         kiln_error *error) {
    kiln_tensor tensor;
    return !edge || (ort_signature(edge, &tensor, error) &&
                     !kiln_network_infer(network, name, &tensor, error));
}

bool ep_add_node(const ep_settings *settings, kiln_network *network, const ort_graph *graph,
                 const ort_node *node, kiln_error *error) {
    host_pool pool = NULL;
    ort_edges inputs = {0}, outputs = {0};
    kiln_network_layer layer = {0};
    bool ok = ort_ok(ort.node_name(node, &layer.name), error) &&
              ort_ok(ort.node_type(node, &layer.type), error) &&
              ort_ok(ort.node_domain(node, &layer.domain), error) &&
              read_opset(&pool, graph, &layer, error) &&
              read_attributes(&pool, node, &layer, error) &&
              ort_edges_of(&pool, node, ORT_INPUTS, &inputs, error) &&
              ort_edges_of(&pool, node, ORT_OUTPUTS, &outputs, error);
    layer.inputs = inputs.names;
    layer.input_count = inputs.count;
    layer.outputs = outputs.names;
    layer.output_count = outputs.count;
    for (size_t i = 0; ok && i < inputs.count; i++)
        ok = declare(settings, network, inputs.items[i], inputs.names[i], error);
    ok = ok && !kiln_network_add_layer(network, &layer, error);
    for (size_t i = 0; ok && i < outputs.count; i++)
        ok = check_result(network, outputs.items[i], outputs.names[i], error);
    host_free(&pool);
    return ok;
}
