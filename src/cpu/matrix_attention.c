/* Attention in BF16 on a matrix unit. An item is a range of one head's queries. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/matrix.h"

#include <math.h>

enum { Q, K, V, BIAS, MASK, OUT, TENSORS };

/* [batch][head][position][element], with distances in bytes. */
typedef struct {
    char *data;
    int64_t stride[3];
} heads;

typedef struct {
    const kiln_matrix_attention_kernels *kernels;
    kiln_matrix_attention whole; /* but for its tensors */
    heads tensors[TENSORS];
    int64_t batches, query_heads, key_heads, blocks, ranges, items, tasks;
    bool zero_masked_rows;
} attention;

static void run_item(const attention *a, int64_t item, void *scratch) {
    int64_t range = item % a->ranges, head = item / a->ranges % a->query_heads;
    int64_t batch = item / a->ranges / a->query_heads;
    int64_t first = a->blocks * range / a->ranges * KILN_MATRIX_BLOCK;
    int64_t end = a->blocks * (range + 1) / a->ranges * KILN_MATRIX_BLOCK;
    kiln_matrix_attention part = a->whole;
    part.queries = kiln_min(end, part.queries) - first;
    part.diagonal += first;
    kiln_matrix_rows *rows[] = {&part.q, &part.k, &part.v, &part.bias, &part.mask, &part.out};
    for (int i = 0; i < TENSORS; i++) {
        const heads *t = &a->tensors[i];
        if (!t->data) continue;
        int64_t at = i == K || i == V ? head / (a->query_heads / a->key_heads) * t->stride[1]
                                      : head * t->stride[1] + first * t->stride[2];
        *rows[i] = (kiln_matrix_rows){t->data + batch * t->stride[0] + at, t->stride[2]};
    }
    a->kernels->attend(&part, scratch);
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const attention *a = parameters;
    int64_t end = a->items * (task + 1) / a->tasks;
    for (int64_t item = a->items * task / a->tasks; item < end; item++) run_item(a, item, scratch);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const attention *a = parameters;
    if (a->items > 0) kiln_cpu_spread(workers, a->tasks, run_task, a);
}

/* Of one head. Packing a key costs about as much as a block of queries does with it. */
static double cycles_for(double queries, double keys, double depths) {
    double blocks = ceil(queries / KILN_MATRIX_BLOCK);
    return (blocks + 1) * keys * depths / 10 + queries * (keys / 2 + 40);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    attention *a = parameters;
    kiln_matrix_attention *whole = &a->whole;
    int64_t matrices = a->batches * a->query_heads;
    if (matrices <= 0 || whole->queries <= 0) return;
    whole->masked_result = a->zero_masked_rows || !whole->keys ? 0 : NAN;
    double cycles = (double)matrices * cycles_for((double)whole->queries, (double)whole->keys,
                                                  (double)(whole->depth + whole->value_depth));
    int64_t tasks = kiln_cpu_task_count(cycles, workers->threads);
    a->blocks = kiln_ceil_div(whole->queries, KILN_MATRIX_BLOCK);
    int64_t wanted = kiln_min(tasks, workers->threads);
    a->ranges =
        kiln_max(kiln_ceil_div(whole->queries, KILN_ATTENDED_QUERIES),
                 kiln_min(a->blocks, matrices % wanted ? kiln_ceil_div(2 * wanted, matrices) : 1));
    a->items = matrices * a->ranges;
    a->tasks = tasks == 1 ? 1 : kiln_min(a->items, tasks * 8);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    static const kiln_dtype types[] = {KILN_BFLOAT16, KILN_BFLOAT16, KILN_BFLOAT16,
                                       KILN_FLOAT32,  KILN_BOOL,     KILN_BFLOAT16};
    const kiln_node *node = m->group->anchor;
    const kiln_attention_attrs *attrs = &node->attrs.attention;
    const kiln_dim *q = node->in[Q]->shape.dim, *v = node->in[V]->shape.dim;
    kiln_view views[TENSORS];
    for (size_t i = 0; i < node->in_count; i++)
        views[i] = kiln_term_resident(m, node->in[i], types[i], NULL, 1);
    views[OUT] = kiln_term_destination(m, node->out[0], types[OUT], NULL, 1);

    kiln_cpu_launch launch;
    attention *a = kiln_cpu_begin(&launch, m->out, sizeof *a);
    *a = (attention){m->isa->matrix->attention,
                     {.depth = kiln_dim_usual(q[3]),
                      .value_depth = kiln_dim_usual(v[3]),
                      .scale = (float)attrs->scale,
                      .zero_nan_rows = attrs->zero_nan_rows},
                     .zero_masked_rows = attrs->zero_masked_rows};
    for (size_t i = 0; i < TENSORS; i++) {
        if (i >= node->in_count && i != OUT) continue;
        kiln_cpu_set_address(&launch, &a->tensors[i].data,
                             kiln_cpu_view_address(&views[i], types[i]));
        for (int axis = 0; axis < 3; axis++)
            kiln_cpu_set_size(
                &launch, &a->tensors[i].stride[axis],
                kiln_dim_times(views[i].stride[axis], (int64_t)kiln_dtype_size(types[i])));
    }
    kiln_cpu_set_size(&launch, &a->batches, q[0]);
    kiln_cpu_set_size(&launch, &a->query_heads, q[1]);
    kiln_cpu_set_size(&launch, &a->key_heads, v[1]);
    kiln_cpu_set_size(&launch, &a->whole.queries, q[2]);
    kiln_cpu_set_size(&launch, &a->whole.keys, v[2]);
    kiln_cpu_set_size(&launch, &a->whole.diagonal, attrs->causal ? attrs->causal_offset : v[2]);
    launch.kernel->scratch_bytes = a->kernels->scratch_bytes(a->whole.depth, a->whole.value_depth);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_matrix_attention(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!survey->isa->matrix || node->in[Q]->dtype != KILN_BFLOAT16) return;
    const kiln_dim *q = node->in[Q]->shape.dim, *v = node->in[V]->shape.dim;
    double cycles = kiln_cpu_size_of(survey, q[0]) * kiln_cpu_size_of(survey, q[1]) *
                    cycles_for(kiln_cpu_size_of(survey, q[2]), kiln_cpu_size_of(survey, v[2]),
                               kiln_cpu_size_of(survey, q[3]) + kiln_cpu_size_of(survey, v[3]));
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_MATRIX_ATTENTION, cycles, make});
}
