/* The user's model as JSON, for the page: its layers, with their attributes and shapes. */
#include "page.h"
#include "tensors.h"

#include <inttypes.h>
#include <string.h>

/* A small constant is a setting, such as a shape or a bound, and is shown. Weights are not. */
enum { SMALL_TENSOR = 8, SHOWN_VALUES = 32, SHOWN_BYTES = 400 };
/* A shape that cannot be worked out, as after a plugin, costs a walk back through the layers. */
enum { MOST_UNKNOWN_SHAPES = 200 };

/* Numbers are written as text, since JSON has no infinity and JavaScript no 64-bit integer. */
static void write_values(FILE *file, const kiln_tensor *tensor, size_t count) {
    fputc('"', file);
    for (size_t i = 0; i < count && i < SHOWN_VALUES; i++) {
        if (i) fputs(", ", file);
        if (tensor->dtype == KILN_INT64) {
            int64_t value;
            memcpy(&value, (const char *)tensor->data + i * sizeof value, sizeof value);
            fprintf(file, "%" PRId64, value);
        } else {
            /* A constant in a mapped file may be unaligned. */
            uint64_t aligned = 0;
            size_t size = kiln_dtype_size(tensor->dtype);
            memcpy(&aligned, (const char *)tensor->data + i * size, size);
            double value = cli_element(&(kiln_tensor){tensor->dtype, .data = &aligned}, 0);
            fprintf(file, cli_is_float(tensor->dtype) ? "%.7g" : "%.0f", value);
        }
    }
    if (count > SHOWN_VALUES) fprintf(file, " and %zu more", count - SHOWN_VALUES);
    fputc('"', file);
}

static bool has_plain_elements(const kiln_tensor *tensor) {
    static const kiln_dtype plain[] = {KILN_FLOAT32, KILN_FLOAT64, KILN_FLOAT16, KILN_INT64,
                                       KILN_INT32,   KILN_INT8,    KILN_UINT8,   KILN_BOOL};
    for (size_t i = 0; i < CLI_COUNT(plain); i++)
        if (tensor->dtype == plain[i]) return tensor->data;
    return false;
}

/* `tensor` is NULL if nothing is known of it. */
static void write_tensor(FILE *file, const char *name, const kiln_tensor *tensor) {
    fputs("{\"name\": ", file);
    cli_json_string(file, name);
    if (tensor && tensor->rank >= 0 && kiln_dtype_name(tensor->dtype)) {
        fprintf(file, ", \"type\": \"%s %s\"", kiln_dtype_name(tensor->dtype),
                cli_shape_text(tensor->shape, tensor->rank));
        if (has_plain_elements(tensor) && cli_element_count(tensor) <= SMALL_TENSOR) {
            fputs(", \"value\": ", file);
            write_values(file, tensor, cli_element_count(tensor));
        }
    }
    fputc('}', file);
}

static void write_names(FILE *file, const char *const *names, size_t count) {
    fputc('[', file);
    for (size_t i = 0; i < count; i++) {
        if (i) fputs(", ", file);
        cli_json_string(file, names[i]);
    }
    fputc(']', file);
}

static void write_attribute(FILE *file, const kiln_attribute *attribute) {
    if (attribute->kind == KILN_ATTRIBUTE_TENSOR) {
        write_tensor(file, attribute->name, attribute->values);
        return;
    }
    fputs("{\"name\": ", file);
    cli_json_string(file, attribute->name);
    fputs(", \"value\": ", file);
    size_t count = attribute->count;
    if (attribute->kind == KILN_ATTRIBUTE_INTS || attribute->kind == KILN_ATTRIBUTE_FLOATS) {
        kiln_dtype dtype = attribute->kind == KILN_ATTRIBUTE_INTS ? KILN_INT64 : KILN_FLOAT32;
        write_values(file, &(kiln_tensor){dtype, .data = (void *)attribute->values}, count);
    } else if (attribute->kind == KILN_ATTRIBUTE_STRING) {
        cli_json_string(file, cli_format("%.*s%s", count < SHOWN_BYTES ? (int)count : SHOWN_BYTES,
                                         count ? (const char *)attribute->values : "",
                                         count > SHOWN_BYTES ? "..." : ""));
    } else if (attribute->kind == KILN_ATTRIBUTE_STRINGS) {
        write_names(file, attribute->values, count);
    } else {
        fputs("\"a subgraph\"", file);
    }
    fputc('}', file);
}

static void write_layer(FILE *file, kiln_network *network, const kiln_network_layer *layer,
                        int *unknown_shapes) {
    fputs("{\"name\": ", file);
    cli_json_string(file, layer->name);
    fputs(", \"type\": ", file);
    cli_json_string(file, layer->type);
    fputs(", \"inputs\": ", file);
    write_names(file, layer->inputs, layer->input_count);
    fputs(", \"attributes\": [", file);
    for (size_t i = 0; i < layer->attribute_count; i++) {
        if (i) fputs(", ", file);
        write_attribute(file, &layer->attributes[i]);
    }
    fputs("], \"outputs\": [", file);
    for (size_t i = 0; i < layer->output_count; i++) {
        const char *name = layer->outputs[i];
        kiln_tensor signature;
        bool is_known = *name && *unknown_shapes < MOST_UNKNOWN_SHAPES &&
                        !kiln_network_infer(network, name, &signature, NULL);
        *unknown_shapes += *name && !is_known;
        if (i) fputs(", ", file);
        write_tensor(file, name, is_known ? &signature : NULL);
    }
    fputs("]}", file);
}

void cli_write_model(FILE *file, kiln_network *network, const char *path) {
    kiln_tensor tensor;
    const char *name;
    fputs("{\"title\": ", file);
    cli_json_string(file, cli_file_name(path));
    fputs(", \"inputs\": [", file);
    for (size_t i = 0; (name = kiln_network_input(network, i, &tensor)); i++) {
        if (i) fputs(", ", file);
        write_tensor(file, name, &tensor);
    }
    fputs("], \"constants\": [", file);
    for (size_t i = 0; (name = kiln_network_constant(network, i, &tensor)); i++) {
        if (i) fputs(",\n", file);
        write_tensor(file, name, &tensor);
    }
    fputs("], \"outputs\": [", file);
    for (size_t i = 0; (name = kiln_network_output(network, i)); i++) {
        if (i) fputs(", ", file);
        cli_json_string(file, name);
    }
    fputs("], \"layers\": [", file);
    int unknown_shapes = 0;
    for (size_t i = 0; kiln_network_layer_at(network, i); i++) {
        if (i) fputs(",\n", file);
        write_layer(file, network, kiln_network_layer_at(network, i), &unknown_shapes);
    }
    fputs("]}", file);
}
