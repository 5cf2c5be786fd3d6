/* NVTX ranges, for Nsight Systems. */
#include "base/library.h"
#include "base/threads.h"
#include "inspect/layers.h"
#include "kiln/inspect.h"

static int (*push_range)(const char *name);
static int (*pop_range)(void);

static void find_nvtx(void) {
    kiln_library *library = NULL;
    for (const char *const *name = kiln_libraries.nvtx; *name && !library; name++)
        library = kiln_library_open(*name, NULL);
    if (!library) return;
    kiln_library_find(library, "nvtxRangePushA", (void *)&push_range);
    kiln_library_find(library, "nvtxRangePop", (void *)&pop_range);
}

static void run_in_ranges(void *user, kiln_context *context, uint32_t first, uint32_t count) {
    (void)user;
    const kiln_engine *engine = context->engine;
    for (uint32_t at = first, taken; at < first + count; at += taken) {
        taken = kiln_launches_in_layer(engine->program, at, first + count);
        push_range(engine->kernels[engine->program->launches.items[at].layer].name);
        kiln_run_launches(context, at, taken);
        pop_range();
    }
}

kiln_status kiln_context_set_nvtx(kiln_context *context, int32_t enabled, kiln_error *error) {
    static kiln_once once;
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    if (enabled) kiln_call_once(&once, find_nvtx);
    if (enabled && !(push_range && pop_range))
        kiln_raise(KILN_ERROR_DEVICE,
                   "NVTX ranges need %s or %s; add the CUDA toolkit's folder of libraries to %s",
                   kiln_libraries.nvtx[0], kiln_libraries.nvtx[1], kiln_libraries.loader_variable);
    context->run_segment = enabled ? run_in_ranges : NULL;
    return kiln_guard_leave();
}
