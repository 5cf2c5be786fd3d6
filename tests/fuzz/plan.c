#include "base/numbers.h"
#include "exercise.h"
#include "plan/container.h"

#include <string.h>

enum { COUNT_AT = 20, ENTRY_SIZE = 32, VERSION_AT = 4, SIZE_AT = 16 };

/* Writes the input's sections again with right checksums, so that changes reach the decoder. */
static kiln_text resealed(kiln_bytes input) {
    const char *bytes = input.data;
    size_t count = (uint8_t)bytes[COUNT_AT] % 8,
           at = kiln_round_up(ENTRY_SIZE * ((int64_t)count + 1), KILN_PLAN_ALIGNMENT);
    kiln_sections sections = {0};
    for (size_t i = 1; i <= count && at <= input.size; i++) {
        kiln_section section = {.version = (uint8_t)bytes[i * ENTRY_SIZE + VERSION_AT]};
        uint32_t size;
        memcpy(section.kind, bytes + i * ENTRY_SIZE, sizeof section.kind);
        memcpy(&size, bytes + i * ENTRY_SIZE + SIZE_AT, sizeof size);
        at += kiln_pieces_add(kiln_scratch(), &section.pieces,
                              (kiln_bytes){bytes + at, kiln_min(size, (int64_t)(input.size - at))});
        KILN_PUSH(kiln_scratch(), &sections, section);
    }
    kiln_pieces pieces = kiln_container_write(kiln_scratch(), &sections);
    kiln_text file = {.arena = kiln_scratch()};
    KILN_EACH (piece, &pieces) kiln_append_bytes(&file, piece->data, piece->size);
    return file;
}

void fuzz(kiln_bytes input) {
    kiln_engine *engine;
    if (input.size < ENTRY_SIZE || memcmp(input.data, "KILN", 4) != 0) {
        CALL(kiln_engine_load_bytes, input.data, input.size, plain_config(), &engine);
    } else {
        kiln_text file = resealed(input);
        CALL(kiln_engine_load_bytes, file.data, file.length, plain_config(), &engine);
    }
    kiln_network *network = NULL;
    kiln_engine_network(engine, &network, NULL);
    if (!network) {
        run_engine(engine);
        return;
    }
    kiln_engine_release(engine);
    build_and_run(network, plain_config());
}
