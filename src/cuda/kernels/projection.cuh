// The first half of attention_projected.cu: from an item's tokens to its heads in shared memory.
// Each warpgroup takes 64 tokens by all the filters. Or, TRANSPOSED, it takes the 64 filters of one
// of q, k and v by all the tokens, which then need only come in eights.
#pragma once
#include "attention.cuh"
#include "attention_rings.cuh"

constexpr int GROUPS = WARPS / 4, CLUSTER = PAIRED ? 2 : 1, STAGERS = 64;
constexpr int TOKENS = SEQUENCES * KEYS, TILE_FILTERS = 3 * TILE_HEADS * KEY_SIZE;
constexpr int STEP_BYTES = 128;
// Heads lie as panels of WIDTH bytes for each token: those of q, then of k, then of v.
constexpr int WIDTH = KEY_SIZE % 64 == 0 ? 128 : KEY_SIZE % 32 == 0 ? 64 : 32;
constexpr int PANEL_BYTES = ceil_div(TOKENS, 16) * 16 * WIDTH;
constexpr int HEAD_BYTES = 2 * KEY_SIZE / WIDTH * PANEL_BYTES;
constexpr int SUM_COUNT = (TRANSPOSED ? TOKENS : TILE_FILTERS) / 2;

using Sums = SUM[SUM_COUNT];

struct alignas(16) Vectors {
    float columns[COLUMN_VECTORS * TILE_FILTERS + 2], scales[STATISTIC_RUNS ? TOKENS : 2];
    float biases[BIAS_KIND == KEY_BIAS ? TILE_HEADS * TOKENS : 2];
};

struct Shared {
    char tokens[STAGES][(TRANSPOSED ? TOKENS : 16 * WARPS) * STEP_BYTES];
    char weights[STAGES][TILE_FILTERS * STEP_BYTES];
    char heads[3 * TILE_HEADS * HEAD_BYTES];
    Vectors vectors[VECTOR_STAGES];
    Barriers<STAGES> of_steps;
    Barriers<VECTOR_STAGES> of_vectors;
};

DEVICE Shared &shared() { return *(Shared *)dynamic_shared(); }

// Of 8 elements of a token: those `eights` eights on from `column`, in the same panel.
DEVICE u32 place_of(u32 first_row, u32 row, u32 column, u32 eights) {
    return swizzle<WIDTH>(first_row + row * WIDTH + 2 * column % WIDTH + 16 * eights) +
           2 * column / WIDTH * PANEL_BYTES;
}

// The blocks of a pair take the same heads of different sequences, and share their weights.
struct Item {
    int batch, head;

    DEVICE int filter(const Params &p, u32 column) const {
        const u32 part = column / (TILE_HEADS * KEY_SIZE),
                  own = head + column / KEY_SIZE % TILE_HEADS;
        return (part == 0   ? Q_FILTER
                : part == 1 ? K_FILTER
                            : V_FILTER) +
               own * HEAD_PITCH + column % KEY_SIZE;
    }
};

DEVICE u32 first_item() { return blockIdx.x / CLUSTER; }
DEVICE u32 item_stride() { return gridDim.x / CLUSTER; }

DEVICE Item find_item(const Params &p, u32 index) {
    constexpr u32 ACROSS = HEADS / TILE_HEADS;
    if (BACKWARDS) index = ITEM_COUNT - 1 - index;
    return {(int)(index / ACROSS * CLUSTER + blockIdx.x % CLUSTER) * SEQUENCES,
            (int)(index % ACROSS) * TILE_HEADS};
}

template <class Load> DEVICE void fill_ring(const Params &p, u32 bytes, Load load) {
    Ring<STAGES> ring;
    for (u32 index = first_item(); index < ITEM_COUNT; index += item_stride()) {
        const Item item = find_item(p, index);
        NO_UNROLL
        for (int step = 0; step < STEPS; step++, ring.advance()) {
            shared().of_steps.wait_until_empty(ring);
            barrier_arrive_expecting(shared().of_steps.full(ring), bytes);
            load(item, ring.stage, shared().of_steps.full(ring), step * STEP_CHANNELS);
        }
    }
}

// TMA gives zeros for the padding.
DEVICE void stream_tokens(const Params &p) {
    grid_wait();
    fill_ring(p, TOKENS * STEP_BYTES, [&](const Item &item, u32 stage, u32 full, int channel) {
        tma_load(shared_address(shared().tokens[stage]), INPUT_MAP, full, channel, 0, item.batch);
    });
}

// Weights are constant, so this warp never waits for the previous kernel.
DEVICE void stream_weights(const Params &p) {
    fill_ring(p, TILE_FILTERS * STEP_BYTES,
              [&](const Item &item, u32 stage, u32 full, int channel) {
                  const u32 share = blockIdx.x % CLUSTER * (KEY_SIZE / 2);
                  UNROLL
                  for (int column = 0; column < TILE_FILTERS; column += KEY_SIZE) {
                      const u32 to =
                          shared_address(shared().weights[stage]) + (column + share) * STEP_BYTES;
                      const int filter = item.filter(p, column) + share;
                      if (PAIRED)
                          tma_load_multicast(to, WEIGHT_MAP, full, channel, filter, 3);
                      else
                          tma_load(to, WEIGHT_MAP, full, channel, filter);
                  }
              });
}

DEVICE float scale_of(const Params &p, int batch, int token) {
#if STATISTIC_RUNS
    if (batch >= BATCHES || token >= KEY_COUNT) return 0;
    const f32 *from = STATISTICS + (batch * BATCH_ROWS + token * TOKEN_ROWS) * STATISTIC_ROW_STRIDE;
    float sum = 0, squares = 0;
#pragma unroll 8
    for (int run = 0; run < STATISTIC_RUNS; run++) {
        const float2 part = *(const float2 *)(from + run * STATISTIC_RUN_STRIDE);
        sum += part.x, squares += fabsf(part.y);
    }
    return norm_scale(STATISTIC_CENTERED ? sum * STATISTIC_SHARE : 0, squares * STATISTIC_SHARE,
                      STATISTIC_EPSILON);
#else
    return 0;
#endif
}

// Two warps fetch what an item needs after its projection, while that is under way.
DEVICE void stage_vectors(const Params &p) {
    const u32 own = threadIdx.x % STAGERS;
    grid_wait();
    grid_release();
    Ring<VECTOR_STAGES> slot;
    for (u32 index = first_item(); index < ITEM_COUNT; index += item_stride(), slot.advance()) {
        const Item item = find_item(p, index);
        Vectors &to = shared().vectors[slot.stage];
        shared().of_vectors.wait_until_empty(slot);
#pragma unroll 4
        for (u32 i = own; i < COLUMN_VECTORS * TILE_FILTERS; i += STAGERS)
            to.columns[i] =
                __ldg(COLUMNS + i / TILE_FILTERS * FILTERS + item.filter(p, i % TILE_FILTERS));
#pragma unroll 2
        for (u32 i = own; BIAS_KIND == KEY_BIAS && i < TILE_HEADS * TOKENS; i += STAGERS) {
            const Head head = {item.batch + (int)(i / KEYS / TILE_HEADS),
                               item.head + (int)(i / KEYS % TILE_HEADS)};
            to.biases[i] = head.batch < BATCHES && i % KEYS < KEY_COUNT
                               ? to_float(*head.bias(p, 0, i % KEYS))
                               : -INFINITY;
        }
        NO_UNROLL
        for (u32 i = own; STATISTIC_RUNS && i < TOKENS; i += STAGERS)
            to.scales[i] = scale_of(p, item.batch + i / KEYS, i % KEYS);
        barrier_arrive(shared().of_vectors.full(slot));
        if (own == 0 && index == first_item()) prefetch_share(UPCOMING_WEIGHTS);
    }
}

// One warp's part in the projection.
struct Projector {
    const int warp;
    Ring<STAGES> ring;

    static DEVICE void release(Ring<STAGES> at) {
        const u32 lane = threadIdx.x % 32, empty = shared().of_steps.empty(at);
        if (PAIRED && lane < 2) barrier_arrive_at_peer(peer_address(empty, lane));
        if (!PAIRED && lane == 0) barrier_arrive(empty);
    }

    DEVICE void multiply(Sums &sums, int first, int end) {
        Ring<STAGES> last;
        int step = first;
        NO_UNROLL
        do {
            const u32 tokens = shared_address(shared().tokens[ring.stage]);
            const u32 weights = shared_address(shared().weights[ring.stage]);
            const u64 a =
                describe<STEP_BYTES>((TRANSPOSED ? weights : tokens) + warp / 4 * 64 * STEP_BYTES);
            const u64 b = describe<STEP_BYTES>(TRANSPOSED ? tokens : weights);
            shared().of_steps.wait_until_full(ring);
            wgmma_fence();
            UNROLL
            for (int k = 0; k < STEP_BYTES / 16; k += 2)
                asm volatile(PROJECT_TEXT : PROJECT_SUMS(sums) : "l"(a + k), "l"(b + k), "r"(1));
            wgmma_commit();
            wgmma_wait<1>();
            if (step > first) release(last);
            last = ring;
            ring.advance();
        } while (++step < end);
        wgmma_wait<0>();
        pin(sums);
        release(last);
    }

    // The results of sums 2 `pair` and 2 `pair` + 1.
    DEVICE float2 finish(const Params &p, const Sums &sums, const Vectors &vectors,
                         int pair) const {
        const int down = 16 * warp + pair % 2 * 8 + threadIdx.x % 32 / 4;
        const int across = pair / 2 * 8 + threadIdx.x % 4 * 2;
        const auto read = [&](const float *vector, bool varies_across) {
            return varies_across ? *(const float2 *)&vector[across]
                                 : make_float2(vector[down], vector[down]);
        };
        const float2 scale = STATISTIC_RUNS ? read(vectors.scales, TRANSPOSED) : float2{};
        float columns[2][COLUMN_VECTORS + 1], unused;
        UNROLL
        for (int v = 0; v < COLUMN_VECTORS; v++) {
            const float2 both = read(vectors.columns + v * TILE_FILTERS, !TRANSPOSED);
            columns[0][v] = both.x, columns[1][v] = both.y;
        }
        return {apply_epilogue(p, sums[2 * pair], 0, columns[0], {0, scale.x}, 0, unused),
                apply_epilogue(p, sums[2 * pair + 1], 0, columns[1], {0, scale.y}, 0, unused)};
    }

    // Of 16 rows by 16 columns of sums.
    DEVICE void store_unit(int unit, const u32 (&words)[4]) const {
        const u32 lane = threadIdx.x % 32, heads = shared_address(shared().heads);
        if (TRANSPOSED)
            store_matrices_transposed(
                place_of(heads, lane / 16 * 8 + lane % 8, 16 * warp, lane / 8 % 2) +
                    16 * unit * WIDTH,
                words);
        else
            store_matrices(place_of(heads, 16 * warp + lane % 16, 16 * unit, lane / 16), words);
    }

    // A few units at a time, since the compiler moves no read of a vector above a store.
    DEVICE void keep(const Params &p, const Sums &sums, const Vectors &vectors) const {
        constexpr int UNITS = ceil_div(SUM_COUNT, 8), TOGETHER = 4;
        if (!TRANSPOSED && TOKENS < 16 * WARPS && 16 * warp >= TOKENS) return;
        AllFinite finite[TOGETHER];
        UNROLL
        for (int first = 0; first < UNITS; first += TOGETHER) {
            u32 words[TOGETHER][4] = {};
            UNROLL
            for (int i = 0; i < 4 * TOGETHER; i++) {
                if (4 * first + i >= SUM_COUNT / 2) continue;
                const float2 results = finish(p, sums, vectors, 4 * first + i);
                words[i / 4][i % 4] = pack2<OPERAND>(results.x, results.y);
                if (RESULT_CHECK) finite[i % TOGETHER].see(words[i / 4][i % 4]);
            }
            UNROLL
            for (int i = 0; i < TOGETHER; i++)
                if (first + i < UNITS) store_unit(first + i, words[i]);
        }
        UNROLL
        for (int i = 1; i < TOGETHER; i++) finite[0].zeros |= finite[i].zeros;
        if (RESULT_CHECK && __builtin_expect(!finite[0].holds(), 0))
            check_overflow(p, sums, vectors);
    }

    // Tells an overflow from an infinity that came in.
    DEVICE void check_overflow(const Params &p, const Sums &sums, const Vectors &vectors) const {
        Peak peak;
        UNROLL
        for (int pair = 0; pair < SUM_COUNT / 2; pair++) {
            const float2 results = finish(p, sums, vectors, pair);
            peak.see<RESULT_CHECK | AMID_INFINITIES>(results.x);
            peak.see<RESULT_CHECK | AMID_INFINITIES>(results.y);
        }
        peak.check(RESULT_FAULT);
    }
};
