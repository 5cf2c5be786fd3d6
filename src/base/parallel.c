#include "base/machine.h"
#include "base/numbers.h"
#include "base/threads.h"

#include <stdatomic.h>

typedef struct {
    void (*task)(void *user, size_t index);
    void *user;
    size_t count;
    atomic_size_t next;
    atomic_bool failed;
    kiln_error first_failure;
} job;

static kiln_status run_task(const job *work, size_t index, kiln_error *error) {
    KILN_GUARD(error);
    work->task(work->user, index);
    return kiln_guard_leave();
}

static void take_tasks(void *argument) {
    job *work = argument;
    kiln_error error;
    for (size_t index; !work->failed && (index = work->next++) < work->count;)
        if (run_task(work, index, &error) && !atomic_exchange(&work->failed, true))
            work->first_failure = error;
}

void kiln_parallel(int threads, size_t count, void (*task)(void *user, size_t index), void *user) {
    enum { MOST_HELPERS = 127, STACK_BYTES = 16 << 20 /* NVRTC recurses deeply */ };
    job work = {.task = task, .user = user, .count = count};
    if (threads <= 0 && count > 1) threads = kiln_core_count();
    int64_t wanted = kiln_min(kiln_min(threads, (int64_t)count) - 1, MOST_HELPERS), started = 0;
    kiln_thread helpers[MOST_HELPERS];
    for (; started < wanted; started++) {
        helpers[started] = (kiln_thread){take_tasks, &work, STACK_BYTES};
        if (!kiln_thread_start(&helpers[started])) break;
    }
    take_tasks(&work);
    while (started) kiln_thread_join(&helpers[--started]);
    if (work.failed) kiln_raise(work.first_failure.code, "%s", work.first_failure.message);
}
