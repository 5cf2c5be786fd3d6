/* Stock detection plugins, which give a fixed number of boxes for each image. */
#include "lower/plugins/stock.h"

typedef struct {
    kiln_value *boxes;                     /* [B,N,1 or C,4], or 5 if rotated */
    kiln_value *scores;                    /* [B,N,C]; -inf for what must not be chosen */
    double iou_threshold, score_threshold; /* what counts lies above these */
    int64_t limit;
    bool across_classes;
} candidates;

typedef struct {
    kiln_value *count;                    /* int32 [B,1] */
    kiln_value *boxes, *scores, *classes; /* [B,K,4], [B,K] and int64 [B,K] */
    kiln_value *indices;                  /* int64 [B,K]: of the box, or -1 */
} detections;

static kiln_value *suppress(kiln_builder *b, const candidates *all, kiln_value *boxes,
                            kiln_value *scores) {
    kiln_value *in[4] = {boxes, scores, kiln_scalar(b, KILN_FLOAT32, all->iou_threshold)};
    in[3] = kiln_scalar(b, KILN_FLOAT32, all->score_threshold);
    kiln_dim limit = kiln_dim_min(kiln_size(b, all->limit), size_of(boxes, 1));
    return kiln_apply(b, KILN_OP_NMS, &(kiln_attrs){.nms = {limit}}, in, 4);
}

/* int64 [B,M]: each survivor as box * C + class, or a negative number. */
static kiln_value *survivors(kiln_builder *b, const candidates *all) {
    kiln_dim batch = size_of(all->scores, 0), count = size_of(all->scores, 1);
    kiln_dim classes = size_of(all->scores, 2), one = kiln_size(b, 1),
             width = size_of(all->boxes, 3);
    if (all->across_classes) {
        kiln_dim pairs = kiln_dim_mul(count, classes);
        kiln_value *boxes = kiln_broadcast(b, all->boxes, SHAPE(batch, count, classes, width));
        boxes = kiln_reshape(b, boxes, SHAPE(batch, pairs, width));
        return kiln_squeeze(
            b, suppress(b, all, boxes, kiln_reshape(b, all->scores, SHAPE(batch, one, pairs))), 1);
    }
    bool shared = kiln_dim_is(size_of(all->boxes, 2), 1);
    kiln_dim sets = shared ? batch : kiln_dim_mul(batch, classes);
    kiln_value *boxes =
        kiln_reshape(b, kiln_swap_axes(b, all->boxes, 1, 2), SHAPE(sets, count, width));
    kiln_value *scores = kiln_swap_axes(b, all->scores, 1, 2);
    kiln_value *kept = suppress(
        b, all, boxes, kiln_reshape(b, scores, SHAPE(sets, shared ? classes : one, count)));
    kiln_dim each = size_of(kept, 2);
    kept = kiln_with_size(b, KILN_MUL, kiln_reshape(b, kept, SHAPE(batch, classes, each)), classes);
    kept = add(b, kept, kiln_iota_along(b, KILN_INT64, classes, 1, 3));
    return kiln_reshape(b, kept, SHAPE(batch, kiln_dim_mul(classes, each)));
}

static void largest(kiln_builder *b, kiln_value *rows, kiln_dim count, kiln_value *out[2]) {
    kiln_add_node(b, KILN_OP_TOP_K, &(kiln_attrs){.top_k = {count, true}}, &rows, 1, out);
}

/* The best survivors, taking their corners from `boxes`. Unused places hold zeros. */
static detections detect(kiln_builder *b, const candidates *all, kiln_value *boxes,
                         int unused_class) {
    kiln_dim batch = size_of(boxes, 0), classes = size_of(all->scores, 2);
    kiln_dim limit = kiln_size(b, all->limit), width = size_of(boxes, 3);
    kiln_value *pairs = survivors(b, all), *best[2];
    pairs = kiln_pad_axis(b, pairs, 1, kiln_size(b, 0), kiln_dim_max(size_of(pairs, 1), limit), -1);
    kiln_value *flat =
        kiln_reshape(b, all->scores, SHAPE(batch, size_between(b, all->scores, 1, 3)));
    kiln_value *scores = kiln_take_along(b, flat, maximum_k(b, pairs, 0), 1);
    largest(b, select_k(b, negation(b, less_k(b, pairs, 0)), scores, -INFINITY), limit, best);
    pairs = kiln_take_along(b, pairs, best[1], 1);
    kiln_value *used = negation(b, less_k(b, pairs, 0));
    pairs = maximum_k(b, pairs, 0);

    bool shared = kiln_dim_is(size_of(boxes, 2), 1);
    kiln_value *rows = shared ? kiln_with_size(b, KILN_DIV, pairs, classes) : pairs;
    rows = kiln_broadcast(b, kiln_unsqueeze(b, rows, 2), SHAPE(batch, limit, width));
    boxes = kiln_reshape(b, boxes, SHAPE(batch, size_between(b, boxes, 1, 3), width));
    boxes = kiln_take_along(b, boxes, rows, 1);
    detections found = {kiln_reduce(b, KILN_COMBINE_SUM, kiln_cast(b, used, KILN_INT32), 1U << 1)};
    found.boxes = select_k(b, kiln_unsqueeze(b, used, 2), boxes, 0);
    found.scores = select_k(b, used, best[0], 0);
    found.classes = select_k(b, used, kiln_with_size(b, KILN_MOD, pairs, classes), unused_class);
    found.indices = select_k(b, used, kiln_with_size(b, KILN_DIV, pairs, classes), -1);
    return found;
}

static kiln_value *box_input(kiln_call *c, size_t index, int width) {
    kiln_builder *b = c->b;
    kiln_value *boxes = kiln_cast(b, kiln_input_of_rank(c, index, 3, 4), KILN_FLOAT32);
    if (boxes->shape.rank == 3) boxes = kiln_unsqueeze(b, boxes, 2);
    kiln_shape shape = boxes->shape;
    shape.dim[3] = kiln_size(b, width);
    kiln_require_equal(b, size_of(boxes, 3), shape.dim[3],
                       width == 4 ? "a box must have 4 numbers"
                                  : "a rotated box must have 5 numbers");
    return kiln_reshape(b, boxes, &shape);
}

static candidates read_candidates(kiln_call *c, int width, const char *background_name,
                                  bool logits) {
    kiln_builder *b = c->b;
    kiln_value *boxes = box_input(c, 0, width), *scores = kiln_input_of_rank(c, 1, 3, 4);
    if (scores->shape.rank == 4) scores = kiln_squeeze(b, scores, 3);
    kiln_require_equal(b, size_between(b, boxes, 0, 2), size_between(b, scores, 0, 2),
                       "there must be scores for every box");
    if (!kiln_dim_is_constant(size_of(boxes, 2)))
        boxes = kiln_broadcast(
            b, boxes,
            SHAPE(size_of(boxes, 0), size_of(boxes, 1), size_of(scores, 2), size_of(boxes, 3)));
    if (!kiln_dim_is(size_of(boxes, 2), 1))
        kiln_require_equal(b, size_of(boxes, 2), size_of(scores, 2),
                           "there must be one box, or one for each class");
    scores = kiln_cast(b, scores, KILN_FLOAT32);
    if (logits) scores = kiln_unary(b, KILN_SIGMOID, scores);
    int64_t background = kiln_int_attribute(c, background_name, -1);
    if (background >= 0) {
        kiln_value *classes = kiln_iota(b, KILN_INT64, size_of(scores, 2));
        scores =
            select_k(b, negation(b, equal_k(b, classes, (double)background)), scores, -INFINITY);
    }
    return (candidates){boxes, scores};
}

static kiln_value *half_of(kiln_builder *b, kiln_value *boxes, int64_t which) {
    return slice_k(b, boxes, 3, 2 * which, 2);
}

static kiln_value *decode_boxes(kiln_call *c, kiln_value *boxes) {
    kiln_builder *b = c->b;
    kiln_value *anchors = kiln_optional_input(c, 2) ? box_input(c, 2, 4) : NULL;
    if (!kiln_int_attribute(c, "box_coding", 0)) return anchors ? add(b, boxes, anchors) : boxes;
    kiln_value *centre = half_of(b, boxes, 0), *size = half_of(b, boxes, 1);
    if (anchors) {
        kiln_value *anchor_centre = half_of(b, anchors, 0), *anchor_size = half_of(b, anchors, 1);
        centre = add(b, mul(b, centre, anchor_size), anchor_centre);
        size = mul(b, kiln_unary(b, KILN_EXP, size), anchor_size);
    }
    kiln_value *reach = mul_k(b, size, 0.5), *low = sub(b, centre, reach);
    return kiln_join(b, low, add(b, centre, reach), 3);
}

static kiln_value *give(kiln_call *c, detections found, kiln_dtype class_type) {
    c->out[1].tensor = kiln_cast(c->b, found.boxes, kiln_input(c, 0)->dtype);
    c->out[2].tensor = kiln_cast(c->b, found.scores, kiln_input(c, 1)->dtype);
    c->out[3].tensor = kiln_cast(c->b, found.classes, class_type);
    return found.count;
}

/* This plugin counts a score or overlap that equals its threshold. */
static double just_below(double threshold) { return nextafterf((float)threshold, -INFINITY); }

static kiln_value *efficient_nms(kiln_call *c) {
    candidates all =
        read_candidates(c, 4, "background_class", kiln_int_attribute(c, "score_activation", 0));
    all.boxes = decode_boxes(c, all.boxes);
    all.iou_threshold = fmax(0, just_below(kiln_float_attribute(c, "iou_threshold", 0.5)));
    all.score_threshold = just_below(kiln_float_attribute(c, "score_threshold", 0.5));
    all.limit = kiln_count_attribute(c, "max_output_boxes", 100);
    all.across_classes = kiln_int_attribute(c, "class_agnostic", 0);
    return give(c, detect(c->b, &all, all.boxes, 0), KILN_INT32);
}

/* Drops what scores below the `count` best boxes of its class. */
static kiln_value *keep_best_of_each_class(kiln_builder *b, kiln_value *scores, int64_t count) {
    kiln_dim batch = size_of(scores, 0), boxes = size_of(scores, 1), classes = size_of(scores, 2);
    if (count >= kiln_dim_highest(boxes)) return scores;
    kiln_value *rows = kiln_swap_axes(b, scores, 1, 2), *best[2];
    rows = kiln_reshape(b, rows, SHAPE(kiln_dim_mul(batch, classes), boxes));
    largest(b, rows, kiln_dim_min(boxes, kiln_size(b, count)), best);
    kiln_value *least = kiln_reduce(b, KILN_COMBINE_MIN, best[0], 1U << 1);
    least = kiln_reshape(b, least, SHAPE(batch, kiln_size(b, 1), classes));
    return select_k(b, at_most(b, least, scores), scores, -INFINITY);
}

static kiln_value *batched_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    candidates all = read_candidates(c, 4, "backgroundLabelId", false);
    kiln_value *boxes = all.boxes;
    all.scores = keep_best_of_each_class(b, all.scores, kiln_count_attribute(c, "topK", 0));
    all.iou_threshold = kiln_float_attribute(c, "iouThreshold", 0.5);
    all.score_threshold = kiln_float_attribute(c, "scoreThreshold", 0);
    all.limit = kiln_count_attribute(c, "keepTopK", 0);
    /* Caffe's boxes in pixels include their far edges. */
    if (!kiln_int_attribute(c, "isNormalized", 1) && kiln_int_attribute(c, "caffeSemantics", 1))
        all.boxes = add(b, boxes, kiln_list(b, KILN_FLOAT32, (const float[]){0, 0, 1, 1}, 4));
    if (kiln_int_attribute(c, "clipBoxes", 1)) boxes = clamp_k(b, boxes, 0, 1);
    detections found = detect(b, &all, boxes, -1);
    if (!c->variant) found.count = kiln_squeeze(b, found.count, 1);
    return give(c, found, kiln_input(c, 1)->dtype);
}

/* mmdeploy's gives each box with its score, then the classes, then perhaps the boxes' indices. */
static kiln_value *mmdeploy_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    candidates all = read_candidates(c, c->variant, "background_label_id", false);
    int64_t best = kiln_int_attribute(c, "topk", -1);
    if (best > 0) all.scores = keep_best_of_each_class(b, all.scores, best);
    all.iou_threshold = kiln_float_attribute(c, "iou_threshold", 0.5);
    all.score_threshold = kiln_float_attribute(c, "score_threshold", 0);
    all.limit = kiln_count_attribute(c, "keep_topk", 0);
    kiln_value *boxes =
        kiln_int_attribute(c, "clip_boxes", 1) ? clamp_k(b, all.boxes, 0, 1) : all.boxes;
    detections found = detect(b, &all, boxes, -1);
    /* Where each class has boxes of its own, it numbers them after those of the class before. */
    kiln_dim has_own = kiln_dim_less(kiln_size(b, 1), size_of(box_input(c, 0, c->variant), 2));
    kiln_value *first = kiln_with_size(b, KILN_MUL, maximum_k(b, found.classes, 0),
                                       kiln_dim_mul(has_own, size_of(boxes, 1)));
    kiln_value *index = add(b, first, found.indices);
    c->out[1].tensor = kiln_cast(b, found.classes, KILN_INT32);
    c->out[2].tensor = kiln_cast(b, index, KILN_INT32);
    return kiln_cast(b, kiln_join(b, found.boxes, kiln_unsqueeze(b, found.scores, 2), 2),
                     kiln_input(c, 0)->dtype);
}

const kiln_operator kiln_stock_nms[] = {
    {"TRTBatchedNMS", mmdeploy_nms, 4},        {"TRTBatchedRotatedNMS", mmdeploy_nms, 5},
    {"EfficientNMS_TRT", efficient_nms},       {"BatchedNMS_TRT", batched_nms},
    {"BatchedNMSDynamic_TRT", batched_nms, 1}, {0},
};
