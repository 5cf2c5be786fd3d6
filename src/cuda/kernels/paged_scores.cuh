// Scores over a paged cache on tensor cores: the cap, the diagonal and the window.
#pragma once
#include "paged.cuh"

// A positive scale is left to the exponent, where it is free.
#define SCORE_FACTOR (HAS_CAP ? CAP * LOG2_E : SCALE_IS_POSITIVE ? SCALE * LOG2_E : LOG2_E)
#include "running_softmax.cuh"

// For the warp whose rows start at `first_row` of the tile.
DEVICE void mask(const Tile &tile, Scores &scores, int first_row, int first_key) {
    if constexpr (HAS_CAP || !SCALE_IS_POSITIVE) {
        UNROLL
        for (int i = 0; i < BLOCKS_M * KEYS / 2; i++) {
            float &s = scores[i / (KEYS / 2)][i % (KEYS / 2) / 4][i % 4];
            s = HAS_CAP ? approximate_tanh(s * (SCALE / CAP)) : s * SCALE;
        }
    }
    if (first_key + KEYS - 1 <= tile.position(first_row) &&
        first_key >= first_seen_by(tile.position(first_row + 16 * BLOCKS_M - 1)))
        return;
    UNROLL
    for (int r = 0; r < 2 * BLOCKS_M; r++) {
        const int position = tile.position(first_row + 8 * r + threadIdx.x % 32 / 4);
        keep_keys<WINDOW != 0>(scores, r, first_seen_by(position) - first_key,
                               position + 1 - first_key);
    }
}
