/* Attention over a paged cache, which it also writes. */
#include "graph/ops/elements.h"

#include <math.h>

static void demand_integers(kiln_builder *b, const kiln_value *x, int rank, const char *what) {
    kiln_demand_rank(b, x, rank, what);
    kiln_demand_dtype(b, x, KILN_INT32, what);
}

static void infer_tables(kiln_builder *b, kiln_value **in) {
    demand_integers(b, in[KILN_PAGED_STARTS], 1, "the starts");
    demand_integers(b, in[KILN_PAGED_LENGTHS], 1, "the lengths");
    demand_integers(b, in[KILN_PAGED_PAGES], 2, "the page table");
    kiln_dim sequences = in[KILN_PAGED_LENGTHS]->shape.dim[0];
    in[KILN_PAGED_STARTS] =
        kiln_conform(b, in[KILN_PAGED_STARTS], &(kiln_shape){1, {kiln_dim_plus(sequences, 1)}},
                     "the starts must be one more than the sequences");
    in[KILN_PAGED_PAGES] = kiln_conform(
        b, in[KILN_PAGED_PAGES], &(kiln_shape){2, {sequences, in[KILN_PAGED_PAGES]->shape.dim[1]}},
        "the page table must have a row for each sequence");
}

static void infer(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    kiln_demand_float(b, in[0], "attention");
    for (int i = KILN_PAGED_QUERY; i <= KILN_PAGED_VALUE; i++) {
        kiln_demand_rank(b, in[i], 3, "each of query, key and value");
        kiln_demand_same_dtype(b, in[0], in[i]);
    }
    kiln_demand_rank(b, in[KILN_PAGED_KEYS], 4, "the cache");
    kiln_demand_same_dtype(b, in[KILN_PAGED_KEYS], in[KILN_PAGED_VALUES]);
    bool is_scaled = in[KILN_PAGED_KEYS]->dtype == KILN_FLOAT8_E4M3;
    if (!is_scaled) kiln_demand_dtype(b, in[KILN_PAGED_KEYS], in[0]->dtype, "the cache");
    const kiln_dim *q = in[0]->shape.dim, *cache = in[KILN_PAGED_KEYS]->shape.dim;
    kiln_dim heads = in[KILN_PAGED_KEY]->shape.dim[1];
    KILN_DEMAND(
        b,
        kiln_dim_is_constant(q[1]) && kiln_dim_is_constant(q[2]) && kiln_dim_is_constant(heads) &&
            kiln_dim_usual(heads) > 0 && kiln_dim_usual(q[1]) % kiln_dim_usual(heads) == 0,
        "the heads must be of a fixed size and number, and the key heads must divide the query heads");
    kiln_shape fresh = {3, {q[0], heads, q[2]}}, pool = {4, {cache[0], heads, cache[2], q[2]}};
    for (int i = 0; i < 2; i++) {
        in[KILN_PAGED_KEY + i] = kiln_conform(b, in[KILN_PAGED_KEY + i], &fresh,
                                              "the keys and values must match the queries");
        in[KILN_PAGED_KEYS + i] = kiln_conform(b, in[KILN_PAGED_KEYS + i], &pool,
                                               "the cache must match the keys and values");
        out[1 + i] = (kiln_type){in[KILN_PAGED_KEYS]->dtype, pool};
    }
    infer_tables(b, in);
    kiln_paged_attrs *attrs = &node->attrs.paged_attention;
    if (!is_scaled) attrs->cache_scale = 1;
    KILN_DEMAND(b,
                isfinite(attrs->scale) && isfinite(attrs->cap) && attrs->cap >= 0 &&
                    attrs->window >= 0 && isnormal(attrs->cache_scale),
                "the scales, the cap and the window must be finite, and the last two not negative");
}

typedef struct {
    const kiln_evaluation *e;
    const int32_t *pages; /* of one sequence */
    int64_t heads, slots, width;
} cache;

/* The first element of a position's head, or -1 if the tables lead outside the cache. */
static int64_t place_of(const cache *c, int64_t position, int64_t head) {
    if (position < 0 || position >= c->slots * c->e->in[KILN_PAGED_PAGES].shape[1]) return -1;
    int64_t page = kiln_load_int(KILN_INT32, c->pages, position / c->slots);
    if (page < 0 || page >= c->e->in[KILN_PAGED_KEYS].shape[0]) return -1;
    return ((page * c->heads + head) * c->slots + position % c->slots) * c->width;
}

static void write_token(const cache *c, int64_t token, int64_t position) {
    const kiln_evaluation *e = c->e;
    for (int64_t head = 0; head < c->heads; head++) {
        int64_t to = place_of(c, position, head), from = (token * c->heads + head) * c->width;
        for (int64_t i = 0; to >= 0 && i < 2 * c->width; i++) {
            double x = kiln_number_load(&e->in[KILN_PAGED_KEY + i % 2], from + i / 2).real;
            kiln_number_store(&e->out[1 + i % 2], to + i / 2,
                              (kiln_number){.real = x / e->attrs->paged_attention.cache_scale});
        }
    }
}

/* One pass, with a running peak. */
static void attend(const cache *c, int64_t row, int64_t position, double *sums) {
    const kiln_evaluation *e = c->e;
    const kiln_paged_attrs *attrs = &e->attrs->paged_attention;
    int64_t queries = e->in->shape[1], head = row % queries / (queries / c->heads);
    double peak = -INFINITY, total = 0;
    memset(sums, 0, (size_t)c->width * sizeof *sums);
    for (int64_t i = attrs->window ? kiln_max(position - attrs->window + 1, 0) : 0; i <= position;
         i++) {
        int64_t at = place_of(c, i, head);
        if (at < 0) return;
        double score = 0;
        for (int64_t d = 0; d < c->width; d++)
            score += kiln_number_load(e->in, row * c->width + d).real *
                     kiln_number_load(&e->out[1], at + d).real;
        score *= attrs->scale * attrs->cache_scale;
        if (attrs->cap > 0) score = attrs->cap * tanh(score / attrs->cap);
        double fade = exp(peak - fmax(peak, score)), weight = exp(score - fmax(peak, score));
        peak = fmax(peak, score);
        total = total * fade + weight;
        for (int64_t d = 0; d < c->width; d++)
            sums[d] = sums[d] * fade + weight * kiln_number_load(&e->out[2], at + d).real;
    }
    for (int64_t d = 0; position >= 0 && d < c->width; d++)
        kiln_number_store(e->out, row * c->width + d,
                          (kiln_number){.real = sums[d] / total * attrs->cache_scale});
}

static void evaluate(const kiln_evaluation *e) {
    const kiln_tensor *pool = &e->in[KILN_PAGED_KEYS], *pages = &e->in[KILN_PAGED_PAGES];
    memset(e->out->data, 0, kiln_tensor_bytes(e->out));
    for (int i = 0; i < 2; i++)
        if (e->out[1 + i].data != pool[i].data)
            memcpy(e->out[1 + i].data, pool[i].data, kiln_tensor_bytes(pool));
    double *sums = KILN_NEW(e->arena, double, pool->shape[3]);
    int64_t queries = e->in->shape[1];
    for (int64_t s = 0; s < pages->shape[0]; s++) {
        cache c = {e, (const int32_t *)pages->data + s * pages->shape[1], pool->shape[1],
                   pool->shape[2], pool->shape[3]};
        int64_t first = kiln_max(kiln_load_int(KILN_INT32, e->in[KILN_PAGED_STARTS].data, s), 0),
                end = kiln_min(kiln_load_int(KILN_INT32, e->in[KILN_PAGED_STARTS].data, s + 1),
                               e->in->shape[0]),
                shift = kiln_load_int(KILN_INT32, e->in[KILN_PAGED_LENGTHS].data, s) - end;
        for (int64_t token = first; token < end; token++) write_token(&c, token, token + shift);
        for (int64_t row = first * queries; row < end * queries; row++)
            attend(&c, row, row / queries + shift, sums);
    }
}

static int64_t cost(const kiln_node *node) {
    return kiln_dim_usual(kiln_dim_mul(node->in[KILN_PAGED_KEYS]->shape.dim[2],
                                       node->in[KILN_PAGED_PAGES]->shape.dim[1]));
}

const kiln_primitive kiln_primitive_paged_attention = {
    KILN_PAGED_OPERANDS,
    KILN_PAGED_OPERANDS,
    3,
    KILN_FIELDS(KILN_FIELD("scale", paged_attention.scale, REAL, SINGLE),
                KILN_FIELD("cap", paged_attention.cap, REAL, SINGLE),
                KILN_FIELD("window", paged_attention.window, INT64, SINGLE),
                KILN_FIELD("cache_scale", paged_attention.cache_scale, REAL, SINGLE)),
    infer,
    evaluate,
    NULL,
    cost};
