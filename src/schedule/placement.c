/* Where stored values lie: strides that suit their readers, or a place in a concat or an output. */
#include "schedule/program_builder.h"
#include "schedule/storage.h"

enum {
    DEMANDS_WEIGHED = 8,
    MOST_CANDIDATES = 2 * DEMANDS_WEIGHED + 4,
    MOST_PARTS_IN_A_NEST = 16,
    DEEPEST_CONCAT = 3
};

typedef struct {
    kiln_view items[MOST_CANDIDATES];
    int count;
} candidates;

/* Turns a view of `base` into one of `top`. */
static bool view_of_top(const kiln_value *base, const kiln_value *top, kiln_view *view) {
    return top == base || (view_of_top(base, top->producer->in[0], view) &&
                           kiln_view_forward(top->producer, view));
}

/* Turns a view of `top` into one of `base` with the same elements. */
static bool view_of_base(const kiln_value *base, const kiln_value *top, kiln_view *view) {
    for (; top != base; top = top->producer->in[0])
        if (!kiln_view_backward(top->producer, view)) return false;
    return true;
}

/* Strides for `base` in the spirit of the demand. A slice or broadcast passes on only the order. */
static bool wished_view(const scheduler *s, const kiln_value *base, const demand *wanted, int align,
                        kiln_view *view) {
    kiln_layout layout = wanted->layout;
    layout.align = align;
    *view = kiln_view_in_layout(s->graph->dims, wanted->top, &layout);
    for (const kiln_value *at = wanted->top; at != base; at = at->producer->in[0]) {
        if (kiln_view_backward(at->producer, view)) continue;
        if (at->producer->op == KILN_OP_RESHAPE) return false;
        layout = kiln_layout_of_view(view, at->shape.rank, align);
        *view = kiln_view_in_layout(s->graph->dims, at->producer->in[0], &layout);
    }
    return true;
}

/* The copies that the demand would need; a mere preference counts for less than one. */
static double shortfall(const kiln_value *base, kiln_view view, const demand *wanted) {
    if (!view_of_top(base, wanted->top, &view) ||
        !kiln_view_meets(wanted->top, &view, &wanted->layout))
        return 1;
    return kiln_view_suits(wanted->top, &view, &wanted->layout) ? 0 : 0.25;
}

static double shortfall_of_demands(const scheduler *s, const kiln_value *value,
                                   const kiln_view *view) {
    const value_storage *storage = storage_of(s, value);
    double total = 0;
    for (size_t i = 0; i < storage->demands.count && i < DEMANDS_WEIGHED; i++)
        total += shortfall(value, *view, &storage->demands.items[i]);
    return total;
}

bool kiln_demand_reaches_base(const scheduler *s, const demand *wanted) {
    const kiln_value *base = facts_of(s, wanted->top)->base;
    kiln_view view;
    return wished_view(s, base, wanted, wanted->layout.align, &view) &&
           shortfall(base, view, wanted) < 1;
}

static void propose(candidates *list, const kiln_value *value, kiln_view view) {
    for (int i = 0; i < list->count; i++)
        if (kiln_view_equal(&list->items[i], &view, value->shape.rank)) return;
    list->items[list->count++] = view;
}

static void propose_for_demands(const scheduler *s, const kiln_value *value, int writer_align,
                                candidates *list) {
    const value_storage *storage = storage_of(s, value);
    for (size_t i = 0; i < storage->demands.count && i < DEMANDS_WEIGHED; i++) {
        const demand *wanted = &storage->demands.items[i];
        int align = wanted->layout.align;
        kiln_view view;
        if (!wished_view(s, value, wanted, align, &view) &&
            !wished_view(s, value, wanted, 0, &view))
            continue;
        propose(list, value, view);
        kiln_layout both = kiln_layout_of_view(&view, value->shape.rank,
                                               align > writer_align ? align : writer_align);
        propose(list, value, kiln_view_in_layout(s->graph->dims, value, &both));
    }
}

void kiln_give_buffer(scheduler *s, const kiln_value *value, kiln_view *view) {
    enum { TAIL = 64 }; /* covers the padding of the last row */
    kiln_dim bytes =
        kiln_dim_times(kiln_view_extent(value, view), (int64_t)kiln_dtype_size(value->dtype));
    view->buffer =
        kiln_temporary_buffer(s->arena, kiln_dim_times(kiln_dim_ceil_div(bytes, TAIL), TAIL));
}

kiln_view kiln_dense_storage(scheduler *s, const kiln_value *value) {
    kiln_view view = kiln_dense_view(s->graph->dims, value);
    kiln_give_buffer(s, value, &view);
    return view;
}

kiln_view kiln_allocate(scheduler *s, const kiln_value *value, const kiln_layout *writer,
                        const kiln_layout *usual) {
    candidates list = {.count = 0};
    propose(&list, value, kiln_view_in_layout(s->graph->dims, value, usual));
    propose_for_demands(s, value, writer->align, &list);
    kiln_view best = kiln_view_in_layout(s->graph->dims, value, writer);
    double least = DEMANDS_WEIGHED + 1;
    for (int i = 0; i < list.count; i++) {
        const kiln_view *view = &list.items[i];
        if (!kiln_view_meets(value, view, writer)) continue;
        double cost =
            shortfall_of_demands(s, value, view) + (kiln_view_suits(value, view, writer) ? 0 : 0.3);
        if (cost >= least) continue;
        least = cost;
        best = *view;
    }
    kiln_give_buffer(s, value, &best);
    return best;
}

/* Whether the producer of the value's base can write it so that the value lies at `view`, which
 * becomes the base's view. `block` is where the sizes in the view are sure to be known. */
static bool can_place(const scheduler *s, const kiln_value *value, const kiln_region *region,
                      uint32_t block, kiln_view *view) {
    const kiln_value *base = facts_of(s, value)->base;
    const value_facts *facts = facts_of(s, base);
    const value_storage *storage = storage_of(s, base);
    if (!base->producer || storage->placed || facts->region != region ||
        !view_of_base(base, value, view))
        return false;
    const job *maker = facts->member_of;
    bool late = kiln_view_is_late(base, view);
    if (late && facts->block != block) return false;
    if (!maker) return true;
    if (maker->kind == JOB_CONTROL) return maker->node->op == KILN_OP_IF && !late;
    if (maker->node->out_count > 1) {
        kiln_layout dense = kiln_row_major(KILN_LAYOUT_DENSE);
        return kiln_view_meets(base, view, &dense);
    }
    return kiln_view_meets(base, view, &maker->result_layout) ||
           (maker->result_layout.scatters && kiln_dtype_size(base->dtype) >= 4 &&
            kiln_dim_is(view->stride[base->shape.rank - 1], 1));
}

static bool is_already_at(const scheduler *s, const kiln_value *value, const kiln_view *view) {
    const value_storage *storage = storage_of(s, value);
    return kiln_value_is_empty(value) ||
           (storage->placed && kiln_view_equal(&storage->view, view, value->shape.rank));
}

static void deliver_in_block(scheduler *s, const job *by, uint32_t block, kiln_value *value,
                             const kiln_view *destination) {
    kiln_value *base = facts_of(s, value)->base;
    kiln_view view = *destination;
    if (is_already_at(s, value, destination)) {
        if (!kiln_value_is_empty(value))
            kiln_add_demand(s, by, base, kiln_row_major(KILN_LAYOUT_ANY));
    } else if (can_place(s, value, by->region, block, &view)) {
        edit_storage(s, base)->placed = true;
        edit_storage(s, base)->view = view;
        kiln_add_demand(s, by, base, kiln_row_major(KILN_LAYOUT_ANY));
    } else {
        job copy = {
            .kind = JOB_COPY, .time = by->time, .position = by->position, .origin = by->origin};
        copy.destination = *destination;
        KILN_PUSH(s->arena, &copy.outputs, value);
        kiln_add_reader(s, value,
                        (reader){kiln_add_job(s, by->region, copy), READ_IN_NEST, 1,
                                 kiln_usual_elements(value)});
    }
}

void kiln_deliver(scheduler *s, const job *by, kiln_value *value, const kiln_view *destination) {
    deliver_in_block(s, by, facts_of(s, value)->block, value, destination);
}

/* Concats */

/* Walks a concat's parts, with where each lies in a view of the whole. */
typedef struct {
    const kiln_node *concat;
    kiln_view whole;
    size_t next;
    kiln_value *value;
    kiln_view view;
} part_cursor;

/* Slices that follow one another and together are all of one value count as that value. */
static kiln_value *take_part(part_cursor *at) {
    const kiln_node *concat = at->concat,
                    *first = kiln_made_by(concat->in[at->next], KILN_OP_SLICE);
    int axis = concat->attrs.concat.axis;
    kiln_dim reached = kiln_dim_times(at->whole.offset, 0);
    for (size_t i = at->next; first && i < concat->in_count; i++) {
        const kiln_node *slice = kiln_made_by(concat->in[i], KILN_OP_SLICE);
        if (!slice || slice->in[0] != first->in[0]) break;
        const kiln_shape *source = &slice->in[0]->shape, *taken = &slice->out[0]->shape;
        bool follows = true;
        for (int k = 0; k < source->rank; k++)
            follows &= slice->attrs.slice.step[k] == 1 &&
                       (k == axis ? slice->attrs.slice.start[k] == reached
                                  : taken->dim[k] == source->dim[k]);
        if (!follows) break;
        reached = kiln_dim_add(reached, taken->dim[axis]);
        if (reached != source->dim[axis]) continue;
        at->next = i + 1;
        return slice->in[0];
    }
    return concat->in[at->next++];
}

static bool next_part(part_cursor *at) {
    if (at->next == at->concat->in_count) return false;
    int axis = at->concat->attrs.concat.axis;
    at->value = take_part(at);
    at->view = at->whole;
    const kiln_shape *shape = &at->value->shape;
    for (int i = 0; i < shape->rank; i++)
        if (kiln_dim_is(shape->dim[i], 1)) at->view.stride[i] = kiln_dim_times(at->view.offset, 0);
    at->whole.offset =
        kiln_dim_add(at->whole.offset, kiln_dim_mul(shape->dim[axis], at->whole.stride[axis]));
    return true;
}

typedef struct {
    double kernels, elements; /* that eliding the concat adds, and that they write */
} elision;

static elision cost_of_eliding(const scheduler *s, const kiln_node *concat, const kiln_view *view,
                               int depth) {
    const value_facts *facts = facts_of(s, concat->out[0]);
    elision cost = {0, 0};
    for (part_cursor at = {concat, *view}; next_part(&at);) {
        if (is_already_at(s, at.value, &at.view)) continue;
        const kiln_value *base = facts_of(s, at.value)->base;
        const kiln_node *inner = kiln_made_by(base, KILN_OP_CONCAT);
        if (can_place(s, at.value, facts->region, facts->block, &at.view)) {
            if (!is_loose(s, base)) continue;
            if (inner && depth < DEEPEST_CONCAT &&
                !cost_of_eliding(s, inner, &at.view, depth + 1).kernels)
                continue;
        }
        cost.kernels++;
        cost.elements += kiln_usual_elements(at.value);
    }
    return cost;
}

/* The layout in which the first of the parts' anchors would write the concat. */
static bool layout_of_parts(const scheduler *s, const kiln_node *concat, int depth,
                            kiln_layout *layout) {
    for (size_t i = 0; i < concat->in_count && i < MOST_PARTS_IN_A_NEST; i++) {
        const kiln_value *part = concat->in[i], *base = facts_of(s, part)->base;
        const job *maker = facts_of(s, base)->member_of;
        const kiln_node *inner = kiln_made_by(base, KILN_OP_CONCAT);
        if (maker && maker->kind == JOB_ANCHOR && maker->node->out_count == 1)
            *layout = maker->result_layout;
        else if (!inner || depth == DEEPEST_CONCAT || !layout_of_parts(s, inner, depth + 1, layout))
            continue;
        if (part == base) return true;
        kiln_view view = kiln_view_in_layout(s->graph->dims, base, layout);
        if (!view_of_top(base, part, &view)) continue;
        *layout = kiln_layout_of_view(&view, part->shape.rank, layout->align);
        return true;
    }
    return false;
}

/* A later concat may have placed these parts side by side already, as in a DenseNet. */
static bool find_parts_together(const scheduler *s, const kiln_node *concat, kiln_view *view) {
    const value_storage *first = storage_of(s, concat->in[0]);
    if (!first->placed || kiln_dim_is(first->view.stride[concat->attrs.concat.axis], 0))
        return false;
    for (part_cursor at = {concat, first->view}; next_part(&at);)
        if (!is_already_at(s, at.value, &at.view)) return false;
    *view = first->view;
    return true;
}

static kiln_view choose_concat_view(scheduler *s, const kiln_node *concat) {
    const kiln_value *value = concat->out[0];
    candidates list = {.count = 0};
    kiln_layout layout = kiln_row_major(KILN_LAYOUT_ANY);
    if (layout_of_parts(s, concat, 0, &layout))
        propose(&list, value, kiln_view_in_layout(s->graph->dims, value, &layout));
    propose_for_demands(s, value, layout.align, &list);
    propose(&list, value, kiln_dense_view(s->graph->dims, value));
    kiln_view best = list.items[0];
    double least = 0;
    for (int i = 0; i < list.count; i++) {
        double cost = cost_of_eliding(s, concat, &list.items[i], 0).elements +
                      shortfall_of_demands(s, value, &list.items[i]) * kiln_usual_elements(value);
        if (i && cost >= least) continue;
        least = cost;
        best = list.items[i];
    }
    kiln_give_buffer(s, value, &best);
    return best;
}

bool kiln_elide_concat(scheduler *s, const kiln_node *concat, const job *by, bool needed) {
    const value_facts *facts = facts_of(s, concat->out[0]);
    value_storage *storage = edit_storage(s, concat->out[0]);
    kiln_view view = storage->view;
    if (!storage->placed && !find_parts_together(s, concat, &view))
        view = choose_concat_view(s, concat);
    elision cost = cost_of_eliding(s, concat, &view, 0);
    double saved = 2.0 * ACCESS_COST * (kiln_usual_elements(concat->out[0]) - cost.elements);
    bool appends = !concat->in[0]->producer && storage_of(s, concat->in[0])->placed &&
                   storage_of(s, concat->in[0])->view.buffer == view.buffer;
    bool pays =
        appends || cost.kernels == 0 || (needed && (cost.kernels - 1) * launch_cost(s) <= saved);
    if (!pays && concat->in_count <= MOST_PARTS_IN_A_NEST) return false;
    job *copier = kiln_copy(s->arena, by, 1, sizeof *by);
    copier->origin = concat->origin;
    for (part_cursor at = {concat, view}; next_part(&at);)
        deliver_in_block(s, copier, facts->block, at.value, &at.view);
    storage->view = view;
    storage->stored = storage->placed = storage->given = true;
    return true;
}
