/* Code for a value at given positions: pointwise nodes become expressions, movements change the
 * positions, and pads and concats branch. A position is always in range in the block that uses it.
 */
#include "base/numbers.h"
#include "cuda/emit/emit.h"

/* The lanes that a node is wanted at. */
typedef struct {
    kiln_emitter *e;
    const kiln_node *node;
    const kiln_position *at;
    int lanes;
    const char **values;
} request;

typedef struct {
    const kiln_value *value;
    kiln_position at;
} element;

static const int in_order[KILN_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};

static const char *result_type(const request *r) {
    return kiln_cuda_value_type(r->node->out[0]->dtype);
}

static kiln_position *new_positions(const request *r) {
    return KILN_NEW(r->e->arena, kiln_position, (size_t)r->lanes);
}

static const char **new_values(const request *r) {
    return KILN_NEW(r->e->arena, const char *, (size_t)r->lanes);
}

kiln_position kiln_broadcast_position(const kiln_shape *shape, const kiln_position *at) {
    kiln_position position = {0};
    for (int i = 0; i < shape->rank; i++)
        if (!kiln_dim_is(shape->dim[i], 1)) position.axis[i] = at->axis[i];
    return position;
}

static void validate(const request *r, const char **x, const char **bound) {
    static const char *const names[] = {[KILN_VALID_INDEX] = "index",
                                        [KILN_VALID_POSITION] = "position",
                                        [KILN_VALID_DIVISOR] = "divisor"};
    const char *fault = kiln_kernel_fault(r->e->kernel, r->node);
    for (int l = 0; l < r->lanes; l++)
        r->values[l] =
            kiln_let(r->e, "i64",
                     kiln_format(r->e->arena, "valid_%s(%s, %s, %s)",
                                 names[r->node->attrs.validate.rule], x[l], bound[l], fault));
}

static void pointwise(const request *r) {
    kiln_emitter *e = r->e;
    const char **in[3];
    for (size_t i = 0; i < r->node->in_count; i++) {
        in[i] = new_values(r);
        const char *scale = kiln_passed_scale(e->kernel, r->node, i);
        for (int l = 0; l < r->lanes; l++) in[i][l] = scale;
        if (!scale) kiln_evaluate(e, r->node->in[i], r->at, r->lanes, in[i]);
    }
    if (e->may_approximate && kiln_rounding_is_idle(e->kernel->group, r->node)) {
        memcpy((void *)r->values, (const void *)in[0], (size_t)r->lanes * sizeof *r->values);
        return;
    }
    if (r->node->op == KILN_OP_VALIDATE) {
        validate(r, in[0], in[1]);
        return;
    }
    if (r->node->op == KILN_OP_CAST && r->node->in[0]->dtype != r->node->out[0]->dtype)
        kiln_emit_overflow_check(e, r->node->out[0], r->at, in[0], r->lanes);
    bool fast = e->may_approximate && kiln_node_is_coarse(e->kernel->group, r->node);
    for (int l = 0; l < r->lanes; l++) {
        const char *operands[3] = {0};
        for (size_t i = 0; i < r->node->in_count; i++) operands[i] = in[i][l];
        const char *text = kiln_cuda_expression(e->arena, r->node, operands, fast);
        r->values[l] = kiln_let(e, result_type(r), text);
    }
}

static kiln_index flatten(kiln_emitter *e, const kiln_shape *shape, int first, int end,
                          const kiln_position *at) {
    kiln_index flat = {0};
    for (int i = first; i < end; i++)
        flat = kiln_index_add(e, kiln_index_scale(e, flat, shape->dim[i]), at->axis[i]);
    return flat;
}

/* Runs of axes with equal products are mapped apart, so that untouched axes cost nothing. */
static kiln_position before_reshape(kiln_emitter *e, const kiln_node *node,
                                    const kiln_position *at) {
    const kiln_shape *from = &node->in[0]->shape, *to = &node->out[0]->shape;
    kiln_position position = {0};
    int from_first = 0, to_first = 0;
    for (int to_end = 1; to_end < to->rank; to_end++) {
        kiln_dim count = kiln_shape_product(e->dims, to, to_first, to_end);
        for (int from_end = from_first + 1; from_end < from->rank; from_end++) {
            if (kiln_shape_product(e->dims, from, from_first, from_end) != count) continue;
            kiln_unflatten(e, flatten(e, to, to_first, to_end, at), from, in_order + from_first,
                           from_end - from_first, &position);
            from_first = from_end;
            to_first = to_end;
            break;
        }
    }
    kiln_unflatten(e, flatten(e, to, to_first, to->rank, at), from, in_order + from_first,
                   from->rank - from_first, &position);
    return position;
}

static kiln_index before_slice(kiln_emitter *e, const kiln_node *node, int axis, kiln_index index) {
    int64_t step = kiln_max(kiln_min(node->attrs.slice.step[axis], INT32_MAX), -INT32_MAX);
    index = kiln_index_scale(e, index, kiln_dim_constant(e->dims, step));
    return kiln_index_add(e, index, kiln_index_of_size(e, node->attrs.slice.start[axis]));
}

static kiln_index before_broadcast(kiln_emitter *e, const kiln_node *node, int axis,
                                   kiln_index index) {
    kiln_dim size = node->in[0]->shape.dim[axis];
    if (size == node->out[0]->shape.dim[axis]) return index;
    return kiln_index_scale(e, index, kiln_dim_less(kiln_dim_constant(e->dims, 1), size));
}

/* Where a movement of one operand reads. */
static kiln_position source_of(kiln_emitter *e, const kiln_node *node, const kiln_position *at) {
    if (node->op == KILN_OP_RESHAPE) return before_reshape(e, node, at);
    kiln_position position = {0};
    for (int i = 0; i < node->out[0]->shape.rank; i++) {
        kiln_index index = at->axis[i];
        if (node->op == KILN_OP_TRANSPOSE)
            position.axis[node->attrs.transpose.from[i]] = index;
        else if (node->op == KILN_OP_SLICE)
            position.axis[i] = before_slice(e, node, i, index);
        else if (node->op == KILN_OP_PAD)
            position.axis[i] = kiln_index_minus(e, index, node->attrs.pad.before[i]);
        else
            position.axis[i] = before_broadcast(e, node, i, index);
    }
    return position;
}

static void move(const request *r) {
    kiln_position *from = new_positions(r);
    for (int l = 0; l < r->lanes; l++) from[l] = source_of(r->e, r->node, &r->at[l]);
    kiln_evaluate(r->e, r->node->in[0], from, r->lanes, r->values);
}

static void gather(const request *r) {
    kiln_emitter *e = r->e;
    const kiln_value *x = r->node->in[0], *indices = r->node->in[1];
    int axis = r->node->attrs.gather.axis, span = indices->shape.rank;
    kiln_position *from = new_positions(r);
    for (int l = 0; l < r->lanes; l++)
        for (int i = 0; i < span; i++) from[l].axis[i] = r->at[l].axis[axis + i];
    const char **picked = new_values(r);
    kiln_evaluate(e, indices, from, r->lanes, picked);

    const char *size = kiln_kernel_size(e->kernel, x->shape.dim[axis]);
    double last = (double)kiln_dim_highest(x->shape.dim[axis]) - 1;
    for (int l = 0; l < r->lanes; l++) {
        const char *index = kiln_format(e->arena, "clamp_index(%s, %s)", picked[l], size);
        for (int i = 0; i < x->shape.rank; i++)
            from[l].axis[i] = i == axis ? kiln_index_of_text(e, index, last)
                                        : r->at[l].axis[i < axis ? i : i + span - 1];
    }
    kiln_evaluate(e, x, from, r->lanes, r->values);
}

static bool is(const char *a, const char *b) { return strcmp(a, b) == 0; }

/* `condition`, and that the index is from 0 up to `size`. Sides that are not `open` hold anyway. */
static const char *and_within(kiln_emitter *e, const char *condition, kiln_index index,
                              kiln_dim size, bool open_before, bool open_after) {
    kiln_dim zero = kiln_dim_constant(e->dims, 0);
    const char *early = open_before ? kiln_index_below(e, index, zero) : "false";
    const char *timely = open_after ? kiln_index_below(e, index, size) : "true";
    if (is(condition, "false") || is(early, "true") || is(timely, "false") || size == zero)
        return "false";
    if (!is(early, "false")) condition = kiln_format(e->arena, "%s && !(%s)", condition, early);
    if (!is(timely, "true")) condition = kiln_format(e->arena, "%s && %s", condition, timely);
    return condition;
}

/* Assigns `part` to each lane's variable where its condition holds, with one block for all the
 * lanes that share a condition. */
static void assign_where(const request *r, const char **conditions, const kiln_value *part,
                         const kiln_position *from) {
    kiln_emitter *e = r->e;
    kiln_position *sharing = new_positions(r);
    const char **values = new_values(r);
    for (int first = 0; first < r->lanes; first++) {
        const char *condition = conditions[first];
        if (is(condition, "false")) continue;
        int lane[KILN_MAX_LANES], count = 0;
        for (int l = first; l < r->lanes; l++) {
            if (!is(conditions[l], condition)) continue;
            conditions[l] = "false";
            sharing[count] = from[l];
            lane[count++] = l;
        }
        if (!is(condition, "true")) kiln_open_block(e, kiln_format(e->arena, "if (%s)", condition));
        kiln_evaluate(e, part, sharing, count, values);
        for (int i = 0; i < count; i++)
            kiln_emit_line(e, "%s = %s;", r->values[lane[i]], values[i]);
        if (!is(condition, "true")) kiln_close_block(e);
    }
}

static void declare_results(const request *r, const char *initial) {
    for (int l = 0; l < r->lanes; l++) {
        r->values[l] = kiln_fresh_name(r->e);
        kiln_emit_line(r->e, "%s %s = %s;", result_type(r), r->values[l], initial);
    }
}

static void pad(const request *r) {
    const kiln_value *x = r->node->in[0];
    const char *fill, **conditions = new_values(r);
    kiln_evaluate(r->e, r->node->in[1], &(kiln_position){0}, 1, &fill);
    declare_results(r, fill);
    kiln_position *from = new_positions(r);
    for (int l = 0; l < r->lanes; l++) {
        from[l] = source_of(r->e, r->node, &r->at[l]);
        conditions[l] = "true";
        for (int i = 0; i < x->shape.rank; i++) {
            kiln_dim before = r->node->attrs.pad.before[i], size = x->shape.dim[i];
            kiln_dim after =
                kiln_dim_sub(r->node->out[0]->shape.dim[i], kiln_dim_add(before, size));
            conditions[l] = and_within(r->e, conditions[l], from[l].axis[i], size,
                                       kiln_dim_highest(before) > 0, kiln_dim_highest(after) > 0);
        }
    }
    assign_where(r, conditions, x, from);
}

static void concat(const request *r) {
    int axis = r->node->attrs.concat.axis;
    declare_results(r, "0");
    const char **conditions = new_values(r);
    kiln_position *from = kiln_copy(r->e->arena, r->at, (size_t)r->lanes, sizeof *from);
    for (size_t i = 0; i < r->node->in_count; i++) {
        const kiln_value *part = r->node->in[i];
        kiln_dim size = part->shape.dim[axis];
        for (int l = 0; l < r->lanes; l++)
            conditions[l] = and_within(r->e, "true", from[l].axis[axis], size, i > 0,
                                       i + 1 < r->node->in_count);
        assign_where(r, conditions, part, from);
        for (int l = 0; l < r->lanes; l++)
            from[l].axis[axis] = kiln_index_minus(r->e, from[l].axis[axis], size);
    }
}

static void iota(const request *r) {
    for (int l = 0; l < r->lanes; l++) {
        const char *index = kiln_index_text(r->e, r->at[l].axis[0]);
        r->values[l] = kiln_format(r->e->arena, "(%s)%s", result_type(r), index);
    }
}

static void sizes(const request *r) {
    kiln_emitter *e = r->e;
    const kiln_shape *shape = &r->node->out[0]->shape;
    kiln_dim_span items = r->node->attrs.sizes.values;
    for (int l = 0; l < r->lanes; l++) {
        const char *index = kiln_index_text(e, flatten(e, shape, 0, shape->rank, &r->at[l]));
        kiln_text choice = {.arena = e->arena};
        for (size_t i = 0; i < items.count; i++)
            kiln_append(&choice, "%s == %zu ? %s : ", index, i,
                        kiln_kernel_wide_size(e->kernel, items.items[i]));
        r->values[l] =
            kiln_let(e, result_type(r), kiln_format(e->arena, "%s0", kiln_text_string(&choice)));
    }
}

static const char *fold(const request *r, const char *function, const char **terms, int count) {
    const char *total = terms[0];
    for (int i = 1; i < count; i++)
        total = kiln_let(r->e, result_type(r),
                         kiln_format(r->e->arena, "exact::%s(%s, %s)", function, total, terms[i]));
    return total;
}

/* Over a short axis. Lanes along that axis spell the row alike, and so share it. */
static void softmax(const request *r) {
    kiln_emitter *e = r->e;
    const kiln_value *x = r->node->in[0];
    int axis = r->node->attrs.softmax.axis, count = (int)kiln_dim_usual(x->shape.dim[axis]);
    const kiln_node *cast = kiln_made_by(x, KILN_OP_CAST);
    bool is_coarse =
        kiln_dtype_size((cast ? cast->in[0] : x)->dtype) < 4 && kiln_dtype_size(x->dtype) <= 4;
    const char *type = result_type(r), *maths = is_coarse ? "fast" : "exact";
    kiln_position *row = KILN_NEW(e->arena, kiln_position, (size_t)count + 1);
    const char **terms = KILN_NEW(e->arena, const char *, (size_t)count + 1);
    for (int l = 0; l < r->lanes; l++) {
        for (int i = 0; i <= count; i++) row[i] = r->at[l];
        for (int i = 0; i < count; i++) row[i].axis[axis] = (kiln_index){NULL, i};
        kiln_evaluate(e, x, row, count + 1, terms);
        const char *peak = fold(r, "max", terms, count);
        for (int i = 0; i <= count; i++)
            terms[i] =
                kiln_let(e, type, kiln_format(e->arena, "%s::exp(%s - %s)", maths, terms[i], peak));
        const char *scale =
            kiln_let(e, type, kiln_format(e->arena, "1 / %s", fold(r, "add", terms, count)));
        r->values[l] = kiln_let(e, type, kiln_format(e->arena, "%s * %s", terms[count], scale));
    }
}

static void statistic(const request *r) {
    kiln_emitter *e = r->e;
    const kiln_statistic_attrs *attrs = &r->node->attrs.statistic;
    const kiln_value *moments = r->node->in[0];
    int last = moments->shape.rank - 1;
    const char *share = kiln_cuda_number(e->arena, KILN_FLOAT32, 1 / (double)attrs->count);
    for (int l = 0; l < r->lanes; l++) {
        const char *sum = "0.0f", *squares = "0.0f", *part[2];
        for (int64_t i = 0; i < kiln_dim_usual(moments->shape.dim[last - 1]); i++) {
            kiln_position at[] = {r->at[l], r->at[l]};
            at[0].axis[last - 1] = at[1].axis[last - 1] = (kiln_index){NULL, i};
            at[1].axis[last].constant = 1;
            kiln_evaluate(e, moments, at, 2, part);
            sum = kiln_format(e->arena, "%s + %s", sum, part[0]);
            squares = kiln_format(e->arena, "%s + fabsf(%s)", squares, part[1]);
        }
        r->values[l] = kiln_let(e, "float", kiln_format(e->arena, "(%s) * %s", sum, share));
        if (!attrs->is_scale) continue;
        r->values[l] =
            kiln_let(e, "float",
                     kiln_format(e->arena, "norm_scale(%s, (%s) * %s, %s)",
                                 attrs->centered ? r->values[l] : "0", squares, share,
                                 kiln_cuda_number(e->arena, KILN_FLOAT32, attrs->epsilon)));
    }
}

static void compute(const request *r, const kiln_value *value) {
    const kiln_operand *input = kiln_group_input(r->e->kernel->group, value);
    const char *literal = kiln_cuda_literal(r->e->arena, value);
    if (literal) {
        for (int l = 0; l < r->lanes; l++) r->values[l] = literal;
    } else if (input) {
        kiln_emit_loads(r->e, input, r->at, r->lanes, r->values);
    } else if (kiln_op_is_pointwise(r->node->op)) {
        pointwise(r);
    } else if (r->node->op == KILN_OP_SOFTMAX) {
        softmax(r);
    } else if (r->node->op == KILN_OP_STATISTIC) {
        statistic(r);
    } else {
        KILN_ASSERT(kiln_op_is_movement(r->node->op));
        switch (r->node->op) {
        case KILN_OP_SIZES: sizes(r); break;
        case KILN_OP_IOTA: iota(r); break;
        case KILN_OP_PAD: pad(r); break;
        case KILN_OP_CONCAT: concat(r); break;
        case KILN_OP_GATHER: gather(r); break;
        default: move(r);
        }
    }
}

void kiln_assume(kiln_emitter *e, const kiln_value *value, const kiln_position *at,
                 const char *text) {
    element key = {value, kiln_broadcast_position(&value->shape, at)};
    kiln_remember(e, &key, sizeof key, text);
}

static const char *recall(kiln_emitter *e, const kiln_value *value, const kiln_position *at) {
    element key = {value, kiln_broadcast_position(&value->shape, at)};
    return kiln_recall(e, &key, sizeof key);
}

void kiln_evaluate(kiln_emitter *e, const kiln_value *value, const kiln_position *at, int lanes,
                   const char **values) {
    kiln_position *missing = KILN_NEW(e->arena, kiln_position, (size_t)lanes);
    request r = {e, value->producer, missing};
    for (int l = 0; l < lanes; l++) {
        if (recall(e, value, &at[l])) continue;
        missing[r.lanes] = kiln_broadcast_position(&value->shape, &at[l]);
        int twin = 0;
        while (memcmp(&missing[twin], &missing[r.lanes], sizeof *missing) != 0) twin++;
        if (twin == r.lanes) r.lanes++;
    }
    r.values = new_values(&r);
    if (r.lanes) compute(&r, value);
    for (int l = 0; l < r.lanes; l++) kiln_assume(e, value, &missing[l], r.values[l]);
    for (int l = 0; l < lanes; l++) values[l] = recall(e, value, &at[l]);
}
