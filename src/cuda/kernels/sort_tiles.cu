// Sorts each TILE of a row with a bitonic network in shared memory. With COUNTS, only the keys
// above a floor are kept, at the tile's start.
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

// Returns how many entries there are. Their order is free, since no two are equal.
DEVICE int load_tile(const Params &p, Entry *tile, int row, int first) {
    const int count = min(LENGTH - first, TILE);
    Value v[TILE / BLOCK][1];
    UNROLL
    for (int i = 0; i < TILE / BLOCK; i++)
        read(p, row, first + min(i * BLOCK + (int)threadIdx.x, count - 1), v[i]);
#ifdef COUNTS
    __shared__ int kept;
    Floor floor_key[1];
    read_floor(p, floor_key);
    if (threadIdx.x == 0) kept = 0;
    __syncthreads();
#endif
    UNROLL
    for (int i = 0; i < TILE / BLOCK; i++) {
        const int at = i * BLOCK + threadIdx.x;
        const KEY key = key_of(p, v[i][0]);
        const Entry entry = {DESCENDING ? ~key : key, (u32)(first + at)};
#ifdef COUNTS
        if (at < count && v[i][0] > floor_key[0]) tile[atomicAdd(&kept, 1)] = entry;
#else
        if (at < count) tile[at] = entry;
#endif
    }
#ifdef COUNTS
    __syncthreads();
    if (threadIdx.x == 0) COUNTS[blockIdx.x] = kept;
    return kept;
#else
    return count;
#endif
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    __shared__ Entry tile[TILE];
    const int row = blockIdx.x / TILES, first = blockIdx.x % TILES * TILE;
    grid_wait();
    grid_release();

    const int count = load_tile(p, tile, row, first);
    int span = 1;
    while (span < count) span *= 2;
    for (int i = count + threadIdx.x; i < span; i += BLOCK) tile[i] = {~(KEY)0, ~0u};
    __syncthreads();
    for (int run = 2; run <= span; run *= 2)
        for (int gap = run / 2; gap > 0; gap /= 2) {
            for (int pair = threadIdx.x; pair < span / 2; pair += BLOCK) {
                const int low = 2 * pair - (pair & (gap - 1)), high = low + gap;
                const Entry a = tile[low], b = tile[high];
                if ((b < a) == !(low & run)) tile[low] = b, tile[high] = a;
            }
            __syncthreads();
        }
    for (int i = threadIdx.x; i < count; i += BLOCK) SORTED[row * LENGTH + first + i] = tile[i];
}
