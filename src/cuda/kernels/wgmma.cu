// Matmul and convolution on sm_90: result[ROWS, FILTERS] = a[ROWS, K] * weights[FILTERS, K]'.
// One warp streams weights and another activations into a ring of stages, by TMA. CONSUMERS
// consumers play ping-pong: they take tiles in turn, so that one's epilogue hides behind the
// other's products.
#include "wgmma_epilogue.cuh"
#include "wgmma_scaling.cuh"

// Each block of a pair loads half of a tile for both. Each half of a gated tile has its own map.
DEVICE void load_weights(const Params &p, const Block &block, u32 to, u32 barrier, u32 slab,
                         int column) {
    UNROLL
    for (int part = 0; part < (GATED && !PAIRED ? 2 : 1); part++) {
        const u32 half = PAIRED ? block.rank : part, place = to + half * (WEIGHT_TILE_BYTES / 2);
        const TensorMap *map = GATED && half ? GATE_MAP : WEIGHT_MAP;
        const int filter = column + (GATED ? 0 : half * (TILE_N / 2));
        const int channel = slab / TAPS * STEP_CHANNELS;
        if (WEIGHTS_IN_ROWS && PAIRED)
            tma_load_multicast(place, map, barrier, channel, slab % TAPS, filter, 3);
        else if (WEIGHTS_IN_ROWS)
            tma_load(place, map, barrier, channel, slab % TAPS, filter);
        else if (PAIRED)
            tma_load_multicast(place, map, barrier, 0, slab * FILTERS + filter, 3);
        else
            tma_load(place, map, barrier, 0, slab * FILTERS + filter);
    }
}

DEVICE void load_weight_stage(const Params &p, const Block &block, u32 stage, u32 barrier,
                              int number, int column) {
    UNROLL
    for (int tap = 0; tap < STAGE_TAPS; tap++)
        load_weights(p, block, block.weights(stage) + tap * WEIGHT_TILE_BYTES, barrier,
                     block.first_step * STEP_TAPS + number * STAGE_TAPS + tap, column);
}

// Weights are constant, so this warp never waits for the previous kernel.
DEVICE void stream_weights(const Params &p, const Block &block) {
    if (RESIDENT) {
        const int column = find_tile(p, block, block.first_tile).column;
        barrier_arrive_expecting(block.resident(), block.steps * WEIGHT_STAGE_BYTES);
        for (int i = 0; i < block.steps; i++)
            load_weight_stage(p, block, i, block.resident(), i, column);
        return;
    }
    Ring<WEIGHT_STAGES> ring;
    for (int index = block.first_tile; index < block.tiles; index += block.tile_stride) {
        const int column = find_tile(p, block, index).column;
        for (int i = 0; i < block.steps * (STEP_TAPS / STAGE_TAPS); i++, ring.advance()) {
            const u32 full = TAP_STAGES ? block.tap_full(ring.stage) : block.full(ring.stage);
            barrier_wait(TAP_STAGES ? block.tap_empty(ring.stage) : block.empty(ring.stage),
                         ring.phase ^ 1);
            barrier_arrive_expecting(full, WEIGHT_STAGE_BYTES);
            load_weight_stage(p, block, ring.stage, full, i, column);
        }
    }
}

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
        for (int k = 0; k < STEP_BYTES; k += 32)
#pragma unroll
            for (int m = 0; m < ROW_BLOCKS; m++)
                wgmma(sums[m], a + (m * 8 * pitch + shift_of(tap) + k) / 16,
                      b + (tap * WEIGHT_TILE_BYTES + k) / 16, accumulate || tap || k);
    wgmma_commit();
}

// A stage that holds weights is free once both blocks of a pair have done with it.
template <bool HOLDS_WEIGHTS> DEVICE void release(u32 empty) {
    const u32 lane = threadIdx.x % 32;
    if (PAIRED && HOLDS_WEIGHTS) {
        if (lane < 2) barrier_arrive_at_peer(peer_address(empty, lane));
    } else if (lane == 0) {
        barrier_arrive(empty);
    }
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

DEVICE void consume(const Params &p, const Block &block, int warp) {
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
        if (CONSUMERS > 1) barrier_wait(block.turn(consumer), turn ^ (consumer == 0));

        Sums sums;
        declare(sums);
        int i = 0;
        // A loop that might not run at all makes ptxas serialise the products.
        NO_UNROLL
        do {
            at.wait(block);
            const u32 activations = block.activations(at.ring.stage);
            scale_stage(p, tile, activations, block.first_step + i, warp);
            const u32 weights = block.weights(RESIDENT     ? i
                                              : TAP_STAGES ? at.taps.stage
                                                           : at.ring.stage);
            multiply_stage(sums, activations + shift_of(at.tap), weights, warp % TILE_WARPS / 4,
                           i > 0);
            // A lone consumer frees its staging while the tensor cores are already busy.
            if (CONSUMERS == 1 && i == 0 && index != block.first_tile)
                epilogue.load_rows(p, block, tile);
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
    }
    epilogue.drain();
}

DEVICE void init_barriers(const Block &block) {
    const int lane = threadIdx.x % 32;
    if (lane < STAGES) {
        barrier_init(block.full(lane), RESIDENT || TAP_STAGES ? 1 : 2);
        barrier_init(block.empty(lane), TILE_WARPS * (PAIRED && !TAP_STAGES ? 2 : 1));
        if (SCALERS) barrier_init(block.scaled(lane), SCALERS);
    }
    if (lane < TAP_STAGES) {
        barrier_init(block.tap_full(lane), 1);
        barrier_init(block.tap_empty(lane), TILE_WARPS * (PAIRED ? 2 : 1));
    }
    if (lane < CONSUMER_WARPS) {
        barrier_init(block.residual(lane), 1);
        barrier_init(block.partial(lane), 1);
    }
    if (lane < CONSUMERS) barrier_init(block.turn(lane), TILE_WARPS);
    if (lane == 0) barrier_init(block.resident(), 1);
    barrier_init_fence();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const Block block(p);
    // The shuffle tells the compiler that the warp's role is uniform.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    if (warp == CONSUMER_WARPS) {
        if (elect_one()) prefetch_map(WEIGHT_MAP);
        init_barriers(block);
    }
    __syncthreads();
    if (CLUSTER > 1) cluster_arrive(), cluster_wait();

    if (warp < CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, block, warp);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<SCALERS ? 56 : 40>();
        if (warp == CONSUMER_WARPS && elect_one()) stream_activations(p, block);
        if (warp == CONSUMER_WARPS + 1 && elect_one()) stream_weights(p, block);
        if (warp == CONSUMER_WARPS + 2 && elect_one()) {
            grid_wait();
            grid_release();
            prefetch_share(UPCOMING_WEIGHTS);
        }
        if (SCALERS && warp >= CONSUMER_WARPS + 2) scale_patches(p, block);
    }
    // A peer may still signal this block's barriers.
    if (PAIRED) cluster_arrive(), cluster_wait();
}
