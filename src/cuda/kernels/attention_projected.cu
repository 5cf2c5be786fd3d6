// Self-attention over short sequences on sm_90, together with the product that gives its q, k and
// v, which then never leave shared memory. An item is TILE_HEADS heads of SEQUENCES whole
// sequences, each padded to KEYS tokens. All warpgroups project it, and then share out its blocks
// of 64 queries.
#include "projection.cuh"

constexpr int QUERY_BLOCKS = ceil_div(KEYS, 64), WEIGHING_STEPS = ceil_div(KEYS, 16);
using Softmax = RunningSoftmax<false, BIAS_KIND != NO_BIAS, true>;

DEVICE void score(Scores &scores, u32 queries, u32 keys) {
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 2 * KEY_SIZE; k += 32) {
        const u32 offset = (k / WIDTH * PANEL_BYTES + k % WIDTH) / 16;
        wgmma((float(&)[KEYS / 2]) scores, describe<WIDTH>(queries) + offset,
              describe<WIDTH>(keys) + offset, k > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
}

DEVICE void weigh(Result &result, const Scores &scores, u32 values) {
    u32 weights[WEIGHING_STEPS][4] = {};
    UNROLL
    for (int i = 0; i < KEYS / 4; i++) {
        const float *pair = &scores[0][i / 2][i % 2 * 2];
        weights[i / 4][i % 4] = pack2<OPERAND>(pair[0], pair[1]);
    }
    pin(weights), pin(result);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < WEIGHING_STEPS; k++)
        wgmma((float(&)[VALUE_SIZE / 2]) result, weights[k],
              describe<WIDTH>(values, 8 * WIDTH, PANEL_BYTES) + k * WIDTH);
    wgmma_commit();
    wgmma_wait<0>();
    pin(result);
}

// Through the warp's own queries, so that each thread ends with 8 neighbours to store.
DEVICE void store(const Params &p, const Head &head, const Result &result, const Softmax &softmax,
                  int first_query, u32 rows) {
    const u32 lane = threadIdx.x % 32;
    const float factors[] = {reciprocal_of(softmax.row_total(0)),
                             reciprocal_of(softmax.row_total(1))};
    UNROLL
    for (int step = 0; step < VALUE_STEPS; step++) {
        u32 words[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            const float *pair = &result[0][2 * step + i / 2][i % 2 * 2], factor = factors[i % 2];
            words[i] = pack2<OPERAND>(pair[0] * factor, pair[1] * factor);
            if (ZERO_NAN_ROWS && factor == 0) words[i] = 0;
        }
        store_matrices(place_of(rows, lane % 16, 16 * step, lane / 16), words);
    }
    __syncwarp();
    UNROLL
    for (int pass = 0; pass < VALUE_STEPS; pass++) {
        const u32 row = (32 * pass + lane) / (2 * VALUE_STEPS);
        const u32 column = (32 * pass + lane) % (2 * VALUE_STEPS) * 8;
        const uint4 bits = load_shared16(place_of(rows, row, column, 0));
        const Packed<OPERAND, 8> packed = {{bits.x, bits.y, bits.z, bits.w}};
        float run[8];
        UNROLL
        for (int i = 0; i < 8; i++) run[i] = packed.element(i);
        if (QUERY_COUNT == KEYS || first_query + row < QUERY_COUNT)
            write_result(p, head.batch, head.head, first_query + row, column, run);
    }
}

DEVICE void attend(const Params &p, const Item &item, const Vectors &vectors, int warp) {
    NO_UNROLL
    for (u32 unit = warp / 4; unit < SEQUENCES * TILE_HEADS * QUERY_BLOCKS; unit += GROUPS) {
        const u32 number = unit / QUERY_BLOCKS, sequence = number / TILE_HEADS;
        const Head head = {item.batch + (int)sequence, item.head + (int)(number % TILE_HEADS),
                           (int)(unit % QUERY_BLOCKS * 64)};
        if (head.batch >= BATCHES || head.first_query >= QUERY_COUNT) continue;
        const u32 q = shared_address(shared().heads) + number % TILE_HEADS * HEAD_BYTES +
                      sequence * KEYS * WIDTH;
        const int first_query = head.first_query + warp % 4 * 16;
        const bool is_active = (QUERY_COUNT == KEYS && KEYS % 64 == 0) || first_query < QUERY_COUNT;
        Softmax softmax;
        Scores scores = {};
        score(scores, q + head.first_query * WIDTH, q + TILE_HEADS * HEAD_BYTES);
        if (is_active) {
            mask(p, head, scores, (const char *)(vectors.biases + number * KEYS), first_query, 0);
            softmax.absorb(scores);
        }
        Result result = {};
        weigh(result, scores, q + 2 * TILE_HEADS * HEAD_BYTES);
        if (is_active) store(p, head, result, softmax, first_query, q + first_query * WIDTH);
    }
}

// Undefined sums would keep their registers all through the loop over items.
DEVICE void clear(Sums &sums) {
    UNROLL
    for (int i = 0; i < SUM_COUNT; i++) sums[i] = 0;
    pin(sums);
}

// With HEAD_START, the second warpgroup makes so many steps of the next item's projection before it
// attends, so that each one's softmax runs under the other's products.
DEVICE void consume(const Params &p, int warp) {
    Projector projector{warp};
    Ring<VECTOR_STAGES> slot, last_slot;
    Sums sums = {};
    int done = 0;
    grid_wait();
    for (u32 index = first_item(); index < ITEM_COUNT; index += item_stride()) {
        if (!HEAD_START) clear(sums);
        projector.multiply(sums, done, STEPS);
        // The others must have done with the last item's heads.
        if (VECTOR_STAGES > 1 && index != first_item())
            barrier_wait(shared().of_vectors.empty(last_slot), last_slot.phase);
        shared().of_vectors.wait_until_full(slot);
        const Vectors &vectors = shared().vectors[slot.stage];
        projector.keep(p, sums, vectors);
        fence_async_proxy();
        sync_threads<32 * WARPS>(1);
        done = warp >= 4 && index + item_stride() < ITEM_COUNT ? HEAD_START : 0;
        if (HEAD_START) clear(sums);
        if (done) projector.multiply(sums, 0, HEAD_START);
        attend(p, find_item(p, index), vectors, warp);
        last_slot = slot;
        shared().of_vectors.release(slot);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    kernel(const __grid_constant__ Params p) {
    static_assert(sizeof(Shared) <= SHARED_BYTES, "the host and the kernel disagree");
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == 0) {
        shared().of_steps.init(2, WARPS * CLUSTER);
        shared().of_vectors.init(STAGERS);
        barrier_init_fence();
    }
    if (warp == WARPS && elect_one()) prefetch_map(WEIGHT_MAP), prefetch_map(INPUT_MAP);
    __syncthreads();
    if (PAIRED) cluster_arrive(), cluster_wait();
    if (warp < WARPS) {
        grow_registers<GROUPS == 2 ? 232 : 160>();
        consume(p, warp);
    } else {
        shrink_registers<GROUPS == 2 ? 40 : 32>();
        if (warp == WARPS && elect_one()) stream_tokens(p);
        if (warp == WARPS + 1 && elect_one()) stream_weights(p);
        if (warp >= WARPS + 2) stage_vectors(p);
    }
    // A peer may still signal this block's barriers.
    if (PAIRED) cluster_arrive(), cluster_wait();
}
