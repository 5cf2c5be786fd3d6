#include "graph/packed_weights.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "graph/tables.h"

/* A tile is as wide as a cache line, for codes that are stored with the filters innermost. */
enum { TILE_FILTERS = 64, TILE_DEPTH = 128, CACHE_WAYS = 8, SHARED_CODES = 1 << 22 };

typedef struct {
    const kiln_code_matrix *matrix;
    const int64_t *order;
    int bits;
    int64_t length;
    uint8_t *to;
} packing;

typedef uint8_t code_tile[TILE_FILTERS][TILE_DEPTH];

/* One term of some filters. */
static void read_term(const kiln_code_matrix *m, int64_t filter, int64_t filters, int64_t term,
                      code_tile tile, int64_t place) {
    const uint8_t *from = m->blob->data;
    const int64_t step = m->filter_stride * m->bits, mask = (1 << m->bits) - 1;
    int64_t bit = filter * step + term * m->depth_stride * m->bits;
    if (term >= m->depth) {
        for (int64_t i = 0; i < filters; i++) tile[i][place] = 0;
    } else if (step == 8 && m->bits == 8) {
        for (int64_t i = 0; i < filters; i++) tile[i][place] = from[bit / 8 + i];
    } else {
        for (int64_t i = 0; i < filters; i++, bit += step)
            tile[i][place] = (uint8_t)(from[bit >> 3] >> (bit & 7) & mask);
    }
}

static void write_codes(uint8_t *restrict to, const uint8_t *codes, int64_t count, int bits) {
    if (bits == 8) memcpy(to, codes, (size_t)count);
    for (int64_t i = 0; bits == 4 && i < count / 2; i++)
        to[i] = (uint8_t)((codes[2 * i] & 15) | codes[2 * i + 1] << 4);
}

static void pack_filters(void *user, size_t index) {
    const packing *p = user;
    const int64_t first = (int64_t)index * TILE_FILTERS;
    const int64_t filters = kiln_min(TILE_FILTERS, p->matrix->filters - first);
    /* Rows are often a page apart, and many of those would evict each other from the cache. */
    const int64_t together = p->matrix->filter_stride == 1 ? TILE_FILTERS : CACHE_WAYS;
    code_tile tile = {0};
    for (int64_t row = first, rows; row < first + filters; row += rows) {
        rows = kiln_min(together, first + filters - row);
        for (int64_t start = 0; start < p->length; start += TILE_DEPTH) {
            int64_t count = kiln_min(TILE_DEPTH, p->length - start);
            for (int64_t k = start; k < start + count; k++)
                read_term(p->matrix, row, rows, p->order ? p->order[k] : k, tile, k - start);
            for (int64_t i = 0; i < rows; i++)
                write_codes(p->to + ((row + i) * p->length + start) * p->bits / 8, tile[i], count,
                            p->bits);
        }
    }
}

kiln_value *kiln_pack_codes(kiln_builder *b, const kiln_code_matrix *matrix, int bits,
                            const int64_t *order, int64_t length) {
    int64_t sizes[] = {matrix->filters, length * bits / 8};
    size_t bytes = (size_t)kiln_checked_mul(sizes[0], sizes[1]);
    kiln_type type = {KILN_UINT8, kiln_shape_of_ints(b, 2, sizes)};
    if (!order && matrix->bits == bits && matrix->depth == length && matrix->depth_stride == 1 &&
        matrix->filter_stride == length && matrix->blob->size == bytes)
        return kiln_constant_over(b->graph, &type, matrix->blob);
    kiln_blob *blob = kiln_blob_create(b->graph, bytes);
    packing p = {matrix, order, bits, length, (uint8_t *)blob->data};
    kiln_parallel(bytes < SHARED_CODES, (size_t)kiln_ceil_div(matrix->filters, TILE_FILTERS),
                  pack_filters, &p);
    kiln_blob_release_pages(matrix->blob);
    return kiln_constant_over(b->graph, &type, blob);
}

static int64_t depth_of(const kiln_packed_weights *weights) {
    return kiln_dim_usual(weights->codes->shape.dim[1]) * 8 / kiln_code_bits(weights->attrs.code);
}

kiln_value *kiln_packed_matmul(kiln_builder *b, kiln_value *x, const kiln_packed_weights *weights) {
    int last = x->shape.rank - 1;
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK];
    for (int axis = 0; axis <= last; axis++) before[axis] = after[axis] = kiln_size(b, 0);
    after[last] = kiln_dim_sub(kiln_size(b, depth_of(weights)), x->shape.dim[last]);
    if (!kiln_dim_is(after[last], 0))
        x = kiln_pad(b, x, before, after, kiln_scalar(b, x->dtype, 0));
    kiln_value *in[] = {x, weights->codes, weights->scales, weights->zeros}, *product;
    kiln_add_node(b, KILN_OP_PACKED_MATMUL, &(kiln_attrs){.packed_matmul = weights->attrs}, in,
                  weights->zeros ? 4 : 3, &product);
    return product;
}

kiln_value *kiln_unpack_fields(kiln_builder *b, kiln_value *bytes, kiln_dim count, int bits) {
    kiln_shape shape = bytes->shape;
    int last = shape.rank - 1;
    if (bits < 8) {
        kiln_dim rows = kiln_shape_product(b->graph->dims, &shape, 0, last);
        kiln_value *shifts = kiln_iota(b, KILN_UINT8, kiln_size(b, 8 / bits));
        shifts = kiln_binary_scalar(b, KILN_MUL, shifts, bits);
        bytes = kiln_reshape(b, bytes, &(kiln_shape){3, {rows, shape.dim[last], kiln_size(b, 1)}});
        bytes = kiln_binary(b, KILN_SHIFT_RIGHT, bytes, shifts);
        shape.dim[last] = kiln_dim_times(shape.dim[last], 8 / bits);
        bytes = kiln_reshape(b, kiln_binary_scalar(b, KILN_AND, bytes, (1 << bits) - 1), &shape);
    }
    return kiln_slice(b, bytes, last, kiln_size(b, 0), count, 1);
}

/* As [rows or 1, columns]. */
static kiln_value *rows_of(kiln_builder *b, kiln_value *x, kiln_value *rows) {
    return rows && !kiln_dim_is(x->shape.dim[0], 1) ? kiln_gather(b, x, rows, 0) : x;
}

static kiln_value *by_block(kiln_builder *b, kiln_value *x, kiln_value *rows) {
    return kiln_unsqueeze(b, kiln_cast(b, rows_of(b, x, rows), KILN_FLOAT32), 2);
}

kiln_value *kiln_expand_weights(kiln_builder *b, const kiln_packed_weights *weights,
                                kiln_value *rows, kiln_dtype dtype) {
    kiln_dtype code = weights->attrs.code;
    kiln_value *w = weights->codes;
    int64_t depth = depth_of(weights), block = weights->attrs.block;
    if (kiln_dtype_is_float(code))
        w = kiln_constant_over(b->graph, &(kiln_type){code, w->shape}, w->constant);
    if (rows) w = kiln_gather(b, w, rows, 0);
    w = kiln_unpack_fields(b, w, kiln_size(b, depth), kiln_code_bits(code));
    if (code == KILN_INT4) w = kiln_binary_scalar(b, KILN_XOR, w, 8);
    if (code == KILN_INT8) w = kiln_cast(b, w, code);
    kiln_shape matrix = w->shape;
    kiln_shape blocks = {3, {matrix.dim[0], kiln_size(b, depth / block), kiln_size(b, block)}};
    w = kiln_cast(b, kiln_reshape(b, w, &blocks), KILN_FLOAT32);
    if (code == KILN_INT4) w = kiln_binary_scalar(b, KILN_SUB, w, 8);
    if (weights->zeros) w = kiln_binary(b, KILN_SUB, w, by_block(b, weights->zeros, rows));
    w = kiln_binary(b, KILN_MUL, w, by_block(b, weights->scales, rows));
    return kiln_reshape(b, kiln_cast(b, w, dtype), &matrix);
}
