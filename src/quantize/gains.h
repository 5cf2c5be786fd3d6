/* Between convolutions, many channels are far smaller than their tensor's range and get few steps.
 * ReLU, sums and pooling commute with a positive factor, so the filters that make such a channel
 * are multiplied up and the weights that read it divided down, at no cost when the network runs
 * (cross-layer equalisation, Nagel et al. 2019). Gains are powers of two, so floats lose nothing.
 */
#pragma once

#include "graph/build.h"
#include "quantize/peaks.h"
#include "quantize/ranges.h"

/* The sets of tensors whose channels can have gains, if all of a set have the same ones. */
typedef struct kiln_gains kiln_gains;
kiln_gains *kiln_find_gains(kiln_arena *arena, const kiln_graph *graph);
bool kiln_may_gain(const kiln_gains *gains, const kiln_value *value);
/* Those that kiln_limit_gains has given the value's channels, or NULL. */
const float *kiln_gains_of(const kiln_gains *gains, const kiln_value *value);

/* Adds ranges for the tensor's small channels. It must have its own already. */
void kiln_record_small_channels(kiln_ranges *ranges, const char *name,
                                const kiln_channel_peaks *peaks);

/* Keeps the gains of the value's set low enough for the value to stay within its range. */
void kiln_limit_gains(kiln_gains *gains, const kiln_ranges *ranges, const kiln_value *value);

/* For a rewrite: multiplies the constants among `in`, and says whether any changed. A result with
 * gains loses its name, since it is no longer that tensor of the model. */
bool kiln_apply_gains(const kiln_gains *gains, kiln_builder *b, const kiln_node *node,
                      kiln_value **in);
