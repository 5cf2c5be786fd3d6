/* The families of operators, and what one family uses of another. */
#pragma once

#include "lower/delegate.h"
#include "lower/formula.h"

// clang-format off
#define KILN_OPERATOR_FAMILIES(X) \
    X(activation) X(arithmetic) X(attention) X(branch) X(cast) X(convolution) X(einsum) X(fused) \
    X(generator) X(group_query) X(indexing) X(linear) X(loop) X(loss) X(native) X(normalization) \
    X(pooling) X(quantization) X(random) X(recurrent) X(reduction) X(resize) X(sampling) \
    X(selection) X(sequence) X(shape) X(signal) X(slicing) \
    X(channel_blocks) X(channels_last) X(contributed) X(fused_attention) X(transformer)
// clang-format on

#define KILN_DECLARE_FAMILY(name) extern const kiln_operator kiln_##name##_operators[];
KILN_OPERATOR_FAMILIES(KILN_DECLARE_FAMILY)

/* The activation of that ONNX name. It takes the parameters that it has from the front of each
 * list, and its defaults where a list has run out. */
typedef struct {
    size_t count;
    const float *items;
} kiln_floats;
typedef struct {
    int kind;
    double alpha, beta;
} kiln_activation;
kiln_floats kiln_floats_attribute(kiln_call *c, const char *name);
kiln_activation kiln_activation_named(kiln_call *c, const char *name, kiln_floats *alphas,
                                      kiln_floats *betas);
kiln_value *kiln_activate(kiln_builder *b, kiln_activation activation, kiln_value *x);

/* The call's strides, dilations and padding over `sizes`, for a window of `kernel` taps. */
typedef struct {
    kiln_window window;
    kiln_dim pad_after[3];
} kiln_padded_window;
kiln_padded_window kiln_window_of(kiln_call *c, const kiln_dim *sizes, kiln_ints kernel);
/* Only its strides, dilations and explicit pads. */
kiln_padded_window kiln_window_attributes(kiln_call *c, kiln_ints kernel);
/* int64 [outputs, taps]: the flat position that each tap reads, or the count of positions if none.
 */
kiln_value *kiln_window_positions(kiln_builder *b, const kiln_window *window,
                                  const kiln_dim *sizes);
/* The spatial sizes of a convolution's weights. */
kiln_ints kiln_kernel_of(kiln_call *c, const kiln_value *w);

/* With the call's attributes; `bias` may be NULL. */
kiln_value *kiln_convolve(kiln_call *c, kiln_value *x, kiln_value *w, kiln_value *bias);
kiln_value *kiln_gemm(kiln_call *c, kiln_value *x, kiln_value *y, kiln_value *bias);
kiln_value *kiln_average_pool(kiln_call *c, kiln_value *x);

/* Delegates to an operator, whose first input and output have their channels last. */
kiln_value *kiln_with_channels_first(kiln_call *c, const char *type, kiln_operand_list in);

/* Normalises the axes from `axis` on; `bias` may be NULL. */
kiln_value *kiln_layer_norm(kiln_builder *b, kiln_value *x, int axis, double epsilon, bool centered,
                            kiln_value *scale, kiln_value *bias);

/* The flat positions at which `x` is not zero. */
kiln_value *kiln_nonzero_positions(kiln_builder *b, kiln_value *x);
/* The result of the NMS primitive as NonMaxSuppression's rows of an image, a class and a box. */
kiln_value *kiln_selected_boxes(kiln_builder *b, kiln_value *kept);
/* As GatherElements. */
kiln_value *kiln_take_along(kiln_builder *b, kiln_value *x, kiln_value *indices, int axis);
/* As ReverseSequence, for x[time, batch, ...]. */
kiln_value *kiln_reverse_sequences(kiln_builder *b, kiln_value *x, kiln_value *lengths);

/* The weight of a sample at that distance, for linear or cubic interpolation. */
kiln_value *kiln_linear_weight(kiln_builder *b, kiln_value *distance);
kiln_value *kiln_cubic_weight(kiln_builder *b, kiln_value *distance, double a);

/* [B,S,H*D] to [B,H,S,D], and back. */
kiln_value *kiln_split_heads(kiln_builder *b, kiln_value *x, int64_t heads);
kiln_value *kiln_merge_heads(kiln_builder *b, kiln_value *x);

/* A graph attribute, which must have so many inputs and outputs. */
const kiln_block *kiln_subgraph_attribute(kiln_call *c, const char *name, size_t inputs,
                                          size_t outputs);
kiln_value *kiln_as_condition(kiln_builder *b, kiln_value *x);
/* 1 or 0 if a condition is known now, else -1. */
int kiln_truth_of(kiln_builder *b, const kiln_value *condition);

/* A loop. `turn` adds one turn through `b`: from `carried`, it fills `next` with the carried values
 * and then the scans, and returns whether to go on, or NULL for always. It may be called again
 * with more open sizes. The results are the last carried values and the stacked scans. */
typedef struct {
    kiln_value *(*turn)(void *user, kiln_builder *b, kiln_value *index, kiln_value *const *carried,
                        kiln_value **next);
    void *user;
    kiln_dim trip_limit;
    kiln_value *condition; /* before the first turn; NULL for true */
    size_t carried_count, scan_count;
    bool *is_stale; /* if not NULL, `turn` sets it when it must be called again */
} kiln_loop_body;
kiln_value **kiln_repeat(kiln_call *c, const kiln_loop_body *body, kiln_value *const *initial);

/* softmax(scale * q k' + bias) v over [B,H,S,D]; `bias` may be NULL, and broadcasts. */
kiln_value *kiln_attend(kiln_builder *b, kiln_value *q, kiln_value *k, kiln_value *v,
                        kiln_value *bias, const kiln_attention_attrs *attrs);
/* The same for what the primitive cannot do: the call's "softcap", FP64, or scores as output 3. */
kiln_value *kiln_attend_in_steps(kiln_call *c, kiln_value *q, kiln_value *k, kiln_value *v,
                                 kiln_value *bias);
/* A rotary embedding of x[B,H,S,D]. The cosines are input `tables` and the sines the next, looked
 * up at `positions`[B,S] unless that is NULL. `interleaved` names an attribute. */
kiln_value *kiln_rotate_heads(kiln_call *c, kiln_value *x, size_t tables, kiln_value *positions,
                              const char *interleaved);
/* The call's "scale", or else one over the root of q's last size. */
double kiln_attention_scale(kiln_call *c, const kiln_value *q);
