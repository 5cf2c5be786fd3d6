#include "formats/protobuf.h"

#include "base/text.h"

#include <string.h>

static _Noreturn void damaged(void) {
    kiln_raise(KILN_ERROR_MODEL, "the model is damaged or cut off; download or export it again");
}

static bool take(kiln_bytes *from, uint64_t size, kiln_bytes *taken) {
    if (size > from->size) return false;
    *taken = (kiln_bytes){from->data, size};
    *from = (kiln_bytes){(const char *)from->data + size, from->size - size};
    return true;
}

static bool take_varint(kiln_bytes *from, uint64_t *value) {
    *value = 0;
    kiln_bytes next;
    for (int shift = 0; shift < 64 && take(from, 1, &next); shift += 7) {
        uint64_t byte = *(const uint8_t *)next.data;
        *value |= (byte & 0x7F) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

static bool take_value(kiln_bytes *from, kiln_wire_field *field) {
    uint64_t size;
    switch (field->wire) {
    case KILN_WIRE_VARINT: return take_varint(from, &field->varint);
    case KILN_WIRE_FIXED64: return take(from, 8, &field->bytes);
    case KILN_WIRE_FIXED32: return take(from, 4, &field->bytes);
    case KILN_WIRE_BYTES: return take_varint(from, &size) && take(from, size, &field->bytes);
    default: return false;
    }
}

bool kiln_wire_try_next(kiln_bytes *message, kiln_wire_field *field) {
    kiln_bytes rest = *message;
    uint64_t tag;
    if (!take_varint(&rest, &tag) || tag < 8 || tag > UINT32_MAX) return false;
    *field = (kiln_wire_field){.number = (uint32_t)(tag >> 3), .wire = tag & 7};
    if (!take_value(&rest, field)) return false;
    *message = rest;
    return true;
}

bool kiln_wire_next(kiln_bytes *message, kiln_wire_field *field) {
    if (!message->size) return false;
    if (!kiln_wire_try_next(message, field)) damaged();
    return true;
}

int64_t kiln_wire_int(const kiln_wire_field *field) {
    if (field->wire != KILN_WIRE_VARINT) damaged();
    return (int64_t)field->varint;
}

float kiln_wire_float(const kiln_wire_field *field) {
    if (field->wire != KILN_WIRE_FIXED32) damaged();
    float value;
    memcpy(&value, field->bytes.data, sizeof value);
    return value;
}

double kiln_wire_double(const kiln_wire_field *field) {
    if (field->wire != KILN_WIRE_FIXED64) damaged();
    double value;
    memcpy(&value, field->bytes.data, sizeof value);
    return value;
}

kiln_bytes kiln_wire_bytes(const kiln_wire_field *field) {
    if (field->wire != KILN_WIRE_BYTES) damaged();
    return field->bytes;
}

const char *kiln_wire_string(kiln_arena *arena, const kiln_wire_field *field) {
    kiln_bytes bytes = kiln_wire_bytes(field);
    return kiln_string(arena, bytes.data, bytes.size);
}

kiln_wire_ints kiln_wire_repeated_ints(kiln_arena *arena, kiln_bytes message, uint32_t number) {
    kiln_wire_ints values = {0};
    KILN_EACH_FIELD (field, message) {
        if (field.number != number) continue;
        if (field.wire != KILN_WIRE_BYTES) KILN_PUSH(arena, &values, kiln_wire_int(&field));
        while (field.bytes.size) {
            if (!take_varint(&field.bytes, &field.varint)) damaged();
            KILN_PUSH(arena, &values, (int64_t)field.varint);
        }
    }
    return values;
}

kiln_bytes kiln_wire_repeated_fixed(kiln_arena *arena, kiln_bytes message, uint32_t number) {
    kiln_bytes last = {0};
    size_t total = 0;
    KILN_EACH_FIELD (field, message) {
        if (field.number != number) continue;
        if (field.wire == KILN_WIRE_VARINT) damaged();
        last = field.bytes;
        total += last.size;
    }
    if (last.size == total) return last;
    char *joined = kiln_alloc(arena, total, 1), *end = joined;
    KILN_EACH_FIELD (field, message) {
        if (field.number != number) continue;
        if (field.bytes.size > (size_t)(joined + total - end)) damaged(); /* the file is changing */
        memcpy(end, field.bytes.data, field.bytes.size);
        end += field.bytes.size;
    }
    return (kiln_bytes){joined, total};
}
