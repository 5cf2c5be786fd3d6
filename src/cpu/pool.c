#include "cpu/pool.h"

#include "base/os.h"

#include <stdatomic.h>

/* Long enough to bridge the small layers that the caller runs alone. */
static const double SPIN_SECONDS = 300e-6;
enum { SPINS_BETWEEN_YIELDS = 128 };

/* The state word holds a job's number, whether it may still be joined, and how many have joined.
 * The caller thus never waits for a thread that is slow to wake. */
enum { JOINED_MASK = 0xffff, OPEN = 0x10000, JOB_SHIFT = 17 };

typedef struct {
    _Atomic int64_t next;
    int64_t end;
    kiln_pool_threads *pool;
    kiln_thread thread;
    char own_cache_lines[72];
} member;

struct kiln_pool_threads {
    _Atomic uint64_t state;
    kiln_pool_task *task;
    const void *user;
    member *members;
    int size, started;
    atomic_bool stopping;
    char own_cache_lines[128];
    atomic_uint held_in, started_in; /* a process's generation; 0 for none */
    atomic_int sleepers;
    kiln_mutex lock;
    kiln_condition wake;
};

static void relax(unsigned spins) {
    if (spins % SPINS_BETWEEN_YIELDS == 0) kiln_thread_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work(kiln_pool_threads *pool, int thread) {
    for (int turn = 0; turn < pool->size; turn++) {
        member *owner = &pool->members[(thread + turn) % pool->size];
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            int64_t index = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            if (index < owner->end) pool->task(pool->user, index, thread);
        }
    }
}

static bool has_news(kiln_pool_threads *pool, uint64_t last_job) {
    return pool->state >> JOB_SHIFT != last_job || pool->stopping;
}

static void await_news(kiln_pool_threads *pool, uint64_t last_job) {
    double deadline = kiln_seconds() + SPIN_SECONDS;
    for (unsigned spins = 1; spins % SPINS_BETWEEN_YIELDS || kiln_seconds() < deadline; spins++) {
        if (has_news(pool, last_job)) return;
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
    for (uint64_t last_job = 0; !pool->stopping;) {
        await_news(pool, last_job);
        uint64_t state = pool->state;
        while (state & OPEN && !atomic_compare_exchange_weak(&pool->state, &state, state + 1)) {
        }
        last_job = state >> JOB_SHIFT;
        if (!(state & OPEN)) continue;
        work(pool, (int)(self - pool->members));
        pool->state--;
    }
}

static void wake_all(kiln_pool_threads *pool) {
    kiln_mutex_lock(&pool->lock);
    kiln_condition_broadcast(&pool->wake);
    kiln_mutex_unlock(&pool->lock);
}

/* Where the system refuses a thread, the others take its share. */
static void start(kiln_pool_threads *pool) {
    pool->state = 0;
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
    for (int i = 0; i < pool->size; i++) {
        atomic_store_explicit(&pool->members[i].next, count * i / pool->size, memory_order_relaxed);
        pool->members[i].end = count * (i + 1) / pool->size;
    }
    pool->state += (1U << JOB_SHIFT) + OPEN;
    if (pool->sleepers) wake_all(pool);
    work(pool, 0);
    pool->state -= OPEN;
    for (unsigned spins = 1; pool->state & JOINED_MASK; spins++) relax(spins);
    pool->held_in = 0;
}
