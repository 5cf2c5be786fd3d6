/* RNN, GRU and LSTM. A large batch is shared among the threads for the whole sequence; otherwise
 * they share each step's product. */
#include "base/numbers.h"
#include "cpu/panels.h"
#include "cpu/term.h"

enum { BLOCK_ROWS = 24 };

/* Some of the rows of r, in panels. */
typedef struct {
    const char *data;
    int64_t columns, width, panel_bytes;
} weights;

typedef struct {
    const kiln_isa *isa;
    kiln_recurrent_attrs attrs;
    const float *gates, *extra;
    const int32_t *lengths;
    float *y, *h, *c, *products, *reset_h;
    weights first, candidate; /* a GRU that resets h before its product has two */
    int64_t steps, batch, size, gate_columns;
    int64_t gates_step, gates_row, y_step, y_row;
    int64_t block_rows, blocks, step_tasks;
} recurrent;

/* One step's product for a block of the batch. */
typedef struct {
    const recurrent *r;
    const weights *w;
    const char *rows[BLOCK_ROWS];
    int64_t count, tasks;
    const float *start;
    float *out;
} step_product;

static void multiply_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const step_product *s = parameters;
    const weights *w = s->w;
    kiln_panel_product product = {.a = s->rows,
                                  .a_step = sizeof(float),
                                  .segments = 1,
                                  .depth = s->r->size,
                                  .b_pitch = w->width * (int64_t)sizeof(float),
                                  .rows = s->count,
                                  .start_pitch = s->r->gates_row,
                                  .finish.out_pitch = s->r->gate_columns};
    int64_t panels = kiln_ceil_div(w->columns, w->width), end = panels * (task + 1) / s->tasks;
    for (int64_t panel = panels * task / s->tasks; panel < end; panel++) {
        int64_t column = panel * w->width;
        product.b = w->data + panel * w->panel_bytes;
        product.columns = kiln_min(w->width, w->columns - column);
        product.start = s->start ? s->start + column : NULL;
        product.finish.out = s->out + column;
        s->r->isa->float_tiles->multiply(&product);
    }
}

/* `workers` is NULL within a task. */
static void multiply(step_product *s, const float *x, const kiln_cpu_workers *workers) {
    for (int64_t row = 0; row < s->count; row++)
        s->rows[row] = (const char *)(x + row * s->r->size);
    s->tasks = workers ? s->r->step_tasks : 1;
    if (s->tasks > 1)
        kiln_cpu_spread(workers, s->tasks, multiply_task, s);
    else
        multiply_task(s, 0, NULL);
}

static void update_row(const recurrent *r, int64_t step, int64_t row) {
    const float *gates = r->gates + step * r->gates_step + row * r->gates_row;
    const float *products = r->products + row * r->gate_columns;
    float *y = r->y + step * r->y_step + row * r->y_row, *h = r->h + row * r->size;
    if (step >= r->lengths[row]) {
        memset(y, 0, (size_t)r->size * sizeof(float));
        return;
    }
    if (r->attrs.cell == KILN_CELL_LSTM)
        r->isa->cell->lstm(products, r->extra, r->size, h, r->c + row * r->size);
    else if (r->attrs.cell == KILN_CELL_GRU)
        r->isa->cell->gru(gates, products, r->extra, r->attrs.linear_before_reset, r->size, h);
    else
        r->isa->cell->rnn(products, r->size, h);
    memcpy(y, h, (size_t)r->size * sizeof(float));
}

static void run_block(const recurrent *r, int64_t block, const kiln_cpu_workers *workers) {
    int64_t first = block * r->block_rows, end = kiln_min(r->batch, first + r->block_rows);
    step_product s = {r, .count = end - first};
    for (int64_t step = 0; step < r->steps; step++) {
        const float *gates = r->gates + step * r->gates_step;
        s.w = &r->first;
        s.start = r->attrs.cell == KILN_CELL_GRU ? NULL : gates + first * r->gates_row;
        s.out = r->products + first * r->gate_columns;
        multiply(&s, r->h + first * r->size, workers);
        if (r->candidate.width) {
            for (int64_t row = first; row < end; row++)
                r->isa->cell->gru_reset(gates + row * r->gates_row,
                                        r->products + row * r->gate_columns, r->size,
                                        r->h + row * r->size, r->reset_h + row * r->size);
            s.w = &r->candidate;
            s.out += r->first.columns;
            multiply(&s, r->reset_h + first * r->size, workers);
        }
        for (int64_t row = first; row < end; row++) update_row(r, step, row);
    }
}

static void block_task(const void *parameters, int64_t block, void *scratch) {
    (void)scratch;
    run_block(parameters, block, NULL);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const recurrent *r = parameters;
    if (r->step_tasks)
        for (int64_t block = 0; block < r->blocks; block++) run_block(r, block, workers);
    else
        kiln_cpu_spread(workers, r->blocks, block_task, r);
}

static double step_cycles(double rows, double size, double columns) {
    return columns / KILN_MOST_LANES * ((rows + 3) * size / 2 + rows * 16);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    recurrent *r = parameters;
    int threads = workers->threads;
    if (r->batch <= 0 || r->size <= 0) return;
    double cycles = step_cycles((double)r->batch, (double)r->size, (double)r->gate_columns);
    bool shares_batch = r->batch >= 4 * (int64_t)threads &&
                        kiln_cpu_task_count(cycles * (double)r->steps, threads) > 1;
    int64_t blocks = kiln_round_up(kiln_ceil_div(r->batch, BLOCK_ROWS), shares_batch ? threads : 1);
    r->block_rows = kiln_ceil_div(r->batch, blocks);
    r->blocks = kiln_ceil_div(r->batch, r->block_rows);
    if (!shares_batch)
        r->step_tasks = kiln_min(kiln_cpu_task_count(cycles / (double)r->blocks, threads), threads);
}

typedef struct {
    kiln_panels panels;
    kiln_dim columns;
    int64_t width;
} packed_gates;

static packed_gates pack_gates(kiln_cpu_maker *m, int64_t first, int64_t count) {
    const kiln_operand *r = kiln_cpu_operand(m->group, 1);
    const kiln_shape *shape = &r->value->shape;
    kiln_panel_source source = {
        r->view, r->value->dtype, .depth = kiln_run_of(shape, &r->view, 1),
        .columns = {kiln_dim_times(shape->dim[1], count), r->view.stride[0]}};
    kiln_dim skipped = kiln_dim_mul(kiln_dim_times(shape->dim[1], first), r->view.stride[0]);
    source.view.offset = kiln_dim_add(source.view.offset, skipped);
    int64_t width = kiln_panel_width(m->isa, source.columns.size);
    return (packed_gates){kiln_panels_pack(m, &source, KILN_FLOAT32, width), source.columns.size,
                          width};
}

static void set_weights(kiln_cpu_launch *launch, weights *w, const packed_gates *packed) {
    w->width = packed->width;
    kiln_cpu_set_address(launch, &w->data, packed->panels.address);
    kiln_cpu_set_size(launch, &w->columns, packed->columns);
    kiln_cpu_set_size(launch, &w->panel_bytes, packed->panels.panel_bytes);
}

/* The kernel updates a state where its result lies. */
static kiln_view begin_state(kiln_cpu_maker *m, const kiln_value *initial,
                             const kiln_value *result) {
    kiln_view view = kiln_term_destination(m, result, KILN_FLOAT32, NULL, 2);
    kiln_term_store_value(m, initial, view, KILN_FLOAT32);
    return view;
}

static void set_floats(kiln_cpu_launch *launch, void *field, kiln_view view) {
    kiln_cpu_set_address(launch, field, kiln_cpu_view_address(&view, KILN_FLOAT32));
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    static const int64_t gate_counts[] = {
        [KILN_CELL_RNN] = 1, [KILN_CELL_GRU] = 3, [KILN_CELL_LSTM] = 4};
    const kiln_node *node = m->group->anchor;
    kiln_recurrent_attrs attrs = node->attrs.recurrent;
    bool has_two = attrs.cell == KILN_CELL_GRU && !attrs.linear_before_reset;
    packed_gates first = pack_gates(m, 0, gate_counts[attrs.cell] - has_two), candidate = {0};
    if (has_two) candidate = pack_gates(m, 2, 1);
    kiln_view gates = kiln_term_resident(m, node->in[0], KILN_FLOAT32, NULL, 1);
    kiln_view extra = kiln_term_resident(m, node->in[2], KILN_FLOAT32, NULL, 2);
    kiln_view lengths = kiln_term_resident(m, node->in[5], KILN_INT32, NULL, 1);
    kiln_view h = begin_state(m, node->in[3], node->out[1]);
    kiln_view c = begin_state(m, node->in[4], node->out[2]);
    kiln_view y = kiln_term_destination(m, node->out[0], KILN_FLOAT32, NULL, 1);
    const kiln_dim *size = node->in[0]->shape.dim;

    kiln_cpu_launch launch;
    recurrent *r = kiln_cpu_begin(&launch, m->out, sizeof *r);
    *r = (recurrent){m->isa, attrs};
    set_weights(&launch, &r->first, &first);
    if (has_two) set_weights(&launch, &r->candidate, &candidate);
    if (has_two)
        set_floats(&launch, &r->reset_h,
                   kiln_cpu_temporary(m->out, &node->out[1]->shape, KILN_FLOAT32, NULL));
    set_floats(
        &launch, &r->products,
        kiln_cpu_temporary(m->out, &(kiln_shape){2, {size[1], size[2]}}, KILN_FLOAT32, NULL));
    set_floats(&launch, &r->gates, gates);
    set_floats(&launch, &r->extra, extra);
    set_floats(&launch, &r->y, y);
    set_floats(&launch, &r->h, h);
    set_floats(&launch, &r->c, c);
    kiln_cpu_set_address(&launch, &r->lengths, kiln_cpu_view_address(&lengths, KILN_INT32));
    kiln_cpu_set_size(&launch, &r->steps, size[0]);
    kiln_cpu_set_size(&launch, &r->batch, size[1]);
    kiln_cpu_set_size(&launch, &r->gate_columns, size[2]);
    kiln_cpu_set_size(&launch, &r->size, node->out[1]->shape.dim[1]);
    kiln_cpu_set_size(&launch, &r->gates_step, gates.stride[0]);
    kiln_cpu_set_size(&launch, &r->gates_row, gates.stride[1]);
    kiln_cpu_set_size(&launch, &r->y_step, y.stride[0]);
    kiln_cpu_set_size(&launch, &r->y_row, y.stride[1]);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_recurrent(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!node || node->op != KILN_OP_RECURRENT) return;
    if (!kiln_cpu_fits_float(node->in[0]->dtype) || !kiln_cpu_operand(survey->group, 1)) return;
    const kiln_dim *size = node->in[0]->shape.dim;
    double cycles = step_cycles(kiln_cpu_size_of(survey, size[1]),
                                kiln_cpu_size_of(survey, node->in[1]->shape.dim[1]),
                                kiln_cpu_size_of(survey, size[2]));
    kiln_cpu_offer_add(
        survey, (kiln_cpu_offer){KILN_CPU_CELLS, cycles * kiln_cpu_size_of(survey, size[0]), make});
}
