// Many rows by packed weights on sm_90. One warp streams codes by TMA and another the input; each
// warpgroup unpacks its 64 filters for the next panel while the last is being multiplied. A cluster
// may split the terms.
#include "packed_tile.cuh"

constexpr int CONSUMER_WARPS = TILE_FILTERS / 16, CONSUMERS = 32 * CONSUMER_WARPS;
static_assert(STAGES * STAGE_BYTES <= BARRIERS_AT && TILE_ROWS * SUMS_PITCH * 4 <= BARRIERS_AT,
              "the family must size shared memory as it is here");

struct Block {
    u32 memory = shared_address(dynamic_shared()), rank = SPLIT > 1 ? cluster_rank() : 0;
    int first_step = rank * STEPS / SPLIT, end_step = (rank + 1) * STEPS / SPLIT;

    DEVICE u32 stage(u32 index) const { return memory + index * STAGE_BYTES; }
    DEVICE u32 full(u32 index) const { return memory + BARRIERS_AT + 8 * index; }
    DEVICE u32 empty(u32 index) const { return full(STAGES + index); }
};

template <class Load> DEVICE void stream(const Block &block, u32 bytes, Load load) {
    Ring<STAGES> ring;
    for (int step = block.first_step; step < block.end_step; step++, ring.advance()) {
        barrier_wait(block.empty(ring.stage), ring.phase ^ 1);
        barrier_arrive_expecting(block.full(ring.stage), bytes);
        load(block.stage(ring.stage), block.full(ring.stage), step);
    }
}

// Weights are constant, so this never waits for the previous kernel.
DEVICE void stream_weights(const Params &p, const Block &block, const Tile &tile) {
    stream(block, STAGE_USED - CODES_AT, [&](u32 stage, u32 full, int step) {
        tma_load(stage + CODES_AT, CODE_MAP, full, step * STEP_BYTES, tile.filter);
#if BLOCK_FACTORS
        tma_load(stage + FACTORS_AT, FACTOR_MAP, full, step * STEP_DEPTH / BLOCK * 4 * FACTOR_BYTES,
                 tile.filter / 8);
#endif
    });
}

// The next kernel starts once all is fetched, so that its ring fills while this one's drains.
DEVICE void stream_input(const Params &p, const Block &block, const Tile &tile) {
    prefetch_map(INPUT_MAP);
    grid_wait();
    stream(block, CODES_AT, [&](u32 stage, u32 full, int step) {
        UNROLL
        for (int panel = 0; panel < PANELS; panel++)
            tma_load(stage + panel * PANEL_BYTES, INPUT_MAP, full, step * STEP_DEPTH + panel * 64,
                     tile.row);
    });
    grid_release();
}

DEVICE void consume(const Block &block, int warp, float (&sums)[TILE_ROWS / 2]) {
    Ring<STAGES> ring;
    u32 a[PANELS][4][4], previous = 0;
    int step = block.first_step;
    // A loop that might not run at all makes ptxas serialise the products.
    NO_UNROLL
    do {
        barrier_wait(block.full(ring.stage), ring.phase);
        UNROLL
        for (int panel = 0; panel < PANELS; panel++) {
            load_weights(a[panel], block.stage(ring.stage), 16 * warp, panel);
            pin(a[panel]);
            wgmma_wait<0>();
            if (panel == 0 && step > block.first_step && threadIdx.x % 32 == 0)
                barrier_arrive(block.empty(previous));
            const u64 b = describe<128>(block.stage(ring.stage) + panel * PANEL_BYTES);
            wgmma_fence();
            UNROLL
            for (int k = 0; k < 4; k++) wgmma(sums, a[panel][k], b + 2 * k);
            wgmma_commit();
        }
        previous = ring.stage;
        ring.advance();
    } while (++step < block.end_step);
    wgmma_wait<0>();
    pin(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const Block block;
    const Tile tile(p, blockIdx.x / SPLIT);
    // The shuffle tells the compiler that the warp's role is uniform.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (threadIdx.x < STAGES) {
        barrier_init(block.full(threadIdx.x), 2);
        barrier_init(block.empty(threadIdx.x), CONSUMER_WARPS);
        barrier_init_fence();
    }
    __syncthreads();

    if (warp < CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        float sums[TILE_ROWS / 2] = {};
        pin(sums);
        consume(block, warp, sums);
        sync_threads<CONSUMERS>(1);
        stage_sums(p, tile, 16 * warp, sums);
        grid_wait();
        if (SPLIT > 1)
            cluster_sync();
        else
            sync_threads<CONSUMERS>(1);
        store_results<CONSUMERS>(p, tile, block.rank);
        // A peer may still be reading this block's sums.
        if (SPLIT > 1) cluster_arrive(), cluster_wait();
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<40>();
        if (warp == CONSUMER_WARPS && elect_one()) stream_weights(p, block, tile);
        if (warp == CONSUMER_WARPS + 1 && elect_one()) stream_input(p, block, tile);
        __syncwarp();
        if (SPLIT > 1) cluster_sync(), cluster_arrive(), cluster_wait();
    }
}
