#include "base/dtype.h"
#include "expect.h"

#include <math.h>

static double through(kiln_dtype dtype, double value) {
    char stored[8];
    kiln_store_float(dtype, stored, 0, value);
    return kiln_load_float(dtype, stored, 0);
}

static void narrow_floats_round_to_the_nearest_even(void) {
    const kiln_dtype narrow[] = {KILN_FLOAT16, KILN_BFLOAT16, KILN_FLOAT8_E4M3, KILN_FLOAT8_E5M2};
    for (size_t t = 0; t < KILN_COUNT(narrow); t++) {
        double low = 0;
        for (uint16_t bits = 1; low < kiln_dtype_highest(narrow[t]); bits++) {
            double high = kiln_load_float(narrow[t], &bits, 0), middle = (low + high) / 2;
            EXPECT(high > low && through(narrow[t], -high) == -high);
            EXPECT(through(narrow[t], middle) == (bits % 2 ? low : high));
            EXPECT(through(narrow[t], nextafter(middle, low)) == low);
            EXPECT(through(narrow[t], nextafter(middle, high)) == high);
            low = high;
        }
        EXPECT(low == kiln_dtype_highest(narrow[t]) && isnan(through(narrow[t], NAN)));
    }
    EXPECT(kiln_load_float(KILN_FLOAT16, &(uint16_t){0x3C00}, 0) == 1);
}

static void overflow_follows_the_type(void) {
    EXPECT(through(KILN_FLOAT16, 65519) == 65504 && isinf(through(KILN_FLOAT16, 65520)));
    EXPECT(isinf(through(KILN_BFLOAT16, 1e300)) && isinf(through(KILN_FLOAT16, 1e5)));
    EXPECT(through(KILN_FLOAT8_E4M3, INFINITY) == 448 && through(KILN_FLOAT8_E5M2, -1e9) == -57344);
    EXPECT(through(KILN_INT8, -300) == -128 && through(KILN_UINT8, -1) == 0);
    EXPECT(through(KILN_INT32, -2.9) == -2 && through(KILN_INT32, NAN) == 0);
    EXPECT(through(KILN_INT64, 1e30) == 0x1p63 && through(KILN_UINT64, 1e19) == 1e19);
    int8_t byte;
    kiln_store_int(KILN_INT4, &byte, 0, 9);
    EXPECT(byte == -7);
}

static void bulk_conversion_matches_single_elements(void) {
    enum { COUNT = 1003 };
    float wide[COUNT], back[COUNT];
    uint16_t narrow[COUNT];
    for (int i = 0; i < COUNT; i++) wide[i] = sinf((float)i) * ldexpf(1, i % 50 - 30);
    for (kiln_dtype dtype = KILN_FLOAT16; dtype;
         dtype = dtype == KILN_FLOAT16 ? KILN_BFLOAT16 : 0) {
        kiln_convert(dtype, narrow, KILN_FLOAT32, wide, COUNT);
        kiln_convert(KILN_FLOAT32, back, dtype, narrow, COUNT);
        for (int i = 0; i < COUNT; i++) EXPECT(back[i] == through(dtype, wide[i]));
    }
}

/* Every tie and its neighbours, subnormals, infinities and NaNs are among these. */
static void bulk_fp8_matches_single_elements(void) {
    enum { COUNT = 3 << 16 };
    static uint32_t wide[COUNT];
    static uint8_t narrow[COUNT];
    static float back[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) wide[i] = (i / 3 << 16) + i % 3 - 1;
    const kiln_dtype kinds[] = {KILN_FLOAT8_E4M3, KILN_FLOAT8_E5M2};
    for (size_t t = 0; t < KILN_COUNT(kinds); t++) {
        kiln_convert(kinds[t], narrow, KILN_FLOAT32, wide, COUNT);
        kiln_convert(KILN_FLOAT32, back, kinds[t], narrow, COUNT);
        for (int i = 0; i < COUNT; i++) {
            uint8_t code;
            kiln_store_float(kinds[t], &code, 0, kiln_load_float(KILN_FLOAT32, wide, i));
            double number = kiln_load_float(kinds[t], &code, 0);
            EXPECT(narrow[i] == code && (isnan(number) ? isnan(back[i]) : back[i] == number));
        }
    }
}

int main(void) {
    return RUN(narrow_floats_round_to_the_nearest_even) + RUN(overflow_follows_the_type) +
           RUN(bulk_conversion_matches_single_elements) + RUN(bulk_fp8_matches_single_elements);
}
