/* The input is a prototxt and, unless the weights are to be invented, a zero and a caffemodel. */
#include "formats/caffe/caffe.h"
#include "exercise.h"

void fuzz(kiln_bytes input) {
    kiln_network *network = kiln_network_new(kiln_scratch());
    size_t length = strnlen(input.data, input.size);
    kiln_bytes prototxt = {kiln_copy(kiln_scratch(), input.data, length, 1), length};
    if (!kiln_is_prototxt(prototxt)) return;
    kiln_caffe_weights weights = {KILN_CAFFE_INVENTED};
    if (length < input.size) {
        kiln_bytes caffemodel = {(const char *)input.data + length + 1, input.size - length - 1};
        if (!kiln_is_caffemodel(caffemodel)) return;
        weights = kiln_read_caffemodel(network, caffemodel);
        weights.file.size = 0; /* it is no mapping, whose pages could be released */
    }
    kiln_read_caffe(network, prototxt, &weights);
    kiln_arena_adopt(NULL, network->arena);
    build_and_run(network, plain_config());
}
