// The barriers of a wgmma block's rings, and the warp that streams its weights by TMA.
#ifndef WGMMA_WEIGHTS // a chain reads this once for each product
#define WGMMA_WEIGHTS
#include "wgmma_block.cuh"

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

// A stage that holds weights is free once both blocks of a pair have done with it.
template <bool HOLDS_WEIGHTS> DEVICE void release(u32 empty) {
    const u32 lane = threadIdx.x % 32;
    if (PAIRED && HOLDS_WEIGHTS) {
        if (lane < 2) barrier_arrive_at_peer(peer_address(empty, lane));
    } else if (lane == 0) {
        barrier_arrive(empty);
    }
}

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
        barrier_arrive_expecting(block.resident(),
                                 RESIDENT_TILES * block.steps * WEIGHT_STAGE_BYTES);
        for (int tile = 0; tile < RESIDENT_TILES; tile++)
            for (int i = 0; i < block.steps; i++)
                load_weight_stage(p, block, tile * block.steps + i, block.resident(), i,
                                  column + tile * TILE_N);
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
#endif
