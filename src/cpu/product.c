/* The tactics for matmul and convolution, and how their operands map onto a kiln_cpu_product. */
#include "cpu/product.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/matrix.h"
#include "cpu/panels.h"

#include <math.h>

enum {
    DIRECT,
    STAGED, /* a convolution's input is copied, padded, so that a line of taps is one segment */
    SWAPPED /* a matmul is computed transposed, so that its left operand is the one in panels */
};
enum { WORD_BYTES = 4, FEW_CHANNELS = 16, SHORT_PITCH = 256 };

/* The operand that goes into panels, and the other. */
typedef struct {
    const kiln_value *a;
    const kiln_operand *b;
    int row_axis, column_axis; /* of a matmul */
} roles;

static roles roles_of(const kiln_group *group, int variant) {
    int rank = group->anchor->out[0]->shape.rank, swapped = variant == SWAPPED;
    return (roles){group->anchor->in[swapped], kiln_cpu_operand(group, !swapped),
                   rank - 2 + swapped, rank - 1 - swapped};
}

/* NULL if no tiles take these operands. */
static const kiln_tile_kernels *tiles_for(const kiln_isa *isa, const kiln_group *group, int variant,
                                          const kiln_panel_source *source) {
    const kiln_narrow_tiles *narrow = &isa->in_vectors;
    const kiln_operand *left = kiln_cpu_operand(group, 0), *right = kiln_cpu_operand(group, 1);
    kiln_dtype dtype = group->anchor->in[0]->dtype;
    if (dtype == KILN_INT8 || dtype == KILN_UINT8) {
        if (variant == SWAPPED || !source->view.constant || source->dtype != KILN_INT8) return NULL;
        return dtype == KILN_INT8 ? narrow->int8 : narrow->uint8;
    }
    if (!kiln_cpu_fits_float(dtype)) return NULL;
    bool has_bfloats = left->value->dtype == KILN_BFLOAT16 &&
                       right->value->dtype == KILN_BFLOAT16 && source->view.constant &&
                       kiln_dim_is_multiple_of(source->depth.size, 2);
    if (has_bfloats && narrow->bfloat) return narrow->bfloat;
    return isa->float_tiles;
}

static int64_t parts_of(const kiln_tile_kernels *tiles) {
    return WORD_BYTES / (int64_t)kiln_dtype_size(tiles->a_type);
}

/* What either kind of anchor is made from. */
typedef struct {
    kiln_cpu_maker *m;
    const kiln_tile_kernels *tiles;
    kiln_panel_source source;
    kiln_panels panels;
    kiln_dim b_pitch;
    int64_t width;
} making;

/* A small matrix that is not constant is read where it lies, if its rows are whole vectors. */
static bool reads_in_place(const making *k) {
    const kiln_panel_source *s = &k->source;
    for (int i = 0; i < s->matrix_rank; i++)
        if (!kiln_dim_is(s->matrices[i].size, 1)) return false;
    return !s->view.constant && !s->segment_rank && s->dtype == KILN_FLOAT32 &&
           kiln_dim_is(s->columns.stride, 1) && kiln_dim_lowest(s->depth.stride) > 0 &&
           kiln_dim_highest(s->depth.stride) <= SHORT_PITCH &&
           kiln_dim_is_multiple_of(s->columns.size, k->m->isa->lanes);
}

static making begin_making(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    making k = {m, .source = kiln_panel_source_of(m->group, offer->variant == SWAPPED),
                .width = (int64_t)offer->size * m->isa->lanes};
    k.tiles = tiles_for(m->isa, m->group, offer->variant, &k.source);
    k.b_pitch = kiln_cpu_constant(m->out, k.width * WORD_BYTES);
    if (reads_in_place(&k)) {
        k.panels = (kiln_panels){kiln_cpu_view_address(&k.source.view, KILN_FLOAT32), k.b_pitch,
                                 kiln_cpu_constant(m->out, 0)};
        k.b_pitch = kiln_dim_times(k.source.depth.stride, WORD_BYTES);
    } else {
        k.panels = kiln_panels_pack(m, &k.source, k.tiles->b_type, k.width);
    }
    return k;
}

static void set_operands(const making *k, kiln_cpu_launch *launch, kiln_cpu_product *p,
                         const kiln_view *a, kiln_dim a_step, kiln_dim words) {
    p->width = k->width;
    if (k->tiles->a_moved_by)
        p->offsets = kiln_panels_offsets(launch->arena, &k->source, -k->tiles->a_moved_by);
    kiln_cpu_set_address(launch, &p->a, kiln_cpu_view_address(a, k->tiles->a_type));
    kiln_cpu_set_address(launch, &p->b, k->panels.address);
    kiln_cpu_set_size(launch, &p->a_step, kiln_dim_times(a_step, WORD_BYTES));
    kiln_cpu_set_size(launch, &p->depth, words);
    kiln_cpu_set_size(launch, &p->columns, k->source.columns.size);
    kiln_cpu_set_size(launch, &p->b_pitch, k->b_pitch);
    kiln_cpu_set_size(launch, &p->panel_bytes, k->panels.panel_bytes);
    kiln_cpu_set_size(launch, &p->matrix_bytes, k->panels.matrix_bytes);
}

/* A with its depth in whole words. What fills the last word meets zeros in the panels. */
static kiln_view matmul_rows(const making *k, const roles *r) {
    int order[KILN_MAX_RANK];
    kiln_cpu_order_ending(r->a->shape.rank, r->column_axis, order);
    int64_t parts = parts_of(k->tiles);
    kiln_dtype dtype = k->tiles->a_type;
    kiln_shape padded = r->a->shape;
    if (kiln_dim_is_multiple_of(padded.dim[r->column_axis], parts))
        return kiln_term_resident(k->m, r->a, dtype, order, parts > 1);
    padded.dim[r->column_axis] =
        kiln_dim_times(kiln_dim_ceil_div(padded.dim[r->column_axis], parts), parts);
    kiln_view view = kiln_cpu_temporary(k->m->out, &padded, dtype, order);
    kiln_term_store_value(k->m, r->a, view, dtype);
    return kiln_term_load(k->m, &r->a->shape, view, dtype)->view;
}

/* Batch axes that share B and continue A's rows become more rows. */
static void set_batches(kiln_cpu_launch *launch, kiln_cpu_product *p, const kiln_shape *result,
                        const roles *r, const kiln_view *a) {
    kiln_dim rows = result->dim[r->row_axis], pitch = a->stride[r->row_axis];
    kiln_dim matrices = kiln_cpu_constant(launch->out, 1);
    for (int axis = result->rank - 3; axis >= 0; axis--) {
        kiln_dim size = result->dim[axis];
        bool shares_b = kiln_dim_is(r->b->value->shape.dim[axis], 1);
        if (kiln_dim_is(size, 1)) continue;
        if (kiln_dim_is(rows, 1)) pitch = a->stride[axis];
        if (shares_b && !p->batch_rank && a->stride[axis] == kiln_dim_mul(pitch, rows)) {
            rows = kiln_dim_mul(rows, size);
            continue;
        }
        kiln_cpu_product_batch *batch = &p->batch[p->batch_rank++];
        kiln_cpu_set_size(launch, &batch->size, size);
        kiln_cpu_set_size(launch, &batch->a_pitch, a->stride[axis]);
        if (shares_b) continue;
        kiln_cpu_set_size(launch, &batch->b_matrices, matrices);
        matrices = kiln_dim_mul(matrices, size);
    }
    p->geometry.images = 1;
    for (int i = 0; i < 3; i++)
        p->geometry.axis[i] = (kiln_window_axis){.in = INT64_MAX, .out = 1, .taps = 1, .stride = 1};
    kiln_cpu_set_size(launch, &p->geometry.axis[2].out, rows);
    kiln_cpu_set_size(launch, &p->geometry.axis[2].pitch, pitch);
}

static void make_matmul(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    making k = begin_making(m, offer);
    roles r = roles_of(m->group, offer->variant);
    int64_t parts = parts_of(k.tiles);
    kiln_view a = matmul_rows(&k, &r);
    kiln_cpu_launch launch;
    kiln_cpu_product *p = kiln_cpu_product_begin(m, &launch, k.tiles, r.column_axis, 1);
    set_operands(&k, &launch, p, &a, a.stride[r.column_axis],
                 kiln_dim_ceil_div(k.source.depth.size, parts));
    set_batches(&launch, p, &m->group->anchor->out[0]->shape, &r, &a);
    kiln_cpu_product_finish(&launch);
}

static bool may_read_padding(const kiln_conv_input *x) {
    for (int axis = 0; axis < x->window.rank; axis++) {
        kiln_dim spare =
            kiln_dim_sub(x->value->shape.dim[2 + axis], kiln_window_span(&x->window, axis));
        if (!kiln_dim_is(x->window.pad[axis], 0) || kiln_dim_lowest(spare) < 0) return true;
    }
    return false;
}

/* Copies the input channels-last, with its padding, and with each group's channels in whole words.
 * Leaves the window and the shape as they are over the copy. */
static kiln_view stage_input(const making *k, kiln_window *window, kiln_shape *shape,
                             int64_t channels, int fill) {
    kiln_cpu_maker *m = k->m;
    const kiln_node *conv = m->group->anchor;
    kiln_dtype dtype = k->tiles->a_type;
    int rank = shape->rank, order[KILN_MAX_RANK];
    kiln_dim before[KILN_MAX_RANK], zero = kiln_cpu_constant(m->out, 0);
    kiln_shape inner = *shape;
    shape->dim[1] = kiln_cpu_constant(m->out, channels * conv->attrs.conv.groups);
    before[0] = before[1] = before[rank] = zero;
    for (int axis = 2; axis < rank; axis++) {
        before[axis] = window->pad[axis - 2];
        shape->dim[axis] = kiln_dim_max(kiln_window_span(window, axis - 2), zero);
        window->pad[axis - 2] = zero;
    }
    kiln_cpu_order_ending(rank, 1, order);
    kiln_view staged = kiln_cpu_temporary(m->out, shape, dtype, order), to = staged;

    /* The groups become an axis of their own. */
    const kiln_operand *x = kiln_cpu_operand(m->group, 0);
    kiln_view from = kiln_resident_view(m->out, x, x->value->dtype);
    kiln_shape outer = *shape;
    inner.rank = outer.rank = rank + 1;
    inner.dim[1] = outer.dim[1] = k->source.depth.size;
    inner.dim[rank] = outer.dim[rank] = k->source.matrices[0].size;
    from.stride[rank] = kiln_dim_mul(from.stride[1], inner.dim[1]);
    to.stride[rank] = kiln_cpu_constant(m->out, channels);
    kiln_term_store_padded(m, &inner, kiln_term_load(m, &inner, from, x->value->dtype), before,
                           &outer, kiln_term_number(m, dtype, fill), to);
    return staged;
}

/* Whether the taps of the innermost axis, with their channels, lie in one run. */
static bool taps_are_adjacent(const kiln_window *window, int axis, const kiln_view *a,
                              int64_t channels) {
    return window->dilation[axis] == 1 && kiln_dim_is(a->stride[2 + axis], channels) &&
           (channels == 1 || kiln_dim_is(a->stride[1], 1));
}

static const char *repeated(kiln_arena *arena, kiln_dtype dtype, int number, int64_t count) {
    char *row = kiln_cpu_allocate(arena, (size_t)count * kiln_dtype_size(dtype));
    for (int64_t i = 0; number && i < count; i++) kiln_store_int(dtype, row, i, number);
    return row;
}

static void make_conv(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    making k = begin_making(m, offer);
    const kiln_node *conv = m->group->anchor;
    kiln_conv_input x = kiln_conv_input_of(m->group);
    kiln_window window = x.window;
    kiln_shape shape = x.value->shape;
    int64_t parts = parts_of(k.tiles), segments = kiln_window_taps(&window);
    int64_t channels = kiln_round_up(kiln_dim_usual(k.source.depth.size), parts);
    bool reads_padding = offer->variant == DIRECT && may_read_padding(&x);
    int order[KILN_MAX_RANK], axes[3];
    kiln_cpu_order_ending(shape.rank, 1, order);
    kiln_view a = offer->variant == STAGED ? stage_input(&k, &window, &shape, channels, x.fill)
                                           : kiln_term_resident(m, x.value, k.tiles->a_type, order,
                                                                parts > 1 || reads_padding);
    kiln_geometry_axes(&window, axes);
    bool joins_taps = !reads_padding && taps_are_adjacent(&window, axes[2], &a, channels);
    int64_t joined = joins_taps ? window.size[axes[2]] : 1;

    kiln_cpu_launch launch;
    kiln_cpu_product *p = kiln_cpu_product_begin(m, &launch, k.tiles, 1, segments / joined);
    set_operands(&k, &launch, p, &a, joins_taps ? kiln_cpu_constant(m->out, 1) : a.stride[1],
                 kiln_cpu_constant(m->out, joined * channels / parts));
    kiln_geometry_set(&launch, &p->geometry, &window, &shape, &a);
    p->geometry.axis[2].taps /= joined;
    if (reads_padding) p->padding = repeated(launch.arena, k.tiles->a_type, x.fill, channels);
    p->batches_are_groups = true;
    p->batch[p->batch_rank++] = (kiln_cpu_product_batch){conv->attrs.conv.groups, .b_matrices = 1};
    kiln_cpu_set_size(&launch, &p->batch[0].a_pitch, kiln_dim_times(a.stride[1], channels));
    kiln_cpu_product_finish(&launch);
}

/* Beside the products: the steps from segment to segment, and copying or striding through A. */
static double overhead_cycles(const kiln_cpu_survey *survey, int variant, double rows,
                              double segments, double panels) {
    const kiln_node *anchor = survey->group->anchor;
    const kiln_operand *x = kiln_cpu_operand(survey->group, variant == SWAPPED);
    double elements = kiln_cpu_count_of(survey, x->value);
    if (anchor->op == KILN_OP_MATMUL) {
        const kiln_operand *b = roles_of(survey->group, variant).b;
        double packed = b->view.constant ? 0 : kiln_cpu_count_of(survey, b->value);
        double turned = variant == SWAPPED ? kiln_cpu_count_of(survey, anchor->out[0]) : 0;
        return (packed + turned) / 4;
    }
    bool copies = variant == STAGED || !kiln_cpu_is_unit(&x->value->shape, &x->view, 1);
    const kiln_window *window = &anchor->attrs.conv.window;
    if (variant == STAGED) segments /= (double)window->size[window->rank - 1];
    return rows * segments * (1 + panels) + (copies ? elements / 4 + 500 : 0);
}

static void offer_tiles(kiln_cpu_survey *survey, int variant) {
    const kiln_node *anchor = survey->group->anchor;
    kiln_panel_source source = kiln_panel_source_of(survey->group, variant == SWAPPED);
    const kiln_tile_kernels *tiles = tiles_for(survey->isa, survey->group, variant, &source);
    if (!tiles || !kiln_panels_fit(&source)) return;
    bool is_conv = anchor->op == KILN_OP_CONV;
    if (is_conv && variant == DIRECT &&
        !kiln_dim_is_multiple_of(source.depth.size, parts_of(tiles)))
        return;
    double columns = kiln_cpu_size_of(survey, source.columns.size), matrices = 1;
    for (int i = 0; i < source.matrix_rank; i++)
        matrices *= kiln_cpu_size_of(survey, source.matrices[i].size);
    double rows = kiln_cpu_count_of(survey, anchor->out[0]) / columns / matrices;
    double segments = is_conv ? (double)kiln_window_taps(&anchor->attrs.conv.window) : 1;
    double depth = kiln_cpu_size_of(survey, source.depth.size) * segments;
    int widest = (int)kiln_panel_width(survey->isa, source.columns.size) / survey->isa->lanes;
    int narrowest = widest == tiles->most_vectors ? widest - 1 : widest;
    for (int vectors = widest; vectors >= narrowest; vectors--) {
        double cycles = kiln_cpu_product_cycles(survey->isa, tiles, vectors, rows, depth, columns);
        double panels = columns / (vectors * survey->isa->lanes);
        cycles =
            matrices * cycles + overhead_cycles(survey, variant, matrices * rows, segments, panels);
        int packing = (variant == SWAPPED ? KILN_CPU_LEFT_PANELS : KILN_CPU_PANELS) + vectors;
        if (tiles->b_type == KILN_BFLOAT16) packing += KILN_CPU_BFLOAT_PAIRS;
        kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_TILES, cycles,
                                                    is_conv ? make_conv : make_matmul, vectors,
                                                    variant, source.view.constant ? packing : 0});
    }
}

void kiln_cpu_offer_product(kiln_cpu_survey *survey) {
    const kiln_node *anchor = survey->group->anchor;
    if (!anchor || (anchor->op != KILN_OP_MATMUL && anchor->op != KILN_OP_CONV)) return;
    const kiln_operand *x = kiln_cpu_operand(survey->group, 0),
                       *w = kiln_cpu_operand(survey->group, 1);
    if (!x || !w || kiln_cpu_offer_matrix(survey)) return;
    if (anchor->op == KILN_OP_MATMUL) {
        const kiln_shape *shape = &w->value->shape;
        offer_tiles(survey, DIRECT);
        bool is_narrow = kiln_dim_highest(shape->dim[shape->rank - 1]) < survey->isa->lanes;
        if (!w->view.constant || is_narrow) offer_tiles(survey, SWAPPED);
    } else if (kiln_shape_is_constant(&w->value->shape) &&
               !kiln_dim_is(w->value->shape.dim[1], 0)) {
        int64_t channels = kiln_dim_usual(w->value->shape.dim[1]);
        offer_tiles(survey, DIRECT);
        bool has_few = channels <= FEW_CHANNELS && kiln_window_taps(&anchor->attrs.conv.window) > 1;
        if (has_few || channels % WORD_BYTES || !kiln_cpu_is_unit(&x->value->shape, &x->view, 1))
            offer_tiles(survey, STAGED);
    }
}
