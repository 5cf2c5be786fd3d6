/* NVTX ranges, for Nsight Systems. */
#include "inspect/layers.h"
#include "kiln/inspect.h"

#include <dlfcn.h>
#include <pthread.h>

static int (*push_range)(const char *name);
static int (*pop_range)(void);

static void find_nvtx(void) {
    void *library = dlopen("libnvtx3interop.so.1", RTLD_NOW);
    if (!library) library = dlopen("libnvToolsExt.so.1", RTLD_NOW);
    if (!library) return;
    *(void **)&push_range = dlsym(library, "nvtxRangePushA");
    *(void **)&pop_range = dlsym(library, "nvtxRangePop");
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
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    KILN_GUARD(error);
    KILN_REQUIRE(context);
    if (enabled) pthread_once(&once, find_nvtx);
    if (enabled && !(push_range && pop_range))
        kiln_raise(KILN_ERROR_DEVICE,
                   "NVTX ranges need libnvtx3interop.so.1 or libnvToolsExt.so.1; "
                   "add the CUDA toolkit's lib64 folder to LD_LIBRARY_PATH");
    context->run_segment = enabled ? run_in_ranges : NULL;
    return kiln_guard_leave();
}
