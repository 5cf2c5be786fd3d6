/* ArgMax and ArgMin in FP32: a vector pass finds the extreme, and a scan finds where it is. */
#include "base/numbers.h"
#include "cpu/term.h"

#include <math.h>

typedef struct {
    const kiln_row_kernels *kernels;
    const float *x;
    int64_t *out;
    int64_t rows, count, tasks;
    bool largest, last;
} arg_reduce;

/* A NaN beats every number. */
static int64_t position_in(const arg_reduce *a, const float *row) {
    float best =
        a->kernels->along(a->largest ? KILN_COMBINE_MAX : KILN_COMBINE_MIN, row, a->count, NULL);
    int64_t step = a->last ? -1 : 1, at = a->last ? a->count - 1 : 0;
    while (row[at] != best && !isnan(row[at])) at += step;
    return at;
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const arg_reduce *a = parameters;
    for (int64_t row = a->rows * task / a->tasks; row < a->rows * (task + 1) / a->tasks; row++)
        a->out[row] = a->count ? position_in(a, a->x + row * a->count) : 0;
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    kiln_cpu_spread(workers, ((const arg_reduce *)parameters)->tasks, run_task, parameters);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    arg_reduce *a = parameters;
    a->tasks = kiln_min(
        kiln_cpu_task_count((double)a->rows * (double)(a->count + 32), workers->threads), a->rows);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    const kiln_shape *shape = &node->out[0]->shape;
    int axis = node->attrs.arg_reduce.axis, order[KILN_MAX_RANK];
    kiln_cpu_order_ending(shape->rank, axis, order);
    kiln_view x = kiln_term_resident(m, node->in[0], KILN_FLOAT32, order, shape->rank);
    kiln_view out = kiln_term_destination(m, node->out[0], KILN_INT64, order, shape->rank);

    kiln_cpu_launch launch;
    arg_reduce *a = kiln_cpu_begin(&launch, m->out, sizeof *a);
    *a = (arg_reduce){m->isa->row, .largest = node->attrs.arg_reduce.largest,
                      .last = node->attrs.arg_reduce.last};
    kiln_cpu_set_address(&launch, &a->x, kiln_cpu_view_address(&x, KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &a->out, kiln_cpu_view_address(&out, KILN_INT64));
    kiln_cpu_set_size(&launch, &a->count, node->in[0]->shape.dim[axis]);
    kiln_cpu_set_size(&launch, &a->rows,
                      kiln_shape_product(kiln_dims_of(shape->dim[axis]), shape, 0, shape->rank));
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_arg_reduce(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (node->op != KILN_OP_ARG_REDUCE || !kiln_cpu_fits_float(node->in[0]->dtype)) return;
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_ARG_REDUCE,
                                                kiln_cpu_count_of(survey, node->in[0]), make});
}
