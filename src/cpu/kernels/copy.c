#include "cpu/kernels/vector.h"

enum { WORD = 4, MOST_PLANES = 4, LONG_ROW_BYTES = 1024, FEWEST_SHARING_ROWS = 4 };

/* Masked stores are slow on some processors, so a row ends with a vector that overlaps. */
INLINE void copy_row(char *to, const char *from, int64_t bytes) {
    const int64_t whole = sizeof(vec);
    if (bytes < whole || bytes >= LONG_ROW_BYTES) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    for (int64_t at = 0; at < bytes - whole; at += whole) store(to + at, load(from + at));
    store(to + bytes - whole, load(from + bytes - whole));
}

INLINE void copy_rows_of(kiln_block_copy c, int64_t bytes) {
    for (; c.rows > 0; c.rows--, c.to += c.to_pitch, c.from += c.from_pitch)
        copy_row(c.to, c.from, bytes);
}

static void copy_rows(const kiln_block_copy *c) {
    switch (c->columns * c->element_bytes) {
    case 8: copy_rows_of(*c, 8); break;
    case 12: copy_rows_of(*c, 12); break;
    case 16: copy_rows_of(*c, 16); break;
    default: copy_rows_of(*c, c->columns * c->element_bytes); break;
    }
}

static void pick_rows(char *to, int64_t to_pitch, const char *from, const int64_t *offsets,
                      int64_t rows, int64_t bytes) {
    for (int64_t row = 0; row < rows; row++, to += to_pitch)
        copy_row(to, from + offsets[row], bytes);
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
    vec v[LANES];
    UNROLLED (int i = 0; i < LANES; i++, from += from_step)
        v[i] = i < columns ? load_some(from, rows) : splat(0);
    transpose(v);
    UNROLLED (int i = 0; i < LANES; i++, to += to_pitch)
        if (i < rows) store_some(to, columns, v[i]);
}

/* The last tile along each axis overlaps the one before, so as to be whole. */
INLINE void transpose_tiles(kiln_block_copy c, int64_t rows, int64_t columns) {
    for (int64_t down = 0; down < c.rows; down += LANES)
        for (int64_t across = 0; across < c.columns; across += LANES) {
            int64_t row = kiln_min(down, c.rows - rows),
                    column = kiln_min(across, c.columns - columns);
            transpose_tile(c.to + row * c.to_pitch + column * WORD, c.to_pitch,
                           c.from + row * WORD + column * c.from_step, c.from_step, rows, columns);
        }
}

static void transpose_words(const kiln_block_copy *c) {
    if (c->rows >= LANES && c->columns >= LANES)
        transpose_tiles(*c, LANES, LANES);
    else
        transpose_tiles(*c, kiln_min(c->rows, LANES), kiln_min(c->columns, LANES));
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

/* Each word of a run becomes `columns` neighbours, as when an image is enlarged. */
static void repeat_words(const kiln_block_copy *given) {
    const kiln_block_copy c = *given;
    const int32_t times = (int32_t)c.columns;
    for (int32_t part = 0; part < times; part++) {
        ivec sources = to_int((to_float(lane_numbers() + part * LANES) + 0.5F) / (float)times);
        EACH_VECTOR(c.rows, {
            int64_t left = n * times - (int64_t)part * LANES;
            if (left > 0)
                store_some(c.to + i * c.to_pitch + part * sizeof(vec), left,
                           permuted(load_some(c.from + i * WORD, n), sources));
        });
    }
}

static bool repeats_words(const kiln_block_copy *c) {
    return c->from_step == 0 && c->element_bytes == WORD && c->from_pitch == WORD &&
           c->columns < LANES && c->to_pitch == c->columns * WORD;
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
    if (turned_planes(c, 2) || turned_planes(c, 3) || turned_planes(c, 4)) return true;
    if (kiln_min(c->rows, c->columns) < MOST_PLANES) return false;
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
    else if (repeats_words(c))
        repeat_words(c);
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

INLINE void pick_elements(kiln_block_pick p, int64_t first, int64_t end, size_t size) {
    for (int64_t row = 0; row < p.rows; row++) {
        char *to = p.to + row * p.to_pitch;
        const char *from = p.from + p.row_offsets[row];
        _Pragma("GCC unroll 4") for (int64_t i = first; i < end; i++)
            memcpy(to + i * size, from + p.column_offsets[i], size);
    }
}

/* False unless these columns all come from within two vectors, as in a resize or a padding. */
INLINE bool picked_nearby(kiln_block_pick p, int64_t first, int64_t n) {
    const int64_t *offsets = p.column_offsets + first;
    int64_t low = offsets[0], high = low;
    for (int64_t i = 1; i < n; i++)
        low = kiln_min(low, offsets[i]), high = kiln_max(high, offsets[i]);
    const int64_t span = (high - low) / WORD + 1;
    if (span > 2 * (int64_t)LANES) return false;
    int32_t lanes[LANES] = {0};
    for (int64_t i = 0; i < n; i++) lanes[i] = (int32_t)((uint64_t)(offsets[i] - low) / WORD);
    const ivec index = (ivec)load(lanes);
    char *to = p.to + first * WORD;
    for (int64_t row = 0; row < p.rows; row++, to += p.to_pitch) {
        const char *from = p.from + p.row_offsets[row] + low;
        vec v[2] = {load_some(from, span)};
        if (span > LANES) v[1] = load_some(from + sizeof(vec), span - LANES);
        store_some(to, n, pick_lanes(v, 2, index));
    }
    return true;
}

static void pick_words(const kiln_block_pick *p) {
    int64_t scattered = 0; /* where the columns begin that are still to be picked one by one */
    if (p->rows >= FEWEST_SHARING_ROWS)
        EACH_VECTOR(p->columns, {
            if (picked_nearby(*p, i, n)) {
                if (scattered < i) pick_elements(*p, scattered, i, WORD);
                scattered = i + n;
            }
        });
    if (scattered < p->columns) pick_elements(*p, scattered, p->columns, WORD);
}

static void pick(const kiln_block_pick *p) {
    switch (p->element_bytes) {
    case 1: pick_elements(*p, 0, p->columns, 1); break;
    case 2: pick_elements(*p, 0, p->columns, 2); break;
    case WORD: pick_words(p); break;
    default: pick_elements(*p, 0, p->columns, 8); break;
    }
}

const kiln_copy_kernels FOR_ISA(kiln_copy) = {copy_block, pick_rows, pick};
