// Matmul and convolution on sm_90: result[ROWS, FILTERS] = a[ROWS, K] * weights[FILTERS, K]'.
// One warp streams weights and another activations into a ring of stages, by TMA. CONSUMERS
// consumers play ping-pong: they take tiles in turn, so that one's epilogue hides behind the
// other's products.
#include "wgmma_products.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    kernel(const __grid_constant__ Params p) {
    const Block block(p);
    // The shuffle tells the compiler that the warp's role is uniform.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    if (warp == CONSUMER_WARPS) {
        if (elect_one()) prefetch_map(WEIGHT_MAP);
        init_barriers(block);
    }
    __syncthreads();
    if (CLUSTER > 1) cluster_arrive(), cluster_wait();

    if (warp < CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, block, warp, NoFollower{});
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<SCALERS ? 56 : 40>();
        if (warp == CONSUMER_WARPS && elect_one()) stream_activations(p, block);
        if (warp == CONSUMER_WARPS + 1 && elect_one()) stream_weights(p, block);
        if (warp == CONSUMER_WARPS + 2 && elect_one()) {
            grid_wait();
            grid_release();
            prefetch_share(UPCOMING_WEIGHTS);
        }
        if (SCALERS && warp >= CONSUMER_WARPS + 2) scale_patches(p, block);
    }
    // A peer may still signal this block's barriers.
    if (PAIRED) cluster_arrive(), cluster_wait();
}
