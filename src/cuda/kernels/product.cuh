// What the matmul and convolution kernels share.
#pragma once
#include "ptx.cuh"

template <class Stored> using ValueOf = decltype(Packed<Stored, 4>{}.element(0));

DEVICE constexpr int ceil_div(int a, int b) { return (u32)(a + b - 1) / (u32)b; }

// Where byte `offset` of a tile with rows of WIDTH bytes lives, so that a column spans all banks.
template <int WIDTH> DEVICE u32 swizzle(u32 offset) {
    return offset ^ (offset >> 3 & (WIDTH - 16));
}

// How much of the 16 bytes from element `at` lies within `size` elements. A copy is cheaper where
// the compiler can tell that chunks are whole.
template <class Element> DEVICE int chunk_bytes(int at, int size, bool is_whole) {
    if (is_whole) return at < size ? 16 : 0;
    return min(max(size - at, 0), (int)(16 / sizeof(Element))) * sizeof(Element);
}

// A wgmma operand: rows of WIDTH bytes under that swizzle, in groups of 8 that lie `pitch` apart.
// If the rows run across the depth, a wider operand continues `panel` bytes on.
template <int WIDTH> DEVICE u64 describe(u32 address, u32 pitch = 8 * WIDTH, u32 panel = 16) {
    constexpr u64 mode = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
    return (address & 0x3FFFF) >> 4 | panel >> 4 << 16 | (u64)(pitch >> 4) << 32 | mode << 62;
}

// One that lies in blocks of 8 rows by 16 bytes, `pitch` apart down the rows and `step` along them.
DEVICE u64 describe_unswizzled(u32 address, u32 pitch, u32 step) {
    return (address & 0x3FFFF) >> 4 | step >> 4 << 16 | (u64)(pitch >> 4) << 32;
}

template <class T, int BLOCKS, int COUNT> DEVICE void zero(T (&sums)[BLOCKS][COUNT]) {
    UNROLL
    for (int i = 0; i < BLOCKS * COUNT; i++) sums[i / COUNT][i % COUNT] = 0;
}

// A place in a ring of buffers, and the parity of its barriers.
template <int SIZE> struct Ring {
    u32 stage = 0, phase = 0;
    DEVICE void advance() {
        if (++stage == SIZE) stage = 0, phase ^= 1;
    }
    DEVICE void skip(u32 count) {
        stage += count;
        phase ^= stage / SIZE & 1;
        stage %= SIZE;
    }
};

// Called by one thread of each block: starts this block's share of a span towards L2.
DEVICE void prefetch_share(Span span) {
    constexpr u32 PIECE = 8192;
    const u32 bytes = (u32)span.bytes / 16 * 16;
    for (u32 at = blockIdx.x * PIECE; at < bytes; at += gridDim.x * PIECE)
        prefetch_to_l2(span.data + at, min(PIECE, bytes - at));
}

// An mma leaves each thread two neighbouring columns in every 8. With weight row `row` holding the
// column that this returns, a thread's sums cover RUN neighbouring columns instead.
template <int RUN> DEVICE int column_of_row(u32 row) {
    const u32 inner = row % (4 * RUN);
    return row - inner + inner % 8 / 2 * RUN + inner / 8 * 2 + inner % 2;
}

// Where a filter lies among weights that were packed for runs of RUN.
template <int RUN> DEVICE u32 row_of_filter(u32 filter) {
    if (RUN == 1) return filter - filter % 8 + filter % 4 * 2 + filter / 4 % 2;
    if (RUN == 4)
        return filter - filter % 16 + filter / 2 % 2 * 8 + filter / 4 % 4 * 2 + filter % 2;
    return filter;
}

// Gathers such a run from a row of mma results: `half` 1 is the lower eight rows.
template <int RUN, class Sum>
DEVICE void gather_run(Sum (&run)[RUN], const Sum (*sums)[4], int half) {
    UNROLL
    for (int i = 0; i < RUN; i++) run[i] = sums[i / 2][2 * half + i % 2];
}

#ifdef TAPS
// How far a tap lies from the window's first.
struct TapOffset {
    int z, y, x;

    DEVICE TapOffset(u32 tap) {
        const u32 row = tap / WINDOW_X;
        z = WINDOW_Z > 1 ? row / WINDOW_Y * DILATION_Z : 0;
        y = (WINDOW_Z > 1 ? row % WINDOW_Y : row) * DILATION_Y;
        x = tap % WINDOW_X * DILATION_X;
    }
};
#endif
