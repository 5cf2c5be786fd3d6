#include "cpu/isa.h"

#include "base/ascii.h"
#include "base/machine.h"
#include "base/matrix_unit.h"

#define DECLARE_KERNELS(set)                                                                       \
    extern const kiln_pointwise_kernels kiln_pointwise_##set;                                      \
    extern const kiln_integer_kernels kiln_integer_##set;                                          \
    extern const kiln_conversion_kernels kiln_conversion_##set;                                    \
    extern const kiln_copy_kernels kiln_copy_##set;                                                \
    extern const kiln_window_kernels kiln_window_##set;                                            \
    extern const kiln_winograd_kernels kiln_winograd_##set;                                        \
    extern const kiln_row_kernels kiln_row_##set;                                                  \
    extern const kiln_cell_kernels kiln_cell_##set;                                                \
    extern const kiln_packed_kernels kiln_packed_floats_##set, kiln_packed_dots_##set,             \
        kiln_packed_pairs_##set;                                                                   \
    extern kiln_expand_fn kiln_expand_panel_##set;                                                 \
    extern const kiln_tile_kernels kiln_tile_float32_##set, kiln_tile_int16_##set,                 \
        kiln_tile_int8_##set, kiln_tile_uint8_##set, kiln_tile_bfloat16_##set

#define KERNELS(set)                                                                               \
    &kiln_pointwise_##set, &kiln_integer_##set, &kiln_conversion_##set, &kiln_copy_##set,          \
        &kiln_window_##set, &kiln_winograd_##set, &kiln_row_##set, &kiln_cell_##set,               \
        &kiln_packed_floats_##set, kiln_expand_panel_##set, &kiln_tile_float32_##set

#define BYTES(set, bfloat)                                                                         \
    {&kiln_tile_int8_##set, &kiln_tile_uint8_##set, bfloat}, &kiln_packed_dots_##set
#define WIDENED_BYTES(set)                                                                         \
    { &kiln_tile_int16_##set, &kiln_tile_int16_##set }

DECLARE_KERNELS(portable);
static bool always(void) { return true; }

#ifdef KILN_HAS_X86_KERNELS
DECLARE_KERNELS(avx2);
DECLARE_KERNELS(avx512);
extern const kiln_matrix_kernels kiln_matrix_amx;
extern kiln_chain_fn kiln_run_chain_avx512;

static bool has_avx2(void) { return kiln_processor_has(KILN_PROCESSOR_AVX2); }
static bool has_avx2_vnni(void) { return kiln_processor_has(KILN_PROCESSOR_AVX_VNNI); }
static bool has_avx512(void) { return kiln_processor_has(KILN_PROCESSOR_AVX512); }
static bool has_avx512_vnni(void) { return kiln_processor_has(KILN_PROCESSOR_AVX512_VNNI); }
static bool has_avx512_bf16(void) { return kiln_processor_has(KILN_PROCESSOR_AVX512_BF16); }
static bool has_amx(void) { return has_avx512_bf16() && kiln_claim_matrix_unit(); }

/* Intel's vectors multiply BF16 more slowly than FP32. */
static bool has_fast_bf16(void) { return !__builtin_cpu_is("intel"); }
#endif

#ifdef KILN_HAS_NEON_KERNELS
DECLARE_KERNELS(neon);
static bool has_dot_product(void) { return kiln_processor_has(KILN_PROCESSOR_ARM_DOT_PRODUCT); }
#endif

const kiln_isa kiln_isas[] = {
#ifdef KILN_HAS_X86_KERNELS
    {"amx", has_amx, 16, KERNELS(avx512), BYTES(avx512, NULL), &kiln_matrix_amx,
     kiln_run_chain_avx512},
    {"avx512-bf16", has_avx512_bf16, 16, KERNELS(avx512), BYTES(avx512, &kiln_tile_bfloat16_avx512),
     .run_chain = kiln_run_chain_avx512, .is_preferred = has_fast_bf16},
    {"avx512-vnni", has_avx512_vnni, 16, KERNELS(avx512), BYTES(avx512, NULL)},
    {"avx512", has_avx512, 16, KERNELS(avx512), WIDENED_BYTES(avx512), &kiln_packed_pairs_avx512},
    {"avx2-vnni", has_avx2_vnni, 8, KERNELS(avx2), BYTES(avx2, NULL)},
    {"avx2", has_avx2, 8, KERNELS(avx2), WIDENED_BYTES(avx2), &kiln_packed_pairs_avx2},
#endif
#ifdef KILN_HAS_NEON_KERNELS
    {"neon-dot", has_dot_product, 4, KERNELS(neon), BYTES(neon, NULL)},
    {"neon", always, 4, KERNELS(neon), WIDENED_BYTES(neon)},
#endif
    {"portable", always, 4, KERNELS(portable), WIDENED_BYTES(portable)},
    {0}};

static bool is_wanted(const kiln_isa *isa, const char *name) {
    return name ? kiln_is_same_word(name, isa->name) : !isa->is_preferred || isa->is_preferred();
}

const kiln_isa *kiln_choose_isa(void) {
    const char *wanted = kiln_environment("KILN_CPU_ISA");
    for (const kiln_isa *isa = kiln_isas; isa->name; isa++)
        if (is_wanted(isa, wanted) && isa->is_present()) return isa;
    kiln_text names = {.arena = kiln_scratch()};
    for (const kiln_isa *isa = kiln_isas; isa->name; isa++)
        if (isa->is_present()) kiln_append(&names, "%s%s", names.length ? ", " : "", isa->name);
    kiln_raise(
        KILN_ERROR_ARGUMENT,
        "KILN_CPU_ISA is \"%s\", which this processor does not have; unset it, or use one of %s",
        wanted, kiln_text_string(&names));
}
