#include "cpu/movement.h"

/* A heavier term is stored once, rather than copied for each movement that reads it. */
enum { HEAVIEST_MOVED = 48 };

typedef struct movement movement;
struct movement {
    kiln_cpu_maker *m;
    /* Fills `to` from `from`; false if strides cannot say it. */
    bool (*move_view)(const movement *how, const kiln_view *from, kiln_view *to);
    const kiln_shape *before, *after;
    const kiln_attrs *attrs;
    const kiln_view *indices; /* of a gather, over its result */
    kiln_dim zero;
    kiln_map moved;
};

static bool transpose_view(const movement *how, const kiln_view *from, kiln_view *to) {
    for (int axis = 0; axis < how->after->rank; axis++)
        to->stride[axis] = from->stride[how->attrs->transpose.from[axis]];
    return true;
}

static bool broadcast_view(const movement *how, const kiln_view *from, kiln_view *to) {
    kiln_dim one = kiln_dim_plus(how->zero, 1);
    for (int axis = 0; axis < how->after->rank; axis++) {
        kiln_dim size = how->before->dim[axis];
        if (size != how->after->dim[axis])
            to->stride[axis] = kiln_dim_mul(from->stride[axis], kiln_dim_less(one, size));
    }
    return true;
}

static bool repeat_view(const movement *how, const kiln_view *from, kiln_view *to) {
    (void)from;
    for (int axis = 0; axis < KILN_MAX_RANK; axis++) to->stride[axis] = how->zero;
    return true;
}

static bool slice_view(const movement *how, const kiln_view *from, kiln_view *to) {
    for (int axis = 0; axis < how->after->rank; axis++) {
        kiln_dim stride = from->stride[axis];
        to->offset = kiln_dim_add(to->offset, kiln_dim_mul(how->attrs->slice.start[axis], stride));
        to->stride[axis] = kiln_dim_times(stride, how->attrs->slice.step[axis]);
    }
    return true;
}

/* From the innermost axis out, each run of old axes that can be walked as one is shared among new
 * axes, whose sizes must come to the run's. */
static bool reshape_view(const movement *how, const kiln_view *from, kiln_view *to) {
    int next = how->after->rank - 1;
    kiln_dim one = kiln_dim_plus(how->zero, 1);
    for (int axis = how->before->rank - 1; axis >= 0;) {
        kiln_dim run = one, stride = NULL, taken = one;
        for (; axis >= 0; axis--) {
            if (how->before->dim[axis] == one) continue;
            if (!stride) stride = from->stride[axis];
            if (from->stride[axis] != kiln_dim_mul(stride, run)) break;
            run = kiln_dim_mul(run, how->before->dim[axis]);
        }
        bool is_whole = axis < 0; /* the outermost run takes what is left, provably or not */
        for (; next >= 0 && (is_whole || taken != run); next--) {
            to->stride[next] = stride ? kiln_dim_mul(stride, taken) : how->zero;
            taken = kiln_dim_mul(taken, how->after->dim[next]);
        }
        if (!is_whole && taken != run) return false;
    }
    for (; next >= 0; next--) to->stride[next] = how->zero;
    return true;
}

static bool gather_view(const movement *how, const kiln_view *from, kiln_view *to) {
    int axis = how->attrs->gather.axis, added = how->after->rank - how->before->rank;
    for (int i = 0; i < how->after->rank; i++)
        to->stride[i] = i < axis           ? from->stride[i]
                        : i > axis + added ? from->stride[i - added]
                                           : how->zero;
    return true;
}

static bool move_view(const movement *how, const kiln_view *from, kiln_view *to) {
    if (!how->move_view(how, from, to)) return false;
    for (int axis = 0; axis < how->after->rank; axis++)
        if (kiln_dim_is(how->after->dim[axis], 1)) to->stride[axis] = how->zero;
    return true;
}

static bool move_load(const movement *how, const kiln_term *from, kiln_term *to) {
    for (int i = 0; i < from->lookup_count; i++) {
        const kiln_view *indices = &from->lookups[i].indices;
        if (how->indices && indices->stride[how->attrs->gather.axis] != how->zero) return false;
        if (!move_view(how, indices, &to->lookups[i].indices)) return false;
    }
    if (how->indices && from->view.stride[how->attrs->gather.axis] != how->zero) {
        int axis = how->attrs->gather.axis;
        if (to->lookup_count == KILN_MOST_LOOKUPS || from->kind == KILN_TERM_IOTA) return false;
        to->lookups[to->lookup_count++] =
            (kiln_lookup){*how->indices, how->before->dim[axis], from->view.stride[axis]};
    }
    return move_view(how, &from->view, &to->view);
}

/* NULL if some load cannot follow. */
static const kiln_term *move_term(movement *how, const kiln_term *term) {
    if (term->kind == KILN_TERM_NUMBER && !term->fine) return term;
    uintptr_t key = (uintptr_t)term;
    kiln_term *moved = kiln_map_find(&how->moved, &key, sizeof key);
    if (moved) return moved;
    moved = kiln_copy(how->m->arena, term, 1, sizeof *term);
    moved->fine = NULL;
    if (term->view.offset && !move_load(how, term, moved)) return NULL;
    for (int i = 0; i < term->argument_count; i++) {
        moved->arguments[i] = move_term(how, term->arguments[i]);
        if (!moved->arguments[i]) return NULL;
    }
    *kiln_map_slot(&how->moved, &key, sizeof key) = moved;
    return moved;
}

static const kiln_term *apply(kiln_cpu_maker *m, movement how, const kiln_term *term) {
    how.m = m;
    how.zero = kiln_cpu_constant(m->out, 0);
    how.moved.arena = m->arena;
    return move_term(&how, term);
}

/* Stores the value densely, from where any movement can read it. */
static const kiln_term *settle(kiln_cpu_maker *m, const kiln_value *value) {
    kiln_view dense = kiln_term_resident(m, value, value->dtype, NULL, value->shape.rank);
    const kiln_term *term = kiln_term_load(m, &value->shape, dense, value->dtype);
    kiln_term_define(m, value, term);
    return term;
}

const kiln_term *kiln_term_coarse(kiln_cpu_maker *m, const kiln_value *value) {
    const kiln_term *term = kiln_term_of(m, value);
    return term->fine ? settle(m, value) : term;
}

/* Whether each axis of `shape` is a run of the axes of `fine`. */
static bool splits_axes(const kiln_shape *shape, const kiln_shape *fine) {
    int next = fine->rank - 1;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        kiln_dim size = shape->dim[axis], taken = kiln_dim_constant(kiln_dims_of(size), 1);
        while (next >= 0 && taken != size) taken = kiln_dim_mul(taken, fine->dim[next--]);
        if (taken != size || kiln_dim_is(size, 0)) return false;
    }
    return true;
}

static bool split_view(const movement *how, const kiln_view *from, kiln_view *to) {
    int next = how->after->rank - 1;
    for (int axis = how->before->rank - 1; axis >= 0; axis--)
        for (kiln_dim taken = kiln_dim_plus(how->zero, 1); taken != how->before->dim[axis];
             next--) {
            KILN_ASSERT(next >= 0);
            to->stride[next] = kiln_dim_mul(from->stride[axis], taken);
            taken = kiln_dim_mul(taken, how->after->dim[next]);
        }
    for (; next >= 0; next--) to->stride[next] = how->zero;
    return true;
}

kiln_view kiln_view_refined(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_shape *fine,
                            kiln_view view) {
    kiln_view refined = view;
    move_view(&(movement){m, split_view, shape, fine, .zero = kiln_cpu_constant(m->out, 0)}, &view,
              &refined);
    return refined;
}

const kiln_shape *kiln_term_arguments(kiln_cpu_maker *m, const kiln_node *pointwise,
                                      const kiln_term **arguments) {
    const kiln_shape *shape = &pointwise->out[0]->shape, *fine = NULL;
    for (size_t i = 0; i < pointwise->in_count; i++) {
        const kiln_value *x = pointwise->in[i];
        arguments[i] = kiln_term_of(m, x);
        if (!arguments[i]->fine) continue;
        if (kiln_shape_equal(&x->shape, shape) &&
            (!fine || kiln_shape_equal(fine, arguments[i]->fine)))
            fine = arguments[i]->fine;
        else
            arguments[i] = settle(m, x);
    }
    for (size_t i = 0; fine && i < pointwise->in_count; i++)
        if (!arguments[i]->fine)
            arguments[i] = apply(m, (movement){.move_view = split_view, shape, fine}, arguments[i]);
    return fine;
}

/* The indices as they lie over the gather's result. */
static kiln_view spread_indices(kiln_cpu_maker *m, const kiln_node *node) {
    kiln_view given = kiln_term_resident(m, node->in[1], KILN_INT64, NULL, 0), spread = given;
    for (int axis = 0; axis < node->out[0]->shape.rank; axis++) {
        int own = axis - node->attrs.gather.axis;
        bool varies = own >= 0 && own < node->in[1]->shape.rank;
        spread.stride[axis] = varies ? given.stride[own] : kiln_cpu_constant(m->out, 0);
    }
    return spread;
}

const kiln_term *kiln_term_moved(kiln_cpu_maker *m, const kiln_node *node) {
    const kiln_value *x = node->in[0];
    movement how = {.before = &x->shape, .after = &node->out[0]->shape, .attrs = &node->attrs};
    kiln_view indices;
    switch (node->op) {
    case KILN_OP_RESHAPE: how.move_view = reshape_view; break;
    case KILN_OP_TRANSPOSE: how.move_view = transpose_view; break;
    case KILN_OP_BROADCAST: how.move_view = broadcast_view; break;
    case KILN_OP_SLICE: how.move_view = slice_view; break;
    default:
        KILN_ASSERT(node->op == KILN_OP_GATHER);
        indices = spread_indices(m, node);
        how.move_view = gather_view;
        how.indices = &indices;
    }
    const kiln_term *term = kiln_term_coarse(m, x);
    const kiln_term *moved = term->weight <= HEAVIEST_MOVED ? apply(m, how, term) : NULL;
    if (moved) return moved;
    if (node->op == KILN_OP_RESHAPE && splits_axes(how.after, how.before)) {
        kiln_term *fine = kiln_copy(m->arena, term, 1, sizeof *term);
        fine->fine = how.before;
        return fine;
    }
    moved = apply(m, how, settle(m, x));
    KILN_ASSERT(moved);
    return moved;
}

const kiln_term *kiln_term_shifted(kiln_cpu_maker *m, const kiln_term *term,
                                   const kiln_shape *shape, const kiln_dim *start) {
    kiln_attrs attrs = {0};
    for (int axis = 0; axis < shape->rank; axis++) {
        attrs.slice.start[axis] = start[axis];
        attrs.slice.step[axis] = 1;
    }
    return apply(m, (movement){.move_view = slice_view, shape, shape, &attrs}, term);
}

const kiln_term *kiln_term_repeated(kiln_cpu_maker *m, const kiln_value *value) {
    movement how = {.move_view = repeat_view, &value->shape, &value->shape};
    return apply(m, how, kiln_term_coarse(m, value));
}
