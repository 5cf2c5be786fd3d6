// A consumer's work on one tile of pipelined.cu: multiply() sums the block's steps, and
// stage_sums() lays a warp's sums for 16 filters out by row.
#pragma once
#include "pipelined.cuh"

#if ROUNDS || CODE_BITS == 16
// A stage is freed at once, as there may be only three. Another warpgroup's products fill the gap.
DEVICE void multiply(const Block &block, int warp, Ring<STAGES> &ring, Sums &sums) {
    declare(sums);
    int step = block.first_step;
    // A loop that might not run at all makes ptxas serialise the products.
    NO_UNROLL
    do {
        const u64 a = describe<WIDTH>(block.stage(ring.stage) + CODES_AT + warp / 4 * 64 * WIDTH);
        const u64 b = describe<WIDTH>(block.stage(ring.stage));
        barrier_wait(block.full(ring.stage), ring.phase);
        wgmma_fence();
        UNROLL
        for (int k = 0; k < CODE_BYTES; k += 32)
            wgmma(sums, a + (k / WIDTH * TILE_FILTERS * WIDTH + k % WIDTH) / 16,
                  b + (k / WIDTH * TILE_ROWS * WIDTH + k % WIDTH) / 16,
                  k || step > block.first_step);
        wgmma_commit();
        wgmma_wait<0>();
        release_stage(block, ring.stage);
        ring.advance();
    } while (++step < block.end_step);
    pin(sums);
}
#else
static_assert(CODE_BYTES == 128, "pipelined_rows.cu orders the terms for such steps");

// Unpacks a thread's quarter of a step, for its two filters, one panel of the input at a time.
struct Unpacker {
    static constexpr int PANELS = STEP_DEPTH / 64, PAIRS = 16 / CODE_BITS; // in a word
    u32 codes_at, factors_at;
    uint4 chunks[2];
    Factors factors[2];

    DEVICE Unpacker(int warp) {
        const u32 part = threadIdx.x % 4, filter = threadIdx.x % 32 / 4, first = 16 * warp;
        codes_at = CODES_AT + swizzle<128>((first + filter) * 128 + 32 * part);
        factors_at =
            FACTORS_AT + first / COLUMNS * FACTORS_PITCH +
            (first % COLUMNS * STEP_BLOCKS + part * (STEP_DEPTH / 4) / BLOCK * 8 + filter) *
                FACTOR_BYTES;
    }

    DEVICE void unpack(u32 (&a)[4][4], u32 stage, int panel) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            if (panel % (PANELS / 2) == 0)
                chunks[half] = *shared_pointer<uint4>(
                    stage + (codes_at ^ panel / (PANELS / 2) * 16) + half * 8 * 128);
            const u32 words[] = {chunks[half].x, chunks[half].y, chunks[half].z, chunks[half].w};
            if (16 * panel % BLOCK == 0)
                factors[half] = Factors(shared_pointer<char>(
                    stage + factors_at +
                    (half * STEP_BLOCKS + 16 * panel / BLOCK) * 8 * FACTOR_BYTES));
            UNROLL
            for (int i = 0; i < 8; i++)
                a[i / 2][i % 2 * 2 + half] =
                    factors[half].weights(words[(8 * panel + i) / PAIRS % 4], i % PAIRS);
        }
    }
};

// Each panel is unpacked while the one before is being multiplied.
DEVICE void multiply(const Block &block, int warp, Ring<STAGES> &ring, Sums &sums) {
    UNROLL
    for (float &sum : sums) sum = 0;
    pin(sums);
    Unpacker unpacker(warp);
    u32 a[2][4][4], previous = 0;
    int step = block.first_step;
    // A loop that might not run at all makes ptxas serialise the products.
    NO_UNROLL
    do {
        barrier_wait(block.full(ring.stage), ring.phase);
        UNROLL
        for (int panel = 0; panel < Unpacker::PANELS; panel++) {
            unpacker.unpack(a[panel % 2], block.stage(ring.stage), panel);
            pin(a[panel % 2]);
            wgmma_wait<0>();
            if (panel == 0 && step > block.first_step) release_stage(block, previous);
            const u64 b = describe<128>(block.stage(ring.stage) + panel * TILE_ROWS * 128);
            wgmma_fence();
            UNROLL
            for (int k = 0; k < 4; k++) wgmma(sums, a[panel % 2][k], b + 2 * k);
            wgmma_commit();
        }
        previous = ring.stage;
        ring.advance();
    } while (++step < block.end_step);
    wgmma_wait<0>();
    pin(sums);
    release_stage(block, previous);
}
#endif

#if ROUNDS
DEVICE void stage_sums(const Block &block, int warp, const Sums &sums, const float (&scales)[2]) {
    const u32 lane = threadIdx.x % 32;
    const u32 to = block.sums(lane / 16 * 8 + lane % 8) + 32 * warp + lane / 8 % 2 * 16;
    UNROLL
    for (int row = 0; row < TILE_ROWS; row += 16) {
        u32 pairs[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            pairs[i] = pack2<bf16>(sums[row / 2 + 2 * i] * scales[i % 2],
                                   sums[row / 2 + 2 * i + 1] * scales[i % 2]);
        store_matrices_transposed(to + row * SUMS_PITCH, pairs);
    }
}
#else
// Of 16 weight rows that were packed for runs of RUN.
template <int RUN> DEVICE u32 filter_in_row(u32 row) {
    return RUN == 1 ? (row & 8) + row % 8 / 2 + row % 2 * 4 : column_of_row<RUN>(row);
}

DEVICE void stage_sums(const Block &block, int warp, const Sums &sums, const float (&scales)[2]) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        const u32 row = 8 * half + threadIdx.x % 32 / 4;
        const u32 filter = 16 * warp < COLUMNS ? filter_in_row<WEIGHT_RUN>(row)
                                               : filter_in_row<OF_MATRIX(1, WEIGHT_RUN)>(row);
        const u32 to = block.sums(threadIdx.x % 4 * 2) + 4 * (16 * warp + filter);
        UNROLL
        for (int i = 0; i < TILE_ROWS / 4; i++)
            *shared_pointer<float>(to + (i / 2 * 8 + i % 2) * SUMS_PITCH) =
                sums[i / 2 * 4 + 2 * half + i % 2] * scales[half];
    }
}
#endif
