// The warp that streams a wgmma block's activations, and the consumers that multiply them.
#pragma once
#include "wgmma_epilogue.cuh"
#include "wgmma_scaling.cuh"
#include "wgmma_weights.cuh"

DEVICE void load_window(const Params &p, const Tile &tile, u32 to, u32 full, int channel,
                        TapOffset tap) {
    const int x = tile.x * STRIDE_X - PAD_X, y = tile.y * STRIDE_Y - PAD_Y;
    const int image = (u32)tile.image / OUT_Z, z = (u32)tile.image % OUT_Z * STRIDE_Z - PAD_Z;
    if (FEED == FEED_PATCH && VOLUME)
        tma_load(to, INPUT_MAP, full, channel, x, y, z + tap.z, image);
    else if (FEED == FEED_PATCH)
        tma_load(to, INPUT_MAP, full, channel, x, y, image);
    else if (VOLUME)
        tma_load_im2col(to, INPUT_MAP, full, channel, x, y, z, image, tap.x, tap.y, tap.z);
    else
        tma_load_im2col(to, INPUT_MAP, full, channel, x, y, image, tap.x, tap.y);
}

DEVICE void stream_activations(const Params &p, const Block &block) {
    prefetch_map(INPUT_MAP);
    Ring<STAGES> ring;
    for (int index = block.first_tile; index < block.tiles; index += block.tile_stride) {
        const Tile tile = find_tile(p, block, index);
        const int first_channel = tile.column / GROUP_FILTERS * GROUP_CHANNELS;
        for (int i = 0; i < block.steps; i++, ring.advance()) {
            const u32 to = block.activations(ring.stage), full = block.full(ring.stage);
            const u32 step = block.first_step + i, tap = step % (TAPS / STEP_TAPS) * STEP_TAPS;
            const int channel = first_channel + step / (TAPS / STEP_TAPS) * STEP_CHANNELS;
            barrier_wait(block.empty(ring.stage), ring.phase ^ 1);
            barrier_arrive_expecting(full, INPUT_BOX_BYTES + SCALING_BYTES);
            // As late as can be, so that only the load itself follows the kernel ahead.
            if (i == 0 && index == block.first_tile) grid_wait();
            load_vectors(p, tile, to, full, channel);
            if (FEED == FEED_ROWS)
                tma_load(to, INPUT_MAP, full, channel, tile.row);
            else
                load_window(p, tile, to, full, channel, tap);
        }
    }
}

// In a patch, each 8 rows are neighbouring pixels, and a tap only moves the descriptor's start.
DEVICE constexpr u32 shift_of(u32 tap) {
    return (tap / WINDOW_X * DILATION_Y * PATCH_X + tap % WINDOW_X * DILATION_X) * STEP_BYTES;
}

DEVICE void multiply_stage(Sums &sums, u32 activations, u32 weights, int group, bool accumulate) {
    constexpr u32 pitch = (FEED == FEED_PATCH && TILE_X == 8 ? PATCH_X : 8) * STEP_BYTES;
    const u64 a = describe<STEP_BYTES>(activations + group * ROW_BLOCKS * 8 * pitch, pitch);
    const u64 b = describe<STEP_BYTES>(weights, 8 * STEP_BYTES);
    wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < STAGE_TAPS; tap++)
#pragma unroll
        for (int k = 0; k < USED_STEP_BYTES; k += 32)
#pragma unroll
            for (int m = 0; m < ROW_BLOCKS; m++)
                wgmma(sums[m], a + (m * 8 * pitch + shift_of(tap) + k) / 16,
                      b + (tap * WEIGHT_TILE_BYTES + k) / 16, accumulate || tap || k);
    wgmma_commit();
}

// A consumer's place in the rings.
struct Reader {
    Ring<STAGES> ring;
    Ring<WEIGHT_STAGES> taps;
    u32 tap = 0;
    u32 last_stage = 0, last_tap_stage = 0; // which the products in flight read

    DEVICE void skip(u32 steps) {
        ring.skip(steps);
        if (TAP_STAGES) taps.skip(steps * STEP_TAPS);
    }

    DEVICE void wait(const Block &block) const {
        if (tap == 0) barrier_wait(block.full(ring.stage), ring.phase);
        if (tap == 0 && SCALERS) barrier_wait(block.scaled(ring.stage), ring.phase);
        if (TAP_STAGES) barrier_wait(block.tap_full(taps.stage), taps.phase);
    }

    DEVICE void release_last(const Block &block) const {
        if (TAP_STAGES) release<true>(block.tap_empty(last_tap_stage));
        if (tap == 0) release<!TAP_STAGES>(block.empty(last_stage));
    }

    DEVICE void advance() {
        last_stage = ring.stage, last_tap_stage = taps.stage;
        if (TAP_STAGES) {
            taps.advance();
            if (++tap < STEP_TAPS) return;
            tap = 0;
        }
        ring.advance();
    }
};

// What a chain does with each tile, and other kernels do not.
struct NoFollower {
    DEVICE void begin(const Params &, const Tile &, u32) {}
    DEVICE void take(const Params &, const Block &, const Epilogue &, const Tile &, u32) {}
};

template <class Follower>
DEVICE void consume(const Params &p, const Block &block, int warp, Follower &&follower) {
    const int consumer = warp / TILE_WARPS;
    Epilogue epilogue(p, block, warp);
    Reader at;
    at.skip(consumer * block.steps);
    u32 turn = 0;
    for (int index = block.first_tile + consumer * block.tile_stride; index < block.tiles;
         index += CONSUMERS * block.tile_stride, turn ^= 1) {
        const Tile tile = find_tile(p, block, index);
        epilogue.load_columns<false>(p, tile);
        if (index < CONSUMERS * block.tile_stride) {
            if (RESIDENT) barrier_wait(block.resident(), 0);
            grid_wait();
        }
        epilogue.load_columns<true>(p, tile);
        if (CONSUMERS > 1 || index == block.first_tile) epilogue.load_rows(p, block, tile);
        if (CONSUMERS > 1 || index == block.first_tile) follower.begin(p, tile, index);
        if (CONSUMERS > 1) barrier_wait(block.turn(consumer), turn ^ (consumer == 0));

        Sums sums;
#ifdef CHUNKS
        // Left undefined, they would hold their registers through the second product.
        zero(sums), pin(sums);
#else
        declare(sums);
#endif
        int i = 0;
        // A loop that might not run at all makes ptxas serialise the products.
        NO_UNROLL
        do {
            at.wait(block);
            const u32 activations = block.activations(at.ring.stage);
            scale_stage(p, tile, activations, block.first_step + i, warp);
            const u32 weights =
                block.weights(RESIDENT     ? (u32)index % RESIDENT_TILES * block.steps + i
                              : TAP_STAGES ? at.taps.stage
                                           : at.ring.stage);
            multiply_stage(sums, activations + shift_of(at.tap), weights, warp % TILE_WARPS / 4,
                           i > 0);
            // A lone consumer frees its staging while the tensor cores are already busy.
            if (CONSUMERS == 1 && SPLIT == 1 && i == 0 && index != block.first_tile)
                epilogue.load_rows(p, block, tile), follower.begin(p, tile, index);
            wgmma_wait<1>();
            if (i > 0) at.release_last(block);
            at.advance();
        } while (++i < block.steps * (STEP_TAPS / STAGE_TAPS));
        if (CONSUMERS > 1 && threadIdx.x % 32 == 0)
            barrier_arrive(block.turn((consumer + 1) % CONSUMERS));
        epilogue.finish_rows();
        wgmma_wait<0>();
        pin(sums);
        at.release_last(block);
        at.skip((CONSUMERS - 1) * block.steps);
        epilogue.finish(p, block, tile, sums, turn);
        follower.take(p, block, epilogue, tile, index);
        if (SPLIT > 1) break; // there is no other tile, and so nothing to keep in registers
    }
    epilogue.drain();
}
