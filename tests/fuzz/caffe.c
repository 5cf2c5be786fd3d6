/* The input is a prototxt, a zero byte and a caffemodel. */
#include "formats/caffe/caffe.h"
#include "exercise.h"

void fuzz(kiln_bytes input) {
    const char *end = memchr(input.data, 0, input.size);
    if (!end) return;
    kiln_network *network = kiln_network_new(kiln_scratch());
    size_t length = end - (const char *)input.data;
    kiln_bytes prototxt = {kiln_copy(kiln_scratch(), input.data, length, 1), length};
    kiln_bytes caffemodel = {end + 1, input.size - length - 1};
    if (!kiln_is_prototxt(prototxt) || !kiln_is_caffemodel(caffemodel)) return;
    kiln_caffe_weights weights = kiln_read_caffemodel(network, caffemodel);
    weights.file.size = 0; /* it is no mapping, whose pages could be released */
    kiln_read_caffe(network, prototxt, &weights);
    kiln_arena_adopt(NULL, network->arena);
    build_and_run(network, plain_config());
}
