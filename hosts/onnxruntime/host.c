/* ONNX Runtime's tables, and its values in Kiln's terms. */
#include "host.h"

#include <string.h>

enum { PROVIDER_FAILED = 11 };

ort_functions ort;

ort_status *ort_bind(const ort_base *base) {
    const void *const *table = base->table(ORT_OLDEST);
    if (!table) {
        memcpy(&ort.new_status, base->table(1), sizeof ort.new_status);
        return ort.new_status(
            PROVIDER_FAILED,
            "Kiln needs ONNX Runtime 1.30 or later: pip install 'tensorkiln[onnxruntime]'");
    }
#define BIND(place, result, name, ...) memcpy(&ort.name, &table[place], sizeof ort.name);
    ORT_FUNCTIONS(BIND)
    table = ort.provider_table();
    ORT_PROVIDER_FUNCTIONS(BIND)
    return NULL;
}

bool ort_ok(ort_status *status, kiln_error *error) {
    if (!status) return true;
    host_fail(error, "%s", ort.message(status));
    ort.release_status(status);
    return false;
}

ort_status *ort_status_of(const kiln_error *error) {
    return ort.new_status(PROVIDER_FAILED, error->message);
}

void ort_log(const ort_logger *logger, int level, const char *message) {
    ort_status *status = ort.log(logger, level, message, "kiln", 0, "provider");
    if (status) ort.release_status(status);
}

static bool read_shape(const ort_shape *shape, kiln_tensor *tensor, kiln_error *error) {
    size_t rank;
    *tensor = (kiln_tensor){0};
    if (!ort_ok(ort.dtype(shape, &tensor->dtype), error) || !ort_ok(ort.rank(shape, &rank), error))
        return false;
    /* ONNX Runtime packs two 4-bit elements in a byte, and Kiln does not. */
    if (!kiln_dtype_size(tensor->dtype) || tensor->dtype == KILN_INT4 ||
        tensor->dtype == KILN_UINT4)
        return host_fail(error, "a tensor has ONNX's element type %d", tensor->dtype);
    if (rank > KILN_MAX_RANK) return host_fail(error, "a tensor has %zu axes", rank);
    tensor->rank = ort.has_rank(shape) ? (int32_t)rank : -1;
    return ort_ok(ort.sizes(shape, tensor->shape, rank), error);
}

bool ort_signature(const ort_edge *edge, kiln_tensor *signature, kiln_error *error) {
    const ort_type *type;
    const ort_shape *shape;
    int kind = 0;
    if (!ort_ok(ort.edge_type(edge, &type), error) ||
        (type && !ort_ok(ort.type_kind(type, &kind), error)))
        return false;
    if (kind != ORT_TYPE_TENSOR) return host_fail(error, "a value is not a dense tensor");
    return ort_ok(ort.type_shape(type, &shape), error) && read_shape(shape, signature, error);
}

kiln_memory ort_memory_of(const ort_value *value) {
    bool is_on_gpu = ort.place_kind(ort.value_place(value)) == ORT_DEVICE_GPU;
    return is_on_gpu ? KILN_MEMORY_DEVICE : KILN_MEMORY_HOST;
}

bool ort_tensor(const ort_value *value, kiln_tensor *tensor, kiln_error *error) {
    static max_align_t nothing; /* to Kiln, NULL data is data that has not been given */
    ort_shape *shape;
    const void *data;
    if (!value) return host_fail(error, "a tensor has no value");
    if (!ort_ok(ort.value_shape(value, &shape), error)) return false;
    bool ok = read_shape(shape, tensor, error) && ort_ok(ort.data(value, &data), error);
    ort.release_shape(shape);
    if (!ok) return false;
    tensor->data = data ? (void *)data : &nothing;
    tensor->memory = ort_memory_of(value);
    return true;
}

bool ort_edges_of(host_pool *pool, const ort_node *node, ort_side side, ort_edges *edges,
                  kiln_error *error) {
    ort_status *(*count[])(const ort_node *, size_t *) = {ort.input_count, ort.output_count,
                                                          ort.capture_count};
    ort_status *(*list[])(const ort_node *, const ort_edge **, size_t) = {ort.inputs, ort.outputs,
                                                                          ort.captures};
    if (!ort_ok(count[side](node, &edges->count), error)) return false;
    edges->items = host_allocate(pool, edges->count, sizeof *edges->items, error);
    edges->names = host_allocate(pool, edges->count, sizeof *edges->names, error);
    if (!edges->items || !edges->names ||
        !ort_ok(list[side](node, edges->items, edges->count), error))
        return false;
    for (size_t i = 0; i < edges->count; i++) {
        const char *name = "";
        if (edges->items[i] && !ort_ok(ort.edge_name(edges->items[i], &name), error)) return false;
        edges->names[i] = host_copy_text(pool, name, error);
        if (!edges->names[i]) return false;
        if (!*name) edges->items[i] = NULL;
    }
    return true;
}

const ort_node **ort_nodes_of(host_pool *pool, const ort_graph *graph, size_t *count,
                              kiln_error *error) {
    if (!ort_ok(ort.node_count(graph, count), error)) return NULL;
    const ort_node **nodes = host_allocate(pool, *count, sizeof *nodes, error);
    return nodes && ort_ok(ort.nodes(graph, nodes, *count), error) ? nodes : NULL;
}
