// The barriers of a ring of buffers that the WARPS of an attention kernel read.
#pragma once
#include "product.cuh"

template <int SIZE> struct Barriers {
    u64 of_full[SIZE], of_empty[SIZE];

    DEVICE u32 full(Ring<SIZE> at) const { return shared_address(&of_full[at.stage]); }
    DEVICE u32 empty(Ring<SIZE> at) const { return shared_address(&of_empty[at.stage]); }

    DEVICE void init(int fillers, int readers = WARPS) const {
        if (threadIdx.x >= SIZE) return;
        barrier_init(full({threadIdx.x}), fillers);
        barrier_init(empty({threadIdx.x}), readers);
    }
    DEVICE void wait_until_full(Ring<SIZE> at) const { barrier_wait(full(at), at.phase); }
    DEVICE void wait_until_empty(Ring<SIZE> at) const { barrier_wait(empty(at), at.phase ^ 1); }
    DEVICE void release(Ring<SIZE> &at) const {
        __syncwarp();
        if (elect_one()) barrier_arrive(empty(at));
        at.advance();
    }
};
