#include "base/numbers.h"
#include "cpu/matrix.h"

enum {
    BLOCK = KILN_MATRIX_BLOCK,
    SIDE = KILN_MATRIX_SIDE,
    CACHE_LINE = 64,
    STAGING_BYTES = 640 << 10,  /* to share the second-level cache with weights that pass through */
    RESIDENT_BYTES = 256 << 10, /* weights that stay in that cache */
    BRIEF_STAGING_BYTES = 128 << 10 /* beside those */
};

static int64_t longest_even_step(int64_t words) {
    int64_t step = SIDE;
    while (words % step) step--;
    return step;
}

/* A pixel of whole tile rows is cut into planes, in each of which a tile is one run of memory. */
kiln_matrix_steps kiln_matrix_steps_for(int64_t words, const kiln_window_axis *axes) {
    kiln_matrix_steps best = {.steps = INT64_MAX};
    for (int64_t padded = words; padded <= kiln_round_up(words, SIDE); padded++) {
        kiln_matrix_steps s = {padded, padded % SIDE ? 1 : padded / SIDE};
        s.joined = padded % SIDE && axes[2].dilation == 1 ? axes[2].taps : 1;
        s.step_words = longest_even_step(s.joined * padded);
        s.steps = axes[0].taps * axes[1].taps * axes[2].taps * padded / s.step_words;
        if (s.steps < best.steps) best = s;
    }
    return best;
}

/* The copy is [z tap][phase][plane][image][line][pixel]. A phase has the lines that are a stride
 * apart, and a window of one tap along a line is given only the pixels that it reads. */
typedef struct {
    int64_t phases, lines, width,
        stride; /* the width is in rows, which are `stride` pixels apart */
    int64_t pixel_bytes, plane_bytes, bytes;
} layout;

static int64_t reach_of(const kiln_window_axis *axis) { return (axis->taps - 1) * axis->dilation; }

static layout layout_of(const kiln_matrix_steps *depth, const kiln_window_axis *axes,
                        int64_t images, int64_t lines, int64_t pixels) {
    const kiln_window_axis *h = axes + 1, *w = axes + 2;
    layout l = {kiln_min(h->stride, reach_of(h) + 1), lines + reach_of(h) / h->stride,
                pixels + reach_of(w) / w->stride, w->taps > 1 ? w->stride : 1,
                4 * depth->words / depth->planes};
    /* The odd line takes a store that runs over, and keeps planes out of each other's sets. */
    int64_t bytes = images * l.lines * l.width * l.stride * l.pixel_bytes;
    l.plane_bytes = ((kiln_ceil_div(bytes, CACHE_LINE) + 1) | 1) * CACHE_LINE;
    l.bytes =
        axes[0].taps * l.phases * depth->planes * l.plane_bytes + SIDE * l.stride * l.pixel_bytes;
    return l;
}

int64_t kiln_matrix_least_staging(const kiln_matrix_steps *depth, const kiln_window_axis *axes) {
    return layout_of(depth, axes, 1, 1, BLOCK).bytes;
}

/* An image here is one plane of an image's results. */
typedef struct {
    kiln_matrix_product product;
    const kiln_cpu_matrix *p;
    void *scratch;
    layout l;
    int64_t group, image, line, pixel, images, lines, pixels;
    int64_t first_row, first_column; /* in the result */
    bool drops_rows;
    kiln_chain_fn *run_chain; /* NULL if the epilogue's nest must be asked */
    kiln_bound_chain chain;
} item;

static void stage_line(const item *it, const char *line, char *to) {
    const kiln_cpu_matrix *p = it->p;
    const kiln_window_axis *w = &p->geometry.axis[2];
    const int64_t pitch = w->pitch * p->element_bytes;
    const int64_t step = w->stride / it->l.stride, count = it->l.width * it->l.stride;
    const int64_t x = it->pixel * w->stride - w->pad;
    int64_t first = kiln_min(kiln_ceil_div(kiln_max(-x, 0), step), count), end = first;
    if (line) end = kiln_max(first, kiln_min(kiln_ceil_div(kiln_max(w->in - x, 0), step), count));
    /* In order, since each may write a little into the next. */
    kiln_matrix_staging padding = {
        to, NULL, first, .planes = p->depth.planes, it->l.plane_bytes, it->l.pixel_bytes, p->fill};
    if (first) p->kernels->stage(&padding);
    if (first < end) {
        kiln_matrix_staging inside = {to + first * it->l.pixel_bytes,
                                      line + (x + first * step) * pitch,
                                      end - first,
                                      step * pitch,
                                      p->pixel_bytes,
                                      p->depth.planes,
                                      it->l.plane_bytes,
                                      it->l.pixel_bytes};
        if (p->is_planar)
            p->kernels->interleave(inside.to, (const float *)inside.from, p->plane_pitch,
                                   p->pixel_bytes / 2, inside.pixels);
        else
            p->kernels->stage(&inside);
    }
    padding.to += end * it->l.pixel_bytes;
    padding.pixels = count - end;
    if (end < count) p->kernels->stage(&padding);
}

static void stage_input(const item *it, const char *a, char *staged) {
    const kiln_geometry *g = &it->p->geometry;
    const kiln_window_axis *d = g->axis, *h = d + 1;
    const layout *l = &it->l;
    const int64_t size = it->p->element_bytes;
    for (int64_t part = 0; part < d->taps * l->phases; part++) {
        char *to = staged + part * it->p->depth.planes * l->plane_bytes;
        for (int64_t image = it->image; image < it->image + it->images; image++) {
            int64_t z = image % d->out * d->stride - d->pad + part / l->phases * d->dilation;
            int64_t y = it->line * h->stride - h->pad + part % l->phases;
            int64_t at = image / d->out * g->image_pitch + z * d->pitch;
            for (int64_t i = 0; i < l->lines; i++, y += h->stride) {
                bool inside = z >= 0 && z < d->in && y >= 0 && y < h->in;
                stage_line(it, inside ? a + (at + y * h->pitch) * size : NULL, to);
                to += l->width * l->stride * l->pixel_bytes;
            }
        }
    }
}

static void locate_steps(const item *it, int64_t *offsets) {
    const kiln_matrix_steps *depth = &it->p->depth;
    const kiln_window_axis *d = it->p->geometry.axis, *h = d + 1, *w = d + 2;
    const layout *l = &it->l;
    const int64_t each = depth->joined * depth->words / depth->step_words;
    const int64_t next =
        depth->planes > 1 && !it->p->reads_in_place ? l->plane_bytes : 4 * depth->step_words;
    for (int64_t z = 0; z < d->taps; z++)
        for (int64_t y = 0; y <= reach_of(h); y += h->dilation) {
            int64_t line = (z * l->phases + y % h->stride) * depth->planes * l->plane_bytes +
                           y / h->stride * l->width * l->stride * l->pixel_bytes;
            for (int64_t x = 0; x < w->taps; x += depth->joined)
                for (int64_t i = 0; i < each; i++)
                    *offsets++ = line + x * w->dilation * l->pixel_bytes + i * next;
        }
}

static inline void finish_run(item *it, const float *sums, int64_t row, int64_t rows,
                              int64_t column, int64_t columns) {
    row += it->first_row;
    column += it->first_column;
    if (!it->run_chain) {
        kiln_epilogue_flush(&it->p->epilogue,
                            (kiln_nest_area){row, rows, column, columns, sums, BLOCK}, it->scratch);
        return;
    }
    kiln_chain_set_source(&it->chain, sums, BLOCK, row, column);
    it->run_chain(&it->chain, row, rows, column, columns);
}

/* Takes each run of rows that are results to its place. */
static void finish(void *user, const float *sums, int64_t row, int64_t rows, int64_t column,
                   int64_t columns) {
    item *it = user;
    if (!it->drops_rows) {
        finish_run(it, sums, row, rows, column, columns);
        return;
    }
    const kiln_window_axis *h = &it->p->geometry.axis[1], *w = h + 1;
    uint32_t y = (uint32_t)row / (uint32_t)it->l.width;
    uint32_t image = it->images > 1 ? y / (uint32_t)it->l.lines : 0;
    int64_t x = row - y * it->l.width;
    y -= image * (uint32_t)it->l.lines;
    for (int64_t done = 0; done < rows; done += it->l.width - x, x = 0) {
        if (x < it->pixels && y < it->lines)
            finish_run(it, sums + done * BLOCK, (image * h->out + y) * w->out + x,
                       kiln_min(rows - done, it->pixels - x), column, columns);
        if (++y == it->l.lines) y = 0, image++;
    }
}

/* Chooses the item's rows, and copies them unless they are read in place. */
static void begin_rows(item *it, int64_t block) {
    const kiln_cpu_matrix *p = it->p;
    const kiln_window_axis *d = p->geometry.axis, *h = d + 1, *w = d + 2;
    it->pixel = block % p->pixel_blocks * p->item_pixels, block /= p->pixel_blocks;
    it->line = block % p->line_blocks * p->item_lines, block /= p->line_blocks;
    it->image = block % p->image_blocks * p->item_images;
    it->group = block / p->image_blocks;
    it->pixels = kiln_min(p->item_pixels, w->out - it->pixel);
    it->lines = kiln_min(p->item_lines, h->out - it->line);
    it->images = kiln_min(p->item_images, p->geometry.images * d->out - it->image);
    it->first_row = (it->image * h->out + it->line) * w->out + it->pixel;
    it->l = layout_of(&p->depth, d, it->images, it->lines, it->pixels);
    kiln_matrix_product *product = &it->product;
    product->rows = ((it->images - 1) * it->l.lines + it->lines - 1) * it->l.width + it->pixels;
    it->drops_rows = product->rows > it->images * it->lines * it->pixels ||
                     (it->pixels < w->out && it->images * it->lines > 1);

    char *staged = it->scratch;
    int64_t *offsets = (int64_t *)(staged + p->staging_bytes);
    locate_steps(it, offsets);
    product->offsets = offsets;
    const char *a = p->a + it->group * p->pixel_bytes;
    if (p->reads_in_place) {
        product->a_pitch = w->pitch * p->element_bytes;
        product->a = a + it->pixel * product->a_pitch;
        return;
    }
    stage_input(it, a, staged);
    product->a = staged;
    product->a_pitch = it->l.stride * it->l.pixel_bytes;
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const kiln_cpu_matrix *p = parameters;
    item it = {{.a_type = p->a_type,
                .steps = p->depth.steps,
                .step_words = p->depth.step_words,
                .b_pitch = CACHE_LINE,
                .b_second = p->panel_bytes / 2,
                .panel_bytes = p->panel_bytes,
                .ends_at_last_row = p->reads_in_place,
                .pass_rows = p->pass_rows,
                .finish = finish,
                .user = &it},
               p,
               scratch};
    const kiln_nest *nest = kiln_epilogue_nest(&p->epilogue);
    if (nest->is_chained && nest->rank == 2 && nest->links->place == KILN_LINK_SOURCE) {
        it.run_chain = nest->run_chain;
        kiln_nest_bind_chain(nest, &it.chain);
    }
    int64_t first = p->items * task / p->tasks, end = p->items * (task + 1) / p->tasks;
    for (int64_t i = first; i < end; i++) {
        int64_t range = i % p->ranges, panel = p->panels * range / p->ranges;
        if (i == first || !range) begin_rows(&it, i / p->ranges);
        int64_t end_column = kiln_min(p->panels * (range + 1) / p->ranges * BLOCK, p->columns);
        it.first_column = it.group * p->columns + panel * BLOCK;
        it.product.columns = end_column - panel * BLOCK;
        it.product.b = p->b + it.group * p->matrix_bytes + panel * p->panel_bytes;
        it.product.upcoming = it.product.b + p->panel_bytes;
        bool is_cached = i > first && p->ranges == 1 && p->groups == 1 && p->pass_rows == BLOCK;
        it.product.upcoming_bytes = is_cached ? 0 : p->panel_bytes;
        p->kernels->multiply(&it.product);
    }
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const kiln_cpu_matrix *p = parameters;
    if (p->items > 0) kiln_cpu_spread(workers, p->tasks, run_task, p);
}

static int64_t even_part(int64_t total, int64_t most) {
    return kiln_ceil_div(total, kiln_ceil_div(total, kiln_max(most, 1)));
}

static int64_t staged_bytes(const kiln_cpu_matrix *p) {
    return layout_of(&p->depth, p->geometry.axis, p->item_images, p->item_lines, p->item_pixels)
        .bytes;
}

/* Items of about `rows` rows, whose copy has at most `bytes` if any can. */
static void cut_rows(kiln_cpu_matrix *p, int64_t rows, int64_t bytes) {
    const kiln_window_axis *d = p->geometry.axis, *h = d + 1, *w = d + 2;
    const int64_t images = p->geometry.images * d->out;
    for (;; rows = rows * 7 / 8) {
        p->item_pixels =
            kiln_min(w->out, kiln_round_up(even_part(w->out, rows), rows > BLOCK ? BLOCK : SIDE));
        p->item_lines = even_part(h->out, rows / w->out);
        p->item_images = even_part(images, rows / (h->out * w->out));
        /* Under two lines, the lines that items share would be most of each copy. */
        bool is_short = rows <= kiln_max(BLOCK, kiln_min(2 * w->out, 256));
        if (staged_bytes(p) <= (is_short ? p->staging_bytes : bytes)) break;
    }
    p->pixel_blocks = kiln_ceil_div(w->out, p->item_pixels);
    p->line_blocks = kiln_ceil_div(h->out, p->item_lines);
    p->image_blocks = kiln_ceil_div(images, p->item_images);
}

static int64_t row_blocks(const kiln_cpu_matrix *p) {
    return p->groups * p->image_blocks * p->line_blocks * p->pixel_blocks;
}

/* Tries each way to share the work between rows and columns. A thread takes as long as its
 * products, and as fetching its rows and its weights from beyond its own caches. */
static void share_out(kiln_cpu_matrix *p, int64_t rows, int64_t bytes, int threads) {
    const double weights = 0.1, inputs = 0.4; /* cycles for a byte */
    kiln_cpu_matrix best = *p;
    double least = 0;
    for (int64_t parts = 1; parts <= threads; parts++) {
        int64_t most = kiln_ceil_div(rows * p->groups, parts);
        if (p->geometry.axis[1].out > 1) most = kiln_round_up(most, p->geometry.axis[2].out);
        cut_rows(p, most, bytes);
        int64_t blocks = row_blocks(p);
        p->ranges = kiln_max(1, kiln_min(p->panels, threads / parts));
        layout l =
            layout_of(&p->depth, p->geometry.axis, p->item_images, p->item_lines, p->item_pixels);
        double panels = (double)kiln_ceil_div(p->panels, p->ranges);
        double tiles = (double)kiln_ceil_div(p->item_images * p->item_lines * l.width, SIDE);
        double turns = (double)kiln_ceil_div(blocks * p->ranges, threads);
        double cycles = turns * (tiles * panels * (double)(p->depth.steps + 4) * 48 +
                                 inputs * (double)l.bytes) +
                        weights * panels * (double)p->panel_bytes;
        if (parts == 1 || cycles < least) least = cycles, best = *p;
    }
    *p = best;
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    kiln_cpu_matrix *p = parameters;
    int threads = kiln_epilogue_prepare(&p->epilogue, workers);
    int64_t rows = p->geometry.images;
    for (int i = 0; i < 3; i++) rows *= kiln_max(p->geometry.axis[i].out, 0);
    if (rows <= 0) return;
    p->reads_in_place = !p->is_planar && kiln_geometry_join_lines(&p->geometry) &&
                        p->may_read_in_place && rows >= BLOCK;
    p->panels = kiln_ceil_div(p->columns, BLOCK);
    double cycles = (double)(kiln_ceil_div(rows, BLOCK) * p->panels * p->groups) *
                        (double)(p->depth.steps + 4) * 96 +
                    (double)(p->groups * p->matrix_bytes) / 5;
    threads = (int)kiln_min(threads, kiln_cpu_task_count(2 * cycles, threads));

    /* Weights that stay in the second-level cache meet a few rows at a time, in the first. */
    bool weights_stay = p->matrix_bytes <= RESIDENT_BYTES;
    share_out(p, rows, weights_stay ? BRIEF_STAGING_BYTES : p->staging_bytes, threads);
    p->pass_rows = weights_stay ? BLOCK : INT32_MAX;
    p->items = row_blocks(p) * p->ranges;
    p->tasks = kiln_min(p->items, threads > 1 ? 2 * threads : 1);
}

kiln_cpu_matrix *kiln_cpu_matrix_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch, int column_axis,
                                       const kiln_matrix_steps *depth,
                                       const kiln_window_axis *axes) {
    kiln_dtype a_type = m->group->anchor->in[0]->dtype;
    int64_t staging = kiln_max(STAGING_BYTES, kiln_matrix_least_staging(depth, axes));
    staging = kiln_round_up(staging, CACHE_LINE);
    kiln_cpu_matrix *p = kiln_epilogue_begin(
        m, launch,
        &(kiln_epilogue_request){column_axis, a_type == KILN_BFLOAT16 ? KILN_FLOAT32 : KILN_INT32,
                                 .parameter_bytes = sizeof *p,
                                 .scratch_bytes = (size_t)(staging + 8 * depth->steps),
                                 .needs_nest = true});
    p->kernels = m->isa->matrix;
    p->a_type = a_type;
    p->depth = *depth;
    p->staging_bytes = staging;
    return p;
}

void kiln_cpu_matrix_finish(kiln_cpu_launch *launch) {
    launch->kernel->prepare = prepare;
    kiln_cpu_finish(launch, run);
}
