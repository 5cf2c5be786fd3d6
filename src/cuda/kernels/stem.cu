// Convolution over at most 4 channels, straight from the user's image in any layout and type.
// A patch sits in shared memory as 8-byte pixels. One mma covers four taps: thread q of a quad
// supplies the whole pixel of tap q, and the weights are read in the matching order.
#include "product.cuh"

constexpr int THREADS = 32 * WARPS, STEPS = (TAPS + 3) / 4;
constexpr int WEIGHT_BYTES = STEPS * PADDED_FILTERS * 32;
constexpr int BLOCKS_N = PASS_FILTERS / 8, TILE_BLOCKS = TILE_Y * TILE_X / 16;

DEVICE void load_weights(const Params &p, u32 to) {
    for (u32 i = threadIdx.x; i < WEIGHT_BYTES / 16; i += THREADS) {
        const int filter = column_of_row<LANES>(i / 2 % PADDED_FILTERS),
                  step = i / 2 / PADDED_FILTERS;
        copy_async16(to + 16 * i,
                     WEIGHTS + min(filter, FILTERS - 1) * WEIGHT_PITCH + step * 16 + i % 2 * 8, 16);
    }
    copy_async_commit();
}

struct Tile {
    int image, top, left;

    DEVICE Tile(const Params &p, u32 index) {
        const u32 across = ceil_div(OUT_X, TILE_X), down = ceil_div(OUT_Y, TILE_Y);
        image = index / across / down, top = index / across % down * TILE_Y;
        left = index % across * TILE_X;
    }

    static DEVICE u32 count(const Params &p) {
        return IMAGES * ceil_div(OUT_Y, TILE_Y) * ceil_div(OUT_X, TILE_X);
    }
};

// A patch on its way to shared memory. It starts MARGIN pixels early, at a multiple of 4, so that
// loads are wide.
struct Pixels {
    static constexpr int QUADS = PATCH_Y * PATCH_X / 4, PASSES = (QUADS + THREADS - 1) / THREADS;
    float v[PASSES][4][4];

    DEVICE void fetch(const Params &p, const Tile &tile) {
        const int top = tile.top * STRIDE_Y - PAD_Y, left = tile.left * STRIDE_X - PAD_X - MARGIN;
        *this = {};
        UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const u32 i = pass * THREADS + threadIdx.x;
            const int y = top + i / (PATCH_X / 4), x = left + i % (PATCH_X / 4) * 4;
            if (i >= QUADS || (u32)y >= IN_Y || (u32)x >= IN_X) continue;
            UNROLL
            for (int c = 0; c < GROUP_CHANNELS; c++)
                read_pixels(p, tile.image, c, y, x, v[pass][c]);
        }
    }

    DEVICE void deposit(const Params &p, uint4 *patch) const {
        AllFinite finite;
        UNROLL
        for (int pass = 0; pass < PASSES; pass++) {
            const u32 i = pass * THREADS + threadIdx.x;
            if ((pass + 1) * THREADS > QUADS && i >= QUADS) continue;
            u32 pairs[8];
            UNROLL
            for (int j = 0; j < 8; j++) {
                pairs[j] = pack2<OPERAND>(v[pass][j % 2 * 2][j / 2], v[pass][j % 2 * 2 + 1][j / 2]);
                if (INPUT_CHECK) finite.see(pairs[j]);
            }
            patch[2 * i] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
            patch[2 * i + 1] = make_uint4(pairs[4], pairs[5], pairs[6], pairs[7]);
        }
        if (__builtin_expect(finite.holds(), 1)) return;
        Peak peak;
        UNROLL
        for (int i = 0; i < PASSES * GROUP_CHANNELS; i++)
            peak.see<INPUT_CHECK>(v[i / GROUP_CHANNELS][i % GROUP_CHANNELS]);
        peak.check(INPUT_FAULT);
    }
};

// BLOCKS_M runs of 16 pixels, from `first_block` of the tile, by PASS_FILTERS filters.
DEVICE void convolve(float (&sums)[BLOCKS_M][BLOCKS_N][4], const uint2 *patch, const uint2 *weights,
                     u32 first_block) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int step = 0; step < STEPS; step++) {
        const u32 tap = 4 * step + lane % 4;
        const uint2 *at = patch + tap / WINDOW_X * DILATION_Y * PATCH_X +
                          tap % WINDOW_X * DILATION_X + MARGIN + lane / 4 * STRIDE_X;
        u32 a[BLOCKS_M][4] = {};
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) {
            const u32 pixel = (first_block + m) * 16;
            const uint2 *run = at + pixel / TILE_X * STRIDE_Y * PATCH_X + pixel % TILE_X * STRIDE_X;
            if (4 * step + 3 >= TAPS && tap >= TAPS) continue;
            const uint2 near = run[0], far = run[8 * STRIDE_X];
            a[m][0] = near.x, a[m][1] = far.x, a[m][2] = near.y, a[m][3] = far.y;
        }
        UNROLL
        for (int n = 0; n < BLOCKS_N; n++) {
            const uint2 b = weights[(step * PADDED_FILTERS + 8 * n) * 4 + lane];
            UNROLL
            for (int m = 0; m < BLOCKS_M; m++) mma(sums[m][n], a[m], b.x, b.y, OPERAND{});
        }
    }
}

// With PRELOADS, a thread has one run of filters, whose constants it holds throughout.
DEVICE void store(const Params &p, const Tile &tile, u32 block, int filter,
                  const float (&sums)[BLOCKS_M][BLOCKS_N][4], write_result_operands &constants,
                  Peak &peak) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < 2 * BLOCKS_M; i++) {
        const u32 pixel = block * 16 + 8 * i;
        const int y = tile.top + pixel / TILE_X, x = tile.left + pixel % TILE_X + lane / 4;
        const bool exists =
            (OUT_Y % TILE_Y == 0 || y < OUT_Y) && (OUT_X % TILE_X == 0 || x < OUT_X);
        Peak of_pixel;
        UNROLL
        for (int n = 0; n < BLOCKS_N; n += LANES / 2) {
            const int column = filter + 8 * n + lane % 4 * LANES;
            if (!exists || (FILTERS < PADDED_FILTERS && column >= FILTERS)) continue;
            float run[LANES];
            gather_run(run, &sums[i / 2][n], i % 2);
            if (!PRELOADS) write_result_load(p, tile.image, column, y, x, constants);
            write_result(p, tile.image, column, y, x, run, constants, of_pixel);
        }
        peak.merge(of_pixel);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    char *weights = dynamic_shared(), *patch = weights + WEIGHT_BYTES;
    load_weights(p, shared_address(weights));
    write_result_operands constants;
    if (PRELOADS)
        write_result_load(p, 0, min((int)(threadIdx.x % 4), (FILTERS - 1) / LANES) * LANES, 0, 0,
                          constants);
    grid_wait();
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    Peak peak;
    Pixels pixels;
    if (AHEAD && blockIdx.x < Tile::count(p)) pixels.fetch(p, Tile(p, blockIdx.x));
    for (u32 index = blockIdx.x; index < Tile::count(p); index += gridDim.x) {
        const Tile tile(p, index);
        if (!AHEAD) pixels.fetch(p, tile);
        __syncthreads();
        pixels.deposit(p, (uint4 *)patch);
        if (AHEAD && index + gridDim.x < Tile::count(p))
            pixels.fetch(p, Tile(p, index + gridDim.x));
        copy_async_wait<0>();
        __syncthreads();
        NO_UNROLL
        for (u32 block = threadIdx.x / 32 * BLOCKS_M; block < TILE_BLOCKS;
             block += WARPS * BLOCKS_M) {
            NO_UNROLL
            for (int filter = 0; filter < PADDED_FILTERS; filter += PASS_FILTERS) {
                float sums[BLOCKS_M][BLOCKS_N][4] = {};
                convolve(sums, (const uint2 *)patch, (const uint2 *)weights + 4 * filter, block);
                store(p, tile, block, filter, sums, constants, peak);
            }
        }
    }
    write_result_check(p, peak);
}
