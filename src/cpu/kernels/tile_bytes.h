/* Products of bytes by VNNI or NEON's dot product, where the including file defines A_TYPE. VNNI
 * takes A as unsigned and NEON as signed, so the other kind is moved by 128. The instructions are
 * in assembly so that the rest of their set needs no more of the compiler or the processor. */
#pragma once

typedef ivec sums;

#ifdef KILN_NEON
enum { A_MOVED_BY = A_TYPE == KILN_UINT8 ? -128 : 0 };
#else
enum { A_MOVED_BY = A_TYPE == KILN_INT8 ? 128 : 0 };
#endif
enum { SUMS_ARE_FLOATS = false, SPARE_REGISTERS = A_MOVED_BY != 0 };

INLINE sums spread_word(const char *a) {
    return A_MOVED_BY != 0 ? load_word(a) ^ (int32_t)0x80808080 : load_word(a);
}

INLINE sums accumulate(sums sum, sums a, sums b) {
#if defined(KILN_AVX512)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(KILN_AVX2)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#endif
    return sum;
}

#include "cpu/kernels/tile.h"

#define BYTE_TILES                                                                                 \
    { multiply_panel, A_TYPE, KILN_INT8, A_MOVED_BY, TILE_SHAPES, .products_per_lane = 4 }
