#include "cpu/family.h"

const kiln_tactic_form kiln_cpu_forms[] = {
    [KILN_CPU_NEST] = {"nest"},
    [KILN_CPU_TILES] = {"tiles",
                        {KILN_NUMBER("-", kiln_cpu_offer, size, 1, 16),
                         KILN_WORD(kiln_cpu_offer, variant, "", "-staged", "-swapped"),
                         KILN_WORD(kiln_cpu_offer, in_matrix_unit, "", "-amx")}},
    [KILN_CPU_PACKED] = {"packed"},
    [KILN_CPU_THIN] = {"thin", {KILN_WORD(kiln_cpu_offer, variant, "-rows", "-columns")}},
    [KILN_CPU_WINOGRAD] = {"winograd", {KILN_NUMBER("-", kiln_cpu_offer, size, 2, 4)}},
    [KILN_CPU_DEPTHWISE] = {"depthwise"},
    [KILN_CPU_POOL] = {"pool"},
    [KILN_CPU_ROWS] = {"rows"},
    [KILN_CPU_ATTENTION] = {"attention"},
    [KILN_CPU_PAGED] = {"paged"},
    [KILN_CPU_CELLS] = {"cells"},
    [KILN_CPU_SCATTER] = {"scatter"},
    [KILN_CPU_ARG_REDUCE] = {"arg-reduce"},
    [KILN_CPU_TOP_K] = {"top-k"},
    [KILN_CPU_RUNNING_SUM] = {"running-sum"},
    [KILN_CPU_FFT] = {"fft"},
    [KILN_CPU_REFERENCE] = {"reference"},
};
