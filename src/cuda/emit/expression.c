/* Types, literals and pointwise nodes as CUDA text; kernels/maths.cuh has the functions. */
#include "base/dtype.h"
#include "cuda/emit/emit.h"

#include <inttypes.h>
#include <math.h>

const char *kiln_cuda_stored_type(kiln_dtype dtype) {
    static const char *const names[] = {
        [KILN_FLOAT32] = "f32",      [KILN_FLOAT64] = "f64", [KILN_FLOAT16] = "f16",
        [KILN_BFLOAT16] = "bf16",    [KILN_BOOL] = "u8",     [KILN_FLOAT8_E4M3] = "e4m3",
        [KILN_FLOAT8_E5M2] = "e5m2", [KILN_INT4] = "i8",     [KILN_UINT4] = "u8",
        [KILN_INT8] = "i8",          [KILN_UINT8] = "u8",    [KILN_INT16] = "i16",
        [KILN_UINT16] = "u16",       [KILN_INT32] = "i32",   [KILN_UINT32] = "u32",
        [KILN_INT64] = "i64",        [KILN_UINT64] = "u64"};
    KILN_ASSERT(dtype > 0 && (size_t)dtype < KILN_COUNT(names) && names[dtype]);
    return names[dtype];
}

static bool is_narrow_float(kiln_dtype dtype) {
    return kiln_dtype_is_float(dtype) && kiln_dtype_size(dtype) < 4;
}

const char *kiln_cuda_value_type(kiln_dtype dtype) {
    if (dtype == KILN_BOOL) return "bool";
    return is_narrow_float(dtype) || dtype == KILN_FLOAT32 ? "float" : kiln_cuda_stored_type(dtype);
}

/* Floats are written by their bits, which is exact and does not depend on the locale. */
const char *kiln_cuda_number(kiln_arena *arena, kiln_dtype dtype, double number) {
    if (dtype == KILN_FLOAT64) {
        uint64_t bits;
        memcpy(&bits, &number, sizeof bits);
        return kiln_format(arena, "__longlong_as_double((i64)0x%" PRIX64 "ull)", bits);
    }
    float single = (float)number;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    return kiln_format(arena, "__uint_as_float(0x%08" PRIX32 "u)", bits);
}

const char *kiln_cuda_literal(kiln_arena *arena, const kiln_value *value) {
    double number;
    if (!kiln_value_is_uniform(value, &number)) return NULL;
    if (kiln_dtype_is_float(value->dtype)) return kiln_cuda_number(arena, value->dtype, number);
    int64_t whole =
        value->constant->size ? kiln_load_int(value->dtype, value->constant->data, 0) : 0;
    return kiln_format(arena, "(%s)%" PRIu64 "ull", kiln_cuda_value_type(value->dtype),
                       (uint64_t)whole);
}

/* Four of the functions' names are keywords in C++. */
static const char *function_name(kiln_arena *arena, const char *name, bool is_bitwise, bool fast) {
    return kiln_format(arena, "%s::%s%s", fast ? "fast" : "exact", is_bitwise ? "bit_" : "", name);
}

static const char *range_of(kiln_arena *arena, kiln_dtype dtype) {
    return kiln_format(arena, "%d, %d", (int)kiln_dtype_lowest(dtype),
                       (int)kiln_dtype_highest(dtype));
}

static const char *convert(kiln_arena *arena, const char *x, kiln_dtype from, kiln_dtype to) {
    const char *type = kiln_cuda_value_type(to);
    bool is_nibble = to == KILN_INT4 || to == KILN_UINT4;
    if (to == KILN_BOOL) return kiln_format(arena, "(%s != 0)", x);
    if (is_narrow_float(to) && from != to)
        return kiln_format(arena, "rounded_to<%s>((float)%s)", kiln_cuda_stored_type(to), x);
    if (kiln_dtype_is_float(from) && is_nibble)
        return kiln_format(arena, "saturate<%s>(%s, %s)", type, x, range_of(arena, to));
    if (kiln_dtype_is_float(from) && !kiln_dtype_is_float(to))
        return kiln_format(arena, "saturate<%s>(%s)", type, x);
    if (is_nibble) return kiln_format(arena, "(%s)((%s)((u8)%s << 4) >> 4)", type, type, x);
    return kiln_format(arena, "(%s)%s", type, x);
}

static const char *quantize(kiln_arena *arena, const kiln_node *node, const char *const *in,
                            bool fast) {
    kiln_dtype to = node->out[0]->dtype;
    const char *ratio =
        kiln_format(arena, "%s::div((float)%s, %s)", fast ? "fast" : "exact", in[0], in[1]);
    if (kiln_dtype_is_float(to))
        return convert(arena, kiln_format(arena, "(%s + %s)", ratio, in[2]), KILN_FLOAT32, to);
    const char *type = kiln_cuda_value_type(to);
    if (kiln_dtype_size(to) > 2)
        return kiln_format(arena, "saturate<%s>((f64)rintf(%s) + %s)", type, ratio, in[2]);
    return kiln_format(arena, "quantized<%s>(%s, %s, %s)", type, ratio, in[2], range_of(arena, to));
}

static const char *dequantize(kiln_arena *arena, const kiln_node *node, const char *const *in) {
    kiln_dtype from = node->in[0]->dtype;
    if ((from == KILN_INT8 || from == KILN_UINT8) && node->out[0]->dtype != KILN_FLOAT64)
        return kiln_format(arena, "((byte_to_float(%s) - %s) * %s)", in[0], in[2], in[1]);
    const char *widen = !kiln_dtype_is_float(from) && kiln_dtype_size(from) > 2 ? "(i64)" : "";
    return kiln_format(arena, "((%s)(%s%s - %s) * %s)", kiln_cuda_value_type(node->out[0]->dtype),
                       widen, in[0], in[2], in[1]);
}

const char *kiln_cuda_expression(kiln_arena *arena, const kiln_node *node,
                                 const char *const *operands, bool fast) {
    kiln_dtype from = node->in[0]->dtype;
    fast = fast && (is_narrow_float(from) || from == KILN_FLOAT32) &&
           node->out[0]->sensitivity != KILN_DECISIVE;
    switch (node->op) {
    case KILN_OP_UNARY: {
        kiln_unary_function f = node->attrs.unary.function;
        const char *name = function_name(arena, kiln_unary_name(f), f == KILN_NOT, fast);
        const kiln_node *cast = kiln_made_by(node->in[0], KILN_OP_CAST);
        if (f == KILN_SIGMOID && !fast && from == KILN_FLOAT32 && cast &&
            is_narrow_float(cast->in[0]->dtype) && !node->out[0]->sensitivity)
            name = "fast::fine_sigmoid";
        return kiln_format(arena, "%s(%s)", name, operands[0]);
    }
    case KILN_OP_BINARY: {
        kiln_binary_function f = node->attrs.binary.function;
        if (f == KILN_MUL && node->out[0]->sensitivity && kiln_dtype_is_float(from))
            return kiln_format(arena, "rounded_product(%s, %s)", operands[0], operands[1]);
        bool is_bitwise = f == KILN_AND || f == KILN_OR || f == KILN_XOR;
        const char *name = function_name(arena, kiln_binary_name(f), is_bitwise, fast);
        return kiln_format(arena, "%s(%s, %s)", name, operands[0], operands[1]);
    }
    case KILN_OP_SELECT:
        return kiln_format(arena, "(%s ? %s : %s)", operands[0], operands[1], operands[2]);
    case KILN_OP_CAST: return convert(arena, operands[0], from, node->out[0]->dtype);
    case KILN_OP_QUANTIZE: return quantize(arena, node, operands, fast);
    default: KILN_ASSERT(node->op == KILN_OP_DEQUANTIZE); return dequantize(arena, node, operands);
    }
}

static bool has_steps(const kiln_node *node) {
    if (!node->in_count || !kiln_dtype_is_float(node->in[0]->dtype)) return false;
    if (node->op == KILN_OP_UNARY) {
        kiln_unary_function f = node->attrs.unary.function;
        return f == KILN_FLOOR || f == KILN_CEIL || f == KILN_ROUND || f == KILN_SIGN;
    }
    if (node->op == KILN_OP_BINARY) {
        kiln_binary_function f = node->attrs.binary.function;
        if (f == KILN_MOD || f == KILN_REM) return true;
    }
    return node->op != KILN_OP_QUANTIZE && !kiln_dtype_is_float(node->out[0]->dtype);
}

/* A widening cast of a narrow value is as good as stored narrow. */
static bool is_precise(const kiln_group *group, const kiln_value *output) {
    const kiln_node *cast =
        kiln_group_input(group, output) ? NULL : kiln_made_by(output, KILN_OP_CAST);
    if (cast && is_narrow_float(cast->in[0]->dtype)) return false;
    if (kiln_made_by(output, KILN_OP_MOMENTS)) return false;
    return kiln_dtype_is_float(output->dtype) && !is_narrow_float(output->dtype);
}

bool kiln_cuda_may_approximate(const kiln_group *group) {
    KILN_EACH (node, &group->nodes)
        if (has_steps(*node)) return false;
    KILN_EACH (output, &group->outputs)
        if (is_precise(group, output->value)) return false;
    return true;
}

/* FP32 arithmetic that a model keeps amid narrow floats is there for a reason, so it stays exact
 * unless it is the epilogue of a product. */
bool kiln_node_is_coarse(const kiln_group *group, const kiln_node *node) {
    const kiln_node *anchor = group->anchor;
    return is_narrow_float(node->in[0]->dtype) ||
           (anchor &&
            (anchor->op == KILN_OP_CONV || anchor->op == KILN_OP_MATMUL ||
             anchor->op == KILN_OP_PACKED_MATMUL) &&
            kiln_dtype_size(anchor->in[0]->dtype) < 4);
}

bool kiln_rounding_is_idle(const kiln_group *group, const kiln_node *node) {
    kiln_dtype to = node->out[0]->dtype;
    if (node->op != KILN_OP_CAST || node->in[0]->dtype != KILN_FLOAT32 ||
        (to != KILN_FLOAT16 && to != KILN_BFLOAT16))
        return false;
    bool follows = false;
    KILN_EACH (each, &group->nodes) {
        const kiln_node *other = *each;
        if (follows && other == group->anchor && other->op == KILN_OP_CONV) break; /* it rounds */
        follows |= other == node;
        if (other->op != KILN_OP_MOMENTS && other->in_count && other->in[0]->dtype == to &&
            other->out[0]->dtype != to && !kiln_group_input(group, other->in[0]))
            return false;
    }
    return true;
}

bool kiln_find_final_rounding(const kiln_group *group, const kiln_value *output,
                              kiln_final_rounding *found) {
    const kiln_node *node =
        kiln_group_input(group, output) ? NULL : kiln_made_by(output, KILN_OP_QUANTIZE);
    kiln_dtype to = output->dtype;
    double scale, zero;
    if (!node || node->in[0]->dtype == KILN_FLOAT64 || kiln_dtype_size(to) != 1 ||
        to == KILN_INT4 || to == KILN_UINT4 || !kiln_value_is_uniform(node->in[1], &scale) ||
        !(scale > 0) || !kiln_value_is_uniform(node->in[2], &zero))
        return false;
    bool fast = kiln_cuda_may_approximate(group) && kiln_node_is_coarse(group, node) &&
                output->sensitivity != KILN_DECISIVE && isnormal((float)scale);
    *found = (kiln_final_rounding){node, node->in[0], scale, zero, fast};
    /* Saturation to UINT8 does a ReLU's work. */
    const kiln_node *before =
        kiln_group_input(group, node->in[0]) ? NULL : kiln_made_by(node->in[0], KILN_OP_UNARY);
    if (before && before->attrs.unary.function == KILN_RELU && to == KILN_UINT8 && zero == 0)
        found->operand = before->in[0];
    found->takes_gelu =
        fast && !node->in[0]->sensitivity && before && before->attrs.unary.function == KILN_GELU;
    found->is_smooth = found->takes_gelu || (before && before->attrs.unary.function == KILN_SILU);
    if (found->takes_gelu) found->operand = before->in[0];
    /* A store turns NaN into the code 0, and not into the zero point. */
    return fast || zero == 0;
}

const char *kiln_passed_scale(kiln_kernel *kernel, const kiln_node *node, size_t operand) {
    const kiln_node *anchor = kernel->group->anchor;
    bool has_codes = anchor && anchor->in_count && kiln_dtype_size(anchor->in[0]->dtype) == 1;
    bool multiplies = node->op == KILN_OP_BINARY && node->attrs.binary.function == KILN_MUL;
    bool scales = node->op == KILN_OP_DEQUANTIZE || (multiplies && has_codes) ||
                  (node->op == KILN_OP_QUANTIZE && kiln_cuda_may_approximate(kernel->group));
    double scale;
    if (!scales || operand != 1 || node->in[1]->dtype != KILN_FLOAT32 ||
        !kiln_value_is_uniform(node->in[1], &scale))
        return NULL;
    return kiln_kernel_scale(kernel, (float)scale);
}

static const char *over_scale(kiln_kernel *kernel, const kiln_final_rounding *rounding,
                              const char *x) {
    kiln_arena *arena = kernel->arena;
    float inverse = 1 / (float)rounding->scale;
    if (!rounding->fast)
        return kiln_format(arena, "exact::div((float)%s, %s)", x,
                           kiln_cuda_literal(arena, rounding->node->in[1]));
    if (rounding->takes_gelu)
        return kiln_format(arena, "fast::twice_gelu_times((float)%s, %s)", x,
                           kiln_kernel_scale(kernel, inverse / 2));
    return kiln_format(arena, "fast::mul((float)%s, %s)", x, kiln_kernel_scale(kernel, inverse));
}

const char *kiln_unrounded_code(kiln_kernel *kernel, const kiln_final_rounding *rounding,
                                const char *operand) {
    kiln_arena *arena = kernel->arena;
    const kiln_node *node = rounding->node;
    const char *ratio = over_scale(kernel, rounding, operand);
    const char *zero = kiln_cuda_number(arena, KILN_FLOAT32, rounding->zero);
    bool is_float = kiln_dtype_is_float(node->out[0]->dtype);
    if (rounding->zero == 0 && (rounding->fast || !is_float)) return ratio;
    /* An odd zero point would turn ties the other way, and only a smooth function has none. */
    bool turns_ties = !is_float && (int)rounding->zero % 2 && !rounding->is_smooth;
    return kiln_format(arena, turns_ties ? "rounded_plus(%s, %s)" : "(%s + %s)", ratio, zero);
}
