#include "cpu/kernels/vector.h"

#if defined(KILN_AVX512) || defined(KILN_AVX2)
#define HAS_DOT 0
#include "cpu/kernels/packed_bytes.h"

const kiln_packed_kernels FOR_ISA(kiln_packed_pairs) = BYTE_KERNELS;
#endif
