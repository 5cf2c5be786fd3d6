/* trtexec's flags: those that are honoured, ignored and refused, and the syntax of their values. */
#include "exec/exec.h"

#include <stdlib.h>
#include <string.h>

static const kiln_option honoured[] = {
    {"onnx", "FILE", "The ONNX model to build."},
    {"deploy", "FILE", "The Caffe prototxt to build."},
    {"model", "FILE", "Its caffemodel. Without one the weights are random."},
    {"uff", "FILE", "The UFF model to build."},
    {"uffInput", "NAME,C,H,W", "The sizes of one of its inputs."},
    {"uffNHWC", NULL, "Those sizes are H,W,C, and so is the input."},
    {"output", "NAME,...", "The outputs of a Caffe or UFF model."},
    {"maxBatch", "N", "The largest batch for a Caffe or UFF model."},
    {"batch", "N", "The batch to run it with."},
    {"saveEngine", "FILE", "Writes the plan."},
    {"loadEngine", "FILE", "Reads a plan instead of building."},
    {"refitFromOnnx", "FILE", "Gives the engine this model's weights."},
    {"minShapes", "SHAPES", "The smallest shapes to build for, as name:1x3x224x224,..."},
    {"optShapes", "SHAPES", "The shapes to tune for."},
    {"maxShapes", "SHAPES", "The largest shapes to build for."},
    {"profile", "N", "Makes the three flags above, where they follow, describe profile N."},
    {"useProfile", "N", "The profile whose usual shapes are run."},
    {"shapes", "SHAPES",
     "The shapes, or a shape tensor's values, to run with, and to build for if no others are given."},
    {"fp16", NULL, "Computes in FP16."},
    {"bf16", NULL, "Computes in BF16, unless FP16 is allowed too."},
    {"int8", NULL, "Allows INT8. With no --calib and no Q/DQ nodes, the ranges are invented."},
    {"fp8", NULL, "Allows FP8, likewise."},
    {"best", NULL, "Allows FP16 and INT8."},
    {"noTF32", NULL, "Keeps FP32 products exact."},
    {"stronglyTyped", NULL, "Uses the model's own types, whatever the flags above say."},
    {"sparsity", "disable|enable|force",
     "Uses 2:4 sparse weights; force prunes the model to have them."},
    {"refit", NULL, "Keeps the network in the plan, for a refitter."},
    {"calib", "FILE", "Reads an INT8 calibration cache."},
    {"inputIOFormats", "TYPE:LAYOUT,...", "The formats of all the inputs, or of each."},
    {"outputIOFormats", "TYPE:LAYOUT,...", "The formats of all the outputs, or of each."},
    {"precisionConstraints", "none|prefer|obey", "Whether the next two flags count."},
    {"layerPrecisions", "LAYER:TYPE,...", "The precisions of layers; * matches anything."},
    {"layerOutputTypes", "LAYER:TYPE,...", "Likewise, where the flag above names none."},
    {"builderOptimizationLevel", "0-5", "How hard to search for fast kernels."},
    {"timingCacheFile", "FILE", "Reads and updates this cache of timings."},
    {"staticPlugins", "FILE", "Loads a library of plugins."},
    {"device", "N", "The GPU. With no GPU at all, the CPU is used."},
    {"skipInference", NULL, "Stops after the build."},
    {"loadInputs", "NAME:FILE,...", "Raw row-major data for inputs, which are otherwise random."},
    {"warmUp", "MS", "Untimed running first. The default is 200."},
    {"iterations", "N", "The fewest timed runs. The default is 10."},
    {"duration", "SECONDS", "The shortest time to run for, or -1 for ever. The default is 3."},
    {"infStreams", "N", "Contexts that run at once."},
    {"noDataTransfers", NULL, "Leaves out the copies to and from the device."},
    {"avgRuns", "N", "Runs in each line of averages. The default is 10."},
    {"percentile", "P,...", "The percentiles to report. The default is 90,95,99."},
    {"dumpOutput", NULL, "Prints the outputs."},
    {"dumpRawBindingsToFile", NULL, "Writes each input and output to a raw file."},
    {"dumpProfile", NULL, "Prints each layer's time."},
    {"dumpLayerInfo", NULL, "Prints the layers."},
    {"dumpOptimizationProfile", NULL, "Prints the inputs' ranges."},
    {"exportTimes", "FILE", "Writes each run's times as JSON."},
    {"exportOutput", "FILE", "Writes the outputs as JSON."},
    {"exportProfile", "FILE", "Writes each layer's time as JSON."},
    {"exportLayerInfo", "FILE", "Writes the layers as JSON."},
    {"profilingVerbosity", "LEVEL", "With detailed, layers have more than their names."},
    {"verbose", NULL, "Says what the builder does. So does -v."},
};

static const exec_pair old_spellings[] = {
    {"buildOnly", "skipInference"},      {"streams", "infStreams"},
    {"nvtxMode", "profilingVerbosity"},  {"plugins", "staticPlugins"},
    {"dynamicPlugins", "staticPlugins"},
};

/* Kiln always does what these ask, or they steer only TensorRT's own search. */
static const char ignored[] =
    " allocationStrategy allowGPUFallback asyncFileReader avgTiming calibProfile "
    "decomposableAttentions directIO enablePluginOverride "
    "excludeLeanRuntime explicitBatch explicitPrecision "
    "hardwareCompatibilityLevel heuristic ignoreParsedPluginLibs includeDataTransfers "
    "l2LimitForTiling leanDLLPath maxAuxStreams maxShapesCalib maxTactics memPoolSize "
    "minShapesCalib minTiming monitorMemory nativeInstanceNorm ni noBuilderCache noCompilationCache "
    "optShapesCalib persistentCacheRatio pi pluginInstanceNorm preview separateProfileRun "
    "tacticSources tempdir tempfileControls tilingOptimizationLevel useCudaGraph useRuntime "
    "useSpinWait vc versionCompatible workspace ";

static const char ignored_in_timing[] =
    " exposeDMA noCudaGraph noSpinWait threads useManagedMemory ";

static const char refused[] =
    " adjustForDLA allowWeightStreaming atol buildDLAStandalone consistency cpuOnly "
    "distributiveIndependence dumpKernelText dumpRefit errorOnTimingCacheMiss "
    "getPlanVersionOnly idleTime int4 layerDeviceTypes loadRefOutputs markDebug "
    "markUnfusedTensorsAsDebugTensors remoteAutoTuningConfig reportCapabilityDLA restricted rtol "
    "runtimePlatform safe safetyPlugins saveAllDebugTensors saveDebugTensors "
    "setPluginsToSerialize sleepTime stripAllWeights stripWeights timeDeserialize timeRefit "
    "useDLACore weightless weightStreamingBudget ";

void exec_print_help(void) {
    puts("Usage: kiln exec --onnx=FILE [--FLAG[=VALUE] ...]\n\n"
         "Builds, runs and times a model with the flags and the log of TensorRT's trtexec.\n"
         "Started through a link named trtexec, kiln does the same.\n\nFlags:");
    for (const kiln_option *flag = honoured; flag < honoured + CLI_COUNT(honoured); flag++)
        cli_print_flag(cli_format("--%s%s%s", flag->key, flag->value_hint ? "=" : "",
                                  flag->value_hint ? flag->value_hint : ""),
                       flag->help);
    putchar('\n');
    for (size_t i = 0; i < CLI_COUNT(old_spellings); i++)
        cli_print_flag(cli_format("--%s", old_spellings[i].name),
                       cli_format("The same as --%s.", old_spellings[i].value));
    putchar('\n');
    cli_print_flag("Accepted, with no effect:",
                   cli_format("%s%s", ignored + 1, ignored_in_timing + 1));
    cli_print_flag("Refused:", refused + 1);
}

static bool is_in(const char *names, const char *key) {
    return strstr(names, cli_format(" %s ", key));
}

static void pass_over(const cli_arguments *earlier, const char *word, const char *key) {
    bool is_repeat = cli_switch(earlier, key);
    if (is_in(refused, key)) cli_fail("Kiln does not support %s", word);
    if (is_in(ignored_in_timing, key)) {
        if (!is_repeat) cli_warn("--%s is ignored, so the times may differ from trtexec's", key);
    } else if (!is_in(ignored, key)) {
        cli_fail("Unknown option: %s", word);
    } else if (!is_repeat) {
        exec_info("--%s is accepted and has no effect", key);
    }
}

static cli_flag parse_flag(const cli_arguments *earlier, const char *word) {
    if (strcmp(word, "-v") == 0) word = "--verbose";
    if (strncmp(word, "--", 2) != 0) cli_fail("Unknown option: %s", word);
    const char *equals = strchr(word, '=');
    const char *key = cli_format("%.*s", (int)strcspn(word + 2, "="), word + 2);
    for (size_t i = 0; i < CLI_COUNT(old_spellings); i++)
        if (strcmp(key, old_spellings[i].name) == 0) key = old_spellings[i].value;
    for (const kiln_option *flag = honoured; flag < honoured + CLI_COUNT(honoured); flag++) {
        if (strcmp(key, flag->key) != 0) continue;
        if (flag->value_hint && !(equals && equals[1]))
            cli_fail("%s needs a value, as in --%s=%s", word, key, flag->value_hint);
        return (cli_flag){key, flag->value_hint ? equals + 1 : "true"};
    }
    pass_over(earlier, word, key);
    return (cli_flag){key, "true"};
}

cli_arguments exec_parse(int argc, char **argv) {
    cli_arguments flags = {.flags = cli_alloc((size_t)argc, sizeof(cli_flag))};
    for (int i = 1; i < argc; i++, flags.flag_count++)
        flags.flags[i - 1] = parse_flag(&flags, argv[i]);
    CLI_CALL(kiln_config_create, &flags.config);
    exec_log_to(flags.config, cli_switch(&flags, "verbose"));
    return flags;
}

double exec_number(const char *flag, const char *text, double min, double max) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= min && value <= max))
        cli_fail("--%s takes a number from %.0f to %.0f, not \"%s\"", flag, min, max, text);
    return value;
}

double exec_option(const cli_arguments *flags, const char *flag, double fallback, double min,
                   double max) {
    const char *text = cli_value(flags, flag);
    return text ? exec_number(flag, text, min, max) : fallback;
}

void exec_append(exec_list *list, const char *item) {
    list->items = cli_grow(list->items, list->count, sizeof *list->items);
    list->items[list->count++] = item;
}

static void append_parts(exec_list *list, const char *text) {
    while (text && *text) {
        size_t length = 0;
        for (bool is_quoted = false; text[length] && (is_quoted || text[length] != ','); length++)
            is_quoted ^= text[length] == '\'';
        exec_append(list, cli_format("%.*s", (int)length, text));
        text += length + (text[length] == ',');
    }
}

exec_list exec_split(const char *text) {
    exec_list list = {0};
    append_parts(&list, text);
    return list;
}

exec_list exec_values(const cli_arguments *flags, const char *flag) {
    exec_list list = {0};
    for (size_t i = 0; cli_value_at(flags, flag, i); i++)
        append_parts(&list, cli_value_at(flags, flag, i));
    return list;
}

exec_pair exec_split_pair(const char *flag, const char *item) {
    const char *colon = strrchr(item, ':');
    if (!colon) cli_fail("--%s takes name:value, not \"%s\"", flag, item);
    int quotes = colon - item >= 2 && item[0] == '\'' && colon[-1] == '\'';
    return (exec_pair){cli_format("%.*s", (int)(colon - item) - 2 * quotes, item + quotes),
                       colon + 1};
}

bool exec_matches(const char *pattern, const char *name) {
    const char *star = strchr(pattern, '*');
    if (!star) return strcmp(pattern, name) == 0;
    size_t head = (size_t)(star - pattern), tail = strlen(star + 1), length = strlen(name);
    return length >= head + tail && strncmp(pattern, name, head) == 0 &&
           strcmp(star + 1, name + length - tail) == 0;
}

const char **exec_assign(const char *flag, exec_list pairs, exec_list inputs) {
    const char **values = cli_alloc(inputs.count, sizeof *values);
    for (size_t i = 0; i < pairs.count; i++) {
        exec_pair pair = exec_split_pair(flag, pairs.items[i]);
        const char *known = "";
        bool is_used = false;
        for (size_t j = 0; j < inputs.count; j++) {
            known = cli_format("%s%s\"%s\"", known, j ? ", " : "", inputs.items[j]);
            if (!exec_matches(pair.name, inputs.items[j])) continue;
            is_used = true;
            if (!values[j] || strcmp(pair.name, inputs.items[j]) == 0) values[j] = pair.value;
        }
        if (!is_used) cli_fail("--%s names \"%s\", but the inputs are %s", flag, pair.name, known);
    }
    return values;
}
