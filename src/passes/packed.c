/* Keeps weights in 4 or 8 bits where a model dequantises them for a matmul, or for a look-up of
 * rows. The terms of each sum are the same, but for the rounding of the weights to floats. */
#include "base/dtype.h"
#include "base/map.h"
#include "base/numbers.h"
#include "graph/packed_weights.h"
#include "graph/tables.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/quantized.h"

enum {
    FEWEST_WEIGHTS = 4096, /* fewer are faster as floats, and no burden */
    DEEPEST_VIEW = 8,
    MANY_ROWS = 32
};

/* Where a value's elements lie in the result of a dequantize, which is row-major. */
typedef struct {
    const kiln_node *dequantize;
    int64_t stride[KILN_MAX_RANK];
} origin_view;

static int64_t size_at(const kiln_value *x, int axis) { return kiln_dim_usual(x->shape.dim[axis]); }

static void set_row_major(const kiln_value *x, int64_t *stride) {
    for (int64_t axis = x->shape.rank - 1, count = 1; axis >= 0; count *= size_at(x, (int)axis--))
        stride[axis] = count;
}

/* A reshape can be followed if its operand is row-major, or if it only adds and drops axes of 1. */
static bool follow_reshape(const kiln_node *node, const int64_t *from, int64_t *stride) {
    const kiln_value *x = node->in[0], *y = node->out[0];
    int64_t dense[KILN_MAX_RANK];
    set_row_major(x, dense);
    set_row_major(y, stride);
    bool is_dense = true;
    for (int axis = 0; axis < x->shape.rank; axis++)
        is_dense &= size_at(x, axis) == 1 || from[axis] == dense[axis];
    for (int axis = 0, old = 0; !is_dense && axis < y->shape.rank; axis++) {
        if (size_at(y, axis) == 1) continue;
        while (size_at(x, old) == 1) old++;
        if (size_at(x, old) != size_at(y, axis)) return false;
        stride[axis] = from[old++];
    }
    return true;
}

static bool trace(const kiln_value *x, origin_view *view, int depth) {
    const kiln_node *node = x->producer;
    if (!node || !depth || !kiln_shape_is_constant(&x->shape) || !kiln_usual_count(&x->shape) ||
        !kiln_is_real(x->dtype) || x->dtype == KILN_FLOAT64)
        return false;
    if (node->op == KILN_OP_DEQUANTIZE) {
        view->dequantize = node;
        set_row_major(x, view->stride);
        return node->in[0]->constant && node->in[1]->constant && node->in[2]->constant &&
               kiln_same_shape(node->in[0], x);
    }
    origin_view from = {0};
    if (node->in_count != 1 || !trace(node->in[0], &from, depth - 1)) return false;
    *view = from;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (node->op == KILN_OP_TRANSPOSE)
            view->stride[axis] = from.stride[node->attrs.transpose.from[axis]];
        if (node->op == KILN_OP_SLICE &&
            (!kiln_dim_is(node->attrs.slice.start[axis], 0) || node->attrs.slice.step[axis] != 1))
            return false;
    }
    if (node->op == KILN_OP_RESHAPE) return follow_reshape(node, from.stride, view->stride);
    return node->op == KILN_OP_TRANSPOSE || node->op == KILN_OP_SLICE || node->op == KILN_OP_CAST;
}

/* How many codes along a row share the dequantize's operand, or 1 if that is not plain. */
static int64_t shared_run(const kiln_node *dequantize, const kiln_value *factor,
                          const kiln_code_matrix *m) {
    const kiln_value *q = dequantize->in[0];
    int64_t stride[KILN_MAX_RANK], run = 1;
    if (kiln_value_is_uniform(factor, NULL)) return m->depth;
    set_row_major(q, stride);
    for (int axis = q->shape.rank - 1; axis >= 0; axis--)
        if (stride[axis] == m->depth_stride * run && size_at(factor, axis) == 1)
            run *= size_at(q, axis);
    int64_t span = run * m->depth_stride;
    bool rows_begin_runs = m->filters * m->filter_stride <= m->depth_stride ||
                           m->filter_stride % span == 0 ||
                           (span % m->filter_stride == 0 && m->depth_stride == 1);
    return rows_begin_runs ? kiln_min(run, m->depth) : 1;
}

/* The longest block that runs of both lengths are made of; 0 for whole rows. */
static int64_t common_block(int64_t first, int64_t second, int64_t depth) {
    int64_t lengths = (first < depth ? first : 0) | (second < depth ? second : 0);
    return lengths & -lengths;
}

/* A dequantize's scales or zero points, with one for each block of each filter. */
static kiln_value *factors_of(kiln_builder *b, const kiln_node *dequantize, kiln_value *factor,
                              const kiln_code_matrix *m, int64_t block, int64_t blocks) {
    const kiln_value *q = dequantize->in[0];
    size_t width = kiln_dtype_size(factor->dtype);
    bool is_uniform = kiln_value_is_uniform(factor, NULL);
    int64_t sizes[] = {is_uniform ? 1 : m->filters, is_uniform ? 1 : blocks};
    int64_t stride[KILN_MAX_RANK], own[KILN_MAX_RANK];
    set_row_major(q, stride);
    set_row_major(factor, own);
    for (int axis = 0; axis < q->shape.rank; axis++) own[axis] *= size_at(factor, axis) > 1;
    kiln_blob *blob = kiln_blob_create(b->graph, (size_t)(sizes[0] * sizes[1]) * width);
    char *to = (char *)blob->data;
    for (int64_t filter = 0; filter < sizes[0]; filter++)
        for (int64_t i = 0; i < sizes[1]; i++, to += width) {
            int64_t term = kiln_min(i * block, m->depth - 1), at = 0;
            int64_t place = filter * m->filter_stride + term * m->depth_stride;
            for (int axis = 0; axis < q->shape.rank; place %= stride[axis++])
                at += place / stride[axis] * own[axis];
            memcpy(to, (const char *)factor->constant->data + (size_t)at * width, width);
        }
    return kiln_constant_over(b->graph,
                              &(kiln_type){factor->dtype, kiln_shape_of_ints(b, 2, sizes)}, blob);
}

/* A dequantize holds its scales in FP32, whatever the model's were. */
static kiln_value *narrowed(kiln_builder *b, kiln_value *scales, kiln_dtype dtype) {
    kiln_value *narrow = kiln_cast(b, scales, dtype), *again = kiln_cast(b, narrow, scales->dtype);
    return again->constant &&
                   !memcmp(again->constant->data, scales->constant->data, scales->constant->size)
               ? narrow
               : scales;
}

static kiln_packed_weights pack(kiln_builder *b, const kiln_node *dequantize,
                                const kiln_code_matrix *m, int64_t block) {
    kiln_dtype code = dequantize->in[0]->dtype;
    int64_t depth = kiln_round_up(m->depth, kiln_max(block, KILN_PACKED_DEPTH_UNIT));
    if (!block) block = depth;
    kiln_packed_weights w = {{code, block}};
    w.codes = kiln_pack_codes(b, m, kiln_code_bits(code), NULL, depth);
    w.scales = narrowed(b, factors_of(b, dequantize, dequantize->in[1], m, block, depth / block),
                        dequantize->out[0]->dtype);
    if (kiln_is_number(dequantize->in[2], 0)) return w;
    w.zeros = factors_of(b, dequantize, dequantize->in[2], m, block, depth / block);
    if (kiln_dtype_is_float(code)) w.zeros = kiln_cast(b, w.zeros, KILN_FLOAT16);
    if (kiln_code_bits(code) == 4)
        w.zeros = kiln_cast(b, w.zeros, code == KILN_INT4 ? KILN_INT8 : KILN_UINT8);
    return w;
}

typedef struct {
    kiln_arena *arena;
    kiln_map packed; /* so that a table that is both looked up and multiplied by is held once */
} packer;

/* The matrix along two of the value's axes, packed; NULL if it cannot or should not be. */
static const kiln_packed_weights *packed_form(packer *p, kiln_builder *b, const kiln_value *x,
                                              int filter_axis, int depth_axis, bool only_blocked) {
    origin_view view = {0};
    if (!trace(x, &view, DEEPEST_VIEW)) return NULL;
    const kiln_node *dequantize = view.dequantize;
    kiln_dtype code = dequantize->in[0]->dtype;
    kiln_code_matrix m = {dequantize->in[0]->constant, 8,
                          size_at(x, filter_axis),     size_at(x, depth_axis),
                          view.stride[filter_axis],    view.stride[depth_axis]};
    if (kiln_dtype_size(code) != 1 || (kiln_dtype_is_float(code) && code != KILN_FLOAT8_E4M3) ||
        m.filters * m.depth != kiln_usual_count(&x->shape) ||
        m.filters * m.depth < FEWEST_WEIGHTS || m.depth < KILN_LEAST_PACKED_BLOCK)
        return NULL;
    int64_t block = common_block(shared_run(dequantize, dequantize->in[1], &m),
                                 shared_run(dequantize, dequantize->in[2], &m), m.depth);
    if (block ? block < KILN_LEAST_PACKED_BLOCK : only_blocked) return NULL;
    int64_t key[] = {(intptr_t)m.blob,
                     (intptr_t)dequantize->in[1]->constant,
                     (intptr_t)dequantize->in[2]->constant,
                     m.filters,
                     m.depth,
                     m.filter_stride,
                     m.depth_stride,
                     block};
    void **slot = kiln_map_slot(&p->packed, key, sizeof key);
    if (!*slot) {
        kiln_packed_weights weights = pack(b, dequantize, &m, block);
        *slot = kiln_copy(p->arena, &weights, 1, sizeof weights);
    }
    return *slot;
}

/* Such an operand makes an 8-bit product with weights that have one scale for each filter. */
static bool is_quantized(const kiln_value *x) {
    while (x->producer && kiln_picked_operands(x->producer)) x = x->producer->in[0];
    return kiln_made_by(x, KILN_OP_DEQUANTIZE);
}

static kiln_value *look_up(kiln_builder *b, const kiln_packed_weights *table, kiln_value *indices,
                           const kiln_value *result) {
    kiln_value *rows = kiln_reshape(b, indices, &(kiln_shape){1, {kiln_element_count(b, indices)}});
    rows = kiln_expand_weights(b, table, rows, result->dtype);
    rows = kiln_slice(b, rows, 1, kiln_size(b, 0), result->shape.dim[result->shape.rank - 1], 1);
    return kiln_reshape(b, rows, &result->shape);
}

static bool read_packed(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                        kiln_value **out) {
    const kiln_packed_weights *w = NULL;
    if (node->op == KILN_OP_MATMUL) {
        int last = in[1]->shape.rank - 1;
        if ((w = packed_form(user, b, in[1], last, last - 1, is_quantized(in[0]))))
            out[0] = kiln_packed_matmul(b, in[0], w);
    } else if (node->op == KILN_OP_GATHER && !node->attrs.gather.axis && in[0]->shape.rank == 2) {
        if ((w = packed_form(user, b, in[0], 0, 1, false)))
            out[0] = look_up(b, w, in[1], node->out[0]);
    }
    return w;
}

void kiln_keep_weights_packed(kiln_graph *graph) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_graph_rewrite(graph, read_packed, &(packer){arena, {.arena = arena}});
    kiln_arena_destroy(arena);
}

static bool expand(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                   kiln_value **out) {
    (void)user;
    if (node->op != KILN_OP_PACKED_MATMUL || in[0]->dtype != KILN_FLOAT32 || !in[1]->constant)
        return false;
    const kiln_shape *x = &in[0]->shape;
    if (kiln_dim_lowest(kiln_shape_product(b->graph->dims, x, 0, x->rank - 1)) < MANY_ROWS)
        return false;
    b->graph->fold_limit = FEWEST_WEIGHTS / 16; /* or the plan would hold them expanded */
    kiln_packed_weights w = {node->attrs.packed_matmul, in[1], in[2],
                             node->in_count > 3 ? in[3] : NULL};
    kiln_value *weights = kiln_expand_weights(b, &w, NULL, KILN_FLOAT32);
    out[0] = kiln_matmul(b, in[0], kiln_swap_axes(b, weights, 0, 1));
    return true;
}

void kiln_expand_for_many_rows(kiln_graph *graph) { kiln_graph_rewrite(graph, expand, NULL); }
