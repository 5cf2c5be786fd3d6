#include "cpu/kernels/vector.h"

#if defined(KILN_AVX512) || defined(KILN_AVX2) || defined(KILN_NEON)
#define HAS_DOT 1
#include "cpu/kernels/packed_bytes.h"

const kiln_packed_kernels FOR_ISA(kiln_packed_dots) = BYTE_KERNELS;
#endif
