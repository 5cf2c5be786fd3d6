// Matmul and convolution with 2:4 weights on sm_90. The sparse operand must be the first, so this
// computes result' = weights[FILTERS, K] * a[ROWS, K]', and the epilogue transposes that back.
// One warp streams weights and another the input into a ring of stages. CONSUMERS consumers take
// tiles in turn, so that one's epilogue hides behind the other's products.
#include "sparse_epilogue.cuh"

// Weights are constant, so this warp never waits for the previous kernel. Each block of a pair
// loads half of them for both.
DEVICE void stream_weights(const Params &p, const Block &block) {
    constexpr int HALF = WEIGHT_STAGE_BYTES / 2;
    Ring<STAGES> ring;
    for (int index = block.first_tile; index < block.tiles; index += block.tile_stride) {
        const u8 *from = WEIGHTS + Tile(p, block, index).column / 64 * SIDES * PANEL_BYTES;
        for (int step = 0; step < STEPS; step++, ring.advance()) {
            const u32 to = block.weights(ring.stage), full = block.full(ring.stage);
            barrier_wait(block.empty(ring.stage), ring.phase ^ 1);
            barrier_arrive_expecting(full, WEIGHT_STAGE_BYTES);
            if (PAIRED)
                bulk_load_multicast(to + block.rank * HALF, from + block.rank * HALF, HALF, full,
                                    3);
            else
                bulk_load(to, from, WEIGHT_STAGE_BYTES, full);
            from += ALL_PANELS * SIDES * PANEL_BYTES;
        }
    }
}

DEVICE void load_window(const Params &p, u32 row, u32 to, u32 full, int channel, TapOffset tap) {
    const u32 width = OUT_X, height = OUT_Y, plane = row / width / height;
    const int x = row % width * STRIDE_X - PAD_X, y = row / width % height * STRIDE_Y - PAD_Y;
    if (VOLUME)
        tma_load_im2col(to, INPUT_MAP, full, channel, x, y, plane % OUT_Z * STRIDE_Z - PAD_Z,
                        plane / OUT_Z, tap.x, tap.y, tap.z);
    else
        tma_load_im2col(to, INPUT_MAP, full, channel, x, y, plane, tap.x, tap.y);
}

DEVICE void stream_input(const Params &p, const Block &block) {
    prefetch_map(INPUT_MAP);
    Ring<STAGES> ring;
    for (int index = block.first_tile; index < block.tiles; index += block.tile_stride) {
        const Tile tile(p, block, index);
        for (u32 step = 0; step < STEPS; step++, ring.advance()) {
            const u32 to = block.input(ring.stage), full = block.full(ring.stage);
            const int channel = step / TAPS * STEP_CHANNELS;
            barrier_wait(block.empty(ring.stage), ring.phase ^ 1);
            barrier_arrive_expecting(full, INPUT_STAGE_BYTES);
            if (step == 0 && index == block.first_tile) grid_wait();
            if (!POINTWISE)
                load_window(p, tile.row, to, full, channel, step % TAPS);
            else
                tma_load(to, INPUT_MAP, full, channel, tile.row);
        }
    }
}

// A step is two products deep. In 16 bits, each reads its places from half of the threads.
constexpr int PLACE_WORDS = 2 / sizeof(OPERAND);
using Places = Packed<u32, PLACE_WORDS>[PRODUCTS];

// A consumer's place in the ring.
struct Reader {
    const Block &block;
    u32 warpgroup;
    Ring<STAGES> ring;
    u32 last_stage = 0; // which the products in flight read

    // Both blocks of a pair write to a stage, so both must hear that it is free.
    DEVICE void release_last() const {
        const u32 lane = threadIdx.x % 32, empty = block.empty(last_stage);
        if (PAIRED && lane < CLUSTER) barrier_arrive_at_peer(peer_address(empty, lane));
        if (!PAIRED && lane == 0) barrier_arrive(empty);
    }

    DEVICE void multiply(Sums &sums, Places &places, bool accumulates) {
        const u32 weights = block.weights(ring.stage) + warpgroup * PRODUCTS * PANEL_BYTES;
        barrier_wait(block.full(ring.stage), ring.phase);
        UNROLL
        for (int m = 0; m < PRODUCTS; m++)
            places[m].load(shared_pointer<u32>(weights + m * PANEL_BYTES + KEPT_BYTES) +
                           threadIdx.x % 128 * PLACE_WORDS);
        UNROLL
        for (int m = 0; m < PRODUCTS; m++) {
            // They are stored as their difference from places 0 and 1, so that padding is valid.
            UNROLL
            for (int i = 0; i < PLACE_WORDS; i++) places[m].word[i] ^= 0x44444444;
            pin(places[m].word);
        }
        const u64 a = describe_unswizzled(weights, 512, 128);
        const u64 b = describe<STEP_BYTES>(block.input(ring.stage));
        wgmma_fence();
        UNROLL
        for (int m = 0; m < PRODUCTS; m++)
            sparse_wgmma<0>(sums[m], a + m * PANEL_BYTES / 16, b, places[m].word[0], accumulates);
        UNROLL
        for (int m = 0; m < PRODUCTS; m++)
            sparse_wgmma<PLACE_WORDS == 1>(sums[m], a + (m * PANEL_BYTES + 256) / 16, b + 64 / 16,
                                           places[m].word[PLACE_WORDS - 1], true);
        wgmma_commit();
        wgmma_wait<1>();
        if (accumulates) release_last();
        last_stage = ring.stage;
        ring.advance();
    }
};

DEVICE void consume(const Params &p, const Block &block, int warp) {
    const int consumer = warp / TILE_WARPS;
    Epilogue epilogue(p, block, warp);
    Reader reader{block, (u32)warp % TILE_WARPS / 4};
    reader.ring.skip(consumer * STEPS);
    u32 turn = 0;
    for (int index = block.first_tile + consumer * block.tile_stride; index < block.tiles;
         index += CONSUMERS * block.tile_stride, turn++) {
        const Tile tile(p, block, index);
        epilogue.load_columns<false>(p, tile);
        if (turn == 0) grid_wait();
        epilogue.load_columns<true>(p, tile);
        if (CONSUMERS > 1) barrier_wait(block.turn(consumer), turn % 2 ^ (consumer == 0));

        Sums sums;
        declare(sums);
        // The products in flight still read their places, so steps take turns with two sets.
        Places even, odd;
        reader.multiply(sums, even, false);
        epilogue.load_residual(p, block, tile);
        if (STEPS > 2) {
            int step = 1;
            NO_UNROLL
            do {
                reader.multiply(sums, odd, true);
                reader.multiply(sums, even, true);
            } while ((step += 2) < STEPS - 1);
        }
        if (STEPS % 2 == 0) reader.multiply(sums, odd, true);
        if (CONSUMERS > 1) warp_arrive(block.turn((consumer + 1) % CONSUMERS));
        wgmma_wait<0>();
        pin(sums);
        reader.release_last();
        reader.ring.skip((CONSUMERS - 1) * STEPS);
        epilogue.finish(p, block, tile, sums, turn);
    }
    epilogue.drain();
}

DEVICE void init_barriers(const Block &block) {
    const int lane = threadIdx.x % 32;
    if (lane < STAGES) {
        barrier_init(block.full(lane), 2);
        barrier_init(block.empty(lane), TILE_WARPS * CLUSTER);
    }
    if (lane < CONSUMERS * WARPGROUPS) barrier_init(block.residual(lane), 4);
    if (lane < CONSUMERS) barrier_init(block.turn(lane), TILE_WARPS);
    if (lane < 2) {
        barrier_init(block.statistics_full(lane), STATISTIC_THREADS);
        barrier_init(block.statistics_empty(lane), 32 * TILE_WARPS);
    }
    barrier_init_fence();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Params p) {
    const Block block(p);
    // The shuffle tells the compiler that the warp's role is uniform.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == CONSUMER_WARPS) init_barriers(block);
    __syncthreads();
    if (PAIRED) cluster_arrive(), cluster_wait();

    if (warp < CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, block, warp);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<40>();
        if (warp == CONSUMER_WARPS && elect_one()) stream_input(p, block);
        if (warp == CONSUMER_WARPS + 1 && elect_one()) stream_weights(p, block);
        if (warp >= CONSUMER_WARPS + 2) {
            grid_wait();
            grid_release();
            if (warp == CONSUMER_WARPS + 2 && elect_one()) prefetch_share(UPCOMING_WEIGHTS);
            find_statistics(p, block);
        }
    }
    // A peer may still signal this block's barriers.
    if (PAIRED) cluster_arrive(), cluster_wait();
}
