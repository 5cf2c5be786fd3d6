/* Attention with a running softmax, computed transposed: a few vectors of queries are the columns
 * of both products. Keys and values then need no panels, and the softmax sums across no lanes.
 * Too few queries to fill a vector, as in a decoder's step, are taken one by one instead. */
#include "base/numbers.h"
#include "cpu/matrix.h"

#include <math.h>

enum {
    CHUNK_KEYS = 128,
    LONE_CHUNK_KEYS = 4 * CHUNK_KEYS, /* the scratch for scores has at least four columns */
    MOST_PANELS = 12,                 /* that share one pass over the keys */
    PANELS_BYTES = 192 << 10,         /* for their queries and sums, in the second-level cache */
    WORD = sizeof(float)
};

/* A tensor as [batch][head][position][element], with distances in elements. */
typedef struct {
    float *data;
    int64_t batch, head, position, step;
} heads;

typedef struct {
    const uint8_t *data;
    int64_t batch, head, position, step;
} flags;

typedef struct {
    const kiln_isa *isa;
    heads q, k, v, bias, out;
    flags mask;
    int64_t batches, query_heads, key_heads, queries, keys, depth, value_depth;
    int64_t causal_offset;
    float scale;
    bool causal, zero_masked_rows, zero_nan_rows, one_by_one;
    int64_t width, panel_floats, capacity; /* of a panel; and how many the scratch holds */
    int64_t vectors, panels, ranges, items, tasks;
} attention;

/* Some queries of one head. Each matrix has a column for each, and rows `width` apart. */
typedef struct {
    int64_t first, count, columns; /* the last is in whole vectors */
    float *queries, *sums, *largest, *total;
} panel;

/* A run of one head's keys, with their values. */
typedef struct {
    int64_t batch, head, first, count;
    float *scores, *keys, *values;
    const char **key_rows, **value_columns;
} chunk;

static float *row_of(const heads *tensor, int64_t batch, int64_t head, int64_t position) {
    return tensor->data + batch * tensor->batch + head * tensor->head + position * tensor->position;
}

/* Element (row, column) is at row * pitch + column * step. */
static void copy(const attention *a, float *to, int64_t to_pitch, const float *from, int64_t pitch,
                 int64_t step, int64_t rows, int64_t columns) {
    a->isa->copy->block(&(kiln_block_copy){(char *)to, (const char *)from, to_pitch * WORD, WORD,
                                           pitch * WORD, step * WORD, rows, columns, WORD});
}

static int64_t visible_keys(const attention *a, const panel *p) {
    int64_t end = p->first + p->count + a->causal_offset;
    return a->causal ? kiln_max(0, kiln_min(a->keys, end)) : a->keys;
}

static panel begin_panel(const attention *a, const chunk *c, int64_t index, float *memory) {
    int64_t first = a->vectors * index / a->panels * a->isa->lanes;
    int64_t end = a->vectors * (index + 1) / a->panels * a->isa->lanes;
    panel p = {first, kiln_min(end, a->queries) - first, end - first, memory};
    p.sums = p.queries + a->depth * a->width;
    p.total = p.sums + a->value_depth * a->width;
    p.largest = p.total + a->width;
    memset(memory, 0, (size_t)a->panel_floats * WORD);
    for (int64_t i = 0; i < p.columns; i++) p.largest[i] = -INFINITY;
    copy(a, p.queries, a->width, row_of(&a->q, c->batch, c->head, first), a->q.step, a->q.position,
         a->depth, p.count);
    a->isa->row->scale(p.queries, p.queries, a->depth * a->width, a->scale);
    return p;
}

/* Brings the rows together, where they keep out of each other's cache sets. */
static void fetch_chunk(const attention *a, const chunk *c) {
    int64_t head = c->head / (a->query_heads / a->key_heads);
    copy(a, c->keys, a->depth, row_of(&a->k, c->batch, head, c->first), a->k.position, a->k.step,
         c->count, a->depth);
    copy(a, c->values, a->value_depth, row_of(&a->v, c->batch, head, c->first), a->v.position,
         a->v.step, c->count, a->value_depth);
}

/* Puts the bias alone where the mask hides a score. `scores` has a row for each of the chunk's
 * first `count` keys, `pitch` apart, and a column for each of the panel's queries. */
static void apply_mask(const attention *a, const chunk *c, const panel *p, int64_t count,
                       float *scores, int64_t pitch) {
    const flags *mask = &a->mask;
    const uint8_t *shown = mask->data + c->batch * mask->batch + c->head * mask->head +
                           p->first * mask->position + c->first * mask->step;
    const float *bias = row_of(&a->bias, c->batch, c->head, p->first) + c->first * a->bias.step;
    for (int64_t key = 0; key < count; key++, shown += mask->step, bias += a->bias.step) {
        if (!mask->position && *shown) continue;
        for (int64_t i = 0; i < p->count; i++)
            if (!shown[i * mask->position] && bias[i * a->bias.position] <= KILN_MASKED_SCORE)
                scores[key * pitch + i] = bias[i * a->bias.position];
    }
}

static void attend(const attention *a, const chunk *c, const panel *p) {
    int64_t count = kiln_min(c->count, visible_keys(a, p) - c->first);
    if (count <= 0) return;
    kiln_panel_product product = {.a = c->key_rows,
                                  .a_step = WORD,
                                  .segments = 1,
                                  .depth = a->depth,
                                  .b = (const char *)p->queries,
                                  .b_pitch = a->width * WORD,
                                  .rows = count,
                                  .columns = p->columns,
                                  .finish = {.out = c->scores, .out_pitch = a->width}};
    if (a->bias.data) {
        if (p->count < p->columns) memset(c->scores, 0, (size_t)(count * a->width) * WORD);
        copy(a, c->scores, a->width,
             row_of(&a->bias, c->batch, c->head, p->first) + c->first * a->bias.step, a->bias.step,
             a->bias.position, count, p->count);
        product.finish.residual = c->scores;
        product.finish.residual_pitch = a->width;
    }
    a->isa->float_tiles->multiply(&product);
    if (a->mask.data) apply_mask(a, c, p, count, c->scores, a->width);

    int64_t diagonal = a->causal ? p->first + a->causal_offset - c->first : count;
    a->isa->row->weigh(&(kiln_weighing){c->scores, p->sums, p->largest, p->total, a->width,
                                        p->columns, count, c->first ? a->value_depth : 0,
                                        kiln_min(diagonal, count)});

    product.a = c->value_columns;
    product.a_step = a->value_depth * WORD;
    product.depth = count;
    product.b = (const char *)c->scores;
    product.rows = a->value_depth;
    product.start = p->sums;
    product.start_pitch = a->width;
    product.finish = (kiln_finish){.out = p->sums, .out_pitch = a->width};
    a->isa->float_tiles->multiply(&product);
}

static float masked_result(const attention *a) { return a->zero_masked_rows || !a->keys ? 0 : NAN; }

static void end_panel(const attention *a, const chunk *c, const panel *p) {
    for (int64_t i = 0; a->zero_nan_rows && i < p->count; i++)
        if (isnan(p->total[i])) p->total[i] = 0;
    a->isa->row->divide_columns(p->sums, a->width, a->value_depth, p->columns, p->total,
                                masked_result(a));
    copy(a, row_of(&a->out, c->batch, c->head, p->first), a->out.position, p->sums, 1, a->width,
         p->count, a->value_depth);
}

/* The scratch holds a chunk's scores, keys and values, the panels, and the chunk's tables. */
static int64_t panels_offset(const attention *a) {
    return CHUNK_KEYS * (a->width + a->depth + a->value_depth);
}
static int64_t tables_offset(const attention *a) {
    return panels_offset(a) + a->capacity * a->panel_floats;
}

static chunk chunk_in(const attention *a, float *scratch) {
    chunk c = {.scores = scratch, .keys = scratch + CHUNK_KEYS * a->width};
    c.values = c.keys + CHUNK_KEYS * a->depth;
    c.key_rows = (const char **)(scratch + tables_offset(a));
    c.value_columns = c.key_rows + CHUNK_KEYS;
    for (int64_t i = 0; i < CHUNK_KEYS; i++) c.key_rows[i] = (const char *)(c.keys + i * a->depth);
    for (int64_t i = 0; i < a->value_depth; i++) c.value_columns[i] = (const char *)(c.values + i);
    return c;
}

/* An item is a range of one head's panels. */
static void run_item(const attention *a, int64_t item, chunk c, float *scratch) {
    c.batch = item / a->ranges / a->query_heads;
    c.head = item / a->ranges % a->query_heads;
    int64_t range = item % a->ranges, first = a->panels * range / a->ranges;
    int64_t count = a->panels * (range + 1) / a->ranges - first;
    panel panels[MOST_PANELS];
    for (int64_t i = 0; i < count; i++)
        panels[i] = begin_panel(a, &c, first + i, scratch + panels_offset(a) + i * a->panel_floats);
    int64_t keys = visible_keys(a, &panels[count - 1]);
    int64_t most = kiln_ceil_div(a->keys, kiln_max(1, kiln_ceil_div(a->keys, CHUNK_KEYS)));
    for (c.first = 0; c.first < keys; c.first += most) {
        c.count = kiln_min(most, keys - c.first);
        fetch_chunk(a, &c);
        for (int64_t i = 0; i < count; i++) attend(a, &c, &panels[i]);
    }
    for (int64_t i = 0; i < count; i++) end_panel(a, &c, &panels[i]);
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const attention *a = parameters;
    int64_t end = a->items * (task + 1) / a->tasks;
    chunk c = chunk_in(a, scratch);
    for (int64_t item = a->items * task / a->tasks; item < end; item++)
        run_item(a, item, c, scratch);
}

static bool has_unit_stride(const heads *tensor) {
    return tensor->position == 1 || tensor->step == 1;
}

/* Keys and values are read where they lie. */
static void attend_alone(const attention *a, int64_t item, float *scratch) {
    const kiln_row_kernels *row = a->isa->row;
    int64_t query = item % a->queries, head = item / a->queries % a->query_heads;
    int64_t batch = item / a->queries / a->query_heads;
    int64_t key_head = head / (a->query_heads / a->key_heads);
    float *scores = scratch, *scaled = scratch + panels_offset(a);
    float *sums = row_of(&a->out, batch, head, query), largest = -INFINITY, total = 0;
    copy(a, scaled, 0, row_of(&a->q, batch, head, query), 0, a->q.step, 1, a->depth);
    row->scale(scaled, scaled, a->depth, a->scale);
    memset(sums, 0, (size_t)a->value_depth * WORD);
    int64_t keys = visible_keys(a, &(panel){query, 1});
    for (int64_t first = 0; first < keys; first += LONE_CHUNK_KEYS) {
        int64_t count = kiln_min(LONE_CHUNK_KEYS, keys - first);
        if (a->bias.data)
            copy(a, scores, 0, row_of(&a->bias, batch, head, query) + first * a->bias.step, 0,
                 a->bias.step, 1, count);
        else
            memset(scores, 0, (size_t)count * WORD);
        row->add_product(&(kiln_row_product){scores, scaled, row_of(&a->k, batch, key_head, first),
                                             a->depth, a->k.step, count, a->k.position});
        if (a->mask.data)
            apply_mask(a, &(chunk){batch, head, first}, &(panel){query, 1}, count, scores, 1);
        float shrink = largest;
        largest = fmaxf(largest, row->along(KILN_COMBINE_MAX, scores, count, NULL));
        float shift = largest == -INFINITY ? 0 : largest;
        row->exponentiate(&shrink, 1, shift);
        total = total * shrink + row->exponentiate(scores, count, shift);
        row->scale(sums, sums, a->value_depth, shrink);
        row->add_product(&(kiln_row_product){sums, scores, row_of(&a->v, batch, key_head, first),
                                             count, a->v.position, a->value_depth, a->v.step});
    }
    if (a->zero_nan_rows && isnan(total)) total = 0;
    for (int64_t i = 0; i < a->value_depth; i++)
        sums[i] = total == 0 ? masked_result(a) : sums[i] / total;
}

static void run_lone_task(const void *parameters, int64_t task, void *scratch) {
    const attention *a = parameters;
    int64_t end = a->items * (task + 1) / a->tasks;
    for (int64_t item = a->items * task / a->tasks; item < end; item++)
        attend_alone(a, item, scratch);
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const attention *a = parameters;
    if (a->items > 0)
        kiln_cpu_spread(workers, a->tasks, a->one_by_one ? run_lone_task : run_task, a);
}

static double cycles_for(const kiln_isa *isa, double scores, double depths) {
    return scores * (depths + 32) / (2 * isa->lanes);
}

static void prepare(void *parameters, const kiln_cpu_workers *workers) {
    attention *a = parameters;
    int64_t matrices = a->batches * a->query_heads;
    if (matrices <= 0 || a->queries <= 0) return;
    a->vectors = kiln_ceil_div(a->queries, a->isa->lanes);
    a->panels = kiln_ceil_div(a->queries, a->width);
    double scores = (double)(matrices * a->vectors * a->isa->lanes) * (double)a->keys;
    double cycles = cycles_for(a->isa, scores, (double)(a->depth + a->value_depth));
    int64_t tasks = kiln_cpu_task_count(cycles, workers->threads);
    a->ranges = kiln_max(kiln_ceil_div(a->panels, a->capacity),
                         kiln_min(a->panels, kiln_ceil_div(tasks, matrices)));
    a->one_by_one =
        a->queries * 4 <= a->isa->lanes && has_unit_stride(&a->k) && has_unit_stride(&a->v);
    a->items = matrices * (a->one_by_one ? a->queries : a->ranges);
    a->tasks = tasks == 1 ? 1 : kiln_min(a->items, tasks * 8);
}

static void set_heads(kiln_cpu_launch *launch, heads *tensor, const kiln_view *view) {
    kiln_cpu_set_address(launch, &tensor->data, kiln_cpu_view_address(view, KILN_FLOAT32));
    kiln_cpu_set_size(launch, &tensor->batch, view->stride[0]);
    kiln_cpu_set_size(launch, &tensor->head, view->stride[1]);
    kiln_cpu_set_size(launch, &tensor->position, view->stride[2]);
    kiln_cpu_set_size(launch, &tensor->step, view->stride[3]);
}

static void set_mask(kiln_cpu_launch *launch, flags *mask, const kiln_view *view) {
    kiln_cpu_set_address(launch, &mask->data, kiln_cpu_view_address(view, KILN_BOOL));
    int64_t *strides[] = {&mask->batch, &mask->head, &mask->position, &mask->step};
    for (int axis = 0; axis < 4; axis++)
        kiln_cpu_set_size(launch, strides[axis], view->stride[axis]);
}

static void set_sizes(kiln_cpu_launch *launch, attention *a, const kiln_node *node) {
    const kiln_dim *q = node->in[0]->shape.dim, *v = node->in[2]->shape.dim;
    kiln_cpu_set_size(launch, &a->batches, q[0]);
    kiln_cpu_set_size(launch, &a->query_heads, q[1]);
    kiln_cpu_set_size(launch, &a->queries, q[2]);
    kiln_cpu_set_size(launch, &a->key_heads, v[1]);
    kiln_cpu_set_size(launch, &a->keys, v[2]);
    if (a->causal)
        kiln_cpu_set_size(launch, &a->causal_offset, node->attrs.attention.causal_offset);
    a->depth = kiln_dim_usual(q[3]);
    a->value_depth = kiln_dim_usual(v[3]);
    a->width = (int64_t)a->isa->float_tiles->most_vectors * a->isa->lanes;
    a->panel_floats = (a->depth + a->value_depth + 2) * a->width;
    a->capacity = kiln_max(1, kiln_min(MOST_PANELS, PANELS_BYTES / WORD / a->panel_floats));
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    const kiln_attention_attrs *attrs = &node->attrs.attention;
    kiln_view in[5];
    for (size_t i = 0; i < node->in_count; i++)
        in[i] = kiln_term_resident(m, node->in[i], i < 4 ? KILN_FLOAT32 : KILN_BOOL, NULL, 0);
    kiln_view out = kiln_term_destination(m, node->out[0], KILN_FLOAT32, NULL, 1);

    kiln_cpu_launch launch;
    attention *a = kiln_cpu_begin(&launch, m->out, sizeof *a);
    *a = (attention){m->isa, .scale = (float)attrs->scale, .causal = attrs->causal,
                     .zero_masked_rows = attrs->zero_masked_rows,
                     .zero_nan_rows = attrs->zero_nan_rows};
    set_sizes(&launch, a, node);
    heads *operands[] = {&a->q, &a->k, &a->v, &a->bias};
    for (size_t i = 0; i < node->in_count && i < 4; i++) set_heads(&launch, operands[i], &in[i]);
    if (node->in_count > 4) set_mask(&launch, &a->mask, &in[4]);
    set_heads(&launch, &a->out, &out);
    launch.kernel->scratch_bytes =
        (size_t)tables_offset(a) * WORD + (size_t)(CHUNK_KEYS + a->value_depth) * sizeof(char *);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

bool kiln_cpu_tiles_attention(const kiln_node *node) {
    return kiln_cpu_fits_float(node->in[0]->dtype) &&
           kiln_dim_is_constant(node->in[0]->shape.dim[3]) &&
           kiln_dim_is_constant(node->in[2]->shape.dim[3]);
}

void kiln_cpu_offer_attention(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!node || node->op != KILN_OP_ATTENTION || !kiln_cpu_tiles_attention(node)) return;
    const kiln_dim *q = node->in[0]->shape.dim, *v = node->in[2]->shape.dim;
    double depth = kiln_cpu_size_of(survey, q[3]);
    double scores = kiln_cpu_count_of(survey, node->in[0]) / depth * kiln_cpu_size_of(survey, v[2]);
    double cycles = cycles_for(survey->isa, scores, depth + kiln_cpu_size_of(survey, v[3]));
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_ATTENTION, cycles, make});
    kiln_cpu_offer_matrix_attention(survey);
}
