/* INT8 products where there is no instruction for them: the operands are widened to 16 bits, since
 * the byte instructions of AVX2 saturate. */
#include "cpu/kernels/vector.h"

typedef ivec sums;
enum { SUMS_ARE_FLOATS = false, SPARE_REGISTERS = 1 };

INLINE sums spread_word(const char *a) { return load_word(a); }
INLINE sums accumulate(sums sum, sums a, sums b) { return add_pair_products(sum, a, b); }

#include "cpu/kernels/tile.h"

const kiln_tile_kernels FOR_ISA(kiln_tile_int16) = {multiply_panel, KILN_INT16, KILN_INT16,
                                                    TILE_SHAPES, .products_per_lane = 1};
