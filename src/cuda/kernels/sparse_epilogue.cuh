// From a warpgroup's transposed sums to memory.
//
// With STAGED they pass through shared memory, in slabs of 32 rows of each panel, which stmatrix
// transposes. TMA brings the residual and takes the result, in boxes of 16 rows that are dealt to
// the warps. Otherwise the stub's write() writes single results, whatever the epilogue and layout.
#pragma once
#include "sparse_moments.cuh"

struct Epilogue {
    int warp, lane;

    DEVICE int first_column(const Tile &tile) const {
        return tile.column + warp % TILE_WARPS / 4 * PANELS * 64;
    }
    // Of one of a thread's sums, within the tile.
    DEVICE int row_of(int sum) const { return sum / 4 * 8 + lane % 4 * 2 + sum % 2; }
    static DEVICE int side_of(int sum) { return sum / 2 % 2; }

#if STAGED
    static constexpr int SLABS = TILE_M / 32, SLAB_SUMS = 16, BOXES = 2 * PANELS;
    static constexpr int PER_WORD = 4 / sizeof(RESULT), WORDS = SLAB_SUMS / PER_WORD;
    static constexpr int ROW_BYTES = 64 * sizeof(RESULT);
    static constexpr int PANEL_STAGING = STAGING_SLOTS * 32 * ROW_BYTES;
    static_assert(SLABS % STAGING_SLOTS == 0, "a slot would be refilled during its store");

    u32 staging;
    float columns[PANELS][2][COLUMN_VECTORS + 1];

    DEVICE Epilogue(const Params &p, const Block &block, int warp)
        : warp(warp), lane(threadIdx.x % 32),
          staging(block.memory + STAGING_AT + warp / 4 * PANELS * PANEL_STAGING) {
        if (warp == 0 && elect_one()) {
            prefetch_map(RESULT_MAP);
            if (HAS_RESIDUAL) prefetch_map(RESIDUAL_MAP);
        }
    }

    // Bytes are transposed in pairs, so the weights are ordered to give a thread neighbours.
    DEVICE int column_of(const Tile &tile, int panel, int side) const {
        return first_column(tile) + panel * 64 + warp % 4 * 16 +
               (PER_WORD == 4 ? lane / 4 * 2 + side : side * 8 + lane / 4);
    }
    static DEVICE int sum_of(int word, int i) {
        return word * PER_WORD + (PER_WORD == 4 ? i % 2 * 2 + i / 2 : i);
    }

    // The first CONSTANT_VECTORS need not wait for the kernel ahead. The others may vary by image,
    // and a tile then lies in one.
    template <bool COMPUTED> DEVICE void load_columns(const Params &p, const Tile &tile) {
        UNROLL
        for (int i = 0; i < 2 * PANELS; i++) {
            const int column = min(column_of(tile, i / 2, i % 2), FILTERS - 1);
            UNROLL
            for (int v = 0; v < COLUMN_VECTORS; v++) {
                float &to = columns[i / 2][i % 2][v];
                if (!COMPUTED && v < CONSTANT_VECTORS) to = __ldg(COLUMNS + v * FILTERS + column);
                if (COMPUTED && v >= CONSTANT_VECTORS) to = read_column(p, v, tile.row, column);
            }
        }
    }

    DEVICE u32 slot(int slab, int panel) const {
        return staging + panel * PANEL_STAGING + slab % STAGING_SLOTS * 32 * ROW_BYTES;
    }

    // Calls `move(address, column, row)` for the warp's boxes of a slab.
    template <class Move> DEVICE void each_box(const Tile &tile, int slab, Move move) const {
        UNROLL
        for (int first = 0; first < BOXES; first += 4) {
            const int box = first + warp % 4;
            if (box < BOXES)
                move(slot(slab, box / 2) + box % 2 * 16 * ROW_BYTES,
                     first_column(tile) + box / 2 * 64, tile.row + slab * 32 + box % 2 * 16);
        }
    }

    DEVICE void load_residual(const Params &p, const Block &block, const Tile &tile) const {
        if (HAS_RESIDUAL && elect_one()) {
            tma_store_wait<0>();
            const u32 barrier = block.residual(warp / 4), boxes = (BOXES + 3 - warp % 4) / 4;
            barrier_arrive_expecting(barrier, boxes * SLABS * 16 * ROW_BYTES);
            UNROLL
            for (int slab = 0; slab < SLABS; slab++)
                each_box(tile, slab, [&](u32 to, int column, int row) {
                    tma_load(to, RESIDUAL_MAP, barrier, column, row);
                });
        }
        if (HAS_RESIDUAL) __syncwarp();
    }

    template <class T = RESIDUAL> static DEVICE auto residual_at(u32 word, int i) {
        if constexpr (is_same<T, u8> || is_same<T, i8>)
            return widen_byte<T>(word, i);
        else
            return Packed<T, PER_WORD>{word}.element(i);
    }

    template <class Value> static DEVICE u32 pack(const Value (&values)[PER_WORD]) {
        Packed<RESULT, PER_WORD> packed = {};
        packed.pack(values);
        return packed.word[0];
    }

    using Values = RESULT_VALUE[PANELS][WORDS][PER_WORD];

    // Four words in each thread: 16 rows of halves, or 32 of bytes. `first` counts in the slab.
    DEVICE void stage_unit(const Params &p, int slab, int panel, int first,
                           const float2 *statistics, Sums &sums, Values &values,
                           AllFinite &finite) const {
        const u32 row = PER_WORD == 4 ? lane : first * 4 + lane / 16 * 8 + lane % 8;
        const u32 chunk = PER_WORD == 4 ? warp % 4 : warp % 4 * 2 + lane / 8 % 2;
        const u32 at = slot(slab, panel) + swizzle<ROW_BYTES>(row * ROW_BYTES + chunk * 16);
        u32 words[4] = {};
        if (HAS_RESIDUAL) load_matrices_transposed(words, at);
        UNROLL
        for (int w = 0; w < 4; w++) {
            UNROLL
            for (int i = 0; i < PER_WORD; i++) {
                const int own = sum_of(first + w, i), sum = slab * SLAB_SUMS + own;
                float measured;
                values[panel][first + w][i] =
                    apply_epilogue(p, sums[panel * SIDES][sum], sums[panel * SIDES + GATED][sum],
                                   columns[panel][side_of(sum)], statistics[own / 4 * 2 + own % 2],
                                   residual_at(words[w], i), measured);
            }
            words[w] = pack(values[panel][first + w]);
            if (RESULT_CHECK) finite.see(words[w]);
        }
        store_matrices_transposed(at, words);
    }

    // Tells an overflow from an infinity that came in, and from what TMA drops past the end.
    DEVICE void check_overflow(const Params &p, const Tile &tile, int slab,
                               const Values &values) const {
#if RESULT_CHECK
        Peak peak;
        UNROLL
        for (int i = 0; i < PANELS * SLAB_SUMS; i++) {
            const int panel = i / SLAB_SUMS, sum = i % SLAB_SUMS;
            if (tile.row + slab * 32 + row_of(sum) < ROWS &&
                column_of(tile, panel, side_of(sum)) < FILTERS)
                peak.see<RESULT_CHECK | AMID_INFINITIES>(values[panel][sum / 2][sum % 2]);
        }
        peak.check(RESULT_FAULT);
#endif
    }

    DEVICE void stage_slab(const Params &p, const Tile &tile, int slab, const float2 *of_rows,
                           Sums &sums) const {
        float2 statistics[SLAB_SUMS / 2] = {};
        Values values;
        AllFinite finite;
        UNROLL
        for (int first = 0; first < WORDS; first += 4) {
            UNROLL
            for (int group = first * PER_WORD / 4; group < (first + 4) * PER_WORD / 4; group++) {
                if (!STATISTIC_RUNS) break;
                Packed<f32, 4> both;
                both.load(&of_rows[slab * 32 + row_of(4 * group)].x);
                statistics[2 * group] = make_float2(both.element(0), both.element(1));
                statistics[2 * group + 1] = make_float2(both.element(2), both.element(3));
            }
            UNROLL
            for (int panel = 0; panel < PANELS; panel++)
                stage_unit(p, slab, panel, first, statistics, sums, values, finite);
        }
        if (RESULT_CHECK && __builtin_expect(!finite.holds(), 0))
            check_overflow(p, tile, slab, values);
    }

    // Past the barrier, this slab is whole and the next one's slot is free.
    DEVICE void send_slab(const Params &p, const Tile &tile, int slab) const {
        fence_async_proxy();
        __syncwarp();
        if (!HAS_RESIDUAL && elect_one()) tma_store_wait<STAGING_SLOTS - 2>();
        __syncwarp();
        sync_warpgroup(warp / 4);
        if (elect_one()) {
            each_box(tile, slab, [&](u32 from, int column, u32 row) {
                if (STRIDED_RESULT)
                    tma_store(RESULT_MAP, from, column, row % RESULT_X, row / RESULT_X % RESULT_Y,
                              row / RESULT_X / RESULT_Y);
                else
                    tma_store(RESULT_MAP, from, column, row);
            });
            tma_store_commit();
        }
        __syncwarp();
    }

    DEVICE void finish(const Params &p, const Block &block, const Tile &tile, Sums &sums,
                       u32 turn) const {
        Ring<2> statistics;
        statistics.skip(turn * CONSUMERS + warp / TILE_WARPS);
        if (STATISTIC_RUNS) barrier_wait(block.statistics_full(statistics.stage), statistics.phase);
        if (HAS_RESIDUAL) barrier_wait(block.residual(warp / 4), turn % 2);
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
            stage_slab(p, tile, slab, block.statistics(statistics.stage), sums);
            send_slab(p, tile, slab);
        }
        if (STATISTIC_RUNS) barrier_arrive(block.statistics_empty(statistics.stage));
#if MEASURES
        measure_rows(p, staging, tile.row, first_column(tile));
        sync_warpgroup(warp / 4);
#endif
    }

    DEVICE void drain() const {
        if (elect_one()) tma_store_wait<0>();
    }
#else
    DEVICE Epilogue(const Params &, const Block &, int warp) : warp(warp), lane(threadIdx.x % 32) {}
    template <bool> DEVICE void load_columns(const Params &, const Tile &) {}
    DEVICE void load_residual(const Params &, const Block &, const Tile &) const {}
    DEVICE void drain() const {}

    DEVICE void finish(const Params &p, const Block &, const Tile &tile, Sums &sums, u32) const {
        UNROLL
        for (int panel = 0; panel < PANELS; panel++) {
            UNROLL
            for (int sum = 0; sum < TILE_M / 2; sum++) {
                const int row = tile.row + row_of(sum);
                const int column =
                    first_column(tile) + panel * 64 + warp % 4 * 16 + side_of(sum) * 8 + lane / 4;
                SUM one[1] = {sums[panel][sum]};
                if (row < ROWS && column < FILTERS) write(p, 0, row, column, one);
            }
        }
    }
#endif
};
