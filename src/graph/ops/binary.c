#include "graph/ops/elements.h"

#include <math.h>

#define NAME_OF(NAME, name) #name,
static const char *const names[] = {KILN_BINARY_FUNCTIONS(NAME_OF) NULL};

const char *kiln_binary_name(kiln_binary_function function) { return names[function]; }

static bool takes(kiln_binary_function function, kiln_dtype dtype) {
    if (kiln_dtype_is_float(dtype)) return function < KILN_AND;
    return dtype != KILN_BOOL || (function >= KILN_MIN && function <= KILN_XOR);
}

static void infer(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_binary_function function = node->attrs.binary.function;
    kiln_demand_same_dtype(b, node->in[0], node->in[1]);
    KILN_DEMAND(b, takes(function, out->dtype), "%s does not take %s; cast its inputs",
                names[function], kiln_dtype_name(out->dtype));
    out->shape = kiln_align_operands(b, node);
    if (function >= KILN_EQUAL && function <= KILN_LESS_EQUAL) out->dtype = KILN_BOOL;
}

static double floored_remainder(double x, double y) {
    double remainder = fmod(x, y);
    return remainder != 0 && (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

static void on_reals(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out,
                     int count) {
#define EACH(member, formula)                                                                      \
    for (int i = 0; i < count; i++) {                                                              \
        double x = in[0][i].real, y = in[1][i].real;                                               \
        out[i].member = (formula);                                                                 \
    }                                                                                              \
    break
    switch (e->attrs->binary.function) {
    case KILN_ADD: EACH(real, x + y);
    case KILN_SUB: EACH(real, x - y);
    case KILN_MUL: EACH(real, x * y);
    case KILN_DIV: EACH(real, x / y);
    case KILN_MOD: EACH(real, floored_remainder(x, y));
    case KILN_REM: EACH(real, fmod(x, y));
    case KILN_POW: EACH(real, pow(x, y));
    case KILN_MIN: EACH(real, isnan(x) || x < y ? x : y);
    case KILN_MAX: EACH(real, isnan(x) || x > y ? x : y);
    case KILN_EQUAL: EACH(whole, x == y);
    case KILN_LESS: EACH(whole, x < y);
    default: EACH(whole, x <= y);
    }
#undef EACH
}

/* Wide enough for both int64 and uint64. */
typedef __int128 wide;

static wide power(wide base, wide exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    uint64_t result = 1, square = (uint64_t)base;
    for (exponent = exponent < 0 ? -exponent : exponent; exponent; exponent /= 2) {
        if (exponent % 2) result *= square;
        square *= square;
    }
    return result;
}

static wide on_whole(kiln_binary_function function, wide x, wide y) {
    int shift = y < 0 || y > 64 ? 64 : (int)y;
    switch (function) {
    case KILN_ADD: return x + y;
    case KILN_SUB: return x - y;
    case KILN_MUL: return (wide)((unsigned __int128)x * (unsigned __int128)y);
    case KILN_DIV: return y ? x / y : 0;
    case KILN_MOD: return y ? (x % y + y) % y : 0;
    case KILN_REM: return y ? x % y : 0;
    case KILN_POW: return power(x, y);
    case KILN_MIN: return x < y ? x : y;
    case KILN_MAX: return x > y ? x : y;
    case KILN_EQUAL: return x == y;
    case KILN_LESS: return x < y;
    case KILN_LESS_EQUAL: return x <= y;
    case KILN_AND: return x & y;
    case KILN_OR: return x | y;
    case KILN_XOR: return x ^ y;
    case KILN_SHIFT_LEFT: return shift < 64 ? (uint64_t)x << shift : 0;
    default: return x >> shift;
    }
}

static wide widen(kiln_dtype dtype, kiln_number x) {
    return dtype == KILN_UINT64 ? (wide)(uint64_t)x.whole : x.whole;
}

static void on_wholes(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out,
                      int count) {
    kiln_dtype dtype = e->in->dtype;
    for (int i = 0; i < count; i++)
        out[i].whole = (int64_t)on_whole(e->attrs->binary.function, widen(dtype, in[0][i]),
                                         widen(dtype, in[1][i]));
}

static void evaluate(const kiln_evaluation *e) {
    kiln_evaluate_pointwise(e, kiln_dtype_is_float(e->in->dtype) ? on_reals : on_wholes);
}

const kiln_primitive kiln_primitive_binary = {
    2, 2, 1, KILN_FIELDS(KILN_CHOICE_FIELD("function", binary.function, names)), infer, evaluate};

static void infer_select(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_dtype(b, node->in[0], KILN_BOOL, "the condition");
    kiln_demand_same_dtype(b, node->in[1], node->in[2]);
    out->dtype = node->in[1]->dtype;
    out->shape = kiln_align_operands(b, node);
}

static void pick(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out, int count) {
    (void)e;
    for (int i = 0; i < count; i++) out[i] = in[in[0][i].whole ? 1 : 2][i];
}

static void evaluate_select(const kiln_evaluation *e) { kiln_evaluate_pointwise(e, pick); }

const kiln_primitive kiln_primitive_select = {3, 3, 1, NULL, infer_select, evaluate_select};
