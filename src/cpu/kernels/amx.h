/* The instructions of Intel's matrix unit, in assembly as in tile_bytes.h. A tile is at most 16
 * rows of 16 words. Tiles 0 to 3 hold two by two tiles of sums, 4 and 5 hold A, and 6 and 7 B. */
#pragma once

#include "cpu/kernels/vector.h"

#ifdef KILN_AVX512

enum { SIDE = 16, ROW_BYTES = 64 };

#define LOAD_TILE(tile, from, pitch)                                                               \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(pitch))         \
                     : "memory")
/* For what will not be read again before it has left the first-level cache. */
#define STREAM_TILE(tile, from, pitch)                                                             \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(pitch))       \
                     : "memory")
#define STORE_TILE(tile, to, pitch)                                                                \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(pitch))       \
                     : "memory")
#define ZERO_TILE(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define MULTIPLY_TILES(name, sums, a, b)                                                           \
    __asm__ volatile(name " %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::)
#define CONFIGURE_TILES(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define RELEASE_TILES() __asm__ volatile("tilerelease")

INLINE vec load_some_bytes(const void *from, int64_t n) {
    return (vec)_mm512_maskz_loadu_epi8(n >= ROW_BYTES ? UINT64_MAX : (1ULL << n) - 1, from);
}

/* For steps of that many words along the depth. Each task sets the tiles up and lets them go, so
 * that the host's own code may use them. */
INLINE void configure_tiles(int words) {
    const uint16_t a = (uint16_t)(4 * words);
    const uint8_t b = (uint8_t)words;
    const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, a, a, 64, 64}, {16, 16, 16, 16, 16, 16, b, b}};
    CONFIGURE_TILES(shapes);
}

#endif
