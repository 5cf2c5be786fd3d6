#include "base/dtype.h"

#include "base/arena.h"
#include "base/numbers.h"

#include <float.h>
#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef struct {
    const char *name;
    size_t size;
    double lowest, highest;
    int mantissa_bits, bias; /* of a float type */
} dtype_facts;

static const dtype_facts types[] = {
    [KILN_FLOAT32] = {"float32", 4, -FLT_MAX, FLT_MAX, 23, 127},
    [KILN_UINT8] = {"uint8", 1, 0, UINT8_MAX},
    [KILN_INT8] = {"int8", 1, INT8_MIN, INT8_MAX},
    [KILN_UINT16] = {"uint16", 2, 0, UINT16_MAX},
    [KILN_INT16] = {"int16", 2, INT16_MIN, INT16_MAX},
    [KILN_INT32] = {"int32", 4, INT32_MIN, INT32_MAX},
    [KILN_INT64] = {"int64", 8, -0x1p63, 0x1p63},
    [KILN_BOOL] = {"bool", 1, 0, 1},
    [KILN_FLOAT16] = {"float16", 2, -65504, 65504, 10, 15},
    [KILN_FLOAT64] = {"float64", 8, -DBL_MAX, DBL_MAX, 52, 1023},
    [KILN_UINT32] = {"uint32", 4, 0, UINT32_MAX},
    [KILN_UINT64] = {"uint64", 8, 0, 0x1p64},
    [KILN_BFLOAT16] = {"bfloat16", 2, -0x1.FEp127, 0x1.FEp127, 7, 127},
    [KILN_FLOAT8_E4M3] = {"float8_e4m3fn", 1, -448, 448, 3, 7},
    [KILN_FLOAT8_E5M2] = {"float8_e5m2", 1, -57344, 57344, 2, 15},
    [KILN_UINT4] = {"uint4", 1, 0, 15},
    [KILN_INT4] = {"int4", 1, -8, 7},
};

static const dtype_facts *facts(kiln_dtype dtype) {
    return &types[(size_t)dtype < KILN_COUNT(types) ? dtype : 0];
}

const char *kiln_dtype_name(kiln_dtype dtype) { return facts(dtype)->name; }
size_t kiln_dtype_size(kiln_dtype dtype) { return facts(dtype)->size; }
bool kiln_dtype_is_float(kiln_dtype dtype) { return facts(dtype)->mantissa_bits > 0; }
bool kiln_dtype_is_signed(kiln_dtype dtype) { return facts(dtype)->lowest < 0; }
double kiln_dtype_lowest(kiln_dtype dtype) { return facts(dtype)->lowest; }
double kiln_dtype_highest(kiln_dtype dtype) { return facts(dtype)->highest; }

kiln_dtype kiln_dtype_named(const char *name) {
    for (kiln_dtype dtype = 1; dtype < (kiln_dtype)KILN_COUNT(types); dtype++)
        if (types[dtype].name && !strcmp(types[dtype].name, name)) return dtype;
    return 0;
}

/* One element of any type, on a little-endian machine. */
typedef union {
    uint64_t bits;
    double f64;
    float f32;
} element;

static element load(kiln_dtype dtype, const void *data, int64_t index) {
    element value = {0};
    const char *bytes = data;
    switch (facts(dtype)->size) {
    case 1: memcpy(&value, bytes + index, 1); break;
    case 2: memcpy(&value, bytes + 2 * index, 2); break;
    case 4: memcpy(&value, bytes + 4 * index, 4); break;
    default: memcpy(&value, bytes + 8 * index, 8);
    }
    return value;
}

static void store(kiln_dtype dtype, void *data, int64_t index, element value) {
    char *bytes = data;
    switch (facts(dtype)->size) {
    case 1: memcpy(bytes + index, &value, 1); break;
    case 2: memcpy(bytes + 2 * index, &value, 2); break;
    case 4: memcpy(bytes + 4 * index, &value, 4); break;
    default: memcpy(bytes + 8 * index, &value, 8);
    }
}

static uint64_t sign_bit(const dtype_facts *type) { return (uint64_t)1 << (8 * type->size - 1); }

static uint64_t infinity_bits(const dtype_facts *type) {
    return sign_bit(type) - ((uint64_t)1 << type->mantissa_bits);
}

static double power_of_two(int exponent) {
    return (element){(uint64_t)(exponent + 1023) << 52}.f64;
}

static double decode_narrow_float(const dtype_facts *type, uint64_t bits) {
    uint64_t magnitude = bits & (sign_bit(type) - 1), one = (uint64_t)1 << type->mantissa_bits;
    int exponent = (int)(magnitude >> type->mantissa_bits);
    double value = (double)(exponent ? one + magnitude % one : 2 * magnitude) *
                   power_of_two(exponent - type->bias - type->mantissa_bits);
    if (value > type->highest) value = magnitude == infinity_bits(type) ? INFINITY : NAN;
    return bits == magnitude ? value : -value;
}

static uint64_t encode_narrow_float(const dtype_facts *type, double value) {
    uint64_t sign = signbit(value) ? sign_bit(type) : 0;
    if (isnan(value)) return sign | (sign_bit(type) - 1);
    element magnitude = {.f64 = fabs(value)};
    if (type->size == 1 && magnitude.f64 > type->highest) magnitude.f64 = type->highest;
    int exponent = (int)kiln_max((int64_t)(magnitude.bits >> 52) - 1023, 1 - type->bias);
    if (exponent > type->bias + 1) return sign | infinity_bits(type);
    /* Adding a number whose last bit is the narrow type's makes the processor do the rounding. */
    element shifter = {.f64 = power_of_two(exponent - type->mantissa_bits + 52)};
    uint64_t steps = (element){.f64 = magnitude.f64 + shifter.f64}.bits - shifter.bits;
    uint64_t bits = ((uint64_t)(exponent + type->bias - 1) << type->mantissa_bits) + steps;
    return sign | (type->size == 2 && bits > infinity_bits(type) ? infinity_bits(type) : bits);
}

static int64_t saturate(kiln_dtype dtype, double value) {
    if (dtype == KILN_BOOL) return value != 0;
    if (isnan(value)) return 0;
    if (dtype == KILN_UINT64 && value >= 0x1p63)
        return value >= 0x1p64 ? -1 : (int64_t)(uint64_t)value;
    if (value > facts(dtype)->highest) value = facts(dtype)->highest;
    if (value < facts(dtype)->lowest) value = facts(dtype)->lowest;
    return value >= 0x1p63 ? INT64_MAX : (int64_t)value;
}

double kiln_load_float(kiln_dtype dtype, const void *data, int64_t index) {
    element value = load(dtype, data, index);
    if (dtype == KILN_FLOAT32) return value.f32;
    if (dtype == KILN_FLOAT64) return value.f64;
    if (dtype == KILN_UINT64) return (double)value.bits;
    if (kiln_dtype_is_float(dtype)) return decode_narrow_float(facts(dtype), value.bits);
    return (double)kiln_load_int(dtype, data, index);
}

int64_t kiln_load_int(kiln_dtype dtype, const void *data, int64_t index) {
    if (kiln_dtype_is_float(dtype))
        return saturate(KILN_INT64, kiln_load_float(dtype, data, index));
    uint64_t bits = load(dtype, data, index).bits;
    if (dtype == KILN_BOOL) return bits != 0;
    uint64_t sign = kiln_dtype_is_signed(dtype) ? sign_bit(facts(dtype)) : 0;
    return (int64_t)((bits ^ sign) - sign);
}

void kiln_store_float(kiln_dtype dtype, void *data, int64_t index, double value) {
    element stored = {.f64 = value};
    if (dtype == KILN_FLOAT32)
        stored.f32 = (float)value;
    else if (!kiln_dtype_is_float(dtype))
        stored.bits = (uint64_t)saturate(dtype, value);
    else if (dtype != KILN_FLOAT64)
        stored.bits = encode_narrow_float(facts(dtype), value);
    store(dtype, data, index, stored);
}

void kiln_store_int(kiln_dtype dtype, void *data, int64_t index, int64_t value) {
    if (kiln_dtype_is_float(dtype)) {
        kiln_store_float(dtype, data, index, (double)value);
        return;
    }
    if (dtype == KILN_BOOL) value = value != 0;
    if (dtype == KILN_UINT4) value &= 15;
    if (dtype == KILN_INT4) value = ((value & 15) ^ 8) - 8;
    store(dtype, data, index, (element){(uint64_t)value});
}

/* Between FP32 and FP16 in whole vectors. Returns the elements done. */
#ifdef __x86_64__
__attribute__((target("avx,f16c"))) static int64_t
convert_half_vectors(bool narrow, char *to, const char *from, int64_t count) {
    int64_t done = 0;
    for (; narrow && done + 8 <= count; done += 8) {
        __m256 wide = _mm256_loadu_ps((const void *)(from + 4 * done));
        _mm_storeu_si128((void *)(to + 2 * done), _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
    }
    for (; done + 8 <= count; done += 8) {
        __m128i half = _mm_loadu_si128((const void *)(from + 2 * done));
        _mm256_storeu_ps((void *)(to + 4 * done), _mm256_cvtph_ps(half));
    }
    return done;
}
#endif

static int64_t convert_halves(bool narrow, void *to, const void *from, int64_t count) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return convert_half_vectors(narrow, to, from, count);
#else
    (void)narrow, (void)to, (void)from, (void)count;
#endif
    return 0;
}

static int64_t convert_bfloats(bool narrow, void *to, const void *from, int64_t count) {
    for (int64_t i = 0; narrow && i < count; i++) {
        element wide = load(KILN_FLOAT32, from, i);
        uint64_t rounded =
            isnan(wide.f32) ? wide.bits | 0x7FFF0000 : wide.bits + 0x7FFF + (wide.bits >> 16 & 1);
        store(KILN_BFLOAT16, to, i, (element){rounded >> 16});
    }
    for (int64_t i = 0; !narrow && i < count; i++)
        store(KILN_FLOAT32, to, i, (element){load(KILN_BFLOAT16, from, i).bits << 16});
    return count;
}

/* Four elements at once, in the vectors that every processor has. */
typedef float floats __attribute__((vector_size(16)));
typedef int32_t words __attribute__((vector_size(16)));

static words choose(words mask, words yes, words no) { return (mask & yes) | (~mask & no); }

/* encode_narrow_float, without branches. */
static words encode_byte_floats(const dtype_facts *type, floats values) {
    int dropped = 23 - type->mantissa_bits;
    floats none = {0}, highest = none + (float)type->highest;
    floats least_normal = none + (float)power_of_two(1 - type->bias);
    floats shifter = least_normal * (float)(1 << dropped);

    floats size = (floats)((words)values & INT32_MAX);
    words is_number = size <= INFINITY, bits = choose(size < highest, (words)size, (words)highest);
    words rounded = bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1);
    words normal = (rounded - ((127 - type->bias) << 23)) >> dropped;
    words subnormal = (words)((floats)bits + shifter) - (words)shifter;
    words code = choose(size < least_normal, subnormal, normal);
    return code | (~is_number & 0x7F) | ((words)values >> 24 & 0x80);
}

static int64_t narrow_to_byte_floats(dtype_facts type, uint8_t *to, const char *from,
                                     int64_t count) {
    int64_t done = 0;
    for (floats values; done + 4 <= count; done += 4) {
        memcpy(&values, from + 4 * done, sizeof values);
        words codes = encode_byte_floats(&type, values);
        uint32_t packed = (uint32_t)codes[0] | (uint32_t)codes[1] << 8 | (uint32_t)codes[2] << 16 |
                          (uint32_t)codes[3] << 24;
        memcpy(to + done, &packed, sizeof packed);
    }
    return done;
}

static int64_t widen_bytes(kiln_dtype dtype, char *to, const uint8_t *from, int64_t count) {
    float table[UINT8_MAX + 1];
    if (count < 2 * (int64_t)KILN_COUNT(table)) return 0;
    for (int code = 0; code <= UINT8_MAX; code++)
        table[code] = (float)kiln_load_float(dtype, &(uint8_t){(uint8_t)code}, 0);
    for (int64_t i = 0; i < count; i++) memcpy(to + 4 * i, &table[from[i]], sizeof(float));
    return count;
}

void kiln_convert(kiln_dtype to_type, void *to, kiln_dtype from_type, const void *from,
                  int64_t count) {
    if (to_type == from_type) {
        if (count > 0) memmove(to, from, (size_t)count * kiln_dtype_size(to_type));
        return;
    }
    bool narrow = from_type == KILN_FLOAT32;
    kiln_dtype beside_float32 = narrow ? to_type : to_type == KILN_FLOAT32 ? from_type : 0;
    int64_t done = 0;
    if (beside_float32 == KILN_FLOAT16) done = convert_halves(narrow, to, from, count);
    if (beside_float32 == KILN_BFLOAT16) done = convert_bfloats(narrow, to, from, count);
    if (narrow && kiln_dtype_is_float(to_type) && kiln_dtype_size(to_type) == 1)
        done = narrow_to_byte_floats(*facts(to_type), to, from, count);
    if (to_type == KILN_FLOAT32 && kiln_dtype_size(from_type) == 1)
        done = widen_bytes(from_type, to, from, count);
    if (kiln_dtype_is_float(from_type) || kiln_dtype_is_float(to_type))
        for (int64_t i = done; i < count; i++)
            kiln_store_float(to_type, to, i, kiln_load_float(from_type, from, i));
    else
        for (int64_t i = 0; i < count; i++)
            kiln_store_int(to_type, to, i, kiln_load_int(from_type, from, i));
}

int64_t kiln_tensor_count(const kiln_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count = kiln_checked_mul(count, tensor->shape[axis]);
    return count;
}

size_t kiln_tensor_bytes(const kiln_tensor *tensor) {
    return (size_t)kiln_checked_mul(kiln_tensor_count(tensor),
                                    (int64_t)kiln_dtype_size(tensor->dtype));
}
