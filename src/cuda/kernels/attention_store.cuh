// How the kernels for short attention write their result.
#pragma once
#include "attention.cuh"

constexpr int STAGED_STEPS = VALUE_STEPS < 4 ? VALUE_STEPS : 4,
              RESULT_PITCH = STAGED_STEPS * 16 + 8;
using Softmax = RunningSoftmax<false, BIAS_KIND != NO_BIAS, ONE_PASS>;

// Through shared memory, so that each thread ends with 8 neighbours to store.
DEVICE void store(const Params &p, const Head &head, const Result &result, const Softmax &softmax,
                  int first_query, char *memory) {
    const u32 lane = threadIdx.x % 32;
    float *staging = (float *)memory + threadIdx.x / 32 * 16 * RESULT_PITCH;
    constexpr int PIECES = (VALUE_STEPS + STAGED_STEPS - 1) / STAGED_STEPS;
    float factors[2 * BLOCKS_M];
    UNROLL
    for (int r = 0; r < 2 * BLOCKS_M; r++) factors[r] = reciprocal_of(softmax.row_total(r));
    UNROLL
    for (int piece = 0; piece < BLOCKS_M * PIECES; piece++) {
        const int m = piece / PIECES, first_step = piece % PIECES * STAGED_STEPS;
        const int steps = min(STAGED_STEPS, VALUE_STEPS - first_step);
        UNROLL
        for (int i = 0; i < 4 * STAGED_STEPS; i++) {
            const int n = i / 2, half = i % 2;
            if (n >= 2 * steps) continue;
            const float *pair = &result[m][2 * first_step + n][2 * half];
            const float factor = factors[2 * m + half];
            *(float2 *)&staging[(8 * half + lane / 4) * RESULT_PITCH + 8 * n + lane % 4 * 2] =
                ZERO_NAN_ROWS && factor == 0 ? make_float2(0, 0)
                                             : make_float2(pair[0] * factor, pair[1] * factor);
        }
        __syncwarp();
        UNROLL
        for (int pass = 0; pass < STAGED_STEPS; pass++) {
            if (pass >= steps) continue;
            const int row = (32 * pass + lane) / (2 * steps),
                      column = (32 * pass + lane) % (2 * steps) * 8;
            float run[8];
            load_lanes<4>(&staging[row * RESULT_PITCH + column], run);
            load_lanes<4>(&staging[row * RESULT_PITCH + column + 4], run + 4);
            const int query = first_query + 16 * m + row;
            if (query < QUERY_COUNT && 16 * first_step + column < VALUE_SIZE)
                write_result(p, head.batch, head.head, query, 16 * first_step + column, run);
        }
        __syncwarp();
    }
}
