// A product of at most eight rows, at the speed of memory.
//
// The rows sit in shared memory, computed once through the prologue and any norm. Each warp streams
// units of 8 filters by 256 bytes through a ring of its own, which starts before the previous
// kernel has ended.
#include "packed.cuh"

constexpr int THREADS = 32 * WARPS, UNIT_BYTES = 256, UNIT_DEPTH = UNIT_BYTES * 8 / CODE_BITS;
constexpr int STEPS = (ROW_BYTES + UNIT_BYTES - 1) / UNIT_BYTES;
constexpr int TILES = (FILTERS + 7) / 8, OWN_TILES = (TILES + GRID - 1) / GRID;
constexpr int PARTS = MATRICES * SPLIT; // of a tile
constexpr int PER_WORD = 32 / CODE_BITS, ROW_GROUPS = (MOST_ROWS + 3) / 4;
constexpr int UNIT_BLOCKS = (UNIT_DEPTH + BLOCK - 1) / BLOCK;
constexpr int SLOT_BYTES = 8 * (UNIT_BYTES + UNIT_BLOCKS * FACTOR_BYTES);
constexpr int VECTORS = STEPS * UNIT_DEPTH / 8; // of 8 elements, in a padded row

// These fill before the previous kernel has ended. More would only take memory's time from it.
constexpr int EARLY_STAGES = STAGES < 2 ? STAGES : 2;
constexpr bool SCALES_SUMS = CODE_BITS == 4 && BLOCK % 32 == 0 && !IS_BF16 && MOST_ROWS <= 4;

struct Shared {
    uint4 slots[WARPS][STAGES][SLOT_BYTES / 16];
    uint4 rows[MOST_ROWS][VECTORS];
    float parts[PARTS][MOST_ROWS][OWN_TILES * 8];
    float totals[2][MOST_ROWS][WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the family must size shared memory as it is here");
DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

// By way of a shuffle, so that the compiler keeps what follows from it in uniform registers.
DEVICE u32 own_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// A warp's way through its units. Tiles are dealt round the grid, and their parts round the block.
struct Cursor {
    u32 item = own_warp(), step = item % SPLIT;

    DEVICE u32 tile() const { return item / PARTS * GRID + blockIdx.x; }
    DEVICE u32 matrix() const { return item / SPLIT % MATRICES; }
    DEVICE bool exists() const { return tile() < TILES; }
    DEVICE bool ends_part() const { return step + SPLIT >= STEPS; }
    DEVICE void next_part() { item += WARPS, step = item % SPLIT; }
};

// Where a filter's chunk of 16 bytes lies in a slot, so that reading it is free of conflicts.
DEVICE u32 place(u32 filter, u32 chunk) {
    return filter * UNIT_BYTES +
           (chunk ^ (SCALES_SUMS ? filter : chunk >> 3 ^ filter % 2 * 2)) * 16;
}

// Unpacking leaves few instructions to spare, so addresses are worked out once for each part.
struct Fetcher : Cursor {
    static constexpr int PER_BLOCK = FACTOR_BYTES / 2, TILE_FACTORS = BLOCKS * PER_BLOCK;
    const u32 lane = threadIdx.x % 32;
    const char *codes;
    const uint4 *factors;
    bool has_more;

    DEVICE Fetcher(const Params &p) { aim(p); }

    // This permutes the filter's bits, so it can be taken term by term.
    DEVICE u64 offset_of(u32 filter) const {
        return (u64)ROW_BYTES * (matrix() ? row_of_filter<OF_MATRIX(1, WEIGHT_RUN)>(filter)
                                          : row_of_filter<WEIGHT_RUN>(filter));
    }

    DEVICE void aim(const Params &p) {
        has_more = exists();
        codes = (const char *)OF_MATRIX(matrix(), WEIGHTS) + offset_of(tile() * 8 + lane / 16) +
                lane % 16 * 16;
#if BLOCK_FACTORS
        factors = (const uint4 *)OF_MATRIX(matrix(), FACTORS) + (u64)tile() * TILE_FACTORS + lane;
#endif
    }

    DEVICE static void copy(const Params &p, u32 to, const void *from, bool exists) {
        stream_async16(to, exists ? from : WEIGHTS, exists ? 16 : 0);
    }

    DEVICE void fetch(const Params &p, u32 slot) {
        const u32 byte = step * UNIT_BYTES, first = step * UNIT_DEPTH / BLOCK * PER_BLOCK;
        UNROLL
        for (int i = 0; i < 8; i += 2)
            copy(p,
                 slot + (place(lane / 16, lane % 16) ^ (SCALES_SUMS ? 16 * i : 0)) + i * UNIT_BYTES,
                 codes + byte + offset_of(i),
                 (FILTERS % 8 == 0 || tile() * 8 + i + lane / 16 < FILTERS) &&
                     (ROW_BYTES % UNIT_BYTES == 0 || byte + lane % 16 * 16 < ROW_BYTES));
        UNROLL
        for (int i = 0; i < UNIT_BLOCKS * PER_BLOCK; i += 32)
            if (i + lane < UNIT_BLOCKS * PER_BLOCK)
                copy(p, slot + 8 * UNIT_BYTES + (i + lane) * 16, factors + first + i,
                     ROW_BYTES % UNIT_BYTES == 0 || first + i + lane < TILE_FACTORS);
        if (ends_part())
            next_part(), aim(p);
        else
            step += SPLIT;
    }
};

// Rows. Beyond MOST_ROWS, each further layer of the grid takes as many again.

DEVICE int first_row() { return blockIdx.y * MOST_ROWS; }
DEVICE int row_count(const Params &p) { return min(ROWS - first_row(), MOST_ROWS); }
DEVICE int clamped_row(const Params &p, int row) {
    return first_row() + min(row, row_count(p) - 1);
}

// The row is ordered as a word's codes come out: in pairs that mostly lie half a word apart.
DEVICE void store_vector(int row, u32 vector, const float (&v)[8]) {
    constexpr int APART = CONVERTS_PAIRS ? 1 : PER_WORD / 2;
    u32 pairs[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
        const int first = SCALES_SUMS ? i % 2 * 2 + i / 2 : i / APART * 2 * APART + i % APART;
        pairs[i] = pack2<OPERAND>(v[first], v[first + APART]);
    }
    const u32 within = vector % (8 * PER_WORD);
    if (!SCALES_SUMS) vector += within % PER_WORD * 8 + within / PER_WORD - within;
    shared().rows[row][vector] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

constexpr int HELD = (VECTORS + THREADS - 1) / THREADS;
DEVICE u32 vector_of(int held) { return held * THREADS + threadIdx.x; }
DEVICE bool is_inside(const Params &p, int row, int held) {
    return row < row_count(p) && vector_of(held) < DEPTH / 8;
}

#ifdef NORM_EPSILON
// The mean of `term` over each row, added up in a fixed order.
template <int TURN, class Term>
DEVICE void find_means(const Params &p, float (&means)[MOST_ROWS], Term term) {
    UNROLL
    for (int row = 0; row < MOST_ROWS; row++) {
        float sum = 0;
        UNROLL
        for (int i = 0; i < 8 * HELD; i++)
            if (is_inside(p, row, i / 8)) sum += term(row, i / 8, i % 8);
        UNROLL
        for (int mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, mask);
        if (threadIdx.x % 32 == 0) shared().totals[TURN][row][threadIdx.x / 32] = sum;
    }
    __syncthreads();
    UNROLL
    for (int row = 0; row < MOST_ROWS; row++) {
        float sum = 0;
        UNROLL
        for (int warp = 0; warp < WARPS; warp++) sum += shared().totals[TURN][row][warp];
        means[row] = sum * (1.0f / DEPTH);
    }
}

struct Rows {
    after_norm_operands weights[MOST_ROWS][HELD] = {};

    DEVICE Rows(const Params &p) {
        UNROLL
        for (int i = 0; i < MOST_ROWS * HELD; i++)
            after_norm_load(p, clamped_row(p, i / HELD), min(8 * vector_of(i % HELD), DEPTH - 8),
                            weights[i / HELD][i % HELD]);
    }

    DEVICE void compute(const Params &p, Peak &peak) {
        float v[MOST_ROWS][HELD][8] = {}, mean[MOST_ROWS] = {}, variance[MOST_ROWS];
        UNROLL
        for (int i = 0; i < MOST_ROWS * HELD; i++)
            if (is_inside(p, i / HELD, i % HELD))
                read_row(p, first_row() + i / HELD, 8 * vector_of(i % HELD), v[i / HELD][i % HELD]);
        if (NORM_IS_CENTERED)
            find_means<0>(p, mean, [&](int r, int h, int i) { return v[r][h][i]; });
        find_means<1>(p, variance, [&](int r, int h, int i) {
            return (v[r][h][i] - mean[r]) * (v[r][h][i] - mean[r]);
        });
        UNROLL
        for (int i = 0; i < MOST_ROWS * HELD; i++) {
            const int row = i / HELD, held = i % HELD;
            if (is_inside(p, row, held)) {
                const float scale = rsqrtf(variance[row] + NORM_EPSILON);
                UNROLL
                for (float &x : v[row][held]) x = (x - mean[row]) * scale;
                after_norm(p, first_row() + row, 8 * vector_of(held), v[row][held],
                           weights[row][held]);
                peak.see<INPUT_CHECK>(v[row][held]);
            }
            if (vector_of(held) < VECTORS) store_vector(row, vector_of(held), v[row][held]);
        }
    }
};
#else
struct Rows {
    DEVICE Rows(const Params &) {}

    // Several loads are under way before the first is needed.
    DEVICE void compute(const Params &p, Peak &peak) {
        constexpr int BATCH = 4, COUNT = MOST_ROWS * HELD;
        NO_UNROLL
        for (int first = 0; first < row_count(p) * HELD; first += BATCH) {
            float v[BATCH][8];
            UNROLL
            for (int i = 0; i < BATCH && i < COUNT; i++)
                read_row(p, clamped_row(p, (first + i) / HELD),
                         min(8 * vector_of((first + i) % HELD), DEPTH - 8), v[i]);
            UNROLL
            for (int i = 0; i < BATCH && i < COUNT; i++) {
                const int row = (first + i) / HELD, held = (first + i) % HELD;
                if (row >= MOST_ROWS || vector_of(held) >= VECTORS) continue;
                UNROLL
                for (float &x : v[i])
                    x = VECTORS * 8 == DEPTH || vector_of(held) < DEPTH / 8 ? x : 0;
                peak.see<INPUT_CHECK>(v[i]);
                store_vector(row, vector_of(held), v[i]);
            }
        }
    }
};
#endif

#include "streaming_products.cuh"

// One of the block's results. Its operands load before the products, if it is a thread's first.
struct Result {
    u32 own;
    int row, column;
    bool exists;
    float scales[MATRICES];
    write_result_operands operands = {};

    DEVICE Result(const Params &p, u32 index)
        : own(index % (OWN_TILES * 8)), row(index / (OWN_TILES * 8)) {
        column = (own / 8 * GRID + blockIdx.x) * 8 + own % 8;
        exists = row < row_count(p) && column < FILTERS;
        UNROLL
        for (int m = 0; m < MATRICES; m++) scales[m] = filter_scale(p, column, m);
        if (exists) write_result_load(p, first_row() + row, column, operands);
    }

    DEVICE void store(const Params &p) const {
        if (!exists) return;
        float sum[MATRICES] = {};
        UNROLL
        for (int part = 0; part < PARTS; part++)
            sum[part / SPLIT] += shared().parts[part][row][own];
        UNROLL
        for (int m = 0; m < MATRICES; m++) sum[m] *= scales[m];
        write_result(p, first_row() + row, column, sum, operands);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel(const __grid_constant__ Params p) {
    Rows rows(p);
    Fetcher ahead(p);
    const char *const ring = (const char *)shared().slots[own_warp()];
    const auto fill = [&](u32 stage) {
        if (ahead.has_more) ahead.fetch(p, shared_address(ring) + stage * SLOT_BYTES);
        copy_async_commit();
    };
    NO_UNROLL
    for (int stage = 0; stage < EARLY_STAGES; stage++) fill(stage);
    grid_wait();
    grid_release();

    const Result first(p, threadIdx.x);
    Peak peak;
    rows.compute(p, peak);
    NO_UNROLL
    for (int stage = EARLY_STAGES; stage < STAGES; stage++) fill(stage);
    peak.check(INPUT_FAULT);
    __syncthreads();

    Products<SCALES_SUMS> products;
    u32 stage = 0;
    NO_UNROLL
    for (Cursor at; at.exists(); at.next_part()) {
        NO_UNROLL
        for (; at.step < STEPS; at.step += SPLIT) {
            copy_async_wait<STAGES - 1>();
            __syncwarp();
            products.add(ring + stage * SLOT_BYTES, at.step, row_count(p));
            __syncwarp();
            fill(stage);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        products.store(at);
    }
    __syncthreads();
    first.store(p);
    NO_UNROLL
    for (u32 index = THREADS + threadIdx.x; index < OWN_TILES * 8 * MOST_ROWS; index += THREADS)
        Result(p, index).store(p);
}
