/* Primitives that take or give positions: validate, gather, scatter and nonzero. */
#include "graph/ops/elements.h"

#include <string.h>

static void demand_indices(kiln_builder *b, const kiln_value *indices) {
    KILN_DEMAND(b, indices->dtype == KILN_INT32 || indices->dtype == KILN_INT64,
                "indices must be int32 or int64, not %s", kiln_dtype_name(indices->dtype));
}

static int64_t position(const kiln_tensor *indices, int64_t i, int64_t size) {
    int64_t index = kiln_load_int(indices->dtype, indices->data, i);
    return index < 0 ? index + size : index;
}

static void infer_validate(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_dtype(b, node->in[0], KILN_INT64, "the elements to validate");
    kiln_demand_dtype(b, node->in[1], KILN_INT64, "their bound");
    out->shape = kiln_align_operands(b, node);
}

static void keep_first(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out,
                       int count) {
    (void)e;
    memcpy(out, in[0], (size_t)count * sizeof *out);
}

static void evaluate_validate(const kiln_evaluation *e) { kiln_evaluate_pointwise(e, keep_first); }

static bool is_valid_constant(const kiln_node *node) {
    const kiln_blob *x = node->in[0]->constant;
    double bound;
    if (!x || !kiln_value_is_uniform(node->in[1], &bound) || bound < 0 || bound > 0x1p62)
        return false;
    for (int64_t i = 0; i < (int64_t)(x->size / sizeof(int64_t)); i++)
        if (!kiln_is_valid(node->attrs.validate.rule, kiln_load_int(KILN_INT64, x->data, i),
                           (int64_t)bound))
            return false;
    return true;
}

static const char *const rules[] = {"index", "position", "divisor", NULL};

const kiln_primitive kiln_primitive_validate = {
    2,
    2,
    1,
    KILN_FIELDS(KILN_CHOICE_FIELD("rule", validate.rule, rules)),
    infer_validate,
    evaluate_validate,
    is_valid_constant};

static void infer_gather(kiln_builder *b, kiln_node *node, kiln_type *out) {
    const kiln_shape *x = &node->in[0]->shape, *indices = &node->in[1]->shape;
    int axis = node->attrs.gather.axis;
    kiln_demand_axis(b, node->in[0], axis);
    demand_indices(b, node->in[1]);
    if (x->rank - 1 + indices->rank > KILN_MAX_RANK)
        kiln_reject(b, KILN_ERROR_UNSUPPORTED, "the result would have more than %d axes",
                    KILN_MAX_RANK);
    out->shape.rank = axis;
    for (int i = 0; i < indices->rank; i++) out->shape.dim[out->shape.rank++] = indices->dim[i];
    for (int i = axis + 1; i < x->rank; i++) out->shape.dim[out->shape.rank++] = x->dim[i];
    kiln_require_at_most(b, kiln_has_elements(b, &out->shape), x->dim[axis],
                         "an axis that is gathered from must have at least 1 element");
}

static void evaluate_gather(const kiln_evaluation *e) {
    const kiln_tensor *x = &e->in[0];
    int axis = e->attrs->gather.axis;
    int64_t outer = kiln_tensor_span(x, 0, axis), size = x->shape[axis],
            count = kiln_tensor_count(&e->in[1]);
    size_t bytes = kiln_tensor_span(x, axis + 1, x->rank) * kiln_dtype_size(x->dtype);
    for (int64_t o = 0; o < outer; o++) {
        for (int64_t i = 0; i < count; i++) {
            int64_t index = kiln_min(kiln_max(position(&e->in[1], i, size), 0), size - 1);
            memcpy((char *)e->out->data + (o * count + i) * bytes,
                   (char *)x->data + (o * size + index) * bytes, bytes);
        }
    }
}

const kiln_primitive kiln_primitive_gather = {
    2,
    2,
    1,
    KILN_FIELDS(KILN_FIELD("axis", gather.axis, INT, SINGLE)),
    infer_gather,
    evaluate_gather};

static void infer_scatter(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_rank(b, node->in[0], 2, "the data");
    kiln_demand_rank(b, node->in[1], 1, "the indices");
    demand_indices(b, node->in[1]);
    kiln_demand_same_dtype(b, node->in[0], node->in[2]);
    KILN_DEMAND(b, node->attrs.scatter.combine != KILN_COMBINE_MEAN, "scatter cannot take a mean");
    kiln_shape updates = {2, {node->in[1]->shape.dim[0], out->shape.dim[1]}};
    node->in[2] =
        kiln_conform(b, node->in[2], &updates, "the updates must match the indices and the data");
}

static void evaluate_scatter(const kiln_evaluation *e) {
    int64_t rows = e->out->shape[0], width = e->out->shape[1];
    if (e->out->data != e->in->data) memcpy(e->out->data, e->in->data, kiln_tensor_bytes(e->out));
    for (int64_t u = 0; u < e->in[1].shape[0]; u++) {
        int64_t row = position(&e->in[1], u, rows);
        if (row < 0 || row >= rows) continue;
        if (e->attrs->scatter.combine == KILN_COMBINE_REPLACE) {
            size_t bytes = width * kiln_dtype_size(e->out->dtype);
            memcpy((char *)e->out->data + row * bytes, (char *)e->in[2].data + u * bytes, bytes);
            continue;
        }
        for (int64_t i = 0; i < width; i++) {
            kiln_number old = kiln_number_load(e->out, row * width + i),
                        update = kiln_number_load(&e->in[2], u * width + i);
            kiln_number_store(
                e->out, row * width + i,
                kiln_numbers_combine(e->attrs->scatter.combine, e->out->dtype, old, update));
        }
    }
}

const kiln_primitive kiln_primitive_scatter = {
    3,
    3,
    1,
    KILN_FIELDS(KILN_CHOICE_FIELD("combine", scatter.combine, kiln_combine_names)),
    infer_scatter,
    evaluate_scatter};

static void infer_nonzero(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_rank(b, node->in[0], 1, "the mask");
    kiln_demand_dtype(b, node->in[0], KILN_BOOL, "the mask");
    out[0].dtype = KILN_INT64;
    out[1] = (kiln_type){KILN_INT64};
}

static void evaluate_nonzero(const kiln_evaluation *e) {
    int64_t *positions = e->out[0].data, count = 0;
    for (int64_t i = 0; i < e->in->shape[0]; i++) {
        positions[count] = i;
        count += ((const uint8_t *)e->in->data)[i] != 0;
    }
    for (int64_t i = count; i < e->in->shape[0]; i++) positions[i] = 0;
    kiln_store_int(KILN_INT64, e->out[1].data, 0, count);
}

const kiln_primitive kiln_primitive_nonzero = {1, 1, 2, NULL, infer_nonzero, evaluate_nonzero};
