/* The CUDA back end's wishes for layout and fusion, and the way to its families of kernels. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/attention.h"
#include "cuda/product/chain.h"
#include "cuda/product/depthwise.h"
#include "cuda/product/excitation.h"
#include "cuda/product/pipelined.h"
#include "cuda/product/pooled_stem.h"
#include "cuda/product/scaling.h"
#include "cuda/product/separable.h"
#include "cuda/product/streaming.h"
#include "cuda/product/wgmma_tiling.h"
#include "schedule/compounds.h"
#include "schedule/joins.h"
#include "schedule/projections.h"
#include "schedule/view.h"

extern const kiln_cuda_family kiln_cuda_attention_projected, kiln_cuda_wgmma, kiln_cuda_depthwise,
    kiln_cuda_excite, kiln_cuda_expansion, kiln_cuda_sparse, kiln_cuda_chain, kiln_cuda_pooled_stem,
    kiln_cuda_separable;

enum { SMALL_RESULT = 1 << 16, MANY_ROWS = 256, LARGE_PRODUCT = 1 << 30 };

static int64_t usual_count(const kiln_value *value) {
    int64_t count = 1;
    for (int axis = 0; axis < value->shape.rank; axis++)
        count *= kiln_dim_usual(value->shape.dim[axis]);
    return count;
}

static kiln_layout row_major(const kiln_value *value) {
    kiln_layout layout = {.prefers = true, .align = 16};
    for (int axis = 0; axis < value->shape.rank; axis++) layout.order[axis] = axis;
    return layout;
}

static kiln_layout channels_last(const kiln_value *value) {
    kiln_layout layout = row_major(value);
    for (int axis = 1; axis < value->shape.rank; axis++) layout.order[axis] = axis + 1;
    layout.order[value->shape.rank - 1] = 1;
    return layout;
}

static bool is_computed(const kiln_value *value) {
    while (value->producer &&
           (kiln_op_is_view(value->producer->op) || value->producer->op == KILN_OP_CAST))
        value = value->producer->in[0];
    return !value->constant;
}

/* mma.sync is three times slower unless the second operand runs along its depth, so a large product
 * repays a transposing copy. */
static kiln_layout second_operand_layout(const kiln_target *target, const kiln_node *matmul) {
    const kiln_value *value = matmul->in[1];
    int last = value->shape.rank - 1;
    int64_t rows = kiln_dim_usual(matmul->out[0]->shape.dim[last - 1]);
    if (kiln_target_has(target, KILN_HAS_WGMMA) || kiln_dtype_size(value->dtype) != 2 ||
        !is_computed(value) || rows < MANY_ROWS || usual_count(value) < LARGE_PRODUCT / rows)
        return (kiln_layout){0};
    kiln_layout layout = row_major(value);
    layout.need = KILN_LAYOUT_INNER;
    layout.order[last - 1] = last, layout.order[last] = last - 1;
    return layout;
}

/* Such a result is stored as quickly whatever lies between its lines. */
static bool has_lines_of_slabs(const kiln_node *anchor) {
    const kiln_shape *shape = &anchor->out[0]->shape;
    if (anchor->op == KILN_OP_PACKED_MATMUL || !anchor->in[1]->constant || shape->rank > 4)
        return false;
    int line = shape->rank - (anchor->op == KILN_OP_CONV ? 1 : 2);
    return kiln_dim_is_multiple_of(shape->dim[line], KILN_SLAB_ROWS);
}

/* A small result goes straight where it is wanted, since a second kernel costs more than scattered
 * stores do. */
static kiln_layout product_layout(const kiln_node *anchor, int operand) {
    bool is_conv = anchor->op == KILN_OP_CONV;
    if (operand == 1 || (operand == 0 && is_conv && kiln_is_stem(anchor)) ||
        (operand == 0 && anchor->op == KILN_OP_MATMUL && anchor->in[1]->producer))
        return (kiln_layout){0};
    const kiln_value *value = operand < 0 ? anchor->out[0] : anchor->in[0];
    kiln_layout layout = is_conv ? channels_last(value) : row_major(value);
    if (operand == 0 || usual_count(value) > SMALL_RESULT) layout.need = KILN_LAYOUT_ROWS;
    if (operand < 0 && layout.need && has_lines_of_slabs(anchor)) layout.need = KILN_LAYOUT_INNER;
    /* Tensor cores leave a warp eight neighbouring pixels of a filter, which then fill a sector. */
    layout.scatters = operand < 0 && is_conv && anchor->attrs.conv.groups == 1 &&
                      kiln_dtype_size(anchor->in[0]->dtype) < 4;
    return layout;
}

/* A product stores one run's moments for neighbouring rows at a time. */
static kiln_layout moments_layout(const kiln_node *anchor) {
    kiln_layout layout = row_major(anchor->out[0]);
    int runs = anchor->out[0]->shape.rank - 2;
    layout.align = 0;
    if (anchor->in[0]->shape.rank != runs + 2) return layout;
    for (int i = 0; i <= runs; i++) layout.order[i] = i ? i - 1 : runs;
    return layout;
}

static kiln_layout attention_layout(int operand) {
    if (operand >= 3) return (kiln_layout){.prefers = true, .order = {0, 1, 2, 3}, .align = 16};
    return (kiln_layout){.need = operand < 0 ? KILN_LAYOUT_ANY : KILN_LAYOUT_INNER,
                         .prefers = true,
                         .order = {0, 2, 1, 3},
                         .align = 16};
}

static kiln_layout layout(const kiln_target *target, const kiln_node *anchor, int operand) {
    switch (anchor->op) {
    case KILN_OP_CONV: return product_layout(anchor, operand);
    case KILN_OP_MATMUL:
        return operand == 1 ? second_operand_layout(target, anchor)
                            : product_layout(anchor, operand);
    case KILN_OP_PACKED_MATMUL:
        return operand > 0 ? (kiln_layout){0} : product_layout(anchor, operand);
    case KILN_OP_ATTENTION: return attention_layout(operand);
    case KILN_OP_PAGED_ATTENTION:
        return operand < 0 || operand > KILN_PAGED_VALUE ? (kiln_layout){0}
                                                         : row_major(anchor->in[operand]);
    case KILN_OP_MOMENTS: return operand < 0 ? moments_layout(anchor) : (kiln_layout){0};
    case KILN_OP_POOL: return channels_last(anchor->in[0]);
    default: return (kiln_layout){0};
    }
}

static bool takes_prologue(const kiln_target *target, const kiln_node *anchor, int operand,
                           const kiln_node *producer) {
    (void)target;
    switch (anchor->op) {
    case KILN_OP_CONV: return operand == 0 && kiln_is_stem(anchor);
    case KILN_OP_PAGED_ATTENTION: return operand <= KILN_PAGED_VALUE;
    case KILN_OP_POOL: return producer->op == KILN_OP_DEQUANTIZE;
    case KILN_OP_REDUCE:
    case KILN_OP_ARG_REDUCE:
    case KILN_OP_NORM:
    case KILN_OP_SOFTMAX: return true;
    default: return false;
    }
}

static bool takes_epilogue(const kiln_target *target, const kiln_group *group,
                           const kiln_node *node) {
    (void)target, (void)node;
    switch (group->anchor->op) {
    case KILN_OP_CONV:
    case KILN_OP_MATMUL:
    case KILN_OP_PACKED_MATMUL:
    case KILN_OP_ATTENTION:
    case KILN_OP_POOL:
    case KILN_OP_REDUCE:
    case KILN_OP_ARG_REDUCE:
    case KILN_OP_NORM:
    case KILN_OP_SOFTMAX: return true;
    default: return false;
    }
}

/* Other kernels would add up a row's moments again for each few results. */
static bool multiplies_with_statistics(const kiln_group *group) {
    KILN_EACH (node, &group->nodes)
        if ((*node)->op == KILN_OP_STATISTIC) return kiln_group_is(group, KILN_OP_MATMUL);
    return false;
}

/* What runs a group that only one family runs quickly, and whether it can. */
typedef struct {
    const kiln_cuda_family *family;
    bool (*fits)(const kiln_target *target, const kiln_group *group);
} specialist;

static specialist specialist_for(const kiln_group *group) {
    static const specialist of_fusions[] = {
        [KILN_FUSION_PAIR] = {&kiln_cuda_wgmma, kiln_wgmma_stages},
        [KILN_FUSION_EXPANSION] = {&kiln_cuda_expansion, kiln_expansion_fits},
        [KILN_FUSION_POOLED] = {&kiln_cuda_pooled_stem, kiln_pooled_stem_fits},
        [KILN_FUSION_SEPARABLE] = {&kiln_cuda_separable, kiln_separable_fits},
        [KILN_FUSION_CHAIN] = {&kiln_cuda_chain, kiln_chain_fits},
        [KILN_FUSION_PROJECTED] = {&kiln_cuda_attention_projected}};
    if (group->fusion) return of_fusions[group->fusion];
    if (!group->is_excitation)
        return (specialist){multiplies_with_statistics(group) ? &kiln_cuda_wgmma : NULL,
                            kiln_wgmma_stages};
    return group->parts.count == 2 ? (specialist){&kiln_cuda_excite, kiln_excitation_fits}
                                   : (specialist){&kiln_cuda_depthwise, kiln_depthwise_squeezes};
}

/* A projected attention is asked about by projection_pays instead. */
static bool runs_quickly(const kiln_target *target, const kiln_group *group) {
    return specialist_for(group).fits(target, group);
}

static int64_t compound_rows(const kiln_target *target, const kiln_group *compound) {
    if (multiplies_with_statistics(compound)) return 0;
    return kiln_max(kiln_pipelined_rows(target, compound),
                    kiln_streaming_compound_rows(target, compound));
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    const kiln_cuda_family *sole = specialist_for(group).family;
    if (sole) {
        sole->list(target, group, symbols, arena, offers);
        if (sole == &kiln_cuda_wgmma) kiln_cuda_sparse.list(target, group, symbols, arena, offers);
        kiln_offer_plain(target, group, symbols, 2, 200 * offers->items->estimate_us, arena,
                         offers);
        return;
    }
    if (group->parts.count) {
        kiln_cuda_pipelined.list(target, group, symbols, arena, offers);
        if (!offers->count) kiln_cuda_streaming.list(target, group, symbols, arena, offers);
        kiln_offer_plain(target, group, symbols, 2, 20 * offers->items->estimate_us, arena, offers);
        return;
    }
    for (const kiln_cuda_family *const *family = kiln_cuda_families; *family; family++)
        (*family)->list(target, group, symbols, arena, offers);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    bool is_joined = group->fusion || group->is_excitation;
    if (is_joined && kiln_is_plain(tactic))
        return (group->fusion == KILN_FUSION_PROJECTED
                    ? kiln_make_plain_projected
                    : kiln_make_plain_joined)(target, &kiln_cuda_backend, group, out);
    if (is_joined)
        return specialist_for(group).family->make(target, group, tactic, out) ||
               (group->fusion == KILN_FUSION_PAIR &&
                kiln_cuda_sparse.make(target, group, tactic, out));
    if (group->parts.count && kiln_is_plain(tactic))
        return kiln_make_plain_parts(target, &kiln_cuda_backend, group, out);
    if (group->parts.count)
        return kiln_cuda_streaming.make(target, group, tactic, out) ||
               kiln_cuda_pipelined.make(target, group, tactic, out);
    for (const kiln_cuda_family *const *family = kiln_cuda_families; *family; family++)
        if ((*family)->make(target, group, tactic, out)) return true;
    return false;
}

static const kiln_tactic_form *form(size_t index) {
    return kiln_cuda_families[index] ? kiln_cuda_families[index]->form : NULL;
}

const kiln_backend kiln_cuda_backend = {.runs_whole = kiln_attention_is_fused,
                                        .layout = layout,
                                        .takes_prologue = takes_prologue,
                                        .takes_scaling = kiln_scaling_pays,
                                        .takes_epilogue = takes_epilogue,
                                        .runs_quickly = runs_quickly,
                                        .compound_rows = compound_rows,
                                        .projection_pays = kiln_projection_pays,
                                        .list = list,
                                        .make = make,
                                        .form = form,
                                        .compile = kiln_cuda_compile};
