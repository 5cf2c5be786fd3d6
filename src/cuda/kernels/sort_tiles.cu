// Sorts each TILE of a row with a bitonic network in shared memory.
#include "sorting.cuh"

// NaN is above everything, and the two zeros are equal.
template <class T> DEVICE KEY key_of(const Params &p, T x) {
    constexpr KEY SIGN = (KEY)1 << (8 * sizeof(KEY) - 1);
#ifdef WRAP
    return is_signed<T> && (i64)x < 0 ? (i64)x + WRAP : (i64)x;
#else
    if constexpr (is_real<T>) {
        const KEY bits = (KEY)Packed<T, 4>::bits_of(x);
        return x != x ? ~(KEY)0 : x == 0 ? SIGN : bits & SIGN ? ~bits : bits | SIGN;
    } else {
        return is_signed<T> ? (KEY)x ^ SIGN : (KEY)x;
    }
#endif
}

extern "C" __global__ void __launch_bounds__(TILE / 2) kernel(const __grid_constant__ Params p) {
    __shared__ Entry tile[TILE];
    const int row = blockIdx.x / TILES, first = blockIdx.x % TILES * TILE;
    const int count = min(LENGTH - first, TILE);
    int span = 2;
    while (span < count) span *= 2;
    grid_wait();
    grid_release();

    for (int i = threadIdx.x; i < span; i += TILE / 2) {
        tile[i] = {~(KEY)0, ~0u};
        if (i >= count) continue;
        Value v[1];
        read(p, row, first + i, v);
        tile[i] = {DESCENDING ? ~key_of(p, v[0]) : key_of(p, v[0]), (u32)(first + i)};
    }
    __syncthreads();
    for (int run = 2; run <= span; run *= 2)
        for (int gap = run / 2; gap > 0; gap /= 2) {
            const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1)), high = low + gap;
            if (high < span) {
                const Entry a = tile[low], b = tile[high];
                if ((b < a) == !(low & run)) tile[low] = b, tile[high] = a;
            }
            __syncthreads();
        }
    for (int i = threadIdx.x; i < count; i += TILE / 2) SORTED[row * LENGTH + first + i] = tile[i];
}
