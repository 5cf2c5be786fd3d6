// Many rows by packed weights with mma.sync, on any card. Each warp unpacks 32 filters.
#include "packed_tile.cuh"

static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES && TILE_ROWS * SUMS_PITCH * 4 <= SHARED_BYTES,
              "the family must size shared memory as it is here");

template <int COUNT, class Copy> DEVICE void each_chunk(Copy copy) {
    UNROLL
    for (int first = 0; first < COUNT; first += THREADS)
        if (COUNT % THREADS == 0 || first + threadIdx.x < COUNT) copy(first + threadIdx.x);
}

DEVICE void copy_if(bool exists, u32 to, const void *base, u64 offset) {
    copy_async16(to, (const char *)base + (exists ? offset : 0), exists ? 16 : 0);
}

DEVICE void fetch(const Params &p, const Tile &tile, u32 stage, int step) {
    each_chunk<TILE_ROWS * STEP_DEPTH / 8>([&](u32 i) {
        const u32 row = i / (STEP_DEPTH / 8), vector = i % (STEP_DEPTH / 8),
                  at = step * STEP_DEPTH + 8 * vector;
        copy_if(tile.row + row < ROWS && at < DEPTH,
                stage + vector / 8 * PANEL_BYTES + swizzle<128>(row * 128 + vector % 8 * 16), INPUT,
                2 * ((u64)(tile.row + row) * INPUT_PITCH + at));
    });
    each_chunk<TILE_FILTERS * STEP_BYTES / 16>([&](u32 i) {
        const u32 filter = tile.filter + i / (STEP_BYTES / 16),
                  at = step * STEP_BYTES + 16 * i % STEP_BYTES;
        copy_if(filter < FILTERS && at < ROW_BYTES, stage + CODES_AT + swizzle<STEP_BYTES>(16 * i),
                WEIGHTS, (u64)filter * ROW_BYTES + at);
    });
#if BLOCK_FACTORS
    constexpr int PER_BLOCK = FACTOR_BYTES / 2, PER_EIGHT = STEP_BLOCKS * PER_BLOCK;
    each_chunk<TILE_FILTERS / 8 * PER_EIGHT>([&](u32 i) {
        const u32 eight = tile.filter / 8 + i / PER_EIGHT,
                  at = step * STEP_DEPTH / BLOCK * PER_BLOCK + i % PER_EIGHT;
        copy_if(8 * eight < FILTERS && at < BLOCKS * PER_BLOCK, stage + FACTORS_AT + 16 * i,
                FACTORS, 16 * ((u64)eight * BLOCKS * PER_BLOCK + at));
    });
#endif
}

DEVICE void multiply(u32 stage, float (&sums)[2][TILE_ROWS / 2]) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
        u32 a[2][4][4];
        UNROLL
        for (int m = 0; m < 2; m++)
            load_weights(a[m], stage, threadIdx.x / 32 * 32 + 16 * m, panel);
        UNROLL
        for (int i = 0; i < TILE_ROWS / 4; i++) {
            const int n = i % (TILE_ROWS / 8), k = i / (TILE_ROWS / 8) * 2;
            u32 b[4];
            load_matrices(b, stage + panel * PANEL_BYTES +
                                 swizzle<128>((8 * n + lane % 8) * 128 + 32 * k + lane / 8 * 16));
            UNROLL
            for (int j = 0; j < 4; j++)
                mma((float(&)[4])sums[j % 2][4 * n], a[j % 2][k + j / 2], b[j / 2 * 2],
                    b[j / 2 * 2 + 1], OPERAND{});
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    const Tile tile(p, blockIdx.x);
    const auto stage = [](int step) {
        return shared_address(dynamic_shared()) + step % STAGES * STAGE_BYTES;
    };
    grid_wait();
    grid_release();
    float sums[2][TILE_ROWS / 2] = {};
    NO_UNROLL
    for (int step = 1 - STAGES; step < STEPS; step++) {
        copy_async_wait<STAGES - 2>();
        __syncthreads();
        const int ahead = step + STAGES - 1;
        if (ahead < STEPS) fetch(p, tile, stage(ahead), ahead);
        copy_async_commit();
        if (step >= 0) multiply(stage(step), sums);
    }
    __syncthreads();
    UNROLL
    for (int m = 0; m < 2; m++) stage_sums(p, tile, threadIdx.x / 32 * 32 + 16 * m, sums[m]);
    __syncthreads();
    store_results<THREADS>(p, tile, 0);
}
