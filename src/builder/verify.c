#include "builder/verify.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/weights.h"
#include "schedule/view.h"

#include <inttypes.h>

enum { GUARD_BYTES = 1024 };

/* A buffer with its guards, on the device and as the host prepared it. */
typedef struct {
    char *device, *before, *after;
    size_t size, lead;
    bool is_workspace;
} image;

typedef struct {
    kiln_arena *arena;
    kiln_trial *trial;
    const int64_t *symbols;
    image *images; /* by buffer id; empty for weights */
    char **buffers;
    kiln_map tensors; /* by value, from the reference */
} bench;

static image *image_of(bench *b, const kiln_buffer *buffer, int poison) {
    image *made = &b->images[buffer->id];
    if (made->size) return made;
    /* An input or output gets no more alignment than a caller's pointer need have. */
    made->lead = GUARD_BYTES + (size_t)kiln_buffer_alignment(buffer) % 256;
    made->size =
        made->lead + (size_t)kiln_max(0, kiln_dim_eval(buffer->bytes, b->symbols)) + GUARD_BYTES;
    made->before = memset(kiln_alloc(b->arena, 1, made->size), poison, made->size);
    made->after = kiln_alloc(b->arena, 1, made->size);
    made->device = b->trial->device->ops->allocate(b->trial->device, b->arena, made->size);
    b->buffers[buffer->id] = made->device + made->lead;
    return made;
}

static kiln_tensor *new_tensor(bench *b, const kiln_value *value) {
    kiln_tensor *tensor = KILN_NEW(b->arena, kiln_tensor, 1);
    *tensor = (kiln_tensor){value->dtype, value->shape.rank};
    for (int i = 0; i < tensor->rank; i++)
        tensor->shape[i] = kiln_dim_eval(value->shape.dim[i], b->symbols);
    tensor->data = kiln_alloc(b->arena, 1, kiln_tensor_bytes(tensor));
    *kiln_map_slot(&b->tensors, (const void *)&value, sizeof(void *)) = tensor;
    return tensor;
}

static const kiln_tensor *tensor_of(const bench *b, const kiln_value *value) {
    return kiln_map_find(&b->tensors, (const void *)&value, sizeof(void *));
}

/* Copies between a dense tensor and the operand's place in `memory`. */
static void transfer(const bench *b, const kiln_operand *operand, char *dense, char *memory,
                     bool to_memory) {
    kiln_places places = kiln_places_of(operand, b->symbols);
    int64_t size = (int64_t)kiln_dtype_size(operand->value->dtype);
    for (int64_t i = 0; i < places.count; i++) {
        char *element = dense + i * size, *place = memory + kiln_places_at(&places, i) * size;
        memcpy(to_memory ? place : element, to_memory ? element : place, (size_t)size);
    }
}

static char *input_memory(bench *b, const kiln_operand *input) {
    const kiln_buffer *buffer = input->view.buffer;
    if (!buffer) return (char *)input->view.constant->data;
    if (buffer->kind != KILN_BUFFER_WEIGHT) {
        image *held = image_of(b, buffer, kiln_poison_byte(input->value->dtype));
        return held->before + held->lead;
    }
    char *packed = kiln_alloc(b->arena, 1, (size_t)kiln_dim_usual(buffer->bytes));
    kiln_pack_weights(buffer, packed, 1);
    return packed;
}

static void write_table(bench *b, int operand, const int32_t *numbers) {
    const kiln_group *group = &b->trial->group;
    const kiln_operand *input = kiln_group_input(group, group->anchor->in[operand]);
    if (input && input->view.buffer && input->view.buffer->kind != KILN_BUFFER_WEIGHT)
        transfer(b, input, (char *)numbers, input_memory(b, input), true);
}

/* Sequences of different lengths, in pages of their own that are out of order. Tokens that find no
 * room are padding. */
static void make_page_tables(bench *b) {
    kiln_value *const *in = b->trial->group.anchor->in;
    const kiln_dim *pool = in[KILN_PAGED_KEYS]->shape.dim, *table = in[KILN_PAGED_PAGES]->shape.dim;
    int64_t tokens = kiln_dim_eval(in[KILN_PAGED_QUERY]->shape.dim[0], b->symbols),
            free_pages = kiln_dim_eval(pool[0], b->symbols),
            slots = kiln_dim_eval(pool[2], b->symbols), count = kiln_dim_eval(table[0], b->symbols),
            width = kiln_dim_eval(table[1], b->symbols);
    int32_t *starts = KILN_NEW(b->arena, int32_t, (size_t)count + 1),
            *lengths = KILN_NEW(b->arena, int32_t, (size_t)count),
            *pages = KILN_NEW(b->arena, int32_t, (size_t)(count * width));
    for (int64_t i = 0; i < count; i++) {
        int64_t taken = kiln_min(width, free_pages / (count - i)), room = taken * slots,
                fresh = kiln_min(room, (tokens - starts[i]) / (count - i));
        for (int64_t page = 0; page < taken; page++)
            pages[i * width + page] = (int32_t)--free_pages;
        starts[i + 1] = (int32_t)(starts[i] + fresh);
        lengths[i] = (int32_t)(fresh + (room - fresh) * (count + 1 - i) / (count + 2));
    }
    write_table(b, KILN_PAGED_STARTS, starts);
    write_table(b, KILN_PAGED_LENGTHS, lengths);
    write_table(b, KILN_PAGED_PAGES, pages);
}

/* Views may overlap, so every input is written before any is read back. */
static void make_inputs(bench *b) {
    const kiln_group *group = &b->trial->group;
    KILN_EACH (input, &group->inputs) {
        kiln_tensor *tensor = new_tensor(b, input->value);
        if (!input->view.buffer || input->view.buffer->kind == KILN_BUFFER_WEIGHT) continue;
        kiln_fill_random(tensor->dtype, tensor->data, kiln_tensor_count(tensor),
                         (uint64_t)(input - group->inputs.items));
        transfer(b, input, tensor->data, input_memory(b, input), true);
    }
    if (group->anchor && group->anchor->op == KILN_OP_PAGED_ATTENTION) make_page_tables(b);
    KILN_EACH (input, &group->inputs)
        transfer(b, input, tensor_of(b, input->value)->data, input_memory(b, input), false);
}

static void evaluate(bench *b, const kiln_node *node) {
    kiln_tensor *in = KILN_NEW(b->arena, kiln_tensor, node->in_count);
    kiln_tensor *out = KILN_NEW(b->arena, kiln_tensor, node->out_count);
    for (size_t i = 0; i < node->in_count; i++) in[i] = *tensor_of(b, node->in[i]);
    for (size_t i = 0; i < node->out_count; i++) out[i] = *new_tensor(b, node->out[i]);
    kiln_node_evaluate(node, b->symbols, in, out);
}

static void exchange(bench *b, const kiln_instance *instance, bool upload) {
    kiln_device *device = b->trial->device;
    for (size_t i = 0; i < instance->program.buffers.count; i++) {
        const image *held = &b->images[i];
        if (!held->size) continue;
        if (upload)
            device->ops->copy(device, KILN_COPY_TO_DEVICE, held->device, held->before, held->size,
                              NULL);
        else
            device->ops->copy(device, KILN_COPY_TO_HOST, held->after, held->device, held->size,
                              NULL);
    }
    device->ops->wait(device, NULL);
}

static double *as_doubles(bench *b, kiln_dtype dtype, const void *data, int64_t count) {
    double *values = KILN_NEW(b->arena, double, (size_t)count);
    for (int64_t i = 0; i < count; i++) values[i] = kiln_load_float(dtype, data, i);
    return values;
}

/* Also puts back what was there, so that any change that is left lies outside the outputs. */
static const char *check_output(bench *b, const kiln_operand *output) {
    const kiln_tensor *wanted = tensor_of(b, output->value);
    const image *held = &b->images[output->view.buffer->id];
    int64_t count = kiln_tensor_count(wanted);
    char *got = kiln_alloc(b->arena, 1, kiln_tensor_bytes(wanted));
    transfer(b, output, got, held->after + held->lead, false);
    const char *fault = kiln_compare_results(
        b->arena, &b->trial->group, wanted->dtype, as_doubles(b, wanted->dtype, got, count),
        as_doubles(b, wanted->dtype, wanted->data, count), count);
    transfer(b, output, got, held->before + held->lead, false);
    transfer(b, output, got, held->after + held->lead, true);
    return fault;
}

static const char *check_untouched(const bench *b, const image *held) {
    for (size_t at = 0; at < held->size; at++) {
        bool may_change = held->is_workspace && at >= held->lead && at < held->size - GUARD_BYTES;
        if (held->after[at] != held->before[at] && !may_change)
            return kiln_format(
                b->arena, "it wrote outside its outputs, at byte %" PRId64 " of a buffer of %zu",
                (int64_t)at - (int64_t)held->lead, held->size - held->lead - GUARD_BYTES);
    }
    return NULL;
}

static const char *check_instance(bench *b, kiln_instance *instance) {
    KILN_EACH (launch, &instance->program.launches)
        KILN_EACH (argument, &launch->arguments) {
            const kiln_buffer *buffer = argument->address.buffer;
            if (buffer && buffer->kind != KILN_BUFFER_WEIGHT && !b->images[buffer->id].size)
                image_of(b, buffer, 0xFF)->is_workspace = true;
        }
    exchange(b, instance, true);
    kiln_instance_run(b->trial, instance, b->arena, &(kiln_frame){b->symbols, b->buffers}, 0);
    if (instance->failure) return instance->failure;
    exchange(b, instance, false);
    const char *fault = NULL;
    KILN_EACH (output, &b->trial->group.outputs)
        if (!fault) fault = check_output(b, output);
    for (size_t i = 0; i < instance->program.buffers.count && !fault; i++) {
        fault = check_untouched(b, &b->images[i]);
        if (b->images[i].is_workspace) b->images[i] = (image){0};
    }
    return fault;
}

static void prepare(bench *b) {
    const kiln_program *program = b->trial->builder->program;
    b->buffers = kiln_place_weights(b->arena, b->trial->device, program);
    b->images = KILN_NEW(b->arena, image, program->buffers.count);
    make_inputs(b);
    KILN_EACH (node, &b->trial->group.nodes) evaluate(b, *node);
    KILN_EACH (output, &b->trial->group.outputs)
        image_of(b, output->view.buffer, kiln_poison_byte(output->value->dtype));
}

void kiln_verify_trial(kiln_trial *trial, const int64_t *symbols, const char *title,
                       kiln_text *faults) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    bench b = {arena, trial, symbols, .tensors.arena = arena};
    bool runs = symbols && trial->device;
    if (runs) prepare(&b);
    bool titled = false;
    KILN_EACH (instance, &trial->instances) {
        const char *fault = kiln_instance_failure(*instance);
        if (!fault && runs) fault = check_instance(&b, *instance);
        if (!fault) continue;
        if (!titled) kiln_append(faults, "\n%s", title);
        titled = true;
        kiln_append(faults, "\n  %s: %.600s", (*instance)->name, fault);
    }
    kiln_trial_unload(trial);
    kiln_arena_destroy(arena);
}
