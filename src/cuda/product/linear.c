#include "cuda/product/linear.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <math.h>
#include <string.h>

enum { X, CODES, SCALES, ZEROS };
enum { WHOLE_ROW = 1 << 30 }; /* as a block, so that kernels divide by a power of two */

static const int in_order[KILN_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};

static const kiln_operand *operand_of(const kiln_linear *linear, int index) {
    return kiln_group_input(linear->group, linear->anchor->in[index]);
}

static void describe_zeros(kiln_linear *linear) {
    if (linear->anchor->in_count <= ZEROS) return;
    const kiln_value *zeros = linear->anchor->in[ZEROS];
    double zero;
    if (kiln_value_is_uniform(zeros, &zero) && zero == rint(zero) &&
        fabs(zero) <= 1 << (linear->bits - 1))
        linear->zero = (int)zero;
    else
        linear->zeros = kiln_dtype_is_float(zeros->dtype) ? KILN_REAL_ZEROS : KILN_WHOLE_ZEROS;
}

static bool describe_packed(kiln_linear *linear) {
    const kiln_packed_attrs *attrs = &linear->anchor->attrs.packed_matmul;
    for (int i = CODES; i < (int)linear->anchor->in_count; i++)
        if (!operand_of(linear, i) || !operand_of(linear, i)->view.constant) return false;
    linear->bits = kiln_code_bits(attrs->code);
    describe_zeros(linear);
    bool is_blocked = attrs->block < linear->depth;
    if (is_blocked) linear->block = attrs->block;
    linear->factor_bytes = linear->zeros != KILN_SAME_ZERO ? 4 : is_blocked ? 2 : 0;
    return true;
}

bool kiln_linear_of(const kiln_target *target, const kiln_group *group, kiln_linear *linear) {
    const kiln_node *anchor = group->anchor;
    if (!anchor || (anchor->op != KILN_OP_MATMUL && anchor->op != KILN_OP_PACKED_MATMUL))
        return false;
    const kiln_shape *x = &anchor->in[X]->shape;
    kiln_dim depth = x->dim[x->rank - 1], filters = anchor->out[0]->shape.dim[x->rank - 1];
    *linear = (kiln_linear){group,
                            anchor,
                            anchor->in[X]->dtype,
                            kiln_shape_product(kiln_dims_of(depth), x, 0, x->rank - 1),
                            kiln_dim_usual(depth),
                            kiln_dim_usual(filters),
                            16,
                            WHOLE_ROW};
    if (linear->type != KILN_FLOAT16 &&
        (linear->type != KILN_BFLOAT16 || !kiln_target_has(target, KILN_HAS_BF16)))
        return false;
    if (anchor->op == KILN_OP_PACKED_MATMUL) return describe_packed(linear);
    kiln_product product;
    return kiln_product_of(group, &product) && product.packs_weights && linear->depth % 8 == 0;
}

bool kiln_linear_takes_fp8(const kiln_linear *linear) {
    return kiln_may_round_to_fp8(linear->anchor) && !linear->factor_bytes && !linear->zero;
}

int64_t kiln_linear_bytes(const kiln_linear *linear, int64_t terms) {
    return terms * linear->bits / 8 + kiln_ceil_div(terms, linear->block) * linear->factor_bytes;
}

kiln_walk kiln_rows_walk(const kiln_value *value, int lanes) {
    int last = value->shape.rank - 1;
    kiln_walk walk = {&value->shape};
    kiln_walk_add_range(&walk, 0, last, 1);
    kiln_walk_add_range(&walk, last, last + 1, lanes);
    return walk;
}

kiln_dim kiln_linear_pitch(const kiln_linear *linear) {
    const kiln_operand *x = operand_of(linear, X);
    int last = linear->anchor->in[X]->shape.rank - 1;
    kiln_dim pitch;
    if (!x || !kiln_view_is_aligned(x, last, 8) || !kiln_view_merges(x, in_order, last, &pitch))
        return NULL;
    if (kiln_dim_is(linear->rows, 1)) return x->value->shape.dim[last];
    return kiln_dim_lowest(pitch) > 0 ? pitch : NULL;
}

/* Weights */

static int64_t stride_of(const kiln_operand *operand, int axis) {
    return kiln_dim_is(operand->value->shape.dim[axis], 1)
               ? 0
               : kiln_dim_usual(operand->view.stride[axis]);
}

static kiln_pack pack_from(const kiln_operand *operand, kiln_dtype type) {
    return (kiln_pack){operand->view.constant, operand->value->dtype, type,
                       .from_offset = kiln_dim_usual(operand->view.offset)};
}

static void add_axis(kiln_pack *pack, int64_t size, int64_t from_stride, int64_t to_stride) {
    pack->size[pack->rank] = size;
    pack->from_stride[pack->rank] = from_stride;
    pack->to_stride[pack->rank++] = to_stride;
}

static kiln_view add_weights(kiln_kernel *kernel, int64_t bytes, const kiln_pack *packs,
                             size_t count) {
    return (kiln_view){.buffer = kiln_add_weights(kernel->out, bytes, packs, count),
                       .offset = kiln_dim_constant(kiln_program_of(kernel->out)->dims, 0)};
}

/* Codes that lie in rows already are taken as they are, and so shared with a tied embedding. */
static kiln_view pack_codes(kiln_kernel *kernel, const kiln_linear *linear) {
    const kiln_operand *codes = operand_of(linear, CODES);
    int64_t pitch = linear->depth * linear->bits / 8, bytes = pitch * linear->filters;
    if (stride_of(codes, 0) == pitch && stride_of(codes, 1) == 1 &&
        codes->view.constant->size == (size_t)bytes)
        return kiln_resident_view(kernel->out, codes, KILN_UINT8);
    kiln_pack pack = pack_from(codes, KILN_UINT8);
    add_axis(&pack, linear->filters, stride_of(codes, 0), pitch);
    add_axis(&pack, pitch, stride_of(codes, 1), 1);
    return add_weights(kernel, bytes, &pack, 1);
}

static kiln_view pack_factors(kiln_kernel *kernel, const kiln_linear *linear) {
    int64_t blocks = kiln_ceil_div(linear->depth, linear->block), each = linear->factor_bytes / 2;
    int64_t eights = linear->filters / 8, pitch = blocks * 8 * each;
    kiln_pack packs[4];
    size_t count = 0;
    for (int i = 0; i < 2 * each; i++) {
        const kiln_operand *source = operand_of(linear, SCALES + i / 2);
        bool is_rest = i % 2;
        if (is_rest ? linear->filters % 8 == 0 : !eights) continue;
        kiln_pack *pack = &packs[count++];
        *pack = pack_from(source, linear->type);
        pack->from_offset += is_rest * eights * 8 * stride_of(source, 0);
        pack->to_offset = is_rest * eights * pitch + i / 2;
        add_axis(pack, is_rest ? 1 : eights, 8 * stride_of(source, 0), pitch);
        add_axis(pack, is_rest ? linear->filters % 8 : 8, stride_of(source, 0), each);
        add_axis(pack, blocks, stride_of(source, 1), 8 * each);
    }
    return add_weights(kernel, kiln_ceil_div(linear->filters, 8) * pitch * 2, packs, count);
}

static kiln_view pack_filter_scales(kiln_kernel *kernel, const kiln_linear *linear) {
    const kiln_operand *scales = operand_of(linear, SCALES);
    kiln_pack pack = pack_from(scales, KILN_FLOAT32);
    add_axis(&pack, linear->filters, stride_of(scales, 0), 1);
    return add_weights(kernel, 4 * linear->filters, &pack, 1);
}

static const char *coding_of(const kiln_linear *linear) {
    if (linear->bits == 16) return "PLAIN_WEIGHTS";
    kiln_dtype code = linear->anchor->attrs.packed_matmul.code;
    if (code == KILN_FLOAT8_E4M3) return "E4M3_CODES";
    return code == KILN_INT4 || code == KILN_INT8 ? "SIGNED_CODES" : "UNSIGNED_CODES";
}

static kiln_linear_weights define_weights(kiln_kernel *kernel, const kiln_linear *linear,
                                          const char *prefix) {
    kiln_arena *arena = kernel->arena;
    kiln_linear_weights weights = {0};
    kiln_weight_layout rows = {.filter_stride = linear->depth, .run = 2};
    if (linear->bits == 16) {
        kiln_product product;
        kiln_product_of(linear->group, &product);
        rows = kiln_product_shared_rows(kernel->target, &product);
        weights.codes = kiln_product_pack(kernel, &product, &rows);
    } else {
        weights.codes = pack_codes(kernel, linear);
        weights.factors =
            (linear->factor_bytes ? pack_factors : pack_filter_scales)(kernel, linear);
        kiln_define_pointer(
            kernel,
            kiln_format(arena, "%s%s", prefix, linear->factor_bytes ? "FACTORS" : "FILTER_SCALES"),
            &weights.factors, linear->factor_bytes ? linear->type : KILN_FLOAT32);
    }
    KILN_ASSERT(rows.filter_stride == linear->depth);
    kiln_define_pointer(kernel, kiln_format(arena, "%sWEIGHTS", prefix), &weights.codes,
                        KILN_UINT8);
    kiln_define(kernel, kiln_format(arena, "%sWEIGHT_RUN", prefix), rows.run);
    return weights;
}

kiln_linear_weights kiln_linear_define(kiln_kernel *kernel, const kiln_linear *linear) {
    const kiln_constant_macro macros[] = {{"DEPTH", linear->depth},
                                          {"FILTERS", linear->filters},
                                          {"CODE_BITS", linear->bits},
                                          {"BLOCK", linear->block},
                                          {"BLOCK_FACTORS", linear->factor_bytes != 0},
                                          {"ZEROS", linear->zeros},
                                          {"ZERO", linear->zero}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(linear->type));
    kiln_define_text(kernel, "CODING", coding_of(linear));
    kiln_define_size(kernel, "ROWS", linear->rows);
    return define_weights(kernel, linear, "");
}

bool kiln_linears_are_alike(const kiln_linear *a, const kiln_linear *b) {
    return a->depth == b->depth && a->filters == b->filters && a->bits == b->bits &&
           a->block == b->block && a->zeros == b->zeros && a->zero == b->zero &&
           !strcmp(coding_of(a), coding_of(b));
}

kiln_linear_weights kiln_linear_define_sibling(kiln_kernel *kernel, const kiln_linear *sibling) {
    return define_weights(kernel, sibling, "SIBLING_");
}

/* Tiles */

void kiln_define_byte_map(kiln_kernel *kernel, const char *name, const kiln_byte_rows *rows,
                          int width, int height) {
    kiln_dim length = kiln_dim_constant(kiln_dims_of(rows->count), rows->length);
    kiln_define_map(kernel, name, rows->address,
                    &(kiln_tensor_map){KILN_UINT8, .rank = 2, .swizzle_bytes = width,
                                       .size = {length, rows->count},
                                       .stride_bytes = {NULL, rows->pitch ? rows->pitch : length},
                                       .box = {width, height}, .element_stride = {1, 1}});
}

void kiln_linear_define_maps(kiln_kernel *kernel, const char *prefix, const kiln_linear *linear,
                             const kiln_linear_weights *weights, int terms, int filters) {
    kiln_dims *dims = kiln_dims_of(linear->rows);
    kiln_byte_rows codes = {{weights->codes.buffer, weights->codes.offset},
                            kiln_dim_constant(dims, linear->filters),
                            linear->depth * linear->bits / 8};
    kiln_define_byte_map(kernel, kiln_format(kernel->arena, "%sCODE_MAP", prefix), &codes,
                         terms * linear->bits / 8, filters);
    if (!linear->factor_bytes) return;
    int each = 4 * linear->factor_bytes; /* elements, for a block of eight filters */
    kiln_dim length = kiln_dim_constant(dims, kiln_ceil_div(linear->depth, linear->block) * each);
    kiln_define_map(
        kernel, kiln_format(kernel->arena, "%sFACTOR_MAP", prefix),
        (kiln_address){weights->factors.buffer, weights->factors.offset},
        &(kiln_tensor_map){
            linear->type, .rank = 2,
            .size = {length, kiln_dim_constant(dims, kiln_ceil_div(linear->filters, 8))},
            .stride_bytes = {NULL, kiln_dim_times(length, 2)},
            .box = {(int)kiln_ceil_div(terms, linear->block) * each, filters / 8},
            .element_stride = {1, 1}});
}

int kiln_packed_stage_bytes(const kiln_linear *linear, int tile_rows, int tile_filters) {
    return (int)kiln_round_up(2 * KILN_PACKED_STEP * tile_rows +
                                  tile_filters * kiln_linear_bytes(linear, KILN_PACKED_STEP),
                              1024);
}

int kiln_packed_sums_bytes(int tile_rows, int tile_filters) {
    return 4 * tile_rows * (tile_filters + 4);
}

kiln_dim kiln_packed_tiles(const kiln_linear *linear, int tile_rows, int tile_filters) {
    return kiln_dim_times(kiln_dim_ceil_div(linear->rows, tile_rows),
                          kiln_ceil_div(linear->filters, tile_filters));
}
