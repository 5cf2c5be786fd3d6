/* A UFF file's messages, inputs, constants and outputs. */
#include "formats/uff/uff.h"

#include "base/dtype.h"
#include "base/numbers.h"

enum {
    FILE_GRAPHS = 4,
    FILE_REFERENCED = 5,
    GRAPH_NODES = 2,
    ENTRY_KEY = 1,
    ENTRY_VALUE = 2,
    LIST_ITEMS = 1
};
enum { NODE_NAME = 1, NODE_INPUTS, NODE_OPERATION, NODE_FIELDS };

/* It begins with two version numbers, where ONNX has one. */
bool kiln_is_uff(kiln_bytes bytes) {
    kiln_wire_field field;
    for (uint32_t number = 1; number <= 2; number++)
        if (!kiln_wire_try_next(&bytes, &field) || field.number != number ||
            field.wire != KILN_WIRE_VARINT)
            return false;
    return true;
}

static kiln_uff_field read_entry(kiln_bytes message) {
    kiln_uff_field entry = {""};
    KILN_EACH_FIELD (field, message) {
        if (field.number == ENTRY_KEY) entry.name = kiln_wire_string(kiln_scratch(), &field);
        if (field.number == ENTRY_VALUE)
            kiln_wire_next((kiln_bytes[]){kiln_wire_bytes(&field)}, &entry.value);
    }
    return entry;
}

static kiln_uff_field read_field(kiln_bytes message, const kiln_map *referenced) {
    kiln_uff_field field = read_entry(message);
    if (field.value.number != KILN_UFF_REFERENCE) return field;
    const char *key = kiln_wire_string(kiln_scratch(), &field.value);
    const kiln_uff_field *target = kiln_map_get(referenced, key);
    if (!target)
        kiln_raise(
            KILN_ERROR_MODEL,
            "\"%s\" is missing from the model, which may be cut off; download or convert it again",
            key);
    field.value = target->value;
    return field;
}

static kiln_uff_node read_node(kiln_bytes message, const kiln_map *referenced) {
    kiln_arena *arena = kiln_scratch();
    kiln_uff_node node = {"", ""};
    KILN_EACH_FIELD (field, message) {
        if (field.number == NODE_NAME) node.name = kiln_wire_string(arena, &field);
        if (field.number == NODE_OPERATION) node.operation = kiln_wire_string(arena, &field);
        if (field.number == NODE_INPUTS)
            KILN_PUSH(arena, &node.inputs, kiln_wire_string(arena, &field));
        if (field.number == NODE_FIELDS)
            KILN_PUSH(arena, &node.fields, read_field(kiln_wire_bytes(&field), referenced));
    }
    return node;
}

const kiln_wire_field *kiln_uff_value(kiln_uff_node *node, const char *name, uint32_t kind) {
    KILN_EACH (field, &node->fields) {
        if (strcmp(field->name, name) != 0) continue;
        field->consulted = true;
        uint32_t given = field->value.number;
        if (given == kind || (kind == KILN_UFF_INT && given == KILN_UFF_BOOL)) return &field->value;
        if (given)
            kiln_refuse_layer(node->t, KILN_ERROR_MODEL, "its field \"%s\" is of the wrong kind",
                              name);
    }
    return NULL;
}

const char *kiln_uff_string(kiln_uff_node *node, const char *name) {
    const kiln_wire_field *value = kiln_uff_value(node, name, KILN_UFF_STRING);
    return value ? kiln_wire_string(kiln_scratch(), value) : "";
}

int64_t kiln_uff_int(kiln_uff_node *node, const char *name, int64_t fallback) {
    const kiln_wire_field *value = kiln_uff_value(node, name, KILN_UFF_INT);
    return value ? kiln_wire_int(value) : fallback;
}

static kiln_int_span ints_in(const kiln_wire_field *value) {
    if (value->number == KILN_UFF_INT || value->number == KILN_UFF_BOOL)
        return (kiln_int_span){
            1, kiln_copy(kiln_scratch(), &(int64_t){kiln_wire_int(value)}, 1, sizeof(int64_t))};
    kiln_wire_ints list =
        kiln_wire_repeated_ints(kiln_scratch(), kiln_wire_bytes(value), LIST_ITEMS);
    return (kiln_int_span){list.count, list.items};
}

/* An empty list may have been written as one of any kind. */
kiln_int_span kiln_uff_ints(kiln_uff_node *node, const char *name) {
    KILN_EACH (field, &node->fields) {
        if (strcmp(field->name, name) != 0) continue;
        field->consulted = true;
        if (field->value.number == KILN_UFF_INT) return ints_in(&field->value);
        if (field->value.bytes.size) return ints_in(kiln_uff_value(node, name, KILN_UFF_INTS));
    }
    return (kiln_int_span){0};
}

static kiln_dtype dtype_of(kiln_uff_node *node) {
    const kiln_wire_field *value = kiln_uff_value(node, "dtype", KILN_UFF_DTYPE);
    switch (value ? kiln_wire_int(value) : 0x20020) {
    case 0x10008: return KILN_INT8;
    case 0x10010: return KILN_INT16;
    case 0x10020: return KILN_INT32;
    case 0x10040: return KILN_INT64;
    case 0x20010: return KILN_FLOAT16;
    case 0x20020: return KILN_FLOAT32;
    default: kiln_refuse_layer(node->t, KILN_ERROR_MODEL, "its element type is unknown");
    }
}

static kiln_tensor read_constant(kiln_uff_node *node) {
    kiln_int_span shape = kiln_uff_ints(node, "shape");
    if (shape.count > KILN_MAX_RANK)
        kiln_refuse_layer(node->t, KILN_ERROR_UNSUPPORTED, "it has more than %d axes",
                          KILN_MAX_RANK);
    const kiln_wire_field *values = kiln_uff_value(node, "values", KILN_UFF_BLOB);
    kiln_bytes data = values ? kiln_wire_bytes(values) : (kiln_bytes){"", 0};
    kiln_tensor tensor = {dtype_of(node), (int32_t)shape.count, .data = (void *)data.data};
    int64_t bytes = (int64_t)kiln_dtype_size(tensor.dtype);
    for (int i = 0; i < tensor.rank; i++) {
        tensor.shape[i] = shape.items[i];
        bytes = shape.items[i] < 0 || bytes < 0 ? -1 : kiln_checked_mul(bytes, shape.items[i]);
    }
    if (bytes != (int64_t)data.size)
        kiln_refuse_layer(node->t, KILN_ERROR_MODEL, "its values do not fill its shape");
    return tensor;
}

static void pass_field(kiln_translation *t, const kiln_uff_field *field) {
    const kiln_wire_field *value = &field->value;
    switch (value->number) {
    case KILN_UFF_STRING:
        kiln_with_string(t, field->name, kiln_wire_string(kiln_scratch(), value));
        break;
    case KILN_UFF_REAL: kiln_with_float(t, field->name, kiln_wire_double(value)); break;
    case KILN_UFF_REALS: {
        kiln_bytes doubles =
            kiln_wire_repeated_fixed(kiln_scratch(), kiln_wire_bytes(value), LIST_ITEMS);
        size_t count = doubles.size / sizeof(double);
        float *floats = KILN_NEW(kiln_scratch(), float, count);
        kiln_convert(KILN_FLOAT32, floats, KILN_FLOAT64, doubles.data, (int64_t)count);
        kiln_with_floats(t, field->name, count, floats);
        break;
    }
    case KILN_UFF_BOOL:
    case KILN_UFF_INT:
    case KILN_UFF_INTS: kiln_with_ints(t, field->name, ints_in(value)); break;
    default: break;
    }
}

/* The build lists all such nodes together, unless a plugin supplies them or no output needs them.
 */
static const char *keep_unknown(const kiln_uff_node *node) {
    KILN_EACH (field, &node->fields) pass_field(node->t, field);
    return *kiln_put_many(node->t, "uff", node->operation + (*node->operation == '_'),
                          node->inputs.items, node->inputs.count, 1);
}

static void translate(kiln_uff_node *node) {
    const char *result = kiln_uff_translate(node);
    KILN_EACH (field, &node->fields) {
        bool is_default = !field->value.varint && !field->value.bytes.size;
        if (result && !field->consulted && !is_default && field->value.number != KILN_UFF_DTYPE &&
            field->value.number != KILN_UFF_ORDERS)
            kiln_refuse_layer(
                node->t, KILN_ERROR_UNSUPPORTED,
                "its field \"%s\" is not supported; convert the TensorFlow model to ONNX instead",
                field->name);
    }
    kiln_name_result(node->t, result ? result : keep_unknown(node), node->name);
}

typedef KILN_LIST(kiln_uff_node) node_list;

static node_list read_nodes(kiln_bytes bytes) {
    kiln_map referenced = {.arena = kiln_scratch()};
    kiln_bytes graph = {0};
    KILN_EACH_FIELD (field, bytes) {
        if (field.number == FILE_GRAPHS && !graph.data) graph = kiln_wire_bytes(&field);
        if (field.number != FILE_REFERENCED) continue;
        kiln_uff_field entry = read_entry(kiln_wire_bytes(&field));
        kiln_map_put(&referenced, entry.name, kiln_copy(kiln_scratch(), &entry, 1, sizeof entry));
    }
    node_list nodes = {0};
    KILN_EACH_FIELD (field, graph) {
        if (field.number == GRAPH_NODES)
            KILN_PUSH(kiln_scratch(), &nodes, read_node(kiln_wire_bytes(&field), &referenced));
    }
    if (!nodes.count)
        kiln_raise(KILN_ERROR_MODEL,
                   "the model has no graph, and may be cut off; download or convert it again");
    return nodes;
}

void kiln_read_uff(kiln_network *network, kiln_bytes bytes, bool mapped) {
    node_list nodes = read_nodes(bytes);
    kiln_translation t = {network};
    kiln_map constants = {.arena = kiln_scratch()};
    KILN_EACH (node, &nodes) {
        node->t = &t;
        node->constants = &constants;
        if (strcmp(node->operation, "Const") != 0) continue;
        kiln_translate_layer(&t, node->name, node->operation);
        kiln_weight weight = {kiln_format(network->arena, "%s", node->name), read_constant(node),
                              mapped};
        KILN_PUSH(network->arena, &network->body.weights, weight);
        kiln_map_put(&constants, node->name,
                     kiln_copy(kiln_scratch(), &weight.tensor, 1, sizeof weight.tensor));
    }
    KILN_EACH (node, &nodes) {
        kiln_translate_layer(&t, node->name, node->operation);
        if (!strcmp(node->operation, "Input")) {
            kiln_int_span shape = kiln_uff_ints(node, "shape");
            kiln_declare_input(&t, node->name, dtype_of(node), shape.count ? &shape : NULL);
        } else if (!strcmp(node->operation, "MarkOutput")) {
            KILN_EACH (input, &node->inputs) kiln_declare_output(&t, *input);
        } else if (strcmp(node->operation, "Const") != 0) {
            translate(node);
        }
    }
}
