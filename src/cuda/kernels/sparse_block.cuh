// A sparse block's shared memory, and which tiles are its own.
#pragma once
#include "product.cuh"

constexpr int TILE_WARPS = 4 * WARPGROUPS, CONSUMER_WARPS = CONSUMERS * TILE_WARPS;
// A pair of blocks shares the weights of two tiles.
constexpr int CLUSTER = PAIRED ? 2 : 1;
constexpr int STEP_BYTES = 128, STEP_CHANNELS = STEP_BYTES / sizeof(OPERAND);
// A panel has the weights that 64 filters keep in one step, and then their places.
constexpr int KEPT_BYTES = 64 * STEP_BYTES / 2, ALL_PANELS = ceil_div(FILTERS, 64);
// Of one warpgroup. Each panel of a GATED layer is followed by its gate's.
constexpr int PANELS = TILE_N / 64 / WARPGROUPS, SIDES = GATED ? 2 : 1, PRODUCTS = PANELS * SIDES;
constexpr int INPUT_STAGE_BYTES = TILE_M * STEP_BYTES;
constexpr int WEIGHT_STAGE_BYTES = WARPGROUPS * PRODUCTS * PANEL_BYTES;
constexpr int TILES_N = ceil_div(FILTERS, TILE_N);

// A thread has two filters of each panel, in two neighbouring rows of every 8.
using Sums = SUM[PRODUCTS][TILE_M / 2];

struct Block {
    u32 memory, rank;
    int first_tile, tile_stride, tiles;

    DEVICE Block(const Params &p) {
        memory = shared_address(dynamic_shared());
        rank = PAIRED ? cluster_rank() : 0;
        first_tile = blockIdx.x / CLUSTER;
        tile_stride = gridDim.x / CLUSTER;
        tiles = ceil_div(ceil_div(ROWS, TILE_M), CLUSTER) * TILES_N;
    }

    DEVICE u32 input(u32 stage) const { return memory + stage * INPUT_STAGE_BYTES; }
    DEVICE u32 weights(u32 stage) const { return memory + WEIGHTS_AT + stage * WEIGHT_STAGE_BYTES; }
    DEVICE float2 *statistics(u32 slot) const {
        return shared_pointer<float2>(memory + STATISTICS_AT) + slot * TILE_M;
    }

    DEVICE u32 full(u32 stage) const { return memory + BARRIERS_AT + 8 * stage; }
    DEVICE u32 empty(u32 stage) const { return full(STAGES + stage); }
    DEVICE u32 residual(u32 warpgroup) const { return empty(STAGES + warpgroup); }
    DEVICE u32 turn(u32 consumer) const { return residual(CONSUMERS * WARPGROUPS + consumer); }
    DEVICE u32 statistics_full(u32 slot) const { return turn(CONSUMERS + slot); }
    DEVICE u32 statistics_empty(u32 slot) const { return statistics_full(2 + slot); }
};

// A tile at an edge moves back inside, and repeats some of its neighbour's results, to the same
// bits.
struct Tile {
    int row, column;

    DEVICE Tile(const Params &p, const Block &block, u32 index) {
        if (BACKWARDS) index = block.tiles - 1 - index;
        const int down = index / TILES_N * CLUSTER + block.rank, across = index % TILES_N;
        row = max(min(down * TILE_M, ROWS - TILE_M), 0);
        column = min(across * TILE_N, ALL_PANELS * 64 - TILE_N);
    }
};

// A lane of each warp speaks for it.
DEVICE void warp_arrive(u32 barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}
