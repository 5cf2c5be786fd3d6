/* The matrix unit's tactics for matmul and convolution with constant weights. */
#include "cpu/matrix.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "cpu/panels.h"

#include <math.h>

enum { IN_PLACE, STAGED };
enum { WORD_BYTES = 4, MOST_STAGED = 4 << 20, LARGE_WEIGHTS = 2048 /* in rows of a tile */ };

/* A matmul is a convolution of one tap. */
typedef struct {
    kiln_panel_source weights;
    kiln_window_axis axes[3]; /* only their taps, strides and dilations */
    kiln_matrix_steps depth;
    int64_t pixel_bytes, groups, columns;
} problem;

static bool describe(const kiln_group *group, problem *p) {
    const kiln_node *anchor = group->anchor;
    const kiln_operand *x = kiln_cpu_operand(group, 0), *w = kiln_cpu_operand(group, 1);
    kiln_dtype dtype = anchor->in[0]->dtype;
    bool is_byte = dtype == KILN_INT8 || dtype == KILN_UINT8;
    if (!x || !w || !w->view.constant || !w->view.constant->size ||
        !kiln_shape_is_constant(&w->value->shape) || (!is_byte && dtype != KILN_BFLOAT16) ||
        w->value->dtype != (is_byte ? KILN_INT8 : KILN_BFLOAT16))
        return false;
    *p = (problem){kiln_panel_source_of(group, false), .groups = 1};
    int axes[3] = {-1, -1, -1};
    const kiln_window *window = &anchor->attrs.conv.window;
    if (anchor->op == KILN_OP_CONV) kiln_geometry_axes(window, axes);
    for (int i = 0; i < 3; i++) {
        p->axes[i] = (kiln_window_axis){.in = 1, .out = 1, .taps = 1, .stride = 1, .dilation = 1};
        if (axes[i] < 0) continue;
        p->axes[i].taps = window->size[axes[i]];
        p->axes[i].stride = window->stride[axes[i]];
        p->axes[i].dilation = window->dilation[axes[i]];
    }
    for (int i = 0; i < p->weights.matrix_rank; i++)
        p->groups *= kiln_dim_usual(p->weights.matrices[i].size);
    p->columns = kiln_dim_usual(p->weights.columns.size);
    p->pixel_bytes = kiln_dim_usual(p->weights.depth.size) * (int64_t)kiln_dtype_size(dtype);
    if (!p->pixel_bytes || !p->columns || !p->groups) return false;
    p->depth = kiln_matrix_steps_for(kiln_ceil_div(p->pixel_bytes, WORD_BYTES), p->axes);
    p->weights.words = p->depth.words;
    return (anchor->op == KILN_OP_CONV || p->groups == 1) && kiln_panels_fit(&p->weights) &&
           kiln_matrix_least_staging(&p->depth, p->axes) <= MOST_STAGED;
}

bool kiln_matrix_takes_cast(const kiln_isa *isa, const kiln_node *anchor, const kiln_node *cast) {
    if (!isa->matrix || anchor->op != KILN_OP_CONV || anchor->attrs.conv.groups > 1 ||
        cast->op != KILN_OP_CAST)
        return false;
    const kiln_value *image = cast->in[0];
    return image->dtype == KILN_FLOAT32 && !image->producer &&
           cast->out[0]->dtype == KILN_BFLOAT16 && kiln_dim_lowest(image->shape.dim[1]) >= 3 &&
           kiln_dim_highest(image->shape.dim[1]) <= 4;
}

/* The FP32 input behind a cast, if the task can interleave its lines. */
static const kiln_operand *planes_of(const kiln_group *group, const problem *p) {
    const kiln_operand *x = kiln_cpu_operand(group, 0);
    if (x->value->dtype != KILN_FLOAT32 || p->depth.words != 2 || p->axes[2].taps == 1) return NULL;
    int axes[3];
    kiln_geometry_axes(&group->anchor->attrs.conv.window, axes);
    return kiln_dim_is(x->view.stride[2 + axes[2]], 1) ? x : NULL;
}

static void make(kiln_cpu_maker *m, const kiln_cpu_offer *offer) {
    const kiln_node *anchor = m->group->anchor;
    bool is_conv = anchor->op == KILN_OP_CONV;
    kiln_conv_input input =
        is_conv ? kiln_conv_input_of(m->group) : (kiln_conv_input){anchor->in[0]};
    const kiln_value *x = input.value;
    int rank = x->shape.rank, channel_axis = is_conv ? 1 : rank - 1, order[KILN_MAX_RANK];
    problem given;
    describe(m->group, &given);
    kiln_panels panels = kiln_panels_pack(m, &given.weights, given.weights.dtype, KILN_MATRIX_SIDE);
    kiln_cpu_order_ending(rank, channel_axis, order);
    const kiln_operand *planes = planes_of(m->group, &given);
    kiln_dtype dtype = planes ? KILN_FLOAT32 : x->dtype;
    kiln_view a = planes ? kiln_resident_view(m->out, planes, dtype)
                         : kiln_term_resident(m, x, dtype, order, 1);
    kiln_dim pitch;
    if (!is_conv && !kiln_view_merges(&(kiln_operand){x, a}, order, rank - 1, &pitch)) {
        a = kiln_term_resident(m, x, x->dtype, order, rank);
        pitch = x->shape.dim[channel_axis];
    }

    kiln_cpu_launch launch;
    kiln_cpu_matrix *p = kiln_cpu_matrix_begin(m, &launch, channel_axis, &given.depth, given.axes);
    kiln_cpu_set_address(&launch, &p->a, kiln_cpu_view_address(&a, dtype));
    p->element_bytes = (int64_t)kiln_dtype_size(dtype);
    p->fill = (uint8_t)input.fill;
    p->is_planar = planes;
    if (planes) kiln_cpu_set_size(&launch, &p->plane_pitch, a.stride[1]);
    kiln_cpu_set_address(&launch, &p->b, panels.address);
    p->pixel_bytes = given.pixel_bytes;
    p->groups = given.groups;
    p->columns = given.columns;
    p->panel_bytes = 2 * kiln_dim_usual(panels.panel_bytes);
    p->matrix_bytes = kiln_dim_usual(panels.matrix_bytes);
    p->may_read_in_place = offer->variant == IN_PLACE;
    if (is_conv) {
        kiln_geometry_set(&launch, &p->geometry, &input.window, &x->shape, &a);
    } else {
        kiln_dim rows = kiln_shape_product(kiln_dims_of(pitch), &x->shape, 0, rank - 1);
        p->geometry = (kiln_geometry){1, 0, {given.axes[0], given.axes[1], given.axes[2]}};
        p->geometry.axis[2].in = INT64_MAX;
        kiln_cpu_set_size(&launch, &p->geometry.axis[2].out, rows);
        kiln_cpu_set_size(&launch, &p->geometry.axis[2].pitch, pitch);
    }
    kiln_cpu_matrix_finish(&launch);
}

bool kiln_cpu_offer_matrix(kiln_cpu_survey *survey) {
    enum { TILE_STEP = 22, TILE_SUMS = 40, SET_UP = 400 };
    const kiln_node *anchor = survey->group->anchor;
    problem p;
    if (!survey->isa->matrix || !describe(survey->group, &p)) return false;
    double rows = kiln_cpu_count_of(survey, anchor->out[0]) / (double)(p.groups * p.columns);
    double tiles = ceil(rows / KILN_MATRIX_SIDE) *
                   (double)(p.groups * kiln_ceil_div(p.columns, KILN_MATRIX_SIDE));
    double cycles = tiles * (double)(p.depth.steps * TILE_STEP + TILE_SUMS) + SET_UP;
    double copied = rows * (double)(p.groups * kiln_ceil_div(p.depth.words, KILN_MATRIX_SIDE));
    bool is_pointwise = p.pixel_bytes == p.depth.words * WORD_BYTES;
    for (int i = 0; i < 3; i++) is_pointwise &= p.axes[i].taps == 1 && p.axes[i].stride == 1;
    for (int variant = is_pointwise ? IN_PLACE : STAGED; variant <= STAGED; variant++)
        kiln_cpu_offer_add(survey, (kiln_cpu_offer){KILN_CPU_MATRIX,
                                                    cycles + (variant == STAGED ? 2 * copied : 0),
                                                    make, 0, variant, KILN_CPU_MATRIX_PANELS});
    return p.groups == 1 && p.depth.steps * p.columns >= LARGE_WEIGHTS;
}
