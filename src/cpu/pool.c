#include "cpu/pool.h"

#include "base/numbers.h"
#include "base/os.h"

#include <math.h>
#include <stdatomic.h>

/* Long enough to bridge the small layers that the caller runs alone. */
static const double SPIN_SECONDS = 300e-6;
enum { SPINS_BEFORE_YIELDS = 512, SPINS_BETWEEN_YIELDS = 128 };

/* A word holds a job's number above a count of its shares, each of which is one task unless there
 * are too many for that. */
enum { JOB_SHIFT = 16, MOST_SHARES = (1 << JOB_SHIFT) - 1 };

/* Moving a cache line between cores takes as long as a small task, so the caller starts a job by
 * writing one line, and a thread that needs no help writes only its own. */
typedef struct {
    _Atomic uint64_t taken; /* of its stretch, in the last job that any was taken of */
    char taken_apart[120];
    _Atomic uint64_t finished; /* shares, over all jobs */
    kiln_pool_threads *pool;
    kiln_thread thread;
    char finished_apart[120];
} member;

struct kiln_pool_threads {
    _Atomic uint64_t job;
    kiln_pool_task *task;
    const void *user;
    int64_t count;
    member *members;
    int size, started;
    atomic_bool stopping;
    char own_cache_lines[128];
    uint64_t issued;                 /* shares, over all jobs */
    atomic_uint held_in, started_in; /* a process's generation; 0 for none */
    atomic_int sleepers;
    kiln_mutex lock;
    kiln_condition wake;
};

static void relax(unsigned spins) {
    if (spins >= SPINS_BEFORE_YIELDS && spins % SPINS_BETWEEN_YIELDS == 0) kiln_thread_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns the place of the next share in the owner's stretch, or -1. A thread that comes late finds
 * that all are taken or that a later job has begun, so the caller need not wait for it. */
static int64_t take(member *owner, uint64_t job, int64_t length) {
    const uint64_t none = job & ~(uint64_t)MOST_SHARES;
    for (uint64_t seen = owner->taken;;) {
        uint64_t next = seen > none ? seen : none;
        if (next >= none + (uint64_t)length) return -1;
        if (atomic_compare_exchange_weak(&owner->taken, &seen, next + 1))
            return (int64_t)(next - none);
    }
}

static void work(kiln_pool_threads *pool, uint64_t job, int thread) {
    const int shares = (int)(job & MOST_SHARES), owners = (int)kiln_min(shares, pool->size);
    member *self = &pool->members[thread];
    for (int turn = 0, owner = thread; turn < owners && thread < owners; turn++) {
        const int first = shares * owner / owners, length = shares * (owner + 1) / owners - first;
        uint64_t finished = 0;
        for (int64_t at; (at = take(&pool->members[owner], job, length)) >= 0; finished++) {
            const int64_t count = pool->count, end = count * (first + at + 1) / shares;
            for (int64_t index = count * (first + at) / shares; index < end; index++)
                pool->task(pool->user, index, thread);
        }
        if (finished)
            atomic_store_explicit(&self->finished, self->finished + finished, memory_order_release);
        if (++owner == owners) owner = 0;
    }
}

static bool is_finished(const kiln_pool_threads *pool) {
    uint64_t finished = 0;
    for (int i = 0; i < pool->size; i++) finished += pool->members[i].finished;
    return finished == pool->issued;
}

static bool has_news(kiln_pool_threads *pool, uint64_t last_job) {
    return pool->job != last_job || pool->stopping;
}

static void await_news(kiln_pool_threads *pool, uint64_t last_job) {
    double deadline = INFINITY;
    for (unsigned spins = 1; spins % SPINS_BETWEEN_YIELDS || kiln_seconds() < deadline; spins++) {
        if (has_news(pool, last_job)) return;
        if (spins == SPINS_BETWEEN_YIELDS) deadline = kiln_seconds() + SPIN_SECONDS;
        relax(spins);
    }
    kiln_mutex_lock(&pool->lock);
    pool->sleepers++;
    while (!has_news(pool, last_job)) kiln_condition_wait(&pool->wake, &pool->lock);
    pool->sleepers--;
    kiln_mutex_unlock(&pool->lock);
}

static void serve(void *argument) {
    member *self = argument;
    kiln_pool_threads *pool = self->pool;
    for (uint64_t job = 0; !pool->stopping;) {
        await_news(pool, job);
        job = pool->job;
        work(pool, job, (int)(self - pool->members));
    }
}

static void wake_all(kiln_pool_threads *pool) {
    kiln_mutex_lock(&pool->lock);
    kiln_condition_broadcast(&pool->wake);
    kiln_mutex_unlock(&pool->lock);
}

/* Where the system refuses a thread, the others take its share. */
static void start(kiln_pool_threads *pool) {
    pool->job = pool->issued = 0;
    for (int i = 0; i < pool->size; i++) pool->members[i].taken = pool->members[i].finished = 0;
    pool->sleepers = 0;
    pool->lock = (kiln_mutex){0};
    pool->wake = (kiln_condition){0};
    for (pool->started = 1; pool->started < pool->size; pool->started++) {
        member *next = &pool->members[pool->started];
        next->pool = pool;
        next->thread = (kiln_thread){serve, next};
        if (!kiln_thread_start(&next->thread)) break;
    }
    pool->started_in = kiln_process_generation();
}

static void stop(void *argument) {
    kiln_pool_threads *pool = argument;
    if (pool->started_in != kiln_process_generation()) return;
    pool->stopping = true;
    wake_all(pool);
    for (int i = 1; i < pool->started; i++) kiln_thread_join(&pool->members[i].thread);
}

kiln_pool_threads *kiln_pool_create(kiln_arena *arena, int threads) {
    kiln_pool_threads *pool = KILN_NEW(arena, kiln_pool_threads, 1);
    pool->size = threads;
    pool->members = KILN_NEW(arena, member, (size_t)threads);
    kiln_arena_defer(arena, stop, pool);
    return pool;
}

void kiln_pool_run(kiln_pool_threads *pool, int64_t count, kiln_pool_task *task, const void *user) {
    unsigned now = kiln_process_generation();
    if (count < 2 || pool->size < 2 || atomic_exchange(&pool->held_in, now) == now) {
        for (int64_t index = 0; index < count; index++) task(user, index, 0);
        return;
    }
    if (pool->started_in != now) start(pool);
    pool->task = task;
    pool->user = user;
    pool->count = count;
    const uint64_t shares = (uint64_t)kiln_min(count, MOST_SHARES);
    const uint64_t job = (pool->job | MOST_SHARES) + 1 + shares;
    pool->issued += shares;
    pool->job = job;
    if (pool->sleepers) wake_all(pool);
    work(pool, job, 0);
    for (unsigned spins = 1; !is_finished(pool); spins++) relax(spins);
    atomic_store_explicit(&pool->held_in, 0, memory_order_release);
}
