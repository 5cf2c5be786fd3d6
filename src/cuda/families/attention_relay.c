/* Attention with no bias over many keys, on sm_90. */
#include "base/numbers.h"
#include "cuda/product/attention.h"
#include "cuda/product/relay.h"

#include <math.h>

enum { LEAST_KEYS = 512 };

static const kiln_tactic_form form = {"attention",
                                      {KILN_NUMBER(" relay w", kiln_relay, warps, 8, 12),
                                       KILN_NUMBER(" k", kiln_relay, keys, 64, 256),
                                       KILN_WORD(kiln_relay, overlaps, "", " overlap"),
                                       KILN_WORD(kiln_relay, takes_turns, "", " turns"),
                                       KILN_WORD(kiln_relay, is_lazy, "", " lazy")}};

static bool complete(const kiln_target *target, const kiln_group *group, kiln_relay *relay) {
    const kiln_node *anchor = group->anchor;
    return kiln_attention_fits_maps(target, group) && anchor->in_count == 3 &&
           kiln_relay_complete(target, (int)kiln_dim_usual(anchor->in[1]->shape.dim[3]),
                               (int)kiln_dim_usual(anchor->in[2]->shape.dim[3]), relay);
}

static kiln_attention_tiling tiling_of(const kiln_relay *relay) {
    return (kiln_attention_tiling){relay->warps,      1, relay->keys,
                                   relay->value_size, 1, relay->shared_bytes};
}

static double estimate_us(const kiln_target *target, const kiln_node *anchor,
                          const kiln_relay *relay, const int64_t *symbols) {
    const kiln_costs *costs = &target->costs;
    kiln_attention_tiling t = tiling_of(relay);
    double rounds =
        (double)kiln_dim_eval(kiln_attention_items(anchor, &t), symbols) / target->multiprocessors;
    rounds = anchor->attrs.attention.causal ? fmax(rounds, 1) : ceil(rounds);
    double tensor = t.keys * (double)(kiln_round_up(relay->key_size, 16) + relay->value_size) / 32;
    double softmax = t.keys * costs->attention_key;
    double pass = t.warps / 4.0 * (fmax(tensor, softmax) + 0.25 * fmin(tensor, softmax)) + 150;
    return costs->launch_us +
           rounds * (kiln_attention_passes(anchor, &t, symbols) * pass + costs->attention_item) /
               costs->cycles_per_us;
}

static void list(const kiln_target *target, const kiln_group *group, const int64_t *symbols,
                 kiln_arena *arena, kiln_offers *offers) {
    static const int runs[] = {64, 80, 96, 128, 176, 192};
    if (!kiln_attention_fits_maps(target, group) ||
        kiln_dim_eval(group->anchor->in[1]->shape.dim[2], symbols) < LEAST_KEYS)
        return;
    static const kiln_relay kinds[] = {{8, 0, 1, 1, 1},  {8, 0, 1, 0, 1},  {8, 0, 1, 1, 0},
                                       {12, 0, 1, 1, 1}, {12, 0, 1, 0, 1}, {12, 0, 0, 1, 1}};
    for (size_t kind = 0; kind < KILN_COUNT(kinds); kind++) {
        int found = 0;
        for (size_t i = KILN_COUNT(runs); i-- > 0 && found < 3;) {
            kiln_relay relay = kinds[kind];
            relay.keys = runs[i];
            if (!complete(target, group, &relay)) continue;
            found++;
            KILN_PUSH(arena, offers,
                      (kiln_offer){kiln_tactic_of(&form, &relay),
                                   estimate_us(target, group->anchor, &relay, symbols)});
        }
    }
}

static bool make(const kiln_target *target, const kiln_group *group, kiln_tactic tactic,
                 kiln_program_builder *out) {
    static const char *const maps[] = {"Q_MAP", "K_MAP", "V_MAP"};
    kiln_relay relay = {0};
    if (!kiln_tactic_read(tactic, &form, &relay) || !complete(target, group, &relay)) return false;
    const kiln_node *anchor = group->anchor;
    kiln_attention_tiling t = tiling_of(&relay);
    kiln_kernel *kernel = kiln_kernel_begin(target, group, out);
    kiln_attention_define(kernel, &t);
    kiln_emit_writer(kernel, "write_four", anchor->out[0], 3, 4);
    kiln_relay_define(kernel, &relay);
    for (int i = 0; i < 3; i++)
        kiln_define_strided_map(
            kernel, maps[i], kiln_group_input(group, anchor->in[i]), (const int[]){3, 2, 1, 0}, 4,
            i < 2 ? relay.key_width : relay.value_width, i ? relay.keys : 16 * relay.warps);
    kiln_dim items = kiln_attention_items(anchor, &t);
    kernel->launch.grid[0] =
        kiln_dim_min(items, kiln_dim_constant(kiln_dims_of(items), target->multiprocessors));
    kiln_kernel_finish(kernel, "attention_relay.cu");
    return true;
}

const kiln_cuda_family kiln_cuda_attention_relay = {&form, list, make};
