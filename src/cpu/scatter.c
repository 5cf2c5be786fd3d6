/* Scatter: a loop nest copies the data, unless it is in place, and the updates are then applied in
 * order. */
#include "cpu/term.h"

typedef struct {
    char *out;
    const char *updates;
    const int64_t *indices;
    int64_t rows, row_bytes, count;
    bool adds;
} scatter;

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    (void)workers;
    const scatter s = *(const scatter *)parameters;
    for (int64_t i = 0; i < s.count; i++) {
        int64_t row = s.indices[i] < 0 ? s.indices[i] + s.rows : s.indices[i];
        if (row < 0 || row >= s.rows) continue;
        char *to = s.out + row * s.row_bytes;
        const char *from = s.updates + i * s.row_bytes;
        if (s.adds)
            for (size_t j = 0; j < (size_t)s.row_bytes / sizeof(float); j++)
                ((float *)to)[j] += ((const float *)from)[j];
        else if (s.row_bytes == sizeof(float))
            memcpy(to, from, sizeof(float));
        else
            memcpy(to, from, (size_t)s.row_bytes);
    }
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    const kiln_value *result = node->out[0];
    kiln_dtype dtype = result->dtype;
    kiln_view indices = kiln_term_resident(m, node->in[1], KILN_INT64, NULL, 1);
    kiln_view updates = kiln_term_resident(m, node->in[2], dtype, NULL, 2);
    kiln_view out = kiln_term_destination(m, result, dtype, NULL, 2);
    if (!m->group->is_in_place) kiln_term_store_value(m, node->in[0], out, dtype);

    kiln_cpu_launch launch;
    scatter *s = kiln_cpu_begin(&launch, m->out, sizeof *s);
    s->adds = node->attrs.scatter.combine == KILN_COMBINE_SUM;
    kiln_cpu_set_address(&launch, &s->out, kiln_cpu_view_address(&out, dtype));
    kiln_cpu_set_address(&launch, &s->updates, kiln_cpu_view_address(&updates, dtype));
    kiln_cpu_set_address(&launch, &s->indices, kiln_cpu_view_address(&indices, KILN_INT64));
    kiln_cpu_set_size(&launch, &s->rows, result->shape.dim[0]);
    kiln_cpu_set_size(&launch, &s->count, node->in[1]->shape.dim[0]);
    kiln_cpu_set_size(&launch, &s->row_bytes,
                      kiln_dim_times(result->shape.dim[1], (int64_t)kiln_dtype_size(dtype)));
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_scatter(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (node->op != KILN_OP_SCATTER) return;
    kiln_combine combine = node->attrs.scatter.combine;
    bool adds_floats = combine == KILN_COMBINE_SUM && node->in[0]->dtype == KILN_FLOAT32;
    if (combine != KILN_COMBINE_REPLACE && !adds_floats) return;
    double cycles =
        kiln_cpu_count_of(survey, node->in[0]) / 4 + 4 * kiln_cpu_count_of(survey, node->in[1]);
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_SCATTER, cycles, make});
}
