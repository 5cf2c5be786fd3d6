#include "cpu/kernels/vector.h"

typedef vec sums;
/* Without a fused instruction, each product needs a register. */
enum { SUMS_ARE_FLOATS = true, SPARE_REGISTERS = LANES == 4 };

INLINE sums spread_word(const char *a) { return splat(*(const float *)a); }
INLINE sums accumulate(sums sum, sums a, sums b) { return multiply_add(a, b, sum); }

#ifdef KILN_AVX512
#define TAKES_WORDS_IN_PAIRS
#endif
#include "cpu/kernels/tile.h"

const kiln_tile_kernels FOR_ISA(kiln_tile_float32) = {multiply_panel, KILN_FLOAT32, KILN_FLOAT32,
                                                      TILE_SHAPES, .products_per_lane = 1};
