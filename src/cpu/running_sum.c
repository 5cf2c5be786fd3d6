/* Cumulative sums of FP32, which are kept in FP64 so that a long one does not drift. */
#include "base/numbers.h"
#include "cpu/term.h"

enum { PIECE = 1024 };

/* The operand is [outer][count][inner], and an item is a piece of the last. */
typedef struct {
    const kiln_row_kernels *kernels;
    const float *x;
    float *out;
    int64_t outer, count, inner, pieces, tasks;
} running_sum;

static void sum_along(const float *x, float *out, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) out[i] = (float)(total += x[i]);
}

static void sum_down(const running_sum *s, int64_t at, int64_t columns) {
    double totals[PIECE];
    memset(totals, 0, (size_t)columns * sizeof *totals);
    for (int64_t i = 0; i < s->count; i++, at += s->inner)
        s->kernels->accumulate(totals, s->x + at, s->out + at, columns);
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const running_sum *s = parameters;
    int64_t items = s->outer * s->pieces;
    for (int64_t item = items * task / s->tasks; item < items * (task + 1) / s->tasks; item++) {
        int64_t column = item % s->pieces * PIECE;
        int64_t at = item / s->pieces * s->count * s->inner + column;
        if (s->inner == 1)
            sum_along(s->x + at, s->out + at, s->count);
        else
            sum_down(s, at, kiln_min(PIECE, s->inner - column));
    }
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    kiln_cpu_spread(workers, ((const running_sum *)parameters)->tasks, run_task, parameters);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    running_sum *s = parameters;
    s->pieces = kiln_ceil_div(s->inner, PIECE);
    double cycles = 2 * (double)(s->outer * s->count * s->inner);
    s->tasks = kiln_min(kiln_cpu_task_count(cycles, workers->threads), s->outer * s->pieces);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    const kiln_shape *shape = &node->in[0]->shape;
    int axis = node->attrs.cumulative.axis;
    kiln_dims *dims = kiln_dims_of(shape->dim[axis]);
    kiln_view x = kiln_term_resident(m, node->in[0], KILN_FLOAT32, NULL, shape->rank);
    kiln_view out = kiln_term_destination(m, node->out[0], KILN_FLOAT32, NULL, shape->rank);

    kiln_cpu_launch launch;
    running_sum *s = kiln_cpu_begin(&launch, m->out, sizeof *s);
    s->kernels = m->isa->row;
    kiln_cpu_set_address(&launch, &s->x, kiln_cpu_view_address(&x, KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &s->out, kiln_cpu_view_address(&out, KILN_FLOAT32));
    kiln_cpu_set_size(&launch, &s->outer, kiln_shape_product(dims, shape, 0, axis));
    kiln_cpu_set_size(&launch, &s->count, shape->dim[axis]);
    kiln_cpu_set_size(&launch, &s->inner, kiln_shape_product(dims, shape, axis + 1, shape->rank));
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_running_sum(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (node->op != KILN_OP_CUMULATIVE || node->attrs.cumulative.combine != KILN_COMBINE_SUM ||
        !kiln_cpu_fits_float(node->in[0]->dtype))
        return;
    double cycles = 2 * kiln_cpu_count_of(survey, node->in[0]);
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_RUNNING_SUM, cycles, make});
}
