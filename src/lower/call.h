/* What an operator's lowering sees: one layer, with its operands as values of the graph. */
#pragma once

#include "graph/build.h"
#include "network/network.h"

typedef struct kiln_scope kiln_scope;

typedef struct kiln_stack kiln_stack;

/* What a name stands for: one of these, or none if it is absent. */
typedef struct {
    kiln_value *tensor;
    const kiln_values *sequence; /* whose length is known now */
    const kiln_stack *stack;     /* a sequence that the run decides */
    kiln_dim present;            /* 1 or 0, if the run decides; operators never see it */
    kiln_dim rank;               /* of a model's output: as in kiln_port */
} kiln_lowered;

static inline bool kiln_is_sequence(kiln_lowered x) { return x.sequence || x.stack; }

/* What a layer must know before it can be lowered. */
typedef struct {
    kiln_dim condition; /* 1 or 0; NULL if there is no question */
    bool usual;
    kiln_origin origin;
    uint64_t place; /* names a late condition, which is a new symbol each time that it is lowered */
} kiln_question;

typedef struct {
    kiln_builder *b;
    kiln_arena *arena; /* lasts as long as the lowering */
    const kiln_network_layer *layer;
    int opset, variant;
    size_t in_count, out_count;
    kiln_lowered *in, *out; /* `out` has room for an operator's optional outputs */
    kiln_scope *scope;
    kiln_question question;
    uint64_t place; /* a hash of the layer, those that own its block, and what it has asked */
} kiln_call;

enum { KILN_MOST_OPTIONAL_OUTPUTS = 8 };

/* Returns the first output, or NULL having set it in `c->out` like the others. */
typedef kiln_value *kiln_lower_fn(kiln_call *c);

/* A family of operators is a table that ends with {0}. */
typedef struct {
    const char *type; /* as kiln_qualified_type gives it */
    kiln_lower_fn *lower;
    int variant; /* tells apart operators that share a function */
} kiln_operator;

#define kiln_invalid(c, ...) kiln_reject((c)->b, KILN_ERROR_MODEL, __VA_ARGS__)
#define kiln_unsupported(c, ...) kiln_reject((c)->b, KILN_ERROR_UNSUPPORTED, __VA_ARGS__)

/* Operands */
kiln_value *kiln_input(kiln_call *c, size_t index);
kiln_value *kiln_optional_input(kiln_call *c, size_t index);
kiln_value *kiln_input_of_rank(kiln_call *c, size_t index, int lowest, int highest);
/* An input of one element, as a scalar; `fallback` if it is absent. */
kiln_value *kiln_scalar_input(kiln_call *c, size_t index, kiln_dtype dtype, double fallback);
bool kiln_output_is_wanted(const kiln_call *c, size_t index);

/* The state whose old value this is, or NULL. */
kiln_state *kiln_state_behind(const kiln_call *c, const kiln_value *x);

/* Attributes */
typedef struct {
    size_t count;
    const int64_t *items;
} kiln_ints;

bool kiln_has_attribute(kiln_call *c, const char *name);
/* NULL if it is absent; of another kind, it is an error. */
const kiln_attribute *kiln_attribute_of(kiln_call *c, const char *name, kiln_attribute_kind kind);
int64_t kiln_int_attribute(kiln_call *c, const char *name, int64_t fallback);
double kiln_float_attribute(kiln_call *c, const char *name, double fallback);
const char *kiln_string_attribute(kiln_call *c, const char *name, const char *fallback);
kiln_ints kiln_ints_attribute(kiln_call *c, const char *name);
/* An integer from 1 to 2^31 - 1; it is required if `fallback` is 0. */
int64_t kiln_count_attribute(kiln_call *c, const char *name, int64_t fallback);
/* The value's place among `choices`, such as "linear|nearest"; 0 if it is absent. */
int kiln_choice_attribute(kiln_call *c, const char *name, const char *choices);
kiln_dtype kiln_dtype_attribute(kiln_call *c, const char *name, kiln_dtype fallback);
int kiln_axis_attribute(kiln_call *c, int64_t fallback, int rank);
/* A list that older opsets keep in an attribute and newer ones in an input, or NULL. */
kiln_value *kiln_attribute_or_input(kiln_call *c, const char *name, size_t index);

/* Values that decide a rank or an axis must be known now; the error says which input to fix. */
int kiln_checked_axis(kiln_call *c, int64_t axis, int rank);
int kiln_checked_rank(kiln_call *c, int64_t rank);
kiln_dtype kiln_checked_dtype(kiln_call *c, int64_t dtype);
int64_t kiln_fixed_size(kiln_call *c, kiln_dim size, const char *what);
kiln_ints kiln_fixed_ints(kiln_call *c, kiln_value *x); /* none for NULL */
int64_t kiln_fixed_int(kiln_call *c, kiln_value *x);

typedef struct {
    int count, items[KILN_MAX_RANK];
    uint32_t mask;
} kiln_axes;

/* Distinct axes of a tensor of that rank; all of them if the list is NULL or empty. */
kiln_axes kiln_fixed_axes(kiln_call *c, kiln_value *list, int rank);

/* Values that decide only sizes may wait for the run. */
#define KILN_LARGEST_SIZE INT32_MAX
kiln_dim_span kiln_sizes_in(kiln_call *c, kiln_value *x, int64_t lowest);
kiln_dim kiln_size_in(kiln_call *c, kiln_value *x, int64_t lowest);
kiln_shape kiln_shape_in(kiln_call *c, kiln_value *x, int64_t lowest);

/* An input size that was given no range may be 0, until an operator says here that it makes no
 * sense empty. The lowering starts again after this layer, with the simpler sizes that follow from
 * that. */
void kiln_assume_not_empty(kiln_call *c, kiln_dim size);

/* For a condition on sizes that decides a rank: 1 or 0 if that is settled here, else -1. */
int kiln_assumed(const kiln_call *c, kiln_dim condition);
/* The same, but after -1 the operator must return NULL, and is called again for each answer. */
int kiln_ask(kiln_call *c, kiln_dim condition, bool usual);

/* Lowers a subgraph through `b`; it sees the names that the call sees. */
void kiln_lower_subgraph(kiln_call *c, kiln_builder *b, const kiln_block *block,
                         const kiln_lowered *in, kiln_lowered *out);

/* The same for a branch of an If, in which `condition`, unless NULL, is known to be `truth`. It may
 * leave a question in place of its results. */
void kiln_lower_branch(kiln_call *c, kiln_builder *b, const kiln_block *block, kiln_dim condition,
                       bool truth, kiln_lowered *out);

/* Whether the sizes' usual values are the user's word rather than a guess. */
bool kiln_usual_sizes_are_given(const kiln_call *c);
