// Linear layers on sm_90. Weights of 16 bits go to the tensor cores as they are, and so does E4M3
// where the input is rounded to it too (ROUNDS). Other codes are unpacked in registers. The product
// is transposed, so that a tile may have few rows: each warpgroup takes 64 filters.
//
// One warp streams weights by TMA, and another the input. The consumers leave a tile's sums in
// shared memory and go on to the next, while two more warps apply the epilogue. A cluster either
// shares its rows between two tiles (PAIRED), or splits one tile's terms (SPLIT).
#include "pipelined_products.cuh"

enum { SUMS_ARE_READY = 1, SUMS_ARE_STORED };

// Loading

template <class Load> DEVICE void stream(const Block &block, u32 bytes, Load load) {
    Ring<STAGES> ring;
    for (u32 index = block.first; block.has(index); index += block.stride) {
        const Tile tile = block.tile(index);
        for (int step = block.first_step; step < block.end_step; step++, ring.advance()) {
            barrier_wait(block.empty(ring.stage), ring.phase ^ 1);
            barrier_arrive_expecting(block.full(ring.stage), bytes);
            load(tile, block.stage(ring.stage), block.full(ring.stage), step);
        }
    }
}

// Weights are constant, so this never waits for the previous kernel.
DEVICE void stream_weights(const Params &p, const Block &block) {
    constexpr u32 BYTES = FACTORS_AT - CODES_AT + MATRICES * FACTORS_USED;
    stream(block, BYTES, [&](Tile tile, u32 stage, u32 full, int step) {
        UNROLL
        for (int i = 0; i < CODE_BYTES / WIDTH * MATRICES; i++)
            tma_load(stage + CODES_AT + i * COLUMNS * WIDTH, OF_MATRIX(i % MATRICES, CODE_MAP),
                     full, step * CODE_BYTES + i / MATRICES * WIDTH, tile.column);
#if BLOCK_FACTORS
        UNROLL
        for (int m = 0; m < MATRICES; m++)
            tma_load(stage + FACTORS_AT + m * FACTORS_PITCH, OF_MATRIX(m, FACTOR_MAP), full,
                     step * STEP_DEPTH / BLOCK * 4 * FACTOR_BYTES, tile.column / 8);
#endif
    });
}

// The next kernel starts once all is fetched, so that its ring fills while this one's drains.
DEVICE void stream_input(const Params &p, const Block &block) {
    prefetch_map(INPUT_MAP);
    grid_wait();
    stream(block, CODES_AT, [&](Tile tile, u32 stage, u32 full, int step) {
        const u32 skipped = PAIRED ? block.rank * (TILE_ROWS / 2) : 0;
        UNROLL
        for (int at = 0; at < INPUT_BYTES; at += WIDTH) {
            const u32 to = stage + at * TILE_ROWS + skipped * WIDTH;
            if (PAIRED)
                tma_load_multicast(to, INPUT_MAP, full, step * INPUT_BYTES + at, tile.row + skipped,
                                   3);
            else
                tma_load(to, INPUT_MAP, full, step * INPUT_BYTES + at, tile.row);
        }
    });
    grid_release();
}

// Storing

// Eight neighbouring results. The blocks of a split add up each other's sums in order of rank.
struct Vector {
    static constexpr u32 ACROSS = COLUMNS / 8;
    int row, column;
    float scale = 1;
    write_result_operands operands;

    DEVICE void load(const Params &p, Tile tile, u32 index) {
        row = tile.row + index / ACROSS, column = tile.column + index % ACROSS * 8;
#if ROUNDS
        scale = ROW_SCALES[row];
#endif
        write_result_load(p, row, min(column, (FILTERS - 1) / 8 * 8), operands);
    }

    DEVICE void store(const Params &p, const Block &block, Tile tile) const {
        float v[8 * MATRICES];
        UNROLL
        for (int i = 0; i < MATRICES * SPLIT; i++) {
            const int m = i / SPLIT, part = i % SPLIT;
            const u32 at =
                block.sums(row - tile.row) + SUM_BYTES * (m * COLUMNS + column - tile.column);
            u32 words[2 * SUM_BYTES];
            UNROLL
            for (int j = 0; j < SUM_BYTES / 2; j++) {
                const uint4 four = SPLIT > 1 ? load_from_peer(peer_address(at + 16 * j, part))
                                             : *shared_pointer<uint4>(at + 16 * j);
                words[4 * j] = four.x, words[4 * j + 1] = four.y;
                words[4 * j + 2] = four.z, words[4 * j + 3] = four.w;
            }
            UNROLL
            for (int j = 0; j < 8; j++) {
                const u32 word = words[j * SUM_BYTES / 4];
                const float sum = __uint_as_float(!ROUNDS ? word
                                                  : j % 2 ? word & ~0xFFFF
                                                          : word << 16);
                v[8 * m + j] = part ? v[8 * m + j] + sum : sum;
            }
        }
        UNROLL
        for (float &x : v) x *= scale;
        if (column < FILTERS) write_result(p, row, column, v, operands);
    }
};

// A batch's operands are all under way before the first is needed, and the first batch's before
// `await_sums` returns.
template <int COUNT, class Await>
DEVICE void store_tile(const Params &p, const Block &block, Tile tile, u32 thread,
                       Await await_sums) {
    constexpr int SHARE = ceil_div(TILE_ROWS * Vector::ACROSS, SPLIT * COUNT);
    constexpr int MOST_BATCH = 4 / BLOCKS_PER_SM; // as the registers allow
    constexpr int BATCH = SHARE < MOST_BATCH ? SHARE : MOST_BATCH;
    const u32 all = min(ROWS - tile.row, TILE_ROWS) * Vector::ACROSS;
    const u32 part = SPLIT > 1 ? block.rank : 0, end = (part + 1) * all / SPLIT;
    u32 index = part * all / SPLIT + thread;
    Vector batch[BATCH];
    const auto load = [&] {
        UNROLL
        for (int i = 0; i < BATCH; i++) batch[i].load(p, tile, min(index + i * COUNT, all - 1));
    };
    load();
    await_sums();
    NO_UNROLL
    while (true) {
        UNROLL
        for (int i = 0; i < BATCH; i++)
            if (index + i * COUNT < end) batch[i].store(p, block, tile);
        if ((index += BATCH * COUNT) >= end) break;
        load();
    }
}

// The consumers have nothing more to do, so they help.
DEVICE void store_last_tile(const Params &p, const Block &block, Tile tile) {
    store_tile<FINISHERS>(p, block, tile, threadIdx.x, [] {
        __syncwarp();
        SPLIT > 1 ? cluster_sync() : sync_threads<FINISHERS>(SUMS_ARE_READY);
    });
}

DEVICE void store(const Params &p, const Block &block) {
    const u32 thread = threadIdx.x - 32 * CONSUMER_WARPS;
    grid_wait();
    u32 index = block.first;
    for (; SPLIT == 1 && block.has(index + block.stride); index += block.stride) {
        store_tile<STORERS>(p, block, block.tile(index), thread,
                            [] { sync_threads<FINISHERS>(SUMS_ARE_READY); });
        __syncwarp();
        arrive_at_barrier<FINISHERS>(SUMS_ARE_STORED);
    }
    store_last_tile(p, block, block.tile(index));
}

// Multiplying

DEVICE void consume(const Params &p, const Block &block, int warp) {
    Ring<STAGES> ring;
    Tile tile;
    for (u32 index = block.first;; index += block.stride) {
        tile = block.tile(index);
        const int filter = tile.column + 16 * warp % COLUMNS + threadIdx.x % 32 / 4;
        const float scales[] = {filter_scale(p, filter, 16 * warp / COLUMNS),
                                filter_scale(p, filter + 8, 16 * warp / COLUMNS)};
        Sums sums;
        multiply(block, warp, ring, sums);
        __syncwarp();
        if (index != block.first) sync_threads<FINISHERS>(SUMS_ARE_STORED);
        stage_sums(block, warp, sums, scales);
        if (SPLIT > 1 || !block.has(index + block.stride)) break;
        arrive_at_barrier<FINISHERS>(SUMS_ARE_READY);
    }
    grid_wait();
    store_last_tile(p, block, tile);
}

extern "C" __global__ void __launch_bounds__(FINISHERS + 64, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const Block block(p);
    // The shuffle tells the compiler that the warp's role is uniform.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (threadIdx.x < STAGES) {
        barrier_init(block.full(threadIdx.x), 2);
        barrier_init(block.empty(threadIdx.x), CONSUMER_WARPS * (PAIRED ? 2 : 1));
        barrier_init_fence();
    }
    __syncthreads();
    if (PAIRED) cluster_arrive(), cluster_wait();

    if (warp < CONSUMER_WARPS) {
        consume(p, block, warp);
    } else if (warp < FINISHERS / 32) {
        store(p, block);
    } else {
        if (warp == FINISHERS / 32 && elect_one()) stream_weights(p, block);
        if (warp == FINISHERS / 32 + 1 && elect_one()) stream_input(p, block);
        __syncwarp();
        if (SPLIT > 1) cluster_sync();
    }
    // A peer may still read this block's sums, or signal its barriers.
    if (CLUSTER > 1) cluster_arrive(), cluster_wait();
}
