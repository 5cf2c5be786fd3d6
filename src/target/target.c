#include "target/target.h"

#include "base/numbers.h"
#include "base/text.h"

#define BIT(feature) (1u << KILN_HAS_##feature)

enum { JETSON_ORIN = 87 };

static const uint32_t of_every_card = BIT(OWN_MEMORY) | BIT(STREAMS) | BIT(GENERATED_KERNELS) |
                                      BIT(NARROW_FLOATS) | BIT(TENSOR_CORES);

/* From NVIDIA's data sheets. */
static const struct typical_card {
    const char *name;
    int sm, multiprocessors, shared_kib, l2_mib, megahertz, gigabytes_per_second;
} typical_cards[] = {
    {"NVIDIA T4", 75, 40, 64, 4, 1590, 320},
    {"NVIDIA A100", 80, 108, 163, 40, 1410, 2039},
    {"NVIDIA A10", 86, 72, 99, 6, 1695, 600},
    {"Jetson AGX Orin", JETSON_ORIN, 16, 163, 4, 1300, 205},
    {"NVIDIA L4", 89, 58, 99, 48, 2040, 300},
    {"NVIDIA H100", 90, 132, 227, 50, 1980, 3350},
    {"NVIDIA B200", 100, 148, 227, 126, 1965, 8000},
    {"NVIDIA B300", 103, 148, 227, 126, 1965, 8000},
    {"Jetson AGX Thor", 110, 20, 227, 32, 1570, 273},
    {"GeForce RTX 5090", 120, 170, 99, 96, 2410, 1792},
    {"NVIDIA GB10", 121, 48, 99, 24, 2400, 273},
};

/* Of that architecture, or else of the newest before it. */
static const struct typical_card *nearest_card(int sm) {
    const struct typical_card *card = typical_cards;
    while (card + 1 < typical_cards + KILN_COUNT(typical_cards) && card[1].sm <= sm) card++;
    return card;
}

static uint32_t card_features(int sm) {
    uint32_t features = of_every_card;
#define ADD_IF_PRESENT(name, first, last) features |= sm >= (first) && sm <= (last) ? BIT(name) : 0;
    KILN_INSTRUCTIONS(ADD_IF_PRESENT)
    return features;
}

/* The costs were fitted to an H100. Another card's follow from its data sheet and its size. */
static kiln_costs card_costs(const kiln_target *target) {
    const struct typical_card *fitted = nearest_card(90), *like = nearest_card(target->sm);
    kiln_costs costs = kiln_h100_costs;
    costs.cycles_per_us *= (double)like->megahertz / fitted->megahertz;
    costs.bytes_per_us *= (double)like->gigabytes_per_second / fitted->gigabytes_per_second *
                          target->multiprocessors / like->multiprocessors;
    costs.flops_per_us *= (double)target->multiprocessors / fitted->multiprocessors /
                          (kiln_target_has(target, KILN_HAS_WGMMA) ? 1 : 3);
    return kiln_adjusted_costs(costs);
}

static const kiln_target *finish_card(kiln_arena *arena, kiln_target target) {
    if (!kiln_target_has(&target, KILN_HAS_CLUSTERS)) target.largest_cluster = 1;
    target.costs = card_costs(&target);
    return kiln_copy(arena, &target, 1, sizeof target);
}

const kiln_target *kiln_card_target(kiln_arena *arena, const kiln_card *card) {
    kiln_target target = {.name = kiln_format(arena, "sm_%d", card->sm),
                          .processor = kiln_format(arena, "%s", card->name),
                          .backend = KILN_BACKEND_CUDA,
                          .features = card_features(card->sm),
                          .eight_bit_alignment = 16,
                          .sm = card->sm,
                          .feature_sm = card->sm,
                          .multiprocessors = card->multiprocessors,
                          .shared_bytes_per_block = card->shared_bytes_per_block,
                          /* Only a driver can say whether the larger size fits. */
                          .largest_cluster = card->driver_version ? 2 * KILN_PORTABLE_CLUSTER
                                                                  : KILN_PORTABLE_CLUSTER,
                          .l2_bytes = card->l2_bytes,
                          .driver_version = card->driver_version};
    return finish_card(arena, target);
}

const kiln_target *kiln_typical_target(kiln_arena *arena, int sm) {
    const struct typical_card *card = nearest_card(sm);
    if (card->sm == sm)
        return kiln_card_target(arena,
                                &(kiln_card){card->name, sm, card->multiprocessors,
                                             card->shared_kib << 10, (int64_t)card->l2_mib << 20});
    kiln_text known = {.arena = kiln_scratch()};
    for (size_t i = 0; i < KILN_COUNT(typical_cards); i++)
        kiln_append(&known, "%ssm_%d", i ? ", " : "", typical_cards[i].sm);
    kiln_raise(KILN_ERROR_ARGUMENT, "there is no target sm_%d; choose from %s", sm, known.data);
}

const kiln_target *kiln_cpu_target(kiln_arena *arena, const char *processor,
                                   const struct kiln_isa *isa, bool has_bf16, int threads) {
    kiln_target target = {.name = "cpu",
                          .processor = processor,
                          .backend = KILN_BACKEND_CPU,
                          .features = has_bf16 ? BIT(BF16) : 0,
                          .eight_bit_alignment = 1,
                          .costs = kiln_cpu_costs,
                          .isa = isa,
                          .threads = threads};
    return kiln_copy(arena, &target, 1, sizeof target);
}

const kiln_target *kiln_target_up_to(kiln_arena *arena, const kiln_target *target, int sm) {
    if (sm >= target->feature_sm) return target;
    kiln_target limited = *target;
    limited.features &= card_features(sm);
    limited.feature_sm = sm;
    return finish_card(arena, limited);
}

/* Hopper's instructions need CUDA 12.1, and the 8-bit products that came later need 12.4. */
const kiln_target *kiln_target_for_compiler(kiln_arena *arena, const kiln_target *target,
                                            int version) {
    if (version >= 12040) return target;
    bool keeps_wgmma = version >= 12010 && kiln_target_has(target, KILN_HAS_WGMMA);
    kiln_target limited = keeps_wgmma || !kiln_target_has(target, KILN_HAS_FP8)
                              ? *target
                              : *kiln_target_up_to(arena, target, 86);
    limited.features &= ~(BIT(FP8_MMA) | BIT(WGMMA_UINT8));
    return finish_card(arena, limited);
}

const kiln_target *kiln_target_with_portable_clusters(kiln_arena *arena,
                                                      const kiln_target *target) {
    kiln_target limited = *target;
    limited.largest_cluster = KILN_PORTABLE_CLUSTER;
    return finish_card(arena, limited);
}

/* Code runs on later minor versions of its architecture, except to or from a Jetson. */
bool kiln_target_runs_code_for(const kiln_target *target, int sm) {
    return sm == target->sm || (sm < target->sm && sm / 10 == target->sm / 10 &&
                                sm != JETSON_ORIN && target->sm != JETSON_ORIN);
}

/* A warp has 16 channels and then 16 filters, and each layer must keep half of the warps busy. */
bool kiln_target_joins_separable(const kiln_target *target, int64_t taps, int64_t channels,
                                 int64_t filters) {
    enum { FEWEST_WARPS = 3, MOST_WARPS = 8, MOST_TAPS = 9 };
    int64_t warps = kiln_ceil_div(kiln_max(channels, filters), 16);
    return kiln_target_has(target, KILN_HAS_ASYNC_COPY) && taps <= MOST_TAPS &&
           channels % 16 == 0 && warps >= FEWEST_WARPS && warps <= MOST_WARPS &&
           kiln_min(channels, filters) >= 8 * warps;
}
