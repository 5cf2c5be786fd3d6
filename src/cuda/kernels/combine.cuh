// The ways to combine two values, each with the value that changes nothing.
#pragma once

struct Add {
    template <class T> DEVICE static T identity() { return 0; }
    template <class T> DEVICE static T of(T a, T b) { return exact::add(a, b); }
};
struct Mean : Add {};
struct Multiply {
    template <class T> DEVICE static T identity() { return 1; }
    template <class T> DEVICE static T of(T a, T b) { return exact::mul(a, b); }
};
struct Least {
    template <class T> DEVICE static T identity() { return highest<T>(); }
    template <class T> DEVICE static T of(T a, T b) { return least(a, b); }
};
struct Greatest {
    template <class T> DEVICE static T identity() { return lowest<T>(); }
    template <class T> DEVICE static T of(T a, T b) { return greatest(a, b); }
};
struct Replace {
    template <class T> DEVICE static T of(T, T b) { return b; }
};

DEVICE u32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Combines the values of a block's threads up to each one, and gives all of them the total.
template <class How, int THREADS, class T> DEVICE T scan_block(T x, T &total) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    UNROLL
    for (int step = 1; step < 32; step *= 2) {
        const T before = __shfl_up_sync(ALL_LANES, x, step);
        if (lane >= step) x = How::of(before, x);
    }
    __shared__ T of_warp[THREADS / 32];
    __syncthreads();
    if (lane == 31) of_warp[warp] = x;
    __syncthreads();
    total = of_warp[0];
    UNROLL
    for (int w = 1; w < THREADS / 32; w++) {
        if (w == warp) x = How::of(total, x);
        total = How::of(total, of_warp[w]);
    }
    return x;
}

#if HAS_CLUSTERS
// Orders all earlier writes of the cluster's threads before their later reads.
DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same shared variable in another block of the cluster.
template <class T> DEVICE T *in_peer(T *shared, u32 rank) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
}
#endif
