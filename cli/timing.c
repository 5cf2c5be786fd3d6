/* Timed runs and their statistics. */
#include "cli.h"

#include <math.h>
#include <stdlib.h>

static void keep_sample(void *user, const kiln_sample *sample) {
    cli_samples *samples = user;
    samples->items = cli_grow(samples->items, samples->count, sizeof *sample);
    samples->items[samples->count++] = *sample;
}

cli_samples cli_measure(kiln_context *const *contexts, size_t count, kiln_bench_options options) {
    cli_samples samples = {0};
    options.struct_size = sizeof options;
    CLI_CALL(kiln_bench, contexts, count, &options, keep_sample, &samples);
    return samples;
}

double cli_elapsed_ms(const cli_samples *samples) {
    double end = 0;
    for (size_t i = 0; i < samples->count; i++) end = fmax(end, samples->items[i].end);
    return end - samples->items[0].start;
}

double cli_phase_ms(const kiln_sample *sample, cli_phase phase) {
    switch (phase) {
    case CLI_ENQUEUE: return sample->enqueue_end - sample->enqueue_start;
    case CLI_TO_DEVICE: return sample->compute_start - sample->start;
    case CLI_COMPUTE: return sample->compute_end - sample->compute_start;
    case CLI_TO_HOST: return sample->end - sample->compute_end;
    default: return sample->end - sample->start;
    }
}

static int ascending(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

cli_statistics cli_summarize(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    double sum = 0, median = (values[(count - 1) / 2] + values[count / 2]) / 2;
    for (size_t i = 0; i < count; i++) sum += values[i];
    return (cli_statistics){values[0], values[count - 1], sum / (double)count, median, values,
                            count};
}

cli_statistics cli_summarize_phase(const cli_samples *samples, cli_phase phase) {
    double *values = cli_alloc(samples->count, sizeof *values);
    for (size_t i = 0; i < samples->count; i++) values[i] = cli_phase_ms(&samples->items[i], phase);
    return cli_summarize(values, samples->count);
}

double cli_percentile(const cli_statistics *statistics, double percent) {
    size_t above = (size_t)((100 - percent) * (double)statistics->count / 100);
    return above < statistics->count ? statistics->sorted[statistics->count - 1 - above]
                                     : statistics->min;
}
