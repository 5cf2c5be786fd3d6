#include "quantize/quantize.h"

#include "base/os.h"
#include "passes/passes.h"
#include "quantize/calibrate.h"
#include "quantize/guard.h"
#include "quantize/placement.h"
#include "quantize/samples.h"

static const double invented_range = 4;

typedef struct {
    kiln_calibration *calibration; /* either may be NULL */
    kiln_judge *judge;
} readers;

static bool asks_for(const kiln_config *config, kiln_dtype dtype) {
    KILN_EACH (pin, &config->layer_precisions)
        if (pin->dtype == dtype) return true;
    return config->quantized_type == dtype;
}

static bool holds(const kiln_region *region, kiln_op op) {
    KILN_EACH (each, &region->nodes) {
        const kiln_node *node = *each;
        if (node->op == op) return true;
        for (int r = 0; r < 2 && node->regions[r]; r++)
            if (holds(node->regions[r], op)) return true;
    }
    return false;
}

static void read_sample(void *user, const kiln_tensor *inputs, const char *what) {
    const readers *r = user;
    if (r->calibration) kiln_calibration_add(r->calibration, inputs, what);
    if (r->judge) kiln_judge_add(r->judge, inputs, what);
}

/* It is kept, since it may hold scales that were set by hand. */
static void set_damaged_cache_aside(const kiln_config *config, int line) {
    const char *path = config->calibration_cache;
    if (!config->next_batch)
        kiln_raise(
            KILN_ERROR_FILE,
            "%s is damaged at line %d, where a line such as \"images: 3c010a14\" should stand; mend it, or give sample inputs to calibrate again",
            path, line);
    const char *aside = kiln_format(kiln_scratch(), "%s.damaged", path);
    for (int copy = 2; kiln_file_exists(aside); copy++)
        aside = kiln_format(kiln_scratch(), "%s.damaged-%d", path, copy);
    kiln_bytes file = kiln_file_read(kiln_scratch(), path);
    kiln_file_write(aside, &file, 1, true);
    kiln_log(config, KILN_LOG_WARNING,
             "%s is damaged at line %d, and will be replaced; %s is a copy", path, line, aside);
}

static void read_memory_cache(const kiln_config *config, kiln_ranges *ranges) {
    kiln_bytes content = config->calibration_memory.content;
    char *text = kiln_string(ranges->by_name.arena, content.data, content.size);
    bool has_header = !strncmp(text + strspn(text, "\xEF\xBB\xBF \t\r\n"), "TRT-", 4);
    int line = has_header ? kiln_parse_calibration_cache(ranges, text) : 1;
    if (line)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "the calibration cache is damaged at line %d; calibrate again without it", line);
}

/* False if it is damaged. */
static bool use_cache(const kiln_config *config, kiln_values tensors, kiln_ranges *ranges) {
    const char *path = config->calibration_cache, *missed = NULL;
    int damaged_line = path ? kiln_read_calibration_cache(ranges, path) : 0;
    if (!path) {
        read_memory_cache(config, ranges);
        path = "the calibration cache";
    }
    if (damaged_line) {
        set_damaged_cache_aside(config, damaged_line);
        *ranges = (kiln_ranges){.by_name.arena = ranges->by_name.arena};
        return false;
    }
    size_t missing = 0;
    KILN_EACH (tensor, &tensors)
        if (kiln_range_of(ranges, *tensor) < 0 && !missing++) missed = (*tensor)->name;
    if (missing && missing == tensors.count)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "%s has no scale for any tensor of this model, such as \"%s\"; delete it to calibrate again",
            path, missed);
    if (missing)
        kiln_log(
            config, KILN_LOG_WARNING,
            "%s has no scale for %zu of %zu tensors, such as \"%s\"; their layers stay in floating point",
            path, missing, tensors.count, missed);
    if (config->next_batch)
        kiln_log(config, KILN_LOG_INFO, "scales come from %s; delete it to calibrate again", path);
    return true;
}

/* Fills `ranges` if that needs no samples. False if it does. */
static bool find_ranges(const kiln_graph *graph, const kiln_config *config, kiln_values tensors,
                        kiln_ranges *ranges) {
    const char *cache = config->calibration_cache;
    if (holds(&graph->body, KILN_OP_QUANTIZE)) {
        if (cache || (config->next_batch && !config->tolerance))
            kiln_log(config, KILN_LOG_WARNING,
                     "the model has its own scales, so it is not calibrated");
    } else if (cache ? kiln_file_exists(cache) || !config->next_batch
                     : config->calibration_memory.content.size > 0) {
        return use_cache(config, tensors, ranges);
    } else if (config->next_batch) {
        return false;
    } else if (config->calibration_method == KILN_CALIBRATE_INVENT) {
        kiln_log(
            config, KILN_LOG_WARNING,
            "8-bit ranges are invented, as there is no calibration data: the engine's speed is real, but its outputs are not");
        ranges->are_invented = tensors.count > 0;
        KILN_EACH (tensor, &tensors) kiln_set_range(ranges, (*tensor)->name, invented_range);
    } else if (!holds(&graph->body, KILN_OP_DEQUANTIZE) &&
               !holds(&graph->body, KILN_OP_PACKED_MATMUL)) {
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "%s needs the range of each tensor: give sample inputs (--calibration, or calibration= in Python), "
            "a TensorRT cache (--calibration-cache), or a model with QuantizeLinear nodes",
            asks_for(config, KILN_INT8) ? "int8" : "fp8");
    }
    return true;
}

static void finish_calibration(kiln_calibration *calibration, const kiln_config *config,
                               kiln_ranges *ranges) {
    kiln_calibration_method method = config->calibration_method;
    /* Clipping buys finer steps in INT8, and nothing in a float type. */
    if (method == KILN_CALIBRATE_DEFAULT || method == KILN_CALIBRATE_INVENT)
        method = asks_for(config, KILN_INT8) ? KILN_CALIBRATE_MSE : KILN_CALIBRATE_MINMAX;
    kiln_calibration_finish(calibration, method, config->percentile, ranges);
    if (config->calibration_cache)
        kiln_write_calibration_cache(ranges, config->calibration_cache, method);
    const kiln_memory_cache *memory = &config->calibration_memory;
    if (!memory->keep) return;
    kiln_bytes text = kiln_print_calibration_cache(ranges, method);
    memory->keep(memory->user, text.data, text.size);
}

bool kiln_optimize_with_samples(kiln_graph *graph, const kiln_config *config, kiln_device *device) {
    bool eight_bits = asks_for(config, KILN_INT8) || asks_for(config, KILN_FLOAT8_E4M3);
    if (config->tolerance && !config->next_batch)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "a tolerance needs sample inputs to measure with: give --calibration, or calibration= in Python");
    if (!eight_bits && !config->tolerance) {
        if (config->next_batch || config->calibration_cache)
            kiln_log(config, KILN_LOG_WARNING,
                     "calibration is not used without int8, fp8 or a tolerance");
        kiln_optimize(graph, config);
        return false;
    }
    kiln_simplify(graph, config);
    kiln_arena *arena = kiln_arena_create(kiln_scratch()), *measuring = kiln_arena_create(arena);
    kiln_ranges ranges = {.by_name.arena = arena};
    kiln_values tensors = kiln_tensors_to_calibrate(arena, graph);
    kiln_map known_scales = {.arena = arena};
    kiln_judge judge = {arena, graph, device, &ranges, config, &known_scales};
    readers r = {.judge = config->tolerance ? &judge : NULL};
    if (eight_bits && !find_ranges(graph, config, tensors, &ranges))
        r.calibration = kiln_calibration_begin(measuring, graph, tensors, device, config);
    if (r.calibration || r.judge)
        kiln_read_samples(graph, config, device, r.calibration ? "calibrating" : "reading samples",
                          read_sample, &r);
    if (r.calibration) finish_calibration(r.calibration, config, &ranges);
    kiln_arena_destroy(measuring);

    kiln_config chosen = r.judge ? kiln_guard_accuracy(&judge, graph, config) : *config;
    kiln_lower_precision(graph, &chosen);
    kiln_place_quantization(graph, &chosen, &ranges, &known_scales);
    kiln_arena_destroy(arena);
    return ranges.are_invented;
}
