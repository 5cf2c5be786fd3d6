/* What TensorRT's Caffe parser reads besides a pair of files. */
#include "base/dtype.h"
#include "formats/caffe/caffe.h"
#include "kiln/tensorrt.h"

static kiln_network *start(const void *source, kiln_network **network) {
    if (!source || !network) kiln_raise(KILN_ERROR_ARGUMENT, "the Caffe parser was given NULL");
    *network = NULL;
    return kiln_network_new(kiln_scratch());
}

kiln_status kiln_trt_read_caffe(const void *prototxt, size_t prototxt_size, const void *weights,
                                size_t weights_size, kiln_network **network, kiln_error *error) {
    KILN_GUARD(error);
    kiln_network *fresh = start(prototxt, network);
    kiln_caffe_weights blobs = {KILN_CAFFE_INVENTED};
    if (weights)
        blobs = kiln_read_caffemodel(
            fresh, (kiln_bytes){kiln_copy(fresh->arena, weights, weights_size, 1), weights_size});
    blobs.file.size = 0; /* it is no mapping, whose pages could be released */
    kiln_read_caffe(
        fresh, (kiln_bytes){kiln_copy(fresh->arena, prototxt, prototxt_size, 1), prototxt_size},
        &blobs);
    kiln_arena_adopt(NULL, fresh->arena);
    *network = fresh;
    return kiln_guard_leave();
}

kiln_status kiln_trt_read_caffe_blob(const char *path, kiln_network **network, kiln_error *error) {
    KILN_GUARD(error);
    kiln_network *fresh = start(path, network);
    kiln_weight blob = {
        "blob", kiln_read_caffe_blob(fresh->arena, kiln_file_read(fresh->arena, path), path)};
    blob.tensor.data =
        kiln_copy(fresh->arena, blob.tensor.data, kiln_tensor_bytes(&blob.tensor), 1); /* aligned */
    KILN_PUSH(fresh->arena, &fresh->body.weights, blob);
    kiln_arena_adopt(NULL, fresh->arena);
    *network = fresh;
    return kiln_guard_leave();
}
