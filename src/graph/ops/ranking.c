/* Primitives that sort: top-k and non-maximum suppression. */
#include "graph/ops/elements.h"

#include <math.h>

typedef struct {
    kiln_number value;
    int64_t index;
} entry;

/* A heap, so that taking the first few of a long row costs little more than reading it. */
typedef struct {
    kiln_dtype dtype;
    bool largest;
    entry *entries;
    int64_t count;
} ranking;

static inline bool precedes(const ranking *r, entry x, entry y) {
    if (r->dtype == KILN_FLOAT32 && islessgreater(x.value.real, y.value.real))
        return (x.value.real > y.value.real) == r->largest;
    int order = kiln_number_order(r->dtype, x.value, y.value);
    return order ? (order > 0) == r->largest : x.index < y.index;
}

static void sift_down(ranking *r, int64_t at, entry moved) {
    for (int64_t child; (child = 2 * at + 1) < r->count; at = child) {
        child += child + 1 < r->count && precedes(r, r->entries[child + 1], r->entries[child]);
        if (!precedes(r, r->entries[child], moved)) break;
        r->entries[at] = r->entries[child];
    }
    r->entries[at] = moved;
}

static void arrange(ranking *r) {
    for (int64_t at = r->count / 2; at-- > 0;) sift_down(r, at, r->entries[at]);
}

static entry take_first(ranking *r) {
    entry first = r->entries[0];
    r->count--;
    sift_down(r, 0, r->entries[r->count]);
    return first;
}

static void infer_top_k(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_rank(b, node->in[0], 2, "the operand");
    kiln_require_at_most(b, node->attrs.top_k.k, out->shape.dim[1],
                         "k must be at most the axis's size");
    out[0].shape.dim[1] = node->attrs.top_k.k;
    out[1] = (kiln_type){KILN_INT64, out[0].shape};
}

static void evaluate_top_k(const kiln_evaluation *e) {
    int64_t length = e->in->shape[1], k = e->out->shape[1];
    ranking r = {e->in->dtype, e->attrs->top_k.largest, KILN_NEW(e->arena, entry, length)};
    for (int64_t row = 0; row < e->in->shape[0]; row++) {
        for (r.count = 0; r.count < length; r.count++)
            r.entries[r.count] = (entry){kiln_number_load(e->in, row * length + r.count), r.count};
        arrange(&r);
        for (int64_t i = 0; i < k; i++) {
            entry first = take_first(&r);
            kiln_number_store(&e->out[0], row * k + i, first.value);
            kiln_store_int(KILN_INT64, e->out[1].data, row * k + i, first.index);
        }
    }
}

const kiln_primitive kiln_primitive_top_k = {
    1,
    1,
    2,
    KILN_FIELDS(KILN_FIELD("k", top_k.k, DIM, SINGLE),
                KILN_FIELD("largest", top_k.largest, BOOL, SINGLE)),
    infer_top_k,
    evaluate_top_k};

static void infer_nms(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    for (int i = 0; i < 4; i++) kiln_demand_float(b, in[i], "non-maximum suppression");
    kiln_demand_rank(b, in[1], 3, "the scores");
    const kiln_dim *scores = in[1]->shape.dim;
    bool rotated = in[0]->shape.rank == 3 && kiln_dim_is(in[0]->shape.dim[2], 5);
    in[0] =
        kiln_conform(b, in[0], &(kiln_shape){3, {scores[0], scores[2], kiln_size(b, 4 + rotated)}},
                     "the boxes must match the scores and have 4 coordinates");
    in[2] = kiln_reshape(b, in[2], &(kiln_shape){0});
    in[3] = kiln_reshape(b, in[3], &(kiln_shape){0});
    *out = (kiln_type){KILN_INT64, {3, {scores[0], scores[1], node->attrs.nms.limit}}};
}

/* In FP32, since a box is kept or lost by a comparison. */
typedef struct {
    float low[2], high[2], area;
    float centre[2], reach[2], cosine, sine; /* if rotated; `low` and `high` then enclose it */
} rectangle;

static rectangle rotated_rectangle(const kiln_number *x) {
    rectangle r = {.area = (float)x[2].real * (float)x[3].real,
                   .cosine = (float)cos(x[4].real),
                   .sine = (float)sin(x[4].real)};
    for (int axis = 0; axis < 2; axis++) {
        r.centre[axis] = (float)x[axis].real;
        r.reach[axis] = (float)fabs(x[2 + axis].real) / 2;
    }
    for (int axis = 0; axis < 2; axis++) {
        float reach = fabsf(r.cosine) * r.reach[axis] + fabsf(r.sine) * r.reach[!axis];
        r.low[axis] = r.centre[axis] - reach;
        r.high[axis] = r.centre[axis] + reach;
    }
    return r;
}

/* Corners may come in either order. */
static rectangle upright_rectangle(const kiln_number *x) {
    rectangle r = {0};
    for (int axis = 0; axis < 2; axis++) {
        r.low[axis] = (float)fmin(x[axis].real, x[axis + 2].real);
        r.high[axis] = (float)fmax(x[axis].real, x[axis + 2].real);
    }
    r.area = (r.high[0] - r.low[0]) * (r.high[1] - r.low[1]);
    return r;
}

static const rectangle *rectangles_of(kiln_arena *arena, const kiln_tensor *boxes) {
    int64_t count = boxes->shape[0] * boxes->shape[1], width = boxes->shape[2];
    const kiln_number *x = kiln_numbers_load(arena, boxes);
    rectangle *all = KILN_NEW(arena, rectangle, count);
    for (int64_t i = 0; i < count; i++)
        all[i] = (width == 5 ? rotated_rectangle : upright_rectangle)(x + i * width);
    return all;
}

static float within(float x, float reach) { return fminf(fmaxf(x, -reach), reach); }

/* The signed area between an edge and the x axis that lies in an upright box about the origin. */
static float area_under(const float *from, const float *to, const float *reach) {
    float left = within(from[0], reach[0]), right = within(to[0], reach[0]);
    if (left == right) return 0;
    float slope = (to[1] - from[1]) / (to[0] - from[0]);
    float first = from[1] + (left - from[0]) * slope, last = from[1] + (right - from[0]) * slope;
    float a = within(first, reach[1]), b = within(last, reach[1]);
    if (a == b) return (right - left) * a;
    return (right - left) * ((a - first) * a + (b - a) * (a + b) / 2 + (last - b) * b) /
           (last - first);
}

/* By Green's theorem, going round `y` in the frame of `x`. */
static float shared_area(const rectangle *x, const rectangle *y) {
    float dx = y->centre[0] - x->centre[0], dy = y->centre[1] - x->centre[1];
    float cosine = y->cosine * x->cosine + y->sine * x->sine;
    float sine = y->sine * x->cosine - y->cosine * x->sine, corners[4][2], area = 0;
    for (int i = 0; i < 4; i++) {
        float u = i < 2 ? y->reach[0] : -y->reach[0], v = i % 3 ? y->reach[1] : -y->reach[1];
        corners[i][0] = dx * x->cosine + dy * x->sine + u * cosine - v * sine;
        corners[i][1] = dy * x->cosine - dx * x->sine + u * sine + v * cosine;
    }
    for (int i = 0; i < 4; i++) area += area_under(corners[i], corners[(i + 1) % 4], x->reach);
    return fabsf(area);
}

static float overlap(const rectangle *x, const rectangle *y) {
    float shared = 1;
    for (int axis = 0; axis < 2; axis++) {
        float low = x->low[axis] > y->low[axis] ? x->low[axis] : y->low[axis];
        float high = x->high[axis] < y->high[axis] ? x->high[axis] : y->high[axis];
        if (!(high > low)) return 0;
        shared *= high - low;
    }
    if (x->cosine != 0 || x->sine != 0) shared = shared_area(x, y);
    return shared > 0 ? shared / (x->area + y->area - shared) : 0;
}

static void evaluate_nms(const kiln_evaluation *e) {
    int64_t classes = e->out->shape[1], limit = e->out->shape[2], count = e->in->shape[1];
    double most_overlap = kiln_number_load(&e->in[2], 0).real,
           least_score = kiln_number_load(&e->in[3], 0).real;
    const rectangle *all_boxes = rectangles_of(e->arena, e->in);
    ranking r = {e->in[1].dtype, true, KILN_NEW(e->arena, entry, count)};
    for (int64_t row = 0; row < e->out->shape[0] * classes; row++) {
        const rectangle *boxes = all_boxes + row / classes * count;
        int64_t *kept = (int64_t *)e->out->data + row * limit, found = 0;
        r.count = 0;
        for (int64_t i = 0; i < count; i++) {
            kiln_number score = kiln_number_load(&e->in[1], row * count + i);
            if (score.real > least_score) r.entries[r.count++] = (entry){score, i};
        }
        arrange(&r);
        while (r.count && found < limit) {
            int64_t box = take_first(&r).index, j = 0;
            while (j < found && !(overlap(boxes + box, boxes + kept[j]) > most_overlap)) j++;
            if (j == found) kept[found++] = box;
        }
        while (found < limit) kept[found++] = -1;
    }
}

static int64_t nms_cost(const kiln_node *node) { return kiln_dim_usual(node->in[0]->shape.dim[1]); }

const kiln_primitive kiln_primitive_nms = {
    4,         4,
    1,         KILN_FIELDS(KILN_FIELD("limit", nms.limit, DIM, SINGLE)),
    infer_nms, evaluate_nms,
    NULL,      nms_cost};
