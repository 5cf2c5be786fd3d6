/* BF16 products with FP32 sums. */
#include "cpu/kernels/vector.h"

#ifdef KILN_AVX512

typedef vec sums;
enum { SUMS_ARE_FLOATS = true, SPARE_REGISTERS = 0 };

INLINE sums spread_word(const char *a) { return (vec)load_word(a); }
INLINE sums accumulate(sums sum, sums a, sums b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "cpu/kernels/tile.h"

const kiln_tile_kernels FOR_ISA(kiln_tile_bfloat16) = {multiply_panel, KILN_BFLOAT16, KILN_BFLOAT16,
                                                       TILE_SHAPES, .products_per_lane = 2};

#endif
