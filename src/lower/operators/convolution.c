/* Convolutions, plain and transposed. */
#include "lower/operators/operators.h"

#include "base/numbers.h"

static kiln_value *add_bias(kiln_builder *b, kiln_value *y, kiln_value *bias) {
    return bias ? add(b, y, kiln_along(b, bias, 1, y->shape.rank)) : y;
}

static void check_ranks(kiln_call *c, const kiln_value *x, const kiln_value *w) {
    if (x->shape.rank < 3 || w->shape.rank != x->shape.rank)
        kiln_invalid(
            c,
            "its input has %d axes and its weights %d; they need the same number, and at least 3",
            x->shape.rank, w->shape.rank);
    kiln_assume_not_empty(c, size_of(x, 0));
}

kiln_value *kiln_convolve(kiln_call *c, kiln_value *x, kiln_value *w, kiln_value *bias) {
    check_ranks(c, x, w);
    kiln_conv_attrs attrs = {kiln_window_of(c, x->shape.dim + 2, kiln_kernel_of(c, w)).window,
                             kiln_count_attribute(c, "group", 1)};
    return add_bias(c->b, kiln_conv(c->b, x, w, &attrs), bias);
}

static kiln_value *lower_conv(kiln_call *c) {
    return kiln_convolve(c, kiln_input(c, 0), kiln_input(c, 1), kiln_optional_input(c, 2));
}

/* In the result, `pad` is what is cropped from the front of the full output, and `out` is kept. */
static kiln_window transposed_window(kiln_call *c, const kiln_value *x, const kiln_value *w) {
    enum { NOTSET, VALID, SAME_UPPER, SAME_LOWER };
    kiln_padded_window padded = kiln_window_attributes(c, kiln_kernel_of(c, w));
    kiln_window window = padded.window;
    int mode = kiln_choice_attribute(c, "auto_pad", "NOTSET|VALID|SAME_UPPER|SAME_LOWER");
    kiln_ints extra = kiln_ints_attribute(c, "output_padding"),
              wanted = kiln_ints_attribute(c, "output_shape");
    size_t rank = (size_t)window.rank;
    if ((extra.count && extra.count != rank) || (wanted.count && wanted.count < rank))
        kiln_invalid(c, "output_padding and output_shape need a value for each spatial axis");
    for (size_t i = 0; i < rank; i++) {
        kiln_dim size = size_of(x, 2 + (int)i);
        kiln_assume_not_empty(c, size);
        kiln_dim full = kiln_dim_plus(kiln_dim_times(kiln_dim_plus(size, -1), window.stride[i]),
                                      (window.size[i] - 1) * window.dilation[i] + 1);
        if (extra.count) full = kiln_dim_plus(full, extra.items[i]);
        if (!wanted.count && mode < SAME_UPPER) {
            window.out[i] = kiln_dim_sub(full, kiln_dim_add(window.pad[i], padded.pad_after[i]));
            continue;
        }
        window.out[i] = wanted.count ? kiln_size(c->b, wanted.items[wanted.count - rank + i])
                                     : kiln_dim_times(size, window.stride[i]);
        kiln_dim total = kiln_dim_max(kiln_dim_sub(full, window.out[i]), kiln_size(c->b, 0));
        window.pad[i] = kiln_dim_floor_div(kiln_dim_plus(total, mode != SAME_UPPER), 2);
    }
    return window;
}

/* Output q * stride + phase of a transposed convolution is an ordinary convolution at q, with the
 * taps that fall on that phase. Phases that have the same taps run as one convolution, and all are
 * then interleaved. */
typedef struct {
    kiln_window transposed, plain;
    kiln_dim skipped[3]; /* outputs to drop from the front after interleaving */
    int64_t phase_count, groups;
} phases;

static phases split_into_phases(kiln_call *c, const kiln_value *x, const kiln_value *w) {
    enum { MOST_TAPS = 1 << 22 };
    phases p = {transposed_window(c, x, w), .phase_count = 1,
                .groups = kiln_count_attribute(c, "group", 1)};
    const kiln_window *t = &p.transposed;
    int64_t all_taps = 1;
    p.plain.rank = t->rank;
    for (int i = 0; i < t->rank; i++) {
        int64_t taps = (t->size[i] - 1) * t->dilation[i] / t->stride[i] + 1;
        kiln_dim first =
            kiln_dim_min(kiln_dim_floor_div(t->pad[i], t->stride[i]), kiln_size(c->b, taps - 1));
        p.skipped[i] = kiln_dim_sub(t->pad[i], kiln_dim_times(first, t->stride[i]));
        p.plain.size[i] = taps;
        p.plain.stride[i] = p.plain.dilation[i] = 1;
        p.plain.pad[i] = kiln_dim_sub(kiln_size(c->b, taps - 1), first);
        p.plain.out[i] = kiln_dim_ceil_div(kiln_dim_add(p.skipped[i], t->out[i]), t->stride[i]);
        all_taps = kiln_checked_mul(all_taps, taps * t->stride[i]);
        if (all_taps > MOST_TAPS)
            kiln_unsupported(c, "its kernel spans more than the limit of %d positions", MOST_TAPS);
        p.phase_count *= t->stride[i];
    }
    return p;
}

/* int64 [phases, taps]: the original tap that each one is, or the count of those for none. */
static kiln_value *phase_taps(kiln_builder *b, const phases *p, kiln_dim original_taps) {
    const kiln_window *t = &p->transposed;
    int rank = t->rank;
    kiln_value *flat = kiln_scalar(b, KILN_INT64, 0), *exists = kiln_scalar(b, KILN_BOOL, 1);
    for (int i = 0; i < rank; i++) {
        kiln_value *phase = kiln_iota_along(b, KILN_INT64, kiln_size(b, t->stride[i]), i, 2 * rank);
        kiln_value *tap =
            kiln_iota_along(b, KILN_INT64, kiln_size(b, p->plain.size[i]), rank + i, 2 * rank);
        kiln_value *offset =
            add(b, mul_k(b, kiln_reverse(b, tap, rank + i), (double)t->stride[i]), phase);
        kiln_value *original = divide_k(b, offset, (double)t->dilation[i]);
        exists = both(b, exists, equal_k(b, modulo_k(b, offset, (double)t->dilation[i]), 0));
        exists = both(b, exists, less_k(b, original, (double)t->size[i]));
        flat = add(b, mul_k(b, flat, (double)t->size[i]), original);
    }
    flat = kiln_select(b, exists, flat, kiln_size_value(b, KILN_INT64, original_taps));
    return kiln_reshape(b, flat,
                        SHAPE(kiln_size(b, p->phase_count), size_between(b, flat, rank, 2 * rank)));
}

/* With one group the phase is the outer part of a channel, so that in a channels-last layout each
 * pixel's filters stay together. Several groups must stay outermost. */
static bool phase_is_outer(const phases *p) { return p->groups == 1; }

static kiln_value *phase_weights(kiln_builder *b, const phases *p, kiln_value *w) {
    kiln_dim taps = size_between(b, w, 2, w->shape.rank),
             channels = kiln_dim_floor_div(size_of(w, 0), p->groups);
    w = kiln_reshape(b, w, SHAPE(kiln_size(b, p->groups), channels, size_of(w, 1), taps));
    w = kiln_pad_axis(b, w, 3, kiln_size(b, 0), kiln_dim_plus(taps, 1), 0);
    w = kiln_gather(b, w, phase_taps(b, p, taps), 3);
    w = kiln_transpose(b, w, phase_is_outer(p) ? ORDER(0, 3, 2, 1, 4) : ORDER(0, 2, 3, 1, 4));
    kiln_shape shape = {2 + p->plain.rank, {size_between(b, w, 0, 3), channels}};
    for (int i = 0; i < p->plain.rank; i++) shape.dim[2 + i] = kiln_size(b, p->plain.size[i]);
    return kiln_reshape(b, w, &shape);
}

static kiln_value *phase_bias(kiln_builder *b, const phases *p, kiln_value *bias) {
    kiln_dim filters = kiln_element_count(b, bias), count = kiln_size(b, p->phase_count);
    bias = kiln_along(b, bias, phase_is_outer(p), 2);
    return kiln_broadcast(b, bias,
                          phase_is_outer(p) ? SHAPE(count, filters) : SHAPE(filters, count));
}

static kiln_value *interleave(kiln_builder *b, const phases *p, kiln_value *y) {
    const kiln_window *t = &p->transposed;
    int rank = t->rank, filter_axis = phase_is_outer(p) ? 1 + rank : 1,
        phase_axis = phase_is_outer(p) ? 1 : 2;
    kiln_dim filters = kiln_dim_floor_div(size_of(y, 1), p->phase_count);
    kiln_shape apart = {2 + 2 * rank, {size_of(y, 0)}},
               together = {2 + rank, {size_of(y, 0), filters}};
    int order[KILN_MAX_RANK] = {0, filter_axis};
    apart.dim[filter_axis] = filters;
    for (int i = 0; i < rank; i++) {
        apart.dim[phase_axis + i] = kiln_size(b, t->stride[i]);
        apart.dim[2 + rank + i] = size_of(y, 2 + i);
        order[2 + 2 * i] = 2 + rank + i;
        order[3 + 2 * i] = phase_axis + i;
        together.dim[2 + i] = kiln_dim_times(size_of(y, 2 + i), t->stride[i]);
    }
    y = kiln_reshape(b, kiln_transpose(b, kiln_reshape(b, y, &apart), order), &together);
    for (int i = 0; i < rank; i++) y = kiln_slice(b, y, 2 + i, p->skipped[i], t->out[i], 1);
    return y;
}

/* Which taps of the plain window a phase has along one axis. They are evenly spaced. */
typedef struct {
    int64_t first, step, count;
} tap_run;

static tap_run taps_of_phase(const phases *p, int axis, int64_t phase) {
    const kiln_window *t = &p->transposed;
    tap_run run = {0, 1, 0};
    for (int64_t tap = 0; tap < p->plain.size[axis]; tap++) {
        int64_t offset = (p->plain.size[axis] - 1 - tap) * t->stride[axis] + phase;
        if (offset % t->dilation[axis] || offset / t->dilation[axis] >= t->size[axis]) continue;
        if (run.count == 0) run.first = tap;
        if (run.count++ == 1) run.step = tap - run.first;
    }
    return run;
}

static bool is_same_run(tap_run x, tap_run y) { return x.first == y.first && x.count == y.count; }

static kiln_value *split_in_three(kiln_builder *b, kiln_value *x, int axis, kiln_dim outer,
                                  int64_t middle, kiln_dim inner) {
    kiln_shape shape = {x->shape.rank + 2};
    for (int i = 0; i < x->shape.rank; i++) shape.dim[i + (i > axis ? 2 : 0)] = size_of(x, i);
    shape.dim[axis] = outer;
    shape.dim[axis + 1] = kiln_size(b, middle);
    shape.dim[axis + 2] = inner;
    return kiln_reshape(b, x, &shape);
}

static kiln_value *join_three(kiln_builder *b, kiln_value *x, int axis) {
    kiln_shape shape = {x->shape.rank - 2};
    for (int i = 0; i < shape.rank; i++) shape.dim[i] = size_of(x, i + (i > axis ? 2 : 0));
    shape.dim[axis] = size_between(b, x, axis, axis + 3);
    return kiln_reshape(b, x, &shape);
}

static kiln_value *convolve_phases(kiln_builder *b, const phases *p, kiln_value *x, kiln_value *w,
                                   kiln_window window, int axis, kiln_dim outer);

/* For weights whose phases all have these taps along `axis`. */
static kiln_value *convolve_taps(kiln_builder *b, const phases *p, kiln_value *x, kiln_value *w,
                                 kiln_window window, int axis, kiln_dim outer, tap_run taps) {
    kiln_dim wanted = window.out[axis], pad = kiln_dim_plus(window.pad[axis], -taps.first);
    if (!taps.count) {
        kiln_shape shape = {x->shape.rank, {size_of(x, 0), size_of(w, 0)}};
        for (int i = 0; i < window.rank; i++) shape.dim[2 + i] = window.out[i];
        return filled(b, x->dtype, &shape, 0);
    }
    window.size[axis] = taps.count;
    window.dilation[axis] = taps.step;
    window.pad[axis] = kiln_dim_max(pad, kiln_size(b, 0));
    kiln_dim early = kiln_dim_sub(window.pad[axis], pad);
    window.out[axis] = kiln_dim_add(wanted, early);
    w = kiln_slice(b, w, 2 + axis, kiln_size(b, taps.first), kiln_size(b, taps.count), taps.step);
    return kiln_slice(b, convolve_phases(b, p, x, w, window, axis + 1, outer), 2 + axis, early,
                      wanted, 1);
}

/* Leaves out the taps that a phase lacks, from `axis` on: as zeros they would cost time, and spread
 * a NaN or an infinity. The filters are [outer, this axis's phases, the rest]. */
static kiln_value *convolve_phases(kiln_builder *b, const phases *p, kiln_value *x, kiln_value *w,
                                   kiln_window window, int axis, kiln_dim outer) {
    if (axis == window.rank) return kiln_conv(b, x, w, &(kiln_conv_attrs){window, p->groups});
    int64_t count = p->transposed.stride[axis];
    kiln_dim inner = kiln_dim_div(size_of(w, 0), kiln_dim_times(outer, count));
    kiln_values parts = {0};
    for (int64_t first = 0, end; first < count; first = end) {
        tap_run taps = taps_of_phase(p, axis, first);
        for (end = first + 1; end < count && is_same_run(taps, taps_of_phase(p, axis, end));) end++;
        kiln_dim taken = kiln_dim_times(outer, end - first);
        if (end - first == count) return convolve_taps(b, p, x, w, window, axis, taken, taps);
        kiln_value *own =
            slice_k(b, split_in_three(b, w, 0, outer, count, inner), 1, first, end - first);
        kiln_value *y = convolve_taps(b, p, x, join_three(b, own, 0), window, axis, taken, taps);
        KILN_PUSH(kiln_scratch(), &parts, split_in_three(b, y, 1, outer, end - first, inner));
    }
    return join_three(b, kiln_concat(b, parts.items, parts.count, 2), 1);
}

static kiln_value *lower_conv_transpose(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *w = kiln_input(c, 1), *bias = kiln_optional_input(c, 2);
    check_ranks(c, x, w);
    phases p = split_into_phases(c, x, w);
    w = phase_weights(b, &p, w);
    kiln_dim outer =
        phase_is_outer(&p) ? kiln_size(b, 1) : kiln_dim_floor_div(size_of(w, 0), p.phase_count);
    kiln_value *y = convolve_phases(b, &p, x, w, p.plain, 0, outer);
    return interleave(b, &p, add_bias(b, y, bias ? phase_bias(b, &p, bias) : NULL));
}

static kiln_value *lower_causal_conv(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 3), *w = kiln_input_of_rank(c, 1, 3, 3),
               *past = kiln_optional_input(c, 3);
    int64_t taps = kiln_kernel_of(c, w).items[0];
    int64_t dilation = kiln_count_attribute(c, "dilation", 1);
    kiln_dim length = size_of(x, 2), remembered = kiln_dim_times(kiln_size(b, taps - 1), dilation);
    x = past ? kiln_join(b, past, x, 2)
             : kiln_pad_axis(b, x, 2, remembered, kiln_dim_add(length, remembered), 0);
    c->out[1].tensor = kiln_slice(b, x, 2, length, remembered, 1);
    kiln_conv_attrs attrs = {{1, {taps}, {1}, {dilation}, {kiln_size(b, 0)}, {length}},
                             kiln_fixed_size(c, size_of(w, 0), "the count of channels")};
    kiln_value *y = add_bias(b, kiln_conv(b, x, w, &attrs), kiln_optional_input(c, 2));
    return kiln_choice_attribute(c, "activation", "none|silu|swish") ? kiln_unary(b, KILN_SILU, y)
                                                                     : y;
}

static kiln_value *lower_col2im(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 3);
    kiln_ints block = kiln_fixed_ints(c, kiln_input(c, 2));
    kiln_shape image = kiln_shape_in(c, kiln_input(c, 1), 1);
    if ((size_t)image.rank != block.count)
        kiln_invalid(c, "the image and the block differ in rank");
    kiln_window window = kiln_window_of(c, image.dim, block).window;
    kiln_value *positions = kiln_window_positions(b, &window, image.dim);
    kiln_dim taps = size_of(positions, 1), channels = kiln_dim_div(size_of(x, 1), taps);
    kiln_dim planes = kiln_dim_mul(size_of(x, 0), channels);
    kiln_value *updates = kiln_transpose(
        b, kiln_reshape(b, x, SHAPE(planes, taps, size_of(positions, 0))), ORDER(2, 1, 0));
    positions = flatten(b, positions);
    updates = kiln_reshape(b, updates, SHAPE(size_of(positions, 0), planes));
    kiln_value *zeros = filled(
        b, x->dtype, SHAPE(kiln_shape_product(b->graph->dims, &image, 0, image.rank), planes), 0);
    kiln_value *sums = kiln_scatter_rows(b, KILN_COMBINE_SUM, zeros, positions, updates);
    kiln_shape shape = {2, {size_of(x, 0), channels}};
    for (int i = 0; i < image.rank; i++) shape.dim[shape.rank++] = image.dim[i];
    return kiln_reshape(b, kiln_swap_axes(b, sums, 0, 1), &shape);
}

const kiln_operator kiln_convolution_operators[] = {
    {"CausalConvWithState", lower_causal_conv},
    {"Col2Im", lower_col2im},
    {"Conv", lower_conv},
    {"ConvTranspose", lower_conv_transpose},
    {0},
};
