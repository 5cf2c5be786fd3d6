/* Rewrites of the graph. */
#pragma once

#include "config/config.h"
#include "graph/graph.h"
#include "target/target.h"

/* The passes that know no target: kiln_simplify, then kiln_lower_precision.
 * Their result is what a plan's portable section holds. */
void kiln_optimize(kiln_graph *graph, const kiln_config *config);

/* Sets every computed value's `sensitivity`. */
void kiln_find_sensitivity(kiln_graph *graph);

/* Gives the constant weights of products the 2:4 pattern, keeping the largest. */
void kiln_prune_weights(kiln_graph *graph, const kiln_config *config);

/* Applies the config's image inputs. */
void kiln_take_images_as_bytes(kiln_graph *graph, const kiln_config *config);

/* Makes packed products of matmuls over dequantised weights, and expands only the rows of such a
 * table that are looked up. */
void kiln_keep_weights_packed(kiln_graph *graph);

/* A GPU has tiles for packed weights only in 16 bits. Many rows of FP32 repay expanding the weights
 * on each run, into memory that the next layer takes over. */
void kiln_expand_for_many_rows(kiln_graph *graph);

/* Images and packed weights, then simplifies, recognises, folds and merges, all in the model's own
 * types. */
void kiln_simplify(kiln_graph *graph, const kiln_config *config);

/* Moves FP32 arithmetic to the config's float type where that is safe, and applies its precisions
 * for single layers. Inputs and outputs keep their types. */
void kiln_lower_precision(kiln_graph *graph, const kiln_config *config);

/* The type that the config asks for the layers behind a node, or 0 if it names none of them. */
kiln_dtype kiln_pinned_precision(const kiln_config *config, kiln_origin origin);

/* The last of the passes that know no target: narrows caches, and gives each state its kind. */
void kiln_settle_states(kiln_graph *graph);

/* Makes one matmul or convolution of those that read one value, followed by slices. */
void kiln_merge_siblings(kiln_graph *graph, const kiln_config *config);

/* Moves a norm's gamma and beta into the matmuls that alone read it. */
void kiln_fold_norm_weights(kiln_graph *graph, const kiln_config *config);

/* Leaves a norm's work to the epilogues of the matmuls around it, unless its layer is to be kept.
 */
typedef KILN_LIST(const kiln_source *) kiln_sources;
void kiln_dissolve_row_norms(kiln_graph *graph, const kiln_config *config,
                             const kiln_sources *kept);

/* Moves FP16 and BF16 arithmetic to FP32. */
typedef enum {
    KILN_WIDEN_ALL,
    KILN_WIDEN_BUT_BF16_LAYERS, /* layers with constant weights, pools and attention stay */
    KILN_WIDEN_AND_ROUND        /* each result to its old type: the worst that a device may do */
} kiln_widening;
void kiln_widen(kiln_graph *graph, kiln_widening how);

/* Rewrites a clone of the portable graph for one device. Its only large new constants are weights
 * that go to or from 8 bits, and those of a convolution that follows upsampling. It leaves the
 * values' sensitivity for the back end to read. */
void kiln_specialize(kiln_graph *graph, const kiln_target *target, const kiln_config *config);

/* Makes a portable graph round what the device would hold in 8 bits, but compute all in FP32. */
void kiln_simulate_eight_bits(kiln_graph *graph, const kiln_target *target);

/* Turns each attention node that the device cannot run whole into matmuls and a softmax. */
typedef bool kiln_runs_whole_fn(const kiln_target *target, const kiln_node *attention);
void kiln_spell_out_attention(kiln_graph *graph, const kiln_target *target,
                              kiln_runs_whole_fn *runs_whole);
