/* What the fuzzers share. Any refusal is fine, except one that admits a fault of ours. */
#pragma once

#include "base/os.h"
#include "kiln/kiln.h"
#include "plan/plan.h"

/* Each fuzzer defines this. It runs under a guard. */
void fuzz(kiln_bytes input);

/* Raises the error of a public call that failed. */
#define CALL(function, ...)                                                                        \
    do {                                                                                           \
        kiln_error error_;                                                                         \
        if (function(__VA_ARGS__, &error_)) kiln_raise(error_.code, "%s", error_.message);         \
    } while (0)

/* One CPU thread, and no timing. The owner may be NULL. */
kiln_config *create_config(kiln_arena *owner);
const kiln_config *plain_config(void);

/* What builds must also come back from its plan. */
void demand_readable(const kiln_plan *plan);

/* These release what they are given. */
void release_network(void *network);
void build_and_run(kiln_network *network, const kiln_config *config);
void run_engine(kiln_engine *engine);
