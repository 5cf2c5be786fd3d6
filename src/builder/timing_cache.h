/* The winners of earlier timings. The file is text, with a checksum on each line, and is replaced
 * whole, so that processes may share it and a damaged line costs only itself. */
#pragma once

#include "config/config.h"
#include "target/target.h"

typedef struct kiln_timing_cache kiln_timing_cache;

typedef struct {
    const char *tactic; /* its text; NULL if nothing is known */
    int64_t nanoseconds;
} kiln_timing;

kiln_timing_cache *kiln_timing_cache_open(kiln_arena *arena, const kiln_target *target,
                                          const kiln_config *config);
/* `question` says what was compared. The cache adds the device and the release to it. */
kiln_timing kiln_timing_cache_find(const kiln_timing_cache *cache, uint64_t question);
void kiln_timing_cache_add(kiln_timing_cache *cache, uint64_t question, kiln_timing timing);
/* For a choice that is no tactic, such as how many streams suit a network; 0 if it is not known. */
int64_t kiln_timing_cache_number(const kiln_timing_cache *cache, uint64_t question);
void kiln_timing_cache_add_number(kiln_timing_cache *cache, uint64_t question, int64_t number);
/* Merges what was added into the file as it is now. */
void kiln_timing_cache_save(kiln_timing_cache *cache);
