// A product and the pointwise one that reads it, on sm_90. A block takes a tile of rows through the
// first's columns, chunk by chunk as wgmma.cu would, and adds each finished chunk's share to the
// second's sums. With SPLIT, the blocks of a cluster divide the chunks among them.
namespace second {
#include "wgmma_epilogue.cuh"
#include "wgmma_weights.cuh"

constexpr int STEP_UNITS = STEP_BYTES / 32, CHUNK_STEPS = first::UNITS / STEP_UNITS;

struct Follower {
    const Block block;
    Epilogue epilogue;
    Sums sums;
    Ring<WEIGHT_STAGES / CHUNK_STEPS> ring;
    u32 turn = 0;

    DEVICE Follower(const Params &p, int warp) : block(p), epilogue(p, block, warp) {}

    static DEVICE Tile own(const first::Tile &tile) {
        return {tile.row, tile.image, tile.y, tile.x, 0};
    }

    DEVICE void begin(const Params &p, const first::Tile &tile, u32 index) {
        if (index % first::OWN_CHUNKS) return;
        // Every tile has the same columns, but if the compiler sees that, it keeps them all spread.
        Tile anew = own(tile);
        pin(anew.column);
        epilogue.load_columns<false>(p, anew);
        epilogue.load_columns<true>(p, own(tile));
        epilogue.load_rows(p, block, own(tile));
    }

    DEVICE void multiply(const first::Epilogue &source, u32 chunk) {
        u32 words[ROW_BLOCKS][first::UNITS][4];
        first::load_results(source, words);
        const u32 stage = (RESIDENT ? chunk : ring.stage) * CHUNK_STEPS;
        if (RESIDENT) barrier_wait(block.resident(), 0);
        UNROLL
        for (int i = 0; i < CHUNK_STEPS; i++)
            if (!RESIDENT) barrier_wait(block.tap_full(stage + i), ring.phase);
        const u64 weights = describe<STEP_BYTES>(block.weights(stage));
        pin(sums);
        wgmma_fence();
        UNROLL
        for (int unit = 0; unit < first::UNITS; unit++) {
            const u32 offset = unit / STEP_UNITS * WEIGHT_TILE_BYTES + unit % STEP_UNITS * 32;
            UNROLL
            for (int m = 0; m < ROW_BLOCKS; m++)
                wgmma(sums[m], words[m][unit], weights + offset / 16);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums), pin(words);
        UNROLL
        for (int i = 0; i < CHUNK_STEPS; i++)
            if (!RESIDENT) release<true>(block.tap_empty(stage + i));
        if (!RESIDENT) ring.advance();
    }

    DEVICE void take(const Params &p, const first::Block &from, const first::Epilogue &source,
                     const first::Tile &tile, u32 index) {
        first::prefetch_residual(p, from, source, index + CONSUMERS);
        if (index % first::OWN_CHUNKS == 0) zero(sums);
        multiply(source, index % first::OWN_CHUNKS);
        if ((index + 1) % first::OWN_CHUNKS) return;
        epilogue.finish_rows();
        epilogue.finish(p, block, own(tile), sums, turn);
        turn ^= 1;
    }
};
} // namespace second

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const first::Block block(p);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), role = warp - first::CONSUMER_WARPS;

    if (role == 0) first::init_barriers(block);
    if (role == 1) second::init_barriers(second::Block(p));
    __syncthreads();
    if (SPLIT > 1) cluster_arrive(), cluster_wait();

    if (role < 0) {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        first::consume(p, block, warp, second::Follower(p, warp));
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<40>();
        if (role == 0 && elect_one()) first::stream_activations(p, block);
        if (role == 1 && elect_one()) first::stream_weights(p, block);
        if (role == (RESIDENT ? 2 : 3) && elect_one()) second::stream_weights(p, second::Block(p));
        if (role == 2 && elect_one()) {
            grid_wait();
            grid_release();
            prefetch_share(UPCOMING_WEIGHTS);
        }
    }
}
