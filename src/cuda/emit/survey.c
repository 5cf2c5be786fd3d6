/* Learns how a group touches memory by generating drafts of its code. */
#include "cuda/emit/emit.h"

#include <math.h>
#include <stdlib.h>

int64_t kiln_size_at(kiln_dim size, const int64_t *symbols) {
    return symbols ? kiln_dim_eval(size, symbols) : kiln_dim_usual(size);
}

double kiln_elements_at(const kiln_value *value, const int64_t *symbols) {
    double count = 1;
    for (int i = 0; i < value->shape.rank; i++)
        count *= (double)kiln_size_at(value->shape.dim[i], symbols);
    return count;
}

/* Repeats along a stride of 0 count once. */
static double stored_elements(const kiln_operand *operand, const int64_t *symbols) {
    double count = 1;
    for (int i = 0; i < operand->value->shape.rank; i++)
        if (!kiln_dim_is(operand->view.stride[i], 0))
            count *= (double)kiln_size_at(operand->value->shape.dim[i], symbols);
    return count;
}

static double element_bytes(const kiln_operand *operand) {
    return (double)kiln_dtype_size(operand->value->dtype);
}

double kiln_group_traffic(const kiln_group *group, const int64_t *symbols) {
    /* A gather or a slice may read only a little of a large input. */
    double bytes = 0, most = kiln_elements_at(group->outputs.items[0].value, symbols);
    for (size_t i = 0; group->anchor && i < group->anchor->in_count; i++)
        most = fmax(most, kiln_elements_at(group->anchor->in[i], symbols));
    KILN_EACH (output, &group->outputs)
        bytes += stored_elements(output, symbols) * element_bytes(output);
    KILN_EACH (input, &group->inputs)
        bytes += fmin(stored_elements(input, symbols), most) * element_bytes(input);
    return bytes;
}

/* A stride of 0 says nothing, and goes outermost. */
static void order_by_strides(const int64_t *stride, int rank, int *order) {
    for (int axis = 0; axis < rank; axis++) {
        int place = axis;
        for (; place > 0; place--) {
            uint64_t before = (uint64_t)llabs(stride[order[place - 1]]) - 1;
            if (before >= (uint64_t)llabs(stride[axis]) - 1) break;
            order[place] = order[place - 1];
        }
        order[place] = axis;
    }
}

static void order_of_operand(const kiln_operand *operand, int *order) {
    int64_t stride[KILN_MAX_RANK];
    int rank = operand->value->shape.rank;
    for (int i = 0; i < rank; i++) stride[i] = kiln_dim_usual(operand->view.stride[i]);
    order_by_strides(stride, rank, order);
}

void kiln_output_order(const kiln_group *group, int *order) {
    const kiln_operand *largest = group->outputs.items;
    KILN_EACH (output, &group->outputs)
        if (element_bytes(output) > element_bytes(largest)) largest = output;
    order_of_operand(largest, order);
}

static kiln_emitter *begin_draft(const kiln_target *target, const kiln_group *group) {
    return kiln_emitter_create(kiln_kernel_begin(target, group, NULL));
}

/* Evaluates two neighbours from the middle of an axis, clear of any padding. */
static void step_along(kiln_emitter *e, const kiln_value *value, int axis) {
    kiln_position at[2] = {0};
    for (int i = 0; i < value->shape.rank; i++) {
        kiln_dim size = value->shape.dim[i];
        at[0].axis[i] = i == axis ? (kiln_index){NULL, kiln_dim_usual(size) / 4 * 2}
                                  : kiln_index_of_text(e, kiln_format(e->arena, "i%d", i),
                                                       (double)kiln_dim_highest(size) - 1);
    }
    at[1] = at[0];
    at[1].axis[axis].constant++;
    const char *values[2];
    kiln_evaluate(e, value, at, 2, values);
}

/* How far that step moved in an input; 0 if it is unknown. */
static int64_t step_taken(kiln_emitter *e, const kiln_memory_use *use) {
    if (use->seen < 2) return 0;
    kiln_index back = kiln_index_scale(e, use->first_offsets[0], kiln_dim_constant(e->dims, -1));
    kiln_index step = kiln_index_add(e, use->first_offsets[1], back);
    if (!step.sum) return step.constant;
    if (step.sum->count > 1 || step.sum->terms[0].variable) return 0;
    return step.constant + kiln_dim_usual(step.sum->terms[0].factor);
}

void kiln_source_order(const kiln_target *target, const kiln_group *group, const kiln_value *value,
                       int *order) {
    const kiln_operand *input = kiln_group_input(group, value);
    if (input) {
        order_of_operand(input, order);
        return;
    }
    int64_t stride[KILN_MAX_RANK] = {0};
    for (int axis = 0; axis < value->shape.rank; axis++) {
        if (kiln_dim_is(value->shape.dim[axis], 1)) continue;
        kiln_emitter *e = begin_draft(target, group);
        step_along(e, value, axis);
        double largest = -1;
        for (size_t i = 0; i < group->inputs.count; i++) {
            /* The source of an interpolation counts once for each corner. */
            double elements = stored_elements(e->inputs[i].operand, NULL) * e->inputs[i].accesses;
            if (!e->inputs[i].seen || elements <= largest) continue;
            largest = elements;
            stride[axis] = step_taken(e, &e->inputs[i]);
        }
        kiln_arena_destroy(e->kernel->arena);
    }
    order_by_strides(stride, value->shape.rank, order);
}

/* A smaller operand is mostly served from L1, however it is read. */
static bool is_large(const kiln_operand *operand, const kiln_value *beside) {
    return stored_elements(operand, NULL) >= fmin(kiln_elements_at(beside, NULL) / 8, 1 << 17);
}

int kiln_crossing_axis(const kiln_target *target, const kiln_group *group, int except) {
    const kiln_value *result = group->outputs.items[0].value;
    int best = -1;
    double most = 0;
    for (int axis = 0; axis < result->shape.rank; axis++) {
        if (axis == except || kiln_dim_is(result->shape.dim[axis], 1)) continue;
        kiln_emitter *e = begin_draft(target, group);
        KILN_EACH (output, &group->outputs) step_along(e, output->value, axis);
        double elements = 0;
        for (size_t i = 0; i < group->inputs.count; i++)
            if (llabs(step_taken(e, &e->inputs[i])) == 1 && is_large(e->inputs[i].operand, result))
                elements += stored_elements(e->inputs[i].operand, NULL);
        kiln_arena_destroy(e->kernel->arena);
        if (elements > most) best = axis;
        most = fmax(most, elements);
    }
    return best;
}

static double accesses_per_element(const kiln_target *target, const kiln_group *group,
                                   const kiln_value *value, const kiln_walk *walk) {
    kiln_emitter *e = begin_draft(target, group);
    kiln_sketch_walk(e, value, walk);
    const kiln_value *result = value ? value : group->outputs.items[0].value;
    int accesses = 0;
    for (size_t i = 0; i < group->inputs.count; i++)
        if (is_large(e->inputs[i].operand, result)) accesses += e->inputs[i].accesses;
    for (size_t i = 0; i < group->outputs.count; i++) accesses += e->outputs[i].accesses;
    kiln_arena_destroy(e->kernel->arena);
    return (double)accesses / kiln_walk_lanes(walk);
}

void kiln_choose_lanes(const kiln_target *target, const kiln_group *group, const kiln_value *value,
                       kiln_walk *walk, int coordinate, int most) {
    int64_t size = kiln_dim_highest(kiln_walk_size(group, walk, coordinate));
    int *lanes = &walk->coordinate[coordinate].lanes, best = 1;
    double fewest = INFINITY;
    for (*lanes = 1; *lanes <= most && *lanes <= size; *lanes *= 2) {
        double accesses = accesses_per_element(target, group, value, walk);
        if (accesses > 0.9 * fewest || (accesses == 0 && *lanes > 1)) break;
        fewest = accesses;
        best = *lanes;
    }
    *lanes = best;
}
