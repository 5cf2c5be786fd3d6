/* The walk of a few rows down a packed panel. The including file defines MOST_ROWS, a `record` with
 * an `offset`, and
 *   void sum_step(rows, coding, const char *codes, const record *x, int terms, ivec flip,
 * step_sums) vec  scaled(vec sum, const record *x, vec offset) bool takes_signed(coding) whether it
 * multiplies codes as signed numbers */
#pragma once

/* A step's offset is minus the sum of its terms, times the zero point if all blocks share one. */
INLINE float offset_factor(const kiln_panel_format *f) {
    return f->zero_type ? -1 : -(f->zero + lift_of(f, takes_signed(f->coding)));
}

INLINE void finish_rows(const kiln_packed_tile *t, int rows, vec (*total)[VECTORS]) {
    const kiln_finish *f = &t->finish;
    for (int64_t v = 0, n = t->columns; v < VECTORS && n > 0; v++, n -= LANES) {
        const int64_t column = t->column + v * LANES;
        const vec bias = load_bias(f, column, n);
        for (int64_t r = 0, row = t->row; r < rows; r++, row++) {
            vec sum = total[r][v] + bias;
            if (f->residual) sum += load_some(f->residual + row * f->residual_pitch + column, n);
            if (f->clamps) sum = at_most(at_least(sum, splat(f->low)), splat(f->high));
            store_some(f->out + row * f->out_pitch + column, n, sum);
        }
    }
}

INLINE void multiply_rows(const kiln_packed_tile *t, int rows, kiln_coding coding) {
    const kiln_panel_format f = *t->format;
    const bool is_scaled = coding < KILN_HALF_CODES;
    const ivec flip = flip_of(&f, takes_signed(coding));
    const float lift = lift_of(&f, takes_signed(coding));
    const int64_t step_bytes = code_bytes(coding, f.step);
    const record *x = (const record *)t->records;
    vec total[MOST_ROWS][VECTORS];
    EACH_SUM(total[r][v] = splat(0));
    for (const char *block = t->panel, *end = block + f.panel_bytes; block < end;) {
        const char *next = block + f.block_bytes;
        __builtin_prefetch(block + LOOKAHEAD_BYTES);
        for (const char *codes = block + f.codes_at; codes < next; codes += step_bytes, x += rows) {
            vec sum[MOST_ROWS][VECTORS], scale[VECTORS], zero[VECTORS];
            /* Left to itself, the compiler spills the sums in order to keep the totals. */
            if (rows > 2) __asm__("" : "+m"(total));
            sum_step(rows, coding, codes, x, (int)f.step, flip, sum);
            if (!is_scaled) {
                EACH_SUM(total[r][v] += sum[r][v]);
                continue;
            }
            load_factors(block, f.scale_type, scale);
            if (f.zero_type) {
                load_factors(block + f.zeros_at, f.zero_type, zero);
                EACH_SUM(total[r][v] =
                             multiply_add(scaled(sum[r][v], x + r, (zero[v] + lift) * x[r].offset),
                                          scale[v], total[r][v]));
            } else {
                EACH_SUM(total[r][v] = multiply_add(scaled(sum[r][v], x + r, splat(x[r].offset)),
                                                    scale[v], total[r][v]));
            }
        }
        block = next;
    }
    vec finished[MOST_ROWS][VECTORS];
    EACH_SUM(finished[r][v] = total[r][v]);
    finish_rows(t, rows, finished);
}

typedef void packed_tile_fn(const kiln_packed_tile *tile);

// clang-format off
#define HEIGHTS(X, c) X(1, c) X(2, c) X(3, c) X(4, c) X(5, c) X(6, c) X(7, c) X(8, c)
// clang-format on
#define DEFINE_TILE(rows, coding)                                                                  \
    static void tile_##rows##_##coding(const kiln_packed_tile *tile) {                             \
        if ((rows) <= MOST_ROWS) multiply_rows(tile, rows, coding);                                \
    }
#define LIST_TILE(rows, coding) [coding][rows] = tile_##rows##_##coding,
#define DEFINE_TILES(coding) HEIGHTS(DEFINE_TILE, coding)
#define LIST_TILES(coding) HEIGHTS(LIST_TILE, coding)
CODINGS(DEFINE_TILES)

static void multiply(const kiln_packed_tile *tile) {
    static packed_tile_fn *const tiles[KILN_CODING_COUNT][9] = {CODINGS(LIST_TILES)};
    tiles[tile->format->coding][tile->rows](tile);
}
