// A block hashes one stretch of memory. Each word is scrambled with its place, one to one, so the
// sum can be taken in any order and still changes whenever one word does.
#include "combine.cuh"

struct Params {
    const Span *stretches;
    u64 *hashes;
};

DEVICE u64 scramble(u64 word, u32 place) {
    constexpr u64 ODD = 0x9E3779B97F4A7C15ull;
    word += (place + 1) * ODD;
    word = (word ^ word >> 32) * ODD;
    word = (word ^ word >> 29) * ODD;
    return word ^ word >> 32;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    const Span stretch = p.stretches[blockIdx.x];
    const u32 bytes = stretch.bytes, head = least<u32>(-(u64)stretch.data % 16, bytes);
    const u32 count = (bytes - head) / 16, tail = head + 16 * count;
    u64 sum = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += BLOCK) {
        // Read once, so it should not push the engine's own weights out of the cache.
        const uint4 v = __ldcs((const uint4 *)(stretch.data + head) + i);
        sum += scramble((u64)v.y << 32 | v.x, head + 16 * i) +
               scramble((u64)v.w << 32 | v.z, head + 16 * i + 8);
    }
    if (threadIdx.x < head) sum += scramble((u8)stretch.data[threadIdx.x], threadIdx.x);
    if (const u32 i = tail + threadIdx.x; i < bytes) sum += scramble((u8)stretch.data[i], i);
    u64 total;
    scan_block<Add, BLOCK>(sum, total);
    if (threadIdx.x == 0) p.hashes[blockIdx.x] = total;
}
