/* ModelProto and what it nests, but for tensors. */
#include "formats/onnx/onnx.h"

enum { MODEL_GRAPH = 7, MODEL_OPSET = 8, MODEL_METADATA = 14, MODEL_FUNCTION = 25 };
enum { OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_WEIGHT = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12, GRAPH_SPARSE = 15 };
enum {
    NODE_INPUT = 1,
    NODE_OUTPUT,
    NODE_NAME,
    NODE_TYPE,
    NODE_ATTRIBUTE,
    NODE_DOMAIN = 7,
    NODE_OVERLOAD
};
enum {
    FUNCTION_NAME = 1,
    FUNCTION_INPUT = 4,
    FUNCTION_OUTPUT = 5,
    FUNCTION_NODE = 7,
    FUNCTION_OPSET = 9,
    FUNCTION_DOMAIN = 10,
    FUNCTION_DEFAULT = 11,
    FUNCTION_OVERLOAD = 13
};
enum {
    ATTRIBUTE_NAME = 1,
    ATTRIBUTE_FLOAT,
    ATTRIBUTE_INT,
    ATTRIBUTE_STRING,
    ATTRIBUTE_TENSOR,
    ATTRIBUTE_GRAPH,
    ATTRIBUTE_FLOATS,
    ATTRIBUTE_INTS,
    ATTRIBUTE_STRINGS,
    ATTRIBUTE_TYPE = 20,
    ATTRIBUTE_REFERENCE,
    ATTRIBUTE_SPARSE
};
enum { VALUE_NAME = 1, VALUE_TYPE = 2 };
enum { TYPE_TENSOR = 1, TYPE_SEQUENCE = 4, TYPE_MAP = 5, TYPE_SPARSE = 8, TYPE_OPTIONAL = 9 };
enum { CONTAINER_ELEMENT = 1 };
enum { TENSOR_ELEMENT = 1, TENSOR_SHAPE = 2, SHAPE_DIM = 1, DIM_VALUE = 1, DIM_NAME = 2 };

static kiln_block *read_graph(kiln_onnx_reader *reader, kiln_bytes message);

static void read_shape(kiln_arena *arena, kiln_bytes message, kiln_declaration *declared) {
    declared->rank = 0;
    KILN_EACH_FIELD (dim, message) {
        if (dim.number != SHAPE_DIM) continue;
        if (declared->rank == KILN_MAX_RANK)
            kiln_raise(KILN_ERROR_UNSUPPORTED, "tensor \"%s\" has more than the limit of %d axes",
                       declared->name, KILN_MAX_RANK);
        int axis = declared->rank++;
        declared->shape[axis] = -1;
        KILN_EACH_FIELD (field, kiln_wire_bytes(&dim)) {
            if (field.number == DIM_VALUE && kiln_wire_int(&field) >= 0)
                declared->shape[axis] = kiln_wire_int(&field);
            if (field.number == DIM_NAME)
                declared->size_names[axis] = kiln_wire_string(arena, &field);
        }
    }
}

static void read_type(kiln_arena *arena, kiln_bytes message, kiln_declaration *declared);

/* An optional may hold a sequence, and nothing nests further. */
static void read_container(kiln_arena *arena, const kiln_wire_field *kind,
                           kiln_declaration *declared) {
    bool *is_set = kind->number == TYPE_SEQUENCE ? &declared->is_sequence : &declared->is_optional;
    if (declared->is_sequence || *is_set) {
        declared->container = "a nest of sequences or optionals";
        return;
    }
    *is_set = true;
    KILN_EACH_FIELD (field, kiln_wire_bytes(kind))
        if (field.number == CONTAINER_ELEMENT) read_type(arena, kiln_wire_bytes(&field), declared);
}

static void read_type(kiln_arena *arena, kiln_bytes message, kiln_declaration *declared) {
    KILN_EACH_FIELD (kind, message) {
        if (kind.number == TYPE_SEQUENCE || kind.number == TYPE_OPTIONAL)
            read_container(arena, &kind, declared);
        if (kind.number == TYPE_MAP) declared->container = "a map";
        if (kind.number == TYPE_SPARSE) declared->container = "a sparse tensor";
        if (kind.number != TYPE_TENSOR) continue;
        KILN_EACH_FIELD (field, kiln_wire_bytes(&kind)) {
            if (field.number == TENSOR_ELEMENT) declared->dtype = (kiln_dtype)kiln_wire_int(&field);
            if (field.number == TENSOR_SHAPE) read_shape(arena, kiln_wire_bytes(&field), declared);
        }
    }
}

static kiln_declaration read_declaration(kiln_arena *arena, kiln_bytes message) {
    kiln_declaration declared = {.name = "", .rank = -1};
    KILN_EACH_FIELD (field, message) {
        if (field.number == VALUE_NAME) declared.name = kiln_wire_string(arena, &field);
        if (field.number == VALUE_TYPE) read_type(arena, kiln_wire_bytes(&field), &declared);
    }
    return declared;
}

static kiln_names read_strings(kiln_arena *arena, kiln_bytes message, uint32_t number) {
    kiln_names strings = {0};
    KILN_EACH_FIELD (field, message) {
        if (field.number == number) KILN_PUSH(arena, &strings, kiln_wire_string(arena, &field));
    }
    return strings;
}

/* The value of the attribute in `message`, which keeps it in `field`. */
static kiln_attribute read_value(kiln_onnx_reader *reader, kiln_bytes message,
                                 const kiln_wire_field *field) {
    kiln_arena *arena = reader->arena;
    switch (field->number) {
    case ATTRIBUTE_FLOAT:
    case ATTRIBUTE_FLOATS: {
        kiln_bytes bytes = kiln_wire_repeated_fixed(kiln_scratch(), message, field->number);
        size_t count = bytes.size / sizeof(float);
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_FLOATS, count,
                                kiln_copy(arena, bytes.data, count, sizeof(float))};
    }
    case ATTRIBUTE_INT:
    case ATTRIBUTE_INTS: {
        kiln_wire_ints ints = kiln_wire_repeated_ints(arena, message, field->number);
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_INTS, ints.count, ints.items};
    }
    case ATTRIBUTE_STRING:
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_STRING, field->bytes.size,
                                kiln_wire_string(arena, field)};
    case ATTRIBUTE_STRINGS: {
        kiln_names strings = read_strings(arena, message, field->number);
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_STRINGS, strings.count, strings.items};
    }
    case ATTRIBUTE_TENSOR:
    case ATTRIBUTE_SPARSE: {
        kiln_bytes bytes = kiln_wire_bytes(field);
        kiln_weight weight = field->number == ATTRIBUTE_TENSOR
                                 ? kiln_read_onnx_tensor(reader, bytes)
                                 : kiln_read_onnx_sparse_tensor(reader, bytes);
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_TENSOR, 1,
                                kiln_copy(arena, &weight.tensor, 1, sizeof weight.tensor)};
    }
    case ATTRIBUTE_GRAPH:
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_GRAPH, 1,
                                read_graph(reader, kiln_wire_bytes(field))};
    default:
        return (kiln_attribute){NULL, KILN_ATTRIBUTE_REFERENCE, 1, kiln_wire_string(arena, field)};
    }
}

/* The field that holds an attribute of the given AttributeType, or 0. */
static uint32_t field_for_type(int64_t type) {
    enum { TYPE_STRINGS = 8, TYPE_SPARSE_TENSOR = 11 };
    if (type == TYPE_SPARSE_TENSOR) return ATTRIBUTE_SPARSE;
    return type >= 1 && type <= TYPE_STRINGS ? (uint32_t)type + 1 : 0;
}

static kiln_attribute read_attribute(kiln_onnx_reader *reader, kiln_bytes message) {
    static const int64_t zero_int = 0;
    static const float zero_float = 0;
    const char *name = "";
    uint32_t wanted = 0;
    KILN_EACH_FIELD (field, message) {
        if (field.number == ATTRIBUTE_NAME) name = kiln_wire_string(reader->arena, &field);
        if (field.number == ATTRIBUTE_TYPE && !wanted)
            wanted = field_for_type(kiln_wire_int(&field));
        if (field.number == ATTRIBUTE_REFERENCE && field.bytes.size) wanted = field.number;
    }
    KILN_EACH_FIELD (field, message) {
        bool holds_value = field.number >= ATTRIBUTE_FLOAT && field.number <= ATTRIBUTE_STRINGS;
        if (wanted ? field.number != wanted : !holds_value) continue;
        kiln_attribute attribute = read_value(reader, message, &field);
        attribute.name = name;
        return attribute;
    }
    switch (wanted) { /* proto3 writers leave out a value that is zero or empty */
    case ATTRIBUTE_FLOAT: return (kiln_attribute){name, KILN_ATTRIBUTE_FLOATS, 1, &zero_float};
    case ATTRIBUTE_INT: return (kiln_attribute){name, KILN_ATTRIBUTE_INTS, 1, &zero_int};
    case ATTRIBUTE_STRING: return (kiln_attribute){name, KILN_ATTRIBUTE_STRING, 0, ""};
    case ATTRIBUTE_FLOATS: return (kiln_attribute){name, KILN_ATTRIBUTE_FLOATS};
    case ATTRIBUTE_STRINGS: return (kiln_attribute){name, KILN_ATTRIBUTE_STRINGS};
    default: return (kiln_attribute){name, KILN_ATTRIBUTE_INTS};
    }
}

static const char *plain_domain(const char *domain) {
    return strcmp(domain, "ai.onnx") ? domain : "";
}

static kiln_map *read_opsets(kiln_bytes message, uint32_t number) {
    kiln_map *opsets = KILN_NEW(kiln_scratch(), kiln_map, 1);
    opsets->arena = kiln_scratch();
    KILN_EACH_FIELD (opset, message) {
        if (opset.number != number) continue;
        const char *domain = "";
        int32_t *version = KILN_NEW(opsets->arena, int32_t, 1);
        KILN_EACH_FIELD (field, kiln_wire_bytes(&opset)) {
            if (field.number == OPSET_DOMAIN) domain = kiln_wire_string(opsets->arena, &field);
            if (field.number == OPSET_VERSION) *version = (int32_t)kiln_wire_int(&field);
        }
        kiln_map_put(opsets, plain_domain(domain), version);
    }
    return opsets;
}

static const char *with_overload(kiln_arena *arena, const char *type, const char *overload) {
    return *overload ? kiln_format(arena, "%s:%s", type, overload) : type;
}

static kiln_network_layer read_node(kiln_onnx_reader *reader, kiln_bytes message) {
    kiln_arena *arena = reader->arena;
    kiln_network_layer layer = {.name = "", .type = "", .domain = ""};
    KILN_LIST(kiln_attribute) attributes = {0};
    const char *overload = "";
    KILN_EACH_FIELD (field, message) {
        if (field.number == NODE_NAME) layer.name = kiln_wire_string(arena, &field);
        if (field.number == NODE_TYPE) layer.type = kiln_wire_string(arena, &field);
        if (field.number == NODE_DOMAIN)
            layer.domain = plain_domain(kiln_wire_string(arena, &field));
        if (field.number == NODE_OVERLOAD) overload = kiln_wire_string(arena, &field);
        if (field.number == NODE_ATTRIBUTE)
            KILN_PUSH(arena, &attributes, read_attribute(reader, kiln_wire_bytes(&field)));
    }
    kiln_names inputs = read_strings(arena, message, NODE_INPUT);
    kiln_names outputs = read_strings(arena, message, NODE_OUTPUT);
    const int32_t *opset = kiln_map_get(reader->opsets, layer.domain);
    if (!opset && !*layer.domain)
        kiln_raise(KILN_ERROR_MODEL,
                   "the model names no opset, so it may be cut off; download or export it again");
    layer.opset = opset ? *opset : 1;
    layer.type = with_overload(arena, layer.type, overload);
    layer.inputs = inputs.items;
    layer.input_count = inputs.count;
    layer.outputs = outputs.items;
    layer.output_count = outputs.count;
    layer.attributes = attributes.items;
    layer.attribute_count = attributes.count;
    return layer;
}

/* An input that is a weight too has that as its default. */
static void set_defaults_apart(kiln_arena *arena, kiln_block *block) {
    kiln_map weights = {.arena = kiln_scratch()};
    KILN_EACH (weight, &block->weights) kiln_map_put(&weights, weight->name, weight);
    size_t kept = 0;
    KILN_EACH (input, &block->inputs) {
        if (kiln_map_get(&weights, input->name))
            KILN_PUSH(arena, &block->defaults, *input);
        else
            block->inputs.items[kept++] = *input;
    }
    block->inputs.count = kept;
}

static kiln_block *read_graph(kiln_onnx_reader *reader, kiln_bytes message) {
    kiln_arena *arena = reader->arena;
    if (reader->depth++ > KILN_MAX_NESTING)
        kiln_raise(KILN_ERROR_UNSUPPORTED, "subgraphs nest deeper than the limit of %d",
                   KILN_MAX_NESTING);
    kiln_block *block = KILN_NEW(arena, kiln_block, 1);
    KILN_EACH_FIELD (field, message) {
        if (field.number == GRAPH_NODE)
            KILN_PUSH(arena, &block->layers, read_node(reader, kiln_wire_bytes(&field)));
        if (field.number == GRAPH_WEIGHT)
            KILN_PUSH(arena, &block->weights,
                      kiln_read_onnx_tensor(reader, kiln_wire_bytes(&field)));
        if (field.number == GRAPH_SPARSE)
            KILN_PUSH(arena, &block->weights,
                      kiln_read_onnx_sparse_tensor(reader, kiln_wire_bytes(&field)));
        if (field.number == GRAPH_INPUT)
            KILN_PUSH(arena, &block->inputs, read_declaration(arena, kiln_wire_bytes(&field)));
        if (field.number == GRAPH_OUTPUT)
            KILN_PUSH(arena, &block->outputs, read_declaration(arena, kiln_wire_bytes(&field)));
    }
    set_defaults_apart(arena, block);
    reader->depth--;
    return block;
}

static void read_function(kiln_onnx_reader reader, kiln_bytes message, kiln_network *network) {
    kiln_arena *arena = reader.arena;
    kiln_function *function = KILN_NEW(arena, kiln_function, 1);
    kiln_block *body = &function->body;
    const char *name = "", *domain = "", *overload = "";
    kiln_map *opsets = read_opsets(message, FUNCTION_OPSET);
    if (!kiln_map_get(opsets, "")) kiln_map_put(opsets, "", kiln_map_get(reader.opsets, ""));
    reader.opsets = opsets;
    reader.external_files = (kiln_map){.arena = kiln_scratch()};
    KILN_EACH_FIELD (field, message) {
        if (field.number == FUNCTION_NAME) name = kiln_wire_string(arena, &field);
        if (field.number == FUNCTION_DOMAIN) domain = kiln_wire_string(arena, &field);
        if (field.number == FUNCTION_OVERLOAD) overload = kiln_wire_string(arena, &field);
        if (field.number == FUNCTION_INPUT)
            KILN_PUSH(arena, &body->inputs, (kiln_declaration){kiln_wire_string(arena, &field)});
        if (field.number == FUNCTION_OUTPUT)
            KILN_PUSH(arena, &body->outputs, (kiln_declaration){kiln_wire_string(arena, &field)});
        if (field.number == FUNCTION_NODE)
            KILN_PUSH(arena, &body->layers, read_node(&reader, kiln_wire_bytes(&field)));
        if (field.number == FUNCTION_DEFAULT)
            KILN_PUSH(arena, &function->defaults, read_attribute(&reader, kiln_wire_bytes(&field)));
    }
    name = with_overload(arena, name, overload);
    kiln_map_put(&network->functions, kiln_qualified_type(arena, domain, name), function);
}

void kiln_read_onnx(kiln_network *network, const kiln_model_file *file) {
    kiln_arena *arena = network->arena;
    kiln_onnx_reader reader = {.arena = arena,
                               .file = file,
                               .files = &network->files,
                               .external_files.arena = kiln_scratch(),
                               .opsets = read_opsets(file->bytes, MODEL_OPSET)};
    const kiln_block *body = NULL;
    KILN_EACH_FIELD (field, file->bytes) {
        if (field.number == MODEL_GRAPH) body = read_graph(&reader, kiln_wire_bytes(&field));
        if (field.number == MODEL_FUNCTION) read_function(reader, kiln_wire_bytes(&field), network);
        if (field.number == MODEL_METADATA)
            KILN_PUSH(arena, &network->metadata,
                      kiln_read_onnx_entry(arena, kiln_wire_bytes(&field)));
    }
    if (!body)
        kiln_raise(KILN_ERROR_MODEL,
                   "the model has no graph, so it may be cut off; download or export it again");
    network->body = *body;
}
