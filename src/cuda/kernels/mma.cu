// Matmul and convolution for every architecture: by mma.sync with TENSOR_CORES, and otherwise by
// FFMA over the same tiles. K is a run of 16-byte chunks, tap after tap, so narrow layers pack
// densely.
#include "product.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, CHUNK = 16 / sizeof(OPERAND);
constexpr int ROW_CHUNKS = STEP_BYTES / 16, STAGE_BYTES = (TILE_M + TILE_N) * STEP_BYTES;
constexpr int BLOCKS_M = TILE_M / WARPS_M / 16, BLOCKS_N = TILE_N / WARPS_N / 8;

struct Tile {
    int batch, row, column, column_end, first_channel, channels;
};

// The chunks of a stage that one thread fetches: COUNT rows, all in one column of chunks.
// An operand that cp.async cannot take goes through a reader, and waits in `held`.
template <class Element, int TILE_ROWS, bool DIRECT> struct Share {
    static constexpr int PASS = THREADS / ROW_CHUNKS, COUNT = (TILE_ROWS + PASS - 1) / PASS;
    ValueOf<Element> held[DIRECT ? 1 : COUNT][CHUNK];

    static DEVICE int chunk() { return threadIdx.x % ROW_CHUNKS; }
    static DEVICE int row(int i) { return threadIdx.x / ROW_CHUNKS + i * PASS; }
    static DEVICE bool has(int i) { return TILE_ROWS % PASS == 0 || row(i) < TILE_ROWS; }
    static DEVICE u32 place(int i) {
        return swizzle<STEP_BYTES>(row(i) * STEP_BYTES + chunk() * 16);
    }

    DEVICE void clear(int i) {
        UNROLL
        for (int e = 0; e < CHUNK; e++) held[i][e] = 0;
    }
    DEVICE void deliver(char *to) const {
        if constexpr (!DIRECT) {
            UNROLL
            for (int i = 0; i < COUNT; i++)
                if (has(i)) store_lanes<CHUNK>((Element *)(to + place(i)), held[i]);
        }
    }
};

struct Input : Share<INPUT_TYPE, TILE_M, DIRECT_INPUT> {
    int image[COUNT], z[COUNT], y[COUNT], x[COUNT];

    DEVICE Input(const Params &p, const Tile &tile) {
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            const u32 at = min(tile.row + row(i), ROWS - 1), width = OUT_X, height = OUT_Y;
            const u32 plane = at / width / height, planes = OUT_Z;
            image[i] = plane / planes;
            z[i] = plane % planes * STRIDE_Z - PAD_Z;
            y[i] = at / width % height * STRIDE_Y - PAD_Y;
            x[i] = at % width * STRIDE_X - PAD_X;
        }
    }

    DEVICE void fetch(const Params &p, const Tile &tile, int step, char *to) {
        const u32 at = step * ROW_CHUNKS + chunk(), tap_chunks = ceil_div(GROUP_CHANNELS, CHUNK);
        const u32 tap = TAPS > 1 ? at / tap_chunks : 0;
        const int channel = (at - tap * tap_chunks) * CHUNK;
        const int elements = tap < TAPS ? min(max(tile.channels - channel, 0), CHUNK) : 0;
        const TapOffset offset(tap);
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (!has(i)) continue;
            const int in_z = z[i] + offset.z, in_y = y[i] + offset.y, in_x = x[i] + offset.x;
            const int plane = image[i] * IN_Z + in_z;
            const bool inside =
                elements > 0 &&
                (POINTWISE || ((u32)in_z < IN_Z && (u32)in_y < IN_Y && (u32)in_x < IN_X));
#if DIRECT_INPUT
            const i64 pixel = (plane * IN_Y + in_y) * IN_X + in_x;
            const i64 from =
                INPUT_BATCH(tile.batch) + pixel * INPUT_PITCH + tile.first_channel + channel;
            copy_async16(shared_address(to) + place(i), INPUT + (inside ? from : 0),
                         inside ? elements * sizeof(OPERAND) : 0);
#else
            clear(i);
            if (inside) read_input(p, tile.batch, plane, in_y, in_x, channel, held[i]);
#endif
        }
    }
};

struct Weights : Share<OPERAND, TILE_N, DIRECT_WEIGHTS> {
    DEVICE void fetch(const Params &p, const Tile &tile, int step, char *to) {
        const int at = (step * ROW_CHUNKS + chunk()) * CHUNK;
        const int elements = min(max(WEIGHT_DEPTH - at, 0), CHUNK);
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (!has(i)) continue;
            const int filter = min(tile.column + column_of_row<LANES>(row(i)), tile.column_end - 1);
#if DIRECT_WEIGHTS
            const i64 offset = WEIGHT_BATCH(tile.batch) + (i64)filter * WEIGHT_PITCH + at;
            copy_async16(shared_address(to) + place(i), WEIGHTS + (elements ? offset : 0),
                         elements * sizeof(OPERAND));
#else
            clear(i);
            if (elements) read_weights(p, tile.batch, filter, at, held[i]);
#endif
        }
    }
};

using Sums = SUM[BLOCKS_M][BLOCKS_N][4];

#if TENSOR_CORES
DEVICE void multiply(Sums &sums, const char *stage, int first_row, int first_column) {
    const u32 lane = threadIdx.x % 32, base = shared_address(stage);
    UNROLL
    for (int k = 0; k < STEP_BYTES; k += 32) {
        u32 a[BLOCKS_M][4], b[BLOCKS_N / 2][4];
        const u32 a_at =
            swizzle<STEP_BYTES>((first_row + lane % 16) * STEP_BYTES + k + lane / 16 * 16);
        const u32 b_at =
            swizzle<STEP_BYTES>((TILE_M + first_column + lane / 16 * 8 + lane % 8) * STEP_BYTES +
                                k + lane / 8 % 2 * 16);
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) load_matrices(a[m], base + a_at + m * 16 * STEP_BYTES);
        UNROLL
        for (int n = 0; n < BLOCKS_N / 2; n++)
            load_matrices(b[n], base + b_at + n * 16 * STEP_BYTES);
#if ROUNDS_TO_TF32
        UNROLL
        for (int i = 0; i < 4 * BLOCKS_M; i++) a[i / 4][i % 4] = round_to_tf32(a[i / 4][i % 4]);
        UNROLL
        for (int i = 0; i < 2 * BLOCKS_N; i++) b[i / 4][i % 4] = round_to_tf32(b[i / 4][i % 4]);
#endif
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) {
            UNROLL
            for (int n = 0; n < BLOCKS_N; n++)
                mma(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1], INPUT_TYPE{});
        }
    }
}
#else
DEVICE void multiply(Sums &sums, const char *stage, int first_row, int first_column) {
    const u32 lane = threadIdx.x % 32;
    const auto load = [&](int row, int k, float *to) {
        load_lanes<4>((const OPERAND *)(stage + swizzle<STEP_BYTES>(row * STEP_BYTES + k)), to);
    };
    _Pragma("unroll 2") for (int k = 0; k < STEP_BYTES; k += 4 * sizeof(OPERAND)) {
        float a[2 * BLOCKS_M][4];
        UNROLL
        for (int m = 0; m < 2 * BLOCKS_M; m++) load(first_row + 8 * m + lane / 4, k, a[m]);
        UNROLL
        for (int n = 0; n < 2 * BLOCKS_N; n++) {
            float b[4];
            load(TILE_M + first_column + n / 2 * 8 + lane % 4 * 2 + n % 2, k, b);
            UNROLL
            for (int i = 0; i < 8 * BLOCKS_M; i++) {
                const int m = i % (2 * BLOCKS_M), e = i / (2 * BLOCKS_M);
                float &sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
                sum = fmaf(a[m][e], b[e], sum);
            }
        }
    }
}
#endif

DEVICE Tile find_tile(const Params &p) {
    const u32 per_group = ceil_div(GROUP_FILTERS, TILE_N), across = per_group * GROUPS;
    const u32 down = ceil_div(ROWS, TILE_M),
              index = BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 group = index % across / per_group;
    Tile tile;
    tile.batch = index / across / down;
    tile.row = index / across % down * TILE_M;
    tile.column = group * GROUP_FILTERS + index % per_group * TILE_N;
    tile.column_end = min((int)(group + 1) * GROUP_FILTERS, FILTERS);
    tile.first_channel = group * GROUP_CHANNELS;
    tile.channels = min(GROUP_CHANNELS, CHANNELS - tile.first_channel);
    return tile;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    const Tile tile = find_tile(p);
    const int steps = ceil_div(TAPS * ceil_div(GROUP_CHANNELS, CHUNK), ROW_CHUNKS);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first_row = warp / WARPS_N * BLOCKS_M * 16,
              first_column = warp % WARPS_N * BLOCKS_N * 8;
    const auto stage = [](u32 step) { return dynamic_shared() + step % STAGES * STAGE_BYTES; };
    constexpr int WEIGHTS_AT = TILE_M * STEP_BYTES;
    Input input(p, tile);
    Weights weights;

    if (!PACKED_WEIGHTS) grid_wait();
    UNROLL
    for (int step = 0; step < STAGES - 1; step++) {
        if (step >= steps) break;
        weights.fetch(p, tile, step, stage(step) + WEIGHTS_AT);
        weights.deliver(stage(step) + WEIGHTS_AT);
    }
    if (PACKED_WEIGHTS) grid_wait();
    grid_release();
    UNROLL
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < steps) input.fetch(p, tile, step, stage(step)), input.deliver(stage(step));
        copy_async_commit();
    }
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    Sums sums = {};
    NO_UNROLL
    for (int step = 0; step < steps; step++) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        const int next = step + STAGES - 1;
        if (next < steps)
            input.fetch(p, tile, next, stage(next)),
                weights.fetch(p, tile, next, stage(next) + WEIGHTS_AT);
        copy_async_commit();
        multiply(sums, stage(step), first_row, first_column);
        if (next < steps) input.deliver(stage(next)), weights.deliver(stage(next) + WEIGHTS_AT);
    }

    UNROLL
    for (int m = 0; m < 2 * BLOCKS_M; m++) {
        const int row = tile.row + first_row + 8 * m + lane / 4;
        UNROLL
        for (int n = 0; n < BLOCKS_N; n += LANES / 2) {
            const int column = tile.column + first_column + 8 * n + lane % 4 * LANES;
            SUM run[LANES];
            gather_run(run, &sums[m / 2][n], m % 2);
            if (row < ROWS && column < tile.column_end) store_row(p, tile.batch, row, column, run);
        }
    }
}
