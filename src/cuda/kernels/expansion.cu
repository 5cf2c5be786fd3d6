// A pointwise convolution over DEPTH channels and the depthwise one that reads it, as in a mobile
// network's block. A block makes WIDTH channels of a region of the wide image in shared memory, and
// then slides its filters over that, for PATCHES_Y x PATCHES_X patches.
#include "depthwise.cuh"

constexpr int WIDTH = BLOCK_RUNS * LANES, WARPS = THREADS / 32, STEPS = ceil_div(DEPTH, 16);
constexpr int PIXELS = REGION_Y * REGION_X, WEIGHT_BYTES = STEPS * WIDTH * 32;
constexpr int ROUNDS = ceil_div(PIXELS, 16 * WARPS), IN_FLIGHT = STEPS > 4 ? 1 : STEPS > 2 ? 2 : 3;

// As [step][filter][16]. Thread q of a quad gives an mma four neighbouring channels of both
// operands.
DEVICE void load_expansion(const Params &p, u32 to, int first_filter) {
    for (u32 i = threadIdx.x; i < WEIGHT_BYTES / 16; i += THREADS) {
        const int filter = first_filter + i / 2 % WIDTH, channel = i / 2 / WIDTH * 16 + i % 2 * 8;
        copy_async16(to + 16 * i, EXPANSION + filter * DEPTH + min(channel, DEPTH - 8),
                     channel < DEPTH ? 16 : 0);
    }
    copy_async_commit();
}

// A warp's 16 pixels of the region. Past its end, they repeat the last.
struct Pixels {
    uint2 rows[STEPS][2];

    static DEVICE u32 number(int round, int half) {
        return (round * WARPS + threadIdx.x / 32) * 16 + half * 8 + threadIdx.x % 32 / 4;
    }

    DEVICE void load(const Params &p, const OPERAND *corner, int round) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            const u32 pixel = min(number(round, half), PIXELS - 1u), channel = threadIdx.x % 4 * 4;
            const OPERAND *from =
                corner + (pixel / REGION_X * IN_X + pixel % REGION_X) * INPUT_PITCH + channel;
            UNROLL
            for (int step = 0; step < STEPS; step++)
                rows[step][half] = step * 16 + 16 <= DEPTH || channel < 8
                                       ? *(const uint2 *)(from + step * 16)
                                       : make_uint2(0, 0);
        }
    }

    DEVICE void expand(const Params &p, int round, int first_channel, const uint2 *weights,
                       OPERAND *region, const activate_operands *constants) const {
        const u32 lane = threadIdx.x % 32;
        float sums[WIDTH / 8][4] = {};
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            const u32 a[] = {rows[step][0].x, rows[step][1].x, rows[step][0].y, rows[step][1].y};
            UNROLL
            for (int n = 0; n < WIDTH / 8; n++) {
                const uint2 b = weights[(step * WIDTH + 8 * n) * 4 + lane];
                mma(sums[n], a, b.x, b.y, OPERAND{});
            }
        }
        AllFinite finite;
        UNROLL
        for (int n = 0; n < WIDTH / 8; n++) UNROLL
        for (int half = 0; half < 2; half++) {
            float pair[] = {sums[n][2 * half], sums[n][2 * half + 1]};
            activate(p, first_channel + 8 * n + lane % 4 * 2, pair, constants[n]);
            sums[n][2 * half] = pair[0], sums[n][2 * half + 1] = pair[1];
            const u32 word = pack2<OPERAND>(pair[0], pair[1]);
            if (INPUT_CHECK) finite.see(word);
            *(u32 *)(region + number(round, half) * REGION_PITCH + 8 * n + lane % 4 * 2) = word;
        }
        if (finite.holds()) return;
        Peak peak;
        UNROLL
        for (int n = 0; n < WIDTH / 8; n++) peak.see<INPUT_CHECK>(sums[n]);
        peak.check(INPUT_FAULT);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    constexpr u32 SLICES = FILTERS / WIDTH, ACROSS = ceil_div(OUT_X, PATCHES_X * TILE_X),
                  DOWN = ceil_div(OUT_Y, PATCHES_Y * TILE_Y);
    const u32 block = BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x, part = block / SLICES;
    const int first_channel = block % SLICES * WIDTH, image = part / ACROSS / DOWN;
    const int top = part / ACROSS % DOWN * PATCHES_Y * TILE_Y,
              left = part % ACROSS * PATCHES_X * TILE_X;
    // The region is moved to lie within the image.
    const int region_top = max(min(top * STRIDE_Y - PAD_Y, IN_Y - REGION_Y), 0);
    const int region_left = max(min(left * STRIDE_X - PAD_X, IN_X - REGION_X), 0);
    OPERAND *region = (OPERAND *)(dynamic_shared() + WEIGHT_BYTES);

    load_expansion(p, shared_address(dynamic_shared()), first_channel);
    activate_operands constants[WIDTH / 8];
    UNROLL
    for (int n = 0; n < WIDTH / 8; n++)
        activate_load(p, first_channel + 8 * n + threadIdx.x % 4 * 2, constants[n]);
    const int own_channel = threadIdx.x % BLOCK_RUNS * LANES;
    Filter filter(p, first_channel + own_channel);
    grid_wait_after(filter.weights);
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    const OPERAND *corner =
        INPUT + ((i64)(image * IN_Y + region_top) * IN_X + region_left) * INPUT_PITCH;
    NO_UNROLL
    for (int first = 0; first < ROUNDS; first += IN_FLIGHT) {
        Pixels pixels[IN_FLIGHT < ROUNDS ? IN_FLIGHT : ROUNDS];
        UNROLL
        for (int i = 0; i < IN_FLIGHT && i < ROUNDS; i++) pixels[i].load(p, corner, first + i);
        if (first == 0) copy_async_wait<0>(), __syncthreads();
        UNROLL
        for (int i = 0; i < IN_FLIGHT && i < ROUNDS; i++)
            if (((first + i) * WARPS + threadIdx.x / 32) * 16 < PIXELS)
                pixels[i].expand(p, first + i, first_channel, (const uint2 *)dynamic_shared(),
                                 region, constants);
    }
    __syncthreads();

    NO_UNROLL
    for (u32 patch = threadIdx.x / BLOCK_RUNS; patch < PATCHES_Y * PATCHES_X;
         patch += THREADS / BLOCK_RUNS) {
        const int y = top + patch / PATCHES_X * TILE_Y, x = left + patch % PATCHES_X * TILE_X;
        const int first =
            (y * STRIDE_Y - PAD_Y - region_top) * REGION_X + x * STRIDE_X - PAD_X - region_left;
        if (y < OUT_Y && x < OUT_X)
            filter.apply(p, image, first_channel + own_channel, y, x,
                         region + first * REGION_PITCH + own_channel, REGION_PITCH, REGION_X);
    }
    filter.finish(p, block);
}
