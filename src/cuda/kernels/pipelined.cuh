// A pipelined block's shared memory, and which tiles and steps are its own.
#pragma once
#include "packed.cuh"

constexpr int CONSUMER_WARPS = TILE_FILTERS / 16, STORERS = 64;
constexpr int FINISHERS = 32 * CONSUMER_WARPS + STORERS, CLUSTER = PAIRED ? 2 : SPLIT;
constexpr int COLUMNS = TILE_FILTERS / MATRICES; // of the result, in a tile
constexpr int STEPS = (DEPTH + STEP_DEPTH - 1) / STEP_DEPTH;

// A stage has panels of the input and of the codes, whose rows are WIDTH bytes, and then factors.
constexpr int INPUT_BYTES = STEP_DEPTH * (ROUNDS ? 1 : 2), CODE_BYTES = STEP_DEPTH * CODE_BITS / 8;
constexpr int WIDTH = 128;
constexpr int STEP_BLOCKS = (STEP_DEPTH + BLOCK - 1) / BLOCK;
constexpr int FACTORS_USED = COLUMNS * STEP_BLOCKS * FACTOR_BYTES;
constexpr int FACTORS_PITCH = (FACTORS_USED + 127) / 128 * 128; // between the matrices
constexpr int CODES_AT = TILE_ROWS * INPUT_BYTES, FACTORS_AT = CODES_AT + TILE_FILTERS * CODE_BYTES;
constexpr int STAGE_BYTES = (FACTORS_AT + MATRICES * FACTORS_PITCH + 1023) / 1024 * 1024;

// Beside an input of E4M3, BF16 is fine enough for the sums that wait in shared memory.
constexpr int SUM_BYTES = ROUNDS ? 2 : 4;
constexpr int SUMS_PITCH = SUM_BYTES * TILE_FILTERS + 16; // the 16 spread rows over the banks
constexpr int SUMS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = SUMS_AT + TILE_ROWS * SUMS_PITCH;
static_assert(BARRIERS_AT + 16 * STAGES <= SHARED_BYTES,
              "the family must size shared memory as it is here");

using Sums = float[TILE_ROWS / 2];

struct Tile {
    int row, column;
};

struct Block {
    static constexpr u32 ACROSS = ceil_div(FILTERS, COLUMNS *(PAIRED ? 2 : 1));
    u32 memory = shared_address(dynamic_shared()), rank = CLUSTER > 1 ? cluster_rank() : 0;
    int first_step = SPLIT > 1 ? rank *STEPS / SPLIT : 0;
    int end_step = SPLIT > 1 ? (rank + 1) * STEPS / SPLIT : STEPS;
    u32 first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER, down;

    DEVICE Block(const Params &p) : down(ceil_div(ROWS, TILE_ROWS)) {}
    DEVICE bool has(u32 index) const { return index < down * ACROSS; }

    // A wave covers a band of rows, which stays in L2 while the weights pass.
    DEVICE Tile tile(u32 index) const {
        constexpr u32 BAND = ceil_div(2048, TILE_ROWS);
        const u32 top = index / (BAND * ACROSS) * BAND, within = index % (BAND * ACROSS);
        const u32 height = min(BAND, down - top), across = within / height;
        return {int((top + within % height) * TILE_ROWS),
                int((PAIRED ? 2 * across + rank : across) * COLUMNS)};
    }

    DEVICE u32 stage(u32 index) const { return memory + index * STAGE_BYTES; }
    DEVICE u32 sums(u32 row) const { return memory + SUMS_AT + row * SUMS_PITCH; }
    DEVICE u32 full(u32 index) const { return memory + BARRIERS_AT + 8 * index; }
    DEVICE u32 empty(u32 index) const { return full(STAGES + index); }
};

DEVICE void release_stage(const Block &block, u32 stage) {
    const u32 lane = threadIdx.x % 32;
    if (PAIRED && lane < 2) barrier_arrive_at_peer(peer_address(block.empty(stage), lane));
    if (!PAIRED && lane == 0) barrier_arrive(block.empty(stage));
}
