// From a warp's sums to memory. Each warp works alone, on slabs of 16 rows by SLAB_COLUMNS.
//
// With STAGED, a slab passes through shared memory: TMA brings its residual and takes its result.
// The weights' rows are ordered so that a thread's neighbouring sums fill one word of the result.
// Short products cannot hide a residual's way, so with SPARE_SETS of slots it comes a tile ahead.
// Otherwise the stub's write() writes pairs of columns, whatever the epilogue and layout.
#ifndef WGMMA_EPILOGUE // a chain reads this once for each product
#define WGMMA_EPILOGUE
#include "merged_groups.cuh"
#include "wgmma_columns.cuh"
#include "wgmma_moments.cuh"

constexpr int SLABS_ACROSS = TILE_N / SLAB_COLUMNS, SLABS = ROW_BLOCKS * SLABS_ACROSS;
constexpr int SLAB_SUMS = SLAB_COLUMNS / 2;
static_assert(SLABS % STAGING_SLOTS == 0, "a slot would be refilled while its store is under way");

DEVICE u32 to_bits(float x) { return __float_as_uint(x); }
DEVICE u32 to_bits(i32 x) { return x; }
DEVICE uint4 bits_of(const SUM *s) {
    return make_uint4(to_bits(s[0]), to_bits(s[1]), to_bits(s[2]), to_bits(s[3]));
}
DEVICE void add_bits(float &sum, u32 bits) { sum += __uint_as_float(bits); }
DEVICE void add_bits(i32 &sum, u32 bits) { sum += (i32)bits; }

struct Epilogue {
    int warp, lane;
    u32 staging, finished = 0; // tiles
    Ring<SPARE_SETS + 1> set;
    AllFinite finite[2]; // the tile's results, in the thread's upper and lower rows

    // With split K, slabs are dealt round the cluster, and their owners add up the parts. A
    // warp's slabs go to different blocks, so that each block has as many warps at work as can be.
    DEVICE u32 deal(int slab) const { return warp * SLABS + slab; }
    DEVICE bool owns(const Block &block, int slab) const {
        return SPLIT == 1 || deal(slab) % SPLIT == block.rank;
    }
    DEVICE u32 owned(const Block &block) const {
        u32 count = 0;
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) count += owns(block, slab);
        return count;
    }
    // The owner keeps its own part in registers.
    DEVICE u32 part(const Block &block, int slab, u32 rank, u32 owner) const {
        const u32 slot = deal(slab) / SPLIT * (SPLIT - 1) + rank - (rank > owner);
        return block.memory + PARTS_AT + slot * SLAB_SUMS * 128 + lane * 16;
    }
    DEVICE int first_row(int slab) const {
        return (warp % TILE_WARPS / 4 * ROW_BLOCKS + slab / SLABS_ACROSS) * 64 + warp % 4 * 16;
    }
    // ROWS or more if the result has no row there.
    static DEVICE int row_at(const Params &p, const Tile &tile, int offset) {
        if (FEED != FEED_PATCH) return tile.row + offset;
        const int x = tile.x + offset % TILE_X, y = tile.y + offset / TILE_X;
        return x < OUT_X && y < OUT_Y ? (tile.image * OUT_Y + y) * OUT_X + x : ROWS;
    }
    // The thread's upper or lower row of a slab.
    DEVICE int row_of(const Params &p, const Tile &tile, int slab, int half) const {
        return row_at(p, tile, first_row(slab) + half * 8 + lane / 4);
    }
    DEVICE bool has_row(const Params &p, const Tile &tile, int slab, int half) const {
        const bool is_whole =
            FEED == FEED_PATCH ? OUT_X % TILE_X == 0 && OUT_Y % TILE_Y == 0 : ROWS % TILE_M == 0;
        return (is_whole && (!PAIRED || tiles_m(p) % 2 == 0)) || row_of(p, tile, slab, half) < ROWS;
    }
    static DEVICE SUM *sums_of(Sums &sums, int slab) {
        return &sums[slab / SLABS_ACROSS][slab % SLABS_ACROSS * SLAB_SUMS];
    }

    DEVICE Epilogue(const Params &p, const Block &block, int warp) : warp(warp) {
        lane = threadIdx.x % 32;
        staging =
            block.memory + STAGING_AT + (SPLIT > 1 ? 0 : warp * STAGING_SLOTS * 16 * SLAB_BYTES);
        if (SPLIT > 1 && lane == 0)
            barrier_arrive_expecting(block.partial(warp),
                                     owned(block) * (SPLIT - 1) * SLAB_SUMS * 128);
#if STAGED
        if (warp == 0 && elect_one()) {
            prefetch_map(RESULT_MAP);
            if (HAS_RESIDUAL) prefetch_map(RESIDUAL_MAP);
        }
#endif
    }

    DEVICE void exchange_parts(const Block &block, Sums &sums) const {
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
            const u32 owner = deal(slab) % SPLIT;
            if (owner == block.rank) continue;
            const u32 to = peer_address(part(block, slab, block.rank, owner), owner);
            const u32 barrier = peer_address(block.partial(warp), owner);
            const SUM *s = sums_of(sums, slab);
            UNROLL
            for (int i = 0; i < SLAB_SUMS; i += 4)
                send_to_peer(to + i * 128, barrier, bits_of(s + i));
        }
        barrier_wait(block.partial(warp), 0);
    }

    // In the order of the ranks, so that a row has the same bits whichever block owns it.
    DEVICE void add_parts(const Block &block, int slab, SUM *s) const {
        UNROLL
        for (int i = 0; i < SLAB_SUMS; i += 4) {
            const uint4 own = bits_of(s + i);
            s[i] = s[i + 1] = s[i + 2] = s[i + 3] = 0;
            UNROLL
            for (u32 rank = 0; rank < SPLIT; rank++) {
                uint4 v = own;
                if (rank != block.rank)
                    v = load_shared16(part(block, slab, rank, block.rank) + i * 128);
                add_bits(s[i], v.x), add_bits(s[i + 1], v.y);
                add_bits(s[i + 2], v.z), add_bits(s[i + 3], v.w);
            }
        }
    }

    // Two tiles' residuals may be on their way. K is then not split, which frees a barrier.
    DEVICE u32 residual_barrier(const Block &block, u32 number) const {
        return block.residual(warp + (SPARE_SETS ? number % 2 * CONSUMER_WARPS : 0));
    }

    DEVICE void finish(const Params &p, const Block &block, const Tile &tile, Sums &sums,
                       u32 turn) {
        if (SPLIT > 1) exchange_parts(block, sums);
        if (HAS_RESIDUAL)
            barrier_wait(residual_barrier(block, finished), SPARE_SETS ? finished / 2 % 2 : turn);
#if MEASURES == 2
        SlabMoments::sync_tile(warp);
#endif
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
            if (!owns(block, slab)) continue;
            if (SPLIT > 1) add_parts(block, slab, sums_of(sums, slab));
            redo_nans<SLAB_SUMS>(p, sums_of(sums, slab), [&](int sum) {
                const int first = tile.column + slab % SLABS_ACROSS * SLAB_COLUMNS;
                return Place{row_of(p, tile, slab, sum / 2 % 2),
                             first + sum / 4 * 8 + lane % 4 * 2 + sum % 2};
            });
            store_slab(p, block, tile, slab, sums_of(sums, slab));
        }
        if (SPARE_SETS) finished++, set.advance();
#if MEASURES == 2
        SlabMoments::join_warps(p, block, tile, warp);
#endif
#if STAGED && RESULT_CHECK
        if (__builtin_expect(!finite[0].holds() | !finite[1].holds(), 0))
            check_overflow(p, block, tile, sums);
        finite[0] = finite[1] = {};
#endif
    }

#if STAGED && RESULT_CHECK
    // Tells an overflow from an infinity that came in, and from what TMA drops past the end.
    DEVICE void check_overflow(const Params &p, const Block &block, const Tile &tile,
                               Sums &sums) const {
        Peak rows[ROW_BLOCKS][2], peak;
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
            if (!owns(block, slab)) continue;
            const int left = FILTERS - tile.column - slab % SLABS_ACROSS * SLAB_COLUMNS;
            UNROLL
            for (int i = 0; i < SLAB_SUMS; i++)
                if (FILTERS % TILE_N == 0 || i / 4 * 8 < left)
                    rows[slab / SLABS_ACROSS][i / 2 % 2].see<RESULT_CHECK>(
                        kept(sums_of(sums, slab)[i]));
        }
        UNROLL
        for (int i = 0; i < 2 * ROW_BLOCKS; i++)
            if (has_row(p, tile, i / 2 * SLABS_ACROSS, i % 2)) peak.merge(rows[i / 2][i % 2]);
        peak.check(RESULT_FAULT);
    }
#endif

#if STAGED
    static constexpr int PER_WORD = 4 / sizeof(RESULT);

    ColumnVectors<PER_WORD> vectors;

    template <bool COMPUTED> DEVICE void load_columns(const Params &p, const Tile &tile) {
        vectors.load<COMPUTED>(
            p, FEED == FEED_PATCH ? tile.image * OUT_Y * OUT_X : tile.row + first_row(0),
            tile.column);
    }

    RowStatistics statistics[ROW_BLOCKS];

    DEVICE void load_rows(const Params &p, const Block &block, const Tile &tile) {
        load_residual(p, block, tile);
        if (STATISTIC_RUNS) __syncwarp();
        if (SPLIT > 1 && !owned(block)) return;
        UNROLL
        for (int m = 0; m < ROW_BLOCKS; m++)
            statistics[m].load(p, tile.row + first_row(m * SLABS_ACROSS));
    }

    // While the last products are under way.
    DEVICE void finish_rows() {
        UNROLL
        for (int m = 0; m < ROW_BLOCKS; m++)
            if (RowStatistics::IS_PUT_OFF) statistics[m].finish();
    }

    DEVICE u32 slot(int slab, u32 of_set) const {
        const u32 number = SPLIT > 1 ? deal(slab) / SPLIT : slab % STAGING_SLOTS;
        return staging + (of_set * CONSUMER_WARPS * STAGING_SLOTS + number) * 16 * SLAB_BYTES;
    }
    DEVICE u32 slot(int slab) const { return slot(slab, SPARE_SETS ? set.stage : 0); }

    static DEVICE u32 residual_row(u32 row) {
#if RESIDUAL_PERIOD
        row %= RESIDUAL_PERIOD;
#endif
        return row;
    }

    DEVICE void request_residual(const Params &p, const Block &block, const Tile &tile, u32 number,
                                 u32 of_set) const {
        const u32 barrier = residual_barrier(block, number);
        barrier_arrive_expecting(barrier, owned(block) * 16 * SLAB_BYTES);
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
            if (!owns(block, slab)) continue;
            const u32 to = slot(slab, of_set);
            const int column = tile.column + slab % SLABS_ACROSS * SLAB_COLUMNS;
            if (FEED == FEED_PATCH)
                tma_load(to, RESIDUAL_MAP, barrier, column, tile.x + first_row(slab) % TILE_X,
                         tile.y + first_row(slab) / TILE_X, tile.image);
            else
                tma_load(to, RESIDUAL_MAP, barrier, column,
                         residual_row(tile.row + first_row(slab)));
        }
    }

    DEVICE void load_residual(const Params &p, const Block &block, const Tile &tile) const {
        if (!HAS_RESIDUAL || !elect_one()) return;
        tma_store_wait<SPARE_SETS ? (SPARE_SETS - 1) * SLABS : 0>();
        if (!SPARE_SETS || finished == 0) request_residual(p, block, tile, 0, 0);
        const int next = tile.index + CONSUMERS * block.tile_stride;
        if (SPARE_SETS && next < block.tiles)
            request_residual(p, block, find_tile(p, block, next), finished + 1,
                             set.stage == SPARE_SETS ? 0 : set.stage + 1);
    }

    template <class T = RESIDUAL> static DEVICE auto residual_at(u32 word, int i) {
        if constexpr (is_same<T, u8>)
            return __uint_as_float(__byte_perm(word, __float_as_uint(ROUNDER), 0x7640 + i)) -
                   ROUNDER;
        else if constexpr (is_same<T, i8>)
            return (float)widen_byte<T>(word, i);
        else
            return Packed<T, PER_WORD>{word}.element(i);
    }

    template <class Value> static DEVICE u32 pack(const Value (&values)[PER_WORD]) {
        Packed<RESULT, PER_WORD> packed = {};
        packed.pack(values);
        return packed.word[0];
    }

    static DEVICE void keep(float &sum, float result) { sum = result; }
    static DEVICE void keep(int &sum, float result) { sum = __float_as_uint(result); }
    static DEVICE float kept(float sum) { return sum; }
    static DEVICE float kept(int sum) { return __uint_as_float(sum); }

    // 16 rows by 32 bytes, starting at the thread's sum `first_place` of the slab. Results that are
    // to be checked replace their sums, which takes no more registers.
    DEVICE void stage_unit(const Params &p, u32 at, int slab, int first_place, SUM *s,
                           const float2 (&of_row)[2], const bool (&counts)[2],
                           SlabMoments &moments) {
        u32 words[4] = {};
        if (HAS_RESIDUAL) load_matrices(words, at);
        UNROLL
        for (int chunk = 0; chunk < 2; chunk++) {
            RESULT_VALUE values[2][PER_WORD];
            float columns[PER_WORD][COLUMN_VECTORS + 1];
            vectors.get(columns,
                        slab % SLABS_ACROSS * (SLAB_COLUMNS / 4) + first_place + chunk * PER_WORD);
            UNROLL
            for (int i = 0; i < PER_WORD; i++) {
                const int in_slab = first_place + chunk * PER_WORD + i;
                UNROLL
                for (int half = 0; half < 2; half++) {
                    const int sum = in_slab / 2 * 4 + half * 2 + in_slab % 2;
                    float measured = 0;
                    values[half][i] = apply_epilogue(
                        p, s[sum], s[GATED ? sum + TILE_N / 2 : sum], columns[i], of_row[half],
                        residual_at(words[chunk * 2 + half], i), measured);
                    moments.add(in_slab / 2, half, counts[half] ? measured : 0);
                }
            }
            UNROLL
            for (int half = 0; half < 2; half++) words[chunk * 2 + half] = pack(values[half]);
            if constexpr (RESULT_CHECK != 0) {
                UNROLL
                for (int half = 0; half < 2; half++) finite[half].see(words[chunk * 2 + half]);
                UNROLL
                for (int i = 0; i < 4; i++)
                    keep(s[2 * first_place + 4 * chunk + i], values[i / 2][i % 2]);
            }
        }
        store_matrices(at, words);
    }

    DEVICE void send_slab(const Params &p, const Tile &tile, int slab, int column) const {
        if (RESULT_STAYS) return;
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) {
            const u32 row = tile.row + first_row(slab);
            if (FEED == FEED_PATCH)
                tma_store(RESULT_MAP, slot(slab), column, tile.x + first_row(slab) % TILE_X,
                          tile.y + first_row(slab) / TILE_X, tile.image);
            else if (STRIDED_RESULT)
                tma_store(RESULT_MAP, slot(slab), column, row % RESULT_X, row / RESULT_X % RESULT_Y,
                          row / RESULT_X / RESULT_Y);
            else
                tma_store(RESULT_MAP, slot(slab), column, row);
            tma_store_commit();
        }
    }

#ifdef CODES
    // The same results in 8 bits, from the staged slab, where a thread finds eight neighbours.
    DEVICE void store_codes(const Params &p, const Tile &tile, int slab, int first_column) const {
        constexpr int ACROSS = SLAB_BYTES / 16;
        const int column = first_column + lane % ACROSS * 8;
        UNROLL
        for (int pass = 0; pass < ACROSS / 2; pass++) {
            const uint4 bits =
                load_shared16(swizzle<SLAB_BYTES>(slot(slab) + pass * 512 + lane * 16));
            const Packed<RESULT, 8> results = {{bits.x, bits.y, bits.z, bits.w}};
            const int row = row_at(p, tile, first_row(slab) + (pass * 32 + lane) / ACROSS);
            float codes[8];
            UNROLL
            for (int i = 0; i < 8; i++) codes[i] = code_of(p, results.element(i));
            if (row < ROWS && column < FILTERS)
                store_lanes<8>(CODES + ((i64)row * CODE_PITCH + column), codes);
        }
        if (HAS_RESIDUAL) fence_async_proxy(), __syncwarp();
    }
#endif

    DEVICE void store_slab(const Params &p, const Block &block, const Tile &tile, int slab,
                           SUM *s) {
        if (!HAS_RESIDUAL && SPLIT == 1 && !RESULT_STAYS) {
            if (elect_one()) tma_store_wait<STAGING_SLOTS - 1>();
            __syncwarp();
        }
        const int column = tile.column + slab % SLABS_ACROSS * SLAB_COLUMNS;
        float2 of_row[2] = {};
        bool counts[2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            counts[half] = MEASURES != MEASURES_COLUMNS || has_row(p, tile, slab, half);
            if (!STATISTIC_RUNS) continue;
            const float2 own = statistics[slab / SLABS_ACROSS].finished;
            of_row[half].x = __shfl_sync(ALL_LANES, own.x, half * 8 + lane / 4);
            of_row[half].y = __shfl_sync(ALL_LANES, own.y, half * 8 + lane / 4);
        }
        SlabMoments moments;
        UNROLL
        for (int unit = 0; unit < SLAB_BYTES / 32; unit++) {
            const u32 at = slot(slab) + lane % 16 * SLAB_BYTES + unit * 32 + lane / 16 * 16;
            stage_unit(p, swizzle<SLAB_BYTES>(at), slab, unit * 2 * PER_WORD, s, of_row, counts,
                       moments);
        }
        send_slab(p, tile, slab, column);
#ifdef CODES
        store_codes(p, tile, slab, column);
#endif
#if MEASURES == 1
        moments.store(p, row_of(p, tile, slab, lane / 2 % 2), column);
#elif MEASURES == 2
        moments.store(block, warp, column - tile.column, slab < SLABS_ACROSS);
#endif
    }

    DEVICE void drain() const {
        if (elect_one()) tma_store_wait<0>();
    }
#else
    template <bool> DEVICE void load_columns(const Params &, const Tile &) {}
    DEVICE void load_rows(const Params &, const Block &, const Tile &) {}
    DEVICE void finish_rows() {}
    DEVICE void drain() const {}

    DEVICE void store_slab(const Params &p, const Block &block, const Tile &tile, int slab,
                           SUM *s) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            const int row = row_of(p, tile, slab, half);
            UNROLL
            for (int j = 0; j < SLAB_COLUMNS / 8; j++) {
                const int column =
                    tile.column + slab % SLABS_ACROSS * SLAB_COLUMNS + j * 8 + lane % 4 * 2;
                SUM pair[2] = {s[4 * j + 2 * half], s[4 * j + 2 * half + 1]};
                if (row < ROWS && column < FILTERS) write(p, 0, row, column, pair);
            }
        }
    }
#endif
};
#endif
