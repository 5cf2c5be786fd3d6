/* ONNX Runtime's operators over weights of a few bits, in blocks that each have a scale. */
#include "lower/operators/packed.h"

#include "base/numbers.h"
#include "graph/packed_weights.h"
#include "lower/operators/operators.h"

#include <inttypes.h>

enum { INPUT, WEIGHTS, SCALES, ZEROS, GROUPS, BIAS };

typedef struct {
    int bits;
    int64_t filters, depth, block, blocks;
    kiln_value *codes, *scales, *zeros; /* each with a row for each filter, or one for all */
    kiln_value *groups;                 /* the block whose scale each term takes, or NULL */
} n_bits;

static kiln_value *in_rows(kiln_call *c, size_t index, int64_t rows, int64_t columns,
                           const char *what) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, index);
    int64_t count = kiln_checked_mul(rows, columns);
    kiln_dim given = kiln_element_count(b, x);
    if (kiln_dim_is_constant(given) && !kiln_dim_is(given, count))
        kiln_invalid(c, "its %s have %" PRId64 " elements, but its attributes ask for %" PRId64,
                     what, kiln_dim_usual(given), count);
    return kiln_reshape(b, x, SHAPE(kiln_size(b, rows), kiln_size(b, columns)));
}

static n_bits read_n_bits(kiln_call *c) {
    kiln_builder *b = c->b;
    n_bits w = {(int)kiln_count_attribute(c, "bits", 4), kiln_count_attribute(c, "N", 0),
                kiln_count_attribute(c, "K", 0), kiln_count_attribute(c, "block_size", 0)};
    if (8 % w.bits || w.block * w.bits % 8 || kiln_int_attribute(c, "weight_prepacked", 0))
        kiln_unsupported(c, "only 2, 4 or 8 bits are supported, in blocks that are not prepacked");
    if (kiln_input(c, WEIGHTS)->dtype != KILN_UINT8) kiln_invalid(c, "its weights must be uint8");
    w.blocks = kiln_ceil_div(w.depth, w.block);
    w.codes = in_rows(c, WEIGHTS, w.filters, w.blocks * w.block * w.bits / 8, "weights");
    w.scales = in_rows(c, SCALES, w.filters, w.blocks, "scales");
    const kiln_value *zeros = kiln_optional_input(c, ZEROS);
    if (!zeros) {
        w.zeros = kiln_scalar(b, KILN_UINT8, 1 << (w.bits - 1));
        w.zeros = kiln_reshape(b, w.zeros, SHAPE(kiln_size(b, 1), kiln_size(b, 1)));
    } else if (zeros->dtype == KILN_UINT8) {
        w.zeros = in_rows(c, ZEROS, w.filters, kiln_ceil_div(w.blocks * w.bits, 8), "zero points");
        w.zeros = kiln_unpack_fields(b, w.zeros, kiln_size(b, w.blocks), w.bits);
    } else {
        w.zeros = in_rows(c, ZEROS, w.filters, w.blocks, "zero points");
    }
    if (kiln_optional_input(c, GROUPS))
        w.groups = slice_k(b, kiln_input_of_rank(c, GROUPS, 1, 1), 0, 0, w.depth);
    return w;
}

static kiln_value *by_group(kiln_builder *b, kiln_value *factors, kiln_value *groups) {
    return kiln_dim_is(size_of(factors, 1), 1) ? factors : kiln_look_up(b, factors, groups, 1);
}

/* For weights that the run gives, and blocks that cannot be packed. */
static kiln_value *expanded_product(kiln_builder *b, kiln_value *x, const n_bits *w) {
    kiln_dim depth = kiln_size(b, w->depth);
    kiln_value *groups =
        w->groups ? w->groups : divide_k(b, kiln_iota(b, KILN_INT64, depth), (double)w->block);
    kiln_value *y = kiln_cast(b, kiln_unpack_fields(b, w->codes, depth, w->bits), x->dtype);
    y = sub(b, y, kiln_cast(b, by_group(b, w->zeros, groups), x->dtype));
    y = mul(b, y, by_group(b, w->scales, groups));
    return kiln_matmul(b, x, kiln_swap_axes(b, y, 0, 1));
}

/* The terms of the sum, in blocks that each hold one group's. */
typedef struct {
    int64_t blocks;
    int64_t *groups; /* by block */
    int64_t *terms;  /* by place, with the depth for an empty one; NULL if they are in order */
} arrangement;

static arrangement arrange(kiln_call *c, const n_bits *w) {
    /* A group that overflows its block takes more, which at most doubles them. */
    int64_t most = 2 * w->blocks + 1;
    arrangement a = {w->blocks, KILN_NEW(c->arena, int64_t, most)};
    for (int64_t i = 0; i < w->blocks; i++) a.groups[i] = i;
    if (w->groups) {
        int64_t *terms = KILN_NEW(c->arena, int64_t, most * w->block);
        int64_t *next = KILN_NEW(c->arena, int64_t, w->blocks);
        for (int64_t i = 0; i < most * w->block; i++) terms[i] = w->depth;
        for (int64_t i = 0; i < w->blocks; i++) next[i] = i * w->block;
        for (int64_t k = 0; k < w->depth; k++) {
            int64_t group = kiln_load_int(w->groups->dtype, w->groups->constant->data, k);
            if (group < 0 || group >= w->blocks)
                kiln_invalid(c, "its g_idx holds %" PRId64 ", but there are %" PRId64 " blocks",
                             group, w->blocks);
            if (next[group] < 0) {
                next[group] = a.blocks * w->block;
                a.groups[a.blocks++] = group;
            }
            if (next[group] != k) a.terms = terms;
            terms[next[group]++] = k;
            if (next[group] % w->block == 0) next[group] = -1;
        }
    }
    a.blocks = kiln_round_up(a.blocks * w->block, KILN_PACKED_DEPTH_UNIT) / w->block;
    return a;
}

bool kiln_may_round_input(kiln_call *c) {
    enum { EIGHT_BITS = 4 };
    return kiln_int_attribute(c, "accuracy_level", 0) == EIGHT_BITS;
}

static kiln_value *packed_product(kiln_call *c, kiln_value *x, const n_bits *w) {
    kiln_builder *b = c->b;
    arrangement a = arrange(c, w);
    int64_t length = a.blocks * w->block, stored = w->blocks * w->block;
    kiln_code_matrix matrix = {w->codes->constant,          w->bits, w->filters,
                               a.terms ? w->depth : stored, stored,  1};
    kiln_packed_weights packed = {
        {w->bits == 8 ? KILN_UINT8 : KILN_UINT4, w->block, kiln_may_round_input(c)},
        kiln_pack_codes(b, &matrix, w->bits == 8 ? 8 : 4, a.terms, length),
        w->scales,
        w->zeros};
    if (a.blocks != w->blocks) {
        kiln_value *groups = kiln_list(b, KILN_INT64, a.groups, (size_t)a.blocks);
        packed.scales = by_group(b, w->scales, groups);
        packed.zeros = by_group(b, w->zeros, groups);
    }
    if (a.terms) {
        int last = x->shape.rank - 1;
        x = kiln_pad_axis(b, x, last, kiln_size(b, 0), kiln_size(b, w->depth + (length > w->depth)),
                          0);
        x = kiln_gather(b, x, kiln_list(b, KILN_INT64, a.terms, (size_t)length), last);
    }
    return kiln_packed_matmul(b, x, &packed);
}

kiln_value *kiln_lower_matmul_n_bits(kiln_call *c) {
    kiln_builder *b = c->b;
    n_bits w = read_n_bits(c);
    kiln_value *x = kiln_input_of_rank(c, INPUT, 1, KILN_MAX_RANK);
    kiln_shape shape = x->shape;
    shape.dim[shape.rank - 1] = kiln_size(b, w.depth);
    kiln_require_equal(b, size_of(x, -1), kiln_size(b, w.depth), "the input's last size must be K");
    x = kiln_reshape(b, x, &shape);
    bool packs = w.codes->constant && (!w.groups || w.groups->constant) &&
                 w.block >= KILN_LEAST_PACKED_BLOCK && !(w.block & (w.block - 1));
    kiln_value *y = packs ? packed_product(c, x, &w) : expanded_product(b, x, &w);
    return kiln_optional_input(c, BIAS) ? add(b, y, kiln_input(c, BIAS)) : y;
}

/* Rows of input `index`. With `bits` below 8, its bytes hold `width` fields a row. */
static kiln_value *gather_fields(kiln_call *c, size_t index, int axis, int64_t bits,
                                 kiln_dim width) {
    kiln_value *rows = kiln_look_up(c->b, kiln_input(c, index), kiln_input(c, 1), axis);
    return bits == 8 ? rows : kiln_unpack_fields(c->b, rows, width, (int)bits);
}

/* An embedding table. Only the rows that are read are expanded. */
kiln_value *kiln_lower_gather_block_quantized(kiln_call *c) {
    enum { TABLE, INDICES };
    kiln_builder *b = c->b;
    kiln_value *table = kiln_input(c, TABLE);
    int rank = table->shape.rank;
    int axis = kiln_checked_axis(c, kiln_int_attribute(c, "gather_axis", 0), rank);
    int along = kiln_checked_axis(c, kiln_int_attribute(c, "quantize_axis", 1), rank);
    bool in_bytes = table->dtype == KILN_UINT8;
    int64_t bits = in_bytes ? kiln_count_attribute(c, "bits", 4) : 8;
    int64_t block = kiln_count_attribute(c, "block_size", 128);
    if (8 % bits || along == axis || (bits < 8 && (along != rank - 1 || axis == rank - 1)))
        kiln_unsupported(c, "only 2, 4 or 8 bits are supported, in blocks that lie within a row");
    kiln_value *scales = kiln_input_of_rank(c, SCALES, rank, rank),
               *zeros = kiln_optional_input(c, ZEROS);
    /* The graph holds INT4 at a byte an element, until a pass finds this form and packs it. */
    if (!in_bytes && table->constant && rank == 2 && !axis &&
        block % KILN_LEAST_PACKED_BLOCK == 0) {
        table = kiln_dequantize_blocks(c, table, scales, zeros, along, block, scales->dtype);
        return kiln_look_up(b, table, kiln_input(c, INDICES), 0);
    }
    kiln_value *rows =
        gather_fields(c, TABLE, axis, bits, kiln_dim_times(size_of(table, -1), 8 / bits));
    scales = gather_fields(c, SCALES, axis, 8, NULL);
    if (along > axis) along += rows->shape.rank - rank;
    zeros = zeros ? gather_fields(c, ZEROS, axis, bits, size_of(scales, -1))
                  : kiln_scalar(b, table->dtype, in_bytes ? 1 << (bits - 1) : 0);
    return kiln_dequantize_blocks(c, rows, scales, zeros, along, block, scales->dtype);
}
