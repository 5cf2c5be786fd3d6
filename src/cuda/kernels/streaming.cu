// A product of at most eight rows, at the speed of memory.
//
// The rows sit in shared memory, computed once through the prologue and any norm. Each warp streams
// units of 8 filters by 256 bytes through a ring of its own, which fills before the previous kernel
// has ended. The two halves of a unit take the upper and lower rows of an mma, and each input row
// two of its columns, so that a thread ends with both halves of one filter and row. The order of
// terms within a unit is free, since both operands share it.
#include "packed.cuh"

constexpr int THREADS = 32 * WARPS, UNIT_BYTES = 256, UNIT_DEPTH = UNIT_BYTES * 8 / CODE_BITS;
constexpr int STEPS = (ROW_BYTES + UNIT_BYTES - 1) / UNIT_BYTES;
constexpr int TILES = (FILTERS + 7) / 8, OWN_TILES = (TILES + GRID - 1) / GRID;
constexpr int PARTS = MATRICES * SPLIT; // of a tile
constexpr int PER_WORD = 32 / CODE_BITS, ROW_GROUPS = (MOST_ROWS + 3) / 4;
constexpr int UNIT_BLOCKS = (UNIT_DEPTH + BLOCK - 1) / BLOCK;
constexpr int SLOT_BYTES = 8 * (UNIT_BYTES + UNIT_BLOCKS * FACTOR_BYTES);
constexpr int VECTORS = STEPS * UNIT_DEPTH / 8; // of 8 elements, in a padded row

struct Shared {
    uint4 slots[WARPS][STAGES][SLOT_BYTES / 16];
    uint4 rows[MOST_ROWS][VECTORS];
    float parts[PARTS][MOST_ROWS][OWN_TILES * 8];
    float totals[2][MOST_ROWS][WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the family must size shared memory as it is here");
DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

// A warp's way through its units. Tiles are dealt round the grid, and their parts round the block.
struct Cursor {
    u32 item = threadIdx.x / 32, turn = 0, stage = 0;

    DEVICE u32 tile() const { return item / PARTS * GRID + blockIdx.x; }
    DEVICE u32 matrix() const { return item / SPLIT % MATRICES; }
    DEVICE u32 step() const { return turn * SPLIT + item % SPLIT; }
    DEVICE bool exists() const { return tile() < TILES; }
    DEVICE u32 slot() const { return shared_address(shared().slots[threadIdx.x / 32][stage]); }
    DEVICE bool ends_part() const { return step() + SPLIT >= STEPS; }
    DEVICE void advance() {
        if (ends_part())
            turn = 0, item += WARPS;
        else
            turn++;
        if (++stage == STAGES) stage = 0;
    }
};

// Where a filter's chunk of 16 bytes lies in a slot, so that a thread's four are free of conflicts.
DEVICE u32 place(u32 filter, u32 chunk) {
    return filter * UNIT_BYTES + (chunk ^ chunk >> 3 ^ filter % 2 * 2) * 16;
}

DEVICE void fetch(const Params &p, const Cursor &at) {
    const u32 lane = threadIdx.x % 32, byte = at.step() * UNIT_BYTES + lane % 16 * 16;
    UNROLL
    for (int i = 0; i < 4; i++) {
        const u32 own = 2 * i + lane / 16, filter = at.tile() * 8 + own;
        const bool exists = (FILTERS % 8 == 0 || filter < FILTERS) &&
                            (ROW_BYTES % UNIT_BYTES == 0 || byte < ROW_BYTES);
        const u32 row = at.matrix() ? row_of_filter<OF_MATRIX(1, WEIGHT_RUN)>(filter)
                                    : row_of_filter<WEIGHT_RUN>(filter);
        const u64 offset = (u64)row * ROW_BYTES + byte;
        stream_async16(at.slot() + place(own, lane % 16),
                       OF_MATRIX(at.matrix(), WEIGHTS) + (exists ? offset : 0), exists ? 16 : 0);
    }
#if BLOCK_FACTORS
    constexpr int PER_BLOCK = FACTOR_BYTES / 2;
    const u32 first = at.step() * UNIT_DEPTH / BLOCK * PER_BLOCK;
    UNROLL
    for (int i = 0; i < UNIT_BLOCKS * PER_BLOCK; i += 32) {
        const bool exists = first + i + lane < BLOCKS * PER_BLOCK;
        const u64 chunk = (u64)at.tile() * (BLOCKS * PER_BLOCK) + first + i + lane;
        if (i + lane < UNIT_BLOCKS * PER_BLOCK)
            stream_async16(at.slot() + 8 * UNIT_BYTES + (i + lane) * 16,
                           (const uint4 *)OF_MATRIX(at.matrix(), FACTORS) + (exists ? chunk : 0),
                           exists ? 16 : 0);
    }
#endif
}

// Rows. Beyond MOST_ROWS, each further layer of the grid takes as many again.

DEVICE int first_row() { return blockIdx.y * MOST_ROWS; }
DEVICE int row_count(const Params &p) { return min(ROWS - first_row(), MOST_ROWS); }
DEVICE int clamped_row(const Params &p, int row) {
    return first_row() + min(row, row_count(p) - 1);
}

// A word's codes come out as pairs that lie half a word apart, so the row is ordered likewise.
DEVICE void store_vector(int row, u32 vector, const float (&v)[8]) {
    u32 pairs[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
        const int first = i / (PER_WORD / 2) * PER_WORD + i % (PER_WORD / 2);
        pairs[i] = pack2<OPERAND>(v[first], v[first + PER_WORD / 2]);
    }
    const u32 within = vector % (8 * PER_WORD);
    shared().rows[row][vector - within + within % PER_WORD * 8 + within / PER_WORD] =
        make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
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

// Products

// Successive products go to different sums, so that none waits for the one before.
constexpr int CHAINS = 4 / ROW_GROUPS;
using Sums = float[ROW_GROUPS][CHAINS][4];

DEVICE void multiply(const Cursor &at, u32 rows, Sums &sums) {
    const u32 lane = threadIdx.x % 32, filter = lane / 4, part = lane % 4;
    const uint4 *slot = shared_pointer<uint4>(at.slot());
    u32 words[16];
    UNROLL
    for (int i = 0; i < 4; i++) {
        const uint4 chunk = slot[place(filter, 4 * part + i) / 16];
        words[4 * i] = chunk.x, words[4 * i + 1] = chunk.y;
        words[4 * i + 2] = chunk.z, words[4 * i + 3] = chunk.w;
    }
    const auto pair = [&](int half, int index) {
        const int word = 8 * half + index / (PER_WORD / 2);
        const u32 block = part * 16 * PER_WORD / BLOCK + word * PER_WORD / BLOCK;
        const Factors factors(at.slot() + 8 * UNIT_BYTES + (block * 8 + filter) * FACTOR_BYTES);
        return factors.weights(words[word] >> index % (PER_WORD / 2) * CODE_BITS % 32);
    };
    UNROLL
    for (int vector = 0; vector < PER_WORD; vector++) {
        u32 a[2][4];
        UNROLL
        for (int i = 0; i < 8; i++) a[i / 4][i % 4] = pair(i % 2, 4 * vector + i / 2);
        UNROLL
        for (int group = 0; group < ROW_GROUPS; group++) {
            const u32 row = 4 * group + lane / 8;
            uint4 x = {};
            if (row < rows)
                x = shared().rows[row][(at.step() * PER_WORD + vector) * 8 + 2 * part + filter % 2];
            mma(sums[group][2 * vector % CHAINS], a[0], x.x, x.y, OPERAND{});
            mma(sums[group][(2 * vector + 1) % CHAINS], a[1], x.z, x.w, OPERAND{});
        }
    }
}

DEVICE void store_part(const Cursor &at, Sums &sums) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int group = 0; group < ROW_GROUPS; group++) {
        float sum = 0;
        UNROLL
        for (float(&chain)[4] : sums[group]) {
            sum += chain[0] + chain[3];
            chain[0] = chain[1] = chain[2] = chain[3] = 0;
        }
        const u32 row = 4 * group + lane % 4;
        if (row < MOST_ROWS)
            shared().parts[at.item % PARTS][row][at.item / PARTS * 8 + lane / 4] = sum;
    }
}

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
    Cursor ahead, at;
    const auto fetch_next = [&] {
        if (ahead.exists()) fetch(p, ahead);
        copy_async_commit();
        ahead.advance();
    };
    NO_UNROLL
    for (int stage = 0; stage < STAGES; stage++) fetch_next();
    grid_wait();

    // The next kernel's ring should fill while this one's drains, which keeps memory busy.
    bool has_released = threadIdx.x >= 32;
    const auto release_if_all_fetched = [&] {
        if (has_released || ahead.exists()) return;
        has_released = true;
        grid_release();
        if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    };
    release_if_all_fetched();
    const Result first(p, threadIdx.x);
    Peak peak;
    rows.compute(p, peak);
    peak.check(INPUT_FAULT);
    __syncthreads();

    Sums sums = {};
    NO_UNROLL
    for (; at.exists(); at.advance()) {
        copy_async_wait<STAGES - 1>();
        __syncwarp();
        multiply(at, row_count(p), sums);
        __syncwarp();
        fetch_next();
        release_if_all_fetched();
        if (at.ends_part()) store_part(at, sums);
    }
    __syncthreads();
    first.store(p);
    NO_UNROLL
    for (u32 index = THREADS + threadIdx.x; index < OWN_TILES * 8 * MOST_ROWS; index += THREADS)
        Result(p, index).store(p);
}
