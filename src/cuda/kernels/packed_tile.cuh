// What the tiled kernels for packed weights share. They compute the transposed product, as only an
// mma's first operand can come from registers: filters are its rows, and the input's rows its
// columns. A stage holds STEP_DEPTH terms of the input, of the codes and of their factors.
#pragma once
#include "packed.cuh"

constexpr int STEP_DEPTH = 128, PANELS = STEP_DEPTH / 64, STEP_BYTES = STEP_DEPTH * CODE_BITS / 8;
constexpr int STEPS = (DEPTH + STEP_DEPTH - 1) / STEP_DEPTH;
constexpr int STEP_BLOCKS = (STEP_DEPTH + BLOCK - 1) / BLOCK;
constexpr int PANEL_BYTES = TILE_ROWS * 128, CODES_AT = PANELS * PANEL_BYTES;
constexpr int FACTORS_AT = CODES_AT + TILE_FILTERS * STEP_BYTES;
constexpr int STAGE_USED = FACTORS_AT + TILE_FILTERS * STEP_BLOCKS * FACTOR_BYTES;
constexpr int STAGE_BYTES = (STAGE_USED + 1023) / 1024 * 1024;
constexpr int SUMS_PITCH = TILE_FILTERS + 4; // floats; the 4 spread a quad's rows over the banks

struct Tile {
    int row, filter;

    // A wave covers a band of rows, which stays in L2 while the weights pass.
    DEVICE Tile(const Params &p, u32 index) {
        constexpr u32 BAND = (2048 + TILE_ROWS - 1) / TILE_ROWS,
                      ACROSS = (FILTERS + TILE_FILTERS - 1) / TILE_FILTERS;
        const u32 first = index / (BAND * ACROSS) * BAND, within = index % (BAND * ACROSS);
        const u32 height = min(BAND, ceil_div(ROWS, TILE_ROWS) - first);
        row = (first + within % height) * TILE_ROWS;
        filter = within / height * TILE_FILTERS;
    }
};

// The first operands of four products: 16 filters from `first`, over one panel's 64 terms.
DEVICE void load_weights(u32 (&a)[4][4], u32 stage, u32 first, int panel) {
    constexpr int CHUNKS = CODE_BITS / 2, CHUNK_PRODUCTS = 4 / CHUNKS;
    const u32 part = threadIdx.x % 4, filter = threadIdx.x % 32 / 4;
    // The swizzle repeats every eight filters, so one address gives all the others.
    const u32 own = first * STEP_BYTES + swizzle<STEP_BYTES>(filter * STEP_BYTES);
    const char *codes = shared_pointer<char>(stage + CODES_AT);
    const char *own_factors =
        shared_pointer<char>(stage + FACTORS_AT) + (first * STEP_BLOCKS + filter) * FACTOR_BYTES;
    UNROLL
    for (int i = 0; i < 2 * CHUNKS; i++) {
        const int half = i % 2, chunk = i / 2;
        const uint4 loaded =
            *(const uint4 *)(codes + (own ^ (panel * CHUNKS + chunk) * 16) + 8 * half * STEP_BYTES);
        const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLL
        for (int eight = 0; eight < 2 * CHUNK_PRODUCTS; eight++) {
            const int product = chunk * CHUNK_PRODUCTS + eight / 2;
            const int block = half * STEP_BLOCKS + (panel * 64 + product * 16) / BLOCK;
            const u32 *word = words + eight * CODE_BITS / 4;
            a[product][eight % 2 * 2 + half] = Factors(own_factors + block * 8 * FACTOR_BYTES)
                                                   .neighbours(word[0], word[CODE_BITS / 8], part);
        }
    }
}

// Lays a warp's sums for 16 filters out by row, in place of the stages.
DEVICE void stage_sums(const Params &p, const Tile &tile, u32 first,
                       const float (&sums)[TILE_ROWS / 2]) {
    const u32 filter = first + threadIdx.x % 32 / 4;
    const float scales[] = {filter_scale(p, tile.filter + filter),
                            filter_scale(p, tile.filter + filter + 8)};
    float *to = (float *)dynamic_shared() + threadIdx.x % 4 * 2 * SUMS_PITCH + filter;
    UNROLL
    for (int i = 0; i < TILE_ROWS / 2; i++)
        to[(i / 4 * 8 + i % 2) * SUMS_PITCH + i / 2 % 2 * 8] = sums[i] * scales[i / 2 % 2];
}

// The blocks of a cluster share the results out, and add up each other's sums in order of rank.
template <int STORING> DEVICE void store_results(const Params &p, const Tile &tile, u32 rank) {
    constexpr u32 ACROSS = TILE_FILTERS / 8;
    const u32 count = min(ROWS - tile.row, TILE_ROWS) * ACROSS;
    _Pragma("unroll 2") for (u32 i = rank * count / SPLIT + threadIdx.x;
                             i < (rank + 1) * count / SPLIT; i += STORING) {
        const u32 at =
            shared_address(dynamic_shared()) + (i / ACROSS * SUMS_PITCH + i % ACROSS * 8) * 4;
        float v[8] = {};
        UNROLL
        for (int j = 0; j < 2 * SPLIT; j++) {
#if SPLIT > 1
            const uint4 four = load_from_peer(peer_address(at + j % 2 * 16, j / 2));
#else
            const uint4 four = *shared_pointer<uint4>(at + j * 16);
#endif
            float *to = v + j % 2 * 4;
            to[0] += __uint_as_float(four.x), to[1] += __uint_as_float(four.y);
            to[2] += __uint_as_float(four.z), to[3] += __uint_as_float(four.w);
        }
        const int column = tile.filter + i % ACROSS * 8;
        if (column < FILTERS) write_result(p, tile.row + i / ACROSS, column, v);
    }
}
