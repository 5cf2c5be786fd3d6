// Attention over a paged cache that has been written, in any float type. A block takes one query.
// Each crew of eight lanes runs a softmax over its share of the keys, and these merge at the end.
#include "paged.cuh"

constexpr int CREWS = BLOCK / 8, RUNS = HEAD_SIZE / LANES, OWN = (RUNS + 7) / 8;

struct Partial {
    Value peak = -INFINITY, total = 0, sums[OWN][LANES] = {};

    DEVICE void add(Value other_peak, Value other_total, const Value (&other)[OWN][LANES]) {
        const Value higher = greatest(peak, other_peak);
        if (higher == -INFINITY) return;
        const Value fading = exact::exp(peak - higher), weight = exact::exp(other_peak - higher);
        UNROLL
        for (int i = 0; i < OWN * LANES; i++) {
            Value &sum = sums[i / LANES][i % LANES];
            sum = sum * fading + weight * other[i / LANES][i % LANES];
        }
        peak = higher, total = total * fading + weight * other_total;
    }

    DEVICE void add_neighbour(int flip) {
        Value other[OWN][LANES];
        UNROLL
        for (int i = 0; i < OWN * LANES; i++)
            other[i / LANES][i % LANES] =
                __shfl_xor_sync(ALL_LANES, sums[i / LANES][i % LANES], flip);
        const Value other_peak = __shfl_xor_sync(ALL_LANES, peak, flip);
        add(other_peak, __shfl_xor_sync(ALL_LANES, total, flip), other);
    }
};

DEVICE int column_of(int own) { return (8 * own + threadIdx.x % 8) * LANES; }

DEVICE Partial attend(const Params &p, const Sequence &sequence, int token, int head) {
    const int position = sequence.past + token - sequence.first_token;
    Value query[OWN][LANES] = {};
    UNROLL
    for (int i = 0; i < OWN; i++)
        if (column_of(i) < HEAD_SIZE) read_query_checked(p, token, head, column_of(i), query[i]);
    Partial partial;
#pragma unroll 2
    for (int first = first_seen_by(position); first <= position; first += CREWS) {
        const int key = first + threadIdx.x / 8, at = min(key, position);
        const u64 place = place_of(p, sequence.page(p, at), head / HEADS_PER_KEY, at);
        Value score = 0, value[OWN][LANES] = {};
        UNROLL
        for (int i = 0; i < OWN; i++) {
            if (column_of(i) >= HEAD_SIZE) continue;
            Run run;
            load_lanes<LANES>(KEY_POOL + place + column_of(i), run);
            load_lanes<LANES>(VALUE_POOL + place + column_of(i), value[i]);
            UNROLL
            for (int l = 0; l < LANES; l++) score += query[i][l] * run[l];
        }
        UNROLL
        for (int flip = 1; flip < 8; flip *= 2) score += __shfl_xor_sync(ALL_LANES, score, flip);
        score *= SCALE;
        if (HAS_CAP) score = CAP * exact::tanh(score / CAP);
        if (key <= position) partial.add(score, 1, value);
    }
    return partial;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    clear_padding(p);
    if (SEQUENCES == 0) return;
    const int token = blockIdx.x / HEADS, head = blockIdx.x % HEADS, warp = threadIdx.x / 32;
    const Sequence sequence = Sequence::of_token(p, token);
    if (!sequence.has(token)) return;
    Partial partial = attend(p, sequence, token, head);
    partial.add_neighbour(8);
    partial.add_neighbour(16);
    Partial *others = (Partial *)dynamic_shared() + threadIdx.x % 8;
    if (warp > 0 && threadIdx.x % 32 < 8) others[8 * (warp - 1)] = partial;
    __syncthreads();
    if (threadIdx.x >= 8) return;
    NO_UNROLL
    for (int i = 0; i < BLOCK / 32 - 1; i++)
        partial.add(others[8 * i].peak, others[8 * i].total, others[8 * i].sums);
    UNROLL
    for (int i = 0; i < OWN; i++) {
        UNROLL
        for (Value &sum : partial.sums[i]) sum = sum / partial.total * CACHE_SCALE;
        if (column_of(i) < HEAD_SIZE) write_result(p, token, head, column_of(i), partial.sums[i]);
    }
}
