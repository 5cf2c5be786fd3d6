/* Packed weights times FP32 rows: unpacked in registers for a few rows, or expanded for many. */
#include "cpu/kernels/packed_panel.h"

enum { MOST_ROWS = REGISTERS / 4 };

#define CODINGS(X)                                                                                 \
    X(KILN_NIBBLE_CODES)                                                                           \
    X(KILN_BYTE_CODES) X(KILN_E4M3_CODES) X(KILN_HALF_CODES) X(KILN_BFLOAT_CODES)

/* Each term is divided by what its code's place multiplies it by. */
typedef struct {
    float terms[KILN_LONGEST_STEP], offset;
} record;

INLINE bool takes_signed(kiln_coding coding) { return (void)coding, false; }
INLINE vec scaled(vec sum, const record *x, vec offset) { return (void)x, sum + offset; }

/* One or two rows keep several sums each, so that no addition waits for the last. */
INLINE void sum_step(int rows, kiln_coding coding, const char *codes, const record *x, int terms,
                     ivec flip, vec (*sum)[VECTORS]) {
    const int each = terms_in_word(coding), chains = rows <= 2 ? 4 / rows : 1;
    vec part[4][MOST_ROWS][VECTORS];
    UNROLLED (int c = 0; c < chains; c++) EACH_SUM(part[c][r][v] = splat(0));
    const int unrolled = each < 4 ? 4 : each;
    for (int first = 0; first < terms; first += unrolled, codes += unrolled / each * WORD_PITCH)
        UNROLLED (int k = 0; k < unrolled; k++) {
            const char *word = codes + k / each * WORD_PITCH;
            if (k % each == 0) fetch_ahead(word);
            vec weights[VECTORS];
            UNROLLED (int v = 0; v < VECTORS; v++)
                weights[v] = term_of(coding, word, v, k % each, flip);
            EACH_SUM(part[k % chains][r][v] = multiply_add(weights[v], splat(x[r].terms[first + k]),
                                                           part[k % chains][r][v]));
        }
    EACH_SUM(sum[r][v] = part[0][r][v]);
    UNROLLED (int c = 1; c < chains; c++) EACH_SUM(sum[r][v] += part[c][r][v]);
}

#include "cpu/kernels/packed_tile.h"

static void stage(const kiln_panel_format *f, const float *row, char *records, int64_t pitch) {
    const float factor = offset_factor(f);
    float shrink[RUN];
    for (int k = 0; k < RUN; k++)
        shrink[k] = 1.0F / (float)(1 << place_of(f->coding, k % terms_in_word(f->coding)));
    for (const float *end = row + f->depth; row < end; row += f->step, records += pitch) {
        record *to = (record *)records;
        vec sum = splat(0);
        for (int k = 0; k < f->step; k += LANES) {
            sum += load(row + k);
            store(to->terms + k, load(row + k) * load(shrink + k % RUN));
        }
        to->offset = factor == 0 ? 0 : lane_sums(sum)[0] * factor;
    }
}

const kiln_packed_kernels FOR_ISA(kiln_packed_floats) = {stage, multiply, MOST_ROWS,
                                                         sizeof(record)};

/* Ties go away from zero. */
INLINE vec as_bfloat_pair(vec first, vec second) {
    return (vec)(((uvec)first + 0x8000) >> 16 | (((uvec)second + 0x8000) & 0xFFFF0000));
}

INLINE void expand_word(kiln_coding coding, bool in_pairs, const char *word, int v, ivec flip,
                        vec scale, vec zero, char *to, int64_t pitch) {
    UNROLLED (int k = 0; k < terms_in_word(coding); k += 2) {
        vec pair[2];
        UNROLLED (int i = 0; i < 2; i++) {
            vec code = term_of(coding, word, v, k + i, flip);
            float shrink = 1.0F / (float)(1 << place_of(coding, k + i));
            pair[i] = coding >= KILN_HALF_CODES ? code
                      : in_pairs                ? multiply_add(code, scale * shrink, -zero * scale)
                                                : multiply_add(code, splat(shrink), -zero) * scale;
            if (!in_pairs) store(to + (k + i) * pitch, pair[i]);
        }
        if (in_pairs) store(to + k / 2 * pitch, as_bfloat_pair(pair[0], pair[1]));
    }
}

/* Terms that are expanded together: those of a word, or a run of six-bit codes. */
INLINE int terms_in_piece(kiln_coding coding) {
    return coding == KILN_SIX_BIT_CODES ? RUN : terms_in_word(coding);
}

INLINE void expand_piece(kiln_coding coding, bool in_pairs, const char *piece, ivec flip,
                         const vec *scale, const vec *zero, char *to, int64_t pitch) {
    if (coding != KILN_SIX_BIT_CODES) {
        fetch_ahead(piece);
        UNROLLED (int v = 0; v < VECTORS; v++)
            expand_word(coding, in_pairs, piece, v, flip, scale[v], zero[v], to + v * sizeof(vec),
                        pitch);
        return;
    }
    ivec words[4][VECTORS];
    unpack_six_bits(piece, flip, words);
    UNROLLED (int i = 0; i < 4; i++, to += (4 >> in_pairs) * pitch)
        UNROLLED (int v = 0; v < VECTORS; v++)
            expand_word(KILN_BYTE_CODES, in_pairs, (const char *)words[i], v, (ivec){0}, scale[v],
                        zero[v], to + v * sizeof(vec), pitch);
}

INLINE void expand_as(const kiln_panel_expansion *e, kiln_coding coding, bool in_pairs) {
    const kiln_panel_format f = *e->format;
    const int each = terms_in_piece(coding);
    const ivec flip = flip_of(&f, false);
    const int64_t pitch = e->pitch, end = e->first + e->terms;
    const char *block = e->panel + e->first / f.block * f.block_bytes;
    char *to = e->to;
    for (int64_t k = e->first, start = k % f.block; k < end; start = 0, block += f.block_bytes) {
        vec scale[VECTORS] = {0}, zero[VECTORS] = {splat(f.zero), splat(f.zero)};
        if (coding < KILN_HALF_CODES) load_factors(block, f.scale_type, scale);
        if (f.zero_type) load_factors(block + f.zeros_at, f.zero_type, zero);
        UNROLLED (int v = 0; v < VECTORS; v++) zero[v] += lift_of(&f, false);
        const char *piece = block + f.codes_at + code_bytes(coding, start);
        for (int64_t last = kiln_min(end, k + f.block - start); k < last; k += each) {
            expand_piece(coding, in_pairs, piece, flip, scale, zero, to, pitch);
            piece += code_bytes(coding, each);
            to += (each >> in_pairs) * pitch;
        }
    }
}

kiln_expand_fn FOR_ISA(kiln_expand_panel);

void FOR_ISA(kiln_expand_panel)(const kiln_panel_expansion *e) {
#define EXPAND(each)                                                                               \
    if (e->format->coding == (each) && e->dtype == KILN_FLOAT32) expand_as(e, each, false);        \
    if (e->format->coding == (each) && e->dtype != KILN_FLOAT32 && LANES == 16)                    \
        expand_as(e, each, true);
    CODINGS(EXPAND)
    EXPAND(KILN_SIX_BIT_CODES)
}
