/* kiln bench: latency with and without transfers, and throughput over several streams. */
#include "images.h"
#include "kiln/inspect.h"
#include "profile.h"
#include "tensors.h"

#include <inttypes.h>
#include <string.h>

enum { MIN_RUNS = 10, GPU_STREAMS = 4, MAX_STREAMS = 64 };
static const double warmup_share = 0.2;

typedef struct {
    cli_statistics compute, enqueue, with_transfers;
    size_t streams;
    double runs_per_second;
    const cli_profile *profile; /* NULL unless it is to be shown */
} figures;

static figures measure(kiln_engine *engine, const cli_inputs *inputs, size_t streams,
                       double seconds, bool nvtx) {
    kiln_context *contexts[MAX_STREAMS] = {NULL};
    for (size_t i = 0; i < streams; i++) {
        contexts[i] = cli_bind_inputs(engine, inputs);
        CLI_CALL(kiln_context_set_nvtx, contexts[i], nvtx);
    }
    kiln_bench_options options = {.warmup_ms = 1000 * seconds * warmup_share,
                                  .duration_ms = 1000 * seconds,
                                  .min_runs = MIN_RUNS};
    cli_samples alone = cli_measure(contexts, 1, options);
    cli_samples together = streams > 1 ? cli_measure(contexts, streams, options) : alone;
    options.transfers = true;
    cli_samples copied = cli_measure(contexts, 1, options);
    for (size_t i = 0; i < streams; i++) kiln_context_release(contexts[i]);
    return (figures){cli_summarize_phase(&alone, CLI_COMPUTE),
                     cli_summarize_phase(&alone, CLI_ENQUEUE),
                     cli_summarize_phase(&copied, CLI_LATENCY), streams,
                     1000 * (double)together.count / cli_elapsed_ms(&together)};
}

static void print_row(const char *label, const cli_statistics *ms) {
    printf("%-24s %9.4f %9.4f %9.4f %9.4f %8zu\n", label, ms->median, ms->min, ms->mean,
           cli_percentile(ms, 99), ms->count);
}

static void print_table(const kiln_engine *engine, const cli_inputs *inputs,
                        const figures *result) {
    printf("Device: %s\n", cli_device_text(engine));
    for (size_t i = 0; i < inputs->count; i++) {
        const kiln_tensor *tensor = &inputs->items[i].tensor;
        printf("Input:  %s, %s %s\n", inputs->items[i].name, kiln_dtype_name(tensor->dtype),
               cli_shape_text(tensor->shape, tensor->rank));
    }
    printf("\n%-24s %9s %9s %9s %9s %8s\n", "Milliseconds", "median", "min", "mean", "99%", "runs");
    print_row("Latency", &result->compute);
    print_row("Latency with transfers", &result->with_transfers);
    print_row("Host time to enqueue", &result->enqueue);
    printf("\nThroughput: %.1f runs/s on %zu stream%s\n", result->runs_per_second, result->streams,
           result->streams == 1 ? "" : "s");
    if (result->profile) cli_print_profile(result->profile);
}

static void print_member(const char *key, const cli_statistics *ms) {
    printf(
        "  \"%s\": {\"median\": %g, \"min\": %g, \"mean\": %g, \"p99\": %g, \"max\": %g, \"runs\": %zu},\n",
        key, ms->median, ms->min, ms->mean, cli_percentile(ms, 99), ms->max, ms->count);
}

static void print_json(const kiln_engine *engine, const cli_inputs *inputs, const figures *result) {
    printf("{\n  \"device\": \"%s\",\n  \"device_name\": ", kiln_engine_device(engine));
    cli_json_string(stdout, kiln_engine_device_name(engine));
    printf(",\n  \"shapes\": {");
    for (size_t i = 0; i < inputs->count; i++) {
        const kiln_tensor *tensor = &inputs->items[i].tensor;
        fputs(i ? ", " : "", stdout);
        cli_json_string(stdout, inputs->items[i].name);
        printf(": [");
        for (int axis = 0; axis < tensor->rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
        printf("]");
    }
    printf("},\n");
    print_member("latency_ms", &result->compute);
    print_member("latency_with_transfers_ms", &result->with_transfers);
    print_member("enqueue_ms", &result->enqueue);
    if (result->profile) {
        printf("  \"profile\": ");
        cli_write_profile(stdout, result->profile);
        printf(",\n");
    }
    printf("  \"streams\": %zu,\n  \"runs_per_second\": %g\n}\n", result->streams,
           result->runs_per_second);
}

static int run(const cli_arguments *arguments) {
    double seconds = cli_number(arguments, "seconds", 1, 0, 3600);
    size_t streams = (size_t)cli_number(arguments, "streams", 0, 1, MAX_STREAMS);
    cli_note_output("trace", cli_value(arguments, "trace"));
    CLI_CALL(kiln_config_set, arguments->config, "timing-only", "true");
    cli_inputs inputs = cli_read_inputs(arguments);
    kiln_engine *engine = cli_open_engine(arguments);
    cli_match_inputs(&inputs, engine);
    cli_invent_inputs(&inputs, engine, arguments);
    if (!streams) streams = strcmp(kiln_engine_device(engine), "cpu") == 0 ? 1 : GPU_STREAMS;

    figures result = measure(engine, &inputs, streams, seconds, cli_switch(arguments, "nvtx"));
    const char *trace = cli_value(arguments, "trace");
    cli_profile profile = {0};
    if (cli_switch(arguments, "profile")) result.profile = &profile;
    if (trace || result.profile) profile = cli_take_profile(engine, &inputs);
    if (trace) {
        cli_write_trace(cli_create(trace), &profile);
        cli_commit();
    }
    (cli_switch(arguments, "json") ? print_json : print_table)(engine, &inputs, &result);
    kiln_engine_release(engine);
    return 0;
}

const cli_command cli_bench = {
    "bench",
    "MODEL_OR_PLAN [--json] [OPTIONS]",
    "Measures latency and throughput.",
    "An input with no file is invented, in the shape that --shape gives or else its usual one.",
    (const kiln_option[]){
        CLI_INPUT_FLAG,
        CLI_IMAGE_FLAGS,
        {"seconds", "N", "How long each figure is measured for. The default is 1."},
        {"streams", "N",
         "Runs at once, for the throughput. The default is 4 on a GPU and 1 on the CPU."},
        {"json", NULL, "Prints the figures as JSON."},
        {"profile", NULL, "Also times each kernel, under the names of its layers."},
        {"trace", "FILE", "Writes those times as a trace for Perfetto or chrome://tracing."},
        {"nvtx", NULL, "Marks each kernel with an NVTX range, for Nsight Systems."},
        CLI_WEIGHTS_FLAG,
        {NULL}},
    .takes_options = true,
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
