/* The geometry that convolutions and pools share. */
#include "lower/operators/operators.h"

enum { LARGEST_EXTENT = 1 << 24 };

static int64_t entry(kiln_call *c, const char *name, size_t count, size_t index, int64_t lowest) {
    kiln_ints list = kiln_ints_attribute(c, name);
    if (!list.count) return lowest;
    if (list.count != count)
        kiln_invalid(c, "attribute \"%s\" has %zu values, but needs %zu", name, list.count, count);
    if (list.items[index] < lowest || list.items[index] > LARGEST_EXTENT)
        kiln_invalid(c, "attribute \"%s\" cannot be %lld", name, (long long)list.items[index]);
    return list.items[index];
}

kiln_padded_window kiln_window_attributes(kiln_call *c, kiln_ints kernel) {
    size_t rank = kernel.count;
    if (rank < 1 || rank > 3)
        kiln_unsupported(c, "its window has %zu axes, and 1 to 3 are supported", rank);
    kiln_padded_window padded = {.window.rank = (int)rank};
    kiln_window *window = &padded.window;
    for (size_t i = 0; i < rank; i++) {
        if (kernel.items[i] < 1 || kernel.items[i] > LARGEST_EXTENT)
            kiln_invalid(c, "its window cannot have the size %lld", (long long)kernel.items[i]);
        window->size[i] = kernel.items[i];
        window->stride[i] = entry(c, "strides", rank, i, 1);
        window->dilation[i] = entry(c, "dilations", rank, i, 1);
        window->pad[i] = kiln_size(c->b, entry(c, "pads", 2 * rank, i, 0));
        padded.pad_after[i] = kiln_size(c->b, entry(c, "pads", 2 * rank, rank + i, 0));
    }
    return padded;
}

static int64_t extent_of(const kiln_window *window, int i) {
    return (window->size[i] - 1) * window->dilation[i] + 1;
}

static void pad_to_keep_size(kiln_builder *b, kiln_padded_window *padded, int i, kiln_dim size,
                             bool extra_first) {
    kiln_window *window = &padded->window;
    window->out[i] = kiln_dim_ceil_div(size, window->stride[i]);
    kiln_dim reach = kiln_dim_plus(
        kiln_dim_times(kiln_dim_plus(window->out[i], -1), window->stride[i]), extent_of(window, i));
    kiln_dim total = kiln_dim_max(kiln_dim_sub(reach, size), kiln_size(b, 0));
    window->pad[i] = kiln_dim_floor_div(kiln_dim_plus(total, extra_first), 2);
    padded->pad_after[i] = kiln_dim_sub(total, window->pad[i]);
}

/* Rounding up adds no window that starts past the input. */
static void count_windows(kiln_padded_window *padded, int i, kiln_dim size, bool round_up) {
    kiln_window *window = &padded->window;
    int64_t stride = window->stride[i], slack = round_up ? stride - 1 : 0;
    int64_t overhang = kiln_dim_usual(padded->pad_after[i]) + slack - extent_of(window, i);
    kiln_dim end = kiln_dim_add(size, window->pad[i]);
    if (round_up && overhang >= 0) overhang = -1;
    window->out[i] = kiln_dim_plus(kiln_dim_floor_div(kiln_dim_plus(end, overhang), stride), 1);
}

kiln_padded_window kiln_window_of(kiln_call *c, const kiln_dim *sizes, kiln_ints kernel) {
    enum { NOTSET, VALID, SAME_UPPER, SAME_LOWER };
    kiln_padded_window padded = kiln_window_attributes(c, kernel);
    int mode = kiln_choice_attribute(c, "auto_pad", "NOTSET|VALID|SAME_UPPER|SAME_LOWER");
    for (int i = 0; i < padded.window.rank; i++) {
        kiln_assume_not_empty(c, sizes[i]);
        if (mode == VALID) padded.window.pad[i] = padded.pad_after[i] = kiln_size(c->b, 0);
        if (mode >= SAME_UPPER)
            pad_to_keep_size(c->b, &padded, i, sizes[i], mode == SAME_LOWER);
        else
            count_windows(&padded, i, sizes[i], kiln_int_attribute(c, "ceil_mode", 0));
        kiln_require_at_most(c->b, kiln_size(c->b, 1), padded.window.out[i],
                             "the input is too small for one window");
    }
    return padded;
}

kiln_ints kiln_kernel_of(kiln_call *c, const kiln_value *w) {
    int64_t *sizes = KILN_NEW(c->arena, int64_t, KILN_MAX_RANK);
    for (int axis = 2; axis < w->shape.rank; axis++)
        sizes[axis - 2] = kiln_fixed_size(c, size_of(w, axis), "the kernel's size");
    return (kiln_ints){(size_t)w->shape.rank - 2, sizes};
}

kiln_value *kiln_window_positions(kiln_builder *b, const kiln_window *window,
                                  const kiln_dim *sizes) {
    int rank = window->rank;
    kiln_value *flat = kiln_scalar(b, KILN_INT64, 0), *inside = kiln_scalar(b, KILN_BOOL, 1);
    kiln_dim count = kiln_size(b, 1);
    for (int i = 0; i < rank; i++) {
        kiln_value *start = kiln_iota_along(b, KILN_INT64, window->out[i], i, 2 * rank);
        start =
            kiln_with_size(b, KILN_SUB, mul_k(b, start, (double)window->stride[i]), window->pad[i]);
        kiln_value *tap =
            kiln_iota_along(b, KILN_INT64, kiln_size(b, window->size[i]), rank + i, 2 * rank);
        kiln_value *index = add(b, start, mul_k(b, tap, (double)window->dilation[i]));
        inside = both(b, inside, kiln_is_inside(b, index, sizes[i]));
        flat = add(b, kiln_with_size(b, KILN_MUL, flat, sizes[i]), index);
        count = kiln_dim_mul(count, sizes[i]);
    }
    flat = kiln_select(b, inside, flat, kiln_size_value(b, KILN_INT64, count));
    return kiln_reshape(
        b, flat, SHAPE(size_between(b, flat, 0, rank), size_between(b, flat, rank, 2 * rank)));
}
