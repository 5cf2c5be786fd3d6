/* A prototxt's inputs, layers and outputs. */
#include "formats/caffe/caffe.h"

#include "base/ascii.h"

/* Layers may overwrite a blob. Its name goes to what the last of them writes, unless it is an
 * input. */
typedef struct {
    const char *name;
    kiln_caffe_tensor tensor; /* with a NULL name until it is written */
    size_t writes_left;
    bool is_input, is_unread;
} blob;

typedef struct {
    kiln_translation t;
    kiln_caffe_weights *weights;
    kiln_map by_name;
    KILN_LIST(blob *) blobs;
} reader;

bool kiln_is_prototxt(kiln_bytes bytes) {
    return kiln_prototxt_begins_with(
        bytes, (const char *[]){"name", "input", "input_shape", "input_dim", "layer", "layers",
                                "state", "force_backward", "debug_info", NULL});
}

static blob *blob_named(reader *r, const kiln_text_field *field) {
    const char *name = kiln_text_word(field);
    blob *found = kiln_map_get(&r->by_name, name);
    if (found) return found;
    if (!*name) kiln_raise(KILN_ERROR_MODEL, "line %d: a blob needs a name", field->line);
    found = kiln_copy(kiln_scratch(), &(blob){name}, 1, sizeof *found);
    kiln_map_put(&r->by_name, name, found);
    KILN_PUSH(kiln_scratch(), &r->blobs, found);
    return found;
}

/* The old format writes INNER_PRODUCT for InnerProduct. */
static bool is_type(const char *written, const char *type) {
    for (; *written; written++)
        if (*written != '_' && kiln_small_letter(*written) != kiln_small_letter(*type++))
            return false;
    return !*type;
}

static kiln_int_span take_ints(const kiln_text_field *message, const char *name,
                               kiln_text_field **last, size_t most) {
    KILN_LIST(int64_t) values = {0};
    for (kiln_text_field *next;
         values.count < most && (next = kiln_text_next(message, name, *last)); *last = next)
        KILN_PUSH(kiln_scratch(), &values, kiln_text_int(next));
    return (kiln_int_span){values.count, values.items};
}

static void add_input(reader *r, const kiln_text_field *name, kiln_int_span shape) {
    blob *input = blob_named(r, name);
    if (!shape.count)
        kiln_raise(KILN_ERROR_MODEL, "line %d: input \"%s\" needs a shape", name->line,
                   input->name);
    kiln_declare_input(&r->t, input->name, KILN_FLOAT32, &shape);
    input->tensor = (kiln_caffe_tensor){input->name, (int)shape.count};
    input->is_input = true;
}

static kiln_int_span sizes_in(const kiln_text_field *shape) {
    return take_ints(shape, "dim", &(kiln_text_field *){NULL}, SIZE_MAX);
}

static void read_net_inputs(reader *r, const kiln_text_field *net) {
    kiln_text_field *shape = kiln_text_next(net, "input_shape", NULL), *size = NULL;
    KILN_EACH_NAMED (name, net, "input") {
        add_input(r, name, shape ? sizes_in(shape) : take_ints(net, "input_dim", &size, 4));
        if (shape) shape = kiln_text_next(net, "input_shape", shape);
    }
}

/* One shape may serve every top. */
static void read_input_layer(reader *r, const kiln_text_field *message) {
    const kiln_text_field *settings = kiln_text_next(message, "input_param", NULL);
    kiln_text_field *shape = NULL;
    KILN_EACH_NAMED (top, message, "top") {
        kiln_text_field *next = kiln_text_next(settings, "shape", shape);
        if (next) shape = next;
        add_input(r, top, sizes_in(shape));
    }
}

static bool rule_holds(const kiln_text_field *rule) {
    const kiln_text_field *phase = kiln_text_next(rule, "phase", NULL),
                          *level = kiln_text_next(rule, "min_level", NULL);
    if (kiln_text_next(rule, "stage", NULL) || (level && kiln_text_int(level) > 0)) return false;
    return !phase || !strcmp(kiln_text_word(phase), "TEST") || !strcmp(phase->value, "1");
}

static bool is_deployed_layer(const kiln_text_field *field) {
    if (strcmp(field->name, "layer") != 0 && strcmp(field->name, "layers") != 0) return false;
    KILN_EACH_NAMED (rule, field, "exclude")
        if (rule_holds(rule)) return false;
    KILN_EACH_NAMED (rule, field, "include")
        if (rule_holds(rule)) return true;
    return !kiln_text_next(field, "include", NULL);
}

static void connect(reader *r, const kiln_text_field *message, kiln_caffe_layer *layer) {
    bool has_labels = is_type(r->t.type, "SoftmaxWithLoss") || is_type(r->t.type, "SoftmaxLoss");
    KILN_EACH_NAMED (bottom, message, "bottom") {
        if (has_labels && layer->in.count) break;
        blob *source = blob_named(r, bottom);
        if (!source->tensor.name)
            kiln_refuse_layer(&r->t, KILN_ERROR_MODEL,
                              "line %d: no input or earlier layer makes \"%s\"", bottom->line,
                              source->name);
        source->is_unread = false;
        KILN_PUSH(kiln_scratch(), &layer->in, source->tensor);
    }
    if (!layer->in.count)
        kiln_refuse_layer(
            &r->t, KILN_ERROR_UNSUPPORTED,
            "it has no bottom; if it reads training data, use the deploy prototxt, or put an Input layer in its place");
    KILN_EACH_NAMED (top, message, "top") layer->out_count++;
    layer->out = KILN_NEW(kiln_scratch(), kiln_caffe_tensor, layer->out_count);
    for (size_t i = 0; i < layer->out_count; i++) layer->out[i] = layer->in.items[0];
}

/* A setting from a fork of Caffe, or a misspelt one, would otherwise change the answer unseen. */
static void refuse_unknown_settings(const kiln_caffe_layer *layer) {
    static const char *const harmless[] = {"weight_filler",
                                           "bias_filler",
                                           "filler",
                                           "engine",
                                           "force_nd_im2col",
                                           "dropout_ratio",
                                           "moving_average_fraction",
                                           "stable_prod_grad"};
    if (!layer->settings) return;
    KILN_EACH (field, &layer->settings->fields) {
        bool known = field->consulted;
        for (size_t i = 0; i < KILN_COUNT(harmless); i++)
            known |= !strcmp(field->name, harmless[i]);
        if (!known)
            kiln_refuse_layer(layer->t, KILN_ERROR_UNSUPPORTED,
                              "line %d: %s is repeated, or is no setting that Kiln knows here",
                              field->line, field->name);
    }
}

static void pass_settings(kiln_translation *t, const kiln_text_field *settings) {
    KILN_EACH (field, &settings->fields) {
        double number;
        if (field->consulted || !field->value) continue;
        KILN_LIST(float) numbers = {0};
        KILN_EACH_NAMED (same, settings, field->name)
            if (kiln_text_is_number(same, &number))
                KILN_PUSH(kiln_scratch(), &numbers, (float)number);
        if (numbers.count)
            kiln_with_floats(t, field->name, numbers.count, numbers.items);
        else
            kiln_with_string(t, field->name, field->value);
    }
}

/* The build lists all such layers together, unless a plugin supplies them or no output needs them.
 */
static void keep_unknown(kiln_caffe_layer *layer, const kiln_text_field *message) {
    enum { MAX_SETTINGS = 1024 };
    KILN_EACH (field, &message->fields)
        if (strstr(field->name, "_param") && field->fields.count <= MAX_SETTINGS)
            pass_settings(layer->t, field);
    const char **inputs = KILN_NEW(kiln_scratch(), const char *, layer->in.count);
    for (size_t i = 0; i < layer->in.count; i++) inputs[i] = layer->in.items[i].name;
    const char *const *outputs =
        kiln_put_many(layer->t, "caffe", layer->t->type, inputs, layer->in.count, layer->out_count);
    for (size_t i = 0; i < layer->out_count; i++)
        layer->out[i] = (kiln_caffe_tensor){outputs[i], layer->out[i].rank};
}

static void translate(kiln_caffe_layer *layer, const kiln_text_field *message) {
    const kiln_caffe_type *known = kiln_caffe_types;
    while (known->type && !is_type(layer->t->type, known->type)) known++;
    if (!known->type) {
        keep_unknown(layer, message);
        return;
    }
    if (layer->in.count < known->min_in || layer->in.count > known->max_in ||
        layer->out_count > known->max_out)
        kiln_refuse_layer(layer->t, KILN_ERROR_UNSUPPORTED,
                          "it cannot have %zu bottoms and %zu tops", layer->in.count,
                          layer->out_count);
    if (!layer->out_count) return;
    layer->settings = kiln_text_next(message, known->settings, NULL);
    layer->variant = known->variant;
    known->translate(layer);
    refuse_unknown_settings(layer);
}

static void read_layer(reader *r, const kiln_text_field *message) {
    const kiln_text_field *name = kiln_text_next(message, "name", NULL),
                          *type = kiln_text_next(message, "type", NULL);
    if (!type)
        kiln_raise(KILN_ERROR_MODEL, "line %d: the layer has no type%s", message->line,
                   kiln_text_next(message, "layer", NULL)
                       ? "; convert this early format with Caffe's upgrade_net_proto_text"
                       : "");
    kiln_translate_layer(&r->t, name ? kiln_text_word(name) : "", kiln_text_word(type));
    if (is_type(r->t.type, "Input")) {
        read_input_layer(r, message);
        return;
    }
    kiln_caffe_layer layer = {&r->t, r->weights};
    connect(r, message, &layer);
    translate(&layer, message);
    /* Renaming a result would hide it from a second top with the same tensor. */
    if (layer.out_count > 1) r->t.first_layer = SIZE_MAX;
    const kiln_caffe_tensor *result = layer.out;
    KILN_EACH_NAMED (top, message, "top") {
        blob *written = blob_named(r, top);
        written->tensor = *result++;
        written->is_unread = true;
        if (--written->writes_left || written->is_input) continue;
        kiln_name_result(&r->t, written->tensor.name, written->name);
        written->tensor.name = written->name;
    }
}

void kiln_read_caffe(kiln_network *network, kiln_bytes prototxt, kiln_caffe_weights *weights) {
    kiln_text_field net = kiln_read_prototxt(kiln_scratch(), prototxt);
    reader r = {{network}, weights, {.arena = kiln_scratch()}};
    read_net_inputs(&r, &net);
    KILN_EACH (field, &net.fields) {
        if (!is_deployed_layer(field)) continue;
        KILN_EACH_NAMED (top, field, "top") blob_named(&r, top)->writes_left++;
    }
    KILN_EACH (field, &net.fields)
        if (is_deployed_layer(field)) read_layer(&r, field);
    KILN_EACH (each, &r.blobs)
        if ((*each)->is_unread) kiln_declare_output(&r.t, (*each)->tensor.name);
}
