/* Defines a network layer by layer, with no model file: it finds the left edges in a picture. */
#include <kiln/kiln.h>

#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 8 };

static kiln_error error;

static void check(kiln_status status) {
    if (status == KILN_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

/* Layers are ONNX's operators, and tensors are known by name. */
static kiln_network *define_network(void) {
    kiln_network *network;
    check(kiln_network_create(&network, &error));
    kiln_tensor picture = {KILN_FLOAT32, 4, {1, 1, -1, -1}};
    kiln_tensor filter = {KILN_FLOAT32, 4, {1, 1, 1, 2}, (float[]){-1, 1}};
    check(kiln_network_set_input(network, "picture", &picture, &error));
    check(kiln_network_set_constant(network, "filter", &filter, &error));

    kiln_attribute pads = {"pads", KILN_ATTRIBUTE_INTS, 4, (int64_t[]){0, 1, 0, 0}};
    kiln_network_layer difference = {
        .name = "difference",
        .type = "Conv",
        .input_count = 2,
        .inputs = (const char *[]){"picture", "filter"},
        .output_count = 1,
        .outputs = (const char *[]){"slope"},
        .attribute_count = 1,
        .attributes = &pads,
    };
    kiln_network_layer rising = {
        .name = "rising",
        .type = "Relu",
        .input_count = 1,
        .inputs = (const char *[]){"slope"},
        .output_count = 1,
        .outputs = (const char *[]){"edges"},
    };
    check(kiln_network_add_layer(network, &difference, &error));
    check(kiln_network_add_layer(network, &rising, &error));
    check(kiln_network_mark_output(network, "edges", 0, &error));
    return network;
}

int main(void) {
    kiln_network *network = define_network();
    kiln_engine *engine;
    kiln_context *context;
    check(kiln_build(network, NULL, &engine, &error));
    check(kiln_context_create(engine, &context, &error));

    float row[WIDTH] = {0, 0, 5, 5, 0, 2, 2, 9};
    kiln_tensor picture = {KILN_FLOAT32, 4, {1, 1, 1, WIDTH}, row}, edges;
    check(kiln_context_set_input(context, "picture", &picture, &error));
    check(kiln_context_run(context, &error));
    check(kiln_context_get_output(context, "edges", &edges, &error));
    for (int x = 0; x < WIDTH; x++)
        printf("%g%c", ((const float *)edges.data)[x], x < WIDTH - 1 ? ' ' : '\n');

    kiln_context_release(context);
    kiln_engine_release(engine);
    kiln_network_release(network);
    return 0;
}
