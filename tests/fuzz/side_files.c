/* Reads each input as a .npy or .npz file, and as a timing or calibration cache for the digits
 * model. */
#include "base/dtype.h"
#include "builder/timing_cache.h"
#include "exercise.h"
#include "npz.h"
#include "quantize/ranges.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static const char *as_file(kiln_bytes bytes) {
    static int descriptor = -1;
    if (descriptor < 0) descriptor = memfd_create("input", 0);
    KILN_ASSERT(!ftruncate(descriptor, 0) &&
                pwrite(descriptor, bytes.data, bytes.size, 0) == (ssize_t)bytes.size);
    return kiln_format(kiln_scratch(), "/proc/self/fd/%d", descriptor);
}

static void read_arrays(kiln_bytes input) {
    cli_arrays arrays;
    cli_parse_arrays(input.data, input.size, &arrays);
    for (size_t i = 0; i < arrays.count; i++) {
        const kiln_tensor *tensor = &arrays.items[i].tensor;
        if (tensor->data) kiln_hash(tensor->data, kiln_tensor_bytes(tensor), 0);
    }
    cli_free_arrays(&arrays);
}

/* Gives each line that starts with a space its checksum, so that it reaches the parser. */
static kiln_bytes resealed(kiln_bytes input) {
    kiln_text text = {.arena = kiln_scratch()};
    for (char *rest = kiln_string(kiln_scratch(), input.data, input.size); rest;) {
        const char *line = strsep(&rest, "\n");
        if (*line == ' ') kiln_append(&text, "%016" PRIx64, kiln_hash(line, strlen(line), 0));
        kiln_append(&text, "%s\n", line);
    }
    return (kiln_bytes){text.data, text.length};
}

static int32_t refuse_to_time(void *user, const char *stage, int64_t done, int64_t total) {
    (void)user, (void)done, (void)total;
    return !strcmp(stage, "timing kernels");
}

static void build_with(const char *cache, const char *path, const char *key, const char *value) {
    kiln_config *config = create_config(kiln_scratch());
    CALL(kiln_config_set, config, cache, path);
    CALL(kiln_config_set, config, key, value);
    kiln_config_set_progress(config, refuse_to_time, NULL);
    kiln_network *network;
    CALL(kiln_network_read, DIGITS_MODEL, NULL, &network);
    build_and_run(network, config);
}

/* A build takes a hundred times as long as a read, so only one input in 16 goes on to it. */
void fuzz(kiln_bytes input) {
    bool builds = kiln_hash(input.data, input.size, 1) % 16 == 0;
    read_arrays(input);
    if (input.size && *(const char *)input.data == 'k') {
        kiln_config config = *plain_config();
        config.timing_cache = as_file(resealed(input));
        kiln_timing_cache_open(kiln_scratch(), &(kiln_target){.name = "cpu", .processor = ""},
                               &config);
        if (builds) build_with("timing-cache", config.timing_cache, "optimization-level", "1");
    } else {
        const char *path = as_file(input);
        kiln_read_calibration_cache(&(kiln_ranges){.by_name.arena = kiln_scratch()}, path);
        if (builds) build_with("calibration-cache", path, "precision", "int8");
    }
}
