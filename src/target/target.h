/* A target: what a card or a CPU can do, and what that costs. It never changes, and needs no such
 * device to be present, so everything from the passes to the kernels' source depends on it alone.
 */
#pragma once

#include "base/arena.h"
#include "target/costs.h"

/* Instructions, with the first and the last architecture on which kernels use them. A kernel sees
 * each as a macro, such as HAS_WGMMA. Blackwell has clusters and TMA, but none has run ours. */
#define KILN_INSTRUCTIONS(X)                                                                       \
    X(ASYNC_COPY, 80, 999)                                                                         \
    X(BF16, 80, 999) /* products and conversions; a CPU may have this one */                       \
    X(TF32, 80, 999)                                                                               \
    X(DEEP_MMA, 80, 999) /* mma.sync over 32 bytes of depth */                                     \
    X(NAN_MINMAX, 80, 999)                                                                         \
    X(FP8, 89, 999) /* conversions, and products of some kind */                                   \
    X(FP8_MMA, 89, 999)                                                                            \
    X(DEPENDENT_LAUNCH, 90, 999)                                                                   \
    X(BULK_PREFETCH, 90, 999)                                                                      \
    X(CLUSTERS, 90, 90)                                                                            \
    X(TMA, 90, 90)                                                                                 \
    X(WGMMA, 90, 90)                                                                               \
    X(WGMMA_UINT8, 90, 90)

#define KILN_INSTRUCTION_NAME(name, first, last) KILN_HAS_##name,
typedef enum {
    KILN_INSTRUCTIONS(KILN_INSTRUCTION_NAME)
        KILN_HAS_OWN_MEMORY,    /* which the host reaches by copies */
    KILN_HAS_STREAMS,           /* launches return at once, and may run side by side */
    KILN_HAS_GENERATED_KERNELS, /* each is compiled for its group, and kept in the plan */
    KILN_HAS_NARROW_FLOATS,     /* any kernel takes 16-bit floats, so none is widened */
    KILN_HAS_TENSOR_CORES
} kiln_feature;

enum { KILN_OLDEST_SM = 75 };
enum { KILN_PORTABLE_CLUSTER = 8 }; /* blocks; every card that has clusters runs this many */

typedef struct {
    const char *name;      /* "cpu", "sm_90": a plan has one program for each */
    const char *processor; /* "NVIDIA H100" */
    enum { KILN_BACKEND_CPU, KILN_BACKEND_CUDA } backend;
    uint32_t features;       /* a bit for each kiln_feature */
    int eight_bit_alignment; /* divides an 8-bit product's channels, and twice its filters */
    kiln_costs costs;

    /* A CPU's */
    const struct kiln_isa *isa;
    int threads;

    /* A card's */
    int sm;         /* 90 for sm_90 */
    int feature_sm; /* to which its features were limited; only a label for caches */
    int multiprocessors, shared_bytes_per_block, largest_cluster;
    int64_t l2_bytes;
    int driver_version; /* as 13000; 0 for a card that is not present */
} kiln_target;

static inline bool kiln_target_has(const kiln_target *target, kiln_feature feature) {
    return target->features >> feature & 1;
}

/* What a card says of itself. */
typedef struct {
    const char *name;
    int sm, multiprocessors, shared_bytes_per_block;
    int64_t l2_bytes;
    int driver_version;
} kiln_card;

const kiln_target *kiln_cpu_target(kiln_arena *arena, const char *processor,
                                   const struct kiln_isa *isa, bool has_bf16, int threads);
const kiln_target *kiln_card_target(kiln_arena *arena, const kiln_card *card);
/* The card of that architecture that is most used for inference. Raises if there is none. */
const kiln_target *kiln_typical_target(kiln_arena *arena, int sm);

/* Each gives a target that can do less: with no instruction that is newer than that architecture's,
 * none that this version of NVRTC (as 12040) lacks, or no cluster above the portable size. */
const kiln_target *kiln_target_up_to(kiln_arena *arena, const kiln_target *target, int sm);
const kiln_target *kiln_target_for_compiler(kiln_arena *arena, const kiln_target *target,
                                            int version);
const kiln_target *kiln_target_with_portable_clusters(kiln_arena *arena, const kiln_target *target);

/* Whether code that was compiled for that architecture loads on the target. */
bool kiln_target_runs_code_for(const kiln_target *target, int sm);

/* Whether a 16-bit depthwise convolution and a pointwise one after it can be one kernel. */
bool kiln_target_joins_separable(const kiln_target *target, int64_t taps, int64_t channels,
                                 int64_t filters);
