#include "formats/uff/uff.h"
#include "exercise.h"

void fuzz(kiln_bytes input) {
    kiln_network *network = kiln_network_new(kiln_scratch());
    if (!kiln_is_uff(input)) return;
    kiln_read_uff(network, input, false);
    kiln_arena_adopt(NULL, network->arena);
    build_and_run(network, plain_config());
}
