// Attention that is too small to fill the card, in as short a time as can be. A block has only
// 16 BLOCKS_M queries, and its SLICES warps share out the keys. Operands go from memory straight to
// the registers of mma.sync, 16 bytes at a time: any order along a head will do, if all keep to it.
#include "attention.cuh"

constexpr int KEY_RUNS = ceil_div(KEY_SIZE, 32), VALUE_RUNS = VALUE_STEPS / 4;
constexpr int PART_PITCH = 64 * VALUE_RUNS + 16;
using Softmax = RunningSoftmax<false, BIAS_KIND != NO_BIAS>;
using Eight = Packed<OPERAND, 8>;

struct Shared {
    float parts[SLICES][QUERIES][PART_PITCH], biases[SLICES][KEYS];
    float2 peaks_and_totals[SLICES][QUERIES];
};

template <int SIZE>
DEVICE Eight load(const OPERAND *head, int stride, int row, int rows, int column) {
    Eight eight = {};
    if (row < rows && (SIZE % 64 == 0 || column < SIZE)) eight.load(head + (row * stride + column));
    return eight;
}

// All that a warp reads for KEYS keys, so that it waits for memory once.
struct Slice {
    Eight keys[KEYS / 8][KEY_RUNS], values[KEYS / 8][2][VALUE_RUNS];
    float bias;

    DEVICE Slice(const Params &p, const Head &head, const OPERAND *k, const OPERAND *v, int first) {
        const int lane = threadIdx.x % 32;
        UNROLL
        for (int i = 0; i < KEYS / 8 * KEY_RUNS; i++)
            keys[i / KEY_RUNS][i % KEY_RUNS] =
                load<KEY_SIZE>(k, K_STRIDE_2, first + i / KEY_RUNS * 8 + lane / 4, KEY_COUNT,
                               i % KEY_RUNS * 32 + lane % 4 * 8);
        bias = BIAS_KIND == KEY_BIAS && first + lane < KEY_COUNT
                   ? to_float(*head.bias(p, 0, first + lane))
                   : -INFINITY;
        UNROLL
        for (int i = 0; i < KEYS / 4 * VALUE_RUNS; i++) {
            const int n = i / VALUE_RUNS / 2, odd = i / VALUE_RUNS % 2, run = i % VALUE_RUNS;
            values[n][odd][run] =
                load<VALUE_SIZE>(v, V_STRIDE_2, first + 8 * n + lane % 4 * 2 + odd, KEY_COUNT,
                                 64 * run + lane / 4 * 8);
        }
    }

    DEVICE void score(Scores &scores, const Eight (&queries)[2 * BLOCKS_M][KEY_RUNS]) const {
        UNROLL
        for (int i = 0; i < 2 * KEY_RUNS * BLOCKS_M; i++) {
            const int m = i % BLOCKS_M, run = i / BLOCKS_M / 2, at = i / BLOCKS_M % 2 * 2;
            const u32 *upper = queries[2 * m][run].word + at,
                      *lower = queries[2 * m + 1][run].word + at;
            const u32 a[] = {upper[0], lower[0], upper[1], lower[1]};
            UNROLL
            for (int n = 0; n < KEYS / 8; n++)
                mma(scores[m][n], a, keys[n][run].word[at], keys[n][run].word[at + 1], OPERAND{});
        }
    }

    // Column c of the result's tile j is element 8 c + j of its run of 64.
    DEVICE u32 values_of_pair(int n, int tile) const {
        return __byte_perm(values[n][0][tile / 8].word[tile % 8 / 2],
                           values[n][1][tile / 8].word[tile % 8 / 2], tile % 2 ? 0x7632 : 0x5410);
    }

    DEVICE void weigh(Result &result, const Scores &weights) const {
        UNROLL
        for (int i = 0; i < KEYS / 16 * BLOCKS_M; i++) {
            const int k = i / BLOCKS_M, m = i % BLOCKS_M;
            u32 a[4];
            pack_weights(a, weights[m], k);
            UNROLL
            for (int tile = 0; tile < 8 * VALUE_RUNS; tile++)
                mma(result[m][tile], a, values_of_pair(2 * k, tile),
                    values_of_pair(2 * k + 1, tile), OPERAND{});
        }
    }
};

// Of four elements, in an order that spreads both writers and readers over the banks.
DEVICE int place_of(int column) {
    return column / 64 * 64 + column / 4 % 2 * 32 + column / 8 % 2 * 16 + column / 16 % 4 * 4;
}

DEVICE void leave_part(Shared &shared, const Result &result, const Softmax &softmax) {
    const int slice = threadIdx.x / 32, lane = threadIdx.x % 32;
    UNROLL
    for (int r = 0; r < 2 * BLOCKS_M; r++) {
        const int row = 8 * r + lane / 4;
        const float total = softmax.row_total(r);
        if (lane % 4 == 0) shared.peaks_and_totals[slice][row] = {softmax.peak[r], total};
        UNROLL
        for (int i = 0; i < 4 * VALUE_RUNS; i++) {
            const auto *tiles = &result[r / 2][i / 2 * 4];
            const int at = r % 2 * 2 + i % 2, column = i / 4 * 64 + i % 2 * 8 + i / 2 % 2 * 4;
            *(float4 *)&shared.parts[slice][row][place_of(column) + lane % 4 * 4] = {
                tiles[0][at], tiles[1][at], tiles[2][at], tiles[3][at]};
        }
    }
}

// In the order of the slices, so that every run gives the same bits.
DEVICE void merge(const Params &p, const Head &head, const Shared &shared, int row, int column) {
    float top = -INFINITY, total = 0, run[8] = {};
    UNROLL
    for (int slice = 0; slice < SLICES; slice++)
        top = fmaxf(top, shared.peaks_and_totals[slice][row].x);
    UNROLL
    for (int slice = 0; slice < SLICES; slice++) {
        const float2 own = shared.peaks_and_totals[slice][row];
        const float weight =
            approximate_exp2((own.x - (top == -INFINITY ? 0 : top)) * SCORE_FACTOR);
        float part[8];
        load_lanes<4>(&shared.parts[slice][row][place_of(column)], part);
        load_lanes<4>(&shared.parts[slice][row][place_of(column) + 32], part + 4);
        total = fmaf(own.y, weight, total);
        UNROLL
        for (int i = 0; i < 8; i++) run[i] = fmaf(part[i], weight, run[i]);
    }
    const float factor = reciprocal_of(total);
    UNROLL
    for (int i = 0; i < 8; i++) run[i] = ZERO_NAN_ROWS && factor == 0 ? 0 : run[i] * factor;
    write_result(p, head.batch, head.head, head.first_query + row, column, run);
}

extern "C" __global__ void __launch_bounds__(32 * SLICES, 1)
    kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    Shared &shared = *(Shared *)dynamic_shared();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Head head = find_head(p, blockIdx.x);
    const int own = head.head / HEADS_PER_KEY;
    const OPERAND *const of_head[] = {Q + head.batch * Q_STRIDE_0 + head.head * Q_STRIDE_1,
                                      K + head.batch * K_STRIDE_0 + own * K_STRIDE_1,
                                      V + head.batch * V_STRIDE_0 + own * V_STRIDE_1};
    grid_wait_after(of_head);
    grid_release();
    Eight queries[2 * BLOCKS_M][KEY_RUNS];
    UNROLL
    for (int i = 0; i < 2 * BLOCKS_M * KEY_RUNS; i++)
        queries[i / KEY_RUNS][i % KEY_RUNS] =
            load<KEY_SIZE>(of_head[0], Q_STRIDE_2, head.first_query + i / KEY_RUNS * 8 + lane / 4,
                           QUERY_COUNT, i % KEY_RUNS * 32 + lane % 4 * 8);
    Result result = {};
    Softmax softmax;
    int first = warp * KEYS;
    NO_UNROLL
    do {
        const Slice slice(p, head, of_head[1], of_head[2], first);
        // Without a branch here, the assembler puts some loads off until others have arrived.
        if (first == 0 && lane == 0) prefetch_share(UPCOMING_WEIGHTS);
        __syncwarp();
        Scores scores = {};
        slice.score(scores, queries);
        if (BIAS_KIND == KEY_BIAS) {
            __syncwarp();
            if (lane < KEYS) shared.biases[warp][lane] = slice.bias;
            __syncwarp();
        }
        mask(p, head, scores, (const char *)shared.biases[warp], head.first_query, first);
        // Where the keys are fewer than usual, a slice may have none.
        UNROLL
        for (int r = 0; r < 2 * BLOCKS_M && KEY_COUNT % KEYS == 0 && first >= KEY_COUNT; r++)
            keep_keys<false>(scores, r, 0, 0);
        softmax.absorb(scores);
        if (!ONE_ROUND) softmax.rescale(result);
        slice.weigh(result, scores);
    } while (!ONE_ROUND && (first += SLICES * KEYS) < head.key_end(p));
    leave_part(shared, result, softmax);
    __syncthreads();
    for (u32 i = threadIdx.x; i < QUERIES * VALUE_SIZE / 8; i += 32 * SLICES)
        if (head.first_query + i / (VALUE_SIZE / 8) < QUERY_COUNT)
            merge(p, head, shared, i / (VALUE_SIZE / 8), i % (VALUE_SIZE / 8) * 8);
}
