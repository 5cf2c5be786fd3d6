/* Matmul and convolution as one dot product for each result, over FP32 or bytes. */
#include "cpu/plain.h"

#include <string.h>

enum { PARTIAL_SUMS = 16 };

bool kiln_cpu_has_plain_product(const kiln_node *node) {
    if (node->op != KILN_OP_MATMUL && node->op != KILN_OP_CONV) return false;
    kiln_dtype dtype = node->in[0]->dtype;
    if (dtype == KILN_INT8 || dtype == KILN_UINT8) return node->in[1]->dtype == KILN_INT8;
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16;
}

kiln_dim kiln_cpu_product_depth(const kiln_node *node) {
    const kiln_shape *w = &node->in[1]->shape;
    if (node->op == KILN_OP_MATMUL) return w->dim[w->rank - 2];
    return kiln_shape_product(kiln_dims_of(w->dim[0]), w, 1, w->rank);
}

static float dot_floats(const float *a, const float *b, int64_t count) {
    float partial[PARTIAL_SUMS] = {0}, sum = 0;
    int64_t i = 0;
    for (; i + PARTIAL_SUMS <= count; i += PARTIAL_SUMS)
        for (int j = 0; j < PARTIAL_SUMS; j++) partial[j] += a[i + j] * b[i + j];
    for (int j = 0; i && j < PARTIAL_SUMS; j++) sum += partial[j];
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static int32_t dot_bytes(const int16_t *a, const uint8_t *b, bool is_signed, int64_t count) {
    uint32_t partial[PARTIAL_SUMS] = {0}, sum = 0;
    int16_t sign = is_signed ? 128 : 0;
    int64_t i = 0;
    for (; i + PARTIAL_SUMS <= count; i += PARTIAL_SUMS)
        for (int j = 0; j < PARTIAL_SUMS; j++)
            partial[j] += (uint32_t)(a[i + j] * (int16_t)((b[i + j] ^ sign) - sign));
    for (int j = 0; i && j < PARTIAL_SUMS; j++) sum += partial[j];
    for (; i < count; i++) sum += (uint32_t)(a[i] * ((b[i] ^ sign) - sign));
    return (int32_t)sum;
}

/* out[at] = `row` times the `count` elements of `other` from `first` on. */
static void dot(kiln_tensor *out, int64_t at, const void *row, const kiln_tensor *other,
                int64_t first, int64_t count) {
    if (other->dtype != KILN_FLOAT32)
        ((int32_t *)out->data)[at] =
            dot_bytes(row, (const uint8_t *)other->data + first, other->dtype == KILN_INT8, count);
    else
        ((float *)out->data)[at] = dot_floats(row, (const float *)other->data + first, count);
}

/* row[to] = x[from], or zero if `from` is negative. */
static void fetch(void *row, int64_t to, const kiln_tensor *x, int64_t from) {
    if (x->dtype == KILN_INT8)
        ((int16_t *)row)[to] = (int16_t)(from < 0 ? 0 : ((const int8_t *)x->data)[from]);
    else if (x->dtype == KILN_UINT8)
        ((int16_t *)row)[to] = (int16_t)(from < 0 ? 0 : ((const uint8_t *)x->data)[from]);
    else
        ((float *)row)[to] = from < 0 ? 0 : ((const float *)x->data)[from];
}

static int64_t operand_batch(const kiln_tensor *operand, const kiln_tensor *out, int64_t batch) {
    int64_t index = 0, stride = 1;
    for (int axis = out->rank - 3; axis >= 0; axis--) {
        if (operand->shape[axis] > 1) index += batch % out->shape[axis] * stride;
        batch /= out->shape[axis];
        stride *= operand->shape[axis];
    }
    return index;
}

static void matmul(const kiln_tensor *a, const kiln_tensor *b, kiln_tensor *out, void *column) {
    int64_t rows = out->shape[out->rank - 2], columns = out->shape[out->rank - 1];
    int64_t depth = a->shape[a->rank - 1], batches = 1;
    for (int axis = 0; axis < out->rank - 2; axis++) batches *= out->shape[axis];
    for (int64_t batch = 0; batch < batches; batch++) {
        int64_t a_first = operand_batch(a, out, batch) * rows * depth;
        int64_t b_first = operand_batch(b, out, batch) * depth * columns;
        for (int64_t n = 0; n < columns; n++) {
            for (int64_t k = 0; k < depth; k++) fetch(column, k, b, b_first + k * columns + n);
            for (int64_t m = 0; m < rows; m++)
                dot(out, (batch * rows + m) * columns + n, column, a, a_first + m * depth, depth);
        }
    }
}

/* Where in one channel of the input each tap of an output position lies; -1 in the padding. */
static void locate_taps(const kiln_window *window, const int64_t *pad, const kiln_tensor *x,
                        const kiln_tensor *out, int64_t position, int64_t taps, int32_t *places) {
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t place = 0, stride = 1, tap_rest = tap, rest = position;
        for (int axis = window->rank - 1; axis >= 0 && place >= 0; axis--) {
            int64_t at = rest % out->shape[2 + axis] * window->stride[axis] - pad[axis] +
                         tap_rest % window->size[axis] * window->dilation[axis];
            place = at < 0 || at >= x->shape[2 + axis] ? -1 : place + at * stride;
            rest /= out->shape[2 + axis];
            tap_rest /= window->size[axis];
            stride *= x->shape[2 + axis];
        }
        places[tap] = (int32_t)place;
    }
}

static void convolve(const kiln_conv_attrs *conv, const int64_t *symbols, const kiln_tensor *x,
                     const kiln_tensor *w, kiln_tensor *out, void *patch) {
    int64_t pad[3], taps = 1, in_area = 1, out_area = 1;
    for (int axis = 0; axis < conv->window.rank; axis++) {
        pad[axis] = kiln_dim_eval(conv->window.pad[axis], symbols);
        taps *= conv->window.size[axis];
        in_area *= x->shape[2 + axis];
        out_area *= out->shape[2 + axis];
    }
    int64_t channels = w->shape[1], filters = w->shape[0] / conv->groups, depth = channels * taps;
    int32_t *places = (int32_t *)patch + depth;
    for (int64_t position = 0; position < out_area; position++) {
        if (depth) locate_taps(&conv->window, pad, x, out, position, taps, places);
        for (int64_t slab = 0; slab < x->shape[0] * conv->groups; slab++) {
            for (int64_t c = 0; c < channels; c++)
                for (int64_t tap = 0; tap < taps; tap++)
                    fetch(patch, c * taps + tap, x,
                          places[tap] < 0 ? -1 : (slab * channels + c) * in_area + places[tap]);
            for (int64_t f = 0; f < filters; f++)
                dot(out, (slab * filters + f) * out_area + position, patch, w,
                    (slab % conv->groups * filters + f) * depth, depth);
        }
    }
}

void kiln_cpu_plain_product(const kiln_node *node, const int64_t *symbols, const kiln_tensor *in,
                            kiln_tensor *out, void *row) {
    if (node->op == KILN_OP_MATMUL)
        matmul(&in[0], &in[1], out, row);
    else
        convolve(&node->attrs.conv, symbols, &in[0], &in[1], out, row);
}
