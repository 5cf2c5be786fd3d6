/* Fourier transforms, as products with a matrix that folds to a constant, and their windows. */
#include "lower/operators/operators.h"

typedef struct {
    kiln_dim length;
    bool inverse, onesided;
    kiln_value *window; /* may be NULL */
} transform;

/* [samples, parts in, frequencies, parts out], where a part is real or imaginary. Angles are
 * reduced in integers, in units of 1 / (4 * length) of a turn, so that zeros come out exact. */
static kiln_value *fourier_matrix(kiln_builder *b, const transform *t, const kiln_shape *shape) {
    kiln_value *index[4];
    for (int axis = 0; axis < 4; axis++)
        index[axis] = kiln_iota_along(b, KILN_INT64, shape->dim[axis], axis, 4);
    kiln_value *angle = mul_k(b, mul(b, index[0], index[2]), t->inverse ? 4 : -4);
    angle = add(b, angle, kiln_with_size(b, KILN_MUL, sub(b, index[1], index[3]), t->length));
    angle = kiln_with_size(b, KILN_MOD, angle, kiln_dim_times(t->length, 4));
    angle =
        kiln_unary(b, KILN_ABS, kiln_with_size(b, KILN_SUB, angle, kiln_dim_times(t->length, 2)));
    angle = kiln_cast(b, kiln_with_size(b, KILN_SUB, angle, t->length), KILN_FLOAT64);
    kiln_value *matrix =
        kiln_unary(b, KILN_SIN, mul_k(b, kiln_with_size(b, KILN_DIV, angle, t->length), M_PI_2));
    if (t->inverse) matrix = kiln_with_size(b, KILN_DIV, matrix, t->length);
    if (t->inverse && t->onesided) {
        kiln_value *has_no_mirror =
            equal_k(b, kiln_with_size(b, KILN_MOD, mul_k(b, index[0], 2), t->length), 0);
        matrix = kiln_select(b, has_no_mirror, matrix, mul_k(b, matrix, 2));
    }
    return t->window ? mul(b, matrix, kiln_along(b, kiln_cast(b, t->window, KILN_FLOAT64), 0, 4))
                     : matrix;
}

/* Along the last axis but one of x[..., samples, parts]. */
static kiln_value *fourier(kiln_builder *b, const transform *t, kiln_value *x) {
    int axis = x->shape.rank - 2;
    bool to_real = t->inverse && t->onesided;
    kiln_dim half = kiln_dim_plus(kiln_dim_floor_div(t->length, 2), 1);
    kiln_require_at_most(b, size_of(x, -1), kiln_size(b, 2),
                         "the last axis must hold a real or a complex number");
    x = kiln_slice(b, x, axis, kiln_size(b, 0),
                   kiln_dim_min(size_of(x, axis), to_real ? half : t->length), 1);
    kiln_shape result = x->shape;
    result.dim[axis] = t->onesided && !to_real ? half : t->length;
    result.dim[axis + 1] = kiln_size(b, to_real ? 1 : 2);
    kiln_value *matrix = fourier_matrix(
        b, t, SHAPE(size_of(x, axis), size_of(x, -1), result.dim[axis], result.dim[axis + 1]));
    matrix = kiln_reshape(b, kiln_cast(b, matrix, x->dtype),
                          SHAPE(size_between(b, matrix, 0, 2), size_between(b, matrix, 2, 4)));
    kiln_value *rows = kiln_reshape(b, x, SHAPE(size_between(b, x, 0, axis), size_of(matrix, 0)));
    return kiln_reshape(b, kiln_matmul(b, rows, matrix), &result);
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
    for (int k = 1; k < 3; k++)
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
