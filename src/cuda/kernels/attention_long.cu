// Long attention with no bias, on sm_90. A block takes whole items, and with SPLITS its share of
// the rest.
#include "attention_parts.cuh"
#include "attention_products.cuh"

struct Item {
    Head head;
    int rows, begin, end;
    int split; // negative for a whole item

    DEVICE bool exists() const { return begin < end; }
    DEVICE int key_begin() const { return begin; }
    DEVICE int key_end() const { return end; }

    DEVICE void load_queries(const Params &p, char *to, u32 full) const {
        load_panels<KEY_PANELS, QUERIES, KEY_WIDTH>(to, Q_MAP, full, 0, head.first_query, head.head,
                                                    head.batch);
    }

    DEVICE void load(const Params &p, bool is_value, int first_key, char *to, u32 full) const {
        const int key_head = head.head / HEADS_PER_KEY;
        if (is_value)
            load_panels<VALUE_PANELS, KEYS, VALUE_WIDTH>(to, V_MAP, full, 0, first_key, key_head,
                                                         head.batch);
        else
            load_panels<KEY_PANELS, KEYS, KEY_WIDTH>(to, K_MAP, full, 0, first_key, key_head,
                                                     head.batch);
    }
    static DEVICE bool clear_values(char *, int) { return false; }

    DEVICE void mask(const Params &p, Scores &scores, int first_row, int first_key) const {
        ::mask(p, head, scores, nullptr, head.first_query + first_row, first_key);
    }

    DEVICE bool is_part() const { return SPLITS && split >= 0; }
    DEVICE Part &part(const Params &p) const { return part_of(p, blockIdx.x, split); }

    DEVICE float end_row(const Params &p, int row, float peak, float total) const {
        if (!is_part()) return reciprocal_of(total);
        if (threadIdx.x % 4 == 0) part(p).softmax[row] = make_float2(peak, total);
        return 1;
    }
    static DEVICE float scaled(float sum, float factor) {
        return ZERO_NAN_ROWS && factor == 0 ? 0 : sum * factor;
    }
    DEVICE void write(const Params &p, int row, int column, float (&run)[4]) const {
        if (is_part())
            *(float4 *)&part(p).sums[row][column] = make_float4(run[0], run[1], run[2], run[3]);
        else
            write_result(p, head.batch, head.head, head.first_query + row, column, run);
    }
};

#include "attention_relay.cuh"

DEVICE Item item_of(const Params &p, u32 index, int begin, int end, int split) {
    const Head head = find_head(p, min(index, (u32)ITEMS - 1));
    if (index >= ITEMS) end = 0;
    // An item that sees no key still meets one block, all of it hidden.
    return {head, QUERY_COUNT - head.first_query, begin, min(end, max(head.key_end(p), 1)), split};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    kernel(const __grid_constant__ Params p) {
    run_relay(p, [&](u32 round) {
        const u32 index = item_in(round);
        if (!SPLITS || index < WHOLE_ITEMS) return item_of(p, index, 0, key_blocks(p) * KEYS, -1);
        const int blocks = key_blocks(p), first = blockIdx.x * SHARE;
        const int split = first / blocks + (index - WHOLE_ITEMS) / gridDim.x;
        const int begin = first - split * blocks;
        return item_of(p, WHOLE_ITEMS + split, max(begin, 0) * KEYS, (begin + SHARE) * KEYS, split);
    });
}
