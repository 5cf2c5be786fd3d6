// The softmax of long attention, in as few instructions for each score as will do. A row's peak
// stays until a score passes it by HEADROOM bits, so most blocks of keys need only be checked.
#pragma once
#include "running_softmax.cuh"

struct LazySoftmax {
    static constexpr int HEADROOM = 8, LOWEST = -0x7FFFFFFF - 1;

    float peak[2], offset[2], total[2], decay[2];
    int limit[2];
    bool has_moved;

    DEVICE LazySoftmax() {
        UNROLL
        for (int r = 0; r < 2; r++)
            peak[r] = -INFINITY, offset[r] = total[r] = 0, limit[r] = LOWEST;
    }

    // Positive floats are ordered as their bits are, and one instruction compares three integers.
    // Where the limit would be negative, every score reaches it.
    DEVICE bool reaches_limit(const Scores &scores) const {
        bool reaches = false;
        UNROLL
        for (int r = 0; r < 2; r++) {
            int tops[2] = {LOWEST, LOWEST};
            UNROLL
            for (int n = 0; n < KEYS / 8; n++)
                tops[n % 2] = max(max(tops[n % 2], __float_as_int(scores[0][n][2 * r])),
                                  __float_as_int(scores[0][n][2 * r + 1]));
            reaches |= max(tops[0], tops[1]) >= limit[r];
        }
        return __any_sync(ALL_LANES, reaches);
    }

    // Raises the peaks if these scores need that. The result so far must then be rescaled.
    DEVICE void follow(const Scores &scores) {
        const float FACTOR = SCORE_FACTOR;
        has_moved = reaches_limit(scores);
        if (!has_moved) return;
        UNROLL
        for (int r = 0; r < 2; r++) {
            float top = peak[r], other = -INFINITY;
            UNROLL
            for (int n = 0; n < KEYS / 8; n++)
                top = fmaxf(top, scores[0][n][2 * r]),
                other = fmaxf(other, scores[0][n][2 * r + 1]);
            top = fmaxf(top, other);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            const float base = top == -INFINITY ? 0 : top, highest = top + HEADROOM / FACTOR;
            decay[r] = approximate_exp2((peak[r] - base) * FACTOR);
            peak[r] = top, offset[r] = -base * FACTOR, total[r] *= decay[r];
            limit[r] = highest > 0 ? __float_as_int(highest) : LOWEST;
        }
    }

    // Turns scores into weights.
    DEVICE void weigh(Scores &scores) {
        UNROLL
        for (int i = 0; i < KEYS / 2; i++) {
            float &s = scores[0][i / 4][i % 4];
            s = approximate_exp2(fmaf(s, SCORE_FACTOR, offset[i % 4 / 2]));
            total[i % 4 / 2] += s;
        }
    }

    DEVICE void rescale(Result &result) const {
        if (!has_moved) return;
        UNROLL
        for (int i = 0; i < RESULT_COLUMNS / 2; i++) result[0][i / 4][i % 4] *= decay[i % 4 / 2];
    }

    DEVICE float row_total(int r) const {
        const float sum = total[r] + __shfl_xor_sync(ALL_LANES, total[r], 1);
        return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
    }
};
