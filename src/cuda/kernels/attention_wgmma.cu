// Fused attention on sm_90. A block works through items of QUERIES queries of one head. Its last
// warp fetches ahead by TMA, even into the next item, and each warpgroup takes 64 of the queries.
#include "attention_store.cuh"

constexpr int STAGES = 2;
#include "attention_products.cuh"

constexpr int BIAS_PANELS = (KEYS * BIAS_ELEMENT_BYTES + BIAS_WIDTH - 1) / BIAS_WIDTH;
constexpr int TILE_BIAS_BYTES = BIAS_KIND == TILE_BIAS ? BIAS_PANELS * QUERIES * BIAS_WIDTH : 0;
// Without OVERLAP, warpgroups start their products in turn, so that one's softmax runs under the
// others' products.
constexpr bool TURNS = !OVERLAP && !ONE_PASS && GROUPS > 1;

// A tile of the bias follows its keys.
struct Shared {
    char queries[QUERY_STAGES][QUERY_BYTES], keys[STAGES][KEY_BYTES + TILE_BIAS_BYTES],
        values[STAGES][VALUE_BYTES];
    char staging[WARPS * 16 * RESULT_PITCH * 4];
    float biases[STAGES][KEYS];
    Barriers<QUERY_STAGES> of_queries;
    Barriers<STAGES> of_keys, of_values;
    u64 turns[GROUPS];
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
        const float bias = i < KEYS && first_key + i < KEY_COUNT
                               ? to_float(*head.bias(p, 0, first_key + i))
                               : -INFINITY;
        if (i < KEYS) to[i] = bias;
        top = fmaxf(top, bias), is_padding &= bias < -1e30f;
    }
    if (ONE_PASS || CAUSAL) return false;
    is_padding = __all_sync(ALL_LANES, is_padding) && met_live_key;
    met_live_key |= __any_sync(ALL_LANES, top > -1e20f);
    return is_padding;
}

DEVICE void load_keys(const Params &p, const Head &head, char *to, u32 full, int first) {
    barrier_arrive_expecting(full, KEY_BYTES + TILE_BIAS_BYTES);
    load_panels<KEY_PANELS, KEYS, KEY_WIDTH>(to, K_MAP, full, 0, first, head.head / HEADS_PER_KEY,
                                             head.batch);
#ifdef BIAS_MAP
    load_panels<BIAS_PANELS, QUERIES, BIAS_WIDTH, BIAS_ELEMENT_BYTES>(
        to + KEY_BYTES, BIAS_MAP, full, first, head.first_query, BIAS_BY_HEAD ? head.head : 0,
        BIAS_BY_BATCH ? head.batch : 0);
#endif
}

// Padding takes a place in the ring of keys, but none in that of values.
DEVICE void produce(const Params &p, Shared &shared) {
    constexpr bool MAY_SKIP = BIAS_KIND == KEY_BIAS && !ONE_PASS;
    Rings at;
    for (u32 round = 0, item = blockIdx.x; item < ITEMS; item = item_in(++round)) {
        const Head head = find_head(p, item);
        shared.of_queries.wait_until_empty(at.queries);
        if (elect_one()) {
            const u32 full = shared.of_queries.full(at.queries);
            barrier_arrive_expecting(full, QUERY_BYTES);
            load_panels<KEY_PANELS, QUERIES, KEY_WIDTH>(shared.queries[at.queries.stage], Q_MAP,
                                                        full, 0, head.first_query, head.head,
                                                        head.batch);
        }
        at.queries.advance();
        bool met_live_key = false;
        int first = 0;
        do {
            const u32 s = at.keys.stage, keys_full = shared.of_keys.full(at.keys);
            shared.of_keys.wait_until_empty(at.keys);
            at.keys.advance();
            const bool is_padding =
                MAY_SKIP && stage_biases(p, head, shared.biases[s], first, met_live_key);
            if (elect_one()) {
                if (MAY_SKIP) shared.is_padding[s] = is_padding;
                if (is_padding)
                    barrier_arrive(keys_full);
                else
                    load_keys(p, head, shared.keys[s], keys_full, first);
            }
            if (MAY_SKIP) barrier_arrive(keys_full);
            if (is_padding) continue;
            shared.of_values.wait_until_empty(at.values);
            if (elect_one()) {
                const u32 full = shared.of_values.full(at.values);
                barrier_arrive_expecting(full, VALUE_BYTES);
                load_panels<VALUE_PANELS, KEYS, VALUE_WIDTH>(shared.values[at.values.stage], V_MAP,
                                                             full, 0, first,
                                                             head.head / HEADS_PER_KEY, head.batch);
            }
            at.values.advance();
            if (BIAS_KIND == KEY_BIAS && !MAY_SKIP) {
                stage_biases(p, head, shared.biases[s], first, met_live_key);
                barrier_arrive(keys_full);
            }
        } while (!ONE_PASS && (first += KEYS) < head.key_end(p));
    }
}

// One warp's part in an item. With OVERLAP, a block's values are weighed during the softmax of the
// next block.
struct Consumer {
    Shared &shared;
    const int warp;
    Rings at;
    u32 turn;

    DEVICE void take_turn() {
        if (TURNS) barrier_wait(shared_address(&shared.turns[warp / 4]), turn), turn ^= 1;
    }
    DEVICE void pass_turn() const {
        if (TURNS && threadIdx.x % 32 == 0)
            barrier_arrive(shared_address(&shared.turns[(warp / 4 + 1) % GROUPS]));
    }

    DEVICE void start_scoring(Scores &scores) const {
        ::start_scoring(scores, queries_at(shared, at, warp / 4), keys_at(shared, at));
    }
    DEVICE void start_weighing(Result &result, Weights &weights) const {
        ::start_weighing(result, weights, values_at(shared, at));
    }

    DEVICE void finish_weighing(Result &result) {
        wgmma_wait<0>();
        pin(result);
        shared.of_values.release(at.values);
    }

    // The keys go back as early as their bias allows. Without the branch, ptxas would move the wait
    // for the values' product above the softmax.
    DEVICE void absorb(const Params &p, const Head &head, Scores &scores, Softmax &softmax,
                       int first_key, bool is_active) {
        constexpr bool IS_STAGED = BIAS_KIND == KEY_BIAS || BIAS_KIND == TILE_BIAS;
        const u32 s = at.keys.stage;
        pin(scores);
        if (!IS_STAGED) shared.of_keys.release(at.keys);
        if (is_active)
            mask(p, head, scores,
                 BIAS_KIND == TILE_BIAS ? shared.keys[s] + KEY_BYTES : (char *)shared.biases[s],
                 head.first_query + 16 * warp, first_key);
        if (IS_STAGED) shared.of_keys.release(at.keys);
        if (is_active) softmax.absorb(scores);
    }

    DEVICE void attend(const Params &p, const Head &head) {
        const bool is_active = head.first_query + 16 * warp < QUERY_COUNT;
        Softmax softmax;
        Scores scores;
        Weights weights;
        shared.of_queries.wait_until_full(at.queries);
        shared.of_keys.wait_until_full(at.keys);
        start_scoring(scores);
        wgmma_wait<0>();
        absorb(p, head, scores, softmax, 0, is_active);
        pack(weights, scores);
        Result result = {};
        pin(result);
        NO_UNROLL
        for (int first = KEYS; !ONE_PASS && first < head.key_end(p); first += KEYS) {
            shared.of_keys.wait_until_full(at.keys);
            if (BIAS_KIND == KEY_BIAS && shared.is_padding[at.keys.stage]) {
                shared.of_keys.release(at.keys);
                continue;
            }
            shared.of_values.wait_until_full(at.values);
            take_turn();
            if (!OVERLAP) start_weighing(result, weights), finish_weighing(result);
            Scores scores;
            start_scoring(scores);
            if (OVERLAP) start_weighing(result, weights);
            pass_turn();
            wgmma_wait<OVERLAP>();
            absorb(p, head, scores, softmax, first, is_active);
            if (OVERLAP) finish_weighing(result);
            softmax.rescale(result);
            pack(weights, scores);
            pin(result);
        }
        shared.of_queries.release(at.queries);
        shared.of_values.wait_until_full(at.values);
        start_weighing(result, weights);
        finish_weighing(result);
        if (is_active)
            store(p, head, result, softmax, head.first_query + 16 * warp, shared.staging);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    Shared &shared = *(Shared *)dynamic_shared();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == 0) {
        shared.of_queries.init(1);
        shared.of_keys.init(BIAS_KIND == KEY_BIAS ? 33 : 1);
        shared.of_values.init(1);
        if (TURNS && threadIdx.x < GROUPS)
            barrier_init(shared_address(&shared.turns[threadIdx.x]), 4);
        barrier_init_fence();
    }
    if (warp == WARPS && elect_one()) prefetch_map(Q_MAP), prefetch_map(K_MAP), prefetch_map(V_MAP);
    __syncthreads();
    grid_wait();
    grid_release();
    if (threadIdx.x == 0) prefetch_share(UPCOMING_WEIGHTS);
    if (warp < WARPS) {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        Consumer consumer{shared, warp, {}, warp < 4};
        for (u32 round = 0, item = blockIdx.x; item < ITEMS; item = item_in(++round))
            consumer.attend(p, find_head(p, item));
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == WARPS) produce(p, shared);
    }
}
