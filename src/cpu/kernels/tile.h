/* The register-tiled product. The including file defines `sums`, a vector type, and
 *   sums spread_word(const char *a)             one word of A in every lane
 *   sums accumulate(sums sum, sums a, sums b) */
#pragma once

enum {
    MOST_VECTORS = REGISTERS == 32 ? 4 : 3,
    MOST_ROWS = 8,
    WORD_BYTES = 4,
    SHORTEST_PAIRED = 8,
    ROWS_BY_2 = REGISTERS == 32 ? 8 : 6 - SPARE_REGISTERS,
    ROWS_BY_3 = REGISTERS == 32 ? 8 : 4 - SPARE_REGISTERS,
    ROWS_BY_4 = REGISTERS == 32 ? 6 : 0,
};
#define TILE_SHAPES                                                                                \
    .most_vectors = MOST_VECTORS, .rows = {0, MOST_ROWS, ROWS_BY_2, ROWS_BY_3, ROWS_BY_4}

/* A tile's share of the upcoming weights. */
typedef struct {
    const char *next;
    int64_t step;
} lookahead;

/* Runs the statement for sum[r][v], whose n lanes lie `at` an address, and moves `row` along. */
#define EACH_SUM(row, pitch, ...)                                                                  \
    UNROLLED (int r = 0; r < rows; r++, (row) += (pitch))                                          \
        UNROLLED (int64_t v = 0; v < vectors; v++) {                                               \
            __typeof__(row) at = (row) + v * LANES;                                                \
            const int64_t n = v + 1 < vectors ? LANES : last_lanes;                                \
            __VA_ARGS__;                                                                           \
        }

INLINE void add_products(const kiln_panel_product *p, int64_t first, lookahead *ahead, int rows,
                         int vectors, sums sum[MOST_ROWS][MOST_VECTORS]) {
    const char *b = p->b;
    const int64_t step = p->a_step, b_pitch = p->b_pitch;
    for (int64_t segment = 0; segment < p->segments; segment++) {
        const char *a[MOST_ROWS], *end = b + p->depth * b_pitch;
        UNROLLED (int r = 0; r < rows; r++) a[r] = p->a[segment * p->a_pitch + first + r];
        for (int64_t at = p->a_offset; b != end; at += step, b += b_pitch) {
            sums weights[MOST_VECTORS];
            UNROLLED (int v = 0; v < vectors; v++) weights[v] = (sums)load(b + v * sizeof(vec));
            if (vectors > 1) __builtin_prefetch(ahead->next, 0, 2);
            if (vectors > 1) ahead->next += ahead->step;
            UNROLLED (int r = 0; r < rows; r++) {
                sums word = spread_word(a[r] + at);
                UNROLLED (int v = 0; v < vectors; v++)
                    sum[r][v] = accumulate(sum[r][v], word, weights[v]);
            }
        }
    }
}

#ifdef TAKES_WORDS_IN_PAIRS
/* With one vector of columns, every product waits for a load of its own. So two words of A are
 * spread at once, and meet the two halves of the columns. */
INLINE void add_paired_products(const kiln_panel_product *p, int64_t first, int rows,
                                sums sum[MOST_ROWS][MOST_VECTORS]) {
    const char *b = p->b;
    const int64_t b_pitch = p->b_pitch, end = p->a_offset + p->depth * WORD_BYTES;
    vec low[MOST_ROWS], high[MOST_ROWS];
    UNROLLED (int r = 0; r < rows; r++) low[r] = high[r] = splat(-0.0F);
    for (int64_t segment = 0; segment < p->segments; segment++) {
        const char *a[MOST_ROWS];
        UNROLLED (int r = 0; r < rows; r++) a[r] = p->a[segment * p->a_pitch + first + r];
        int64_t at = p->a_offset;
        for (; at + WORD_BYTES < end; at += (int64_t)2 * WORD_BYTES, b += 2 * b_pitch) {
            const vec even = load(b), odd = load(b + b_pitch);
            const vec lows = _mm512_unpacklo_ps(even, odd), highs = _mm512_unpackhi_ps(even, odd);
            UNROLLED (int r = 0; r < rows; r++) {
                double words;
                memcpy(&words, a[r] + at, sizeof words);
                low[r] = multiply_add((vec)_mm512_set1_pd(words), lows, low[r]);
                high[r] = multiply_add((vec)_mm512_set1_pd(words), highs, high[r]);
            }
        }
        if (at == end) continue;
        UNROLLED (int r = 0; r < rows; r++)
            sum[r][0] = accumulate(sum[r][0], spread_word(a[r] + at), load(b));
        b += b_pitch;
    }
    UNROLLED (int r = 0; r < rows; r++)
        sum[r][0] += (vec)_mm512_shuffle_ps(low[r], high[r], 0x88) +
                     (vec)_mm512_shuffle_ps(low[r], high[r], 0xDD);
}
#endif

INLINE void multiply_tile(const kiln_panel_product *p, int64_t first, lookahead *ahead, int rows,
                          int vectors, int64_t last_lanes) {
    static const float no_bias[MOST_VECTORS * LANES];
    sums sum[MOST_ROWS][MOST_VECTORS];
    const int64_t start_pitch = p->start ? p->start_pitch : 0;
    const float *start = p->start ? p->start + first * start_pitch : p->finish.bias;
    if (!start) start = no_bias;
    EACH_SUM(start, start_pitch, sum[r][v] = (sums)load_some(at, n));

#ifdef TAKES_WORDS_IN_PAIRS
    if (vectors == 1 && p->a_step == WORD_BYTES && p->depth >= SHORTEST_PAIRED)
        add_paired_products(p, first, rows, sum);
    else
#endif
        add_products(p, first, ahead, rows, vectors, sum);

    const kiln_finish *f = &p->finish;
    if (SUMS_ARE_FLOATS && f->residual) {
        const float *residual = f->residual + first * f->residual_pitch;
        EACH_SUM(residual, f->residual_pitch, sum[r][v] += (sums)load_some(at, n));
    }
    float *out = f->out + first * f->out_pitch;
    const int64_t pitch = f->out_pitch;
    if (!SUMS_ARE_FLOATS || !f->clamps) {
        EACH_SUM(out, pitch, store_some(at, n, (vec)sum[r][v]));
    } else if (last_lanes == LANES && f->high == INFINITY) {
        const vec low = splat(f->low);
        EACH_SUM(out, pitch, store_some(at, n, at_least((vec)sum[r][v], low)));
    } else {
        const vec low = splat(f->low), high = splat(f->high);
        EACH_SUM(out, pitch, store_some(at, n, at_most(at_least((vec)sum[r][v], low), high)));
    }
}

/* Tiles of one height, for the rows from `first` up to `end`. */
INLINE void multiply_tiles(const kiln_panel_product *restrict p, int64_t first, int64_t end,
                           lookahead *shared, int rows, int vectors) {
    const int64_t last_lanes = p->columns - (vectors - 1) * (int64_t)LANES;
    lookahead ahead = *shared;
    for (; first < end; first += rows) {
        fetch_wanted(&p->finish, first, rows, p->columns);
        multiply_tile(p, first, &ahead, rows, vectors, last_lanes);
    }
    *shared = ahead;
}

typedef void tile_fn(const kiln_panel_product *p, int64_t first, int64_t end, lookahead *ahead);

// clang-format off
#define TILES_OF(X, v) X(1, v) X(2, v) X(3, v) X(4, v) X(5, v) X(6, v) X(7, v) X(8, v)
#define TILES(X) TILES_OF(X, 1) TILES_OF(X, 2) TILES_OF(X, 3) TILES_OF(X, 4)
// clang-format on
#define ROWS_BY(v) ((v) == 1 ? MOST_ROWS : (v) == 2 ? ROWS_BY_2 : (v) == 3 ? ROWS_BY_3 : ROWS_BY_4)
#define DEFINE_TILE(rows, vectors)                                                                 \
    static void tile_##rows##_##vectors(const kiln_panel_product *p, int64_t first, int64_t end,   \
                                        lookahead *ahead) {                                        \
        if ((rows) <= ROWS_BY(vectors)) multiply_tiles(p, first, end, ahead, rows, vectors);       \
    }
TILES(DEFINE_TILE)

/* Rows are shared out evenly, since a tile of one or two would leave the multipliers waiting. */
static void multiply_panel(const kiln_panel_product *p) {
#define LIST_TILE(rows, vectors) [vectors][rows] = tile_##rows##_##vectors,
    static tile_fn *const tiles[KILN_MOST_TILE_VECTORS + 1][MOST_ROWS + 1] = {TILES(LIST_TILE)};
    uint32_t vectors = (uint32_t)(p->columns + LANES - 1) / LANES, most = ROWS_BY(vectors);
    uint32_t count = ((uint32_t)p->rows + most - 1) / most;
    if (!count) return;
    uint32_t rows = (uint32_t)p->rows / count, taller = (uint32_t)p->rows % count;
    int64_t steps = p->segments * p->depth;
    lookahead ahead = {p->b, 0};
    if (p->upcoming_bytes && steps)
        ahead =
            (lookahead){p->upcoming, kiln_min(kiln_ceil_div(p->upcoming_bytes, steps * count), 64)};
    uint32_t middle = taller * (rows + 1);
    if (taller) tiles[vectors][rows + 1](p, 0, middle, &ahead);
    tiles[vectors][rows](p, middle, p->rows, &ahead);
}
