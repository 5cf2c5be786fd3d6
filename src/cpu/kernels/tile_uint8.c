#include "cpu/kernels/vector.h"

#if defined(KILN_AVX512) || defined(KILN_AVX2) || defined(KILN_NEON)
#define A_TYPE KILN_UINT8
#include "cpu/kernels/tile_bytes.h"

const kiln_tile_kernels FOR_ISA(kiln_tile_uint8) = BYTE_TILES;
#endif
