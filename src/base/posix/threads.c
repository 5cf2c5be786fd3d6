#include "base/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

/* In Linux's C libraries, the initialiser of each is all zeros. */
_Static_assert(sizeof(pthread_once_t) <= sizeof(kiln_once) &&
                   sizeof(pthread_mutex_t) <= sizeof(kiln_mutex) &&
                   sizeof(pthread_cond_t) <= sizeof(kiln_condition) &&
                   sizeof(pthread_t) <= sizeof(uintptr_t),
               "threads.h leaves room for the system's types");

void kiln_call_once(kiln_once *once, void (*function)(void)) {
    pthread_once((pthread_once_t *)once, function);
}

void kiln_mutex_lock(kiln_mutex *mutex) { pthread_mutex_lock((pthread_mutex_t *)mutex); }
void kiln_mutex_unlock(kiln_mutex *mutex) { pthread_mutex_unlock((pthread_mutex_t *)mutex); }

void kiln_condition_wait(kiln_condition *condition, kiln_mutex *mutex) {
    pthread_cond_wait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex);
}

void kiln_condition_broadcast(kiln_condition *condition) {
    pthread_cond_broadcast((pthread_cond_t *)condition);
}

static void *enter(void *argument) {
    const kiln_thread *thread = argument;
    thread->run(thread->user);
    return NULL;
}

bool kiln_thread_start(kiln_thread *thread) {
    /* A fault whose signal is blocked would end the process, whatever handler it has. */
    static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (thread->stack_bytes) pthread_attr_setstacksize(&attributes, thread->stack_bytes);
    pthread_t handle;
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    bool started = !pthread_create(&handle, &attributes, enter, thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (started) thread->handle = (uintptr_t)handle;
    return started;
}

void kiln_thread_join(kiln_thread *thread) { pthread_join((pthread_t)thread->handle, NULL); }
void kiln_thread_yield(void) { sched_yield(); }
uintptr_t kiln_thread_id(void) { return (uintptr_t)pthread_self(); }

static atomic_uint generation = 1;
static void note_fork(void) { generation++; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

unsigned kiln_process_generation(void) {
    static kiln_once once;
    kiln_call_once(&once, watch_forks);
    return generation;
}
