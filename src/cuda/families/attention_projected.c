/* Self-attention over short sequences on sm_90, with the product that gives its q, k and v. */
#include "base/numbers.h"
#include "cuda/product/attention.h"
#include "cuda/product/staged.h"
#include "schedule/projections.h"

#include <math.h>

enum { STEP_BYTES = 128, MOST_STAGES = 6, BARRIER_BYTES = 128 };

typedef struct {
    const kiln_target *target;
    kiln_group parts[2];
    kiln_product product;
    kiln_staged_epilogue staged;
    kiln_dim batches, tokens;
    kiln_dim batch_rows, token_rows; /* how far the product's rows move with each */
    int64_t heads, head_size, head_pitch, first_filter[3], steps;
} problem;

/* kernels/attention_projected.cu and projection.cuh explain these. */
typedef struct {
    int groups, sequences, heads, transposed, paired, staggered;
    int keys, filters, stages, vector_stages, shared_bytes;
} tiling;

static const kiln_tactic_form form = {
    "attention",
    {KILN_NUMBER(" projected g", tiling, groups, 2, 3), KILN_NUMBER(" s", tiling, sequences, 1, 12),
     KILN_NUMBER(" h", tiling, heads, 1, 4), KILN_WORD(tiling, transposed, "", " transposed"),
     KILN_WORD(tiling, paired, "", " paired"), KILN_WORD(tiling, staggered, "", " staggered")}};

/* The padding's values get weights of zero, so they must be finite. */
static bool keeps_zeros_finite(const kiln_group *product) {
    KILN_EACH (each, &product->nodes) {
        const kiln_node *node = *each;
        if (node->op == KILN_OP_UNARY ||
            (node->op == KILN_OP_STATISTIC && !node->attrs.statistic.is_scale) ||
            (node->op == KILN_OP_BINARY && node->attrs.binary.function > KILN_MUL))
            return false;
    }
    return true;
}

static bool has_stride(const kiln_operand *operand, int axis, kiln_dim stride) {
    return kiln_dim_is(operand->value->shape.dim[axis], 1) || operand->view.stride[axis] == stride;
}

/* Each of q, k and v must be some columns of all the rows, which run by sequence or by token. */
static bool find_heads(problem *p) {
    const kiln_operand *result = p->staged.result;
    const kiln_node *anchor = p->parts[1].anchor;
    const kiln_operand *q = kiln_group_input(&p->parts[1], anchor->in[0]);
    const kiln_dim *shape = q->value->shape.dim;
    kiln_dim pitch = kiln_product_pitch(&p->product, result), one = p->product.batches;
    bool by_sequence = has_stride(q, 2, pitch);
    p->batches = shape[0], p->tokens = shape[2];
    p->batch_rows = by_sequence ? p->tokens : one, p->token_rows = by_sequence ? one : p->batches;
    p->heads = kiln_dim_usual(shape[1]), p->head_size = kiln_dim_usual(shape[3]);
    p->head_pitch = kiln_dim_usual(q->view.stride[1]);
    for (int i = 0; i < 3; i++) {
        const kiln_operand *own = kiln_group_input(&p->parts[1], anchor->in[i]);
        kiln_dim first = kiln_dim_sub(own->view.offset, result->view.offset);
        p->first_filter[i] = kiln_dim_usual(first);
        if (!kiln_shape_equal(&own->value->shape, &q->value->shape) ||
            !kiln_dim_is_constant(first) ||
            !has_stride(own, 0, kiln_dim_mul(p->batch_rows, pitch)) ||
            !has_stride(own, 2, kiln_dim_mul(p->token_rows, pitch)) ||
            !kiln_dim_is(own->view.stride[1], p->head_pitch) || p->head_pitch < 0 ||
            p->first_filter[i] + (p->heads - 1) * p->head_pitch + p->head_size >
                kiln_dim_usual(p->product.filters))
            return false;
    }
    return kiln_dim_is_constant(shape[1]) && p->head_size % 16 == 0 &&
           kiln_dim_mul(p->batches, p->tokens) == p->product.rows;
}

static bool problem_of(const kiln_target *target, const kiln_group *group, problem *p) {
    if (group->fusion != KILN_FUSION_PROJECTED || !kiln_target_has(target, KILN_HAS_WGMMA))
        return false;
    const kiln_product *product = &p->product;
    const kiln_staged_epilogue *staged = &p->staged;
    p->target = target;
    for (size_t i = 0; i < 2; i++)
        p->parts[i] = kiln_projection_part(kiln_scratch(), group, i, NULL);
    if (!kiln_attention_applies(target, &p->parts[1]) || !kiln_product_of(p->parts, &p->product) ||
        !product->packs_weights || product->element_bytes > 2 ||
        !kiln_product_pitch(product, product->input) ||
        (product->input_type == KILN_UINT8 && !kiln_target_has(target, KILN_HAS_WGMMA_UINT8)))
        return false;
    p->steps = kiln_ceil_div(kiln_product_width(product) * product->element_bytes, STEP_BYTES);
    return kiln_staged_epilogue_of(product, &p->staged) && !staged->residual &&
           !staged->is_strided && staged->column_count == staged->constant_count &&
           keeps_zeros_finite(p->parts) && find_heads(p);
}

/* Sequences longer than the usual ones are left to the parts. Every tiling has room for this many
 * tokens. */
static int64_t most_tokens(const problem *p) { return kiln_round_up(kiln_dim_usual(p->tokens), 8); }

static bool has_key_bias(const problem *p) {
    return p->parts[1].anchor->in_count > 3 && !kiln_attention_full_bias(&p->parts[1]);
}

static bool fit_shared_memory(const problem *p, tiling *t) {
    int64_t tokens = (int64_t)t->sequences * t->keys;
    int64_t stage = ((t->transposed ? tokens : 64 * t->groups) + t->filters) * STEP_BYTES;
    int64_t vectors = 4 * ((int64_t)p->staged.column_count * t->filters + 8 +
                           (!!p->staged.statistic + has_key_bias(p) * t->heads) * tokens);
    int64_t heads = kiln_round_up(tokens, 16) * t->filters * 2;
    int64_t room = p->target->shared_bytes_per_block - BARRIER_BYTES - heads - vectors;
    t->stages = (int)kiln_min(room / stage, MOST_STAGES);
    room -= t->stages * stage;
    t->vector_stages = room >= vectors ? 2 : 1;
    t->shared_bytes = (int)(heads + t->stages * stage + t->vector_stages * vectors + BARRIER_BYTES);
    return t->stages >= 3;
}

/* A product must fit in the registers that its thread starts with, which are 128 for three
 * warpgroups. A sequence's values must end in zeros if they fill only half of a step. */
static bool complete(const problem *p, tiling *t) {
    if (most_tokens(p) > 200 || most_tokens(p) < 16 || p->heads % t->heads) return false;
    t->keys = (int)kiln_round_up(most_tokens(p), t->transposed && t->sequences == 1 ? 8 : 16);
    t->filters = 3 * t->heads * (int)p->head_size;
    int tokens = t->sequences * t->keys;
    if (t->transposed ? t->groups != 3 || p->product.input_type != p->product.type ||
                            t->filters != 192 || tokens > 200
                      : tokens > 64 * t->groups || t->filters > (t->groups == 2 ? 256 : 192))
        return false;
    if (t->staggered &&
        (t->groups != 2 || t->filters + t->keys + p->head_size > 384 || p->steps < 2))
        return false;
    return fit_shared_memory(p, t);
}

static kiln_dim items_of(const problem *p, const tiling *t) {
    kiln_dim down = kiln_dim_ceil_div(p->batches, (int64_t)t->sequences * (t->paired ? 2 : 1));
    return kiln_dim_times(down, p->heads / t->heads);
}

static int64_t clusters_of(const problem *p, const tiling *t) {
    return p->target->multiprocessors / (t->paired ? 2 : 1);
}

static kiln_dim rounds_of(const problem *p, const tiling *t) {
    return kiln_dim_ceil_div(items_of(p, t), clusters_of(p, t));
}

static double round_us(const problem *p, const tiling *t) {
    const kiln_costs *costs = &p->target->costs;
    double columns = t->transposed ? t->sequences * t->keys : t->filters;
    double step = 4 * t->groups * fmax(columns / 2, 24 + columns / 3) * costs->projected_product;
    double units = t->sequences * t->heads * (double)kiln_ceil_div(t->keys, 64);
    double attention =
        ceil(units / t->groups) * costs->projected_unit + units * t->keys * costs->projected_key;
    double cycles = (double)p->steps * step * (t->paired ? 0.98 : 1) + costs->projected_item +
                    attention * (t->staggered ? 0.8 : 1);
    return cycles / costs->cycles_per_us;
}

static double estimate_us(const problem *p, const tiling *t, int64_t rounds) {
    return p->target->costs.launch_us + p->target->costs.projected_start_us +
           (double)rounds * round_us(p, t);
}

typedef KILN_LIST(tiling) tilings;

/* Each with as many sequences as fit, and no warpgroup idle. */
static tilings list_tilings(const problem *p, kiln_arena *arena) {
    tilings all = {0};
    for (int choice = 0; choice < 64; choice++) {
        tiling t = {2 + choice % 2, 12, 1 + choice / 16, choice / 2 % 2, choice / 4 % 2,
                    choice / 8 % 2};
        while (t.sequences && !complete(p, &t)) t.sequences--;
        if (!t.sequences || (t.paired && p->steps < 4)) continue;
        if (t.transposed || t.sequences * t.keys > 64 * (t.groups - 1)) KILN_PUSH(arena, &all, t);
    }
    return all;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    problem p;
    if (!problem_of(target, group, &p)) return;
    tilings all = list_tilings(&p, arena);
    KILN_EACH (t, &all)
        KILN_PUSH(arena, offers,
                  {kiln_tactic_of(&form, t),
                   estimate_us(&p, t, kiln_dim_eval(rounds_of(&p, t), symbols))});
}

/* For open sizes, in nanoseconds: the parts take a time for each token, and the whole for each
 * round. */
kiln_dim kiln_projection_pays(const kiln_target *target, const kiln_group *whole) {
    problem p;
    if (!problem_of(target, whole, &p)) return NULL;
    tilings all = list_tilings(&p, kiln_scratch());
    const tiling *best = all.items;
    KILN_EACH (t, &all)
        if (estimate_us(&p, t, kiln_dim_usual(rounds_of(&p, t))) <
            estimate_us(&p, best, kiln_dim_usual(rounds_of(&p, best))))
            best = t;
    if (!best) return NULL;
    if (kiln_dim_is_constant(p.product.rows)) return p.product.batches;
    const kiln_costs *costs = &target->costs;
    double keys = (double)kiln_round_up(most_tokens(&p), 16);
    double token_cycles =
        (double)p.head_size *
            ((double)p.steps * 3 / 32 * costs->projected_product + costs->unprojected_column) +
        keys * costs->unprojected_key;
    double token_ns =
        1e3 * token_cycles / costs->cycles_per_us * (double)p.heads / target->multiprocessors;
    kiln_dim apart =
        kiln_dim_floor_div(kiln_dim_times(p.product.rows, llround(1024 * token_ns)), 1024);
    kiln_dim joined = kiln_dim_times(rounds_of(&p, best), llround(1e3 * round_us(&p, best)));
    kiln_dim fits = kiln_dim_less(p.tokens, kiln_dim_times(p.product.batches, most_tokens(&p) + 1));
    fits = kiln_dim_min(fits, p.tokens); /* a tensor map cannot be empty */
    return kiln_dim_mul(
        fits, kiln_dim_less(joined, kiln_dim_plus(apart, llround(1e3 * costs->launch_us))));
}

static void define_maps(kiln_kernel *kernel, const problem *p, const tiling *t) {
    const kiln_product *product = &p->product;
    int bytes = product->element_bytes, channels = STEP_BYTES / bytes;
    kiln_dim pitch = kiln_dim_times(kiln_product_pitch(product, product->input), bytes);
    kiln_tensor_map map = {
        .dtype = product->input_type,
        .rank = 3,
        .swizzle_bytes = STEP_BYTES,
        .size = {product->channels, p->tokens, p->batches},
        .stride_bytes = {NULL, kiln_dim_mul(pitch, p->token_rows),
                         kiln_dim_mul(pitch, p->batch_rows)},
        .box = {channels, t->keys, t->sequences},
        .element_stride = {1, 1, 1},
    };
    kiln_define_map(kernel, "INPUT_MAP", kiln_operand_address(kernel, product->input), &map);
    kiln_weight_layout rows = kiln_product_shared_rows(p->target, product);
    kiln_view view = kiln_product_pack(kernel, product, &rows);
    map = (kiln_tensor_map){
        .dtype = product->type,
        .rank = 2,
        .swizzle_bytes = STEP_BYTES,
        .size = {kiln_dim_times(product->batches, rows.tap_stride), product->filters},
        .stride_bytes = {NULL, kiln_dim_times(product->batches, rows.filter_stride * bytes)},
        .box = {channels, (int)p->head_size / (t->paired ? 2 : 1)},
        .element_stride = {1, 1},
    };
    kiln_define_map(kernel, "WEIGHT_MAP", (kiln_address){view.buffer, view.offset}, &map);
}

static void define_projection(kiln_kernel *kernel, const problem *p, const tiling *t) {
    static const char *const first_filters[] = {"Q_FILTER", "K_FILTER", "V_FILTER"};
    const kiln_product *product = &p->product;
    const kiln_constant_macro macros[] = {
        {"SEQUENCES", t->sequences},
        {"TILE_HEADS", t->heads},
        {"TRANSPOSED", t->transposed},
        {"PAIRED", t->paired},
        {"HEAD_START", t->staggered ? kiln_min(t->stages, p->steps - 1) : 0},
        {"STAGES", t->stages},
        {"VECTOR_STAGES", t->vector_stages},
        {"SHARED_BYTES", t->shared_bytes},
        {"STEPS", p->steps},
        {"STEP_CHANNELS", STEP_BYTES / product->element_bytes},
        {"HEAD_PITCH", p->head_pitch},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    for (int i = 0; i < 3; i++) kiln_define(kernel, first_filters[i], p->first_filter[i]);
    kiln_define_size(kernel, "BATCHES", p->batches);
    kiln_define_size(kernel, "BATCH_ROWS", p->batch_rows);
    kiln_define_size(kernel, "TOKEN_ROWS", p->token_rows);
    kiln_define_size(kernel, "FILTERS", product->filters);
    kiln_define_size(kernel, "ITEM_COUNT", items_of(p, t));
    kiln_define_text(kernel, "SUM", kiln_cuda_value_type(product->anchor->out[0]->dtype));
    if (!p->staged.statistic) kiln_define(kernel, "STATISTIC_RUNS", 0);
    kiln_staged_epilogue_emit(kernel, product, &p->staged);
    define_maps(kernel, p, t);
    kiln_define_named_wgmma(kernel, "PROJECT", product->input_type,
                            t->transposed ? t->sequences * t->keys : t->filters);
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem p;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !problem_of(target, group, &p) || !complete(&p, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, &p.parts[0], out);
    define_projection(kernel, &p, &t);
    kernel->group = &p.parts[1];
    kiln_attention_tiling of = {4 * t.groups, 1, t.keys, (int)p.head_size, 1, t.shared_bytes};
    kiln_attention_define(kernel, &of, 8);
    kiln_dtype type = group->anchor->in[0]->dtype;
    kiln_define_wgmma(kernel, type, t.keys);
    kiln_define_wgmma_from_registers(kernel, type, (int)p.head_size, true);
    kiln_dim most = kiln_dim_times(p.product.batches, clusters_of(&p, &t));
    kernel->launch.cluster = t.paired ? 2 : 1;
    kernel->launch.grid[0] =
        kiln_dim_times(kiln_dim_min(items_of(&p, &t), most), kernel->launch.cluster);
    kernel->launch.block = 128 * (t.groups + 1);
    kiln_kernel_finish(kernel, "attention_projected.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention_projected = {&form, list, make};
