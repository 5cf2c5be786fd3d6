/* Primitives that sort: top-k and non-maximum suppression. */
#include "graph/ops/elements.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    kiln_number value;
    int64_t index;
    kiln_dtype dtype;
    int direction;
} entry;

static int entry_order(const void *first, const void *second) {
    const entry *x = first, *y = second;
    int order = x->direction * kiln_number_order(x->dtype, x->value, y->value);
    return order ? order : (x->index > y->index) - (x->index < y->index);
}

static void sort_row(const kiln_tensor *tensor, int64_t row, bool largest, entry *entries) {
    int64_t length = tensor->shape[tensor->rank - 1];
    for (int64_t i = 0; i < length; i++)
        entries[i] =
            (entry){kiln_number_load(tensor, row * length + i), i, tensor->dtype, largest ? -1 : 1};
    qsort(entries, length, sizeof *entries, entry_order);
}

static void infer_top_k(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_rank(b, node->in[0], 2, "the operand");
    kiln_require_at_most(b, node->attrs.top_k.k, out->shape.dim[1],
                         "k must be at most the axis's size");
    out[0].shape.dim[1] = node->attrs.top_k.k;
    out[1] = (kiln_type){KILN_INT64, out[0].shape};
}

static void evaluate_top_k(const kiln_evaluation *e) {
    entry *entries = KILN_NEW(e->arena, entry, e->in->shape[1]);
    int64_t k = e->out->shape[1];
    for (int64_t r = 0; r < e->in->shape[0]; r++) {
        sort_row(e->in, r, e->attrs->top_k.largest, entries);
        for (int64_t i = 0; i < k; i++) {
            kiln_number_store(&e->out[0], r * k + i, entries[i].value);
            kiln_store_int(KILN_INT64, e->out[1].data, r * k + i, entries[i].index);
        }
    }
}

const kiln_primitive kiln_primitive_top_k = {
    1,
    1,
    2,
    KILN_FIELDS(KILN_FIELD("k", top_k.k, DIM, SINGLE),
                KILN_FIELD("largest", top_k.largest, BOOL, SINGLE)),
    infer_top_k,
    evaluate_top_k};

static void infer_nms(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    for (int i = 0; i < 4; i++) kiln_demand_float(b, in[i], "non-maximum suppression");
    kiln_demand_rank(b, in[1], 3, "the scores");
    const kiln_dim *scores = in[1]->shape.dim;
    in[0] = kiln_conform(b, in[0], &(kiln_shape){3, {scores[0], scores[2], kiln_size(b, 4)}},
                         "the boxes must match the scores and have 4 coordinates");
    in[2] = kiln_reshape(b, in[2], &(kiln_shape){0});
    in[3] = kiln_reshape(b, in[3], &(kiln_shape){0});
    *out = (kiln_type){KILN_INT64, {3, {scores[0], scores[1], node->attrs.nms.limit}}};
}

/* In FP32, since a box is kept or lost by a comparison. Corners may come in either order. */
static float overlap(const kiln_number *x, const kiln_number *y) {
    float shared = 1, x_area = 1, y_area = 1;
    for (int axis = 0; axis < 2; axis++) {
        float x_low = (float)fmin(x[axis].real, x[axis + 2].real),
              x_high = (float)fmax(x[axis].real, x[axis + 2].real);
        float y_low = (float)fmin(y[axis].real, y[axis + 2].real),
              y_high = (float)fmax(y[axis].real, y[axis + 2].real);
        shared *= fmaxf(fminf(x_high, y_high) - fmaxf(x_low, y_low), 0);
        x_area *= x_high - x_low;
        y_area *= y_high - y_low;
    }
    return shared > 0 ? shared / (x_area + y_area - shared) : 0;
}

static void evaluate_nms(const kiln_evaluation *e) {
    int64_t classes = e->out->shape[1], limit = e->out->shape[2], count = e->in->shape[1];
    double most_overlap = kiln_number_load(&e->in[2], 0).real,
           least_score = kiln_number_load(&e->in[3], 0).real;
    const kiln_number *all_boxes = kiln_numbers_load(e->arena, e->in);
    entry *entries = KILN_NEW(e->arena, entry, count);
    for (int64_t row = 0; row < e->out->shape[0] * classes; row++) {
        const kiln_number *boxes = all_boxes + row / classes * count * 4;
        int64_t *kept = (int64_t *)e->out->data + row * limit, found = 0;
        sort_row(&e->in[1], row, true, entries);
        for (int64_t i = 0; i < count && found < limit; i++) {
            bool wanted = entries[i].value.real > least_score;
            for (int64_t j = 0; wanted && j < found; j++)
                wanted =
                    !(overlap(boxes + 4 * entries[i].index, boxes + 4 * kept[j]) > most_overlap);
            if (wanted) kept[found++] = entries[i].index;
        }
        while (found < limit) kept[found++] = -1;
    }
}

static int64_t nms_cost(const kiln_node *node) { return kiln_dim_usual(node->in[0]->shape.dim[1]); }

const kiln_primitive kiln_primitive_nms = {
    4,         4,
    1,         KILN_FIELDS(KILN_FIELD("limit", nms.limit, DIM, SINGLE)),
    infer_nms, evaluate_nms,
    NULL,      nms_cost};
