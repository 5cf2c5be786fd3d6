/* A pointwise convolution of few channels and the depthwise one after it, in one kernel. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/depthwise.h"
#include "cuda/product/excitation.h"

#include <math.h>

enum { DEEPEST = 192, WIDEST = 64, MOST_PATCHES = 16, LARGEST_REGION = 56 << 10 };
enum { SHALLOW = 80, FEW_PRODUCTS = 1 << 27 };

typedef struct {
    const kiln_target *target;
    const kiln_group *group;
    kiln_product first, second;
    const kiln_operand *input;
    int64_t depth, in[2], out[2];
} problem;

typedef struct {
    kiln_depthwise_patch patch;
    int width, patches[2]; /* of a block */

    int64_t region[2], parts;
    int threads, pitch, shared_bytes, blocks_per_sm;
    double us;
} tiling;

static const kiln_tactic_form form = {"expansion",
                                      {KILN_NUMBER(" ", tiling, patch.tile_y, 1, 8),
                                       KILN_NUMBER("x", tiling, patch.tile_x, 1, 8),
                                       KILN_NUMBER("x", tiling, patch.lanes, 2, 4),
                                       KILN_NUMBER(" in ", tiling, patches[0], 1, MOST_PATCHES),
                                       KILN_NUMBER("x", tiling, patches[1], 1, MOST_PATCHES),
                                       KILN_NUMBER(" of ", tiling, width, 8, WIDEST)}};

static const kiln_depthwise_patch patches[] = {{2, 1, 1}, {2, 1, 2}, {2, 2, 2}, {2, 1, 7},
                                               {2, 2, 4}, {2, 2, 7}, {2, 4, 4}, {4, 2, 2},
                                               {4, 2, 4}, {4, 1, 7}};

/* Whether the part reads only its image, and constants that are the same for every pixel. */
static bool is_plain_layer(const kiln_product *product) {
    KILN_EACH (input, &product->group->inputs) {
        if (input == product->input || input == product->weights) continue;
        if (!input->view.constant) return false;
        for (int i = 0; i < product->row_rank; i++)
            if (!kiln_dim_is(input->view.stride[product->row_axes[i]], 0)) return false;
    }
    return product->input && product->packs_weights && product->element_bytes == 2;
}

static bool describe(const kiln_target *target, const kiln_group *group, problem *it) {
    *it = (problem){target, group};
    if (group->fusion != KILN_FUSION_EXPANSION ||
        !kiln_product_of(group->parts.items[0], &it->first) ||
        !kiln_product_of(group->parts.items[1], &it->second) ||
        !kiln_is_depthwise(it->second.anchor) || !it->first.is_pointwise || it->first.groups > 1 ||
        !is_plain_layer(&it->first) || !is_plain_layer(&it->second) ||
        group->outputs.count != 1u + group->is_excitation)
        return false;
    const kiln_dim sizes[] = {it->second.in_y, it->second.in_x, it->second.window.out[0],
                              it->second.window.out[1]};
    for (int i = 0; i < 4; i++) {
        if (!kiln_dim_is_constant(sizes[i]) || !kiln_dim_is_constant(it->second.window.pad[i % 2]))
            return false;
        (i < 2 ? it->in : it->out)[i % 2] = kiln_dim_usual(sizes[i]);
    }
    it->input = kiln_group_input(group, it->first.anchor->in[0]);
    it->depth = kiln_dim_usual(it->first.channels);
    return it->depth % 8 == 0 && it->depth <= DEEPEST && 2 * it->depth <= it->second.groups &&
           it->second.groups % 8 == 0 && kiln_product_pitch(&it->first, it->input);
}

static bool complete(const problem *it, tiling *t) {
    const kiln_window *window = &it->second.window;
    if (t->width % 8 || it->second.groups % t->width || t->patch.lanes == 3 ||
        !kiln_depthwise_fits(&it->second, &t->patch))
        return false;
    t->parts = 1;
    for (int i = 0; i < 2; i++) {
        int64_t outputs = (int64_t)t->patches[i] * (i ? t->patch.tile_x : t->patch.tile_y);
        t->region[i] = kiln_min((outputs - 1) * window->stride[i] +
                                    (window->size[i] - 1) * window->dilation[i] + 1,
                                it->in[i]);
        t->parts *= kiln_ceil_div(it->out[i], outputs);
    }
    t->threads = 4 * t->width;
    t->pitch = t->width | 8; /* so that eight pixels span all banks */
    int64_t bytes = 2 * (kiln_round_up(it->depth, 16) * t->width +
                         kiln_round_up(t->region[0] * t->region[1], 16) * t->pitch);
    if (bytes > LARGEST_REGION) return false;
    t->shared_bytes = (int)bytes;
    int64_t registers = kiln_max(
        56 + t->patch.lanes * (it->second.taps + (int64_t)t->patch.tile_y * t->patch.tile_x),
        48 + t->width + it->second.taps * t->patch.lanes / 2 + kiln_max(it->depth / 4, 24));
    t->blocks_per_sm =
        (int)kiln_max(1, kiln_min(kiln_min(it->target->shared_bytes_per_block / (bytes + 5120), 16),
                                  65536 / (kiln_round_up(registers, 8) * t->threads)));
    return registers <= 200;
}

static double estimate_us(const problem *it, const tiling *t, const int64_t *symbols) {
    const kiln_costs *costs = &it->target->costs;
    double warps = t->threads / 32.0, steps = ceil((double)it->depth / 16);
    double pixels = (double)(t->region[0] * t->region[1]), rounds = ceil(pixels / 16 / warps);
    double passes = ceil(t->patches[0] * t->patches[1] / (4.0 * t->patch.lanes));
    double of_round = 24 + steps * (2 + t->width / 4.0) + 3.0 * t->width;
    double sliding = passes * kiln_depthwise_instructions(&it->second, &t->patch);
    double blocks =
        (double)(kiln_size_at(it->second.images, symbols) * t->parts * it->second.groups) /
        t->width;
    double each = ceil(blocks / it->target->multiprocessors);
    double instructions = ceil(pixels / 16) * of_round + warps * (150 + sliding);
    double throughput =
        each * fmax(instructions / 4 * 1.3 / costs->cycles_per_us,
                    2.0 * (double)it->depth * (pixels + t->width) / costs->l2_bytes_per_us);
    double latency = ceil(each / t->blocks_per_sm) *
                     (ceil(rounds / (steps > 4 ? 1 : 2.5)) * costs->rows_round_us +
                      (rounds * of_round + sliding) * 2.5 / costs->cycles_per_us);
    return costs->launch_us + fmax(throughput, latency) + 0.4 * fmin(throughput, latency) +
           (it->group->is_excitation ? kiln_excitation_us(it->target, it->group, t->parts, symbols)
                                     : 0);
}

/* The best block for that patch and width, or one that takes for ever. */
static tiling best_block(const problem *it, tiling t, const int64_t *symbols) {
    tiling best = {.us = INFINITY};
    int64_t down = kiln_min(kiln_ceil_div(it->out[0], t.patch.tile_y), MOST_PATCHES),
            across = kiln_min(kiln_ceil_div(it->out[1], t.patch.tile_x), MOST_PATCHES);
    for (t.patches[0] = 1; t.patches[0] <= down; t.patches[0]++)
        for (t.patches[1] = 1; t.patches[1] <= across; t.patches[1]++)
            if (complete(it, &t) && (t.us = estimate_us(it, &t, symbols)) < best.us) best = t;
    return best;
}

bool kiln_expansion_fits(const kiln_target *target, const kiln_group *group) {
    problem it;
    if (!describe(target, group, &it)) return false;
    /* A layer that is both large and deep gains more from its own kernel than its result costs. */
    double products = (double)kiln_dim_usual(it.first.rows) * (double)(it.depth * it.second.groups);
    return (it.depth <= SHALLOW || products <= FEW_PRODUCTS) &&
           complete(&it, &(tiling){patches[0], 8, {1, 1}});
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    problem it;
    if (!describe(target, group, &it)) return;
    for (size_t i = 0; i < KILN_COUNT(patches); i++)
        for (int width = WIDEST, listed = 0; width > 0 && listed < 3; width -= 8) {
            if (it.second.groups % width || (listed && width == 8)) continue;
            tiling t = best_block(&it, (tiling){patches[i], width}, symbols);
            if (isinf(t.us)) continue;
            /* Stores of less than a sector cost twice. */
            if (width % 16) t.us *= 1.1;
            KILN_PUSH(arena, offers,
                      (kiln_offer){kiln_tactic_of(&form, &t), t.us, KILN_PACKED_BY_TAP});
            listed++;
        }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    problem it;
    tiling t;
    if (!kiln_tactic_read(tactic, &form, &t) || !describe(target, group, &it) || !complete(&it, &t))
        return false;
    kiln_group layers = *group;
    layers.outputs.count = 1;
    kiln_kernel *kernel = kiln_kernel_begin(target, &layers, out);
    const kiln_constant_macro macros[] = {{"DEPTH", it.depth},
                                          {"PATCHES_Y", t.patches[0]},
                                          {"PATCHES_X", t.patches[1]},
                                          {"REGION_Y", t.region[0]},
                                          {"REGION_X", t.region[1]},
                                          {"REGION_PITCH", t.pitch},
                                          {"BLOCKS_PER_SM", t.blocks_per_sm}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_operand(kernel, "INPUT", it.input);
    kiln_define_size(kernel, "INPUT_PITCH", kiln_product_pitch(&it.first, it.input));
    kiln_weight_layout rows = kiln_product_rows(&it.first, 16, 16);
    kiln_view weights = kiln_product_pack(kernel, &it.first, &rows);
    kiln_define_pointer(kernel, "EXPANSION", &weights, it.first.type);
    kiln_walk channels = {&it.first.anchor->out[0]->shape};
    kiln_walk_add_range(&channels, 1, 2, 2);
    kiln_emit_preloaded_map(kernel, "activate", it.first.anchor->out[0], it.second.anchor->in[0],
                            &channels);
    kernel->launch.block = t.threads;
    kernel->launch.grid[0] = kiln_dim_times(it.second.images, t.parts * it.second.groups / t.width);
    kernel->launch.shared_bytes = t.shared_bytes;
    kiln_depthwise_finish(kernel, "expansion.cu", &it.second, &t.patch, group,
                          t.width / t.patch.lanes, t.parts);
    return true;
}

const kiln_cuda_family kiln_cuda_expansion = {&form, list, make};
