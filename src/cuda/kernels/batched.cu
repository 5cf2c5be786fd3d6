// Matmul of two computed 16-bit operands on sm_90, in batches. Memory may run along either axis of
// either operand. The last warp streams both by TMA, and each of GROUPS warpgroups takes 64 rows of
// a tile. Blocks are persistent, and one's epilogue hides behind the products of its neighbours.
#include "product.cuh"

// A panel is 64 x 64 elements. An operand ACROSS has its depth along the panel's slow axis.
constexpr int PANEL = 64, PANEL_BYTES = 2 * PANEL * PANEL, WIDTH = 2 * PANEL;
constexpr int WARPS = 4 * GROUPS, TILE_M = PANEL * GROUPS, PANELS = GROUPS + TILE_N / PANEL;

struct Shared {
    char panels[STAGES][PANELS][PANEL_BYTES];
    u64 full[STAGES], empty[STAGES];
};

struct Tile {
    int batch, row, column;

    DEVICE Tile(const Params &p, u32 index) {
        const u32 across = ceil_div(COLUMNS, TILE_N), down = ceil_div(ROWS, TILE_M);
        batch = index / across / down;
        row = index / across % down * TILE_M, column = index % across * TILE_N;
    }
};

// `varies` has a bit for each batch axis along which the operand does not repeat.
template <bool ACROSS>
DEVICE void load_panel(const Params &p, char *to, const TensorMap *map, u32 full, u32 batch,
                       int varies, int place, int depth) {
    const u32 inner = BATCH_SIZE_0, middle = BATCH_SIZE_1;
    tma_load(shared_address(to), map, full, ACROSS ? place : depth, ACROSS ? depth : place,
             varies & 1 ? batch % inner : 0, varies & 2 ? batch / inner % middle : 0,
             varies & 4 ? batch / inner / middle : 0);
}

DEVICE void produce(const Params &p, Shared &shared) {
    Ring<STAGES> ring;
    for (u32 index = blockIdx.x; index < TILES; index += gridDim.x) {
        const Tile tile(p, index);
        for (int depth = 0; depth < DEPTH; depth += PANEL, ring.advance()) {
            const u32 full = shared_address(&shared.full[ring.stage]);
            auto &panels = shared.panels[ring.stage];
            barrier_wait(shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
            barrier_arrive_expecting(full, PANELS * PANEL_BYTES);
            UNROLL
            for (int i = 0; i < GROUPS; i++)
                load_panel<A_ACROSS>(p, panels[i], A_MAP, full, tile.batch, A_VARIES,
                                     tile.row + i * PANEL, depth);
            UNROLL
            for (int i = 0; i < TILE_N / PANEL; i++)
                load_panel<B_ACROSS>(p, panels[GROUPS + i], B_MAP, full, tile.batch, B_VARIES,
                                     tile.column + i * PANEL, depth);
        }
    }
}

template <bool ACROSS> DEVICE u64 describe_step(const char *panel, int step) {
    return describe<WIDTH>(shared_address(panel), 8 * WIDTH, ACROSS ? PANEL_BYTES : 16) +
           step * (ACROSS ? 16 * WIDTH : 32) / 16;
}

// A quad holds four runs of 8 columns, each thread a pair of each. This gives each thread one run.
DEVICE void deal_runs(float (&v)[8]) {
    UNROLL
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool is_upper = threadIdx.x & bit;
        UNROLL
        for (int i = 0; i < 8; i++) {
            if (i / 2 & bit) continue;
            float &lower = v[i], &upper = v[i + 2 * bit];
            const float taken = __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, bit);
            lower = is_upper ? taken : lower, upper = is_upper ? upper : taken;
        }
    }
}

DEVICE void store(const Params &p, const Tile &tile, int warp, const float (&sums)[TILE_N / 2]) {
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int half = 0; half < 2; half++) {
        UNROLL
        for (int first = 0; first < TILE_N; first += 32) {
            float run[8];
            UNROLL
            for (int i = 0; i < 8; i++) run[i] = sums[first / 2 + i / 2 * 4 + 2 * half + i % 2];
            deal_runs(run);
            const int row = tile.row + 16 * warp + 8 * half + lane / 4;
            const int column = tile.column + first + lane % 4 * 8;
            if (row < ROWS && column < COLUMNS) write(p, tile.batch, row, column, run);
        }
    }
}

DEVICE void consume(const Params &p, Shared &shared, int warp) {
    const auto release = [&](u32 stage) {
        if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&shared.empty[stage]));
    };
    Ring<STAGES> ring;
    for (u32 index = blockIdx.x; index < TILES; index += gridDim.x) {
        float sums[TILE_N / 2];
        declare(sums);
        u32 previous = 0;
        int depth = 0;
        NO_UNROLL
        do {
            const auto &panels = shared.panels[ring.stage];
            barrier_wait(shared_address(&shared.full[ring.stage]), ring.phase);
            wgmma_fence();
            UNROLL
            for (int step = 0; step < PANEL / 16; step++)
                wgmma(sums, describe_step<A_ACROSS>(panels[warp / 4], step),
                      describe_step<B_ACROSS>(panels[GROUPS], step), depth || step);
            wgmma_commit();
            wgmma_wait<1>();
            if (depth) release(previous);
            previous = ring.stage;
            ring.advance();
        } while ((depth += PANEL) < DEPTH);
        wgmma_wait<0>();
        pin(sums);
        release(previous);
        store(p, Tile(p, index), warp, sums);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    Shared &shared = *(Shared *)dynamic_shared();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (threadIdx.x < STAGES) {
        barrier_init(shared_address(&shared.full[threadIdx.x]), 1);
        barrier_init(shared_address(&shared.empty[threadIdx.x]), WARPS);
        barrier_init_fence();
    }
    if (warp == WARPS && elect_one()) prefetch_map(A_MAP), prefetch_map(B_MAP);
    __syncthreads();
    grid_wait();
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    if (warp < WARPS)
        consume(p, shared, warp);
    else if (elect_one())
        produce(p, shared);
}
