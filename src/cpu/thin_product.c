/* A matmul of a few rows, or a few columns, with a matrix that is not constant. Packing that matrix
 * would cost more than the product, so each row is multiplied by it where it lies. */
#include "base/numbers.h"
#include "cpu/term.h"

enum { BY_ROWS, BY_COLUMNS };
enum { MOST_VECTORS = 4, PIECE_COLUMNS = 512 };

typedef struct {
    int64_t size, x, matrix, out; /* and three strides */
} outer_axis;

typedef struct {
    const kiln_row_kernels *kernels;
    kiln_row_product first;
    int rank;
    outer_axis axes[KILN_MAX_RANK]; /* the vectors, then the batches */
    int64_t pieces, piece_columns, items, tasks;
} thin_product;

static void multiply_item(const thin_product *t, int64_t item) {
    kiln_row_product p = t->first;
    int64_t column = item % t->pieces * t->piece_columns, rest = item / t->pieces;
    p.columns = kiln_min(t->piece_columns, p.columns - column);
    p.matrix += column * p.column_stride;
    p.out += column;
    for (const outer_axis *axis = t->axes + 1; axis < t->axes + t->rank; axis++) {
        int64_t at = rest % axis->size;
        p.x += at * axis->x, p.matrix += at * axis->matrix, p.out += at * axis->out;
        rest /= axis->size;
    }
    for (int64_t i = 0; i < t->axes->size; i++, p.x += t->axes->x, p.out += t->axes->out) {
        memset(p.out, 0, (size_t)p.columns * sizeof(float));
        t->kernels->add_product(&p);
    }
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const thin_product *t = parameters;
    int64_t end = t->items * (task + 1) / t->tasks;
    for (int64_t item = t->items * task / t->tasks; item < end; item++) multiply_item(t, item);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const thin_product *t = parameters;
    if (t->items > 0) kiln_cpu_spread(workers, t->tasks, run_task, t);
}

static double cycles_for(double rows, double depth, double columns, int lanes) {
    return rows * (2 * (depth + lanes) * (columns + lanes) / lanes + 50);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    thin_product *t = parameters;
    int64_t batches = 1, columns = t->first.columns;
    for (int i = 1; i < t->rank; i++) batches *= t->axes[i].size;
    if (batches <= 0 || columns <= 0) return;
    double cycles = cycles_for((double)(batches * t->axes->size), (double)t->first.depth,
                               (double)columns, workers->lanes);
    int64_t tasks = kiln_cpu_task_count(cycles, workers->threads);
    int64_t share =
        kiln_ceil_div(columns, kiln_ceil_div(kiln_min(tasks, workers->threads), batches));
    t->piece_columns = kiln_round_up(kiln_min(share, PIECE_COLUMNS), KILN_MOST_LANES);
    t->pieces = kiln_ceil_div(columns, t->piece_columns);
    t->items = batches * t->pieces;
    t->tasks = kiln_min(tasks, t->items);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    const kiln_node *node = m->group->anchor;
    const kiln_value *vectors = node->in[offer->variant], *other = node->in[!offer->variant];
    const kiln_shape *shape = &node->out[0]->shape;
    int rank = shape->rank, down = rank - 2 + offer->variant, along = rank - 1 - offer->variant;
    int order[KILN_MAX_RANK];
    kiln_cpu_order_ending(rank, along, order);
    kiln_view x = kiln_term_resident(m, vectors, KILN_FLOAT32, order, 1);
    kiln_view matrix = kiln_term_resident(m, other, KILN_FLOAT32, NULL, 0);
    if (!kiln_dim_is(matrix.stride[down], 1))
        matrix = kiln_term_resident(m, other, KILN_FLOAT32, order, 1);
    kiln_view out = kiln_term_destination(m, node->out[0], KILN_FLOAT32, order, 1);

    kiln_cpu_launch launch;
    thin_product *t = kiln_cpu_begin(&launch, m->out, sizeof *t);
    t->kernels = m->isa->row;
    kiln_cpu_set_address(&launch, &t->first.x, kiln_cpu_view_address(&x, KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &t->first.matrix, kiln_cpu_view_address(&matrix, KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &t->first.out, kiln_cpu_view_address(&out, KILN_FLOAT32));
    kiln_cpu_set_size(&launch, &t->first.depth, other->shape.dim[down]);
    kiln_cpu_set_size(&launch, &t->first.depth_stride, matrix.stride[down]);
    kiln_cpu_set_size(&launch, &t->first.columns, shape->dim[along]);
    kiln_cpu_set_size(&launch, &t->first.column_stride, matrix.stride[along]);
    for (; t->rank < rank - 1; t->rank++) {
        int axis = order[rank - 2 - t->rank];
        outer_axis *to = &t->axes[t->rank];
        kiln_cpu_set_size(&launch, &to->size, shape->dim[axis]);
        kiln_cpu_set_size(&launch, &to->x, x.stride[axis]);
        kiln_cpu_set_size(&launch, &to->matrix, matrix.stride[axis]);
        kiln_cpu_set_size(&launch, &to->out, out.stride[axis]);
    }
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_thin_product(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!node || node->op != KILN_OP_MATMUL || !kiln_cpu_fits_float(node->in[0]->dtype)) return;
    const kiln_shape *shape = &node->out[0]->shape;
    for (int variant = BY_ROWS; variant <= BY_COLUMNS; variant++) {
        const kiln_operand *matrix = kiln_cpu_operand(survey->group, !variant);
        if (!matrix || matrix->view.constant ||
            kiln_dim_highest(shape->dim[shape->rank - 2 + variant]) > MOST_VECTORS)
            continue;
        double columns = kiln_cpu_size_of(survey, shape->dim[shape->rank - 1 - variant]);
        double depth = kiln_cpu_size_of(survey, node->in[0]->shape.dim[shape->rank - 1]);
        double rows = kiln_cpu_count_of(survey, node->out[0]) / columns;
        kiln_cpu_offer_add(survey,
                           (kiln_cpu_offer){KILN_CPU_THIN,
                                            cycles_for(rows, depth, columns, survey->isa->lanes),
                                            make, 0, variant});
    }
}
