/* Reductions, norms and softmax in FP32, and sums of INT32. A norm of contiguous rows is one
 * kernel, with its gain and bias. For any other the kernel finds only the statistics, and a loop
 * nest applies them along with whatever follows. */
#include "base/numbers.h"
#include "cpu/epilogue.h"

#include <math.h>

enum { COLUMN_PIECE = 256, SHORT_RUN = 12, LONGEST_SOFTMAX_ACROSS = 256 };
enum { MOST_PARTS = 16, SHORTEST_PART = 8, MOST_PARTED_RESULTS = 2048 };
enum { NARROWED_BLOCK = 3072, LONGEST_NARROWED = 1 << 16 };

typedef struct {
    const kiln_row_kernels *kernels;
    const float *x;
    float *out, *mean; /* a norm's `out` is its scale; it has a mean if it is centered */
    kiln_op op;
    kiln_combine combine;
    bool logarithm, across, normalizes, may_part;
    kiln_row_norm norm;
    int64_t count, pitch, out_pitch; /* of the elements that are combined */
    int64_t span;                    /* neighbouring columns that share a norm's statistics */
    int rank;                        /* of the other axes, innermost first */
    int64_t size[KILN_MAX_RANK], x_stride[KILN_MAX_RANK], out_stride[KILN_MAX_RANK];
    float *partials; /* [other axes][part][column], where long columns are reduced in parts */
    int64_t outer, parts, pieces, items, tasks;
} rows;

/* Combines for `columns` neighbours along the innermost other axis. */
static void combine(const rows *r, kiln_combine how, const float *x, int64_t columns,
                    const float *center, float *out) {
    if (r->across)
        r->kernels->across(how, x, r->count, r->pitch, columns, center, out);
    else
        r->kernels->along_rows(how, x, r->count, r->x_stride[0], columns, center, out);
    for (int64_t i = 0; how == KILN_COMBINE_MEAN && i < columns; i++) out[i] /= (float)r->count;
}

static void replace_by_mean(float *x, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++) sum += x[i];
    for (int64_t i = 0; i < count; i++) x[i] = sum / (float)count;
}

/* The mean, or with a center the variance, of each span of columns. */
static void find_moment(const rows *r, const float *x, int64_t columns, const float *center,
                        float *out) {
    combine(r, KILN_COMBINE_MEAN, x, columns, center, out);
    for (int64_t i = 0; r->span > 1 && i < columns; i += r->span) replace_by_mean(out + i, r->span);
}

static void run_piece(const rows *r, const float *x, int64_t at, int64_t columns) {
    static const float origin[COLUMN_PIECE];
    float *out = r->out + at;
    if (r->op == KILN_OP_SOFTMAX && r->across) {
        r->kernels->softmax_across(out, r->out_pitch, x, r->pitch, r->count, columns, r->logarithm);
    } else if (r->op == KILN_OP_SOFTMAX) {
        r->kernels->softmax_rows(out, r->out_stride[0], x, r->x_stride[0], r->count, columns,
                                 r->logarithm);
    } else if (r->op == KILN_OP_REDUCE) {
        combine(r, r->combine, x, columns, NULL, out);
    } else if (r->normalizes) {
        for (int64_t i = 0; i < columns; i++)
            r->kernels->normalize(&r->norm, out + i * r->out_stride[0], x + i * r->x_stride[0]);
    } else {
        if (r->mean) find_moment(r, x, columns, NULL, r->mean + at);
        find_moment(r, x, columns, r->mean ? r->mean + at : origin, out);
        for (int64_t i = 0; i < columns; i++) out[i] = 1 / sqrtf(out[i] + r->norm.epsilon);
    }
}

static int64_t piece_columns(const rows *r) {
    return r->across ? kiln_max(1, COLUMN_PIECE / 4 / r->span) * r->span
                     : kiln_max(1, kiln_min(COLUMN_PIECE, 4096 / kiln_max(r->count, 1)));
}

static int64_t offset_of(const rows *r, const int64_t *strides, int64_t outer, int64_t column) {
    int64_t at = column * strides[0];
    for (int axis = 1; axis < r->rank; outer /= r->size[axis++])
        at += outer % r->size[axis] * strides[axis];
    return at;
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const rows *r = parameters;
    int64_t width = piece_columns(r), end = r->items * (task + 1) / r->tasks;
    for (int64_t item = r->items * task / r->tasks; item < end; item++) {
        int64_t column = item % r->pieces * width, outer = item / r->pieces;
        run_piece(r, r->x + offset_of(r, r->x_stride, outer, column),
                  offset_of(r, r->out_stride, outer, column), kiln_min(width, r->size[0] - column));
    }
}

/* A thread then reads the rows that it has just written, as when an image is averaged. The parts
 * depend on the shape alone, and so the bits do too. */
static void reduce_parts(const void *parameters, int64_t task, void *scratch) {
    (void)scratch;
    const rows *r = parameters;
    int64_t items = r->outer * r->parts, end = items * (task + 1) / r->tasks;
    for (int64_t item = items * task / r->tasks; item < end; item++) {
        int64_t part = item % r->parts, first = r->count * part / r->parts;
        const float *x = r->x + offset_of(r, r->x_stride, item / r->parts, 0) + first * r->pitch;
        r->kernels->across(r->combine, x, r->count * (part + 1) / r->parts - first, r->pitch,
                           r->size[0], NULL, r->partials + item * r->size[0]);
    }
}

static void merge_parts(const rows *r) {
    const int64_t columns = r->size[0];
    for (int64_t outer = 0; outer < r->outer; outer++) {
        float *out = r->out + offset_of(r, r->out_stride, outer, 0);
        r->kernels->across(r->combine, r->partials + outer * r->parts * columns, r->parts, columns,
                           columns, NULL, out);
        for (int64_t i = 0; r->combine == KILN_COMBINE_MEAN && i < columns; i++)
            out[i] /= (float)r->count;
    }
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const rows *r = parameters;
    if (r->items <= 0) return;
    kiln_cpu_spread(workers, r->tasks, r->parts > 1 ? reduce_parts : run_task, r);
    if (r->parts > 1) merge_parts(r);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    rows *r = parameters;
    int64_t outer = 1;
    r->norm.count = r->count;
    for (int axis = 1; axis < r->rank; axis++) outer *= r->size[axis];
    r->pieces = kiln_ceil_div(r->size[0], piece_columns(r));
    r->items = r->pieces * outer;
    double cycles = (double)(outer * r->size[0]) * (double)(r->count + (r->across ? 0 : 64)) /
                    (r->op == KILN_OP_SOFTMAX || r->normalizes ? 2 : 6);
    r->outer = outer;
    r->parts = r->may_part && outer * r->size[0] <= MOST_PARTED_RESULTS
                   ? kiln_min(MOST_PARTS, r->count / SHORTEST_PART)
                   : 1;
    /* Each part is worth a task, since its rows are in another core's cache. */
    if (r->parts > 1) cycles *= 8;
    r->tasks = kiln_min(kiln_cpu_task_count(cycles, workers->threads),
                        r->parts > 1 ? outer * r->parts : r->items);
}

/* How the operand is walked. */
typedef struct {
    kiln_view view;
    int order[KILN_MAX_RANK]; /* the other axes, then the combined ones, each as in memory */
    int others;
    bool across;
    int64_t span;
    kiln_dim count, pitch;
} walk;

static uint32_t combined_axes(const kiln_node *node) {
    if (node->op == KILN_OP_SOFTMAX) return 1U << node->attrs.softmax.axis;
    return node->op == KILN_OP_NORM ? node->attrs.norm.axes : node->attrs.reduce.axes;
}

/* The type that the kernel reads and writes. */
static kiln_dtype working_type(const kiln_node *node) {
    bool sums_words = node->op == KILN_OP_REDUCE && node->in[0]->dtype == KILN_INT32 &&
                      node->attrs.reduce.combine == KILN_COMBINE_SUM;
    return sums_words ? KILN_INT32 : KILN_FLOAT32;
}

/* The combined axes, then the others. */
static void order_across(const walk *w, int rank, int *order) {
    for (int i = 0; i < rank; i++) order[i] = w->order[(i + w->others) % rank];
}

/* Copies runs that are too short for a vector so that they go down columns. */
static void turn_across(kiln_cpu_maker *m, walk *w) {
    const kiln_value *x = m->group->anchor->in[0];
    int rank = x->shape.rank, order[KILN_MAX_RANK];
    order_across(w, rank, order);
    w->view = kiln_term_resident(m, x, working_type(m->group->anchor), order, rank);
    kiln_view_merges(&(kiln_operand){x, w->view}, order, rank - w->others, &w->pitch);
}

/* In a channels-last image a group's channels lie side by side. They are walked as columns, and
 * each gets the group's statistics, so that neither the kernel nor the nest has short runs. */
static bool walk_channels_of_groups(const kiln_value *x, walk *w) {
    int rank = x->shape.rank, outer = rank - w->others - 1;
    if (!w->others || outer < 1) return false;
    int groups = w->order[w->others - 1], channels = w->order[rank - 1];
    kiln_dim span = x->shape.dim[channels];
    if (!kiln_dim_is_constant(span) || kiln_dim_is(span, 0) ||
        kiln_dim_usual(span) > COLUMN_PIECE || !kiln_dim_is(w->view.stride[channels], 1) ||
        w->view.stride[groups] != span ||
        !kiln_view_merges(&(kiln_operand){x, w->view}, w->order + w->others, outer, &w->pitch))
        return false;
    memmove(w->order + w->others + 1, w->order + w->others, (size_t)outer * sizeof *w->order);
    w->order[w->others++] = channels;
    w->span = kiln_dim_usual(span);
    w->count = kiln_dim_div(w->count, span);
    w->across = true;
    return true;
}

static walk choose_walk(kiln_cpu_maker *m) {
    const kiln_node *node = m->group->anchor;
    const kiln_value *x = node->in[0];
    int rank = x->shape.rank, in_memory[KILN_MAX_RANK], placed = 0;
    walk w = {kiln_term_resident(m, x, working_type(node), NULL, 0), .span = 1,
              .count = kiln_cpu_constant(m->out, 1)};
    kiln_nest_order(&x->shape, &w.view, in_memory);
    for (uint32_t combined = 0; combined < 2; combined++) {
        w.others = placed;
        for (int i = 0; i < rank; i++)
            if ((combined_axes(node) >> in_memory[i] & 1) == combined)
                w.order[placed++] = in_memory[i];
    }
    for (int i = w.others; i < rank; i++) w.count = kiln_dim_mul(w.count, x->shape.dim[w.order[i]]);
    bool merges =
        kiln_view_merges(&(kiln_operand){x, w.view}, w.order + w.others, rank - w.others, &w.pitch);
    kiln_dim width = w.others ? x->shape.dim[w.order[w.others - 1]] : kiln_cpu_constant(m->out, 1);
    if (kiln_dim_highest(w.count) <= SHORT_RUN && kiln_dim_usual(width) >= KILN_MOST_LANES) {
        if (!merges || !kiln_dim_is(w.view.stride[w.order[w.others - 1]], 1)) turn_across(m, &w);
        w.across = true;
        return w;
    }
    if (merges && kiln_dim_is(w.pitch, 1)) return w;
    if (!merges && node->op == KILN_OP_NORM && walk_channels_of_groups(x, &w)) return w;
    w.across = merges && w.others && kiln_dim_is(w.view.stride[w.order[w.others - 1]], 1) &&
               (node->op != KILN_OP_SOFTMAX || kiln_dim_highest(w.count) <= LONGEST_SOFTMAX_ACROSS);
    if (w.across) return w;
    w.view = kiln_term_resident(m, x, working_type(node), w.order, rank - w.others);
    w.pitch = kiln_cpu_constant(m->out, 1);
    return w;
}

static void set_other_axes(kiln_cpu_launch *launch, rows *r, const kiln_shape *shape, const walk *w,
                           const kiln_view *out) {
    kiln_dim size[KILN_MAX_RANK], from[KILN_MAX_RANK], to[KILN_MAX_RANK];
    for (int i = w->others - 1; i >= 0; i--) {
        int axis = w->order[i], last = r->rank - 1;
        if (kiln_dim_is(shape->dim[axis], 1)) continue;
        if (r->rank && w->view.stride[axis] == kiln_dim_mul(from[last], size[last]) &&
            out->stride[axis] == kiln_dim_mul(to[last], size[last])) {
            size[last] = kiln_dim_mul(size[last], shape->dim[axis]);
            continue;
        }
        size[r->rank] = shape->dim[axis];
        from[r->rank] = w->view.stride[axis];
        to[r->rank++] = out->stride[axis];
    }
    r->size[0] = 1;
    for (int i = 0; i < r->rank; i++) {
        kiln_cpu_set_size(launch, &r->size[i], size[i]);
        kiln_cpu_set_size(launch, &r->x_stride[i], from[i]);
        kiln_cpu_set_size(launch, &r->out_stride[i], to[i]);
    }
}

/* What a norm's kernel has beside its operand and result; NULL for what it has not. */
typedef struct {
    bool normalizes;
    const kiln_view *mean, *gain, *bias;
} norm_parts;

static void set_floats(kiln_cpu_launch *launch, void *field, const kiln_view *view) {
    if (view) kiln_cpu_set_address(launch, field, kiln_cpu_view_address(view, KILN_FLOAT32));
}

static void add_partials(kiln_cpu_launch *launch, rows *r, const kiln_shape *result) {
    kiln_dim most = kiln_cpu_constant(launch->out, MOST_PARTED_RESULTS);
    kiln_dim results =
        kiln_dim_min(kiln_shape_product(kiln_dims_of(most), result, 0, result->rank), most);
    kiln_buffer *partials =
        kiln_add_workspace(launch->out, kiln_dim_times(results, MOST_PARTS * sizeof(float)));
    kiln_cpu_set_address(launch, &r->partials,
                         (kiln_address){partials, kiln_cpu_constant(launch->out, 0)});
}

static void add_launch(kiln_cpu_maker *m, const walk *w, const kiln_view *out, norm_parts parts) {
    const kiln_node *node = m->group->anchor;
    kiln_cpu_launch launch;
    rows *r = kiln_cpu_begin(&launch, m->out, sizeof *r);
    *r = (rows){m->isa->row, .op = node->op, .across = w->across, .normalizes = parts.normalizes,
                .span = w->span};
    if (node->op == KILN_OP_REDUCE) r->combine = node->attrs.reduce.combine;
    if (working_type(node) == KILN_INT32) r->combine = (kiln_combine)KILN_COMBINE_WORDS;
    if (node->op == KILN_OP_SOFTMAX) r->logarithm = node->attrs.softmax.log;
    if (node->op == KILN_OP_NORM)
        r->norm = (kiln_row_norm){.epsilon = (float)node->attrs.norm.epsilon,
                                  .centered = node->attrs.norm.centered};
    set_floats(&launch, &r->x, &w->view);
    set_floats(&launch, &r->out, out);
    set_floats(&launch, &r->mean, parts.mean);
    set_floats(&launch, &r->norm.gain, parts.gain);
    set_floats(&launch, &r->norm.bias, parts.bias);
    kiln_cpu_set_size(&launch, &r->count, w->count);
    kiln_cpu_set_size(&launch, &r->pitch, w->pitch);
    if (node->op == KILN_OP_SOFTMAX)
        kiln_cpu_set_size(&launch, &r->out_pitch, out->stride[node->attrs.softmax.axis]);
    set_other_axes(&launch, r, &node->in[0]->shape, w, out);
    r->may_part = node->op == KILN_OP_REDUCE && w->across &&
                  kiln_dim_highest(w->count) >= (int64_t)MOST_PARTS * SHORTEST_PART;
    if (r->may_part) add_partials(&launch, r, &node->out[0]->shape);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
}

/* If all that reads the value is that function of it and one row of numbers, steps on to the result
 * and returns the operand with the row. */
static const kiln_operand *take_row(const kiln_group *group, const walk *w,
                                    kiln_binary_function function, const kiln_value **value) {
    const kiln_node *node = kiln_cpu_only_reader(group, *value);
    if (!node || node->op != KILN_OP_BINARY || node->attrs.binary.function != function) return NULL;
    const kiln_operand *row = kiln_group_input(group, node->in[node->in[0] == *value]);
    kiln_dim pitch;
    if (!row ||
        !kiln_view_merges(&(kiln_operand){*value, row->view}, w->order + w->others,
                          (*value)->shape.rank - w->others, &pitch) ||
        !kiln_dim_is(pitch, 1))
        return NULL;
    for (int i = 0; i < w->others; i++)
        if (!kiln_dim_is(row->value->shape.dim[w->order[i]], 1)) return NULL;
    *value = node->out[0];
    return row;
}

static bool added_whole_norm(kiln_cpu_maker *m, const walk *w) {
    const kiln_value *result = m->group->anchor->out[0];
    if (w->across || result->dtype != KILN_FLOAT32) return false;
    const kiln_operand *gain = take_row(m->group, w, KILN_MUL, &result);
    const kiln_operand *bias = take_row(m->group, w, KILN_ADD, &result);
    if (kiln_cpu_only_reader(m->group, result)) return false;
    kiln_view gains, biases;
    if (gain) gains = kiln_resident_view(m->out, gain, KILN_FLOAT32);
    if (bias) biases = kiln_resident_view(m->out, bias, KILN_FLOAT32);
    kiln_view out =
        kiln_term_destination(m, result, KILN_FLOAT32, w->order, result->shape.rank - w->others);
    add_launch(m, w, &out, (norm_parts){true, NULL, gain ? &gains : NULL, bias ? &biases : NULL});
    return true;
}

/* A norm whose result is narrowed: a few rows at a time go through the scratch to an epilogue. */
typedef struct {
    kiln_epilogue epilogue;
    const kiln_row_kernels *kernels;
    kiln_row_norm norm;
    const float *x;
    int64_t rows, pitch, tasks;
} narrowed_norm;

static void run_narrowed_task(const void *parameters, int64_t task, void *scratch) {
    const narrowed_norm *n = parameters;
    int64_t count = n->norm.count, most = kiln_max(1, NARROWED_BLOCK / count);
    int64_t end = n->rows * (task + 1) / n->tasks;
    for (int64_t row = n->rows * task / n->tasks; row < end; row += most) {
        kiln_nest_area area = {row, kiln_min(most, end - row), 0, count, scratch, count};
        for (int64_t i = 0; i < area.rows; i++)
            n->kernels->normalize(&n->norm, (float *)scratch + i * count,
                                  n->x + (row + i) * n->pitch);
        kiln_epilogue_flush(&n->epilogue, area, scratch);
    }
}

static void run_narrowed(const void *parameters, const kiln_cpu_workers *workers) {
    const narrowed_norm *n = parameters;
    if (n->rows > 0) kiln_cpu_spread(workers, n->tasks, run_narrowed_task, n);
}

static void prepare_narrowed(void *parameters, const kiln_cpu_workers *workers) {
    narrowed_norm *n = parameters;
    int threads = kiln_epilogue_prepare(&n->epilogue, workers);
    n->tasks =
        kiln_min(kiln_cpu_task_count((double)n->rows * (double)n->norm.count, threads), n->rows);
}

static bool added_narrowed_norm(kiln_cpu_maker *m, const walk *w) {
    const kiln_node *node = m->group->anchor;
    const kiln_shape *shape = &node->in[0]->shape;
    int axis = w->order[shape->rank - 1], order[KILN_MAX_RANK];
    bool narrows = false;
    KILN_EACH (output, &m->group->outputs) narrows |= output->value->dtype != KILN_FLOAT32;
    kiln_cpu_order_ending(shape->rank, axis, order);
    kiln_dim pitch;
    if (!narrows || w->across || shape->rank < 2 || w->others != shape->rank - 1 ||
        !kiln_dim_is_constant(w->count) || kiln_dim_is(w->count, 0) ||
        kiln_dim_usual(w->count) > LONGEST_NARROWED ||
        !kiln_view_merges(&(kiln_operand){node->in[0], w->view}, order, w->others, &pitch))
        return false;
    int64_t count = kiln_dim_usual(w->count);
    kiln_cpu_launch launch;
    narrowed_norm *n = kiln_epilogue_begin(
        m, &launch,
        &(kiln_epilogue_request){axis, KILN_FLOAT32, false, sizeof *n,
                                 (size_t)kiln_max(count, NARROWED_BLOCK) * sizeof(float), true});
    n->kernels = m->isa->row;
    n->norm = (kiln_row_norm){.count = count,
                              .epsilon = (float)node->attrs.norm.epsilon,
                              .centered = node->attrs.norm.centered};
    set_floats(&launch, &n->x, &w->view);
    kiln_dim all = kiln_shape_product(kiln_dims_of(pitch), shape, 0, shape->rank);
    kiln_cpu_set_size(&launch, &n->rows, kiln_dim_floor_div(all, count));
    kiln_cpu_set_size(&launch, &n->pitch, pitch);
    launch.kernel->prepare = prepare_narrowed;
    kiln_cpu_finish(&launch, run_narrowed);
    return true;
}

static void add_norm(kiln_cpu_maker *m, const walk *w) {
    const kiln_node *node = m->group->anchor;
    kiln_shape shape = node->in[0]->shape;
    const kiln_term *x = kiln_term_cast(m, kiln_term_of(m, node->in[0]), KILN_FLOAT32);
    for (int i = w->others; i < shape.rank; i++)
        shape.dim[w->order[i]] = kiln_cpu_constant(m->out, 1);
    kiln_view scale = kiln_cpu_temporary(m->out, &shape, KILN_FLOAT32, w->order), mean;
    bool centered = node->attrs.norm.centered;
    if (centered) mean = kiln_cpu_temporary(m->out, &shape, KILN_FLOAT32, w->order);
    add_launch(m, w, &scale, (norm_parts){.mean = centered ? &mean : NULL});
    if (centered)
        x = kiln_term_binary(m, KILN_SUB, x, kiln_term_load(m, &shape, mean, KILN_FLOAT32));
    x = kiln_term_binary(m, KILN_MUL, x, kiln_term_load(m, &shape, scale, KILN_FLOAT32));
    kiln_term_define(m, node->out[0], kiln_term_cast(m, x, node->out[0]->dtype));
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    walk w = choose_walk(m);
    if (node->op == KILN_OP_NORM) {
        if (added_narrowed_norm(m, &w)) return;
        if (!added_whole_norm(m, &w)) add_norm(m, &w);
    } else {
        int rank = node->out[0]->shape.rank, dense_axes = node->op == KILN_OP_SOFTMAX ? 1 : rank;
        int across[KILN_MAX_RANK];
        order_across(&w, rank, across);
        kiln_view out = kiln_term_destination(m, node->out[0], working_type(node),
                                              w.across ? across : w.order, dense_axes);
        add_launch(m, &w, &out, (norm_parts){0});
    }
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_rows(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!node ||
        (node->op != KILN_OP_REDUCE && node->op != KILN_OP_NORM && node->op != KILN_OP_SOFTMAX))
        return;
    if (!kiln_cpu_fits_float(node->in[0]->dtype) && working_type(node) != KILN_INT32) return;
    double vectors = kiln_cpu_count_of(survey, node->in[0]) / survey->isa->lanes;
    kiln_cpu_offer_add(
        survey,
        (kiln_cpu_offer){KILN_CPU_ROWS, vectors * (node->op == KILN_OP_REDUCE ? 2 : 10), make});
}
