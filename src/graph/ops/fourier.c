/* The discrete Fourier transform. */
#include "graph/ops/elements.h"

#include <math.h>

typedef struct {
    double re, im;
} phasor;

static void infer_fft(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_rank(b, node->in[0], 2, "the signal");
    kiln_demand_float(b, node->in[0], "a Fourier transform");
    if (node->in_count > 1) {
        kiln_demand_same_dtype(b, node->in[0], node->in[1]);
        node->in[1] = kiln_conform(b, node->in[1], &out->shape, "the imaginary part");
    }
    out[1] = out[0];
}

/* One pass of Stockham's method: joins transforms of `span` points into ones of `radix` times as
 * many. */
static void join(const phasor *from, phasor *to, const phasor *roots, int64_t length, int64_t span,
                 int64_t radix) {
    int64_t joined = span * radix, apart = length / radix;
    for (int64_t i = 0; i < length; i++) {
        const phasor *x = from + i / joined * span + i % span;
        phasor w = roots[i % joined * (length / joined)], sum = x[(radix - 1) * apart];
        for (int64_t t = radix - 1; t-- > 0;)
            sum = (phasor){sum.re * w.re - sum.im * w.im + x[t * apart].re,
                           sum.re * w.im + sum.im * w.re + x[t * apart].im};
        to[i] = sum;
    }
}

static void evaluate_fft(const kiln_evaluation *e) {
    int64_t length = e->in->shape[1];
    phasor *roots = KILN_NEW(e->arena, phasor, length);
    phasor *row[2] = {KILN_NEW(e->arena, phasor, length), KILN_NEW(e->arena, phasor, length)};
    for (int64_t i = 0; i < length; i++) {
        double angle = -2 * M_PI * (double)i / (double)length;
        roots[i] = (phasor){cos(angle), sin(angle)};
        if (4 * i % length == 0) roots[i] = (phasor){round(roots[i].re), round(roots[i].im)};
    }
    for (int64_t first = 0; first < e->in->shape[0] * length; first += length) {
        int side = 0;
        for (int64_t i = 0; i < length; i++)
            row[0][i] = (phasor){kiln_number_load(e->in, first + i).real,
                                 e->in_count > 1 ? kiln_number_load(e->in + 1, first + i).real : 0};
        for (int64_t span = 1, radix = 2; span < length; span *= radix, side = !side) {
            while (length / span % radix) radix++;
            join(row[side], row[!side], roots, length, span, radix);
        }
        for (int64_t i = 0; i < length; i++) {
            kiln_number_store(e->out, first + i, (kiln_number){.real = row[side][i].re});
            kiln_number_store(e->out + 1, first + i, (kiln_number){.real = row[side][i].im});
        }
    }
}

/* The sum of the length's prime factors. */
static int64_t fft_cost(const kiln_node *node) {
    int64_t rest = kiln_dim_usual(node->in[0]->shape.dim[1]), sum = 0;
    for (int64_t factor = 2; factor * factor <= rest; factor++)
        for (; rest % factor == 0; rest /= factor) sum += factor;
    return sum + rest;
}

const kiln_primitive kiln_primitive_fft = {1, 2, 2, NULL, infer_fft, evaluate_fft, NULL, fft_cost};
