// Attention with no bias over many keys, on sm_90.
#include "attention.cuh"
#include "attention_products.cuh"

struct Item {
    Head of;
    int rows, end;

    DEVICE bool exists() const { return rows > 0; }
    DEVICE int key_begin() const { return 0; }
    DEVICE int key_end() const { return end; }

    DEVICE void load_queries(const Params &p, char *to, u32 full) const {
        load_panels<KEY_PANELS, QUERIES, KEY_WIDTH>(to, Q_MAP, full, 0, of.first_query, of.head,
                                                    of.batch);
    }
    DEVICE void load(const Params &p, bool is_value, int first_key, char *to, u32 full) const {
        const int head = of.head / HEADS_PER_KEY;
        if (is_value)
            load_panels<VALUE_PANELS, KEYS, VALUE_WIDTH>(to, V_MAP, full, 0, first_key, head,
                                                         of.batch);
        else
            load_panels<KEY_PANELS, KEYS, KEY_WIDTH>(to, K_MAP, full, 0, first_key, head, of.batch);
    }
    DEVICE bool clear_values(char *, int) const { return false; }

    DEVICE void mask(const Params &p, Scores &scores, int first_row, int first_key) const {
        ::mask(p, of, scores, nullptr, of.first_query + first_row, first_key);
    }
    static DEVICE float factor(float total) { return reciprocal_of(total); }
    static DEVICE float scaled(float sum, float factor) {
        return ZERO_NAN_ROWS && factor == 0 ? 0 : sum * factor;
    }
    DEVICE void write(const Params &p, int row, int column, float (&run)[4]) const {
        write_four(p, of.batch, of.head, of.first_query + row, column, run);
    }
};

#include "attention_relay.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    kernel(const __grid_constant__ Params p) {
    run_relay(p, [&](u32 round) {
        if (item_in(round) >= ITEMS) return Item{};
        const Head head = find_head(p, item_in(round));
        return Item{head, min(QUERY_COUNT - head.first_query, QUERIES), max(head.key_end(p), 1)};
    });
}
