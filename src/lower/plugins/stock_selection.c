/* Stock plugins that choose elements or boxes, and give their indices. */
#include "lower/plugins/stock.h"

static kiln_value *top_k(kiln_call *c) {
    kiln_value *values = kiln_delegate_whole(
        c, "TopK", OPERANDS(kiln_input(c, 0)),
        ATTRIBUTES(WITH_INTS("largest", kiln_int_attribute(c, "is_largest", 1))));
    c->out[1].tensor = kiln_cast(c->b, c->out[1].tensor, KILN_INT32);
    return values;
}

/* The indices' last axis picks from that axis of the data, whose later axes stay whole. */
static kiln_value *gather_top_k(kiln_call *c) {
    kiln_value *indices = kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK - 1);
    int rank = indices->shape.rank;
    return kiln_delegate(c, "GatherND",
                         OPERANDS(kiln_input(c, 0), kiln_unsqueeze(c->b, indices, rank)),
                         ATTRIBUTES(WITH_INTS("batch_dims", rank - 1)));
}

/* Of equal extremes, the index is the last one's. */
static kiln_value *running_extreme(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    int axis = kiln_checked_axis(c, kiln_int_attribute(c, "dim", 0), x->shape.rank);
    kiln_value *best = kiln_cumulative(b, c->variant, x, axis);
    kiln_value *places = kiln_iota_along(b, KILN_INT64, size_of(x, axis), axis, x->shape.rank);
    c->out[1].tensor =
        kiln_cumulative(b, KILN_COMBINE_MAX, select_k(b, equal(b, x, best), places, 0), axis);
    return best;
}

/* Corners [...,4], where `offset` 1 includes the far edges. */
static kiln_value *box_input(kiln_call *c, int rank) {
    kiln_value *boxes = kiln_cast(c->b, kiln_input_of_rank(c, 0, rank, rank), KILN_FLOAT32);
    float edge = (float)kiln_int_attribute(c, "offset", 0);
    return add(c->b, boxes, kiln_list(c->b, KILN_FLOAT32, (float[]){0, 0, edge, edge}, 4));
}

/* int64 [B,C,N] */
static kiln_value *suppress(kiln_builder *b, kiln_value *boxes, kiln_value *scores,
                            kiln_value *most_overlap, kiln_value *least_score) {
    return kiln_apply(b, KILN_OP_NMS, &(kiln_attrs){.nms = {size_of(boxes, 1)}},
                      (kiln_value *[]){boxes, scores, most_overlap, least_score}, 4);
}

static kiln_value *threshold(kiln_call *c, const char *name, double fallback) {
    return kiln_scalar(c->b, KILN_FLOAT32, kiln_float_attribute(c, name, fallback));
}

static kiln_value *mmcv_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *boxes = kiln_unsqueeze(b, box_input(c, 2), 0);
    kiln_value *scores = kiln_along(b, kiln_cast(b, kiln_input(c, 1), KILN_FLOAT32), 2, 3);
    kiln_value *overlap = threshold(c, "iou_threshold", 0.5);
    kiln_value *kept =
        flatten(b, suppress(b, boxes, scores, overlap, threshold(c, "score_threshold", -INFINITY)));
    return kiln_gather(b, kept, kiln_nonzero_positions(b, negation(b, less_k(b, kept, 0))), 0);
}

static kiln_value *rotated_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *boxes = kiln_cast(b, kiln_input_of_rank(c, 0, 3, 3), KILN_FLOAT32);
    kiln_require_equal(b, size_of(boxes, 2), kiln_size(b, 5), "a rotated box must have 5 numbers");
    boxes = kiln_reshape(b, boxes, SHAPE(size_of(boxes, 0), size_of(boxes, 1), kiln_size(b, 5)));
    kiln_value *scores = kiln_cast(b, kiln_input_of_rank(c, 1, 3, 3), KILN_FLOAT32);
    kiln_value *overlap = threshold(c, "iou_threshold", 0.5);
    return kiln_selected_boxes(
        b, suppress(b, boxes, scores, overlap, threshold(c, "score_threshold", 0)));
}

/* Intersection over union; the last axis goes. */
static kiln_value *overlap_of(kiln_builder *b, kiln_value *x, kiln_value *y) {
    kiln_value *sides[3][2]; /* of x, of y, and of what they share */
    for (int i = 0; i < 2; i++) {
        kiln_value *low[2], *high[2];
        for (int which = 0; which < 2; which++) {
            kiln_value *box = which ? y : x;
            low[which] = pick(b, box, box->shape.rank - 1, i);
            high[which] = pick(b, box, box->shape.rank - 1, 2 + i);
            sides[which][i] = sub(b, high[which], low[which]);
        }
        kiln_value *end = minimum(b, high[0], high[1]);
        sides[2][i] = maximum_k(b, sub(b, end, maximum(b, low[0], low[1])), 0);
    }
    kiln_value *shared = mul(b, sides[2][0], sides[2][1]), *all = mul(b, sides[0][0], sides[0][1]);
    all = sub(b, add(b, all, mul(b, sides[1][0], sides[1][1])), shared);
    return divide(b, shared, maximum_k(b, all, 1e-10));
}

/* Rows of an image, a class, a kept box and a box that it suppressed, by falling scores. */
static kiln_value *nms_match(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *boxes = box_input(c, 3), *sorted[2];
    kiln_value *scores = kiln_cast(b, kiln_input_of_rank(c, 1, 3, 3), KILN_FLOAT32);
    kiln_dim count = size_of(boxes, 1), sets = size_between(b, scores, 0, 2),
             classes = size_of(scores, 1);
    scores = kiln_reshape(b, scores, SHAPE(sets, count));
    kiln_add_node(b, KILN_OP_TOP_K, &(kiln_attrs){.top_k = {count, true}}, &scores, 1, sorted);
    kiln_value *image = kiln_with_size(b, KILN_DIV, kiln_iota_along(b, KILN_INT64, sets, 0, 2),
                                       kiln_dim_max(classes, kiln_size(b, 1)));
    boxes = kiln_reshape(b, boxes, SHAPE(size_between(b, boxes, 0, 2), kiln_size(b, 4)));
    boxes = kiln_gather(b, boxes, add(b, kiln_with_size(b, KILN_MUL, image, count), sorted[1]), 0);
    /* An overlap that equals the threshold suppresses. */
    kiln_value *limit = mul_k(b, kiln_scalar_input(c, 2, KILN_FLOAT32, 0.5), 1 - 0x1p-23);
    kiln_value *ranked = kiln_unsqueeze(b, sorted[0], 1);
    kiln_value *kept = kiln_selected_boxes(
        b, suppress(b, boxes, ranked, limit, kiln_scalar_input(c, 3, KILN_FLOAT32, 0)));
    kiln_value *set = pick(b, kept, 1, 0), *rank = pick(b, kept, 1, 2);

    kiln_value *place = add(b, kiln_with_size(b, KILN_MUL, set, count), rank);
    kiln_value *leader = kiln_reshape(
        b, boxes, SHAPE(size_between(b, boxes, 0, 2), kiln_size(b, 1), kiln_size(b, 4)));
    leader = kiln_gather(b, leader, place, 0);
    kiln_value *matches = less(b, limit, overlap_of(b, leader, kiln_gather(b, boxes, set, 0)));
    kiln_value *ranks = kiln_iota(b, KILN_INT64, count), *column = kiln_unsqueeze(b, rank, 1);
    matches = both(b, matches, less(b, column, ranks));
    kiln_value *first =
        kiln_scatter_rows(b, KILN_COMBINE_MIN, filled(b, KILN_INT64, SHAPE(sets, count), INT32_MAX),
                          set, select_k(b, matches, column, INT32_MAX));
    kiln_value *pairs = kiln_nonzero_positions(b, equal(b, kiln_gather(b, first, set, 0), column));

    kiln_value *which = kiln_with_size(b, KILN_DIV, pairs, count), *order = flatten(b, sorted[1]),
               *columns[4];
    set = kiln_gather(b, set, which, 0);
    columns[0] = kiln_with_size(b, KILN_DIV, set, classes);
    columns[1] = kiln_with_size(b, KILN_MOD, set, classes);
    columns[2] = kiln_gather(b, order, kiln_gather(b, place, which, 0), 0);
    kiln_value *start = kiln_with_size(b, KILN_MUL, set, count);
    columns[3] = kiln_gather(b, order, add(b, start, kiln_with_size(b, KILN_MOD, pairs, count)), 0);
    for (int i = 0; i < 4; i++) columns[i] = kiln_unsqueeze(b, columns[i], 1);
    return kiln_concat(b, columns, 4, 1);
}

typedef struct {
    kiln_call *c;
    kiln_value *boxes;
} softening;

/* Takes the best box that is left, and lowers its neighbours' scores. One that is gone has -inf. */
static kiln_value *soften(void *user, kiln_builder *b, kiln_value *turn, kiln_value *const *carried,
                          kiln_value **next) {
    enum { HARD, LINEAR, GAUSSIAN };
    const softening *s = user;
    (void)turn;
    kiln_value *scores = carried[0],
               *best = as_scalar(b, kiln_arg_reduce(b, scores, 0, true, false));
    kiln_value *overlap = overlap_of(b, kiln_gather(b, s->boxes, best, 0), s->boxes), *weight;
    int64_t method = kiln_int_attribute(s->c, "method", LINEAR);
    if (method == GAUSSIAN) {
        weight = divide_k(b, mul(b, overlap, overlap), -kiln_float_attribute(s->c, "sigma", 0.5));
        weight = kiln_unary(b, KILN_EXP, weight);
    } else {
        weight = method == HARD ? kiln_scalar(b, KILN_FLOAT32, 0) : one_minus(b, overlap);
        weight = select_k(
            b, negation(b, less_k(b, overlap, kiln_float_attribute(s->c, "iou_threshold", 0.3F))),
            weight, 1);
    }
    kiln_value *lowered = mul(b, scores, weight);
    kiln_value *stays = negation(b, equal(b, kiln_iota(b, KILN_INT64, size_of(scores, 0)), best));
    stays = both(
        b, stays,
        at_most(b, kiln_scalar(b, KILN_FLOAT32, kiln_float_attribute(s->c, "min_score", 1e-3F)),
                lowered));
    next[0] = select_k(b, stays, lowered, -INFINITY);
    next[1] = best;
    next[2] = kiln_gather(b, scores, best, 0);
    return as_scalar(
        b, negation(b, equal_k(b, kiln_reduce(b, KILN_COMBINE_MAX, next[0], 1), -INFINITY)));
}

static kiln_value *soft_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    softening s = {c, box_input(c, 2)};
    kiln_value *scores = kiln_cast(b, kiln_input_of_rank(c, 1, 1, 1), KILN_FLOAT32);
    kiln_loop_body body = {soften, &s, size_of(scores, 0), .carried_count = 1, .scan_count = 2};
    kiln_value **found = kiln_repeat(c, &body, &scores), *boxes = kiln_input(c, 0);
    c->out[1].tensor = found[1];
    scores = kiln_cast(b, kiln_unsqueeze(b, found[2], 1), boxes->dtype);
    return kiln_join(b, kiln_gather(b, boxes, found[1], 0), scores, 1);
}

const kiln_operator kiln_stock_selection[] = {
    {"GatherTopk", gather_top_k},
    {"TopkLastDim", top_k},
    {"mmcv.NonMaxSuppression", mmcv_nms},
    {"mmcv.SoftNonMaxSuppression", soft_nms},
    {"mmcv.cummax", running_extreme, KILN_COMBINE_MAX},
    {"mmcv.cummin", running_extreme, KILN_COMBINE_MIN},
    {"mmdeploy.NMSMatch", nms_match},
    {"mmdeploy.NMSRotated", rotated_nms},
    {0},
};
