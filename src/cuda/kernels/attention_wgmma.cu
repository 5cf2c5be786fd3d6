// Fused attention on sm_90. A block works through items of QUERIES queries of one head. Its last
// warp fetches ahead by TMA, even into the next item, and each warpgroup takes 64 of the queries.
#include "attention.cuh"

// A row wider than the swizzle is held as panels.
constexpr int KEY_PANELS = (KEY_STEPS * 32 + KEY_WIDTH - 1) / KEY_WIDTH;
constexpr int VALUE_PANELS = VALUE_STEPS * 32 / VALUE_WIDTH;
constexpr int QUERY_BYTES = KEY_PANELS * QUERIES * KEY_WIDTH,
              KEY_BYTES = KEY_PANELS * KEYS * KEY_WIDTH;
constexpr int VALUE_BYTES = VALUE_PANELS * KEYS * VALUE_WIDTH, STAGES = 2;

struct Shared {
    char queries[STAGES][QUERY_BYTES], keys[STAGES][KEY_BYTES], values[STAGES][VALUE_BYTES];
    char staging[WARPS * 16 * RESULT_PITCH * 4];
    float biases[STAGES][KEYS];
    u64 queries_full[STAGES], queries_empty[STAGES], keys_full[STAGES], values_full[STAGES],
        empty[STAGES];
    int is_padding[STAGES];
};

// Whether a block of keys may be left out: padding adds nothing once a live key has been met.
DEVICE bool stage_biases(const Params &p, const Head &head, float *to, int first_key,
                         bool &met_live_key) {
    float top = -INFINITY;
    bool is_padding = true;
    UNROLL
    for (int pass = 0; pass < (KEYS + 31) / 32; pass++) {
        const int i = 32 * pass + threadIdx.x % 32;
        const float bias =
            i < KEYS && first_key + i < KEY_COUNT ? head.bias(p, 0, first_key + i) : -INFINITY;
        if (i < KEYS) to[i] = bias;
        top = fmaxf(top, bias), is_padding &= bias < -1e30f;
    }
    if (ONE_PASS || CAUSAL) return false;
    is_padding = __all_sync(ALL_LANES, is_padding) && met_live_key;
    met_live_key |= __any_sync(ALL_LANES, top > -1e20f);
    return is_padding;
}

template <int PANELS, int TILE_ROWS, int WIDTH>
DEVICE void load_panels(char *to, const TensorMap *map, u64 *full, int row, int head, int batch) {
    barrier_arrive_expecting(shared_address(full), PANELS * TILE_ROWS * WIDTH);
    UNROLL
    for (int i = 0; i < PANELS; i++)
        tma_load(shared_address(to) + i * TILE_ROWS * WIDTH, map, shared_address(full),
                 i * WIDTH / 2, row, head, batch);
}

DEVICE void produce(const Params &p, Shared &shared) {
    constexpr bool MAY_SKIP = BIAS_KIND == KEY_BIAS && !ONE_PASS;
    Ring<STAGES> items, ring;
    for (u32 item = blockIdx.x; item < ITEMS; item += gridDim.x, items.advance()) {
        const Head head = find_head(p, item);
        const int key_head = head.head / HEADS_PER_KEY;
        barrier_wait(shared_address(&shared.queries_empty[items.stage]), items.phase ^ 1);
        if (elect_one())
            load_panels<KEY_PANELS, QUERIES, KEY_WIDTH>(shared.queries[items.stage], Q_MAP,
                                                        &shared.queries_full[items.stage],
                                                        head.first_query, head.head, head.batch);
        bool met_live_key = false;
        int first = 0;
        do {
            const u32 s = ring.stage;
            bool is_padding = false;
            barrier_wait(shared_address(&shared.empty[s]), ring.phase ^ 1);
            if (MAY_SKIP) is_padding = stage_biases(p, head, shared.biases[s], first, met_live_key);
            if (elect_one()) {
                shared.is_padding[s] = is_padding;
                if (is_padding) {
                    barrier_arrive(shared_address(&shared.keys_full[s]));
                    barrier_arrive(shared_address(&shared.values_full[s]));
                } else {
                    load_panels<KEY_PANELS, KEYS, KEY_WIDTH>(
                        shared.keys[s], K_MAP, &shared.keys_full[s], first, key_head, head.batch);
                    load_panels<VALUE_PANELS, KEYS, VALUE_WIDTH>(shared.values[s], V_MAP,
                                                                 &shared.values_full[s], first,
                                                                 key_head, head.batch);
                }
            }
            if (BIAS_KIND == KEY_BIAS) {
                if (!MAY_SKIP) stage_biases(p, head, shared.biases[s], first, met_live_key);
                barrier_arrive(shared_address(&shared.keys_full[s]));
            }
            ring.advance();
        } while (!ONE_PASS && (first += KEYS) < head.key_end(p));
    }
}

template <class T, int COUNT> DEVICE void finish_products(T (&sums)[COUNT]) {
    wgmma_commit();
    wgmma_wait<0>();
    UNROLL
    for (int i = 0; i < COUNT; i++) pin(sums[i]);
}

DEVICE void score(Scores &scores, u32 queries, u32 keys) {
    auto &sums = (float(&)[KEYS / 2]) scores;
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 32 * KEY_STEPS; k += 32)
        wgmma(sums,
              describe<KEY_WIDTH>(queries) +
                  (k / KEY_WIDTH * QUERIES * KEY_WIDTH + k % KEY_WIDTH) / 16,
              describe<KEY_WIDTH>(keys) + (k / KEY_WIDTH * KEYS * KEY_WIDTH + k % KEY_WIDTH) / 16,
              k > 0);
    finish_products(sums);
}

DEVICE void weigh(Result &result, const Scores &weights, u32 values) {
    auto &sums = (float(&)[8 * VALUE_STEPS]) result;
    u32 a[KEYS / 16][4];
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) pack_weights(a[k], weights[0], k);
    UNROLL
    for (int i = 0; i < KEYS / 4; i++) pin(a[i / 4][i % 4]);
    UNROLL
    for (int i = 0; i < 8 * VALUE_STEPS; i++) pin(sums[i]);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) {
        UNROLL
        for (int panel = 0; panel < VALUE_PANELS; panel++)
            wgmma((float(&)[VALUE_WIDTH / 4]) sums[panel * VALUE_WIDTH / 4], a[k],
                  describe<VALUE_WIDTH>(values) + (panel * KEYS + 16 * k) * VALUE_WIDTH / 16);
    }
    finish_products(sums);
}

DEVICE void consume(const Params &p, Shared &shared, int warp) {
    const bool signals = threadIdx.x % 32 == 0;
    Ring<STAGES> items, ring;
    for (u32 item = blockIdx.x; item < ITEMS; item += gridDim.x, items.advance()) {
        const Head head = find_head(p, item);
        const int first_query = head.first_query + 16 * warp;
        Result result = {};
        Softmax softmax;
        barrier_wait(shared_address(&shared.queries_full[items.stage]), items.phase);
        int first = 0;
        NO_UNROLL
        do {
            const u32 s = ring.stage;
            barrier_wait(shared_address(&shared.keys_full[s]), ring.phase);
            if (BIAS_KIND != KEY_BIAS || ONE_PASS || !shared.is_padding[s]) {
                Scores scores;
                score(scores,
                      shared_address(shared.queries[items.stage]) + warp / 4 * 64 * KEY_WIDTH,
                      shared_address(shared.keys[s]));
                if (first_query < QUERY_COUNT) {
                    mask(p, head, scores, shared.biases[s], first_query, first);
                    softmax.absorb(scores, result);
                }
                barrier_wait(shared_address(&shared.values_full[s]), ring.phase);
                weigh(result, scores, shared_address(shared.values[s]));
            }
            __syncwarp();
            if (signals) barrier_arrive(shared_address(&shared.empty[s]));
            ring.advance();
        } while (!ONE_PASS && (first += KEYS) < head.key_end(p));
        if (signals) barrier_arrive(shared_address(&shared.queries_empty[items.stage]));
        if (first_query < QUERY_COUNT) store(p, head, result, softmax, first_query, shared.staging);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    Shared &shared = *(Shared *)dynamic_shared();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), s = threadIdx.x;
    if (s < STAGES) {
        barrier_init(shared_address(&shared.queries_full[s]), 1);
        barrier_init(shared_address(&shared.queries_empty[s]), WARPS);
        barrier_init(shared_address(&shared.keys_full[s]), BIAS_KIND == KEY_BIAS ? 33 : 1);
        barrier_init(shared_address(&shared.values_full[s]), 1);
        barrier_init(shared_address(&shared.empty[s]), WARPS);
        barrier_init_fence();
    }
    if (warp == WARPS && elect_one()) prefetch_map(Q_MAP), prefetch_map(K_MAP), prefetch_map(V_MAP);
    __syncthreads();
    grid_wait();
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    if (warp == WARPS)
        produce(p, shared);
    else
        consume(p, shared, warp);
}
