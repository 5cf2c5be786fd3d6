// A wgmma block's shared memory, and which tiles and steps of K are its own.
#ifndef WGMMA_BLOCK // a chain reads this once for each product
#define WGMMA_BLOCK
#include "product.cuh"

// How activations arrive: as rows of a matrix, as rows gathered tap by tap, or as one patch of the
// image that serves every tap in its plane.
enum { FEED_ROWS, FEED_IM2COL, FEED_PATCH };

constexpr int TILE_WARPS = 4 * WARPGROUPS, CONSUMER_WARPS = CONSUMERS * TILE_WARPS;
constexpr int TILE_M = 64 * ROW_BLOCKS * WARPGROUPS;
constexpr int TILE_Y = TILE_M / TILE_X; // of a patch, which is 8 pixels wide or one high
constexpr int TILES_N = (FILTERS + TILE_N - 1) / TILE_N;
constexpr int STEP_CHANNELS = STEP_BYTES / sizeof(OPERAND);
// Products leave out the padding of a lone step.
constexpr int USED_STEP_BYTES =
    GROUP_CHANNELS < STEP_CHANNELS ? GROUP_CHANNELS * sizeof(OPERAND) : STEP_BYTES;
constexpr int STEP_TAPS = FEED == FEED_PATCH ? WINDOW_Y * WINDOW_X : 1;
// The sums of a GATED tile go on with as many columns of a second product.
constexpr int SUM_COLUMNS = GATED ? 2 * TILE_N : TILE_N;
constexpr int WEIGHT_TILE_BYTES = SUM_COLUMNS * STEP_BYTES;
// With TAP_STAGES, weights have a ring of their own, with one tap of a patch in each stage.
constexpr int STAGE_TAPS = TAP_STAGES ? 1 : STEP_TAPS;
constexpr int WEIGHT_STAGE_BYTES = STAGE_TAPS * WEIGHT_TILE_BYTES;
constexpr int WEIGHT_STAGES = TAP_STAGES ? TAP_STAGES : STAGES;
// A cluster either shares weights between two tiles (PAIRED), or splits one tile's K (SPLIT).
constexpr int CLUSTER = PAIRED ? 2 : SPLIT;

#ifdef CHUNKS
constexpr int RESIDENT_TILES = CHUNKS;
#else
constexpr int RESIDENT_TILES = 1;
#endif

using Sums = SUM[ROW_BLOCKS][SUM_COLUMNS / 2];

DEVICE int tiles_m(const Params &p) {
    if (FEED != FEED_PATCH) return ceil_div(ROWS, TILE_M);
    return IMAGES * ceil_div(OUT_Y, TILE_Y) * ceil_div(OUT_X, TILE_X);
}

struct Block {
    u32 memory, rank;
    int first_tile, tile_stride, tiles, first_step, steps;

    DEVICE Block(const Params &p) {
        memory = shared_address(dynamic_shared());
        rank = CLUSTER > 1 ? cluster_rank() : 0;
        first_tile = blockIdx.x / CLUSTER;
        tile_stride = gridDim.x / CLUSTER;
        tiles = ceil_div(tiles_m(p), PAIRED ? 2 : 1) * TILES_N;
#ifdef CHUNKS
        // The first product of a chain numbers only its own tiles: CHUNKS for each tile of rows.
        tiles = ceil_div(tiles_m(p) - blockIdx.x / CHUNK_SPLIT, gridDim.x / CHUNK_SPLIT) * CHUNKS;
        first_tile = 0, tile_stride = 1;
#endif
        first_step = SPLIT > 1 ? rank * STEPS / SPLIT : 0;
        steps = STEPS % SPLIT ? (rank + 1) * STEPS / SPLIT - first_step : STEPS / SPLIT;
    }

    DEVICE u32 activations(u32 stage) const { return memory + stage * INPUT_STAGE_BYTES; }
    DEVICE u32 weights(u32 slot) const { return memory + WEIGHTS_AT + slot * WEIGHT_STAGE_BYTES; }

    DEVICE u32 full(u32 stage) const { return memory + BARRIERS_AT + 8 * stage; }
    DEVICE u32 empty(u32 stage) const { return full(STAGES + stage); }
    DEVICE u32 residual(u32 warp) const { return empty(STAGES + warp); }
    DEVICE u32 partial(u32 warp) const { return residual(CONSUMER_WARPS + warp); }
    DEVICE u32 turn(u32 consumer) const { return partial(CONSUMER_WARPS + consumer); }
    DEVICE u32 resident() const { return turn(CONSUMERS); }
    DEVICE u32 tap_full(u32 stage) const { return resident() + 8 + 8 * stage; }
    DEVICE u32 tap_empty(u32 stage) const { return tap_full(TAP_STAGES + stage); }
    DEVICE u32 scaled(u32 stage) const { return tap_empty(TAP_STAGES + stage); }
};

// A tile's first row, as a number and as an output pixel, and its first column.
struct Tile {
    int row, image, y, x, column;
    int index;
};

DEVICE Tile find_tile(const Params &p, const Block &block, u32 index) {
    Tile tile;
    tile.index = index;
#ifdef CHUNKS
    const u32 down = blockIdx.x / CHUNK_SPLIT + index / CHUNKS * (gridDim.x / CHUNK_SPLIT);
    index = (BACKWARDS ? tiles_m(p) - 1 - down : down) * TILES_N +
            blockIdx.x % CHUNK_SPLIT * CHUNKS + index % CHUNKS;
#else
    if (BACKWARDS) index = block.tiles - 1 - index;
#endif
    const u32 m = PAIRED ? index / TILES_N * 2 + block.rank : index / TILES_N;
    tile.row = m * TILE_M;
    // TMA is slow past the end of a tensor, so the last tile repeats some rows, to the same bits.
    if (REPEATS_ROWS) tile.row = max(min(tile.row, ROWS - TILE_M), 0);
    tile.column = index % TILES_N * TILE_N;
    if (FEED == FEED_PATCH) {
        const u32 across = ceil_div(OUT_X, TILE_X), down = ceil_div(OUT_Y, TILE_Y);
        tile.x = m % across * TILE_X, tile.y = m / across % down * TILE_Y;
        tile.image = m / across / down;
    } else {
        const u32 row = tile.row, width = OUT_X, height = OUT_Y;
        tile.x = row % width, tile.y = row / width % height, tile.image = row / width / height;
    }
    return tile;
}
#endif
