#include "base/threads.h"

#include "base/windows/system.h"

#include <process.h>

/* The initialiser of each is all zeros. */
_Static_assert(sizeof(INIT_ONCE) <= sizeof(kiln_once) && sizeof(SRWLOCK) <= sizeof(kiln_mutex) &&
                   sizeof(CONDITION_VARIABLE) <= sizeof(kiln_condition),
               "threads.h leaves room for the system's types");

void kiln_call_once(kiln_once *once, void (*function)(void)) {
    BOOL is_first;
    if (!InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL) || !is_first) return;
    function();
    InitOnceComplete((INIT_ONCE *)once, 0, NULL);
}

void kiln_mutex_lock(kiln_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void kiln_mutex_unlock(kiln_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void kiln_condition_wait(kiln_condition *condition, kiln_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

void kiln_condition_broadcast(kiln_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

static unsigned __stdcall enter(void *argument) {
    const kiln_thread *thread = argument;
    thread->run(thread->user);
    return 0;
}

bool kiln_thread_start(kiln_thread *thread) {
    enum { USUAL_STACK = 8 << 20 }; /* Linux's; the host program's may be an eighth of that */
    unsigned stack = thread->stack_bytes ? (unsigned)thread->stack_bytes : USUAL_STACK;
    thread->handle =
        _beginthreadex(NULL, stack, enter, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread->handle;
}

void kiln_thread_join(kiln_thread *thread) {
    WaitForSingleObject((HANDLE)thread->handle, INFINITE);
    CloseHandle((HANDLE)thread->handle);
}

void kiln_thread_yield(void) { SwitchToThread(); }
uintptr_t kiln_thread_id(void) { return GetCurrentThreadId(); }

/* Windows has no fork. */
unsigned kiln_process_generation(void) { return 1; }
