/* Fourier transforms and their windows. */
#include "lower/operators/operators.h"

typedef struct {
    kiln_dim length;
    bool inverse, onesided;
    kiln_value *window; /* may be NULL */
} transform;

typedef struct {
    kiln_value *re, *im; /* [rows, points]; `im` is NULL for a real signal */
} complex_rows;

static complex_rows product(kiln_builder *b, complex_rows x, complex_rows y) {
    complex_rows z = {mul(b, x.re, y.re)};
    z.im = mul(b, x.re, y.im);
    if (!x.im) return z;
    z.re = sub(b, z.re, mul(b, x.im, y.im));
    z.im = add(b, z.im, mul(b, x.im, y.re));
    return z;
}

static complex_rows conjugate(kiln_builder *b, complex_rows x) {
    if (x.im) x.im = kiln_unary(b, KILN_NEG, x.im);
    return x;
}

static complex_rows scaled(kiln_builder *b, complex_rows x, kiln_value *factor) {
    x.re = mul(b, x.re, factor);
    if (x.im) x.im = mul(b, x.im, factor);
    return x;
}

static kiln_value *one_over(kiln_builder *b, kiln_dtype dtype, kiln_dim size) {
    return reciprocal(b, kiln_size_value(b, dtype, size));
}

/* Cropped, or padded with zeros. */
static complex_rows with_length(kiln_builder *b, complex_rows x, kiln_dim length) {
    kiln_dim zero = kiln_size(b, 0), kept = kiln_dim_min(size_of(x.re, 1), length);
    x.re = kiln_pad_axis(b, kiln_slice(b, x.re, 1, zero, kept, 1), 1, zero, length, 0);
    if (x.im) x.im = kiln_pad_axis(b, kiln_slice(b, x.im, 1, zero, kept, 1), 1, zero, length, 0);
    return x;
}

static complex_rows fft(kiln_builder *b, complex_rows x) {
    kiln_value *out[2];
    kiln_add_node(b, KILN_OP_FFT, NULL, (kiln_value *[]){x.re, x.im}, x.im ? 2 : 1, out);
    return (complex_rows){out[0], out[1]};
}

/* The primitive's cost for each point is the sum of the length's prime factors. */
static bool has_small_factors(kiln_dim length) {
    enum { LARGEST_FACTOR = 61 };
    if (!kiln_dim_is_constant(length)) return false;
    int64_t rest = kiln_dim_usual(length);
    for (int factor = 2; factor <= LARGEST_FACTOR; factor++)
        while (rest > 1 && rest % factor == 0) rest /= factor;
    return rest <= 1;
}

static kiln_dim next_power_of_two(kiln_builder *b, kiln_dim size) {
    kiln_dim sum = kiln_size(b, 1);
    for (int64_t bit = 1; bit < KILN_LARGEST_SIZE; bit *= 2)
        sum = kiln_dim_add(sum, kiln_dim_times(kiln_dim_less(kiln_size(b, bit), size), bit));
    return kiln_dim_max(sum, size);
}

/* exp(-i pi n^2 / length) for int64 n[1,N]. The angle is reduced in integers, where it is exact. */
static complex_rows chirp(kiln_builder *b, kiln_dtype dtype, kiln_value *n, kiln_dim length) {
    kiln_value *steps = kiln_with_size(b, KILN_ADD, mul(b, n, n), length);
    steps = kiln_with_size(b, KILN_MOD, steps, kiln_dim_times(length, 2));
    steps = kiln_cast(b, kiln_with_size(b, KILN_SUB, steps, length),
                      kiln_dim_is_constant(length) ? KILN_FLOAT64 : dtype);
    kiln_value *angle = mul_k(b, kiln_with_size(b, KILN_DIV, steps, length), -M_PI);
    kiln_value *re = kiln_cast(b, kiln_unary(b, KILN_COS, angle), dtype);
    return (complex_rows){re, kiln_cast(b, kiln_unary(b, KILN_SIN, angle), dtype)};
}

/* Bluestein's method: a transform of any length is a convolution with a chirp, which transforms of
 * a longer and handier length can do. */
static complex_rows fft_by_convolution(kiln_builder *b, complex_rows x) {
    kiln_dtype dtype = x.re->dtype;
    kiln_dim length = size_of(x.re, 1), period = kiln_dim_max(length, kiln_size(b, 1));
    kiln_dim padded = next_power_of_two(b, kiln_dim_plus(kiln_dim_times(period, 2), -1));
    kiln_value *n = kiln_iota_along(b, KILN_INT64, padded, 1, 2);
    n = minimum(b, n, sub(b, kiln_size_value(b, KILN_INT64, padded), n));
    complex_rows wave = chirp(b, dtype, n, period), front = with_length(b, wave, length);
    complex_rows filter = fft(b, conjugate(b, wave));
    filter = scaled(b, filter, one_over(b, dtype, padded));
    x = product(b, fft(b, with_length(b, product(b, x, front), padded)), filter);
    x = fft(b, (complex_rows){x.im, x.re}); /* swapping the parts runs it backwards */
    return product(b, with_length(b, (complex_rows){x.im, x.re}, length), front);
}

/* Which of the first `count` frequencies differ from their mirror images: all but 0 and the
 * highest. */
static kiln_value *has_mirror(kiln_builder *b, kiln_dim count, kiln_dim length) {
    kiln_value *twice = mul_k(b, kiln_iota(b, KILN_INT64, count), 2);
    kiln_value *is_first = equal_k(b, twice, 0);
    return negation(
        b, kiln_binary(b, KILN_OR, is_first, kiln_with_size(b, KILN_EQUAL, twice, length)));
}

/* Of x[..., samples, parts], where there may be one part or two. */
static complex_rows split_parts(kiln_builder *b, kiln_value *x) {
    kiln_dim parts = size_of(x, -1), two = kiln_size(b, 2);
    kiln_require_at_most(b, kiln_size(b, 1), parts, "the last axis must not be empty");
    kiln_require_at_most(b, parts, two, "the last axis must hold a real or a complex number");
    x = kiln_reshape(b, widened(b, x),
                     SHAPE(size_between(b, x, 0, x->shape.rank - 2), size_of(x, -2), parts));
    if (kiln_dim_is(parts, 1)) return (complex_rows){pick(b, x, 2, 0)};
    x = kiln_pad_axis(b, x, 2, kiln_size(b, 0), two, 0);
    kiln_value *re = pick(b, x, 2, 0);
    return (complex_rows){re, pick(b, x, 2, 1)};
}

/* Along the last axis but one of x[..., samples, parts]. */
static kiln_value *fourier(kiln_builder *b, const transform *t, kiln_value *x) {
    bool to_real = t->inverse && t->onesided;
    kiln_dim half = kiln_dim_plus(kiln_dim_floor_div(t->length, 2), 1);
    complex_rows z = split_parts(b, x);
    kiln_dtype dtype = z.re->dtype;
    bool from_real = !z.im;
    if (t->window) z = scaled(b, z, kiln_cast(b, flatten(b, t->window), dtype));
    if (to_real) {
        z = with_length(b, z, half);
        z = scaled(b, z, add_k(b, kiln_cast(b, has_mirror(b, half, t->length), dtype), 1));
    }
    z = with_length(b, t->inverse ? conjugate(b, z) : z, t->length);
    z = has_small_factors(t->length) ? fft(b, z) : fft_by_convolution(b, z);
    if (t->inverse) {
        z = conjugate(b, z);
        z = scaled(b, z, one_over(b, dtype, t->length));
    } else if (t->onesided) {
        z = with_length(b, z, half);
    }
    /* Where a real signal's spectrum is real, noise would flip the phase between pi and -pi. */
    if (from_real) z.im = select_k(b, has_mirror(b, size_of(z.im, 1), t->length), z.im, 0);
    kiln_value *y = kiln_unsqueeze(b, z.re, 2);
    if (!to_real) y = kiln_join(b, y, kiln_unsqueeze(b, z.im, 2), 2);
    kiln_shape result = x->shape;
    result.dim[result.rank - 2] = size_of(y, 1);
    result.dim[result.rank - 1] = size_of(y, 2);
    return kiln_cast(b, kiln_reshape(b, y, &result), x->dtype);
}

static kiln_value *lower_dft(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK),
               *given_axis = kiln_attribute_or_input(c, "axis", 2);
    int rank = x->shape.rank, axis = kiln_checked_axis(c,
                                                       given_axis ? kiln_fixed_int(c, given_axis)
                                                       : c->opset < 20 ? 1
                                                                       : -2,
                                                       rank);
    if (axis == rank - 1) kiln_invalid(c, "its axis cannot be the last, which holds the parts");
    kiln_assume_not_empty(c, size_of(x, axis));
    transform t = {size_of(x, axis), kiln_int_attribute(c, "inverse", 0),
                   kiln_int_attribute(c, "onesided", 0)};
    if (t.inverse && t.onesided) t.length = kiln_dim_times(kiln_dim_plus(t.length, -1), 2);
    if (kiln_optional_input(c, 1)) t.length = kiln_size_in(c, kiln_input(c, 1), 1);
    return kiln_move_axis(b, fourier(b, &t, kiln_move_axis(b, x, axis, rank - 2)), rank - 2, axis);
}

static kiln_value *lower_stft(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, 3);
    if (x->shape.rank == 2) x = kiln_unsqueeze(b, x, 2);
    transform t = {size_of(x, 1), false, kiln_int_attribute(c, "onesided", 1),
                   kiln_optional_input(c, 2)};
    if (t.window)
        t.length = kiln_element_count(b, t.window);
    else if (kiln_optional_input(c, 3))
        t.length = kiln_size_in(c, kiln_input(c, 3), 1);
    kiln_require_at_most(b, t.length, size_of(x, 1), "the signal must be as long as one frame");
    kiln_dim step = kiln_size_in(c, kiln_input(c, 1), 1);
    kiln_dim frames = kiln_dim_plus(kiln_dim_div(kiln_dim_sub(size_of(x, 1), t.length), step), 1);
    kiln_value *starts =
        kiln_with_size(b, KILN_MUL, kiln_iota_along(b, KILN_INT32, frames, 0, 2), step);
    return fourier(b, &t, kiln_gather(b, x, add(b, starts, kiln_iota(b, KILN_INT32, t.length)), 1));
}

enum { HANN, HAMMING, BLACKMAN };

static kiln_value *lower_window(kiln_call *c) {
    double alpha = c->opset < 29 ? 25.0 / 46 : kiln_float_attribute(c, "alpha", 0.54F),
           beta = c->opset < 29 ? 21.0 / 46 : kiln_float_attribute(c, "beta", 0.46F);
    const double terms[][3] = {
        [HANN] = {0.5, -0.5}, [HAMMING] = {alpha, -beta}, [BLACKMAN] = {0.42, -0.5, 0.08}};
    kiln_builder *b = c->b;
    kiln_dim size = kiln_size_in(c, kiln_input(c, 0), 0),
             period = kiln_dim_plus(size, -!kiln_int_attribute(c, "periodic", 1));
    kiln_value *angle =
        kiln_with_size(b, KILN_DIV, mul_k(b, kiln_iota(b, KILN_FLOAT64, size), 2 * M_PI), period);
    kiln_value *window = kiln_scalar(b, KILN_FLOAT64, terms[c->variant][0]);
    for (int k = 2; k > 0; k--) /* in this order Blackman's ends are 0, not just below it */
        window = add(b, window,
                     mul_k(b, kiln_unary(b, KILN_COS, mul_k(b, angle, k)), terms[c->variant][k]));
    return kiln_cast(b, window, kiln_dtype_attribute(c, "output_datatype", KILN_FLOAT32));
}

static kiln_value *as_double(kiln_call *c, size_t index) {
    return kiln_cast(c->b, as_scalar(c->b, kiln_input(c, index)), KILN_FLOAT64);
}

/* The mel scale, up to a factor that cancels. */
static kiln_value *mel_of(kiln_builder *b, kiln_value *hertz) {
    return kiln_unary(b, KILN_LOG, add_k(b, divide_k(b, hertz, 700), 1));
}

static kiln_value *lower_mel_weight_matrix(kiln_call *c) {
    enum { BANDS, LENGTH, RATE, LOWEST, HIGHEST };
    kiln_builder *b = c->b;
    kiln_dim bands = kiln_size_in(c, kiln_input(c, BANDS), 0),
             length = kiln_size_in(c, kiln_input(c, LENGTH), 0),
             edge_count = kiln_dim_plus(bands, 2);
    kiln_value *low = mel_of(b, as_double(c, LOWEST));
    kiln_value *step =
        kiln_with_size(b, KILN_DIV, sub(b, mel_of(b, as_double(c, HIGHEST)), low), edge_count);
    kiln_value *hertz =
        mul_k(b,
              sub_k(b,
                    kiln_unary(b, KILN_EXP,
                               add(b, mul(b, kiln_iota(b, KILN_FLOAT64, edge_count), step), low)),
                    1),
              700);
    kiln_value *edges = kiln_with_size(b, KILN_MUL, hertz, kiln_dim_plus(length, 1)), *edge[3];
    edges = kiln_unary(b, KILN_FLOOR, divide(b, edges, as_double(c, RATE)));
    for (int i = 0; i < 3; i++) edge[i] = kiln_slice(b, edges, 0, kiln_size(b, i), bands, 1);
    kiln_value *bin =
        kiln_iota_along(b, KILN_FLOAT64, kiln_dim_plus(kiln_dim_floor_div(length, 2), 1), 0, 2);
    kiln_value *below = less(b, bin, edge[1]),
               *distance = kiln_unary(b, KILN_ABS, sub(b, bin, edge[1]));
    kiln_value *side =
        kiln_unary(b, KILN_ABS, sub(b, kiln_select(b, below, edge[0], edge[2]), edge[1]));
    kiln_value *weights = kiln_linear_weight(b, divide(b, distance, maximum_k(b, side, 1)));
    return kiln_cast(b, weights, kiln_dtype_attribute(c, "output_datatype", KILN_FLOAT32));
}

const kiln_operator kiln_signal_operators[] = {
    {"BlackmanWindow", lower_window, BLACKMAN},
    {"DFT", lower_dft},
    {"HammingWindow", lower_window, HAMMING},
    {"HannWindow", lower_window, HANN},
    {"MelWeightMatrix", lower_mel_weight_matrix},
    {"STFT", lower_stft},
    {0},
};
