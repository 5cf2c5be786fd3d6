/* Threads and failures, on a network large enough to use the thread pool, the tuner and most kinds
 * of kernel: api_ordeals NAME FOLDER DEVICE COUNT. test_ordeals.py fills the folder. */
#include "base/arena.h"
#include "subject.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { BATCH = 4, CHANNELS = 8, SIDE = 20, CLASSES = 10, RUNNERS = 8, BUILDERS = 2 };

static float images[BATCH][CHANNELS][SIDE][SIDE], answers[BATCH][CLASSES];
static int repeats;

static void read_file(const char *path, void *data, size_t size) {
    FILE *file = fopen(path, "rb");
    CHECK(file && fread(data, size, 1, file) == 1 && !fclose(file));
}

/* Checks the outputs unless the run fails, and copies them to `y`. */
static kiln_status classify(kiln_context *context, int count, float y[BATCH][CLASSES]) {
    kiln_tensor x = {KILN_FLOAT32, 4, {count, CHANNELS, SIDE, SIDE}, images};
    memset(y, 0, sizeof answers);
    kiln_status status = kiln_context_set_input(context, "x", &x, &error);
    if (!status)
        status = kiln_context_set_output(context, "y", y, sizeof answers, KILN_MEMORY_HOST, &error);
    if (!status) status = kiln_context_run(context, &error);
    for (int i = 0; !status && i < count * CLASSES; i++)
        CHECK(fabsf(y[i / CLASSES][i % CLASSES] - answers[i / CLASSES][i % CLASSES]) < 1e-3F);
    return status;
}

static kiln_status configure(const char *level, kiln_config **config) {
    const char *const options[][2] = {
        {"device", device_name}, {"threads", "3"}, {"optimization-level", level}};
    kiln_status status = kiln_config_create(config, &error);
    for (size_t i = 0; !status && i < KILN_COUNT(options); i++)
        status = kiln_config_set(*config, options[i][0], options[i][1], &error);
    return status;
}

static kiln_status load_and_classify(void) {
    kiln_config *config = NULL;
    kiln_engine *engine = NULL;
    kiln_context *context = NULL;
    float y[BATCH][CLASSES];
    kiln_status status = configure("0", &config);
    if (!status) status = kiln_engine_load("model.plan", config, &engine, &error);
    if (!status) status = kiln_context_create(engine, &context, &error);
    for (int turn = 0; !status && turn < 2; turn++) status = classify(context, 1, y);
    kiln_context_release(context);
    kiln_engine_release(engine);
    kiln_config_release(config);
    return status;
}

static kiln_status whole_life(void) {
    kiln_config *config = NULL;
    kiln_network *network = NULL;
    kiln_engine *engine = NULL;
    kiln_status status = configure("0", &config);
    if (!status) status = kiln_network_read("model.onnx", NULL, &network, &error);
    if (!status) status = kiln_build(network, config, &engine, &error);
    kiln_network_release(network);
    if (!status) status = kiln_engine_save(engine, "model.plan", &error);
    kiln_engine_release(engine);
    kiln_config_release(config);
    return status ? status : load_and_classify();
}

typedef struct {
    kiln_network *network;
    kiln_config *tuning;
    kiln_engine *engine;
    float alone[BATCH][BATCH][CLASSES]; /* for each count of images, with no other thread about */
    atomic_int building;
} shared_work;

static void *run_repeatedly(void *argument) {
    shared_work *work = argument;
    kiln_context *context = NULL;
    const char *json;
    float y[BATCH][CLASSES];
    OK(kiln_context_create(work->engine, &context, &error));
    OK(kiln_engine_describe(work->engine, &json, &error));
    for (int turn = 0; turn < repeats || work->building; turn++) {
        if (turn >= repeats) usleep(100000); /* so that the builds get the processor */
        OK(classify(context, 1 + turn % BATCH, y));
        CHECK(!memcmp((char *)y, (char *)work->alone[turn % BATCH], sizeof y));
    }
    kiln_context_release(context);
    return NULL;
}

/* The builders share the network, the config, the caches and the plan's path. */
static void *build_and_save(void *argument) {
    shared_work *work = argument;
    kiln_engine *engine = NULL;
    OK(kiln_engine_save(work->engine, "model.plan", &error));
    OK(kiln_build(work->network, work->tuning, &engine, &error));
    OK(kiln_engine_save(engine, "model.plan", &error));
    kiln_engine_release(engine);
    OK(load_and_classify());
    work->building--;
    return NULL;
}

static void eight_run_while_two_build(void) {
    shared_work work = {.building = BUILDERS};
    kiln_config *quick = NULL;
    kiln_context *context = NULL;
    OK(configure("0", &quick));
    OK(configure("1", &work.tuning));
    OK(kiln_network_read("model.onnx", NULL, &work.network, &error));
    OK(kiln_build(work.network, quick, &work.engine, &error));
    OK(kiln_context_create(work.engine, &context, &error));
    for (int i = 0; i < BATCH; i++) OK(classify(context, 1 + i, work.alone[i]));
    kiln_context_release(context);
    pthread_t threads[RUNNERS + BUILDERS];
    for (size_t i = 0; i < KILN_COUNT(threads); i++)
        CHECK(!pthread_create(&threads[i], NULL, i < RUNNERS ? run_repeatedly : build_and_save,
                              &work));
    for (size_t i = 0; i < KILN_COUNT(threads); i++) pthread_join(threads[i], NULL);
    kiln_engine_release(work.engine);
    kiln_network_release(work.network);
    kiln_config_release(work.tuning);
    kiln_config_release(quick);
}

/* A file that is left open keeps the lowest free descriptor from being reused. */
static int lowest_free_descriptor(void) {
    int descriptor = dup(STDERR_FILENO);
    close(descriptor);
    return descriptor;
}

static void any_allocation_may_fail(void) {
    OK(whole_life());
    int descriptor = lowest_free_descriptor();
    fail_each_allocation(whole_life, repeats);
    CHECK(lowest_free_descriptor() == descriptor);
}

/* Leaves the process 256 MB more than it has, so that the host too can be filled. */
static void limit_address_space(void) {
    rlim_t bytes = mapped_bytes() + (256 << 20);
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes}));
}

static bool is_out_of_memory(kiln_status status) {
    return status == KILN_ERROR_MEMORY && strstr(error.message, "out of");
}

static void the_device_fills_up(void) {
    kiln_config *config = NULL;
    kiln_engine *engine = NULL;
    kiln_context *context = NULL;
    float y[BATCH][CLASSES];
    OK(whole_life());
    OK(configure("0", &config));
    OK(kiln_engine_load("model.plan", config, &engine, &error));
    OK(kiln_context_create(engine, &context, &error));
    if (!strcmp(device_name, "cpu")) limit_address_space();

    static kiln_allocation *ballast[1 << 16];
    size_t count = 0;
    void *data;
    for (size_t size = (size_t)1 << 40; size >= 512; size /= 2) {
        while (!kiln_allocation_create(engine, size, &ballast[count], &data, &error))
            CHECK(++count < KILN_COUNT(ballast));
        CHECK(is_out_of_memory(error.code));
    }
    CHECK(is_out_of_memory(classify(context, BATCH, y)));
    CHECK(is_out_of_memory(load_and_classify()));
    CHECK(is_out_of_memory(whole_life()));

    while (count) kiln_allocation_release(ballast[--count]);
    OK(classify(context, BATCH, y));
    OK(whole_life());
    kiln_context_release(context);
    kiln_engine_release(engine);
    kiln_config_release(config);
}

#define ORDEAL(name)                                                                               \
    { #name, name }
static const struct {
    const char *name;
    void (*run)(void);
} ordeals[] = {ORDEAL(eight_run_while_two_build), ORDEAL(any_allocation_may_fail),
               ORDEAL(the_device_fills_up)};

int main(int count, char **arguments) {
    CHECK(count == 5 && !chdir(arguments[2]));
    device_name = arguments[3];
    repeats = (int)strtol(arguments[4], NULL, 10);
    read_file("x.bin", images, sizeof images);
    read_file("y.bin", answers, sizeof answers);
    size_t chosen = 0;
    while (strcmp(ordeals[chosen].name, arguments[1]) != 0) CHECK(++chosen < KILN_COUNT(ordeals));
    ordeals[chosen].run();
    return 0;
}
