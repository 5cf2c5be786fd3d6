// What the attention kernels share: masks, the running softmax and the store. A warp holds
// BLOCKS_M x 16 queries by KEYS keys, in the layout that tensor cores leave.
#pragma once
#include "product.cuh"

// A bias that is the same for every query, such as a padding mask, is staged with the keys.
enum { NO_BIAS, KEY_BIAS, FULL_BIAS };

constexpr int QUERIES = 16 * BLOCKS_M * WARPS, KEY_STEPS = (KEY_SIZE + 15) / 16;
constexpr int RESULT_PITCH = VALUE_STEPS * 16 + 8;

using Scores = float[BLOCKS_M][KEYS / 8][4];
using Result = float[BLOCKS_M][2 * VALUE_STEPS][4];

struct Head {
    int batch, head, first_query;

    DEVICE float bias(const Params &p, int query, int key) const {
#if HAS_BIAS
        return to_float(BIAS[batch * BIAS_STRIDE_0 + head * BIAS_STRIDE_1 + query * BIAS_STRIDE_2 +
                             key * BIAS_STRIDE_3]);
#else
        return 0;
#endif
    }

    DEVICE int key_end(const Params &p) const {
        return CAUSAL && !ONE_PASS ? min(KEY_COUNT, first_query + QUERIES + CAUSAL_OFFSET)
                                   : KEY_COUNT;
    }
};

DEVICE Head find_head(const Params &p, u32 item) {
    const u32 per_head = ceil_div(QUERY_COUNT, QUERIES), heads = HEADS;
    if (BACKWARDS) item = ITEMS - 1 - item;
    return {(int)(item / per_head / heads), (int)(item / per_head % heads),
            (int)(item % per_head * QUERIES)};
}

// Without a bias the scale is left to the exponent, where it is free.
DEVICE void mask(const Params &p, const Head &head, Scores &scores, const float *biases,
                 int first_query, int first_key) {
    const int lane = threadIdx.x % 32;
    const bool ragged = BIAS_KIND != KEY_BIAS && KEY_COUNT % KEYS && first_key + KEYS > KEY_COUNT;
    const bool diagonal = CAUSAL && first_key + KEYS - 1 > first_query + CAUSAL_OFFSET;
    const auto each = [&](auto change) {
        UNROLL
        for (int i = 0; i < BLOCKS_M * KEYS / 2; i++) {
            const int m = i / (KEYS / 2), n = i % (KEYS / 2) / 4;
            change(scores[m][n][i % 4], first_query + 16 * m + i % 4 / 2 * 8 + lane / 4,
                   8 * n + lane % 4 * 2 + i % 2);
        }
    };
    if (BIAS_KIND == KEY_BIAS)
        each([&](float &s, int, int key) { s = fmaf(s, SCALE, biases[key]); });
    if (BIAS_KIND == FULL_BIAS)
        each([&](float &s, int query, int key) {
            s = fmaf(
                s, SCALE,
                head.bias(p, min(query, QUERY_COUNT - 1), min(first_key + key, KEY_COUNT - 1)));
        });
    if (ragged || diagonal)
        each([&](float &s, int query, int key) {
            if (first_key + key >= KEY_COUNT || (CAUSAL && first_key + key > query + CAUSAL_OFFSET))
                s = -INFINITY;
        });
}

// A thread's view of its rows' running maxima and sums.
struct Softmax {
    float peak[2 * BLOCKS_M], total[2 * BLOCKS_M];

    DEVICE Softmax() {
        UNROLL
        for (int r = 0; r < 2 * BLOCKS_M; r++) peak[r] = -INFINITY, total[r] = 0;
    }

    // Padding adds nothing to a row that has met a live key; a row that has not must still see it.
    DEVICE bool can_skip(const float *biases) const {
        bool idle = true;
        for (int i = threadIdx.x % 32; i < KEYS; i += 32) idle &= biases[i] < -1e30f;
        UNROLL
        for (int r = 0; r < 2 * BLOCKS_M; r++) idle &= peak[r] > -1e20f;
        return __all_sync(ALL_LANES, idle);
    }

    DEVICE void absorb(Scores &scores, Result &result) {
        constexpr float FACTOR = BIAS_KIND == NO_BIAS ? SCALE * LOG2_E : LOG2_E;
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
            const float base = top == -INFINITY ? 0 : top;
            float sums[2] = {};
            UNROLL
            for (int i = 0; i < KEYS / 4; i++) {
                float &s = row[i / 2][at + i % 2];
                // A bias can be so large that scaling before the subtraction would overflow.
                s = approximate_exp2(BIAS_KIND == NO_BIAS ? fmaf(s, FACTOR, -base * FACTOR)
                                                          : (s - base) * FACTOR);
                sums[i % 2] += s;
            }
            if (!ONE_PASS) {
                const float decay = approximate_exp2((peak[r] - base) * FACTOR);
                total[r] *= decay;
                UNROLL
                for (int i = 0; i < 4 * VALUE_STEPS; i++) result[r / 2][i / 2][at + i % 2] *= decay;
            }
            peak[r] = top, total[r] += sums[0] + sums[1];
        }
    }

    DEVICE float reciprocal(int r) const {
        float sum = total[r] + __shfl_xor_sync(ALL_LANES, total[r], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        return ZERO_MASKED_ROWS && sum == 0 ? 0 : approximate_reciprocal(sum);
    }
};

// Keys 16 k to 16 k + 15 of one block's weights, as the first operand of a product.
DEVICE void pack_weights(u32 (&a)[4], const float (&weights)[KEYS / 8][4], int k) {
    UNROLL
    for (int i = 0; i < 4; i++)
        a[i] = pack2<OPERAND>(weights[2 * k + i / 2][i % 2 * 2],
                              weights[2 * k + i / 2][i % 2 * 2 + 1]);
}

// Through shared memory, so that each thread ends with 8 neighbours to store.
DEVICE void store(const Params &p, const Head &head, const Result &result, const Softmax &softmax,
                  int first_query, char *memory) {
    const u32 lane = threadIdx.x % 32;
    float *staging = (float *)memory + threadIdx.x / 32 * 16 * RESULT_PITCH;
    UNROLL
    for (int m = 0; m < BLOCKS_M; m++) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            const float factor = softmax.reciprocal(2 * m + half);
            UNROLL
            for (int n = 0; n < 2 * VALUE_STEPS; n++)
                *(float2 *)&staging[(8 * half + lane / 4) * RESULT_PITCH + 8 * n + lane % 4 * 2] =
                    make_float2(result[m][n][2 * half] * factor,
                                result[m][n][2 * half + 1] * factor);
        }
        __syncwarp();
        UNROLL
        for (int pass = 0; pass < VALUE_STEPS; pass++) {
            const int row = (32 * pass + lane) / (2 * VALUE_STEPS),
                      column = (32 * pass + lane) % (2 * VALUE_STEPS) * 8;
            float run[8];
            load_lanes<4>(&staging[row * RESULT_PITCH + column], run);
            load_lanes<4>(&staging[row * RESULT_PITCH + column + 4], run + 4);
            const int query = first_query + 16 * m + row;
            if (query < QUERY_COUNT && column < VALUE_SIZE)
                write_result(p, head.batch, head.head, query, column, run);
        }
        __syncwarp();
    }
}
