/* Attention in BF16 on Intel's matrix unit, with a running softmax over chunks of keys. */
#include "cpu/kernels/amx.h"

#ifdef KILN_AVX512
#include "cpu/kernels/matrix.h"
#include "cpu/kernels/rough.h"

enum {
    BLOCK = KILN_MATRIX_BLOCK,
    QUERIES = KILN_ATTENDED_QUERIES,
    KEYS = KILN_ATTENDED_KEYS,
    /* The odd vector keeps rows out of each other's cache sets. */
    SCORE_VECTORS = KEYS / LANES + 1,
    WEIGHT_VECTORS = KEYS / BLOCK + 1
};

/* Queries, keys and values follow it as whole tiles, and then the sums. */
typedef struct {
    vec scores[BLOCK][SCORE_VECTORS], weights[BLOCK][WEIGHT_VECTORS];
    vec totals[QUERIES]; /* in parts, one for each lane */
    float largest[QUERIES];
} workspace;

typedef struct {
    const kiln_matrix_attention *a;
    workspace *space;
    vec *queries, *keys, *values, *sums;
    int64_t steps, sum_vectors; /* along a query, and along a value */
} head;

static size_t scratch_bytes(int64_t depth, int64_t value_depth) {
    int64_t queries_and_keys = (QUERIES + KEYS) * kiln_round_up(depth, BLOCK) * 2;
    int64_t values_and_sums = (2 * KEYS + 4 * QUERIES) * kiln_round_up(value_depth, BLOCK);
    return sizeof(workspace) + (size_t)(queries_and_keys + values_and_sums);
}

/* 32 elements of a row from `at` on, with zeros for what is not there. */
INLINE vec load_run(const kiln_matrix_rows *from, int64_t row, int64_t rows, int64_t at,
                    int64_t depth) {
    return row < rows ? load_some_bytes(from->data + row * from->pitch + 2 * at, 2 * (depth - at))
                      : splat(0);
}

/* As [tile of rows][step][16 vectors], with each tile transposed for keys. */
INLINE void pack_rows(const head *h, vec *to, const kiln_matrix_rows *from, int64_t first,
                      int64_t end, bool transposes) {
    for (int64_t row = first; row < first + kiln_round_up(end - first, BLOCK); row += SIDE)
        for (int64_t at = 0; at < h->a->depth; at += BLOCK, to += SIDE) {
            vec tile[SIDE];
            UNROLLED (int r = 0; r < SIDE; r++)
                tile[r] = load_run(from, row + r, end, at, h->a->depth);
            if (transposes) transpose(tile);
            UNROLLED (int r = 0; r < SIDE; r++) to[r] = tile[r];
        }
}

/* As [vector of columns][pair of keys], with the two keys' elements side by side. */
static void pack_values(const head *h, int64_t first, int64_t end) {
    const kiln_matrix_attention *a = h->a;
    const ivec low = lane_numbers() * 0x10001 + (BLOCK << 16), high = low + LANES * 0x10001;
    for (int64_t pair = 0; 2 * pair < kiln_round_up(end - first, BLOCK); pair++)
        for (int64_t at = 0; at < a->value_depth; at += BLOCK) {
            __m512i even = (__m512i)load_run(&a->v, first + 2 * pair, end, at, a->value_depth);
            __m512i odd = (__m512i)load_run(&a->v, first + 2 * pair + 1, end, at, a->value_depth);
            vec *to = h->values + at / LANES * (KEYS / 2) + pair;
            to[0] = (vec)_mm512_permutex2var_epi16(even, (__m512i)low, odd);
            to[KEYS / 2] = (vec)_mm512_permutex2var_epi16(even, (__m512i)high, odd);
        }
}

/* Two tiles of A or of B, and where their next step lies. Distances are in vectors. */
typedef struct {
    const vec *data;
    int64_t pitch, second, step;
} tile_pair;

INLINE void multiply_block(tile_pair a, tile_pair b, int64_t steps, vec *sums, int64_t pitch,
                           bool adds) {
    const int64_t below = SIDE * pitch;
// clang-format off
#define EACH_SUM(X) X(0, 0); X(1, 1); X(2, below); X(3, below + 1)
// clang-format on
#define RESUME(tile, at) LOAD_TILE(tile, sums + (at), pitch * ROW_BYTES)
#define CLEAR(tile, at) ZERO_TILE(tile)
#define KEEP(tile, at) STORE_TILE(tile, sums + (at), pitch * ROW_BYTES)
    if (adds) {
        EACH_SUM(RESUME);
    } else {
        EACH_SUM(CLEAR);
    }
    for (; steps > 0; steps--, a.data += a.step, b.data += b.step) {
        LOAD_TILE(4, a.data, a.pitch * ROW_BYTES);
        LOAD_TILE(6, b.data, ROW_BYTES);
        MULTIPLY_TILES("tdpbf16ps", 0, 4, 6);
        LOAD_TILE(7, b.data + b.second, ROW_BYTES);
        MULTIPLY_TILES("tdpbf16ps", 1, 4, 7);
        LOAD_TILE(5, a.data + a.second, a.pitch * ROW_BYTES);
        MULTIPLY_TILES("tdpbf16ps", 2, 5, 6);
        MULTIPLY_TILES("tdpbf16ps", 3, 5, 7);
    }
    EACH_SUM(KEEP);
}

static int64_t keys_seen(const kiln_matrix_attention *a, int64_t query) {
    return kiln_max(0, kiln_min(a->keys, query + 1 + a->diagonal));
}

INLINE float join_lanes(vec x, bool is_sum) {
    UNROLLED (int span = LANES / 2; span; span /= 2) {
        vec other = permuted(x, lane_numbers() ^ span);
        x = is_sum ? x + other : at_least(x, other);
    }
    return x[0];
}

/* Scales a query's scores, adds their bias, hides the unseen, and returns the largest. */
INLINE float finish_scores(const kiln_matrix_attention *a, vec *scores, int64_t query,
                           int64_t first, int64_t count) {
    const int64_t seen = kiln_max(0, kiln_min(count, keys_seen(a, query) - first));
    const float *bias = (const float *)(a->bias.data + query * a->bias.pitch) + first;
    const char *mask = a->mask.data + query * a->mask.pitch + first;
    const vec hidden = splat(-INFINITY), scale = splat(a->scale);
    const bool has_bias = a->bias.data, has_mask = a->mask.data;
    vec top = hidden;
    EACH_VECTOR(seen, {
        const vec added = has_bias ? load_some(bias + i, n) : splat(0);
        vec score = multiply_add(scores[i / LANES], scale, added);
        if (has_mask)
            score =
                choose((load_bytes(mask + i, n, false) == 0) & (added <= (float)KILN_MASKED_SCORE),
                       added, score);
        scores[i / LANES] = keep_some(score, n, hidden);
        top = at_least(top, scores[i / LANES]);
    });
    for (int64_t i = kiln_ceil_div(seen, LANES); i < 2 * kiln_ceil_div(count, BLOCK); i++)
        scores[i] = hidden;
    return join_lanes(top, false);
}

/* exp(x), which reaches exactly zero, and never passes through the slow subnormals. */
INLINE vec weight_of(vec x) {
    return rough_power_of_two(at_least(x * 1.44269502F, splat(-100))) - 0x1p-100F;
}

static void weigh(const head *h, int64_t row, int64_t rows, int64_t first, int64_t count) {
    workspace *space = h->space;
    float tops[BLOCK];
    for (int64_t r = 0; r < rows; r++)
        tops[r] = finish_scores(h->a, space->scores[r], row + r, first, count);
    for (int64_t r = 0; r < rows; r++, row++) {
        const float before = space->largest[row], top = before > tops[r] ? before : tops[r];
        const float shift = top == -INFINITY ? 0 : top;
        vec total = splat(0);
        for (int64_t i = 0; i * BLOCK < count; i++) {
            vec low = weight_of(space->scores[r][2 * i] - shift);
            vec high = weight_of(space->scores[r][2 * i + 1] - shift);
            space->weights[r][i] = (vec)bfloats_of(low, high);
            total += low + high;
        }
        if (first) {
            const vec shrink = weight_of(splat(before - shift));
            for (int64_t i = 0; i < h->sum_vectors; i++)
                h->sums[row * h->sum_vectors + i] *= shrink;
            total = multiply_add(space->totals[row], shrink, total);
        }
        space->totals[row] = total;
        space->largest[row] = top;
    }
}

static void attend_block(const head *h, int64_t row, int64_t first, int64_t count) {
    const int64_t rows = kiln_min(BLOCK, h->a->queries - row), tiles = SIDE * h->steps;
    workspace *space = h->space;
    count = kiln_min(count, keys_seen(h->a, row + rows - 1) - first);
    if (count <= 0) return;
    for (int64_t key = 0; key < count; key += BLOCK)
        multiply_block((tile_pair){h->queries + row * h->steps, 1, tiles, SIDE},
                       (tile_pair){h->keys + key * h->steps, 1, tiles, SIDE}, h->steps,
                       &space->scores[0][key / LANES], SCORE_VECTORS, false);
    weigh(h, row, rows, first, count);
    for (int64_t v = 0; v < h->sum_vectors; v += 2)
        multiply_block(
            (tile_pair){*space->weights, WEIGHT_VECTORS, (int64_t)SIDE * WEIGHT_VECTORS, 1},
            (tile_pair){h->values + v * (KEYS / 2), 1, KEYS / 2, SIDE}, kiln_ceil_div(count, BLOCK),
            h->sums + row * h->sum_vectors + v, h->sum_vectors, first > 0);
}

static void write_results(const head *h) {
    const kiln_matrix_attention *a = h->a;
    for (int64_t row = 0; row < a->queries; row++) {
        const float total = join_lanes(h->space->totals[row], true), factor = 1 / total;
        const bool is_masked = total == 0 || (a->zero_nan_rows && isnan(total));
        const vec *sums = h->sums + row * h->sum_vectors, otherwise = splat(a->masked_result);
        for (int64_t at = 0; at < a->value_depth; at += BLOCK, sums += 2)
            _mm512_mask_storeu_epi16(
                a->out.data + row * a->out.pitch + 2 * at,
                (__mmask32)((1ULL << kiln_min(a->value_depth - at, BLOCK)) - 1),
                is_masked ? bfloats_of(otherwise, otherwise)
                          : bfloats_of(sums[0] * factor, sums[1] * factor));
    }
}

static void attend(const kiln_matrix_attention *a, void *scratch) {
    head h = {a, scratch, (vec *)((workspace *)scratch + 1),
              .steps = kiln_ceil_div(a->depth, BLOCK),
              .sum_vectors = 2 * kiln_ceil_div(a->value_depth, BLOCK)};
    h.keys = h.queries + QUERIES * h.steps;
    h.values = h.keys + KEYS * h.steps;
    h.sums = h.values + KEYS / 2 * h.sum_vectors;
    for (int64_t row = 0; row < a->queries; row++) {
        h.space->largest[row] = -INFINITY;
        h.space->totals[row] = splat(0);
    }
    pack_rows(&h, h.queries, &a->q, 0, a->queries, false);
    configure_tiles(SIDE);
    for (int64_t first = 0, keys = keys_seen(a, a->queries - 1); first < keys; first += KEYS) {
        const int64_t end = kiln_min(keys, first + KEYS);
        pack_rows(&h, h.keys, &a->k, first, end, true);
        pack_values(&h, first, end);
        for (int64_t row = 0; row < a->queries; row += BLOCK)
            attend_block(&h, row, first, end - first);
    }
    RELEASE_TILES();
    write_results(&h);
}

const kiln_matrix_attention_kernels kiln_matrix_attention_amx = {attend, scratch_bytes};

#endif
