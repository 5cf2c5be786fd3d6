// What the matmul and convolution kernels share.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")

PTX constexpr int ceil_div(int a, int b) { return (u32)(a + b - 1) / (u32)b; }

// Where byte `offset` of a tile with rows of WIDTH bytes lives, so that a column spans all banks.
template <int WIDTH> PTX u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & (WIDTH - 16)); }

// Called by one thread of each block: starts this block's share of a span towards L2.
PTX void prefetch_share(Span span) {
    constexpr u32 PIECE = 8192;
    const u32 bytes = (u32)span.bytes / 16 * 16;
    for (u32 at = blockIdx.x * PIECE; at < bytes; at += gridDim.x * PIECE)
        prefetch_to_l2(span.data + at, min(PIECE, bytes - at));
}

// Elements of type T in 32-bit words.
template <class T> struct Word {
    static constexpr int COUNT = 4 / sizeof(T);
    template <class V> static PTX u32 pack(const V *v) {
        if constexpr (COUNT == 1)
            return __float_as_uint(v[0]);
        else if constexpr (COUNT == 2)
            return pack2<T>(v[0], v[1]);
        else
            return byte(v[0]) | byte(v[1]) << 8 | byte(v[2]) << 16 | byte(v[3]) << 24;
    }
    static PTX auto at(u32 word, int i) {
        if constexpr (COUNT == 1)
            return __uint_as_float(word);
        else if constexpr (COUNT == 2)
            return i ? unpack2<T>(word).y : unpack2<T>(word).x;
        else
            return value(T{(decltype(bits(T{})))(word >> 8 * i)});
    }

  private:
    static PTX u32 byte(float v) { return from_float<T>(v).bits; }
    static PTX u32 byte(i8 v) { return (u8)v; }
    static PTX u8 bits(e4m3 v) { return v.bits; }
    static PTX i8 bits(i8 v) { return v; }
    static PTX float value(e4m3 v) { return to_float(v); }
    static PTX i8 value(i8 v) { return v; }
};
