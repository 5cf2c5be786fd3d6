// A prologue by channel, done in place on each stage of activations. Consumers scale their own
// rows, by vectors that arrive with the stage, a row for each image that the tile touches. A patch
// serves many products, so SCALERS further warps have the time to scale the next one meanwhile.
#pragma once
#include "wgmma_block.cuh"

#if SCALING_VECTORS && !SCALERS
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
            peak.see<SCALED_CHECK>(x);
            if (peak.is_large() && tile.row + row < ROWS) peak.check(SCALED_FAULT);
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

#if SCALERS
// A thread takes 8 channels of every PASS_PIXELS-th pixel. What lies outside the image stays zero.
DEVICE void scale_patch(const Params &p, const Tile &tile, u32 stage,
                        const float (&vectors)[SCALING_VECTORS][8], Peak &peak) {
    constexpr int RUNS = STEP_BYTES / 16, PASS_PIXELS = 32 * SCALERS / RUNS;
    constexpr int PIXELS = INPUT_BOX_BYTES / STEP_BYTES, IN_FLIGHT = 2;
    static_assert(PASS_PIXELS % 8 == 0, "a pass would change the swizzle");
    const u32 thread = threadIdx.x - 32 * (CONSUMER_WARPS + 2);
    u32 at = stage + swizzle<STEP_BYTES>(thread * 16);
    NO_UNROLL
    for (u32 first = thread / RUNS; first < PIXELS; first += IN_FLIGHT * PASS_PIXELS) {
        Packed<OPERAND, 8> runs[IN_FLIGHT] = {};
        bool is_inside[IN_FLIGHT];
        UNROLL
        for (int r = 0; r < IN_FLIGHT; r++) {
            const u32 pixel = first + r * PASS_PIXELS;
            is_inside[r] = (pixel < PIXELS) & (tile.x - PAD_X + pixel % PATCH_X < (u32)IN_X) &
                           (tile.y - PAD_Y + pixel / PATCH_X < (u32)IN_Y);
            if (is_inside[r])
                runs[r].load(shared_pointer<OPERAND>(at + r * PASS_PIXELS * STEP_BYTES));
        }
        UNROLL
        for (int r = 0; r < IN_FLIGHT; r++, at += PASS_PIXELS * STEP_BYTES) {
            float x[8];
            UNROLL
            for (int i = 0; i < 8; i++) {
                const float of_channel[] = {vectors[0][i], vectors[SCALING_VECTORS - 1][i]};
                x[i] = apply_scaling(runs[r].element(i), of_channel);
            }
            Peak own = peak;
            own.see<SCALED_CHECK & ~AMID_INFINITIES>(x);
            runs[r].pack(x);
            if (is_inside[r]) peak = own, runs[r].store(shared_pointer<OPERAND>(at));
        }
    }
}

DEVICE void scale_patches(const Params &p, const Block &block) {
    __syncwarp();
    grid_wait();
    Ring<STAGES> ring;
    for (int index = block.first_tile; index < block.tiles; index += block.tile_stride) {
        const Tile tile = find_tile(p, block, index);
        for (int i = 0; i < block.steps; i++, ring.advance()) {
            const int channel =
                (block.first_step + i) * STEP_CHANNELS + threadIdx.x % (STEP_BYTES / 16) * 8;
            const bool exists = channel < CHANNELS && tile.image < IMAGES;
            float vectors[SCALING_VECTORS][8];
            read_vectors(p, exists ? tile.image : 0, exists ? channel : 0, vectors);
            barrier_wait(block.full(ring.stage), ring.phase);
            Peak peak;
            if (exists) scale_patch(p, tile, block.activations(ring.stage), vectors, peak);
            fence_async_proxy();
            __syncwarp();
            if (threadIdx.x % 32 == 0) barrier_arrive(block.scaled(ring.stage));
            peak.check(SCALED_FAULT);
        }
    }
}
#else
DEVICE void scale_patches(const Params &, const Block &) {}
#endif
