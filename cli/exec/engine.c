/* The flags as Kiln's options, and the engine that they build or load. */
#include "exec/exec.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

static void set(const cli_arguments *flags, const char *option, const char *value) {
    if (value) CLI_CALL(kiln_config_set, flags->config, option, value);
}

static bool names_a_layer(const kiln_network *network, const char *pattern) {
    const kiln_network_layer *layer;
    for (size_t i = 0; (layer = kiln_network_layer_at(network, i)); i++)
        if (*layer->name && exec_matches(pattern, layer->name)) return true;
    return strcmp(pattern, "*") == 0;
}

static void set_layer_precisions(const cli_arguments *flags, const kiln_network *network,
                                 const char *flag) {
    exec_list entries = exec_values(flags, flag);
    const char *constraints = cli_value(flags, "precisionConstraints");
    if (!constraints || strcmp(constraints, "none") == 0) {
        if (entries.count) cli_warn("--%s is ignored without --precisionConstraints", flag);
        return;
    }
    if (strcmp(constraints, "obey") != 0 && strcmp(constraints, "prefer") != 0)
        cli_fail("--precisionConstraints takes none, prefer or obey, not \"%s\"", constraints);
    for (size_t i = 0; i < entries.count; i++) {
        exec_pair entry = exec_split_pair(flag, entries.items[i]);
        bool is_exact =
            strncmp(entry.value, "int32", 5) == 0 || strncmp(entry.value, "int64", 5) == 0;
        if (!names_a_layer(network, entry.name))
            cli_warn("--%s names \"%s\", which matches no layer", flag, entry.name);
        else if (!is_exact)
            set(flags, "layer-precision",
                cli_format("%s=%.*s", entry.name, (int)strcspn(entry.value, "+"), entry.value));
    }
}

static bool has_own_scales(const kiln_network *network) {
    const kiln_network_layer *layer;
    for (size_t i = 0; (layer = kiln_network_layer_at(network, i)); i++)
        if (strcmp(layer->type, "DequantizeLinear") == 0) return true;
    return false;
}

static void set_precision(const cli_arguments *flags, const kiln_network *network) {
    bool best = cli_switch(flags, "best"), fp16 = best || cli_switch(flags, "fp16"),
         bf16 = cli_switch(flags, "bf16");
    bool int8 = best || cli_switch(flags, "int8"), fp8 = cli_switch(flags, "fp8");
    if (cli_switch(flags, "stronglyTyped") && (fp16 || bf16 || int8 || fp8)) {
        cli_warn(
            "--stronglyTyped takes its types from the model, so the precision flags are dropped");
        fp16 = bf16 = int8 = fp8 = false;
    }
    if (int8 && fp8) cli_fail("--fp8 cannot be used with --int8 or --best");
    const char *floats = fp16                          ? "fp16"
                         : bf16                        ? "bf16"
                         : cli_switch(flags, "noTF32") ? "fp32"
                                                       : "tf32";
    bool quantizes = (int8 || fp8) && !has_own_scales(network);
    set(flags, "precision",
        quantizes ? cli_format("%s+%s", floats, int8 ? "int8" : "fp8") : floats);
    const char *cache = cli_value(flags, "calib");
    if (quantizes && cache && cli_stat(cache).kind == CLI_NO_FILE)
        cli_fail("cannot read %s: %s", cache, strerror(errno));
    if (quantizes)
        set(flags, cache ? "calibration-cache" : "calibration-method", cache ? cache : "invent");
    set_layer_precisions(flags, network, "layerOutputTypes");
    set_layer_precisions(flags, network, "layerPrecisions");
}

static kiln_engine *build(const cli_arguments *flags) {
    kiln_network *network = exec_read_model(flags);
    exec_set_profiles(flags, network);
    set_precision(flags, network);
    set(flags, "optimization-level", cli_value(flags, "builderOptimizationLevel"));
    set(flags, "sparsity", cli_value(flags, "sparsity"));
    set(flags, "refittable", cli_value(flags, "refit"));
    set(flags, "timing-cache", cli_value(flags, "timingCacheFile"));

    double start = cli_seconds();
    kiln_engine *engine;
    CLI_CALL(kiln_build, network, flags->config, &engine);
    exec_info("Engine built in %g sec.", cli_seconds() - start);
    kiln_network_release(network);
    size_t size = 0;
    CLI_CALL(kiln_engine_save_bytes, engine, NULL, &size);
    exec_info("Created engine with size: %g MiB", (double)size / (1 << 20));
    return engine;
}

static kiln_engine *load(const cli_arguments *flags, const char *path) {
    double start = cli_seconds();
    kiln_engine *engine;
    CLI_CALL(kiln_engine_load, path, flags->config, &engine);
    exec_info("Loaded engine with size: %g MiB", (double)cli_stat(path).size / (1 << 20));
    exec_info("Engine deserialized in %g sec.", cli_seconds() - start);
    return engine;
}

static kiln_engine *refit(const cli_arguments *flags, kiln_engine *earlier, const char *path) {
    kiln_network *network = cli_read_network(path, NULL);
    kiln_engine *engine;
    CLI_CALL(kiln_refit, earlier, network, flags->config, &engine);
    kiln_network_release(network);
    kiln_engine_release(earlier);
    return engine;
}

kiln_engine *exec_make_engine(const cli_arguments *flags) {
    const char *from = cli_value(flags, "loadEngine"), *to = cli_value(flags, "saveEngine");
    const char *new_weights = cli_value(flags, "refitFromOnnx");
    if (from && to && !new_weights)
        cli_fail("--loadEngine and --saveEngine cannot be used together");
    set(flags, "timing-only", "true");
    /* Scripts say --device=0 out of habit, so that alone still allows the CPU. */
    if (exec_option(flags, "device", 0, 0, INT_MAX) > 0)
        set(flags, "device", cli_format("cuda:%s", cli_value(flags, "device")));
    for (size_t i = 0; cli_value_at(flags, "staticPlugins", i); i++)
        set(flags, "plugin", cli_value_at(flags, "staticPlugins", i));

    kiln_engine *engine = from ? load(flags, from) : build(flags);
    if (new_weights) engine = refit(flags, engine, new_weights);
    exec_info("Selected Device: %s", kiln_engine_device_name(engine));
    if (strcmp(kiln_engine_device(engine), "cpu") == 0)
        cli_warn("Running on the CPU, so the times below that say GPU are the CPU's");
    if (to) CLI_CALL(kiln_engine_save, engine, to);
    return engine;
}
