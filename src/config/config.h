/* A config's options, parsed. */
#pragma once

#include "base/os.h"
#include "base/text.h"
#include "config/range.h"
#include "kiln/calibration.h"

/* Giving one input several shapes makes several profiles, in the order given. */
typedef struct {
    const char *input;
    int rank;
    kiln_range range;
} kiln_shape_option;

/* From "state". Each * in the output stands for what it does in the input. */
typedef struct {
    const char *input, *output;
} kiln_state_option;

/* From "fix-input": the input's elements as text, such as "16000" or "1,3,224". */
typedef struct {
    const char *input, *elements;
} kiln_fixed_option;

/* From "layer-precision"; `pattern` may hold `*`, and later ones win. */
typedef struct {
    const char *pattern;
    kiln_dtype dtype;
} kiln_layer_precision;

typedef enum {
    KILN_CALIBRATE_DEFAULT,
    KILN_CALIBRATE_MSE,
    KILN_CALIBRATE_ENTROPY,
    KILN_CALIBRATE_MINMAX,
    KILN_CALIBRATE_PERCENTILE,
    KILN_CALIBRATE_INVENT /* the default, but with no data ranges are made up */
} kiln_calibration_method;

/* From "image-input". A count of 1 serves every channel. */
typedef struct {
    const char *input;
    int mean_count, scale_count;
    float mean[4], scale[4];
} kiln_image_option;

/* A cache that the caller holds. */
typedef struct {
    bool is_set;
    kiln_bytes content;
    kiln_keep_fn *keep;
    void *user;
} kiln_memory_cache;

typedef struct {
    kiln_allocate_fn *allocate;
    kiln_deallocate_fn *release;
    void *user;
} kiln_allocator;

struct kiln_config {
    kiln_arena *arena;
    enum { KILN_DEVICE_AUTO, KILN_DEVICE_CPU, KILN_DEVICE_CUDA } device;
    int device_ordinal; /* -1 for the card of the current CUDA context */
    bool no_fallback;   /* with "auto", a GPU that cannot be used is an error */
    kiln_allocator allocator;
    int threads; /* 0 for every core */

    kiln_dtype float_type;     /* KILN_FLOAT32, KILN_FLOAT16 or KILN_BFLOAT16 */
    kiln_dtype quantized_type; /* 0, KILN_INT8 or KILN_FLOAT8_E4M3 */
    bool float_type_is_open;   /* plain "int8" or "fp8": FP16 suits a GPU, and FP32 the CPU */
    bool has_wide_norms;       /* BF16 for the CPU, where rounding their gains would save nothing */
    bool tf32;
    KILN_LIST(kiln_layer_precision) layer_precisions;
    enum { KILN_SPARSITY_DISABLE, KILN_SPARSITY_ENABLE, KILN_SPARSITY_FORCE } sparsity;

    kiln_batch_fn *next_batch;
    void *batch_user;
    int64_t expected_batches;
    kiln_calibration_method calibration_method;
    double percentile;
    const char *calibration_cache;
    kiln_memory_cache calibration_memory;
    double tolerance; /* 0 for none */
    bool simulate_quantization;

    KILN_LIST(kiln_shape_option) shapes;
    KILN_LIST(kiln_shape_option) sizes; /* the lowering moves here those that name a size */
    KILN_LIST(kiln_state_option) states;
    KILN_LIST(kiln_fixed_option) fixed_inputs;
    KILN_LIST(kiln_image_option) images;
    KILN_LIST(const char *)
    inputs, outputs; /* as given: only the model can tell a comma in a name */
    bool has_random_seed;
    int random_seed;

    int optimization_level; /* 0 to 5; 0 trusts the cost model and times nothing */
    int feature_sm;         /* from "max-features"; 0 for no limit */
    KILN_LIST(int) targets; /* cards to build for, present or not */
    bool no_rebuild;        /* a load fails rather than build for the device */
    bool timing_only;       /* a plan with invented ranges or weights is accepted */
    bool portable_only;     /* a load ignores the plan's target sections, which are code */

    KILN_LIST(const struct kiln_plugin_entry *) plugins;
    kiln_paths input_files; /* plugins and samples, which no save may replace */

    const char *timing_cache; /* a file; NULL for the user's cache folder, "" for none */
    kiln_memory_cache timing_memory;
    bool refittable;
    bool is_query; /* only types and shapes are wanted */
    bool verify_tactics;
    bool limits_rewrites; /* from "stop-after-rewrite" */
    int most_rewrites;

    kiln_log_fn *log;
    void *log_user;
    kiln_progress_fn *progress;
    void *progress_user;
};

/* The defaults for NULL, else `config`. */
const kiln_config *kiln_config_or_defaults(const kiln_config *config);

/* As the option spells it, such as "fp16" or "tf32+int8". */
const char *kiln_config_precision(kiln_arena *arena, const kiln_config *config);

void kiln_log(const kiln_config *config, kiln_log_level level, const char *format, ...)
    KILN_PRINTF(3, 4);

/* Raises KILN_ERROR_CANCELLED if the callback asks to stop. */
void kiln_report_progress(const kiln_config *config, const char *stage, int64_t done,
                          int64_t total);
