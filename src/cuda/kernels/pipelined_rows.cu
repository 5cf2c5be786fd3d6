// Prepares the input of pipelined.cu. A block computes one row, through the prologue and any
// norm, and holds it in registers. With ROUNDS it stores E4M3, and a scale for the row. Otherwise
// it stores 16 bits, in the order in which any packed weights come out of their words.
#include "combine.cuh"

constexpr int VECTORS = DEPTH / 8, HELD = (VECTORS + BLOCK - 1) / BLOCK;

DEVICE bool exists(int held) {
    return VECTORS % BLOCK == 0 || held * BLOCK + threadIdx.x < VECTORS;
}
DEVICE int column_of(int held) { return 8 * min(held * BLOCK + threadIdx.x, VECTORS - 1); }

// Combines term(x) over the row, in a fixed order. Each use has a `TURN` of its own.
template <class How, int TURN, class Term>
DEVICE float reduce(const float (&v)[HELD][8], Term term) {
    __shared__ float of_warp[BLOCK / 32];
    float total = 0;
    UNROLL
    for (int i = 0; i < 8 * HELD; i++)
        if (exists(i / 8)) total = How::of(total, term(v[i / 8][i % 8]));
    UNROLL
    for (int mask = 16; mask; mask /= 2)
        total = How::of(total, __shfl_xor_sync(ALL_LANES, total, mask));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
    __syncthreads();
    total = 0;
    UNROLL
    for (float part : of_warp) total = How::of(total, part);
    return total;
}

#if ROUNDS
DEVICE u32 round_four(const float *x, float gain) {
    u16 pairs[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
            : "=h"(pairs[i])
            : "f"(x[2 * i + 1] * gain), "f"(x[2 * i] * gain));
    return pairs[0] | (u32)pairs[1] << 16;
}

// A NaN or an infinity reaches the scale, and so all the row's results.
DEVICE void store_row(const Params &p, int row, const float (&v)[HELD][8]) {
    const float largest = reduce<Greatest, 2>(v, [](float x) { return fabsf(x); });
    const float scale = greatest(largest / 448, 0x1p-120f), gain = 1 / scale;
    if (threadIdx.x == 0) ROW_SCALES[row] = scale;
    UNROLL
    for (int h = 0; h < HELD; h++)
        if (exists(h))
            *(uint2 *)(PREPARED + (u64)row * PITCH + column_of(h)) =
                make_uint2(round_four(v[h], gain), round_four(v[h] + 4, gain));
}
#elif CODE_BITS == 16
DEVICE void store_row(const Params &p, int row, const float (&v)[HELD][8]) {
    Peak peak;
    UNROLL
    for (int h = 0; h < HELD; h++) {
        u32 pairs[4];
        UNROLL
        for (int i = 0; i < 4; i++) pairs[i] = pack2<OPERAND>(v[h][2 * i], v[h][2 * i + 1]);
        peak.see<INPUT_CHECK>(v[h]);
        if (exists(h))
            *(uint4 *)(PREPARED + (u64)row * PITCH + 2 * column_of(h)) =
                make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    peak.check(INPUT_FAULT);
}
#else
// Four threads share each 128 bytes of a filter, a quarter each, and an mma takes a pair from each
// in turn. A pair's codes lie half a word apart. The row is padded to a whole step with zeros.
DEVICE void store_row(const Params &p, int row, const float (&v)[HELD][8]) {
    constexpr int PER_WORD = 32 / CODE_BITS;
    Peak peak;
    UNROLL
    for (int h = 0; h < HELD; h++) {
        const u32 vector = h * BLOCK + threadIdx.x, within = vector % (4 * PER_WORD);
        u32 *to = (u32 *)(PREPARED + (u64)row * PITCH) + 4 * (vector - within) +
                  within % PER_WORD * 16 + within / PER_WORD;
        peak.see<INPUT_CHECK>(v[h]);
        UNROLL
        for (int i = 0; i < 4; i++) {
            const int first = i / (PER_WORD / 2) * PER_WORD + i % (PER_WORD / 2);
            if (16 * vector < PITCH)
                to[4 * i] = exists(h) ? pack2<OPERAND>(v[h][first], v[h][first + PER_WORD / 2]) : 0;
        }
    }
    peak.check(INPUT_FAULT);
}
#endif

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    // The product's weights may flow already: it waits for this kernel, and so for the one before.
    grid_release();
    const int row = blockIdx.x;
#ifdef NORM_EPSILON
    after_norm_operands weights[HELD] = {};
    UNROLL
    for (int h = 0; h < HELD; h++) after_norm_load(p, row, column_of(h), weights[h]);
#endif
    grid_wait();
    float v[HELD][8];
    UNROLL
    for (int h = 0; h < HELD; h++) read_row(p, row, column_of(h), v[h]);

#ifdef NORM_EPSILON
    const float mean =
        NORM_IS_CENTERED ? reduce<Add, 0>(v, [](float x) { return x; }) * (1.0f / DEPTH) : 0;
    const float squares = reduce<Add, 1>(v, [&](float x) { return (x - mean) * (x - mean); });
    const float inverse = rsqrtf(squares * (1.0f / DEPTH) + NORM_EPSILON);
    UNROLL
    for (int h = 0; h < HELD; h++) {
        UNROLL
        for (float &x : v[h]) x = (x - mean) * inverse;
        after_norm(p, row, column_of(h), v[h], weights[h]);
    }
#endif
    store_row(p, row, v);
}
