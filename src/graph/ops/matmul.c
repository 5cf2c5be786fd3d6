/* Matrix products, alone and in attention. */
#include "graph/ops/elements.h"

#include <math.h>

static void infer_matmul(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    int rank = in[0]->shape.rank;
    out->dtype = kiln_product_dtype(b, in[0], in[1]);
    KILN_DEMAND(b, rank >= 2 && rank == in[1]->shape.rank,
                "shapes %s and %s are not matrices of one rank", kiln_shape_text(&in[0]->shape),
                kiln_shape_text(&in[1]->shape));
    kiln_shape x = in[0]->shape, y = in[1]->shape;
    x.dim[rank - 1] = y.dim[rank - 2] = kiln_plainer_size(y.dim[rank - 2], x.dim[rank - 1]);
    kiln_require_equal(b, in[0]->shape.dim[rank - 1], in[1]->shape.dim[rank - 2],
                       "the inner sizes must be equal");
    in[0] = kiln_conform(b, in[0], &x, "the inner sizes must be equal");
    in[1] = kiln_conform(b, in[1], &y, "the inner sizes must be equal");

    x.rank = y.rank = rank - 2;
    out->shape = kiln_broadcast_shapes(b, &x, &y);
    out->shape.rank = rank;
    for (int i = 0; i < 2; i++) {
        out->shape.dim[rank - 2] = in[i]->shape.dim[rank - 2];
        out->shape.dim[rank - 1] = in[i]->shape.dim[rank - 1];
        in[i] = kiln_align(b, in[i], &out->shape);
    }
    out->shape.dim[rank - 2] = x.dim[rank - 2];
}

static void evaluate_matmul(const kiln_evaluation *e) {
    int rank = e->out->rank;
    int64_t m = e->out->shape[rank - 2], n = e->out->shape[rank - 1],
            depth = e->in->shape[rank - 1];
    kiln_number *x = kiln_numbers_load(e->arena, &e->in[0]),
                *y = kiln_numbers_load(e->arena, &e->in[1]);
    kiln_number *sums = KILN_NEW(e->arena, kiln_number, kiln_tensor_count(e->out));
    kiln_strided x_view = kiln_strided_of(&e->in[0]), y_view = kiln_strided_of(&e->in[1]);
    kiln_tensor batch = *e->out;
    batch.rank -= 2;
    for (int64_t i = 0, count = kiln_tensor_count(&batch); i < count; i++) {
        const kiln_number *left = x + kiln_strided_at(&x_view, &batch, i),
                          *right = y + kiln_strided_at(&y_view, &batch, i);
        for (int64_t row = 0; row < m; row++)
            for (int64_t k = 0; k < depth; k++)
                kiln_add_multiple(e->out->dtype, sums + (i * m + row) * n, left[row * depth + k],
                                  right + k * n, n);
    }
    kiln_numbers_store(e->out, sums);
}

static int64_t matmul_cost(const kiln_node *node) {
    return kiln_dim_usual(node->in[0]->shape.dim[node->in[0]->shape.rank - 1]);
}

const kiln_primitive kiln_primitive_matmul = {
    2,
    2,
    1,
    KILN_FIELDS(KILN_FIELD("tf32", matmul.tf32, BOOL, SINGLE)),
    infer_matmul,
    evaluate_matmul,
    NULL,
    matmul_cost};

static void infer_attention(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    kiln_demand_float(b, in[0], "attention");
    for (int i = 0; i < 3; i++) {
        kiln_demand_rank(b, in[i], 4, "each of query, key and value");
        kiln_demand_same_dtype(b, in[0], in[i]);
    }
    const kiln_dim *q = in[0]->shape.dim, *k = in[1]->shape.dim, *v = in[2]->shape.dim;
    in[1] = kiln_conform(b, in[1], &(kiln_shape){4, {q[0], k[1], k[2], q[3]}},
                         "the keys must match the queries");
    in[2] = kiln_conform(b, in[2], &(kiln_shape){4, {q[0], k[1], k[2], v[3]}},
                         "the values must match the keys");
    if (q[1] != k[1])
        kiln_require_equal(b, kiln_dim_mod(q[1], k[1]), kiln_size(b, 0),
                           "the query heads left over among the key heads must be 0");
    if (node->in_count > 3 && in[3]->dtype != KILN_FLOAT32)
        kiln_demand_dtype(b, in[3], in[0]->dtype, "the bias");
    if (node->in_count > 4) kiln_demand_dtype(b, in[4], KILN_BOOL, "the mask");
    for (size_t i = 3; i < node->in_count; i++)
        in[i] = kiln_align(b, in[i], &(kiln_shape){4, {q[0], q[1], q[2], k[2]}});
    kiln_attention_attrs *attrs = &node->attrs.attention;
    KILN_DEMAND(b, isfinite(attrs->scale), "the scale must be a finite number");
    if (!attrs->causal || !attrs->causal_offset) attrs->causal_offset = kiln_size(b, 0);
    attrs->zero_masked_rows |= attrs->zero_nan_rows;
    out->shape.dim[3] = v[3];
}

/* Turns scores into weights, and returns the largest score. */
static double weigh(double *scores, int64_t count) {
    double peak = -INFINITY, sum = 0;
    for (int64_t t = 0; t < count; t++)
        peak = isnan(scores[t]) || scores[t] > peak ? scores[t] : peak;
    for (int64_t t = 0; t < count; t++) sum += scores[t] = exp(scores[t] - peak);
    for (int64_t t = 0; t < count; t++) scores[t] /= sum;
    return peak;
}

static void evaluate_attention(const kiln_evaluation *e) {
    const kiln_attention_attrs *attrs = &e->attrs->attention;
    int64_t queries = e->in->shape[2], depth = e->in->shape[3], keys = e->in[1].shape[2],
            width = e->out->shape[3];
    int64_t sharing = e->in->shape[1] / e->in[1].shape[1],
            offset = kiln_dim_eval(attrs->causal_offset, e->symbols);
    kiln_number *q = kiln_numbers_load(e->arena, &e->in[0]),
                *k = kiln_numbers_load(e->arena, &e->in[1]);
    kiln_number *v = kiln_numbers_load(e->arena, &e->in[2]),
                *sums = KILN_NEW(e->arena, kiln_number, kiln_tensor_count(e->out));
    kiln_strided bias = e->in_count > 3 ? kiln_strided_of(&e->in[3]) : (kiln_strided){0};
    kiln_strided mask = e->in_count > 4 ? kiln_strided_of(&e->in[4]) : (kiln_strided){0};
    const uint8_t *shown = e->in_count > 4 ? e->in[4].data : NULL;
    kiln_tensor rows = *e->in;
    rows.rank = 3;
    double *scores = KILN_NEW(e->arena, double, keys);
    for (int64_t row = 0, count = kiln_tensor_count(&rows); row < count; row++) {
        int64_t first_key = row / queries / sharing * keys,
                bias_row = kiln_strided_at(&bias, &rows, row),
                mask_row = kiln_strided_at(&mask, &rows, row);
        for (int64_t t = 0; t < keys; t++) {
            double score = 0;
            for (int64_t d = 0; d < depth; d++)
                score += q[row * depth + d].real * k[(first_key + t) * depth + d].real;
            score *= attrs->scale;
            if (e->in_count > 3) {
                double term = kiln_number_load(&e->in[3], bias_row + t * bias.stride[3]).real;
                bool hidden = shown && !shown[mask_row + t * mask.stride[3]];
                score = hidden && term <= KILN_MASKED_SCORE ? term : score + term;
            }
            scores[t] = attrs->causal && t - row % queries > offset ? -INFINITY : score;
        }
        double peak = weigh(scores, keys);
        if (peak == -INFINITY ? attrs->zero_masked_rows : !isfinite(peak) && attrs->zero_nan_rows)
            continue;
        for (int64_t t = 0; t < keys; t++)
            kiln_add_multiple(e->out->dtype, sums + row * width, (kiln_number){.real = scores[t]},
                              v + (first_key + t) * width, width);
    }
    kiln_numbers_store(e->out, sums);
}

static int64_t attention_cost(const kiln_node *node) {
    return kiln_dim_usual(
        kiln_dim_mul(node->in[1]->shape.dim[2], kiln_dim_plus(node->in[1]->shape.dim[3], 1)));
}

const kiln_primitive kiln_primitive_attention = {
    3,
    5,
    1,
    KILN_FIELDS(KILN_FIELD("scale", attention.scale, REAL, SINGLE),
                KILN_FIELD("causal", attention.causal, BOOL, SINGLE),
                KILN_FIELD("causal_offset", attention.causal_offset, DIM, SINGLE),
                KILN_FIELD("zero_masked_rows", attention.zero_masked_rows, BOOL, SINGLE),
                KILN_FIELD("zero_nan_rows", attention.zero_nan_rows, BOOL, SINGLE)),
    infer_attention,
    evaluate_attention,
    NULL,
    attention_cost};
