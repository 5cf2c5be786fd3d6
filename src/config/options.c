/* The table of options, and how each is parsed. An option that is refused changes nothing. */
#include "base/ascii.h"
#include "config/config.h"
#include "config/plugins.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    kiln_config *config;
    const char *key, *value;
} setting;

_Noreturn static void refuse(const setting *s, const char *remedy) {
    kiln_raise(KILN_ERROR_ARGUMENT, "%s \"%s\" is not valid: %s", s->key, s->value, remedy);
}

/* Scanning. Each function skips blanks, and moves `*at` past what it accepts. */

static void skip_blanks(const char **at) {
    while (isspace((unsigned char)**at)) ++*at;
}

static bool accept(const char **at, const char *word) {
    skip_blanks(at);
    if (!kiln_begins_with_word(*at, word)) return false;
    *at += strlen(word);
    return true;
}

static bool at_end(const char *at) {
    skip_blanks(&at);
    return !*at;
}

static bool is_word(const char *text, const char *word) {
    return accept(&text, word) && at_end(text);
}

static bool accept_number(const char **at, int64_t *number) {
    skip_blanks(at);
    if (!isdigit((unsigned char)**at)) return false;
    char *end;
    errno = 0;
    *number = strtoll(*at, &end, 10);
    *at = end;
    return errno == 0;
}

static bool accept_real(const char **at, double *number) {
    char *end;
    *number = kiln_parse_real(*at, &end);
    bool found = end != *at && isfinite(*number);
    *at = end;
    return found;
}

static int whole_number(const setting *s, const char *text, int most, const char *remedy) {
    int64_t number;
    if (!accept_number(&text, &number) || !at_end(text) || number > most) refuse(s, remedy);
    return (int)number;
}

static bool truth(const setting *s) {
    if (is_word(s->value, "true") || is_word(s->value, "1")) return true;
    if (is_word(s->value, "false") || is_word(s->value, "0")) return false;
    refuse(s, "give true or false");
}

/* Splits NAME=REST at the last '=', since a name may hold any character and the rest never does. */
static const char *split_name(const setting *s, const char **rest, const char *remedy) {
    const char *equals = strrchr(s->value, '=');
    if (!equals || equals == s->value) refuse(s, remedy);
    *rest = equals + 1;
    return kiln_string(s->config->arena, s->value, (size_t)(equals - s->value));
}

/* Devices */

static void set_device(const setting *s) {
    const char *remedy = "give auto, cpu, cuda or cuda:N", *at = s->value;
    int ordinal = -1;
    if (is_word(at, "auto")) {
        s->config->device = KILN_DEVICE_AUTO;
    } else if (is_word(at, "cpu")) {
        s->config->device = KILN_DEVICE_CPU;
    } else {
        if (!(accept(&at, "cuda") || accept(&at, "gpu")) || !(at_end(at) || *at == ':'))
            refuse(s, remedy);
        if (accept(&at, ":")) ordinal = whole_number(s, at, 1023, remedy);
        s->config->device = KILN_DEVICE_CUDA;
    }
    s->config->device_ordinal = ordinal;
}

static void set_threads(const setting *s) {
    s->config->threads = whole_number(s, s->value, 1024, "give 1 to 1024, or 0 for every core");
}

/* sm_86, sm86, 86 or 8.6 */
static int architecture(const setting *s, const char **at) {
    const char *remedy = "name an architecture from sm_75 on, such as sm_86";
    int64_t sm, minor = 0;
    if (accept(at, "sm")) accept(at, "_");
    if (!accept_number(at, &sm) || sm > 999) refuse(s, remedy);
    if (accept(at, ".")) {
        if (!accept_number(at, &minor) || minor > 9) refuse(s, remedy);
        sm = 10 * sm + minor;
    }
    accept(at, "a");
    if (sm < 75 || sm > 999) refuse(s, remedy);
    return (int)sm;
}

static void set_max_features(const setting *s) {
    const char *at = s->value;
    int sm = architecture(s, &at);
    if (!at_end(at)) refuse(s, "name one architecture, such as sm_80");
    s->config->feature_sm = sm;
}

static void add_targets(const setting *s) {
    __typeof__(s->config->targets) targets = s->config->targets;
    const char *at = s->value;
    do {
        int sm = architecture(s, &at);
        bool known = false;
        KILN_EACH (target, &targets) known |= *target == sm;
        if (!known) KILN_PUSH(s->config->arena, &targets, sm);
    } while (accept(&at, ","));
    if (!at_end(at)) refuse(s, "separate architectures with commas, as in sm_86,sm_89");
    s->config->targets = targets;
}

/* Precision */

/* A type's own name comes first, and a name comes before those that it begins with. */
static const struct {
    const char *name;
    kiln_dtype dtype;
} precisions[] = {{"fp32", KILN_FLOAT32},
                  {"tf32", KILN_FLOAT32},
                  {"fp16", KILN_FLOAT16},
                  {"bf16", KILN_BFLOAT16},
                  {"int8", KILN_INT8},
                  {"fp8", KILN_FLOAT8_E4M3},
                  {"float32", KILN_FLOAT32},
                  {"f32", KILN_FLOAT32},
                  {"float16", KILN_FLOAT16},
                  {"f16", KILN_FLOAT16},
                  {"half", KILN_FLOAT16},
                  {"bfloat16", KILN_BFLOAT16},
                  {"float8_e4m3fn", KILN_FLOAT8_E4M3},
                  {"float8", KILN_FLOAT8_E4M3},
                  {"float", KILN_FLOAT32}};

static kiln_dtype accept_precision(const char **at) {
    for (size_t i = 0; i < KILN_COUNT(precisions); i++)
        if (accept(at, precisions[i].name)) return precisions[i].dtype;
    return 0;
}

static const char *precision_name(kiln_dtype dtype) {
    for (size_t i = 0; i < KILN_COUNT(precisions); i++)
        if (precisions[i].dtype == dtype) return precisions[i].name;
    return "";
}

static void set_precision(const setting *s) {
    const char *remedy = "give fp32, tf32, fp16, bf16, int8 or fp8, or a float type and an 8-bit "
                         "type, as in tf32+int8";
    kiln_dtype wide = 0, narrow = 0;
    const char *at = s->value;
    do {
        kiln_dtype dtype = accept_precision(&at);
        kiln_dtype *slot = kiln_dtype_size(dtype) == 1 ? &narrow : &wide;
        if (!dtype || *slot) refuse(s, remedy);
        *slot = dtype;
    } while (accept(&at, "+"));
    if (!at_end(at)) refuse(s, remedy);
    s->config->float_type = wide ? wide : KILN_FLOAT32;
    s->config->float_type_is_open = !wide;
    s->config->quantized_type = narrow;
    s->config->tf32 = kiln_holds_word(s->value, "tf32");
}

const char *kiln_config_precision(kiln_arena *arena, const kiln_config *config) {
    const char *wide = config->tf32 ? "tf32" : precision_name(config->float_type);
    const char *narrow = precision_name(config->quantized_type);
    if (!config->quantized_type) return wide;
    return config->float_type_is_open ? narrow : kiln_format(arena, "%s+%s", wide, narrow);
}

static void add_layer_precision(const setting *s) {
    const char *remedy = "give a layer's name, where * matches anything, then = and one of fp32, "
                         "fp16, bf16, int8 and fp8";
    const char *at, *pattern = split_name(s, &at, remedy);
    kiln_dtype dtype = accept_precision(&at);
    if (!dtype || !at_end(at)) refuse(s, remedy);
    KILN_PUSH(s->config->arena, &s->config->layer_precisions, {pattern, dtype});
}

static void set_sparsity(const setting *s) {
    if (is_word(s->value, "disable"))
        s->config->sparsity = KILN_SPARSITY_DISABLE;
    else if (is_word(s->value, "enable"))
        s->config->sparsity = KILN_SPARSITY_ENABLE;
    else if (is_word(s->value, "force"))
        s->config->sparsity = KILN_SPARSITY_FORCE;
    else
        refuse(s, "give disable, enable or force");
}

static void set_calibration_method(const setting *s) {
    static const char *const names[] = {[KILN_CALIBRATE_MSE] = "mse",
                                        [KILN_CALIBRATE_ENTROPY] = "entropy",
                                        [KILN_CALIBRATE_MINMAX] = "minmax",
                                        [KILN_CALIBRATE_PERCENTILE] = "percentile",
                                        [KILN_CALIBRATE_INVENT] = "invent"};
    const char *remedy = "give mse, entropy, minmax, percentile, or one such as percentile:99.9";
    const char *at = s->value;
    size_t method = KILN_CALIBRATE_MSE;
    while (method < KILN_COUNT(names) && !accept(&at, names[method])) method++;
    double percentile = 99.99;
    if (method == KILN_CALIBRATE_PERCENTILE && accept(&at, ":") && !accept_real(&at, &percentile))
        refuse(s, remedy);
    if (method == KILN_COUNT(names) || !at_end(at)) refuse(s, remedy);
    if (percentile < 50 || percentile > 100) refuse(s, "a percentile is from 50 to 100");
    s->config->calibration_method = (kiln_calibration_method)method;
    s->config->percentile = percentile;
}

static void set_calibration_cache(const setting *s) {
    if (!*s->value) refuse(s, "name a file");
    s->config->calibration_cache = kiln_format(s->config->arena, "%s", s->value);
}

static void set_tolerance(const setting *s) {
    const char *at = s->value;
    double tolerance;
    bool found = accept_real(&at, &tolerance);
    if (accept(&at, "%")) tolerance /= 100;
    if (!found || !at_end(at) || tolerance <= 0)
        refuse(s, "give a relative error above 0, such as 0.01");
    s->config->tolerance = tolerance;
}

/* Inputs */

static const char image_remedy[] =
    "give NAME=MEAN:SCALE, each one number or one for each channel, as in images=0:1/255";

static int channel_numbers(const setting *s, const char **at, float *numbers, int most) {
    int count = 0;
    do {
        double number, divisor = 1;
        if (count == most || !accept_real(at, &number) ||
            (accept(at, "/") && !accept_real(at, &divisor)) || !isfinite((float)(number / divisor)))
            refuse(s, image_remedy);
        numbers[count++] = (float)(number / divisor);
    } while (accept(at, ","));
    return count;
}

static void add_image_input(const setting *s) {
    const char *at;
    kiln_image_option image = {.input = split_name(s, &at, image_remedy)};
    image.mean_count = channel_numbers(s, &at, image.mean, KILN_COUNT(image.mean));
    if (!accept(&at, ":")) refuse(s, image_remedy);
    image.scale_count = channel_numbers(s, &at, image.scale, KILN_COUNT(image.scale));
    if (!at_end(at)) refuse(s, image_remedy);
    KILN_PUSH(s->config->arena, &s->config->images, image);
}

static const char shape_remedy[] =
    "give NAME=1x3x224x224, or NAME=MIN,OPT,MAX with three such shapes";

static int64_t one_size(const setting *s, const char **at) {
    static const char *const open[] = {"-1", "?", "none", "null"};
    int64_t size;
    for (size_t i = 0; i < KILN_COUNT(open); i++)
        if (accept(at, open[i]))
            refuse(s, "a size that varies needs three shapes, MIN,OPT,MAX; or give no shape, and "
                      "the input takes any size that the model allows");
    if (!accept_number(at, &size)) refuse(s, shape_remedy);
    if (size > INT32_MAX) refuse(s, "a size must be below 2^31");
    return size;
}

/* 1x3x8, or with commas too if it is in brackets or `is_list`. */
static int sizes(const setting *s, const char **at, int64_t *shape, bool is_list) {
    int rank = 0;
    if (at_end(*at) || accept(at, "scalar")) return 0;
    const char *closer = accept(at, "[") ? "]" : accept(at, "(") ? ")" : NULL;
    do {
        if (closer && accept(at, closer)) return rank;
        if (rank == KILN_MAX_RANK) refuse(s, "a tensor has at most 8 axes");
        shape[rank++] = one_size(s, at);
    } while (accept(at, "x") || accept(at, "\u00d7") || ((closer || is_list) && accept(at, ",")));
    if (closer && !accept(at, closer)) refuse(s, shape_remedy);
    return rank;
}

/* Whether it is one shape with commas. Three rising numbers may be a range: the model settles that.
 */
static bool is_list_of_sizes(const char *at) {
    int64_t size, last = 0, count = 0;
    bool rises = true;
    do {
        if (!accept_number(&at, &size)) return false;
        rises &= size >= last;
        last = size;
        count++;
    } while (accept(&at, ","));
    return at_end(at) && !(count == 3 && rises);
}

/* The name ends at the last '=' or else ':'. It is empty for a model's only input. */
static void add_shape(const setting *s) {
    const char *end = strrchr(s->value, strchr(s->value, '=') ? '=' : ':');
    const char *at = end ? end + 1 : s->value;
    if (end == s->value || at_end(s->value)) refuse(s, shape_remedy);
    kiln_shape_option shape = {
        .input = kiln_string(s->config->arena, s->value, end ? (size_t)(end - s->value) : 0)};
    kiln_range *range = &shape.range;
    shape.rank = sizes(s, &at, range->min, is_list_of_sizes(at));
    memcpy(range->opt, range->min, sizeof range->min);
    memcpy(range->max, range->min, sizeof range->min);
    if (accept(&at, ",")) {
        int opt_rank = sizes(s, &at, range->opt, false);
        if (!accept(&at, ",")) refuse(s, shape_remedy);
        if (sizes(s, &at, range->max, false) != shape.rank || opt_rank != shape.rank)
            refuse(s, "MIN, OPT and MAX must have the same number of axes");
    }
    if (!at_end(at)) refuse(s, shape_remedy);
    for (int i = 0; i < shape.rank; i++)
        if (range->min[i] > range->opt[i] || range->opt[i] > range->max[i])
            refuse(s, "each size needs MIN <= OPT <= MAX");
    KILN_PUSH(s->config->arena, &s->config->shapes, shape);
}

static size_t count_stars(const char *text) {
    size_t count = 0;
    for (; *text; text++) count += *text == '*';
    return count;
}

static void add_state(const setting *s) {
    const char *remedy = "give INPUT=OUTPUT, with as many * in each, as in past.*=present.*";
    const char *output, *input = split_name(s, &output, remedy);
    if (!*output || count_stars(input) != count_stars(output)) refuse(s, remedy);
    kiln_arena *arena = s->config->arena;
    KILN_PUSH(arena, &s->config->states, {input, kiln_format(arena, "%s", output)});
}

static void add_fixed_input(const setting *s) {
    const char *elements, *input = split_name(s, &elements, "give NAME=VALUES, as in sr=16000");
    kiln_arena *arena = s->config->arena;
    KILN_PUSH(arena, &s->config->fixed_inputs, {input, kiln_format(arena, "%s", elements)});
}

static void add_inputs(const setting *s) {
    KILN_PUSH(s->config->arena, &s->config->inputs, kiln_format(s->config->arena, "%s", s->value));
}

static void add_outputs(const setting *s) {
    KILN_PUSH(s->config->arena, &s->config->outputs, kiln_format(s->config->arena, "%s", s->value));
}

static void set_random_seed(const setting *s) {
    s->config->random_seed = whole_number(s, s->value, INT32_MAX, "give a whole number below 2^31");
    s->config->has_random_seed = true;
}

/* Tuning and loading */

static void set_last_rewrite(const setting *s) {
    s->config->most_rewrites =
        whole_number(s, s->value, INT32_MAX, "give a whole number below 2^31");
    s->config->limits_rewrites = true;
}

static void set_level(const setting *s) {
    s->config->optimization_level = whole_number(s, s->value, 5, "give 0 to 5");
}

static void set_timing_cache(const setting *s) {
    bool none = strcmp(s->value, "none") == 0;
    s->config->timing_cache = none ? "" : kiln_format(s->config->arena, "%s", s->value);
}

static void add_plugin(const setting *s) {
    kiln_arena *arena = s->config->arena;
    KILN_PUSH(arena, &s->config->input_files, kiln_absolute_path(arena, s->value));
    kiln_load_plugins(s->config, s->value);
}

static void set_verify_tactics(const setting *s) { s->config->verify_tactics = truth(s); }
static void set_simulation(const setting *s) { s->config->simulate_quantization = truth(s); }
static void set_refittable(const setting *s) { s->config->refittable = truth(s); }
static void set_no_fallback(const setting *s) { s->config->no_fallback = truth(s); }
static void set_no_rebuild(const setting *s) { s->config->no_rebuild = truth(s); }
static void set_timing_only(const setting *s) { s->config->timing_only = truth(s); }
static void set_portable_only(const setting *s) { s->config->portable_only = truth(s); }

static const struct {
    kiln_option option;
    void (*set)(const setting *s);
} table[] = {
    {{"device", "auto|cpu|cuda[:N]",
      "Where to run. The default, auto, takes a usable GPU, else the CPU."},
     set_device},
    {{"precision", "TYPE",
      "fp32 (the default), tf32, fp16, bf16, int8 or fp8; or a pair such as tf32+int8."},
     set_precision},
    {{"layer-precision", "LAYER=TYPE",
      "The precision of the layers that match; * matches anything, and later ones win.", true},
     add_layer_precision},
    {{"sparsity", "MODE",
      "With enable, weights that have the 2:4 pattern may use sparse tensor cores; force first prunes the others, which changes the outputs. The default is disable."},
     set_sparsity},
    {{"calibration-method", "METHOD",
      "How 8-bit ranges follow from samples: mse (the default), entropy, minmax or percentile[:99.99]. With no samples, invent makes them up, for timing only."},
     set_calibration_method},
    {{"calibration-cache", "FILE",
      "8-bit ranges in TensorRT's format: read if the file exists, else written after calibrating."},
     set_calibration_cache},
    {{"tolerance", "ERROR",
      "Raises layers' precision until each output is within this relative L2 error of FP32 on the samples."},
     set_tolerance},
    {{"simulate-quantization", NULL,
      "Rounds to 8 bits where the engine would, but computes in FP32: the cost of rounding, apart from the kernels."},
     set_simulation},
    {{"shape", "NAME=SHAPE",
      "An input's shape, as 1x3x224x224, or its range, as MIN,OPT,MAX. NAME may hold *, or name a size, as in batch=1,8,32. Repeat a name for more profiles.",
      true},
     add_shape},
    {{"state", "INPUT=OUTPUT",
      "Makes an output the next value of an input, as in past.*=present.*, for a session to keep.",
      true},
     add_state},
    {{"fix-input", "NAME=VALUES", "Builds for one value of an input, as in sr=16000.", true},
     add_fixed_input},
    {{"inputs", "NAME[:TYPE],...",
      "Makes these tensors inputs, and drops what only they needed. A weight keeps its value as a default.",
      true},
     add_inputs},
    {{"outputs", "NAME[:TYPE],...", "Gives these tensors in place of the model's outputs.", true},
     add_outputs},
    {{"image-input", "NAME=MEAN:SCALE",
      "Takes an input as uint8 NHWC, and gives the model (pixel - MEAN) * SCALE, as in images=0:1/255.",
      true},
     add_image_input},
    {{"random-seed", "N",
      "Makes random operators' noise follow from N, and be the same on every run."},
     set_random_seed},
    {{"threads", "N",
      "Host threads for building, and for running on the CPU. The default is every core."},
     set_threads},
    {{"optimization-level", "0-5",
      "How many kernels to time for each layer: none at 0, all at 5. The default is 3."},
     set_level},
    {{"timing-cache", "FILE",
      "Where timings are kept between builds, or none. The default is in the user's cache folder."},
     set_timing_cache},
    {{"target", "SM[,SM...]", "Builds for these GPUs, present or not, as in sm_86,sm_89.", true},
     add_targets},
    {{"max-features", "SM", "Uses no instruction newer than this architecture's, as in sm_80."},
     set_max_features},
    {{"plugin", "FILE", "Loads operators from a shared library or a .cu file. Its code is run.",
      true},
     add_plugin},
    {{"refittable", NULL,
      "Keeps the model in the plan too, so that weights can be replaced by name."},
     set_refittable},
    {{"no-fallback", NULL,
      "With the device auto, takes the CPU only if there is no GPU, not if one lacks NVRTC."},
     set_no_fallback},
    {{"no-rebuild", NULL,
      "Refuses a plan that holds no program for the device, rather than rebuild it."},
     set_no_rebuild},
    {{"portable-only", NULL,
      "Runs none of the code that a plan holds, and rebuilds from its graph."},
     set_portable_only},
    {{"timing-only", NULL,
      "Accepts a plan whose 8-bit ranges or weights were invented. Its outputs mean nothing."},
     set_timing_only},
    {{"verify-tactics", NULL,
      "Checks every candidate kernel against the reference while building. Slow; for small models."},
     set_verify_tactics},
    {{"stop-after-rewrite", "N",
      "Makes only the first N rewrites of the graph, and logs each when verbose. For bisecting a fault."},
     set_last_rewrite},
};

const kiln_option *kiln_option_at(size_t index) {
    return index < KILN_COUNT(table) ? &table[index].option : NULL;
}

kiln_status kiln_config_set(kiln_config *config, const char *key, const char *value,
                            kiln_error *error) {
    KILN_GUARD(error);
    if (!config || !key || !value)
        kiln_raise(KILN_ERROR_ARGUMENT, "kiln_config_set needs a config, a key and a value");
    kiln_text known = {.arena = kiln_scratch()};
    for (size_t i = 0; i < KILN_COUNT(table); i++) {
        if (strcmp(key, table[i].option.key) == 0) {
            table[i].set(&(setting){config, key, value});
            return kiln_guard_leave();
        }
        kiln_append(&known, "%s%s", i ? ", " : "", table[i].option.key);
    }
    kiln_raise(KILN_ERROR_ARGUMENT, "there is no option \"%s\"; the options are %s", key,
               known.data);
}
