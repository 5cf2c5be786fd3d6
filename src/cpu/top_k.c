/* Top-k in FP32. The best so far are a heap with the worst on top, so most of a long row is passed
 * over by one comparison for each block. */
#include "base/numbers.h"
#include "cpu/term.h"

#include <math.h>

enum { BLOCK = 64 };

typedef struct {
    const kiln_row_kernels *kernels;
    const float *x;
    float *values;
    uint64_t *indices; /* a row's heap is built here */
    int64_t rows, count, k, tasks;
    bool largest;
} top_k;

/* A better element has a larger key. NaN is above every number, and the earlier wins a tie. */
static uint64_t key_of(const top_k *t, const float *row, int64_t index) {
    float x = row[index] + 0.0F; /* which joins the two zeros */
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint32_t rank = isnan(x) ? UINT32_MAX : bits ^ (bits >> 31 ? UINT32_MAX : 0x80000000);
    return (uint64_t)(t->largest ? rank : ~rank) << 32 | ~(uint32_t)index;
}

static uint32_t index_of(uint64_t key) { return ~(uint32_t)key; }

static void sift_down(uint64_t *heap, int64_t count, int64_t at, uint64_t key) {
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count) child += heap[child + 1] < heap[child];
        if (heap[child] >= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

/* A NaN on either side leaves it to the keys. */
static bool is_beaten(const top_k *t, float x, float worst) {
    return t->largest ? x <= worst : x >= worst;
}

static void rank_row(const top_k *t, const float *row, uint64_t *heap, float *values) {
    const int64_t k = t->k;
    for (int64_t i = k; i-- > 0;) sift_down(heap, k, i, key_of(t, row, i));
    float worst = row[index_of(*heap)];
    kiln_combine best = t->largest ? KILN_COMBINE_MAX : KILN_COMBINE_MIN;
    for (int64_t first = k; first < t->count; first += BLOCK) {
        int64_t end = kiln_min(t->count, first + BLOCK);
        if (is_beaten(t, t->kernels->along(best, row + first, end - first, NULL), worst)) continue;
        for (int64_t i = first; i < end; i++) {
            if (is_beaten(t, row[i], worst) || key_of(t, row, i) < *heap) continue;
            sift_down(heap, k, 0, key_of(t, row, i));
            worst = row[index_of(*heap)];
        }
    }
    for (int64_t left = k; left-- > 0;) {
        uint32_t index = index_of(*heap);
        sift_down(heap, left, 0, heap[left]);
        heap[left] = index;
        values[left] = row[index];
    }
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const top_k *t = parameters;
    for (int64_t row = t->rows * task / t->tasks; row < t->rows * (task + 1) / t->tasks; row++)
        rank_row(t, t->x + row * t->count, t->indices + row * t->k, t->values + row * t->k);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const top_k *t = parameters;
    if (t->k > 0) kiln_cpu_spread(workers, t->tasks, run_task, t);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    top_k *t = parameters;
    double cycles = (double)t->rows * (double)(t->count + 100 * t->k);
    t->tasks = kiln_min(kiln_cpu_task_count(cycles, workers->threads), t->rows);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    kiln_view x = kiln_term_resident(m, node->in[0], KILN_FLOAT32, NULL, 2);
    kiln_view values = kiln_term_destination(m, node->out[0], KILN_FLOAT32, NULL, 2);
    kiln_view indices = kiln_term_destination(m, node->out[1], KILN_INT64, NULL, 2);

    kiln_cpu_launch launch;
    top_k *t = kiln_cpu_begin(&launch, m->out, sizeof *t);
    *t = (top_k){m->isa->row, .largest = node->attrs.top_k.largest};
    kiln_cpu_set_address(&launch, &t->x, kiln_cpu_view_address(&x, KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &t->values, kiln_cpu_view_address(&values, KILN_FLOAT32));
    kiln_cpu_set_address(&launch, &t->indices, kiln_cpu_view_address(&indices, KILN_INT64));
    kiln_cpu_set_size(&launch, &t->rows, node->in[0]->shape.dim[0]);
    kiln_cpu_set_size(&launch, &t->count, node->in[0]->shape.dim[1]);
    kiln_cpu_set_size(&launch, &t->k, node->attrs.top_k.k);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_top_k(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (node->op != KILN_OP_TOP_K || !kiln_cpu_fits_float(node->in[0]->dtype)) return;
    kiln_cpu_offer_add(
        survey, (kiln_cpu_offer){KILN_CPU_TOP_K, kiln_cpu_count_of(survey, node->in[0]), make});
}
