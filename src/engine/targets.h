/* Choosing a device, and the plan's program for it. */
#pragma once

#include "config/config.h"
#include "runtime/engine.h"

/* Opens the config's device, and logs the choice. If the caller `must_compile`, a GPU without NVRTC
 * is not usable, and "auto" passes over it. */
kiln_device *kiln_open_device(kiln_arena *arena, const kiln_config *config, bool must_compile);

/* The plan's program for this target, or NULL. */
kiln_program *kiln_find_program(const kiln_plan *plan, const char *target);

/* That for the target, else the nearest older one that it can run, else NULL. */
kiln_program *kiln_program_for(const kiln_plan *plan, const kiln_target *target);

/* Compiles the engine's graph for its device, in place of the plan's program for that target. */
void kiln_add_program(kiln_engine *engine, const kiln_config *config, const kiln_program *earlier);

/* Starts the plan's program for the engine's device, and binds the plugins. */
void kiln_finish_engine(kiln_engine *engine, const kiln_config *config);

/* Adds the config's targets other than the engine's own. `earlier` may be NULL. */
void kiln_add_targets(kiln_engine *engine, const kiln_config *config, const kiln_plan *earlier);
