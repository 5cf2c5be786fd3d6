/* Builds and runs relu(x w) on a device, and compares the result with the plain sums. */
#include "doctor/doctor.h"

#include <stdlib.h>
#include <string.h>

enum { SIDE = 32 };

static void report(bool is_failure, const char *message) {
    if (!is_failure) return;
    cli_answer("error", "%s", message);
    _Exit(0);
}

static void note_nvrtc(void *user, kiln_log_level level, const char *message) {
    static const char start[] = "using NVRTC ";
    (void)user;
    (void)level;
    if (!strncmp(message, start, strlen(start))) cli_answer("nvrtc", "%s", message + strlen(start));
}

static kiln_engine *build(const char *device, const kiln_tensor *matrix) {
    kiln_network *network;
    kiln_config *config;
    kiln_engine *engine;
    kiln_network_layer product = {"product",
                                  "MatMul",
                                  .input_count = 2,
                                  .output_count = 1,
                                  .inputs = (const char *[]){"x", "w"},
                                  .outputs = (const char *[]){"p"}};
    kiln_network_layer relu = {"relu",
                               "Relu",
                               .input_count = 1,
                               .output_count = 1,
                               .inputs = product.outputs,
                               .outputs = (const char *[]){"y"}};
    CLI_CALL(kiln_network_create, &network);
    CLI_CALL(kiln_network_set_input, network, "x", matrix);
    CLI_CALL(kiln_network_set_constant, network, "w", matrix);
    CLI_CALL(kiln_network_add_layer, network, &product);
    CLI_CALL(kiln_network_add_layer, network, &relu);
    CLI_CALL(kiln_network_mark_output, network, "y", 0);
    CLI_CALL(kiln_config_create, &config);
    CLI_CALL(kiln_config_set, config, "device", device);
    CLI_CALL(kiln_config_set, config, "optimization-level", "0");
    kiln_config_set_logger(config, note_nvrtc, NULL);
    CLI_CALL(kiln_build, network, config, &engine);
    return engine;
}

void cli_probe_device(const char *device) {
    float x[SIDE][SIDE], y[SIDE][SIDE];
    for (int i = 0; i < SIDE * SIDE; i++) x[i / SIDE][i % SIDE] = (float)(i % 7 - 3);
    kiln_tensor matrix = {KILN_FLOAT32, 2, {SIDE, SIDE}, x};
    kiln_context *context;
    cli_redirect_reports(report);
    CLI_CALL(kiln_context_create, build(device, &matrix), &context);
    CLI_CALL(kiln_context_set_input, context, "x", &matrix);
    CLI_CALL(kiln_context_set_output, context, "y", y, sizeof y, KILN_MEMORY_HOST);
    CLI_CALL(kiln_context_run, context);
    for (int i = 0; i < SIDE * SIDE; i++) {
        float sum = 0;
        for (int k = 0; k < SIDE; k++) sum += x[i / SIDE][k] * x[k][i % SIDE];
        if (y[i / SIDE][i % SIDE] != (sum > 0 ? sum : 0)) cli_fail("it gave a wrong answer");
    }
}

cli_trial cli_try_device(const char *device) {
    cli_answers answers = cli_ask_child(cli_probe_device, device);
    return (cli_trial){device, cli_answer_at(&answers, "nvrtc", 0), cli_answered_error(&answers)};
}
