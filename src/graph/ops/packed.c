/* A product with weights of 4 or 8 bits, which stay packed. */
#include "graph/ops/elements.h"

#include <inttypes.h>

static void demand_by_block(kiln_builder *b, kiln_node *node, size_t index,
                            const kiln_shape *shape) {
    kiln_demand_rank(b, node->in[index], 2, "each of the scales and the zero points");
    node->in[index] = kiln_align(b, node->in[index], shape);
}

static void infer(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_value **in = node->in;
    kiln_dtype code = node->attrs.packed_matmul.code;
    int64_t block = node->attrs.packed_matmul.block;
    kiln_demand_float(b, in[0], "a packed product");
    kiln_demand_dtype(b, in[1], KILN_UINT8, "the packed weights");
    kiln_demand_rank(b, in[1], 2, "the packed weights");
    kiln_demand_float(b, in[2], "a scale");
    KILN_DEMAND(b,
                code == KILN_UINT4 || code == KILN_INT4 || code == KILN_UINT8 ||
                    code == KILN_INT8 || code == KILN_FLOAT8_E4M3,
                "weights cannot be packed as this type");
    KILN_DEMAND(b, in[0]->shape.rank && kiln_shape_is_constant(&in[1]->shape),
                "a packed product needs a vector or more, and weights of a fixed shape");
    int64_t depth = kiln_dim_usual(in[1]->shape.dim[1]) * 8 / kiln_code_bits(code);
    bool is_power = block >= 16 && !(block & (block - 1));
    KILN_DEMAND(
        b, depth > 0 && depth % 32 == 0 && (block == depth || (is_power && depth % block == 0)),
        "rows of %" PRId64 " weights cannot be packed in blocks of %" PRId64, depth, block);

    int last = in[0]->shape.rank - 1;
    out->shape.dim[last] = kiln_size(b, depth);
    in[0] = kiln_conform(b, in[0], &out->shape, "the inner sizes must be equal");
    out->shape.dim[last] = in[1]->shape.dim[0];
    kiln_shape blocks = {2, {in[1]->shape.dim[0], kiln_size(b, depth / block)}};
    demand_by_block(b, node, 2, &blocks);
    if (node->in_count < 4) return;
    kiln_dtype zero = in[3]->dtype;
    KILN_DEMAND(b, kiln_dtype_is_float(zero) || (kiln_dtype_size(zero) == 1 && zero != KILN_BOOL),
                "zero points cannot be %s", kiln_dtype_name(zero));
    demand_by_block(b, node, 3, &blocks);
}

static double code_at(kiln_dtype code, const uint8_t *row, int64_t k) {
    if (kiln_code_bits(code) == 8) return kiln_load_float(code, row, k);
    int nibble = row[k / 2] >> (k % 2 * 4) & 15;
    return code == KILN_INT4 ? (nibble ^ 8) - 8 : nibble;
}

static double of_block(const kiln_tensor *tensor, int64_t filter, int64_t block) {
    kiln_strided view = kiln_strided_of(tensor);
    return kiln_load_float(tensor->dtype, tensor->data,
                           filter * view.stride[0] + block * view.stride[1]);
}

static void evaluate(const kiln_evaluation *e) {
    const kiln_packed_attrs *attrs = &e->attrs->packed_matmul;
    int64_t depth = e->in->shape[e->in->rank - 1], filters = e->in[1].shape[0],
            rows = kiln_tensor_span(e->in, 0, e->in->rank - 1);
    const kiln_number *x = kiln_numbers_load(e->arena, e->in);
    double *weights = KILN_NEW(e->arena, double, depth);
    for (int64_t n = 0; n < filters; n++) {
        const uint8_t *codes = (const uint8_t *)e->in[1].data + n * e->in[1].shape[1];
        for (int64_t block = 0; block < depth / attrs->block; block++) {
            double scale = of_block(&e->in[2], n, block),
                   zero = e->in_count > 3 ? of_block(&e->in[3], n, block) : 0;
            for (int64_t k = block * attrs->block; k < (block + 1) * attrs->block; k++)
                weights[k] = (code_at(attrs->code, codes, k) - zero) * scale;
        }
        for (int64_t row = 0; row < rows; row++) {
            double sum = 0;
            for (int64_t k = 0; k < depth; k++) sum += x[row * depth + k].real * weights[k];
            kiln_number_store(e->out, row * filters + n, (kiln_number){.real = sum});
        }
    }
}

static int64_t cost(const kiln_node *node) {
    return kiln_dim_usual(node->in[0]->shape.dim[node->in[0]->shape.rank - 1]);
}

const kiln_primitive kiln_primitive_packed_matmul = {
    3,
    4,
    1,
    KILN_FIELDS(KILN_FIELD("code", packed_matmul.code, DTYPE, SINGLE),
                KILN_FIELD("block", packed_matmul.block, INT64, SINGLE),
                KILN_FIELD("rounds_input", packed_matmul.rounds_input, BOOL, SINGLE)),
    infer,
    evaluate,
    NULL,
    cost};
