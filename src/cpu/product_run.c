#include "base/numbers.h"
#include "cpu/product.h"

#include <math.h>

enum {
    MOST_ROWS = 264,      /* in a block, over which one pass of the weights is spread */
    STRIP_ROWS = 48,      /* whose sums fit in the first-level cache */
    TILE_MULTIPLE = 24,   /* of every tile's height */
    MOST_POINTERS = 4096, /* in a block's table */
    MOST_WIDTH = KILN_MOST_TILE_VECTORS * KILN_MOST_LANES,
    CHUNK_BYTES = 200 << 10,   /* of a panel, to share the second-level cache with the next and A */
    RESIDENT_BYTES = 256 << 10 /* weights that stay in that cache from block to block */
};

typedef struct {
    float sums[MOST_ROWS * MOST_WIDTH];
    const char *table[];
} workspace;

/* Points one tap of `count` neighbouring results at the input, or at the padding. */
static void point_at_row(const kiln_cpu_product *p, const char *row, int64_t x, int64_t count,
                         const char **table) {
    typedef uintptr_t pair __attribute__((vector_size(2 * sizeof(uintptr_t))));
    const kiln_window_axis *w = &p->geometry.axis[2];
    const int64_t stride = w->stride, pitch = w->pitch * p->element_bytes;
    const char *padding = p->padding;
    int64_t i = 0;
    while (count > 0 && (!row || x + (count - 1) * stride >= w->in)) table[--count] = padding;
    for (; i < count && x < 0; i++, x += stride) table[i] = padding;
    const uintptr_t step = (uintptr_t)(stride * pitch);
    pair next = (pair){0, step} + ((uintptr_t)row + (uintptr_t)(x * pitch));
    for (; i + 4 <= count; i += 4, next += 4 * step) {
        pair later = next + 2 * step;
        memcpy((void *)&table[i], &next, sizeof next);
        memcpy((void *)&table[i + 2], &later, sizeof later);
    }
    for (uintptr_t at = next[0]; i < count; i++, at += step) table[i] = (const char *)at;
}

static void fill_table(const kiln_cpu_product *p, const char *a, int64_t first, int64_t rows,
                       const char **table) {
    const kiln_window_axis *d = &p->geometry.axis[0], *h = d + 1, *w = d + 2;
    int64_t x = first % w->out, line = first / w->out, y = line % h->out, plane = line / h->out;
    int64_t z = plane % d->out, image = plane / d->out;
    for (int64_t done = 0, count; done < rows; done += count, x = 0) {
        count = kiln_min(rows - done, w->out - x);
        const char **entry = table + done;
        for (int64_t k = 0, in_z = z * d->stride - d->pad; k < d->taps; k++, in_z += d->dilation)
            for (int64_t j = 0, in_y = y * h->stride - h->pad; j < h->taps;
                 j++, in_y += h->dilation) {
                bool inside = in_z >= 0 && in_z < d->in && in_y >= 0 && in_y < h->in;
                int64_t at = image * p->geometry.image_pitch + in_z * d->pitch + in_y * h->pitch;
                for (int64_t i = 0; i < w->taps; i++, entry += rows)
                    point_at_row(p, inside ? a + at * p->element_bytes : NULL,
                                 x * w->stride - w->pad + i * w->dilation, count, entry);
            }
        if (++y == h->out) y = 0, z++;
        if (z == d->out) z = 0, image++;
    }
}

/* A block of rows by one panel. */
typedef struct {
    const char *b, *upcoming; /* what to fetch during the last chunk */
    int64_t upcoming_bytes;
    const int32_t *offsets;
    int64_t row, rows, column, columns; /* in the result */
    workspace *space;
} patch;

/* The last chunk of the depth: finishes the sums, a strip at a time if a nest follows. */
static void finish_patch(const kiln_cpu_product *p, const patch *at, kiln_panel_product chunk) {
    int64_t strip = p->epilogue.nest_offset ? STRIP_ROWS * MOST_WIDTH / p->width : at->rows;
    chunk.upcoming = at->upcoming;
    for (int64_t done = 0; done < at->rows; done += chunk.rows) {
        chunk.rows = at->rows - done < strip + strip / 4 ? at->rows - done : strip;
        float *sums = at->space->sums + (chunk.start ? done * at->columns : 0);
        if (chunk.start) chunk.start = sums;
        kiln_epilogue_aim(&p->epilogue, at->row + done, at->column, sums, at->columns,
                          &chunk.finish);
        if (at->offsets) chunk.finish.bias = (const float *)at->offsets;
        chunk.upcoming_bytes = at->upcoming_bytes * chunk.rows / at->rows;
        p->tiles->multiply(&chunk);
        kiln_epilogue_flush(&p->epilogue,
                            (kiln_nest_area){at->row + done, chunk.rows, at->column, at->columns,
                                             sums, at->columns},
                            at->space);
        chunk.a += chunk.rows;
        chunk.upcoming += chunk.upcoming_bytes;
    }
}

static void multiply_patch(const kiln_cpu_product *p, const patch *at) {
    const float *bias = p->epilogue.finish.bias ? p->epilogue.finish.bias + at->column : NULL;
    kiln_panel_product chunk = {.a_pitch = at->rows,
                                .a_step = p->a_step,
                                .b = at->b,
                                .b_pitch = p->b_pitch,
                                .rows = at->rows,
                                .columns = at->columns,
                                .start_pitch = at->columns,
                                .finish = {.bias = at->offsets ? (const float *)at->offsets : bias,
                                           .out = at->space->sums,
                                           .out_pitch = at->columns}};
    for (int64_t segment = 0, word = 0;;) {
        chunk.a = at->space->table + segment * at->rows;
        chunk.a_offset = word * p->a_step;
        chunk.segments = kiln_min(p->chunk_segments, p->segments - segment);
        chunk.depth = kiln_min(p->chunk_depth, p->depth - word);
        word += chunk.depth;
        if (word == p->depth) word = 0, segment += chunk.segments;
        int64_t bytes = chunk.segments * chunk.depth * p->b_pitch;
        if (segment == p->segments) break;
        chunk.upcoming = chunk.b + bytes;
        chunk.upcoming_bytes = bytes;
        p->tiles->multiply(&chunk);
        chunk.start = at->space->sums;
        chunk.b += bytes;
    }
    finish_patch(p, at, chunk);
}

/* Weights that stay in the cache need no fetching, so then it is the input of the next block, which
 * is taken to advance evenly. */
static void choose_upcoming(const kiln_cpu_product *p, patch *at, int64_t row, int64_t panel,
                            const char *matrix) {
    if (p->input_per_row) {
        at->upcoming_bytes = p->input_per_row * p->block_rows / p->panels;
        at->upcoming =
            p->a + p->input_lead + (row + at->rows) * p->input_per_row + panel * at->upcoming_bytes;
        return;
    }
    at->upcoming = panel + 1 < p->panels || p->row_blocks == 1 ? at->b + p->panel_bytes : matrix;
    at->upcoming_bytes =
        p->b_pitch == p->width * 4 ? p->chunk_segments * p->chunk_depth * p->b_pitch : 0;
}

/* An item is one batch's block of rows by a range of panels. */
static void multiply_item(const kiln_cpu_product *p, int64_t item, workspace *space) {
    int64_t first_panel = item % p->panel_ranges * p->task_panels;
    int64_t block = item / p->panel_ranges, batch = block / p->row_blocks;
    int64_t row = block % p->row_blocks * p->block_rows, a_at = 0, matrix = 0, rest = batch;
    for (const kiln_cpu_product_batch *axis = p->batch; axis < p->batch + p->batch_rank; axis++) {
        a_at += rest % axis->size * axis->a_pitch;
        matrix += rest % axis->size * axis->b_matrices;
        rest /= axis->size;
    }
    patch at = {.row = row + (p->batches_are_groups ? 0 : batch * p->rows),
                .rows = kiln_min(p->block_rows, p->rows - row),
                .space = space};
    fill_table(p, p->a + a_at * p->element_bytes, row, at.rows, space->table);

    const char *b = p->b + matrix * p->matrix_bytes;
    int64_t end = kiln_min(p->panels, first_panel + p->task_panels);
    for (int64_t panel = first_panel; panel < end; panel++) {
        int64_t column = panel * p->width;
        at.b = b + panel * p->panel_bytes;
        choose_upcoming(p, &at, row, panel, b);
        at.offsets = p->offsets ? p->offsets + matrix * p->columns + column : NULL;
        at.column = column + (p->batches_are_groups ? batch * p->columns : 0);
        at.columns = kiln_min(p->width, p->columns - column);
        multiply_patch(p, &at);
    }
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const kiln_cpu_product *p = parameters;
    int64_t end = p->items * (task + 1) / p->tasks;
    for (int64_t item = p->items * task / p->tasks; item < end; item++)
        multiply_item(p, item, scratch);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const kiln_cpu_product *p = parameters;
    if (p->items > 0) kiln_cpu_spread(workers, p->tasks, run_task, p);
}

static int64_t even_part(int64_t total, int64_t most) {
    return total > 0 ? kiln_ceil_div(total, kiln_ceil_div(total, kiln_max(most, 1))) : 0;
}

static void choose_chunks(kiln_cpu_product *p) {
    int64_t words = CHUNK_BYTES / (p->width * 4);
    p->chunk_depth = even_part(p->depth, words);
    p->chunk_segments =
        p->chunk_depth < p->depth ? 1 : even_part(p->segments, words / kiln_max(p->depth, 1));
}

/* Threads share out whichever of the weights and the rows is larger, so that less is read twice. */
static void choose_blocks(kiln_cpu_product *p, int64_t tasks) {
    int64_t weight_bytes = p->panels * p->width * 4 * p->segments * p->depth;
    /* Short blocks keep their input and sums in the first-level cache, and share out evenly. */
    bool is_short =
        weight_bytes <= RESIDENT_BYTES && (p->panels > 1 || p->epilogue.nest_offset || tasks > 1);
    int64_t most = is_short ? STRIP_ROWS * MOST_WIDTH / p->width : MOST_ROWS;
    most =
        kiln_min(kiln_min(most, MOST_ROWS), kiln_max(TILE_MULTIPLE, MOST_POINTERS / p->segments));
    int64_t blocks = kiln_ceil_div(p->rows, most), ranges = 1;
    int64_t wanted = kiln_ceil_div(tasks, p->batches);
    if (p->columns * p->segments > p->rows)
        ranges = kiln_min(p->panels, kiln_ceil_div(wanted, blocks));
    int64_t shortest = ranges > 1 ? STRIP_ROWS : TILE_MULTIPLE;
    blocks = kiln_max(blocks, kiln_min(kiln_ceil_div(wanted, ranges), p->rows / shortest));
    ranges = kiln_min(p->panels, kiln_ceil_div(wanted, blocks));
    p->block_rows = kiln_ceil_div(p->rows, blocks);
    p->row_blocks = kiln_ceil_div(p->rows, p->block_rows);
    p->task_panels = p->panels / ranges;
    p->panel_ranges = kiln_ceil_div(p->panels, p->task_panels);
}

static void choose_streaming(kiln_cpu_product *p) {
    const kiln_window_axis *h = &p->geometry.axis[1], *w = h + 1;
    int64_t pitch = w->pitch * p->element_bytes;
    if (p->row_blocks <= 2 || p->panels * p->panel_bytes > RESIDENT_BYTES || p->batches > 1) return;
    if (pitch <= 0 || pitch > 2 * p->depth * p->a_step) return;
    p->input_per_row =
        h->out > 1 ? h->stride * h->pitch * p->element_bytes / w->out : w->stride * pitch;
    p->input_lead = ((h->taps - 1) * h->dilation - h->pad) * h->pitch * p->element_bytes;
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    kiln_cpu_product *p = parameters;
    int threads = kiln_epilogue_prepare(&p->epilogue, workers);
    kiln_geometry_join_lines(&p->geometry);
    p->rows = p->geometry.images;
    p->segments = p->batches = 1;
    for (int i = 0; i < 3; i++) {
        p->rows *= p->geometry.axis[i].out;
        p->segments *= p->geometry.axis[i].taps;
    }
    for (int i = 0; i < p->batch_rank; i++) p->batches *= p->batch[i].size;
    p->panels = kiln_ceil_div(p->columns, p->width);
    if (p->rows <= 0 || p->batches <= 0 || p->panels <= 0) return;
    double vectors = (double)(p->batches * p->panels * p->width) / workers->lanes;
    double cycles = vectors * (double)(p->rows + 4) * (double)(p->segments * p->depth + 8) / 2;
    int64_t tasks = kiln_cpu_task_count(cycles, threads);
    choose_chunks(p);
    choose_blocks(p, tasks);
    choose_streaming(p);
    p->items = p->batches * p->row_blocks * p->panel_ranges;
    p->tasks = tasks == 1 ? 1 : kiln_min(p->items, tasks * 8);
}

kiln_cpu_product *kiln_cpu_product_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch,
                                         const kiln_tile_kernels *tiles, int column_axis,
                                         int64_t segments) {
    size_t pointers = (size_t)kiln_max(MOST_POINTERS, TILE_MULTIPLE * segments);
    bool is_float = tiles->a_type == KILN_FLOAT32 || tiles->a_type == KILN_BFLOAT16;
    kiln_epilogue_request request = {column_axis, is_float ? KILN_FLOAT32 : KILN_INT32, true,
                                     sizeof(kiln_cpu_product),
                                     sizeof(workspace) + pointers * sizeof(char *)};
    kiln_cpu_product *p = kiln_epilogue_begin(m, launch, &request);
    p->tiles = tiles;
    p->element_bytes = (int64_t)kiln_dtype_size(tiles->a_type);
    return p;
}

void kiln_cpu_product_finish(kiln_cpu_launch *launch) {
    launch->kernel->prepare = prepare;
    kiln_cpu_finish(launch, run);
}

/* A step of the depth is bound by the multipliers, the loads or the wait for the last sum. */
static double panel_cycles(const kiln_tile_kernels *tiles, double vectors, double rows) {
    if (vectors <= 0) return 0;
    double count = ceil(rows / tiles->rows[(int)vectors]), height = rows / count;
    return count * fmax(4, height * vectors / 2 + (height + vectors) / 12 + (vectors == 1));
}

double kiln_cpu_product_cycles(const kiln_isa *isa, const kiln_tile_kernels *tiles, int vectors,
                               double rows, double depth, double columns) {
    double all = ceil(columns / isa->lanes), whole = floor(all / vectors);
    double step = whole * panel_cycles(tiles, vectors, rows) +
                  panel_cycles(tiles, all - whole * vectors, rows);
    return step * (depth / tiles->products_per_lane + 4);
}
