// Fused attention by mma.sync. A warp owns BLOCKS_M x 16 queries, and meets the keys KEYS at a time
// under a running softmax, so the scores never leave its registers.
#include "product.cuh"

// A bias that is the same for every query, such as a padding mask, is staged with the keys.
enum { NO_BIAS, KEY_BIAS, FULL_BIAS };

constexpr int THREADS = 32 * WARPS, QUERIES = 16 * BLOCKS_M * WARPS;
constexpr int KEY_STEPS = (KEY_SIZE + 15) / 16, VALUE_STEPS = (VALUE_SIZE + 15) / 16;
// An odd count of 16-byte chunks spreads a column over the banks.
constexpr int KEY_PITCH = KEY_STEPS * 32 + 16, VALUE_PITCH = VALUE_STEPS * 32 + 16;
constexpr int BUFFER_BYTES = KEYS * (KEY_PITCH + VALUE_PITCH + 4),
              RESULT_PITCH = VALUE_STEPS * 16 + 8;

using Scores = float[BLOCKS_M][KEYS / 8][4];
using Result = float[BLOCKS_M][2 * VALUE_STEPS][4];

// Rows past `count`, and the padding of each row, become zeros.
template <int TILE_ROWS, int SIZE, int PITCH>
DEVICE void load_rows(u32 to, const OPERAND *from, int stride, int count) {
    constexpr int CHUNKS = PITCH / 16 - 1;
    UNROLL for (int pass = 0; pass < (TILE_ROWS * CHUNKS + THREADS - 1) / THREADS; pass++) {
        const u32 i = pass * THREADS + threadIdx.x;
        const int row = i / CHUNKS, column = i % CHUNKS * 8;
        const int bytes = row < count ? 2 * min(max(SIZE - column, 0), 8) : 0;
        if (row < TILE_ROWS)
            copy_async16(to + row * PITCH + 2 * column, from + (bytes ? row * stride + column : 0),
                         bytes);
    }
}

struct Head {
    int batch, head, first_query;

    DEVICE float bias(const Params &p, int query, int key) const {
#if HAS_BIAS
        return to_float(BIAS[batch * BIAS_STRIDE_0 + head * BIAS_STRIDE_1 + query * BIAS_STRIDE_2 +
                             key * BIAS_STRIDE_3]);
#else
        return 0;
#endif
    }

    DEVICE void load_keys(const Params &p, char *buffer, int first) const {
        const int shared = head / HEADS_PER_KEY, left = KEY_COUNT - first;
        const u32 to = shared_address(buffer);
        load_rows<KEYS, KEY_SIZE, KEY_PITCH>(
            to, K + batch * K_STRIDE_0 + shared * K_STRIDE_1 + first * K_STRIDE_2, K_STRIDE_2,
            left);
        copy_async_commit();
        load_rows<KEYS, VALUE_SIZE, VALUE_PITCH>(
            to + KEYS * KEY_PITCH,
            V + batch * V_STRIDE_0 + shared * V_STRIDE_1 + first * V_STRIDE_2, V_STRIDE_2, left);
        copy_async_commit();
        float *biases = (float *)(buffer + KEYS * (KEY_PITCH + VALUE_PITCH));
        if (BIAS_KIND == KEY_BIAS)
            for (int i = threadIdx.x; i < KEYS; i += THREADS)
                biases[i] = i < left ? bias(p, 0, first + i) : -INFINITY;
    }
};

DEVICE void score(Scores &scores, u32 queries, u32 keys) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int k = 0; k < KEY_STEPS; k++) {
        u32 q[BLOCKS_M][4], b[4];
        UNROLL for (int m = 0; m < BLOCKS_M; m++) load_matrices(
            q[m], queries + (16 * m + lane % 16) * KEY_PITCH + 32 * k + lane / 16 * 16);
        UNROLL for (int n = 0; n < KEYS / 16; n++) {
            load_matrices(b, keys + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + 32 * k +
                                 lane / 8 % 2 * 16);
            UNROLL for (int i = 0; i < 2 * BLOCKS_M; i++) mma(
                scores[i / 2][2 * n + i % 2], q[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1], OPERAND{});
        }
    }
}

// Without a bias the scale is left to the exponent, where it is free.
DEVICE void mask(const Params &p, const Head &head, Scores &scores, const float *biases,
                 int first_query, int first_key) {
    const int lane = threadIdx.x % 32;
    const bool ragged = BIAS_KIND != KEY_BIAS && KEY_COUNT % KEYS && first_key + KEYS > KEY_COUNT;
    const bool diagonal = CAUSAL && first_key + KEYS - 1 > first_query + CAUSAL_OFFSET;
    const auto each = [&](auto change) {
        UNROLL for (int i = 0; i < BLOCKS_M * KEYS / 2; i++) {
            const int m = i / (KEYS / 2), n = i % (KEYS / 2) / 4;
            change(scores[m][n][i % 4], first_query + 16 * m + i % 4 / 2 * 8 + lane / 4,
                   8 * n + lane % 4 * 2 + i % 2);
        }
    };
    if (BIAS_KIND == KEY_BIAS)
        each([&](float &s, int, int key) { s = fmaf(s, SCALE, biases[key]); });
    if (BIAS_KIND == FULL_BIAS)
        each([&](float &s, int query, int key) {
            s = fmaf(
                s, SCALE,
                head.bias(p, min(query, QUERY_COUNT - 1), min(first_key + key, KEY_COUNT - 1)));
        });
    if (ragged || diagonal)
        each([&](float &s, int query, int key) {
            if (first_key + key >= KEY_COUNT || (CAUSAL && first_key + key > query + CAUSAL_OFFSET))
                s = -INFINITY;
        });
}

// A thread's view of its rows' running maxima and sums.
struct Softmax {
    float peak[2 * BLOCKS_M], total[2 * BLOCKS_M];

    DEVICE Softmax() {
        UNROLL for (int r = 0; r < 2 * BLOCKS_M; r++) peak[r] = -INFINITY, total[r] = 0;
    }

    // Padding adds nothing to a row that has met a live key; a row that has not must still see it.
    DEVICE bool can_skip(const float *biases) const {
        bool idle = true;
        for (int i = threadIdx.x % 32; i < KEYS; i += 32) idle &= biases[i] < -1e30f;
        UNROLL for (int r = 0; r < 2 * BLOCKS_M; r++) idle &= peak[r] > -1e20f;
        return __all_sync(ALL_LANES, idle);
    }

    DEVICE void absorb(Scores &scores, Result &result) {
        constexpr float FACTOR = BIAS_KIND == NO_BIAS ? SCALE * LOG2_E : LOG2_E;
        UNROLL for (int r = 0; r < 2 * BLOCKS_M; r++) {
            const int at = r % 2 * 2;
            auto &row = scores[r / 2];
            float top = peak[r], other = -INFINITY;
            UNROLL for (int n = 0; n < KEYS / 8; n++) top = fmaxf(top, row[n][at]),
                                                      other = fmaxf(other, row[n][at + 1]);
            top = fmaxf(top, other);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            const float base = top == -INFINITY ? 0 : top;
            float sums[2] = {};
            UNROLL for (int i = 0; i < KEYS / 4; i++) {
                float &s = row[i / 2][at + i % 2];
                // A bias can be so large that scaling before the subtraction would overflow.
                s = approximate_exp2(BIAS_KIND == NO_BIAS ? fmaf(s, FACTOR, -base * FACTOR)
                                                          : (s - base) * FACTOR);
                sums[i % 2] += s;
            }
            if (BUFFERS > 1) {
                const float decay = approximate_exp2((peak[r] - base) * FACTOR);
                total[r] *= decay;
                UNROLL for (int i = 0; i < 4 * VALUE_STEPS; i++) result[r / 2][i / 2][at + i % 2] *=
                    decay;
            }
            peak[r] = top, total[r] += sums[0] + sums[1];
        }
    }

    DEVICE float reciprocal(int r) const {
        float sum = total[r] + __shfl_xor_sync(ALL_LANES, total[r], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        return ZERO_MASKED_ROWS && sum == 0 ? 0 : approximate_reciprocal(sum);
    }
};

DEVICE void weigh(Result &result, const Scores &weights, u32 values) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int k = 0; k < KEYS / 16; k++) {
        u32 a[BLOCKS_M][4], b[4];
        UNROLL for (int i = 0; i < 4 * BLOCKS_M; i++) {
            const float *pair = &weights[i / 4][2 * k + i % 4 / 2][i % 2 * 2];
            a[i / 4][i % 4] = pack2<OPERAND>(pair[0], pair[1]);
        }
        UNROLL for (int n = 0; n < VALUE_STEPS; n++) {
            load_matrices_transposed(b, values + (16 * k + lane % 16) * VALUE_PITCH + 32 * n +
                                            lane / 16 * 16);
            UNROLL for (int i = 0; i < 2 * BLOCKS_M; i++) mma(
                result[i / 2][2 * n + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1], OPERAND{});
        }
    }
}

// Through shared memory, so that each thread ends with 8 neighbours to store.
DEVICE void store(const Params &p, const Head &head, const Result &result, const Softmax &softmax,
                  int first_query) {
    const u32 lane = threadIdx.x % 32;
    float *staging = (float *)dynamic_shared() + threadIdx.x / 32 * 16 * RESULT_PITCH;
    UNROLL for (int m = 0; m < BLOCKS_M; m++) {
        UNROLL for (int half = 0; half < 2; half++) {
            const float factor = softmax.reciprocal(2 * m + half);
            UNROLL for (int n = 0; n < 2 * VALUE_STEPS; n++) *
                (float2 *)&staging[(8 * half + lane / 4) * RESULT_PITCH + 8 * n + lane % 4 * 2] =
                make_float2(result[m][n][2 * half] * factor, result[m][n][2 * half + 1] * factor);
        }
        __syncwarp();
        UNROLL for (int pass = 0; pass < VALUE_STEPS; pass++) {
            const int row = (32 * pass + lane) / (2 * VALUE_STEPS),
                      column = (32 * pass + lane) % (2 * VALUE_STEPS) * 8;
            float run[8];
            load_lanes<4>(&staging[row * RESULT_PITCH + column], run);
            load_lanes<4>(&staging[row * RESULT_PITCH + column + 4], run + 4);
            const int query = first_query + 16 * m + row;
            if (query < QUERY_COUNT && column < VALUE_SIZE)
                write_result(p, head.batch, head.head, query, column, run);
        }
        __syncwarp();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const u32 per_head = ceil_div(QUERY_COUNT, QUERIES), heads = HEADS, warp = threadIdx.x / 32;
    const u32 index = BACKWARDS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Head head = {(int)(index / per_head / heads), (int)(index / per_head % heads),
                       (int)(index % per_head * QUERIES)};
    const int first_query = head.first_query + warp * 16 * BLOCKS_M;
    const int key_end =
        CAUSAL ? min(KEY_COUNT, head.first_query + QUERIES + CAUSAL_OFFSET) : KEY_COUNT;
    const u32 queries = shared_address(dynamic_shared());
    const auto buffer = [](int first_key) {
        return dynamic_shared() + QUERIES * KEY_PITCH + first_key / KEYS % BUFFERS * BUFFER_BYTES;
    };

    grid_wait();
    grid_release();
    load_rows<QUERIES, KEY_SIZE, KEY_PITCH>(queries,
                                            Q + head.batch * Q_STRIDE_0 + head.head * Q_STRIDE_1 +
                                                head.first_query * Q_STRIDE_2,
                                            Q_STRIDE_2, QUERY_COUNT - head.first_query);
    head.load_keys(p, buffer(0), 0);
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    Result result = {};
    Softmax softmax;
    NO_UNROLL for (int first_key = 0; first_key < (BUFFERS > 1 ? key_end : 1); first_key += KEYS) {
        const char *keys = buffer(first_key);
        const float *biases = (const float *)(keys + KEYS * (KEY_PITCH + VALUE_PITCH));
        copy_async_wait<1>();
        __syncthreads();
        if (BUFFERS > 1 && first_key + KEYS < key_end)
            head.load_keys(p, buffer(first_key + KEYS), first_key + KEYS);
        else
            copy_async_commit(), copy_async_commit();

        const bool active = first_query < QUERY_COUNT &&
                            !(BIAS_KIND == KEY_BIAS && BUFFERS > 1 && softmax.can_skip(biases));
        Scores scores = {};
        if (active) {
            score(scores, queries + warp * 16 * BLOCKS_M * KEY_PITCH, shared_address(keys));
            mask(p, head, scores, biases, first_query, first_key);
            softmax.absorb(scores, result);
        }
        copy_async_wait<2>();
        __syncthreads();
        if (active) weigh(result, scores, shared_address(keys) + KEYS * KEY_PITCH);
    }
    copy_async_wait<0>();
    __syncthreads();
    store(p, head, result, softmax, first_query);
}
