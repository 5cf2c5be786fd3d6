/* The tactic for packed products, and for large matrices of 16 bits that few rows may meet. */
#include "cpu/packed.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/product.h"
#include "schedule/view.h"

enum { X, CODES, SCALES, ZEROS };
enum {
    LARGE_WEIGHTS = 1 << 16,
    FEW_ROWS = 32,
    SQUEEZED_TERMS = 16,
    /* From here on, a matrix unit repays expanding the weights to BF16. */
    MATRIX_UNIT_ROWS = 31
};

static kiln_dim rows_of(const kiln_node *anchor) {
    const kiln_shape *x = &anchor->in[X]->shape;
    return kiln_shape_product(kiln_dims_of(x->dim[0]), x, 0, x->rank - 1);
}

static bool rounds_input(const kiln_node *anchor) {
    return anchor->op == KILN_OP_PACKED_MATMUL && anchor->attrs.packed_matmul.rounds_input;
}

static int64_t last_size(const kiln_value *value) {
    return kiln_dim_usual(value->shape.dim[value->shape.rank - 1]);
}

static int64_t stride_of(const kiln_operand *operand, int axis) {
    return kiln_dim_is(operand->value->shape.dim[axis], 1)
               ? 0
               : kiln_dim_usual(operand->view.stride[axis]);
}

static kiln_coding coding_of(kiln_dtype code) {
    switch (code) {
    case KILN_FLOAT8_E4M3: return KILN_E4M3_CODES;
    case KILN_FLOAT16: return KILN_HALF_CODES;
    case KILN_BFLOAT16: return KILN_BFLOAT_CODES;
    default: return kiln_code_bits(code) == 4 ? KILN_NIBBLE_CODES : KILN_BYTE_CODES;
    }
}

/* FP16 holds any integer of 8 bits. */
static kiln_dtype factor_type(const kiln_value *factor) {
    if (kiln_dtype_size(factor->dtype) == 1) return KILN_FLOAT16;
    return factor->dtype == KILN_FLOAT64 ? KILN_FLOAT32 : factor->dtype;
}

/* Factors in FP32 are up to a third of the bytes, and far finer than a rounded input. */
static void narrow_factors(const kiln_group *group, kiln_panel_format *f) {
    if (f->scale_type == KILN_FLOAT32) f->scale_type = KILN_BFLOAT16;
    const kiln_value *zeros = f->zero_type == KILN_FLOAT32 ? group->anchor->in[ZEROS] : NULL;
    if (zeros && zeros->constant &&
        kiln_largest_magnitude(zeros) <= kiln_dtype_highest(KILN_FLOAT16))
        f->zero_type = KILN_FLOAT16;
}

static void set_code_bits(kiln_panel_format *f, int64_t width, int bits) {
    f->block_bytes = f->codes_at + width * f->block * bits / 8;
    f->panel_bytes = f->depth / f->block * f->block_bytes;
}

static kiln_panel_format format_of(const kiln_group *group, int64_t width) {
    const kiln_node *anchor = group->anchor;
    kiln_dtype code = kiln_cpu_operand(group, CODES)->value->dtype;
    kiln_panel_format f = {.depth = last_size(anchor->in[X])};
    int bits = 16;
    f.block = f.depth;
    if (anchor->op == KILN_OP_PACKED_MATMUL) {
        code = anchor->attrs.packed_matmul.code;
        bits = kiln_code_bits(code);
        f.block = anchor->attrs.packed_matmul.block;
        f.scale_type = factor_type(anchor->in[SCALES]);
        double zero = 0;
        if (anchor->in_count > ZEROS && !kiln_value_is_uniform(anchor->in[ZEROS], &zero))
            f.zero_type = factor_type(anchor->in[ZEROS]);
        f.zero = (float)zero;
        if (rounds_input(anchor) && f.block < f.depth) narrow_factors(group, &f);
    }
    f.coding = coding_of(code);
    f.is_signed = code == KILN_INT4 || code == KILN_INT8;
    f.step = kiln_min(f.block, KILN_LONGEST_STEP);
    f.zeros_at = width * (int64_t)kiln_dtype_size(f.scale_type);
    f.codes_at = f.zeros_at + width * (int64_t)kiln_dtype_size(f.zero_type);
    set_code_bits(&f, width, bits);
    return f;
}

/* Packing */

typedef struct {
    int64_t filters, width, panel_bytes;
    size_t count;
    kiln_pack packs[6];
} packing;

static void add_axis(kiln_pack *pack, int64_t size, int64_t from_stride, int64_t to_stride) {
    pack->size[pack->rank] = size;
    pack->from_stride[pack->rank] = from_stride;
    pack->to_stride[pack->rank++] = to_stride;
}

/* Repeats one filter's copy over the whole panels, and then over what is left. */
static void add_filters(packing *k, const kiln_pack *one, int64_t from_stride, int64_t to_stride) {
    int64_t whole = k->filters / k->width, rest = k->filters % k->width;
    int64_t panel = k->panel_bytes / (int64_t)kiln_dtype_size(one->to_type);
    for (int is_rest = !whole; is_rest <= (rest > 0); is_rest++) {
        kiln_pack *pack = &k->packs[k->count++];
        *pack = *one;
        pack->from_offset += is_rest * whole * k->width * from_stride;
        pack->to_offset += is_rest * whole * panel;
        add_axis(pack, is_rest ? 1 : whole, k->width * from_stride, panel);
        add_axis(pack, is_rest ? rest : k->width, from_stride, to_stride);
    }
}

static kiln_pack pack_from(const kiln_operand *operand, kiln_dtype dtype, int64_t at) {
    return (kiln_pack){operand->view.constant, operand->value->dtype, dtype,
                       .from_offset = kiln_dim_usual(operand->view.offset),
                       .to_offset = at / (int64_t)kiln_dtype_size(dtype)};
}

static void add_factors(packing *k, const kiln_panel_format *f, const kiln_operand *factors,
                        kiln_dtype dtype, int64_t at) {
    kiln_pack pack = pack_from(factors, dtype, at);
    add_axis(&pack, f->depth / f->block, stride_of(factors, 1),
             f->block_bytes / (int64_t)kiln_dtype_size(dtype));
    add_filters(k, &pack, stride_of(factors, 0), 1);
}

/* Rows that lie in whole words are copied a word at a time. */
static void add_codes(packing *k, const kiln_panel_format *f, const kiln_operand *codes,
                      int filter_axis, int depth_axis) {
    kiln_pack pack = pack_from(codes, codes->value->dtype, f->codes_at);
    int64_t size = (int64_t)kiln_dtype_size(pack.to_type);
    int64_t parts = f->coding == KILN_HALF_CODES ? 1 : 4 / size;
    int64_t across = stride_of(codes, filter_axis), down = stride_of(codes, depth_axis);
    if (parts > 1 && down == 1 && across % parts == 0 && pack.from_offset % parts == 0) {
        pack.from_type = pack.to_type = KILN_UINT32;
        pack.from_offset /= parts, pack.to_offset /= parts, across /= parts;
        size = 4, parts = 1;
    }
    if (f->coding == KILN_SIX_BIT_CODES) {
        pack.squeezed_stride = k->width;
        add_axis(&pack, f->depth / f->block, f->block / 4, f->block_bytes / size);
        add_axis(&pack, f->block / SQUEEZED_TERMS, 4, 3 * k->width);
        add_filters(k, &pack, across, 1);
        return;
    }
    int64_t words = (f->block_bytes - f->codes_at) / (k->width * parts * size);
    add_axis(&pack, f->depth / f->block, words * parts * down, f->block_bytes / size);
    add_axis(&pack, words, parts * down, k->width * parts);
    add_axis(&pack, parts, down, 1);
    add_filters(k, &pack, across, parts);
}

static kiln_address pack_weights(kiln_cpu_maker *m, const kiln_packed_product *p) {
    const kiln_panel_format *f = &p->format;
    const kiln_operand *codes = kiln_cpu_operand(m->group, CODES);
    int last = codes->value->shape.rank - 1;
    packing k = {p->columns, p->width, f->panel_bytes};
    if (f->scale_type) {
        add_codes(&k, f, codes, 0, 1);
        add_factors(&k, f, kiln_cpu_operand(m->group, SCALES), f->scale_type, 0);
    } else {
        add_codes(&k, f, codes, last, last - 1);
    }
    if (f->zero_type)
        add_factors(&k, f, kiln_cpu_operand(m->group, ZEROS), f->zero_type, f->zeros_at);
    int64_t bytes = kiln_ceil_div(p->columns, p->width) * f->panel_bytes;
    return (kiln_address){kiln_add_weights(m->out, bytes, k.packs, k.count),
                          kiln_cpu_constant(m->out, 0)};
}

/* The launch */

/* GGUF's types of five and six bits arrive as bytes. Others are told apart in their first row. */
static bool fits_six_bits(const kiln_blob *codes, bool is_signed) {
    enum { PIECE = 4096 };
    const uint8_t *bytes = codes->data, lift = is_signed ? 32 : 0;
    uint8_t seen = 0;
    size_t at = 0;
    for (; at + PIECE <= codes->size && seen < 64; at += PIECE)
        for (size_t i = 0; i < PIECE; i++) seen |= (uint8_t)(bytes[at + i] + lift);
    for (; at < codes->size && seen < 64; at++) seen |= (uint8_t)(bytes[at] + lift);
    kiln_blob_release_pages(codes);
    return seen < 64;
}

/* Decoding goes at the speed of memory, so it gains the quarter that is saved. */
static void squeeze_six_bits(const kiln_operand *codes, kiln_packed_product *p) {
    kiln_panel_format *f = &p->format;
    bool lies_in_words = stride_of(codes, 1) == 1 && stride_of(codes, 0) % 4 == 0 &&
                         kiln_dim_usual(codes->view.offset) % 4 == 0;
    if (f->coding != KILN_BYTE_CODES || f->block % SQUEEZED_TERMS || !lies_in_words ||
        !fits_six_bits(codes->view.constant, f->is_signed))
        return;
    f->coding = KILN_SIX_BIT_CODES;
    set_code_bits(f, p->width, 6);
}

/* BF16 is nearer than 8 bits, so whatever allows those allows it. */
static void choose_kernels(const kiln_isa *isa, const kiln_node *anchor, kiln_packed_product *p) {
    bool in_bytes =
        rounds_input(anchor) && isa->packed_bytes && p->format.coding <= KILN_BYTE_CODES;
    p->direct = in_bytes ? isa->packed_bytes : isa->packed_floats;
    p->most_direct = in_bytes ? INT32_MAX : 2 * p->direct->most_rows;
    p->tiles = isa->float_tiles;
    if (isa->matrix && rounds_input(anchor)) {
        p->matrix = isa->matrix;
        p->run_chain = isa->run_chain;
        p->narrow = isa->conversion->cast(KILN_BFLOAT16, KILN_FLOAT32);
        p->most_direct = in_bytes ? MATRIX_UNIT_ROWS : p->direct->most_rows;
    }
}

static kiln_view input_rows(kiln_cpu_maker *m, kiln_dim *pitch) {
    const kiln_value *x = m->group->anchor->in[X];
    int rank = x->shape.rank, order[KILN_MAX_RANK];
    kiln_cpu_order_ending(rank, rank - 1, order);
    const kiln_operand *given = kiln_group_input(m->group, x);
    if (given && x->dtype == KILN_FLOAT32 && kiln_cpu_is_unit(&x->shape, &given->view, rank - 1) &&
        kiln_view_merges(given, order, rank - 1, pitch))
        return kiln_resident_view(m->out, given, KILN_FLOAT32);
    *pitch = x->shape.dim[rank - 1];
    return kiln_term_resident(m, x, KILN_FLOAT32, NULL, rank);
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    (void)offer;
    const kiln_node *anchor = m->group->anchor;
    kiln_dim pitch;
    kiln_view x = input_rows(m, &pitch);
    kiln_cpu_launch launch;
    kiln_packed_product *p = kiln_packed_product_begin(m, &launch);
    p->format = format_of(m->group, p->width);
    p->columns = last_size(anchor->out[0]);
    choose_kernels(m->isa, anchor, p);
    if (p->direct == m->isa->packed_bytes) squeeze_six_bits(kiln_cpu_operand(m->group, CODES), p);
    kiln_cpu_set_address(&launch, &p->weights, pack_weights(m, p));
    kiln_cpu_set_address(&launch, &p->x, kiln_cpu_view_address(&x, KILN_FLOAT32));
    kiln_cpu_set_size(&launch, &p->x_pitch, pitch);
    kiln_packed_product_finish(&launch, p, rows_of(anchor));
}

/* Few rows go at the speed of memory, where half the bytes are twice as fast. */
static bool suits_narrow_matrix(const kiln_group *group) {
    const kiln_value *w = kiln_cpu_operand(group, CODES)->value;
    int64_t depth = kiln_dim_usual(w->shape.dim[w->shape.rank - 2]);
    for (int axis = 0; axis < w->shape.rank - 2; axis++)
        if (!kiln_dim_is(w->shape.dim[axis], 1)) return false;
    return (w->dtype == KILN_FLOAT16 || w->dtype == KILN_BFLOAT16) &&
           kiln_shape_is_constant(&w->shape) &&
           kiln_dim_is(group->anchor->in[X]->shape.dim[w->shape.rank - 1], depth) &&
           depth % KILN_LONGEST_STEP == 0 && depth * last_size(w) >= LARGE_WEIGHTS &&
           kiln_dim_lowest(rows_of(group->anchor)) <= FEW_ROWS;
}

void kiln_cpu_offer_packed(kiln_cpu_survey *survey) {
    const kiln_node *anchor = survey->group->anchor;
    if (!anchor || (anchor->op != KILN_OP_PACKED_MATMUL && anchor->op != KILN_OP_MATMUL) ||
        !kiln_cpu_fits_float(anchor->in[X]->dtype) || !last_size(anchor->out[0]))
        return;
    for (int i = CODES; i < (int)anchor->in_count; i++) {
        const kiln_operand *operand = kiln_cpu_operand(survey->group, i);
        if (!operand || !operand->view.constant) return;
    }
    /* A matrix unit reads BF16 weights at the speed of memory, however few the rows. */
    bool suits_matrix_unit = survey->isa->matrix && anchor->in[X]->dtype == KILN_BFLOAT16;
    if (anchor->op == KILN_OP_MATMUL && (suits_matrix_unit || !suits_narrow_matrix(survey->group)))
        return;
    double cycles = kiln_cpu_product_cycles(
        survey->isa, survey->isa->float_tiles, KILN_PANEL_VECTORS,
        kiln_cpu_size_of(survey, rows_of(anchor)), (double)last_size(anchor->in[X]),
        (double)last_size(anchor->out[0]));
    kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_PACKED,
                                                rounds_input(anchor) ? cycles / 3 : cycles, make});
}
