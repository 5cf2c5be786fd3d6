/* A layer's weights: from a caffemodel, or invented for timing. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "formats/caffe/caffe.h"
#include "formats/protobuf.h"

#include <inttypes.h>
#include <math.h>

enum { NET_OLD_LAYER = 2, NET_LAYER = 100 };
enum {
    BLOB_NUM = 1,
    BLOB_WIDTH = 4,
    BLOB_FLOATS = 5,
    BLOB_SHAPE = 7,
    BLOB_DOUBLES = 8,
    SHAPE_DIM = 1
};
enum { MAX_INVENTED = 1 << 28 };

/* The field numbers of a layer in each generation of the format. */
typedef struct {
    uint32_t name, blobs, older;
} generation;
static const generation current = {1, 7}, first = {4, 6, 1}, earliest = {1, 50};

bool kiln_is_caffemodel(kiln_bytes bytes) {
    kiln_wire_field field;
    for (int i = 0; i < 64 && kiln_wire_try_next(&bytes, &field); i++)
        if (field.wire == KILN_WIRE_BYTES &&
            (field.number == NET_LAYER || field.number == NET_OLD_LAYER))
            return true;
    return false;
}

static void read_shape(kiln_bytes message, kiln_tensor *blob) {
    kiln_wire_ints sizes = kiln_wire_repeated_ints(kiln_scratch(), message, SHAPE_DIM);
    if (sizes.count > KILN_MAX_RANK)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "a weight has more than %d axes", KILN_MAX_RANK);
    blob->rank = 0;
    KILN_EACH (size, &sizes) blob->shape[blob->rank++] = *size;
}

kiln_tensor kiln_read_caffe_blob(kiln_arena *arena, kiln_bytes message, const char *layer) {
    kiln_tensor blob = {KILN_FLOAT32};
    KILN_EACH_FIELD (field, message) {
        if (field.number == BLOB_SHAPE) read_shape(kiln_wire_bytes(&field), &blob);
        if (field.number > BLOB_WIDTH) continue;
        blob.rank = BLOB_WIDTH;
        blob.shape[field.number - BLOB_NUM] = kiln_wire_int(&field);
    }
    kiln_bytes data = kiln_wire_repeated_fixed(arena, message, BLOB_DOUBLES);
    if (data.size)
        blob.dtype = KILN_FLOAT64;
    else
        data = kiln_wire_repeated_fixed(arena, message, BLOB_FLOATS);
    int64_t bytes = (int64_t)kiln_dtype_size(blob.dtype);
    for (int i = 0; i < blob.rank && bytes >= 0; i++)
        bytes = blob.shape[i] < 0 ? -1 : kiln_checked_mul(bytes, blob.shape[i]);
    if (bytes != (int64_t)data.size)
        kiln_raise(
            KILN_ERROR_MODEL,
            "a weight of layer \"%s\" does not fill its shape; download or save the model again",
            layer);
    blob.data = (void *)data.data;
    if (blob.dtype == KILN_FLOAT64) {
        blob.dtype = KILN_FLOAT32;
        blob.data = KILN_NEW(arena, float, bytes / 8);
        kiln_convert(KILN_FLOAT32, blob.data, KILN_FLOAT64, data.data, bytes / 8);
    }
    return blob;
}

static void read_layer(kiln_arena *arena, kiln_map *layers, kiln_bytes message,
                       const generation *numbers) {
    const char *name = "";
    KILN_EACH_FIELD (field, message) {
        if (field.number == numbers->name) name = kiln_wire_string(layers->arena, &field);
        if (field.number == numbers->older)
            read_layer(arena, layers, kiln_wire_bytes(&field), &earliest);
    }
    kiln_caffe_blobs *blobs = KILN_NEW(layers->arena, kiln_caffe_blobs, 1);
    KILN_EACH_FIELD (field, message) {
        if (field.number == numbers->blobs)
            KILN_PUSH(layers->arena, blobs,
                      kiln_read_caffe_blob(arena, kiln_wire_bytes(&field), name));
    }
    if (blobs->count) kiln_map_put(layers, name, blobs);
}

kiln_caffe_weights kiln_read_caffemodel(kiln_network *network, kiln_bytes bytes) {
    kiln_caffe_weights weights = {KILN_CAFFE_TRAINED, {.arena = network->arena}, bytes};
    if (kiln_is_prototxt(bytes))
        kiln_raise(KILN_ERROR_MODEL, "this is a prototxt, where a caffemodel was expected");
    KILN_EACH_FIELD (field, bytes) {
        if (field.number == NET_LAYER || field.number == NET_OLD_LAYER)
            read_layer(network->arena, &weights.layers, kiln_wire_bytes(&field),
                       field.number == NET_LAYER ? &current : &first);
    }
    return weights;
}

const kiln_tensor *kiln_caffe_stored(const kiln_caffe_layer *layer, size_t index) {
    if (layer->weights->kind == KILN_CAFFE_INVENTED) return NULL;
    if (layer->weights->kind == KILN_CAFFE_NO_WEIGHTS)
        kiln_refuse_layer(layer->t, KILN_ERROR_ARGUMENT,
                          "it needs weights; name the caffemodel with --weights");
    const kiln_caffe_blobs *blobs = kiln_map_get(&layer->weights->layers, layer->t->name);
    if (!blobs || index >= blobs->count)
        kiln_refuse_layer(
            layer->t, KILN_ERROR_MODEL,
            "the caffemodel has %s weights for it; check that the two files belong together",
            blobs ? "too few" : "no");
    return &blobs->items[index];
}

int64_t kiln_caffe_open_size(const kiln_caffe_layer *layer, int first_axis, int end) {
    const kiln_caffe_tensor *x = layer->in.items;
    if (layer->weights->kind != KILN_CAFFE_INVENTED) return -1;
    if (first_axis == 1 && end == 2 && x->channels) return x->channels;
    kiln_network *network = layer->t->network;
    kiln_tensor signature;
    kiln_error error;
    if (kiln_network_infer(network, x->name, &signature, &error))
        kiln_raise(error.code, "%s", error.message);
    kiln_network_drop_index(network);
    int64_t product = 1;
    for (int i = first_axis; i < end; i++) product = kiln_checked_mul(product, signature.shape[i]);
    return product;
}

/* Uniform, and scaled by the fan-in so that activations neither vanish nor overflow. */
static void invent(kiln_caffe_layer *layer, kiln_tensor *tensor, double typical) {
    int64_t count = 1;
    for (int i = 0; i < tensor->rank; i++)
        count = kiln_checked_mul(count, kiln_max(tensor->shape[i], 0));
    if (count < 1 || count > MAX_INVENTED)
        kiln_refuse_layer(layer->t, KILN_ERROR_UNSUPPORTED,
                          "weights of its size cannot be invented");
    double fan_in = tensor->rank ? (double)count / (double)tensor->shape[0] : 1;
    double reach = fan_in > 1 ? sqrt(3 / fan_in) : 0.1;
    float *values = tensor->data = KILN_NEW(layer->t->network->arena, float, count);
    layer->t->network->has_invented_weights = true;
    uint64_t *state = &layer->weights->random_state;
    for (int64_t i = 0; i < count; i++) {
        *state = *state * 6364136223846793005U + 1442695040888963407U;
        values[i] = (float)(typical + reach * ((double)(*state >> 40) * 0x1p-23 - 1));
    }
}

/* Old files store every weight with four axes, so only the count of elements has to agree. */
const char *kiln_caffe_weight(kiln_caffe_layer *layer, size_t index, kiln_int_span shape,
                              double typical) {
    kiln_tensor tensor = {KILN_FLOAT32, (int32_t)shape.count};
    int64_t known = 1, *open = NULL;
    for (size_t i = 0; i < shape.count; i++) {
        tensor.shape[i] = shape.items[i];
        if (shape.items[i] < 0)
            open = &tensor.shape[i];
        else
            known = kiln_checked_mul(known, shape.items[i]);
    }
    const kiln_tensor *stored = kiln_caffe_stored(layer, index);
    if (!stored) {
        invent(layer, &tensor, typical);
        return kiln_put_tensor(layer->t, &tensor, false);
    }
    int64_t count = kiln_tensor_count(stored);
    if (!known || (open ? count % known : count - known))
        kiln_refuse_layer(layer->t, KILN_ERROR_MODEL,
                          "its weight %zu has %" PRId64 " elements, but it needs %s%" PRId64
                          "; check that the two files belong together",
                          index, count, open ? "a multiple of " : "", known);
    if (open) *open = count / known;
    tensor.data = stored->data;
    const char *data = stored->data, *file = layer->weights->file.data;
    return kiln_put_tensor(layer->t, &tensor,
                           (uintptr_t)data - (uintptr_t)file < layer->weights->file.size);
}
