/* Says another format's layers in ONNX's operators. Tensors are known by their names. */
#pragma once

#include "network/network.h"

typedef struct {
    kiln_network *network;
    const char *name, *type; /* of the layer being translated */
    size_t first_layer;      /* the first of the network's layers that stand for it */
    KILN_LIST(kiln_attribute) attributes;
    size_t tensors_named;
} kiln_translation;

typedef struct {
    size_t count;
    const int64_t *items;
} kiln_int_span;

#define KILN_INTS(...)                                                                             \
    ((kiln_int_span){KILN_COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__}})

void kiln_translate_layer(kiln_translation *t, const char *name, const char *type);
_Noreturn void kiln_refuse_layer(const kiln_translation *t, kiln_status code, const char *format,
                                 ...) KILN_PRINTF(3, 4);

/* Attributes of the next operator. */
void kiln_with_ints(kiln_translation *t, const char *name, kiln_int_span values);
void kiln_with_floats(kiln_translation *t, const char *name, size_t count, const float *values);
void kiln_with_float(kiln_translation *t, const char *name, double value);
void kiln_with_string(kiln_translation *t, const char *name, const char *value);
/* The same padding at both ends of each axis. */
void kiln_with_pads(kiln_translation *t, kiln_int_span pads);

/* Adds an operator, and returns the names of its results. */
const char *const *kiln_put_many(kiln_translation *t, const char *domain, const char *type,
                                 const char *const *inputs, size_t input_count,
                                 size_t output_count);
#define KILN_PUT(t, type, ...)                                                                     \
    (*kiln_put_many(t, "", type, (const char *[]){__VA_ARGS__},                                    \
                    KILN_COUNT(((const char *[]){__VA_ARGS__})), 1))

/* The tensor's data must last as long as the network. */
const char *kiln_put_tensor(kiln_translation *t, const kiln_tensor *tensor, bool mapped);
const char *kiln_put_ints(kiln_translation *t, kiln_int_span values);
const char *kiln_put_float(kiln_translation *t, double value);

/* Makes `tensor` known by `name`. */
void kiln_name_result(kiln_translation *t, const char *tensor, const char *name);

/* Its sizes, where -1 is open, are a default that a build may change. NULL leaves the rank open. */
void kiln_declare_input(kiln_translation *t, const char *name, kiln_dtype dtype,
                        const kiln_int_span *shape);
void kiln_declare_output(kiln_translation *t, const char *name);
