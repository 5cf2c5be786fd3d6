/* Attention over a paged cache. The query heads that share a key head are the rows of one matrix,
 * so each key is read once for all of them. As in attention.c, a panel of rows is computed
 * transposed, and too few to fill a vector are taken one by one. A decoding sequence's keys are cut
 * into parts by its own length, so the bits depend neither on the threads nor on the other
 * sequences. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/term.h"

#include <math.h>

enum { CHUNK_KEYS = 128, PART_KEYS = 256, MOST_PARTS = 8, WORD = sizeof(float) };

/* Operands as [token][head][element], and tables as [sequence][entry]. */
typedef struct {
    float *data;
    int64_t token, head;
} by_head;
typedef struct {
    const int32_t *data;
    int64_t sequence, entry;
} table;

typedef struct {
    const kiln_isa *isa;
    kiln_paged_attrs attrs;
    kiln_dtype cache;
    kiln_block_fn *widen, *tanh; /* the first is NULL for an FP32 cache */
    by_head in[3], out;
    char *pools[2];
    table starts, lengths, pages;
    int64_t tokens, sequences, page_count, page_slots, table_width;
    int64_t key_heads, heads_per_key, size;
    int64_t width;      /* of a panel */
    int64_t short_rows; /* a sequence with no more has its keys cut into parts */
    int64_t *items;     /* how many come before each sequence, and then their total */
    float *partials;    /* for each sequence, key head, row and part: sums, largest and total */
} paged;

typedef struct {
    int64_t index, first_token, tokens;
    int64_t past; /* the positions before its first token */
    int64_t rows, parts;
} sequence;

/* Some rows of one key head, and the keys that they meet. Element (row, d) of the queries and sums
 * is at row * row_step + d * step, and score (row, key) at row * score_row_step + key * step. */
typedef struct {
    sequence of;
    int64_t head, first_row, rows, columns, begin, end;
    bool one_by_one;
    int64_t row_step, score_row_step, step;
    float *queries, *sums, *largest, *total, *scores, *widened[2];
    const char **key_rows, **value_columns;
} tile;

static int64_t entry(const table *t, int64_t row, int64_t column) {
    return t->data[row * t->sequence + column * t->entry];
}

static int64_t start_of(const paged *a, int64_t index) {
    return kiln_min(kiln_max(entry(&a->starts, index, 0), 0), a->tokens);
}

static int64_t first_seen_by(const paged *a, int64_t position) {
    return a->attrs.window ? kiln_max(position - a->attrs.window + 1, 0) : 0;
}

/* Whatever the tables hold, its tokens and positions exist. */
static sequence sequence_at(const paged *a, int64_t index) {
    int64_t capacity = a->page_count ? a->page_slots * a->table_width : 0;
    sequence s = {index, start_of(a, index)};
    s.tokens = kiln_min(kiln_max(start_of(a, index + 1) - s.first_token, 0), capacity);
    s.past = kiln_min(kiln_max(entry(&a->lengths, index, 0), s.tokens), capacity) - s.tokens;
    s.rows = s.tokens * a->heads_per_key;
    int64_t keys = s.past + s.tokens - first_seen_by(a, s.past);
    s.parts = s.rows > a->short_rows ? 1 : kiln_max(kiln_min(keys / PART_KEYS, MOST_PARTS), 1);
    return s;
}

static float *row_of(const by_head *tensor, int64_t token, int64_t head) {
    return tensor->data + token * tensor->token + head * tensor->head;
}

static float *query_row(const paged *a, const by_head *tensor, const sequence *s, int64_t head,
                        int64_t row) {
    return row_of(tensor, s->first_token + row / a->heads_per_key,
                  head * a->heads_per_key + row % a->heads_per_key);
}

/* In elements of either pool, or -1 if the page does not exist. */
static int64_t place_of(const paged *a, const sequence *s, int64_t head, int64_t position) {
    int64_t page = entry(&a->pages, s->index, position / a->page_slots);
    if (page < 0 || page >= a->page_count) return -1;
    return ((page * a->key_heads + head) * a->page_slots + position % a->page_slots) * a->size;
}

static void write_cache(const paged *a, int64_t item, void *scratch) {
    (void)scratch;
    sequence s = sequence_at(a, item / a->key_heads);
    int64_t head = item % a->key_heads;
    for (int64_t i = 0; i < 2 * s.tokens; i++) {
        int64_t place = place_of(a, &s, head, s.past + i / 2);
        const float *from = row_of(&a->in[KILN_PAGED_KEY + i % 2], s.first_token + i / 2, head);
        if (place < 0) continue;
        if (!a->widen) memcpy((float *)a->pools[i % 2] + place, from, (size_t)a->size * WORD);
        for (int64_t d = 0; a->widen && d < a->size; d++)
            kiln_store_float(a->cache, a->pools[i % 2], place + d, from[d] / a->attrs.cache_scale);
    }
}

static void apply(kiln_block_fn *function, float *to, const void *from, int64_t count) {
    static const kiln_block_constants none;
    const kiln_block_operand x = {from, 0, 1};
    function(&(kiln_cpu_block){1, count, (char *)to, 0, {&x}, &none});
}

/* The scratch, in floats; the two tables of pointers follow. */
static int64_t scratch_floats(const paged *a) {
    return (2 * a->size + 2 + CHUNK_KEYS) * a->width + (int64_t)2 * CHUNK_KEYS * a->size;
}

static void begin_tile(const paged *a, tile *t, float *scratch) {
    t->columns = kiln_round_up(t->rows, a->isa->lanes);
    t->one_by_one = 2 * t->rows <= a->isa->lanes;
    t->row_step = t->one_by_one ? a->size : 1;
    t->score_row_step = t->one_by_one ? CHUNK_KEYS : 1;
    t->step = t->one_by_one ? 1 : t->columns;
    int64_t held = t->one_by_one ? t->rows : t->columns;
    t->scores = scratch;
    t->widened[0] = t->scores + CHUNK_KEYS * a->width;
    t->widened[1] = t->widened[0] + CHUNK_KEYS * a->size;
    t->queries = t->widened[1] + CHUNK_KEYS * a->size;
    t->sums = t->queries + a->size * held;
    t->total = t->sums + a->size * held;
    t->largest = t->total + held;
    t->key_rows = (const char **)(scratch + scratch_floats(a));
    t->value_columns = t->key_rows + CHUNK_KEYS;
    memset(t->queries, 0, (size_t)(t->largest - t->queries) * WORD);
    for (int64_t i = 0; i < held; i++) t->largest[i] = -INFINITY;
    float scale =
        (float)(a->attrs.scale * a->attrs.cache_scale / (a->attrs.cap ? a->attrs.cap : 1));
    for (int64_t row = 0; row < t->rows; row++) {
        const float *from = query_row(a, a->in, &t->of, t->head, t->first_row + row);
        for (int64_t d = 0; d < a->size; d++)
            t->queries[row * t->row_step + d * t->step] = from[d] * scale;
    }
}

static void cap_and_mask(const paged *a, const tile *t, int64_t first, int64_t count) {
    for (int64_t row = 0; a->attrs.cap && row < (t->one_by_one ? t->rows : 1); row++) {
        float *scores = t->scores + row * t->score_row_step;
        apply(a->tanh, scores, scores, count * t->step);
        a->isa->row->scale(scores, scores, count * t->step, (float)a->attrs.cap);
    }
    for (int64_t row = 0; row < t->rows; row++) {
        int64_t position = t->of.past + (t->first_row + row) / a->heads_per_key;
        float *scores = t->scores + row * t->score_row_step;
        int64_t begin = kiln_min(first_seen_by(a, position) - first, count);
        for (int64_t key = 0; key < begin; key++) scores[key * t->step] = -INFINITY;
        for (int64_t key = kiln_max(position + 1 - first, 0); key < count; key++)
            scores[key * t->step] = -INFINITY;
    }
}

static void attend_one_by_one(const paged *a, const tile *t, const float *const *cache,
                              int64_t first, int64_t count) {
    const kiln_row_kernels *kernels = a->isa->row;
    memset(t->scores, 0, (size_t)t->rows * CHUNK_KEYS * WORD);
    for (int64_t row = 0; row < t->rows; row++)
        kernels->add_product(&(kiln_row_product){t->scores + row * CHUNK_KEYS,
                                                 t->queries + row * a->size, cache[0], a->size, 1,
                                                 count, a->size});
    cap_and_mask(a, t, first, count);
    for (int64_t row = 0; row < t->rows; row++) {
        float *scores = t->scores + row * CHUNK_KEYS, *sums = t->sums + row * a->size;
        float shrink = t->largest[row];
        t->largest[row] = fmaxf(shrink, kernels->along(KILN_COMBINE_MAX, scores, count, NULL));
        float shift = t->largest[row] == -INFINITY ? 0 : t->largest[row];
        kernels->exponentiate(&shrink, 1, shift);
        t->total[row] = t->total[row] * shrink + kernels->exponentiate(scores, count, shift);
        kernels->scale(sums, sums, a->size, shrink);
        kernels->add_product(
            &(kiln_row_product){sums, scores, cache[1], count, a->size, a->size, 1});
    }
}

static void attend_as_panel(const paged *a, const tile *t, const float *const *cache, int64_t first,
                            int64_t count) {
    for (int64_t i = 0; i < count; i++) t->key_rows[i] = (const char *)(cache[0] + i * a->size);
    for (int64_t i = 0; i < a->size; i++) t->value_columns[i] = (const char *)(cache[1] + i);
    kiln_panel_product product = {.a = t->key_rows,
                                  .a_step = WORD,
                                  .segments = 1,
                                  .depth = a->size,
                                  .b = (const char *)t->queries,
                                  .b_pitch = t->columns * WORD,
                                  .rows = count,
                                  .columns = t->columns,
                                  .finish = {.out = t->scores, .out_pitch = t->columns}};
    a->isa->float_tiles->multiply(&product);
    cap_and_mask(a, t, first, count);
    a->isa->row->weigh(&(kiln_weighing){t->scores, t->sums, t->largest, t->total, t->columns,
                                        t->columns, count, a->size, count});
    product.a = t->value_columns;
    product.a_step = a->size * WORD;
    product.depth = count;
    product.b = (const char *)t->scores;
    product.rows = a->size;
    product.start = product.finish.out = t->sums;
    product.start_pitch = t->columns;
    a->isa->float_tiles->multiply(&product);
}

/* An FP32 cache is read where it lies, and any other is widened a chunk at a time. */
static void meet_keys(const paged *a, const tile *t) {
    for (int64_t first = t->begin, count; first < t->end; first += count) {
        count =
            kiln_min(kiln_min(CHUNK_KEYS, t->end - first), a->page_slots - first % a->page_slots);
        int64_t place = place_of(a, &t->of, t->head, first);
        if (place < 0) continue;
        const float *cache[2];
        for (int i = 0; i < 2; i++) {
            const void *stored = a->pools[i] + place * (int64_t)kiln_dtype_size(a->cache);
            if (a->widen) apply(a->widen, t->widened[i], stored, count * a->size);
            cache[i] = a->widen ? t->widened[i] : stored;
        }
        (t->one_by_one ? attend_one_by_one : attend_as_panel)(a, t, cache, first, count);
    }
}

static float *partial_of(const paged *a, const sequence *s, int64_t head, int64_t row,
                         int64_t part) {
    int64_t matrix = s->index * a->key_heads + head;
    return a->partials + ((matrix * a->short_rows + row) * MOST_PARTS + part) * (a->size + 2);
}

static void end_tile(const paged *a, const tile *t, int64_t part) {
    for (int64_t i = 0; i < t->rows; i++) {
        bool is_whole = t->of.parts == 1;
        float *to = is_whole ? query_row(a, &a->out, &t->of, t->head, t->first_row + i)
                             : partial_of(a, &t->of, t->head, t->first_row + i, part);
        float factor = is_whole ? (float)a->attrs.cache_scale / t->total[i] : 1;
        for (int64_t d = 0; d < a->size; d++)
            to[d] = t->sums[i * t->row_step + d * t->step] * factor;
        if (!is_whole) to[a->size] = t->largest[i], to[a->size + 1] = t->total[i];
    }
}

static int64_t items_of(const paged *a, const sequence *s) {
    return a->key_heads * kiln_ceil_div(s->rows, a->width) * s->parts;
}

/* An item is one part of one panel. A head's later panels have more to do, and come first. */
static void run_item(const paged *a, int64_t item, void *scratch) {
    int64_t index = 0;
    for (int64_t count = a->sequences; count > 1; count -= count / 2)
        if (a->items[index + count / 2] <= item) index += count / 2;
    item -= a->items[index];
    tile t = {sequence_at(a, index)};
    int64_t panels = kiln_ceil_div(t.of.rows, a->width), part = item % t.of.parts;
    t.head = item / t.of.parts / panels;
    t.first_row = (panels - 1 - item / t.of.parts % panels) * a->width;
    t.rows = kiln_min(a->width, t.of.rows - t.first_row);
    int64_t begin = first_seen_by(a, t.of.past + t.first_row / a->heads_per_key);
    int64_t keys = t.of.past + (t.first_row + t.rows - 1) / a->heads_per_key + 1 - begin;
    int64_t share = kiln_round_up(kiln_ceil_div(keys, t.of.parts), KILN_MOST_LANES);
    t.begin = begin + part * share;
    t.end = begin + kiln_min((part + 1) * share, keys);
    begin_tile(a, &t, scratch);
    meet_keys(a, &t);
    end_tile(a, &t, part);
}

static void merge_parts(const paged *a, int64_t item, void *scratch) {
    (void)scratch;
    sequence s = sequence_at(a, item / a->key_heads);
    int64_t head = item % a->key_heads, pitch = a->size + 2;
    for (int64_t row = 0; s.parts > 1 && row < s.rows; row++) {
        const float *parts = partial_of(a, &s, head, row, 0);
        float weights[MOST_PARTS], largest = -INFINITY, total = 0;
        for (int64_t i = 0; i < s.parts; i++)
            largest = fmaxf(largest, weights[i] = parts[i * pitch + a->size]);
        a->isa->row->exponentiate(weights, s.parts, largest);
        for (int64_t i = 0; i < s.parts; i++) total += weights[i] * parts[i * pitch + a->size + 1];
        float *to = query_row(a, &a->out, &s, head, row);
        memset(to, 0, (size_t)a->size * WORD);
        a->isa->row->add_product(
            &(kiln_row_product){to, weights, parts, s.parts, pitch, a->size, 1});
        a->isa->row->scale(to, to, a->size, (float)a->attrs.cache_scale / total);
    }
}

typedef struct {
    const paged *of;
    void (*run)(const paged *a, int64_t item, void *scratch);
    int64_t items, tasks;
} phase;

static void run_task(const void *parameters, int64_t task, void *scratch) {
    const phase *p = parameters;
    for (int64_t item = task; item < p->items; item += p->tasks) p->run(p->of, item, scratch);
}

static void run_phase(const kiln_cpu_workers *workers, phase p, double cycles) {
    int64_t tasks = kiln_cpu_task_count(cycles, workers->threads);
    p.tasks = kiln_min(p.items, tasks == 1 ? 1 : 8 * tasks);
    if (p.tasks > 0) kiln_cpu_spread(workers, p.tasks, run_task, &p);
}

static double cycles_for(const kiln_isa *isa, double scores, int64_t size) {
    return scores * (double)(size + 16) / isa->lanes;
}

static void run(const void *parameters, const kiln_cpu_workers *workers) {
    const paged *a = parameters;
    int64_t heads = a->key_heads * a->heads_per_key, matrices = a->sequences * a->key_heads;
    if (!a->tokens) return;
    double scores = 0, merged = 0;
    a->items[0] = 0;
    for (int64_t i = 0; i < a->sequences; i++) {
        sequence s = sequence_at(a, i);
        a->items[i + 1] = a->items[i] + items_of(a, &s);
        scores +=
            (double)(s.tokens * heads) * (double)(s.past + s.tokens - first_seen_by(a, s.past));
        if (s.parts > 1) merged += (double)(s.tokens * heads * s.parts);
    }
    for (int64_t row = start_of(a, a->sequences) * heads; row < a->tokens * heads; row++)
        memset(row_of(&a->out, row / heads, row % heads), 0, (size_t)a->size * WORD);
    double written = (double)(a->tokens * a->key_heads * a->size) * (a->widen ? 40 : 1);
    run_phase(workers, (phase){a, write_cache, matrices}, written);
    run_phase(workers, (phase){a, run_item, a->items[a->sequences]},
              2 * cycles_for(a->isa, scores, a->size));
    if (merged > 0)
        run_phase(workers, (phase){a, merge_parts, matrices}, cycles_for(a->isa, merged, a->size));
}

static void set_heads(kiln_cpu_launch *launch, by_head *tensor, const kiln_view *view) {
    kiln_cpu_set_address(launch, &tensor->data, kiln_cpu_view_address(view, KILN_FLOAT32));
    kiln_cpu_set_size(launch, &tensor->token, view->stride[0]);
    kiln_cpu_set_size(launch, &tensor->head, view->stride[1]);
}

static void set_table(kiln_cpu_launch *launch, table *t, const kiln_view *view, int rank) {
    kiln_cpu_set_address(launch, &t->data, kiln_cpu_view_address(view, KILN_INT32));
    kiln_cpu_set_size(launch, &t->sequence, view->stride[0]);
    if (rank > 1) kiln_cpu_set_size(launch, &t->entry, view->stride[1]);
}

static void set_workspace(kiln_cpu_launch *launch, void *field, kiln_dim bytes) {
    kiln_cpu_set_address(
        launch, field,
        (kiln_address){kiln_add_workspace(launch->out, bytes), kiln_cpu_constant(launch->out, 0)});
}

static void set_sizes(kiln_cpu_launch *launch, paged *a, const kiln_node *node) {
    const kiln_dim *q = node->in[0]->shape.dim, *pool = node->in[KILN_PAGED_KEYS]->shape.dim,
                   *pages = node->in[KILN_PAGED_PAGES]->shape.dim;
    kiln_cpu_set_size(launch, &a->tokens, q[0]);
    kiln_cpu_set_size(launch, &a->sequences, pages[0]);
    kiln_cpu_set_size(launch, &a->table_width, pages[1]);
    kiln_cpu_set_size(launch, &a->page_count, pool[0]);
    kiln_cpu_set_size(launch, &a->page_slots, pool[2]);
    a->key_heads = kiln_dim_usual(pool[1]);
    a->heads_per_key = kiln_dim_usual(q[1]) / a->key_heads;
    a->size = kiln_dim_usual(q[2]);
    a->width = (int64_t)a->isa->float_tiles->most_vectors * a->isa->lanes;
    a->short_rows = kiln_max(a->heads_per_key, a->isa->lanes / 2);
    set_workspace(launch, (void *)&a->items,
                  kiln_dim_times(kiln_dim_plus(pages[0], 1), sizeof *a->items));
    set_workspace(
        launch, (void *)&a->partials,
        kiln_dim_times(pages[0], a->key_heads * a->short_rows * MOST_PARTS * (a->size + 2) * WORD));
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *node = m->group->anchor;
    kiln_dtype cache = node->in[KILN_PAGED_KEYS]->dtype;
    kiln_view in[KILN_PAGED_OPERANDS];
    for (int i = 0; i <= KILN_PAGED_VALUE; i++)
        in[i] = kiln_term_resident(m, node->in[i], KILN_FLOAT32, NULL, 1);
    for (int i = KILN_PAGED_STARTS; i < KILN_PAGED_OPERANDS; i++)
        in[i] = kiln_term_resident(m, node->in[i], KILN_INT32, NULL, 0);
    for (int i = 0; i < 2; i++)
        in[KILN_PAGED_KEYS + i] = kiln_term_destination(m, node->out[1 + i], cache, NULL, 0);
    kiln_view out = kiln_term_destination(m, node->out[0], KILN_FLOAT32, NULL, 1);

    kiln_cpu_launch launch;
    paged *a = kiln_cpu_begin(&launch, m->out, sizeof *a);
    *a = (paged){m->isa, node->attrs.paged_attention, cache,
                 cache == KILN_FLOAT32 ? NULL : m->isa->conversion->cast(KILN_FLOAT32, cache),
                 m->isa->pointwise->unary(KILN_TANH, KILN_FLOAT32)};
    set_sizes(&launch, a, node);
    for (int i = 0; i <= KILN_PAGED_VALUE; i++) set_heads(&launch, &a->in[i], &in[i]);
    set_heads(&launch, &a->out, &out);
    for (int i = 0; i < 2; i++)
        kiln_cpu_set_address(&launch, (void *)&a->pools[i],
                             kiln_cpu_view_address(&in[KILN_PAGED_KEYS + i], cache));
    set_table(&launch, &a->starts, &in[KILN_PAGED_STARTS], 1);
    set_table(&launch, &a->lengths, &in[KILN_PAGED_LENGTHS], 1);
    set_table(&launch, &a->pages, &in[KILN_PAGED_PAGES], 2);
    launch.kernel->scratch_bytes =
        (size_t)scratch_floats(a) * WORD + (size_t)(CHUNK_KEYS + a->size) * sizeof(char *);
    kiln_cpu_finish(&launch, run);
    kiln_term_store_outputs(m);
}

void kiln_cpu_offer_paged(kiln_cpu_survey *survey) {
    const kiln_node *node = survey->group->anchor;
    if (!node || node->op != KILN_OP_PAGED_ATTENTION || !kiln_cpu_fits_float(node->in[0]->dtype))
        return;
    const kiln_dim *q = node->in[0]->shape.dim;
    double scores = kiln_cpu_size_of(survey, q[0]) * kiln_cpu_size_of(survey, q[1]) *
                    kiln_cpu_size_of(survey, node->in[KILN_PAGED_KEYS]->shape.dim[2]) *
                    kiln_cpu_size_of(survey, node->in[KILN_PAGED_PAGES]->shape.dim[1]);
    kiln_cpu_offer_add(
        survey, (kiln_cpu_offer){KILN_CPU_PAGED,
                                 cycles_for(survey->isa, scores, kiln_dim_usual(q[2])), make});
}
