/* Products of BF16 or of bytes on Intel's matrix unit. The epilogue of each block of sums is woven
 * into the products of the next, so that the vector units work meanwhile. */
#include "cpu/kernels/amx.h"

#ifdef KILN_AVX512
#include "cpu/kernels/matrix.h"
#include "cpu/kernels/rough.h"

enum {
    BLOCK = KILN_MATRIX_BLOCK,
    SUMS_PITCH = 4 * BLOCK,
    FETCH_UNIT = 2 * ROW_BYTES,
    MOST_FETCHED = 2048,
    FEWEST_WOVEN_STEPS = 8
};

/* Sums that wait for their epilogue, and memory that waits to be fetched. */
typedef struct {
    const float *sums;
    int64_t row, rows, column, columns;
    const char *upcoming, *upcoming_end;
    int64_t fetched; /* bytes in a step */
} pipeline;

INLINE void finish_some(const kiln_matrix_product *p, pipeline *line, int64_t most) {
    const int64_t rows = kiln_min(most, line->rows);
    if (!rows) return;
    p->finish(p->user, line->sums, line->row, rows, line->column, line->columns);
    line->sums += rows * BLOCK;
    line->row += rows;
    line->rows -= rows;
}

#define MULTIPLY(sums, a, b)                                                                       \
    do {                                                                                           \
        if (a_type == KILN_BFLOAT16) MULTIPLY_TILES("tdpbf16ps", sums, a, b);                      \
        if (a_type == KILN_INT8) MULTIPLY_TILES("tdpbssd", sums, a, b);                            \
        if (a_type == KILN_UINT8) MULTIPLY_TILES("tdpbusd", sums, a, b);                           \
    } while (0)

INLINE void multiply_block(const kiln_matrix_product *p, pipeline *line, const char *a,
                           const char *b, float *sums, kiln_dtype a_type, bool is_tall,
                           bool is_wide) {
    const int64_t a_pitch = p->a_pitch, b_pitch = p->b_pitch, b_second = p->b_second,
                  steps = p->steps;
    const int64_t b_step = p->step_words * b_pitch, *offsets = p->offsets, fetched = line->fetched;
    const char *upcoming = line->upcoming, *const upcoming_end = line->upcoming_end;
    ZERO_TILE(0);
    if (is_wide) ZERO_TILE(1);
    if (is_tall) ZERO_TILE(2);
    if (is_tall && is_wide) ZERO_TILE(3);
    for (int64_t step = 0; step < steps; step++, b += b_step) {
        const char *upper = a + offsets[step];
        LOAD_TILE(4, upper, a_pitch);
        STREAM_TILE(6, b, b_pitch);
        MULTIPLY(0, 4, 6);
        if (is_wide) STREAM_TILE(7, b + b_second, b_pitch);
        if (is_wide) MULTIPLY(1, 4, 7);
        if (is_tall) LOAD_TILE(5, upper + SIDE * a_pitch, a_pitch);
        if (is_tall) MULTIPLY(2, 5, 6);
        if (is_tall && is_wide) MULTIPLY(3, 5, 7);
        if (upcoming < upcoming_end)
            for (const char *end = upcoming + fetched; upcoming < end; upcoming += FETCH_UNIT) {
                __builtin_prefetch(upcoming, 0, 2);
                __builtin_prefetch(upcoming + ROW_BYTES, 0, 2);
            }
        if (step + 1 == steps / 2 && steps >= FEWEST_WOVEN_STEPS) finish_some(p, line, SIDE);
    }
    line->upcoming = upcoming;
    finish_some(p, line, BLOCK);
    STORE_TILE(0, sums, SUMS_PITCH);
    if (is_wide) STORE_TILE(1, sums + SIDE, SUMS_PITCH);
    if (is_tall) STORE_TILE(2, sums + (int64_t)SIDE * BLOCK, SUMS_PITCH);
    if (is_tall && is_wide) STORE_TILE(3, sums + (int64_t)SIDE * BLOCK + SIDE, SUMS_PITCH);
}

/* Spreads the fetching of that memory over the steps of some rows. */
INLINE void fetch_during(const kiln_matrix_product *p, pipeline *line, int64_t rows,
                         const char *upcoming, int64_t bytes) {
    line->upcoming = upcoming;
    line->upcoming_end = upcoming + bytes;
    if (!bytes) return;
    const int64_t share = kiln_ceil_div(bytes, p->steps * kiln_ceil_div(rows, BLOCK));
    line->fetched = kiln_min(kiln_round_up(share, FETCH_UNIT), MOST_FETCHED);
}

INLINE void multiply_panels(const kiln_matrix_product *p, kiln_dtype a_type) {
    _Alignas(ROW_BYTES) float sums[2][BLOCK * BLOCK];
    pipeline line = {.upcoming = p->b};
    int turn = 0;
    for (int64_t first = 0, end; first < p->rows; first = end) {
        end = kiln_min(first + p->pass_rows, p->rows);
        for (int64_t column = 0; column < p->columns; column += BLOCK) {
            const char *b = p->b + column / BLOCK * p->panel_bytes;
            fetch_during(p, &line, end - first, p->upcoming + column / BLOCK * p->panel_bytes,
                         first ? 0 : p->upcoming_bytes);
            for (int64_t row = first; row < end; row += BLOCK, turn = !turn) {
                const int64_t rows = kiln_min(BLOCK, end - row),
                              columns = kiln_min(BLOCK, p->columns - column);
                const bool is_tall = rows > SIDE, is_wide = columns > SIDE;
                const int64_t early = p->ends_at_last_row ? -rows & (SIDE - 1) : 0;
                const char *a = p->a + (row - early) * p->a_pitch;
                if (is_tall && is_wide)
                    multiply_block(p, &line, a, b, sums[turn], a_type, true, true);
                else if (is_tall)
                    multiply_block(p, &line, a, b, sums[turn], a_type, true, false);
                else if (is_wide)
                    multiply_block(p, &line, a, b, sums[turn], a_type, false, true);
                else
                    multiply_block(p, &line, a, b, sums[turn], a_type, false, false);
                line.sums = sums[turn] + early * BLOCK;
                line.row = row, line.rows = rows, line.column = column, line.columns = columns;
            }
        }
    }
    finish_some(p, &line, BLOCK);
}

static void multiply(const kiln_matrix_product *p) {
    configure_tiles((int)p->step_words);
    if (p->a_type == KILN_BFLOAT16) multiply_panels(p, KILN_BFLOAT16);
    if (p->a_type == KILN_INT8) multiply_panels(p, KILN_INT8);
    if (p->a_type == KILN_UINT8) multiply_panels(p, KILN_UINT8);
    RELEASE_TILES();
}

/* Each store is of a whole vector, so it may run on into pixels that are written later. */
static void stage(const kiln_matrix_staging *given) {
    kiln_matrix_staging s = *given;
    if (s.planes == 1 && (!s.from || (s.from_pitch == s.bytes && s.bytes == s.pixel_bytes))) {
        s.bytes = s.pixel_bytes *= s.pixels;
        s.pixels = 1;
    }
    const int64_t pieces = s.planes * kiln_ceil_div(s.pixel_bytes, ROW_BYTES);
    const int64_t whole = kiln_min(s.bytes / ROW_BYTES, pieces - 1);
    const int64_t next = s.planes > 1 ? s.plane_pitch : ROW_BYTES;
    if (!s.from) {
        const vec fill = (vec)_mm512_set1_epi8((char)s.fill);
        for (int64_t pixel = 0; pixel < s.pixels; pixel++, s.to += s.pixel_bytes)
            for (int64_t i = 0; i < pieces; i++) store(s.to + i * next, fill);
        return;
    }
    const int64_t rest = s.bytes - whole * ROW_BYTES;
    for (int64_t pixel = 0; pixel < s.pixels;
         pixel++, s.to += s.pixel_bytes, s.from += s.from_pitch) {
        char *to = s.to;
        int64_t i = 0;
        for (; i < whole; i++, to += next) store(to, load(s.from + i * ROW_BYTES));
        store(to, load_some_bytes(s.from + i * ROW_BYTES, rest));
        while (++i < pieces) store(to += next, splat(0));
    }
}

static void interleave(char *to, const float *from, int64_t pitch, int64_t channels,
                       int64_t pixels) {
    /* Word 2i takes pixel i's first two channels, and the next word its other two. */
    const ivec lane = lane_numbers();
    const ivec low = ((lane >> 1) + (lane & 1) * BLOCK) * 0x10001 + (LANES << 16),
               high = low + LANES / 2 * 0x10001;
    EACH_VECTOR(pixels, {
        vec planes[4];
        UNROLLED (int c = 0; c < 4; c++)
            planes[c] = c < channels ? load_some(from + c * pitch + i, n) : splat(0);
        const __m512i first = bfloats_of(planes[0], planes[1]),
                      second = bfloats_of(planes[2], planes[3]);
        store(to + 8 * i, (vec)_mm512_permutex2var_epi16(first, (__m512i)low, second));
        if (n > LANES / 2)
            store(to + 8 * i + ROW_BYTES,
                  (vec)_mm512_permutex2var_epi16(first, (__m512i)high, second));
    });
}

extern const kiln_matrix_attention_kernels kiln_matrix_attention_amx;
const kiln_matrix_kernels kiln_matrix_amx = {multiply, stage, interleave,
                                             &kiln_matrix_attention_amx};

#endif
