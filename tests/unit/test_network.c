/* Defining, editing and inspecting a network through the public calls. */
#include "base/text.h"
#include "expect.h"
#include "kiln/kiln.h"

#include <string.h>

static kiln_error error;
#define OK(call) ((call) ? kiln_raise(error.code, "line %d: %s", __LINE__, error.message) : (void)0)
#define NAMES(...) ((const char *const[]){__VA_ARGS__})

static void release(void *network) { kiln_network_release(network); }

/* y = Relu(x w), with the layers added last first. */
static kiln_network *small_network(void) {
    static float weights[] = {1, 0, -1, 0, 1, -1};
    kiln_network *network;
    OK(kiln_network_create(&network, &error));
    kiln_arena_defer(kiln_scratch(), release, network);
    kiln_network_layer relu = {"relu", "Relu", NULL, 0, 1, 1, 0, NAMES("product"), NAMES("y")};
    kiln_network_layer matmul = {
        "fc", "MatMul", NULL, 0, 2, 1, 0, NAMES("x", "w"), NAMES("product")};
    OK(kiln_network_add_layer(network, &relu, &error));
    OK(kiln_network_add_layer(network, &matmul, &error));
    OK(kiln_network_set_input(network, "x", &(kiln_tensor){KILN_FLOAT32, 2, {-1, 2}}, &error));
    OK(kiln_network_set_constant(network, "w", &(kiln_tensor){KILN_FLOAT32, 2, {2, 3}, weights},
                                 &error));
    return network;
}

static kiln_engine *build(const kiln_network *network) {
    kiln_config *config;
    kiln_engine *engine;
    OK(kiln_config_create(&config, &error));
    OK(kiln_config_set(config, "device", "cpu", &error));
    OK(kiln_build(network, config, &engine, &error));
    kiln_config_release(config);
    return engine;
}

/* Runs on x = [3, 4], and releases the engine. */
static void expect_output(kiln_engine *engine, const char *name, const void *expected,
                          size_t size) {
    kiln_context *context;
    kiln_tensor x = {KILN_FLOAT32, 2, {1, 2}, (float[]){3, 4}}, y;
    OK(kiln_context_create(engine, &context, &error));
    OK(kiln_context_set_input(context, "x", &x, &error));
    OK(kiln_context_run(context, &error));
    OK(kiln_context_get_output(context, name, &y, &error));
    EXPECT(!memcmp(y.data, expected, size));
    kiln_context_release(context);
    kiln_engine_release(engine);
}

static void shapes_follow_edits(void) {
    kiln_network *network = small_network();
    kiln_tensor y;
    OK(kiln_network_infer(network, "y", &y, &error));
    EXPECT(y.dtype == KILN_FLOAT32 && y.rank == 2 && y.shape[0] == -1 && y.shape[1] == 3);
    OK(kiln_network_set_input(network, "x", &(kiln_tensor){KILN_FLOAT32, 3, {5, 7, 2}}, &error));
    OK(kiln_network_infer(network, "y", &y, &error));
    EXPECT(y.rank == 3 && y.shape[0] == 5 && y.shape[1] == 7);
    OK(kiln_network_infer(network, "w", &y, &error));
    EXPECT(y.rank == 2 && y.shape[0] == 2);
}

static void a_bad_layer_spoils_only_what_needs_it(void) {
    kiln_network *network = small_network();
    kiln_network_layer bad = {"bad", "MatMul", NULL, 0, 2, 1, 0, NAMES("y", "w"), NAMES("z")};
    kiln_tensor signature;
    OK(kiln_network_add_layer(network, &bad, &error));
    OK(kiln_network_infer(network, "y", &signature, &error));
    EXPECT(kiln_network_infer(network, "z", &signature, &error) == KILN_ERROR_MODEL);
    EXPECT(strstr(error.message, "\"bad\""));
    EXPECT(kiln_network_infer(network, "nothing", &signature, &error) &&
           strstr(error.message, "\"nothing\""));
}

static void an_engine_keeps_the_weights_it_was_built_with(void) {
    kiln_network *network = small_network();
    OK(kiln_network_mark_output(network, "y", 0, &error));
    kiln_engine *before = build(network);
    kiln_tensor ones = {KILN_FLOAT32, 2, {2, 1}, (float[]){1, 1}};
    OK(kiln_network_set_constant(network, "w", &ones, &error));
    EXPECT(kiln_network_constant(network, 0, NULL) && !kiln_network_constant(network, 1, NULL));
    expect_output(build(network), "y", (float[]){7}, sizeof(float));
    expect_output(before, "y", (float[]){3, 4, 0}, 3 * sizeof(float));
}

static void count_release(void *count) { ++*(int *)count; }

static void lent_memory_is_given_back_when_nothing_needs_it(void) {
    enum { COLUMNS = 64 };
    static float first[2][COLUMNS] = {{1}, {2}}, second[2][COLUMNS];
    kiln_tensor tensor = {KILN_FLOAT32, 2, {2, COLUMNS}, first}, listed;
    int released[4] = {0};
    kiln_network *network = small_network();
    OK(kiln_network_mark_output(network, "y", 0, &error));
    OK(kiln_network_lend_constant(network, "w", &tensor, count_release, &released[0], &error));
    EXPECT(kiln_network_constant(network, 0, &listed) && listed.data == first);
    kiln_engine *engine = build(network);

    tensor.data = second;
    OK(kiln_network_lend_constant(network, "w", &tensor, count_release, &released[1], &error));
    OK(kiln_network_infer(network, "y", &listed, &error));
    OK(kiln_network_set_constant(network, "w", &tensor, &error));
    EXPECT(released[0] == 0 && released[1] == 1);
    expect_output(engine, "y", (float[]){11, 0}, 2 * sizeof(float));
    EXPECT(released[0] == 1);

    EXPECT(kiln_network_lend_constant(network, "", &tensor, count_release, &released[2], &error));
    OK(kiln_network_create(&network, &error));
    OK(kiln_network_lend_constant(network, "w", &tensor, count_release, &released[3], &error));
    kiln_network_release(network);
    EXPECT(released[2] == 1 && released[3] == 1);
}

static void lent_memory_is_given_back_once_whichever_allocation_fails(void) {
    kiln_tensor tensor = {KILN_FLOAT32, .data = &(float){1}};
    for (long nth = 1, left = 0; !left; nth++) {
        kiln_network *network;
        int released = 0;
        OK(kiln_network_create(&network, &error));
        kiln_fail_allocation(nth);
        kiln_status status =
            kiln_network_lend_constant(network, "w", &tensor, count_release, &released, NULL);
        left = kiln_fail_allocation(0);
        EXPECT(released == (status != KILN_OK));
        kiln_network_release(network);
        EXPECT(released == 1);
    }
}

/* As a converter does: adds a layer, asks, edits it, names its result and asks again. */
static long allocations_to_convert(int layers) {
    enum { PLENTY = 1 << 30 };
    static float weights[8][8];
    kiln_network *network = small_network();
    OK(kiln_network_set_input(network, "t0", &(kiln_tensor){KILN_FLOAT32, 2, {-1, 8}}, &error));
    kiln_fail_allocation(PLENTY);
    for (int i = 0; i < layers; i++) {
        const char *x = kiln_format(kiln_scratch(), "t%d", i);
        const char *y = kiln_format(kiln_scratch(), "t%d", i + 1);
        const char *w = kiln_format(kiln_scratch(), "w%d", i);
        kiln_network_layer layer = {y, "MatMul", NULL, 0, 2, 1, 0, NAMES(x, w), NAMES("new")};
        kiln_tensor signature, tensor = {KILN_FLOAT32, 2, {8, 1}, weights};
        OK(kiln_network_set_constant(network, w, &tensor, &error));
        OK(kiln_network_add_layer(network, &layer, &error));
        OK(kiln_network_infer(network, "new", &signature, &error));
        EXPECT(signature.shape[1] == 1);
        tensor.shape[1] = 8;
        layer.type = "Gemm";
        OK(kiln_network_set_constant(network, w, &tensor, &error));
        OK(kiln_network_replace_layer(network, (size_t)i + 2, &layer, &error));
        OK(kiln_network_rename_tensor(network, "new", y, &error));
        OK(kiln_network_infer(network, y, &signature, &error));
        EXPECT(signature.shape[1] == 8);
    }
    return PLENTY - kiln_fail_allocation(0);
}

static void asking_after_each_layer_takes_work_in_proportion(void) {
    EXPECT(allocations_to_convert(800) < 9 * allocations_to_convert(100));
}

static void an_early_edit_reaches_every_later_shape(void) {
    kiln_network *network = small_network();
    kiln_network_layer flip = {"flip", "Transpose", NULL, 0, 1, 1, 0, NAMES("v"), NAMES("product")};
    kiln_tensor y, column = {KILN_FLOAT32, 2, {2, 1}, (float[]){1, 1}};
    for (int i = 0; i < 1000; i++) { /* often enough that stale work is cleared away */
        OK(kiln_network_set_input(network, "x", &(kiln_tensor){KILN_FLOAT32, 2, {i, 2}}, &error));
        OK(kiln_network_infer(network, "y", &y, &error));
        EXPECT(y.shape[0] == i);
    }
    OK(kiln_network_rename_tensor(network, "w", "v", &error));
    OK(kiln_network_set_constant(network, "v", &column, &error));
    OK(kiln_network_infer(network, "y", &y, &error));
    EXPECT(y.shape[0] == 999 && y.shape[1] == 1);
    OK(kiln_network_replace_layer(network, 1, &flip, &error));
    OK(kiln_network_infer(network, "y", &y, &error));
    EXPECT(y.shape[0] == 1 && y.shape[1] == 2);
    OK(kiln_network_add_layer(network, &flip, &error));
    EXPECT(kiln_network_infer(network, "y", &y, &error) && strstr(error.message, "both write"));
}

static void sizes_of_one_name_are_one_size(void) {
    kiln_network *network = small_network();
    kiln_tensor square = {KILN_FLOAT32, 2, {-1, -1}};
    kiln_network_layer sum = {"sum", "Add", NULL, 0, 2, 1, 0, NAMES("x", "b"), NAMES("z")};
    OK(kiln_network_set_input(network, "b", &square, &error));
    OK(kiln_network_add_layer(network, &sum, &error));
    OK(kiln_network_mark_output(network, "z", 0, &error));
    OK(kiln_network_name_size(network, "x", 0, "?", &error));
    OK(kiln_network_name_size(network, "b", 0, "?", &error));
    OK(kiln_network_name_size(network, "b", 1, "?", &error));
    EXPECT(kiln_network_name_size(network, "x", 1, "fixed", &error) == KILN_ERROR_ARGUMENT);

    kiln_engine *engine = build(network);
    kiln_context *context;
    kiln_tensor z;
    OK(kiln_context_create(engine, &context, &error));
    OK(kiln_context_set_input(context, "x", &(kiln_tensor){KILN_FLOAT32, 2, {2, 2}}, &error));
    for (int rows = 1; rows <= 2; rows++)
        for (int columns = 1; columns <= 2; columns++) { /* each of which would broadcast */
            kiln_tensor b = {KILN_FLOAT32, 2, {rows, columns}};
            OK(kiln_context_set_input(context, "b", &b, &error));
            EXPECT(!kiln_context_get_output(context, "z", &z, &error) == (rows + columns == 4));
        }
    kiln_context_release(context);
    kiln_engine_release(engine);
}

static void layers_and_outputs_can_be_changed(void) {
    kiln_network *network = small_network();
    kiln_network_layer leaky = *kiln_network_layer_at(network, 0);
    leaky.type = "LeakyRelu";
    leaky.attributes = &(kiln_attribute){"alpha", KILN_ATTRIBUTE_FLOATS, 1, &(float){2}};
    leaky.attribute_count = 1;
    OK(kiln_network_replace_layer(network, 0, &leaky, &error));
    OK(kiln_network_mark_output(network, "product", 0, &error));
    OK(kiln_network_mark_output(network, "y", KILN_INT32, &error));
    OK(kiln_network_unmark_output(network, "product", &error));
    OK(kiln_network_rename_tensor(network, "y", "scores", &error));
    EXPECT(!strcmp(kiln_network_output(network, 0), "scores") && !kiln_network_output(network, 1));
    expect_output(build(network), "scores", (int32_t[]){3, 4, -14}, 3 * sizeof(int32_t));
}

static void an_input_can_be_taken_as_another_type(void) {
    kiln_network *network = small_network();
    kiln_tensor x;
    OK(kiln_network_convert_input(network, "x", KILN_UINT8, &error));
    OK(kiln_network_mark_output(network, "y", 0, &error));
    kiln_engine *engine = build(network);
    EXPECT(kiln_engine_input(engine, 0, &x) && x.dtype == KILN_UINT8);
    EXPECT(kiln_engine_output(engine, 0, &x) && x.dtype == KILN_FLOAT32);
    kiln_engine_release(engine);
}

static void wrong_arguments_are_refused(void) {
    kiln_network *network = small_network();
    kiln_tensor no_data = {KILN_FLOAT32, 1, {4}}, too_deep = {KILN_FLOAT32, KILN_MAX_RANK + 1};
    EXPECT(kiln_network_set_constant(network, "c", &no_data, NULL) == KILN_ERROR_ARGUMENT);
    EXPECT(kiln_network_set_input(network, "i", &too_deep, NULL) == KILN_ERROR_ARGUMENT);
    EXPECT(kiln_network_add_layer(network, &(kiln_network_layer){0}, NULL) == KILN_ERROR_ARGUMENT);
    EXPECT(kiln_network_replace_layer(network, 2, kiln_network_layer_at(network, 0), NULL) ==
           KILN_ERROR_ARGUMENT);
    EXPECT(kiln_network_rename_tensor(network, "y", "w", NULL) == KILN_ERROR_ARGUMENT);
    EXPECT(kiln_network_unmark_output(network, "y", NULL) == KILN_ERROR_ARGUMENT);
}

int main(void) {
    return RUN(shapes_follow_edits) + RUN(a_bad_layer_spoils_only_what_needs_it) +
           RUN(an_engine_keeps_the_weights_it_was_built_with) +
           RUN(layers_and_outputs_can_be_changed) + RUN(an_input_can_be_taken_as_another_type) +
           RUN(wrong_arguments_are_refused) + RUN(lent_memory_is_given_back_when_nothing_needs_it) +
           RUN(lent_memory_is_given_back_once_whichever_allocation_fails) +
           RUN(asking_after_each_layer_takes_work_in_proportion) +
           RUN(an_early_edit_reaches_every_later_shape) + RUN(sizes_of_one_name_are_one_size);
}
