/* Fused attention on sm_90's warpgroup products and TMA. */
#include "base/numbers.h"
#include "cuda/product/attention.h"
#include "cuda/product/product.h"
#include "schedule/view.h"

enum { BIAS_WIDTH = 128 };

/* kernels/attention_wgmma.cu explains these. */
typedef struct {
    kiln_attention_tiling of;
    int overlap;
    int query_stages, consumer_registers;
} tiling;

static const kiln_tactic_form form = {
    "attention",
    {KILN_NUMBER(" wgmma w", tiling, of.warps, 4, 12), KILN_NUMBER(" k", tiling, of.keys, 16, 256),
     KILN_WORD(tiling, overlap, "", " overlap"), KILN_WORD(tiling, of.stages_bias, "", " staged")}};

static int head_size(const kiln_node *anchor, int operand) {
    return (int)kiln_dim_usual(anchor->in[operand]->shape.dim[3]);
}

static int panel_bytes(const kiln_node *anchor, int operand) {
    return head_size(anchor, operand) > 32 ? 128 : 64;
}

static int row_bytes(const kiln_node *anchor, int operand) {
    return (int)kiln_round_up((int64_t)2 * head_size(anchor, operand),
                              panel_bytes(anchor, operand));
}

static bool can_stage_bias(const kiln_group *group) {
    const kiln_operand *bias = kiln_attention_full_bias(group);
    if (!bias || kiln_dim_is(bias->view.stride[3], 0)) return false;
    return kiln_fits_tensor_map(bias, 3) ||
           (bias->view.constant && kiln_view_is_static(bias->value, &bias->view));
}

static int bias_row_bytes(const kiln_node *anchor, const tiling *t) {
    if (!t->of.stages_bias) return 0;
    return (int)kiln_round_up(t->of.keys * (int64_t)kiln_dtype_size(anchor->in[3]->dtype),
                              BIAS_WIDTH);
}

/* How many blocks the registers allow. A lone block can take its producer's for the consumers. */
static int64_t fit_registers(const kiln_node *anchor, tiling *t) {
    int keys = t->of.keys, result = t->of.padded_value_size / 2;
    int64_t wanted =
        (anchor->in_count > 3 ? 44 : 28) + keys / 2 + result + (t->overlap ? keys / 4 : 0);
    bool one_pass = kiln_attention_is_one_pass(anchor, &t->of);
    if (one_pass) wanted = 44 + kiln_max(keys / 2, keys / 4 + result);
    if (wanted > 255) return 0;
    int64_t blocks = 512 / kiln_round_up(wanted, 8) * 4 / (t->of.warps + 1);
    if (blocks > 1 || (blocks && (one_pass || t->of.warps == 4))) return blocks;
    t->consumer_registers = t->of.warps == 8 ? 232 : 160;
    /* A product must fit in the registers that its thread starts with. */
    return wanted <= t->consumer_registers && (t->of.warps == 8 || keys <= 192);
}

static int64_t fit_shared_memory(const kiln_target *target, const kiln_node *anchor, tiling *t,
                                 int query_stages) {
    int queries = 16 * t->of.warps, keys = t->of.keys;
    t->query_stages = query_stages;
    t->of.shared_bytes = (query_stages * queries + 2 * keys) * row_bytes(anchor, 1) +
                         2 * keys * (row_bytes(anchor, 2) + 4) +
                         2 * queries * bias_row_bytes(anchor, t) +
                         kiln_attention_staging_bytes(&t->of) + 256;
    return (target->shared_bytes_per_block + 1024) / (t->of.shared_bytes + 1024);
}

static bool complete(const kiln_target *target, const kiln_group *group, tiling *t) {
    const kiln_node *anchor = group->anchor;
    int warps = t->of.warps, keys = t->of.keys;
    if (warps % 4 || keys % 16) return false;
    bool one_pass = kiln_attention_is_one_pass(anchor, &t->of);
    if ((one_pass && t->overlap) || (t->of.stages_bias && !can_stage_bias(group))) return false;
    t->of.blocks_m = 1;
    t->of.padded_value_size = (int)kiln_round_up(head_size(anchor, 2), 16);
    int64_t most = fit_registers(anchor, t);
    int64_t with_one = kiln_min(most, fit_shared_memory(target, anchor, t, 1));
    int64_t blocks = kiln_min(most, fit_shared_memory(target, anchor, t, 2));
    if (blocks < with_one && !one_pass) blocks = with_one, fit_shared_memory(target, anchor, t, 1);
    t->of.blocks_per_sm = (int)blocks;
    return blocks > 0;
}

/* A warpgroup's cycles for each key. A bias read from memory is cheap only while it stays in L1. */
static double softmax_cycles(const kiln_costs *costs, const kiln_group *group, const tiling *t) {
    const kiln_operand *full = kiln_attention_full_bias(group);
    if (group->anchor->in_count < 4) return costs->attention_key;
    return full && !t->of.stages_bias && kiln_usual_elements(full->value) > 1 << 15
               ? costs->attention_uncached_key
               : costs->attention_biased_key;
}

static double estimate_us(const kiln_target *target, const kiln_group *group, const tiling *t,
                          const int64_t *symbols) {
    const kiln_node *anchor = group->anchor;
    const kiln_costs *costs = &target->costs;
    double rounds = (double)kiln_dim_eval(kiln_attention_items(anchor, &t->of), symbols) /
                    target->multiprocessors;
    double cycles =
        kiln_attention_cycles(target, anchor, &t->of, softmax_cycles(costs, group, t), t->overlap,
                              rounds, kiln_attention_passes(anchor, &t->of, symbols));
    return costs->launch_us + cycles / costs->cycles_per_us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int most_key_blocks[] = {4, 6, 8, 11, 15};
    if (!kiln_attention_fits_maps(target, group)) return;
    const kiln_node *anchor = group->anchor;
    int64_t queries = kiln_dim_eval(anchor->in[0]->shape.dim[2], symbols);
    int64_t keys = kiln_dim_eval(anchor->in[1]->shape.dim[2], symbols);
    for (int groups = 1; groups <= 3 && (groups == 1 || queries > (int64_t)64 * (groups - 1));
         groups++) {
        int previous = 0;
        for (size_t i = 0; i < KILN_COUNT(most_key_blocks); i++) {
            int run = 16 * kiln_even_share(kiln_ceil_div(keys, 16), most_key_blocks[i]);
            for (int choice = 0; choice < 4 && run != previous; choice++) {
                tiling t = {{.warps = 4 * groups, .keys = run, .stages_bias = choice / 2},
                            .overlap = choice % 2};
                if (complete(target, group, &t))
                    KILN_PUSH(arena, offers,
                              (kiln_offer){kiln_tactic_of(&form, &t),
                                           estimate_us(target, group, &t, symbols)});
            }
            previous = run;
        }
    }
}

static void define_map(kiln_kernel *kernel, const char *name, const kiln_operand *operand,
                       int width, int rows) {
    kiln_define_strided_map(kernel, name, operand, (const int[]){3, 2, 1, 0}, 4, width, rows);
}

/* A copy of a constant bias with aligned rows. */
static kiln_operand repack(kiln_kernel *kernel, const kiln_operand *bias) {
    kiln_dtype type = bias->value->dtype;
    kiln_dims *dims = kiln_dims_of(bias->view.offset);
    kiln_pack pack = {.source = bias->view.constant,
                      .from_type = type,
                      .to_type = type,
                      .rank = 4,
                      .from_offset = kiln_dim_usual(bias->view.offset)};
    kiln_operand packed = {bias->value, {.offset = kiln_dim_constant(dims, 0)}};
    int64_t elements = 1, element_bytes = (int64_t)kiln_dtype_size(type);
    for (int axis = 3; axis >= 0; axis--) {
        int64_t stride = pack.from_stride[axis] = kiln_dim_usual(bias->view.stride[axis]);
        pack.size[axis] = stride ? kiln_dim_usual(bias->value->shape.dim[axis]) : 1;
        pack.to_stride[axis] = elements;
        packed.view.stride[axis] = kiln_dim_constant(dims, stride ? elements : 0);
        elements = kiln_round_up(kiln_checked_mul(elements, pack.size[axis]), 16 / element_bytes);
    }
    packed.view.buffer =
        kiln_add_weights(kernel->out, kiln_checked_mul(elements, element_bytes), &pack, 1);
    return packed;
}

static void define_bias_map(kiln_kernel *kernel, int queries) {
    const kiln_operand *given = kiln_attention_full_bias(kernel->group);
    kiln_operand bias = kiln_fits_tensor_map(given, 3) ? *given : repack(kernel, given);
    define_map(kernel, "BIAS_MAP", &bias, BIAS_WIDTH, queries);
    kiln_define(kernel, "BIAS_BY_BATCH", !kiln_dim_is(bias.view.stride[0], 0));
    kiln_define(kernel, "BIAS_BY_HEAD", !kiln_dim_is(bias.view.stride[1], 0));
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    static const char *const maps[] = {"Q_MAP", "K_MAP", "V_MAP"};
    const kiln_node *anchor = group->anchor;
    tiling t = {0};
    if (!kiln_tactic_read(tactic, &form, &t) || !kiln_attention_fits_maps(target, group) ||
        !complete(target, group, &t))
        return false;
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_attention_define(kernel, &t.of, 8);
    kernel->launch.block = 32 * t.of.warps + (t.consumer_registers ? 128 : 32);
    const kiln_constant_macro macros[] = {
        {"KEY_WIDTH", panel_bytes(anchor, 1)},
        {"VALUE_WIDTH", panel_bytes(anchor, 2)},
        {"SHARED_BYTES", t.of.shared_bytes},
        {"THREADS", kernel->launch.block},
        {"OVERLAP", t.overlap},
        {"QUERY_STAGES", t.query_stages},
        {"CONSUMER_REGISTERS", t.consumer_registers},
        {"PRODUCER_REGISTERS", t.of.warps == 8 ? 40 : 32},
    };
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    for (int i = 0; i < 3; i++)
        define_map(kernel, maps[i], kiln_group_input(group, anchor->in[i]), panel_bytes(anchor, i),
                   i ? t.of.keys : 16 * t.of.warps);
    if (t.of.stages_bias) define_bias_map(kernel, 16 * t.of.warps);
    kiln_define_wgmma(kernel, anchor->in[0]->dtype, t.of.keys);
    kiln_define_wgmma_from_registers(kernel, anchor->in[0]->dtype, t.of.padded_value_size, true);
    kiln_dim items = kiln_attention_items(anchor, &t.of);
    int64_t resident = (int64_t)target->multiprocessors * t.of.blocks_per_sm;
    kernel->launch.grid[0] = kiln_dim_min(items, kiln_dim_constant(kiln_dims_of(items), resident));
    kiln_kernel_finish(kernel, "attention_wgmma.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention_wgmma = {&form, list, make};
