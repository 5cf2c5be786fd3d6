/* What the processor can do, as far as the system allows. */
#include "base/machine.h"
#include "base/matrix_unit.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Bits of CPUID leaf 7, subleaf 1, which older compilers have no name for. */
enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };
static bool has_extension(unsigned bit) {
    unsigned a = 0, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit;
}

static bool has_f16c(void) {
    unsigned a, b, c = 0, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}

bool kiln_claim_matrix_unit(void) {
    enum { BF16 = 1 << 22, TILES = 1 << 24, INT8 = 1 << 25, ALL = BF16 | TILES | INT8 };
    unsigned a, b, c, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & ALL) == ALL &&
           kiln_system_grants_matrix_unit();
}

bool kiln_processor_has(kiln_processor_feature feature) {
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    switch (feature) {
    case KILN_PROCESSOR_AVX2: return avx2;
    case KILN_PROCESSOR_AVX512: return avx512;
    case KILN_PROCESSOR_AVX_VNNI: return avx2 && has_extension(AVX_VNNI);
    case KILN_PROCESSOR_AVX512_VNNI: return avx512_vnni;
    case KILN_PROCESSOR_AVX512_BF16: return avx512_vnni && has_extension(AVX512_BF16);
    default: return false;
    }
}
#else
bool kiln_claim_matrix_unit(void) { return false; }

bool kiln_processor_has(kiln_processor_feature feature) {
    return feature == KILN_PROCESSOR_ARM_DOT_PRODUCT && kiln_system_has_arm_dot_product();
}
#endif
