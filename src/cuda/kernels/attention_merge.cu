// Adds up the parts of split items, in a fixed order. A thread takes four columns of one query.
#include "attention_parts.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    constexpr u32 RUNS = PART_PITCH / 4;
    const u32 index = blockIdx.x * BLOCK + threadIdx.x, blocks = key_blocks(p);
    const u32 column = index % RUNS * 4, row = index / RUNS % QUERIES,
              split = index / RUNS / QUERIES;
    const Head head = find_head(p, WHOLE_ITEMS + split);
    const u32 first = split * blocks / SHARE, last = ((split + 1) * blocks - 1) / SHARE;
    grid_wait();
    grid_release();
    if (WHOLE_ITEMS + split >= ITEMS || head.first_query + row >= QUERY_COUNT ||
        column >= VALUE_SIZE)
        return;
    float peak = -INFINITY, total = 0, run[4] = {};
#pragma unroll 4
    for (u32 worker = first; worker <= last; worker++) {
        const Part &part = part_of(p, worker, split);
        const float2 softmax = part.softmax[row];
        float sums[4];
        load_lanes<4>(&part.sums[row][column], sums);
        const float top = fmaxf(peak, softmax.x), base = top == -INFINITY ? 0 : top;
        const float decay = approximate_exp2((peak - base) * SCORE_FACTOR),
                    weight = approximate_exp2((softmax.x - base) * SCORE_FACTOR);
        peak = top, total = fmaf(total, decay, softmax.y * weight);
        UNROLL
        for (int i = 0; i < 4; i++) run[i] = fmaf(run[i], decay, sums[i] * weight);
    }
    const float factor = reciprocal_of(total);
    UNROLL
    for (int i = 0; i < 4; i++) run[i] = ZERO_NAN_ROWS && factor == 0 ? 0 : run[i] * factor;
    write_result(p, head.batch, head.head, head.first_query + row, column, run);
}
