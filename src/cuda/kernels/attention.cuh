// What the kernels for attention without a cache share: items and masks.
#pragma once
#include "product.cuh"

// A bias that is the same for every query, such as a padding mask, is staged with the keys.
// Any other is read from memory, or as a TILE_BIAS from panels that TMA has brought.
enum { NO_BIAS, KEY_BIAS, FULL_BIAS, TILE_BIAS };
constexpr int BIAS_WIDTH = 128, BIAS_ELEMENT_BYTES = sizeof(BIAS_TYPE);

constexpr int QUERIES = 16 * BLOCKS_M * WARPS, KEY_STEPS = (KEY_SIZE + 15) / 16;

#define SCORE_FACTOR (BIAS_KIND == NO_BIAS ? SCALE * LOG2_E : LOG2_E)
#include "running_softmax.cuh"

struct Head {
    int batch, head, first_query;

    DEVICE const BIAS_TYPE *bias(const Params &p, int query, int key) const {
#if READS_BIAS
        return &BIAS[batch * BIAS_STRIDE_0 + head * BIAS_STRIDE_1 + query * BIAS_STRIDE_2 +
                     key * BIAS_STRIDE_3];
#else
        return nullptr;
#endif
    }

    DEVICE bool hides(const Params &p, int query, int key) const {
#if HAS_MASK
        return query < QUERY_COUNT && key < KEY_COUNT &&
               !MASK[batch * MASK_STRIDE_0 + head * MASK_STRIDE_1 + query * MASK_STRIDE_2 +
                     key * MASK_STRIDE_3];
#else
        return false;
#endif
    }

    DEVICE int key_end(const Params &p) const {
        return CAUSAL && !ONE_PASS ? min(KEY_COUNT, first_query + QUERIES + CAUSAL_OFFSET)
                                   : KEY_COUNT;
    }
};

// Later queries of a causal head have more to do, so they start first. A head's runs
// of queries stay together in bands of BAND, which share their reads from memory.
DEVICE Head find_head(const Params &p, u32 item) {
    const u32 per_head = ceil_div(QUERY_COUNT, QUERIES), heads = HEADS;
    if (BACKWARDS && !CAUSAL) item = ITEMS - 1 - item;
    u32 head = item / per_head, run = item % per_head;
    if (CAUSAL) {
        const u32 all_heads = ITEMS / per_head, first = item / all_heads / BAND * BAND;
        const u32 place = item - first * all_heads, width = min((u32)BAND, per_head - first);
        head = place / width, run = per_head - 1 - first - place % width;
    }
    return {(int)(head / heads), (int)(head % heads), (int)(run * QUERIES)};
}

// Causal items come in falling order of size, so every other round is dealt backwards.
DEVICE u32 item_in(u32 round) {
    return round * gridDim.x + (CAUSAL && round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// Of the keys `key` and `key` + 1, counted from `first_key`.
DEVICE void read_biases(const Params &p, const Head &head, const char *staged, int query,
                        int first_key, int key, float (&to)[2]) {
    if constexpr (BIAS_KIND == KEY_BIAS) {
        load_lanes<2>((const float *)staged + key, to);
    } else if constexpr (BIAS_KIND == TILE_BIAS) {
        const u32 byte = key * BIAS_ELEMENT_BYTES, row = query - head.first_query;
        const u32 at = byte / BIAS_WIDTH * QUERIES * BIAS_WIDTH +
                       swizzle<BIAS_WIDTH>(row * BIAS_WIDTH + byte % BIAS_WIDTH);
        load_lanes<2>((const BIAS_TYPE *)(staged + at), to);
    } else {
        UNROLL
        for (int i = 0; i < 2; i += BIAS_LANES)
            load_lanes<BIAS_LANES>(head.bias(p, min(query, QUERY_COUNT - 1),
                                             min(first_key + key + i, KEY_COUNT - BIAS_LANES)),
                                   to + i);
    }
}

// Without a bias the scale is left to the exponent, where it is free.
DEVICE void mask(const Params &p, const Head &head, Scores &scores, const char *staged,
                 int first_query, int first_key) {
    const int lane = threadIdx.x % 32;
    const bool ragged = BIAS_KIND != KEY_BIAS && KEY_COUNT % KEYS && first_key + KEYS > KEY_COUNT;
    const bool diagonal = CAUSAL && first_key + KEYS - 1 > first_query + CAUSAL_OFFSET;
    const auto each_pair = [&](auto change) {
        UNROLL
        for (int i = 0; i < BLOCKS_M * KEYS / 4; i++) {
            const int m = i / (KEYS / 4), n = i % (KEYS / 4) / 2;
            change(&scores[m][n][i % 2 * 2], first_query + 16 * m + i % 2 * 8 + lane / 4,
                   8 * n + lane % 4 * 2);
        }
    };
    // A deep fill absorbs any finite score, and then the mask need not be read.
    const auto shows_through = [](float s, float bias) {
        return bias <= MASKED_SCORE && s != bias;
    };
    bool needs_mask = false;
    if (BIAS_KIND != NO_BIAS)
        each_pair([&](float *s, int query, int key) {
            float bias[2];
            read_biases(p, head, staged, query, first_key, key, bias);
            s[0] = fmaf(s[0], SCALE, bias[0]), s[1] = fmaf(s[1], SCALE, bias[1]);
            if (HAS_MASK) needs_mask |= shows_through(s[0], bias[0]) | shows_through(s[1], bias[1]);
        });
    if (HAS_MASK && __any_sync(ALL_LANES, needs_mask))
        each_pair([&](float *s, int query, int key) {
            float bias[2];
            read_biases(p, head, staged, query, first_key, key, bias);
            UNROLL
            for (int i = 0; i < 2; i++)
                if (bias[i] <= MASKED_SCORE && head.hides(p, query, first_key + key + i))
                    s[i] = bias[i];
        });
    if (ragged || diagonal)
        each_pair([&](float *s, int query, int key) {
            const int end = CAUSAL ? min(KEY_COUNT, query + CAUSAL_OFFSET + 1) : KEY_COUNT;
            const int seen = end - first_key - lane % 4 * 2, place = key - lane % 4 * 2;
            if (place >= seen) s[0] = -INFINITY;
            if (place + 1 >= seen) s[1] = -INFINITY;
        });
}

DEVICE float reciprocal_of(float total) {
    const bool is_zero = (ZERO_MASKED_ROWS && total == 0) || (ZERO_NAN_ROWS && total != total);
    return is_zero ? 0 : approximate_reciprocal(total);
}
