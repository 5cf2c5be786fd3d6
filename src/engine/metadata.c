/* What a plan's metadata says. */
#include "lower/tensorrt/domain.h"
#include "runtime/engine.h"

static const char *value_of(const kiln_engine *engine, const char *prefix, const char *key) {
    size_t length = strlen(prefix);
    if (!engine || !key) return NULL;
    KILN_EACH (entry, &engine->plan.graph->metadata)
        if (!strncmp(entry->key, prefix, length) && !strcmp(entry->key + length, key))
            return entry->value;
    return NULL;
}

const char *kiln_engine_metadata(const kiln_engine *engine, const char *key) {
    return value_of(engine, "", key);
}

kiln_trt_layout kiln_trt_layout_of(const kiln_engine *engine, const char *name) {
    const char *text = value_of(engine, KILN_TRT_LAYOUT_KEY, name), *port;
    kiln_tensor stored = {0};
    for (size_t i = 0; text && (port = kiln_engine_input(engine, i, &stored)); i++)
        if (!strcmp(port, name)) return kiln_trt_parse_layout(text, &stored);
    for (size_t i = 0; text && (port = kiln_engine_output(engine, i, &stored)); i++)
        if (!strcmp(port, name)) return kiln_trt_parse_layout(text, &stored);
    return kiln_trt_parse_layout(NULL, NULL);
}
