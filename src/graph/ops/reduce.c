/* Primitives that run along axes: reductions, running totals, softmax and normalisation. */
#include "graph/ops/elements.h"

#include <math.h>

static void demand_axes(kiln_builder *b, const kiln_value *x, uint32_t axes) {
    if (axes) kiln_demand_axis(b, x, 31 - __builtin_clz(axes));
}

static void demand_combine(kiln_builder *b, const kiln_value *x, kiln_combine combine) {
    bool picks = combine == KILN_COMBINE_MIN || combine == KILN_COMBINE_MAX;
    KILN_DEMAND(b, combine != KILN_COMBINE_REPLACE && (picks || x->dtype != KILN_BOOL),
                "%s elements cannot be combined by %s", kiln_dtype_name(x->dtype),
                kiln_combine_name(combine));
}

static void infer_reduce(kiln_builder *b, kiln_node *node, kiln_type *out) {
    demand_axes(b, node->in[0], node->attrs.reduce.axes);
    demand_combine(b, node->in[0], node->attrs.reduce.combine);
    for (int i = 0; i < out->shape.rank; i++)
        if (node->attrs.reduce.axes >> i & 1) out->shape.dim[i] = kiln_size(b, 1);
}

static void evaluate_reduce(const kiln_evaluation *e) {
    kiln_combine combine = e->attrs->reduce.combine;
    kiln_dtype dtype = e->in->dtype;
    kiln_rows rows = kiln_rows_along(e->arena, e->in, e->attrs->reduce.axes);
    for (int64_t r = 0; r < rows.count; r++) {
        kiln_number total = kiln_combine_start(combine, dtype);
        for (int64_t i = 0; i < rows.length; i++)
            total = kiln_numbers_combine(combine, dtype, total,
                                         kiln_number_load(e->in, rows.starts[r] + rows.steps[i]));
        if (combine == KILN_COMBINE_MEAN) total = kiln_number_divide(dtype, total, rows.length);
        kiln_number_store(e->out, r, total);
    }
}

const kiln_primitive kiln_primitive_reduce = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_CHOICE_FIELD("combine", reduce.combine, kiln_combine_names),
                KILN_FIELD("axes", reduce.axes, INT, SINGLE)),
    infer_reduce,
    evaluate_reduce,
    kiln_identity_if_same_type};

static void infer_arg_reduce(kiln_builder *b, kiln_node *node, kiln_type *out) {
    int axis = node->attrs.arg_reduce.axis;
    kiln_demand_axis(b, node->in[0], axis);
    out->dtype = KILN_INT64;
    out->shape.dim[axis] = kiln_size(b, 1);
    kiln_require_at_most(b, kiln_has_elements(b, &out->shape), node->in[0]->shape.dim[axis],
                         "an axis that is searched must have at least 1 element");
}

/* NaN is both the largest and the smallest, as in NumPy. */
static int preference(kiln_dtype dtype, bool largest, kiln_number x, kiln_number y) {
    if (dtype == KILN_FLOAT32 && islessgreater(x.real, y.real))
        return (x.real > y.real) == largest ? 1 : -1;
    bool unordered = kiln_dtype_is_float(dtype) && (isnan(x.real) || isnan(y.real));
    return kiln_number_order(dtype, x, y) * (largest || unordered ? 1 : -1);
}

static void evaluate_arg_reduce(const kiln_evaluation *e) {
    kiln_rows rows = kiln_rows_along(e->arena, e->in, 1U << e->attrs->arg_reduce.axis);
    for (int64_t r = 0; r < rows.count; r++) {
        int64_t best = 0;
        kiln_number leader = kiln_number_load(e->in, rows.starts[r]);
        for (int64_t i = 1; i < rows.length; i++) {
            kiln_number x = kiln_number_load(e->in, rows.starts[r] + rows.steps[i]);
            int order = preference(e->in->dtype, e->attrs->arg_reduce.largest, x, leader);
            if (order < 0 || (order == 0 && !e->attrs->arg_reduce.last)) continue;
            best = i;
            leader = x;
        }
        kiln_store_int(KILN_INT64, e->out->data, r, best);
    }
}

const kiln_primitive kiln_primitive_arg_reduce = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("axis", arg_reduce.axis, INT, SINGLE),
                KILN_FIELD("largest", arg_reduce.largest, BOOL, SINGLE),
                KILN_FIELD("last", arg_reduce.last, BOOL, SINGLE)),
    infer_arg_reduce,
    evaluate_arg_reduce};

static void infer_cumulative(kiln_builder *b, kiln_node *node, kiln_type *out) {
    (void)out;
    kiln_demand_axis(b, node->in[0], node->attrs.cumulative.axis);
    demand_combine(b, node->in[0], node->attrs.cumulative.combine);
    KILN_DEMAND(b, node->attrs.cumulative.combine != KILN_COMBINE_MEAN,
                "there is no cumulative mean");
}

static void evaluate_cumulative(const kiln_evaluation *e) {
    kiln_combine combine = e->attrs->cumulative.combine;
    kiln_rows rows = kiln_rows_along(e->arena, e->in, 1U << e->attrs->cumulative.axis);
    for (int64_t r = 0; r < rows.count; r++) {
        kiln_number total = kiln_combine_start(combine, e->in->dtype);
        for (int64_t i = 0; i < rows.length; i++) {
            int64_t at = rows.starts[r] + rows.steps[i];
            total = kiln_numbers_combine(combine, e->in->dtype, total, kiln_number_load(e->in, at));
            kiln_number_store(e->out, at, total);
        }
    }
}

const kiln_primitive kiln_primitive_cumulative = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_CHOICE_FIELD("combine", cumulative.combine, kiln_combine_names),
                KILN_FIELD("axis", cumulative.axis, INT, SINGLE)),
    infer_cumulative,
    evaluate_cumulative};

typedef void row_fn(const kiln_attrs *attrs, double *row, int64_t length);

static void transform_rows(const kiln_evaluation *e, uint32_t axes, row_fn *transform) {
    kiln_rows rows = kiln_rows_along(e->arena, e->in, axes);
    kiln_number *x = kiln_numbers_load(e->arena, e->in);
    double *row = KILN_NEW(e->arena, double, rows.length);
    for (int64_t r = 0; r < rows.count; r++) {
        for (int64_t i = 0; i < rows.length; i++) row[i] = x[rows.starts[r] + rows.steps[i]].real;
        transform(e->attrs, row, rows.length);
        for (int64_t i = 0; i < rows.length; i++) x[rows.starts[r] + rows.steps[i]].real = row[i];
    }
    kiln_numbers_store(e->out, x);
}

static void infer_softmax(kiln_builder *b, kiln_node *node, kiln_type *out) {
    (void)out;
    kiln_demand_axis(b, node->in[0], node->attrs.softmax.axis);
    kiln_demand_float(b, node->in[0], "softmax");
}

static void softmax_row(const kiln_attrs *attrs, double *row, int64_t length) {
    double peak = -INFINITY, sum = 0;
    for (int64_t i = 0; i < length; i++) peak = fmax(peak, row[i]);
    for (int64_t i = 0; i < length; i++) sum += exp(row[i] - peak);
    for (int64_t i = 0; i < length; i++)
        row[i] = attrs->softmax.log ? row[i] - peak - log(sum) : exp(row[i] - peak) / sum;
}

static void evaluate_softmax(const kiln_evaluation *e) {
    transform_rows(e, 1U << e->attrs->softmax.axis, softmax_row);
}

const kiln_primitive kiln_primitive_softmax = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("axis", softmax.axis, INT, SINGLE),
                KILN_FIELD("log", softmax.log, BOOL, SINGLE)),
    infer_softmax,
    evaluate_softmax};

static void infer_norm(kiln_builder *b, kiln_node *node, kiln_type *out) {
    (void)out;
    demand_axes(b, node->in[0], node->attrs.norm.axes);
    kiln_demand_float(b, node->in[0], "normalisation");
    KILN_DEMAND(b, isfinite(node->attrs.norm.epsilon), "epsilon must be a finite number");
}

static void norm_row(const kiln_attrs *attrs, double *row, int64_t length) {
    double mean = 0, squares = 0;
    for (int64_t i = 0; attrs->norm.centered && i < length; i++) mean += row[i];
    mean /= (double)length;
    for (int64_t i = 0; i < length; i++) squares += (row[i] - mean) * (row[i] - mean);
    double deviation = sqrt(squares / (double)length + attrs->norm.epsilon);
    for (int64_t i = 0; i < length; i++) row[i] = (row[i] - mean) / deviation;
}

static void evaluate_norm(const kiln_evaluation *e) {
    transform_rows(e, e->attrs->norm.axes, norm_row);
}

const kiln_primitive kiln_primitive_norm = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("axes", norm.axes, INT, SINGLE),
                KILN_FIELD("epsilon", norm.epsilon, REAL, SINGLE),
                KILN_FIELD("centered", norm.centered, BOOL, SINGLE)),
    infer_norm,
    evaluate_norm};

static void infer_moments(kiln_builder *b, kiln_node *node, kiln_type *out) {
    const kiln_shape *shape = &node->in[0]->shape;
    KILN_ASSERT(node->attrs.moments.axes);
    *out = (kiln_type){KILN_FLOAT32};
    for (int i = 0; i < shape->rank; i++)
        if (!(node->attrs.moments.axes >> i & 1)) out->shape.dim[out->shape.rank++] = shape->dim[i];
    out->shape.dim[out->shape.rank++] = kiln_size(b, 2);
}

static void evaluate_moments(const kiln_evaluation *e) {
    kiln_rows rows = kiln_rows_along(e->arena, e->in, e->attrs->moments.axes);
    for (int64_t r = 0; r < rows.count; r++) {
        double sum = 0, squares = 0;
        for (int64_t i = 0; i < rows.length; i++) {
            double x = kiln_number_load(e->in, rows.starts[r] + rows.steps[i]).real;
            sum += x, squares += x * x;
        }
        kiln_number_store(e->out, 2 * r, (kiln_number){sum});
        kiln_number_store(e->out, 2 * r + 1, (kiln_number){squares});
    }
}

const kiln_primitive kiln_primitive_moments = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("axes", moments.axes, INT, SINGLE)),
    infer_moments,
    evaluate_moments};

static void infer_statistic(kiln_builder *b, kiln_node *node, kiln_type *out) {
    out->dtype = node->attrs.statistic.dtype;
    out->shape.rank--;
    out->shape.dim[out->shape.rank - 1] = kiln_size(b, 1);
}

static void evaluate_statistic(const kiln_evaluation *e) {
    const kiln_statistic_attrs *attrs = &e->attrs->statistic;
    int64_t parts = e->in->shape[e->in->rank - 2];
    for (int64_t r = 0; r < kiln_tensor_count(e->out); r++) {
        double mean = 0, square = 0;
        for (int64_t i = r * parts; i < (r + 1) * parts; i++) {
            mean += kiln_number_load(e->in, 2 * i).real / (double)attrs->count;
            square += fabs(kiln_number_load(e->in, 2 * i + 1).real) / (double)attrs->count;
        }
        double variance = attrs->centered ? square - mean * mean : square;
        /* Elements within FP16's last place of each other normalise to zero. A scale would only
         * magnify what rounding leaves of their mean. */
        bool are_alike = variance <= (attrs->centered ? mean * mean * 0x1p-20 : 0);
        double scale = are_alike ? 0 : 1 / sqrt(variance + attrs->epsilon);
        kiln_number_store(e->out, r, (kiln_number){attrs->is_scale ? scale : mean});
    }
}

const kiln_primitive kiln_primitive_statistic = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("dtype", statistic.dtype, DTYPE, SINGLE),
                KILN_FIELD("count", statistic.count, INT64, SINGLE),
                KILN_FIELD("epsilon", statistic.epsilon, REAL, SINGLE),
                KILN_FIELD("centered", statistic.centered, BOOL, SINGLE),
                KILN_FIELD("is_scale", statistic.is_scale, BOOL, SINGLE)),
    infer_statistic,
    evaluate_statistic};
