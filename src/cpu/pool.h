/* The threads that run a network. */
#pragma once

#include "base/arena.h"

typedef struct kiln_pool_threads kiln_pool_threads;

/* `thread` is below the pool's size, and no two running tasks share one. Tasks never raise. */
typedef void kiln_pool_task(const void *user, int64_t index, int thread);

/* `threads` counts the caller's. The others start at first use, and again after a fork. */
kiln_pool_threads *kiln_pool_create(kiln_arena *arena, int threads);

/* Runs tasks 0..count-1. Each thread begins on its own stretch of them, so that one layer's results
 * are in the right cache for the next, and then helps the rest. While another caller has the pool,
 * this one works alone. */
void kiln_pool_run(kiln_pool_threads *pool, int64_t count, kiln_pool_task *task, const void *user);
