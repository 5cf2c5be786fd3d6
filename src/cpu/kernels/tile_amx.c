/* Products of BF16 or of bytes on Intel's matrix unit. A tile is 16 rows of 16 words. Tiles 0 to 3
 * hold the sums of 16 rows by a panel, 4 holds A, and the rest take turns with B. The instructions
 * are in assembly, as in tile_bytes.h. */
#include "cpu/kernels/vector.h"

#ifdef KILN_AVX512

enum { SIDE = 16, MOST_VECTORS = 4, ROW_BYTES = 64, PIECE_STEPS = 16, MOST_FETCHED = 1024 };

#define LOAD_TILE(tile, from, pitch)                                                               \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(pitch))         \
                     : "memory")
#define STORE_TILE(tile, to, pitch)                                                                \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(pitch))       \
                     : "memory")
#define MULTIPLY_TILES(name, sums, b) __asm__ volatile(name " %%tmm" #b ", %%tmm4, %%tmm" #sums ::)
#define CONFIGURE_TILES(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define RELEASE_TILES() __asm__ volatile("tilerelease")

/* Runs X(sums, b) for the tiles of each vector in use. */
#define EACH_TILE(X)                                                                               \
    do {                                                                                           \
        X(0, 5);                                                                                   \
        if (vectors > 1) X(1, 6);                                                                  \
        if (vectors > 2) X(2, 7);                                                                  \
        if (vectors > 3) X(3, 5);                                                                  \
    } while (0)

static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

typedef struct {
    const char *data;
    int64_t pitch;
} matrix;

typedef vec panel_rows[SIDE][MOST_VECTORS];

/* Some rows' way along the depth, a tile at a time. */
typedef struct {
    int64_t first, rows, segment, word;
    bool is_even; /* in this segment, the rows are a whole tile that lies at one pitch */
} walk;

static bool lies_evenly(const char *const *a) {
    uintptr_t pitch = (uintptr_t)a[1] - (uintptr_t)a[0], differences = 0;
    UNROLLED (int r = 2; r < SIDE; r++)
        differences |= ((uintptr_t)a[r] - (uintptr_t)a[r - 1]) ^ pitch;
    return !differences;
}

/* The next 16 words of the rows: where they lie if that is a tile, or else copied to `copy`. */
INLINE matrix next_tile(const kiln_panel_product *p, walk *w, vec *copy) {
    for (int64_t done = 0, count; done < SIDE; done += count) {
        if (w->segment == p->segments) {
            for (int r = 0; r < w->rows; r++) copy[r] = keep_some(copy[r], done, splat(0));
            break;
        }
        const char *const *a = p->a + w->segment * p->a_pitch + w->first;
        const int64_t at = p->a_offset + w->word * p->a_step;
        if (!w->word) w->is_even = w->rows == SIDE && p->depth >= SIDE && lies_evenly(a);
        count = kiln_min(p->a_step == 4 ? SIDE - done : 1, p->depth - w->word);
        if ((w->word += count) == p->depth) w->word = 0, w->segment++;
        if (count == SIDE && w->is_even)
            return (matrix){a[0] + at, (int64_t)((uintptr_t)a[1] - (uintptr_t)a[0])};
        for (int r = 0; r < w->rows; r++)
            store_some((float *)&copy[r] + done, count, load_some(a[r] + at, count));
    }
    return (matrix){(const char *)copy, ROW_BYTES};
}

static void copy_rows(panel_rows to, matrix from, int64_t rows, int64_t columns) {
    for (int r = 0; r < rows; r++)
        for (int64_t v = 0; v * LANES < columns; v++)
            to[r][v] = load_some(from.data + r * from.pitch + v * ROW_BYTES, columns - v * LANES);
}

INLINE void finish_rows(const kiln_panel_product *p, const walk *w, panel_rows sums,
                        bool are_floats) {
    const kiln_finish f = p->finish;
    for (int64_t r = 0, row = w->first; r < w->rows; r++, row++)
        for (int64_t v = 0, n = p->columns; n > 0; v++, n -= LANES) {
            vec sum = sums[r][v];
            if (are_floats && f.residual)
                sum += load_some(f.residual + row * f.residual_pitch + v * LANES, n);
            if (are_floats && f.clamps) sum = at_most(at_least(sum, splat(f.low)), splat(f.high));
            store_some(f.out + row * f.out_pitch + v * LANES, n, sum);
        }
}

INLINE void add_products(matrix a, matrix b, int vectors, kiln_dtype a_type) {
#define ADD_PRODUCT(sums, own)                                                                     \
    do {                                                                                           \
        LOAD_TILE(own, b.data + (sums) * sizeof(vec), b.pitch);                                    \
        if (a_type == KILN_BFLOAT16) MULTIPLY_TILES("tdpbf16ps", sums, own);                       \
        if (a_type == KILN_INT8) MULTIPLY_TILES("tdpbssd", sums, own);                             \
        if (a_type == KILN_UINT8) MULTIPLY_TILES("tdpbusd", sums, own);                            \
    } while (0)
    LOAD_TILE(4, a.data, a.pitch);
    EACH_TILE(ADD_PRODUCT);
}

INLINE void multiply_panel(const kiln_panel_product *p, kiln_dtype a_type) {
    const int64_t words = p->segments * p->depth, steps = kiln_ceil_div(words, SIDE);
    const int vectors = (int)kiln_ceil_div(p->columns, LANES);
    const bool are_floats = a_type == KILN_BFLOAT16;
    if (p->rows <= 0 || vectors <= 0) return;
    panel_rows sums, last_weights;
    vec bias[MOST_VECTORS], copies[PIECE_STEPS][SIDE];
    for (int64_t v = 0; v < vectors; v++)
        bias[v] = load_bias(&p->finish, v * LANES, p->columns - v * LANES);
    if (words % SIDE) {
        memset(last_weights, 0, sizeof last_weights);
        copy_rows(last_weights, (matrix){p->b + (steps - 1) * SIDE * p->b_pitch, p->b_pitch},
                  words % SIDE, (int64_t)vectors * LANES);
    }
    const char *upcoming = p->upcoming;
    const int64_t fetched = kiln_min(
        p->upcoming_bytes / kiln_max(steps * kiln_ceil_div(p->rows, SIDE), 1), MOST_FETCHED);

    /* Each call sets the tiles up and lets them go, so that the host's own code may use them. */
    CONFIGURE_TILES(shapes);
    for (int64_t first = 0; first < p->rows; first += SIDE) {
        walk w = {first, kiln_min(SIDE, p->rows - first)};
        const bool is_full = w.rows == SIDE && p->columns % LANES == 0;
        matrix start = {(const char *)bias, 0};
        if (p->start)
            start = (matrix){(const char *)(p->start + first * p->start_pitch), 4 * p->start_pitch};
        if (p->start && !is_full) {
            copy_rows(sums, start, w.rows, p->columns);
            start = (matrix){(const char *)sums, sizeof *sums};
        }
#define START(tile, b) LOAD_TILE(tile, start.data + (tile) * sizeof(vec), start.pitch)
        EACH_TILE(START);
        fetch_wanted(&p->finish, first, w.rows, p->columns);

        /* A tile is slow to load from stores that have not landed, so copies are made ahead. */
        for (int64_t step = 0; step < steps;) {
            const int64_t count = kiln_min(PIECE_STEPS, steps - step);
            matrix a[PIECE_STEPS];
            for (int i = 0; i < count; i++) a[i] = next_tile(p, &w, copies[i]);
            for (int i = 0; i < count; i++, step++, upcoming += fetched) {
                matrix b = {p->b + step * SIDE * p->b_pitch, p->b_pitch};
                if (step == words / SIDE) b = (matrix){(const char *)last_weights, sizeof *sums};
                for (int at = 0; at < fetched; at += ROW_BYTES)
                    __builtin_prefetch(upcoming + at, 0, 2);
                add_products(a[i], b, vectors, a_type);
            }
        }

        const kiln_finish *f = &p->finish;
        const bool is_plain = is_full && !(are_floats && (f->residual || f->clamps));
        char *out = is_plain ? (char *)(f->out + first * f->out_pitch) : (char *)sums;
        const int64_t pitch = is_plain ? 4 * f->out_pitch : (int64_t)sizeof *sums;
#define FINISH(tile, b) STORE_TILE(tile, out + (tile) * sizeof(vec), pitch)
        EACH_TILE(FINISH);
        if (!is_plain) finish_rows(p, &w, sums, are_floats);
    }
    RELEASE_TILES();
}

#define MATRIX_TILES(name, a_type, b_type, speed)                                                  \
    static void multiply_##name(const kiln_panel_product *p) { multiply_panel(p, a_type); }        \
    const kiln_tile_kernels kiln_tile_##name##_amx = {                                             \
        multiply_##name, a_type, b_type, 0, MOST_VECTORS, {0, SIDE, SIDE, SIDE, SIDE}, speed}

MATRIX_TILES(bfloat16, KILN_BFLOAT16, KILN_BFLOAT16, 6);
MATRIX_TILES(int8, KILN_INT8, KILN_INT8, 12);
MATRIX_TILES(uint8, KILN_UINT8, KILN_INT8, 12);

#endif
