#include "cpu/peephole.h"

#include "base/dtype.h"

#include <math.h>

static bool is_node(const kiln_term *term, kiln_op op) {
    return term->kind == KILN_TERM_NODE && term->node->op == op;
}

static bool is_binary(const kiln_term *term, kiln_binary_function function) {
    return is_node(term, KILN_OP_BINARY) && term->dtype == KILN_FLOAT32 &&
           term->node->attrs.binary.function == function;
}

static bool is_relu(const kiln_term *term) {
    return is_node(term, KILN_OP_UNARY) && term->dtype == KILN_FLOAT32 &&
           term->node->attrs.unary.function == KILN_RELU;
}

/* NaN if it is no number. */
static float number_of(const kiln_term *term) {
    return term->kind == KILN_TERM_NUMBER ? (float)kiln_load_float(term->dtype, term->number, 0)
                                          : NAN;
}

/* If the term is that function of a number and something else, steps to the latter. */
static bool peel(const kiln_term **term, kiln_binary_function function, float *number) {
    if (function == KILN_MAX && is_relu(*term)) {
        *number = 0;
        *term = (*term)->arguments[0];
        return true;
    }
    for (int side = 0; side < 2 && is_binary(*term, function); side++) {
        if (isnan(number_of((*term)->arguments[side]))) continue;
        *number = number_of((*term)->arguments[side]);
        *term = (*term)->arguments[!side];
        return true;
    }
    return false;
}

static const kiln_term *fused(kiln_cpu_maker *m, kiln_block_fn *function, const kiln_term *a,
                              const kiln_term *b, const kiln_term *c) {
    kiln_term term = {KILN_TERM_FUSED, KILN_FLOAT32, .argument_count = c ? 3 : 2,
                      .arguments = {a, b, c}, .function = function};
    return kiln_copy(m->arena, &term, 1, sizeof term);
}

static const kiln_term *as_ramp(kiln_cpu_maker *m, const kiln_term *x) {
    kiln_term constants = {KILN_TERM_RAMP, KILN_FLOAT32, .ramp = {1, -0.0F, -INFINITY, INFINITY}};
    kiln_ramp *ramp = &constants.ramp;
    bool capped = peel(&x, KILN_MIN, &ramp->high);
    int nodes = capped + peel(&x, KILN_MAX, &ramp->low);
    if (!capped) nodes += peel(&x, KILN_MIN, &ramp->high);
    if (!nodes || ramp->low > ramp->high) return NULL;
    nodes += peel(&x, KILN_ADD, &ramp->shift);
    nodes += peel(&x, KILN_MUL, &ramp->scale);
    if (nodes < 2) return NULL;
    return fused(m, m->isa->pointwise->ramp, x,
                 kiln_copy(m->arena, &constants, 1, sizeof constants), NULL);
}

static const kiln_term *as_affine(kiln_cpu_maker *m, const kiln_term *sum) {
    for (int side = 0; side < 2 && is_binary(sum, KILN_ADD); side++) {
        if (!is_binary(sum->arguments[side], KILN_MUL)) continue;
        const kiln_term *const *factors = sum->arguments[side]->arguments,
                               *addend = sum->arguments[!side];
        for (int i = 0; i < 2; i++)
            if (factors[i]->kind == KILN_TERM_CAST && factors[i]->arguments[0]->dtype == KILN_INT32)
                return fused(m, m->isa->pointwise->affine_int32, factors[i]->arguments[0],
                             factors[!i], addend);
        return fused(m, m->isa->pointwise->affine, factors[0], factors[1], addend);
    }
    return NULL;
}

/* Where zero is the lowest level, saturation does a ReLU's work. */
static const kiln_term *without_relu(kiln_cpu_maker *m, const kiln_term *term) {
    if (!is_node(term, KILN_OP_QUANTIZE) || !is_relu(term->arguments[0])) return NULL;
    if (!(number_of(term->arguments[1]) > 0) || kiln_dtype_is_float(term->dtype) ||
        number_of(term->arguments[2]) != (float)kiln_dtype_lowest(term->dtype))
        return NULL;
    kiln_term *shorter = kiln_copy(m->arena, term, 1, sizeof *term);
    shorter->arguments[0] = term->arguments[0]->arguments[0];
    return shorter;
}

const kiln_term *kiln_term_fuse(kiln_cpu_maker *m, const kiln_term *term) {
    const kiln_term *shorter = as_ramp(m, term);
    if (!shorter) shorter = as_affine(m, term);
    if (!shorter) shorter = without_relu(m, term);
    return shorter ? shorter : term;
}
