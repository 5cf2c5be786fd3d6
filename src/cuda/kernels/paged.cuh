// What the kernels over a paged cache share: the tables, and the tiles into which they cut the
// work. Whatever the tables hold, every place that comes from here lies inside its tensor.
#pragma once
#include "product.cuh"

constexpr int HEADS_PER_KEY = HEADS / KEY_HEADS;
constexpr bool IS_FP8 = is_same<CACHE, e4m3>;

// What is read ahead of grid_wait() is only a GUESS, and must not stay in L1.
template <bool GUESS> DEVICE int look_up(const i32 *entry) {
    if constexpr (GUESS) return __ldcg(entry);
    return *entry;
}

template <bool GUESS = false> DEVICE int start_of(const Params &p, int sequence) {
    return min(max(look_up<GUESS>(STARTS + sequence * STARTS_STRIDE_0), 0), TOKENS);
}

struct Sequence {
    int index, first_token, tokens;
    int past; // the positions before its first token

    template <bool GUESS = false> static DEVICE Sequence at(const Params &p, int index) {
        const int length = look_up<GUESS>(LENGTHS + index * LENGTHS_STRIDE_0);
        const int first = start_of<GUESS>(p, index), end = start_of<GUESS>(p, index + 1);
        const int tokens = min(max(end - first, 0), CAPACITY);
        return {index, first, tokens, min(max(length, tokens), CAPACITY) - tokens};
    }

    // If none has the token, one that does not have it.
    static DEVICE Sequence of_token(const Params &p, int token) {
        int low = 0;
        for (int count = SEQUENCES; count > 1; count -= count / 2)
            if (start_of(p, low + count / 2) <= token) low += count / 2;
        return at(p, low);
    }

    DEVICE bool has(int token) const { return (u32)(token - first_token) < (u32)tokens; }
    DEVICE int length() const { return past + tokens; }
    // A row is one query head of one token. Those that share a key head make up a matrix.
    DEVICE int rows() const { return tokens * HEADS_PER_KEY; }

    template <bool GUESS = false> DEVICE int page(const Params &p, u32 position) const {
        return look_up<GUESS>(PAGES + index * PAGES_STRIDE_0 +
                              (HAS_ONE_PAGE ? 0 : position / PAGE_SLOTS * PAGES_STRIDE_1));
    }
};

DEVICE u32 slot_of(const Params &p, u32 position) {
    return HAS_ONE_PAGE ? position : position % PAGE_SLOTS;
}
DEVICE bool page_exists(const Params &p, int page) { return (u32)page < (u32)PAGE_COUNT; }
// In elements, of either pool.
DEVICE u64 place_of(const Params &p, int page, int head, u32 position) {
    const u64 run = (u64)min((u32)page, (u32)PAGE_COUNT - 1) * KEY_HEADS + head;
    return (run * (u32)PAGE_SLOTS + slot_of(p, position)) * HEAD_SIZE;
}

DEVICE int first_seen_by(int position) { return WINDOW ? max(position - (WINDOW - 1), 0) : 0; }

// Some rows of one sequence.
struct alignas(16) Tile {
    Sequence sequence;
    int first_row, rows, head;

    DEVICE int position(u32 row) const { return sequence.past + (first_row + row) / HEADS_PER_KEY; }
    DEVICE int token(u32 row) const {
        return sequence.first_token + (first_row + row) / HEADS_PER_KEY;
    }
    DEVICE int query_head(u32 row) const {
        return head * HEADS_PER_KEY + (first_row + row) % HEADS_PER_KEY;
    }
    DEVICE int key_begin() const { return first_seen_by(position(0)); }
    DEVICE int key_end() const { return position(rows - 1) + 1; }
};

// The tiles of the sequences that are too long for a decoding kernel, longest first, as
// paged_prepare.cu lists them. `next` counts the items that have been handed out.
struct TileList {
    u32 count, next;
    Tile tiles[1];
};

// Items go through the list once for each SECTION of the heads, whose keys share L2.
// The tile has no rows if the item does not exist.
#ifdef SECTION
DEVICE Tile listed_tile(const Params &p, u32 count, u32 item) {
    if (item >= count * KEY_HEADS) return {};
    const u32 first_head = item / (count * SECTION) * SECTION, within = item - first_head * count;
    const u32 heads = min((u32)SECTION, KEY_HEADS - first_head);
    Tile tile = ((const TileList *)TILE_LIST)->tiles[within / heads];
    tile.head = first_head + within % heads;
    return tile;
}
#endif

#ifdef LANES
using Run = Value[LANES];

// Readers of LANES elements, which also report what overflows in rounding.
#define CHECKED(reader, NAME)                                                                      \
    DEVICE void reader##_checked(const Params &p, int token, int head, int column, Run &run) {     \
        reader(p, token, head, column, run);                                                       \
        Peak peak;                                                                                 \
        UNROLL                                                                                     \
        for (int i = 0; i < LANES; i++) peak.see<NAME##_CHECK>(run[i]);                            \
        if (NAME##_CHECK) peak.check(NAME##_FAULT);                                                \
    }
CHECKED(read_query, QUERY)
CHECKED(read_key, KEY)
CHECKED(read_value, VALUE)

// An 8-bit cache is rounded from the operands' type, as if they had been stored.
DEVICE void scale_for_cache(Run &run) {
    UNROLL
    for (Value &x : run)
        if (IS_FP8) x = to_value<Value>(to_stored<OPERAND>(x)) / CACHE_SCALE;
}

// Tokens that no sequence has give zeros. All the grid's threads call this.
DEVICE void clear_padding(const Params &p) {
    constexpr int RUNS = HEAD_SIZE / WRITTEN_LANES;
    const u32 first = start_of(p, SEQUENCES), count = (TOKENS - first) * (HEADS * RUNS);
    NO_UNROLL
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += (u64)gridDim.x * blockDim.x) {
        Value zeros[WRITTEN_LANES] = {};
        const u32 row = (u32)i / RUNS;
        write_result(p, first + row / HEADS, row % HEADS, (u32)i % RUNS * WRITTEN_LANES, zeros);
    }
}
#endif
