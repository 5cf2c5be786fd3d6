#include "base/numbers.h"
#include "cpu/packed.h"

enum {
    MOST_ROWS = 288,    /* in a block, over which one expansion of the weights is spread */
    ROW_MULTIPLE = 48,  /* of every tile's height */
    FEWEST_SHARED = 96, /* rows in a block that is cut only to give each thread one */
    MOST_WIDTH = KILN_MOST_TILE_VECTORS * KILN_MOST_LANES,
    BLOCK_BYTES = 320 << 10, /* of staged rows, to stay in the second-level cache */
    CHUNK_BYTES = 64 << 10,  /* of expanded weights */
    WIDEST_STRIP = 512,
    MATRIX_STRIP = 256, /* columns over which a chunk of the rows stays in the cache */
    CACHE_LINE = 64
};

typedef struct {
    char chunk[CHUNK_BYTES];
    const char *table[MOST_ROWS];
    float sums[MOST_ROWS * MATRIX_STRIP];
} workspace;

static bool is_direct(const kiln_packed_product *p) { return p->rows <= p->most_direct; }

static int64_t record_row_bytes(const kiln_packed_product *p) {
    return p->format.depth / p->format.step * p->direct->record_bytes;
}

/* An odd count of lines, so that rows do not compete for a set of the cache. */
static int64_t narrow_row_bytes(const kiln_packed_product *p) {
    return (2 * p->format.depth / CACHE_LINE | 1) * CACHE_LINE;
}

static int64_t expanded_width(const kiln_packed_product *p) {
    return p->tiles->most_vectors / KILN_PANEL_VECTORS * p->width;
}

static void stage_rows(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const kiln_packed_product *p = parameters;
    int64_t most = p->direct->most_rows, tiles = kiln_ceil_div(p->rows, most);
    int64_t first = tiles * task / p->staging_tasks * most;
    int64_t end = kiln_min(tiles * (task + 1) / p->staging_tasks * most, p->rows);
    if (!is_direct(p)) {
        kiln_block_operand x = {(const char *)(p->x + first * p->x_pitch), 4 * p->x_pitch, 1};
        static const kiln_block_constants none;
        kiln_cpu_block block = {end - first, p->format.depth, .in = {&x}, .constants = &none};
        block.out_pitch = narrow_row_bytes(p);
        block.out = p->staged + first * block.out_pitch;
        p->narrow(&block);
        return;
    }
    for (int64_t row = first; row < end; row++) {
        int64_t top = row - row % most, record = p->direct->record_bytes;
        p->direct->stage(&p->format, p->x + row * p->x_pitch,
                         p->staged + top * record_row_bytes(p) + (row - top) * record,
                         kiln_min(most, p->rows - top) * record);
    }
}

static void multiply_directly(const kiln_packed_product *p, kiln_nest_area at, workspace *space) {
    const int64_t most = p->direct->most_rows, row_bytes = record_row_bytes(p);
    kiln_packed_tile tile = {&p->format, p->weights + at.column / p->width * p->format.panel_bytes};
    tile.finish = kiln_epilogue_at(&p->epilogue, at.row, at.column, space->sums, at.columns);
    for (; tile.column < at.columns; tile.column += p->width) {
        tile.columns = kiln_min(p->width, at.columns - tile.column);
        for (int64_t row = 0; row < at.rows; row += most) {
            tile.rows = kiln_min(most, at.rows - row);
            tile.records = p->staged + (at.row + row) * row_bytes;
            tile.row = row;
            p->direct->multiply(&tile);
        }
        tile.panel += p->format.panel_bytes;
    }
}

static void multiply_expanded(const kiln_packed_product *p, kiln_nest_area at, workspace *space) {
    const kiln_panel_format *f = &p->format;
    const int64_t pitch = 4 * expanded_width(p);
    const int64_t chunks = kiln_ceil_div(f->depth * pitch, CHUNK_BYTES);
    const int64_t chunk = kiln_round_up(kiln_ceil_div(f->depth, chunks), KILN_LONGEST_STEP);
    for (int64_t row = 0; row < at.rows; row++)
        space->table[row] = (const char *)(p->x + (at.row + row) * p->x_pitch);
    kiln_finish last = kiln_epilogue_at(&p->epilogue, at.row, at.column, space->sums, at.columns);
    kiln_finish partial = {.bias = last.bias, .out = space->sums, .out_pitch = at.columns};
    kiln_panel_product product = {.a = space->table,
                                  .a_step = 4,
                                  .segments = 1,
                                  .b = space->chunk,
                                  .b_pitch = pitch,
                                  .rows = at.rows,
                                  .columns = at.columns,
                                  .start_pitch = at.columns};
    for (int64_t first = 0; first < f->depth; first += chunk, product.start = space->sums) {
        int64_t terms = kiln_min(chunk, f->depth - first);
        for (int64_t column = 0; column < at.columns; column += p->width)
            p->expand(&(kiln_panel_expansion){
                f, p->weights + (at.column + column) / p->width * f->panel_bytes, first, terms,
                p->tiles->b_type, space->chunk + 4 * column, pitch});
        product.a_offset = 4 * first;
        product.depth = terms;
        product.finish = first + terms < f->depth ? partial : last;
        p->tiles->multiply(&product);
    }
}

/* Adds a block of the matrix unit's sums to what came before, by a chain. */
typedef struct {
    kiln_chain_fn *run;
    kiln_bound_chain chain;
    kiln_link links[6];
    int64_t column;
} adder;

static void add_link(adder *a, kiln_link_kind kind, const float *rows, int64_t pitch,
                     float number) {
    a->links[a->chain.count] = (kiln_link){kind, .number = number};
    a->chain.memory[a->chain.count++] = (kiln_link_rows){(char *)rows, 4 * pitch};
}

static void aim_adder(adder *a, const float *start, int64_t start_pitch, const kiln_finish *f) {
    a->chain = (kiln_bound_chain){a->links};
    add_link(a, KILN_LINK_LOAD_FLOATS, NULL, 0, 0);
    if (start) add_link(a, KILN_LINK_ADD_FLOATS, start, start_pitch, 0);
    if (f->residual) add_link(a, KILN_LINK_ADD_FLOATS, f->residual, f->residual_pitch, 0);
    if (f->clamps) add_link(a, KILN_LINK_AT_LEAST, NULL, 0, f->low);
    if (f->clamps) add_link(a, KILN_LINK_AT_MOST, NULL, 0, f->high);
    add_link(a, KILN_LINK_STORE_FLOATS, f->out, f->out_pitch, 0);
}

static void add_sums(void *user, const float *sums, int64_t row, int64_t rows, int64_t column,
                     int64_t columns) {
    adder *a = user;
    kiln_chain_set_source(&a->chain, sums, KILN_MATRIX_BLOCK, row, a->column + column);
    a->run(&a->chain, row, rows, a->column + column, columns);
}

static void multiply_in_matrix_unit(const kiln_packed_product *p, kiln_nest_area at,
                                    workspace *space) {
    enum {
        STEP = 2 * KILN_MATRIX_SIDE,
        PITCH = 4 * KILN_MATRIX_BLOCK,
        MOST_TERMS = 2 * CHUNK_BYTES / PITCH
    };
    const kiln_panel_format *f = &p->format;
    const int64_t chunks = kiln_ceil_div(f->depth, MOST_TERMS);
    const int64_t chunk = kiln_round_up(kiln_ceil_div(f->depth, chunks), KILN_LONGEST_STEP);
    const kiln_finish last =
        kiln_epilogue_at(&p->epilogue, at.row, at.column, space->sums, at.columns);
    const kiln_finish partial = {.out = space->sums, .out_pitch = at.columns};
    int64_t offsets[MOST_TERMS / STEP];
    for (int64_t i = 0; i < MOST_TERMS / STEP; i++) offsets[i] = i * 2 * STEP;
    adder a = {p->run_chain};
    kiln_matrix_product product = {KILN_BFLOAT16,
                                   .b = space->chunk,
                                   .offsets = offsets,
                                   .a_pitch = narrow_row_bytes(p),
                                   .step_words = KILN_MATRIX_SIDE,
                                   .b_pitch = PITCH,
                                   .rows = at.rows,
                                   .pass_rows = at.rows,
                                   .b_second = PITCH / 2,
                                   .finish = add_sums,
                                   .user = &a};
    for (int64_t first = 0; first < f->depth; first += chunk) {
        const int64_t terms = kiln_min(chunk, f->depth - first);
        aim_adder(&a, first ? space->sums : last.bias, first ? at.columns : 0,
                  first + terms < f->depth ? &partial : &last);
        product.a = p->staged + at.row * product.a_pitch + 2 * first;
        product.steps = terms / STEP;
        product.upcoming_bytes = f->panel_bytes * terms / f->depth;
        for (a.column = 0; a.column < at.columns; a.column += p->width) {
            const char *panel = p->weights + (at.column + a.column) / p->width * f->panel_bytes;
            p->expand(&(kiln_panel_expansion){f, panel, first, terms, KILN_BFLOAT16, space->chunk,
                                              PITCH});
            product.columns = kiln_min(p->width, at.columns - a.column);
            product.upcoming = panel + f->panel_bytes + f->panel_bytes * first / f->depth;
            p->matrix->multiply(&product);
        }
    }
}

/* An item is a block of rows by a strip of columns. */
static void run_task(const void *parameters, int64_t task, void *scratch) {
    const kiln_packed_product *p = parameters;
    workspace *space = scratch;
    int64_t items = p->row_blocks * p->strips;
    for (int64_t item = items * task / p->tasks; item < items * (task + 1) / p->tasks; item++) {
        kiln_nest_area at = {item / p->strips * p->block_rows,
                             .column = item % p->strips * p->strip_columns, .source = space->sums};
        at.rows = kiln_min(p->block_rows, p->rows - at.row);
        at.source_pitch = at.columns = kiln_min(p->strip_columns, p->columns - at.column);
        if (is_direct(p))
            multiply_directly(p, at, space);
        else if (p->matrix)
            multiply_in_matrix_unit(p, at, space);
        else
            multiply_expanded(p, at, space);
        kiln_epilogue_flush(&p->epilogue, at, scratch);
    }
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const kiln_packed_product *p = parameters;
    if (p->rows <= 0) return;
    if (is_direct(p) || p->narrow) kiln_cpu_spread(workers, p->staging_tasks, stage_rows, p);
    kiln_cpu_spread(workers, p->tasks, run_task, p);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    kiln_packed_product *p = parameters;
    int threads = kiln_epilogue_prepare(&p->epilogue, workers);
    if (p->rows <= 0) return;
    int64_t panels = kiln_ceil_div(p->columns, p->width);
    double terms = (double)p->rows * (double)p->format.depth;
    /* A core reads about four bytes a cycle from memory. */
    int64_t tasks = kiln_cpu_task_count(
        (double)panels * ((double)p->format.panel_bytes / 4 + terms / 2), threads);
    p->staging_tasks =
        kiln_min(kiln_cpu_task_count(terms, threads), kiln_ceil_div(p->rows, p->direct->most_rows));

    /* Each strip reads its rows anew, which a matrix unit would spend most of its time waiting for.
     */
    bool in_matrix_unit = !is_direct(p) && p->matrix;
    if (in_matrix_unit) tasks = kiln_min(tasks, threads);
    int64_t most = is_direct(p) ? BLOCK_BYTES / record_row_bytes(p) : MOST_ROWS;
    most = kiln_min(kiln_max(most / ROW_MULTIPLE, 1) * ROW_MULTIPLE, MOST_ROWS);
    int64_t unit = is_direct(p) || in_matrix_unit ? p->width : expanded_width(p);
    int64_t units = kiln_ceil_div(p->columns, unit);
    int64_t blocks = kiln_max(kiln_ceil_div(p->rows, most),
                              kiln_min(kiln_ceil_div(tasks, units), p->rows / FEWEST_SHARED));
    p->block_rows = kiln_round_up(kiln_ceil_div(p->rows, blocks), ROW_MULTIPLE / 3);
    p->row_blocks = kiln_ceil_div(p->rows, p->block_rows);

    /* Few rows take wide strips, since an epilogue's nest costs something each time it is run. */
    int64_t widest = kiln_min(WIDEST_STRIP, 4096 / kiln_min(p->rows, p->block_rows));
    if (in_matrix_unit) widest = MATRIX_STRIP;
    int64_t strip = kiln_min(kiln_max(widest, MOST_WIDTH) / unit, units * p->row_blocks / tasks);
    p->strip_columns = unit * (is_direct(p) || in_matrix_unit ? kiln_max(strip, 1) : 1);
    p->strips = kiln_ceil_div(p->columns, p->strip_columns);
    p->tasks = tasks == 1 ? 1 : kiln_min(p->row_blocks * p->strips, 2 * tasks);
}

kiln_packed_product *kiln_packed_product_begin(kiln_cpu_maker *m, kiln_cpu_launch *launch) {
    kiln_epilogue_request request = {m->group->anchor->out[0]->shape.rank - 1, KILN_FLOAT32, true,
                                     sizeof(kiln_packed_product), sizeof(workspace)};
    kiln_packed_product *p = kiln_epilogue_begin(m, launch, &request);
    p->width = KILN_PANEL_VECTORS * (int64_t)m->isa->lanes;
    p->expand = m->isa->expand_panel;
    return p;
}

void kiln_packed_product_finish(kiln_cpu_launch *launch, kiln_packed_product *p, kiln_dim rows) {
    kiln_dim direct = kiln_dim_min(rows, kiln_cpu_constant(launch->out, p->most_direct));
    kiln_dim bytes = kiln_dim_times(direct, record_row_bytes(p));
    if (p->narrow)
        bytes = kiln_dim_max(
            bytes, kiln_dim_times(kiln_dim_plus(rows, KILN_MATRIX_SIDE), narrow_row_bytes(p)));
    kiln_address staged = {kiln_add_workspace(launch->out, bytes),
                           kiln_cpu_constant(launch->out, 0)};
    kiln_cpu_set_address(launch, &p->staged, staged);
    kiln_cpu_set_size(launch, &p->rows, rows);
    launch->kernel->prepare = prepare;
    kiln_cpu_finish(launch, run);
}
