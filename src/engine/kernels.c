/* The kernels that a plan holds for any of its targets, present or not. */
#include "base/text.h"
#include "engine/targets.h"
#include "kiln/inspect.h"
#include "runtime/engine.h"

kiln_status kiln_engine_list_kernels(const kiln_engine *engine, const char *target,
                                     kiln_kernel_fn *report, void *user, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(target);
    KILN_REQUIRE(report);
    const kiln_program *program = kiln_find_program(&engine->plan, target);
    if (!program) kiln_raise(KILN_ERROR_ARGUMENT, "the plan holds no program for %s", target);
    KILN_EACH (layer, &program->layers) {
        kiln_text name = {.arena = kiln_scratch()};
        for (size_t i = 0; i < layer->origin.count; i++)
            kiln_append(&name, "%s%s", i ? " + " : "", layer->origin.items[i]->name);
        report(user, &(kiln_kernel_info){name.length ? name.data : layer->operations,
                                         layer->operations, layer->tactic, layer->precision});
    }
    return kiln_guard_leave();
}
