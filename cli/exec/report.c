/* What trtexec prints and exports about the layers, the times and the outputs. */
#include "exec/exec.h"
#include "tensors.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>

enum { PROFILED_RUNS = 5, AVERAGE_LINES = 1000 };

static FILE *export_file(const cli_arguments *flags, const char *flag) {
    return cli_value(flags, flag) ? cli_create(cli_value(flags, flag)) : NULL;
}

static void write_member(FILE *file, const char *before, const char *key, const char *value) {
    fprintf(file, "%s\"%s\": ", before, key);
    cli_json_string(file, value ? value : "");
}

static void write_layers(FILE *file, const kiln_engine *engine, bool is_detailed) {
    const kiln_kernel_info *kernel;
    fputs("{\"Layers\": [", file);
    for (size_t i = 0; (kernel = kiln_engine_kernel(engine, i)); i++) {
        fputs(i ? ",\n" : "\n", file);
        if (!is_detailed) {
            cli_json_string(file, kernel->name);
            continue;
        }
        write_member(file, "{", "Name", kernel->name);
        write_member(file, ", ", "LayerType", kernel->operations);
        write_member(file, ", ", "Precision", kiln_dtype_name(kernel->precision));
        write_member(file, ", ", "TacticName", kernel->tactic);
        fputs("}", file);
    }
    fputs("\n], \"Bindings\": [", file);
    exec_list names = {0};
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, NULL)); i++) exec_append(&names, name);
    for (size_t i = 0; (name = kiln_engine_output(engine, i, NULL)); i++) exec_append(&names, name);
    for (size_t i = 0; i < names.count; i++) {
        fputs(i ? ", " : "", file);
        cli_json_string(file, names.items[i]);
    }
    fputs("]}\n", file);
}

static void print_ranges(const kiln_engine *engine) {
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
    kiln_tensor input;
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(engine, i, &input)); i++)
        for (size_t profile = 0; kiln_engine_input_range(engine, i, profile, min, opt, max);
             profile++)
            exec_info("Model input %s (profile %zu): min=%s, opt=%s, max=%s", name, profile,
                      cli_shape_text(min, input.rank), cli_shape_text(opt, input.rank),
                      cli_shape_text(max, input.rank));
}

void exec_report_layers(const cli_arguments *flags, const kiln_engine *engine) {
    const char *level = cli_value(flags, "profilingVerbosity");
    bool is_detailed = level && (strcmp(level, "detailed") == 0 || strcmp(level, "verbose") == 0);
    if (cli_switch(flags, "dumpOptimizationProfile")) print_ranges(engine);
    if (cli_switch(flags, "dumpLayerInfo")) {
        exec_info("Layer Information:");
        write_layers(stdout, engine, is_detailed);
    }
    FILE *file = export_file(flags, "exportLayerInfo");
    if (file) write_layers(file, engine, is_detailed);
}

static void print_averages(const cli_samples *samples, size_t runs) {
    for (size_t first = 0; first + runs <= samples->count && first / runs < AVERAGE_LINES;
         first += runs) {
        cli_samples part = {samples->items + first, runs};
        exec_info("Average on %zu runs - GPU latency: %g ms - Host latency: %g ms (enqueue %g ms)",
                  runs, cli_summarize_phase(&part, CLI_COMPUTE).mean,
                  cli_summarize_phase(&part, CLI_LATENCY).mean,
                  cli_summarize_phase(&part, CLI_ENQUEUE).mean);
    }
}

static void print_phase(const char *label, cli_statistics ms, exec_list percents) {
    const char *tail = "";
    for (size_t i = 0; i < percents.count; i++) {
        double percent = exec_number("percentile", percents.items[i], 0, 100);
        tail =
            cli_format("%s, percentile(%g%%) = %g ms", tail, percent, cli_percentile(&ms, percent));
    }
    exec_info("%s: min = %g ms, max = %g ms, mean = %g ms, median = %g ms%s", label, ms.min, ms.max,
              ms.mean, ms.median, tail);
}

static void write_times(FILE *file, const cli_samples *samples) {
    for (size_t i = 0; i < samples->count; i++) {
        const kiln_sample *run = &samples->items[i];
        fprintf(
            file,
            "%s{\"startEnqMs\": %f, \"endEnqMs\": %f, \"startH2dMs\": %f, \"endH2dMs\": %f, "
            "\"startComputeMs\": %f, \"endComputeMs\": %f, \"startD2hMs\": %f, \"endD2hMs\": %f, "
            "\"h2dMs\": %g, \"computeMs\": %g, \"d2hMs\": %g, \"latencyMs\": %g}",
            i ? ",\n" : "[\n", run->enqueue_start, run->enqueue_end, run->start, run->compute_start,
            run->compute_start, run->compute_end, run->compute_end, run->end,
            cli_phase_ms(run, CLI_TO_DEVICE), cli_phase_ms(run, CLI_COMPUTE),
            cli_phase_ms(run, CLI_TO_HOST), cli_phase_ms(run, CLI_LATENCY));
    }
    fputs("\n]\n", file);
}

void exec_report_times(const cli_arguments *flags, const cli_samples *samples) {
    static const char *const labels[] = {[CLI_LATENCY] = "Latency",
                                         [CLI_ENQUEUE] = "Enqueue Time",
                                         [CLI_TO_DEVICE] = "H2D Latency",
                                         [CLI_COMPUTE] = "GPU Compute Time",
                                         [CLI_TO_HOST] = "D2H Latency"};
    exec_list percents = exec_values(flags, "percentile");
    double seconds = cli_elapsed_ms(samples) / 1000, count = (double)samples->count;
    exec_info("Timing trace has %zu queries over %g s", samples->count, seconds);
    exec_info("=== Trace details ===");
    print_averages(samples, (size_t)exec_option(flags, "avgRuns", 10, 1, INT_MAX));
    exec_info("=== Performance summary ===");
    exec_info("Throughput: %g qps", count / seconds);
    for (cli_phase phase = 0; phase < CLI_COUNT(labels); phase++)
        print_phase(labels[phase], cli_summarize_phase(samples, phase),
                    percents.count ? percents : exec_split("90,95,99"));
    exec_info("Total Host Walltime: %g s", seconds);
    exec_info("Total GPU Compute Time: %g s",
              cli_summarize_phase(samples, CLI_COMPUTE).mean * count / 1000);
    FILE *file = export_file(flags, "exportTimes");
    if (file) write_times(file, samples);
}

/* Numbers that are not finite are spelt as Python's json module reads them. */
static void write_values(FILE *file, const kiln_tensor *tensor, const char *separator) {
    for (size_t i = 0, count = cli_element_count(tensor); i < count; i++) {
        double value = cli_element(tensor, i);
        fputs(i ? separator : "", file);
        if (!isfinite(value))
            fputs(isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity", file);
        else if (tensor->dtype == KILN_INT64)
            fprintf(file, "%" PRId64, ((const int64_t *)tensor->data)[i]);
        else
            fprintf(file, "%.*g",
                    tensor->dtype == KILN_FLOAT64 || !cli_is_float(tensor->dtype) ? 17 : 9, value);
    }
}

void exec_write_raw(const char *name, const char *role, const kiln_tensor *tensor,
                    const char *source) {
    char *path = cli_format("%s.%s", name, role);
    for (int axis = 0; axis < tensor->rank; axis++)
        path = cli_format("%s.%" PRId64, path, tensor->shape[axis]);
    path = cli_format("%s.%s.raw", cli_as_file_name(path), kiln_dtype_name(tensor->dtype));
    if (cli_is_same_file(path, source)) return; /* an earlier run's dump, which holds it already */
    cli_note_output("dumpRawBindingsToFile", path);
    FILE *file = cli_create(path);
    if (cli_byte_size(tensor)) fwrite(tensor->data, 1, cli_byte_size(tensor), file);
}

void exec_report_outputs(const cli_arguments *flags, const kiln_engine *engine,
                         kiln_context *context) {
    FILE *file = export_file(flags, "exportOutput");
    const char *name;
    /* Inputs that were not loaded are random, so they may well hold an index out of range. */
    kiln_error error;
    kiln_status status = kiln_context_run(context, &error);
    if (status && (status != KILN_ERROR_DATA || cli_value(flags, "loadInputs")))
        cli_fail("%s", error.message);
    if (status) cli_warn("the outputs of these random inputs mean nothing: %s", error.message);
    if (cli_switch(flags, "dumpOutput")) exec_info("Output Tensors:");
    for (size_t i = 0; (name = kiln_engine_output(engine, i, NULL)); i++) {
        kiln_tensor tensor;
        CLI_CALL(kiln_context_get_output, context, name, &tensor);
        const char *shape = cli_shape_text(tensor.shape, tensor.rank);
        if (cli_switch(flags, "dumpRawBindingsToFile"))
            exec_write_raw(name, "output", &tensor, NULL);
        if (cli_switch(flags, "dumpOutput")) {
            exec_info("%s: (%s)", name, shape);
            write_values(exec_begin_line('I'), &tensor, " ");
            putchar('\n');
        }
        if (!file) continue;
        write_member(file, i ? ",\n{" : "[\n{", "name", name);
        write_member(file, ", ", "dimensions", shape);
        fputs(", \"values\": [", file);
        write_values(file, &tensor, ", ");
        fputs("]}", file);
    }
    if (file) fputs("\n]\n", file);
}

/* Each kernel's milliseconds, and after them those of whole runs. */
static cli_statistics *profile_kernels(kiln_context *context, size_t count) {
    kiln_kernel_cost *costs = cli_alloc(count, sizeof *costs);
    double(*ms)[PROFILED_RUNS] = cli_alloc(count + 1, sizeof *ms);
    for (int run = 0; run < PROFILED_RUNS; run++) {
        CLI_CALL(kiln_context_profile, context, costs, count);
        for (size_t i = 0; i < count; i++) {
            ms[i][run] = costs[i].microseconds / 1000;
            ms[count][run] += ms[i][run];
        }
    }
    cli_statistics *rows = cli_alloc(count + 1, sizeof *rows);
    for (size_t i = 0; i <= count; i++) rows[i] = cli_summarize(ms[i], PROFILED_RUNS);
    return rows;
}

void exec_report_profile(const cli_arguments *flags, const kiln_engine *engine,
                         kiln_context *context) {
    FILE *file = export_file(flags, "exportProfile");
    bool prints = cli_switch(flags, "dumpProfile");
    if (!file && !prints) return;
    size_t count = 0;
    while (kiln_engine_kernel(engine, count)) count++;
    const cli_statistics *rows = profile_kernels(context, count);
    if (file) fprintf(file, "[\n{\"count\": %d}", PROFILED_RUNS);
    if (prints) {
        exec_info("=== Profile (%d iterations ) ===", PROFILED_RUNS);
        exec_info("%12s %12s %12s %9s   Layer", "Time(ms)", "Avg.(ms)", "Median(ms)", "Time(%)");
    }
    for (size_t i = 0; i <= count; i++) {
        const char *name = i < count ? kiln_engine_kernel(engine, i)->name : "Total";
        double sum = rows[i].mean * PROFILED_RUNS,
               share = rows[i].mean > 0 ? 100 * rows[i].mean / rows[count].mean : 0;
        if (prints)
            exec_info("%12.2f %12.4f %12.4f %9.1f   %s", sum, rows[i].mean, rows[i].median, share,
                      name);
        if (!file || i == count) continue;
        write_member(file, ",\n{", "name", name);
        fprintf(file, ", \"timeMs\": %g, \"averageMs\": %g, \"medianMs\": %g, \"percentage\": %g}",
                sum, rows[i].mean, rows[i].median, share);
    }
    if (file) fputs("\n]\n", file);
}
