/* Attention, a few queries at a time over chunks of keys, with a running softmax. */
#include "base/numbers.h"
#include "cpu/panels.h"
#include "cpu/term.h"

#include <math.h>

enum { QUERIES = 24, CHUNK_PANELS = 8, SKEW = 16 };

/* A tensor as [batch][head][position][...], with distances in elements. */
typedef struct {
    float *data;
    int64_t batch, head, position;
} heads;

/* Keys or values in panels, a matrix for each batch and key head. */
typedef struct {
    const char *data;
    int64_t width, panel_bytes, matrix_bytes;
} packed;

typedef struct {
    const kiln_isa *isa;
    heads q, bias, out;
    packed k, v;
    int64_t batches, query_heads, key_heads, queries, keys, depth, value_depth;
    int64_t causal_offset;
    float scale;
    bool causal, zero_masked_rows;
    int64_t blocks, items, tasks;
} attention;

/* A block of queries of one head. */
typedef struct {
    int64_t batch, head, matrix, first, rows, score_pitch;
    const char *query_rows[QUERIES], *score_rows[QUERIES];
    kiln_softmax_state state[QUERIES];
    float *scores, *sums;
} block;

static float *row_of(const heads *tensor, const block *b, int64_t row) {
    return tensor->data + b->batch * tensor->batch + b->head * tensor->head +
           (b->first + row) * tensor->position;
}

static int64_t visible_keys(const attention *a, int64_t query) {
    return a->causal ? kiln_max(0, kiln_min(a->keys, query + a->causal_offset + 1)) : a->keys;
}

static void score(const attention *a, const block *b, int64_t key, int64_t count) {
    kiln_panel_product product = {.a = b->query_rows,
                                  .a_step = sizeof(float),
                                  .segments = 1,
                                  .depth = a->depth,
                                  .b_pitch = a->k.width * (int64_t)sizeof(float),
                                  .rows = b->rows,
                                  .finish.out_pitch = b->score_pitch};
    for (int64_t done = 0; done < count; done += a->k.width) {
        product.b = a->k.data + b->matrix * a->k.matrix_bytes +
                    (key + done) / a->k.width * a->k.panel_bytes;
        product.columns = kiln_min(a->k.width, count - done);
        product.finish.out = b->scores + done;
        a->isa->float_tiles->multiply(&product);
    }
}

static void add_values(const attention *a, const block *b, int64_t key, int64_t count) {
    kiln_panel_product product = {.a = b->score_rows,
                                  .a_step = sizeof(float),
                                  .segments = 1,
                                  .depth = count,
                                  .b_pitch = a->v.width * (int64_t)sizeof(float),
                                  .rows = b->rows,
                                  .start_pitch = a->value_depth,
                                  .finish.out_pitch = a->value_depth};
    product.b = a->v.data + b->matrix * a->v.matrix_bytes + key * product.b_pitch;
    for (int64_t done = 0; done < a->value_depth; done += a->v.width) {
        product.columns = kiln_min(a->v.width, a->value_depth - done);
        product.finish.out = b->sums + done;
        product.start = key ? product.finish.out : NULL;
        a->isa->float_tiles->multiply(&product);
        product.b += a->v.panel_bytes;
    }
}

static void attend(const attention *a, block *b) {
    const kiln_row_kernels *kernels = a->isa->row;
    int64_t keys = visible_keys(a, b->first + b->rows - 1), chunk = a->k.width * CHUNK_PANELS;
    for (int64_t key = 0; key < keys; key += chunk) {
        int64_t count = kiln_min(chunk, keys - key);
        score(a, b, key, count);
        for (int64_t row = 0; row < b->rows; row++) {
            int64_t visible = kiln_max(0, kiln_min(count, visible_keys(a, b->first + row) - key));
            const float *bias = a->bias.data ? row_of(&a->bias, b, row) + key : NULL;
            float shrink = kernels->weigh(b->scores + row * b->score_pitch, bias, visible, count,
                                          a->scale, &b->state[row]);
            float *sums = b->sums + row * a->value_depth;
            if (key && shrink != 1) kernels->scale(sums, sums, a->value_depth, shrink);
        }
        add_values(a, b, key, count);
    }
    for (int64_t row = 0; row < b->rows; row++) {
        float *out = row_of(&a->out, b, row), total = b->state[row].total;
        if (total != 0)
            kernels->scale(out, b->sums + row * a->value_depth, a->value_depth, 1 / total);
        else
            for (int64_t i = 0; i < a->value_depth; i++)
                out[i] = a->zero_masked_rows || !a->keys ? 0 : NAN;
    }
}

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const attention *a = parameters;
    block b = {.scores = scratch};
    b.score_pitch =
        kiln_round_up(kiln_min(a->keys, a->k.width * CHUNK_PANELS), KILN_MOST_LANES) + SKEW;
    b.sums = b.scores + QUERIES * b.score_pitch;
    int64_t end = a->items * (task + 1) / a->tasks;
    for (int64_t item = a->items * task / a->tasks; item < end; item++) {
        int64_t part = item % a->blocks;
        b.head = item / a->blocks % a->query_heads;
        b.batch = item / a->blocks / a->query_heads;
        b.matrix = b.batch * a->key_heads + b.head / (a->query_heads / a->key_heads);
        b.first = part * QUERIES;
        b.rows = kiln_min(QUERIES, a->queries - b.first);
        for (int64_t row = 0; row < b.rows; row++) {
            b.query_rows[row] = (const char *)row_of(&a->q, &b, row);
            b.score_rows[row] = (const char *)(b.scores + row * b.score_pitch);
            b.state[row] = (kiln_softmax_state){-INFINITY, 0};
        }
        attend(a, &b);
    }
}

static void run(const void *parameters, const kiln_cpu_team *team) {
    const attention *a = parameters;
    if (a->items > 0) kiln_cpu_spread(team, a->tasks, run_task, a);
}

static double cycles_for(double scores, double depths) { return scores * (depths + 32) / 32; }

static void prepare(void *parameters, const kiln_cpu_team *team) {
    attention *a = parameters;
    a->blocks = kiln_ceil_div(a->queries, QUERIES);
    a->items = a->batches * a->query_heads * a->blocks;
    double scores = (double)(a->batches * a->query_heads * a->queries) * (double)a->keys;
    double cycles = cycles_for(scores, (double)(a->depth + a->value_depth));
    a->tasks = kiln_min(kiln_cpu_task_count(cycles, team->threads), a->items);
}

static void set_heads(kiln_cpu_launch *launch, heads *tensor, const kiln_view *view) {
    kiln_cpu_set_address(launch, &tensor->data, kiln_cpu_view_address(view, KILN_FLOAT32));
    kiln_cpu_set_size(launch, &tensor->batch, view->stride[0]);
    kiln_cpu_set_size(launch, &tensor->head, view->stride[1]);
    kiln_cpu_set_size(launch, &tensor->position, view->stride[2]);
}

static kiln_panels pack(kiln_cpu_maker *m, const kiln_value *value, int column_axis,
                        int64_t width) {
    const kiln_shape *shape = &value->shape;
    kiln_view view = kiln_term_resident(m, value, value->dtype, NULL, 0);
    kiln_panel_source source = {
        view,
        value->dtype,
        .matrix_rank = 2,
        .matrices = {kiln_run_of(shape, &view, 0), kiln_run_of(shape, &view, 1)},
        .depth = kiln_run_of(shape, &view, 5 - column_axis),
        .columns = kiln_run_of(shape, &view, column_axis)};
    return kiln_panels_pack(m, &source, KILN_FLOAT32, width);
}

static void set_packed(kiln_cpu_launch *launch, packed *to, const kiln_panels *from,
                       int64_t width) {
    to->width = width;
    kiln_cpu_set_address(launch, &to->data, from->address);
    kiln_cpu_set_size(launch, &to->panel_bytes, from->panel_bytes);
    kiln_cpu_set_size(launch, &to->matrix_bytes, from->matrix_bytes);
}

/* The bias with a number for each key. */
static kiln_view bias_rows(kiln_cpu_maker *m, const kiln_value *bias, kiln_dim keys) {
    if (bias->shape.dim[3] == keys) return kiln_term_resident(m, bias, KILN_FLOAT32, NULL, 1);
    kiln_shape shape = bias->shape;
    shape.dim[3] = keys;
    kiln_view view = kiln_cpu_temporary(m->out, &shape, KILN_FLOAT32, NULL);
    kiln_term_store(m, &shape, kiln_term_of(m, bias), view, KILN_FLOAT32);
    return kiln_term_load(m, &shape, view, KILN_FLOAT32)->view;
}

static void set_sizes(kiln_cpu_launch *launch, attention *a, const kiln_node *node) {
    const kiln_dim *q = node->in[0]->shape.dim, *v = node->in[2]->shape.dim;
    kiln_cpu_set_size(launch, &a->batches, q[0]);
    kiln_cpu_set_size(launch, &a->query_heads, q[1]);
    kiln_cpu_set_size(launch, &a->queries, q[2]);
    kiln_cpu_set_size(launch, &a->depth, q[3]);
    kiln_cpu_set_size(launch, &a->key_heads, v[1]);
    kiln_cpu_set_size(launch, &a->keys, v[2]);
    kiln_cpu_set_size(launch, &a->value_depth, v[3]);
    if (a->causal)
        kiln_cpu_set_size(launch, &a->causal_offset, node->attrs.attention.causal_offset);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    const kiln_attention_attrs *attrs = &node->attrs.attention;
    const kiln_dim *values = node->in[2]->shape.dim;
    int64_t key_width = kiln_panel_width(m->isa, values[2]);
    int64_t value_width = kiln_panel_width(m->isa, values[3]);
    kiln_view q = kiln_term_resident(m, node->in[0], KILN_FLOAT32, NULL, 1), bias = {0};
    kiln_panels k = pack(m, node->in[1], 2, key_width), v = pack(m, node->in[2], 3, value_width);
    if (node->in_count > 3) bias = bias_rows(m, node->in[3], values[2]);
    kiln_view out = kiln_term_destination(m, node->out[0], KILN_FLOAT32, NULL, 1);

    kiln_cpu_launch launch;
    attention *a = kiln_cpu_begin(&launch, m->out, sizeof *a);
    *a = (attention){m->isa, .scale = (float)attrs->scale, .causal = attrs->causal,
                     .zero_masked_rows = attrs->zero_masked_rows};
    set_sizes(&launch, a, node);
    set_heads(&launch, &a->q, &q);
    set_heads(&launch, &a->out, &out);
    if (bias.buffer) set_heads(&launch, &a->bias, &bias);
    set_packed(&launch, &a->k, &k, key_width);
    set_packed(&launch, &a->v, &v, value_width);
    int64_t row_floats = key_width * CHUNK_PANELS + SKEW + kiln_dim_usual(values[3]);
    launch.kernel->scratch_bytes = (size_t)(QUERIES * row_floats) * sizeof(float);
    launch.kernel->prepare = prepare;
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

bool kiln_cpu_tiles_attention(const kiln_node *node) {
    return kiln_cpu_fits_float(node->in[0]->dtype) &&
           kiln_dim_is_constant(node->in[2]->shape.dim[3]);
}

void kiln_cpu_offer_attention(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!node || node->op != KILN_OP_ATTENTION || !kiln_cpu_tiles_attention(node)) return;
    const kiln_dim *q = node->in[0]->shape.dim, *v = node->in[2]->shape.dim;
    double depth = kiln_cpu_size_of(survey, q[3]);
    double scores = kiln_cpu_count_of(survey, node->in[0]) / depth * kiln_cpu_size_of(survey, v[2]);
    double cycles = cycles_for(scores, depth + kiln_cpu_size_of(survey, v[3]));
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){"attention", cycles, make});
}
