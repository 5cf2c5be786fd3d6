#include "cpu/kernels/vector.h"

enum { WORD = 4, MOST_PLANES = 3, LONG_ROW_BYTES = 1024 };

static void copy_rows(const kiln_block_copy *given) {
    const kiln_block_copy c = *given;
    int64_t bytes = c.columns * c.element_bytes;
    for (int64_t row = 0; row < c.rows; row++) {
        char *to = c.to + row * c.to_pitch;
        const char *from = c.from + row * c.from_pitch;
        if (bytes % WORD || bytes >= LONG_ROW_BYTES)
            memcpy(to, from, (size_t)bytes);
        else
            EACH_VECTOR(bytes / WORD, store_some(to + i * WORD, n, load_some(from + i * WORD, n)));
    }
}

static void fill_rows(const kiln_block_copy *given) {
    const kiln_block_copy c = *given;
    for (int64_t row = 0; row < c.rows; row++) {
        char *to = c.to + row * c.to_pitch;
        const char *from = c.from + row * c.from_pitch;
        if (c.element_bytes == 1) {
            memset(to, *from, (size_t)c.columns);
            continue;
        }
        vec word = (vec)load_word(from);
        EACH_VECTOR(c.columns, store_some(to + i * WORD, n, word));
    }
}

/* Reads `columns` vectors of `rows` lanes, and writes `rows` vectors of `columns` lanes. */
INLINE void transpose_tile(char *to, int64_t to_pitch, const char *from, int64_t from_step,
                           int64_t rows, int64_t columns) {
    vec v[LANES], zipped[LANES];
    UNROLLED (int i = 0; i < LANES; i++)
        v[i] = i < columns ? load_some(from + i * from_step, rows) : splat(0);
    UNROLLED (int span = 1; span < LANES; span *= 2) {
        UNROLLED (int i = 0; i < LANES; i++)
            zipped[i] = (i % 2 ? zip_high : zip_low)(v[i / 2], v[i / 2 + LANES / 2]);
        UNROLLED (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
    UNROLLED (int i = 0; i < LANES; i++)
        if (i < rows) store_some(to + i * to_pitch, columns, v[i]);
}

static void transpose_words(const kiln_block_copy *c) {
    for (int64_t row = 0; row < c->rows; row += LANES)
        for (int64_t column = 0; column < c->columns; column += LANES) {
            char *to = c->to + row * c->to_pitch + column * WORD;
            const char *from = c->from + row * WORD + column * c->from_step;
            int64_t rows = c->rows - row, columns = c->columns - column;
            if (rows >= LANES && columns >= LANES)
                transpose_tile(to, c->to_pitch, from, c->from_step, LANES, LANES);
            else
                transpose_tile(to, c->to_pitch, from, c->from_step, rows, columns);
        }
}

/* Lane i is element `index[i]` of the `count` vectors laid end to end. */
INLINE vec pick_lanes(const vec *v, int count, ivec index) {
    vec picked = permuted(v[0], index);
    UNROLLED (int i = 1; i < count; i++)
        picked = choose(index >= i * LANES, permuted(v[i], index), picked);
    return picked;
}

/* A few planes, such as an image's colours, become dense pixels. */
INLINE void interleave(char *to, const char *from, int64_t plane_pitch, int planes, int64_t n) {
    vec v[MOST_PLANES];
    UNROLLED (int i = 0; i < planes; i++) v[i] = load_some(from + i * plane_pitch, n);
    UNROLLED (int i = 0; i < planes; i++) {
        ivec place = lane_numbers() + i * LANES;
        int64_t left = n * planes - (int64_t)i * LANES;
        if (left > 0)
            store_some(to + i * sizeof(vec), left,
                       pick_lanes(v, planes, place % planes * LANES + place / planes));
    }
}

INLINE void separate(char *to, int64_t plane_pitch, const char *from, int planes, int64_t n) {
    vec v[MOST_PLANES];
    UNROLLED (int i = 0; i < planes; i++) {
        int64_t left = n * planes - (int64_t)i * LANES;
        v[i] = left > 0 ? load_some(from + i * sizeof(vec), left) : splat(0);
    }
    UNROLLED (int i = 0; i < planes; i++)
        store_some(to + i * plane_pitch, n, pick_lanes(v, planes, lane_numbers() * planes + i));
}

INLINE bool turned_planes(const kiln_block_copy *given, int planes) {
    const kiln_block_copy c = *given;
    const int64_t pixel = (int64_t)planes * WORD;
    if (c.columns == planes && c.to_pitch == pixel)
        EACH_VECTOR(c.rows,
                    interleave(c.to + i * pixel, c.from + i * WORD, c.from_step, planes, n));
    else if (c.rows == planes && c.from_step == pixel)
        EACH_VECTOR(c.columns,
                    separate(c.to + i * WORD, c.to_pitch, c.from + i * pixel, planes, n));
    else
        return false;
    return true;
}

static bool transposed(const kiln_block_copy *c) {
    if (turned_planes(c, 2) || turned_planes(c, 3)) return true;
    if (kiln_min(c->rows, c->columns) <= MOST_PLANES) return false;
    transpose_words(c);
    return true;
}

INLINE void copy_elements(kiln_block_copy c, size_t size) {
    for (int64_t row = 0; row < c.rows; row++) {
        char *to = c.to + row * c.to_pitch;
        const char *from = c.from + row * c.from_pitch;
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < c.columns; i++)
            memcpy(to + i * c.to_step, from + i * c.from_step, size);
    }
}

static kiln_block_copy with_axes_swapped(const kiln_block_copy *c) {
    return (kiln_block_copy){c->to,         c->from,    c->to_step, c->to_pitch,     c->from_step,
                             c->from_pitch, c->columns, c->rows,    c->element_bytes};
}

static bool copied_by_vectors(const kiln_block_copy *c) {
    int64_t size = c->element_bytes;
    if (c->to_step != size || c->columns == 1) return false;
    if (c->from_step == size)
        copy_rows(c);
    else if (c->from_step == 0 && (size == 1 || size == WORD))
        fill_rows(c);
    else
        return c->from_pitch == size && size == WORD && transposed(c);
    return true;
}

static void copy_block(const kiln_block_copy *c) {
    if (copied_by_vectors(c)) return;
    kiln_block_copy swapped = with_axes_swapped(c);
    if (copied_by_vectors(&swapped)) return;
    if (c->columns < 8 && c->rows > c->columns) c = &swapped;
    switch (c->element_bytes) {
    case 1: copy_elements(*c, 1); break;
    case 2: copy_elements(*c, 2); break;
    case 4: copy_elements(*c, 4); break;
    default: copy_elements(*c, 8); break;
    }
}

const kiln_copy_kernels FOR_ISA(kiln_copy) = {copy_block};
