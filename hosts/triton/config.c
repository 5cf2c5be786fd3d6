/* A model's configuration, held to its engine and completed from it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "backend.h"

static json sequences(const tb_model *model, const char *key) {
    return json_member(json_member(model->config, "sequence_batching"), key);
}

static const tb_ports *ports_of(const tb_model *model, const char *side) {
    return !strcmp(side, "input") ? &model->inputs : &model->outputs;
}

static const tb_port *port_named(const tb_ports *ports, json name) {
    for (size_t i = 0; i < ports->count; i++)
        if (json_is(name, ports->items[i].name)) return &ports->items[i];
    return NULL;
}

/* Inputs with defaults, and fixed ones, are ports only if the configuration lists them. */
static bool list_ports(tb_model *model, const kiln_engine *engine, kiln_error *error) {
    size_t most = 0;
    while (kiln_engine_input(engine, most, NULL) || kiln_engine_output(engine, most, NULL) ||
           kiln_engine_default(engine, most, NULL))
        most++;
    tb_ports *in = &model->inputs, *out = &model->outputs;
    in->items = host_allocate(&model->pool, 2 * most, sizeof *in->items, error);
    out->items = host_allocate(&model->pool, most, sizeof *out->items, error);
    if (!in->items || !out->items) return false;
    json listed = json_member(model->config, "input");
    tb_port port = {0};
    for (size_t i = 0; (port.name = kiln_engine_input(engine, i, &port.signature)); i++) {
        port.is_optional = kiln_engine_input_flags(engine, i) & KILN_PORT_OPTIONAL;
        if (!port.signature.data || json_find(listed, "name", port.name))
            in->items[in->count++] = port;
    }
    port.is_optional = true;
    for (size_t i = 0; (port.name = kiln_engine_default(engine, i, &port.signature)); i++)
        if (json_find(listed, "name", port.name)) in->items[in->count++] = port;
    port.is_optional = false;
    for (size_t i = 0; (port.name = kiln_engine_output(engine, i, &port.signature)); i++) {
        port.is_state = json_find(sequences(model, "state"), "output_name", port.name) != NULL;
        out->items[out->count++] = port;
    }
    return true;
}

/* Whether a batch of that many rows gives outputs of as many. */
static bool keeps_rows(kiln_engine *engine, size_t profile, int64_t rows) {
    kiln_context *context;
    if (kiln_context_create(engine, &context, NULL)) return false;
    bool keeps = true;
    const char *name;
    kiln_tensor tensor;
    for (size_t i = 0; keeps && (name = kiln_engine_input(engine, i, &tensor)); i++) {
        int64_t least[KILN_MAX_RANK], most[KILN_MAX_RANK];
        if (tensor.data) continue;
        kiln_engine_input_range(engine, i, profile, least, tensor.shape, most);
        tensor.shape[0] = rows;
        keeps = tensor.rank && !kiln_context_set_input(context, name, &tensor, NULL);
    }
    for (size_t i = 0; keeps && (name = kiln_engine_output(engine, i, NULL)); i++)
        keeps = !kiln_context_get_output(context, name, &tensor, NULL) && tensor.rank &&
                tensor.shape[0] == rows;
    kiln_context_release(context);
    return keeps;
}

/* The most rows that a profile takes: `unbounded` if it sets no limit, and 0 if the first axis is
 * not a batch that may be as small as one. */
static int64_t largest_batch(kiln_engine *engine, int64_t unbounded) {
    int64_t largest = 0, least[KILN_MAX_RANK], usual[KILN_MAX_RANK], most[KILN_MAX_RANK];
    bool takes_one = false;
    kiln_tensor signature;
    for (size_t profile = 0; kiln_engine_input(engine, 0, NULL) &&
                             kiln_engine_input_range(engine, 0, profile, least, usual, most);
         profile++) {
        int64_t rows = INT32_MAX;
        for (size_t i = 0; kiln_engine_input(engine, i, &signature); i++) {
            kiln_engine_input_range(engine, i, profile, least, usual, most);
            if (!signature.data && signature.rank && most[0] >= 0 && most[0] < rows) rows = most[0];
        }
        if (rows == INT32_MAX) rows = unbounded;
        if (rows > largest && keeps_rows(engine, profile, rows)) largest = rows;
        takes_one |= keeps_rows(engine, profile, 1);
    }
    return takes_one ? largest : 0;
}

/* The sizes that the engine sees, less the batch. */
static json dims_of(json entry) {
    json reshape = json_member(entry, "reshape");
    if (reshape) return json_member(reshape, "shape");
    return json_first(json_member(entry, "dims")) ? json_member(entry, "dims") : NULL;
}

static int length_of(json array) {
    int length = 0;
    JSON_EACH (item, array) length++;
    return length;
}

/* To the server, a max_batch_size of 0 is the same as none. Sizes that name every axis tell them
 * apart. */
static bool names_every_axis(const tb_model *model, const char *side) {
    JSON_EACH (entry, json_member(model->config, side)) {
        const tb_port *port = port_named(ports_of(model, side), json_member(entry, "name"));
        if (port && dims_of(entry) && length_of(dims_of(entry)) == port->signature.rank)
            return true;
    }
    return false;
}

static bool settle_batch(tb_model *model, kiln_engine *engine, bool may_complete,
                         kiln_error *error) {
    int64_t given = json_integer(json_member(model->config, "max_batch_size"));
    int64_t usual = json_integer(json_member(model->settings, "default-max-batch-size"));
    model->max_batch = given;
    if (given) {
        int64_t largest = largest_batch(engine, given);
        if (!largest)
            return host_fail(
                error,
                "max_batch_size is %" PRId64
                ", but the first axis of the inputs and outputs of %s is not a batch of one row or more; make it 0",
                given, model->path);
        if (largest < given)
            return host_fail(error,
                             "max_batch_size is %" PRId64 ", but %s takes at most %" PRId64
                             " rows; lower it, or build with a wider --shape",
                             given, model->path, largest);
    } else if (may_complete && !names_every_axis(model, "input") &&
               !names_every_axis(model, "output")) {
        model->max_batch = largest_batch(engine, usual);
        /* This scheduler would fill the batch with other clients' sequences. */
        if (model->max_batch && json_member(model->config, "sequence_batching"))
            model->max_batch = 1;
    }
    return true;
}

static bool dims_fit(json dims, const kiln_tensor *signature, int axis) {
    if (axis + length_of(dims) != signature->rank) return false;
    JSON_EACH (item, dims) {
        int64_t size = signature->shape[axis++];
        if (size >= 0 && json_integer(item) >= 0 && json_integer(item) != size) return false;
    }
    return true;
}

static bool check_entry(tb_model *model, const char *side, json entry, kiln_error *error) {
    const char *name = json_text(&model->pool, json_member(entry, "name"), error);
    if (!name) return false;
    const tb_port *port = port_named(ports_of(model, side), json_member(entry, "name"));
    if (!port)
        return host_fail(error, "%s has no %s \"%s\"; `kiln inspect` lists them", model->path, side,
                         name);
    json type = json_member(entry, "data_type");
    const char *wanted = triton_type_name(port->signature.dtype);
    if (wanted && type && !json_is(type, "TYPE_INVALID") && !json_is(type, wanted))
        return host_fail(error, "the data_type of %s \"%s\" must be %s", side, name, wanted);
    if (dims_of(entry) && !dims_fit(dims_of(entry), &port->signature, model->max_batch > 0))
        return host_fail(
            error, "the dims of %s \"%s\" do not fit %s; leave them out to have them filled in",
            side, name, model->path);
    static const char *const refused[] = {"allow_ragged_batch", "is_non_linear_format_io",
                                          "is_shape_tensor"};
    /* With no batch to put before its values, a shape tensor is like any other. */
    for (int i = 0; i < (model->max_batch ? 3 : 2); i++)
        if (json_is_true(json_member(entry, refused[i])))
            return host_fail(error, "%s \"%s\": Kiln does not support %s", side, name, refused[i]);
    return true;
}

static bool check_side(tb_model *model, const char *side, kiln_error *error) {
    char key[16];
    snprintf(key, sizeof key, "batch_%s", side);
    if (json_first(json_member(model->config, key)))
        return host_fail(error, "Kiln does not support %s", key);
    const tb_ports *ports = ports_of(model, side);
    for (const tb_port *port = ports->items; port < ports->items + ports->count; port++)
        if (!triton_type_of(port->signature.dtype))
            return host_fail(error,
                             "%s \"%s\" is %s, which Triton cannot carry; convert it with --%ss",
                             side, port->name, kiln_dtype_name(port->signature.dtype), side);
    JSON_EACH (entry, json_member(model->config, side))
        if (!check_entry(model, side, entry, error)) return false;
    return true;
}

/* Keeps all that `entry`, which may be absent, says. */
static void write_entry(FILE *out, const tb_model *model, const tb_port *port, json entry) {
    const kiln_tensor *signature = &port->signature;
    int first = model->max_batch > 0;
    fprintf(out, "{\"data_type\":\"%s\"", triton_type_name(signature->dtype));
    if (!entry) {
        fputs(",\"name\":", out);
        json_write_text(out, port->name);
        if (port->is_optional) fputs(",\"optional\":true", out);
    }
    bool has_dims = json_first(json_member(entry, "dims")) != NULL;
    if (!has_dims) {
        fputs(",\"dims\":[", out);
        for (int axis = first; axis < signature->rank; axis++)
            fprintf(out, "%s%" PRId64, axis > first ? "," : "", signature->shape[axis]);
        /* The server allows no empty dims. */
        fputs(signature->rank > first ? "]" : "1],\"reshape\":{\"shape\":[]}", out);
    }
    JSON_EACH (key, entry) {
        if (json_is(key, "data_type") ||
            (!has_dims && (json_is(key, "dims") || json_is(key, "reshape"))))
            continue;
        fputc(',', out);
        json_write_value(out, key);
        fputc(':', out);
        json_write_value(out, json_value_of(key));
    }
    fputc('}', out);
}

static bool is_the_servers(const tb_model *model, const tb_port *port) {
    return port->is_state || json_find(sequences(model, "state"), "input_name", port->name) ||
           json_find(sequences(model, "control_input"), "name", port->name);
}

/* Every input is needed, but a list of outputs may be a choice among them. */
static void write_side(FILE *out, const tb_model *model, const char *side) {
    const tb_ports *ports = ports_of(model, side);
    json listed = json_member(model->config, side);
    bool takes_all = ports == &model->inputs || !json_first(listed);
    const char *comma = "";
    fprintf(out, ",\"%s\":[", side);
    for (const tb_port *port = ports->items; port < ports->items + ports->count; port++) {
        json entry = json_find(listed, "name", port->name);
        if (!entry && (!takes_all || is_the_servers(model, port))) continue;
        fputs(comma, out);
        comma = ",";
        write_entry(out, model, port, entry);
    }
    fputc(']', out);
}

/* Only the model's owner knows that its rows do not affect each other, as they would in a softmax
 * over the first axis. With no scheduler, the server gives each request a run of its own. */
static bool asks_for_batching(const tb_model *model) {
    return json_integer(json_member(model->config, "max_batch_size")) > 1 ||
           json_member(model->config, "dynamic_batching");
}

/* The server takes only these members, and keeps the settings of a scheduler that it has. */
static bool complete(const tb_model *model, kiln_error *error) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out) return host_out_of_memory(error);
    fprintf(out, "{\"max_batch_size\":%" PRId64, model->max_batch);
    write_side(out, model, "input");
    write_side(out, model, "output");
    if (json_member(model->config, "sequence_batching"))
        fputs(",\"sequence_batching\":{}", out);
    else if (asks_for_batching(model))
        fputs(",\"dynamic_batching\":{}", out);
    fputc('}', out);
    triton_message *message = NULL;
    bool ok = (!fclose(out) || host_out_of_memory(error)) &&
              triton_ok(TRITONSERVER_MessageNewFromSerializedJson(&message, text, size), error) &&
              triton_ok(TRITONBACKEND_ModelSetConfig(model->handle, TRITON_CONFIG_VERSION, message),
                        error);
    if (message) triton_log_failure(TRITONSERVER_MessageDelete(message));
    free(text);
    return ok;
}

bool tb_configure(tb_model *model, kiln_engine *engine, kiln_error *error) {
    bool may_complete;
    return triton_ok(TRITONBACKEND_ModelAutoCompleteConfig(model->handle, &may_complete), error) &&
           list_ports(model, engine, error) && settle_batch(model, engine, may_complete, error) &&
           check_side(model, "input", error) && check_side(model, "output", error) &&
           (!may_complete || complete(model, error));
}
