/* Threads and locks. A once, mutex or condition starts as {0}, and needs no cleanup. */
#pragma once

#include "base/error.h"

typedef struct {
    void *state;
} kiln_once;

/* Other callers wait until the first has returned. `function` never raises. */
void kiln_call_once(kiln_once *once, void (*function)(void));

typedef struct {
    uint64_t state[6];
} kiln_mutex;

/* Not recursive. Never raise while holding one. */
void kiln_mutex_lock(kiln_mutex *mutex);
void kiln_mutex_unlock(kiln_mutex *mutex);

typedef struct {
    uint64_t state[6];
} kiln_condition;

/* A wait may end for no reason. */
void kiln_condition_wait(kiln_condition *condition, kiln_mutex *mutex);
void kiln_condition_broadcast(kiln_condition *condition);

typedef struct {
    void (*run)(void *user); /* it has no guard to raise to */
    void *user;
    size_t stack_bytes; /* 0 for the system's default */
    uintptr_t handle;
} kiln_thread;

/* False if the system refuses. `thread` must stay in place until it is joined. It takes none of the
 * signals that are sent to the process. */
bool kiln_thread_start(kiln_thread *thread);
void kiln_thread_join(kiln_thread *thread);
void kiln_thread_yield(void);

/* No two living threads have the same. */
uintptr_t kiln_thread_id(void);

/* Never 0. It changes in the child of a fork, where the other threads are gone and their locks mean
 * nothing. */
unsigned kiln_process_generation(void);

/* Runs task(user, 0..count-1) on up to `threads` (0: every core) threads, the caller's among them.
 * Each call has a guard of its own, and the first failure is raised here. For builds and loads;
 * running a network uses the CPU back end's pool. */
void kiln_parallel(int threads, size_t count, void (*task)(void *user, size_t index), void *user);
