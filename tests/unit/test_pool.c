#include "base/os.h"
#include "cpu/pool.h"
#include "expect.h"
#include "portable.h"

#include <stdatomic.h>

enum { THREADS = 4, TASKS = 61 };

typedef struct {
    atomic_int runs[TASKS], threads_seen;
} tally;

static void count_task(const void *user, int64_t index, int thread) {
    tally *t = (tally *)user;
    t->runs[index]++;
    t->threads_seen |= 1 << thread;
}

static bool runs_each_once(kiln_pool_threads *pool, int count) {
    tally t = {0};
    kiln_pool_run(pool, count, count_task, &t);
    for (int i = 0; i < TASKS; i++)
        if (t.runs[i] != (i < count)) return false;
    return t.threads_seen < 1 << THREADS;
}

/* Ends only once every thread has come. */
static void meet_task(const void *user, int64_t index, int thread) {
    count_task(user, index, thread);
    while (((const tally *)user)->threads_seen != (1 << THREADS) - 1) sleep_ms(1);
}

static void every_task_runs_once(void) {
    kiln_pool_threads *pool = kiln_pool_create(kiln_scratch(), THREADS);
    for (int turn = 0; turn < 2000; turn++) EXPECT(runs_each_once(pool, turn % (TASKS + 1)));
}

static void mark_task(const void *user, int64_t index, int thread) {
    (void)thread;
    ((char *)user)[index]++;
}

static void a_job_may_have_more_tasks_than_its_word_counts(void) {
    enum { MANY = 200003 };
    char *runs = KILN_NEW(kiln_scratch(), char, MANY + 1);
    kiln_pool_run(kiln_pool_create(kiln_scratch(), THREADS), MANY, mark_task, runs);
    for (int i = 0; i <= MANY; i++) EXPECT(runs[i] == (i < MANY));
}

static void call_often(void *pool, size_t index) {
    (void)index;
    for (int turn = 0; turn < 500; turn++) EXPECT(runs_each_once(pool, TASKS));
}

static void callers_may_overlap(void) {
    kiln_parallel(3, 3, call_often, kiln_pool_create(kiln_scratch(), THREADS));
}

static void idle_threads_sleep_and_wake(void) {
    kiln_pool_threads *pool = kiln_pool_create(kiln_scratch(), THREADS);
    kiln_pool_run(pool, THREADS, meet_task, &(tally){0});
    sleep_ms(50);
    double before = processor_seconds();
    sleep_ms(100);
    EXPECT(processor_seconds() - before < 0.01);
    kiln_pool_run(pool, THREADS, meet_task, &(tally){0});
}

#ifndef _WIN32
#include <sys/wait.h>

static void a_forked_child_has_threads_again(void) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_pool_threads *pool = kiln_pool_create(arena, THREADS);
    EXPECT(runs_each_once(pool, TASKS));
    for (int uses_pool = 0; uses_pool < 2; uses_pool++) {
        pid_t child = fork();
        if (!child) {
            alarm(30);
            if (uses_pool) kiln_pool_run(pool, THREADS, meet_task, &(tally){0});
            kiln_arena_destroy(arena);
            _exit(0);
        }
        int status;
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
    }
    EXPECT(runs_each_once(pool, TASKS));
}
#endif

int main(void) {
    int failures = 0;
#ifndef _WIN32
    alarm(120);
    failures = RUN(a_forked_child_has_threads_again);
#endif
    return failures + RUN(every_task_runs_once) + RUN(callers_may_overlap) +
           RUN(a_job_may_have_more_tasks_than_its_word_counts) + RUN(idle_threads_sleep_and_wake);
}
