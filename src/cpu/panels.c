#include "cpu/panels.h"

#include "base/numbers.h"
#include "cpu/nest.h"

enum { WORD_BYTES = 4, INNER_AXES = 4 };

/* A strided copy, in elements. */
typedef struct {
    kiln_shape shape;
    kiln_view from, to;
} piece;

kiln_run kiln_run_of(const kiln_shape *shape, const kiln_view *view, int axis) {
    return (kiln_run){shape->dim[axis], view->stride[axis]};
}

kiln_panel_source kiln_panel_source_of(const kiln_group *group, bool swapped) {
    const kiln_operand *b = kiln_cpu_operand(group, !swapped);
    const kiln_shape *shape = &b->value->shape;
    const kiln_view *view = &b->view;
    kiln_panel_source source = {*view, b->value->dtype};
    if (group->anchor->op == KILN_OP_MATMUL) {
        for (; source.matrix_rank < shape->rank - 2; source.matrix_rank++)
            source.matrices[source.matrix_rank] = kiln_run_of(shape, view, source.matrix_rank);
        source.depth = kiln_run_of(shape, view, shape->rank - 2 + swapped);
        source.columns = kiln_run_of(shape, view, shape->rank - 1 - swapped);
        return source;
    }
    int64_t groups = group->anchor->attrs.conv.groups;
    source.depth = kiln_run_of(shape, view, 1);
    source.columns = (kiln_run){kiln_dim_floor_div(shape->dim[0], groups), view->stride[0]};
    source.matrices[source.matrix_rank++] =
        (kiln_run){kiln_dim_constant(kiln_dims_of(view->offset), groups),
                   kiln_dim_mul(source.columns.size, view->stride[0])};
    for (int axis = 2; axis < shape->rank; axis++)
        source.segments[source.segment_rank++] = kiln_run_of(shape, view, axis);
    return source;
}

bool kiln_panels_fit(const kiln_panel_source *source) {
    int rank = INNER_AXES + source->segment_rank;
    for (int i = 0; i < source->matrix_rank; i++) rank += !kiln_dim_is(source->matrices[i].size, 1);
    return rank <= KILN_MAX_RANK;
}

static void add_axis(piece *p, kiln_dim size, kiln_dim from_stride, kiln_dim to_stride) {
    if (kiln_dim_is(size, 1)) return;
    p->shape.dim[p->shape.rank] = size;
    p->from.stride[p->shape.rank] = from_stride;
    p->to.stride[p->shape.rank++] = to_stride;
}

/* Adds a run that is cut into lengths of `unit`: either the whole ones, or what is left over. */
static void add_cut_axis(piece *p, kiln_run run, int64_t unit, bool left_over, kiln_dim unit_stride,
                         kiln_dim element_stride) {
    kiln_dim whole = kiln_dim_floor_div(run.size, unit), covered = kiln_dim_times(whole, unit);
    if (left_over) {
        p->from.offset = kiln_dim_add(p->from.offset, kiln_dim_mul(covered, run.stride));
        p->to.offset = kiln_dim_add(p->to.offset, kiln_dim_mul(whole, unit_stride));
        add_axis(p, kiln_dim_sub(run.size, covered), run.stride, element_stride);
    } else {
        add_axis(p, whole, kiln_dim_times(run.stride, unit), unit_stride);
        add_axis(p, kiln_dim_constant(kiln_dims_of(whole), unit), run.stride, element_stride);
    }
}

/* Adds row-major axes whose innermost has stride `stride`, and returns the size of them all. */
static kiln_dim add_outer_axes(piece *p, const kiln_run *runs, int count, kiln_dim stride) {
    for (int i = count - 1; i >= 0; i--) {
        add_axis(p, runs[i].size, runs[i].stride, stride);
        stride = kiln_dim_mul(stride, runs[i].size);
    }
    return stride;
}

static bool describe_pack(const piece *p, kiln_dtype from_type, kiln_dtype to_type,
                          kiln_pack *pack) {
    *pack = (kiln_pack){.source = p->from.constant,
                        .from_type = from_type,
                        .to_type = to_type,
                        .rank = p->shape.rank,
                        .from_offset = kiln_dim_usual(p->from.offset),
                        .to_offset = kiln_dim_usual(p->to.offset)};
    int order[KILN_MAX_RANK];
    kiln_nest_order(&p->shape, &p->to, order);
    for (int i = 0; i < pack->rank; i++) {
        pack->size[i] = kiln_dim_usual(p->shape.dim[order[i]]);
        pack->from_stride[i] = kiln_dim_usual(p->from.stride[order[i]]);
        pack->to_stride[i] = kiln_dim_usual(p->to.stride[order[i]]);
        if (!pack->size[i]) return false;
    }
    return true;
}

kiln_panels kiln_panels_pack(kiln_cpu_maker *m, const kiln_panel_source *source, kiln_dtype dtype,
                             int64_t width) {
    int64_t size = (int64_t)kiln_dtype_size(dtype), parts = WORD_BYTES / size;
    kiln_dim word = kiln_cpu_constant(m->out, width * parts);
    piece outer = {.from = source->view, .to.offset = kiln_cpu_constant(m->out, 0)};
    kiln_dim segment = source->words
                           ? kiln_dim_times(word, source->words)
                           : kiln_dim_mul(word, kiln_dim_ceil_div(source->depth.size, parts));
    kiln_dim panel = add_outer_axes(&outer, source->segments, source->segment_rank, segment);
    kiln_dim matrix = kiln_dim_mul(panel, kiln_dim_ceil_div(source->columns.size, width));
    kiln_dim bytes =
        kiln_dim_times(add_outer_axes(&outer, source->matrices, source->matrix_rank, matrix), size);
    if (!source->view.constant) outer.to.buffer = kiln_add_workspace(m->out, bytes);
    kiln_pack packs[4];
    size_t count = 0;
    for (int corner = 0; corner < (parts > 1 ? 4 : 2); corner++) {
        piece p = outer;
        add_cut_axis(&p, source->columns, width, corner & 1, panel,
                     kiln_cpu_constant(m->out, parts));
        add_cut_axis(&p, source->depth, parts, corner & 2, word, kiln_cpu_constant(m->out, 1));
        if (source->view.constant)
            count += describe_pack(&p, source->dtype, dtype, &packs[count]);
        else
            kiln_term_store(m, &p.shape, kiln_term_load(m, &p.shape, p.from, source->dtype), p.to,
                            dtype);
    }
    if (source->view.constant)
        outer.to.buffer = kiln_add_weights(m->out, kiln_dim_usual(bytes), packs, count);
    return (kiln_panels){{outer.to.buffer, outer.to.offset},
                         kiln_dim_times(panel, size),
                         kiln_dim_times(matrix, size)};
}

static int64_t count_of(const kiln_run *runs, int rank) {
    int64_t count = 1;
    for (int i = 0; i < rank; i++) count *= kiln_dim_usual(runs[i].size);
    return count;
}

static int64_t offset_of(const kiln_run *runs, int rank, int64_t index) {
    int64_t offset = 0;
    for (int i = rank - 1; i >= 0; i--) {
        offset += index % kiln_dim_usual(runs[i].size) * kiln_dim_usual(runs[i].stride);
        index /= kiln_dim_usual(runs[i].size);
    }
    return offset;
}

const int32_t *kiln_panels_offsets(kiln_arena *arena, const kiln_panel_source *source, int factor) {
    int64_t matrices = count_of(source->matrices, source->matrix_rank);
    int64_t segments = count_of(source->segments, source->segment_rank);
    int64_t columns = kiln_dim_usual(source->columns.size),
            depth = kiln_dim_usual(source->depth.size);
    int64_t across = kiln_dim_usual(source->columns.stride),
            down = kiln_dim_usual(source->depth.stride);
    uint32_t *offsets = KILN_NEW(arena, uint32_t, (size_t)(matrices * columns));
    const int8_t *data = source->view.constant->data;
    for (int64_t i = 0; i < matrices * segments; i++) {
        const int8_t *part = data + kiln_dim_usual(source->view.offset) +
                             offset_of(source->matrices, source->matrix_rank, i / segments) +
                             offset_of(source->segments, source->segment_rank, i % segments);
        for (int64_t column = 0; column < columns; column++) {
            int64_t sum = 0;
            for (int64_t k = 0; k < depth; k++) sum += part[column * across + k * down];
            offsets[i / segments * columns + column] += (uint32_t)(sum * factor);
        }
    }
    return (const int32_t *)offsets;
}

int64_t kiln_panel_width(const kiln_isa *isa, kiln_dim columns) {
    int64_t most = (int64_t)isa->float_tiles->most_vectors * isa->lanes;
    return kiln_round_up(kiln_max(1, kiln_min(kiln_dim_highest(columns), most)), isa->lanes);
}
