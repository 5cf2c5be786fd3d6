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

float kiln_term_as_number(const kiln_term *term) {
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
        if (isnan(kiln_term_as_number((*term)->arguments[side]))) continue;
        *number = kiln_term_as_number((*term)->arguments[side]);
        *term = (*term)->arguments[!side];
        return true;
    }
    return false;
}

static const kiln_term *fused(kiln_cpu_maker *m, kiln_term term) {
    term.kind = KILN_TERM_FUSED;
    while (term.argument_count < KILN_MOST_OPERANDS && term.arguments[term.argument_count])
        term.argument_count++;
    return kiln_copy(m->arena, &term, 1, sizeof term);
}

/* Steps back over a clamp and the scale and shift before it, but not past `stop`. Returns how many
 * nodes that is, or 0 if there is no clamp. */
static int peel_ramp(const kiln_term **x, const kiln_term *stop, kiln_ramp *ramp) {
    *ramp = (kiln_ramp){1, -0.0F, -INFINITY, INFINITY, 1};
    bool capped = peel(x, KILN_MIN, &ramp->high);
    int nodes = capped + peel(x, KILN_MAX, &ramp->low);
    if (!capped) nodes += peel(x, KILN_MIN, &ramp->high);
    if (!nodes || ramp->low > ramp->high) return 0;
    nodes += *x != stop && peel(x, KILN_ADD, &ramp->shift);
    return nodes + (*x != stop && peel(x, KILN_MUL, &ramp->scale));
}

static const kiln_term *as_ramp(kiln_cpu_maker *m, const kiln_term *x) {
    kiln_term term = {.dtype = KILN_FLOAT32, .arguments = {x}, .function = m->isa->pointwise->ramp};
    return peel_ramp(term.arguments, NULL, &term.constants.ramp) < 2 ? NULL : fused(m, term);
}

/* Hard swish, as exporters spell it. */
static const kiln_term *as_gate(kiln_cpu_maker *m, const kiln_term *product) {
    const kiln_pointwise_kernels *kernels = m->isa->pointwise;
    kiln_term term = {.dtype = KILN_FLOAT32, .function = kernels->gate};
    float factor = 1;
    if (is_binary(product, KILN_DIV) && !isnan(kiln_term_as_number(product->arguments[1]))) {
        factor = kiln_term_as_number(product->arguments[1]);
        product = product->arguments[0];
        term.function = kernels->divided_gate;
    } else {
        peel(&product, KILN_MUL, &factor);
    }
    for (int side = 0; side < 2 && is_binary(product, KILN_MUL); side++) {
        const kiln_term *x = product->arguments[side], *gate = product->arguments[!side];
        if (!peel_ramp(&gate, x, &term.constants.ramp) || gate != x) continue;
        term.arguments[0] = x;
        term.constants.ramp.factor = factor;
        return fused(m, term);
    }
    return NULL;
}

static const kiln_term *as_leaky(kiln_cpu_maker *m, const kiln_term *select) {
    if (!is_node(select, KILN_OP_SELECT)) return NULL;
    const kiln_term *test = select->arguments[0], *scaled = select->arguments[1];
    const kiln_term *x = select->arguments[2];
    if (!is_binary(scaled, KILN_MUL) || !is_node(test, KILN_OP_BINARY) ||
        test->node->attrs.binary.function != KILN_LESS || test->arguments[0] != x ||
        kiln_term_as_number(test->arguments[1]) != 0)
        return NULL;
    int side = scaled->arguments[1] == x;
    if (scaled->arguments[side] != x) return NULL;
    return fused(m, (kiln_term){.dtype = KILN_FLOAT32,
                                .arguments = {x, scaled->arguments[!side]},
                                .function = m->isa->pointwise->leaky});
}

static const kiln_term *as_blend(kiln_cpu_maker *m, const kiln_term *sum) {
    if (!is_binary(sum, KILN_ADD) || !is_binary(sum->arguments[0], KILN_MUL) ||
        !is_binary(sum->arguments[1], KILN_MUL))
        return NULL;
    const kiln_term *const *a = sum->arguments[0]->arguments, *const *b =
                                                                  sum->arguments[1]->arguments;
    return fused(m, (kiln_term){.dtype = KILN_FLOAT32,
                                .arguments = {a[0], a[1], b[0], b[1]},
                                .function = m->isa->pointwise->blend});
}

static const kiln_term *as_centered(kiln_cpu_maker *m, const kiln_term *product) {
    if (!is_binary(product, KILN_MUL) || !is_binary(product->arguments[0], KILN_SUB)) return NULL;
    const kiln_term *const *parts = product->arguments[0]->arguments;
    return fused(m, (kiln_term){.dtype = KILN_FLOAT32,
                                .arguments = {parts[0], parts[1], product->arguments[1]},
                                .function = m->isa->pointwise->centered});
}

/* Fills in a, b and c if the term is a * b + c; `a` is taken from behind a cast from INT32. */
static bool is_affine(const kiln_term *sum, const kiln_term **parts) {
    for (int side = 0; side < 2 && is_binary(sum, KILN_ADD); side++) {
        if (!is_binary(sum->arguments[side], KILN_MUL)) continue;
        const kiln_term *const *factors = sum->arguments[side]->arguments;
        int first = factors[1]->kind == KILN_TERM_CAST;
        bool widens = factors[first]->kind == KILN_TERM_CAST &&
                      factors[first]->arguments[0]->dtype == KILN_INT32;
        parts[0] = widens ? factors[first]->arguments[0] : factors[first];
        parts[1] = factors[!first];
        parts[2] = sum->arguments[!side];
        return true;
    }
    return false;
}

static const kiln_term *as_affine(kiln_cpu_maker *m, const kiln_term *sum) {
    kiln_term term = {.dtype = KILN_FLOAT32};
    if (!is_affine(sum, term.arguments)) return NULL;
    const kiln_pointwise_kernels *kernels = m->isa->pointwise;
    term.function =
        term.arguments[0]->dtype == KILN_INT32 ? kernels->affine_int32 : kernels->affine;
    return fused(m, term);
}

static const kiln_term *as_rectified_affine(kiln_cpu_maker *m, const kiln_term *relu) {
    kiln_term term = {.dtype = KILN_FLOAT32, .function = m->isa->pointwise->rectified_affine};
    bool fits = is_relu(relu) && is_affine(relu->arguments[0], term.arguments) &&
                term.arguments[0]->dtype == KILN_FLOAT32;
    return fits ? fused(m, term) : NULL;
}

bool kiln_term_is_uniform(const kiln_term *term, kiln_op op, float *scale, float *zero) {
    if (!is_node(term, op)) return false;
    kiln_dtype bytes = term->arguments[2]->dtype;
    kiln_dtype real = op == KILN_OP_QUANTIZE ? term->arguments[0]->dtype : term->dtype;
    *scale = kiln_term_as_number(term->arguments[1]);
    *zero = kiln_term_as_number(term->arguments[2]);
    return real == KILN_FLOAT32 && (bytes == KILN_INT8 || bytes == KILN_UINT8) && !isnan(*scale) &&
           !isnan(*zero);
}

static bool is_scaled_sums(const kiln_term *term, const kiln_term **parts) {
    return is_affine(term, parts) && parts[0]->dtype == KILN_INT32;
}

static const kiln_term *as_requantization(kiln_cpu_maker *m, const kiln_term *quantize) {
    kiln_term term = {.dtype = quantize->dtype};
    kiln_requantization *r = &term.constants.requantization;
    if (!kiln_term_is_uniform(quantize, KILN_OP_QUANTIZE, &r->scale, &r->zero)) return NULL;
    r->lowest = (float)kiln_dtype_lowest(term.dtype);
    r->highest = (float)kiln_dtype_highest(term.dtype);
    r->floor = -INFINITY;
    const kiln_term *x = quantize->arguments[0], *residual = NULL;
    peel(&x, KILN_MAX, &r->floor);
    for (int side = 0; side < 2 && !residual && is_binary(x, KILN_ADD); side++)
        if (is_scaled_sums(x->arguments[side], term.arguments)) residual = x->arguments[!side];
    if (!residual && !is_scaled_sums(x, term.arguments)) return NULL;
    if (residual &&
        kiln_term_is_uniform(residual, KILN_OP_DEQUANTIZE, &r->residual_scale, &r->residual_zero))
        residual = residual->arguments[0];
    term.arguments[3] = residual;
    term.function = m->isa->conversion->requantize(residual ? residual->dtype : 0);
    return fused(m, term);
}

const kiln_term *kiln_term_fuse(kiln_cpu_maker *m, const kiln_term *term) {
    static const kiln_term *(*const forms[])(kiln_cpu_maker *, const kiln_term *) = {
        as_ramp,          as_gate, as_leaky, as_blend, as_centered, as_affine, as_rectified_affine,
        as_requantization};
    for (size_t i = 0; i < KILN_COUNT(forms); i++) {
        const kiln_term *shorter = forms[i](m, term);
        if (shorter) return shorter;
    }
    return term;
}
