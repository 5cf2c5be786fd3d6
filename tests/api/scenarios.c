/* Uses of the C API, each run in a process of its own: api_scenarios NAME MODEL DEVICE [COUNT] */
#include "base/arena.h"
#include "base/threads.h"
#include "subject.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int repeats;

static kiln_context *new_context(kiln_engine *engine) {
    kiln_context *context = NULL;
    OK(kiln_context_create(engine, &context, &error));
    return context;
}

static bool says(kiln_status status, kiln_status wanted, const char *words) {
    return status == wanted && strstr(error.message, words);
}

static void mistakes_are_named(kiln_engine *engine, kiln_context *context) {
    (void)engine;
    float x[MOST_ELEMENTS + WIDTH] = {0}, y[WIDTH];
    kiln_tensor wrong = {KILN_INT32, 2, {1, WIDTH}, x};
    const kiln_status bad = KILN_ERROR_ARGUMENT;
    CHECK(says(kiln_context_run(context, &error), bad, "\"x\" has not been given"));
    CHECK(says(kiln_context_set_input(context, "z", &wrong, &error), bad, "it has \"x\""));
    CHECK(says(kiln_context_set_input(context, "x", &wrong, &error), bad, "float32, not int32"));
    wrong = (kiln_tensor){KILN_FLOAT32, 2, {1, 3}, x};
    CHECK(says(kiln_context_set_input(context, "x", &wrong, &error), bad, "x 16, not 1x3"));
    OK(set_input(context, x, MOST_ROWS + 1, KILN_MEMORY_HOST));
    CHECK(says(kiln_context_run(context, &error), bad, "range 0x16 to 64x16"));
    OK(set_input(context, NULL, 2, KILN_MEMORY_HOST));
    CHECK(says(kiln_context_run(context, &error), bad, "no data"));
    OK(set_input(context, x, 2, KILN_MEMORY_HOST));
    OK(kiln_context_set_output(context, "y", y, sizeof y, KILN_MEMORY_HOST, &error));
    CHECK(says(kiln_context_run(context, &error), bad, "needs 128 bytes"));
    CHECK(kiln_context_run(NULL, NULL) == bad);
    OK(kiln_context_set_output(context, "y", NULL, 0, KILN_MEMORY_HOST, &error));
    OK(run_and_check(context, 2, 0));
}

static void shapes_come_before_data(kiln_engine *engine, kiln_context *context) {
    (void)engine;
    kiln_tensor y, where;
    OK(set_input(context, NULL, 5, KILN_MEMORY_HOST));
    OK(kiln_context_get_output(context, "y", &y, &error));
    OK(kiln_context_get_output(context, "where", &where, &error));
    CHECK(y.shape[0] == 5 && !y.data && where.shape[0] == 1 && where.shape[1] == -1);
    OK(run_and_check(context, 5, 0));
    OK(set_input(context, NULL, 5, KILN_MEMORY_HOST));
    OK(kiln_context_get_output(context, "where", &where, &error));
    CHECK(where.shape[1] == -1);
    OK(run_and_check(context, 0, 0));
}

static char *device_memory(kiln_engine *engine, size_t size, kiln_allocation **allocation) {
    void *data = NULL;
    OK(kiln_allocation_create(engine, size, allocation, &data, &error));
    return data;
}

/* The same shape each time, so that a GPU's graph is updated in place. */
static void addresses_may_move_and_overlap(kiln_engine *engine, kiln_context *context) {
    enum { ROWS = 9, BYTES = ROWS * WIDTH * sizeof(float) };
    const size_t places[][2] = {{0, 1024}, {0, 1024}, {0, 1024}, {1024, 0}, {2048, 0},
                                {4, 1028}, {0, 0},    {0, 64},   {0, 1024}};
    kiln_allocation *allocation;
    char *base = device_memory(engine, 4096, &allocation);
    for (size_t i = 0; i < KILN_COUNT(places); i++) {
        float x[ROWS * WIDTH], y[ROWS * WIDTH];
        char *in = base + places[i][0], *out = base + places[i][1];
        fill_input(x, ROWS, (int)i);
        OK(kiln_engine_copy(engine, in, x, BYTES, NULL, &error));
        OK(set_input(context, (void *)in, ROWS, KILN_MEMORY_DEVICE));
        OK(kiln_context_set_output(context, "y", out, BYTES, KILN_MEMORY_DEVICE, &error));
        OK(kiln_context_enqueue(context, NULL, &error));
        OK(kiln_engine_copy(engine, y, out, BYTES, NULL, &error));
        CHECK(is_right(x, y, ROWS));
    }
    kiln_allocation_release(allocation);
}

static void the_arena_may_be_lent(kiln_engine *engine, kiln_context *context) {
    size_t size = 0;
    kiln_allocation *allocation;
    OK(run_and_check(context, 40, 0));
    OK(kiln_context_arena_size(context, &size, &error));
    char *arena = device_memory(engine, size, &allocation);
    CHECK(
        says(kiln_context_set_arena(context, arena + 8, size, &error), KILN_ERROR_ARGUMENT, "256"));
    OK(kiln_context_set_arena(context, arena, size, &error));
    for (int seed = 0; seed < 3; seed++) OK(run_and_check(context, 40, seed));
    CHECK(says(run_and_check(context, 64, 0), KILN_ERROR_ARGUMENT, "were lent"));
    OK(kiln_context_set_arena(context, NULL, 0, &error));
    kiln_allocation_release(allocation);
    OK(run_and_check(context, 40, 4));
}

static void a_repeated_run_allocates_nothing(kiln_engine *engine, kiln_context *context) {
    (void)engine;
    for (int turn = 0; turn < 5; turn++) {
        if (turn == 3) kiln_fail_allocation(1);
        OK(run_and_check(context, 7, 0));
        OK(run_and_check(context, 30, 0));
    }
    kiln_fail_allocation(0);
}

static void out_of_memory_is_survived(kiln_engine *engine, kiln_context *context) {
    kiln_allocation *allocation;
    void *data;
    CHECK(says(kiln_allocation_create(engine, (size_t)1 << 50, &allocation, &data, &error),
               KILN_ERROR_MEMORY, "out of"));
    OK(run_and_check(context, 3, 0));
}

static int32_t cancel_at(void *calls_left, const char *stage, int64_t done, int64_t total) {
    CHECK(stage && done <= total);
    return (*(int *)calls_left)-- == 0;
}

static void a_build_can_be_cancelled(kiln_engine *engine, kiln_context *context) {
    (void)context;
    kiln_config *config;
    kiln_network *network;
    OK(make_config(&config));
    OK(kiln_network_read(model_path, NULL, &network, &error));
    int patience = 0;
    for (kiln_status status = KILN_ERROR_CANCELLED; status; patience++) {
        int calls_left = patience;
        kiln_config_set_progress(config, cancel_at, &calls_left);
        status = kiln_build(network, config, &engine, &error);
        CHECK(calls_left < 0 ? status == KILN_ERROR_CANCELLED && !engine : status == KILN_OK);
    }
    CHECK(patience > 1);
    kiln_engine_release(engine);
    kiln_network_release(network);
    kiln_config_release(config);
}

static kiln_status load_and_run(const void *plan, size_t size) {
    kiln_config *config = NULL;
    kiln_engine *engine = NULL;
    kiln_context *context = NULL;
    const char *json;
    kiln_status status = make_config(&config);
    if (!status) status = kiln_engine_load_bytes(plan, size, config, &engine, &error);
    if (!status) status = kiln_engine_describe(engine, &json, &error);
    if (!status) status = kiln_context_create(engine, &context, &error);
    kiln_config_release(config);
    kiln_engine_release(engine); /* before its context, as is allowed */
    for (int turn = 0; !status && turn < 3; turn++) status = run_and_check(context, 5, turn);
    if (status && context) OK(run_and_check(context, 5, 0)); /* a failure leaves it usable */
    kiln_context_release(context);
    return status;
}

static kiln_status whole_life(void) {
    char plan[1 << 20];
    size_t size = sizeof plan;
    kiln_engine *engine = NULL;
    kiln_status status = try_build(&engine);
    if (!status) status = kiln_engine_save_bytes(engine, plan, &size, &error);
    kiln_engine_release(engine);
    return status ? status : load_and_run(plan, size);
}

static void any_allocation_may_fail(kiln_engine *engine, kiln_context *context) {
    (void)engine, (void)context;
    fail_each_allocation(whole_life, repeats);
}

static void run_many(void *engine) {
    kiln_context *context = new_context(engine);
    const char *json;
    OK(kiln_engine_describe(engine, &json, &error));
    for (int turn = 0; turn < repeats; turn++) OK(run_and_check(context, turn % 5 * 16, turn));
    kiln_context_release(context);
}

static void build_and_run(void *unused) {
    (void)unused;
    OK(whole_life());
}

static void threads_share_an_engine(kiln_engine *engine, kiln_context *context) {
    (void)context;
    kiln_thread threads[10];
    for (size_t i = 0; i < KILN_COUNT(threads); i++) {
        threads[i] = (kiln_thread){i < 8 ? run_many : build_and_run, engine};
        CHECK(kiln_thread_start(&threads[i]));
    }
    for (size_t i = 0; i < KILN_COUNT(threads); i++) kiln_thread_join(&threads[i]);
}

static void churn(kiln_context *context, const void *plan, size_t size, int runs) {
    for (int turn = 0; turn < runs; turn++) {
        OK(run_and_check(context, turn / 3 * 29 % (MOST_ROWS + 1), turn));
        if (turn % 100 == 0) OK(load_and_run(plan, size));
    }
}

static void memory_does_not_grow(kiln_engine *engine, kiln_context *context) {
    size_t size = 0;
    OK(kiln_engine_save_bytes(engine, NULL, &size, &error));
    void *plan = calloc(size, 1);
    OK(kiln_engine_save_bytes(engine, plan, &size, &error));
    churn(context, plan, size, 1000);
    size_t own = library_bytes(), device = device_bytes(), host = host_bytes(),
           mapped = mapped_bytes();
    churn(context, plan, size, repeats);
    printf("growth in bytes: the library's %td, heap %td, address space %td, device %td\n",
           (ptrdiff_t)(library_bytes() - own), (ptrdiff_t)(host_bytes() - host),
           (ptrdiff_t)(mapped_bytes() - mapped), (ptrdiff_t)(device_bytes() - device));
    CHECK(library_bytes() < own + HEAP_NOISE && (device || mapped_bytes() < mapped + (1 << 20)));
    /* The driver keeps heaps of its own, which settle slowly. */
    CHECK(host_bytes() < host + (device ? 2 << 20 : HEAP_NOISE));
    CHECK(device_bytes() <= device);
    free(plan);
}

static bool is_refused(const void *plan, size_t size, const kiln_config *config) {
    kiln_engine *engine;
    return kiln_engine_load_bytes(plan, size, config, &engine, &error) == KILN_ERROR_PLAN;
}

/* Gives each byte every `repeats`th other value. */
static void every_damaged_plan_is_refused(kiln_engine *engine, kiln_context *context) {
    (void)context;
    static unsigned char plan[1 << 20];
    size_t size = sizeof plan;
    kiln_config *config;
    OK(make_config(&config));
    OK(kiln_engine_save_bytes(engine, plan, &size, &error));
    for (size_t at = 0; at < size; at++) {
        CHECK(is_refused(plan, at, config));
        for (int change = 1; change < 256; change += repeats) {
            plan[at] ^= change;
            CHECK(is_refused(plan, size, config));
            plan[at] ^= change;
        }
    }
    OK(load_and_run(plan, size));
    kiln_config_release(config);
}

static void count_sample(void *counts, const kiln_sample *sample) {
    CHECK(sample->enqueue_start <= sample->enqueue_end && sample->start <= sample->compute_start);
    CHECK(sample->compute_start < sample->compute_end && sample->compute_end <= sample->end);
    ((int *)counts)[sample->context]++;
}

static void measuring_leaves_right_outputs(kiln_engine *engine, kiln_context *context) {
    float x[8 * WIDTH];
    fill_input(x, 8, 0);
    kiln_context *contexts[] = {context, new_context(engine)};
    for (int i = 0; i < 2; i++) OK(set_input(contexts[i], x, 8, KILN_MEMORY_HOST));
    for (int transfers = 0; transfers < 2; transfers++) {
        int counts[2] = {0};
        kiln_bench_options options = {sizeof options, .min_runs = 5, .transfers = transfers};
        OK(kiln_bench(contexts, 2, &options, count_sample, counts, &error));
        CHECK(counts[0] == 5 && counts[1] == 5);
    }
    kiln_kernel_cost costs[32];
    OK(kiln_context_profile(context, costs, KILN_COUNT(costs), &error));
    double flops = 0;
    for (size_t i = 0; kiln_engine_kernel(engine, i); i++) flops += costs[i].flops;
    CHECK(flops >= 3 * 2 * 8 * WIDTH * WIDTH && costs[0].calls == 1 && costs[0].microseconds > 0);
    for (int i = 0; i < 2; i++) {
        kiln_tensor y;
        OK(kiln_context_get_output(contexts[i], "y", &y, &error));
        CHECK(is_right(x, y.data, 8));
    }
    kiln_context_release(contexts[1]);
}

#define SCENARIO(name)                                                                             \
    { #name, name }
static const struct {
    const char *name;
    void (*run)(kiln_engine *engine, kiln_context *context);
} scenarios[] = {
    SCENARIO(mistakes_are_named),
    SCENARIO(shapes_come_before_data),
    SCENARIO(addresses_may_move_and_overlap),
    SCENARIO(the_arena_may_be_lent),
    SCENARIO(a_repeated_run_allocates_nothing),
    SCENARIO(out_of_memory_is_survived),
    SCENARIO(a_build_can_be_cancelled),
    SCENARIO(any_allocation_may_fail),
    SCENARIO(threads_share_an_engine),
    SCENARIO(memory_does_not_grow),
    SCENARIO(every_damaged_plan_is_refused),
    SCENARIO(measuring_leaves_right_outputs),
};

int main(int count, char **arguments) {
    CHECK(count >= 4);
    model_path = arguments[2];
    device_name = arguments[3];
    repeats = count > 4 ? (int)strtol(arguments[4], NULL, 10) : 1;
    size_t chosen = 0;
    while (strcmp(scenarios[chosen].name, arguments[1]) != 0)
        CHECK(++chosen < KILN_COUNT(scenarios));
    kiln_engine *engine = build_engine();
    kiln_context *context = new_context(engine);
    scenarios[chosen].run(engine, context);
    kiln_context_release(context);
    kiln_engine_release(engine);
    return 0;
}
