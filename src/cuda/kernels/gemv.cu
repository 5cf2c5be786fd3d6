// Products with few rows. SPAN neighbouring threads share a filter, and load their part of it
// before the previous kernel has finished.
#include "product.cuh"

constexpr int CHUNK = 16 / sizeof(OPERAND), CHUNKS = WEIGHT_PITCH / CHUNK;
constexpr int OWN = (CHUNKS + SPAN - 1) / SPAN, EARLY = OWN < 12 ? OWN : 12;

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Params p) {
    constexpr u32 ACROSS = (FILTERS * SPAN + THREADS - 1) / THREADS;
    const int part = threadIdx.x % SPAN,
              column = (blockIdx.x % ACROSS * THREADS + threadIdx.x) / SPAN;
    const int first_row = blockIdx.x / ACROSS * TILE_M;
    const OPERAND *filter =
        WEIGHTS + (i64)(int)row_of_filter<WEIGHT_RUN>(min(column, FILTERS - 1)) * WEIGHT_PITCH;

    Packed<OPERAND, CHUNK> early[EARLY];
    UNROLL
    for (int i = 0; i < EARLY; i++)
        early[i].load<true>(filter + min(i * SPAN + part, CHUNKS - 1) * CHUNK);
    const int own_row = first_row + part;
    const bool stores = part < TILE_M && own_row < ROWS && column < FILTERS;
    write_result_operands constants = {};
    if (stores) write_result_load(p, own_row, column, constants);
    grid_wait_after(early);
    grid_release();
    if (threadIdx.x == THREADS - 1) prefetch_share(UPCOMING_WEIGHTS);

    SUM sums[TILE_M] = {};
    const auto accumulate = [&](int chunk, const Packed<OPERAND, CHUNK> &weights) {
        UNROLL
        for (int m = 0; m < TILE_M; m++) {
            ValueOf<INPUT_TYPE> v[CHUNK];
            read_row(p, min(first_row + m, ROWS - 1), min(chunk, CHUNKS - 1) * CHUNK, v);
            SUM sum = 0;
            UNROLL
            for (int e = 0; e < CHUNK; e++) sum += (SUM)v[e] * (SUM)weights.element(e);
            if (CHUNKS % SPAN == 0 || chunk < CHUNKS) sums[m] += sum;
        }
    };
    UNROLL
    for (int i = 0; i < EARLY; i++) accumulate(i * SPAN + part, early[i]);
    _Pragma("unroll 4") for (int chunk = EARLY * SPAN + part; chunk < CHUNKS; chunk += SPAN) {
        Packed<OPERAND, CHUNK> weights;
        weights.load<true>(filter + chunk * CHUNK);
        accumulate(chunk, weights);
    }

    SUM result[1] = {};
    UNROLL
    for (int m = 0; m < TILE_M; m++) {
        UNROLL
        for (int mask = SPAN / 2; mask; mask /= 2)
            sums[m] += __shfl_xor_sync(ALL_LANES, sums[m], mask);
        if (part == m) result[0] = sums[m];
    }
    if (stores) write_result(p, own_row, column, result, constants);
}
