// Any product with packed weights, in the input's own arithmetic: a warp takes one filter and a few
// rows, and each lane runs of 16 terms.
#include "combine.cuh"

DEVICE Value code_at(const u8 (&bytes)[2 * CODE_BITS], int i) {
    if constexpr (CODE_BITS == 8) return to_value<Value>(*(const CODE *)&bytes[i]);
    const int nibble = bytes[i / 2] >> i % 2 * 4 & 15;
    return is_same<CODE, i8> ? (nibble ^ 8) - 8 : nibble;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const __grid_constant__ Params p) {
    grid_wait();
    grid_release();
    const int lane = threadIdx.x % 32,
              filter = blockIdx.x % ACROSS * (BLOCK / 32) + threadIdx.x / 32;
    const int first_row = blockIdx.x / ACROSS * TILE_ROWS;
    if (filter >= FILTERS) return;
    Value sums[TILE_ROWS] = {};
    _Pragma("unroll 2") for (int k = 16 * lane; k < DEPTH; k += 16 * 32) {
        u8 bytes[2 * CODE_BITS];
        Scale scale[1];
        Zero zero[1] = {};
        read_codes(p, filter, k * CODE_BITS / 8, bytes);
        read_scale(p, filter, k / BLOCK_DEPTH, scale);
#if HAS_ZEROS
        read_zero(p, filter, k / BLOCK_DEPTH, zero);
#endif
        UNROLL
        for (int row = 0; row < TILE_ROWS; row++) {
            Value x[16], sum = 0;
            read_row(p, min(first_row + row, ROWS - 1), k, x);
            UNROLL
            for (int i = 0; i < 16; i++) sum += x[i] * (code_at(bytes, i) - (Value)zero[0]);
            sums[row] += sum * (Value)scale[0];
        }
    }
    Value own[1] = {};
    UNROLL
    for (int row = 0; row < TILE_ROWS; row++) {
        UNROLL
        for (int mask = 16; mask; mask /= 2)
            sums[row] += __shfl_xor_sync(ALL_LANES, sums[row], mask);
        if (lane == row) own[0] = sums[row];
    }
    if (lane < TILE_ROWS && first_row + lane < ROWS) write_result(p, first_row + lane, filter, own);
}
