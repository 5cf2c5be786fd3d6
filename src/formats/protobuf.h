/* Reads protobuf's wire format in place. Damaged data raises KILN_ERROR_MODEL. */
#pragma once

#include "base/os.h"

typedef struct {
    uint32_t number;
    enum { KILN_WIRE_VARINT, KILN_WIRE_FIXED64, KILN_WIRE_BYTES, KILN_WIRE_FIXED32 = 5 } wire;
    uint64_t varint;
    kiln_bytes bytes; /* of any other wire type */
} kiln_wire_field;

/* Takes the next field off the front of `message`; false at its end. */
bool kiln_wire_next(kiln_bytes *message, kiln_wire_field *field);

/* The same for guessing a format: damage gives false too, and leaves `message` not empty. */
bool kiln_wire_try_next(kiln_bytes *message, kiln_wire_field *field);

#define KILN_EACH_FIELD(field, message)                                                            \
    for (kiln_bytes field##_rest = (message); field##_rest.size; field##_rest.size = 0)            \
        for (kiln_wire_field field; kiln_wire_next(&field##_rest, &(field));)

/* A field's value; these raise if it has another wire type. */
int64_t kiln_wire_int(const kiln_wire_field *field);
float kiln_wire_float(const kiln_wire_field *field);
double kiln_wire_double(const kiln_wire_field *field);
kiln_bytes kiln_wire_bytes(const kiln_wire_field *field); /* or a nested message */
const char *kiln_wire_string(kiln_arena *arena, const kiln_wire_field *field);

typedef KILN_LIST(int64_t) kiln_wire_ints;

/* Every value of a repeated integer field, packed or not. */
kiln_wire_ints kiln_wire_repeated_ints(kiln_arena *arena, kiln_bytes message, uint32_t number);

/* The joined bytes of a repeated float or double field. A single packed run is not copied, so the
 * result may be unaligned. */
kiln_bytes kiln_wire_repeated_fixed(kiln_arena *arena, kiln_bytes message, uint32_t number);
