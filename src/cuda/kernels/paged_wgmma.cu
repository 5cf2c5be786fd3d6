// Prefill over a paged cache on sm_90. paged_prepare.cu has written the cache, put the queries in
// rows and listed the tiles, which the blocks take as they come free.
#include "paged_scores.cuh"

constexpr int QUERIES = 16 * WARPS, KEY_STEPS = (HEAD_SIZE + 15) / 16, VALUE_SIZE = HEAD_SIZE;
#include "attention_products.cuh"

struct Item : Tile {
    DEVICE bool exists() const { return rows > 0; }

    DEVICE void load_queries(const Params &p, char *to, u32 full) const {
        load_panels<KEY_PANELS, QUERIES, KEY_WIDTH>(
            to, Q_MAP, full, 0, sequence.first_token * HEADS_PER_KEY + first_row, head, 0);
    }

    // A box lies within a page. TMA reads zeros for a page that does not exist.
    DEVICE void load(const Params &p, bool is_value, int first_key, char *to, u32 full) const {
#pragma unroll 2
        for (int row = 0; row < KEYS; row += BOX_ROWS) {
            const int key = first_key + row;
            load_panels<KEY_PANELS, KEYS, KEY_WIDTH>(
                to + row * KEY_WIDTH, is_value ? V_MAP : K_MAP, full, 0, slot_of(p, key), head,
                sequence.page(p, min(key, sequence.length() - 1)));
        }
    }

    // Slots that the sequence does not use may hold NaN, which a weight of zero would not cancel.
    // Each warpgroup clears them for itself.
    DEVICE bool clear_values(char *tile, int first_key) const {
        constexpr u32 CHUNKS = VALUE_WIDTH / 16;
        const int begin = first_seen_by(sequence.past) - first_key,
                  end = sequence.length() - first_key;
        if ((!WINDOW || begin <= 0) && end >= KEYS) return false;
        NO_UNROLL
        for (u32 i = threadIdx.x % 128; i < VALUE_BYTES / 16; i += 128) {
            const int row = i / CHUNKS % KEYS;
            if (row < begin || row >= end) ((uint4 *)tile)[i] = make_uint4(0, 0, 0, 0);
        }
        return true;
    }

    DEVICE void mask(const Params &, Scores &scores, int first_row, int first_key) const {
        ::mask(*this, scores, first_row, first_key);
    }
    static DEVICE float end_row(const Params &, int, float, float total) {
        return approximate_reciprocal(total);
    }
    static DEVICE float scaled(float sum, float factor) { return sum * factor; }
    DEVICE void write(const Params &p, int row, int column, float (&run)[4]) const {
        write_result(p, token(row), query_head(row), column, run);
    }
};

#include "attention_relay.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    kernel(const __grid_constant__ Params p) {
    run_relay(p, [&](u32 round) {
        TileList &list = *(TileList *)TILE_LIST;
        const u32 count = list.count;
        u32 item = blockIdx.x;
        if (round > 0 && threadIdx.x % 32 == 0) item = gridDim.x + atomicAdd(&list.next, 1);
        return Item{listed_tile(p, count, __shfl_sync(ALL_LANES, item, 0))};
    });
}
