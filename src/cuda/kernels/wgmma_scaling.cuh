// A prologue by channel, done in place on each stage of activations. Its vectors arrive with the
// stage, a row for each image that the tile touches.
#pragma once
#include "wgmma_block.cuh"

#if SCALING_VECTORS
constexpr int VECTOR_BYTES = SCALING_IMAGES * STEP_BYTES;
constexpr int SCALING_BYTES = SCALING_VECTORS * VECTOR_BYTES;

DEVICE u32 vector_at(u32 stage, int vector) {
    return stage + INPUT_BOX_BYTES + vector * ((VECTOR_BYTES + 127) / 128 * 128);
}

DEVICE u32 image_of(const Params &p, u32 row) { return row / (OUT_Z * OUT_Y * OUT_X); }

DEVICE void load_vectors(const Params &p, const Tile &tile, u32 stage, u32 full, int channel) {
    UNROLL
    for (int v = 0; v < SCALING_VECTORS; v++)
        tma_load(vector_at(stage, v), VECTOR_MAP(v), full, channel,
                 BY_IMAGE(v) ? image_of(p, tile.row) : 0);
}

// A warpgroup takes the rows that it is about to multiply, 8 channels to a thread.
DEVICE void scale_stage(const Params &p, const Tile &tile, u32 stage, int step, int warp) {
    constexpr int RUNS = STEP_BYTES / 16, PASS_ROWS = 128 / RUNS;
    const u32 thread = threadIdx.x % 128, run = thread % RUNS;
    const u32 first_row = warp % TILE_WARPS / 4 * ROW_BLOCKS * 64 + thread / RUNS;
    // Past the last channel TMA leaves zeros, which must stay so.
    if (CHANNELS % STEP_CHANNELS == 0 || step * STEP_CHANNELS + run * 8 < CHANNELS) {
        _Pragma("unroll 4") for (int pass = 0; pass < ROW_BLOCKS * 64 / PASS_ROWS; pass++) {
            const u32 row = first_row + pass * PASS_ROWS;
            const u32 image = image_of(p, tile.row + row) - image_of(p, tile.row);
            OPERAND *at =
                shared_pointer<OPERAND>(stage + swizzle<STEP_BYTES>(row * STEP_BYTES + run * 16));
            float x[8], vectors[SCALING_VECTORS][8];
            load_lanes<8>(at, x);
            UNROLL
            for (int v = 0; v < SCALING_VECTORS; v++)
                load_lanes<8>(shared_pointer<OPERAND>(vector_at(stage, v) + run * 16 +
                                                      (BY_IMAGE(v) ? image * STEP_BYTES : 0)),
                              vectors[v]);
            UNROLL
            for (int i = 0; i < 8; i++) {
                const float of_channel[] = {vectors[0][i], vectors[SCALING_VECTORS - 1][i]};
                x[i] = apply_scaling(x[i], of_channel);
            }
            store_lanes<8>(at, x);
            Peak peak;
            peak.see<INPUT_CHECK>(x);
            if (peak.is_large() && tile.row + row < ROWS) peak.check(INPUT_FAULT);
        }
    }
    fence_async_proxy();
    sync_warpgroup(warp / 4);
}
#else
constexpr int SCALING_BYTES = 0;
DEVICE void load_vectors(const Params &, const Tile &, u32, u32, int) {}
DEVICE void scale_stage(const Params &, const Tile &, u32, int, int) {}
#endif
