/* The comments that describe a CUDA source plugin:
 *     // kiln: operator Name
 *     // kiln: attribute float|int name [default]
 *     // kiln: output like input0
 *     // kiln: output float32|input0 size...      with sizes such as 4, input0[1] or input0[2]*3/2
 */
#include "base/dtype.h"
#include "base/text.h"
#include "config/plugins.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r"

typedef struct {
    const char *path;
    int line;
    KILN_LIST(const char *) words;
} directive;
typedef KILN_LIST(directive) directives;

static _Noreturn void refuse(const directive *d, const char *problem) {
    kiln_raise(KILN_ERROR_ARGUMENT, "%s:%d: %s; see docs/plugins.md", d->path, d->line, problem);
}

static bool skip(const char **at, const char *prefix) {
    *at += strspn(*at, BLANKS);
    if (strncmp(*at, prefix, strlen(prefix)) != 0) return false;
    *at += strlen(prefix);
    return true;
}

static directives read_directives(kiln_arena *arena, const char *path, const char *at) {
    directives found = {0};
    for (int line = 1; at; line++, at = strchr(at, '\n'), at += at != NULL) {
        if (!skip(&at, "//") || !skip(&at, "kiln:")) continue;
        directive d = {path, line};
        for (size_t length; skip(&at, "") && (length = strcspn(at, BLANKS "\n")); at += length)
            KILN_PUSH(arena, &d.words, kiln_string(arena, at, length));
        if (d.words.count < 2) refuse(&d, "this directive is incomplete");
        KILN_PUSH(arena, &found, d);
    }
    return found;
}

static bool is(const directive *d, size_t index, const char *word) {
    return !strcmp(d->words.items[index], word);
}

const char *kiln_source_plugin_name(kiln_arena *arena, const char *path, const char *source) {
    directives all = read_directives(arena, path, source);
    KILN_EACH (d, &all)
        if (is(d, 0, "operator")) return d->words.items[1];
    refuse(&(directive){path, 1}, "the line \"// kiln: operator NAME\" is missing");
}

static int64_t read_number(const directive *d, const char **at) {
    if (!isdigit((unsigned char)**at)) refuse(d, "a number is missing");
    return strtoll(*at, (char **)at, 10);
}

static const kiln_plugin_tensor *read_input(const directive *d, const kiln_plugin_node *node,
                                            const char **at) {
    if (!skip(at, "input")) refuse(d, "a type or an input, such as input0, is missing");
    int64_t index = read_number(d, at);
    if (index >= (int64_t)node->layer->input_count) refuse(d, "the node has no such input");
    return &node->inputs[index];
}

static kiln_extent read_term(const directive *d, kiln_plugin_node *node, const char **at) {
    if (**at != 'i') return node->constant(node, read_number(d, at));
    const kiln_plugin_tensor *input = read_input(d, node, at);
    int64_t axis = skip(at, "[") ? read_number(d, at) : KILN_MAX_RANK;
    if (axis >= input->rank || !skip(at, "]")) refuse(d, "the input has no such axis");
    return input->shape[axis];
}

/* From left to right. */
static kiln_extent read_size(const directive *d, kiln_plugin_node *node, const char *at) {
    static const char signs[] = "+-*/"; /* in the order of kiln_extent_op */
    kiln_extent size = read_term(d, node, &at);
    while (*at) {
        const char *sign = strchr(signs, *at++);
        if (!sign) refuse(d, "sizes are joined by + - * or /");
        size = node->combine(node, (kiln_extent_op)(sign - signs), size, read_term(d, node, &at));
    }
    return size;
}

static kiln_plugin_tensor read_output(const directive *d, kiln_plugin_node *node) {
    const char *word = d->words.items[d->words.count - 1];
    if (is(d, 1, "like")) return *read_input(d, node, &word);
    if (d->words.count > KILN_MAX_RANK + 2) refuse(d, "the output has too many axes");
    word = d->words.items[1];
    kiln_plugin_tensor output = {kiln_dtype_named(word), (int32_t)d->words.count - 2};
    if (!output.dtype) output.dtype = read_input(d, node, &word)->dtype;
    for (int axis = 0; axis < output.rank; axis++)
        output.shape[axis] = read_size(d, node, d->words.items[axis + 2]);
    return output;
}

/* Only the model's number reaches the source: a float as its bits, whatever the locale. */
static void write_attribute(kiln_text *code, const directive *d, const kiln_network_layer *layer) {
    bool is_float = is(d, 1, "float");
    if (d->words.count < 3 || d->words.count > 4 || !(is_float || is(d, 1, "int")))
        refuse(d, "write \"attribute float NAME\" or \"attribute int NAME\", and any default");
    const char *name = d->words.items[2];
    kiln_append(code, "constexpr %s %s = ", is_float ? "float" : "long long", name);
    for (size_t i = 0; i < layer->attribute_count; i++) {
        const kiln_attribute *given = &layer->attributes[i];
        if (strcmp(given->name, name) != 0) continue;
        if (given->count != 1 ||
            given->kind != (is_float ? KILN_ATTRIBUTE_FLOATS : KILN_ATTRIBUTE_INTS))
            refuse(d, "the node's attribute is of another type");
        if (is_float)
            kiln_append(code, "__builtin_bit_cast(float, %" PRId64 "u);\n",
                        kiln_load_int(KILN_UINT32, given->values, 0));
        else
            kiln_append(code, "(long long)%" PRIu64 "ull;\n", *(const uint64_t *)given->values);
        return;
    }
    if (d->words.count < 4) refuse(d, "the node lacks this attribute, which has no default");
    kiln_append(code, "%s;\n", d->words.items[3]);
}

const char *kiln_describe_source_plugin(kiln_arena *arena, const kiln_plugin_entry *plugin,
                                        kiln_plugin_node *node) {
    directives all = read_directives(kiln_scratch(), plugin->path, plugin->source);
    kiln_text code = {.arena = arena};
    size_t outputs = 0;
    KILN_EACH (d, &all) {
        if (is(d, 0, "attribute"))
            write_attribute(&code, d, node->layer);
        else if (is(d, 0, "output") && outputs < node->layer->output_count)
            node->outputs[outputs++] = read_output(d, node);
        else if (is(d, 0, "output"))
            refuse(d, "the node has fewer outputs than this");
        else if (!is(d, 0, "operator"))
            refuse(d, "the directives are operator, attribute and output");
    }
    kiln_append(&code, "#line 1 \"your plugin\"\n%s\n", plugin->source);
    return code.data;
}
