/* What the saving of an engine needs from its building and loading. */
#pragma once

#include "config/config.h"
#include "runtime/engine.h"

/* Remembers the files that the config names, so that no save replaces one. */
void kiln_note_input_files(kiln_engine *engine, const kiln_config *config);

/* Writes a plan to a file, whole or not at all. */
void kiln_save_plan(const kiln_plan *plan, const char *path, bool durable);
