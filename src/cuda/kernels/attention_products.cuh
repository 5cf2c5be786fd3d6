// Attention's two products by wgmma, and the rings of tiles that TMA fills for them.
#pragma once
#include "attention_rings.cuh"
#include "running_softmax.cuh"

// A row wider than the swizzle is held as panels.
constexpr int KEY_PANELS = (KEY_STEPS * 32 + KEY_WIDTH - 1) / KEY_WIDTH;
constexpr int VALUE_PANELS = (VALUE_STEPS * 32 + VALUE_WIDTH - 1) / VALUE_WIDTH;
constexpr int QUERY_BYTES = KEY_PANELS * QUERIES * KEY_WIDTH,
              KEY_BYTES = KEY_PANELS * KEYS * KEY_WIDTH;
constexpr int VALUE_BYTES = VALUE_PANELS * KEYS * VALUE_WIDTH, GROUPS = WARPS / 4;

struct Rings {
    Ring<QUERY_STAGES> queries;
    Ring<STAGES> keys, values;
};

template <int PANELS, int TILE_ROWS, int WIDTH, int ELEMENT_BYTES = 2>
DEVICE void load_panels(char *to, const TensorMap *map, u32 full, int column, int row, int head,
                        int batch) {
    UNROLL
    for (int i = 0; i < PANELS; i++)
        tma_load(shared_address(to) + i * TILE_ROWS * WIDTH, map, full,
                 column + i * WIDTH / ELEMENT_BYTES, row, head, batch);
}

// A descriptor's upper half is constant, and sums that stay out of it take fewer instructions.
DEVICE u64 moved(u64 descriptor, u32 sixteens) {
    return descriptor >> 32 << 32 | ((u32)descriptor + sixteens);
}
template <int WIDTH, int STAGE_COUNT, int BYTES>
DEVICE u64 describe_stage(const char (&tiles)[STAGE_COUNT][BYTES], u32 stage, u32 panel = 16) {
    return moved(describe<WIDTH>(shared_address(tiles), 8 * WIDTH, panel), stage * (BYTES / 16));
}

// The tiles at the rings' places, and of the queries a warpgroup's 64.
template <class Shared> DEVICE u64 queries_at(const Shared &shared, const Rings &at, int group) {
    return moved(describe_stage<KEY_WIDTH>(shared.queries, at.queries.stage),
                 group * 4 * KEY_WIDTH);
}
template <class Shared> DEVICE u64 keys_at(const Shared &shared, const Rings &at) {
    return describe_stage<KEY_WIDTH>(shared.keys, at.keys.stage);
}
template <class Shared> DEVICE u64 values_at(const Shared &shared, const Rings &at) {
    return describe_stage<VALUE_WIDTH>(shared.values, at.values.stage, KEYS * VALUE_WIDTH);
}

DEVICE void start_scoring(Scores &scores, u64 queries, u64 keys) {
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 32 * KEY_STEPS; k += 32)
        wgmma((float(&)[KEYS / 2]) scores,
              moved(queries, (k / KEY_WIDTH * QUERIES * KEY_WIDTH + k % KEY_WIDTH) / 16),
              moved(keys, (k / KEY_WIDTH * KEYS * KEY_WIDTH + k % KEY_WIDTH) / 16), k > 0);
    wgmma_commit();
}

using Weights = u32[KEYS / 16][4];

DEVICE void pack(Weights &weights, const Scores &scores) {
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) pack_weights(weights[k], scores[0], k);
    pin(weights);
}

DEVICE void start_weighing(Result &result, Weights &weights, u64 values) {
    wgmma_fence();
    UNROLL
    for (int k = 0; k < KEYS / 16; k++)
        wgmma((float(&)[RESULT_COLUMNS / 2]) result, weights[k], moved(values, k * VALUE_WIDTH));
    wgmma_commit();
}
