/* A loop nest as a launch of its own: the order of its axes, and its division into tasks. */
#include "cpu/nest.h"

#include "base/numbers.h"

#include <stdlib.h>

enum { TRANSPOSED_SIDE = 32, FEW_COLUMNS = 4, FEW_ROWS = 8, SHARED_LOOKUP_COLUMNS = 96 };

static void move_axis(kiln_nest *nest, int to, int from) {
    nest->size[to] = nest->size[from];
    for (int p = 0; p < nest->place_count; p++)
        nest->places[p].stride[to] = nest->places[p].stride[from];
}

static void swap_sizes(int64_t *sizes, int a, int b) {
    int64_t kept = sizes[a];
    sizes[a] = sizes[b];
    sizes[b] = kept;
}

static void swap_axes(kiln_nest *nest, int a, int b) {
    swap_sizes(nest->size, a, b);
    for (int p = 0; p < nest->place_count; p++) swap_sizes(nest->places[p].stride, a, b);
}

static bool continues(const kiln_nest *nest, int inner, int outer) {
    for (int p = 0; p < nest->place_count; p++) {
        const int64_t *stride = nest->places[p].stride;
        if (stride[outer] != stride[inner] * nest->size[inner]) return false;
    }
    return true;
}

/* An operand with one number for each row holds it a vector's worth of times. */
static void set_least_pitch(kiln_nest *nest) {
    nest->least_pitch = 1;
    for (int p = 0; p < nest->place_count; p++)
        if (!nest->places[p].stride[0] && nest->places[p].stride[1])
            nest->least_pitch = KILN_MOST_LANES;
}

static void choose_chain(kiln_nest *nest) {
    nest->is_chained = nest->link_count > 0;
    for (const kiln_link *link = nest->links; link < nest->links + nest->link_count; link++)
        if (link->place >= 0 && nest->places[link->place].stride[0] != link->element_bytes)
            nest->is_chained = false;
}

void kiln_nest_merge_axes(kiln_nest *nest, int first) {
    int rank = first;
    for (int axis = first; axis < nest->rank; axis++) {
        if (nest->size[axis] == 1) continue;
        if (rank > first && continues(nest, rank - 1, axis))
            nest->size[rank - 1] *= nest->size[axis];
        else
            move_axis(nest, rank++, axis);
    }
    for (; rank < 2; rank++) {
        nest->size[rank] = 1;
        for (int p = 0; p < nest->place_count; p++) nest->places[p].stride[rank] = 0;
    }
    nest->rank = rank;
    choose_chain(nest);
    set_least_pitch(nest);
}

/* An axis along which some operand is contiguous while it is not along the columns; else 0. */
static int transposed_axis(const kiln_nest *nest) {
    for (int i = 0; i < nest->instruction_count; i++) {
        const kiln_nest_instruction *step = &nest->instructions[i];
        bool loads = step->kind == KILN_NEST_LOAD || step->kind == KILN_NEST_COPY;
        for (int side = 0; side < 2; side++) {
            int place = side ? step->to : loads ? step->from : -1;
            if (place < 0) continue;
            const int64_t *stride = nest->places[place].stride;
            for (int axis = 1; llabs(stride[0]) > step->element_bytes && axis < nest->rank; axis++)
                if (stride[axis] == step->element_bytes) return axis;
        }
    }
    return 0;
}

/* Whether some gather looks up each column, and the same for every row. */
static bool shares_lookups(const kiln_nest *nest) {
    for (int i = 0; i < nest->instruction_count; i++)
        for (int l = 1; l <= nest->instructions[i].lookup_count; l++) {
            const int64_t *stride = nest->places[nest->instructions[i].from + l].stride;
            if (stride[0] && !stride[1] && nest->size[1] > 1) return true;
        }
    return false;
}

/* Chooses the two axes of a block, so that it is large and every operand is read in runs. */
static void choose_block(kiln_nest *nest) {
    int rows = transposed_axis(nest);
    bool transposes = rows > 0;
    if (!transposes || nest->size[0] * nest->size[rows] < TRANSPOSED_SIDE) {
        rows = 1;
        for (int axis = 2; axis < nest->rank && nest->size[rows] < FEW_ROWS; axis++)
            if (nest->size[axis] > nest->size[rows]) rows = axis;
    }
    /* A short innermost axis, as in a pixel shuffle, goes third: the next block then completes the
     * cache lines that this one touched. */
    bool skips_first = rows > 1 && nest->size[0] < FEW_COLUMNS && nest->size[1] >= FEW_ROWS;
    for (; rows > 1; rows--) swap_axes(nest, rows, rows - 1);
    if (skips_first) swap_axes(nest, 0, 2);
    if (nest->size[0] < FEW_COLUMNS && nest->size[1] > 2 * nest->size[0]) {
        swap_axes(nest, 0, 1);
        transposes = true;
    }
    if (shares_lookups(nest)) nest->block_columns = SHARED_LOOKUP_COLUMNS;
    if (!transposes) return;
    int64_t columns = KILN_NEST_BLOCK / kiln_max(1, kiln_min(nest->size[1], TRANSPOSED_SIDE));
    nest->block_columns = columns / KILN_MOST_LANES * KILN_MOST_LANES;
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    kiln_nest *nest = parameters;
    nest->arena = workers->arena;
    kiln_nest_merge_axes(nest, 0);
    choose_block(nest);
    choose_chain(nest);
    set_least_pitch(nest);
    nest->rows = nest->size[0] > 0;
    for (int axis = 1; axis < nest->rank; axis++) nest->rows *= kiln_max(nest->size[axis], 0);
    if (!nest->rows) return;
    double cycles = (double)nest->rows * (double)nest->size[0] * (nest->instruction_count + 2) / 8;
    int64_t tasks = nest->is_serial ? 1 : kiln_cpu_task_count(cycles, workers->threads);
    int64_t block_rows = KILN_NEST_BLOCK / kiln_min(nest->block_columns, nest->size[0]);
    nest->task_rows = kiln_round_up(kiln_ceil_div(nest->rows, tasks), block_rows);
    int64_t across = kiln_ceil_div(tasks, kiln_ceil_div(nest->rows, nest->task_rows));
    nest->task_columns = kiln_round_up(kiln_ceil_div(nest->size[0], across), nest->block_columns);
}

static void run_task(const void *parameters, int64_t index, void *scratch) {
    const kiln_nest *nest = parameters;
    int64_t across = kiln_ceil_div(nest->size[0], nest->task_columns);
    int64_t row = index / across * nest->task_rows, column = index % across * nest->task_columns;
    kiln_nest_run(nest,
                  (kiln_nest_area){row, kiln_min(nest->task_rows, nest->rows - row), column,
                                   kiln_min(nest->task_columns, nest->size[0] - column)},
                  scratch);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const kiln_nest *nest = parameters;
    if (!nest->rows) return;
    if (nest->task_rows >= nest->rows && nest->task_columns >= nest->size[0]) {
        kiln_nest_run(nest, (kiln_nest_area){0, nest->rows, 0, nest->size[0]}, workers->scratch);
        return;
    }
    int64_t tasks = kiln_ceil_div(nest->rows, nest->task_rows) *
                    kiln_ceil_div(nest->size[0], nest->task_columns);
    kiln_cpu_spread(workers, tasks, run_task, nest);
}

static int64_t reach(const kiln_shape *shape, const kiln_view *view, int axis) {
    return kiln_dim_is(shape->dim[axis], 1) ? INT64_MAX : llabs(kiln_dim_usual(view->stride[axis]));
}

void kiln_nest_order(const kiln_shape *shape, const kiln_view *view, int *order) {
    for (int axis = 0; axis < shape->rank; axis++) {
        int at = axis;
        for (; at && reach(shape, view, order[at - 1]) < reach(shape, view, axis); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

void kiln_nest_add(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_nest_output *outputs,
                   size_t count) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (kiln_dim_is(shape->dim[axis], 0)) return;
    int order[KILN_MAX_RANK];
    kiln_nest_order(shape, &outputs[0].view, order);
    kiln_nest_code code = kiln_nest_compile(m, outputs, count);
    kiln_cpu_launch launch;
    kiln_nest *nest = kiln_cpu_begin(&launch, m->out, code.bytes);
    kiln_nest_install(&code, &launch, nest, shape, order);
    launch.kernel->prepare = prepare;
    launch.kernel->scratch_bytes = code.scratch_bytes;
    kiln_cpu_finish(&launch, run);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    /* In order, so that a long chain does not recurse. */
    KILN_EACH (node, &m->group->nodes) kiln_term_of(m, (*node)->out[0]);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_nest(kiln_cpu_survey *survey) {
    const kiln_group *group = survey->group;
    if (group->anchor) return;
    double steps = (double)(group->nodes.count + group->inputs.count);
    double vectors = kiln_cpu_count_of(survey, group->outputs.items[0].value) / survey->isa->lanes;
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_NEST, 2 * steps * vectors, make});
}
