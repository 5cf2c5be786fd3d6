// Fused attention by mma.sync. A warp owns BLOCKS_M x 16 queries, and meets the keys KEYS at a time
// under a running softmax, so the scores never leave its registers.
#include "attention_store.cuh"

constexpr int THREADS = 32 * WARPS, BUFFERS = ONE_PASS ? 1 : 2;
// An odd count of 16-byte chunks spreads a column over the banks.
constexpr int KEY_PITCH = KEY_STEPS * 32 + 16, VALUE_PITCH = VALUE_STEPS * 32 + 16;
constexpr int BUFFER_BYTES = KEYS * (KEY_PITCH + VALUE_PITCH + 4);

// Rows past `count`, and the padding of each row, become zeros. Without cp.async, several loads
// come before the first store, so that they wait for memory together.
template <int TILE_ROWS, int SIZE, int PITCH>
DEVICE void load_rows(u32 to, const OPERAND *from, int stride, int count) {
    constexpr int CHUNKS = PITCH / 16 - 1, PASSES = (TILE_ROWS * CHUNKS + THREADS - 1) / THREADS;
    constexpr int HELD = PASSES < 8 ? PASSES : 8;
    const auto row = [](int pass) -> int { return (pass * THREADS + threadIdx.x) / CHUNKS; };
    const auto column = [](int pass) -> int { return (pass * THREADS + threadIdx.x) % CHUNKS * 8; };
    const auto place = [&](int pass) { return to + row(pass) * PITCH + 2 * column(pass); };
    UNROLL
    for (int first = 0; first < PASSES; first += HELD) {
        uint4 held[HELD];
        UNROLL
        for (int pass = first; pass < first + HELD; pass++) {
            const OPERAND *source = from + (row(pass) * stride + column(pass));
            const int bytes = row(pass) < min(count, TILE_ROWS)
                                  ? chunk_bytes<OPERAND>(column(pass), SIZE, SIZE % 8 == 0)
                                  : 0;
            if (!HAS_ASYNC_COPY)
                held[pass - first] = load_padded16(source, bytes);
            else if (row(pass) < TILE_ROWS)
                copy_async16(place(pass), source, bytes);
        }
        UNROLL
        for (int pass = first; pass < first + HELD; pass++)
            if (!HAS_ASYNC_COPY && row(pass) < TILE_ROWS)
                store_shared16(place(pass), held[pass - first]);
    }
}

DEVICE void load_keys(const Params &p, const Head &head, char *buffer, int first) {
    const int shared = head.head / HEADS_PER_KEY, left = KEY_COUNT - first;
    const u32 to = shared_address(buffer);
    load_rows<KEYS, KEY_SIZE, KEY_PITCH>(
        to, K + head.batch * K_STRIDE_0 + shared * K_STRIDE_1 + first * K_STRIDE_2, K_STRIDE_2,
        left);
    copy_async_commit();
    load_rows<KEYS, VALUE_SIZE, VALUE_PITCH>(
        to + KEYS * KEY_PITCH,
        V + head.batch * V_STRIDE_0 + shared * V_STRIDE_1 + first * V_STRIDE_2, V_STRIDE_2, left);
    copy_async_commit();
    float *biases = (float *)(buffer + KEYS * (KEY_PITCH + VALUE_PITCH));
    if (BIAS_KIND == KEY_BIAS)
        for (int i = threadIdx.x; i < KEYS; i += THREADS)
            biases[i] = i < left ? to_float(*head.bias(p, 0, first + i)) : -INFINITY;
}

// Padding adds nothing to a row that has met a live key; a row that has not must still see it.
DEVICE bool can_skip(const Softmax &softmax, const float *biases) {
    bool idle = true;
    for (int i = threadIdx.x % 32; i < KEYS; i += 32) idle &= biases[i] < -1e30f;
    UNROLL
    for (int r = 0; r < 2 * BLOCKS_M; r++) idle &= softmax.peak[r] > -1e20f;
    return __all_sync(ALL_LANES, idle);
}

DEVICE void score(Scores &scores, u32 queries, u32 keys) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int k = 0; k < KEY_STEPS; k++) {
        u32 q[BLOCKS_M][4], b[4];
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++)
            load_matrices(q[m],
                          queries + (16 * m + lane % 16) * KEY_PITCH + 32 * k + lane / 16 * 16);
        UNROLL
        for (int n = 0; n < KEYS / 16; n++) {
            load_matrices(b, keys + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + 32 * k +
                                 lane / 8 % 2 * 16);
            UNROLL
            for (int i = 0; i < 2 * BLOCKS_M; i++)
                mma(scores[i / 2][2 * n + i % 2], q[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1],
                    OPERAND{});
        }
    }
}

DEVICE void weigh(Result &result, const Scores &weights, u32 values) {
    const u32 lane = threadIdx.x % 32;
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) {
        u32 a[BLOCKS_M][4], b[4];
        UNROLL
        for (int m = 0; m < BLOCKS_M; m++) pack_weights(a[m], weights[m], k);
        UNROLL
        for (int n = 0; n < VALUE_STEPS; n++) {
            load_matrices_transposed(b, values + (16 * k + lane % 16) * VALUE_PITCH + 32 * n +
                                            lane / 16 * 16);
            UNROLL
            for (int i = 0; i < 2 * BLOCKS_M; i++)
                mma(result[i / 2][2 * n + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1],
                    OPERAND{});
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const u32 warp = threadIdx.x / 32;
    const Head head = find_head(p, blockIdx.x);
    const int first_query = head.first_query + warp * 16 * BLOCKS_M;
    const int key_end = head.key_end(p);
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
    load_keys(p, head, buffer(0), 0);
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);

    Result result = {};
    Softmax softmax;
    NO_UNROLL
    for (int first_key = 0; first_key < (!ONE_PASS ? key_end : 1); first_key += KEYS) {
        const char *keys = buffer(first_key);
        const float *biases = (const float *)(keys + KEYS * (KEY_PITCH + VALUE_PITCH));
        copy_async_wait<1>();
        __syncthreads();
        if (!ONE_PASS && first_key + KEYS < key_end)
            load_keys(p, head, buffer(first_key + KEYS), first_key + KEYS);
        else
            copy_async_commit(), copy_async_commit();

        const bool active = first_query < QUERY_COUNT &&
                            !(BIAS_KIND == KEY_BIAS && !ONE_PASS && can_skip(softmax, biases));
        Scores scores = {};
        if (active) {
            score(scores, queries + warp * 16 * BLOCKS_M * KEY_PITCH, shared_address(keys));
            mask(p, head, scores, (const char *)biases, first_query, first_key);
            softmax.absorb(scores);
            if (!ONE_PASS) softmax.rescale(result);
        }
        copy_async_wait<2>();
        __syncthreads();
        if (active) weigh(result, scores, shared_address(keys) + KEYS * KEY_PITCH);
    }
    copy_async_wait<0>();
    __syncthreads();
    store(p, head, result, softmax, first_query, dynamic_shared());
}
