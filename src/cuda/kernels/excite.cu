// The two layers between a squeeze-and-excite block's means and its gate. Each block of an image's
// CLUSTER has a slice of the channels: it gives their share of every hidden sum, and then as many
// of the results. The weights are in registers before the kernel ahead has finished.
#include "combine.cuh"
#include "product.cuh"

constexpr int SLICE = CHANNELS / CLUSTER, RESULTS = ceil_div(FILTERS, CLUSTER);
constexpr int HIDDEN_PITCH = ceil_div(HIDDEN, 8) * 8;

// ROWS by DEPTH weights, of which TEAM neighbouring threads share each row.
template <int ROWS, int DEPTH, int TEAM> struct Layer {
    static constexpr int TEAMS = BLOCK / TEAM, PASSES = ceil_div(ROWS, TEAMS);
    static constexpr int RUNS = ceil_div(DEPTH, 8 * TEAM);
    Packed<OPERAND, 8> weights[PASSES][RUNS];

    static DEVICE int row(int pass) { return pass * TEAMS + threadIdx.x / TEAM; }
    static DEVICE int column(int run) { return (run * TEAM + threadIdx.x % TEAM) * 8; }
    static DEVICE bool leads(int pass) { return threadIdx.x % TEAM == 0 && row(pass) < ROWS; }

    DEVICE void load(const OPERAND *from, int pitch, int rows) {
        UNROLL
        for (int pass = 0; pass < PASSES; pass++) UNROLL
        for (int run = 0; run < RUNS; run++) {
            weights[pass][run] = {};
            if (row(pass) < rows && column(run) < DEPTH)
                weights[pass][run].template load<true>(from + row(pass) * pitch + column(run));
        }
    }

    DEVICE float multiply(int pass, const float *x) const {
        float sums[2] = {};
        UNROLL
        for (int run = 0; run < RUNS; run++) UNROLL
        for (int half = 0; half < 2; half++) {
            float v[4] = {};
            if (column(run) < DEPTH) load_lanes<4>(x + column(run) + 4 * half, v);
            UNROLL
            for (int i = 0; i < 4; i++)
                sums[half] = fmaf(v[i], weights[pass][run].element(4 * half + i), sums[half]);
        }
        float sum = sums[0] + sums[1];
        UNROLL
        for (int step = 1; step < TEAM; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        return sum;
    }
};

using First = Layer<HIDDEN, SLICE, FIRST_TEAM>;
using Second = Layer<RESULTS, HIDDEN_PITCH, SECOND_TEAM>;

struct Constants {
    First first;
    Second second;
    activate_operands of_hidden;
    write_operands of_results[Second::PASSES];
};

// Adds up the PARTS rows of sums that a depthwise convolution has left, in a fixed order.
DEVICE void find_means(const Params &p, int image, int first_channel, float *means) {
    constexpr int QUADS = SLICE / 4, DEPTH = BLOCK / QUADS < PARTS ? BLOCK / QUADS : PARTS;
    __shared__ __align__(16) float of_thread[DEPTH > 1 ? DEPTH * SLICE : 1];
    if (threadIdx.x < DEPTH * QUADS) {
        const int channel = first_channel + threadIdx.x % QUADS * 4;
        float total[4] = {};
#ifdef SUMS
#pragma unroll 8
        for (int i = 0; i < ceil_div(PARTS, DEPTH); i++) {
            const int part = i * DEPTH + threadIdx.x / QUADS;
            float v[4] = {};
            if (part < PARTS)
                load_lanes<4>(SUMS + ((i64)image * PARTS + part) * CHANNELS + channel, v);
            UNROLL
            for (int l = 0; l < 4; l++) total[l] = fmaf(v[l], 1.0f / PIXELS, total[l]);
        }
#else
        read(p, image, channel, total);
#endif
        store_lanes<4>((DEPTH > 1 ? of_thread : means) + threadIdx.x * 4, total);
    }
    __syncthreads();
    if constexpr (DEPTH > 1) {
        for (int channel = threadIdx.x; channel < SLICE; channel += BLOCK) {
            float total = 0;
            UNROLL
            for (int i = 0; i < DEPTH; i++) total += of_thread[i * SLICE + channel];
            means[channel] = total;
        }
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    __shared__ __align__(16) float means[SLICE];
    __shared__ __align__(16) float hidden[HIDDEN_PITCH];
    __shared__ float shares[CLUSTER][HIDDEN];
    const int image = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER;
    const int first_result = rank * RESULTS, results = min(RESULTS, FILTERS - first_result);
    Constants own;
    own.first.load(FIRST_WEIGHTS + rank * SLICE, CHANNELS, HIDDEN);
    own.second.load(SECOND_WEIGHTS + first_result * HIDDEN_PITCH, HIDDEN_PITCH, results);
    activate_load(p, image, min((int)threadIdx.x, HIDDEN - 1), own.of_hidden);
    UNROLL
    for (int pass = 0; pass < Second::PASSES; pass++)
        write_load(p, image, min(first_result + Second::row(pass), FILTERS - 1),
                   own.of_results[pass]);
#if CLUSTER > 1
    sync_cluster(); // a peer's shared memory exists only once it runs
#endif
    grid_wait_after(own);
    grid_release();
    if (threadIdx.x == BLOCK - 1) prefetch_share(UPCOMING_WEIGHTS);

    find_means(p, image, rank * SLICE, means);
    UNROLL
    for (int pass = 0; pass < First::PASSES; pass++) {
        const float share = own.first.multiply(pass, means);
        if (!First::leads(pass)) continue;
#if CLUSTER > 1
        UNROLL
        for (int peer = 0; peer < CLUSTER; peer++)
            *in_peer(&shares[rank][First::row(pass)], peer) = share;
#else
        shares[0][First::row(pass)] = share;
#endif
    }
#if CLUSTER > 1
    sync_cluster();
#else
    __syncthreads();
#endif
    if (threadIdx.x < HIDDEN_PITCH) {
        float sum[1] = {};
        if (threadIdx.x < HIDDEN) {
            UNROLL
            for (int peer = 0; peer < CLUSTER; peer++) sum[0] += shares[peer][threadIdx.x];
            activate(p, image, threadIdx.x, sum, own.of_hidden);
        }
        hidden[threadIdx.x] = sum[0];
    }
    __syncthreads();
    UNROLL
    for (int pass = 0; pass < Second::PASSES; pass++) {
        float sum[] = {own.second.multiply(pass, hidden)};
        if (Second::leads(pass) && Second::row(pass) < results)
            write(p, image, first_result + Second::row(pass), sum, own.of_results[pass]);
    }
}
