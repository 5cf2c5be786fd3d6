#include "npy.h"

#include "cli.h"
#include "tensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";
enum { MAGIC_SIZE = 6, HEADER_LIMIT = 10000, DATA_ALIGNMENT = 64 };

static const struct {
    const char *code;
    kiln_dtype dtype;
} types[] = {{"f2", KILN_FLOAT16}, {"f4", KILN_FLOAT32}, {"f8", KILN_FLOAT64}, {"i1", KILN_INT8},
             {"i2", KILN_INT16},   {"i4", KILN_INT32},   {"i8", KILN_INT64},   {"u1", KILN_UINT8},
             {"u2", KILN_UINT16},  {"u4", KILN_UINT32},  {"u8", KILN_UINT64},  {"b1", KILN_BOOL}};

typedef struct {
    bool is_big_endian, is_fortran_order;
} storage;

static const char *const damaged = "its header is damaged";
static const char *const cut_off = "it is cut off";

/* What follows `key` in the header, which is a Python dict. */
static const char *value_of(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static const char *parse_shape(const char *at, kiln_tensor *tensor) {
    if (*at++ != '(') return damaged;
    for (char *end; *(at += strspn(at, "L, ")) != ')'; at = end) {
        long long size = strtoll(at, &end, 10);
        if (end == at || size < 0) return damaged;
        if (tensor->rank == KILN_MAX_RANK) return "it has more than 8 dimensions";
        tensor->shape[tensor->rank++] = size;
    }
    return NULL;
}

static const char *parse_header(const char *header, kiln_tensor *tensor, storage *stored) {
    const char *type = value_of(header, "descr"), *order = value_of(header, "fortran_order");
    if (!*type || (*order != 'T' && *order != 'F')) return damaged;
    stored->is_big_endian = *type == '>';
    stored->is_fortran_order = *order == 'T';
    type += strspn(type, "<>|=");
    for (size_t i = 0; i < CLI_COUNT(types); i++)
        if (strncmp(type, types[i].code, 2) == 0 && (type[2] == '\'' || type[2] == '"'))
            tensor->dtype = types[i].dtype;
    if (!tensor->dtype) return "its elements are not plain floats, integers or booleans";
    return parse_shape(value_of(header, "shape"), tensor);
}

static size_t fortran_position(const kiln_tensor *tensor, size_t index) {
    size_t position = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        size_t size = (size_t)tensor->shape[axis];
        position = position * size + index % size;
        index /= size;
    }
    return position;
}

static const char *read_elements(const char *bytes, size_t size, storage stored,
                                 kiln_tensor *tensor) {
    size_t width = kiln_dtype_size(tensor->dtype), total = width;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(total, tensor->shape[axis], &total)) return damaged;
    if (total > size) return cut_off;
    char *data = tensor->data = malloc(total ? total : 1);
    if (!data) return "there is not enough memory for it";
    memcpy(data, bytes, total);
    if (!stored.is_big_endian && !stored.is_fortran_order) return NULL;
    for (size_t i = 0; i < total / width; i++) {
        const char *from =
            bytes + width * (stored.is_fortran_order ? fortran_position(tensor, i) : i);
        for (size_t byte = 0; byte < width; byte++)
            *data++ = from[stored.is_big_endian ? width - 1 - byte : byte];
    }
    return NULL;
}

const char *cli_parse_npy(const char *bytes, size_t size, kiln_tensor *tensor) {
    *tensor = (kiln_tensor){0};
    if (size < MAGIC_SIZE || memcmp(bytes, magic, MAGIC_SIZE) != 0)
        return "it is not a .npy or .npz file; save the array with numpy.save";
    size_t length_at = MAGIC_SIZE + 2, length = 0;
    size_t header_at = length_at + (size > MAGIC_SIZE && bytes[MAGIC_SIZE] == 1 ? 2 : 4);
    if (size < header_at) return cut_off;
    for (size_t i = header_at; i-- > length_at;) length = length << 8 | (unsigned char)bytes[i];
    if (length > HEADER_LIMIT) return damaged;
    if (length > size - header_at) return cut_off;

    char header[HEADER_LIMIT + 1];
    memcpy(header, bytes + header_at, length);
    header[length] = '\0';
    storage stored = {0};
    const char *problem = parse_header(header, tensor, &stored);
    size_t data_at = header_at + length;
    return problem ? problem : read_elements(bytes + data_at, size - data_at, stored, tensor);
}

static const char *code_of(kiln_dtype dtype) {
    for (size_t i = 0; i < CLI_COUNT(types); i++)
        if (types[i].dtype == dtype) return types[i].code;
    return NULL;
}

void cli_write_npy(FILE *file, const kiln_tensor *tensor) {
    kiln_tensor plain = *tensor;
    if (!code_of(plain.dtype))
        plain = cli_convert(tensor, cli_is_float(plain.dtype)  ? KILN_FLOAT32
                                    : plain.dtype == KILN_INT4 ? KILN_INT8
                                                               : KILN_UINT8);
    const char *shape = "";
    for (int axis = 0; axis < plain.rank; axis++)
        shape = cli_format("%s%" PRId64 ",", shape, plain.shape[axis]);
    const char *header = cli_format("{'descr': '<%s', 'fortran_order': False, 'shape': (%s)}",
                                    code_of(plain.dtype), shape);
    int header_at = MAGIC_SIZE + 4;
    int length =
        ((header_at + (int)strlen(header)) / DATA_ALIGNMENT + 1) * DATA_ALIGNMENT - header_at;
    fprintf(file, "%s%c%c%c%c%-*s\n", magic, 1, 0, length & 0xff, length >> 8, length - 1, header);
    if (cli_byte_size(&plain)) fwrite(plain.data, 1, cli_byte_size(&plain), file);
}
