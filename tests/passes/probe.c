/* Prints a model's graph at one stage, and can run it by the reference evaluation.
 *
 *     passes_probe MODEL lowered|portable|spelt-out|cpu|sm_NN [OPTION=VALUE ...] [run]
 *
 * The graph and the rules that applied go to standard error. With `run`, inputs are read from
 * standard input and outputs written to standard output, each as ten int64s (type, rank, sizes) and
 * its elements. Those inputs are also the one batch of calibration data, if the options want any.
 */
#include "base/ascii.h"
#include "base/dtype.h"
#include "lower/lower.h"
#include "passes/passes.h"
#include "quantize/quantize.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static kiln_tensor read_tensor(kiln_arena *arena) {
    int64_t header[2 + KILN_MAX_RANK];
    KILN_ASSERT(fread(header, sizeof header, 1, stdin) == 1);
    kiln_tensor tensor = {(kiln_dtype)header[0], (int32_t)header[1]};
    memcpy(tensor.shape, header + 2, sizeof tensor.shape);
    size_t size = kiln_tensor_bytes(&tensor);
    tensor.data = kiln_alloc(arena, size, 1);
    KILN_ASSERT(fread(tensor.data, 1, size, stdin) == size);
    return tensor;
}

static void write_tensor(const kiln_tensor *tensor) {
    int64_t header[2 + KILN_MAX_RANK] = {tensor->dtype, tensor->rank};
    memcpy(header + 2, tensor->shape, sizeof tensor->shape);
    fwrite(header, sizeof header, 1, stdout);
    if (kiln_tensor_bytes(tensor)) fwrite(tensor->data, 1, kiln_tensor_bytes(tensor), stdout);
}

static int32_t give_once(void *user, size_t count, const char *const *names, kiln_tensor *tensors) {
    static bool given;
    (void)names;
    if (given) return 0;
    memcpy(tensors, user, count * sizeof *tensors);
    given = true;
    return 1;
}

static void print_message(void *user, kiln_log_level level, const char *message) {
    (void)user, (void)level;
    fprintf(stderr, "%s\n", message);
}

static bool never(const kiln_target *target, const kiln_node *attention) {
    (void)target, (void)attention;
    return false;
}

static void advance(kiln_graph *graph, const char *stage, const kiln_config *config) {
    if (strcmp(stage, "lowered") == 0) return;
    kiln_device *cpu = kiln_cpu_open(graph->arena, 1);
    kiln_optimize_with_samples(graph, config, cpu);
    if (strcmp(stage, "spelt-out") == 0) kiln_spell_out_attention(graph, cpu->target, never);
    if (strcmp(stage, "cpu") == 0) kiln_specialize(graph, cpu->target, config);
    if (strncmp(stage, "sm_", 3) == 0)
        kiln_specialize(graph, kiln_typical_target(graph->arena, (int)strtol(stage + 3, NULL, 10)),
                        config);
    if (strcmp(stage, "sm_90") == 0) kiln_dissolve_row_norms(graph, config, &(kiln_sources){0});
}

static kiln_status probe(const kiln_network *network, const char *stage, kiln_config *config,
                         bool runs, kiln_error *error) {
    KILN_GUARD(error);
    kiln_arena *arena = kiln_scratch();
    kiln_graph *graph = kiln_lower(arena, network, config);
    kiln_tensor *inputs = KILN_NEW(arena, kiln_tensor, graph->inputs.count);
    kiln_tensor *outputs = KILN_NEW(arena, kiln_tensor, graph->outputs.count);
    for (size_t i = 0; runs && i < graph->inputs.count; i++) inputs[i] = read_tensor(arena);
    if (runs && config->quantized_type) kiln_config_set_calibration(config, give_once, inputs, 1);

    advance(graph, stage, config);
    kiln_text text = {.arena = arena};
    kiln_graph_print(&text, graph);
    fputs(text.data, stderr);
    kiln_graph_verify(graph);
    if (runs) kiln_graph_evaluate(arena, graph, inputs, outputs, NULL, NULL);
    for (size_t i = 0; runs && i < graph->outputs.count; i++) write_tensor(&outputs[i]);
    return kiln_guard_leave();
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    bool runs = strcmp(argv[argc - 1], "run") == 0;
    kiln_error error;
    kiln_network *network = NULL;
    kiln_config *config = NULL;
    kiln_status status = kiln_config_create(&config, &error);
    if (!status) kiln_config_set_logger(config, print_message, NULL);
    for (int i = 3; i < argc - runs && !status; i++) {
        const char *key = kiln_split(&argv[i], "=");
        status = kiln_config_set(config, key, argv[i], &error);
    }
    if (!status) status = kiln_network_read(argv[1], NULL, &network, &error);
    if (!status) status = probe(network, argv[2], config, runs, &error);
    if (status) fprintf(stderr, "%s\n", error.message);
    kiln_network_release(network);
    kiln_config_release(config);
    return status != KILN_OK;
}
