// Long attention on sm_90. One warp fetches ahead by TMA, even into the next item. Each warpgroup
// takes 64 queries. They start their products in turn, so that one's softmax runs under the others'
// products. With OVERLAPS, it also runs under the warpgroup's own product for the block before.
//
// The including file says what an `Item` is:
//     rows, exists(), key_begin(), key_end()
//     load_queries(p, to, full)              by one thread, as is the next
//     load(p, is_value, first_key, to, full)
//     clear_values(tile, first_key)          by a warpgroup; true if it wrote
//     mask(p, scores, first_row, first_key)
//     end_row(p, row, peak, total)           gives the factor for scaled(sum, factor)
//     write(p, row, column, run)             of four elements
#pragma once
#include "attention_products.cuh"
#include "lazy_softmax.cuh"

struct Shared {
    char queries[QUERY_STAGES][QUERY_BYTES], keys[STAGES][KEY_BYTES], values[STAGES][VALUE_BYTES];
    Item items[QUERY_STAGES];
    Barriers<QUERY_STAGES> of_queries;
    Barriers<STAGES> of_keys, of_values;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the family must size shared memory as it is here");

DEVICE int first_block_of(const Item &item) { return (u32)item.key_begin() / KEYS * KEYS; }

// Tiles are asked for in the order in which their places come free.
template <class Next> DEVICE void produce(const Params &p, Shared &shared, Next next) {
    Rings at;
    for (u32 round = 0;; round++) {
        const Item item = next(round);
        const auto load = [&](bool is_value, int first) {
            const auto &barriers = is_value ? shared.of_values : shared.of_keys;
            Ring<STAGES> &ring = is_value ? at.values : at.keys;
            barriers.wait_until_empty(ring);
            if (elect_one()) {
                barrier_arrive_expecting(barriers.full(ring), is_value ? VALUE_BYTES : KEY_BYTES);
                item.load(p, is_value, first,
                          is_value ? shared.values[ring.stage] : shared.keys[ring.stage],
                          barriers.full(ring));
            }
            ring.advance();
        };
        if (item.exists()) load(false, first_block_of(item));
        shared.of_queries.wait_until_empty(at.queries);
        if (elect_one()) {
            const u32 full = shared.of_queries.full(at.queries);
            shared.items[at.queries.stage] = item;
            barrier_arrive_expecting(full, item.exists() ? QUERY_BYTES : 0);
            if (item.exists()) item.load_queries(p, shared.queries[at.queries.stage], full);
        }
        if (!item.exists()) return;
        at.queries.advance();
        NO_UNROLL
        for (int first = first_block_of(item); first < item.key_end(); first += KEYS) {
            if (first + KEYS < item.key_end()) load(false, first + KEYS);
            load(true, first);
        }
    }
}

struct Consumer {
    using Softmax = LazySoftmax;
    static constexpr int FIRST_TURN = 1 + GROUPS; // among the named barriers

    Shared &shared;
    const int warp;
    Rings at;

    DEVICE void take_turn() const { sync_threads<256>(FIRST_TURN + warp / 4); }
    DEVICE void pass_turn() const { arrive_at_barrier<256>(FIRST_TURN + (warp / 4 + 1) % GROUPS); }

    DEVICE void start_scoring(Scores &scores) const {
        ::start_scoring(scores, queries_at(shared, at, warp / 4), keys_at(shared, at));
    }
    DEVICE void start_weighing(Result &result, Weights &weights) const {
        ::start_weighing(result, weights, values_at(shared, at));
    }
    DEVICE void wait_for_values(const Item &item, int first_key) const {
        shared.of_values.wait_until_full(at.values);
        if (item.clear_values(shared.values[at.values.stage], first_key))
            fence_async_proxy(), sync_warpgroup(warp / 4);
    }
    DEVICE void finish_weighing(Result &result) {
        wgmma_wait<0>();
        pin(result);
        shared.of_values.release(at.values);
    }

    // Without the branch, ptxas would move the wait for the values' product above the softmax.
    DEVICE void absorb(const Params &p, const Item &item, Scores &scores, Softmax &softmax,
                       int first_key, bool is_last) {
        pin(scores);
        shared.of_keys.release(at.keys);
        if (is_last) barrier_arrive(shared.of_queries.empty(at.queries)), at.queries.advance();
        item.mask(p, scores, 16 * warp, first_key);
        softmax.follow(scores);
        if (!OVERLAPS || 16 * warp < item.rows) softmax.weigh(scores);
    }

    // Neighbouring lanes swap pairs, so that a row's four store 32 bytes together.
    DEVICE void store(const Params &p, const Item &item, const Result &result,
                      const Softmax &softmax) const {
        const u32 lane = threadIdx.x % 32;
        const bool is_odd = lane % 2;
        UNROLL
        for (int r = 0; r < 2; r++) {
            const int row = 16 * warp + 8 * r + lane / 4;
            const float factor = item.end_row(p, row, softmax.peak[r], softmax.row_total(r));
            UNROLL
            for (int n = 0; n < VALUE_STEPS; n++) {
                float run[4];
                UNROLL
                for (int i = 0; i < 2; i++) {
                    const float first = item.scaled(result[0][2 * n][2 * r + i], factor),
                                second = item.scaled(
                                    result[0][min(2 * n + 1, RESULT_COLUMNS / 8 - 1)][2 * r + i],
                                    factor);
                    const float got = __shfl_xor_sync(ALL_LANES, is_odd ? first : second, 1);
                    run[i] = is_odd ? got : first, run[2 + i] = is_odd ? second : got;
                }
                const int column = 16 * n + lane % 2 * 8 + lane % 4 / 2 * 4;
                if (row < item.rows && column < VALUE_SIZE) item.write(p, row, column, run);
            }
        }
    }

    DEVICE void attend(const Params &p, const Item &item) {
        const int end = __shfl_sync(ALL_LANES, item.key_end(), 0);
        int first = __shfl_sync(ALL_LANES, first_block_of(item), 0);
        Softmax softmax;
        Weights weights;
        {
            Scores scores;
            declare(scores);
            shared.of_keys.wait_until_full(at.keys);
            start_scoring(scores);
            wgmma_wait<0>();
            absorb(p, item, scores, softmax, first, first + KEYS >= end);
            pack(weights, scores);
        }
        Result result = {};
        pin(result);
        NO_UNROLL
        for (; first + KEYS < end; first += KEYS) {
            Scores scores;
            declare(scores);
            shared.of_keys.wait_until_full(at.keys);
            wait_for_values(item, first);
            take_turn();
            if (!OVERLAPS) start_weighing(result, weights), finish_weighing(result);
            start_scoring(scores);
            if (OVERLAPS) start_weighing(result, weights);
            pass_turn();
            wgmma_wait<OVERLAPS>();
            absorb(p, item, scores, softmax, first + KEYS, first + 2 * KEYS >= end);
            if (OVERLAPS) finish_weighing(result);
            pack(weights, scores);
            softmax.rescale(result);
            pin(result);
        }
        wait_for_values(item, first);
        start_weighing(result, weights);
        finish_weighing(result);
        store(p, item, result, softmax);
    }

    DEVICE void run(const Params &p) {
        if (warp / 4 == GROUPS - 1) pass_turn();
        for (;;) {
            shared.of_queries.wait_until_full(at.queries);
            const Item item = shared.items[at.queries.stage];
            if (!__any_sync(ALL_LANES, item.exists())) break;
            attend(p, item);
        }
        if (warp < 4) take_turn();
    }
};

// `next(round)` gives the block's items in turn, to a whole warp. Nothing on the consumers' way may
// diverge in a loop, or ptxas keeps their descriptors out of the uniform registers.
template <class Next> DEVICE void run_relay(const Params &p, Next next) {
    Shared &shared = *(Shared *)dynamic_shared();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == 0) {
        // Every thread reads an item, so every thread gives it back.
        shared.of_queries.init(1, 32 * WARPS), shared.of_keys.init(1), shared.of_values.init(1);
        barrier_init_fence();
    }
    if (warp == WARPS && elect_one()) prefetch_map(Q_MAP), prefetch_map(K_MAP), prefetch_map(V_MAP);
    __syncthreads();
    grid_wait();
    grid_release();
    if (warp < WARPS) {
        grow_registers<GROUPS == 2 ? 232 : GROUPS == 3 ? 160 : 112>();
        Consumer{shared, warp}.run(p);
    } else {
        shrink_registers<GROUPS == 2 ? 40 : 32>();
        if (warp == WARPS) produce(p, shared, next);
        if (threadIdx.x == 32 * WARPS + 32) prefetch_share(UPCOMING_WEIGHTS);
    }
}
