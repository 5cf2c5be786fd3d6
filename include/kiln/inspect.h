/* Seeing inside an engine: where it goes wrong, and how near it comes to the device's limits. */
#ifndef KILN_INSPECT_H
#define KILN_INSPECT_H

#include "kiln/engine.h"

typedef struct {
    size_t struct_size; /* sizeof(kiln_check_options) */
    double max_error;   /* relative L2 for each output; 0 for what suits the engine's precision */

    /* The model's tensors by name, in host memory, as some other runtime computed them. With none,
     * the reference is Kiln's plain evaluation of the network, unoptimised and in its own types. */
    size_t reference_count;
    const char *const *reference_names;
    const kiln_tensor *references;
} kiln_check_options;

/* One tensor that the engine stores. Later releases may add members at the end. */
typedef struct {
    const char *tensor; /* the model's name for it; NULL if it has none */
    const char *layer;  /* the model's layer that made it or, with a fault, that is to blame */
    const char *fault;  /* what went wrong; NULL for all but the tensor that is to blame */
    double error;       /* relative L2; infinite if it is not finite, and -1 with no reference */
    int32_t is_output;
} kiln_comparison;

typedef void kiln_comparison_fn(void *user, const kiln_comparison *comparison);

/* Runs the context's inputs one kernel at a time, just as they are fused, and reports each stored
 * tensor in running order; inside a loop, at the first turn. The engine is sound if none has a
 * fault. It must have come from kiln_build, with this network and config. */
KILN_API kiln_status kiln_context_check(kiln_context *context, const kiln_network *network,
                                        const kiln_config *config,
                                        const kiln_check_options *options,
                                        kiln_comparison_fn *report, void *user, kiln_error *error);

/* Reports the kernels of one of the plan's targets, as kiln_engine_target names them, in running
 * order. The card need not be present. `kernel` lasts until `report` returns. */
typedef void kiln_kernel_fn(void *user, const kiln_kernel_info *kernel);
KILN_API kiln_status kiln_engine_list_kernels(const kiln_engine *engine, const char *target,
                                              kiln_kernel_fn *report, void *user,
                                              kiln_error *error);

/* Whether runs mark each kernel with an NVTX range that bears its layers' names. Kernels are then
 * launched one by one. Needs libnvtx3interop or libnvToolsExt. */
KILN_API kiln_status kiln_context_set_nvtx(kiln_context *context, int32_t enabled,
                                           kiln_error *error);

/* The roofline of the engine's device, measured with a large product and a large copy. */
KILN_API kiln_status kiln_measure_peak_flops(const kiln_engine *engine, kiln_dtype dtype,
                                             double *flops_per_second, kiln_error *error);
KILN_API kiln_status kiln_measure_peak_bytes(const kiln_engine *engine, double *bytes_per_second,
                                             kiln_error *error);

#endif
