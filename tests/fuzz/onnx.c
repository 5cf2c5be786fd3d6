#include "exercise.h"

/* The fuzzers' own programs stand in for external data. */
void fuzz(kiln_bytes input) {
    kiln_network *network;
    CALL(kiln_network_read_bytes, input.data, input.size, BUILD_FOLDER, &network);
    build_and_run(network, plain_config());
}
