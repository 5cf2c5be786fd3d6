// How paged_mma.cu shares out its work, and how the shares are put together again.
//
// A tile's keys come in runs of KEYS, which are dealt round the teams of up to SPLIT blocks. How
// many take part follows from the tile's own length, and they merge in a fixed order, so an answer
// does not depend on the other sequences.
#pragma once
#include "paged.cuh"

constexpr int TILE_ROWS = 16 * BLOCKS_M * TEAM_WARPS, PADDED_SIZE = 16 * VALUE_STEPS;

#ifdef TILE_LIST
template <bool GUESS = false> DEVICE Tile find_tile(const Params &p, u32 item) {
    return listed_tile(p, ((const TileList *)TILE_LIST)->count, item);
}
#else
// The first items are the sequences' first tiles, which is all that a decoding step has. A further
// tile starts in a stretch of TILE_ROWS rows of its own, whose first row is of the same sequence.
// With ONLY_SHORT, a sequence that has such tiles is left to another kernel.
template <bool GUESS = false> DEVICE Tile find_tile(const Params &p, u32 item) {
    const int place = item / KEY_HEADS, head = item % KEY_HEADS;
    if (place < SEQUENCES) {
        const Sequence sequence = Sequence::at<GUESS>(p, place);
        const bool is_left = ONLY_SHORT && sequence.rows() > TILE_ROWS;
        return {sequence, 0, is_left ? 0 : min(sequence.rows(), TILE_ROWS), head};
    }
    if (GUESS || SEQUENCES == 0) return {};
    const int stretch = (place - SEQUENCES + 1) * TILE_ROWS;
    const Sequence sequence = Sequence::of_token(p, stretch / HEADS_PER_KEY);
    const int before = stretch - sequence.first_token * HEADS_PER_KEY;
    if (before <= 0) return {};
    const int first_row = ceil_div(before, TILE_ROWS) * TILE_ROWS;
    return {sequence, first_row, min(sequence.rows() - first_row, TILE_ROWS), head};
}
#endif

DEVICE int runs_of(const Tile &tile) {
    return (u32)(tile.key_end() - 1) / KEYS - (u32)tile.key_begin() / KEYS + 1;
}

// A power of two, as SPLIT is.
DEVICE u32 parts_of(const Params &p, const Tile &tile) {
    const int wanted = (u32)(runs_of(tile) - 1) / (TEAMS * LEAST_TURNS) + 1;
    return min(1u << 32 - __clz(wanted - 1), (u32)SPLIT);
}

// A row of a partial result: its sums, then its peak in bits and its total weight.
constexpr int PARTIAL_PITCH = PADDED_SIZE + 4;

// Four columns of one.
struct Partial {
    float sums[4], peak, total;

    // Of the `count` rows that lie `pitch` apart; if MOST is not 0, there are no more than that.
    template <int MOST>
    static DEVICE Partial merge(const float *rows, int count, int pitch, int column) {
        const auto each_row = [&](auto visit) {
#pragma unroll 16
            for (int i = 0; i < (MOST ? MOST : count); i++)
                visit(rows + min(i, count - 1) * pitch, i < count);
        };
        Partial all{{}, -INFINITY, 0};
        each_row([&](const float *row, bool) { all.peak = fmaxf(all.peak, row[PADDED_SIZE]); });
        const float base = all.peak == -INFINITY ? 0 : all.peak;
        each_row([&](const float *row, bool exists) {
            float sums[4], state[2];
            load_lanes<4>(row + column, sums), load_lanes<2>(row + PADDED_SIZE, state);
            const float weight = approximate_exp2(state[0] - base);
            if (!exists) return;
            UNROLL
            for (int i = 0; i < 4; i++) all.sums[i] = fmaf(sums[i], weight, all.sums[i]);
            all.total = fmaf(state[1], weight, all.total);
        });
        return all;
    }

    DEVICE void finish(const Params &p, const Tile &tile, int row, int column) {
        const float factor = approximate_reciprocal(total) * CACHE_SCALE;
        UNROLL
        for (float &sum : sums) sum *= factor;
        write_result(p, tile.token(row), tile.query_head(row), column, sums);
    }
};

template <class Visit> DEVICE void each_four_columns(int rows, Visit visit) {
    constexpr u32 RUNS = HEAD_SIZE / 4;
    NO_UNROLL
    for (u32 i = threadIdx.x; i < rows * RUNS; i += blockDim.x) visit(i / RUNS, i % RUNS * 4);
}

#ifdef PARTIALS
DEVICE float *stored_partial(const Params &p, u32 item, u32 row, u32 part) {
    return PARTIALS + (((u64)item * TILE_ROWS + row) * SPLIT + part) * PARTIAL_PITCH;
}
#endif
