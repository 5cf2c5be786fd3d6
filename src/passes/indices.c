/* Settles comparisons and gathers whose integer operands follow from positions alone. No float is
 * computed, and an index must be proved in range. */
#include "base/dtype.h"
#include "passes/affine.h"
#include "passes/match.h"
#include "passes/rule.h"

static kiln_value *provable_comparison(kiln_builder *b, const kiln_node *node) {
    kiln_affine margin;
    kiln_dim least, greatest;
    if (!kiln_affine_margin(b, node, &margin) || !kiln_affine_bounds(&margin, &least, &greatest))
        return NULL;
    if (kiln_dim_lowest(least) >= 0) return kiln_scalar(b, KILN_BOOL, 1);
    return kiln_dim_highest(greatest) < 0 ? kiln_scalar(b, KILN_BOOL, 0) : NULL;
}

/* Exact: it only drops a check that cannot fail. */
static kiln_value *provable_validation(kiln_builder *b, const kiln_node *node) {
    kiln_affine x, bound;
    kiln_dim least, greatest;
    if (!kiln_affine_of(b, node->in[0], &x) || !kiln_affine_bounds(&x, &least, &greatest) ||
        !kiln_dim_is(kiln_element_count(b, node->in[1]), 1) ||
        !kiln_affine_of(b, node->in[1], &bound))
        return NULL;
    kiln_validity rule = node->attrs.validate.rule;
    bool is_below = kiln_dim_is_at_most(kiln_dim_plus(greatest, 1), bound.offset);
    if (rule == KILN_VALID_DIVISOR)
        return is_below || kiln_dim_is_at_most(kiln_dim_plus(bound.offset, 1), least) ? node->in[0]
                                                                                      : NULL;
    if (rule == KILN_VALID_INDEX) least = kiln_dim_add(least, bound.offset);
    return is_below && kiln_dim_lowest(least) >= 0 ? node->in[0] : NULL;
}

/* Whether the axes along which the indices vary make one run with an even step. */
static bool is_one_run(kiln_builder *b, const kiln_affine *indices, kiln_dim *count,
                       int64_t *step) {
    *count = kiln_size(b, 1);
    *step = 0;
    for (int axis = indices->shape.rank - 1; axis >= 0; axis--) {
        kiln_dim own = indices->step[axis];
        if (kiln_dim_is(own, 0)) continue;
        if (!*step && kiln_dim_is_constant(own)) *step = kiln_dim_usual(own);
        if (own != kiln_dim_times(*count, *step)) return false;
        *count = kiln_dim_mul(*count, indices->shape.dim[axis]);
    }
    if (!*step) *step = 1;
    return true;
}

static kiln_value *gather_as_slice(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0];
    int axis = node->attrs.gather.axis;
    kiln_affine indices;
    kiln_dim count, least, greatest, size = x->shape.dim[axis];
    int64_t step;
    if (!kiln_affine_of(b, node->in[1], &indices) || !is_one_run(b, &indices, &count, &step) ||
        !kiln_affine_bounds(&indices, &least, &greatest))
        return NULL;
    kiln_dim wrap = kiln_dim_highest(greatest) < 0 ? size : kiln_size(b, 0);
    if (kiln_dim_lowest(kiln_dim_add(least, wrap)) < 0 ||
        !kiln_dim_is_at_most(kiln_dim_plus(kiln_dim_add(greatest, wrap), 1), size))
        return NULL;

    kiln_shape shape = node->out[0]->shape;
    for (int i = 0; i < indices.shape.rank; i++)
        if (kiln_dim_is(indices.step[i], 0)) shape.dim[axis + i] = kiln_size(b, 1);
    kiln_value *run = kiln_slice(b, x, axis, kiln_dim_add(indices.offset, wrap), count, step);
    return kiln_reshape(b, run, &shape);
}

/* This is how PyTorch spells out upsampling by a whole factor. */
static kiln_value *gather_as_repeat(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0];
    const kiln_value *indices = node->in[1];
    int axis = node->attrs.gather.axis;
    kiln_dim size = x->shape.dim[axis];
    if (!indices->constant || indices->shape.rank != 1 || x->shape.rank == KILN_MAX_RANK ||
        !kiln_dim_is_constant(size) || !kiln_dim_usual(size))
        return NULL;
    int64_t count = kiln_usual_count(&indices->shape), times = count / kiln_dim_usual(size);
    if (times < 2 || count % kiln_dim_usual(size)) return NULL;
    for (int64_t i = 0; i < count; i++)
        if (kiln_load_int(indices->dtype, indices->constant->data, i) != i / times) return NULL;
    kiln_shape shape = {x->shape.rank + 1};
    for (int i = 0; i < shape.rank; i++)
        shape.dim[i] = i == axis + 1 ? kiln_size(b, 1) : x->shape.dim[i - (i > axis)];
    x = kiln_reshape(b, x, &shape);
    shape.dim[axis + 1] = kiln_size(b, times);
    return kiln_reshape(b, kiln_broadcast(b, x, &shape), &node->out[0]->shape);
}

/* Whether the indices are `run` neighbours from `first` on, in every `pitch` of the rows. */
static bool is_band(const kiln_value *indices, int64_t rows, int64_t *first, int64_t *run,
                    int64_t *pitch) {
    int64_t count = kiln_usual_count(&indices->shape);
    const void *data = indices->constant->data;
    *first = count ? kiln_load_int(indices->dtype, data, 0) : -1;
    if (*first < 0 || *first >= rows) return false;
    *run = 1;
    while (*run < count && kiln_load_int(indices->dtype, data, *run) == *first + *run) ++*run;
    if (count % *run || rows % (count / *run)) return false;
    *pitch = rows / (count / *run);
    for (int64_t i = 0; i < count; i++)
        if (kiln_load_int(indices->dtype, data, i) != i / *run * *pitch + *first + i % *run)
            return false;
    return *first + *run <= *pitch;
}

/* This is how `x[:, a:b] = y` is exported. */
static kiln_value *scatter_as_concat(kiln_builder *b, const kiln_node *node) {
    const kiln_shape *shape = &node->in[0]->shape;
    int64_t rows = kiln_dim_usual(shape->dim[0]), first, run, pitch;
    if (node->attrs.scatter.combine != KILN_COMBINE_REPLACE || !node->in[1]->constant ||
        !kiln_dim_is_constant(shape->dim[0]) || !is_band(node->in[1], rows, &first, &run, &pitch))
        return NULL;
    kiln_shape banded = {3, {kiln_size(b, rows / pitch), kiln_size(b, pitch), shape->dim[1]}};
    kiln_value *x = kiln_reshape(b, node->in[0], &banded), *parts[3];
    banded.dim[1] = kiln_size(b, run);
    parts[0] = kiln_slice(b, x, 1, kiln_size(b, 0), kiln_size(b, first), 1);
    parts[1] = kiln_reshape(b, node->in[2], &banded);
    parts[2] = kiln_slice(b, x, 1, kiln_size(b, first + run), kiln_size(b, pitch - first - run), 1);
    return kiln_reshape(b, kiln_concat(b, parts, 3, 1), shape);
}

const kiln_rule kiln_index_rules[] = {
    {"scatter-as-concat", KILN_OP_SCATTER, scatter_as_concat},
    {"provable-comparison", KILN_OP_BINARY, provable_comparison},
    {"provable-validation", KILN_OP_VALIDATE, provable_validation},
    {"gather-as-slice", KILN_OP_GATHER, gather_as_slice},
    {"gather-as-repeat", KILN_OP_GATHER, gather_as_repeat},
    {0}};
