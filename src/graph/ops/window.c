/* Convolution and pooling. */
#include "graph/ops/elements.h"

#define WINDOW_FIELDS(op)                                                                          \
    KILN_FIELD("size", op.window.size, INT64, PER_SPATIAL_AXIS),                                   \
        KILN_FIELD("stride", op.window.stride, INT64, PER_SPATIAL_AXIS),                           \
        KILN_FIELD("dilation", op.window.dilation, INT64, PER_SPATIAL_AXIS),                       \
        KILN_FIELD("pad", op.window.pad, DIM, PER_SPATIAL_AXIS),                                   \
        KILN_FIELD("out", op.window.out, DIM, PER_SPATIAL_AXIS)

enum { MAX_EXTENT = 1 << 24 };

static void demand_image(kiln_builder *b, const kiln_value *x) {
    if (x->shape.rank != 4 && x->shape.rank != 5)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED,
                    "a window needs a batch, channels and 1 to 3 spatial axes, but the shape is %s",
                    kiln_shape_text(&x->shape));
}

static bool in_extent(int64_t x) { return x >= 1 && x <= MAX_EXTENT; }

static void settle_padding(kiln_builder *b, kiln_dim *pad) {
    if (!*pad) *pad = kiln_size(b, 0);
    KILN_DEMAND(b, kiln_dim_lowest(*pad) <= MAX_EXTENT && kiln_dim_highest(*pad) >= -MAX_EXTENT,
                "the padding is too large");
}

static void infer_window(kiln_builder *b, kiln_window *window, kiln_type *out) {
    int64_t taps = 1;
    window->rank = out->shape.rank - 2;
    for (int i = 0; i < window->rank; i++) {
        KILN_DEMAND(b,
                    in_extent(window->size[i]) && in_extent(window->stride[i]) &&
                        in_extent(window->dilation[i]) &&
                        in_extent(window->size[i] * window->dilation[i]) &&
                        in_extent(taps * window->size[i]),
                    "a window's size, stride and dilation must be from 1 to %d", MAX_EXTENT);
        taps *= window->size[i];
        settle_padding(b, &window->pad[i]);
        out->shape.dim[2 + i] = window->out[i];
    }
}

static int64_t tap_count(const kiln_window *window) {
    int64_t taps = 1;
    for (int i = 0; i < window->rank; i++) taps *= window->size[i];
    return taps;
}

/* Spatial positions from first[axis] up to end[axis]. */
typedef struct {
    int64_t first[3], end[3];
} extent;

static extent extent_of(const kiln_tensor *x) {
    extent whole = {0};
    for (int i = 2; i < x->rank; i++) whole.end[i - 2] = x->shape[i];
    return whole;
}

/* For each output position, where in a channel the tap reads, or -1 if outside `within`. */
static void locate(const kiln_evaluation *e, const kiln_window *window, int64_t tap,
                   const extent *within, int64_t *offsets) {
    int64_t count = 1, pitch = 1;
    offsets[0] = 0;
    for (int axis = window->rank - 1; axis >= 0; axis--) {
        int64_t pad =
            kiln_min(kiln_max(kiln_dim_eval(window->pad[axis], e->symbols), -INT32_MAX), INT32_MAX);
        int64_t start =
            tap % window->size[axis] * window->dilation[axis] - pad - within->first[axis];
        int64_t size = kiln_max(within->end[axis] - within->first[axis], 0);
        for (int64_t o = e->out->shape[2 + axis] - 1; o >= 0; o--) {
            int64_t at = start + o * window->stride[axis];
            for (int64_t i = 0; i < count; i++)
                offsets[o * count + i] =
                    at < 0 || at >= size || offsets[i] < 0 ? -1 : at * pitch + offsets[i];
        }
        tap /= window->size[axis];
        count *= e->out->shape[2 + axis];
        pitch = kiln_checked_mul(pitch, size);
    }
}

static void infer_conv(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    kiln_conv_attrs *attrs = &node->attrs.conv;
    demand_image(b, in[0]);
    kiln_demand_rank(b, in[1], in[0]->shape.rank, "the weights");
    out->dtype = kiln_product_dtype(b, in[0], in[1]);
    KILN_DEMAND(b, in_extent(attrs->groups), "the number of groups must be from 1 to %d",
                MAX_EXTENT);
    kiln_shape x = in[0]->shape, w = in[1]->shape;
    for (int i = 2; i < w.rank; i++)
        if (kiln_dim_is_constant(w.dim[i])) attrs->window.size[i - 2] = kiln_dim_usual(w.dim[i]);
    infer_window(b, &attrs->window, out);
    for (int i = 2; i < w.rank; i++) w.dim[i] = kiln_size(b, attrs->window.size[i - 2]);
    x.dim[1] = kiln_dim_times(w.dim[1], attrs->groups);
    in[0] =
        kiln_conform(b, in[0], &x, "the input's channels must equal those that the weights take");
    in[1] = kiln_conform(b, in[1], &w, "the weights' sizes must equal the window's");
    kiln_require_equal(b, kiln_dim_mod(w.dim[0], kiln_size(b, attrs->groups)), kiln_size(b, 0),
                       "the filters left over among the groups must be 0");
    out->shape.dim[1] = w.dim[0];
}

static void evaluate_conv(const kiln_evaluation *e) {
    const kiln_conv_attrs *attrs = &e->attrs->conv;
    int64_t taps = tap_count(&attrs->window), depth = e->in[1].shape[1],
            filters = e->out->shape[1] / attrs->groups;
    int64_t in_area = kiln_tensor_span(e->in, 2, e->in->rank),
            area = kiln_tensor_span(e->out, 2, e->out->rank);
    kiln_number *x = kiln_numbers_load(e->arena, &e->in[0]),
                *w = kiln_numbers_load(e->arena, &e->in[1]);
    kiln_number *sums = KILN_NEW(e->arena, kiln_number, kiln_tensor_count(e->out)),
                *seen = KILN_NEW(e->arena, kiln_number, area);
    int64_t *offsets = KILN_NEW(e->arena, int64_t, area);
    extent image = extent_of(e->in);
    for (int64_t tap = 0; depth && tap < taps; tap++) {
        locate(e, &attrs->window, tap, &image, offsets);
        for (int64_t plane = 0; plane < e->in->shape[0] * e->in->shape[1]; plane++) {
            for (int64_t i = 0; i < area; i++)
                seen[i] = offsets[i] < 0 ? (kiln_number){0} : x[plane * in_area + offsets[i]];
            int64_t group = plane / depth; /* counted across the batch */
            for (int64_t f = 0; f < filters; f++) {
                kiln_number weight =
                    w[((group % attrs->groups * filters + f) * depth + plane % depth) * taps + tap];
                kiln_add_multiple(e->out->dtype, sums + (group * filters + f) * area, weight, seen,
                                  area);
            }
        }
    }
    kiln_numbers_store(e->out, sums);
}

static int64_t conv_cost(const kiln_node *node) {
    return kiln_dim_usual(
        kiln_dim_times(node->in[1]->shape.dim[1], tap_count(&node->attrs.conv.window)));
}

const kiln_primitive kiln_primitive_conv = {
    2,
    2,
    1,
    KILN_FIELDS(WINDOW_FIELDS(conv), KILN_FIELD("groups", conv.groups, INT64, SINGLE),
                KILN_FIELD("tf32", conv.tf32, BOOL, SINGLE)),
    infer_conv,
    evaluate_conv,
    NULL,
    conv_cost};

static void infer_pool(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_pool_attrs *attrs = &node->attrs.pool;
    demand_image(b, node->in[0]);
    KILN_DEMAND(b,
                attrs->combine == KILN_COMBINE_MAX ||
                    (attrs->combine <= KILN_COMBINE_MEAN && out->dtype != KILN_BOOL),
                "%s elements cannot be pooled by %s", kiln_dtype_name(out->dtype),
                kiln_combine_name(attrs->combine));
    infer_window(b, &attrs->window, out);
    for (int i = 0; i < attrs->window.rank; i++) {
        settle_padding(b, &attrs->counted_before[i]);
        settle_padding(b, &attrs->counted_after[i]);
    }
}

static int64_t *count_positions(const kiln_evaluation *e, int64_t area, int64_t *offsets) {
    const kiln_pool_attrs *attrs = &e->attrs->pool;
    extent counted = extent_of(e->in);
    for (int i = 0; i < attrs->window.rank; i++) {
        counted.first[i] -= (int32_t)kiln_dim_eval(attrs->counted_before[i], e->symbols);
        counted.end[i] += (int32_t)kiln_dim_eval(attrs->counted_after[i], e->symbols);
    }
    int64_t *counts = KILN_NEW(e->arena, int64_t, area);
    for (int64_t tap = 0; tap < tap_count(&attrs->window); tap++) {
        locate(e, &attrs->window, tap, &counted, offsets);
        for (int64_t i = 0; i < area; i++) counts[i] += offsets[i] >= 0;
    }
    return counts;
}

static void evaluate_pool(const kiln_evaluation *e) {
    const kiln_pool_attrs *attrs = &e->attrs->pool;
    kiln_dtype dtype = e->in->dtype;
    int64_t in_area = kiln_tensor_span(e->in, 2, e->in->rank),
            area = kiln_tensor_span(e->out, 2, e->out->rank);
    int64_t count = kiln_tensor_count(e->out), *offsets = KILN_NEW(e->arena, int64_t, area);
    kiln_number *x = kiln_numbers_load(e->arena, e->in),
                *totals = KILN_NEW(e->arena, kiln_number, count);
    for (int64_t i = 0; i < count; i++) totals[i] = kiln_combine_start(attrs->combine, dtype);
    extent image = extent_of(e->in);
    for (int64_t tap = 0; tap < tap_count(&attrs->window); tap++) {
        locate(e, &attrs->window, tap, &image, offsets);
        for (int64_t i = 0; i < count; i++)
            if (offsets[i % area] >= 0)
                totals[i] = kiln_numbers_combine(attrs->combine, dtype, totals[i],
                                                 x[i / area * in_area + offsets[i % area]]);
    }
    if (attrs->combine == KILN_COMBINE_MEAN) {
        const int64_t *counts = count_positions(e, area, offsets);
        for (int64_t i = 0; i < count; i++)
            totals[i] = kiln_number_divide(dtype, totals[i], kiln_max(counts[i % area], 1));
    }
    kiln_numbers_store(e->out, totals);
}

static int64_t pool_cost(const kiln_node *node) { return tap_count(&node->attrs.pool.window); }

const kiln_primitive kiln_primitive_pool = {
    1,
    1,
    1,
    KILN_FIELDS(WINDOW_FIELDS(pool), KILN_CHOICE_FIELD("combine", pool.combine, kiln_combine_names),
                KILN_FIELD("counted_before", pool.counted_before, DIM, PER_SPATIAL_AXIS),
                KILN_FIELD("counted_after", pool.counted_after, DIM, PER_SPATIAL_AXIS)),
    infer_pool,
    evaluate_pool,
    NULL,
    pool_cost};
