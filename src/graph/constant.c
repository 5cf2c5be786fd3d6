/* Constants, and the folding of nodes whose operands are all constant. */
#include "base/os.h"
#include "graph/tables.h"

#include <math.h>

enum {
    SMALL_BYTES = 256,
    SMALLEST_SPILL = 1 << 20,
    RESIDENT_BYTES = 1 << 24,      /* of new constants, before large ones go to disk */
    RESIDENT_IN_A_CLONE = 1 << 29, /* most of which are gone after one trial */
    SPREAD_ELEMENTS = 1024,        /* the most that a broadcast is written out to */
    GROWN_ELEMENTS = 1 << 22       /* how far a result may outgrow its operands */
};
static const size_t spare_bytes = (size_t)1 << 29;
static const double max_node_work = 0x1p28, max_graph_work = 0x1p32;

kiln_tensor kiln_tensor_of(kiln_dtype dtype, const kiln_shape *shape, const int64_t *symbols) {
    kiln_tensor tensor = {dtype, shape->rank};
    for (int i = 0; i < shape->rank; i++) tensor.shape[i] = kiln_dim_eval(shape->dim[i], symbols);
    return tensor;
}

kiln_blob *kiln_blob_create(kiln_graph *graph, size_t size) {
    kiln_blob *blob = KILN_NEW(graph->arena, kiln_blob, 1);
    blob->size = size;
    if (size > SMALL_BYTES) {
        blob->owner = kiln_arena_create(graph->arena);
        KILN_PUSH(graph->arena, &graph->tables->owned, blob);
        graph->tables->owned_bytes += size;
    }
    /* An engine keeps them beside their packed copies, which would double a large model. */
    size_t resident = graph->is_clone ? RESIDENT_IN_A_CLONE : RESIDENT_BYTES;
    if (size >= SMALLEST_SPILL && graph->tables->owned_bytes > resident)
        blob->data = kiln_cache_pages(blob->owner, size);
    blob->mapped = blob->data != NULL;
    if (!blob->mapped) blob->data = kiln_alloc(blob->owner ? blob->owner : graph->arena, size, 1);
    return blob;
}

void kiln_blob_release_pages(const kiln_blob *blob) {
    if (blob->mapped) kiln_file_release_pages(blob->data, blob->size);
}

static void **small_constant_slot(kiln_graph *graph, kiln_dtype dtype, const kiln_shape *shape,
                                  const void *data, size_t size) {
    char key[2 + sizeof shape->dim + SMALL_BYTES] = {(char)dtype, (char)shape->rank};
    size_t length = 2 + shape->rank * sizeof(kiln_dim);
    memcpy(key + 2, shape->dim, length - 2);
    if (size) memcpy(key + length, data, size);
    return kiln_map_slot(&graph->tables->small_constants, key, length + size);
}

kiln_value *kiln_constant_intern(kiln_graph *graph, kiln_value *value) {
    const kiln_blob *blob = value->constant;
    if (blob->size > SMALL_BYTES) return value;
    void **slot = small_constant_slot(graph, value->dtype, &value->shape, blob->data, blob->size);
    if (!*slot) *slot = value;
    return *slot;
}

kiln_value *kiln_constant_over(kiln_graph *graph, const kiln_type *type, kiln_blob *blob) {
    kiln_value *value = kiln_value_create(graph, type);
    value->constant = blob;
    return kiln_constant_intern(graph, value);
}

static kiln_type type_of_tensor(kiln_builder *b, const kiln_tensor *tensor) {
    kiln_type type = {tensor->dtype, kiln_shape_of_ints(b, tensor->rank, tensor->shape)};
    kiln_demand_type(b, &type);
    return type;
}

kiln_value *kiln_constant(kiln_builder *b, const kiln_tensor *tensor) {
    kiln_type type = type_of_tensor(b, tensor);
    size_t size = kiln_tensor_bytes(tensor);
    kiln_value *equal = size <= SMALL_BYTES ? *small_constant_slot(b->graph, type.dtype,
                                                                   &type.shape, tensor->data, size)
                                            : NULL;
    if (equal) return equal;
    kiln_blob *blob = kiln_blob_create(b->graph, size);
    if (size) memcpy((void *)blob->data, tensor->data, size);
    b->graph->tables->source_bytes += size;
    return kiln_constant_over(b->graph, &type, blob);
}

kiln_value *kiln_borrowed_constant(kiln_builder *b, const kiln_tensor *tensor, bool mapped) {
    kiln_type type = type_of_tensor(b, tensor);
    kiln_blob blob = {tensor->data, kiln_tensor_bytes(tensor), mapped};
    if (blob.size <= SMALL_BYTES) return kiln_constant(b, tensor);
    b->graph->tables->source_bytes += blob.size;
    return kiln_constant_over(b->graph, &type, kiln_copy(b->graph->arena, &blob, 1, sizeof blob));
}

kiln_value *kiln_scalar(kiln_builder *b, kiln_dtype dtype, double value) {
    int64_t element = 0;
    kiln_store_float(dtype, &element, 0, value);
    return kiln_constant(b, &(kiln_tensor){dtype, .data = &element});
}

bool kiln_value_is_uniform(const kiln_value *value, double *number) {
    const kiln_blob *blob = value->constant;
    size_t width = kiln_dtype_size(value->dtype);
    if (!blob || !blob->size ||
        memcmp(blob->data, (const char *)blob->data + width, blob->size - width) != 0)
        return false;
    if (number) *number = kiln_load_float(value->dtype, blob->data, 0);
    return true;
}

bool kiln_has_constant_attrs(const kiln_node *node) {
    KILN_EACH_FIELD (field, node->op) {
        for (size_t i = 0; field->type == KILN_FIELD_DIM && i < kiln_field_length(field, node); i++)
            if (!kiln_dim_is_constant(kiln_field_get(field, node, i).dim)) return false;
    }
    return true;
}

static bool holds_nan(const kiln_blob *blob, kiln_dtype dtype) {
    int64_t count = blob && kiln_dtype_is_float(dtype) ? blob->size / kiln_dtype_size(dtype) : 0;
    for (int64_t i = 0; i < count; i++)
        if (isnan(kiln_load_float(dtype, blob->data, i))) return true;
    return false;
}

/* Quantised weights stay visible, for the passes to multiply in eight bits. A validation that was
 * not dropped as needless has a failure to report. A NaN's bits are safe only in an integer. */
static bool must_stay(const kiln_node *node) {
    if (node->op == KILN_OP_VALIDATE) return true;
    if (node->op == KILN_OP_BITCAST)
        return holds_nan(node->in[0]->constant, node->attrs.bitcast.dtype);
    if (node->op == KILN_OP_QUANTIZE) return node->attrs.quantize.optional;
    return node->op == KILN_OP_DEQUANTIZE && kiln_dtype_size(node->in[0]->dtype) == 1 &&
           node->in[0]->shape.rank >= 2;
}

static bool is_affordable(kiln_graph *graph, const kiln_node *node, const kiln_tensor *out) {
    size_t in_elements = 0, elements = 0, bytes = 0;
    for (size_t i = 0; i < node->in_count; i++)
        in_elements += node->in[i]->constant->size / kiln_dtype_size(node->in[i]->dtype);
    for (size_t i = 0; i < node->out_count; i++) {
        elements += kiln_tensor_count(&out[i]);
        bytes += kiln_tensor_bytes(&out[i]);
    }
    if (node->op == KILN_OP_SIZES) return true;
    if (graph->fold_limit && bytes > graph->fold_limit) return false;
    if (elements >
        (node->op == KILN_OP_BROADCAST ? SPREAD_ELEMENTS : 2 * in_elements + GROWN_ELEMENTS))
        return false;
    struct kiln_graph_tables *tables = graph->tables;
    if (bytes > SMALL_BYTES &&
        tables->owned_bytes + bytes > 16 * tables->source_bytes + spare_bytes)
        return false;
    int64_t (*cost)(const kiln_node *) = kiln_primitive_of(node->op)->cost;
    double work = cost ? (double)elements * (double)cost(node) : 0;
    if (work > max_node_work || (double)tables->folding_work + work > max_graph_work) return false;
    tables->folding_work += (int64_t)work;
    return true;
}

static void evaluate_into(kiln_graph *graph, const kiln_node *node, kiln_tensor *results) {
    kiln_arena *arena = kiln_arena_create(graph->arena);
    kiln_tensor *in = KILN_NEW(arena, kiln_tensor, node->in_count);
    for (size_t i = 0; i < node->in_count; i++) {
        in[i] = kiln_tensor_of(node->in[i]->dtype, &node->in[i]->shape, NULL);
        in[i].data = (void *)node->in[i]->constant->data;
    }
    kiln_node_evaluate(node, NULL, in, results);
    for (size_t i = 0; i < node->in_count; i++) kiln_blob_release_pages(node->in[i]->constant);
    kiln_arena_destroy(arena);
}

bool kiln_fold_constants(kiln_builder *b, const kiln_node *node, const kiln_type *types,
                         kiln_value **out) {
    kiln_tensor results[KILN_MAX_RESULTS];
    bool empty = true, constant = true;
    for (size_t i = 0; i < node->out_count; i++) {
        if (!kiln_shape_is_constant(&types[i].shape)) return false;
        results[i] = kiln_tensor_of(types[i].dtype, &types[i].shape, NULL);
        empty &= !kiln_tensor_count(&results[i]);
    }
    for (size_t i = 0; i < node->in_count; i++) constant &= node->in[i]->constant != NULL;
    if (constant && node->op == KILN_OP_RESHAPE) {
        *out = kiln_constant_over(b->graph, types, node->in[0]->constant);
        return true;
    }
    if (!empty && (!constant || !kiln_has_constant_attrs(node) || must_stay(node) ||
                   !is_affordable(b->graph, node, results)))
        return false;
    kiln_blob *blobs[KILN_MAX_RESULTS];
    for (size_t i = 0; i < node->out_count; i++) {
        blobs[i] = kiln_blob_create(b->graph, kiln_tensor_bytes(&results[i]));
        results[i].data = (void *)blobs[i]->data;
    }
    if (!empty) evaluate_into(b->graph, node, results);
    for (size_t i = 0; i < node->out_count; i++)
        out[i] = kiln_constant_over(b->graph, &types[i], blobs[i]);
    return true;
}

double kiln_largest_magnitude(const kiln_value *constant) {
    enum { CHUNK = 1024 };
    size_t width = kiln_dtype_size(constant->dtype), count = constant->constant->size / width;
    float chunk[CHUNK], largest = 0;
    for (size_t first = 0; first < count; first += CHUNK) {
        int64_t length = (int64_t)(count - first < CHUNK ? count - first : CHUNK);
        kiln_convert(KILN_FLOAT32, chunk, constant->dtype,
                     (const char *)constant->constant->data + first * width, length);
        for (int64_t i = 0; i < length; i++) {
            float size = fabsf(chunk[i]);
            if (size > largest && size < INFINITY) largest = size;
        }
    }
    return largest;
}
