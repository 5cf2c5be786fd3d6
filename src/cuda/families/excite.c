/* The two small layers of a squeeze-and-excite block, with a cluster of blocks for each image. */
#include "base/numbers.h"
#include "cuda/emit/family.h"
#include "cuda/product/excitation.h"

enum {
    RUN = 8,
    MOST_HELD = 14,
    LARGEST_BLOCK = 512,
    BLOCK_BYTES = 48 << 10,
    MOST_TRAFFIC = 12 << 20
};

typedef struct {
    kiln_product layers[2];
    int64_t channels, hidden, filters;
    int cluster, block, teams[2];
} excitation;

static const kiln_tactic_form form = {"excite"};

static bool is_layer(const kiln_group *part, kiln_product *layer) {
    if (!kiln_product_of(part, layer) || !layer->input || !layer->packs_weights ||
        layer->groups > 1 || layer->element_bytes != 2 || !layer->is_pointwise ||
        layer->is_volume || layer->rows != layer->images)
        return false;
    KILN_EACH (input, &part->inputs)
        if (input != layer->input && !input->view.constant) return false;
    return true;
}

/* The threads that share a row of weights. Adds to `held` the runs that each of them holds. */
static int team_for(int block, int64_t rows, int64_t depth, int64_t *held) {
    int64_t runs = kiln_ceil_div(depth, RUN);
    int team = 1;
    while (team < 32 && team < runs && 2 * rows * team <= block) team *= 2;
    *held += kiln_ceil_div(rows, block / team) * kiln_ceil_div(runs, team);
    return team;
}

static bool divide_among(excitation *it, int cluster) {
    int64_t slice = it->channels / cluster;
    it->cluster = cluster;
    for (it->block = 256; it->block <= LARGEST_BLOCK; it->block *= 2) {
        int64_t held = 0;
        it->teams[0] = team_for(it->block, it->hidden, slice, &held);
        it->teams[1] = team_for(it->block, kiln_ceil_div(it->filters, cluster), it->hidden, &held);
        if (it->hidden <= it->block && slice <= 4LL * it->block &&
            held <= (it->block < LARGEST_BLOCK ? MOST_HELD / 2 : MOST_HELD))
            return true;
    }
    return false;
}

/* A cluster costs an exchange, so it is the smallest whose blocks each have little to read. */
static bool describe(const kiln_target *target, const kiln_group *group, int64_t parts,
                     excitation *it) {
    if (!group->is_excitation) return false;
    for (size_t i = 0; i < 2; i++)
        if (!is_layer(group->parts.items[group->parts.count - 2 + i], &it->layers[i])) return false;
    it->channels = kiln_dim_usual(it->layers[0].channels);
    it->hidden = kiln_dim_usual(it->layers[0].filters);
    it->filters = kiln_dim_usual(it->layers[1].filters);
    int64_t weight_bytes = 2 * it->hidden * (it->channels + it->filters);
    /* Every image's blocks read all the weights. */
    if (it->channels % RUN || weight_bytes * kiln_dim_usual(it->layers[0].images) > MOST_TRAFFIC)
        return false;
    int largest = kiln_target_has(target, KILN_HAS_CLUSTERS) ? KILN_PORTABLE_CLUSTER : 1, best = 0;
    for (int cluster = 1; cluster <= largest; cluster++) {
        if (it->channels / RUN % cluster || !divide_among(it, cluster)) continue;
        best = cluster;
        if (weight_bytes + 4 * parts * it->channels <= (int64_t)cluster * BLOCK_BYTES) break;
    }
    return best && divide_among(it, best);
}

bool kiln_excitation_fits(const kiln_target *target, const kiln_group *group) {
    excitation it;
    return describe(target, group, 0, &it) && group->outputs.count == group->parts.count / 2;
}

double kiln_excitation_us(const kiln_target *target, const kiln_group *group, int64_t parts,
                          const int64_t *symbols) {
    excitation it;
    KILN_ASSERT(describe(target, group, parts, &it));
    const kiln_costs *costs = &target->costs;
    int64_t blocks = kiln_size_at(it.layers[0].images, symbols) * it.cluster;
    double bytes =
        (double)(4 * parts * it.channels * kiln_ceil_div(blocks, target->multiprocessors));
    return costs->launch_us + bytes / it.cluster / costs->l2_bytes_per_us;
}

static void define_layer(kiln_kernel *kernel, const char *name, const kiln_product *layer,
                         int team) {
    kiln_weight_layout rows = kiln_product_rows(layer, 16, 16);
    kiln_view view = kiln_product_pack(kernel, layer, &rows);
    kiln_define_pointer(kernel, kiln_format(kernel->arena, "%s_WEIGHTS", name), &view, layer->type);
    kiln_define(kernel, kiln_format(kernel->arena, "%s_TEAM", name), team);
}

static kiln_walk walk_of(const kiln_value *pixel, int lanes) {
    kiln_walk walk = {&pixel->shape};
    kiln_walk_add_range(&walk, 0, 1, 1);
    kiln_walk_add_range(&walk, 1, 2, lanes);
    return walk;
}

void kiln_make_excitation(const kiln_target *target, const kiln_group *group, const kiln_view *sums,
                          int64_t parts, kiln_program_builder *out) {
    excitation it;
    KILN_ASSERT(describe(target, group, parts, &it));
    const kiln_node *first = it.layers[0].anchor, *second = it.layers[1].anchor;
    kiln_group layers = *group;
    layers.anchor = second;
    layers.outputs.items += layers.outputs.count - 1, layers.outputs.count = 1;
    kiln_kernel *kernel = kiln_kernel_begin(target, &layers, out);
    const kiln_constant_macro macros[] = {{"CHANNELS", it.channels}, {"HIDDEN", it.hidden},
                                          {"FILTERS", it.filters},   {"CLUSTER", it.cluster},
                                          {"BLOCK", it.block},       {"PARTS", sums ? parts : 1}};
    kiln_define_all(kernel, macros, KILN_COUNT(macros));
    kiln_define_text(kernel, "OPERAND", kiln_cuda_stored_type(it.layers[0].type));
    define_layer(kernel, "FIRST", &it.layers[0], it.teams[0]);
    define_layer(kernel, "SECOND", &it.layers[1], it.teams[1]);
    kiln_walk walks[] = {walk_of(first->in[0], 4), walk_of(first->out[0], 1),
                         walk_of(second->out[0], 1)};
    if (sums) {
        const kiln_dim *size = group->anchor->out[0]->shape.dim;
        kiln_define_pointer(kernel, "SUMS", sums, KILN_FLOAT32);
        kiln_define(kernel, "PIXELS", kiln_dim_usual(size[2]) * kiln_dim_usual(size[3]));
    } else {
        kiln_emit_reader_over(kernel, "read", first->in[0], &walks[0]);
    }
    kiln_emit_preloaded_map(kernel, "activate", first->out[0], second->in[0], &walks[1]);
    kiln_emit_preloaded_writer(kernel, "write", second->out[0], &walks[2], KILN_PRELOAD_WEIGHTS);
    kiln_define_upcoming_weights(kernel);
    kernel->launch.block = it.block;
    kernel->launch.cluster = it.cluster > 1 ? it.cluster : 0;
    kernel->launch.grid[0] = kiln_dim_times(it.layers[0].images, it.cluster);
    kiln_kernel_finish(kernel, "excite.cu");
}

static bool applies(const kiln_target *target, const kiln_group *group) {
    return group->parts.count == 2 && kiln_excitation_fits(target, group);
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    if (applies(target, group))
        KILN_PUSH(arena, offers,
                  (kiln_offer){{&form}, kiln_excitation_us(target, group, 0, symbols)});
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    if (tactic.form != &form || !applies(target, group)) return false;
    kiln_make_excitation(target, group, NULL, 0, out);
    return true;
}

const kiln_cuda_family kiln_cuda_excite = {&form, list, make};
