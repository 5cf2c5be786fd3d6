#include "profile.h"

#include <inttypes.h>

cli_profile cli_take_profile(kiln_engine *engine, const cli_inputs *inputs) {
    cli_profile profile = {engine};
    while (kiln_engine_kernel(engine, profile.count)) profile.count++;
    profile.costs = cli_alloc(profile.count, sizeof *profile.costs);
    kiln_context *context = cli_bind_inputs(engine, inputs);
    CLI_CALL(kiln_context_profile, context, profile.costs, profile.count);
    kiln_context_release(context);
    for (size_t i = 0; i < profile.count; i++) profile.total_us += profile.costs[i].microseconds;
    return profile;
}

static double billions_a_second(double amount, const kiln_kernel_cost *cost) {
    return cost->microseconds > 0 ? amount / cost->microseconds / 1e3 : 0;
}

void cli_print_profile(const cli_profile *profile) {
    printf("\n%10s %6s %9s %7s  %-28s %s\n", "Time (us)", "Share", "GFLOP/s", "GB/s", "Tactic",
           "Layers");
    for (size_t i = 0; i < profile->count; i++) {
        const kiln_kernel_info *kernel = kiln_engine_kernel(profile->engine, i);
        const kiln_kernel_cost *cost = &profile->costs[i];
        double share = profile->total_us > 0 ? 100 * cost->microseconds / profile->total_us : 0;
        printf("%10.1f %5.1f%% %9.1f %7.1f  %-28s %s", cost->microseconds, share,
               billions_a_second(cost->flops, cost), billions_a_second(cost->bytes, cost),
               kernel->tactic, kernel->name);
        if (cost->calls != 1) printf(" (%" PRId64 " calls)", cost->calls);
        putchar('\n');
    }
    printf(
        "%10.1f in %zu kernels. Any other layer was folded away; kiln inspect --json lists them.\n",
        profile->total_us, profile->count);
}

static void write_members(FILE *file, const cli_profile *profile, size_t index) {
    const kiln_kernel_info *kernel = kiln_engine_kernel(profile->engine, index);
    const kiln_kernel_cost *cost = &profile->costs[index];
    const char *precision = kiln_dtype_name(kernel->precision);
    const char *texts[][2] = {{"name", kernel->name},
                              {"operations", kernel->operations},
                              {"tactic", kernel->tactic},
                              {"precision", precision ? precision : ""}};
    for (size_t i = 0; i < CLI_COUNT(texts); i++) {
        fprintf(file, "\"%s\": ", texts[i][0]);
        cli_json_string(file, texts[i][1]);
        fputs(", ", file);
    }
    fprintf(file, "\"microseconds\": %g, \"calls\": %" PRId64 ", \"flops\": %.0f, \"bytes\": %.0f",
            cost->microseconds, cost->calls, cost->flops, cost->bytes);
}

void cli_write_profile(FILE *file, const cli_profile *profile) {
    fputc('[', file);
    for (size_t i = 0; i < profile->count; i++) {
        fputs(i ? ",\n    {" : "\n    {", file);
        write_members(file, profile, i);
        fputc('}', file);
    }
    fputc(']', file);
}

void cli_write_trace(FILE *file, const cli_profile *profile) {
    fputs(
        "{\"traceEvents\": [\n  {\"ph\": \"M\", \"pid\": 1, \"name\": \"process_name\", \"args\": {\"name\": ",
        file);
    cli_json_string(file, cli_device_text(profile->engine));
    fputs("}}", file);
    double start = 0;
    for (size_t i = 0; i < profile->count; i++) {
        if (!profile->costs[i].calls) continue;
        fprintf(
            file,
            ",\n  {\"ph\": \"X\", \"pid\": 1, \"tid\": 1, \"ts\": %.3f, \"dur\": %.3f, \"name\": ",
            start, profile->costs[i].microseconds);
        cli_json_string(file, kiln_engine_kernel(profile->engine, i)->name);
        fputs(", \"args\": {", file);
        write_members(file, profile, i);
        fputs("}}", file);
        start +=
            profile->costs[i].microseconds + 0.001; /* so that rounding never nests two events */
    }
    fputs("\n]}\n", file);
}
