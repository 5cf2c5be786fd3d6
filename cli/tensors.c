#include "tensors.h"

#include "cli.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static size_t checked_product(size_t a, size_t b) {
    size_t product;
    if (__builtin_mul_overflow(a, b, &product)) cli_fail("a tensor is too large for memory");
    return product;
}

size_t cli_element_count(const kiln_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count = checked_product(count, (size_t)tensor->shape[axis]);
    return count;
}

size_t cli_byte_size(const kiln_tensor *tensor) {
    return checked_product(cli_element_count(tensor), kiln_dtype_size(tensor->dtype));
}

/* A float type that C lacks. Magnitudes above `largest` are infinite, if it can be, and then NaN.
 */
typedef struct {
    int fraction_bits, bias;
    unsigned sign, largest;
    bool has_infinity;
} small_float;

static const small_float *small_float_of(kiln_dtype dtype) {
    static const small_float half = {10, 15, 0x8000, 0x7bff, true},
                             brain = {7, 127, 0x8000, 0x7f7f, true},
                             e4m3 = {3, 7, 0x80, 0x7e, false}, e5m2 = {2, 15, 0x80, 0x7b, true};
    switch (dtype) {
    case KILN_FLOAT16: return &half;
    case KILN_BFLOAT16: return &brain;
    case KILN_FLOAT8_E4M3: return &e4m3;
    case KILN_FLOAT8_E5M2: return &e5m2;
    default: return NULL;
    }
}

static double decode(const small_float *type, unsigned bits) {
    unsigned magnitude = bits & (type->sign - 1), one = 1U << type->fraction_bits;
    int exponent = (int)(magnitude >> type->fraction_bits);
    double value = ldexp(exponent ? one + magnitude % one : magnitude,
                         (exponent ? exponent : 1) - type->bias - type->fraction_bits);
    if (magnitude > type->largest)
        value = type->has_infinity && magnitude == type->largest + 1 ? INFINITY : NAN;
    return bits & type->sign ? -value : value;
}

static unsigned encode(const small_float *type, double value) {
    if (isnan(value)) return type->sign - 1;
    int exponent = (int)fmin(fmax(logb(value) + type->bias, 1), 1024);
    double steps = nearbyint(ldexp(fabs(value), type->bias + type->fraction_bits - exponent));
    double magnitude = fmin(ldexp(exponent - 1, type->fraction_bits) + steps, type->largest + 1);
    return (unsigned)magnitude | (signbit(value) ? type->sign : 0);
}

bool cli_is_float(kiln_dtype dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT64 || small_float_of(dtype);
}

#define C_TYPES(X)                                                                                 \
    X(KILN_FLOAT32, float)                                                                         \
    X(KILN_FLOAT64, double)                                                                        \
    X(KILN_INT4, int8_t)                                                                           \
    X(KILN_INT8, int8_t)                                                                           \
    X(KILN_INT16, int16_t)                                                                         \
    X(KILN_INT32, int32_t)                                                                         \
    X(KILN_INT64, int64_t)                                                                         \
    X(KILN_BOOL, uint8_t)                                                                          \
    X(KILN_UINT4, uint8_t)                                                                         \
    X(KILN_UINT8, uint8_t)                                                                         \
    X(KILN_UINT16, uint16_t)                                                                       \
    X(KILN_UINT32, uint32_t)                                                                       \
    X(KILN_UINT64, uint64_t)

double cli_element(const kiln_tensor *tensor, size_t index) {
#define GET(code, type)                                                                            \
    if (tensor->dtype == (code)) return (double)((const type *)tensor->data)[index];
    C_TYPES(GET)
    bool is_wide = kiln_dtype_size(tensor->dtype) == 2;
    return decode(small_float_of(tensor->dtype), is_wide ? ((const uint16_t *)tensor->data)[index]
                                                         : ((const uint8_t *)tensor->data)[index]);
}

void cli_set_element(const kiln_tensor *tensor, size_t index, double value) {
#define SET(code, type)                                                                            \
    if (tensor->dtype == (code)) ((type *)tensor->data)[index] = (type)value;
    C_TYPES(SET)
    const small_float *type = small_float_of(tensor->dtype);
    if (!type) return;
    if (kiln_dtype_size(tensor->dtype) == 2)
        ((uint16_t *)tensor->data)[index] = (uint16_t)encode(type, value);
    else
        ((uint8_t *)tensor->data)[index] = (uint8_t)encode(type, value);
}

kiln_tensor cli_convert(const kiln_tensor *tensor, kiln_dtype dtype) {
    kiln_tensor result = *tensor;
    size_t count = cli_element_count(tensor);
    result.dtype = dtype;
    result.data = cli_alloc(count, kiln_dtype_size(dtype));
    for (size_t i = 0; i < count; i++) cli_set_element(&result, i, cli_element(tensor, i));
    return result;
}

void cli_fill_uniform(kiln_tensor *tensor, double low, double high, long seed) {
    size_t count = cli_element_count(tensor);
    bool is_float = cli_is_float(tensor->dtype);
    tensor->data = cli_alloc(count, kiln_dtype_size(tensor->dtype));
    uint64_t state = (uint64_t)seed << 16 | 0x330E; /* POSIX's drand48, on every system */
    for (size_t i = 0; i < count; i++) {
        state = (state * 0x5DEECE66D + 0xB) & 0xFFFFFFFFFFFF;
        double value = low + (high - low) * ldexp((double)state, -48);
        cli_set_element(tensor, i, is_float ? value : floor(value));
    }
}

const char *cli_shape_text(const int64_t *shape, int rank) {
    const char *text = "scalar";
    for (int axis = 0; axis < rank; axis++) {
        const char *size = shape[axis] < 0 ? "?" : cli_format("%" PRId64, shape[axis]);
        text = axis ? cli_format("%sx%s", text, size) : size;
    }
    return text;
}

bool cli_parse_shape(const char *text, kiln_tensor *tensor) {
    tensor->rank = 0;
    if (!*text || strcmp(text, "scalar") == 0) return true;
    for (char *end; tensor->rank < KILN_MAX_RANK; text = end + 1) {
        long long size = strtoll(text, &end, 10);
        if (end == text || size < 0) return false;
        tensor->shape[tensor->rank++] = size;
        if (*end != 'x') return !*end;
    }
    return false;
}
