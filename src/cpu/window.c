/* Depthwise convolution and pooling, channels-last and with sums in FP32. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/epilogue.h"
#include "cpu/geometry.h"
#include "cpu/panels.h"

enum {
    BLOCK_ELEMENTS = 4096,
    MOST_CHANNELS = 256, /* at a time, so that a few lines of them stay in the first-level cache */
    STRIP_ELEMENTS = 2560, /* of a line, four of which fit in that cache */
    PIXEL_MULTIPLE = 8,
    MOST_EXACT_TAPS = 256 /* of 8-bit products that FP32 sums exactly */
};

enum { IN_TILES, WALKING };

typedef struct {
    kiln_epilogue epilogue;
    void (*run_row)(const kiln_window_row *row);
    const char *input;
    kiln_dtype dtype;
    const float *weights; /* [channel block][tap][block_channels] */
    kiln_geometry geometry;
    int64_t channels, block_channels, counted_before[3], counted_after[3];
    kiln_combine combine;
    bool walks; /* down one strip of the image at a time */
    int64_t lines, pieces, piece_pixels, items, tasks;
    int64_t blocks, ranges; /* of channels; few lines are too few to share out by themselves */
} window;

/* The first of an axis's taps that lies from `low` up to `high`, and how many do. */
static int64_t taps_within(const kiln_window_axis *axis, int64_t start, int64_t low, int64_t high,
                           int64_t *first) {
    *first = 0;
    int64_t end = axis->taps;
    while (*first < end && start + *first * axis->dilation < low) ++*first;
    while (end > *first && start + (end - 1) * axis->dilation >= high) end--;
    return end - *first;
}

static void aim_at_line(const window *w, int64_t line, int64_t channel, kiln_window_row *row) {
    const kiln_window_axis *axes = w->geometry.axis;
    int64_t at = channel, tap = 0, taps = axes[2].taps, first;
    row->counted_rows = 1;
    for (int i = 1; i >= 0; i--) {
        const kiln_window_axis *axis = &axes[i];
        int64_t start = -axis->pad;
        if (axis->out > 1) start += line % axis->out * axis->stride, line /= axis->out;
        if (w->combine == KILN_COMBINE_MEAN)
            row->counted_rows *= taps_within(axis, start, -w->counted_before[i],
                                             axis->in + w->counted_after[i], &first);
        int64_t count = taps_within(axis, start, 0, axis->in, &first);
        row->outer[i] =
            (kiln_tap_range){count, axis->dilation * axis->pitch, taps * w->block_channels};
        at += (start + first * axis->dilation) * axis->pitch;
        tap += first * taps;
        taps *= axis->taps;
    }
    row->input =
        w->input + (line * w->geometry.image_pitch + at) * (int64_t)kiln_dtype_size(w->dtype);
    row->weights = w->weights ? w->weights + channel * taps + tap * w->block_channels : NULL;
}

static void run_piece(const window *w, int64_t line, int64_t pixel, int64_t channel,
                      kiln_window_row *row, void *scratch) {
    const kiln_window_axis *x = &w->geometry.axis[2];
    aim_at_line(w, line, channel, row);
    row->first_column = pixel * x->stride - x->pad;
    row->pixels = kiln_min(w->piece_pixels, x->out - pixel);
    row->channels = kiln_min(w->block_channels, w->channels - channel);
    kiln_nest_area area = {line * x->out + pixel, row->pixels, channel,
                           row->channels,         scratch,     row->channels};
    kiln_epilogue_aim(&w->epilogue, area.row, channel, scratch, row->channels, &row->finish);
    w->run_row(row);
    kiln_epilogue_flush(&w->epilogue, area, scratch);
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const window *w = parameters;
    const kiln_window_axis *x = &w->geometry.axis[2];
    kiln_window_row row = {.dtype = w->dtype,
                           .width = x->in,
                           .pixel_pitch = x->pitch,
                           .tap_pitch = w->block_channels,
                           .taps = x->taps,
                           .stride = x->stride,
                           .dilation = x->dilation,
                           .combine = w->combine,
                           .counted_from = -w->counted_before[2],
                           .counted_to = x->in + w->counted_after[2]};
    int64_t share = task / w->ranges, range = task % w->ranges;
    int64_t first = w->items * share / w->tasks, end = w->items * (share + 1) / w->tasks;
    int64_t end_channel = w->blocks * (range + 1) / w->ranges * w->block_channels;
    int64_t strips = w->walks ? w->pieces : 1;
    for (int64_t channel = w->blocks * range / w->ranges * w->block_channels; channel < end_channel;
         channel += w->block_channels)
        for (int64_t strip = 0; strip < strips; strip++)
            for (int64_t item = first + strip; item < end; item += strips)
                run_piece(w, item / w->pieces, item % w->pieces * w->piece_pixels, channel, &row,
                          scratch);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const window *w = parameters;
    if (w->items > 0) kiln_cpu_spread(workers, w->tasks * w->ranges, run_task, w);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    window *w = parameters;
    const kiln_window_axis *axes = w->geometry.axis;
    int threads = kiln_epilogue_prepare(&w->epilogue, workers);
    w->lines = w->geometry.images * axes[0].out * axes[1].out;
    w->piece_pixels = BLOCK_ELEMENTS / w->block_channels / PIXEL_MULTIPLE * PIXEL_MULTIPLE;
    if (w->walks)
        w->piece_pixels =
            kiln_max(STRIP_ELEMENTS / w->block_channels, BLOCK_ELEMENTS / MOST_CHANNELS);
    w->pieces = kiln_ceil_div(axes[2].out, w->piece_pixels);
    if (w->walks && w->pieces) w->piece_pixels = kiln_ceil_div(axes[2].out, w->pieces);
    w->items = w->lines * w->pieces;
    double vectors = (double)(w->lines * axes[2].out * kiln_ceil_div(w->channels, workers->lanes));
    double cycles = vectors * (double)(axes[0].taps * axes[1].taps * axes[2].taps + 4);
    int64_t wanted = kiln_cpu_task_count(cycles, threads);
    w->blocks = kiln_ceil_div(w->channels, w->block_channels);
    w->tasks = kiln_min(wanted, w->items);
    w->ranges = kiln_max(1, kiln_min(w->blocks, kiln_min(wanted, threads) / kiln_max(w->tasks, 1)));
}

static int64_t block_channels_for(kiln_dim channels) {
    int64_t most = kiln_max(1, kiln_min(kiln_dim_highest(channels), INT32_MAX));
    return kiln_round_up(kiln_ceil_div(most, kiln_ceil_div(most, MOST_CHANNELS)), KILN_MOST_LANES);
}

static kiln_address pack_filters(kiln_cpu_maker *m, int64_t block_channels) {
    const kiln_operand *filters = kiln_cpu_operand(m->group, 1);
    const kiln_shape *shape = &filters->value->shape;
    kiln_panel_source source = {filters->view, filters->value->dtype,
                                .depth = kiln_run_of(shape, &filters->view, 1),
                                .columns = kiln_run_of(shape, &filters->view, 0)};
    for (int axis = 2; axis < shape->rank; axis++)
        source.segments[source.segment_rank++] = kiln_run_of(shape, &filters->view, axis);
    return kiln_panels_pack(m, &source, KILN_FLOAT32, block_channels).address;
}

static void set_counted(kiln_cpu_launch *launch, window *w, const kiln_pool_attrs *pool) {
    int axes[3];
    kiln_geometry_axes(&pool->window, axes);
    w->combine = pool->combine;
    for (int i = 0; i < 3 && pool->combine == KILN_COMBINE_MEAN; i++) {
        if (axes[i] < 0) continue;
        kiln_cpu_set_size(launch, &w->counted_before[i], pool->counted_before[axes[i]]);
        kiln_cpu_set_size(launch, &w->counted_after[i], pool->counted_after[axes[i]]);
    }
}

static const kiln_window *window_of(const kiln_node *node) {
    return node->op == KILN_OP_CONV ? &node->attrs.conv.window : &node->attrs.pool.window;
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    const kiln_node *anchor = m->group->anchor;
    const kiln_shape *shape = &anchor->in[0]->shape;
    bool is_conv = anchor->op == KILN_OP_CONV;
    int order[KILN_MAX_RANK];
    kiln_cpu_order_ending(shape->rank, 1, order);
    bool in_bytes = kiln_dtype_size(anchor->in[0]->dtype) == 1;
    kiln_dtype dtype = anchor->in[0]->dtype;
    if (!in_bytes && dtype != KILN_BFLOAT16) dtype = KILN_FLOAT32;
    kiln_view input = kiln_term_resident(m, anchor->in[0], dtype, order, 1);
    int64_t block_channels = block_channels_for(shape->dim[1]);
    kiln_address filters = is_conv ? pack_filters(m, block_channels) : (kiln_address){0};

    kiln_cpu_launch launch;
    window *w = kiln_epilogue_begin(
        m, &launch,
        &(kiln_epilogue_request){1, in_bytes ? KILN_INT32 : KILN_FLOAT32, is_conv, sizeof *w,
                                 BLOCK_ELEMENTS * sizeof(float)});
    w->run_row = offer->variant == WALKING ? m->isa->window->walk : m->isa->window->row;
    w->walks = offer->variant == WALKING;
    w->dtype = dtype;
    w->block_channels = block_channels;
    kiln_cpu_set_address(&launch, &w->input, kiln_cpu_view_address(&input, dtype));
    kiln_cpu_set_size(&launch, &w->channels, shape->dim[1]);
    kiln_geometry_set(&launch, &w->geometry, window_of(anchor), shape, &input);
    if (is_conv)
        kiln_cpu_set_address(&launch, &w->weights, filters);
    else
        set_counted(&launch, w, &anchor->attrs.pool);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
}

static bool is_depthwise(const kiln_group *group) {
    const kiln_node *conv = group->anchor;
    const kiln_shape *filters = &conv->in[1]->shape;
    return conv->attrs.conv.groups > 1 && kiln_dim_is(filters->dim[0], conv->attrs.conv.groups) &&
           kiln_dim_is(filters->dim[1], 1) && kiln_cpu_operand(group, 1);
}

/* Walking takes fewer instructions, but its strides are slower once the image has left the cache.
 */
static void offer_walking(kiln_cpu_survey *survey, double tiled_cycles) {
    enum { CACHED_ELEMENTS = 250000 };
    const kiln_node *conv = survey->group->anchor;
    const kiln_window *w = window_of(conv);
    if (conv->in[0]->dtype != KILN_FLOAT32 || w->rank != 2 || w->size[0] != KILN_WALKED_TAPS ||
        w->size[1] != KILN_WALKED_TAPS || w->stride[1] != 1 || w->dilation[1] != 1 ||
        conv->attrs.conv.groups % survey->isa->lanes)
        return;
    bool is_cached = kiln_cpu_count_of(survey, conv->out[0]) <= CACHED_ELEMENTS;
    kiln_cpu_offer_add(survey,
                       (kiln_cpu_offer){KILN_CPU_DEPTHWISE, tiled_cycles * (is_cached ? 0.7 : 1.05),
                                        make, .variant = WALKING});
}

void kiln_cpu_offer_window(kiln_cpu_survey *survey) {
    const kiln_node *anchor = survey->group->anchor;
    if (!anchor || (anchor->op != KILN_OP_POOL && anchor->op != KILN_OP_CONV)) return;
    bool is_conv = anchor->op == KILN_OP_CONV;
    if (is_conv && !is_depthwise(survey->group)) return;
    int64_t taps = kiln_window_taps(window_of(anchor));
    kiln_dtype dtype = anchor->in[0]->dtype;
    bool bytes_are_exact =
        is_conv ? taps <= MOST_EXACT_TAPS : anchor->attrs.pool.combine == KILN_COMBINE_MAX;
    bool is_byte = dtype == KILN_INT8 || dtype == KILN_UINT8;
    if (is_byte ? !bytes_are_exact : !kiln_cpu_fits_float(dtype)) return;
    double vectors = kiln_cpu_count_of(survey, anchor->out[0]) / survey->isa->lanes;
    double cycles = vectors * (double)(taps + 4);
    kiln_cpu_offer_add(
        survey, (kiln_cpu_offer){is_conv ? KILN_CPU_DEPTHWISE : KILN_CPU_POOL, cycles, make});
    if (is_conv) offer_walking(survey, cycles);
}
