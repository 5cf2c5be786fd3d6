// The running softmax of fused attention. A warp holds BLOCKS_M x 16 queries by KEYS keys, in the
// layout that tensor cores leave. A score times SCORE_FACTOR, which is positive, is in bits.
#pragma once
#include "product.cuh"

using Scores = float[BLOCKS_M][KEYS / 8][4];
// Only wgmma can leave out the last half of a step.
#ifndef RESULT_COLUMNS
#define RESULT_COLUMNS (16 * VALUE_STEPS)
#endif
using Result = float[BLOCKS_M][RESULT_COLUMNS / 8][4];

// A thread's view of its rows' running maxima and sums. With IS_LAZY a peak stays until a score
// passes it by 8 bits, which spares most rescaling. With IS_BIASED scores may be huge.
template <bool IS_LAZY, bool IS_BIASED = false, bool IS_ONE_PASS = false> struct RunningSoftmax {
    float peak[2 * BLOCKS_M], total[2 * BLOCKS_M], decay[2 * BLOCKS_M];

    DEVICE RunningSoftmax() {
        UNROLL
        for (int r = 0; r < 2 * BLOCKS_M; r++) peak[r] = -INFINITY, total[r] = decay[r] = 0;
    }

    // Turns scores into weights. What earlier ones have added up to must then be rescaled.
    DEVICE void absorb(Scores &scores) {
        const float FACTOR = SCORE_FACTOR;
        UNROLL
        for (int r = 0; r < 2 * BLOCKS_M; r++) {
            const int at = r % 2 * 2;
            auto &row = scores[r / 2];
            float top = peak[r], other = -INFINITY;
            UNROLL
            for (int n = 0; n < KEYS / 8; n++)
                top = fmaxf(top, row[n][at]), other = fmaxf(other, row[n][at + 1]);
            top = fmaxf(top, other);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            if (IS_LAZY && (top - peak[r]) * FACTOR <= 8) top = peak[r];
            const float base = top == -INFINITY ? 0 : top;
            float sums[2] = {};
            UNROLL
            for (int i = 0; i < KEYS / 4; i++) {
                float &s = row[i / 2][at + i % 2];
                // A bias can be so large that scaling before the subtraction would overflow.
                s = approximate_exp2(IS_BIASED ? (s - base) * FACTOR
                                               : fmaf(s, FACTOR, -base * FACTOR));
                sums[i % 2] += s;
            }
            if (!IS_ONE_PASS) decay[r] = approximate_exp2((peak[r] - base) * FACTOR);
            peak[r] = top, total[r] = fmaf(total[r], decay[r], sums[0] + sums[1]);
        }
    }

    DEVICE void rescale(Result &result) const {
        bool has_moved = false;
        UNROLL
        for (int r = 0; r < 2 * BLOCKS_M; r++) has_moved |= decay[r] != 1;
        if (IS_LAZY && !__any_sync(ALL_LANES, has_moved)) return;
        UNROLL
        for (int i = 0; i < BLOCKS_M * RESULT_COLUMNS / 2; i++) {
            const int m = i / (RESULT_COLUMNS / 2);
            result[m][i / 4 % (RESULT_COLUMNS / 8)][i % 4] *= decay[2 * m + i % 4 / 2];
        }
    }

    DEVICE float row_total(int r) const {
        const float sum = total[r] + __shfl_xor_sync(ALL_LANES, total[r], 1);
        return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
    }
};

// Keys 16 k to 16 k + 15 of one block's weights, as the first operand of a product.
DEVICE void pack_weights(u32 (&a)[4], const float (&weights)[KEYS / 8][4], int k) {
    UNROLL
    for (int i = 0; i < 4; i++)
        a[i] = pack2<OPERAND>(weights[2 * k + i / 2][i % 2 * 2],
                              weights[2 * k + i / 2][i % 2 * 2 + 1]);
}

// Hides all but the keys from `begin` up to `end`, counted within the block, from row r.
template <bool HAS_BEGIN> DEVICE void keep_keys(Scores &scores, int r, int begin, int end) {
    const int own = threadIdx.x % 4 * 2;
    UNROLL
    for (int i = 0; i < KEYS / 4; i++) {
        const int place = i / 2 * 8 + i % 2;
        if (place >= end - own || (HAS_BEGIN && place < begin - own))
            scores[r / 2][i / 2][r % 2 * 2 + i % 2] = -INFINITY;
    }
}
