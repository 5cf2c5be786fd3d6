/* 3 x 3 and 5 x 5 convolution by Winograd's method. A task transforms a block of input tiles,
 * multiplies them by the transformed weights at each point, and transforms back, all within its own
 * scratch. Under a dilation d, the pixels that are d apart make d x d images of their own.
 * The transforms would spread a NaN or an infinity over a tile, so such a tile is summed directly.
 */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/panels.h"
#include "cpu/product.h"

#include <math.h>

enum {
    MOST_SIDE = 6,
    MOST_POINTS = 36,
    MOST_TAPS = 25,
    MOST_DILATION = 32,
    FEWEST_CHANNELS = 8,
    FEWEST_TILES = 12, /* with fewer, fetching the larger weights costs more than is saved */
    SHORTEST_BLOCK = 18,
    LONGEST_BLOCK = 54,
    BLOCK_BYTES = 512 << 10,
    SKEW = 16 /* keeps the points out of each other's cache sets */
};

typedef struct {
    kiln_epilogue epilogue;
    const kiln_isa *isa;
    const float *input, *zeros;
    const float *weights; /* [group][panel][point][channel][width] */
    const float *filters; /* the same as they came, with a tap for each point */
    kiln_geometry geometry;
    int m, taps, side; /* of a tile's results, the window, and a tile's points */
    int64_t dilation, groups, points, channels, channel_pitch, columns, width, panels, capacity;
    int64_t input_pitch, sum_pitch; /* from point to point */
    int64_t across, down;           /* tiles in each of those images */
    int64_t tiles, block_tiles, task_panels, ranges, tasks;
} winograd;

typedef struct {
    int64_t image, y, x;
} corner;

static corner corner_of(const winograd *w, int64_t tile) {
    int64_t d = w->dilation, line = tile / w->across, part = line / w->down;
    return (corner){part / d / d, line % w->down * w->m * d + part / d % d,
                    tile % w->across * w->m * d + part % d};
}

/* Points at the pixels of the tile whose first is (top, left), or at zeros for the padding. */
static void point_at_tile(const winograd *w, const float *image, int64_t top, int64_t left,
                          const float **pixels) {
    const kiln_window_axis *h = &w->geometry.axis[1], *v = h + 1;
    for (int64_t y = top; y < top + w->side * w->dilation; y += w->dilation)
        for (int64_t x = left; x < left + w->side * w->dilation; x += w->dilation) {
            bool inside = (uint64_t)y < (uint64_t)h->in && (uint64_t)x < (uint64_t)v->in;
            *pixels++ = inside ? image + y * h->pitch + x * v->pitch : w->zeros;
        }
}

/* Tiles that hold no padding share one table of pixels, which an offset moves. */
static void transform_tiles(const winograd *w, int64_t group, int64_t first, int64_t count,
                            float *points) {
    const kiln_window_axis *h = &w->geometry.axis[1], *v = h + 1;
    const float *input = w->input + group * w->channels, *inner[MOST_POINTS], *edge[MOST_POINTS];
    point_at_tile(w, input, 0, 0, inner);
    corner at = corner_of(w, first);
    int64_t step = w->m * w->dilation, reach = (w->side - 1) * w->dilation;
    for (int64_t i = 0; i < count; i++, at.x += step, points += w->channel_pitch) {
        if (at.x >= v->out) at = corner_of(w, first + i);
        int64_t top = at.y - h->pad, left = at.x - v->pad,
                offset = at.image * w->geometry.image_pitch;
        bool is_inner = top >= 0 && left >= 0 && top + reach < h->in && left + reach < v->in;
        if (!is_inner) point_at_tile(w, input + offset, top, left, edge);
        offset = is_inner ? offset + top * h->pitch + left * v->pitch : 0;
        w->isa->winograd->input(w->side, is_inner ? inner : edge, offset, w->channels, points,
                                w->input_pitch);
    }
}

/* A block of tiles by one panel. */
typedef struct {
    int64_t tile, tiles, column, columns;
    const float *weights, *filters;
    const bool *is_finite; /* by tile */
    float *inputs, *sums, *pixels;
    void *scratch;
} patch;

static void multiply_points(const winograd *w, const patch *at, const char *const *rows) {
    int64_t bytes = w->channels * w->width * (int64_t)sizeof(float);
    kiln_panel_product product = {.a = rows,
                                  .a_step = sizeof(float),
                                  .segments = 1,
                                  .depth = w->channels,
                                  .b = (const char *)at->weights,
                                  .b_pitch = w->width * (int64_t)sizeof(float),
                                  .rows = at->tiles,
                                  .columns = kiln_round_up(at->columns, w->isa->lanes),
                                  .finish = {.out = at->sums, .out_pitch = w->width},
                                  .upcoming_bytes = bytes};
    for (int64_t point = 0; point < w->points; point++) {
        product.upcoming = product.b + bytes;
        w->isa->float_tiles->multiply(&product);
        product.a_offset += w->input_pitch * (int64_t)sizeof(float);
        product.b += bytes;
        product.finish.out += w->sum_pitch;
    }
}

/* For pixels that are a dilation apart, from `row` on. */
static kiln_finish finish_at(const winograd *w, const patch *at, int64_t row) {
    kiln_finish finish = kiln_epilogue_at(&w->epilogue, row, at->column, at->pixels, w->width);
    finish.residual_pitch *= w->dilation;
    if (!w->epilogue.nest_offset) finish.out_pitch *= w->dilation;
    return finish;
}

/* `count` pixels of one line, from `pixels` in the patch to the result from `row` on. */
static void flush_line(const winograd *w, const patch *at, int64_t row, float *pixels,
                       int64_t count) {
    int64_t run = w->dilation == 1 ? count : 1;
    for (int64_t x = 0; x < count; x += run)
        kiln_epilogue_flush(&w->epilogue,
                            (kiln_nest_area){row + x * w->dilation, run, at->column, at->columns,
                                             pixels + x * w->width, w->width},
                            at->scratch);
}

/* Each pixel of a tile has a share in one of its four corner points, and so in all their sums. */
static void find_finite_tiles(const winograd *w, const patch *at, bool *is_finite) {
    const float *top = at->sums, *bottom = top + (w->points - w->side) * w->sum_pitch;
    int64_t right = (w->side - 1) * w->sum_pitch;
    for (int64_t i = 0; i < at->tiles; i++, top += w->width, bottom += w->width)
        is_finite[i] = isfinite(top[0] + top[right] + bottom[0] + bottom[right]);
}

/* The first `count` results in one line of the tile with that corner, which begin at `row`. */
static void sum_line_directly(const winograd *w, const patch *at, corner first, int64_t line,
                              int64_t row, int64_t count) {
    const float *pixels[MOST_POINTS];
    const char *taps[MOST_TAPS * MOST_SIDE];
    const float *image =
        w->input + first.image * w->geometry.image_pitch + at->column / w->columns * w->channels;
    point_at_tile(w, image, first.y - w->geometry.axis[1].pad, first.x - w->geometry.axis[2].pad,
                  pixels);
    int64_t tap_count = (int64_t)w->taps * w->taps;
    for (int64_t tap = 0; tap < tap_count; tap++)
        for (int64_t x = 0; x < count; x++)
            taps[tap * count + x] =
                (const char *)pixels[(line + tap / w->taps) * w->side + x + tap % w->taps];
    w->isa->float_tiles->multiply(
        &(kiln_panel_product){.a = taps,
                              .a_pitch = count,
                              .a_step = sizeof(float),
                              .segments = tap_count,
                              .depth = w->channels,
                              .b = (const char *)at->filters,
                              .b_pitch = w->width * (int64_t)sizeof(float),
                              .rows = count,
                              .columns = at->columns,
                              .finish = finish_at(w, at, row)});
    if (w->epilogue.nest_offset) flush_line(w, at, row, at->pixels, count);
}

/* Takes the tiles a run at a time: those side by side, whose pixels make a few lines. */
static void finish_tiles(const winograd *w, const patch *at) {
    int64_t height = w->geometry.axis[1].out, width = w->geometry.axis[2].out, d = w->dilation;
    bool has_nest = w->epilogue.nest_offset;
    for (int64_t done = 0, count; done < at->tiles; done += count) {
        corner first = corner_of(w, at->tile + done);
        int64_t most = kiln_min(at->tiles - done, w->across - (at->tile + done) % w->across);
        for (count = 1; count < most && at->is_finite[done] && at->is_finite[done + count];)
            count++;
        if (first.y >= height || first.x >= width) continue;
        int64_t row = (first.image * height + first.y) * width + first.x;
        int64_t lines = kiln_min(w->m, kiln_ceil_div(height - first.y, d));
        int64_t pixels = kiln_min(count * w->m, kiln_ceil_div(width - first.x, d));
        if (!at->is_finite[done]) {
            for (int64_t y = 0; y < lines; y++)
                sum_line_directly(w, at, first, y, row + y * d * width, pixels);
            continue;
        }
        kiln_finish finish = finish_at(w, at, row);
        w->isa->winograd->output(&(kiln_winograd_run){w->m, w->side, at->sums + done * w->width,
                                                      w->sum_pitch, w->width, at->columns, lines,
                                                      pixels, has_nest ? pixels : width, finish});
        for (int64_t y = 0; has_nest && y < lines; y++)
            flush_line(w, at, row + y * d * width, at->pixels + y * pixels * w->width, pixels);
    }
}

/* A task is a block of one group's tiles by a range of panels. */
static void run_task(const void *parameters, int64_t task, void *scratch) {
    const winograd *w = parameters;
    int64_t group = task / w->ranges % w->groups, block = task / w->ranges / w->groups;
    bool is_finite[LONGEST_BLOCK];
    patch at = {.tile = block * w->block_tiles,
                .is_finite = is_finite,
                .inputs = scratch,
                .scratch = scratch};
    at.tiles = kiln_min(w->block_tiles, w->tiles - at.tile);
    at.sums = at.inputs + w->points * w->input_pitch;
    at.pixels = at.sums + w->points * w->sum_pitch;
    const char *rows[LONGEST_BLOCK];
    for (int64_t i = 0; i < at.tiles; i++)
        rows[i] = (const char *)(at.inputs + i * w->channel_pitch);
    transform_tiles(w, group, at.tile, at.tiles, at.inputs);
    int64_t first = task % w->ranges * w->task_panels;
    for (int64_t panel = first; panel < kiln_min(w->panels, first + w->task_panels); panel++) {
        at.column = group * w->columns + panel * w->width;
        at.columns = kiln_min(w->width, w->columns - panel * w->width);
        int64_t before = (group * w->panels + panel) * w->channels * w->width;
        at.weights = w->weights + before * w->points;
        at.filters = w->filters + before * w->taps * w->taps;
        multiply_points(w, &at, rows);
        if (panel == first) find_finite_tiles(w, &at, is_finite);
        finish_tiles(w, &at);
    }
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const winograd *w = parameters;
    if (!w->epilogue.is_serial)
        kiln_cpu_spread(workers, w->tasks, run_task, w);
    else
        for (int64_t task = 0; task < w->tasks; task++) run_task(w, task, workers->scratch);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    winograd *w = parameters;
    int64_t threads = kiln_ceil_div(kiln_epilogue_prepare(&w->epilogue, workers), w->groups);
    w->down = kiln_ceil_div(w->geometry.axis[1].out, w->m * w->dilation);
    w->across = kiln_ceil_div(w->geometry.axis[2].out, w->m * w->dilation);
    w->tiles = w->geometry.images * w->dilation * w->dilation * w->down * w->across;
    if (w->tiles <= 0) return;
    int64_t blocks = kiln_ceil_div(w->tiles, w->capacity);
    w->task_panels = kiln_ceil_div(w->panels, kiln_ceil_div(threads, blocks));
    w->ranges = kiln_ceil_div(w->panels, w->task_panels);
    if (w->ranges == 1 || blocks * w->ranges < threads) {
        int64_t wanted = kiln_round_up(blocks, kiln_ceil_div(threads, w->ranges));
        blocks = kiln_max(blocks, kiln_min(wanted, w->tiles / (FEWEST_TILES / 2)));
    }
    w->block_tiles = kiln_ceil_div(w->tiles, blocks);
    w->tasks = kiln_ceil_div(w->tiles, w->block_tiles) * w->groups * w->ranges;
}

/* For `count` neighbouring filters of one channel, as [tap][lane]. */
static void fetch_taps(const winograd *w, const kiln_operand *filters, const int64_t *stride,
                       int64_t first, int64_t count, float *taps) {
    const char *data = filters->view.constant->data;
    kiln_dtype dtype = filters->value->dtype;
    for (int64_t y = 0; y < w->taps; y++)
        for (int64_t x = 0; x < w->taps; x++, taps += w->isa->lanes) {
            int64_t at = first + y * stride[2] + x * stride[3];
            for (int64_t lane = 0; lane < count; lane++, at += stride[0])
                if (dtype == KILN_FLOAT32)
                    memcpy(&taps[lane], data + at * 4, sizeof(float));
                else
                    taps[lane] = (float)kiln_load_float(dtype, data, at);
        }
}

/* No kiln_pack can say this, so the result lives with the program. */
static void transform_weights(winograd *w, kiln_cpu_launch *launch, const kiln_operand *filters) {
    int64_t stride[4], lanes = w->isa->lanes, pitch = w->channels * w->width;
    for (int axis = 0; axis < 4; axis++) stride[axis] = kiln_dim_usual(filters->view.stride[axis]);
    int64_t panel_floats = w->points * pitch, tap_count = (int64_t)w->taps * w->taps;
    int64_t bytes =
        w->groups * w->panels * (w->points + tap_count) * pitch * (int64_t)sizeof(float);
    float *weights = kiln_cpu_allocate(launch->arena, (size_t)bytes);
    float *untransformed = weights + w->groups * w->panels * panel_floats;
    launch->launch.closure_weight_bytes = bytes;
    for (int64_t group = 0; group < w->groups; group++)
        for (int64_t column = 0; column < w->columns; column += lanes) {
            int64_t panel = group * w->panels + column / w->width;
            int64_t first =
                kiln_dim_usual(filters->view.offset) + (group * w->columns + column) * stride[0];
            float *to = weights + panel * panel_floats + column % w->width;
            float taps[MOST_TAPS * KILN_MOST_LANES] = {0};
            for (int64_t c = 0; c < w->channels; c++) {
                fetch_taps(w, filters, stride, first + c * stride[1],
                           kiln_min(lanes, w->columns - column), taps);
                w->isa->winograd->weights(w->taps, w->side, taps, to + c * w->width, pitch);
                float *kept =
                    untransformed + panel * tap_count * pitch + c * w->width + column % w->width;
                for (int64_t tap = 0; tap < tap_count; tap++)
                    memcpy(kept + tap * pitch, taps + tap * lanes, (size_t)lanes * sizeof(float));
            }
        }
    kiln_blob_release_pages(filters->view.constant);
    w->weights = weights;
    w->filters = untransformed;
}

static winograd describe(const kiln_isa *isa, const kiln_node *conv, int m) {
    winograd w = {.isa = isa, .m = m, .taps = (int)conv->attrs.conv.window.size[0]};
    w.side = m + w.taps - 1;
    w.points = (int64_t)w.side * w.side;
    w.dilation = conv->attrs.conv.window.dilation[0];
    w.groups = conv->attrs.conv.groups;
    kiln_dim columns = kiln_dim_floor_div(conv->in[1]->shape.dim[0], w.groups);
    w.channels = kiln_dim_usual(conv->in[1]->shape.dim[1]);
    w.columns = kiln_dim_usual(columns);
    w.channel_pitch = kiln_round_up(w.channels, isa->lanes);
    int64_t widest = kiln_panel_width(isa, columns);
    w.panels = kiln_ceil_div(w.columns, widest);
    w.width = kiln_round_up(kiln_ceil_div(w.columns, w.panels), isa->lanes);
    int64_t tile_bytes = w.points * (w.channel_pitch + w.width) * (int64_t)sizeof(float);
    w.capacity =
        kiln_min(kiln_max(BLOCK_BYTES / tile_bytes / 6 * 6, SHORTEST_BLOCK), LONGEST_BLOCK);
    w.input_pitch = w.capacity * w.channel_pitch + SKEW;
    w.sum_pitch = w.capacity * w.width + SKEW;
    return w;
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    const kiln_node *conv = m->group->anchor;
    kiln_view input = kiln_term_resident(m, conv->in[0], KILN_FLOAT32, (int[]){0, 2, 3, 1}, 1);
    winograd plan = describe(m->isa, conv, offer->size);
    int64_t floats = plan.points * (plan.input_pitch + plan.sum_pitch) +
                     plan.capacity * plan.m * plan.m * plan.width;
    kiln_cpu_launch launch;
    winograd *w = kiln_epilogue_begin(
        m, &launch,
        &(kiln_epilogue_request){1, KILN_FLOAT32, true, sizeof *w, (size_t)floats * sizeof(float)});
    plan.epilogue = w->epilogue;
    *w = plan;
    transform_weights(w, &launch, kiln_cpu_operand(m->group, 1));
    kiln_cpu_set_address(&launch, &w->input, kiln_cpu_view_address(&input, KILN_FLOAT32));
    kiln_cpu_set_zeros(&launch, &w->zeros, w->channels * (int64_t)sizeof(float));
    kiln_geometry_set(&launch, &w->geometry, &conv->attrs.conv.window, &conv->in[0]->shape, &input);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
}

/* The transforms round even whole numbers, which a direct sum gets exactly. */
static bool applies(const kiln_group *group) {
    const kiln_node *conv = group->anchor;
    if (!conv || conv->op != KILN_OP_CONV || conv->out[0]->sensitivity != KILN_SMOOTH) return false;
    const kiln_window *window = &conv->attrs.conv.window;
    const kiln_operand *filters = kiln_cpu_operand(group, 1);
    for (int axis = 0; axis < window->rank; axis++)
        if (window->size[axis] != window->size[0] || window->stride[axis] != 1 ||
            window->dilation[axis] != window->dilation[0] || window->dilation[axis] > MOST_DILATION)
            return false;
    return window->rank == 2 && (window->size[0] == 3 || window->size[0] == 5) &&
           kiln_cpu_fits_float(conv->in[0]->dtype) && filters && filters->view.constant &&
           kiln_dim_usual(conv->in[1]->shape.dim[0]) > 0 &&
           kiln_dim_usual(conv->in[1]->shape.dim[1]) >= FEWEST_CHANNELS;
}

static double estimate(const kiln_cpu_survey *survey, const winograd *w, double tiles) {
    const double memory_bytes_per_cycle = 8, cycles_per_point = 4;
    double channels = (double)w->channels, columns = (double)w->columns, points = (double)w->points;
    double blocks = ceil(tiles / (double)w->capacity);
    double products =
        points * blocks *
        kiln_cpu_product_cycles(w->isa, w->isa->float_tiles, (int)w->width / w->isa->lanes,
                                ceil(tiles / blocks), channels, columns);
    double fetching = points * channels * columns * sizeof(float) / memory_bytes_per_cycle;
    double vectors = ceil(channels / survey->isa->lanes) + ceil(columns / survey->isa->lanes);
    return fmax(products, fetching) + tiles * points * (vectors * cycles_per_point + 2);
}

void kiln_cpu_offer_winograd(kiln_cpu_survey *survey) {
    if (!applies(survey->group)) return;
    const kiln_node *conv = survey->group->anchor;
    const kiln_dim *size = conv->out[0]->shape.dim;
    int64_t d = conv->attrs.conv.window.dilation[0];
    for (int m = 2; m + conv->attrs.conv.window.size[0] - 1 <= MOST_SIDE; m += 2) {
        kiln_dim area =
            kiln_dim_mul(kiln_dim_ceil_div(size[2], m * d), kiln_dim_ceil_div(size[3], m * d));
        kiln_dim tiles = kiln_dim_times(kiln_dim_mul(size[0], area), d * d);
        if (kiln_dim_highest(tiles) < FEWEST_TILES) continue;
        winograd w = describe(survey->isa, conv, m);
        double cycles = (double)w.groups * estimate(survey, &w, kiln_cpu_size_of(survey, tiles));
        kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_WINOGRAD, cycles, make, m,
                                                    .packing = KILN_CPU_TRANSFORMED + m});
    }
}
