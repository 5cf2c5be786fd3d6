// Any attention, with a thread for LANES outputs of one query and a running softmax.
#include "combine.cuh"

DEVICE Value score_of(const Params &p, int b, int head, int query, int key) {
    Value score = 0, q[1], k[1];
#pragma unroll 2
    for (int d = 0; d < DEPTH; d++) {
        read_q(p, b, head, query, d, q);
        read_k(p, b, head / HEADS_PER_KEY, key, d, k);
        score += q[0] * k[0];
    }
    score *= SCALE;
#if HAS_BIAS
    Bias bias[1];
    read_bias(p, b, head, query, key, bias);
    score += bias[0];
#endif
#if HAS_MASK
    bool shown[1];
    read_mask(p, b, head, query, key, shown);
    if (!shown[0] && bias[0] <= MASKED_SCORE) score = bias[0];
#endif
    return score;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const u32 item = thread_number();
    if (item >= ITEMS) return;
    const u32 row = item / VECTORS;
    const int e = item % VECTORS * LANES, query = row % QUERIES;
    const int head = row / QUERIES % HEADS, b = row / QUERIES / HEADS;
    const int keys = CAUSAL ? min(KEYS, query + CAUSAL_OFFSET + 1) : KEYS;

    Value peak = -INFINITY, total = 0, sums[LANES] = {};
    NO_UNROLL
    for (int key = 0; key < keys; key++) {
        const Value score = score_of(p, b, head, query, key), higher = greatest(peak, score);
        if (higher == -INFINITY) continue;
        const Value fading = exact::exp(peak - higher), weight = exact::exp(score - higher);
        Value v[LANES];
        read_v(p, b, head / HEADS_PER_KEY, key, e, v);
        UNROLL
        for (int l = 0; l < LANES; l++) sums[l] = sums[l] * fading + weight * v[l];
        total = total * fading + weight;
        peak = higher;
    }
    const bool is_zero =
        total == 0 ? ZERO_MASKED_ROWS || KEYS == 0 : ZERO_NAN_ROWS && total != total;
    UNROLL
    for (int l = 0; l < LANES; l++) sums[l] = is_zero ? 0 : sums[l] / total;
    write(p, b, head, query, e, sums);
}
