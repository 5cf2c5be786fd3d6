// A warp's share of the tile, BLOCKS_M x 16 rows by BLOCKS_N x 8 columns, and the fragments that it
// multiplies: FRAGMENT_BYTES of K at a time, from a stage to registers to the sums.
#pragma once
#include "mma_feed.cuh"

constexpr int BLOCKS_M = TILE_M / WARPS_M / 16, BLOCKS_N = TILE_N / WARPS_N / 8;

using Sums = SUM[BLOCKS_M][BLOCKS_N][4];

DEVICE u32 first_row() { return thread_in_slice() / 32 / WARPS_N * BLOCKS_M * 16; }
DEVICE u32 first_column() { return thread_in_slice() / 32 % WARPS_N * BLOCKS_N * 8; }

#if TENSOR_CORES
constexpr int FRAGMENT_BYTES = 32;

// Of each 8 x 8 sums, a lane has two neighbours in one row.
DEVICE u32 lane_row() { return threadIdx.x % 32 / 4; }
DEVICE u32 lane_pair() { return threadIdx.x % 4; }

struct Fragments {
    u32 a[BLOCKS_M][4], b[BLOCKS_N / 2][4];

    DEVICE void load(u32 stage, int k) {
        const u32 lane = threadIdx.x % 32;
        const u32 a_row = first_row() + lane % 16;
        const u32 b_row = TILE_M + first_column() + lane / 16 * 8 + lane % 8;
        const u32 a_at = swizzle<STEP_BYTES>(a_row * STEP_BYTES + k + lane / 16 * 16);
        const u32 b_at = swizzle<STEP_BYTES>(b_row * STEP_BYTES + k + lane / 8 % 2 * 16);
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) load_matrices(a[m], stage + a_at + m * 16 * STEP_BYTES);
        UNROLL
        for (int n = 0; n < BLOCKS_N / 2; n++)
            load_matrices(b[n], stage + b_at + n * 16 * STEP_BYTES);
    }

    DEVICE void multiply(Sums &sums) {
#if ROUNDS_TO_TF32
        UNROLL
        for (int i = 0; i < 4 * BLOCKS_M; i++) a[i / 4][i % 4] = round_to_tf32(a[i / 4][i % 4]);
        UNROLL
        for (int i = 0; i < 2 * BLOCKS_N; i++)
            if (!PACKED_WEIGHTS) b[i / 4][i % 4] = round_to_tf32(b[i / 4][i % 4]);
#endif
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) {
            UNROLL
            for (int n = 0; n < BLOCKS_N; n++)
                mma(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1], INPUT_TYPE{});
        }
    }
};
#else
constexpr int FRAGMENT_BYTES = 4 * sizeof(OPERAND);

// With two rows and two pairs to a quad, shared memory serves either operand in half the turns.
DEVICE u32 lane_row() { return threadIdx.x % 32 / 8 * 2 + threadIdx.x / 2 % 2; }
DEVICE u32 lane_pair() { return threadIdx.x / 4 % 2 * 2 + threadIdx.x % 2; }

struct Fragments {
    float a[2 * BLOCKS_M][4], b[2 * BLOCKS_N][4];

    DEVICE void load(u32 stage, int k) {
        const auto load_row = [&](u32 row, u32 further, float *to) {
            const u32 at = swizzle<STEP_BYTES>(row * STEP_BYTES + k) + further * STEP_BYTES;
            load_lanes<4>(shared_pointer<OPERAND>(stage + at), to);
        };
        UNROLL
        for (int m = 0; m < 2 * BLOCKS_M; m++) load_row(first_row() + lane_row(), 8 * m, a[m]);
        UNROLL
        for (int n = 0; n < 2 * BLOCKS_N; n++)
            load_row(TILE_M + first_column() + lane_pair() * 2 + n % 2, n / 2 * 8, b[n]);
    }

    DEVICE void multiply(Sums &sums) const {
        UNROLL
        for (int e = 0; e < 4; e++) {
            UNROLL
            for (int i = 0; i < 4 * BLOCKS_M * BLOCKS_N; i++) {
                const int m = i % (2 * BLOCKS_M), n = i / (2 * BLOCKS_M);
                float &sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
                sum = fmaf(a[m][e], b[n][e], sum);
            }
        }
    }
};
#endif
