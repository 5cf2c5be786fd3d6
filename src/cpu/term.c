#include "cpu/term.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/movement.h"
#include "cpu/nest.h"
#include "cpu/plain.h"

enum { HEAVIEST = 1 << 20, SMALL_PAD_ELEMENTS = 4096 };

static kiln_term *new_term(kiln_cpu_maker *m, kiln_term term) {
    term.weight = 1;
    for (int i = 0; i < term.argument_count; i++)
        term.weight = (int)kiln_min(term.weight + term.arguments[i]->weight, HEAVIEST);
    return kiln_copy(m->arena, &term, 1, sizeof term);
}

const kiln_term *kiln_term_load(kiln_cpu_maker *m, const kiln_shape *shape, kiln_view view,
                                kiln_dtype dtype) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (kiln_dim_is(shape->dim[axis], 1)) view.stride[axis] = kiln_cpu_constant(m->out, 0);
    return new_term(m, (kiln_term){KILN_TERM_LOAD, dtype, .view = view});
}

const kiln_term *kiln_term_number(kiln_cpu_maker *m, kiln_dtype dtype, double value) {
    kiln_term *term = new_term(m, (kiln_term){KILN_TERM_NUMBER, dtype});
    kiln_store_float(dtype, term->number, 0, value);
    return term;
}

const kiln_term *kiln_term_source(kiln_cpu_maker *m, kiln_dtype dtype) {
    return new_term(m, (kiln_term){KILN_TERM_SOURCE, dtype});
}

const kiln_term *kiln_term_cast(kiln_cpu_maker *m, const kiln_term *x, kiln_dtype dtype) {
    if (x->dtype == dtype) return x;
    /* An anchor's sums need not be rounded on their way to being widened again, unless that could
     * overflow. */
    if (x->kind == KILN_TERM_CAST && x->dtype == KILN_BFLOAT16 &&
        x->arguments[0]->kind == KILN_TERM_SOURCE && x->arguments[0]->dtype == dtype &&
        dtype == KILN_FLOAT32)
        return x->arguments[0];
    return new_term(m, (kiln_term){KILN_TERM_CAST, dtype, .argument_count = 1, .arguments = {x},
                                   .fine = x->fine});
}

const kiln_term *kiln_term_binary(kiln_cpu_maker *m, kiln_binary_function function,
                                  const kiln_term *a, const kiln_term *b) {
    kiln_node *node = KILN_NEW(m->arena, kiln_node, 1);
    *node = (kiln_node){.op = KILN_OP_BINARY, .attrs.binary.function = function};
    return new_term(m, (kiln_term){KILN_TERM_NODE, a->dtype, .argument_count = 2,
                                   .arguments = {a, b}, .node = node});
}

static const kiln_term *input_term(kiln_cpu_maker *m, const kiln_operand *input) {
    const kiln_value *value = input->value;
    bool is_number = input->view.constant && input->view.constant->size;
    for (int axis = 0; axis < value->shape.rank; axis++)
        is_number &=
            kiln_dim_is(input->view.stride[axis], 0) && !kiln_dim_is(value->shape.dim[axis], 0);
    if (!is_number || !kiln_dim_is_constant(input->view.offset))
        return kiln_term_load(m, &value->shape, kiln_resident_view(m->out, input, value->dtype),
                              value->dtype);
    kiln_term *term = new_term(m, (kiln_term){KILN_TERM_NUMBER, value->dtype});
    size_t size = kiln_dtype_size(value->dtype), at = (size_t)kiln_dim_usual(input->view.offset);
    memcpy(term->number, (const char *)input->view.constant->data + at * size, size);
    return term;
}

static const kiln_term *pointwise_term(kiln_cpu_maker *m, const kiln_node *node) {
    kiln_term term = {KILN_TERM_NODE, node->out[0]->dtype, .node = node};
    term.argument_count = (int)node->in_count;
    term.fine = kiln_term_arguments(m, node, term.arguments);
    if (node->op == KILN_OP_CAST) return kiln_term_cast(m, term.arguments[0], term.dtype);
    return new_term(m, term);
}

static const kiln_term *iota_term(kiln_cpu_maker *m, const kiln_value *value) {
    kiln_view steps = {.offset = kiln_cpu_constant(m->out, 0),
                       .stride = {kiln_cpu_constant(m->out, !kiln_dim_is(value->shape.dim[0], 1))}};
    return kiln_term_cast(m, new_term(m, (kiln_term){KILN_TERM_IOTA, KILN_INT64, .view = steps}),
                          value->dtype);
}

void kiln_term_define(kiln_cpu_maker *m, const kiln_value *value, const kiln_term *term) {
    *kiln_map_slot(&m->terms, &value->id, sizeof value->id) = (void *)term;
}

/* `shape` must be the very one that the term's finer shape splits, not just one of equal sizes. */
static void store_over(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_term *term,
                       kiln_view to, kiln_dtype dtype) {
    if (term->fine) to = kiln_view_refined(m, shape, term->fine, to);
    kiln_nest_add(m, term->fine ? term->fine : shape,
                  &(kiln_nest_output){kiln_term_cast(m, term, dtype), to}, 1);
}

void kiln_term_store(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_term *term,
                     kiln_view to, kiln_dtype dtype) {
    KILN_ASSERT(!term->fine);
    store_over(m, shape, term, to, dtype);
}

void kiln_term_store_value(kiln_cpu_maker *m, const kiln_value *value, kiln_view to,
                           kiln_dtype dtype) {
    store_over(m, &value->shape, kiln_term_of(m, value), to, dtype);
}

/* Stores to positions start..end-1 of one axis. */
static void store_slab(kiln_cpu_maker *m, kiln_shape shape, int axis, kiln_dim start, kiln_dim end,
                       const kiln_term *term, kiln_view to) {
    shape.dim[axis] = kiln_dim_sub(end, start);
    to.offset = kiln_dim_add(to.offset, kiln_dim_mul(start, to.stride[axis]));
    kiln_term_store(m, &shape, term, to, term->dtype);
}

void kiln_term_store_padded(kiln_cpu_maker *m, const kiln_shape *inner, const kiln_term *term,
                            const kiln_dim *before, const kiln_shape *outer, const kiln_term *fill,
                            kiln_view to) {
    kiln_dim zero = kiln_cpu_constant(m->out, 0), skipped[KILN_MAX_RANK];
    kiln_dim count = kiln_shape_product(kiln_dims_of(zero), outer, 0, outer->rank);
    bool fills_all =
        kiln_dim_highest(count) <= SMALL_PAD_ELEMENTS && !kiln_shape_equal(inner, outer);
    for (int axis = 0; axis < outer->rank; axis++)
        fills_all |= kiln_shape_equal(inner, outer) && !kiln_dim_is(before[axis], 0);
    if (fills_all) kiln_term_store(m, outer, fill, to, fill->dtype);
    kiln_shape kept = *outer;
    kiln_view interior = to;
    for (int axis = 0; axis < outer->rank; axis++) {
        kiln_dim size = outer->dim[axis], start = zero, end = size;
        if (!kiln_dim_is(before[axis], 0) || inner->dim[axis] != size) {
            start = kiln_dim_min(kiln_dim_max(before[axis], zero), size);
            end = kiln_dim_min(kiln_dim_max(kiln_dim_add(before[axis], inner->dim[axis]), start),
                               size);
        }
        if (!fills_all) store_slab(m, *outer, axis, zero, start, fill, to);
        if (!fills_all) store_slab(m, *outer, axis, end, size, fill, to);
        kept.dim[axis] = kiln_dim_sub(end, start);
        skipped[axis] = kiln_dim_sub(start, before[axis]);
        interior.offset = kiln_dim_add(interior.offset, kiln_dim_mul(start, to.stride[axis]));
    }
    kiln_term_store(m, &kept, kiln_term_shifted(m, term, inner, skipped), interior, fill->dtype);
}

/* Nodes that are written out piece by piece, or by the reference evaluation. */
static const kiln_term *assembled_term(kiln_cpu_maker *m, const kiln_node *node) {
    const kiln_value *result = node->out[0];
    bool evaluated = node->op == KILN_OP_SIZES;
    int order[KILN_MAX_RANK];
    kiln_cpu_order_ending(result->shape.rank, result->shape.rank - 1, order);
    const kiln_operand *output = &m->group->outputs.items[0];
    if (!evaluated && output->value->shape.rank == result->shape.rank)
        kiln_nest_order(&output->value->shape, &output->view, order);
    kiln_view to =
        kiln_term_destination(m, result, result->dtype, order, evaluated ? result->shape.rank : 0);
    if (evaluated) {
        kiln_cpu_add_evaluation(m->out, node,
                                (kiln_address[]){kiln_cpu_view_address(&to, result->dtype)});
    } else if (node->op == KILN_OP_PAD) {
        const kiln_term *x = kiln_term_coarse(m, node->in[0]);
        const kiln_term *fill = kiln_term_repeated(m, node->in[1]);
        kiln_term_store_padded(m, &node->in[0]->shape, x, node->attrs.pad.before, &result->shape,
                               fill, to);
    } else {
        int axis = node->attrs.concat.axis;
        for (size_t i = 0; i < node->in_count; i++) {
            const kiln_value *part = node->in[i];
            kiln_term_store_value(m, part, to, part->dtype);
            to.offset =
                kiln_dim_add(to.offset, kiln_dim_mul(part->shape.dim[axis], to.stride[axis]));
        }
    }
    return kiln_term_of(m, result);
}

const kiln_term *kiln_term_of(kiln_cpu_maker *m, const kiln_value *value) {
    const kiln_term *term = kiln_map_find(&m->terms, &value->id, sizeof value->id);
    if (term) return term;
    const kiln_operand *input = kiln_group_input(m->group, value);
    const kiln_node *node = value->producer;
    if (input)
        term = input_term(m, input);
    else if (kiln_op_is_pointwise(node->op))
        term = pointwise_term(m, node);
    else if (node->op == KILN_OP_IOTA)
        term = iota_term(m, value);
    else if (node->op == KILN_OP_SIZES || node->op == KILN_OP_PAD || node->op == KILN_OP_CONCAT)
        term = assembled_term(m, node);
    else
        term = kiln_term_moved(m, node);
    kiln_term_define(m, value, term);
    return term;
}

void kiln_term_store_outputs(kiln_cpu_maker *m) {
    size_t total = m->group->outputs.count, count = 0;
    kiln_nest_output *outputs = KILN_NEW(m->arena, kiln_nest_output, total);
    const kiln_shape *shape = NULL;
    for (size_t i = 0; i < total; i++) {
        const kiln_operand *output = &m->group->outputs.items[i];
        const kiln_term *term = kiln_term_of(m, output->value);
        if (kiln_map_find(&m->stored, &i, sizeof i)) continue;
        const kiln_shape *own = term->fine ? term->fine : &output->value->shape;
        if (count && !kiln_shape_equal(shape, own)) {
            kiln_nest_add(m, shape, outputs, count);
            count = 0;
        }
        shape = own;
        kiln_view view = term->fine ? kiln_view_refined(m, &output->value->shape, own, output->view)
                                    : output->view;
        outputs[count++] = (kiln_nest_output){term, view};
    }
    if (count) kiln_nest_add(m, shape, outputs, count);
}

static bool ends_dense(const kiln_operand *operand, const int *order, int dense_axes) {
    const kiln_shape *shape = &operand->value->shape;
    kiln_dim expected = kiln_dim_constant(kiln_dims_of(operand->view.offset), 1);
    for (int i = shape->rank - 1; i >= shape->rank - dense_axes; i--) {
        int axis = order ? order[i] : i;
        if (kiln_dim_is(shape->dim[axis], 1)) continue;
        if (operand->view.stride[axis] != expected) return false;
        expected = kiln_dim_mul(expected, shape->dim[axis]);
    }
    return true;
}

kiln_view kiln_term_resident(kiln_cpu_maker *m, const kiln_value *value, kiln_dtype dtype,
                             const int *order, int dense_axes) {
    const kiln_term *term = kiln_term_of(m, value);
    if (term->kind == KILN_TERM_CAST && term->arguments[0]->dtype == dtype && value->dtype != dtype)
        term = term->arguments[0]; /* the caller wants what a prologue widens */
    if (term->kind == KILN_TERM_LOAD && !term->lookup_count && !term->fine &&
        term->dtype == dtype && ends_dense(&(kiln_operand){value, term->view}, order, dense_axes))
        return term->view;
    kiln_view copy = kiln_cpu_temporary(m->out, &value->shape, dtype, order);
    store_over(m, &value->shape, term, copy, dtype);
    return kiln_term_load(m, &value->shape, copy, dtype)->view;
}

kiln_view kiln_term_destination(kiln_cpu_maker *m, const kiln_value *value, kiln_dtype dtype,
                                const int *order, int dense_axes) {
    kiln_view view = {0};
    for (size_t i = 0; i < m->group->outputs.count && !view.buffer; i++) {
        const kiln_operand *output = &m->group->outputs.items[i];
        if (output->value != value || value->dtype != dtype) continue;
        if (!ends_dense(output, order, dense_axes)) continue;
        view = output->view;
        *kiln_map_slot(&m->stored, &i, sizeof i) = m;
    }
    if (!view.buffer) view = kiln_cpu_temporary(m->out, &value->shape, dtype, order);
    const kiln_term *load = kiln_term_load(m, &value->shape, view, dtype);
    kiln_term_define(m, value, kiln_term_cast(m, load, value->dtype));
    return view;
}
