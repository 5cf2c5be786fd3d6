/* TensorProto, with its data inline, in typed fields, or in another file. */
#include "formats/mistakes.h"
#include "formats/onnx/onnx.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <stdlib.h>

enum {
    TENSOR_DIMS = 1,
    TENSOR_TYPE = 2,
    TENSOR_FLOATS = 4,
    TENSOR_INT32S = 5,
    TENSOR_INT64S = 7,
    TENSOR_NAME = 8,
    TENSOR_RAW = 9,
    TENSOR_DOUBLES = 10,
    TENSOR_UINT64S = 11,
    TENSOR_EXTERNAL = 13,
    TENSOR_LOCATION = 14
};
enum { SPARSE_VALUES = 1, SPARSE_INDICES = 2, SPARSE_DIMS = 3 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2 };
enum { MAX_SPARSE_ELEMENTS = 1 << 28 };

static _Noreturn void refuse(const char *tensor, const char *why) {
    kiln_raise(KILN_ERROR_MODEL, "tensor \"%s\": %s", tensor, why);
}

kiln_metadata kiln_read_onnx_entry(kiln_arena *arena, kiln_bytes message) {
    kiln_metadata entry = {"", ""};
    KILN_EACH_FIELD (field, message) {
        if (field.number == ENTRY_KEY) entry.key = kiln_wire_string(arena, &field);
        if (field.number == ENTRY_VALUE) entry.value = kiln_wire_string(arena, &field);
    }
    return entry;
}

/* What follows the first `length` characters of `folder` and a slash in `path`; NULL if it lies
 * elsewhere. */
static const char *below(const char *path, const char *folder, size_t length) {
    if (length && folder[length - 1] == '/') length--; /* a root, whose name ends in its slash */
    return !strncmp(path, folder, length) && path[length] == '/' ? path + length + 1 : NULL;
}

static size_t parent_length(const char *path, size_t length) {
    while (length && path[--length] != '/') continue;
    return length;
}

/* Whether the path is "blobs/HASH", or for a store that is `sharded`, "blobs/HA/HASH". */
static bool is_blob(const char *path, bool sharded) {
    static const char digits[] = "0123456789abcdef", store[] = "blobs/";
    if (!path || strncmp(path, store, strlen(store)) != 0) return false;
    const char *hash = path + strlen(store);
    if (sharded && (strspn(hash, digits) != 2 || hash[2] != '/')) return false;
    if (sharded) hash += 3;
    return !hash[strspn(hash, digits)];
}

/* The files under a Hugging Face cache's CACHE/KIND--NAME/snapshots/ are links to the blobs of that
 * repository, or to those that the whole cache shares. */
static bool is_blob_of_snapshot(const char *target, const char *folder) {
    for (const char *at = folder; (at = strstr(at, "/snapshots/")); at++) {
        size_t repository = (size_t)(at - folder), cache = parent_length(folder, repository);
        const char *dashes = strstr(folder + cache, "--");
        if (dashes && dashes < at &&
            (is_blob(below(target, folder, repository), false) ||
             is_blob(below(target, folder, cache), true)))
            return true;
    }
    return false;
}

/* A link may also lead to the folder where the model's own link leads. */
static bool resolves_beside_model(const kiln_model_file *file, const char *path) {
    kiln_arena *scratch = kiln_scratch();
    const char *target = kiln_real_path(scratch, path);
    const char *folder = kiln_real_path(scratch, file->folder);
    if (!target || !folder) return false;
    if (below(target, folder, strlen(folder)) || is_blob_of_snapshot(target, folder)) return true;
    const char *model = file->path ? kiln_real_path(scratch, file->path) : NULL;
    return model && below(target, model, parent_length(model, strlen(model)));
}

static kiln_bytes map_external(kiln_onnx_reader *reader, const char *tensor, const char *location) {
    kiln_arena *scratch = kiln_scratch();
    kiln_bytes *bytes = kiln_map_get(&reader->external_files, location);
    if (bytes) return *bytes;
    if (!reader->file->folder)
        refuse(tensor,
               kiln_format(scratch,
                           "its data is in the file \"%s\"; give the model's path or folder",
                           location));
    const char *path = kiln_format(scratch, "%s/%s", reader->file->folder, location);
    bool outside = kiln_path_leaves_folder(location);
    if (!outside && !kiln_file_exists(path))
        kiln_raise(KILN_ERROR_FILE, "its weights file %s is missing; keep it beside the model",
                   path);
    if (outside || !resolves_beside_model(reader->file, path))
        refuse(
            tensor,
            kiln_format(
                scratch,
                "its external data \"%s\" lies outside the model's folder; put the data beside the model",
                location));
    bytes = KILN_NEW(scratch, kiln_bytes, 1);
    *bytes = kiln_file_map_listed(reader->arena, path, reader->files);
    kiln_map_put(&reader->external_files, location, bytes);
    return *bytes;
}

static kiln_bytes external_data(kiln_onnx_reader *reader, kiln_bytes message, const char *tensor,
                                size_t size) {
    const char *location = "";
    uint64_t offset = 0;
    KILN_EACH_FIELD (field, message) {
        if (field.number != TENSOR_EXTERNAL) continue;
        kiln_metadata entry = kiln_read_onnx_entry(kiln_scratch(), kiln_wire_bytes(&field));
        if (!strcmp(entry.key, "location")) location = entry.value;
        if (!strcmp(entry.key, "offset")) offset = strtoull(entry.value, NULL, 10);
        if (!strcmp(entry.key, "length") && strtoull(entry.value, NULL, 10) != size)
            refuse(tensor, "the length of its external data does not fit its shape");
    }
    kiln_bytes file = map_external(reader, tensor, location);
    if (kiln_is_lfs_pointer(file))
        refuse(
            tensor,
            kiln_format(kiln_scratch(),
                        "its file \"%s\" is a Git LFS pointer; fetch the data with `git lfs pull`",
                        location));
    if (offset > file.size || size > file.size - offset)
        refuse(tensor,
               kiln_format(kiln_scratch(),
                           "its file \"%s\" is cut off; download or export it again", location));
    return (kiln_bytes){(const char *)file.data + offset, size};
}

/* Types narrower than 32 bits, floats among them, keep their bits in the low end of a varint. */
static kiln_bytes typed_data(kiln_arena *arena, kiln_bytes message, kiln_dtype dtype) {
    if (dtype == KILN_FLOAT32) return kiln_wire_repeated_fixed(arena, message, TENSOR_FLOATS);
    if (dtype == KILN_FLOAT64) return kiln_wire_repeated_fixed(arena, message, TENSOR_DOUBLES);
    uint32_t number = dtype == KILN_INT64 ? TENSOR_INT64S : TENSOR_INT32S;
    if (dtype == KILN_UINT32 || dtype == KILN_UINT64) number = TENSOR_UINT64S;
    kiln_arena *work = kiln_arena_create(arena);
    kiln_wire_ints values = kiln_wire_repeated_ints(work, message, number);
    size_t width = kiln_dtype_size(dtype);
    char *data = kiln_alloc(arena, values.count, width);
    for (size_t i = 0; i < values.count; i++) memcpy(data + i * width, &values.items[i], width);
    kiln_arena_destroy(work);
    return (kiln_bytes){data, values.count * width};
}

static void unpack_nibbles(kiln_arena *arena, kiln_tensor *tensor, int64_t count) {
    const uint8_t *packed = tensor->data;
    int8_t *elements = KILN_NEW(arena, int8_t, count + 1);
    const int sign = tensor->dtype == KILN_INT4 ? 8 : 0;
    for (int64_t i = 0; i < (count + 1) / 2; i++) {
        int pair = packed[i];
        elements[2 * i] = (int8_t)(((pair & 15) ^ sign) - sign);
        elements[2 * i + 1] = (int8_t)((pair >> 4 ^ sign) - sign);
    }
    tensor->data = elements;
}

/* Sets the shape, and returns the count of elements. */
static int64_t read_shape(kiln_weight *weight, kiln_bytes message, uint32_t number) {
    kiln_wire_ints sizes = kiln_wire_repeated_ints(kiln_scratch(), message, number);
    if (sizes.count > KILN_MAX_RANK)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "tensor \"%s\" has %zu axes, and the limit is %d",
                   weight->name, sizes.count, KILN_MAX_RANK);
    int64_t count = 1;
    weight->tensor.rank = 0;
    KILN_EACH (size, &sizes) {
        if (*size < 0) refuse(weight->name, "it has a negative size");
        weight->tensor.shape[weight->tensor.rank++] = *size;
        count = kiln_checked_mul(count, *size);
    }
    return count;
}

kiln_weight kiln_read_onnx_tensor(kiln_onnx_reader *reader, kiln_bytes message) {
    kiln_weight weight = {.name = ""};
    kiln_tensor *tensor = &weight.tensor;
    kiln_bytes data = {0};
    bool external = false;
    KILN_EACH_FIELD (field, message) {
        if (field.number == TENSOR_TYPE) tensor->dtype = (kiln_dtype)kiln_wire_int(&field);
        if (field.number == TENSOR_NAME) weight.name = kiln_wire_string(reader->arena, &field);
        if (field.number == TENSOR_RAW) data = kiln_wire_bytes(&field);
        if (field.number == TENSOR_LOCATION) external = kiln_wire_int(&field) == 1;
    }
    int64_t count = read_shape(&weight, message, TENSOR_DIMS);
    int64_t width = (int64_t)kiln_dtype_size(tensor->dtype);
    if (!width) return weight;

    bool nibbles = tensor->dtype == KILN_INT4 || tensor->dtype == KILN_UINT4;
    size_t size = (size_t)(nibbles ? count / 2 + count % 2 : kiln_checked_mul(count, width));
    weight.mapped = !nibbles && size && (external || (data.size && reader->file->mapped));
    if (external && size) data = external_data(reader, message, weight.name, size);
    if (!data.size) data = typed_data(reader->arena, message, tensor->dtype);
    if (data.size != size)
        refuse(weight.name,
               kiln_format(kiln_scratch(), "it holds %zu bytes where its shape needs %zu",
                           data.size, size));
    tensor->data = size ? (void *)data.data : kiln_alloc(reader->arena, 1, 1);
    if (nibbles) unpack_nibbles(reader->arena, tensor, count);
    return weight;
}

/* Indices are flat, [count], or coordinates, [count, rank]. */
static int64_t sparse_position(const kiln_weight *dense, const kiln_tensor *indices, int64_t at) {
    if (indices->rank == 1) return kiln_load_int(KILN_INT64, indices->data, at);
    int64_t position = 0;
    for (int axis = 0; axis < dense->tensor.rank; axis++) {
        int64_t index = kiln_load_int(KILN_INT64, indices->data, at * dense->tensor.rank + axis);
        if (index < 0 || index >= dense->tensor.shape[axis]) return -1;
        position = position * dense->tensor.shape[axis] + index;
    }
    return position;
}

kiln_weight kiln_read_onnx_sparse_tensor(kiln_onnx_reader *reader, kiln_bytes message) {
    kiln_weight values = {.name = ""}, indices = {0};
    KILN_EACH_FIELD (field, message) {
        if (field.number == SPARSE_VALUES)
            values = kiln_read_onnx_tensor(reader, kiln_wire_bytes(&field));
        if (field.number == SPARSE_INDICES)
            indices = kiln_read_onnx_tensor(reader, kiln_wire_bytes(&field));
    }
    kiln_weight dense = {.name = values.name, .tensor.dtype = values.tensor.dtype};
    int64_t count = read_shape(&dense, message, SPARSE_DIMS);
    size_t width = kiln_dtype_size(dense.tensor.dtype);
    if (!width) return dense;
    if (count > MAX_SPARSE_ELEMENTS)
        refuse(dense.name, "the limit for a sparse tensor is 2^28 elements");
    int64_t given = kiln_tensor_count(&values.tensor);
    int64_t per_value = indices.tensor.rank == 1 ? 1 : dense.tensor.rank;
    if (given && (indices.tensor.dtype != KILN_INT64 ||
                  kiln_tensor_count(&indices.tensor) != given * per_value))
        refuse(dense.name, "its indices do not fit its values");
    char *data = dense.tensor.data = kiln_alloc(reader->arena, (size_t)count, width);
    for (int64_t i = 0; i < given; i++) {
        int64_t position = sparse_position(&dense, &indices.tensor, i);
        if (position < 0 || position >= count) refuse(dense.name, "an index is out of range");
        memcpy(data + position * width, (const char *)values.tensor.data + i * width, width);
    }
    return dense;
}
