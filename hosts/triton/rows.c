/* A trial of whether a model treats the rows of a batch apart. If it mixes them, as a softmax over
 * the first axis does, batching would let one client's request change another's answer. */
#include <math.h>
#include <string.h>

#include "backend.h"

/* Of the largest value. Another batch size may take other kernels, which round differently. */
static const double ROUNDING = 0.02;

static uint32_t noise(size_t index, char row) {
    uint32_t bits = (uint32_t)index * 2 + (uint32_t)row;
    for (int i = 0; i < 2; i++) bits = (bits ^ (bits >> 16)) * 0x45d9f3bU;
    return bits ^ (bits >> 16);
}

/* Integers are 0 or 1, which suit masks and indices, and differ between rows 'a' and 'b'. */
static void invent(kiln_dtype dtype, void *data, size_t count, char row) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = noise(i, row);
        float value = (float)(bits >> 8) / (1 << 22) - 2;
        switch (dtype) {
        case KILN_FLOAT64: ((double *)data)[i] = value; break;
        case KILN_FLOAT32: ((float *)data)[i] = value; break;
        case KILN_FLOAT16: ((uint16_t *)data)[i] = 0x3800 | (bits & 0x87ff); break;
        case KILN_BFLOAT16: ((uint16_t *)data)[i] = 0x3f00 | (bits & 0x80ff); break;
        default:
            ((char *)data)[i * kiln_dtype_size(dtype)] = (char)((noise(i, 0) + (uint32_t)row) & 1);
        }
    }
}

static double narrow_float(uint16_t bits, int fraction_bits) {
    int top = (1 << (15 - fraction_bits)) - 1, exponent = (bits >> fraction_bits) & top;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? NAN
                                  : ldexp(exponent ? fraction + (1 << fraction_bits) : 2 * fraction,
                                          exponent - top / 2 - fraction_bits);
    return bits >> 15 ? -size : size;
}

static double float_at(kiln_dtype dtype, const void *data, size_t i) {
    if (dtype == KILN_FLOAT64) return ((const double *)data)[i];
    if (dtype == KILN_FLOAT32) return ((const float *)data)[i];
    return narrow_float(((const uint16_t *)data)[i], dtype == KILN_FLOAT16 ? 10 : 7);
}

/* Values that are all NaN would agree whatever the model did, so they show nothing. */
static bool are_close(kiln_dtype dtype, const void *a, const void *b, size_t size) {
    if (dtype != KILN_FLOAT64 && dtype != KILN_FLOAT32 && dtype != KILN_FLOAT16 &&
        dtype != KILN_BFLOAT16)
        return !memcmp(a, b, size);
    double largest = -1, gap = 0;
    for (size_t i = 0; i < size / kiln_dtype_size(dtype); i++) {
        double x = float_at(dtype, a, i), y = float_at(dtype, b, i);
        if (!isfinite(x) != !isfinite(y)) return false;
        if (isfinite(x)) largest = fmax(largest, fabs(x)), gap = fmax(gap, fabs(x - y));
    }
    return gap <= ROUNDING * largest;
}

typedef struct {
    host_pool pool;
    kiln_engine *engine;
    kiln_context *context;
    size_t profile, output_count;
} trial;

/* Runs a batch with a row for each letter, and gives a copy of each output. */
static kiln_tensor *run(trial *t, const char *rows) {
    kiln_error error;
    const char *name;
    kiln_tensor tensor;
    size_t count = strlen(rows);
    for (size_t i = 0; (name = kiln_engine_input(t->engine, i, &tensor)); i++) {
        int64_t least[KILN_MAX_RANK], most[KILN_MAX_RANK];
        if (tensor.data) continue;
        kiln_engine_input_range(t->engine, i, t->profile, least, tensor.shape, most);
        tensor.shape[0] = (int64_t)count;
        size_t size = host_bytes(&tensor) / count;
        tensor.memory = KILN_MEMORY_HOST;
        if (kiln_context_set_input(t->context, name, &tensor, &error)) return NULL;
        tensor.data = host_allocate(&t->pool, count, size, &error);
        if (!tensor.data || kiln_context_set_input(t->context, name, &tensor, &error)) return NULL;
        for (size_t row = 0; row < count; row++)
            invent(tensor.dtype, (char *)tensor.data + row * size,
                   size / kiln_dtype_size(tensor.dtype), rows[row]);
    }
    kiln_tensor *outputs = host_allocate(&t->pool, t->output_count, sizeof *outputs, &error);
    if (!outputs || kiln_context_run(t->context, &error) ||
        kiln_context_get_outputs(t->context, outputs, t->output_count, &error))
        return NULL;
    for (kiln_tensor *output = outputs; output < outputs + t->output_count; output++) {
        size_t size = host_bytes(output);
        void *copy = host_allocate(&t->pool, size, 1, &error);
        if (!copy) return NULL;
        output->data = size ? memcpy(copy, output->data, size) : copy;
    }
    return outputs;
}

/* A row's neighbour must change no bit of its results, and its place in a batch only their
 * rounding. */
static bool passes(trial *t) {
    static const char *const batches[] = {"ab", "aa", "bb", "a", "b"};
    const kiln_tensor *results[5];
    for (int i = 0; i < 5; i++) {
        results[i] = run(t, batches[i]);
        if (!results[i]) return false;
    }
    for (size_t i = 0; i < t->output_count; i++)
        for (size_t row = 0; row < 2; row++) {
            const kiln_tensor *mixed = &results[0][i], *twins = &results[1 + row][i],
                              *alone = &results[3 + row][i];
            size_t size = host_bytes(alone);
            if (host_bytes(mixed) != 2 * size || host_bytes(twins) != 2 * size) return false;
            const char *got = (const char *)mixed->data + row * size;
            if (memcmp(got, (const char *)twins->data + row * size, size) != 0 ||
                (size && !are_close(alone->dtype, alone->data, got, size)))
                return false;
        }
    return true;
}

bool tb_keeps_rows_apart(const tb_model *model, kiln_engine *engine) {
    int64_t least[KILN_MAX_RANK], usual[KILN_MAX_RANK], most[KILN_MAX_RANK];
    trial t = {.engine = engine, .output_count = model->outputs.count};
    if (kiln_context_create(engine, &t.context, NULL)) return false;
    bool is_shown = false;
    for (; !is_shown && kiln_engine_input_range(engine, 0, t.profile, least, usual, most);
         t.profile++)
        is_shown = passes(&t);
    kiln_context_release(t.context);
    host_free(&t.pool);
    return is_shown;
}
