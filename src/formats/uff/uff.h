/* The reader of UFF, in which TensorRT took TensorFlow's graphs. */
#pragma once

#include "formats/protobuf.h"
#include "formats/translation.h"

bool kiln_is_uff(kiln_bytes bytes);
/* The bytes last as long as the network. */
void kiln_read_uff(kiln_network *network, kiln_bytes bytes, bool mapped);

/* Between the reader's own files. A value is the one field of a Data message, by these numbers. */
enum {
    KILN_UFF_STRING = 1,
    KILN_UFF_REAL = 3,
    KILN_UFF_REALS = 4,
    KILN_UFF_BOOL = 5,
    KILN_UFF_INT = 7,
    KILN_UFF_INTS = 8,
    KILN_UFF_BLOB = 9,
    KILN_UFF_REFERENCE = 100,
    KILN_UFF_DTYPE = 101,
    KILN_UFF_ORDERS = 104
};

typedef struct {
    const char *name;
    kiln_wire_field value;
    bool consulted;
} kiln_uff_field;

typedef struct {
    const char *name, *operation;
    kiln_names inputs;
    KILN_LIST(kiln_uff_field) fields;
    kiln_translation *t;
    const kiln_map *constants; /* kiln_tensor by name */
    const char *variant;
} kiln_uff_node;

/* NULL, empty or the fallback if the node leaves the field out. */
const kiln_wire_field *kiln_uff_value(kiln_uff_node *node, const char *name, uint32_t kind);
const char *kiln_uff_string(kiln_uff_node *node, const char *name);
int64_t kiln_uff_int(kiln_uff_node *node, const char *name, int64_t fallback);
kiln_int_span kiln_uff_ints(kiln_uff_node *node, const char *name);

/* Adds the node's operators and returns its result, or returns NULL if its operation is unknown. */
const char *kiln_uff_translate(kiln_uff_node *node);
