// Attention's two products by wgmma, and the rings of tiles that TMA fills for them.
#pragma once
#include "running_softmax.cuh"

// A row wider than the swizzle is held as panels.
constexpr int KEY_PANELS = (KEY_STEPS * 32 + KEY_WIDTH - 1) / KEY_WIDTH;
constexpr int VALUE_PANELS = (VALUE_STEPS * 32 + VALUE_WIDTH - 1) / VALUE_WIDTH;
constexpr int QUERY_BYTES = KEY_PANELS * QUERIES * KEY_WIDTH,
              KEY_BYTES = KEY_PANELS * KEYS * KEY_WIDTH;
constexpr int VALUE_BYTES = VALUE_PANELS * KEYS * VALUE_WIDTH, GROUPS = WARPS / 4;

template <int SIZE> struct Barriers {
    u64 of_full[SIZE], of_empty[SIZE];

    DEVICE u32 full(Ring<SIZE> at) const { return shared_address(&of_full[at.stage]); }
    DEVICE u32 empty(Ring<SIZE> at) const { return shared_address(&of_empty[at.stage]); }

    DEVICE void init(int arrivals) const {
        if (threadIdx.x >= SIZE) return;
        barrier_init(full({threadIdx.x}), arrivals);
        barrier_init(empty({threadIdx.x}), WARPS);
    }
    DEVICE void wait_until_full(Ring<SIZE> at) const { barrier_wait(full(at), at.phase); }
    DEVICE void wait_until_empty(Ring<SIZE> at) const { barrier_wait(empty(at), at.phase ^ 1); }
    DEVICE void release(Ring<SIZE> &at) const {
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(empty(at));
        at.advance();
    }
};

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

// For a warpgroup's 64 of the queries.
DEVICE void start_scoring(Scores &scores, const char *query_tile, int group, const char *key_tile) {
    const u64 queries = describe<KEY_WIDTH>(shared_address(query_tile) + group * 64 * KEY_WIDTH);
    const u64 keys = describe<KEY_WIDTH>(shared_address(key_tile));
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 32 * KEY_STEPS; k += 32)
        wgmma((float(&)[KEYS / 2]) scores,
              queries + (k / KEY_WIDTH * QUERIES * KEY_WIDTH + k % KEY_WIDTH) / 16,
              keys + (k / KEY_WIDTH * KEYS * KEY_WIDTH + k % KEY_WIDTH) / 16, k > 0);
    wgmma_commit();
}

using Weights = u32[KEYS / 16][4];

DEVICE void pack(Weights &weights, const Scores &scores) {
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) pack_weights(weights[k], scores[0], k);
    pin(weights);
}

// One instruction covers COLUMNS of the values: a panel, or all of them.
template <int COLUMNS>
DEVICE void start_weighing(Result &result, Weights &weights, const char *tile) {
    auto &sums = (float(&)[8 * VALUE_STEPS]) result;
    const u64 values = describe<VALUE_WIDTH>(shared_address(tile), 8 * VALUE_WIDTH,
                                             2 * COLUMNS > VALUE_WIDTH ? KEYS * VALUE_WIDTH : 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) {
        UNROLL
        for (int panel = 0; panel < 16 * VALUE_STEPS / COLUMNS; panel++)
            wgmma((float(&)[COLUMNS / 2]) sums[panel * COLUMNS / 2], weights[k],
                  values + (panel * KEYS + 16 * k) * VALUE_WIDTH / 16);
    }
    wgmma_commit();
}
