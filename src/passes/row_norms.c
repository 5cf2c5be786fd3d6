/* Takes away the pass of a layer or RMS norm between two matmuls. Gamma and beta go into the second
 * one's weights, whose columns are then centred, so that they ignore a row's mean:
 *     (norm(x) * gamma + beta) w = (x centred(gamma w)) * scale + beta w
 * The first matmul sums its results and their squares, from which the second finds the scale. In 16
 * bits the variance of such sums is no worse than the rounding of x has left it.
 * Centring would fill in sparse weights, so their product takes off mean * sum(gamma w) instead. */
#include "base/dtype.h"
#include "graph/sparsity.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/rule.h"

#include <math.h>

enum { LONGEST_ROW = 2048, RUN = 32 };

typedef KILN_LIST(const kiln_node *) readers;

/* y = norm(x) * gamma + beta, where either constant may be NULL. */
typedef struct {
    const kiln_node *norm;
    kiln_value *gamma, *beta;
    const kiln_value *y;

    kiln_value *x, *normalised, *mean, *scale; /* in the rebuilt graph */
} row_norm;

typedef struct {
    kiln_arena *arena;
    const kiln_config *config;
    bool uses_sparsity;
    readers *readers_of; /* by value */
    row_norm **norm_of;  /* by node: the norm that it is, or whose y it reads */
    bool any;
} survey;

static kiln_dim rows_of(const kiln_value *x) {
    return kiln_shape_product(kiln_dims_of(x->shape.dim[0]), &x->shape, 0, x->shape.rank - 1);
}

static int64_t columns_of(const kiln_value *x) {
    return kiln_dim_usual(x->shape.dim[x->shape.rank - 1]);
}

static const kiln_node *sole_reader(const survey *s, const kiln_value *value) {
    const readers *all = &s->readers_of[value->id];
    return all->count == 1 && kiln_is_sole(value) ? all->items[0] : NULL;
}

static bool applies_vector(const kiln_node *node, kiln_binary_function function) {
    return node && kiln_made_by_binary(node->out[0], function) && node->in[1]->constant &&
           kiln_dim_is(rows_of(node->in[1]), 1) &&
           columns_of(node->in[1]) == columns_of(node->in[0]) && !kiln_is_large_shift(node->in[1]);
}

/* The constant row that the value's only reader applies to it, which `value` then moves past. */
static kiln_value *take_vector(const survey *s, const kiln_value **value,
                               kiln_binary_function function) {
    const kiln_node *node = sole_reader(s, *value);
    if (!applies_vector(node, function)) return NULL;
    *value = node->out[0];
    return node->in[1];
}

static bool follows_dense_layer(const kiln_node *node) {
    const kiln_node *anchor = kiln_anchor_before(node);
    return anchor && kiln_is_dense_layer(anchor);
}

/* Whether the reader adds y, or y times a row, to a later layer's result. */
static bool is_residual(const survey *s, const row_norm *it, const kiln_node *reader) {
    if (it->y == it->norm->out[0] && applies_vector(reader, KILN_MUL))
        reader = sole_reader(s, reader->out[0]);
    return reader && kiln_made_by_binary(reader->out[0], KILN_ADD) && follows_dense_layer(reader) &&
           kiln_same_shape(reader->out[0], it->y);
}

static bool describe(const survey *s, const kiln_node *node, row_norm *it) {
    const kiln_value *x = node->in[0];
    if (node->attrs.norm.axes != 1u << (x->shape.rank - 1) || x->shape.rank + 1 > KILN_MAX_RANK ||
        !node->origin.count || !follows_dense_layer(x->producer) ||
        !kiln_dim_is_constant(x->shape.dim[x->shape.rank - 1]) || columns_of(x) % RUN ||
        columns_of(x) > LONGEST_ROW || !(node->attrs.norm.epsilon > 0))
        return false;
    *it = (row_norm){node, .y = node->out[0]};
    it->gamma = take_vector(s, &it->y, KILN_MUL);
    it->beta = take_vector(s, &it->y, KILN_ADD);
    const readers *all = &s->readers_of[it->y->id];
    size_t products = 0;
    KILN_EACH (each, all) {
        const kiln_node *reader = *each;
        if (reader->out[0]->sensitivity || s->norm_of[reader->id]) return false;
        if (kiln_is_dense_layer(reader) && kiln_is_sole(reader->in[1]))
            products++;
        else if (!is_residual(s, it, reader))
            return false;
    }
    return products && all->count == it->y->uses;
}

static void adopt(survey *s, const row_norm *found) {
    row_norm *it = s->norm_of[found->norm->id] = kiln_copy(s->arena, found, 1, sizeof *found);
    KILN_EACH (reader, &s->readers_of[it->y->id]) s->norm_of[(*reader)->id] = it;
    s->any = true;
}

static survey begin_survey(kiln_graph *graph, const kiln_config *config) {
    survey s = {kiln_arena_create(kiln_scratch()), config, graph->uses_sparsity};
    s.readers_of = KILN_NEW(s.arena, readers, graph->value_count);
    s.norm_of = KILN_NEW(s.arena, row_norm *, graph->node_count);
    kiln_find_sensitivity(graph);
    KILN_EACH (node, &graph->body.nodes)
        for (size_t i = 0; i < (*node)->in_count && (*node)->out_count; i++)
            KILN_PUSH(s.arena, &s.readers_of[(*node)->in[i]->id], *node);
    return s;
}

static void finish(survey *s, kiln_graph *graph, kiln_rule_fn *rewrite) {
    if (s->any) {
        kiln_graph_rewrite(graph, rewrite, s);
        kiln_apply_rules(graph, (const kiln_rule *const[]){kiln_scale_rules, NULL}, s->config);
    }
    kiln_arena_destroy(s->arena);
}

/* Passes over weights, at which the constant folder is far slower */

static float *read_row(float *row, const kiln_value *constant, int64_t number) {
    int64_t columns = columns_of(constant);
    size_t offset = (size_t)(number * columns) * kiln_dtype_size(constant->dtype);
    kiln_convert(KILN_FLOAT32, row, constant->dtype,
                 (const char *)constant->constant->data + offset, columns);
    return row;
}

static float *as_floats(kiln_arena *arena, const kiln_value *vector) {
    return vector ? read_row(KILN_NEW(arena, float, (size_t)columns_of(vector)), vector, 0) : NULL;
}

/* Of each column of weights, whose rows are first multiplied by `factors` unless that is NULL. */
typedef struct {
    double *sums, *squares;
} column_totals;

static column_totals total_columns(kiln_arena *arena, const kiln_value *weights,
                                   const float *factors) {
    size_t filters = (size_t)columns_of(weights);
    column_totals totals = {KILN_NEW(arena, double, filters), KILN_NEW(arena, double, filters)};
    float *row = KILN_NEW(arena, float, filters);
    for (int64_t k = 0, depth = kiln_dim_usual(rows_of(weights)); k < depth; k++) {
        read_row(row, weights, k);
        double factor = factors ? factors[k] : 1;
        for (size_t i = 0; i < filters; i++) {
            double term = factor * row[i];
            totals.sums[i] += term, totals.squares[i] += term * term;
        }
    }
    kiln_blob_release_pages(weights->constant);
    return totals;
}

/* Gamma and beta into the weights */

/* The new weights and the shift must keep to FP16's normal numbers. A column's length bounds both.
 */
static bool has_room(const survey *s, const row_norm *it, const kiln_node *layer) {
    const kiln_value *weights = layer->in[1];
    kiln_arena *arena = kiln_arena_create(s->arena);
    const double *squares = total_columns(arena, weights, as_floats(arena, it->gamma)).squares;
    const double *shifts =
        it->beta ? total_columns(arena, weights, as_floats(arena, it->beta)).sums : NULL;
    double longest = 0, depth = (double)columns_of(it->y);
    bool fits = true;
    for (int64_t i = 0; i < columns_of(weights); i++) {
        longest = fmax(longest, sqrt(squares[i]));
        fits &= squares[i] < 0x1p24 && (!shifts || fabs(shifts[i]) < 0x1p10);
    }
    kiln_arena_destroy(arena);
    return fits && longest / sqrt(depth) > 0x1p-12;
}

static kiln_value *folded_weights(kiln_builder *b, kiln_arena *arena, const row_norm *it,
                                  const kiln_node *layer) {
    const kiln_value *weights = layer->in[1];
    bool centres = it->norm->attrs.norm.centered &&
                   !(b->graph->uses_sparsity && kiln_has_sparse_weights(layer));
    int64_t filters = columns_of(weights), depth = columns_of(it->y);
    size_t row_bytes = (size_t)filters * kiln_dtype_size(weights->dtype);
    const float *gamma = as_floats(arena, it->gamma);
    double *means = total_columns(arena, weights, gamma).sums;
    for (int64_t i = 0; i < filters; i++) means[i] *= centres / (double)depth;
    float *row = KILN_NEW(arena, float, (size_t)filters);
    char *all = kiln_alloc(arena, (size_t)depth, row_bytes);
    for (int64_t k = 0; k < depth; k++) {
        read_row(row, weights, k);
        double factor = gamma ? gamma[k] : 1;
        for (int64_t i = 0; i < filters; i++) row[i] = (float)(factor * row[i] - means[i]);
        kiln_convert(weights->dtype, all + (size_t)k * row_bytes, KILN_FLOAT32, row, filters);
    }
    kiln_tensor folded = {weights->dtype, weights->shape.rank, .data = all};
    for (int axis = 0; axis < folded.rank; axis++)
        folded.shape[axis] = kiln_dim_usual(weights->shape.dim[axis]);
    return kiln_constant(b, &folded);
}

static kiln_value *fold_into_layer(kiln_builder *b, const row_norm *it, const kiln_node *layer) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    const kiln_value *weights = layer->in[1];
    kiln_value *sums =
        kiln_redo(b, layer, (kiln_value *[]){it->normalised, folded_weights(b, arena, it, layer)});
    if (it->beta) {
        kiln_tensor shift = {KILN_FLOAT64,
                             1,
                             {columns_of(weights)},
                             total_columns(arena, weights, as_floats(arena, it->beta)).sums};
        sums =
            kiln_binary(b, KILN_ADD, sums, kiln_cast(b, kiln_constant(b, &shift), weights->dtype));
    }
    kiln_blob_release_pages(weights->constant);
    kiln_arena_destroy(arena);
    return sums;
}

/* Beta joins the other term's bias if it can, since each vector costs an epilogue time. */
static kiln_value *fold_into_sum(kiln_builder *b, const row_norm *it, kiln_value *other) {
    const kiln_node *bias = kiln_is_sole(other) ? kiln_made_by_binary(other, KILN_ADD) : NULL;
    kiln_value *both = it->beta && bias && bias->in[1]->constant
                           ? kiln_joined_shifts(b, bias->in[1], it->beta)
                           : NULL;
    if (both)
        other = kiln_redo(b, bias, (kiln_value *[]){bias->in[0], both});
    else if (it->beta)
        other = kiln_binary(b, KILN_ADD, other, it->beta);
    return kiln_binary(b, KILN_ADD, other,
                       it->gamma ? kiln_binary(b, KILN_MUL, it->normalised, it->gamma)
                                 : it->normalised);
}

static bool fold(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                 kiln_value **out) {
    row_norm *it = ((survey *)user)->norm_of[node->id];
    if (!it) return false;
    if (node == it->norm) {
        kiln_node whole = *node;
        for (const kiln_value *at = it->y; at != node->out[0]; at = at->producer->in[0])
            whole.origin = kiln_origin_join(b->graph->arena, whole.origin, at->producer->origin);
        out[0] = it->normalised = kiln_redo(b, &whole, in);
    } else if (node->op == KILN_OP_MATMUL) {
        out[0] = fold_into_layer(b, it, node);
    } else if (it->y != it->norm->out[0]) {
        out[0] = fold_into_sum(b, it, in[node->in[0] == it->y]);
    } else {
        return false;
    }
    return true;
}

typedef bool weight_test(const survey *s, const row_norm *it, const kiln_node *layer);

static bool holds_for_layers(const survey *s, const row_norm *it, weight_test *test) {
    KILN_EACH (reader, &s->readers_of[it->y->id])
        if ((*reader)->op == KILN_OP_MATMUL && !test(s, it, *reader)) return false;
    return true;
}

void kiln_fold_norm_weights(kiln_graph *graph, const kiln_config *config) {
    survey s = begin_survey(graph, config);
    KILN_EACH (node, &graph->body.nodes) {
        row_norm it;
        if ((*node)->op != KILN_OP_NORM || !describe(&s, *node, &it) ||
            !(it.gamma || it.beta || (*node)->attrs.norm.centered) ||
            !holds_for_layers(&s, &it, has_room) || !kiln_may_rewrite(graph, config))
            continue;
        adopt(&s, &it);
        kiln_count_rewrite(graph, config, "fold-norm-weights", (*node)->origin);
    }
    finish(&s, graph, fold);
}

/* The norm into its neighbours */

/* Whether each column sums to no more than its rounding leaves. */
static bool ignores_means(const survey *s, const row_norm *it, const kiln_value *weights) {
    if (!it->norm->attrs.norm.centered) return true;
    kiln_arena *arena = kiln_arena_create(s->arena);
    column_totals totals = total_columns(arena, weights, NULL);
    double rounding = weights->dtype == KILN_FLOAT16 ? 0x1p-9 : 0x1p-6, longest = 0;
    for (int64_t i = 0; i < columns_of(weights); i++) longest = fmax(longest, totals.squares[i]);
    bool all = true;
    for (int64_t i = 0; i < columns_of(weights); i++)
        all &= fabs(totals.sums[i]) <= rounding * sqrt(totals.squares[i] + 0x1p-16 * longest);
    kiln_arena_destroy(arena);
    return all;
}

/* A column's sum is rounded like a weight, which does no harm while it is not far above the
 * column's length. */
static bool may_take_off_means(const survey *s, const kiln_node *layer) {
    if (!s->uses_sparsity || !kiln_has_sparse_weights(layer)) return false;
    kiln_arena *arena = kiln_arena_create(s->arena);
    column_totals totals = total_columns(arena, layer->in[1], NULL);
    bool all = true;
    for (int64_t i = 0; i < columns_of(layer->in[1]); i++)
        all &= fabs(totals.sums[i]) <= fmin(8 * sqrt(totals.squares[i]), 0x1p10);
    kiln_arena_destroy(arena);
    return all;
}

static bool needs_no_centring(const survey *s, const row_norm *it, const kiln_node *layer) {
    return may_take_off_means(s, layer) || ignores_means(s, it, layer->in[1]);
}

static kiln_value *without_means(kiln_builder *b, const row_norm *it, kiln_value *sums,
                                 const kiln_value *weights) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_tensor totals = {
        KILN_FLOAT64, 1, {columns_of(weights)}, total_columns(arena, weights, NULL).sums};
    kiln_value *of_ones = kiln_cast(b, kiln_constant(b, &totals), weights->dtype);
    kiln_arena_destroy(arena);
    return kiln_binary(b, KILN_SUB, sums, kiln_binary(b, KILN_MUL, it->mean, of_ones));
}

/* Longer runs leave fewer sums to read, but rule out the narrow tiles that few results need. */
static int64_t run_of(const kiln_value *x) {
    enum { MANY_RESULTS = 5 << 19 };
    int64_t columns = columns_of(x);
    bool is_wide = columns >= 512 && columns % 128 == 0;
    return is_wide && kiln_dim_lowest(rows_of(x)) >= MANY_RESULTS / columns ? 2 * RUN : RUN;
}

static void measure(kiln_builder *b, row_norm *it, kiln_value *x) {
    kiln_shape runs = x->shape;
    int64_t run = run_of(x);
    runs.dim[runs.rank - 1] = kiln_size(b, columns_of(x) / run);
    runs.dim[runs.rank++] = kiln_size(b, run);
    it->x = x;
    kiln_value *moments = kiln_moments(b, kiln_reshape(b, x, &runs), 1u << (runs.rank - 1));
    kiln_statistics(b, it->norm, moments, x->dtype, &it->mean, &it->scale);
}

static bool dissolve(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                     kiln_value **out) {
    row_norm *it = ((survey *)user)->norm_of[node->id];
    if (!it) return false;
    if (node == it->norm) {
        measure(b, it, in[0]);
        return false;
    }
    kiln_value *operands[] = {in[0], in[1]};
    if (node->op == KILN_OP_MATMUL) {
        operands[0] = it->x;
        kiln_value *sums = kiln_redo(b, node, operands);
        if (it->mean && may_take_off_means(user, node))
            sums = without_means(b, it, sums, node->in[1]);
        out[0] = kiln_binary(b, KILN_MUL, sums, it->scale);
        return true;
    }
    kiln_value *centred = it->mean ? kiln_binary(b, KILN_SUB, it->x, it->mean) : it->x;
    operands[node->in[0] != it->y] = kiln_binary(b, KILN_MUL, centred, it->scale);
    out[0] = kiln_redo(b, node, operands);
    return true;
}

static bool is_among(const kiln_sources *sources, const kiln_node *node) {
    KILN_EACH (source, sources)
        if (*source == node->origin.items[0]) return true;
    return false;
}

void kiln_dissolve_row_norms(kiln_graph *graph, const kiln_config *config,
                             const kiln_sources *kept) {
    survey s = begin_survey(graph, config);
    KILN_EACH (node, &graph->body.nodes) {
        row_norm it;
        if ((*node)->op != KILN_OP_NORM || kiln_dtype_size((*node)->in[0]->dtype) != 2 ||
            is_among(kept, *node) || !describe(&s, *node, &it) || it.gamma || it.beta ||
            !holds_for_layers(&s, &it, needs_no_centring) || !kiln_may_rewrite(graph, config))
            continue;
        adopt(&s, &it);
        kiln_count_rewrite(graph, config, "dissolve-row-norm", (*node)->origin);
    }
    finish(&s, graph, dissolve);
}
