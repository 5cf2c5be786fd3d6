#include "generate/decoder.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "kiln/generate.h"
#include "runtime/faults.h"

#include <stddef.h>
#include <stdlib.h>

enum { PORT_ALIGNMENT = 256, MOST_PAGE_TOKENS = 1 << 16, MOST_TOKENS = 1 << 24 };

typedef struct {
    const char *name;
    kiln_dtype dtype;
    kiln_step_size rows, columns;
    size_t member;
    bool is_output;
} decoder_port;

#define DTYPE(type)                                                                                \
    _Generic((type)0, int32_t : KILN_INT32, float : KILN_FLOAT32, default : KILN_UINT8)
#define PORT(name, type, rows, columns)                                                            \
#name, DTYPE(type), KILN_STEP_##rows, KILN_STEP_##columns, offsetof(kiln_feed, name)
#define INPUT(...) {PORT(__VA_ARGS__), false},
#define OUTPUT(...) {PORT(__VA_ARGS__), true},
static const decoder_port ports[] = {KILN_DECODER_INPUTS(INPUT) KILN_DECODER_OUTPUTS(OUTPUT)};

#define CALL(function, ...)                                                                        \
    do {                                                                                           \
        kiln_error failure;                                                                        \
        if (function(__VA_ARGS__, &failure)) kiln_raise(failure.code, "%s", failure.message);      \
    } while (0)

static void require_language_model(bool holds) {
    if (!holds)
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "this plan is not a language model; make one with `kiln build CHECKPOINT`");
}

static bool is_cache(const char *name) { return strncmp(name, "cache.", 6) == 0; }

static void release_context(void *context) { kiln_context_release(context); }

static int32_t number_of(const kiln_engine *engine, const char *key) {
    const char *text = kiln_engine_metadata(engine, key);
    long long number = text ? strtoll(text, NULL, 10) : 0;
    require_language_model(number > 0 && number <= MOST_TOKENS);
    return (int32_t)number;
}

static void read_stop_tokens(kiln_decoder *decoder) {
    const char *text = kiln_engine_metadata(decoder->engine, "llm.stop_tokens");
    for (char *end; text; text = end) {
        long long token = strtoll(text, &end, 10);
        if (end == text) break;
        require_language_model(token >= 0 && token < decoder->vocabulary);
        KILN_PUSH(decoder->arena, &decoder->stop_tokens, (int32_t)token);
    }
}

static void read_signature(kiln_decoder *decoder) {
    kiln_tensor input;
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(decoder->engine, i, &input)); i++) {
        int64_t least[KILN_MAX_RANK], usual[KILN_MAX_RANK], most[KILN_MAX_RANK] = {0};
        kiln_engine_input_range(decoder->engine, i, 0, least, usual, most);
        int32_t limit = (int32_t)kiln_min(most[0], MOST_TOKENS);
        if (strcmp(name, "tokens") == 0) decoder->most_tokens = limit;
        if (strcmp(name, "lengths") == 0) decoder->most_sequences = limit;
        if (strcmp(name, "rows") == 0) decoder->most_rows = limit;
        if (!is_cache(name)) continue;
        require_language_model(input.rank == 4 && input.shape[1] > 0 && input.shape[3] > 0 &&
                               input.shape[2] > 0 && input.shape[2] <= MOST_PAGE_TOKENS &&
                               (!decoder->page_tokens || decoder->page_tokens == input.shape[2]));
        decoder->page_tokens = (int32_t)input.shape[2];
        input.shape[0] = 1;
        decoder->page_bytes += kiln_tensor_bytes(&input);
    }
    require_language_model(decoder->page_bytes && decoder->most_tokens > 0 &&
                           decoder->most_sequences > 0 && decoder->most_rows > 0);
}

kiln_decoder *kiln_decoder_open(kiln_arena *arena, kiln_engine *engine) {
    kiln_decoder *decoder = KILN_NEW(arena, kiln_decoder, 1);
    *decoder = (kiln_decoder){arena, engine, .device = engine->device};
    decoder->vocabulary = number_of(engine, "llm.vocabulary");
    decoder->max_length = number_of(engine, "llm.context");
    read_stop_tokens(decoder);
    read_signature(decoder);
    CALL(kiln_context_create, engine, &decoder->context);
    kiln_arena_defer(arena, release_context, decoder->context);
    decoder->previous = decoder->device->ops->allocate(
        decoder->device, arena, (size_t)decoder->most_rows * sizeof(int32_t));
    kiln_tensor previous = {
        KILN_INT32, 1, {decoder->most_rows}, decoder->previous, KILN_MEMORY_DEVICE};
    CALL(kiln_context_set_input, decoder->context, "previous", &previous);
    return decoder;
}

static void bind_cache(kiln_decoder *decoder, int32_t pages, bool allocates) {
    kiln_tensor pool;
    const char *name;
    for (size_t i = 0; (name = kiln_engine_input(decoder->engine, i, &pool)); i++) {
        if (!is_cache(name)) continue;
        pool.shape[0] = pages;
        pool.memory = KILN_MEMORY_DEVICE;
        size_t bytes = kiln_tensor_bytes(&pool);
        if (allocates)
            pool.data = decoder->device->ops->allocate(decoder->device, decoder->arena, bytes);
        CALL(kiln_context_set_input, decoder->context, name, &pool);
        CALL(kiln_context_set_output, decoder->context,
             kiln_format(kiln_scratch(), "next.%s", name), pool.data, bytes, pool.memory);
    }
}

void kiln_decoder_make_cache(kiln_decoder *decoder, int32_t pages) {
    bind_cache(decoder, pages, true);
}

static kiln_tensor tensor_of(const decoder_port *port, const int64_t *size) {
    return (kiln_tensor){port->dtype,
                         port->columns == KILN_STEP_ONE ? 1 : 2,
                         {size[port->rows], size[port->columns]},
                         .memory = KILN_MEMORY_DEVICE};
}

static size_t room_for(const decoder_port *port, const int64_t *size) {
    kiln_tensor tensor = tensor_of(port, size);
    return (size_t)kiln_round_up((int64_t)kiln_tensor_bytes(&tensor) + 1, PORT_ALIGNMENT);
}

static void bind_ports(kiln_decoder *decoder, const int64_t *size, char *base) {
    size_t at = 0;
    for (const decoder_port *port = ports; port < ports + KILN_COUNT(ports); port++) {
        kiln_tensor tensor = tensor_of(port, size);
        tensor.data = base ? base + at : NULL;
        if (port->is_output)
            CALL(kiln_context_set_output, decoder->context, port->name, tensor.data,
                 kiln_tensor_bytes(&tensor), tensor.memory);
        else
            CALL(kiln_context_set_input, decoder->context, port->name, &tensor);
        at += room_for(port, size);
    }
}

static int64_t power_of_two(int64_t size, int64_t least) {
    while (least < size) least *= 2;
    return least;
}

/* Above 32 rows a product's time grows with them, so the steps are finer than doubling. */
static int64_t bucket(int64_t size) {
    if (size <= 32) return size ? power_of_two(size, 1) : 0;
    return kiln_round_up(size, size <= 128 ? 32 : size <= 256 ? 64 : power_of_two(size, 1) / 4);
}

static void settle_sizes(const kiln_decoder *decoder, int64_t *size) {
    size[KILN_STEP_ONE] = 1;
    size[KILN_STEP_TWO] = 2;
    size[KILN_STEP_MASK_BYTES] = kiln_ceil_div(decoder->vocabulary, 8);
    const struct {
        kiln_step_size size;
        int64_t least, most, least_power; /* the last is 0 for sizes that go by buckets */
    } limits[] = {
        {KILN_STEP_TOKENS, 1, decoder->most_tokens},
        {KILN_STEP_SEQUENCES, 1, decoder->most_sequences},
        {KILN_STEP_TABLE, 1, kiln_ceil_div(decoder->max_length, decoder->page_tokens), 4},
        {KILN_STEP_ROWS, 1, decoder->most_rows},
        {KILN_STEP_DRAWN, 0, decoder->most_rows},
        {KILN_STEP_EDITS, 1, decoder->vocabulary, 1},
        {KILN_STEP_MASKS, 1, decoder->most_rows + 1, 1},
        {KILN_STEP_CUT, 0, decoder->most_rows},
        {KILN_STEP_RANKS, 1, decoder->vocabulary, 64},
        {KILN_STEP_SCORED, 0, decoder->most_rows},
        {KILN_STEP_ALTERNATIVES, 1, decoder->vocabulary, 1},
    };
    bool pads = kiln_device_has(decoder->device, KILN_HAS_OWN_MEMORY);
    if (pads)
        size[KILN_STEP_ROWS] =
            kiln_max(size[KILN_STEP_ROWS], kiln_min(size[KILN_STEP_SEQUENCES], decoder->most_rows));
    for (size_t i = 0; i < KILN_COUNT(limits); i++) {
        int64_t wanted = kiln_max(size[limits[i].size], limits[i].least);
        KILN_ASSERT(wanted <= limits[i].most);
        if (limits[i].least_power)
            wanted = power_of_two(wanted, limits[i].least_power);
        else if (pads)
            wanted = bucket(wanted);
        size[limits[i].size] = kiln_min(wanted, limits[i].most);
    }
}

size_t kiln_decoder_working_bytes(kiln_decoder *decoder, int32_t tokens, int32_t sequences,
                                  int32_t rows) {
    int64_t size[KILN_STEP_SIZES] = {
        [KILN_STEP_TOKENS] = tokens,
        [KILN_STEP_SEQUENCES] = sequences,
        [KILN_STEP_TABLE] = kiln_ceil_div(decoder->max_length, decoder->page_tokens),
        [KILN_STEP_ROWS] = rows,
        [KILN_STEP_DRAWN] = rows,
        [KILN_STEP_MASKS] = rows,
        [KILN_STEP_CUT] = rows,
        [KILN_STEP_RANKS] = decoder->vocabulary,
        [KILN_STEP_SCORED] = rows,
    };
    settle_sizes(decoder, size);
    bind_cache(decoder, 1, false);
    bind_ports(decoder, size, NULL);
    size_t bytes;
    CALL(kiln_context_arena_size, decoder->context, &bytes);
    return bytes;
}

static void reserve(kiln_decoder *decoder, kiln_step_memory *memory, size_t bytes, bool is_pinned) {
    if (bytes <= memory->capacity) return;
    kiln_device *device = decoder->device;
    device->ops->wait(device, decoder->context->own_stream);
    if (memory->arena) kiln_arena_destroy(memory->arena);
    *memory = (kiln_step_memory){0};
    memory->arena = kiln_arena_create(decoder->arena);
    size_t capacity = (size_t)power_of_two((int64_t)bytes, 1 << 18);
    memory->data = (is_pinned ? device->ops->allocate_pinned
                              : device->ops->allocate)(device, memory->arena, capacity);
    memory->capacity = capacity;
}

void kiln_feed_begin(kiln_decoder *decoder, kiln_feed *feed) {
    settle_sizes(decoder, feed->size);
    feed->bytes = 0;
    for (const decoder_port *port = ports; port < ports + KILN_COUNT(ports); port++) {
        feed->bytes += room_for(port, feed->size);
        if (!port->is_output) feed->input_bytes = feed->bytes;
    }
    reserve(decoder, &feed->memory, feed->bytes, true);
    reserve(decoder, &decoder->ports, feed->bytes, false);
    char *at = memset(feed->memory.data, 0, feed->input_bytes);
    for (const decoder_port *port = ports; port < ports + KILN_COUNT(ports); port++) {
        memcpy((char *)feed + port->member, (const void *)&at, sizeof at);
        at += room_for(port, feed->size);
    }
}

void kiln_decoder_launch(kiln_decoder *decoder, kiln_feed *feed) {
    kiln_device *device = decoder->device;
    const kiln_device_ops *ops = device->ops;
    void *stream = decoder->context->own_stream;
    char *inputs = decoder->ports.data, *outputs = inputs + feed->input_bytes;
    bind_ports(decoder, feed->size, inputs);
    ops->copy(device, KILN_COPY_TO_DEVICE, inputs, feed->memory.data, feed->input_bytes, stream);
    CALL(kiln_context_enqueue, decoder->context, stream);
    ops->copy(device, KILN_COPY_ON_DEVICE, decoder->previous, outputs,
              (size_t)feed->size[KILN_STEP_ROWS] * sizeof(int32_t), stream);
    ops->copy(device, KILN_COPY_TO_HOST, feed->chosen, outputs, feed->bytes - feed->input_bytes,
              stream);
    if (!ops->create_fence) return;
    if (!feed->done) feed->done = ops->create_fence(device, decoder->arena);
    ops->record(device, feed->done, stream);
}

void kiln_decoder_await(kiln_decoder *decoder, kiln_feed *feed) {
    if (!feed->done) return;
    decoder->device->ops->elapsed(decoder->device, NULL, feed->done);
    kiln_raise_any_fault(decoder->context, false);
}
