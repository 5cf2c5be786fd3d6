// A depthwise convolution and the pointwise one after it, with a tile of 16 pixels across between
// them in shared memory. A warp first takes 16 channels, for which each tap is a product with a
// diagonal matrix, and then 16 filters. So all its weights stay in registers.
#include "planes.cuh"

constexpr int MIDDLE_PITCH = 2 * CHANNELS + 16; // bytes, so that eight pixels span all banks

DEVICE int first_of_warp() { return threadIdx.x / 32 * 16; }

struct Depthwise {
    u32 diagonals[TAPS][2];
    activate_operands constants[2];

    static DEVICE int channel_of(int half) {
        return min(first_of_warp(), CHANNELS - 16) + 8 * half + threadIdx.x % 4 * 2;
    }

    DEVICE Depthwise(const Params &p) {
        const u32 lane = threadIdx.x % 32;
        const u32 mask = lane / 8 == lane % 4 ? 0xFFFFu << lane / 4 % 2 * 16 : 0;
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int tap = 0; tap < TAPS; tap++)
                diagonals[tap][half] =
                    mask & __ldg((const u32 *)(TAP_WEIGHTS + tap * CHANNELS + channel_of(half)));
            activate_load(p, channel_of(half), constants[half]);
        }
    }

    // Of the thread's pixel `x`, which is 0 or 8 past its first.
    DEVICE u32 finish(const Params &p, float (&pair)[2], int y, int x, int half) const {
        activate(p, channel_of(half), pair, constants[half]);
        char *pixel =
            dynamic_shared() + PATCH_BYTES + (16 * y + x + threadIdx.x % 32 / 4) * MIDDLE_PITCH;
        return *(u32 *)(pixel + 2 * channel_of(half)) = pack2<OPERAND>(pair[0], pair[1]);
    }

    // False if some result is not finite.
    DEVICE bool run(const Params &p) const {
        const u32 lane = threadIdx.x % 32;
        const u32 patch = shared_address(dynamic_shared()) +
                          place_of(first_of_warp() / 8 + lane / 16, 0, lane % 16 * STRIDE_X);
        float sums[TILE_Y][2][4] = {};
        AllFinite finite;
        UNROLL
        for (int line = 0; line < PATCH_Y; line++) {
            UNROLL
            for (int x = 0; x < WINDOW_X; x++) {
                u32 a[4];
                load_matrices(a, patch + place_of(0, line, x * DILATION_X));
                UNROLL
                for (int i = 0; i < 2 * WINDOW_Y; i++) {
                    const int start = line - i / 2 * DILATION_Y, half = i % 2;
                    if (start >= 0 && start % STRIDE_Y == 0 && start / STRIDE_Y < TILE_Y)
                        shallow_mma(sums[start / STRIDE_Y][half], a[2 * half], a[2 * half + 1],
                                    diagonals[i / 2 * WINDOW_X + x][half], OPERAND{});
                }
            }
            const int start = line - (WINDOW_Y - 1) * DILATION_Y;
            UNROLL
            for (int i = 0; i < 4 && start >= 0 && start % STRIDE_Y == 0; i++) {
                const float *own = &sums[start / STRIDE_Y][i / 2][i % 2 * 2];
                float pair[2] = {own[0], own[1]};
                finite.see<OPERAND>(finish(p, pair, start / STRIDE_Y, i % 2 * 8, i / 2));
            }
        }
        return finite.holds();
    }

    // A zero off the diagonal does not silence another channel's infinity, so the thread sums again
    // directly. That also tells an overflow from an infinity that came in.
    DEVICE void run_exactly(const Params &p, const Tile &tile) const {
        Peak peak;
        NO_UNROLL
        for (int i = 0; i < 2 * TILE_Y; i++) {
            const int y = i / 2, x = i % 2 * 8 + threadIdx.x % 32 / 4;
            UNROLL
            for (int half = 0; half < 2; half++) {
                const int channel = channel_of(half);
                float pair[2] = {}, pixel[2], weights[2];
                NO_UNROLL
                for (int tap = 0; tap < TAPS; tap++) {
                    const TapOffset offset(tap);
                    const u32 place =
                        place_of(channel / 8, y * STRIDE_Y + offset.y, x * STRIDE_X + offset.x);
                    load_lanes<2>((const OPERAND *)(dynamic_shared() + place) + channel % 8, pixel);
                    load_lanes<2, true>(TAP_WEIGHTS + tap * CHANNELS + channel, weights);
                    pair[0] += pixel[0] * weights[0], pair[1] += pixel[1] * weights[1];
                }
                finish(p, pair, y, i % 2 * 8, half);
                if (tile.top + y < OUT_Y && tile.left + x < OUT_X) peak.see<MIDDLE_CHECK>(pair);
            }
        }
        peak.check(MIDDLE_FAULT);
    }
};

struct Pointwise {
    static constexpr int STEPS = CHANNELS / 16;
    u32 weights[2][2 * STEPS];

    DEVICE Pointwise(const Params &p) {
        const u32 lane = threadIdx.x % 32;
        UNROLL
        for (int n = 0; n < 2; n++) {
            const int filter =
                min(first_of_warp() + column_of_row<4>(8 * n + lane / 4), RESULTS - 1);
            UNROLL
            for (int k = 0; k < 2 * STEPS; k++)
                weights[n][k] =
                    __ldg((const u32 *)(WEIGHTS + filter * WEIGHT_PITCH) + 4 * k + lane % 4);
        }
    }

    // Two lines of the tile.
    DEVICE void run(const Params &p, const Tile &tile, int first_line, Peak &peak) const {
        const u32 lane = threadIdx.x % 32;
        const int column = first_of_warp() + lane % 4 * 4;
        int rows[4];
        write_operands operands[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            rows[i] = tile.row_of(p, 16 * first_line + 8 * i + lane / 4);
            write_load(p, 0, max(rows[i], 0), min(column, (RESULTS - 1) / 4 * 4), operands[i]);
        }
        const u32 middle = shared_address(dynamic_shared()) + PATCH_BYTES +
                           (16 * first_line + lane % 16) * MIDDLE_PITCH + lane / 16 * 16;
        float sums[2][2][4] = {};
        UNROLL
        for (int i = 0; i < 2 * STEPS; i++) {
            const int step = i / 2, line = i % 2;
            u32 a[4];
            load_matrices(a, middle + 16 * line * MIDDLE_PITCH + 32 * step);
            UNROLL
            for (int n = 0; n < 2; n++)
                mma(sums[line][n], a, weights[n][2 * step], weights[n][2 * step + 1], OPERAND{});
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            float values[4];
            Peak of_pixel;
            gather_run(values, sums[i / 2], i % 2);
            if (Tile::exists(p, rows[i]) && (RESULTS % 16 == 0 || column < RESULTS))
                write(p, 0, rows[i], column, values, operands[i], of_pixel);
            peak.merge(of_pixel);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const u32 patch = shared_address(dynamic_shared());
    const Depthwise depthwise(p);
    const Pointwise pointwise(p);
    grid_wait();
    grid_release();
    load_patch(p, patch, blockIdx.x);
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    Peak peak;
    NO_UNROLL
    for (u32 index = blockIdx.x; index < Tile::count(p); index += gridDim.x) {
        const Tile tile(p, index);
        copy_async_wait<0>();
        __syncthreads();
        if (first_of_warp() < CHANNELS && __builtin_expect(!depthwise.run(p), 0))
            depthwise.run_exactly(p, tile);
        __syncthreads();
        load_patch(p, patch, index + gridDim.x);
        NO_UNROLL
        for (int line = 0; line < TILE_Y && first_of_warp() < RESULTS; line += 2)
            pointwise.run(p, tile, line, peak);
    }
    write_check(p, peak);
}
