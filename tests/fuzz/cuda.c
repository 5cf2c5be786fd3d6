/* Takes an ONNX model through the CUDA builder, as far as the sources of its likeliest kernels. */
#include "builder/compile.h"
#include "exercise.h"
#include "lower/lower.h"
#include "quantize/quantize.h"

#include <stdlib.h>

int LLVMFuzzerInitialize(int *count, char ***arguments);

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    setenv("KILN_NVRTC", IDLE_NVRTC, 1);
    setenv("KILN_CACHE_DIR", "/dev/null", 1); /* so that no cache keeps what it returns */
    return 0;
}

/* The input's length picks the variant, so that most mutations stay with it. */
void fuzz(kiln_bytes input) {
    static const struct {
        int sm;
        const char *precision;
    } variants[] = {{90, "fp16"}, {90, "fp32"}, {75, "fp16"}, {90, "bf16"},
                    {80, "fp16"}, {90, "tf32"}, {86, "fp32"}};
    size_t variant = input.size % KILN_COUNT(variants);
    kiln_arena *arena = kiln_scratch();
    kiln_config *config = create_config(arena);
    CALL(kiln_config_set, config, "precision", variants[variant].precision);
    CALL(kiln_config_set, config, "optimization-level", "2");
    CALL(kiln_config_set, config, "threads", "1");
    CALL(kiln_config_set, config, "verify-tactics", "true");
    kiln_network *network;
    CALL(kiln_network_read_bytes, input.data, input.size, NULL, &network);
    kiln_arena_defer(arena, release_network, network);

    const kiln_target *card = kiln_typical_target(arena, variants[variant].sm);
    kiln_plan plan = {.graph = kiln_lower(arena, network, config),
                      .precision = variants[variant].precision};
    kiln_optimize_with_samples(plan.graph, config, &(kiln_device){.target = card, .threads = 1});
    KILN_PUSH(arena, &plan.programs, kiln_cross_compile(arena, plan.graph, card, config, NULL));
    demand_readable(&plan);
}
