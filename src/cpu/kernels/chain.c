/* Runs a chain on a few vectors at a time, over which the cost of each link's dispatch is spread.
 * It needs AVX-512's BF16 extension, whose instruction is in assembly, as in tile_bytes.h. */
#include "cpu/kernels/rough.h"

#ifdef KILN_AVX512
#include "cpu/kernels/chain.h"
#include "cpu/kernels/functions.h"

enum { MOST_VECTORS = 8, PAIR = 2 * LANES };

/* The vectors in flight: `runs` of one or two, which lie below or beside each other. */
typedef struct {
    int runs, vectors;
    bool is_across;
    int64_t row, column;
    __mmask32 lanes; /* of a run */
} patch;

/* Runs the statement for each x[i], whose `lanes` lie `at` an address. */
#define EACH(rows, size, ...)                                                                      \
    do {                                                                                           \
        const int64_t next = p.is_across ? (int64_t)PAIR * (size) : (rows)->pitch;                 \
        char *run = (rows)->data + p.row * (rows)->pitch + p.column * (size);                      \
        UNROLLED (int r = 0; r < p.runs; r++, run += next)                                         \
            UNROLLED (int v = 0; v < p.vectors; v++) {                                             \
                const int i = r * p.vectors + v;                                                   \
                char *at = run + (int64_t)v * LANES * (size);                                      \
                const __mmask16 lanes = v ? high_lanes : low_lanes;                                \
                (void)lanes, __VA_ARGS__;                                                          \
            }                                                                                      \
    } while (0)
#define ALL(value)                                                                                 \
    UNROLLED (int i = 0; i < p.runs * p.vectors; i++) x[i] = (value)

#define FLOATS ((vec)_mm512_maskz_loadu_ps(lanes, at))
#define BFLOATS ((vec)((uvec)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, at)) << 16))
#define BYTES(kind) to_float((ivec)_mm512_cvtep##kind##_epi32(_mm_maskz_loadu_epi8(lanes, at)))

INLINE __m512i level_of(vec x, const kiln_link *link, bool is_signed, bool has_zero) {
    const vec scaled = at_most(x * link->number, splat(512));
    if (!is_signed && !has_zero) return _mm512_cvtps_epi32(scaled); /* NaN saturates to 0 */
    const ivec level = (ivec)_mm512_cvtps_epi32(has_zero ? at_least(scaled, splat(-512)) : scaled);
    return (__m512i)if_ordered(scaled, (vec)(has_zero ? level + (int32_t)link->zero : level));
}

/* Packing saturates, and leaves each vector's bytes spread over the four quarters. */
INLINE void store_levels(const patch p, const vec *x, const kiln_link *link,
                         const kiln_link_rows *rows, bool is_signed, bool has_zero) {
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const int count = p.runs * p.vectors;
    const __mmask16 low_lanes = 0, high_lanes = 0;
    __m512i levels[MOST_VECTORS];
    union {
        vec whole;
        __m256i halves[2];
        __m128i quarters[4];
    } bytes[MOST_VECTORS / 4];
    UNROLLED (int i = 0; i < MOST_VECTORS; i++)
        levels[i] = level_of(x[i % count], link, is_signed, has_zero);
    UNROLLED (int i = 0; i < MOST_VECTORS; i += 4) {
        __m512i low = _mm512_packs_epi32(levels[i], levels[i + 1]);
        __m512i high = _mm512_packs_epi32(levels[i + 2], levels[i + 3]);
        __m512i all = is_signed ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high);
        bytes[i / 4].whole = permuted((vec)all, order);
    }
    if (p.vectors == 1)
        EACH(rows, 1, _mm_mask_storeu_epi8(at, (__mmask16)p.lanes, bytes[i / 4].quarters[i % 4]));
    else
        EACH(rows, 1,
             v ? (void)0 : _mm256_mask_storeu_epi8(at, p.lanes, bytes[i / 4].halves[r % 2]));
}

INLINE void run_patch(const kiln_link *link, const kiln_link *end, const kiln_link_rows *rows,
                      const patch p) {
    const __mmask16 low_lanes = (__mmask16)p.lanes, high_lanes = (__mmask16)(p.lanes >> LANES);
    vec x[MOST_VECTORS], factors[MOST_VECTORS];
    ALL(splat(0));
#define NUMBER splat(link->number)
#define SHIFT splat(-link->zero * link->number)
    for (; link < end; link++, rows++) switch (link->kind) {
        case KILN_LINK_LOAD_FLOATS: EACH(rows, 4, x[i] = FLOATS); break;
        case KILN_LINK_LOAD_WORDS: EACH(rows, 4, x[i] = to_float((ivec)FLOATS)); break;
        case KILN_LINK_LOAD_BFLOATS: EACH(rows, 2, x[i] = BFLOATS); break;
        case KILN_LINK_LOAD_INT8: EACH(rows, 1, x[i] = (BYTES(i8) - link->zero) * NUMBER); break;
        case KILN_LINK_LOAD_UINT8: EACH(rows, 1, x[i] = (BYTES(u8) - link->zero) * NUMBER); break;
        case KILN_LINK_ADD_FLOATS: EACH(rows, 4, x[i] += FLOATS); break;
        case KILN_LINK_ADD_BFLOATS: EACH(rows, 2, x[i] += BFLOATS); break;
        case KILN_LINK_ADD_INT8:
            EACH(rows, 1, x[i] = multiply_add(BYTES(i8), NUMBER, x[i]));
            if (link->zero != 0) ALL(x[i] + SHIFT);
            break;
        case KILN_LINK_ADD_UINT8:
            EACH(rows, 1, x[i] = multiply_add(BYTES(u8), NUMBER, x[i]));
            if (link->zero != 0) ALL(x[i] + SHIFT);
            break;
        case KILN_LINK_ADD_NUMBER: ALL(x[i] + NUMBER); break;
        case KILN_LINK_MULTIPLY_FLOATS: EACH(rows, 4, x[i] *= FLOATS); break;
        case KILN_LINK_MULTIPLY_BFLOATS: EACH(rows, 2, x[i] *= BFLOATS); break;
        case KILN_LINK_MULTIPLY_NUMBER: ALL(x[i] * NUMBER); break;
        case KILN_LINK_MULTIPLY_AND_ADD:
            EACH(rows, 4, factors[i] = FLOATS);
            link++, rows++;
            EACH(rows, 4, x[i] = multiply_add(x[i], factors[i], FLOATS));
            break;
        case KILN_LINK_DIVIDE_BY_NUMBER: ALL(x[i] / NUMBER); break;
        case KILN_LINK_AT_LEAST: ALL(at_least(x[i], NUMBER)); break;
        case KILN_LINK_AT_MOST: ALL(at_most(x[i], NUMBER)); break;
        case KILN_LINK_SIGMOID: ALL(vec_sigmoid(x[i])); break;
        case KILN_LINK_SILU: ALL(vec_silu(x[i])); break;
        case KILN_LINK_GELU: ALL(vec_gelu(x[i])); break;
        case KILN_LINK_ROUGH_SILU: ALL(rough_silu(x[i])); break;
        case KILN_LINK_ROUGH_GELU: ALL(rough_gelu(x[i])); break;
        case KILN_LINK_ROUND_TO_BFLOAT: ALL(rounded_to_bfloat(x[i])); break;
        case KILN_LINK_STORE_FLOATS: EACH(rows, 4, _mm512_mask_storeu_ps(at, lanes, x[i])); break;
        case KILN_LINK_STORE_BFLOATS:
            EACH(rows, 2,
                 v ? (void)0
                   : _mm512_mask_storeu_epi16(at, p.lanes, bfloats_of(x[i], x[i + p.vectors - 1])));
            break;
        case KILN_LINK_STORE_INT8:
            if (link->zero != 0)
                store_levels(p, x, link, rows, true, true);
            else
                store_levels(p, x, link, rows, true, false);
            break;
        case KILN_LINK_STORE_UINT8:
            if (link->zero != 0)
                store_levels(p, x, link, rows, false, true);
            else
                store_levels(p, x, link, rows, false, false);
            break;
        default: __builtin_unreachable();
        }
}

INLINE __mmask32 lanes_for(int64_t columns) {
    return (__mmask32)((1ULL << kiln_min(columns, PAIR)) - 1);
}

kiln_chain_fn kiln_run_chain_avx512;
void kiln_run_chain_avx512(const kiln_bound_chain *chain, int64_t row, int64_t rows, int64_t first,
                           int64_t columns) {
#define RUN(...)                                                                                   \
    run_patch(chain->links, chain->links + chain->count, chain->memory, (patch){__VA_ARGS__})
    const int64_t end_row = row + rows, end = first + columns,
                  across = first + (columns & -(4 * PAIR));
    for (int64_t r = row; across > first && r < end_row; r++)
        for (int64_t column = first; column < across; column += 4 * PAIR)
            RUN(4, 2, true, r, column, UINT32_MAX);
    for (; columns <= LANES && row + 8 <= end_row; row += 8)
        RUN(8, 1, false, row, first, lanes_for(columns));
    for (; columns == PAIR && row + 4 <= end_row; row += 4)
        RUN(4, 2, false, row, first, UINT32_MAX);
    for (; row + 4 <= end_row; row += 4)
        for (int64_t column = across; column < end; column += PAIR)
            RUN(4, 2, false, row, column, lanes_for(end - column));
    for (; row + 2 <= end_row; row += 2)
        for (int64_t column = across; column < end; column += PAIR)
            RUN(2, 2, false, row, column, lanes_for(end - column));
    for (int64_t column = across; row < end_row && column < end; column += PAIR)
        RUN(1, 2, false, row, column, lanes_for(end - column));
}

#endif
