/* Changes one field of a protobuf message and corrects the lengths around it. Changing raw bytes
 * breaks those, and so seldom gets past the reader. */
#include "base/numbers.h"
#include "base/text.h"
#include "formats/protobuf.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
                                 size_t other_size, uint8_t *out, size_t capacity, unsigned seed);

typedef struct {
    kiln_wire_field field;
    kiln_bytes whole; /* with its tag */
} place;

static unsigned state;
static size_t below(size_t limit) { return (size_t)rand_r(&state) % limit; }

static bool is_text(kiln_bytes bytes) {
    for (size_t i = 0; i < bytes.size; i++)
        if (!isgraph(((const unsigned char *)bytes.data)[i])) return false;
    return bytes.size;
}

/* A changed name only breaks a link, so numbers and messages get most of the changes. */
static size_t weight_of(const kiln_wire_field *field) {
    return is_text(field->bytes) ? 1 : 8 + (size_t)kiln_min((int64_t)field->bytes.size, 200);
}

/* A random field, of that number unless it is 0. False if there is none, or this is no message. */
static bool pick(kiln_bytes message, uint32_t number, place *chosen) {
    size_t total = 0;
    for (kiln_wire_field field; message.size;) {
        kiln_bytes before = message;
        if (!kiln_wire_try_next(&message, &field)) return false;
        size_t weight = weight_of(&field);
        if ((!number || field.number == number) && below(total += weight) < weight)
            *chosen = (place){field, {before.data, before.size - message.size}};
    }
    return total;
}

static void put_varint(kiln_text *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) kiln_append_bytes(out, &(uint8_t){value | 0x80}, 1);
    kiln_append_bytes(out, &(uint8_t){value}, 1);
}

static uint64_t awkward_number(uint64_t old) {
    static const int edges[] = {8, 16, 24, 30, 31, 32, 48, 62, 63};
    uint64_t near = below(3) - 1, edge = (uint64_t)1 << edges[below(KILN_COUNT(edges))];
    const uint64_t choices[] = {old + near, near,        below(24) - 4,
                                below(8),   edge + near, near - edge};
    return choices[below(KILN_COUNT(choices))];
}

static void change_bytes(kiln_text *out, kiln_bytes old, bool may_resize) {
    size_t capacity = old.size + (may_resize ? 16 : 0);
    uint8_t *data = memcpy(kiln_alloc(out->arena, capacity, 1), old.data, old.size);
    size_t size = old.size;
    if (size && size % 8 == 0 && below(2))
        memcpy(data + below(size / 8) * 8, &(uint64_t){awkward_number(0)}, 8);
    else
        size = LLVMFuzzerMutate(data, size, capacity);
    kiln_append_bytes(out, data, may_resize && below(2) ? size : old.size);
}

/* With a donor, the change is to take over a field that lies as deep in it. */
static bool change_message(kiln_text *out, kiln_bytes message, const kiln_bytes *donor);

static void change_field(kiln_text *out, const place *at, const kiln_bytes *donor) {
    const kiln_wire_field *field = &at->field;
    kiln_text value = {.arena = out->arena};
    put_varint(out, (uint64_t)field->number << 3 | field->wire);
    if (field->wire == KILN_WIRE_VARINT)
        put_varint(&value, awkward_number(field->varint));
    else if (field->wire != KILN_WIRE_BYTES || !change_message(&value, field->bytes, donor))
        change_bytes(&value, field->bytes, field->wire == KILN_WIRE_BYTES);
    if (field->wire == KILN_WIRE_BYTES) put_varint(out, value.length);
    kiln_append_bytes(out, value.data, value.length);
}

static bool change_message(kiln_text *out, kiln_bytes message, const kiln_bytes *donor) {
    place at, gift, inner;
    if (!pick(message, 0, &at)) return false;
    const char *start = message.data, *end = (const char *)at.whole.data + at.whole.size;
    kiln_append_bytes(out, start, (size_t)((const char *)at.whole.data - start));
    bool has_gift = donor && pick(*donor, at.field.number, &gift);
    if (has_gift && (!below(3) || !pick(gift.field.bytes, 0, &inner))) {
        if (below(2) && pick(*donor, 0, &gift))
            kiln_append_bytes(out, at.whole.data, at.whole.size);
        kiln_append_bytes(out, gift.whole.data, gift.whole.size);
    } else if (!has_gift && !below(12)) {
        for (size_t copies = 2 * below(2); copies--;)
            kiln_append_bytes(out, at.whole.data, at.whole.size);
    } else {
        change_field(out, &at, has_gift ? &gift.field.bytes : NULL);
    }
    kiln_append_bytes(out, end, (size_t)(start + message.size - end));
    return true;
}

/* Returns the new size, or 0 if nothing came of it. */
static size_t change(kiln_bytes input, const kiln_bytes *donor, uint8_t *out, size_t capacity) {
    kiln_text text = {.arena = kiln_arena_create(NULL)};
    size_t size = change_message(&text, input, donor) && text.length <= capacity ? text.length : 0;
    if (size) memcpy(out, text.data, size);
    kiln_arena_destroy(text.arena);
    return size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    state = seed;
    size_t changed = below(16) ? change((kiln_bytes){data, size}, NULL, data, capacity) : 0;
    return changed ? changed : LLVMFuzzerMutate(data, size, capacity);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
                                 size_t other_size, uint8_t *out, size_t capacity, unsigned seed) {
    state = seed;
    return change((kiln_bytes){data, size}, &(kiln_bytes){other, other_size}, out, capacity);
}
